"""`match_inference` on the templates that TRL ships, judged by transformers' own rendering and nothing of ours."""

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
from tests.encoding.helpers import TOOLS, assistant, call, chat, result, shared_tokenizer, system, text_of, user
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
NEXT_TURN = re.compile(r"<\|(user|observation)\|>$")


def render(name, messages, tools, **settings):
    messages = [{"thinking": m["reasoning_content"], **m} if "reasoning_content" in m else m for m in messages]
    with mock.patch.object(chat_template_utils, "datetime", mock.Mock(now=lambda: datetime(2025, 1, 1))):
        return shared_tokenizer("builtin").apply_chat_template(
            messages, tools=tools, chat_template=source(name), tokenize=False, **settings, **TOKENS
        )


def expected_replies(name, side):
    """For each reply its inference prompt, and what the template prints for it as a last turn."""
    replies = []
    for index, message in enumerate(side.messages):
        if message["role"] == "assistant":
            prompt = render(name, side.messages[:index], side.tools, add_generation_prompt=True)
            finished = render(name, side.messages[: index + 1], side.tools)
            # The two are lined up at the last message before the reply, since the history may differ.
            word = side.messages[index - 1]["content"]
            header = prompt.rpartition(word)[2]
            turn = finished.rpartition(word)[2]
            if not turn.startswith(header):  # Only a closed block may be missing from the finished turn.
                header = header.removesuffix("<|channel>thought\n<channel|>")
            assert turn.startswith(header), name
            replies.append((prompt, AFTER_STOP.sub("", turn.removeprefix(header).rstrip())))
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
def outcomes(name, match_inference=True):
    encoder = encoder_for(name, match_inference=match_inference)
    return dict(zip(CHATS, encoder.encode_parts([Example((side,)) for side in CHATS.values()]), strict=True))


@pytest.mark.parametrize("name", NAMES)
def test_each_reply_follows_its_inference_prompt_once_or_the_row_is_refused(name):
    for kind, parts in outcomes(name).items():
        if isinstance(parts, BadRow):
            continue
        side = CHATS[kind]
        # Where a template would write two blocks, the row's own is read as its reasoning.
        if kind == "inline" and render(name, side.messages[:2], None).count("</think>") > 1:
            side = CHATS["reasoning"] if "Why1" in render(name, CHATS["reasoning"].messages[:2], None) else side
        expected = expected_replies(name, side)
        assert trained_replies(name, parts) == sorted(expected), kind
        texts = [prompt + reply for prompt, reply in expected]
        assert len(parts) == sum(not any(other.startswith(text) for other in set(texts) - {text}) for text in texts), (
            kind
        )


@pytest.mark.parametrize("name", NAMES)
def test_without_the_key_a_row_is_counted_exactly_if_the_key_would_change_its_text(name):
    for kind, whole in outcomes(name, match_inference=False).items():
        if isinstance(whole, BadRow):
            continue
        parts = outcomes(name)[kind]
        is_same = not isinstance(parts, BadRow) and [text_of(part) for part in parts] == [text_of(whole[0])]
        assert sum("match_inference" in note for note in whole[0].notes) == (not is_same), kind


def test_most_templates_are_matched_and_most_of_those_keep_a_plain_chat_whole():
    taken = [(kind, parts) for name in NAMES for kind, parts in outcomes(name).items() if isinstance(parts, list)]
    right, single = Counter(kind for kind, _ in taken), Counter(kind for kind, parts in taken if len(parts) == 1)
    print(f"Of {len(NAMES)} templates, right: {dict(right)}; in one sample: {dict(single)}")
    assert right["plain"] >= 90
    assert min(right["reasoning"], right["inline"]) >= 85
    assert min(right["tools"], right["agent"]) >= 60
    assert single["plain"] >= 70
