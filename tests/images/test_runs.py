"""Images together with the cache, the hold-out, changed data, workers and the commands."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from aligner_data import DataError, ResumeError
from tests.images import families
from tests.images.families import epoch, module
from tests.images.pictures import encoded, mostly_text, noise, turn
from tests.modules import check_resume_at_every_step, plain, saved, sides_of, train, write_rows

ONE = {"global_batch_size": 1, "micro_batch_size": 1}


def asking(image, reply="Noise."):
    return {"prompt": "What?", "completion": reply, "images": [image]}


def numbered_images(folder, count):
    for number in range(count):
        (folder / f"{number}.png").write_bytes(encoded(noise(40, 40, seed=number)))
    return [f"{number}.png" for number in range(count)]


@pytest.mark.parametrize("keys", [{"global_batch_size": 4}, {"pack_to": 256, "global_batch_tokens": 256}], ids=str)
def test_a_blend_resumes_at_every_step(keys, pictures):
    rows = mostly_text(pictures, 12)
    blend = {"mixed": {"records": rows[:7]}, "text": {"records": rows[7:10]}}
    sizes = {"micro_batch_size": 2, "rules_version": 2, **keys}
    check_resume_at_every_step(lambda: module("llava", None, blend=blend, **sizes), 4)


def test_an_image_is_part_of_its_prompt_and_its_row(tmp_path):
    names = numbered_images(tmp_path, 10)
    shutil.copy(tmp_path / "0.png", tmp_path / "copy.png")
    path = write_rows(tmp_path / "rows.jsonl", [asking(name, reply) for name in names for reply in "ab"])
    trained, held = ({each.row // 2 for each in side} for side in sides_of(module("llava", path, validation=4, **ONE)))
    assert len(held) == 2 and trained == set(range(10)) - held
    path = write_rows(tmp_path / "rows.jsonl", [asking(name) for name in [*names, "copy.png"]])
    for kind in ("row", "prompt"):
        assert len(epoch(module("llava", path, deduplicate=kind, **ONE))) == 10


def test_a_benchmark_bans_a_question_only_with_its_image(pictures, tmp_path):
    families.processor("llava").save_pretrained(tmp_path / "model")
    benchmark = write_rows(tmp_path / "benchmark.jsonl", [{"messages": [turn("user", "What?", pictures["grey"])]}])
    keys = {"processor": None, "tokenizer": str(tmp_path / "model"), "decontaminate": benchmark}
    (batch,) = epoch(module("llava", [*map(asking, pictures.values())], **keys))
    assert sorted(each.row for each in batch.sample_ids) == [0, 1, 2, 4]


def test_an_image_that_changed_is_an_error_at_load_and_prepared_again_at_a_start(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [asking(name) for name in numbered_images(tmp_path, 2)])
    data = module("qwen2_5_vl", path, shuffle=False, **ONE)
    before = [batch.micro_batches[0]["input_ids"].shape[1] for batch in epoch(data)]
    (tmp_path / "1.png").write_bytes(encoded(noise(90, 90)))
    with pytest.raises(DataError, match=r"rows.jsonl.*2: The image .*1.png has changed"):
        epoch(data)
    again = module("qwen2_5_vl", path, shuffle=False, **ONE)
    after = [batch.micro_batches[0]["input_ids"].shape[1] for batch in epoch(again)]
    assert after[0] == before[0] and after[1] > before[1]
    with pytest.raises(ResumeError):
        again.restore(saved(data.initial_state()))
    (tmp_path / "1.png").unlink()
    with pytest.raises(DataError, match=r"rows.jsonl.*2: The image .*1.png does not exist"):
        epoch(again)


def test_an_image_that_was_missing_is_found_at_the_next_start(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [asking("0.png"), asking("1.png")])
    for count in (1, 2):
        numbered_images(tmp_path, count)
        assert module("llava", path, bad_rows="skip", **ONE).report()["train"]["kept"] == count


def test_equal_files_in_two_folders_have_their_own_images(tmp_path):
    lengths = []
    for side in (40, 90):
        (folder := tmp_path / str(side)).mkdir()
        (folder / "0.png").write_bytes(encoded(noise(side, side)))
        data = module("qwen2_5_vl", write_rows(folder / "rows.jsonl", [asking("0.png")]), **ONE)
        lengths.append(epoch(data)[0].micro_batches[0]["input_ids"].shape[1])
    assert lengths[0] < lengths[1]


def test_a_run_goes_on_when_its_folder_has_moved(tmp_path):
    (old := tmp_path / "old").mkdir()
    write_rows(old / "rows.jsonl", [asking(name) for name in numbered_images(old, 4)])
    data = module("llava", old / "rows.jsonl", **ONE)
    expected, (_, state) = train(data, 4)[0], train(data, 2)
    moved = module("llava", old.rename(tmp_path / "new") / "rows.jsonl", **ONE)
    assert train(moved, 2, moved.restore(saved(state)))[0] == expected[2:]


def test_a_drawn_row_whose_image_changed_is_a_new_row(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [asking(name) for name in numbered_images(tmp_path, 6)])
    drawn, state = train(module("llava", path, **ONE), 3)
    drawn = [ids[0].row for ids in drawn]
    (tmp_path / f"{drawn[0]}.png").write_bytes(encoded(noise(50, 50)))
    data = module("llava", path, on_change="continue", **ONE)
    rest = [batch.sample_ids[0].row for batch in data.train_dataloader(data.restore(saved(state)))]
    assert sorted(rest) == sorted({*range(6)} - {*drawn[1:]})


def test_a_resume_notices_another_size_of_images(pictures):
    rows = mostly_text(pictures, 6)
    other = module("idefics3", rows, processor_kwargs={"do_image_splitting": False})
    with pytest.raises(ResumeError, match="processor"):
        other.restore(saved(module("idefics3", rows).initial_state()))


@pytest.mark.slow
def test_workers_load_images_by_default(pictures):
    rows = mostly_text(pictures, 12)
    data = module("qwen2_5_vl", rows, num_workers=None)
    assert data.train_dataloader(data.initial_state()).num_workers == data.config.num_workers > 0
    assert plain(epoch(data)) == plain(epoch(module("qwen2_5_vl", rows)))


@pytest.mark.slow
def test_the_commands_count_show_and_verify_images(tmp_path, capsys):
    from tests.training.launching import command

    families.processor("llava").save_pretrained(tmp_path / "model")
    path = write_rows(tmp_path / "rows.jsonl", [asking(name) for name in numbered_images(tmp_path, 2)])
    keys = [f"data.train={path}", f"data.tokenizer={tmp_path / 'model'}", "data.validation=null"]
    command("prepare", *keys, "format=json")
    report = json.loads(capsys.readouterr().out)["train"]
    assert (report["images"], report["image_tokens"]) == (2, 32)
    command("show", "step=1", *keys)
    shown = capsys.readouterr().out
    assert "0.png, 40 x 40, 16 tokens" in shown and "<image><image>" not in shown
    # The header and the end are whole, so only decoding finds the damage.
    whole = (tmp_path / "1.png").read_bytes()
    (tmp_path / "1.png").write_bytes(whole[:100] + bytes(500) + whole[600:])
    command("prepare", *keys)
    with pytest.raises(SystemExit):
        command("prepare", *keys, "verify=true")
    assert "1.png cannot be decoded" in capsys.readouterr().err


@pytest.mark.slow
def test_text_imports_nothing_for_images_and_a_missing_extra_is_named(pictures, tmp_path):
    families.processor("llava").save_pretrained(tmp_path / "vision")
    rows = [asking(pictures["plain"])]
    program = f"""
import sys
sys.modules["PIL"] = None
from aligner_data import AlignerDataError, DataModule
data = DataModule.from_config({{"train": "builtin:sft", "tokenizer": "builtin"}})
next(iter(data.train_dataloader(data.initial_state())))
assert not [name for name in sys.modules if name.startswith("aligner_data.images")]
data.tokenizer.save_pretrained("{tmp_path}/text")
for model in ("text", "vision"):
    try:
        DataModule.from_config({{"train": {{"records": {rows}}}, "tokenizer": "{tmp_path}/" + model}})
    except AlignerDataError as error:
        print(error)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for_text, for_vision = done.stdout.splitlines()
    assert 'column "images"' in for_text and "pip install 'aligner-data[images]'" in for_vision
