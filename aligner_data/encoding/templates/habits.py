"""What a template does with reasoning, tool results and roles, as short conversations show it."""

import re
from contextlib import suppress
from functools import cached_property

from aligner_data.encoding.templates.tags import PROBE_TOOLS
from aligner_data.encoding.templates.template import ChatTemplate, Message, Tools
from aligner_data.errors import BadRow

SWITCH = "enable_thinking"
THINK_START, THINK_END = "<think>", "</think>"
RESULT_START, RESULT_END = "<tool_response>", "</tool_response>"

_ASK = {"role": "user", "content": "zqxask"}
_REPLY = {"role": "assistant", "content": "zqxword"}
_FUNCTION = {"name": PROBE_TOOLS[0]["function"]["name"], "arguments": {}}
PROBE_CALL = _REPLY | {"content": "", "tool_calls": [{"type": "function", "id": "call00000", "function": _FUNCTION}]}
_RESULT = {"role": "tool", "content": "zqxresult", "name": _FUNCTION["name"], "tool_call_id": "call00000"}
_THOUGHT = {"reasoning_content": "zqxwhy"}


def split_inline(content: str) -> tuple[str, str] | None:
    """The reasoning and the answer of a content that starts with a closed block, or None for any other.

    A prompt may open the block, so the closing tag is enough if it stands on a line of its own.
    """
    block, closed, answer = content.partition(THINK_END)
    if closed and block.lstrip().startswith(THINK_START):
        return block.lstrip().removeprefix(THINK_START).strip(), answer.lstrip()
    is_alone = not block.rpartition("\n")[2].strip() and not answer.partition("\n")[0].strip()
    return (block.strip(), answer.lstrip()) if closed and is_alone and THINK_START not in block else None


def probe(template: ChatTemplate, *later: Message, tools: Tools = None, generation_prompt: bool = False) -> str:
    """The text of a user's question and the `later` messages, which is empty if the template refuses them."""
    with suppress(BadRow):
        return template.render([_ASK, *later], tools, generation_prompt=generation_prompt)
    return ""


def for_its_content(template: ChatTemplate) -> ChatTemplate:
    """The template, set to get each content as a list of parts if it loses a plain string."""
    if "zqxask" in (text := probe(template, _REPLY)) and "zqxword" in text:
        return template
    with_parts = template.with_parts()
    return with_parts if "zqxword" in probe(with_parts, _REPLY) else template


class Habits:
    """Each habit is learned when it is first asked for."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._thinking = template.with_variables({SWITCH: True})
        self.has_switch = SWITCH in template.names
        self.names_developer = "developer" in template.strings

    def has_place_for_reasoning(self, reply: Message) -> bool:
        """Whether the template, with thinking on, prints the reasoning of such a reply when it comes last."""
        return self._prints_reasoning_of_calls if "tool_calls" in reply else self._prints_reasoning

    @cached_property
    def _prints_reasoning(self) -> bool:
        return "zqxwhy" in probe(self._thinking, _REPLY | _THOUGHT)

    @cached_property
    def _prints_reasoning_of_calls(self) -> bool:
        return "zqxwhy" in probe(self._thinking, PROBE_CALL | _THOUGHT, tools=PROBE_TOOLS)

    @cached_property
    def wraps_results(self) -> bool:
        """Whether the template puts a tool's result between `<tool_response>` tags."""
        text = probe(self._template, PROBE_CALL, _RESULT, tools=PROBE_TOOLS)
        return re.search(rf"{RESULT_START}\s*zqxresult\s*{RESULT_END}", text) is not None

    @cached_property
    def own_text(self) -> str:
        """What the template writes: the text in its source, and what it puts together, as in `"<|" + role + "|>"`."""
        texts = [*self._template.strings, probe(self._thinking, _REPLY | _THOUGHT, _ASK, generation_prompt=True)]
        texts.append(probe(self._template, PROBE_CALL, _RESULT, _REPLY, tools=PROBE_TOOLS))
        for role in ("system", "developer"):
            with suppress(BadRow):
                texts.append(self._template.render([_ASK | {"role": role}, _ASK, _REPLY]))
        return "\0".join(texts)
