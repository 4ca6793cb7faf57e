"""A micro-batch is what the model's own processor gives, with labels."""

from importlib.resources import files

import pytest
import torch

from aligner_data import ConfigError, DataError
from tests.images import families
from tests.images.families import FAMILIES, by_the_processor, epoch, module
from tests.images.pictures import chats, turn


def assert_equal(micro_batch, expected):
    assert micro_batch.keys() - {"labels", "num_items_in_batch"} == expected.keys()
    for name, tensor in expected.items():
        assert micro_batch[name].dtype == tensor.dtype and torch.equal(micro_batch[name], tensor), name


def targets(data, labels):
    return data.tokenizer.decode(labels[labels != -100]).replace(data.tokenizer.eos_token, "|").replace(" ", "")


@pytest.mark.parametrize("match_inference", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_micro_batches_equal_the_processors_bit_for_bit(family, match_inference, pictures):
    rows = chats(pictures) * 3  # so that frames are learned too
    data = module(family, rows, match_inference=match_inference)
    seen = []
    for batch in epoch(data):
        for micro_batch, ids in zip(batch.micro_batches, batch.micro_batch_ids, strict=True):
            conversations = [rows[each.row]["messages"] for each in ids]
            assert_equal(micro_batch, by_the_processor(family, conversations))
            for labels, messages in zip(micro_batch["labels"], conversations, strict=True):
                assert targets(data, labels) == "".join(
                    reply["content"][0]["text"].replace(" ", "") + "|" for reply in messages[1::2]
                )
            seen += ids
    assert sorted(each.row for each in seen) == list(range(len(rows)))


@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen2_5_vl", "gemma3"])
def test_a_pair_has_its_images_on_both_sides(family, pictures):
    prompts = [row["messages"][:1] for row in chats(pictures)[:3]]
    rows = [
        {"prompt": each, "chosen": [turn("assistant", "Yes.")], "rejected": [turn("assistant", "No")]}
        for each in prompts
    ]
    (batch,) = epoch(module(family, rows, task="dpo", global_batch_size=3))
    sides = [
        rows[each.row]["prompt"] + rows[each.row][side] for side in ("chosen", "rejected") for each in batch.sample_ids
    ]
    assert_equal(batch.micro_batches[0], by_the_processor(family, sides))


@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen2_5_vl", "gemma3"])
def test_prompts_are_ready_to_generate_from(family, pictures):
    rows = [{"prompt": row["messages"][:1], "answer": "7"} for row in chats(pictures)[:3]]
    (batch,) = epoch(module(family, rows, task="ppo", global_batch_size=3, samples_per_prompt=2))
    prompts = [rows[each.row]["prompt"] for each in batch.sample_ids]
    assert_equal(batch.micro_batches[0], by_the_processor(family, prompts, generation_prompt=True))
    # An inference engine gets the same from the messages and the images.
    own = families.processor(family)
    for prompt in batch.prompts:
        text = own.apply_chat_template(prompt["messages"], add_generation_prompt=True)
        ids = own(text=[text], images=[prompt["images"]] if prompt["images"] else None, add_special_tokens=False)
        assert prompt["input_ids"][family == "llava" :] == list(ids["input_ids"][0])


def test_the_processors_arguments_reach_lengths_and_pixels(pictures):
    rows, kwargs = chats(pictures)[:3], {"do_image_splitting": False}
    (batch,) = epoch(module("idefics3", rows, processor_kwargs=kwargs, global_batch_size=3))
    conversations = [rows[each.row]["messages"] for each in batch.sample_ids]
    assert_equal(batch.micro_batches[0], by_the_processor("idefics3", conversations, **kwargs))
    assert batch.micro_batches[0]["pixel_values"].shape[1] == 2


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "gemma3"])
@pytest.mark.parametrize("train_on", ["all", "assistant"])
def test_an_images_tokens_never_carry_loss(family, train_on, pictures):
    rows = [{"messages": [turn("user", pictures["plain"], "Draw."), turn("assistant", "So:", pictures["grey"], "!")]}]
    data = module(family, rows, train_on=train_on, global_batch_size=1, micro_batch_size=1)
    (micro_batch,) = epoch(data)[0].micro_batches
    assert_equal(micro_batch, by_the_processor(family, [rows[0]["messages"]]))
    assert not set(micro_batch["labels"][0].tolist()) & set(families.processor(family).image_token_ids)
    learned = targets(data, micro_batch["labels"][0])
    assert "So:" in learned and "!|" in learned and ("Draw." in learned) == (train_on == "all")


