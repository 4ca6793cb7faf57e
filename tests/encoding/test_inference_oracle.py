"""The default settings on the templates that TRL ships, judged by transformers' own rendering and nothing of ours."""

import re
from collections import Counter
from datetime import datetime
from functools import cache
from itertools import groupby
from unittest import mock

import pytest
from transformers.utils import chat_template_utils

from aligner_data.errors import BadRow
from aligner_data.reading.records.example import Example
from tests.encoding.helpers import TOOLS, assistant, call, chat, result, shared_tokenizer, system, user
from tests.encoding.public_templates import NAMES, TOKENS, encoder_for, source

pytestmark = pytest.mark.slow


def thinking(number):
    return assistant(f"Say{number}", reasoning_content=f"Why{number}")


CHATS = {
    "plain": chat("Hear1", "Say1", "Hear2", "Say2"),
    "reasoning": chat("Hear1", thinking(1), "Hear2", thinking(2)),
    "inline": chat("Hear1", "<think>\nWhy1\n</think>\n\nSay1", "Hear2", "<think>\nWhy2\n</think>\n\nSay2"),
    "tools": chat("Hear1", call("Say1"), result("Hear2"), "Say2", "Hear3", "Say3", tools=TOOLS),
    "agent": chat(
        *(system("Hear0"), user("Hear1"), call("Say1", reasoning_content="Why1"), result("Hear2"), thinking(2)),
        *(user("Hear3"), call("Say3", reasoning_content="Why3")),
        tools=TOOLS,
    ),
}
# What these templates print after a last turn's stop token, and the stop of those that print none.
AFTER_STOP = re.compile(r"(?<=<\|end\|>)\s*</s>$|(?<=<\|eot_id\|>)<\|start_header_id\|>assistant<\|end_header_id\|>$")
EMPTY_BLOCK = re.compile(r"<think>\s*</think>\s*|<\|channel>thought\n<channel\|>")
FOR_IMAGES = ("idefics", "llava", "smolvlm")  # These take no plain string.
NEXT_TURN = re.compile(r"<\|(user|observation)\|>$")


def render(name, messages, tools, **settings):
    messages = [{"thinking": m["reasoning_content"], **m} if "reasoning_content" in m else m for m in messages]
    if name.startswith(FOR_IMAGES):
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    with mock.patch.object(chat_template_utils, "datetime", mock.Mock(now=lambda: datetime(2025, 1, 1))):
        return shared_tokenizer("builtin").apply_chat_template(
            messages, tools=tools, chat_template=source(name), tokenize=False, **settings, **TOKENS
        )


def expected_replies(name, side):
    """For each reply its inference prompt, and what the template prints for it as a last turn."""
    replies = []
    for index, message in enumerate(side.messages):
        if message["role"] == "assistant":
            thinks = (
                "Why"
                in render(name, side.messages[: index + 1], side.tools, enable_thinking=True).rpartition("Hear")[2]
            )
            prompt = render(name, side.messages[:index], side.tools, add_generation_prompt=True, enable_thinking=thinks)
            finished = render(name, side.messages[: index + 1], side.tools, enable_thinking=thinks)
            # The two are lined up at the last message before the reply, since the history may differ.
            word = side.messages[index - 1]["content"]
            header = prompt.rpartition(word)[2]
            turn = finished.rpartition(word)[2]
            if not turn.startswith(header):  # Only a closed block may be missing from the finished turn.
                header = EMPTY_BLOCK.sub("", header)
            assert turn.startswith(header), name
            replies.append((prompt, AFTER_STOP.sub("", EMPTY_BLOCK.sub("", turn.removeprefix(header)).rstrip())))
    return replies


def trained_replies(name, parts):
    """For each run of tokens with loss, the text before it and its own."""
    decode, replies = shared_tokenizer("builtin").decode, []
    for part in parts:
        before = ""
        for is_target, run in groupby(zip(*part.sides[0], strict=True), key=lambda token: token[1]):
            text = decode([int(token) for token, _ in run])
            if is_target:
                replies.append((before, NEXT_TURN.sub("", text) if name.startswith("glm") else text))
                assert not name.startswith("glm") or NEXT_TURN.search(text)
            before += text
    return sorted(replies)


@cache
def outcomes(name):
    """With default settings, or else with `ignore=[reasoning]` where the template prints none."""
    examples = {kind: [Example((side,))] for kind, side in CHATS.items()}
    encoder = encoder_for(name)
    found = {kind: encoder.encode_parts(each)[0] for kind, each in examples.items()}
    if lost := [kind for kind, outcome in found.items() if "ignore=[reasoning]" in str(outcome)[:300]]:
        encoder = encoder_for(name, ignore=["reasoning"])
        found |= {kind: encoder.encode_parts(examples[kind])[0] for kind in lost}
    return found, lost


@pytest.mark.parametrize("name", NAMES)
def test_each_reply_follows_its_inference_prompt_once_or_the_row_is_refused(name):
    found, lost = outcomes(name)
    # What rules version 1 matches under `match_inference=true`, the defaults match too.
    for kind in (kind for kind in ("plain", "reasoning") if isinstance(found[kind], BadRow)):
        assert isinstance(encoder_for(name, rules_version=1).encode_parts([Example((CHATS[kind],))])[0], BadRow)
    has_place = "Why1" in render(name, CHATS["reasoning"].messages[:2], None, enable_thinking=True)
    assert not (has_place and {"reasoning", "inline"} & {*lost})
    for kind, parts in found.items():
        if isinstance(parts, BadRow):
            continue
        expected = expected_replies(name, CHATS["reasoning" if kind == "inline" and has_place else kind])
        assert trained_replies(name, parts) == sorted(expected), kind
        texts = [prompt + reply for prompt, reply in expected]
        assert len(parts) == sum(not any(other.startswith(text) for other in set(texts) - {text}) for text in texts), (
            kind
        )


def test_most_templates_are_matched_and_most_of_those_keep_a_plain_chat_whole():
    taken = [(kind, parts) for name in NAMES for kind, parts in outcomes(name)[0].items() if isinstance(parts, list)]
    right, single = Counter(kind for kind, _ in taken), Counter(kind for kind, parts in taken if len(parts) == 1)
    ignoring = Counter(kind for name in NAMES for kind in outcomes(name)[1])
    print(
        f"Of {len(NAMES)} templates, right: {dict(right)}; in one sample: {dict(single)}; with ignore: {dict(ignoring)}"
    )
    assert min(right["plain"], right["reasoning"], right["inline"]) >= 100
    assert min(right["tools"], right["agent"]) >= 68
    assert single["plain"] >= 70
