"""The rules for what a message says, as far as they depend on the template or the tokenizer."""

import re
from collections.abc import Iterable
from typing import Any

import orjson

from aligner_data.encoding.templates.habits import RESULT_END, RESULT_START, Habits
from aligner_data.encoding.templates.reasoning import THINK_END, split_inline
from aligner_data.encoding.templates.template import Message
from aligner_data.encoding.tokenizers.quoting import ControlTokens
from aligner_data.errors import BadRow


class MessageRules:
    """Rewrites messages into the form in which a template writes what they mean.

    Args:
        control_tokens: The tokens that are spelled as text inside a message.
        stops: The texts that end a reply.
        bare_markers: The markers with which the template passes the turn, and which the tokenizer has no token for.
    """

    def __init__(self, control_tokens: ControlTokens, stops: Iterable[str], bare_markers: Iterable[str]) -> None:
        self._stops, self._bare_markers = tuple(sorted(stops, key=len, reverse=True)), ControlTokens(bare_markers)
        needles = [THINK_END, RESULT_START, *self._stops, *self._bare_markers.disguises, *control_tokens.disguises]
        spellings = sorted({orjson.dumps(needle)[1:-1] for needle in needles})
        self._search = re.compile(b"|".join(map(re.escape, spellings))).search
        self._initials = sorted({spelling[0] for spelling in spellings})

    def may_apply(self, row: Any) -> bool:
        """False for nearly every row. Searching its JSON is many times quicker than walking through it."""
        try:
            text = orjson.dumps(row)
        except TypeError:
            return True
        return any(initial in text for initial in self._initials) and self._search(text) is not None

    def without_stop(self, reply: str) -> str:
        """A reply's content without the stop tokens at its end, since the template closes the turn itself."""
        while (stripped := reply.rstrip()).endswith(self._stops):
            reply = stripped.removesuffix(next(stop for stop in self._stops if stripped.endswith(stop)))
        return reply

    def rewritten(self, message: Message, habits: Habits) -> Message:
        """The message without what the template would write a second time, and with its reasoning in the field."""
        if message["role"] == "assistant":
            return _with_reasoning_apart(message | {"content": self.without_stop(message["content"])}, habits)
        result = message["content"].strip()
        is_wrapped = message["role"] == "tool" and result.startswith(RESULT_START) and result.endswith(RESULT_END)
        if is_wrapped and habits.wraps_results:
            inner = result.removeprefix(RESULT_START).removesuffix(RESULT_END)
            # On a line of its own, a result keeps its indentation.
            return message | {"content": inner.strip("\n") if inner.startswith("\n") else inner.strip()}
        return message

    def refuse_forged_turns(self, row: Any) -> None:
        """Raise `BadRow` if a string in the row could not be told from the template's own marker of a turn."""
        if found := self._bare_markers.found_in(row):
            raise BadRow(
                f"The row holds {found[0]}, with which the chat template passes the turn. The tokenizer has no token "
                "for it, so it would read as a real turn. Add the template's markers to the tokenizer as special "
                f"tokens ({', '.join(sorted(self._bare_markers.disguises))}), or remove it from the row."
            )


def _with_reasoning_apart(reply: Message, habits: Habits) -> Message:
    if THINK_END not in reply["content"] or reply.get("reasoning_content"):
        return reply
    reasoning, answer = split_inline(reply["content"]) or ("", reply["content"])
    if not habits.has_place_for_reasoning(reply):
        # An empty block says that thinking is off, and a template with the switch has its own way to say so.
        return reply | {"content": answer} if habits.has_switch and not reasoning else reply
    # Even an empty field keeps a template from cutting the answer at a closing tag that it quotes.
    field = {"reasoning_content": reasoning} if reasoning or THINK_END in answer else {}
    return reply | {"content": answer} | field
