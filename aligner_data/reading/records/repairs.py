"""The row rules that act on a built example: on its tools, their results, and replies that were cut short."""

import re
from dataclasses import replace

from aligner_data.errors import Dropped
from aligner_data.reading.records import notes
from aligner_data.reading.records.chat.joining import without_loss_on
from aligner_data.reading.records.chat.keys import SYSTEM_ROLES
from aligner_data.reading.records.chat.results import with_paired_results
from aligner_data.reading.records.example import Chat, Plain, Side
from aligner_data.reading.records.rules import Findings

_TOOL_LIST = re.compile(r"""<tools>\s*[\[{]|["'](parameters|input_schema)["']\s*:""")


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
        side = with_paired_results(side)
    if side.tools and _spells_out_tools(side):
        side = replace(side, tools=None)
    return _without_cut_replies(side, imitated) if may_be_cut and imitated else side


def _without_cut_replies(chat: Chat, imitated: str) -> Chat:
    replies = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
    trained = [index for index in replies[-1 if imitated == "last" else 0 :] if index not in chat.untrained]
    cut = [index for index in trained if is_cut_short(chat.messages[index]["content"])]
    if cut and chat.is_blank_at({*trained} - {*cut}):
        raise Dropped("cut_short")
    return without_loss_on(cut, chat) if cut else chat


def _describes_its_calls(chat: Chat) -> bool:
    """Some data sets describe their tools in the words of the first message."""
    opening = chat.messages[0]
    if opening["role"] not in SYSTEM_ROLES and not _TOOL_LIST.search(opening["content"]):
        return False
    calls = (call for message in chat.messages for call in message.get("tool_calls", ()))
    return all(call["function"]["name"] in opening["content"] for call in calls)


def _spells_out_tools(chat: Chat) -> bool:
    if chat.messages[0]["role"] not in SYSTEM_ROLES:
        return False
    system, tools = chat.messages[0]["content"], chat.tools or ()
    names = (tool["function"]["name"] if "function" in tool else str(tool.get("type")) for tool in tools)
    return all(name in system for name in names) and bool(_TOOL_LIST.search(system))
