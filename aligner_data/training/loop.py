"""The loop that SFT, DPO and PPO share: train, validate, save, and go on from where the last launch stopped."""

import logging
import random
import signal
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader
from tqdm import tqdm

from aligner_data import Batch, DataModule, DataState
from aligner_data.config.training import TrainingConfig, end_of_skip, last_step_of
from aligner_data.errors import ConfigError
from aligner_data.training import journal, ranks
from aligner_data.training.model import build_model
from aligner_data.training.optimizer import Optimizer
from aligner_data.training.ppo import Ppo
from aligner_data.training.run_folder import RunFolder
from aligner_data.training.supervised import Dpo, Sft, Supervised

_GRACE_SECONDS = 30  # what torchrun and Kubernetes wait between SIGTERM and SIGKILL

logger = logging.getLogger(__name__)


class Loop:
    """One launch of a run. The position is the `state` that its methods pass along, and every rank calls them."""

    def __init__(self, data: DataModule, config: TrainingConfig) -> None:
        # First of all, as ranks that differ could fail below on some ranks only, or leave the others waiting.
        data.check_ranks(data.initial_state())
        _refuse_all_but_text(data)
        self._data, self._config, self._objective = data, config.trainer, _objective(data, config)
        # All that an objective remembers between steps is in its modules, which checkpoints hold.
        modules = self._objective.modules.to(ranks.device())
        self._optimizer = Optimizer(modules, config)
        self._folder = RunFolder(data, config, modules, self._optimizer)
        self._has_sigterm = False

    def run(self) -> bool:
        """Train, from the folder's newest checkpoint if it has one. Returns False if a SIGTERM stopped the run."""
        with self._folder.locked():
            state = self._folder.restore()
            self._data.check_ranks(state)  # each rank has read the checkpoint through its own mount
            last_step = last_step_of(self._config, lambda epochs: self._data.total_steps(epochs, state))
            if state.step >= last_step:
                logger.info("The run is complete. To go on, raise trainer.max_steps or trainer.max_epochs.")
                return True
            # A checkpoint from the middle of a step would be of no use, so the signal is only noted.
            handler = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_has_sigterm", True))
            try:
                state = self._train(state, last_step)
            finally:
                signal.signal(signal.SIGTERM, handler)
        logger.info("Saved step %d of %d in %s.", state.step, last_step, self._config.output_dir)
        return state.step >= last_step

    def _train(self, state: DataState, last_step: int) -> DataState:
        """Go on to the last step or a SIGTERM, and return the state that was saved."""
        self._folder.begin(state, last_step)
        if state.step == 0:
            self._validate(state)
            state = state.advance_validation()
        batches: Iterator[Batch] = iter(())
        with tqdm(initial=state.step, total=last_step, unit="step", disable=ranks.rank() > 0) as bar:
            while True:
                if end := end_of_skip(self._config.skip_steps, state.step + 1):
                    state, batches = self._data.skip(state, min(end, last_step) - state.step), iter(())
                elif batch := next(batches, None):
                    state, loss = self._train_step(batch, state)
                    bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
                else:
                    batches = _on_device(self._data.train_dataloader(state))
                    continue
                bar.update(state.step - bar.n)
                if _is_due(state, self._config.val_check_interval):
                    self._validate(state)
                    state = state.advance_validation()
                elif state.step == last_step:
                    # Not counted in the state: if the run is made longer, it validates as an unbroken one does.
                    self._validate(state)
                stops = state.step == last_step or any(ranks.gather(self._has_sigterm))
                if stops or _is_due(state, self._config.save_interval):
                    self._folder.save(state)
                if stops:
                    return state

    def _train_step(self, batch: Batch, state: DataState) -> tuple[DataState, float]:
        # Seeding each step leaves no generator to save, and works on any number of ranks.
        transformers.set_seed(random.Random(f"{state.seed} {state.step} {ranks.rank()}").getrandbits(32))
        learning_rate, metrics = self._optimizer.start_step(state.step + 1), ranks.Metrics()
        self._objective.train_step(batch, state, self._optimizer, metrics)
        means, state = metrics.means(), state.advance(batch)
        entry: dict[str, Any] = {"step": state.step, "consumed_samples": state.consumed_samples, **means}
        entry |= {"learning_rate": learning_rate, "global_sample_ids": batch.global_sample_ids}
        self._folder.record(journal.STEPS, entry | {"global_sample_parts": batch.global_sample_parts})
        return state, means["loss"]

    @torch.no_grad()
    def _validate(self, state: DataState) -> None:
        if not self._config.val_check_interval:
            return
        for name, loader in self._data.validation_dataloaders(state).items():
            with tqdm.external_write_mode():
                logger.info("Step %d: evaluating %d batches of %s.", state.step, len(loader), name)
            metrics = ranks.Metrics()
            for batch in _on_device(loader):
                self._objective.evaluate(batch, metrics)
            means = metrics.means()
            with tqdm.external_write_mode():
                summary = ", ".join(f"{metric} {mean:.4f}" for metric, mean in means.items())
                logger.info("Step %d, %s: %s", state.step, name, summary)
            self._folder.record(journal.VALIDATION, {"step": state.step, "name": name, **means})


def _refuse_all_but_text(data: DataModule) -> None:
    for source, report in data.report().items():
        if report["tokens"] is None:
            raise ConfigError(
                f"The source {source} is a torch Dataset, whose items aligner-data train cannot read. "
                "Give a file or `records`, or use the DataModule in your own loop."
            )
        if "images" in report:
            raise ConfigError(
                f"The source {source} has images, and aligner-data train trains only models for text. Use "
                "with_data_module, or the DataModule in your own loop."
            )


def _objective(data: DataModule, config: TrainingConfig) -> Supervised | Ppo:
    model = build_model(config.model.name, data)
    if data.config.task == "dpo":
        return Dpo(model, config.dpo)
    return Ppo(model, data, config.ppo) if data.config.task == "ppo" else Sft(model)


def _is_due(state: DataState, interval: int | None) -> bool:
    return state.step % interval == 0 if interval else False


def _on_device(loader: DataLoader[Any]) -> Iterator[Batch]:
    loader.worker_init_fn = _outlive_sigterm
    return (batch.to(ranks.device()) for batch in loader)


def _outlive_sigterm(_worker_id: int) -> None:
    """Schedulers signal workers too, and torch fails a step whose worker has died."""
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_GRACE_SECONDS))
