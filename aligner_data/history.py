"""A run's record: how each of its launches began, which is all it takes to recompute any step's samples."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aligner_data.cache.atomic import replacing
from aligner_data.config.stored import keys_with_secrets, storable
from aligner_data.dataset.snapshot import save_snapshot
from aligner_data.errors import DataError, ResumeError
from aligner_data.order.state import DataState

if TYPE_CHECKING:
    from aligner_data.module import DataModule

HISTORY = "history.json"
# Another trainer's folder is the user's, whose own script may well write a history.json there.
TRAINERS_HISTORY = "aligner_data_history.json"
_PROGRESS = "aligner_data_step.txt"
# A state grows with its excluded rows, so one for each call would make the record grow with the square of the steps.
_EXCLUSIONS = "aligner_data_excluded.jsonl"
_FORMAT = 2

Exclusion = tuple[int, list[Any]]  # the steps that were done, and the ids


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch:
    """One start of a run. It governs the steps after `step`, up to the next launch's."""

    state: dict[str, Any]  # the data state that it began at
    data: dict[str, Any]  # the `data` node, as `storable` gives it
    dp_size: int
    skip_steps: list[list[int]]
    last_step: int  # where it was to end
    needs_login: list[str] = dataclasses.field(default_factory=list)  # the keys whose secrets `data` lacks
    snapshot: str | None = None  # names the opened sources in the cache, for when `data` cannot open them again

    def __post_init__(self) -> None:
        numbers = [self.step, self.dp_size, self.last_step, *(step for a, b in self.skip_steps for step in (a, b))]
        if not (isinstance(self.data, dict) and all(type(number) is int for number in numbers)):
            raise TypeError("a value of a launch has another type")

    @property
    def step(self) -> int:
        """The steps that were done when it began."""
        return self.state["step"]


def record_launch(
    folder: str | Path,
    data: "DataModule",
    state: DataState,
    *,
    last_step: int,
    skip_steps: Sequence[Sequence[int]] = (),
    name: str = TRAINERS_HISTORY,
    continues: Path | None = None,
) -> None:
    """Let `show` and `find` look into a run. One rank calls it at each start.

    The launches in `continues`, by default the folder itself, are kept as far as they lead up to `state`.
    """
    path, before = Path(folder) / name, (continues or Path(folder)) / name
    earlier = [each for each in _read(before) if each.step < state.step] if state.step and before.exists() else []
    run, keys = data._run, data.config.to_dict()
    launch = Launch(
        state=state.to_dict(),
        data=storable(keys),
        dp_size=run.topology.dp_size,
        skip_steps=[list(span) for span in skip_steps],
        last_step=last_step,
        needs_login=keys_with_secrets(keys),
        snapshot=save_snapshot(run.corpus),
    )
    history = {"format": _FORMAT, "launches": [vars(each) for each in (*earlier, launch)]}
    with _writing(path.parent):
        with replacing(path) as file:
            file.write(json.dumps(history, indent=1).encode())
        (path.parent / _PROGRESS).unlink(missing_ok=True)
        kept = [each for each in read_exclusions(before.parent) if each[0] < state.step] if earlier else []
        if kept or (path.parent / _EXCLUSIONS).exists():
            with replacing(path.parent / _EXCLUSIONS) as file:
                file.writelines(json.dumps(each).encode() + b"\n" for each in kept)


def record_exclusion(folder: str | Path, step: int, sample_ids: Iterable[Sequence[Any] | None]) -> None:
    """Note that the launch has passed these ids to `DataModule.exclude` after so many steps."""
    line = json.dumps([step, [[each[0], int(each[1])] for each in sample_ids if each is not None]])
    with _writing(folder), (Path(folder) / _EXCLUSIONS).open("a") as file:
        file.write(f"{line}\n")


def read_exclusions(folder: Path) -> list[Exclusion]:
    """What `record_exclusion` noted, oldest first. A last line that a kill cut short is left out."""
    path = folder / _EXCLUSIONS
    try:
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [(int(step), list(ids)) for step, ids in map(json.loads, lines)]
    except (OSError, ValueError, TypeError) as error:
        raise DataError(f"{path} cannot be read ({error!r}). Restore it, or delete it.") from error


def record_progress(folder: str | Path, step: int) -> None:
    """Note the last finished step, where `find` stops. A failure only makes it search on to the planned end."""
    with suppress(OSError):
        (Path(folder) / _PROGRESS).write_text(f"{step}\n")


def recorded_progress(folder: Path) -> int | None:
    """The step that `record_progress` noted last in this launch, if any."""
    with suppress(OSError, ValueError):
        return int((folder / _PROGRESS).read_text())
    return None


def read_history(folder: Path) -> list[Launch]:
    """A run's launches, oldest first."""
    return _read(path if (path := folder / TRAINERS_HISTORY).exists() else folder / HISTORY)


def _read(path: Path) -> list[Launch]:
    try:
        history = json.loads(path.read_bytes())
        if history["format"] <= _FORMAT:
            first, *later = (Launch(**launch) for launch in history["launches"])
            return [first, *later]
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Name the trainer.output_dir of a run.") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DataError(f"{path} is not a run's history ({error!r}). Restore it, or delete it.") from error
    raise ResumeError(f"{path} has format {history['format']}, and this release reads {_FORMAT}. Upgrade aligner-data.")


@contextmanager
def _writing(folder: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{folder} cannot be written: {error}. Free some space, or choose another folder.") from error
