"""`with_data_module` for models that read images."""

import functools
import runpy
import sys
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl

from aligner_data import ConfigError
from aligner_data.huggingface import with_data_module
from aligner_data.huggingface.packs import check_packs_stay_apart, unpacked
from aligner_data.images.positions import PackPositions
from tests.frameworks.processes import on_processes
from tests.huggingface.trainers import LEARNING_RATE, arguments
from tests.images import families
from tests.images.families import epoch, module
from tests.images.pictures import chats, mostly_text

pytestmark = pytest.mark.slow
SIZES = {"global_batch_size": 6, "micro_batch_size": 3, "num_workers": 0}


def trained(base, kind, family, folder, fields=(), **keywords):
    args = arguments(kind, folder, **{"max_steps": 1, **dict(fields)})
    trainer = base(model=families.model(family), args=args, processing_class=families.processor(family), **keywords)
    trainer.train()
    return trainer


def after_one_plain_step(family, rows, **keys):
    model = families.model(family)
    for micro_batch in epoch(module(family, rows, **keys))[0].micro_batches:
        model(**micro_batch).loss.backward()
    torch.optim.SGD(model.parameters(), lr=LEARNING_RATE).step()
    return model.state_dict()


@pytest.mark.parametrize(
    ("family", "keys"), [("gemma3", {}), ("idefics3", {"pack_to": 512}), ("qwen2_5_vl", {"pack_to": 512})], ids=str
)
def test_a_step_of_sft_is_that_of_a_plain_loop(family, keys, pictures, tmp_path):
    rows = chats(pictures)[:5]  # and one filler
    data = {"train": {"records": rows}, **SIZES, **keys}
    trainer = trained(with_data_module(trl.SFTTrainer), "sft", family, tmp_path, data=data)
    torch.testing.assert_close(trainer.model.state_dict(), after_one_plain_step(family, rows))


def table(pictures, **columns):
    """As TRL's data sets are: the images in a column of their own."""
    rows = [
        {"prompt": [{"role": "user", "content": f"What is {name}?"}], "images": [path]}
        | {key: [{"role": "assistant", "content": text}] for key, text in columns.items()}
        for name, path in list(pictures.items())[::4]
    ]
    return datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image(mode="RGB")))


@pytest.mark.parametrize(
    ("base", "kind", "columns", "ours"),
    [
        (trl.SFTTrainer, "sft", {"completion": "Noise."}, {}),
        (trl.SFTTrainer, "sft", {"completion": "Noise."}, {"packing": True}),
        (trl.DPOTrainer, "dpo", {"chosen": "Noise.", "rejected": "A cat."}, {}),
    ],
    ids=["sft", "packed", "dpo"],
)
def test_a_port_trains_as_trl_does(base, kind, columns, ours, pictures, tmp_path, monkeypatch):
    # TRL also trains the line break that this template writes after a turn.
    processor = families.processor("qwen2_5_vl")
    monkeypatch.setattr(processor, "chat_template", processor.chat_template.replace("<|im_end|>\n", "<|im_end|>"))

    def weights(trainer_class, **fields):
        keywords = {"ref_model": families.model("qwen2_5_vl")} if kind == "dpo" else {}
        keywords["train_dataset"] = table(pictures, **columns)
        return trained(trainer_class, kind, "qwen2_5_vl", tmp_path, fields, **keywords).model.state_dict()

    torch.testing.assert_close(weights(with_data_module(base), **ours), weights(base))


def as_columns(rows):
    """Chats with bare parts, and their images as `datasets` stores them."""
    images = [
        [part.pop("image") for each in row["messages"] for part in each["content"] if "image" in part] for row in rows
    ]
    made = datasets.Dataset.from_list([row | {"images": own} for row, own in zip(rows, images, strict=True)])
    return made.cast_column("images", datasets.List(datasets.Image()))


def test_a_port_trains_all_tokens_but_those_of_images(pictures, tmp_path, capsys):
    from tests.training.launching import command

    fields = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "save_strategy": "steps"}
    ported = with_data_module(trl.SFTTrainer)
    trainer = trained(ported, "sft", "idefics3", tmp_path, fields, train_dataset=as_columns(chats(pictures)))
    expected = after_one_plain_step("idefics3", chats(pictures), train_on="all")
    torch.testing.assert_close(trainer.model.state_dict(), expected)
    command("show", f"run={tmp_path}", "step=1")
    assert "grey.png, 33 x 35, 20 tokens" in capsys.readouterr().out


