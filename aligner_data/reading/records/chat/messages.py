"""Brings one message, in any of its usual spellings, into the form that `Chat` describes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aligner_data.errors import BadRow, show
from aligner_data.reading.records import keys
from aligner_data.reading.records.chat.image_parts import IMAGE_PARTS, listed_images, place_of_part
from aligner_data.reading.records.chat.tools import as_json_text, read_tool_calls, read_tools
from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.rules import Findings, how_to_ignore
from aligner_data.reading.records.values import Fields, as_flag, as_list, as_text, by_lower_case_keys, is_empty

_MEDIA_PARTS = re.compile(r"(input_)?(image|audio|video|file)(_url)?")
_SELDOM_KEYS = frozenset({*keys.MEDIA_KEYS, *keys.WEIGHT_KEYS, "tools", "functions"})
_RESHAPE = "If the rows have a shape of their own, turn them into messages with data.transform."


@dataclass(slots=True)
class Turn:
    """A message as it was read, before it is joined to its neighbours."""

    message: dict[str, Any]
    trained: bool = True
    only_calls: bool = False  # an entry that holds nothing but calls, which join the reply before them
    # For one that holds nothing but reasoning, which joins the reply after it: its place, and the keys of its flags.
    only_reasoning: tuple[str, list[str]] | None = None
    untrained_ranges: list[tuple[int, int]] | None = None


def read_turn(fields: Fields, where: str, found: Findings) -> Turn:
    """One message, of whose flags it follows only the weight. `where` is for errors."""
    speaker, content = fields.get("role", fields.get("from")), keys.content_of(fields)
    if speaker is None:
        raise BadRow(f'{where} has no "role". Its keys are {show(list(fields))}. {_RESHAPE}')
    trained = _SELDOM_KEYS.isdisjoint(fields) or _read_seldom_keys(fields, where, found)
    calls = read_tool_calls(fields.get("tool_calls"), where) or read_tool_calls(fields.get("function_call"), where)
    thoughts = [fields[key] for key in keys.REASONING_KEYS if key in fields and not is_empty(fields[key])]
    reasoning = as_text(thoughts[0], f"the reasoning of {where}") if thoughts else ""
    name = folded(speaker)
    if is_call_turn := name in keys.CALL_ROLES:
        calls, content = calls or read_tool_calls(content, where), ""
        if not calls:
            raise BadRow(f"{where} is a {speaker} turn with no call in it.")
    role = "assistant" if is_call_turn else role_named(speaker, where)

    if content is None:
        if not (calls or reasoning):
            raise BadRow(f'{where} has no "content". Its keys are {show(list(fields))}. {_RESHAPE}')
        content = ""
    elif role == "tool" and not isinstance(content, str) and not _is_list_of_parts(content):
        content = as_json_text(content, f"the content of {where}")
    elif isinstance(content, (str, int, float, bytes)):
        content = as_text(content, f"the content of {where}")
    else:
        has_offsets = any(not is_empty(fields.get(key)) for key in keys.RANGE_KEYS)
        content, reasoning_in_parts, calls_in_parts = content_parts(content, where, found, has_offsets=has_offsets)
        reasoning, calls = reasoning or reasoning_in_parts, calls + calls_in_parts

    for key in keys.IMAGE_KEYS if not _SELDOM_KEYS.isdisjoint(fields) else ():
        images = [{"image": each} for each in listed_images(fields.get(key))]
        content = "".join(place_of_part(each, f'the "{key}" of {where}', found) for each in images) + content
    if role != "assistant" and (calls or reasoning):
        raise BadRow(f"{where} has the role {role}, but only an assistant has tool calls or reasoning.")
    message: dict[str, Any] = {"role": found.rules.roles.get(name, role), "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    if role == "tool":
        for key in ("name", "tool_call_id"):
            if not is_empty(fields.get(key)):
                message[key] = as_text(fields[key], f"the {key} of {where}")
        for other, key in keys.RESULT_KEYS.items() if found.rules.act else ():
            if other in fields and isinstance(fields[other], str) and fields[other]:
                message.setdefault(key, fields[other])
    return Turn(message, trained, only_calls=is_call_turn and not reasoning)


def role_named(speaker: Any, what: str) -> str:
    """The role that a speaker's name stands for."""
    if (role := keys.ROLES.get(folded(speaker))) is None:
        raise BadRow(f"{what} has the role {show(speaker)}. Known roles: system, user, assistant, tool.")
    return role


