"""Brings a conversation, in any of its usual spellings, into the form that `Chat` describes."""

import re
from collections.abc import Mapping
from typing import Any

from aligner_data.errors import BadRow, show
from aligner_data.records.chat.tools import as_json_text, read_tool_calls, read_tools
from aligner_data.records.example import Chat
from aligner_data.records.values import as_list, as_object, as_text, by_lower_case_keys, is_empty

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
# ShareGPT's turns whose whole content is a call.
_CALL_ROLES = ("function_call", "tool_call")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss", "train", "training", "masked")
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = re.compile(r"(input_)?(image|audio|video|file)(_url)?")
_TRANSCRIPT_START = re.compile(r"\s*Human:")
# The tags stand after a blank line. Only a transcript without any such tag is split at single line breaks.
_TRANSCRIPT_TAGS = [re.compile(rf"(?:\A\s*|(?:\r?\n){{{breaks}}})(Human|Assistant): ?") for breaks in (2, 1)]


def read_messages(value: Any, what: str) -> Chat:
    """A list of messages, or a single one, as a chat in which those of weight 0 are `untrained`."""
    messages: list[dict[str, Any]] = []
    untrained: set[int] = set()
    for number, entry in enumerate(as_list(value, what), 1):
        # Nearly every message is a role and a text, and this runs for each of them.
        if type(entry) is dict and len(entry) == 2:
            speaker, content = entry.get("role") or entry.get("from"), entry.get("content") or entry.get("value")
            if type(speaker) is str and type(content) is str and (role := _ROLES.get(speaker)):
                messages.append({"role": role, "content": content})
                continue
        where = f"message {number}" if what == "the conversation" else f"message {number} of {what}"
        if isinstance(entry, str) and not entry.lstrip().startswith("{"):
            raise BadRow(f'{where} is {show(entry)}, but must be an object with "role" and "content".')
        fields = by_lower_case_keys(as_object(entry, where))
        message, is_call_turn = _message(fields, where)
        trained = _is_trained(fields, where)
        follows_reply = bool(messages) and messages[-1]["role"] == "assistant"
        if is_call_turn and follows_reply and trained == (len(messages) - 1 not in untrained) and len(message) == 3:
            # ShareGPT needs a turn for each call, where the model writes its text and its calls in one.
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
            continue
        if not trained:
            untrained.add(len(messages))
        messages.append(message)
    if not messages:
        raise BadRow(f"{what} has no message.")
    weightless = frozenset(untrained)
    return Chat(messages, None, weightless, weightless)


def read_transcript(text: str) -> Chat | None:
    """A "Human: ... Assistant: ..." transcript as a chat, or None if the text is not one."""
    if not _TRANSCRIPT_START.match(text):
        return None
    for tags in _TRANSCRIPT_TAGS:
        _, *pieces = tags.split(text)
        if "Assistant" in pieces[::2]:
            turns = zip(pieces[::2], pieces[1::2], strict=True)
            return Chat([{"role": _ROLES[speaker.lower()], "content": content} for speaker, content in turns])
    return None


def one_turn(role: str, content: str) -> Chat:
    """A chat of one message."""
    return Chat([{"role": role, "content": content}])


def inserted(chat: Chat, at: int, other: Chat) -> Chat:
    """The chat with another's messages before its message `at`, each as trained as it was."""

    def merged(own: frozenset[int], others: frozenset[int]) -> frozenset[int]:
        if not own and not others:
            return own
        return frozenset([n if n < at else n + len(other.messages) for n in own] + [n + at for n in others])

    return Chat(
        chat.messages[:at] + other.messages + chat.messages[at:],
        untrained=merged(chat.untrained, other.untrained),
        weightless=merged(chat.weightless, other.weightless),
    )


def with_prompt_of(count: int, chat: Chat) -> Chat:
    """The chat with its first `count` messages as a given prompt."""
    return Chat(chat.messages, chat.tools, chat.untrained.union(range(count)), chat.weightless)


def role_named(speaker: Any, what: str) -> str:
    """The role that a speaker's name stands for."""
    role = _ROLES.get(speaker.strip().lower()) if isinstance(speaker, str) else None
    if role is None:
        raise BadRow(f"{what} has the role {show(speaker)}. Known roles: system, user, assistant, tool.")
    return role


