"""Each vendor's way to write messages, tools and rows, and how it becomes the usual one.

A translator takes an entry of a conversation or of a tool list. It gives a list of entries in the usual spelling, or
None if the entry is not its vendor's. The role `function_call` joins the reply before it, and `reasoning` the next.
"""

from collections.abc import Mapping
from typing import Any

from aligner_data.reading.records.chat.tools import is_usual_tool
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.values import Fields, as_fields
from aligner_data.reading.records.vendors import blocks, open_models, openai

# In each table the first that applies is used.
_MESSAGES = (openai.responses, openai.harmony, blocks.gemini, blocks.bedrock, blocks.anthropic)
# These count as row rules, since the rows that they read were bad or read otherwise under rules version 1.
_LATER_MESSAGES = (open_models.olmo, open_models.gemma, open_models.llama_factory, open_models.exchange)
_TOOLS = (blocks.anthropic_tool, blocks.bedrock_tool, blocks.gemini_tools)


def vendors_messages(fields: Fields, where: str, found: Findings) -> list[Fields] | None:
    """The messages that a vendor's entry stands for, or None if it is no vendor's."""
    for translate in _MESSAGES + (_LATER_MESSAGES if found.rules.act else ()):
        if (messages := translate(fields, where, found)) is not None:
            found.has_vendors_messages = True
            return messages
    return None


def usual_tools(tools: list[Any]) -> list[Any]:
    """A list of any vendor's tools in the usual spellings."""
    usual = []
    for tool in tools:
        is_object = isinstance(tool, Mapping) or (isinstance(tool, str) and tool.lstrip().startswith("{"))
        fields = as_fields(tool, "a tool") if is_object and not is_usual_tool(tool) else None
        usual += next((each for translate in _TOOLS if fields and (each := translate(fields)) is not None), [tool])
    return usual
