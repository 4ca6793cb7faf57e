"""What the cache holds: a run of records encoded into one shard, and all shards merged into one file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from aligner_data.cache.arrays import Arrays, open_arrays, write_arrays
from aligner_data.cache.fingerprints import digest_of_hashes, to_json
from aligner_data.encoding.encoder import Encoded, Encoder, Overlong
from aligner_data.errors import BadRow, DataError, Dropped
from aligner_data.files.reader import Record
from aligner_data.records.example import Example
from aligner_data.records.hashes import content_hash, details_hash
from aligner_data.records.source import Source
from aligner_data.tasks.task import Task

LAYOUT_VERSION = 4  # part of the cache key
_LOCATIONS_SHOWN = 5
# A kept row's entry is a line of the table `entries`, so that one gather describes a whole step. From OFFSETS on it
# has where each side starts among the tokens, and where the last ends.
ROW, FILE, LINE, TARGETS, EXTRAS_START, EXTRAS_STOP, OFFSETS = range(7)
_DROPPED = np.dtype([("row", "<i8"), ("file", "<i4"), ("line", "<i8"), ("reason", "S32")])


class ShardLostError(Exception):
    """A shard that was there is gone or damaged, so it is to be built again."""


def encode_shard(
    records: Sequence[Record], first_row: int, source: Source, encoder: Encoder, *, task: Task, skip_bad_rows: bool
) -> Arrays:
    """Each record ends as a kept row or a counted drop, or raises."""
    examples = [_example(source, record, task) for record in records]
    results = iter(encoder.encode([example for example in examples if isinstance(example, Example)]))
    sides: list[tuple[np.ndarray, np.ndarray]] = []
    entries, hashes, dropped = [], [], []
    extras, tokens, facts = bytearray(), 0, _no_facts()
    for row, (record, example) in enumerate(zip(records, examples, strict=True), first_row):
        result = next(results) if isinstance(example, Example) else example
        if not (isinstance(example, Example) and isinstance(result, Encoded)):
            reason, detail = _reason(result, source.where(record.file, record.line), skip_bad_rows)
            dropped.append((row, record.file, record.line, reason))
            facts["dropped"][reason] += 1
            _add_locations(facts, reason, [[record.file, record.line, detail]])
            continue
        entry = [row, record.file, record.line, 0, len(extras), len(extras), tokens]
        for ids, mask in result.sides:
            tokens += len(ids)
            entry.append(tokens)
            entry[TARGETS] += int(np.count_nonzero(mask[1:]))
        if example.extras:
            extras += to_json(example.extras).encode()
            entry[EXTRAS_STOP] = len(extras)
        entries.append(entry)
        sides += result.sides
        hashes.append(content_hash([example]))
        if source.transform:  # otherwise the file's digest stands for these
            facts["details"] += details_hash([example]) * (row + 1)
        for note in example.notes + result.notes:
            facts["notes"][note] += 1
        if result.cut:
            facts["cut"] += 1
            _add_locations(facts, "cut", [[record.file, record.line, ""]])

    facts.update(rows=len(records), longest=max((entry[-1] - entry[OFFSETS] for entry in entries), default=0))
    arrays = {
        "tokens": np.concatenate([np.empty(0, "<i4"), *(ids for ids, _ in sides)], dtype="<i4"),
        "mask": np.concatenate([np.empty(0, bool), *(mask for _, mask in sides)]),
        "extras": np.frombuffer(extras, np.uint8),
        "entries": np.array(entries, "<i8").ravel(),
        "hashes": np.array(hashes, "<u8"),
        "dropped": np.array(dropped, _DROPPED).view(np.uint8),
    }
    return Arrays(arrays, facts)


def entries_of(arrays: dict[str, np.ndarray]) -> np.ndarray:
    """The table of kept rows, in its shape."""
    kept = len(arrays["hashes"])
    return arrays["entries"].reshape(kept, -1 if kept else OFFSETS + 1)


def dropped_of(arrays: dict[str, np.ndarray]) -> np.ndarray:
    """The row, file, line and reason of each dropped row."""
    return arrays["dropped"].view(_DROPPED)


def merge_shards(shards: Sequence[Path], path: Path, scratch: Path, **more_facts: Any) -> None:
    """One file for the whole source, so that opening it takes the same time whatever its size."""

    def opened() -> Iterator[Arrays]:
        for shard in shards:  # one at a time, so that memory does not grow with the source
            if (found := open_arrays(shard)) is None:
                raise ShardLostError
            yield found

    def pieces(name: str) -> Iterator[np.ndarray]:
        return (shard.arrays[name] for shard in opened())

    def entries() -> Iterator[np.ndarray]:
        extras = tokens = 0
        for arrays, _ in opened():
            table = entries_of(arrays).copy()
            table[:, EXTRAS_START:OFFSETS] += extras
            table[:, OFFSETS:] += tokens
            extras, tokens = extras + len(arrays["extras"]), tokens + len(arrays["tokens"])
            yield table.ravel()

    facts = _no_facts()
    for shard in opened():
        for name in ("rows", "cut", "details"):
            facts[name] += shard.facts[name]
        for name in ("dropped", "notes"):
            facts[name].update(shard.facts[name])
        facts["longest"] = max(facts["longest"], shard.facts["longest"])
        for reason, locations in shard.facts["locations"].items():
            _add_locations(facts, reason, locations)
    arrays = {name: entries() if name == "entries" else pieces(name) for name in shard.arrays}
    write_arrays(path, arrays, {**facts, **more_facts, "kept": digest_of_hashes(pieces("hashes"))}, scratch)


def _no_facts() -> dict[str, Any]:
    counts = dict.fromkeys(("rows", "cut", "longest", "details"), 0)
    return {**counts, "dropped": Counter(), "notes": Counter(), "locations": {}}


def _add_locations(facts: dict[str, Any], reason: str, locations: list[Any]) -> None:
    shown = facts["locations"].setdefault(reason, [])
    shown += locations[: _LOCATIONS_SHOWN - len(shown)]


def _example(source: Source, record: Record, task: Task) -> Example | BadRow | Dropped:
    try:
        return source.example(record, task.reading)
    except (BadRow, Dropped) as outcome:
        return outcome


def _reason(outcome: object, where: str, skip_bad_rows: bool) -> tuple[str, str]:
    """The reason to count a row under, and any detail. Raises for a row that must stop the run."""
    if isinstance(outcome, Dropped):
        return str(outcome), ""
    if isinstance(outcome, Overlong):
        raise DataError(f"{where}: {outcome}")
    if not skip_bad_rows:
        raise DataError(f"{where}: {outcome} Fix the row or set data.bad_rows=skip.") from getattr(
            outcome, "__cause__", None
        )
    return "bad_row", str(outcome)
