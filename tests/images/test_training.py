"""Real models on the batches: packs, the blank image, and several processes."""

import functools
import json
from itertools import islice

import pytest
import torch
import torch.distributed as dist

from aligner_data import ConfigError
from tests.frameworks.processes import on_processes
from tests.images import families
from tests.images.families import by_the_processor, epoch, module
from tests.images.pictures import chats, mostly_text

pytestmark = pytest.mark.slow
PACKED = ["llava", "idefics3", "qwen2_5_vl"]


def loss_alone(model, family, row, labels):
    inputs = by_the_processor(family, [row["messages"]])
    return model(**inputs, labels=labels, num_items_in_batch=torch.tensor(1)).loss


@pytest.mark.parametrize(
    "keys",
    [{}, {"pack_fixed_shape": True}, {"global_batch_tokens": 1024}],
    ids=["packs", "fixed", "budget"],
)
@pytest.mark.parametrize("family", PACKED)
@torch.no_grad()
def test_a_pack_gives_the_loss_of_its_samples_alone(family, keys, pictures):
    rows, model = chats(pictures), families.model(family).eval()
    padded = module(family, rows)
    labels = [padded.batch_of([("train", row)]).micro_batches[0]["labels"] for row in range(len(rows))]
    alone = [loss_alone(model, family, *each) for each in zip(rows, labels, strict=True)]
    (batch,) = epoch(module(family, rows, pack_to=512, **keys))
    assert max(map(len, batch.micro_batch_ids)) > 2
    for pack, ids in zip(batch.micro_batches, batch.micro_batch_ids, strict=True):
        expected = sum(alone[each.row] for each in ids if each) / batch.global_loss_tokens
        assert float(model(**pack).loss) == pytest.approx(float(expected), abs=1e-5)


def test_gemma_3_is_not_packed(pictures):
    with pytest.raises(ConfigError, match=r"token_type_ids.*pack_to=null"):
        module("gemma3", chats(pictures), pack_to=512)


def gradient(model, batches):
    model.zero_grad()
    for micro_batch in (each for batch in batches for each in batch.micro_batches):
        model(**micro_batch).loss.backward()
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


@pytest.mark.parametrize(
    ("family", "keys"),
    [*((family, {}) for family in [*PACKED, "gemma3"]), *((family, {"pack_to": 256}) for family in PACKED)],
    ids=str,
)
def test_the_blank_image_changes_no_gradient(family, keys, pictures):
    rows, model = mostly_text(pictures, 5), families.model(family)
    sizes = {"global_batch_size": 8, "micro_batch_size": 2, **keys}
    ranks = [epoch(module(family, rows, rank=rank, ranks=2, **sizes))[0] for rank in range(2)]
    assert all("pixel_values" in each for batch in ranks for each in batch.micro_batches)
    torch.testing.assert_close(gradient(model, ranks), gradient(model, epoch(module(family, rows, **sizes))))


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("family", PACKED)
def test_packs_leave_room_for_the_blank_image(family, is_fixed, pictures):
    rows, seen = mostly_text(pictures, 64), []
    sizes = {"global_batch_size": 64, "pack_to": 256, "pack_fixed_shape": is_fixed}
    for rank in range(2):
        data = module(family, rows, rank=rank, ranks=2, **sizes)
        (batch,) = epoch(data)
        seen += batch.sample_ids
        packs = [*batch.micro_batches, *data.batch_of(batch.global_sample_ids).micro_batches]
        widths = {pack["input_ids"].shape[1] for pack in packs}
        assert widths == {256} if is_fixed else max(widths) <= 256
        assert all("pixel_values" in pack for pack in packs)
    assert sorted(each.row for each in seen) == list(range(64))


def test_packs_leave_no_room_if_every_sample_has_an_image(pictures):
    rows = mostly_text(pictures, 1) * 8
    length = epoch(module("llava", rows[:1]))[0].micro_batches[0]["input_ids"].shape[1]
    (batch,) = epoch(module("llava", rows, ranks=2, global_batch_size=8, pack_to=4 * length))
    assert [pack["input_ids"].shape[1] for pack in batch.micro_batches] == [4 * length]


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "gemma3"])
def test_the_blank_image_changes_no_generation(family, pictures):
    rows, model = [{"prompt": row["messages"][:1]} for row in mostly_text(pictures, 4)], families.model(family).eval()
    sizes = {"task": "ppo", "global_batch_size": 4, "micro_batch_size": 1}

    def generated(data):
        (batch,) = epoch(data)
        outputs = [model.generate(**each, max_new_tokens=4, do_sample=False) for each in batch.micro_batches]
        return {each: output[0, -4:].tolist() for each, output in zip(batch.sample_ids, outputs, strict=True)}

    on_two = [generated(module(family, rows, rank=rank, ranks=2, **sizes)) for rank in range(2)]
    assert on_two[0] | on_two[1] == generated(module(family, rows, **sizes))


def steps_of(model, data, state, steps, ranks=1):
    optimizer, ids = torch.optim.SGD(model.parameters(), lr=0.05), []
    for batch in islice(data.train_dataloader(state), steps):
        for micro_batch in batch.micro_batches:
            (model(**micro_batch).loss * ranks).backward()
        optimizer.step()
        optimizer.zero_grad()
        state = state.advance(batch)
        ids.append(batch.global_sample_ids)
    return ids, state


SIZES = {"global_batch_size": 4, "micro_batch_size": 1}


def three_steps_on_two_ranks(family, rows):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    data, results = module(family, rows, rank=dist.get_rank(), ranks=2, **SIZES), {}
    for name in ("ddp", "fsdp"):
        model = wrapped = families.model(family)
        if name == "ddp":
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
        else:
            for part in (model.model.visual, *model.model.language_model.layers, model):
                fully_shard(part)
        ids, state = steps_of(wrapped, data, data.initial_state(), 3, ranks=2)
        weights = {key: each.full_tensor() if name == "fsdp" else each for key, each in model.state_dict().items()}
        results[name] = ids, json.dumps(state.to_dict()), weights
    return results


def test_two_processes_train_on_mostly_text_and_one_goes_on(pictures):
    family, rows = "qwen2_5_vl", mostly_text(pictures, 24)
    results, _ = on_processes(2, functools.partial(three_steps_on_two_ranks, family, rows))
    data, unbroken = module(family, rows, **SIZES), families.model(family)
    expected, _ = steps_of(unbroken, data, data.initial_state(), 6)
    for ids, saved, weights in results.values():
        model = families.model(family, seed=1)
        model.load_state_dict(weights)
        rest, _ = steps_of(model, data, data.restore(json.loads(saved)), 3)
        assert ids + rest == expected
        torch.testing.assert_close(model.state_dict(), unbroken.state_dict(), atol=1e-4, rtol=1e-4)
