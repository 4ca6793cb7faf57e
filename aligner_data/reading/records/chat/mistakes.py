"""Notes on what is probably a mistake in a conversation, as far as it shows without a tokenizer."""

import re

from aligner_data.reading.records import notes
from aligner_data.reading.records.example import Chat

_TOOL_LIST = re.compile(r"""<tools>\s*[\[{]|["'](parameters|input_schema)["']\s*:""")


def has_unclosed_think(reply: str) -> bool:
    """Whether the text opens a think block and never closes it. One character is much quicker to look for."""
    return "<" in reply and (start := reply.rfind("<think>")) >= 0 and reply.find("</think>", start) < 0


def mistakes_in(chat: Chat) -> tuple[str, ...]:
    """The notes on a chat's tools and on its last reply."""
    found: tuple[str, ...] = ()
    messages = chat.messages
    if messages[-1]["role"] == "assistant" and has_unclosed_think(messages[-1]["content"]):
        found += (notes.UNCLOSED_THINK,)
    if chat.tools and messages[0]["role"] == "system" and _spells_out_tools(messages[0]["content"], chat):
        found += (notes.TOOLS_TWICE,)
    for message in messages:
        if message["role"] == "tool":
            if message["content"].lstrip().startswith("<tool_response>") and notes.WRAPPED_RESULT not in found:
                found += (notes.WRAPPED_RESULT,)
        elif "tool_calls" in message and not chat.tools and notes.CALLS_WITHOUT_TOOLS not in found:
            # Some data sets describe their tools in the words of the first message.
            opening = messages[0]["content"]
            is_described = messages[0]["role"] == "system" or _TOOL_LIST.search(opening)
            if not (is_described and all(call["function"]["name"] in opening for call in message["tool_calls"])):
                found += (notes.CALLS_WITHOUT_TOOLS,)
    return found


def _spells_out_tools(system: str, chat: Chat) -> bool:
    names = (tool["function"]["name"] for tool in chat.tools or () if tool.get("type") == "function")
    return all(name in system for name in names) and bool(_TOOL_LIST.search(system))
