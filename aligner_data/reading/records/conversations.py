"""Reads a list of messages, in any vendor's spelling, into a `Chat`."""

from collections.abc import Callable
from typing import Any

from aligner_data.errors import BadRow, show
from aligner_data.reading.records.chat.flags import flagged_turn, refuse_lone_flag, refuse_unknown_flag
from aligner_data.reading.records.chat.messages import Turn
from aligner_data.reading.records.chat.tools import usual_call
from aligner_data.reading.records.example import Chat
from aligner_data.reading.records.keys import flags_of
from aligner_data.reading.records.rules import Findings, Rules
from aligner_data.reading.records.values import Fields, as_list, as_object, by_lower_case_keys, is_empty, without
from aligner_data.reading.records.vendors import vendors_messages

TurnsOf = Callable[[Fields, str, Findings], list[Turn]]

_REPLY_KEYS = {"role", "content", "reasoning_content", "tool_calls"}
_RESULT_KEYS = {"role", "content", "name", "tool_call_id"}
# `ignore` names columns too, and a column of one of these names says nothing about the messages.
_NEVER_IGNORED = {"role", "from", "content", "value", "type", "name", "input", "output", "reasoning", "parts"}


def usual_message(entry: Any, rules: Rules) -> dict[str, Any] | None:
    """The message if it has nothing to translate, to follow or to count, as nearly all have. Otherwise None."""
    if type(entry) is not dict:
        return None
    if len(entry) == 2:
        speaker, content = entry.get("role"), entry.get("content")
        if speaker is None:
            speaker, content = entry.get("from"), entry.get("value")
        if type(content) is str and type(speaker) is str and speaker in rules.roles:
            return {"role": rules.roles[speaker], "content": content}
    return _usual_reply_or_result(entry) if type(entry.get("role")) is str and rules.ignore.isdisjoint(entry) else None


def _usual_reply_or_result(entry: Fields) -> dict[str, Any] | None:
    speaker, content = entry["role"], entry.get("content")
    message = {"role": speaker, "content": content}
    if speaker == "tool" and entry.keys() <= _RESULT_KEYS and {*map(type, entry.values())} == {str} and content:
        return message | {key: entry[key] for key in ("name", "tool_call_id") if entry.get(key)}
    reasoning, calls = entry.get("reasoning_content", ""), entry.get("tool_calls", [])
    if speaker != "assistant" or not entry.keys() <= _REPLY_KEYS or (type(reasoning), type(calls)) != (str, list):
        return None
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message |= {"content": "" if content is None else content, "tool_calls": [*map(usual_call, calls)]}
    return message if type(message["content"]) is str and all(message.get("tool_calls", ())) else None


def translated_turns(fields: Fields, where: str, found: Findings) -> list[Turn]:
    """The turns that one entry of a conversation stands for."""
    if (messages := vendors_messages(fields, where, found)) is None:
        return [flagged_turn(fields, where, found)]
    turns = []
    for message in map(by_lower_case_keys, messages):
        is_reasoning = str(message.get("role")) == "reasoning"
        turns.append(flagged_turn(message | {"role": "assistant"} if is_reasoning else message, where, found))
        turns[-1].only_reasoning = (where, sorted(flags_of(message))) if is_reasoning else None
    return turns


def read_conversation(value: Any, what: str, found: Findings, turns_of: TurnsOf = translated_turns) -> Chat:
    """A list of messages or a single one, perhaps as JSON in a string. Those of weight 0 are `untrained`."""
    messages: list[dict[str, Any]] = []
    turns: dict[int, Turn] = {}  # by index, the messages that were not usual
    follows_reasoning = False
    for number, entry in enumerate(value if type(value) is list else as_list(value, what), 1):
        if not follows_reasoning and (message := usual_message(entry, found.rules)):
            messages.append(message)
            continue
        where = f"message {number}" if what == "the conversation" else f"message {number} of {what}"
        for turn in turns_of(_fields(entry, where, found.rules), where, found):
            _append(turn, messages, turns, found)
            follows_reasoning = bool(turn.only_reasoning)
    if not messages:
        raise BadRow(f"{what} has no message.")
    if found.has_vendors_messages:
        _name_results(messages)
    if not turns:
        return Chat(messages)
    weightless = frozenset(index for index, turn in turns.items() if not turn.trained)
    ranges = {index: turn.untrained_ranges for index, turn in turns.items() if turn.untrained_ranges}
    return Chat(messages, None, weightless, weightless, ranges or None)


def _fields(entry: Any, where: str, rules: Rules) -> Fields:
    if isinstance(entry, str) and not entry.lstrip().startswith("{"):
        raise BadRow(f'{where} is {show(entry)}, but must be an object with "role" and "content".')
    if rules.act and isinstance(entry, list | tuple) and [*map(type, entry)] == [str, str]:
        return {"user": entry[0], "assistant": entry[1]}
    fields = by_lower_case_keys(entry := as_object(entry, where))
    for key in sorted(entry.keys() - fields.keys(), key=str):  # lower case hides the words of camel case
        if isinstance(key, str) and not is_empty(entry[key]) and key.lower() not in rules.ignore:
            refuse_unknown_flag(key.strip(), entry[key], where, rules)
    return without(fields, *rules.ignore - _NEVER_IGNORED) if rules.ignore else fields


def _append(turn: Turn, messages: list[dict[str, Any]], turns: dict[int, Turn], found: Findings) -> None:
    """Adds the turn, or joins it to the last one if a model writes them in one go."""
    if messages and messages[-1]["role"] == turn.message["role"] == "assistant":
        last = turns.get(len(messages) - 1) or Turn(messages[-1])
        if last.only_reasoning:
            if turn.trained and not last.trained:
                where, flags = last.only_reasoning
                refuse_lone_flag(flags, f"the reasoning in {where}", found.rules)
                found.trains_flagged_reasoning = True
            thoughts = [each.get("reasoning_content") for each in (messages.pop(), turn.message)]
            if reasoning := "\n\n".join(filter(None, thoughts)):
                turn.message["reasoning_content"] = reasoning
        elif turn.only_calls and turn.trained == last.trained:
            last.message.setdefault("tool_calls", []).extend(turn.message["tool_calls"])
            return
    turns[len(messages)] = turn
    messages.append(turn.message)


def _name_results(messages: list[dict[str, Any]]) -> None:
    """Vendors tie a result to its call by the id alone, while many templates print the tool's name."""
    names: dict[str, str] = {}
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ()) if "id" in call}
        if message.get("tool_call_id") in names:
            message.setdefault("name", names[message["tool_call_id"]])
