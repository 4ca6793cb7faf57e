"""Each reply is trained after the prompt that the model gets at inference."""

import pytest

from aligner_data.encoding.rules import EncodingRules
from aligner_data.errors import BadRow, Dropped
from tests.encoding.helpers import (
    TAGGED,
    TOOLS,
    assistant,
    call,
    chat,
    comparable,
    encode,
    encode_parts,
    refusal,
    result,
    shown,
    system,
    targets_of,
    template,
    text_of,
    user,
)
from tests.encoding.public_templates import TOKENS, source

# Only a last turn keeps its reasoning.
STRIPPING = template("<{{ m.role }}>{{ m.reasoning_content if loop.last }}{{ m.content }}</s>")
INLINE = "<think>\nLook up.\n</think>\n\nBlue."


def public(name, **variables):
    return {"chat_template": source(name), "chat_template_kwargs": TOKENS | variables}


@pytest.mark.slow
@pytest.mark.parametrize(
    "side",
    [
        chat("a", "b", "c", "d"),
        chat("a", "b", "c", "d", "e", untrained=frozenset({3})),
        chat(assistant("a"), user("b"), assistant(INLINE)),
        chat("a", call("Oslo", reasoning_content="hm"), result("cold"), "Cold.", tools=TOOLS),
    ],
)
def test_the_key_changes_nothing_under_a_template_that_never_rewrites_its_history(side):
    assert comparable(encode(side, match_inference=False)) == comparable(encode(side))
    assert encode(side).notes == ()


def test_a_conversation_is_split_only_where_its_history_is_rewritten():
    side = chat("a", "B", "c", assistant("D", reasoning_content="hm"), "e", "F", "g", "H")
    assert shown(side, chat_template=STRIPPING) == [
        "<user>a</s><assistant>[B</s>]<user>c</s><assistant>[hmD</s>]",
        "<user>a</s><assistant>B</s><user>c</s><assistant>D</s><user>e</s><assistant>[F</s>]<user>g</s><assistant>[H</s>]",
    ]
    first, last = encode_parts(side, chat_template=STRIPPING)
    assert (first.added_tokens, last.added_tokens) == (len(first.sides[0][0]), 0)
    assert not any("reasoning" in note for note in first.notes + last.notes)


def test_a_reply_that_carries_no_loss_gets_no_sample():
    side = chat("a", assistant("B", reasoning_content="hm"), "c", "D", untrained=frozenset({1}))
    assert shown(side, chat_template=STRIPPING) == ["<user>a</s><assistant>B</s><user>c</s><assistant>[D</s>]"]
    assert isinstance(encode(chat("a")), Dropped)


def test_a_part_that_is_too_long_keeps_its_place():
    side = chat("a", assistant("B", reasoning_content="hm" * 50), "c", "D")
    first, last = encode_parts(side, chat_template=STRIPPING, max_length=60)
    assert (first.fitting_length, str(first), targets_of(last)) == (127, "too_long", ["D</s>"])


def test_each_reply_ends_in_the_stop_token_of_a_last_turn():
    stopping = template("<{{ m.role }}>{{ m.content }}{{ '<stop>' if loop.last and m.role != 'user' else '</s>' }}")
    assert shown(chat("a", "B", "c", "D"), chat_template=stopping) == [
        "<user>a</s><assistant>[B<stop>]",
        "<user>a</s><assistant>B</s><user>c</s><assistant>[D<stop>]",
    ]


