"""Checking that all ranks of a job read one stream, and that together they cover each step."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, product
from typing import Any, NamedTuple

from aligner_data.cache.fingerprints import digest
from aligner_data.dataset.settings import source_settings
from aligner_data.errors import ConfigError
from aligner_data.loaders.run import Run
from aligner_data.order.state import DataState
from aligner_data.order.timeline import Timeline
from aligner_data.topology import Topology

# Beside what a state records, these decide what a rank gets, or how many collectives it makes.
_DECIDE_BATCHES = (
    *("micro_batch_size", "balance", "samples_per_prompt", "layout", "pack_to", "pack_fixed_shape"),
    *("equal_micro_batches", "micro_batches_multiple_of", "pad_to_multiple_of"),
)
_DECIDE_VALIDATION = ("validation_shuffle", "validation_global_batch_size", "validation_micro_batch_size")
_MOST_LISTED = 8
_LONGEST_VALUE = 80


class _Report(NamedTuple):
    """What one rank tells the others."""

    topology: Topology
    values: dict[str, Any]  # by a label for the message
    state_digest: str


def check_ranks(run: Run, state: DataState) -> None:
    """Compare this rank with all others, in one collective over the default process group, if there is one."""
    if (distributed := _distributed()) is None:
        return
    reports: list[Any] = [None] * distributed.get_world_size()
    # torch moves the bytes to whichever device the group's backend needs.
    distributed.all_gather_object(reports, _report(run, state))
    problems = []
    if found := list(_disagreements(reports)):
        problems.append(_other_streams(found))
    if found := list(_gaps([report.topology for report in reports])):
        problems.append(
            f"The ranks do not cover a step exactly once: {_first_few(found, '; ')}. Build the DataModule after the "
            "process groups exist, or pass each process topology=Topology(dp_rank=..., dp_size=...) with its place "
            "in its data-parallel group."
        )
    if problems:
        raise ConfigError(" ".join(problems))


def compare_with_first_rank(run: Run) -> None:
    """Raise if the first rank to train on the same data has other settings. It never waits for another rank.

    The ranks meet in the process group's store. A rank's n-th module on some data is compared with the others' n-th.
    """
    if run.has_met_ranks or run.topology.dp_size * run.topology.cp_size == 1 or (distributed := _distributed()) is None:
        return
    run.has_met_ranks, rank, corpus = True, distributed.get_rank(), run.corpus
    # Of a torch Dataset, only the length is known.
    sources = [corpus.sources[spec.name] for spec in corpus.training]
    contents = sorted(source.fingerprint["content"] if corpus.trains_on_text else len(source) for source in sources)
    data = f"aligner_data/{digest(contents)}"
    own = json.dumps([rank, _training_settings(run)])
    try:
        store = distributed.distributed_c10d._get_default_store()
        first = store.compare_set(f"{data}/module {store.add(f'{data}/rank {rank}', 1)}", "", own)
    except RuntimeError:
        return  # the process that held the store has ended, or the backend has none
    (other_rank, theirs), (_, ours) = json.loads(first), json.loads(own)
    found = [
        f"{label} is {_short(ours.get(label))} on rank {rank} and {_short(theirs.get(label))} on rank {other_rank}"
        for label in {**ours, **theirs}
        if ours.get(label) != theirs.get(label)
    ]
    if found:
        raise ConfigError(_other_streams(found))


def _distributed() -> Any:
    """`torch.distributed`, if there is a process group. Without the module there is none, and importing it is slow."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _other_streams(found: Iterable[str]) -> str:
    return (
        f"The ranks would not read the same stream of samples: {_first_few(found, '; ')}. Give every rank the same "
        "config, the same copy of each file and the same checkpoint."
    )


def _training_settings(run: Run) -> dict[str, Any]:
    """Under the labels that a message gives them. They describe this rank's data, whichever state it is given."""
    return Timeline(run.start).description() | {f"data.{key}": getattr(run.config, key) for key in _DECIDE_BATCHES}


