"""Reads a list of messages, in any vendor's spelling, into a `Chat`."""

from collections.abc import Mapping
from typing import Any

from aligner_data.errors import BadRow, show
from aligner_data.reading.records.chat.flags import flags_of, follow_flags, refuse_if_off, refuse_lone_flag
from aligner_data.reading.records.chat.keys import FLAG_KEYS
from aligner_data.reading.records.chat.messages import Turn, read_turn, roles_under
from aligner_data.reading.records.chat.other_keys import check_other_keys, refuse_unknown_flag
from aligner_data.reading.records.example import Chat
from aligner_data.reading.records.rules import Findings, Rules
from aligner_data.reading.records.values import as_list, as_object, by_lower_case_keys, is_empty, parts_of
from aligner_data.reading.records.vendors import LATER_MESSAGE_TRANSLATORS, MESSAGE_TRANSLATORS
from aligner_data.reading.records.vendors.interface import Fields, without

# With no other keys and a string for its content, a message has nothing to translate, to follow or to count.
_USUAL_KEYS = {
    "assistant": {"role", "content", "reasoning_content", "tool_calls"},
    "tool": {"role", "content", "name", "tool_call_id"},
    "user": {"role", "content"},
    "system": {"role", "content"},
}
# `ignore` names columns too, and a column of one of these names says nothing about the messages.
_NEVER_IGNORED = {"role", "from", "content", "value", "type", "name", "input", "output", "reasoning", "parts"}


class ConversationReader:
    """Reads conversations under one source's rules."""

    def __init__(self, rules: Rules) -> None:
        self.translators = MESSAGE_TRANSLATORS + (LATER_MESSAGE_TRANSLATORS if rules.act else ())
        self._rules, self._roles = rules, roles_under(rules)
        self._ignored = rules.ignore - _NEVER_IGNORED

    def read(self, value: Any, what: str, found: Findings) -> Chat:
        """A list of messages or a single one, perhaps as JSON in a string. Those of weight 0 are `untrained`."""
        messages: list[dict[str, Any]] = []
        roles, joiner = self._roles, None
        for number, entry in enumerate(value if type(value) is list else as_list(value, what), 1):
            if type(entry) is dict and len(entry) == 2 and not (joiner and joiner.reasoning):
                speaker, content = entry.get("role"), entry.get("content")
                if speaker is None:
                    speaker, content = entry.get("from"), entry.get("value")
                if type(content) is str and type(speaker) is str and speaker in roles:
                    messages.append({"role": roles[speaker], "content": content})
                    continue
            joiner = joiner or _Joiner(messages, self._rules)
            where = f"message {number}" if what == "the conversation" else f"message {number} of {what}"
            self._add(self._fields(entry, where), where, joiner, found)
        if not messages:
            raise BadRow(f"{what} has no message.")
        return joiner.chat() if joiner else Chat(messages)

    def turn(self, fields: Fields, where: str, found: Findings, *, only_reasoning: bool = False) -> Turn:
        """A message in the usual spelling, with its flags followed and its other keys counted."""
        turn = read_turn(fields, where, found)
        turn.reasoning_flags = (where, sorted(flags_of(fields))) if only_reasoning else None
        role, content = turn.message["role"], fields.get("content", fields.get("value"))
        parts = [] if turn.only_calls else parts_of(content)
        is_text = not isinstance(content, Mapping) and all(str(part.get("type")).endswith("text") for part in parts)
        if role == "tool" and not is_text:
            parts = []  # a tool's data, whose keys are its own
        follow_flags(turn, fields, parts, where, found)
        for call in parts_of(fields.get("tool_calls")) if turn.trained else ():
            refuse_if_off(call, f"a tool call of {where}", self._rules)
        check_other_keys(role, fields, parts, where, found)
        return turn

    def _fields(self, entry: Any, where: str) -> Fields:
        if isinstance(entry, str) and not entry.lstrip().startswith("{"):
            raise BadRow(f'{where} is {show(entry)}, but must be an object with "role" and "content".')
        if self._rules.act and isinstance(entry, list | tuple) and [*map(type, entry)] == [str, str]:
            return {"user": entry[0], "assistant": entry[1]}
        fields = by_lower_case_keys(entry := as_object(entry, where))
        for key in sorted(entry.keys() - fields.keys(), key=str):  # lower case hides the words of camel case
            if isinstance(key, str) and not is_empty(entry[key]) and key.lower() not in self._rules.ignore:
                refuse_unknown_flag(key.strip(), where, self._rules)
        return without(fields, *self._ignored) if self._ignored else fields

    def _add(self, fields: Fields, where: str, joiner: "_Joiner", found: Findings) -> None:
        if _is_usual(fields):
            joiner.add(read_turn(fields, where, found))
            return
        for translate in self.translators:
            if (translated := translate(fields, where, found)) is not None:
                joiner.names_results = True
                for message in map(by_lower_case_keys, translated):
                    is_reasoning = str(message.get("role")) == "reasoning"
                    message |= {"role": "assistant"} if is_reasoning else {}
                    joiner.add(self.turn(message, where, found, only_reasoning=is_reasoning))
                return
        joiner.add(self.turn(fields, where, found))


