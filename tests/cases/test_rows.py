"""Rows that were once misread, each with its right result. rows.jsonl holds one made-up case on each line.

A case has its `rows` and `config`. Where it has `same_as`, those plain rows give the tokens and the mask to expect.
"""

import json
import warnings
from pathlib import Path

import pytest

from aligner_data import DataError, DataModule, Topology
from tests.encoding.public_templates import FOLDER
from tests.modules import write_rows

CASES = {
    case["name"]: case for case in map(json.loads, Path(__file__).with_name("rows.jsonl").read_text().splitlines())
}
MATCH = {"match_inference": True}

# Read with these further keys, the rows give what `same_as` gives, and no warning that it does not.
SAME_AS = {
    **dict.fromkeys(("flag-trainable", "flag-loss-mask", "flag-loss-scale"), None),
    **dict.fromkeys(("openai-preference", "openai-responses-items", "anthropic-tool-blocks"), None),
    **dict.fromkeys(("anthropic-input-schema-gptoss", "bedrock-converse-text", "bedrock-toolconfig-no-call"), None),
    **dict.fromkeys(("gemini-function-call", "nemo-rl-ranked-completions", "nemo-gym", "xlam", "mt-bench-turns"), None),
    **dict.fromkeys(("swift-rejected-response", "harmony-analysis-channel", "harmony-recipient-call"), None),
    **dict.fromkeys(("row-enable-thinking", "row-chat-template-kwargs", "aligner-two-line-pairs"), None),
    **dict.fromkeys(("qwen3-earlier-reasoning", "inline-think-opening-tag-trained"), None),
    "qwen36-nothink-earlier-reply": MATCH,
    "qwen3-nothink-earlier-reply": MATCH,
    "inline-think-doubled": MATCH,
    "gptoss-earlier-reply-ends-with-end": MATCH,
    "openai-responses-instructions-ppo": {"schema": "openai_responses"},
    "nemo-gym-with-question": {"schema": "nemo_gym"},
    "xlam-columns": {"schema": "xlam"},
    "top-level-reasoning": {"columns": {"reasoning": "reasoning"}},
}
# Read as they are, the rows are kept, and one warning says all of this.
WARNED = {
    "qwen36-nothink-earlier-reply": ["match_inference"],
    "qwen3-nothink-earlier-reply": ["match_inference"],
    "qwen3-2507-v2-no-think": ["template adds"],
    "gemma4-empty-thought-missing": ["match_inference"],
    "gemma4-after-tool-result": ["does not follow the prompt"],
    "r1-plain-reply-no-think": ["does not follow the prompt"],
    "r1-inline-think-stripped": ["keeps a reply's reasoning, such as chatml"],
    "gptoss-earlier-reply-ends-with-end": ["match_inference"],
    "qwen3-reasoning-with-thinking-off": ["does not follow the prompt"],
    "inline-think-doubled": ["match_inference=true"],
    "added-special-token-in-reply": ["<|verdict_no|>", "keep_special_tokens"],
    "own-special-token-in-reply": ["<file_sep>", "keep_special_tokens"],
    "stop-token-is-not-eos": ["<|im_end|>", "EOS"],
    "stop-token-is-not-eos-gpt2": ["no single token"],
    "blank-reply-among-others": ["blank"],
    "ppo-prefilled-reply": ["removed", "string_prompts=plain"],
    "sft-prefilled-reply": ["beginning of a reply", "data.transform"],
    "openai-responses-instructions-ppo": ["instructions", "data.schema=openai_responses"],
    "nemo-gym-with-question": ["responses_create_params", "data.schema=nemo_gym"],
    "xlam-columns": ["data.schema=xlam"],
    "flag-loss-scale-2": ["loss_scale", "cannot be followed"],
    "hermes-tools-twice": ["tools twice"],
    "mc-choices-index": ["not part of the prompt: choices"],
    "mc-choices-ppo": ["not part of the prompt: choices"],
    "passage-ppo": ["data.columns.passage=passage"],
    "top-level-reasoning": ["data.columns.reasoning=reasoning"],
    "trl-kto-sft": ["1 of 2 rows", "data.task=kto"],
    "aligner-kto-sft": ["1 of 2 rows", "data.task=kto"],
    "aligner-regression-sft": ["reward scores", "data.task=regression"],
    "holdout-splits-a-prompt-dpo": ["hold_out_by"],
    "holdout-splits-a-prompt-sft": ["hold_out_by"],
}
PARTLY_TRAINED = ["axolotl-train-detail", "axolotl-part-train-false"]
REFUSED = {"aligner-regression-dpo": "data.task=regression"}


def cases(names):
    marks = {True: [pytest.mark.download, pytest.mark.slow], False: []}
    return [pytest.param(CASES[name], id=name, marks=marks["tokenizer" in CASES[name]["config"]]) for name in names]


