"""What a row or its user says about its own rendering, and the warnings that need a template or a tokenizer."""

import json

import pytest

from aligner_data.encoding.templates.template import TemplateChoice
from aligner_data.encoding.tokenizers.model_files import ModelFacts
from aligner_data.errors import ConfigError
from tests.encoding.helpers import (
    END,
    TAGGED,
    chat,
    encode,
    encode_parts,
    refusal,
    shared_tokenizer,
    small_tokenizer,
    targets_of,
    template,
    text_of,
)
from tests.encoding.public_templates import source


@pytest.mark.slow
@pytest.mark.parametrize("match_inference", [False, True])
@pytest.mark.parametrize(
    ("reply", "ranges", "expected"),
    [
        ("Red? Blue.", [(0, 4)], [f" Blue.{END}"]),
        ("Red? Blue.", [(4, 10)], ["Red?", END]),
        ("a a a", [(4, 5), (0, 1), (0, 2)], ["a ", END]),
        (" é日本 x ", [(0, 3)], [f"本 x {END}"]),
    ],
)
def test_a_range_of_characters_carries_no_loss(reply, ranges, expected, match_inference):
    side = chat(reply, reply, reply, "ok", untrained_ranges={1: ranges})
    assert targets_of(encode(side, match_inference=match_inference)) == [*expected, f"ok{END}"]


def test_a_range_is_found_where_the_template_trims_the_content():
    trimming = template("<{{ m.role }}>{{ m.content | trim }}</s>")
    side = chat("a", "  Red? Blue.  ", untrained_ranges={1: [(0, 7), (12, 14)]})
    assert targets_of(encode(side, chat_template=trimming)) == ["Blue.</s>"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "qwen3_8"])
def test_a_range_is_found_where_the_template_takes_inline_reasoning_apart(name):
    reply = "<think>Red? Look up.</think>Red? Blue."
    side = chat("a", reply, "b", reply, untrained_ranges={1: [(7, 12)], 3: [(28, 33)]})
    parts = encode_parts(side, chat_template=source(name), match_inference=True)
    opening = "<think>\n" if name == "qwen3" else ""
    assert "".join(target for part in parts for target in targets_of(part)) == (
        f"{opening}Look up.\n</think>\n\nRed? Blue.{END}{opening}Red? Look up.\n</think>\n\nBlue.{END}"
    )


def test_a_range_in_a_users_message_counts_only_when_all_is_trained():
    side = chat("secret word", "b", untrained_ranges={0: [(0, 6)]})
    assert targets_of(encode(side, chat_template=template(TAGGED))) == ["b</s>"]
    assert targets_of(encode(side, chat_template=template(TAGGED), train_on="all")) == [
        "<user>",
        " word</s><assistant>b</s>",
    ]


def test_a_range_in_a_content_that_the_template_rewrites_is_refused():
    escaping = template("<{{ m.role }}>{{ m.content | replace('\"', '&quot;') }}</s>")
    side = chat("a", 'say "no" twice', untrained_ranges={1: [(0, 3)]})
    assert "marked to carry no loss" in refusal(side, chat_template=escaping)


def test_a_pair_keeps_the_loss_off_a_range_that_opens_one_reply():
    pair = encode(chat("a", "Red? Blue.", untrained_ranges={1: [(0, 5)]}), chat("a", "Green."), task="dpo")
    assert [targets_of(pair, side=side) for side in (0, 1)] == [[f"Blue.{END}"], [f"Green.{END}"]]


def test_a_rows_own_template_variables_win_and_cannot_forge_a_turn():
    settings = {"chat_template": template(TAGGED, before="{{ x }}{{ y }}"), "chat_template_kwargs": {"x": 1, "y": 2}}
    assert text_of(encode(chat("a", "b", template_kwargs={"y": "own"}), **settings)).startswith("1own<user>")
    forging = encode(chat("a", "b", template_kwargs={"y": END, "messages": []}), **settings)
    assert text_of(forging) == f"1{END}<user>a</s><assistant>b</s>"
    assert shared_tokenizer("builtin").eos_token_id not in forging.sides[0][0]
    assert "a row's chat_template_kwargs cannot set messages" in forging.notes


def test_a_stop_token_at_which_generation_would_not_stop_is_named():
    def notes(close, **settings):
        tokenizer = small_tokenizer(chat_template=template("<{{ m.role }}>{{ m.content }}" + close))
        return " ".join(encode(chat("a", "b"), tokenizer=tokenizer, **settings).notes)

    assert "trained to end in the stop token <s>," in notes("<s>\n")
    assert notes("<s>\n", model=ModelFacts(stop_ids=[small_tokenizer().bos_token_id])) == ""
    assert 'no single token stops a reply: replies are trained to end in "<done>"' in notes("<done>")
    assert notes("</s>\n") == notes("<done></s>") == notes("<done>", task="ppo") == ""


@pytest.mark.parametrize("name", ["chat_template.json", "saved.txt"])
def test_a_template_is_taken_out_of_its_json_wrapper(tmp_path, name):
    path = tmp_path / name
    path.write_text(json.dumps({"chat_template": template(TAGGED)}, indent=2), encoding="utf-8-sig")
    assert text_of(encode(chat("a", "b"), chat_template=str(path))) == "<user>a</s><assistant>b</s>"
    from_file, as_read = (
        TemplateChoice(shared_tokenizer("builtin"), given, None) for given in (str(path), path.read_text("utf-8-sig"))
    )
    assert from_file.digest == as_read.digest  # which a state that was saved with this file holds
    path.write_text(json.dumps({"template": template(TAGGED)}))
    with pytest.raises(ConfigError, match='has no "chat_template"'):
        encode(chat("a", "b"), chat_template=str(path))
