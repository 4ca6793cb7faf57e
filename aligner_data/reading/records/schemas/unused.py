"""Notices columns that a schema leaves out although their names suggest that the model needs them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy

from aligner_data.reading.records import notes
from aligner_data.reading.records.example import Chat, Plain, Side
from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.values import is_empty

_CONTEXT = "input|context|documents|history|system|tools|chat_template_kwargs|images?|audios|videos"
# Beside a document these are ordinary metadata. Beside a question, the answer may make no sense without them.
_MORE_CONTEXT = (
    "passages?|contexts|ctxs|document|article|paragraphs?|story|table|evidence|premise|hypothesis|background|"
    "sql_context|starter_code|audio|video|choices|options|answer_choices|endings|mc[12]_targets|"
    "(option|choice|ending)[_ ]?[a-e0-4]|op[a-d]"
)
_BESIDE_A_PROMPT = {
    notes.UNUSED_PROMPT: f"{_CONTEXT}|{_MORE_CONTEXT}",
    notes.UNUSED_SYSTEM: "instructions|system[_ ]?(prompt|message|instructions?)|sys_prompt|developer",
    notes.UNUSED_TOOLS: "(available_)(tools|functions)|(tool|function)_?(list|definitions|schemas|specs|config)",
    notes.UNUSED_ARGUMENT: "reasoning_effort",
}
_BESIDE_A_REPLY = {
    notes.UNUSED_REASONING: "reasoning(_content|_trace)?|thinking|thoughts?|rationale|chain_of_thought|(.*_)?cot",
    notes.UNUSED_MASK: "(loss|train|message|turn)_(masks?|weights)|trainable|train_on_turns",
}
_BESIDE_IDS = (
    r".*(mask|label|loss|weights|target|(answer|completion|context|prompt|response)s?_(start|end|len|id|token)).*"
)
_SWITCHES = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")


def suspects(keys: Iterable[str], schema: str, takes: str) -> list[tuple[str, str]]:
    """The unused columns to watch, each as its key and the phrase of its note.

    Args:
        keys: The columns that the schema does not use.
        schema: The schema's name.
        takes: What the task takes, as `Reading.takes` says it.
    """
    patterns = {notes.UNUSED_PROMPT: _CONTEXT}
    if schema == "tokens":
        patterns[notes.UNUSED_MASK] = _BESIDE_IDS
    elif schema != "text" or takes == "prompt":
        patterns = _BESIDE_A_PROMPT | (_BESIDE_A_REPLY if takes in ("reply", "judged_reply") else {})
    names = {key: folded(key) for key in keys}
    found = [
        (key, phrase) for phrase, pattern in patterns.items() for key in names if re.fullmatch(pattern, names[key])
    ]
    if schema not in ("text", "tokens") and {"a", "b", "c"} <= {
        *names.values()
    }:  # a quiz with a column for each choice
        found += [(key, notes.UNUSED_PROMPT) for key, name in names.items() if name in ("a", "b", "c", "d", "e")]
    return found


def notes_on_unused(row: Mapping[str, Any], watched: list[tuple[str, str]], side: Side) -> list[str]:
    """A note for each watched column that holds something which the example does not show anyway.

    Args:
        row: The record.
        watched: What `suspects` gave for its keys.
        side: Its first sequence.
    """
    found = []
    for key, phrase in watched:
        value = row[key]
        if is_empty(value) or (isinstance(value, str) and value.strip() in ("", "[]", "{}")):
            continue
        if phrase == notes.UNUSED_REASONING:
            is_shown = not isinstance(value, str) or folded(value) in _SWITCHES or _is_in(value, _text_of(side, True))
        else:
            is_shown = _is_in(value, _text_of(side, False)) or (phrase == notes.UNUSED_TOOLS and _has_tools(side))
        if not is_shown:
            found.append(notes.about(phrase, key))
    return found


def _has_tools(side: Side) -> bool:
    return isinstance(side, Chat) and bool(side.tools)


def _text_of(side: Side, with_reply: bool) -> str:
    if isinstance(side, Chat):
        ends_in_reply = side.messages[-1]["role"] == "assistant"
        messages = side.messages[:-1] if ends_in_reply and not with_reply else side.messages
        return "\n".join(message["content"] + message.get("reasoning_content", "") for message in messages)
    if isinstance(side, Plain):
        return side.prompt + side.completion if with_reply or not side.prompt else side.prompt
    return ""


def _is_in(value: Any, text: str) -> bool:
    """Whether the text holds the value, or each string in it, as whole words."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple, numpy.ndarray)):
        return all(_is_in(item, text) for item in value)
    if not isinstance(value, str):
        return False
    value = value.strip()
    start = text.find(value)
    while start >= 0 and value and (text[start - 1 : start].isalnum() or text[start + len(value) :][:1].isalnum()):
        start = text.find(value, start + 1)
    return start >= 0