def _is_usual(fields: Fields) -> bool:
    role, calls = fields.get("role"), fields.get("tool_calls", [])
    return (
        type(role) is str
        and fields.keys() <= _USUAL_KEYS.get(role, set())
        and type(fields.get("content", "")) is str
        and type(calls) is list
        and all(type(call) is dict and FLAG_KEYS.isdisjoint(call) for call in calls)
    )


class _Joiner:
    """Appends turns to a list of messages, and joins the entries that a model writes in one go.

    Attributes:
        reasoning: If the last message is only reasoning, which joins the reply after it: its place and its flags.
        names_results: A vendor tied results to their calls by id alone, while many templates print the tool's name.
    """

    def __init__(self, messages: list[dict[str, Any]], rules: Rules) -> None:
        self.reasoning: tuple[str, list[str]] | None = None
        self.names_results = False
        self._messages, self._rules = messages, rules
        self._weightless: set[int] = set()
        self._ranges: dict[int, list[tuple[int, int]]] = {}

    def add(self, turn: Turn) -> None:
        messages, last = self._messages, len(self._messages) - 1
        if messages and messages[last]["role"] == turn.message["role"] == "assistant":
            if self.reasoning:
                self._take_reasoning(turn, last, *self.reasoning)
            elif turn.only_calls and turn.trained == (last not in self._weightless):
                messages[last].setdefault("tool_calls", []).extend(turn.message["tool_calls"])
                return
        if not turn.trained:
            self._weightless.add(len(messages))
        if turn.untrained_ranges:
            self._ranges[len(messages)] = turn.untrained_ranges
        messages.append(turn.message)
        self.reasoning = turn.reasoning_flags

    def chat(self) -> Chat:
        names: dict[str, str] = {}
        for message in self._messages if self.names_results else ():
            names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ()) if "id" in call}
            if message.get("tool_call_id") in names:
                message.setdefault("name", names[message["tool_call_id"]])
        weightless = frozenset(self._weightless)
        return Chat(self._messages, None, weightless, weightless, self._ranges or None)

    def _take_reasoning(self, turn: Turn, last: int, where: str, flags: list[str]) -> None:
        if turn.trained and last in self._weightless:
            refuse_lone_flag(flags, f"the reasoning in {where}", self._rules)
        thoughts = [each.get("reasoning_content") for each in (self._messages.pop(), turn.message)]
        if reasoning := "\n\n".join(filter(None, thoughts)):
            turn.message["reasoning_content"] = reasoning
        self._weightless.discard(last)
        self._ranges.pop(last, None)