def opened(path, rows, config, source_keys=None, tokenizer_edit=None):
    """The rows' module, and the warnings that it raised."""
    keys = {"tokenizer": "builtin", "max_length": 4096, "global_batch_size": 1, "micro_batch_size": 1, **config}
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
    return data, [str(each.message).replace(str(path), "") for each in caught]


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


def test_every_case_has_a_test():
    assert {*SAME_AS, *WARNED, *PARTLY_TRAINED, *REFUSED} == CASES.keys()


@pytest.mark.slow
@pytest.mark.parametrize("case", cases(SAME_AS))
def test_a_case_gives_the_tokens_and_mask_of_its_plain_rows(tmp_path, case):
    data, warned = opened_case(tmp_path, case, SAME_AS[case["name"]])
    plain, plain_warned = opened(tmp_path / "plain.jsonl", case["same_as"], case.get("same_as_config", case["config"]))
    assert samples(data) == samples(plain) != []
    assert len(warned) <= len(plain_warned), warned


@pytest.mark.slow
@pytest.mark.parametrize("case", cases(WARNED))
def test_a_case_that_is_probably_a_mistake_is_kept_and_warned_of(tmp_path, case):
    data, warned = opened_case(tmp_path, case)
    assert data.report()["train"]["kept"] == len(case["rows"])
    assert any(all(words in warning for words in WARNED[case["name"]]) for warning in warned), warned


@pytest.mark.slow
def test_an_empty_thought_channel_of_the_prompt_stands_before_the_reply_without_loss(tmp_path):
    case = CASES["gemma4-empty-thought-missing"]
    data, _ = opened_case(tmp_path, case, MATCH)
    (sample,), (plain,) = (
        samples(data),
        samples(opened(tmp_path / "b.jsonl", case["same_as"], case["same_as_config"])[0]),
    )
    assert sample["input_ids"] == plain["input_ids"]
    assert data.tokenizer.decode([label for label in sample["labels"][0] if label != -100]) == "Blue.<turn|>"


@pytest.mark.parametrize("case", cases(PARTLY_TRAINED))
def test_only_the_marked_text_of_a_reply_carries_loss(tmp_path, case):
    data, warned = opened_case(tmp_path, case)
    (sample,) = samples(data)
    targets = [label for label in sample["labels"][0] if label != -100]
    assert "Red? Blue." in data.tokenizer.decode(sample["input_ids"][0])
    assert (data.tokenizer.decode(targets), warned) == (" Blue.<|im_end|>", [])


@pytest.mark.parametrize("case", cases(REFUSED))
def test_a_refusal_names_the_task_that_reads_the_rows(tmp_path, case):
    with pytest.raises(DataError, match=REFUSED[case["name"]]):
        opened_case(tmp_path, case)
    data, _ = opened_case(tmp_path, case, {"task": "regression"})
    (batch,) = data.train_dataloader(data.initial_state())
    assert batch.micro_batches[0]["score_mask"].tolist() == [[True, True, False]]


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


def test_a_row_that_the_first_release_took_is_not_refused_because_the_template_cannot_write_its_tools(tmp_path):
    rows = CASES["bedrock-toolconfig-no-call"]["rows"]
    without_tools = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    config = {"chat_template": without_tools + "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"}
    data, warned = opened(tmp_path / "a.jsonl", rows, config)
    plain, _ = opened(
        tmp_path / "b.jsonl", [{key: row[key] for key in row.keys() - {"toolConfig"}} for row in rows], config
    )
    assert samples(data) == samples(plain) != []
    assert any("the chat template cannot follow" in warning for warning in warned), warned
    with pytest.raises(DataError, match="tools"):
        opened(tmp_path / "a.jsonl", rows, config | MATCH)


@pytest.mark.parametrize(
    ("last", "trained"),
    [("ok", "ok"), ([{"type": "text", "text": "no", "weight": 0}, {"type": "text", "text": "yes"}], "yes")],
)
def test_loss_flags_hold_where_the_template_refuses_the_other_corrections(last, trained, tmp_path):
    tools = CASES["bedrock-toolconfig-no-call"]["rows"][0]["toolConfig"]
    turns = [("user", "a", {}), ("assistant", "bad", {"trainable": False}), ("user", "c", {}), ("assistant", last, {})]
    row = {"messages": [{"role": role, "content": text, **flag} for role, text, flag in turns], "toolConfig": tools}
    without_tools = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    config = {"chat_template": without_tools + "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"}
    data, warned = opened(tmp_path / "a.jsonl", [row], config)
    labels = next(iter(data.train_dataloader(data.initial_state()))).micro_batches[0]["labels"]
    assert data.tokenizer.decode(labels[labels != -100]) == f"{trained}<|im_end|>"
    assert any("the chat template cannot follow" in warning for warning in warned), warned
