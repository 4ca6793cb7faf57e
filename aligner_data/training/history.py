"""`history.json`: how each launch of a run began, which is all it takes to recompute any step's samples."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from aligner_data.errors import DataError, ResumeError
from aligner_data.training.writing import writing

FILE_NAME = "history.json"
_FORMAT = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch:
    """One start of a run. It governs the steps after `state["step"]`, up to the next launch's.

    Attributes:
        state: The data state that it began at, as `DataState.to_dict` stores it.
        data: The `data` node, without its secrets.
        dp_size: The number of ranks.
        skip_steps: The value of `trainer.skip_steps`.
        last_step: The step at which it was to end.
        needs_login: The config keys of the sources whose secrets were left out of `data`.
    """

    state: dict[str, Any]
    data: dict[str, Any]
    dp_size: int
    skip_steps: list[list[int]]
    last_step: int
    needs_login: list[str] = dataclasses.field(default_factory=list)


def read_history(output_dir: Path) -> list[Launch]:
    """Read how a run was launched.

    Args:
        output_dir: The run's folder.

    Returns:
        The launches, oldest first.

    Raises:
        DataError: The file is missing or damaged.
        ResumeError: A newer release wrote it.
    """
    path = output_dir / FILE_NAME
    try:
        history = json.loads(path.read_bytes())
        if history["format"] <= _FORMAT:
            return [Launch(**launch) for launch in history["launches"]]
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Name the trainer.output_dir of a run.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{path} is not a run's history ({error!r}). Restore it, or delete it.") from error
    raise ResumeError(f"{path} has format {history['format']}, and this release reads {_FORMAT}. Upgrade aligner-data.")


def write_history(output_dir: Path, earlier: list[Launch], launch: Launch) -> None:
    """Record a launch.

    Args:
        output_dir: The run's folder.
        earlier: The launches so far. Those whose steps will be trained again are left out.
        launch: The one that is starting.

    Raises:
        DataError: The file cannot be written.
    """
    launches = [*(other for other in earlier if other.state["step"] < launch.state["step"]), launch]
    history = {"format": _FORMAT, "launches": [dataclasses.asdict(each) for each in launches]}
    with writing(output_dir / FILE_NAME) as file:
        file.write(json.dumps(history, indent=1).encode())