class Killed(Exception):
    pass


class KillAtStep3(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        if state.global_step == 3:
            raise Killed


def port_of_mostly_text(pictures, folder, ranks, callbacks=(), **fields):
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4 // ranks, "max_steps": 5}
    return with_data_module(trl.SFTTrainer)(
        model=families.model("idefics3"),
        args=arguments("sft", folder, save_strategy="steps", save_steps=2, **sizes, **fields),
        processing_class=families.processor("idefics3"),
        train_dataset=as_columns(mostly_text(pictures, 24)),
        callbacks=list(callbacks),
    )


def killed_on_two_ranks(pictures, folder):
    # TRL would have DDP look for unused parameters, which would hide a rank without an image.
    options = {"ddp_backend": "gloo", "ddp_find_unused_parameters": False}
    with pytest.raises(Killed):
        port_of_mostly_text(pictures, folder, 2, [KillAtStep3()], **options).train()


def test_a_port_on_two_processes_is_killed_and_goes_on_in_one(pictures, tmp_path):
    on_processes(2, functools.partial(killed_on_two_ranks, pictures, tmp_path / "killed"))
    resumed, unbroken = (port_of_mostly_text(pictures, tmp_path / name, 1) for name in ("killed", "unbroken"))
    resumed.train(resume_from_checkpoint=True)
    unbroken.train()
    assert resumed.data_state.consumed_samples == 20
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=1e-4, rtol=1e-4)


def test_dpo_and_grpo_see_the_images_of_the_data(pictures, tmp_path):
    family, calls = "qwen2_5_vl", []

    def run(base, kind, rows, **keywords):
        data = {"train": {"records": rows}, "global_batch_size": 2, "micro_batch_size": 2, "num_workers": 0}
        args = arguments(kind, tmp_path, max_steps=1, **keywords.pop("fields", {}))
        model = families.model(family)
        model.model.visual.register_forward_hook(lambda _, inputs, output: calls.append((kind, len(inputs[0]))))
        processor = families.processor(family)
        with_data_module(base)(model=model, args=args, processing_class=processor, data=data, **keywords).train()

    prompts = [{"prompt": "What?", "image": pictures["plain"]}, {"prompt": "Why?"}]
    run(
        trl.DPOTrainer,
        "dpo",
        [row | {"chosen": "A", "rejected": "B"} for row in prompts],
        ref_model=families.model(family),
    )
    fields = {"num_generations": 2, "max_completion_length": 2}
    run(
        trl.GRPOTrainer,
        "grpo",
        prompts,
        fields=fields,
        reward_funcs=lambda completions, **_: [*range(len(completions))],
    )
    # The image has 48 patches, and stands on both sides or in both generations: once to generate and once to train.
    assert calls == [("dpo", 96), ("grpo", 96), ("grpo", 96)]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_the_probe_catches_flat_positions_and_a_mask_that_sees_the_future(family, pictures, tmp_path, monkeypatch):
    """Here the model gets the pack that one for text would get."""
    monkeypatch.setattr(PackPositions, "__init__", lambda self, processor: setattr(self, "_model", None))
    data = module(family, chats(pictures), pack_to=512)
    with pytest.raises(ConfigError, match="a pack would not give their loss"):
        check_packs_stay_apart(families.model(family), arguments("sft", tmp_path), data._images)


@torch.no_grad()
def test_a_pack_can_be_evaluated_row_by_row(pictures):
    model = families.model("qwen2_5_vl")
    for rank in range(2):  # One has the image, and the other a blank.
        (batch,) = epoch(module("qwen2_5_vl", mostly_text(pictures, 5), pack_to=512, rank=rank, ranks=2))
        pack = {name: value for name, value in batch.micro_batches[0].items() if name != "num_items_in_batch"}
        rows = unpacked(pack, len(batch.sample_ids))
        assert len(rows["input_ids"]) == len(batch.sample_ids)
        torch.testing.assert_close(model(**rows).loss, model(**pack).loss)


def test_the_example_trains_resumes_and_saves_its_processor(tmp_path, monkeypatch):
    for part in (families.model("idefics3"), families.processor("idefics3")):
        part.save_pretrained(tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "tiny")])
    for _ in range(2):
        trainer = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "images_sft.py"))["trainer"]
        assert trainer.data_state.step == 4
    saved = transformers.AutoProcessor.from_pretrained("images-run/model")
    assert saved.chat_template == families.processor("idefics3").chat_template and saved.image_seq_len == 4
