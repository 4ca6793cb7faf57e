"""The data state beside the trainer's own count of steps, in its epochs and in its checkpoints."""

import json
import math
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from aligner_data import Batch, DataModule, DataState, ResumeError

STATE_FILE = "data_state.json"


class DataProgress(TrainerCallback):
    """Advances the state together with the trainer's `global_step`, and ends its epochs where the data's end.

    It is no `ExportableState`, which the trainer saves but hands back only by building a new callback.
    """

    def __init__(self, data: DataModule) -> None:
        self.data = data
        self.state = data.initial_state()
        self.first_step = 0  # where the latest call of train() began
        self.batch: Batch | None = None  # the one that is being trained on

    def start(self, checkpoint: str | None) -> None:
        """Go to where `checkpoint` stood, or to the beginning."""
        self.state = self.data.initial_state() if checkpoint is None else self._restored(Path(checkpoint))
        self.first_step = self.state.step

    def save(self, checkpoint: Path) -> None:
        """Write the state into a checkpoint's folder."""
        checkpoint.mkdir(parents=True, exist_ok=True)
        (checkpoint / STATE_FILE).write_text(json.dumps(self.state.to_dict()), encoding="utf-8")

    def steps_of(self, epochs: float) -> int:
        """The steps of a whole run of `epochs` epochs, which may differ in length."""
        start, end = self._bounds(int(epochs), self.state)
        return start + math.ceil(epochs % 1 * (end - start))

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

    def _bounds(self, epoch: int, state: DataState) -> tuple[int, int]:
        return self.data.total_steps(epoch, state), self.data.total_steps(epoch + 1, state)

    def _restored(self, checkpoint: Path) -> DataState:
        trainer_state = _read(checkpoint / "trainer_state.json", "Resume from a checkpoint that was saved to its end.")
        saved = _read(
            checkpoint / STATE_FILE,
            "Without it, where the run stood in its data is unknown. If a trainer without data= saved this "
            "checkpoint, start a new run from its weights: pass the folder as the model.",
        )
        state = self.data.restore(saved)
        if state.step != trainer_state["global_step"]:
            raise ResumeError(
                f"{checkpoint} holds the data state of step {state.step} and the trainer's state of step "
                f"{trainer_state['global_step']}. Resume from a checkpoint as the trainer saved it."
            )
        return state


def _read(path: Path, fix: str) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise ResumeError(f"{path} cannot be read: {getattr(error, 'strerror', error)}. {fix}") from error
