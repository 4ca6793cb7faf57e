"""What a step holds, and which steps hold a row. Both come from the order's arithmetic, with no replay."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from aligner_data.dataset.corpus import Corpus
from aligner_data.dataset.filters import filter_rows
from aligner_data.dataset.holdout import hold_outs_of
from aligner_data.dataset.identities import Identities
from aligner_data.dataset.opened import Indices
from aligner_data.dataset.selection import SampleLengths, Samples, Selection
from aligner_data.errors import ConfigError, ResumeError
from aligner_data.loaders.run import Run
from aligner_data.order.state import DataState
from aligner_data.order.timeline import Timeline
from aligner_data.order.token_steps import timeline_of

_CONTEXT_TOKENS = 8  # more than the bytes of a character


def check_unchanged(run: Run, state: DataState) -> None:
    """Refuse data that is not exactly what the state's run read. Unlike a resume, this accepts no change."""
    if found := run.differences(state):
        raise _changed_since("; ".join(found))


def describe_step(run: Run, state: DataState) -> list[dict[str, Any]]:
    """The samples of the state's next step, in stream order, each with its rank."""
    step = next(run.timeline(state).steps())
    samples = run.split_of(state).training.describe(step.indices)
    ranks = run.planner.ranks_of(step, samples)
    return [{**describe_sample(run, samples, place), "rank": rank} for place, rank in enumerate(ranks)]


def describe_sample(run: Run, samples: Samples, place: int) -> dict[str, Any]:
    """A sample's id, where it is in its file, and its text, whole and in spans with and without loss."""
    number, index = int(samples.sources[place]), int(samples.indices[place])
    name = run.pool.names[number]
    file, line = run.corpus.sources[name].location(index)
    sequences, values = run.pool.collators[number].text(number, index)
    spans: dict[str, list[dict[str, Any]]] = {
        label: [{"text": each, "loss": False}] if isinstance(each, str) else _spans(run.corpus.tokenizer, *each)
        for label, each in sequences.items()
    }
    return {
        "source": name,
        "row": int(samples.rows[place]),
        "part": int(samples.parts[place]),
        "parts": len(run.corpus.sources[name].samples_of(int(samples.rows[place]))),
        "file": file,
        "line": line if file else None,
        "text": "\n".join("".join(span["text"] for span in each) for each in spans.values()),
        "spans": spans,
        **({"values": values} if values else {}),
        **({"images": images} if (images := _images(run, name, index)) else {}),
    }


def _images(run: Run, name: str, index: int) -> list[dict[str, Any]]:
    """A sample's images in order. Those of a pair's shared prompt stand once."""
    if name not in run.corpus.tokenized:
        return []
    source, indices = run.corpus.tokenized[name], np.array([index])
    (stored,), (sides,) = (source.documents(indices, each) for each in ("images", "image_places"))
    first, *others = sides or [[]]
    places = [*first, *(place for side in others for place in side if place not in first)]
    sizes = {digest: dict(zip(("width", "height"), each["size"], strict=True)) for digest, each in stored.items()}
    return [{"name": stored[digest]["name"], **sizes[digest], "tokens": tokens} for digest, tokens in places]


def deciding_sources(state: DataState, name: str) -> list[str]:
    """The sources that decide the fate of a row of source `name`. The others may have changed or gone."""
    timeline = Timeline(state)
    if timeline.schedule.budget:
        return timeline.drawn_sources  # every sample's length moves the steps' ends
    return [
        each
        for each in timeline.drawn_sources
        if each == name or (timeline.settings.get("deduplicate") and each < name)
    ]


class Row(NamedTuple):
    """A row as one version of its source has it."""

    number: int
    content: str  # the digest of that version
    identity: int | None  # if that version trains on it