def _validation_settings(run: Run) -> dict[str, Any]:
    corpus, sources = run.corpus, run.corpus.sources
    return {
        **{f"data.{key}": getattr(run.config, key) for key in _DECIDE_VALIDATION},
        # 1 is one step and 1.0 is all of them, though they compare equal.
        "data.limit_val_batches": str(run.config.limit_val_batches),
        **{
            f"the content of validation source {name}": digest(
                source_settings(corpus, spec), sources[spec.name].kept_digest, len(sources[spec.name])
            )
            for name, spec in corpus.validation.items()
        },
    }


def _report(run: Run, state: DataState) -> _Report:
    values, checksum = {"the state's type": type(state).__name__}, ""
    # A rank that raised here, alone, would leave the others waiting.
    if isinstance(state, DataState):
        values |= {f"the state's {key}": getattr(state, key) for key in ("step", "validation_runs")}
        checksum = state.to_dict()["checksum"]
    return _Report(run.topology, values | _training_settings(run) | _validation_settings(run), checksum)


def _disagreements(reports: Sequence[_Report]) -> Iterator[str]:
    if any(report.values != reports[0].values for report in reports):
        for label in dict.fromkeys(label for report in reports for label in report.values):
            yield from _disagreement(label, [report.values.get(label) for report in reports])
    else:
        label = "the digest of the state, which covers its seed, its position and its recorded changes,"
        yield from _disagreement(label, [report.state_digest for report in reports])


def _gaps(topologies: Sequence[Topology]) -> Iterator[str]:
    sizes = [
        *_disagreement("the data-parallel size (dp_size)", [each.dp_size for each in topologies]),
        *_disagreement("the context-parallel size (cp_size)", [each.cp_size for each in topologies]),
    ]
    if sizes:
        yield from sizes
        return
    dp_size, cp_size = topologies[0].dp_size, topologies[0].cp_size
    holders: dict[tuple[int, int], list[int]] = {place: [] for place in product(range(dp_size), range(cp_size))}
    for rank, each in enumerate(topologies):
        holders[each.dp_rank, each.cp_rank].append(rank)
    # Tensor- and pipeline-parallel peers share a place, so every place has equally many ranks.
    usual = len(topologies) / len(holders)
    for (dp_rank, cp_rank), ranks in sorted(holders.items(), key=lambda item: -abs(len(item[1]) - usual)):
        place = f"data-parallel rank {dp_rank} of {dp_size}"
        place += f" with context-parallel rank {cp_rank} of {cp_size}" if cp_size > 1 else ""
        if len(ranks) != usual:
            yield f"{place} is on {_ranks(ranks) if ranks else 'no rank'}"


def _disagreement(label: str, values: Sequence[Any]) -> Iterator[str]:
    """A clause that says which ranks have which value, unless they all have the same."""
    groups: list[tuple[Any, list[int]]] = []
    for rank, value in enumerate(values):
        ranks = next((ranks for known, ranks in groups if known == value), None)
        if ranks is None:
            groups.append((value, [rank]))
        else:
            ranks.append(rank)
    if len(groups) > 1:
        yield f"{label} is {_first_few((f'{_short(value)} on {_ranks(ranks)}' for value, ranks in groups), ' and ')}"


def _short(value: Any) -> str:
    text = "not set" if value is None else repr(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def _ranks(ranks: Sequence[int]) -> str:
    """Such as "rank 3" or "ranks 0-2, 4-511"."""
    runs = ([rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda each: each[1] - each[0]))
    listed = _first_few((f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs), ", ")
    return f"ranks {listed}" if len(ranks) > 1 else f"rank {listed}"


def _first_few(texts: Iterable[str], separator: str) -> str:
    listed = list(texts)
    rest = [f"{len(listed) - _MOST_LISTED} more"] if len(listed) > _MOST_LISTED else []
    return separator.join([*listed[:_MOST_LISTED], *rest])
