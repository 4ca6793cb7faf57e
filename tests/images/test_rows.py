"""Every way in which a row can hold an image gives the same sample."""

import base64
from pathlib import Path

import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from aligner_data import AlignerDataError, DataError, DataModule
from tests.images import families
from tests.images.families import by_the_processor, epoch, module
from tests.images.pictures import chats, turn
from tests.modules import write_rows

ONE = {"global_batch_size": 1, "micro_batch_size": 1}
REPLY = {"role": "assistant", "content": "Noise."}


def chat(content, **columns):
    return {"messages": [{"role": "user", "content": content}, REPLY], **columns}


def with_part(part, kind="text"):
    return chat([part, {"type": kind, "text": "What?"}])


def forms(path):
    data = base64.b64encode(Path(path).read_bytes()).decode()
    url, name = f"data:image/jpeg;base64,{data}", Path(path).name
    return {
        "column": chat("What?", images=[name]),
        "one image": chat("What?", image=path),
        "marker": chat("<image>What?", images=[name]),
        "value": chat("What?", images=[{"bytes": None, "path": name}]),
        "data url": chat("What?", image=url),
        "bare part": {**with_part({"type": "image"}), "images": [name]},
        "part": with_part({"type": "image", "image": name}),
        "part with a url": with_part({"type": "image", "url": url}),
        "part with a path": with_part({"type": "image", "path": name, "text": None}),
        "part in base64": with_part({"type": "image", "base64": data}),
        "openai": with_part({"type": "image_url", "image_url": {"url": url, "detail": "low"}}),
        "responses": with_part({"type": "input_image", "image_url": url}, "input_text"),
        "anthropic": with_part(
            {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": data}}
        ),
        "ollama": {"messages": [{"role": "user", "content": "What?", "images": [data]}, REPLY]},
        "gemini": {
            "contents": [
                {
                    "role": "user",
                    "parts": [{"inlineData": {"mimeType": "image/jpeg", "data": data}}, {"text": "What?"}],
                },
                {"role": "model", "parts": [{"text": "Noise."}]},
            ]
        },
        "bedrock": {
            "messages": [
                {
                    "role": "user",
                    "content": [{"image": {"format": "jpeg", "source": {"bytes": data}}}, {"text": "What?"}],
                },
                {"role": "assistant", "content": [{"text": "Noise."}]},
            ],
        },
        "sharegpt": {
            "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "Noise."}],
            "image": name,
        },
        "alpaca": {"instruction": "<image>What?", "input": "", "output": "Noise.", "images": [name]},
        "strings": {"prompt": "What?", "completion": "Noise.", "image": name},
    }


def check_is_the_plain_sample(data, pictures):
    (batch,) = epoch(data)
    expected = by_the_processor("idefics3", [[turn("user", pictures["turned"], "What?"), turn("assistant", "Noise.")]])
    assert all(torch.equal(batch.micro_batches[0][name], tensor) for name, tensor in expected.items())
    assert batch.extras == [{}]


@pytest.mark.parametrize("form", forms(__file__))
def test_a_form_in_json(form, pictures, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [forms(pictures["turned"])[form]])
    check_is_the_plain_sample(module("idefics3", path, **ONE), pictures)


@pytest.mark.parametrize("form", ["bytes", "value", "part"])
def test_bytes_in_parquet(form, pictures, tmp_path):
    data = Path(pictures["turned"]).read_bytes()
    value = {"bytes": data, "path": "gone.jpg"}
    parts = [{"type": "image", "image": value, "text": None}, {"type": "text", "text": "What?"}]
    reply = {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]}
    row = {
        "bytes": chat("What?", image=data),
        "value": chat("What?", images=[value]),
        "part": {"messages": [{"role": "user", "content": parts}, reply]},
    }[form]
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
    check_is_the_plain_sample(module("idefics3", tmp_path / "rows.parquet", **ONE), pictures)


@pytest.mark.parametrize("form", ["pil", "bytes", "dataset", "transform"])
def test_rows_in_memory(form, pictures, tmp_path):
    path, keys = pictures["turned"], {"cache_dir": str(tmp_path / "cache"), **ONE}
    records = [chat("What?", images=[Path(path).read_bytes() if form == "bytes" else PIL.Image.open(path)])]
    if form == "dataset":
        import datasets

        records = datasets.Dataset.from_list([chat("What?", images=[path])])
        records = records.cast_column("images", datasets.List(datasets.Image()))
    if form == "transform":
        records, keys["transform"] = [{"file": path}], lambda row: chat("What?", image=PIL.Image.open(row["file"]))
    check_is_the_plain_sample(module("idefics3", None, train={"records": records}, **keys), pictures)
    # What is in memory is not copied.
    units = [each.read_bytes() for each in (tmp_path / "cache").rglob("*") if each.is_file()]
    assert any(b"base64" in each for each in units) == (form == "transform")


