"""`GRPOTrainer`: each step generates from the prompts of one `Batch`, and trains on the completions once."""

import os
from collections.abc import Iterator, Mapping, MutableSequence, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import count
from typing import Any

import pyarrow as pa
import torch
from accelerate.utils import gather_object
from transformers.utils import get_json_schema

from aligner_data import Batch, ConfigError, DataModule
from aligner_data.huggingface.hooks import library_module, replaced, require
from aligner_data.huggingface.micro_batches import MicroBatch
from aligner_data.huggingface.opening import Rows
from aligner_data.huggingface.prompts import Prompt, PromptRows, has_images, rendered_prompt
from aligner_data.huggingface.rows import PROMPT_IDS, Reader, Row, column_names
from aligner_data.huggingface.settings import Keys
from aligner_data.huggingface.trl_adapters import TrlAdapter

_MEANS_OVER_COMPLETIONS = ("grpo", "sapo", "dr_grpo", "luspo")  # the other losses divide by the step's real tokens
_PROMPTS_AT_A_TIME = 1024


class GrpoAdapter(TrlAdapter):
    """A `GRPOTrainer` whose prompts come from a `DataModule`. It also takes `data=`, the data config."""

    task = "ppo"
    arguments_class = "GRPOConfig"
    required_attributes = ("_metrics", "_logs", "_step", "_buffered_inputs", "_pending_extra_logs", "_pending_metrics")
    required_methods = (
        *TrlAdapter.required_methods,
        *("_calculate_rewards", "_generate", "_generate_and_score_completions", "_tokenize_prompts", "_tool_call_loop"),
    )
    max_completion_length: int | None
    _columns: frozenset[str] = frozenset()
    _generating: PromptRows | None = None

    def compute_loss(self, model: Any, inputs: Any, *others: Any, **keywords: Any) -> torch.Tensor:
        """TRL's loss, with filler taken out of its denominator."""
        loss = super().compute_loss(model, inputs, *others, **keywords)
        return loss / self._prompt_rows.real_share if self.loss_type in _MEANS_OVER_COMPLETIONS else loss

    def _refusals(self, keywords: Mapping[str, Any]) -> Iterator[str]:
        require(library_module(type(self)), ["gather"])
        yield from super()._refusals(keywords)
        args, given, self._tool_functions = self.args, self._given, keywords.get("tools")
        generations = given.get("samples_per_prompt", args.num_generations)
        says_the_step = args.generation_batch_size == given.get("global_batch_size", 0) * generations
        if args.steps_per_generation != args.gradient_accumulation_steps and not says_the_step:
            yield (
                f"steps_per_generation={args.steps_per_generation}: One batch of prompts is one optimizer step. Leave "
                "it and generation_batch_size out, and set gradient_accumulation_steps."
            )
        if generations < 2 or given.get("max_new_tokens", 1) < 1:
            yield "data.samples_per_prompt, data.max_new_tokens: GRPO needs at least 2 completions of 1 token."

    def _module(self, keys: Keys, rows: Mapping[str, Rows]) -> DataModule:
        if self._tool_functions and not self._trl_tokenizes:
            add = partial(_with_tools, [get_json_schema(function) for function in self._tool_functions])
            keys = keys | {key: add(keys[key]) for key in {"train", "validation"} & keys.keys()}
            for key in {"blend", "validation_sets"} & keys.keys():
                keys[key] = {name: add(node) for name, node in keys[key].items()}
        data = super()._module(keys, rows)
        # So that the rewards get the same arguments in every step.
        self._columns |= {name for source in data.report().values() for name in source["unused_columns"]}
        return data

    def _rows_of(self, dataset: Any, size: int = 0) -> Rows:
        rows = super()._rows_of(dataset, size)
        # Each rank fetches such rows itself, once for each prompt.
        return rows._replace(source={"dataset": [{}] * len(dataset)}) if "dataset" in rows.source else rows

    def _prepared(self, dataset: Any) -> Any:
        names = column_names(dataset)
        if isinstance(dataset, Sequence) or "prompt" not in names or {"image", "images"} & set(names):
            return dataset
        parts = (self._tokenize_prompts(rows["prompt"])[0] for rows in dataset.iter(_PROMPTS_AT_A_TIME))
        return dataset.add_column(PROMPT_IDS, pa.chunked_array(pa.array(ids, pa.list_(pa.int32())) for ids in parts))

    def _reader(self, dataset: Any) -> Reader | None:
        return _prompt_sample if PROMPT_IDS in column_names(dataset) else None

    def _arguments_to_build(self, keys: Keys) -> dict[str, Any]:
        """TRL sizes its generation, its tables and vLLM by these."""
        args = self.args
        generations = keys.get("samples_per_prompt", args.num_generations)
        fields = {"num_generations": generations, "pad_to_multiple_of": args.pad_to_multiple_of}
        fields["max_completion_length"] = keys.get("max_new_tokens") or args.max_completion_length
        if "global_batch_size" in keys:
            fields["generation_batch_size"] = keys["global_batch_size"] * generations
            per_pass = args.per_device_train_batch_size * args.world_size
            fields["steps_per_generation"] = -(-fields["generation_batch_size"] // per_pass)
        return fields

    def _start(self) -> None:
        super()._start()
        config = self.data.config
        if config.samples_per_prompt != self.num_generations:
            raise ConfigError(f"Set data.samples_per_prompt={self.num_generations}, or build the trainer again.")
        if (length := config.max_new_tokens) not in (0, self.max_completion_length):  # that of a saved run
            self.max_completion_length = length
            if self.use_vllm:
                self.vllm_generation.max_completion_length = length
            else:
                self.generation_config.max_new_tokens = self.generation_kwargs["max_new_tokens"] = length

    def _step_of(self, batch: Batch) -> list[MicroBatch]:
        rows = PromptRows(self._prompts_of(batch, self._rows), self.num_generations, self.args, self._columns)
        most = self._given.get("micro_batch_size", 0) * self.num_generations or self.args.per_device_train_batch_size
        passes = next(number for number in count(-(-len(rows) // most)) if len(rows) % number == 0)
        return [MicroBatch(inputs=rows, count=len(rows) / passes, passes=passes) for _ in range(passes)]

    def _run_step(self, model: Any, micro_batches: list[MicroBatch]) -> torch.Tensor:
        """TRL generates for all the rows in its first pass, and then trains on a part of them in each."""
        passes = len(micro_batches)
        model.train()
        self._step, self._buffered_inputs = 0, None
        with replaced(
            self.args,
            steps_per_generation=passes,
            gradient_accumulation_steps=passes,
            per_device_train_batch_size=len(micro_batches[0].inputs) // passes,
        ):
            return super()._run_step(model, micro_batches)

    def _validation_passes(self, batch: Batch, *, by_row: bool) -> list[MicroBatch]:
        prompts, config, micro_batches = self._prompts_of(batch, self._validation_rows), self.data.config, []
        size = (config.validation_micro_batch_size or config.micro_batch_size) * self.args.world_size
        for start in range(0, len(prompts), size):
            rows = PromptRows(prompts[start : start + size], self.num_generations_eval, self.args, self._columns)
            # TRL's metrics are those of all ranks, so each rank stands for an equal part of the real rows.
            micro_batches.append(MicroBatch(inputs=rows, count=len(rows) * rows.real_share))
        return micro_batches

    def _prompts_of(self, batch: Batch, rows: Mapping[str, Rows]) -> list[Prompt]:
        """Each draw of a step once, in an order whose consecutive slices cost about the same."""
        draws = list({group: place for place, group in enumerate(batch.group_ids)}.values())
        if self.data.config.balance:  # they come longest first
            draws = [place for rank in range(self.args.world_size) for place in draws[rank :: self.args.world_size]]
        source = batch.sample_ids[0].source
        if source in rows and (fetch := rows[source].collate):
            return [Prompt(row) for row in fetch([(batch.sample_ids[place].row, 0) for place in draws])]
        assert batch.prompts is not None
        is_sharded = self.args.world_size > 1 and (self.is_fsdp_enabled or self.is_deepspeed_enabled)
        if is_sharded and len({bool(prompt.get("images")) for prompt in batch.prompts}) > 1:
            raise ConfigError(
                "This step has prompts with images and prompts without. GRPOTrainer would run the vision tower on "
                "only some ranks, which hangs a sharded model. Use DDP, or give every prompt an image."
            )
        return [rendered_prompt(batch.prompts[place], batch.extras[place]) for place in draws]

    def _running(self, micro_batch: MicroBatch) -> AbstractContextManager[None]:
        self._prompt_rows: PromptRows = micro_batch.inputs
        # In training, TRL measures a whole step's completions at once.
        return nullcontext() if self.model.training else self._weighing_metrics(micro_batch)

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[Any, ...]:
        rows = self._generating
        if not (rows and rows.input_ids[0]):
            return super()._tokenize_prompts(prompts)
        if not any(map(has_images, rows)):
            return rows.input_ids, *super()._tokenize_prompts(["."])[1:]  # what this version of TRL gives beside text
        # TRL processes the images once more to score the completions, so its way has to be the data's.
        input_ids, images, *others = super()._tokenize_prompts(prompts)
        if [list(each) for each in input_ids] != rows.input_ids:
            raise ConfigError(
                "GRPOTrainer gives prompts with images other tokens than the data has. Set sizes on the processor in "
                "place of data.processor_kwargs, and give the trainer the rows' tools and template arguments."
            )
        return input_ids, [own or [] for own in images], *others

    def _generate(self, prompts: list[Any]) -> Any:
        """Generate for filler too, since ranks may have to generate together, but leave it out of the lengths."""
        is_real, gather = self._prompt_rows.is_real, self.accelerator.gather

        def gather_real(values: torch.Tensor) -> torch.Tensor:
            gathered = gather(values)
            is_by_row = values.ndim and gathered.shape == is_real.shape
            return gathered[is_real.to(gathered.device)] if is_by_row else gathered

        with replaced(self.accelerator, gather=gather_real), replaced(self, _generating=self._prompt_rows):
            return super()._generate(prompts)

    def _tool_call_loop(self, prompts: Any, prompt_ids: Any, ids: Any, completions: Any, *others: Any) -> Any:
        for completion in completions[self._prompt_rows.real :]:
            completion[0].pop("tool_calls", None)  # a tool may have effects, so filler calls none
        return super()._tool_call_loop(prompts, prompt_ids, ids, completions, *others)

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> torch.Tensor:
        """Score only the real rows. Filler gets NaN, which TRL gives no advantage and leaves out of its means."""
        real = self._prompt_rows.real
        rewards = torch.full((len(prompts), len(self.reward_funcs)), torch.nan, device=self.accelerator.device)
        if real:
            with replaced(library_module(type(self)), gather=lambda local: local):
                by_row = (inputs, prompts, completions, completion_ids_list)
                rewards[:real] = super()._calculate_rewards(*(each[:real] for each in by_row))
        if self._prompt_rows.real_share < 1:
            # Older versions of TRL gather what was logged name by name, and hang if a rank with only filler has none.
            columns, metrics = self._pending_extra_logs, self._pending_metrics
            for name in set(gather_object(list(columns))):
                columns[name] += [None] * (len(prompts) - real)
            logged = gather_object(list(metrics.items()))
            metrics.clear()
            for name, values in logged:
                metrics[name] += values
        return self.accelerator.gather(rewards)

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        # TRL sizes some columns of its table of completions as it is built, and the others here.
        with replaced(self.args, generation_batch_size=self._logs["prompt"].maxlen):
            scored, rows = super()._generate_and_score_completions(inputs), self._prompt_rows
        if rows.real_share < 1:
            scored["completion_mask"][rows.real :] = 0
            targets = scored["completion_mask"] * scored.get("tool_mask", 1)
            scored["num_items_in_batch"] = self.accelerator.gather(targets.sum()).sum()
            self._metrics["train" if self.model.training else "eval"]["frac_reward_zero_std"][-1] /= rows.real_share
        return scored


def _prompt_sample(row: Row) -> Keys:
    extras = {name: row[name] for name in row if name not in ("prompt", PROMPT_IDS)}
    return {"input_ids": [row[PROMPT_IDS]], "extras": extras}


def _with_tools(tools: list[dict[str, Any]], node: Any) -> Any:
    """A source of the data config, with the trainer's tools for the chats that have none."""
    if node is None or isinstance(node, int | float):
        return node
    if isinstance(node, Mapping) and {"path", "records"} & node.keys():
        return {"tools": tools, **{key: node[key] for key in node if node[key] is not None}}
    first = next(iter(node), None) if isinstance(node, MutableSequence) else node
    return {"path" if isinstance(first, str | os.PathLike) else "records": node, "tools": tools}
