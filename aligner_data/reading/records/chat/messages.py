"""Brings a conversation, in any of its usual spellings, into the form that `Chat` describes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from aligner_data.errors import BadRow, show
from aligner_data.reading.records.chat.common import ROLES, common_messages
from aligner_data.reading.records.chat.tools import as_json_text, read_tool_calls, read_tools
from aligner_data.reading.records.example import Chat
from aligner_data.reading.records.values import as_flag, as_list, as_object, as_text, by_lower_case_keys, is_empty

# ShareGPT's turns whose whole content is a call.
CALL_ROLES = ("function_call", "tool_call")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
WEIGHT_KEYS = ("weight", "loss_weight", "loss", "train", "training", "masked")
MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = re.compile(r"(input_)?(image|audio|video|file)(_url)?")
_TRANSCRIPT_START = re.compile(r"\s*Human:")
# The tags stand after a blank line. Only a transcript without any such tag is split at single line breaks.
_TRANSCRIPT_TAGS = [re.compile(rf"(?:\A\s*|(?:\r?\n){{{breaks}}})(Human|Assistant): ?") for breaks in (2, 1)]


@dataclass(slots=True)
class Turn:
    """A message as it was read, before it is joined to its neighbours.

    Attributes:
        message: The message in the form that `Chat` describes.
        trained: Whether it may carry loss.
        piece: Some formats give a reply's calls or its reasoning an entry of their own. Calls join the reply before
            them, and reasoning joins the reply after it.
        untrained_ranges: The ranges of its content that carry no loss.
    """

    message: dict[str, Any]
    trained: bool = True
    piece: Literal["calls", "reasoning"] | None = None
    untrained_ranges: list[tuple[int, int]] | None = None


def read_turn(fields: dict[str, Any], where: str) -> Turn:
    """One message in any of the usual spellings. `fields` has its keys in lower case, and `where` is for errors."""
    message, is_call_turn = _message(fields, where)
    return Turn(message, _is_trained(fields, where), "calls" if is_call_turn and len(message) == 3 else None)


def read_messages(value: Any, what: str, read_turns: Callable[[dict[str, Any], str], list[Turn]] | None = None) -> Chat:
    """A list of messages, or a single one, as a chat in which those of weight 0 are `untrained`.

    Args:
        value: The messages, perhaps as JSON in a string. A `Chat` is returned as it is.
        what: What the value is, for errors.
        read_turns: Reads one entry in place of `read_turn`, and may give any number of turns for it.

    Raises:
        BadRow: A message is malformed, or there is none.
    """
    if isinstance(value, Chat):
        return value
    entries = as_list(value, what)
    if messages := common_messages(entries):
        return Chat(messages)
    turns: list[Turn] = []
    for number, entry in enumerate(entries, 1):
        if messages := common_messages([entry]):
            _add(Turn(messages[0]), turns)
            continue
        where = f"message {number}" if what == "the conversation" else f"message {number} of {what}"
        if isinstance(entry, str) and not entry.lstrip().startswith("{"):
            raise BadRow(f'{where} is {show(entry)}, but must be an object with "role" and "content".')
        fields = by_lower_case_keys(as_object(entry, where))
        for turn in read_turns(fields, where) if read_turns else [read_turn(fields, where)]:
            _add(turn, turns)
    if not turns:
        raise BadRow(f"{what} has no message.")
    weightless = frozenset([index for index, turn in enumerate(turns) if not turn.trained])
    ranges = {index: turn.untrained_ranges for index, turn in enumerate(turns) if turn.untrained_ranges}
    return Chat([turn.message for turn in turns], None, weightless, weightless, ranges or None)


def _add(turn: Turn, turns: list[Turn]) -> None:
    """Appends the turn, or joins it to the last one if both are pieces of what a model writes in one go."""
    if turns and turns[-1].message["role"] == turn.message["role"] == "assistant":
        last = turns[-1]
        if last.piece == "reasoning":
            thoughts = [each.message.get("reasoning_content") for each in (last, turn)]
            if reasoning := "\n\n".join(filter(None, thoughts)):
                turn.message["reasoning_content"] = reasoning
            turns.pop()
        elif turn.piece == "calls" and turn.trained == last.trained:
            last.message.setdefault("tool_calls", []).extend(turn.message["tool_calls"])
            return
    turns.append(turn)


def read_transcript(text: str) -> Chat | None:
    """A "Human: ... Assistant: ..." transcript as a chat, or None if the text is not one."""
    if not _TRANSCRIPT_START.match(text):
        return None
    for tags in _TRANSCRIPT_TAGS:
        _, *pieces = tags.split(text)
        if "Assistant" in pieces[::2]:
            turns = zip(pieces[::2], pieces[1::2], strict=True)
            return Chat([{"role": ROLES[speaker.lower()], "content": content} for speaker, content in turns])
    return None


def role_named(speaker: Any, what: str) -> str:
    """The role that a speaker's name stands for."""
    role = ROLES.get(speaker.strip().lower()) if isinstance(speaker, str) else None
    if role is None:
        raise BadRow(f"{what} has the role {show(speaker)}. Known roles: system, user, assistant, tool.")
    return role


