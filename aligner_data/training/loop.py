"""The loop that SFT, DPO and PPO share: train, validate, save, and go on from where the last launch stopped."""

import logging
import random
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader
from tqdm import tqdm

from aligner_data import Batch, DataModule, DataState
from aligner_data.config.training import TrainerConfig, TrainingConfig, end_of_skip
from aligner_data.errors import ConfigError
from aligner_data.training import journal, ranks
from aligner_data.training.dpo import Dpo
from aligner_data.training.last_step import last_step_of
from aligner_data.training.metrics import Metrics
from aligner_data.training.model import build_model
from aligner_data.training.objective import Objective
from aligner_data.training.optimizer import Optimizer
from aligner_data.training.ppo import Ppo
from aligner_data.training.preemption import Preemption, outlive_sigterm
from aligner_data.training.run_folder import RunFolder
from aligner_data.training.sft import Sft
from aligner_data.training.trainable import check_trainable

logger = logging.getLogger(__name__)


def train(data: DataModule, config: TrainingConfig) -> bool:
    """Train, or go on from the newest checkpoint in the run's folder. Every rank must call it.

    Returns True if the run has reached its end, and False if it saved and stopped after a SIGTERM.
    """
    # First of all, as ranks that differ could fail below on some ranks only, or leave the others waiting.
    data.check_ranks(data.initial_state())
    check_trainable(data.config)
    _refuse_all_but_text(data)
    objective = _build_objective(data, config)
    optimizer = Optimizer(objective.modules.to(ranks.device()), config)
    folder = RunFolder(data, config, objective.modules, optimizer)
    with folder.locked():
        state = folder.restore()
        data.check_ranks(state)  # each rank has read the checkpoint through its own mount
        last_step = last_step_of(data, state, config.trainer)
        if state.step >= last_step:
            logger.info("The run is complete. To go on, raise trainer.max_steps or trainer.max_epochs.")
            return True
        loop = _Loop(data, config.trainer, objective, optimizer, folder, last_step)
        state = loop.run(state)
    logger.info("Saved step %d of %d in %s.", state.step, last_step, config.trainer.output_dir)
    return state.step >= last_step


class _Loop:
    """Holds what stays fixed during a launch. The position is the `state` that its methods pass along."""

    def __init__(
        self,
        data: DataModule,
        config: TrainerConfig,
        objective: Objective,
        optimizer: Optimizer,
        folder: RunFolder,
        last_step: int,
    ) -> None:
        self._data, self._config, self._objective, self._optimizer = data, config, objective, optimizer
        self._folder, self._last_step = folder, last_step
        self._preemption = Preemption()

    def run(self, state: DataState) -> DataState:
        """Go on from `state` to the last step or a SIGTERM, and return the state that was saved."""
        bar = tqdm(initial=state.step, total=self._last_step, unit="step", disable=ranks.rank() > 0)
        with self._preemption.watching(), bar:
            self._folder.begin(state, self._last_step)
            if state.step == 0:
                self._validate(state)
                state = state.advance_validation()
            stopping = False
            while not stopping:
                if skipped := self._steps_to_skip(state):
                    state, stopping = self._after_step(self._data.skip(state, skipped))
                    continue
                for batch in _on_device(self._data.train_dataloader(state)):
                    state, loss = self._train_step(batch, state)
                    bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
                    bar.update(state.step - bar.n)
                    state, stopping = self._after_step(state)
                    if stopping or self._steps_to_skip(state):
                        break
        return state

    def _after_step(self, state: DataState) -> tuple[DataState, bool]:
        """Validate and save where due, and say whether to stop."""
        finished = state.step >= self._last_step
        if _is_due(state, self._config.val_check_interval):
            self._validate(state)
            state = state.advance_validation()
        elif finished:
            # Not counted in the state: if the run is made longer, it validates as an unbroken one does.
            self._validate(state)
        stopping = finished or self._preemption.requested()
        if stopping or _is_due(state, self._config.save_interval):
            self._folder.save(state)
        return state, stopping

    def _train_step(self, batch: Batch, state: DataState) -> tuple[DataState, float]:
        # Seeding each step leaves no generator to save, and works on any number of ranks.
        transformers.set_seed(random.Random(f"{state.seed} {state.step} {ranks.rank()}").getrandbits(32))
        learning_rate = self._optimizer.start_step(state.step + 1)
        metrics = Metrics()
        self._objective.train_step(batch, state, self._optimizer, metrics)
        means = metrics.means()
        state = state.advance(batch)
        entry: dict[str, Any] = {"step": state.step, "consumed_samples": state.consumed_samples, **means}
        entry |= {"learning_rate": learning_rate, "global_sample_ids": batch.global_sample_ids}
        entry["global_sample_parts"] = batch.global_sample_parts
        self._folder.record(journal.STEPS, entry)
        return state, means["loss"]

    @torch.no_grad()
    def _validate(self, state: DataState) -> None:
        if not self._config.val_check_interval:
            return
        for name, loader in self._data.validation_dataloaders(state).items():
            metrics = Metrics()
            with tqdm.external_write_mode():
                logger.info("Step %d: evaluating %d batches of %s.", state.step, len(loader), name)
            for batch in _on_device(loader):
                self._objective.evaluate(batch, metrics)
            means = metrics.means()
            self._folder.record(journal.VALIDATION, {"step": state.step, "name": name, **means})
            with tqdm.external_write_mode():
                summary = ", ".join(f"{metric} {mean:.4f}" for metric, mean in means.items())
                logger.info("Step %d, %s: %s", state.step, name, summary)

    def _steps_to_skip(self, state: DataState) -> int:
        end = end_of_skip(self._config.skip_steps, state.step + 1) or state.step
        return min(end, self._last_step) - state.step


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


def _build_objective(data: DataModule, config: TrainingConfig) -> Objective:
    model = build_model(config.model.name, data)
    if data.config.task == "dpo":
        return Dpo(model, config.dpo)
    return Ppo(model, data, config.ppo) if data.config.task == "ppo" else Sft(model)


def _is_due(state: DataState, interval: int | None) -> bool:
    return state.step % interval == 0 if interval else False


def _on_device(loader: DataLoader[Any]) -> Iterator[Batch]:
    loader.worker_init_fn = outlive_sigterm
    return (batch.to(ranks.device()) for batch in loader)
