"""`prepare to=DIR`."""

import shutil

import pyarrow.parquet as pq
import pytest

from aligner_data.cache.lock import locking
from aligner_data.cli import sample_files
from tests.modules import module, rows_for, write_rows
from tests.training.launching import command, contents

pytestmark = pytest.mark.slow

WORDS = ["prepare", "data.train=a.jsonl", "data.tokenizer=builtin", "to=out"]


@pytest.fixture(autouse=True)
def own_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "a.jsonl", rows_for("sft", 20))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_each_sample_is_written_once_as_the_loader_gives_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sample_files, "_GROUP_TOKENS", 100)
    write_rows(tmp_path / "b.jsonl", [{"text": str(n) * 150} for n in range(10)])
    keys = {"max_length": 64, "overlong": "split", "validation": 0.2, "validation_by_source": True}
    sources = ["+data.blend.train={path:a.jsonl,weight:9}", "+data.blend.b={path:b.jsonl,weight:1}"]
    command(*WORDS, *sources, *(f"data.{key}={value}" for key, value in keys.items()))
    assert names(tmp_path / "out") == ["b.parquet", "train.parquet", "validation-train.parquet"]
    assert pq.ParquetFile("out/train.parquet").num_row_groups > 10

    data, found = module(blend={"train": "a.jsonl", "b": "b.jsonl"}, **keys), {}
    for path in (tmp_path / "out").iterdir():
        for each in pq.read_table(path).to_pylist():
            (ours,) = data.batch_of([(each["source"], each["row"])], parts=[each["part"]]).micro_batches
            assert [[each[key]] for key in ("input_ids", "labels")] == [
                ours["input_ids"].tolist(),
                ours["labels"].tolist(),
            ]
            found.setdefault(path.name, []).append((each["source"], each["row"], each["part"]))
    trained = [
        (*sample, part)
        for batch in data.train_dataloader(data.initial_state())
        for sample, part in zip(batch.global_sample_ids, batch.global_sample_parts, strict=True)
    ]
    assert sorted(found["train.parquet"]) == sorted(trained)
    assert sum(map(len, found.values())) == sum(each["samples"] for each in data.report().values())


def test_only_its_own_unedited_files_are_replaced(tmp_path, refusal):
    command(*WORDS)
    shutil.copy("out/train.parquet", "out/kept.parquet")
    command(*WORDS, "data.validation=null")
    assert names(tmp_path / "out") == ["kept.parquet", "train.parquet"]
    table = pq.read_table("out/train.parquet")
    assert len(table) == 20
    for replace in (lambda path: pq.write_table(table.slice(1), path), lambda path: path.write_text("mine")):
        replace(tmp_path / "out" / "train.parquet")
        before = contents(tmp_path / "out")
        assert "is not replaced" in refusal(*WORDS)
        assert contents(tmp_path / "out") == before


def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path, refusal, monkeypatch):
    command(*WORDS)
    before, write = contents(tmp_path / "out"), sample_files._write

    def fill_up(path, name, groups):
        write(path, name, groups)
        if name == "validation.parquet":
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(sample_files, "_write", fill_up)
    assert "No space left" in refusal(*WORDS, "data.validation=0.5")
    assert "No space left" in refusal(*WORDS, "to=new")
    assert (contents(tmp_path / "out"), names(tmp_path)) == (before, ["a.jsonl", "out"])


def test_what_a_killed_call_left_is_reclaimed_and_a_running_one_is_left_alone(tmp_path, refusal):
    staging = tmp_path / "out" / sample_files._STAGING
    staging.mkdir(parents=True)
    (staging / "7").write_text("half a file")
    with locking(staging / "lock"):
        assert "Another prepare is writing" in refusal(*WORDS)
        assert (staging / "7").exists()
    command(*WORDS)
    assert names(tmp_path / "out") == ["train.parquet", "validation.parquet"]


def test_no_file_is_written_where_the_next_start_would_take_it_for_rows(tmp_path, refusal):
    assert "Name a folder outside" in refusal(*WORDS, "data.train=.")
    assert names(tmp_path) == ["a.jsonl"]


def test_another_task_and_a_runs_folder_are_refused(refusal):
    assert "Remove run=" in refusal("prepare", "run=run", "to=out")
    assert "data.task=dpo" in refusal("prepare", "--config-name=dpo", "to=out")


def test_plain_trl_trains_on_the_files_with_our_loss(tmp_path):
    import datasets
    import trl

    from tests.huggingface.trainers import tiny_model

    command(*WORDS, "data.validation=null")
    data, model = module(train="a.jsonl", global_batch_size=20, micro_batch_size=20), tiny_model()
    (micro_batch,) = next(iter(data.train_dataloader(data.initial_state()))).micro_batches
    ours = model(**micro_batch).loss.item()
    arguments = trl.SFTConfig(
        "trl",
        per_device_train_batch_size=20,
        max_steps=1,
        max_length=None,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
    )
    rows = datasets.Dataset.from_parquet("out/train.parquet", cache_dir="datasets")
    trainer = trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=data.tokenizer)
    assert trainer.train().training_loss == pytest.approx(ours, rel=1e-5)
