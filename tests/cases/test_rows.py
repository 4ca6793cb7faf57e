"""Rows that are easy to misread, each with its right result. rows.jsonl holds one made-up case on each line.

A case has its `rows` and `config`, and one of these. `same_as`: clean rows that give the tokens and masks to expect.
`refused`: words that the error must hold; beside `same_as`, either will do. `accepted`: the number of samples.
`trained`: the text that carries loss. No case may warn, unless it has `warns`.
"""

import json
import warnings
from pathlib import Path

import pytest

from aligner_data import DataError, DataModule, Topology
from aligner_data.errors import AlignerDataError
from tests.encoding.public_templates import FOLDER
from tests.modules import write_rows

CASES = {
    case["name"]: case for case in map(json.loads, Path(__file__).with_name("rows.jsonl").read_text().splitlines())
}
# With these keys, which its refusal names, a case is accepted.
SETTLED_BY = {
    "string-completion-continues": {"string_prompts": "plain"},
    "trl-kto-sft": {"columns": {"label": "label"}},
    "aligner-kto-sft": {"columns": {"label": "preference"}},
    "aligner-regression-sft": {"task": "regression"},
    "mc-choices-index": {"ignore": ["choices"]},
    "context-beside-question": {"columns": {"passage": "context"}},
    "top-level-reasoning": {"columns": {"reasoning": "reasoning"}},
    "system-column-and-system-turn": {"ignore": ["system_message"]},
    "answer-start-beside-ids": {"ignore": ["answer_start_idx"]},
    "xlam-columns": {"schema": "xlam", "columns": None},
    "unreadable-template-arguments": {"ignore": ["enable_thinking"]},
    "ppo-prompt-ends-in-reply-no-answer": {"columns": {"messages": "prompt"}},
    "flag-loss-scale-2": {"ignore": ["loss_scale"]},
    "flag-on-reasoning-only": {"ignore": ["train"]},
    "flag-asks-loss-on-user": {"train_on": "all"},
    "unknown-loss-like-key": {"ignore": ["exclude_from_loss"]},
    "steerlm-label": {"ignore": ["label"]},
    "fallback-untranslated-harmony": {"ignore": ["channel", "recipient"]},
}


def cases(names):
    marks = {True: [pytest.mark.download], False: []}
    return [pytest.param(CASES[name], id=name, marks=marks["tokenizer" in CASES[name]["config"]]) for name in names]


def opened(path, rows, config, source_keys=None, tokenizer_edit=None):
    """The rows' module, and the warnings that it raised."""
    keys = {"tokenizer": "builtin", "max_length": 8192, "global_batch_size": 1, "micro_batch_size": 1, **config}
    if keys.get("chat_template", "").endswith(".jinja"):
        keys["chat_template"] = str(FOLDER / keys["chat_template"])
    if tokenizer_edit:
        from transformers import AutoTokenizer

        keys["tokenizer"] = AutoTokenizer.from_pretrained(keys["tokenizer"])
        keys["tokenizer"].add_special_tokens(tokenizer_edit)
    train = {"path": write_rows(path, rows), **(source_keys or {})}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data = DataModule.from_config({**keys, "train": train}, topology=Topology())
    # The builtin tokenizer lacks the stop tokens of other models' templates.
    is_expected = "no single token" if keys["tokenizer"] == "builtin" else "\0"
    return data, [str(each.message) for each in caught if is_expected not in str(each.message)]


def opened_case(tmp_path, case, more=None):
    config = case["config"] | (more or {})
    return opened(tmp_path / "rows.jsonl", case["rows"], config, case.get("source_keys"), case.get("tokenizer_edit"))


def samples(data):
    """The ids and labels of each sample, in the order of the rows and their parts."""
    found = {}
    for batch in data.train_dataloader(data.initial_state()):
        (tensors,) = batch.micro_batches
        place = (batch.sample_ids[0].row, batch.sample_parts[0])
        found[place] = {key: tensors[key].tolist() for key in ("input_ids", "labels") if key in tensors}
    return [found[place] for place in sorted(found)]


def trained_text(data):
    (sample,) = samples(data)
    return data.tokenizer.decode([label for label in sample["labels"][0] if label != -100])


