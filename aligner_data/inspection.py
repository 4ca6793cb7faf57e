"""What a step holds, and which steps hold a row. Both come from the order's arithmetic, with no replay."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from aligner_data.cache.rows import CachedRows, find_in
from aligner_data.cache.shards import FILE, LINE
from aligner_data.config.check import check_config
from aligner_data.dataset.corpus import Corpus
from aligner_data.dataset.division import divide
from aligner_data.errors import ConfigError, ResumeError
from aligner_data.loaders.pool import Samples
from aligner_data.module import DataModule
from aligner_data.order.blend import Blend
from aligner_data.order.resume import differences
from aligner_data.order.state import DataState, read_state
from aligner_data.order.steps import steps_holding
from aligner_data.topology import Topology

_SIDE_NAMES = {"sft": ["sample"], "dpo": ["chosen", "rejected"], "ppo": ["prompt"]}


def recorded_state(data: DataModule, saved: Mapping[str, Any]) -> DataState:
    """A run's state, if `data` is still exactly what the run read. Unlike a resume, this accepts no change."""
    state = read_state(saved)
    if found := differences(state, data._division_of(state).start):
        raise _changed_since("; ".join(difference.text for difference in found))
    return state


def describe_step(data: DataModule, state: DataState) -> list[dict[str, Any]]:
    """The samples of the state's next step, in stream order, each with its rank."""
    steps, rows = data._steps_from(state)
    samples = rows.describe((step := next(steps)).indices)
    hands = data._planner.deal(step, samples)
    ranks = {place: rank for rank, hand in enumerate(hands) for micro_batch in hand for place in micro_batch}
    return [{**describe_sample(data, samples, place), "rank": ranks[place]} for place in range(len(samples.ids))]


def describe_sample(data: DataModule, samples: Samples, place: int) -> dict[str, Any]:
    """A sample's id, where it is in its file, and its text, whole and in spans with and without loss."""
    (name, row), entry = samples.ids[place], samples.entries[place]
    rows, sample = data._corpus.rows[name], {"source": name, "row": row, "file": None, "line": None}
    if not isinstance(rows, CachedRows):
        text = repr(rows.fetch(entry))
        return {**sample, "text": text, "spans": {"item": [{"text": text, "loss": False}]}}
    sides = zip(_SIDE_NAMES[data.config.task], rows.fetch(entry), strict=True)
    spans = {side: _spans(data.tokenizer, ids.tolist(), mask.tolist()) for side, (ids, mask) in sides}
    text = "\n".join("".join(span["text"] for span in side) for side in spans.values())
    where = {"file": str(rows.source.files[entry[FILE]]), "line": entry[LINE]} if rows.source.files else {}
    return {**sample, **where, "text": text, "spans": spans}


def find_row(
    config: Mapping[str, Any], saved: Mapping[str, Any], name: str, row: int, last_step: int
) -> list[int] | str:
    """The steps after the state `saved`, up to `last_step`, that hold a row; or why the row is not trained on.

    Only the row's own source is opened, so the others may have changed or gone.
    """
    state = read_state(saved)
    corpus = Corpus(check_config({**config, "blend": {name: config["blend"][name]}}), Topology(), None)
    rows, split, change = corpus.rows[name], divide(corpus, state._sources).splits[name], state._changes[-1]
    recorded = {**state._sources[name], "kept": next(share.kept for share in change.mix if share.name == name)}
    today = {**rows.fingerprint, "kept": split.trained_digest}
    if any(recorded.get(key, value) != value for key, value in today.items()):
        raise _changed_since(f"source {name} is not what it was at step {state.step + 1}")

    if (index := rows.index_of(row)) is None:
        if isinstance(rows, CachedRows) and (dropped := rows.why_dropped(row)):
            return f"{dropped[1]} was dropped before training: {dropped[0]}."
        total = rows.report()["rows"]
        raise ConfigError(f"row={row} is out of range: source {name} has {total} rows. Use 0 to {total - 1}.")
    if (index := find_in(split.trained, index)) is None:
        return f"Row {row} of source {name} is held out for validation."
    blend = Blend(change.mix, seed=state.seed, shuffle=state._settings["shuffle"])
    since = replace(change, at=state._progress, draw=change.draw_at(state._progress))
    return list(steps_holding(since, blend, name, index, last_step))


def drawn_sources(saved: Mapping[str, Any]) -> list[str]:
    """The sources that a saved state draws from."""
    return [source.name for source in read_state(saved)._changes[-1].mix if source.share]


def _changed_since(what: str) -> ResumeError:
    return ResumeError(
        f"The run's data has changed since: {what}. Its rows can no longer be named, so put back what it read. "
        "steps.jsonl still has each step's source and row numbers."
    )


def _spans(tokenizer: Any, ids: list[int], mask: list[bool]) -> list[dict[str, Any]]:
    def decode(stop: int) -> str:
        return str(tokenizer.decode(ids[:stop], clean_up_tokenization_spaces=False))

    # Cut from the whole text, because a span decoded alone can lose its leading space or half a character.
    text, spans, start, stop = decode(len(ids)), [], 0, 0
    for loss, run in groupby(mask):
        stop += len(list(run))
        end = len(decode(stop))
        spans.append({"text": text[start:end], "loss": loss})
        start = end
    return spans
