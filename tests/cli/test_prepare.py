import json
import re
import subprocess
import sys

import pytest

from tests.modules import chat, module, rows_for, write_rows
from tests.training import launching

pytestmark = pytest.mark.slow


def command(name, *words):
    launching.command(name, "data.tokenizer=builtin", *words)


def test_the_summary_gives_the_fate_of_rows_the_shares_the_lengths_and_a_mask(tmp_path, capsys):
    small = write_rows(tmp_path / "small.jsonl", [*[chat(row, 2) for row in range(5)], chat(5, 999), {"messages": 7}])
    large = write_rows(tmp_path / "large.jsonl", [chat(f"{row:02}", 10) for row in range(95)])
    sources = [f"+data.blend.small={{path:'{small}',weight:3}}", f"+data.blend.large={{path:'{large}',weight:1}}"]
    command(
        "prepare",
        *sources,
        "data.max_length=99",
        "data.bad_rows=skip",
        "data.overlong=drop",
        "data.last_batch=drop",
        "data.validation=0",
        "trainer.max_steps=100",
    )
    output = re.sub(" +", " ", capsys.readouterr().out)
    assert "small 7 5 0 0 2 5 130 15.4%" in output
    assert f"small: 1 dropped as too_long, first at\n {small}:6\n" in output
    assert f"small: 1 dropped as bad_row, first at\n {small}:7: " in output
    assert re.search(r"small 1,200 \(75.0%\) 31,200 \(69.0%\) 4,800 \(50.0%\) 240.00 15.00", output)
    assert "The builtin tokenizer is in use" in output and "data.tokenizer" in output
    assert re.search(r"32 5 █+ ?\n ?64 95 █{40}", output)
    assert "assistant\n⟦aaaaaaaaaaa<|im_end|>⟧" in output


def test_the_summary_gives_each_phase_the_filters_the_splitting_and_the_cache(tmp_path, capsys):
    a = write_rows(tmp_path / "a.jsonl", [{"text": f"{n:09}", "url": "x"} for n in range(20)])
    b = write_rows(tmp_path / "b.jsonl", [{"text": f"b{n}"} for n in range(10)])
    test = write_rows(tmp_path / "test.jsonl", [{"prompt": "none of them"}])
    words = [f"+data.blend.a={a}", f"+data.blend.b={b}", "data.weight_schedule=[[0,{a:1}],[80,{b:1}]]"]
    words += [f"data.decontaminate={test}", "data.overlong=split", "data.max_length=6", "data.validation=0"]
    words += ["data.last_batch=drop"]
    for reused, more in enumerate(([], ["verify=true"])):
        command("prepare", *words, "trainer.max_steps=8", f"data.cache_dir={tmp_path / 'cache'}", *more)
        output = re.sub(" +", " ", capsys.readouterr().out)
        assert f"Reused {2 * reused} of 2 units." in output
    assert re.search(
        r"(?s)phase 1, from 0 .*a 80 \(100.0%\) 440 .* 2.00 .*phase 2, from 80 .*b 48 \(100.0%\) 144 ", output
    )
    for sentence in ("gave 1 prompts, and 0 training rows matched", "a: splitting adds 20 samples", "extras: url."):
        assert sentence in output
    assert "0 damaged units were rebuilt" in output


def test_a_warm_prepare_or_show_loads_neither_torch_nor_transformers(tmp_path):
    code = (
        "import sys; from aligner_data.cli.main import main; main(); print({'torch', 'transformers'} & {*sys.modules})"
    )
    command("prepare")
    for words in (["prepare"], ["show", "step=2"]):
        done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, check=True)
        assert done.stdout.endswith("set()\n")


@pytest.mark.parametrize(("name", "task"), [("grpo", "ppo"), ("rm", "dpo"), ("ORPO", "dpo")])
def test_another_method_s_name_leads_to_its_task(capsys, name, task):
    with pytest.raises(SystemExit):
        command("prepare", f"data.task={name}")
    assert f"data.task={task}" in capsys.readouterr().err


def test_json_is_the_report_alone_and_overlap_is_warned_of(tmp_path, capsys):
    train = write_rows(tmp_path / "train.jsonl", rows_for("sft", 20))
    validation = write_rows(tmp_path / "validation.jsonl", [chat("new"), rows_for("sft", 20)[7]])
    command("prepare", f"data.train={train}", f"data.validation={validation}", "format=json")
    output = capsys.readouterr()
    assert json.loads(output.out) == module(train=train, validation=validation).report()
    assert f"1 of the 2 validation rows have a prompt that is also trained on, first {validation}:2. 1 of" in output.err


def test_a_flag_may_come_between_overrides_and_a_transform_may_live_in_the_launch_folder(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "odd_rows.py").write_text("def keep(row):\n    return row if int(row['answer']) % 2 else None\n")
    write_rows(tmp_path / "a.jsonl", rows_for("ppo", 90))
    command("prepare", "data.train=a.jsonl", "--config-name", "ppo", "data.transform=odd_rows.keep", "format=json")
    assert json.loads(capsys.readouterr().out)["train"]["dropped"] == {"transform": 45}


def test_ranks_under_torchrun_share_the_work_and_print_once(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", rows_for("sft", 5000))
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
    ]
    words = [
        "-m",
        "aligner_data",
        "prepare",
        f"data.train={path}",
        f"data.cache_dir={tmp_path / 'cache'}",
        "data.tokenizer=builtin",
        "format=json",
    ]
    done = subprocess.run([*torchrun, *words], capture_output=True, text=True, check=True, cwd=tmp_path)
    assert json.loads(done.stdout)["train"]["kept"] == 5000


@pytest.mark.parametrize("words", [["mine.yaml"], ["--config-name", "mine"]])
def test_a_config_file_that_is_named_in_another_way_leads_to_the_two_flags(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("defaults: [sft, _self_]")
    with pytest.raises(SystemExit):
        command("prepare", *words)
    assert "--config-dir . --config-name mine" in capsys.readouterr().err


def test_preference_pairs_under_sft_lead_to_dpo(tmp_path, capsys):
    row = {"conversations": [{"from": "human", "value": "q"}], "chosen": "a", "rejected": "b"}
    with pytest.raises(SystemExit):
        command("prepare", f"data.train={write_rows(tmp_path / 'pairs.jsonl', [row])}")
    assert "For DPO, set data.task=dpo" in capsys.readouterr().err
