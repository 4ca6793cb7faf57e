"""`match_inference`, and the count of the rows that do not match without it."""

import pytest

from aligner_data.encoding.encoder import Encoder
from aligner_data.encoding.rules import EncodingRules
from aligner_data.errors import BadRow, ConfigError, Dropped
from aligner_data.reading.records.example import Example
from aligner_data.tasks import TASKS
from tests.encoding.helpers import (
    TAGGED,
    TOOLS,
    assistant,
    call,
    chat,
    comparable,
    encode,
    encode_each,
    encode_parts,
    refusal,
    result,
    shared_tokenizer,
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


def shown(side, **settings):
    """Each part's text, with what carries loss in brackets."""
    parts = encode_parts(side, match_inference=True, **settings)
    assert isinstance(parts, list), parts
    texts = []
    for part in parts:
        text = text_of(part)
        for target in targets_of(part):
            assert text.count(target) == 1
            text = text.replace(target, f"[{target}]")
        texts.append(text)
    return texts


def mismatch_notes(side, **settings):
    return [note for note in encode(side, **settings).notes if "match_inference" in note]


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
    assert comparable(encode(side, match_inference=True)) == comparable(encode(side))
    assert encode(side).notes == ()


def test_a_conversation_is_split_only_where_its_history_is_rewritten():
    side = chat("a", "B", "c", assistant("D", reasoning_content="hm"), "e", "F", "g", "H")
    assert shown(side, chat_template=STRIPPING) == [
        "<user>a</s><assistant>[B</s>]<user>c</s><assistant>[hmD</s>]",
        "<user>a</s><assistant>B</s><user>c</s><assistant>D</s><user>e</s><assistant>[F</s>]<user>g</s><assistant>[H</s>]",
    ]
    first, last = encode_parts(side, chat_template=STRIPPING, match_inference=True)
    assert (first.added_tokens, last.added_tokens) == (len(first.sides[0][0]), 0)
    assert not any("reasoning" in note for note in first.notes + last.notes)


def test_a_reply_that_carries_no_loss_gets_no_sample():
    side = chat("a", assistant("B", reasoning_content="hm"), "c", "D", untrained=frozenset({1}))
    assert shown(side, chat_template=STRIPPING) == ["<user>a</s><assistant>B</s><user>c</s><assistant>[D</s>]"]
    assert isinstance(encode(chat("a"), match_inference=True), Dropped)


def test_a_part_that_is_too_long_keeps_its_place():
    side = chat("a", assistant("B", reasoning_content="hm" * 50), "c", "D")
    first, last = encode_parts(side, chat_template=STRIPPING, match_inference=True, max_length=60)
    assert (type(first), str(first), targets_of(last)) == (Dropped, "too_long", ["D</s>"])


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
    assert len(mismatch_notes(chat("a", "b"), **settings)) == 1


@pytest.mark.parametrize(
    "prompt", ["<assistant><think>", "<assistant><|START_THINKING|>", "<assistant>[THINK]", "<|bot|>"]
)
def test_a_prompt_that_the_finished_turn_cannot_go_on_from_is_refused(prompt):
    message = refusal(chat("a", "b"), chat_template=template(TAGGED, prompt=prompt), match_inference=True)
    assert "Message 2 cannot follow its inference prompt" in message


@pytest.mark.slow
def test_the_way_out_that_a_refusal_names_works():
    plain, thinking = chat("a", "b"), chat("a", assistant("b", reasoning_content="hm"))
    for side, wrong in ((plain, True), (thinking, False)):
        settings = public("nemotron_3_nano", enable_thinking=wrong)
        assert "enable_thinking: false" in refusal(side, match_inference=True, **settings)
        assert "would refuse it" in mismatch_notes(side, **settings)[0]
        assert targets_of(encode(side, match_inference=True, **public("nemotron_3_nano", enable_thinking=not wrong)))


def test_reasoning_that_even_a_last_turn_lacks_is_counted():
    side = chat("a", assistant("B", reasoning_content="hm"), "c", "D")
    encoded = encode(side, chat_template=template(TAGGED), match_inference=True)
    assert targets_of(encoded) == ["B</s>", "D</s>"]
    assert "reasoning of the last reply left out by the template" in encoded.notes


@pytest.mark.parametrize(
    ("name", "content"),
    [("qwen3_8", INLINE), ("qwen3", INLINE), ("nemotron_3_nano", "<think>Look up.</think>Blue.")],
)
@pytest.mark.slow
def test_inline_reasoning_is_trained_as_the_reasoning_field_is(name, content):
    inline, field = (
        encode(chat("Sky?", reply), match_inference=True, **public(name))
        for reply in (content, assistant("Blue.", reasoning_content="Look up."))
    )
    assert comparable(inline) == comparable(field)


def test_an_opening_think_tag_that_the_prompt_supplies_carries_no_loss_without_the_key():
    encoded = encode(chat("Sky?", "<think>\nLook up.\n</think>\nBlue."), **public("nemotron_3_nano"))
    assert targets_of(encoded) == ["Look up.\n</think>\nBlue.<|im_end|>"]
    assert encoded.notes == ()


@pytest.mark.parametrize("match_inference", [False, True])
@pytest.mark.slow
def test_reasoning_blocks_that_the_template_adds_are_counted(match_inference):
    def notes(reply, name, **variables):
        return " ".join(encode(chat("a", reply), match_inference=match_inference, **public(name, **variables)).notes)

    assert "adds an empty reasoning block" in notes("b", "qwen3_instruct_2507_v2")
    assert "own <think> block follows an empty one" in notes(INLINE, "laguna_v3")
    assert notes("b", "qwen3", enable_thinking=False) == notes(INLINE, "qwen3") == ""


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
    assert "data.train_on=last_assistant" in refusal(*sides, match_inference=True, **settings)
    assert any("train_on=last_assistant" in note for note in encode(*sides, **settings).notes)
    pair = encode(*sides, match_inference=True, train_on="last_assistant", **settings)
    assert [targets_of(pair, side=side) for side in (0, 1)] == [["good</s>"], ["poor</s>"]]

    rules = EncodingRules(task="kto", train_on={"assistant": "last_assistant"})
    closed = template(TAGGED, prompt="<assistant></think>")
    judged = encode(sides[0], rules=rules, chat_template=closed, match_inference=True)
    assert text_of(judged)[judged.prompt_length - len("</think>") :] == "</think>good</s>"


def test_train_on_all_cannot_match_inference_and_is_not_told_to():
    with pytest.raises(ConfigError, match="train_on=all"):
        encode(chat("a", "b"), train_on="all", match_inference=True)
    side = chat("a", assistant("b", reasoning_content="hm"), "c", "d")
    assert mismatch_notes(side, chat_template=STRIPPING, train_on="all") == []


def test_the_count_follows_which_replies_carry_loss():
    messages = ["a", "b", "c", assistant("d", reasoning_content="hm"), *"efghij"]
    assert len(mismatch_notes(chat(*messages), chat_template=STRIPPING)) == 1
    assert mismatch_notes(chat(*messages, untrained=frozenset({3})), chat_template=STRIPPING) == []
    assert mismatch_notes(chat(*messages[:4]), chat_template=STRIPPING) == []
    assert len(mismatch_notes(chat(*messages[:5]), chat_template=STRIPPING)) == 1


def test_a_rows_notes_do_not_depend_on_the_rows_before_it():
    branching = template("<{{ m.role }}>{{ '!' if loop.last and m.content == 'odd' }}{{ m.content }}</s>")
    examples = [Example((chat("a", reply, "c", "d"),)) for reply in ("odd", "even")]
    forwards, backwards = (
        encode_each(
            Encoder(rules=TASKS["sft"].encoding, tokenizer=shared_tokenizer("builtin"), chat_template=branching), rows
        )
        for rows in (examples, examples[::-1])
    )
    assert comparable(forwards) == comparable(backwards[::-1])


def test_a_conversation_too_long_to_match_is_refused_at_a_stated_limit():
    side = chat(*["a", "b"] * 501)
    outcome = encode(side, match_inference=True)
    assert isinstance(outcome, BadRow)
    assert "over the limit of 250,000" in str(outcome)
    assert len(targets_of(encode(side, match_inference=True, train_on="last_assistant", max_length=10**5))) == 1
