"""`GRPOTrainer`: each step generates from the prompts of one `Batch`, and trains on the completions once."""

import copy
import functools
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from typing import Any

import torch

from aligner_data import Batch, ConfigError
from aligner_data.huggingface.hooks import replaced, require
from aligner_data.huggingface.micro_batches import MicroBatch
from aligner_data.huggingface.prompts import PromptRows
from aligner_data.huggingface.trl_adapters import TrlAdapter

_MEANS_OVER_COMPLETIONS = ("grpo", "sapo", "dr_grpo", "luspo")  # the other losses divide by the step's real tokens


class GrpoAdapter(TrlAdapter):
    """A `GRPOTrainer` that takes `data=`, the data config, in place of `train_dataset` and `eval_dataset`."""

    arguments_class = "GRPOConfig"
    data_needed = "data.task=ppo"
    required_attributes = (*TrlAdapter.required_attributes, "_step", "_buffered_inputs", "_pending_extra_logs")
    required_methods = (
        *TrlAdapter.required_methods,
        "_calculate_rewards",
        "_generate",
        "_generate_and_score_completions",
        "_tokenize_prompts",
    )

    def training_step(self, model: Any, inputs: list[MicroBatch], num_items_in_batch: None = None) -> torch.Tensor:
        """Run a step. TRL generates for all the rows in its first pass, and then trains on a part of them in each."""
        passes = len(inputs)
        model.train()
        self._step, self._buffered_inputs, self.current_gradient_accumulation_steps = 0, None, passes
        with replaced(
            self.args,
            steps_per_generation=passes,
            gradient_accumulation_steps=passes,
            per_device_train_batch_size=len(inputs[0].inputs) // passes,
        ):
            return super().training_step(model, inputs)

    def compute_loss(self, model: Any, inputs: Any, *others: Any, **keywords: Any) -> torch.Tensor:
        """TRL's loss, with filler taken out of its denominator."""
        loss = super().compute_loss(model, inputs, *others, **keywords)
        return loss / self._prompt_rows.real_share if self.loss_type in _MEANS_OVER_COMPLETIONS else loss

    def _check_data(self, args: Any) -> None:
        super()._check_data(args)
        require(self._library_module, ["gather"])
        config = self.data.config
        if config.samples_per_prompt < 2 or config.max_new_tokens < 1:
            raise ConfigError(
                f"GRPO compares the completions of each prompt, but data.samples_per_prompt={config.samples_per_prompt}"
                f" and data.max_new_tokens={config.max_new_tokens}. Use at least 2 completions, of at least 1 token."
            )

    def _can_train_on(self, keys: set[str]) -> bool:
        return keys == {"input_ids", "attention_mask"}

    def _settings_from_data(self, args: Any) -> dict[str, int]:
        """The data config in TRL's terms, which count completions where it counts prompts."""
        config, generations = self.data.config, self.data.config.samples_per_prompt
        return {
            "num_generations": generations,
            "num_generations_eval": generations,
            "max_completion_length": config.max_new_tokens,
            "per_device_train_batch_size": config.micro_batch_size * generations,
            "per_device_eval_batch_size": (config.validation_micro_batch_size or config.micro_batch_size) * generations,
            "generation_batch_size": config.global_batch_size * generations,
            "steps_per_generation": config.global_batch_size // (config.micro_batch_size * args.world_size),
        }

    def _agreeing_arguments(self, args: Any) -> dict[str, tuple[Any, ...]]:
        agreeing = super()._agreeing_arguments(args)
        for name, value in self._settings_from_data(args).items():
            agreeing[name] = (value, *agreeing.get(name, ()))
        # GRPOConfig works each of these two out from the other, and both from its defaults if neither is set.
        is_unset = args.steps_per_generation == args.gradient_accumulation_steps
        if is_unset or args.generation_batch_size in agreeing["generation_batch_size"]:
            agreeing |= {name: (getattr(args, name),) for name in ("steps_per_generation", "generation_batch_size")}
        return {**agreeing, "pad_to_multiple_of": (args.pad_to_multiple_of,)}  # TRL pads the completions itself

    def _arguments_for_trainer(self, args: Any) -> Any:
        args = copy.copy(args)
        vars(args).update(self._settings_from_data(args))
        return args

    def _micro_batches(self, batch: Batch) -> list[MicroBatch]:
        rows = self._rows_of(batch, slice(None))
        fewest = -(-len(rows) // self.args.per_device_train_batch_size)
        passes = next(number for number in count(fewest) if len(rows) % number == 0)
        return [MicroBatch(inputs=rows, count=len(rows) / passes, weight=1.0) for _ in range(passes)]

    def _validation_micro_batches(self, batch: Batch) -> list[MicroBatch]:
        micro_batches, size = [], self.args.per_device_eval_batch_size
        for start in range(0, size * len(batch.micro_batches), size):
            rows = self._rows_of(batch, slice(start, start + size))
            if rows:
                # TRL's metrics are those of all ranks, so each rank stands for an equal part of the real rows.
                micro_batches.append(MicroBatch(inputs=rows, count=len(rows) * rows.real_share, weight=1.0))
        return micro_batches

    def _rows_of(self, batch: Batch, part: slice) -> PromptRows:
        assert batch.prompts is not None
        return PromptRows(batch.prompts[part], batch.extras[part], self._columns)

    @functools.cached_property
    def _columns(self) -> set[str]:
        """The columns of every source, so that a reward function gets the same arguments at each step."""
        return {name for source in self.data.report().values() for name in source["unused_columns"]}

    def _running(self, micro_batch: MicroBatch) -> AbstractContextManager[None]:
        self._prompt_rows: PromptRows = micro_batch.inputs
        # In training, TRL measures a whole step's completions at once.
        return nullcontext() if self.model.training else self._weighing_metrics(micro_batch)

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return self._prompt_rows.input_ids, None, {}

    def _generate(self, prompts: list[Any]) -> Any:
        """Generate for filler too, since ranks may have to generate together, but leave it out of the lengths."""
        is_real, gather = self._prompt_rows.is_real, self.accelerator.gather

        def gather_real(values: torch.Tensor) -> torch.Tensor:
            gathered = gather(values)
            return gathered[is_real.to(gathered.device)] if gathered.shape == is_real.shape else gathered

        with replaced(self.accelerator, gather=gather_real):
            return super()._generate(prompts)

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> torch.Tensor:
        """Score only the real rows. Filler gets NaN, which TRL gives no advantage and leaves out of its means."""
        real = self._prompt_rows.real
        rewards = torch.full((len(prompts), len(self.reward_funcs)), torch.nan, device=self.accelerator.device)
        if real:
            with replaced(self._library_module, gather=lambda local: local):
                columns = (inputs, prompts, completions, completion_ids_list)
                rewards[:real] = super()._calculate_rewards(*(column[:real] for column in columns))
        for values in self._pending_extra_logs.values():
            values += [None] * (len(prompts) - real)
        return self.accelerator.gather(rewards)

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        scored, rows = super()._generate_and_score_completions(inputs), self._prompt_rows
        if rows.has_filler:
            scored["completion_mask"][rows.real :] = 0
            scored["num_items_in_batch"] = self.accelerator.gather(scored["completion_mask"].sum()).sum()
            self._metrics["train" if self.model.training else "eval"]["frac_reward_zero_std"][-1] /= rows.real_share
        return scored
