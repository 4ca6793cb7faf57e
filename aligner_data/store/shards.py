"""What the cache holds: a run of records encoded into one shard, and all shards merged into one file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from aligner_data.encoding.encoder import Encoded, Encoder, Overlong
from aligner_data.errors import DataError
from aligner_data.records.example import BadRow, Dropped, Example
from aligner_data.records.source import Record, Source
from aligner_data.store.arrays import Arrays, open_arrays, write_arrays
from aligner_data.store.fingerprints import content_hash, digest_of_hashes, to_json

LAYOUT_VERSION = 1  # part of the cache key
_LOCATIONS_SHOWN = 5
_TYPES = {
    # For each token, each side, each byte of extras, each kept row and each dropped row:
    **{"tokens": "<i4", "mask": "?"},
    **{"lengths": "<i4"},
    **{"extras": "u1"},
    **{"row": "<i8", "file": "<i4", "line": "<i8", "hash": "<u8", "targets": "<i4", "extras_lengths": "<i4"},
    **{"dropped_row": "<i8", "dropped_file": "<i4", "dropped_line": "<i8", "dropped_reason": "S32"},
}


class ShardLostError(Exception):
    """A shard that was there is gone or damaged, so it is to be built again."""


def encode_shard(
    records: Sequence[Record], first_row: int, source: Source, encoder: Encoder, *, task: str, skip_bad_rows: bool
) -> Arrays:
    """Each record ends as a kept row or a counted drop, or raises."""
    examples = [_example(source, record, task) for record in records]
    results = iter(encoder.encode([example for example in examples if isinstance(example, Example)]))
    columns: dict[str, list[Any]] = {name: [] for name in _TYPES}
    facts = _no_facts()
    for row, (record, example) in enumerate(zip(records, examples, strict=True), first_row):
        result = next(results) if isinstance(example, Example) else example
        place = {"row": row, "file": record.file, "line": record.line}
        if isinstance(example, Example) and isinstance(result, Encoded):
            extras = to_json(example.extras).encode() if example.extras else b""
            targets: Any = 0
            for ids, mask in result.sides:
                columns["tokens"].append(ids)
                columns["mask"].append(mask)
                columns["lengths"].append(len(ids))
                targets += np.count_nonzero(mask[1:])
            values: dict[str, Any] = {**place, "hash": content_hash(example), "targets": targets}
            values.update(extras=extras, extras_lengths=len(extras))
            facts["longest"] = max(facts["longest"], sum(len(ids) for ids, _ in result.sides))
            facts["notes"].update(example.notes + result.notes)
            reason, detail = "cut" if result.cut else None, ""
            facts["cut"] += result.cut
        else:
            reason, detail = _reason(result, source.where(record.file, record.line), skip_bad_rows)
            values = {f"dropped_{name}": value for name, value in {**place, "reason": reason}.items()}
            facts["dropped"][reason] += 1
        for name, value in values.items():
            columns[name].append(value)
        if reason:
            _add_locations(facts, reason, [[record.file, record.line, detail]])

    facts["rows"] = len(records)
    joined: dict[str, Any] = {name: np.concatenate(columns[name]) for name in ("tokens", "mask") if columns[name]}
    joined["extras"] = np.frombuffer(b"".join(columns["extras"]), np.uint8)
    return Arrays({name: np.asarray(joined.get(name, columns[name]), kind) for name, kind in _TYPES.items()}, facts)


def merge_shards(shards: Sequence[Path], path: Path, scratch: Path, **more_facts: Any) -> None:
    """One file for the whole source, so that opening it takes the same time whatever its size."""

    def opened() -> Iterator[Arrays]:
        for shard in shards:  # one at a time, so that memory does not grow with the source
            if (found := open_arrays(shard)) is None:
                raise ShardLostError
            yield found

    def pieces(name: str) -> Iterator[np.ndarray]:
        return (shard.arrays[name] for shard in opened())

    def offsets(name: str) -> Iterator[np.ndarray]:
        ends = np.zeros(1, "<i8")
        yield ends
        for lengths in filter(len, pieces(name)):
            ends = lengths.cumsum(dtype="<i8") + ends[-1]
            yield ends

    facts = _no_facts()
    for shard in opened():
        for name in ("rows", "cut"):
            facts[name] += shard.facts[name]
        for name in ("dropped", "notes"):
            facts[name].update(shard.facts[name])
        facts["longest"] = max(facts["longest"], shard.facts["longest"])
        for reason, locations in shard.facts["locations"].items():
            _add_locations(facts, reason, locations)
    arrays = {name: pieces(name) for name in _TYPES if not name.endswith("lengths")}
    arrays.update(offsets=offsets("lengths"), extras_offsets=offsets("extras_lengths"))
    write_arrays(path, arrays, {**facts, **more_facts, "kept": digest_of_hashes(pieces("hash"))}, scratch)


def _no_facts() -> dict[str, Any]:
    return {"rows": 0, "cut": 0, "longest": 0, "dropped": Counter(), "notes": Counter(), "locations": {}}


def _add_locations(facts: dict[str, Any], reason: str, locations: list[Any]) -> None:
    shown = facts["locations"].setdefault(reason, [])
    shown += locations[: _LOCATIONS_SHOWN - len(shown)]


def _example(source: Source, record: Record, task: str) -> Example | BadRow | Dropped:
    try:
        return source.example(record, task)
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
