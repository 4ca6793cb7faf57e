"""Records to samples: each record ends as a kept row or a counted drop, or stops the preparation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from aligner_data.cache.counts import Counts
from aligner_data.compat.rows import retry_untranslated
from aligner_data.encoding.encoder import Encoded, Encoder, Overlong, TooLong
from aligner_data.errors import FOR_SAVED_RUNS, BadRow, DataError, Dropped
from aligner_data.reading.files.record import Record
from aligner_data.reading.records.example import Example
from aligner_data.reading.records.hashes import group_hash, prompt_hash, turns_hash
from aligner_data.reading.records.source import Source
from aligner_data.tasks.sample import Sample
from aligner_data.tasks.task import Task

# A call of the encoder has a fixed cost, so a unit is usually one call. Only very short rows reach this limit.
_ROWS_AT_A_TIME = 2048
_HASHES: dict[str, Callable[[Any], int]] = {"prompt": prompt_hash, "turns": turns_hash, "group": group_hash}


@dataclass(slots=True)
class EncodedRows:
    """A run of records, encoded. Rows count from the start of the run, and lines from the start of its piece."""

    hashes: dict[str, list[int]]  # of each kept row, by kind
    samples: list[Sample] = field(default_factory=list)
    origins: list[int] = field(default_factory=list)  # the row, line and part of each sample, one after another
    dropped: list[tuple[int, int, str]] = field(default_factory=list)  # the row, line and reason
    # For each part with another prompt than its row's: the row's place among the kept, and the prompt's hash.
    later_prompts: list[tuple[int, int]] = field(default_factory=list)
    # Over the kept rows of a transform: the sum of `details_hash`, and the sum of it times (row + 1).
    details: list[int] = field(default_factory=lambda: [0, 0])
    counts: Counts = field(default_factory=Counts)
    longest: tuple[int, int] = (0, 0)  # the tokens of a sequence and of a document, before any length rule acted
    refused: list[tuple[Record, BadRow]] = field(default_factory=list)  # the rows that stop the preparation


@dataclass(frozen=True)
class RowEncoder:
    """Takes the records of one source through its schema, the encoder and the task."""

    source: Source
    task: Task
    encoder: Encoder
    skip_bad_rows: bool
    hash_kinds: Sequence[str]

    def encode(self, records: Sequence[Record], lines_before: int) -> EncodedRows:
        """Encode a run of records."""
        kinds = ["content", "prompt", *(kind for kind in self.hash_kinds if kind in _HASHES)]
        rows = EncodedRows({kind: [] for kind in kinds})
        longest = self.encoder.lengths.longest_met
        longest[:] = 0, 0
        for first in range(0, len(records), _ROWS_AT_A_TIME):
            self._add_batch(rows, records[first : first + _ROWS_AT_A_TIME], first, lines_before)
            if rows.refused:
                raise self._refusal(rows.refused, min(_ROWS_AT_A_TIME, len(records) - first))
        rows.longest = longest[0], longest[1]
        rows.counts.totals.update(rows=len(records), kept=len(rows.hashes["content"]))
        for line, text in (warning for record in records for warning in record.warnings):
            rows.counts.warn(text, 0, line - lines_before)
        return rows

    def _add_batch(self, rows: EncodedRows, records: Sequence[Record], first: int, lines_before: int) -> None:
        read, examples = self._read(records)
        encoded_parts = self.encoder.encode_parts(examples)
        if self.source.rules_version == 1:
            retry_untranslated(self.encoder, examples, encoded_parts)
        results = iter(encoded_parts)
        samples, origins, sample_of = rows.samples, rows.origins, self.task.sample
        kept, kept_numbers = [], []
        for row, (record, parts) in enumerate(zip(records, read, strict=True), first):
            line = record.line - lines_before
            if type(parts) is not list:
                self._drop(rows, parts, row, record, line)
                continue
            if len(parts) > 1:
                outcomes = list(islice(results, sum(isinstance(part, Example) for part in parts)))
            elif (
                type(outcome := next(results)) is list
                and len(outcome) == 1
                and type(encoded := outcome[0]) is Encoded
                and not (encoded.cut or encoded.notes or parts[0].notes)
            ):  # Nearly every row is one sample with nothing to count, and takes this short way.
                samples.append(sample_of(parts[0], encoded))
                origins += (row, line, 0)
                kept.append(parts)
                kept_numbers.append(row)
                continue
            else:
                outcomes = [outcome]
            if self._add_parts(rows, _numbered(parts, outcomes), row, record, line):
                kept.append(parts)
                kept_numbers.append(row)
        self._add_hashes(rows, kept, kept_numbers)
        examples = [part for parts in kept for part in parts if isinstance(part, Example)]
        rows.counts.list_unused(list(chain.from_iterable({example.unused_columns: None for example in examples})))
        for votes in filter(None, (example.votes for example in examples)):
            rows.counts.votes.update(votes)

    def _read(self, records: Sequence[Record]) -> tuple[list[Any], list[Example]]:
        """For each record its parts or the reason that it has none, and all examples among those parts."""
        read: list[Any] = []
        all_parts: list[Example | Dropped] = []
        parts_of, needs = self.source.examples, self.task.needs
        for record in records:
            try:
                read.append(parts := parts_of(record, needs))
                all_parts += parts
            except (BadRow, Dropped) as verdict:
                read.append(verdict.with_traceback(None))  # A traceback would keep this frame's records alive.
        return read, [part for part in all_parts if isinstance(part, Example)]

    def _add_parts(self, rows: EncodedRows, parts: list[tuple[Any, Any]], row: int, record: Record, line: int) -> bool:
        """Add a row from the example and the outcome of each part, and say whether it is kept."""
        counts = rows.counts
        if bad := [outcome for _, outcome in parts if isinstance(outcome, BadRow)]:
            self._drop(rows, next((each for each in bad if isinstance(each, Overlong)), bad[0]), row, record, line)
            return False
        if lengths := [outcome.fitting_length for _, outcome in parts if isinstance(outcome, TooLong)]:
            counts.totals["overlong"] += 1
            counts.fitting_length = max(counts.fitting_length, *lengths)
        kept = [(number, *part) for number, part in enumerate(parts) if isinstance(part[1], Encoded)]
        if len(parts) > 1:
            counts.dropped_parts.update(str(outcome) for _, outcome in parts if isinstance(outcome, Dropped))
        if not kept:
            self._drop(rows, parts[0][1], row, record, line)
            return False
        notes: dict[str, int] = {}
        for number, example, encoded in kept:
            rows.samples.append(self.task.sample(example, encoded))
            rows.origins += (row, line, number)
            notes.update(dict.fromkeys(example.notes + encoded.notes, 1))
            counts.totals["added_tokens"] += encoded.added_tokens
        counts.totals["added_samples"] += len(kept) - len({id(example) for _, example, _ in kept})
        counts.notes.update(notes)
        if any(encoded.cut for _, _, encoded in kept):
            counts.totals["cut"] += 1
            counts.locate("cut", 0, line)
        return True

    def _drop(self, rows: EncodedRows, verdict: BadRow | Dropped, row: int, record: Record, line: int) -> None:
        reason, detail = (str(verdict), "") if isinstance(verdict, Dropped) else ("bad_row", str(verdict))
        if isinstance(verdict, Overlong) or (isinstance(verdict, BadRow) and not self.skip_bad_rows):
            rows.refused.append((record, verdict))
        rows.dropped.append((row, line, reason))
        rows.counts.dropped[reason] += 1
        rows.counts.locate(reason, 0, line, detail)

    def _refusal(self, refused: list[tuple[Record, BadRow]], rows: int) -> DataError:
        """The error for the first bad row. Skipping is no advice where it would lose much of the file."""
        record, verdict = refused[0]
        if isinstance(verdict, Overlong) or rows == 1:
            advice = ""
        elif len(refused) == rows or len(refused) > max(2, rows / 10):
            advice = f" Of {rows} rows that were read together, {len(refused)} are bad."
        else:
            advice = " Fix the row or set data.bad_rows=skip."
        problem, ending, _ = str(verdict).partition(f" {FOR_SAVED_RUNS}")
        error = DataError(f"{self.source.where(record.file, record.line)}: {problem}{advice}{ending}")
        error.__cause__ = verdict.__cause__
        return error

    def _add_hashes(self, rows: EncodedRows, kept: list[Any], numbers: list[int]) -> None:
        first = len(rows.hashes["prompt"])
        for kind, hashes in rows.hashes.items():
            hashes += map(_HASHES.get(kind, self.source.content_hash), kept)
        if not self.source.transform:
            return  # The file's digest stands for the details, and a row has one example.
        for place, (row, parts) in enumerate(zip(numbers, kept, strict=True), first):
            details = self.source.details_hash(parts)
            rows.details[0] += details
            rows.details[1] += details * (row + 1)
            prompts = {prompt_hash([part]) for part in parts[1:] if isinstance(part, Example)}
            rows.later_prompts += [(place, each) for each in sorted(prompts - {rows.hashes["prompt"][place]})]


def _numbered(parts: list[Example | Dropped], outcomes: list[Any]) -> list[tuple[Any, Any]]:
    """Every part of a row in the order of their numbers, as its example and what became of it."""
    remaining = iter(outcomes)
    numbered: list[tuple[Any, Any]] = []
    for part in parts:
        outcome = next(remaining) if isinstance(part, Example) else part
        numbered += [(part, each) for each in (outcome if isinstance(outcome, list) else [outcome])]
    return numbered
