"""`batch_of`: a batch of samples that the user names by their ids."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from aligner_data.batching.batch import Batch
from aligner_data.dataset.opened import OpenedSource
from aligner_data.dataset.selection import Selection
from aligner_data.errors import DataError, suggest
from aligner_data.loaders.run import Run
from aligner_data.sampling.arguments import whole_number


def batch_of(
    run: Run, sample_ids: Iterable[Sequence[Any]], parts: Iterable[int] | None, group_ids: Iterable[int] | None
) -> Batch:
    """`DataModule.batch_of` explains the arguments."""
    sample_ids, sources, pool = list(sample_ids), run.corpus.sources, run.pool
    own_parts, groups = _beside(sample_ids, "parts", parts), _beside(sample_ids, "group_ids", group_ids)
    if not sample_ids:
        nothing: dict[str, Any] = {key: [] for key in ("micro_batches", "micro_batch_ids", "extras", "group_ids")}
        nothing["prompts"] = [] if run.corpus.task.encoding.prompt_only else None
        return Batch(**nothing, global_sample_ids=[], global_loss_tokens=0, span=None)
    first_indices = dict(zip(sources, pool.first_indices.tolist(), strict=False))
    indices = []
    for number, sample_id in enumerate(sample_ids):
        name, index = _find(sources, sample_id, own_parts[number] if own_parts else None)
        indices.append(first_indices[name] + index)
    if len({name in run.corpus.tokenized for name, _ in sample_ids}) > 1:
        raise DataError("A torch Dataset's items and tokenized rows cannot share a batch. Fetch them separately.")

    draws: dict[int, tuple[int, int]] = {}  # by group: its place in the step, and its sample
    groups = groups or _adjacent_groups(indices, run.config.samples_per_prompt)
    for group, index, sample_id in zip(groups, indices, sample_ids, strict=True):
        if draws.setdefault(group, (len(draws), index))[1] != index:
            raise DataError(
                f"group_ids gives {group} to {tuple(sample_id)} and to another sample. A group is the generations of "
                "one prompt: take the ids, the parts and the groups from the same places of a batch."
            )
    everything = Selection(sources, {name: range(len(source)) for name, source in sources.items()})
    samples = everything.describe(np.array([index for _, index in draws.values()]))
    plan = run.planner.plan_samples(samples, [draws[group][0] for group in groups], groups)
    return pool.__getitems__(plan)


def _beside(sample_ids: list[Any], name: str, numbers: Iterable[int] | None) -> list[int] | None:
    if numbers is None:
        return None
    found = [whole_number(name, number) for number in numbers]
    if len(found) != len(sample_ids):
        raise DataError(f"There are {len(sample_ids)} sample_ids but {len(found)} {name}. Give one for each id.")
    return found


def _find(sources: Mapping[str, OpenedSource], sample_id: Any, part: int | None) -> tuple[str, int]:
    """The source's name, and the sample's index in it."""
    try:
        name, row = sample_id
    except (TypeError, ValueError):
        raise DataError(f"{sample_id!r} is not a (source, row) pair. Use a batch's sample_ids.") from None
    if name not in sources:
        raise DataError(f"There is no source {name}. {suggest(name, sources)}")
    if not (indices := sources[name].samples_of(whole_number("row", row))):
        raise DataError(f"Source {name} has no kept row {row}. Use an id from a batch of this configuration.")
    if part is None and len(indices) == 1:
        return name, indices[0]
    parts = sources[name].describe(np.array(indices)).parts.tolist()
    if part not in parts:
        problem = f"has {len(parts)} samples" if part is None else f"has no kept part {part}"
        raise DataError(f"Row {row} of source {name} {problem}. Say which you mean with parts=batch.sample_parts.")
    return name, indices[parts.index(part)]


def _adjacent_groups(indices: list[int], samples_per_prompt: int) -> list[int]:
    """Without group ids, adjacent repeats are one prompt's generations."""
    groups, group = [], -1
    for _, repeats in groupby(indices):
        for generation, _ in enumerate(repeats):
            group += generation % samples_per_prompt == 0
            groups.append(group)
    return groups