@pytest.mark.parametrize(("family", "typed"), [("llava", "<image>"), ("gemma3", "<image_soft_token>")])
def test_an_image_token_that_is_typed_in_a_row_without_images_is_text(family, typed, pictures):
    rows = [{"messages": [turn("user", f"What is {typed}?"), turn("assistant", "A tag.")]}]
    data = module(family, rows, global_batch_size=1, micro_batch_size=1)
    ids = epoch(data)[0].micro_batches[0]["input_ids"][0]
    assert typed in data.tokenizer.decode(ids)
    assert data.tokenizer.convert_tokens_to_ids(typed) not in ids


def test_each_part_of_a_split_row_has_the_images_of_its_own_turns(pictures):
    template = files("trl").joinpath("chat_templates", "qwen3_5_think.jinja").read_text()
    messages = chats(pictures)[3]["messages"]
    for reply in messages[1::2]:
        reply["reasoning_content"] = "Hm."
    data = module(
        "qwen2_5_vl", [{"messages": messages}], chat_template=template, global_batch_size=2, micro_batch_size=1
    )
    (batch,) = epoch(data)
    images = {
        part: len(each["image_grid_thw"]) for part, each in zip(batch.sample_parts, batch.micro_batches, strict=True)
    }
    assert images == {0: 1, 1: 2}


def test_an_image_is_never_cut(pictures):
    rows = chats(pictures)[3:4]
    sizes = {"global_batch_size": 1, "micro_batch_size": 1, "overlong": "truncate"}
    whole = by_the_processor("llava", [rows[0]["messages"]])["input_ids"][0]
    image = families.processor("llava").image_token_id
    second = int((whole == image).nonzero()[16])
    for limit, length, images in [(second + 5, second, 1), (second + 16, second + 16, 2)]:
        (micro_batch,) = epoch(module("llava", rows, max_length=limit, **sizes))[0].micro_batches
        assert torch.equal(micro_batch["input_ids"][0], whole[:length])
        assert len(micro_batch["pixel_values"]) == images
    # Under train_on=all, "USER:" alone would be a sample.
    data = module("llava", chats(pictures)[:2], max_length=15, train_on="all", **sizes)
    assert data.report()["train"]["dropped"] == {"too_long": 1}
    # A prompt keeps its end, and would lose what it asks about.
    prompts = [{"prompt": [turn("user", pictures["plain"], "What?")]}, {"prompt": [turn("user", "Hi")]}]
    data = module("llava", prompts, task="ppo", max_length=31, max_new_tokens=1, **sizes)
    assert data.report()["train"]["dropped"] == {"too_long": 1}


def test_a_cut_that_would_change_an_earlier_images_tokens_drops_the_row(pictures):
    rows = chats(pictures)[1:4:2]
    data = module("llava_onevision", rows, max_length=60, overlong="truncate")
    assert data.report()["train"]["dropped"] == {"too_long": 1}


def test_ids_and_documents_go_beside_rows_with_images(pictures):
    blend = {"ids": [{"input_ids": [5, 6, 7]}], "text": [{"text": "A <image>."}], "chats": chats(pictures)[:1]}
    data = module("llava", None, blend={name: {"records": rows} for name, rows in blend.items()})
    alone = {name: data.batch_of([(name, 0)]).micro_batches[0] for name in blend}
    assert alone["ids"]["input_ids"].tolist() == [[5, 6, 7]]
    assert data.tokenizer.decode(alone["text"]["input_ids"][0]) == "<s>A <image>.</s>"
    assert [name for name in blend if "pixel_values" in alone[name]] == ["chats"]
    with pytest.raises(DataError, match="1 image tokens, but its images need 0"):
        module("llava", [{"input_ids": [5, families.processor("llava").image_token_id]}])


def test_a_pack_has_no_tiles_for_its_samples_of_text(pictures):
    (batch,) = epoch(module("idefics3", chats(pictures)[:2], pack_to=512))
    assert batch.micro_batches[0]["pixel_values"].shape[:2] == (1, 5)


def test_a_template_that_leaves_an_image_out_is_refused(pictures):
    rows = [{"messages": [turn("system", "Look.", pictures["plain"]), turn("user", "Hi"), turn("assistant", "Yes")]}]
    with pytest.raises(DataError, match="chat template"):
        module("gemma3", rows)


@pytest.mark.parametrize(
    ("keys", "named"),
    [({"layout": "megatron"}, "layout=huggingface"), ({"task": "kto"}, "sft, dpo or ppo")],
    ids=["megatron", "kto"],
)
def test_what_cannot_take_images_is_refused(keys, named, pictures):
    rows = [{**row, "label": True} for row in chats(pictures)]
    with pytest.raises((ConfigError, DataError), match=named):
        module("llava", rows, **keys)
