"""What RL takes from a batch, and gives back."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch

from aligner_data import ConfigError, DataError, Topology, pack
from tests.frameworks.processes import on_processes
from tests.modules import module, plain


def rollouts(count, seed=0):
    """Every token id occurs once, and its advantage is the id over 8."""
    rng, samples, start = random.Random(seed), [], 1
    for _ in range(count):
        ids = np.arange(start, start := start + rng.randint(2, 12))
        mask = [rng.random() < 0.7 for _ in ids]
        samples.append({"input_ids": ids, "loss_mask": mask, "advantages": torch.tensor(ids / 8, dtype=torch.float16)})
    return samples


@pytest.mark.slow  # it imports megatron-core
@pytest.mark.parametrize(("layout", "cp_size"), [("huggingface", 1), ("megatron", 1), ("megatron", 2)])
@pytest.mark.parametrize("ranks", [1, 2, 5, 13])
def test_each_token_gets_its_own_advantage_on_any_number_of_ranks(layout, cp_size, ranks):
    samples = rollouts(11, seed=ranks)
    topologies = [Topology(rank, ranks, cp, cp_size) for cp in range(cp_size) for rank in range(ranks)]
    batches, targets = [pack(samples, pack_to=24, pad_id=0, layout=layout, topology=each) for each in topologies], []
    for micro_batch in (each for batch in batches for each in batch.micro_batches):
        trained = micro_batch["loss_mask"] > 0 if layout == "megatron" else micro_batch["labels"] != -100
        assert micro_batch["advantages"].dtype == torch.float16
        assert micro_batch["labels"].shape[1] <= 24
        assert (micro_batch["advantages"][trained] * 8).tolist() == micro_batch["labels"][trained].tolist()
        targets += micro_batch["labels"][trained].tolist()
    assert sorted(targets) == [id for each in samples for id in each["input_ids"][1:][each["loss_mask"][1:]]]
    assert {batch.global_loss_tokens for batch in batches} == {len(targets)}
    assert len({len(batch.micro_batches) for batch in batches}) == 1
    assert sorted(each.row for batch in batches[:ranks] for each in batch.sample_ids) == list(range(11))


def test_arrays_keep_their_type_and_shape_and_a_mask_keeps_its_weights():
    extra = {"low": torch.tensor([1.5, 2, 3]).bfloat16(), "top": np.ones((3, 4), np.int16), "turn": [0, 0, 1]}
    sample = {"input_ids": [5, 6, 7], "loss_mask": [1.0, 0.0, 0.25], **extra}
    (micro_batch,) = pack([sample, sample], pack_to=8, pad_id=0).micro_batches
    assert [micro_batch[name].dtype for name in extra] == [torch.bfloat16, torch.int16, torch.int64]
    assert (micro_batch["top"].shape, micro_batch["low"].tolist()) == ((1, 6, 4), [[1.5, 2, 3] * 2])
    assert plain([micro_batch["loss_mask"], micro_batch["labels"]]) == [[[0, 0, 0.25] * 2], [[-100, -100, 7] * 2]]


GOOD = {"input_ids": [1, 2, 3], "loss_mask": [0, 1, 1]}


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "at least one"),
        ([{"input_ids": [1, 2]}], "sample 0 must be a dict with input_ids and loss_mask"),
        ([GOOD, {**GOOD, "advantages": [1, 2, 3]}], "only one of samples 0 and 1 has advantages"),
        ([GOOD, {**GOOD, "loss_mask": [1, 1]}], r"sample 1: loss_mask has the shape \[2\], but there are 3 tokens"),
        ([{**GOOD, "reward": 0.5}], r"reward has the shape \[\].*one value for each token"),
        ([{**GOOD, "text": "abc"}], "text is not an array of numbers"),
        ([{**GOOD, "loss_mask": [-100, 2, 3]}], "negative or non-finite"),
        ([{**GOOD, "loss_mask": [0, np.nan, 1]}], "negative or non-finite"),
        ([{**GOOD, "labels": [1, 2, 3]}], "has labels"),
        ([{"input_ids": [1], "loss_mask": [1]}], "at least two token ids"),
    ],
)
def test_a_sample_that_cannot_be_packed_says_why(samples, message):
    with pytest.raises(DataError, match=message):
        pack(samples, pack_to=8, pad_id=0)


def test_pack_never_cuts():
    with pytest.raises(ConfigError, match="sample 0 takes 3 tokens, more than pack_to=2"):
        pack([GOOD], pack_to=2, pad_id=0)


def test_prompts_come_unpadded_with_their_messages_or_their_text():
    tools, asked = [{"type": "function", "function": {"name": "f"}}], [{"role": "user", "content": "Why?"}]
    chats = [{"messages": [*asked, {"role": "assistant", "content": "So."}], "tools": tools}]
    sizes = {"micro_batch_size": 4, "samples_per_prompt": 2, "last_batch": "pad"}
    data = module(blend={"a": chats, "b": [{"prompt": "2+2="}, {"prompt": "1+"}]}, task="ppo", **sizes)
    (batch,) = data.train_dataloader(data.initial_state())
    rendered = data.tokenizer.apply_chat_template(asked, tools=tools, add_generation_prompt=True)["input_ids"]
    expected = {
        ("b", row): {"input_ids": data.tokenizer.encode(text), "text": text} for row, text in enumerate(["2+2=", "1+"])
    }
    expected["a", 0] = {"input_ids": rendered, "messages": asked, "tools": tools}
    assert batch.prompts == [expected[each] for each in batch.sample_ids]
    assert len(batch.prompts) == 6


def test_batch_of_gives_rollouts_in_flight_their_groups_back():
    data = module(task="ppo", samples_per_prompt=3)
    batch = list(data.train_dataloader(data.initial_state()))[1]
    ids, groups = ([each[place] for place in (0, 2, 4, 1)] for each in (batch.sample_ids, batch.group_ids))
    again = data.batch_of(ids, group_ids=groups)
    assert (again.sample_ids, again.group_ids, again.global_sample_ids) == (ids, groups, [ids[0], ids[2]])
    with pytest.raises(DataError, match="and to another sample"):
        data.batch_of(ids, group_ids=[7] * 4)
    assert data.batch_of([]).prompts == []


def test_ids_of_different_types_share_a_pack():
    samples = [GOOD, {**GOOD, "input_ids": np.array([4, 5, 6], np.uint16)}]
    assert pack(samples, pack_to=8, pad_id=0).micro_batches[0]["input_ids"].tolist() == [[1, 2, 3, 4, 5, 6]]


def test_a_prompt_comes_with_all_the_arguments_that_its_template_got():
    asked = [{"role": "user", "content": "Why?"}]
    rows = [{"messages": asked}, {"messages": asked, "chat_template_kwargs": {"b": 3}}]
    data = module(rows * 2, task="ppo", chat_template_kwargs={"a": 1, "b": 2})
    prompts = data.batch_of([("train", 0), ("train", 1)]).prompts
    assert [each["chat_template_kwargs"] for each in prompts] == [{"a": 1, "b": 2}, {"a": 1, "b": 3}]


@pytest.mark.slow
def test_the_manuals_example_trains_every_rollout_on_two_ranks():
    blocks = (Path(__file__).parents[2] / "docs" / "batches.md").read_text().split("```")
    (code,) = (block.removeprefix("python") for block in blocks if "= pack(" in block)

    def run():
        from aligner_data import DataModule

        torch.distributed.init_process_group("gloo")
        names = {"DataModule": DataModule, "config": {"tokenizer": "builtin", "global_batch_size": 8}}
        exec(code, names)
        return [each.row for each in names["packed"].sample_ids]

    first, second = on_processes(2, run)
    assert sorted(first + second) == list(range(16))