def test_the_folder_and_the_column_can_be_named(pictures, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    path = write_rows(tmp_path / "elsewhere" / "rows.jsonl", [chat("What?", photo="turned.jpg")])
    keys = {"columns": {"images": "photo"}, **ONE}
    check_is_the_plain_sample(module("idefics3", path, image_folder=str(tmp_path), **keys), pictures)
    own = {"path": path, "image_folder": str(tmp_path)}
    check_is_the_plain_sample(module("idefics3", None, train=own, image_folder="/nowhere", **keys), pictures)


def test_markers_are_filled_in_order(pictures):
    first, second = pictures["plain"], pictures["grey"]
    texts = {"user": "A<image>", "assistant": "B", "user ": "<image>C", "assistant ": "D"}
    row = {
        "messages": [{"role": role.strip(), "content": text} for role, text in texts.items()],
        "images": [first, second],
    }
    (micro_batch,) = epoch(module("idefics3", [row], **ONE))[0].micro_batches
    turns = [turn("user", "A", first), turn("assistant", "B"), turn("user", second, "C"), turn("assistant", "D")]
    assert all(torch.equal(micro_batch[name], each) for name, each in by_the_processor("idefics3", [turns]).items())


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        (chat("<image><image>What?", images=["plain.jpg"]), "1 image.* 2 place"),
        (chat("<image>What?", images=["plain.jpg", "grey.png"]), "2 image.* 1 place"),
        (with_part({"type": "image"}), "0 image.* 1 place"),
        (chat([{"type": "image", "image": "plain.jpg"}, {"type": "text", "text": "<image>"}]), "0 image.* 1 place"),
        (chat("What?", images=["gone.jpg"]), "gone.jpg does not exist"),
        (chat("What?", image="0042"), "0042 does not exist"),
        (chat("What?", image="https://example.invalid/a"), "is an address"),
        (chat("What?", images=["plain.jpg", "data:image/png;base64,AAAA"]), 'in value 2 of the column "images" is in'),
        (chat("What?", images=["rows.jsonl"]), "rows.jsonl is in none of the formats"),
        (with_part({"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}), "is an address"),
        (with_part({"type": "audio", "audio": "a.wav"}), "audio"),
        (with_part({"type": "video", "video": "a.mp4"}), "video"),
    ],
    ids=range(12),
)
def test_a_bad_row_names_its_line_and_can_be_skipped(row, fault, pictures, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [chat("Fine?", images=["plain.jpg"]), row])
    with pytest.raises(DataError, match=f"rows.jsonl.*2: .*{fault}"):
        module("idefics3", path, **ONE)
    assert module("idefics3", path, bad_rows="skip", **ONE).report()["train"]["dropped"] == {"bad_row": 1}


def test_the_tokenizers_own_processor_is_loaded_when_a_row_has_an_image(pictures, tmp_path):
    families.processor("llava").save_pretrained(tmp_path / "model")
    rows = chats(pictures)
    blend = {"a": {"records": rows[1:2]}, "b": {"records": rows[:1]}}  # The text comes first, and needs its BOS too.
    config = {"blend": blend, "tokenizer": str(tmp_path / "model"), "global_batch_size": 2, "micro_batch_size": 2}
    for _ in ("cold", "warm"):
        (batch,) = epoch(DataModule.from_config({**config, "num_workers": 0}))
        expected = by_the_processor(
            "llava", [blend[each.source]["records"][0]["messages"] for each in batch.sample_ids]
        )
        assert all(torch.equal(batch.micro_batches[0][name], tensor) for name, tensor in expected.items())


def test_a_file_without_an_extension_is_an_image_and_a_container_is_none(pictures, tmp_path):
    families.processor("llava").save_pretrained(tmp_path / "model")
    Path(pictures["plain"]).rename(tmp_path / "0042")

    def images(*names):
        path = write_rows(tmp_path / "rows.jsonl", [chat("What?", image=name) for name in names])
        data = DataModule.from_config({"train": path, "tokenizer": str(tmp_path / "model")})
        return data.report()["train"].get("images")

    assert images("ubuntu", "python:3.11") is None
    assert images("0042", "python:3.11", "registry.example:5000/team/app:v1") == 1


def test_a_prompt_that_has_been_through_the_template_keeps_its_images_places(pictures):
    messages = [turn("user", "What is ", pictures["plain"], "?"), turn("assistant", "Noise.")]
    prompt = families.processor("qwen2_5_vl").apply_chat_template(messages[:1], add_generation_prompt=True)
    row = {"prompt": prompt, "completion": "Noise.", "image": pictures["plain"]}
    (micro_batch,) = epoch(module("qwen2_5_vl", [row], **ONE))[0].micro_batches
    assert torch.equal(micro_batch["input_ids"], by_the_processor("qwen2_5_vl", [messages])["input_ids"][:, :-1])


def test_without_a_processor_the_error_names_the_column(pictures):
    config = {"train": {"records": [chat("What?", images=[pictures["plain"]])]}, "tokenizer": "builtin"}
    with pytest.raises(AlignerDataError, match=r"(?s)column.*images.*data\.processor"):
        DataModule.from_config({**config, "bad_rows": "skip"})
    assert DataModule.from_config({**config, "ignore": ["images"]}).report()["train"]["kept"] == 1
