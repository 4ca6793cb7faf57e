"""Packing must change nothing that a real model computes."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.modules import module

pytestmark = pytest.mark.slow


def sft_loss(model, micro_batch, _ids):
    return model(**micro_batch).loss


def dpo_loss(model, micro_batch, ids):
    inputs = dict(micro_batch)
    labels = inputs.pop("labels")
    logits = model(**inputs).logits[:, :-1].transpose(1, 2)
    scores = F.pad(-F.cross_entropy(logits, labels[:, 1:], reduction="none"), (1, 0))
    if "cu_seq_lens_q" in inputs:
        sides = torch.stack([scores[0, start:stop].sum() for start, stop in pairwise(inputs["cu_seq_lens_q"])])
        chosen, rejected = sides[: 2 * len(ids)].view(-1, 2).T
    else:
        chosen, rejected = scores.sum(1).chunk(2)
    return -(F.logsigmoid(0.1 * (chosen - rejected)) * torch.tensor([each is not None for each in ids])).sum()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("task, loss_of", [("sft", sft_loss), ("dpo", dpo_loss)])
def test_packed_and_unpacked_steps_give_the_same_loss_and_gradients(task, loss_of, attention):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(module().tokenizer), initializer_range=0.3, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)

    def step(ranks, **keys):
        model.zero_grad()
        total = 0.0
        for rank in range(ranks):
            data = module(7, task=task, global_batch_size=12, last_batch="pad", rank=rank, ranks=ranks, **keys)
            (batch,) = data.train_dataloader(data.initial_state())
            for micro_batch, ids in zip(batch.micro_batches, batch.micro_batch_ids, strict=True):
                loss = loss_of(model, micro_batch, ids)
                loss.backward()
                total += loss.item()
        return total, torch.cat([weight.grad.flatten() for weight in model.parameters()])

    expected = step(1, micro_batch_size=1, balance=False)
    for found in (step(3, micro_batch_size=2), step(1, pack_to=128), step(8, pack_to=96, pack_fixed_shape=True)):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)