def kind_and_value(part: dict[str, Any]) -> tuple[str, Any]:
    """A content part's type, and what it holds or None. `part` has its keys in lower case."""
    kind = str(part.get("type", "text")).lower()
    return kind, next((part[key] for key in ("text", "value", "content", kind) if key in part), None)


def _message(fields: dict[str, Any], where: str) -> tuple[dict[str, Any], bool]:
    """The message, and whether it was a turn that holds nothing but calls."""
    speaker, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if speaker is None:
        raise BadRow(f'{where} has no "role". Its keys are {show(list(fields))}.')
    for key in MEDIA_KEYS:
        if key in fields and not is_empty(fields[key]):
            raise BadRow(f'{where} has "{key}". Only text can be read, and the replies may make no sense without it.')
    if any(read_tools(fields[key]) for key in ("tools", "functions") if key in fields):
        raise BadRow(f'{where} has a list of tools. Move it to the row\'s "tools" column, as data.transform can.')
    calls = read_tool_calls(fields.get("tool_calls"), where) or read_tool_calls(fields.get("function_call"), where)
    reasoning = next((fields[key] for key in REASONING_KEYS if key in fields and not is_empty(fields[key])), "")
    reasoning = as_text(reasoning, f"the reasoning of {where}")
    is_call_turn = isinstance(speaker, str) and speaker.strip().lower() in CALL_ROLES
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
    elif isinstance(content, (str, int, float, bytes)):
        content = as_text(content, f"the content of {where}")
    else:
        content, reasoning_in_parts, calls_in_parts = content_parts(content, where)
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
    return bool(kinds) and all(kind in TEXT_PARTS or _MEDIA_PARTS.fullmatch(str(kind)) for kind in kinds)


def content_parts(content: Any, where: str) -> tuple[str, str, list[dict[str, Any]]]:
    """The text, the reasoning and the tool calls in a list of typed parts."""
    text, reasoning, calls = "", "", []
    what = f"a content part of {where}"
    for entry in as_list(content, f"the content of {where}"):
        if not isinstance(entry, Mapping):
            raise BadRow(f'{what} is {show(entry)}, but must be an object with "type" and "text".')
        part = by_lower_case_keys(entry)
        kind, value = kind_and_value(part)
        if kind in TEXT_PARTS:
            text += as_text(value, f"the text in {what}")
        elif kind in REASONING_KEYS:
            reasoning += as_text(value, f"the reasoning in {what}")
        elif kind in (*CALL_ROLES, "tool_use"):
            calls += read_tool_calls(part if value is None else value, where)
        else:
            raise BadRow(f"{what} has the type {show(kind)}. Only text, reasoning and tool_call parts can be read.")
    return text, reasoning, calls


def _is_trained(fields: dict[str, Any], where: str) -> bool:
    trained = True
    for key in WEIGHT_KEYS:
        if key in fields:
            flag = as_flag(fields[key])
            if flag is None:
                raise BadRow(f"{where} has the {key} {show(fields[key])}. A message is trained on or not: use 1 or 0.")
            trained = trained and flag != (key == "masked")
    return trained
