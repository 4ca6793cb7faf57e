"""Checking that all ranks of a job read one stream, and that together they cover each step."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, product
from typing import Any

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
_DECIDE_VALIDATION = (
    *("validation_shuffle", "limit_val_batches"),
    *("validation_global_batch_size", "validation_micro_batch_size"),
)
_MOST_LISTED = 8
_LONGEST_VALUE = 80


def check_ranks(run: Run, state: DataState) -> None:
    """Compare this rank with all others, in one collective over the default process group, if there is one."""
    if (distributed := _distributed()) is None:
        return
    reports: list[Any] = [None] * distributed.get_world_size()
    # torch moves the bytes to whichever device the group's backend needs.
    distributed.all_gather_object(reports, _report(run, state))
    topologies, values, checksums = (dict(enumerate(each)) for each in zip(*reports, strict=True))
    problems = []
    if found := _disagreements(values) or _disagreements(checksums):
        problems.append(_other_streams(found))
    if found := list(_gaps(topologies)):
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
    if found := _disagreements(dict([json.loads(own), json.loads(first)])):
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


def _report(run: Run, state: DataState) -> tuple[Topology, dict[str, Any], dict[str, Any]]:
    """What one rank tells the others. Its checksum is compared only if nothing more telling differs."""
    values, checksum = {"the state's type": type(state).__name__}, ""
    # A rank that raised here, alone, would leave the others waiting.
    if isinstance(state, DataState):
        values |= {f"the state's {key}": getattr(state, key) for key in ("step", "validation_runs")}
        checksum = state.to_dict()["checksum"]
    values |= _training_settings(run) | {f"data.{key}": getattr(run.config, key) for key in _DECIDE_VALIDATION}
    for name, spec in run.corpus.validation.items():
        source, settings = run.corpus.sources[spec.name], source_settings(run.corpus, spec)
        values[f"the content of validation source {name}"] = digest(settings, source.kept_digest, len(source))
    label = "the digest of the state, which covers its seed, its position and its recorded changes,"
    return run.topology, values, {label: checksum}


def _gaps(topologies: Mapping[int, Topology]) -> Iterator[str]:
    sizes = {
        rank: {"the data-parallel size (dp_size)": each.dp_size, "the context-parallel size (cp_size)": each.cp_size}
        for rank, each in topologies.items()
    }
    if found := _disagreements(sizes):
        yield from found
        return
    dp_size, cp_size = topologies[0].dp_size, topologies[0].cp_size
    holders: dict[tuple[int, int], list[int]] = {place: [] for place in product(range(dp_size), range(cp_size))}
    for rank, each in topologies.items():
        holders[each.dp_rank, each.cp_rank].append(rank)
    # Tensor- and pipeline-parallel peers share a place, so every place has equally many ranks.
    usual = len(topologies) / len(holders)
    for (dp_rank, cp_rank), ranks in sorted(holders.items(), key=lambda item: -abs(len(item[1]) - usual)):
        place = f"data-parallel rank {dp_rank} of {dp_size}"
        place += f" with context-parallel rank {cp_rank} of {cp_size}" if cp_size > 1 else ""
        if len(ranks) != usual:
            yield f"{place} is on {_ranks(ranks) if ranks else 'no rank'}"


def _disagreements(values_by_rank: Mapping[int, Mapping[str, Any]]) -> list[str]:
    """For each label under which the ranks differ, a clause that says which have which value."""
    found = []
    for label in dict.fromkeys(label for values in values_by_rank.values() for label in values):
        holders: dict[str, list[int]] = {}
        for rank, values in values_by_rank.items():
            holders.setdefault("not set" if values.get(label) is None else repr(values[label]), []).append(rank)
        if len(holders) > 1:
            each = (f"{_short(value)} on {_ranks(ranks)}" for value, ranks in holders.items())
            found.append(f"{label} is {_first_few(each, ' and ')}")
    return found


def _short(text: str) -> str:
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
