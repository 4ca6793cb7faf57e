"""The data state beside the trainer's own count of steps, in its epochs and in its checkpoints."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from aligner_data import Batch, DataModule, DataState, ResumeError

STATE_FILE = "data_state.json"


class DataProgress(TrainerCallback):
    """Advances the state together with the trainer's `global_step`, and ends its epochs where the data's end.

    It is no `ExportableState`, which the trainer saves but hands back only by building a new callback.
    """

    def __init__(self, data: DataModule, after_step: Callable[[], None]) -> None:
        self._after_step = after_step
        self.start(data, data.initial_state())

    def start(self, data: DataModule, state: DataState) -> None:
        """Go to where a call of `train()` begins."""
        self.data, self.state, self.first_step = data, state, state.step
        self.batch: Batch | None = None  # the one that is being trained on

    def save(self, checkpoint: Path) -> None:
        """Write the state into a checkpoint's folder."""
        checkpoint.mkdir(parents=True, exist_ok=True)
        (checkpoint / STATE_FILE).write_text(json.dumps(self.state.to_dict()), encoding="utf-8")

    def last_step(self, args: Any) -> int:
        """The steps of the whole run, whose epochs may differ in length."""
        if args.max_steps > 0:
            return args.max_steps
        start, end = self._bounds(int(args.num_train_epochs), self.state)
        return start + math.ceil(args.num_train_epochs % 1 * (end - start))

    def epochs_at(self, state: DataState) -> float:
        """The epochs that lie before `state`, with the fraction of its own."""
        start, end = self._bounds(state.epoch, state)
        return state.epoch + (state.step - start) / (end - start)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Count the batch as consumed."""
        assert self.batch is not None
        before, self.state, self.batch = self.state, self.state.advance(self.batch), None
        state.epoch = self.epochs_at(self.state)
        if self.state.epoch != before.epoch:
            control.should_epoch_stop = True
        self._after_step()

    def _bounds(self, epoch: int, state: DataState) -> tuple[int, int]:
        return self.data.total_steps(epoch, state), self.data.total_steps(epoch + 1, state)


def saved_state(checkpoint: Path) -> dict[str, Any]:
    """The data state in a checkpoint's folder, as it was saved."""
    trainer_state = _read(checkpoint / "trainer_state.json", "Resume from a checkpoint that was saved to its end.")
    saved = _read(
        checkpoint / STATE_FILE,
        "Without it, where the run stood in its data is unknown. If a trainer without with_data_module saved this "
        "checkpoint, start a new run from its weights: pass the folder as the model.",
    )
    if isinstance(saved, dict) and saved.get("step", trainer_state["global_step"]) != trainer_state["global_step"]:
        raise ResumeError(
            f"{checkpoint} holds the data state of step {saved['step']} and the trainer's state of step "
            f"{trainer_state['global_step']}. Resume from a checkpoint as the trainer saved it."
        )
    return saved


def _read(path: Path, fix: str) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise ResumeError(f"{path} cannot be read: {getattr(error, 'strerror', error)}. {fix}") from error
