"""Train a megatron-core GPTModel on the `megatron` layout, through megatron-core's own schedule.

It runs on one CPU process. `on_the_cpu` stands in for CUDA, and a real run leaves it out.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from aligner_data import Batch, DataModule

with warnings.catch_warnings(action="ignore"):  # of the GPU libraries that are not installed
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer import TransformerConfig

MAX_LENGTH = 256


def build_model(vocabulary_size: int) -> GPTModel:
    """This pipeline stage of a small model."""
    config = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=2,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        pipeline_model_parallel_size=parallel_state.get_pipeline_model_parallel_world_size(),
        pipeline_dtype=torch.float32,
        # Each micro-batch is padded to its own longest row, so pipeline stages must tell each other its shape.
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # the default refuses variable lengths, even with no experts
        # Otherwise the schedule averages the micro-batches' means, and the loss depends on the split.
        calculate_per_token_loss=True,
    )
    return GPTModel(
        config,
        get_gpt_layer_local_spec(),
        vocab_size=vocabulary_size,
        max_sequence_length=MAX_LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )


def forward_step(micro_batches: Iterator[dict[str, Any]], model: GPTModel) -> tuple[torch.Tensor, Callable[..., Any]]:
    """What a schedule calls for each micro-batch."""
    micro_batch = next(micro_batches)
    tokens, loss_mask = micro_batch["tokens"], micro_batch["loss_mask"]
    # True hides a token. Padding is on the right, so a causal mask is enough; Transformer Engine needs none.
    future = torch.ones(1, 1, tokens.shape[1], tokens.shape[1], dtype=torch.bool, device=tokens.device).triu(1)
    output = model(tokens, micro_batch["position_ids"], future, labels=micro_batch["labels"])

    def loss_function(token_losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, float]]:
        loss_sum = (token_losses * loss_mask).sum()
        return loss_sum, loss_mask.sum().int(), {"loss_sum": loss_sum.item()}

    return output, loss_function


def forward_backward(model: GPTModel, batch: Batch) -> float:
    """Return this rank's part of the step's mean token loss, and leave its gradient in `model`."""
    reports = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(batch.micro_batches),
        model=model,
        num_microbatches=len(batch.micro_batches),
        seq_length=MAX_LENGTH,
        micro_batch_size=len(batch.micro_batch_ids[0]),
        forward_only=False,
    )
    # With Megatron's DistributedDataParallel, finalize_model_grads sums over the ranks and divides for you.
    for parameter in model.parameters():
        parameter.grad /= batch.global_loss_tokens
    return sum(report["loss_sum"] for report in reports) / batch.global_loss_tokens


@contextmanager
def on_the_cpu() -> Iterator[None]:
    """Send the few places where megatron-core asks for CUDA to the CPU."""

    class NoCuda(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if kwargs and kwargs.get("device") == "cuda":
                kwargs = {**kwargs, "device": "cpu"}
            return function(*args, **kwargs or {})

    with (
        NoCuda(),
        mock.patch.multiple(
            torch.cuda,
            current_device=lambda: "cpu",
            synchronize=lambda: None,
            is_current_stream_capturing=lambda: False,
        ),
        mock.patch.object(CudaRNGStatesTracker, "fork", lambda *_: nullcontext()),
    ):
        yield


def main() -> None:
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    # Built after the groups, the module finds its data- and context-parallel rank in parallel_state.
    data = DataModule.from_config(
        {
            "train": "builtin:sft",
            "tokenizer": "builtin",
            "layout": "megatron",
            "max_length": MAX_LENGTH,
            "global_batch_size": 8,
            "micro_batch_size": 2,
        }
    )
    torch.manual_seed(0)
    model = build_model(len(data.tokenizer))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    state = data.initial_state()
    for batch in data.train_dataloader(state):
        optimizer.zero_grad()
        loss = forward_backward(model, batch)
        optimizer.step()
        state = state.advance(batch)
        print(f"step {state.step}: loss {loss:.3f}")
        if state.step == 10:
            break
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with on_the_cpu():
        main()
