"""What validation shares with training, and the hold-outs that came out lopsided."""

import warnings
from collections.abc import Mapping
from itertools import islice

import numpy as np

from aligner_data.cache.remember import Arrays
from aligner_data.dataset.corpus import Corpus
from aligner_data.dataset.holdout import HoldOut, hash_kind
from aligner_data.dataset.opened import Indices, first_sample, is_among, samples_of_rows
from aligner_data.errors import show
from aligner_data.reading.records.example import Chat, Example, Plain


def shared_with_training(
    corpus: Corpus, kind: str, validated: Mapping[str, Indices], trained: Mapping[str, Indices]
) -> dict[str, np.ndarray]:
    """For each row in `validated`, whether a row in `trained` has the same hash of this kind."""

    def hashes_of(name: str, rows: Indices) -> np.ndarray:
        hashes = corpus.sources[name].row_hashes(kind)
        return hashes[: len(rows)] if isinstance(rows, range) else hashes[rows]

    own = {name: hashes_of(name, rows) for name, rows in validated.items()}
    # The validation side is the small one, so it is the one to sort.
    candidates = np.unique(np.concatenate(list(own.values())))
    all_trained = (hashes_of(name, rows) for name, rows in trained.items())
    shared = np.unique(np.concatenate([hashes[is_among(hashes, candidates)] for hashes in all_trained]))
    return {name: is_among(hashes, shared) for name, hashes in own.items()}


def validated_samples(
    corpus: Corpus, hold_outs: Mapping[str, HoldOut], drawn: list[str]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Each source's held-out rows whose content no drawn source trains on, and their samples.

    Under `hold_out_by=row`, sources have cutoffs of their own, so one may hold out what another trains on. The filters
    are left out of this, so that they never change a hold-out.
    """

    def compute() -> Arrays:
        rows = {name: np.asarray(each.held) for name, each in hold_outs.items()}
        if len(hold_outs) > 1 and corpus.trains_on_text and corpus.config.hold_out_by == "row":
            shared = shared_with_training(corpus, "content", rows, {name: hold_outs[name].trained for name in drawn})
            rows = {name: own[~shared[name]] for name, own in rows.items()}
        samples = {f"samples {name}": samples_of_rows(corpus.sources[name], own) for name, own in rows.items()}
        return Arrays({f"rows {name}": own for name, own in rows.items()} | samples, {})

    sides = [[name, corpus.sources[name].key, each.cutoff, name in drawn] for name, each in hold_outs.items()]
    key = ["validated", sides, corpus.config.hold_out_by, corpus.config.split_seed]
    arrays = corpus.remember(key, compute).arrays
    return {name: arrays[f"rows {name}"] for name in hold_outs}, {name: arrays[f"samples {name}"] for name in hold_outs}


def warn_of_trained_prompts(
    corpus: Corpus, validated: Mapping[str, Indices], trained: Mapping[str, Indices], key: object, fix: str
) -> None:
    """Count the rows in `validated` whose prompt is trained on. `key` names both sides, for a warm start."""

    def compute() -> Arrays:
        shared = shared_with_training(corpus, "prompt", validated, trained)
        firsts = ([name, int(validated[name][int(own.argmax())])] for name, own in shared.items() if own.any())
        return Arrays({}, {"count": sum(int(own.sum()) for own in shared.values()), "first": next(firsts, None)})

    _, found = corpus.remember(["trained prompts", key], compute)
    if found["count"]:
        source = corpus.sources[found["first"][0]]
        warnings.warn(
            f"{found['count']} of the {sum(map(len, validated.values()))} validation rows have a prompt that is also "
            f"trained on, first {source.where(first_sample(source, found['first'][1]))}. Their loss will look better "
            f"than that of new prompts. {fix}",
            stacklevel=2,
        )


def describe_largest_group(corpus: Corpus, name: str) -> str:
    """A sentence on the value of `hold_out_by` that the most rows of a source have."""
    source, reader, by = corpus.sources[name], corpus.readers[name], corpus.config.hold_out_by

    def compute() -> Arrays:
        _, firsts, counts = np.unique(source.row_hashes(hash_kind(by)), return_index=True, return_counts=True)
        index = first_sample(source, firsts[counts == counts.max()].min())
        record = next(islice(reader.read(), int(source.describe(np.array([index])).rows[0]), None))
        example = next(each for each in reader.examples(record, corpus.task.reading) if isinstance(each, Example))
        value = _prompt_as_written(example) if by == "prompt" else example.group
        return Arrays({}, {"rows": int(counts.max()), "groups": len(counts), "index": index, "value": show(value)})

    _, found = corpus.remember(["largest group", source.key, by], compute)
    return (
        f"Source {name} has {source.kept_rows} rows in {found['groups']} groups, and the largest is the "
        f"{found['rows']} rows whose {by} is {found['value']}, first {source.where(found['index'])}."
    )


def _prompt_as_written(example: Example) -> object:
    side = example.sides[0]
    if isinstance(side, Chat):
        return next((each for each in side.messages if each["role"] == "user"), side.messages[0])["content"]
    return side.prompt or side.completion if isinstance(side, Plain) else side.ids.tolist()
