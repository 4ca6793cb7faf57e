"""Micro-batches of unequal numbers of samples: the same step, for fewer slots."""

import random

import numpy as np
import pytest
import torch
import transformers

from aligner_data.batching.deal import deal_unequally
from tests.modules import chat, module, plain

ROWS = [chat(row, 300 if row % 9 == 0 else row * 7 % 23) for row in range(37)]
# A short sample's mismatched row is long if the next sample's reply is.
JUDGED = [{"prompt": f"p{row}", "completion": "c" * (3 if row % 9 else 300), "label": True} for row in range(37)]


def epoch(rows=ROWS, **keys):
    data = module(rows, **{"global_batch_size": 16, "micro_batch_size": 4, **keys})
    return list(data.train_dataloader(data.initial_state()))


def sizes(batch):
    return [len(ids) for ids in batch.micro_batch_ids]


def test_a_long_sample_stands_alone_and_short_ones_go_together():
    assert deal_unequally(np.array([10, 90, 12, 40, 11, 41, 10, 9]), count=4, ranks=2) == [
        [[1], [3]],
        [[2, 4, 0, 6, 7], [5]],
    ]


def test_each_sample_comes_once_and_no_micro_batch_is_larger_than_the_largest_equal_one():
    rng = random.Random(0)
    for _ in range(500):
        ranks, size, each = rng.randint(1, 5), rng.randint(1, 5), rng.randint(1, 3)
        count, spread = ranks * each, rng.choice([0, 0.3, 2])
        real = rng.choice([count * size, rng.randint(1, count * size)])
        widths = [1 + int(rng.lognormvariate(3, spread)) for _ in range(real)]
        deal = deal_unequally(np.array(widths), count=count, ranks=ranks)
        assert [len(hand) for hand in deal] == [each] * ranks
        micro_batches = [places for hand in deal for places in hand if places != [real]]
        assert len(micro_batches) == min(count, real)
        assert sorted(place for places in micro_batches for place in places) == list(range(real))
        assert all(len(places) * max(widths[at] for at in places) <= size * max(widths) for places in micro_batches)


PADDED = [{}, {"pad_to_multiple_of": 64}, {"layout": "megatron"}, {"task": "dpo", "rows": 37}]


@pytest.mark.parametrize("keys", [*PADDED, {"task": "kto", "rows": JUDGED}])
def test_the_ranks_get_the_same_steps_in_as_many_passes_and_fewer_slots(keys):
    def slots(step):
        return [each["labels"].numel() for batch in step for each in batch.micro_batches]

    equal, unequal = (
        list(zip(*(epoch(rank=rank, ranks=2, equal_micro_batches=on, **keys) for rank in (0, 1)), strict=True))
        for on in (True, False)
    )
    for before, after in zip(equal, unequal, strict=True):
        assert [len(batch.micro_batches) for batch in after] == [2, 2]
        assert sorted(after[0].sample_ids + after[1].sample_ids) == sorted(before[0].global_sample_ids)
        assert max(slots(after)) <= max(slots(before))
    assert sum(sum(slots(step)) for step in unequal) < sum(sum(slots(step)) for step in equal)


@pytest.mark.parametrize(
    ("keys", "equal"),
    [({}, False), ({"layout": "megatron"}, True), ({"task": "dpo"}, True), ({"rules_version": 1}, True)],
)
def test_they_are_the_default_only_for_a_new_sft_run_in_the_huggingface_layout(keys, equal):
    assert module(**keys).config.equal_micro_batches is equal
    assert all(sizes(batch) == [4] * 4 for batch in epoch(37, **keys)) is equal


def test_without_balance_the_key_does_nothing():
    assert plain(epoch(balance=False)) == plain(epoch(balance=False, equal_micro_batches=True))


def test_the_loss_and_the_gradients_are_those_of_equal_micro_batches():
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model, results = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=259, **shape)), []
    for on in (True, False):
        batch = epoch(equal_micro_batches=on)[0]
        assert (sizes(batch) == [4] * 4) is on
        loss = sum(model(**each).loss for each in batch.micro_batches)
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(*results)
