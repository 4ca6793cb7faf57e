"""The bundled tokenizer, data and hold-out give way to the user's model and file."""

import pytest

from tests.modules import chat, module, rows_for, write_rows
from tests.training.launching import command, lines

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def own_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "mine.jsonl", rows_for("sft", 20))


@pytest.mark.parametrize("words", [["prepare"], ["show", "step=1"], ["find", "row=0"]])
def test_an_own_file_needs_a_tokenizer_to_be_looked_at(refusal, words):
    message = refusal(*words, "data.train=mine.jsonl")
    assert "data.tokenizer" in message
    assert "builtin will do for a first look" in message


def test_the_tokenizer_is_the_models_unless_an_override_or_a_config_file_names_another(tmp_path, ask):
    tokenizer = module().tokenizer
    tokenizer.add_tokens(["assistant"])
    tokenizer.save_pretrained("model")
    (tmp_path / "base.yaml").write_text("defaults: [sft, _self_]\ndata: {tokenizer: builtin}\n")
    (tmp_path / "named.yaml").write_text("defaults: [base, _self_]\n")
    (tmp_path / "unnamed.yaml").write_text("defaults: [sft, _self_]\ndata: {seed: 1}\n")

    def tokens(*words):
        return ask("prepare", "data.train=mine.jsonl", "model.name=model", *words)["train"]["tokens"]

    builtin = tokens("data.tokenizer=builtin")
    assert tokens("--config-dir=.", "--config-name=named") == builtin
    assert tokens() == tokens("--config-dir=.", "--config-name=unnamed") == builtin - 20 * len("ssistant")


@pytest.mark.parametrize("name", ["train", "prepare"])
def test_a_real_model_is_not_trained_on_the_bundled_rows_unasked(refusal, name):
    assert "Set data.train" in refusal(name, "model.name=some/model")


def test_the_default_hold_out_gives_way_to_a_file_of_one_prompt_and_an_asked_one_does_not(tmp_path, ask, refusal):
    words = [f"data.train={write_rows(tmp_path / 'one.jsonl', [chat(0, n) for n in range(3)])}", "model.name=tiny"]
    assert ask("prepare", *words)["train"]["held_out"] == 0
    assert "hold_out_by=row" in refusal("prepare", *words, "data.validation=0.1")
    for steps in (1, 2):
        command("train", *words, "trainer.output_dir=run", f"trainer.max_steps={steps}")
    assert [len(line["global_sample_ids"]) for line in lines(tmp_path / "run")] == [3, 3]


@pytest.mark.parametrize("words", [["prepare"], ["show", "step=1"]])
def test_the_commands_own_defaults_are_printed_first(capsys, words):
    command(*words)
    first_line = capsys.readouterr().out.splitlines()[0]
    assert "data.validation=0.1 data.global_batch_size=16 data.micro_batch_size=2" in first_line