def kind_and_value(part: Fields) -> tuple[str, Any]:
    """A content part's type, and what it holds or None."""
    kind = str(part.get("type", "text")).lower()
    return kind, next((part[key] for key in ("text", "value", "content", kind) if key in part), None)


def content_parts(
    content: Any, where: str, found: Findings, *, has_offsets: bool = False
) -> tuple[str, str, list[dict[str, Any]]]:
    """The text, the reasoning and the tool calls in a list of typed parts.

    Texts get a line break between them, as vLLM writes one for a template that takes strings. They get none where they
    were cut apart only to carry loss flags, or where the message has offsets into them.
    """
    texts, reasoning, calls, rules = [], "", [], found.rules
    what, is_one_text = f"a content part of {where}", has_offsets or rules.model.takes_parts or not rules.act
    for entry in as_list(content, f"the content of {where}"):
        if not isinstance(entry, Mapping):
            raise BadRow(f'{what} is {show(entry)}, but must be an object with "type" and "text".')
        part = by_lower_case_keys(entry)
        kind, value = kind_and_value(part)
        is_one_text = is_one_text or bool(keys.FLAG_KEYS.intersection(part) - rules.ignore)
        if kind in keys.TEXT_PARTS:
            texts.append(as_text(value, f"the text in {what}"))
        elif kind in keys.REASONING_KEYS:
            reasoning += as_text(value, f"the reasoning in {what}")
        elif kind in (*keys.CALL_ROLES, "tool_use"):
            calls += read_tool_calls(part if value is None else value, where)
        elif kind in IMAGE_PARTS:
            texts.append(place_of_part(part, what, found))
            is_one_text = True
        else:
            raise BadRow(f"{what} has the type {show(kind)}. Only text, images, reasoning and calls can be read.")
    texts = [text for text in texts if text]
    if is_one_text or len(texts) < 2:
        return "".join(texts), reasoning, calls
    found.joined_parts += (texts,)
    return "\n".join(texts), reasoning, calls


def _read_seldom_keys(fields: Fields, where: str, found: Findings) -> bool:
    """Refuses audio and video, takes out a list of tools, and says whether the message's weight leaves it trained."""
    for key in keys.MEDIA_KEYS:
        if key in fields and not (found.rules.act and key in keys.IMAGE_KEYS) and not is_empty(fields[key]):
            raise BadRow(f'{where} has "{key}", which cannot be read, and the replies may make no sense without it.')
    for key in ("tools", "functions"):
        if tools := read_tools(fields.get(key)):
            if not found.rules.act:
                raise BadRow(f'{where} has a list of tools. Move it to the row\'s "tools" column.')
            found.tools += tuple(tool for tool in tools if tool not in found.tools)
    trained = True
    for key in keys.WEIGHT_KEYS:
        if key in fields:
            if (flag := as_flag(fields[key])) is None:
                raise BadRow(
                    f"{where} has the {key} {show(fields[key])}. A message is trained on or not: use 1 or 0."
                    f"{how_to_ignore([key], found.rules.ignore)}"
                )
            trained = trained and flag != (key == "masked")
    return trained


def _is_list_of_parts(content: Any) -> bool:
    """Whether a tool's result is content parts, and not data that happens to be a list."""
    if isinstance(content, Mapping) or not hasattr(content, "__iter__"):
        return False
    kinds = [part.get("type") if isinstance(part, Mapping) else None for part in content]
    return bool(kinds) and all(kind in keys.TEXT_PARTS or _MEDIA_PARTS.fullmatch(str(kind)) for kind in kinds)
