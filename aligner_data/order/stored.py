"""Reading a stored state, and refusing one that no run could have written."""

from collections.abc import Mapping
from fractions import Fraction
from itertools import pairwise
from typing import Any

from aligner_data.errors import ResumeError
from aligner_data.order import versions
from aligner_data.order.blend import Mix, Share
from aligner_data.order.change import Change, Phase, shares_of
from aligner_data.order.permutation import ORDER_VERSION
from aligner_data.order.schedule import Progress, StepSchedule
from aligner_data.order.state import DataState
from aligner_data.order.stream import next_change

READ_IT_WHOLE = (
    "If the state came through torch.distributed.checkpoint, which brings back only the keys of the dict that it loads "
    "into, read it whole: call torch.distributed.checkpoint.format_utils.dcp_to_torch_save(folder, file), pass the "
    "state in torch.load(file) to data.restore, and save a Cursor from then on."
)
_PASS_IT_WHOLE = "Pass the mapping that state.to_dict() returned, whole and unedited."


def read_state(saved: Mapping[str, Any]) -> DataState:
    """The inverse of `DataState.to_dict`, for every format so far.

    Args:
        saved: The stored state.

    Returns:
        The state as it was saved. It has not been compared with any data.

    Raises:
        ResumeError: `saved` is not a state, is damaged, or comes from a newer release.
    """
    if not isinstance(saved, Mapping) or "format_version" not in saved:
        raise ResumeError(
            f"This is not a saved data state: it has no format_version. {_PASS_IT_WHOLE} What a Cursor saved goes to "
            "Cursor.load_state_dict."
        )
    try:
        return _read(saved)
    except ResumeError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ResumeError(
            f"This data state is damaged: {cause}. {_PASS_IT_WHOLE} To move a state, use data.skip(). {READ_IT_WHOLE}"
        ) from error


def _read(saved: Mapping[str, Any]) -> DataState:
    for key, known in (("format_version", versions.FORMAT_VERSION), ("order_version", ORDER_VERSION)):
        if _count(saved, key, least=1) > known:
            raise ResumeError(
                f"This data state has {key} {saved[key]}, and this aligner-data reads up to {known}. "
                "A newer release saved it: upgrade aligner-data."
            )
    if (saved["format_version"] > 1 or "checksum" in saved) and saved["checksum"] != versions.checksum(saved):
        raise ValueError("its checksum does not fit its contents")
    state = DataState(
        seed=int(saved["seed"]),
        validation_runs=_count(saved, "validation_runs"),
        _changes=_read_changes(saved["changes"]),
        _settings=versions.without_old_values(saved["settings"], versions.FORMAT_1_SETTINGS),
        _sources={
            name: versions.without_old_values(entry, versions.FORMAT_1_SOURCE_KEYS)
            for name, entry in saved["sources"].items()
        },
    )._at(_read_progress(saved))
    if saved["format_version"] == 1:
        later = [*versions.beyond_format_1(state._settings, state._sources)]
        if later := later + ["phases" for change in state._changes if change.phases]:
            raise ValueError(f"it has {later[0]}, which format 1 cannot hold")
    _check_history(state)
    return state


def _check_history(state: DataState) -> None:
    """Each change must follow from the one before, and the position from the last."""
    first, last = state._changes[0], state._changes[-1]
    if lost := sorted({source.name for source in last.mix} - state._sources.keys()):
        raise ValueError(f"it lacks the entry of source {lost[0]}")
    if first.at != Progress() or first.draw or any(source.drawn for source in first.mix):
        raise ValueError("its first change must have 0 for its position, its draw and each source's drawn")
    for before, change in pairwise(state._changes):
        at = before.schedule.after(before.at, change.at.step - before.at.step)
        if change != next_change(before, at, change, seed=state.seed, what=change.what):
            raise ValueError(
                f"the position, draw or drawn of its change at step {change.at.step} does not follow from the steps "
                "before it"
            )
    if last.schedule.after(last.at, state.step - last.at.step) != state._progress:
        raise ValueError("its step, consumed_samples, epoch and offset do not agree")


def _count(record: Mapping[str, Any], key: str, least: int = 0) -> int:
    if type(record[key]) is not int or record[key] < least:
        raise ValueError(f"its {key} is {record[key]!r}, not a count")
    return int(record[key])


def _read_progress(record: Mapping[str, Any]) -> Progress:
    return Progress(*(_count(record, key) for key in Progress._fields))


def _read_changes(records: list[Mapping[str, Any]]) -> tuple[Change, ...]:
    if not records:
        raise ValueError("its changes are empty")
    changes: list[Change] = []
    for record in records:
        mix = _read_mix(record["mix"]) if "mix" in record or not changes else changes[-1].mix
        at, draw, schedule = _read_progress(record), _count(record, "draw"), _read_schedule(record)
        phases = tuple(
            Phase(start, {name: Fraction(share) for name, share in shares})
            for start, shares in record.get("phases", ())
        )
        changes.append(Change(at, draw, schedule, mix, tuple(record["what"]), phases))
    return tuple(changes)


def _read_schedule(record: Mapping[str, Any]) -> StepSchedule:
    batch_sizes = tuple((int(start), int(size)) for start, size in record["schedule"])
    schedule = StepSchedule(batch_sizes, record["last_batch"], _count(record, "samples_per_epoch", least=1))
    starts, sizes = zip(*batch_sizes, strict=True)
    if starts[0] or list(starts) != sorted(set(starts)) or min(sizes) < 1:
        raise ValueError(f"its schedule is {record['schedule']}, not a list of batch sizes from 0 samples on")
    if schedule.last_batch not in ("drop", "pad", "carry"):
        raise ValueError(f"its last_batch is {schedule.last_batch!r}")
    return schedule


def _read_mix(records: list[Mapping[str, Any]]) -> Mix:
    mix = tuple(
        Share(each["name"], _count(each, "size"), Fraction(each["share"]), _count(each, "drawn"), each["kept"])
        for each in records
    )
    if [source.name for source in mix] != sorted({source.name for source in mix}):
        raise ValueError("its mix does not list each source once, in the order of the names")
    shares = shares_of(mix).values()
    if sum(shares) != 1 or min(shares) < 0:
        raise ValueError(f"its shares ({', '.join(map(str, shares))}) are not parts that add up to 1")
    return mix
