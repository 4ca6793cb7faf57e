"""A run's output folder: what it resumes from, and what it records. Every rank calls; rank 0 writes."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from aligner_data import DataModule, DataState
from aligner_data.cache.lock import Lock, locking
from aligner_data.config.training import TrainingConfig, end_of_skip
from aligner_data.errors import ConfigError, DataError, ResumeError
from aligner_data.history import HISTORY, record_launch
from aligner_data.training import checkpoints, journal, ranks
from aligner_data.training.optimizer import Optimizer

# A job that was just told to stop may still be saving when its successor starts.
_LOCK_WAIT_SECONDS = 10
_START_ANEW = "To start a new run, set another trainer.output_dir."

logger = logging.getLogger(__name__)


class RunFolder:
    """Ties the data, the weights and the optimizer to `trainer.output_dir`."""

    def __init__(
        self, data: DataModule, config: TrainingConfig, modules: torch.nn.ModuleDict, optimizer: Optimizer
    ) -> None:
        self._data, self._trainer, self._modules, self._optimizer = data, config.trainer, modules, optimizer
        self._identity = {"data.task": data.config.task, "model.name": config.model.name}
        task = data.config.task
        loss = {} if task == "sft" else asdict(getattr(config, task))
        self._loss_settings = {f"{task}.{key}": setting for key, setting in loss.items()}
        self._path = Path(config.trainer.output_dir)
        self._checkpoint: Path | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second job out of the folder, where the two would overwrite each other."""
        with ExitStack() as stack:
            self._lock(stack)
            yield

    def restore(self) -> DataState:
        """Load the checkpoint to go on from, if there is one, and return the data state. It writes nothing."""
        self._checkpoint = path = self._choose_checkpoint()
        if path is None:
            return self._data.initial_state()
        saved = checkpoints.load_checkpoint(path)
        if lacking := [key for key in ("identity", "model", "optimizer", "schedule", "data") if key not in saved]:
            raise ResumeError(f"{path} lacks {', '.join(lacking)}, which a resume needs. Use a checkpoint as saved.")
        for key, value in self._identity.items():
            if saved["identity"][key] != value:
                raise ResumeError(f"{path} was trained with {key}={saved['identity'][key]}, not {value}. {_START_ANEW}")
        try:
            state = self._data.restore(saved["data"])
        except ResumeError as error:
            advice = "For a new run, set another trainer.output_dir."
            raise ResumeError(f"{path} cannot be resumed. {error} {advice}") from error
        try:
            self._modules.load_state_dict(saved["model"])
        except RuntimeError as error:
            raise ResumeError(
                f"The weights in {path} have other shapes than this model's, as after a change of data.tokenizer. "
                + _START_ANEW
            ) from error
        self._optimizer.adam.load_state_dict(saved["optimizer"])
        before = saved["schedule"] | saved.get("loss_settings", {})
        for prefix, settings in (("trainer.", self._optimizer.schedule), ("", self._loss_settings)):
            for key in (key for key in settings if before.get(key, settings[key]) != settings[key]):
                logger.warning("%s%s changes from %s to %s.", prefix, key, before[key], settings[key])
        self._check_skipped_steps(state)
        logger.info("Resuming after step %d, from %s.", state.step, path)
        return state

    @ranks.on_first
    def begin(self, state: DataState, last_step: int) -> None:
        """Record this launch, and forget the lines of the steps that it will train again."""
        source, skipped = self._source_folder(), self._trainer.skip_steps
        record_launch(
            self._path, self._data, state, last_step=last_step, skip_steps=skipped, name=HISTORY, continues=source
        )
        for name in (journal.STEPS, journal.VALIDATION):
            with self._writing():
                journal.rewind_journal(source / name, self._path / name, state.step if self._checkpoint else -1)

    @ranks.on_first
    def record(self, file_name: str, entry: dict[str, Any]) -> None:
        """Add a line to one of the journals."""
        with self._writing():
            journal.append_to_journal(self._path / file_name, entry)

    @ranks.on_first
    def save(self, state: DataState) -> None:
        """Write a checkpoint. The random state and the schedule's position are functions of `state`."""
        contents = {
            "identity": self._identity,
            "model": self._modules.state_dict(),
            "optimizer": self._optimizer.adam.state_dict(),
            "schedule": self._optimizer.schedule,
            "loss_settings": self._loss_settings,
            "data": state.to_dict(),
        }
        with self._writing():
            checkpoints.save_checkpoint(self._path, state.step, contents, self._trainer.keep_checkpoints)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError.
            raise DataError(f"{self._path} cannot be written: {error}. Free some space, and start again.") from error

    @ranks.on_first
    def _lock(self, stack: ExitStack) -> None:
        try:
            lock = stack.enter_context(locking(self._path / ".lock", _LOCK_WAIT_SECONDS))
        except OSError as error:
            raise ConfigError(f"trainer.output_dir={self._path} cannot be written: {error}. Choose another.") from error
        if lock is Lock.BUSY:
            raise ConfigError(f"Another job is training in {self._path}. Stop it first. {_START_ANEW}")
        if lock is Lock.UNSUPPORTED:
            logger.warning("%s has no file locks, so nothing keeps a second job out of it.", self._path)

    @ranks.on_first
    def _choose_checkpoint(self) -> Path | None:
        """The folder's own newest comes first, so a restart with the same command never loses progress."""
        own = checkpoints.newest_whole_checkpoint(self._path)
        if self._trainer.resume_from is None:
            return own
        given = Path(self._trainer.resume_from)
        if checkpoints.run_of(given).resolve() == self._path.resolve():
            raise ConfigError(
                f"trainer.resume_from={given} lies in trainer.output_dir, whose later steps would be lost. "
                "Set trainer.output_dir to a new folder."
            )
        if own is not None:
            logger.info("%s has checkpoints of its own, so trainer.resume_from is not read.", self._path)
            return own
        if not checkpoints.is_whole(given):
            nearby = checkpoints.list_checkpoints(given) or checkpoints.list_checkpoints(checkpoints.run_of(given))
            raise ConfigError(
                f"trainer.resume_from={given} is not a whole checkpoint file. "
                f"Name one, such as {', '.join(map(str, nearby)) or 'RUN/checkpoints/step-000000000020.pt'}."
            )
        return given

    def _source_folder(self) -> Path:
        """The folder whose records lead up to the restored state."""
        return self._path if self._checkpoint is None else checkpoints.run_of(self._checkpoint)

    @ranks.on_first
    def _check_skipped_steps(self, state: DataState) -> None:
        if not self._trainer.skip_steps:
            return
        for entry in journal.read_journal(self._source_folder() / journal.STEPS, state.step):
            if end_of_skip(self._trainer.skip_steps, entry["step"]) is not None:
                raise ConfigError(
                    f"trainer.skip_steps holds step {entry['step']}, which {self._checkpoint} has already learnt from. "
                    "Set trainer.resume_from to a checkpoint before it, and trainer.output_dir to a new folder."
                )
