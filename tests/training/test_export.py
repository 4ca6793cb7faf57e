"""`aligner-data export`: from a run's folder to a model that transformers loads and the next run starts from."""

import functools
import math
import shutil

import pytest
import torch
import transformers

from tests.training.launching import checkpoints, column, command, newest, train
from tests.training.test_models import save_gpt2

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ colon }} {{ m.content }}<|pad|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ colon }} {% endif %}"
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    (folder / "mine.jinja").write_text(TEMPLATE)
    rows = "".join(f'{{"instruction": "Say {n}.", "output": "{n}"}}\n' for n in range(16))
    (folder / "rows.jsonl").write_text(rows)
    options = [f"data.train={folder}/rows.jsonl", f"data.chat_template={folder}/mine.jinja", "trainer.max_steps=3"]
    train(folder / "run", *options, "data.chat_template_kwargs={colon:':'}")
    (folder / "rows.jsonl").unlink()  # an export needs no data
    return folder / "run"


def policy_of(saved):
    return {key.removeprefix("policy."): value for key, value in saved["model"].items() if key.startswith("policy.")}


def assert_holds(folder, saved):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(model.state_dict(), policy_of(saved), rtol=0, atol=0)


def test_an_sft_run_is_exported_with_its_template_and_dpo_starts_from_it(run, tmp_path):
    command("export", f"run={run}", f"to={tmp_path}/modèle 1")
    exported = tmp_path / "modèle 1"
    assert_holds(exported, newest(run))
    render = functools.partial(transformers.AutoTokenizer.from_pretrained(exported).apply_chat_template, tokenize=False)
    assert render([{"role": "user", "content": "a"}]) == "<|im_start|>user: a<|pad|>"
    assert render([{"role": "user", "content": "a"}], colon="!") == "<|im_start|>user! a<|pad|>"
    assert transformers.GenerationConfig.from_pretrained(exported).eos_token_id == [258, 256]
    assert not list(exported.glob(".*"))

    options = [f"model.name={exported}", "data.train=builtin:dpo", "trainer.learning_rate=0.01"]
    dpo = train(tmp_path / "dpo", *options, "trainer.max_steps=1", task="dpo")
    assert column(dpo, "loss") == pytest.approx([math.log(2)])
    for key, value in policy_of(newest(run)).items():
        assert torch.equal(newest(dpo)["model"][f"reference.{key}"], value)
    command("export", f"run={dpo}", f"to={tmp_path}/aligned")
    assert_holds(tmp_path / "aligned", newest(dpo))


def test_step_chooses_an_earlier_checkpoint(run, tmp_path):
    command("export", f"run={run}", f"to={tmp_path}", "step=2")
    assert_holds(tmp_path, torch.load(checkpoints(run)[0], weights_only=True))


def test_a_ppo_run_on_tied_weights_is_exported_after_its_first_model_has_moved(tmp_path):
    options = [f"model.name={save_gpt2(tmp_path / 'gpt2')}", "data.max_length=512", "data.samples_per_prompt=1"]
    options += ["data.train=builtin:ppo", "data.tokenizer=builtin"]
    ppo = train(tmp_path / "ppo", *options, "trainer.max_steps=1", "trainer.val_check_interval=0", task="ppo")
    shutil.move(tmp_path / "gpt2", tmp_path / "moved")
    command("export", f"run={ppo}", f"to={tmp_path}/out", f"model.name={tmp_path}/moved")
    assert_holds(tmp_path / "out", newest(ppo))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run={run}", "to is not set"),
        ("run={run} to={run}", "export replaces nothing"),
        ("run={run}/checkpoints to={new}", "Name the trainer.output_dir of a run"),
        ("run={run} to={new} step=1", "It has: 2, 3."),
        ("run={run} to={new} data.chat_template=chatml", "is not the one that the run was trained with"),
        ("run={run} to=s3://bucket/model", "Use a local or a mounted folder"),
    ],
)
def test_an_export_that_cannot_be_right_writes_nothing(run, tmp_path, capsys, words, message):
    with pytest.raises(SystemExit):
        command("export", *words.format(run=run, new=tmp_path / "new").split())
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
