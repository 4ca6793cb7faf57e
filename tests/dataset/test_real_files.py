"""With no key set, real files lose no row that fits the model, leak no prompt, and raise no needless warning."""

import logging
import warnings

import pytest

from aligner_data import DataModule
from tests.real_data import SMOLLM, real_file

pytestmark = [pytest.mark.slow, pytest.mark.download]

# The model's own template has no place for tools or reasoning.
FILES = [
    ("aligner_dummy-dpo.jsonl", "dpo", None, 100),
    ("aligner_dummy-sft.jsonl", "sft", None, 30),
    ("aligner_synthetic-123.jsonl", "ppo", None, 50),
    ("azure_stock_function_call.jsonl", "sft", "chatml", 96),
    ("fastchat_dummy_conversation.json", "sft", None, 500),
    ("gsm8k_test.jsonl", "ppo", None, 1319),
    ("gsm8k_test.jsonl", "sft", None, 1319),
    ("lf_alpaca_en_demo.json", "sft", None, 999),
    ("lf_dpo_en_demo.json", "dpo", None, 300),
    ("lf_glaive_toolcall_en_demo.json", "sft", "chatml", 300),
    ("lf_kto_en_demo.json", "kto", None, 300),
    ("lf_reason_tool_use_demo_50.jsonl", "sft", "chatml", 50),
    ("torchtune_hh_rlhf_tiny.json", "dpo", None, 1),
    ("verl_arithmetic_train.parquet", "ppo", None, 800),
]


def first_prompt(data, sample_id):
    """Read from the tokens, so that the test does not rest on the hash that the hold-out uses."""
    (micro_batch,) = data.batch_of([sample_id[:2]], parts=sample_id[2:]).micro_batches
    text = data.tokenizer.decode(micro_batch["input_ids"][0], skip_special_tokens=False)
    for opening, closing in (("<|im_start|>user\n", "<|im_end|>"), ("<extra_id_1>User\n", "<extra_id_1>")):
        if opening in text:
            return " ".join(text.split(opening)[1].split(closing)[0].casefold().split())
    raise AssertionError(f"No user's turn in {text!r}")


def samples(loaders):
    batches = (batch for loader in loaders for batch in loader)
    return [(*id, part) for b in batches for id, part in zip(b.global_sample_ids, b.global_sample_parts, strict=True)]


@pytest.mark.parametrize(("name", "task", "template", "rows"), FILES)
def test_a_real_file_is_right_by_default(name, task, template, rows, caplog):
    config = {"train": str(real_file(name)), "task": task, "tokenizer": SMOLLM, "chat_template": template}
    with warnings.catch_warnings(action="error", category=UserWarning):
        data = DataModule.from_config({**config, "validation": 0.1 if rows > 1 else None})
    state, report = data.initial_state(), data.report()["train"]
    trained, held = samples([data.train_dataloader(state)]), samples(data.validation_dataloaders(state).values())
    assert len(set(trained + held)) == len(trained + held) == report["samples"]
    assert bool(held) == (rows > 1)
    assert not {first_prompt(data, each) for each in held} & {first_prompt(data, each) for each in trained}

    lost = sorted(set(range(rows)) - {row for _, row, _ in trained + held})
    assert (report["rows"], report["cut"], report["dropped_parts"]) == (rows, 0, {})
    warned = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
    assert ["rows kept" in text for text in warned] == [True] * bool(lost)
    if lost:
        unlimited = DataModule.from_config({**config, "max_length": 10**6})
        lengths = [unlimited.batch_of([("train", row)]).micro_batches[0]["input_ids"].shape[1] for row in lost]
        assert min(lengths) > data.config.max_length == 8192