def _message(fields: dict[str, Any], where: str) -> tuple[dict[str, Any], bool]:
    """The message, and whether it was a turn that holds nothing but calls."""
    speaker, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if speaker is None:
        raise BadRow(f'{where} has no "role". Its keys are {show(list(fields))}.')
    for key in _MEDIA_KEYS:
        if key in fields and not is_empty(fields[key]):
            raise BadRow(f'{where} has "{key}". Only text can be read, and the replies may make no sense without it.')
    if read_tools(fields.get("tools")) or read_tools(fields.get("functions")):
        raise BadRow(f'{where} has a list of tools. Move it to the row\'s "tools" column, as data.transform can.')
    calls = read_tool_calls(fields.get("tool_calls"), where) or read_tool_calls(fields.get("function_call"), where)
    reasoning = next((fields[key] for key in _REASONING_KEYS if not is_empty(fields.get(key))), "")
    reasoning = as_text(reasoning, f"the reasoning of {where}")
    is_call_turn = isinstance(speaker, str) and speaker.strip().lower() in _CALL_ROLES
    if is_call_turn:
        calls, content = calls or read_tool_calls(content, where), ""
        if not calls:
            raise BadRow(f"{where} is a {speaker} turn with no call in it.")
    role = "assistant" if is_call_turn else role_named(speaker, where)

    if content is None:
        if not (calls or reasoning):
            raise BadRow(f'{where} has no "content".')
        content = ""
    elif role == "tool" and not isinstance(content, str) and not _is_list_of_parts(content):
        content = as_json_text(content, f"the content of {where}")
    elif isinstance(content, str | int | float | bytes):
        content = as_text(content, f"the content of {where}")
    else:
        content, reasoning_in_parts, calls_in_parts = _content_parts(content, where)
        reasoning, calls = reasoning or reasoning_in_parts, calls + calls_in_parts

    if role != "assistant" and (calls or reasoning):
        raise BadRow(f"{where} has the role {role}, but only an assistant has tool calls or reasoning.")
    message: dict[str, Any] = {"role": role, "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    if role == "tool":
        for key in ("name", "tool_call_id"):
            if not is_empty(fields.get(key)):
                message[key] = as_text(fields[key], f"the {key} of {where}")
    return message, is_call_turn


def _is_list_of_parts(content: Any) -> bool:
    """Whether a tool's result is content parts, and not data that happens to be a list."""
    if isinstance(content, Mapping) or not hasattr(content, "__iter__"):
        return False
    kinds = [part.get("type") if isinstance(part, Mapping) else None for part in content]
    return bool(kinds) and all(kind in _TEXT_PARTS or _MEDIA_PARTS.fullmatch(str(kind)) for kind in kinds)


def _content_parts(content: Any, where: str) -> tuple[str, str, list[dict[str, Any]]]:
    """The text, the reasoning and the tool calls in a list of typed parts."""
    text, reasoning, calls = "", "", []
    what = f"a content part of {where}"
    for entry in as_list(content, f"the content of {where}"):
        if not isinstance(entry, Mapping):
            raise BadRow(f'{what} is {show(entry)}, but must be an object with "type" and "text".')
        part = by_lower_case_keys(entry)
        kind = str(part.get("type", "text")).lower()
        value = next((part[key] for key in ("text", "value", "content", kind) if key in part), None)
        if kind in _TEXT_PARTS:
            text += as_text(value, f"the text in {what}")
        elif kind in _REASONING_KEYS:
            reasoning += as_text(value, f"the reasoning in {what}")
        elif kind in (*_CALL_ROLES, "tool_use"):
            calls += read_tool_calls(part if value is None else value, where)
        else:
            raise BadRow(f"{what} has the type {show(kind)}. Only text, reasoning and tool_call parts can be read.")
    return text, reasoning, calls


def _is_trained(fields: dict[str, Any], where: str) -> bool:
    trained = True
    for key in _WEIGHT_KEYS:
        if key in fields:
            flag = _FLAGS.get(str(fields[key]).lower())
            if flag is None:
                raise BadRow(f"{where} has the {key} {show(fields[key])}. A message is trained on or not: use 1 or 0.")
            trained = trained and flag != (key == "masked")
    return trained