def test_tools_and_a_system_prompt_stand_where_the_prompt_puts_them():
    # As in Mistral's first templates, which drop both once a reply is the last message.
    moving = template(
        "{% if m.role != 'system' %}{% if loop.last and m.role == 'user' %}"
        "({{ messages[0].content }}{{ tools[0].function.name if tools }}){% endif %}" + TAGGED + "{% endif %}"
    )
    side = chat(system("s "), user("a"), assistant("B"), user("c"), assistant("D"), tools=TOOLS)
    assert shown(
        side, chat_template=moving.replace("messages[0].content", "messages[0].content if messages[0].role == 'system'")
    ) == [
        "(s weather)<user>a</s><assistant>[B</s>]",
        "<user>a</s><assistant>B</s>(s weather)<user>c</s><assistant>[D</s>]",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("added", ["<think>\n\n</think>\n\n", "</think>", "<|c>thought<c|>", "<|fast|>", "Bear: ", " "])
def test_text_that_only_the_generation_prompt_has_is_kept_without_loss(added):
    settings = {
        "chat_template": template(TAGGED, prompt="<assistant>{{ added }}"),
        "chat_template_kwargs": {"added": added},
    }
    assert shown(chat("a", "Bear me"), **settings) == [f"<user>a</s><assistant>{added}[Bear me</s>]"]


@pytest.mark.parametrize(
    "prompt", ["<assistant><think>", "<assistant><|START_THINKING|>", "<assistant>[THINK]", "<|bot|>"]
)
def test_a_prompt_that_the_finished_turn_cannot_go_on_from_is_refused(prompt):
    message = refusal(chat("a", "b"), chat_template=template(TAGGED, prompt=prompt))
    assert "Message 2 cannot follow its inference prompt" in message


@pytest.mark.slow
def test_the_users_own_switch_is_named_where_it_contradicts_a_reply():
    plain, thinking = chat("a", "b"), chat("a", assistant("b", reasoning_content="hm"))
    for side, wrong in ((plain, True), (thinking, False), (chat("a", INLINE), False)):
        assert "Remove enable_thinking" in refusal(side, **public("nemotron_3_nano", enable_thinking=wrong))
        right = encode(side, **public("nemotron_3_nano", enable_thinking=not wrong))
        assert comparable(encode(side, **public("nemotron_3_nano"))) == comparable(right)
    assert "Set data.chat_template" in refusal(plain, **public("deepseek_r1_distill"))


def test_an_unset_switch_is_chosen_for_each_reply():
    side = chat("a", assistant("B", reasoning_content="hm"), "c", "D")
    first, last = shown(side, **public("qwen3"))
    assert first.endswith("assistant\n[<think>\nhm\n</think>\n\nB<|im_end|>]\n")
    assert last.endswith("assistant\n<think>\n\n</think>\n\n[D<|im_end|>]\n")
    assert "[<think>\n\n</think>" in shown(side, rules_version=1, **public("qwen3"))[1]
    assert text_of(encode(chat("a"), task="ppo", **public("qwen3"))).endswith("assistant\n")


def test_both_sides_of_a_pair_get_one_switch():
    pair = encode(chat("a", assistant("B", reasoning_content="hm")), chat("a", "C"), task="dpo", **public("qwen3_8"))
    assert [targets_of(pair, side=side) for side in (0, 1)] == [
        ["hm\n</think>\n\nB<|im_end|>"],
        ["\n</think>\n\nC<|im_end|>"],
    ]


def test_a_pair_that_no_one_prompt_fits_does_not_blame_a_switch_that_the_user_never_set():
    sides = chat("a", assistant("B", reasoning_content="hm")), chat("a", "C")
    message = refusal(*sides, task="dpo", **public("nemotron_3_nano"))
    assert "One side of the pair has reasoning" in message
    assert "enable_thinking" not in message


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("qwen3", "assistant\n[<think>\nSo far<|im_end|>]\n"),
        ("qwen3_8", "assistant\n<think>\n[So far<|im_end|>]\n"),
        ("nemotron_3_nano", "assistant\n<think>\n[So far<|im_end|>]\n"),
        ("gptoss", "assistant[<|channel|>final<|message|><think>\nSo far<|return|>]"),
    ],
)
def test_a_reply_that_never_closes_its_block_gets_no_second_one(name, ending):
    assert shown(chat("a", "<think>\nSo far"), **public(name))[0].endswith(ending)


@pytest.mark.parametrize("settings", [{}, {"match_inference": False}, {"train_on": "all"}, {"task": "regression"}])
@pytest.mark.parametrize(
    ("side", "name", "word"),
    [
        (chat("a", assistant("B", reasoning_content="hm")), "qwen2_5", "reasoning"),
        (chat("a", call("Oslo", "Wait."), tools=TOOLS), "llama3_1", "text_beside_calls"),
    ],
)
def test_what_the_template_leaves_out_of_a_reply_must_be_ignored_by_name(side, name, word, settings):
    message = refusal(side, **public(name), **settings)
    assert f"data.ignore=[{word}]" in message
    assert message.endswith("data.rules_version=1.")
    allowed, as_saved = (
        encode(side, **public(name), **settings, **key) for key in ({"ignore": [word]}, {"rules_version": 1})
    )
    assert comparable(allowed) == comparable(as_saved)
    assert "left out by the template" in allowed.notes[0]