@pytest.mark.slow
@pytest.mark.parametrize("case", cases(CASES))
def test_a_case_gives_its_right_result(tmp_path, case):
    try:
        data, warned = opened_case(tmp_path, case)
    except AlignerDataError as error:
        message = str(error).replace(str(tmp_path), "")
        assert case.get("refused"), message
        assert all(word in message for word in case["refused"]), message
        return
    assert [case.get("warns", "none") in warning for warning in warned] == [True] * ("warns" in case), warned
    if "accepted" in case:
        assert len(samples(data)) == case["accepted"]
    elif "trained" in case:
        assert trained_text(data) == case["trained"]
    else:
        config = case.get("same_as_config", case["config"])
        clean, _ = opened(tmp_path / "clean.jsonl", case["same_as"], config, None, case.get("tokenizer_edit"))
        assert samples(data) == samples(clean) != []


@pytest.mark.slow
@pytest.mark.parametrize("case", cases(SETTLED_BY))
def test_a_refusal_names_a_key_that_settles_it_and_ends_with_the_way_for_a_saved_run(tmp_path, case):
    keys = SETTLED_BY[case["name"]]
    with pytest.raises(AlignerDataError, match=rf"(?s)data\.{next(iter(keys))}.*rules_version=1\.$") as refusal:
        opened_case(tmp_path, case)
    assert "bad_rows" not in str(refusal.value)
    data, warned = opened_case(tmp_path, case, keys)
    assert (len(samples(data)), warned) == (1, [])


@pytest.mark.parametrize(
    ("name", "extras"),
    [
        ("nemo-gym", {"expected_answer": "2"}),
        ("mt-bench-turns", {"question_id": 1, "category": "writing", "turns": ["Name a tree.", "Now a bird."]}),
    ],
)
def test_what_a_vendors_prompt_leaves_out_reaches_the_extras(tmp_path, name, extras):
    data, _ = opened_case(tmp_path, CASES[name])
    assert [batch.extras for batch in data.train_dataloader(data.initial_state())] == [[extras]]


def test_ordinary_metadata_raises_no_warning(tmp_path):
    messages = [{"role": "user", "content": "Sky?", "id": "m1"}, {"role": "assistant", "content": "Blue."}]
    row = {"id": 7, "source": "web", "title": "Sky", "category": "nature", "score": 4.5, "messages": messages}
    data, warned = opened(tmp_path / "rows.jsonl", [row], {})
    report = data.report()["train"]
    assert (warned, report["notes"]) == ([], {"a key in a message that is ignored: id": 1})
    assert sorted(report["unused_columns"]) == ["category", "id", "score", "source", "title"]


def test_under_rules_version_1_a_row_is_not_refused_because_the_template_cannot_write_its_tools(tmp_path):
    rows = CASES["bedrock-toolconfig-no-call"]["rows"]
    without_tools = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    config = {"chat_template": without_tools + "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"}
    config["rules_version"] = 1
    data, _ = opened(tmp_path / "a.jsonl", rows, config)
    plain, _ = opened(
        tmp_path / "b.jsonl", [{key: row[key] for key in row.keys() - {"toolConfig"}} for row in rows], config
    )
    assert samples(data) == samples(plain) != []
    with pytest.raises(DataError, match="tools"):
        opened(tmp_path / "a.jsonl", rows, config | {"match_inference": True})


@pytest.mark.parametrize(
    ("last", "trained"),
    [("ok", "ok"), ([{"type": "text", "text": "no", "weight": 0}, {"type": "text", "text": "yes"}], "yes")],
)
def test_under_rules_version_1_loss_flags_hold_where_the_template_refuses_the_translated_row(last, trained, tmp_path):
    tools = CASES["bedrock-toolconfig-no-call"]["rows"][0]["toolConfig"]
    turns = [("user", "a", {}), ("assistant", "bad", {"trainable": False}), ("user", "c", {}), ("assistant", last, {})]
    row = {"messages": [{"role": role, "content": text, **flag} for role, text, flag in turns], "toolConfig": tools}
    without_tools = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    config = {"chat_template": without_tools + "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"}
    config["rules_version"] = 1
    data, _ = opened(tmp_path / "a.jsonl", [row], config)
    assert trained_text(data) == f"{trained}<|im_end|>"
