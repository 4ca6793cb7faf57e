"""The row rules that act on a built side: on its tools, their results, and replies that were cut short."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

from aligner_data.errors import Dropped
from aligner_data.reading.records import notes
from aligner_data.reading.records.chat.joining import spliced
from aligner_data.reading.records.example import Chat, Plain, Side
from aligner_data.reading.records.keys import SYSTEM_ROLES
from aligner_data.reading.records.rules import Findings

_TOOL_LIST = re.compile(r"""<tools>\s*[\[{]|["'](parameters|input_schema)["']\s*:""")
_CALLS_AND_RESULTS = re.compile("(?<!c)(c+)(r+)")  # in a text with a letter for each message
# Both come first, because some files give all their calls one id.
_KEYS_TO_PAIR_BY = (("tool_call_id", "name"), ("tool_call_id",), ("name",), ())


def is_cut_short(reply: str) -> bool:
    """Whether the reply opens with a think block and never closes it."""
    return reply.lstrip().startswith("<think>") and "</think>" not in reply


def repaired(side: Side, found: Findings, imitated: str | None) -> Side:
    """The side as it should be trained. `imitated` says which replies a model is to learn: "all", the "last" or None.

    Raises `Dropped` if all of those were cut short.
    """
    if type(side) is not Chat:
        if imitated and found.rules.act and type(side) is Plain and side.prompt and is_cut_short(side.completion):
            raise Dropped("cut_short")
        return side
    has_calls = may_be_cut = False
    for message in side.messages:
        if message["role"] == "assistant":
            has_calls = has_calls or "tool_calls" in message
            may_be_cut = may_be_cut or message["content"].lstrip().startswith("<think>")
    if has_calls and not side.tools and not _describes_its_calls(side):
        found.notes += (notes.CALLS_WITHOUT_TOOLS,)
    if not found.rules.act:
        return side
    if has_calls:
        side = _with_paired_results(side)
    if side.tools and _spells_out_tools(side):
        side = replace(side, tools=None)
    return _without_cut_replies(side, imitated) if may_be_cut and imitated else side


def _without_cut_replies(chat: Chat, imitated: str) -> Chat:
    replies = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
    trained = {*replies[-1 if imitated == "last" else 0 :]} - chat.untrained
    cut = {index for index in trained if is_cut_short(chat.messages[index]["content"])}
    if cut and chat.is_blank_at(trained - cut):
        raise Dropped("cut_short")
    return replace(chat, untrained=chat.untrained | cut, weightless=chat.weightless | cut)


def _describes_its_calls(chat: Chat) -> bool:
    """Some data sets describe their tools in the words of the first message."""
    opening = chat.messages[0]
    if opening["role"] not in SYSTEM_ROLES and not _TOOL_LIST.search(opening["content"]):
        return False
    calls = (call for message in chat.messages for call in message.get("tool_calls", ()))
    return all(call["function"]["name"] in opening["content"] for call in calls)


def _spells_out_tools(chat: Chat) -> bool:
    role, text = chat.messages[0]["role"], chat.messages[0]["content"]
    names = (tool["function"]["name"] if "function" in tool else str(tool.get("type")) for tool in chat.tools or ())
    return role in SYSTEM_ROLES and all(name in text for name in names) and bool(_TOOL_LIST.search(text))


def _with_paired_results(chat: Chat) -> Chat:
    """Puts each run of results in the order of its calls. Most templates pair the two by place, and some by id."""
    messages, order = chat.messages, list(range(len(chat.messages)))
    kinds = "".join("c" if "tool_calls" in each else "r" if each["role"] == "tool" else " " for each in messages)
    for run in _CALLS_AND_RESULTS.finditer(kinds):
        calls = {  # by an id that can be made up for each: nine letters and digits, which Mistral's templates demand
            f"c{index:04d}{number:04d}": call
            for index in range(*run.span(1))
            for number, call in enumerate(messages[index]["tool_calls"])
        }
        order[run.start(2) : run.end(2)] = _pair(calls, {index: messages[index] for index in range(*run.span(2))})
    return chat if order == sorted(order) else spliced((chat, order))


def _pair(calls: dict[str, dict[str, Any]], results: dict[int, dict[str, Any]]) -> list[int]:
    """The results' indices in the order of their calls. Each result and its call get an id that they alone share."""
    ids = [call.get("id") for call in calls.values()]
    are_distinct = len(ids) == 1 or len({*ids} - {None}) == len(ids)
    if are_distinct and ids == [result.get("tool_call_id") for result in results.values()]:
        return list(results)
    result_of, free, uses = {}, dict(results), Counter(ids)
    for keys in _KEYS_TO_PAIR_BY:
        waiting: dict[tuple[Any, ...], list[str]] = {}
        for made_up, call in reversed(calls.items()):
            known = {"tool_call_id": call.get("id"), "name": call["function"]["name"]}
            if made_up not in result_of and all(known[key] for key in keys):
                waiting.setdefault(tuple(known[key] for key in keys), []).append(made_up)
        for index, result in list(free.items()):
            if matches := waiting.get(tuple(result.get(key) for key in keys)):
                result_of[made_up := matches.pop()] = index
                call, given = calls[made_up], free.pop(index).get("tool_call_id")
                if "id" not in call or uses[call["id"]] > 1:
                    uses[given] += 1
                    call["id"] = given if given and uses[given] == 1 else made_up
                result["tool_call_id"] = call["id"]
    return [result_of[made_up] for made_up in calls if made_up in result_of] + list(free)