def test_a_reply_that_nothing_can_prompt_for_carries_no_loss():
    side = chat(assistant("Hi"), user("a"), assistant("B"))
    assert targets_of(encode(side, **public("qwen2_5"))) == ["B<|im_end|>"]
    assert targets_of(encode(side, **public("llama3"))) == ["B<|eot_id|>"]
    after_system = chat(system("s"), *side.messages)
    assert targets_of(encode(after_system, **public("qwen3_8"))) == ["B<|im_end|>"]
    assert targets_of(encode(after_system, **public("qwen2_5"))) == ["Hi<|im_end|>", "B<|im_end|>"]
    assert targets_of(encode(side)) == ["Hi<|im_end|>", "B<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "content"),
    [("qwen3_8", INLINE), ("qwen3", INLINE), ("nemotron_3_nano", "<think>Look up.</think>Blue.")],
)
@pytest.mark.slow
def test_inline_reasoning_is_trained_as_the_reasoning_field_is(name, content):
    inline, field = (
        encode(chat("Sky?", reply), **public(name))
        for reply in (content, assistant("Blue.", reasoning_content="Look up."))
    )
    assert comparable(inline) == comparable(field)


def test_an_opening_think_tag_that_the_prompt_supplies_carries_no_loss_without_the_key():
    encoded = encode(
        chat("Sky?", "<think>\nLook up.\n</think>\nBlue."), match_inference=False, **public("nemotron_3_nano")
    )
    assert targets_of(encoded) == ["Look up.\n</think>\nBlue.<|im_end|>"]
    assert encoded.notes == ()


def test_an_empty_block_that_neither_the_prompt_nor_the_data_has_is_left_out():
    side = chat("a", "B", "c", call("Oslo"), tools=TOOLS)
    assert shown(side, **public("qwen3_instruct_2507_v2")) == shown(side, **public("qwen3_instruct_2507"))
    chosen = encode(chat("a", "B"), **public("qwen3", enable_thinking=True))
    assert targets_of(chosen) == ["<think>\n\n</think>\n\nB<|im_end|>"]
    assert "empty reasoning block carries loss" in chosen.notes[0]


def test_generation_markers_still_say_what_carries_loss():
    marked = template(
        "<{{ m.role }}>{% if m.role == 'user' %}{{ m.content }}</s>{% else %}{{ m.reasoning_content }}"
        "{% generation %}{{ m.content }}</s>\n{% endgeneration %}{% endif %}"
    )
    side = chat("a", assistant("B", reasoning_content="hm"))
    assert shown(side, chat_template=marked) == ["<user>a</s><assistant>hm[B</s>]\n"]


def test_a_pair_or_a_judged_reply_stays_one_sample():
    sides = [chat("a", assistant("b", reasoning_content="hm"), "c", reply) for reply in ("good", "poor")]
    settings = {"chat_template": STRIPPING, "task": "dpo"}
    assert "data.train_on=last_assistant" in refusal(*sides, **settings)
    pair = encode(*sides, train_on="last_assistant", **settings)
    assert [targets_of(pair, side=side) for side in (0, 1)] == [["good</s>"], ["poor</s>"]]

    rules = EncodingRules(task="kto", train_on={"assistant": "last_assistant"})
    closed = template(TAGGED, prompt="<assistant></think>")
    judged = encode(sides[0], rules=rules, chat_template=closed)
    assert text_of(judged)[judged.prompt_length - len("</think>") :] == "</think>good</s>"


def test_matching_gives_way_to_train_on_all():
    side = chat("a", assistant("b", reasoning_content="hm"), "c", "d")
    assert shown(side, chat_template=STRIPPING, train_on="all") == [
        "[<user>a</s><assistant>b</s><user>c</s><assistant>d</s>]"
    ]


def test_a_conversation_too_long_to_match_is_refused_at_a_stated_limit():
    side = chat(*["a", "b"] * 501)
    outcome = encode(side)
    assert isinstance(outcome, BadRow)
    assert "over the limit of 250,000" in str(outcome)
    assert len(targets_of(encode(side, train_on="last_assistant", max_length=10**5))) == 1
