"""The chat templates that TRL ships, rendered whole and as they are, with their `_training` variants as the oracle."""

import re
from collections import Counter
from datetime import datetime
from functools import cache
from unittest import mock

import pytest
from transformers.utils import chat_template_utils

from aligner_data.errors import BadRow
from aligner_data.reading.records.example import Example
from tests.encoding.helpers import (
    TOOLS,
    assistant,
    call,
    chat,
    encode_each,
    result,
    system,
    targets_of,
    text_of,
    user,
)
from tests.encoding.public_templates import FOLDER, NAMES, TOKENS, encoder_for, source

pytestmark = pytest.mark.slow

# Words that start with "Say" must carry loss wherever the template prints them, and those with "Hear" never.
CHATS = {
    "plain": chat("Hear1", "Say1", "Hear2", "Say2", "Hear3", "Say3"),
    "system": chat(system("Hear0"), user("Hear1"), assistant("Say1"), user("Hear2"), assistant("Say2")),
    "reasoning": chat(
        "Hear1", assistant("Say1", reasoning_content="Say1r"), "Hear2", assistant("Say2", reasoning_content="Say2r")
    ),
    "inline": chat("Hear1", "<think>\nSay1r\n</think>\n\nSay1", "Hear2", "<think>\nSay2r\n</think>\n\nSay2"),
    "tools": chat("Hear1", call("Say1"), result("Hear2"), "Say2", "Hear3", call("Say3"), tools=TOOLS),
    "talking_call": chat("Hear1", call("Say1", "Say1t"), result("Hear2"), "Say2", tools=TOOLS),
    "opening": chat(assistant("Say1"), user("Hear1"), assistant("Say2")),
}


def has_markers(name):
    return "endgeneration" in source(name)


@cache
def ours(name):
    encoder = encoder_for(name, match_inference=False, rules_version=1)
    return dict(zip(CHATS, encode_each(encoder, [Example((side,)) for side in CHATS.values()]), strict=True))


def theirs(name, side):
    """The text and the marked spans by transformers, on 1 January 2025."""
    with mock.patch.object(chat_template_utils, "datetime", mock.Mock(now=lambda: datetime(2025, 1, 1))):
        (text,), spans = chat_template_utils.render_jinja_template(
            [side.messages], side.tools, None, source(name), return_assistant_tokens_mask=has_markers(name), **TOKENS
        )
    runs, previous_end = [], None
    for start, end in spans[0] if spans else ():
        runs.append((runs.pop() if start == previous_end else "") + text[start:end])
        previous_end = end
    return text, [run for run in runs if run]


def difference(own, marked):
    """The kind of difference between our text for a reply and a variant's, or None if it is of no accepted kind."""
    (own_lead, own_close), (marked_lead, marked_close) = (re.split(r"Say\d", text) for text in (own, marked))
    kinds = set()
    if own_lead != marked_lead:
        if re.sub(r"</?think>|\s", "", own_lead + marked_lead):
            return None
        kinds.add("empty reasoning block")
    if own_close != marked_close:
        if own_close == marked_close.rstrip():
            kinds.add("variant trains white space after the close")
        elif own_close == marked_close.removesuffix("</s>").rstrip():
            kinds.add("variant trains an EOS after the close")
        elif own_close == "</s>":
            kinds.add("variant closes the last turn with another token")
        else:
            return None
    return kinds


@pytest.mark.parametrize("name", NAMES)
def test_a_template_gives_the_right_mask_or_is_refused(name):
    for kind, outcome in ours(name).items():
        if isinstance(outcome, BadRow):
            continue
        text, marked = theirs(name, CHATS[kind])
        targets = targets_of(outcome)
        assert text_of(outcome) in (text, text + "<|user|>", text + "<|observation|>"), kind
        assert re.findall(r"Say\w+", "\0".join(targets)) == re.findall(r"Say\w+", text), kind
        assert "Hear" not in "".join(targets), kind
        if has_markers(name):
            assert "".join(targets) == "".join(marked), kind
            continue
        assert len(targets) == sum(message["role"] == "assistant" for message in CHATS[kind].messages), kind
        for target in targets:
            assert re.search(r"<[^<>]+>$", target), (kind, target)
            assert not re.match(r"\W*(\w+\W+)?(assistant|model|user|system)\b", target.removeprefix(" to=user"), re.I)

    if (FOLDER / f"{name}_training.jinja").exists() and not has_markers(name):
        assert isinstance(ours(name)["plain"], BadRow) or None not in differences(name)


def differences(name):
    marked = theirs(f"{name}_training", CHATS["plain"])[1]
    return [difference(*both) for both in zip(targets_of(ours(name)["plain"]), marked, strict=True)]


def test_at_least_100_templates_are_taken_and_most_with_a_system_message_tools_and_reasoning():
    taken = Counter(kind for name in NAMES for kind, outcome in ours(name).items() if not isinstance(outcome, BadRow))
    assert min(taken["plain"], taken["system"], taken["reasoning"], taken["inline"]) >= 100
    assert taken["tools"] >= 70