class SourceVersion:
    """A source as a run read it from `state` on. `corpus` has the `deciding_sources`."""

    def __init__(self, corpus: Corpus, state: DataState, name: str) -> None:
        timeline, names = Timeline(state), deciding_sources(state, name)
        rows = filter_rows(corpus, hold_outs_of(corpus, timeline.sources), names)
        for each in names if timeline.schedule.budget else [name]:
            found = {**corpus.sources[each].fingerprint, "kept": Identities(corpus, each, rows[each]).kept}
            recorded = {**timeline.sources[each], "kept": timeline.kept(each)}
            if any(recorded.get(key, value) != value for key, value in found.items()):
                raise _changed_since(f"source {each} is not what it was at step {state.step + 1}")
        self._name, self._source, self._trained = name, corpus.sources[name], rows[name]
        self._identities, self._content = Identities(corpus, name, rows[name]), timeline.sources[name]["content"]
        training = Selection(corpus.sources, {each: rows[each].samples for each in names})
        self._lengths = SampleLengths(training, corpus.remember)

    def row(self, number: int) -> Row:
        """The row with this number, so that another version can look for it."""
        _, identities = self._identities.find(np.array(self._source.samples_of(number), np.int64))
        return Row(number, self._content, identities.item(0) if len(identities) else None)

    def number_of(self, row: Row) -> int | None:
        """Which row of this version that is, or None if it does not train on it."""
        if row.content == self._content:
            return row.number
        if row.identity is None:
            raise _changed_since(f"source {self._name} no longer trains on row {row.number}")
        (places,) = (self._identities.rows == row.identity).nonzero()
        return self._source.describe(np.array([self._trained.samples[places[0]]])).rows.item() if len(places) else None

    def steps_holding(self, row: int, courses: Sequence[tuple[DataState, int]]) -> dict[int, list[int]] | str:
        """By part, the steps that hold a row; or why it is not trained on.

        Each course is a state on this data, and the last step to search from it.
        """
        name, source, trained = self._name, self._source, self._trained
        if not (indices := source.samples_of(row) if row >= 0 else range(0)):
            if dropped := source.why_dropped(row):
                return f"{dropped[1]} was dropped before training: {dropped[0]}."
            total = source.report()["rows"]
            raise ConfigError(f"row={row} is out of range: source {name} has {total} rows. Use 0 to {total - 1}.")
        if (first := _place_in(trained.samples, indices[0])) is None:
            kept_row = bisect_left(source.row_starts(), indices[0])
            for reason, rows in trained.dropped.items():
                if _place_in(rows, kept_row) is not None:
                    return f"{source.where(indices[0])} was dropped before training: {reason}."
            return f"Row {row} of source {name} is held out for validation."
        timelines = [(timeline_of(state, self._lengths), last) for state, last in courses]
        return {
            part: [step for timeline, last in timelines for step in timeline.steps_holding(name, index, last)]
            for index, part in enumerate(source.describe(np.array(indices)).parts.tolist(), first)
        }


def _place_in(ascending: Indices, value: int) -> int | None:
    place = bisect_left(ascending, value)
    return place if place < len(ascending) and ascending[place] == value else None


def _changed_since(what: str) -> ResumeError:
    return ResumeError(
        f"The run's data has changed since: {what}. Its rows can no longer be named, so put back what it read. "
        "steps.jsonl still has each step's source and row numbers."
    )


def _spans(tokenizer: Any, ids: list[int], mask: list[bool]) -> list[dict[str, Any]]:
    # Cut from the whole text, because a span decoded alone can lose its leading space or half a character. To find its
    # length it is decoded after a few tokens, not after all, so that a chat of thousands of turns takes linear time.
    text, spans, start, stop, context = tokenizer.decode(ids), [], 0, 0, 0
    for loss, run in groupby(mask):
        first, stop = stop, stop + len(list(run))
        end = start + len(tokenizer.decode(ids[context:stop])) - len(tokenizer.decode(ids[context:first]))
        spans.append({"text": text[start : end if stop < len(ids) else None], "loss": loss})
        start, context = end, max(0, stop - _CONTEXT_TOKENS)
    return spans
