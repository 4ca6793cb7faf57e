"""Long conversations that are put together from their steps, against the slow path."""

import random
from unittest import mock

import pytest

from aligner_data.encoding.encoder import FastMismatch
from aligner_data.encoding.templates.template import ChatTemplate
from aligner_data.reading.records.example import Chat, Example
from tests.encoding.helpers import TAGGED, TOOLS, assistant, chat, comparable, encode_parts, system, template, user
from tests.encoding.public_templates import NAMES, encoder_for


def agent_trace(seed, replies, *, reasoning=0.0, untrained=0.0, calls=(0, 0, 1, 1, 2)):
    """A conversation of a random shape. `reasoning` and `untrained` are the chances of each for a reply."""
    draw = random.Random(seed)
    messages, skipped = [system("Be brief.")] * draw.randint(0, 1) + [user("Go.")], set()
    for step in range(replies):
        thought = {"reasoning_content": f"Why {step}"} if draw.random() < reasoning else {}
        skipped |= {len(messages)} if draw.random() < untrained else set()
        ids = [f"call{step:03}{n:02}" for n in range(draw.choice(calls))]
        if not ids:
            messages += [assistant(f"Say {step}", **thought), user(f"Hear {step}")]
            continue
        made = [
            {"type": "function", "id": n, "function": {"name": "weather", "arguments": {"city": n, f"day{step}": seed}}}
            for n in ids
        ]
        messages.append(assistant("", tool_calls=made, **thought))
        messages += [{"role": "tool", "content": f"Got {n}", "name": "weather", "tool_call_id": n} for n in ids]
    while seed % 4 and messages[-1]["role"] != "assistant":
        messages.pop()
    return Chat(messages, TOOLS if any(calls) else None, frozenset(skipped), frozenset(skipped))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES[::3])
def test_links_give_what_the_slow_path_gives(name):
    settings = [{}, {"reasoning": 1}, {"reasoning": 0.5, "untrained": 0.3}, {"calls": (0,), "untrained": 0.2}]
    examples = [Example((agent_trace(len(name) + n, 4, **each),)) for n, each in enumerate(settings)]
    fast, slow = (encoder_for(name, fast=fast, ignore=["reasoning"]).encode_parts(examples) for fast in (True, False))
    assert comparable(fast) == comparable(slow)


@pytest.mark.parametrize(
    ("name", "reasoning", "calls"), [("qwen2_5", 0, (0, 1, 2)), ("qwen3", 1, (1, 2)), ("qwen3_8", 1, (0, 1))]
)
def test_a_conversation_takes_a_few_renders_whatever_its_length_and_shape(name, reasoning, calls):
    encoder = encoder_for(name, fast=True)
    traces = [Example((agent_trace(4 * seed + 1, 40, reasoning=reasoning, calls=calls),)) for seed in range(60)]
    encoder.encode_parts(traces[:50])
    with mock.patch.object(ChatTemplate, "render", autospec=True, side_effect=ChatTemplate.render) as render:
        assert [len(parts) for parts in encoder.encode_parts(traces[50:])] == [1] * 10
    assert sum(len(call.args[1]) for call in render.call_args_list) <= 5 * sum(
        len(each.sides[0].messages) for each in traces[50:]
    )


@pytest.mark.parametrize("opening", [[], [system("Be brief.")]])
@pytest.mark.parametrize("name", ["qwen2_5", "llama3"])
def test_a_conversation_that_a_reply_opens_takes_a_few_renders_too(name, opening):
    side = Chat([*opening, assistant("Hello."), *chat(*map(str, range(100))).messages])
    encoder = encoder_for(name, fast=True)
    with mock.patch.object(ChatTemplate, "render", autospec=True, side_effect=ChatTemplate.render) as render:
        fast = encoder.encode_parts([Example((side,))])
    assert sum(len(call.args[1]) for call in render.call_args_list) < 12 * len(side.messages)
    assert comparable(fast) == comparable(encoder_for(name).encode_parts([Example((side,))]))


@pytest.mark.parametrize(
    "text",
    [
        template("<{{ m.role }}>{{ m.content }}{{ '!' if loop.index == 6 }}</s>"),
        template(TAGGED, before="{{ 'long' if messages | length > 6 }}"),
        template(TAGGED, prompt="<assistant>{{ '</think>' if messages | length > 5 }}"),
        template("<{{ m.role }}>{{ m.reasoning_content if loop.revindex < 4 }}{{ m.content }}</s>"),
    ],
)
def test_what_a_template_does_only_in_a_long_conversation_is_followed(text):
    side = chat("a", assistant("b", reasoning_content="hm"), *"cdefgh")
    assert isinstance(encode_parts(side, chat_template=text, ignore=["reasoning"]), list)  # It compares the two paths.


def test_a_prompt_that_differs_only_in_the_middle_of_a_conversation_stops_the_source():
    text = template(TAGGED, prompt="<assistant>{{ '</think>' if messages | length == 5 }}")
    encoder = encoder_for("qwen2_5", fast=True, chat_template=text)
    with pytest.raises(FastMismatch, match="steps"):
        encoder.encode_parts([Example((chat(*"abcdefgh"),))] * 8)
