"""Tell cheaply whether a conversation that is rendered once trains its replies as inference would have them.

Matching a conversation takes several renders for each reply. What a template does to a turn depends on the kinds of
the messages and hardly ever on their words, so the answer is found on short stand-ins and remembered. A stand-in is
made from the kinds alone, so a row's notes do not depend on which rows came before it.
"""

from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from aligner_data.encoding.templates.chats import ChatReader
from aligner_data.encoding.templates.inference import InferenceMatcher, NoMatchError
from aligner_data.encoding.templates.reasoning import THINK_END, split_inline
from aligner_data.encoding.templates.tags import PROBE_TOOLS
from aligner_data.encoding.templates.template import Message
from aligner_data.errors import BadRow

DIFFERS = (
    "a reply is trained after another text than the model gets at inference, or is written in another way than as a "
    "last turn. Set data.match_inference=true to train each reply as it is generated"
)
DIFFERS_IN_ONE_SAMPLE = f"{DIFFERS}, with data.train_on=last_assistant if there are several"
CANNOT_MATCH = (
    "a reply does not follow the prompt that the model gets at inference, usually because only one of the two has "
    "reasoning, and data.match_inference=true would refuse it. Set enable_thinking in data.chat_template_kwargs to "
    "fit the data, or set data.chat_template to one that keeps a reply's reasoning, such as chatml"
)


class _Kind(NamedTuple):
    """All that is kept of a message."""

    role: str
    content: str
    has_reasoning: bool = False
    has_calls: bool = False
    is_trained: bool = False


_Kinds = tuple[_Kind, ...]


class MismatchFinder:
    """The notes of conversations that are trained without `match_inference`, under one template."""

    def __init__(self, reader: ChatReader, matcher: InferenceMatcher, *, can_split: bool) -> None:
        self._reader, self._matcher = reader, matcher
        self._differs = DIFFERS if can_split else DIFFERS_IN_ONE_SAMPLE
        self._notes_of = lru_cache(maxsize=4096)(self._match)

    def notes(self, messages: list[Message], trained: list[int], *, has_tools: bool) -> set[str]:
        """At most one note on the mismatch, and any on reasoning blocks that the data lacks."""
        # Nothing prompts a reply that opens the conversation, so there is nothing for it to differ from.
        prompted = set(trained) - {0}
        kinds = [_kind(message, index in prompted) for index, message in enumerate(messages)]
        head, *exchanges = _runs(kinds, "user")
        *earlier, last = [_shortened(exchange) for exchange in exchanges] or [()]
        if earlier and all(kind.role != "assistant" for kind in last):
            last = earlier.pop() + last  # Templates treat the last reply in a way of its own, whatever follows it.
        notes: set[str] = set()
        for exchange in set(earlier) or {()}:
            notes |= self._notes_of((*_shortened(head), *exchange, *last), has_tools)
        return notes - {self._differs} if CANNOT_MATCH in notes else notes

    def _match(self, kinds: _Kinds, has_tools: bool) -> frozenset[str]:
        messages, tools = [_message(kind) for kind in kinds], PROBE_TOOLS if has_tools else None
        trained = [index for index, kind in enumerate(kinds) if kind.is_trained]
        try:
            whole = self._reader.whole_text(messages, tools)
            replies = list(self._matcher.replies(messages, tools, trained))
        except NoMatchError:
            return frozenset({CANNOT_MATCH})
        except BadRow:  # The template takes the row but not its stand-in, so nothing is known.
            return frozenset()
        notes = {note for reply in replies if reply.is_in(whole) for note in reply.block_notes}
        return frozenset(notes if all(reply.is_in(whole) for reply in replies) else {*notes, self._differs})


def _kind(message: Message, is_trained: bool) -> _Kind:
    content = "zqxword" if message["content"].strip() else ""
    if message["role"] != "assistant":
        return _Kind(message["role"], content)
    if THINK_END in message["content"]:
        content = ("<think>\n" if split_inline(message) else "") + "zqxwhy\n</think>\n\nzqxword"
    has_reasoning = bool(message.get("reasoning_content", "").strip())
    return _Kind("assistant", content, has_reasoning, "tool_calls" in message, is_trained)


def _message(kind: _Kind) -> Message:
    message: Message = {"role": kind.role, "content": kind.content}
    name = PROBE_TOOLS[0]["function"]["name"]
    if kind.has_reasoning:
        message["reasoning_content"] = "zqxwhy"
    if kind.has_calls:
        message["tool_calls"] = [{"type": "function", "id": "zqxcall00", "function": {"name": name, "arguments": {}}}]
    if kind.role == "tool":
        message |= {"name": name, "tool_call_id": "zqxcall00"}
    return message


def _runs(kinds: list[_Kind], role: str) -> list[list[_Kind]]:
    """`kinds`, cut before each message of `role`. The first run is what comes before any, and may be empty."""
    runs: list[list[_Kind]] = [[]]
    for kind in kinds:
        if kind.role == role:
            runs.append([])
        runs[-1].append(kind)
    return runs


def _shortened(exchange: list[_Kind]) -> _Kinds:
    """An exchange with its last step, and one of each kind of step before it. A step is a reply and its results."""
    steps = [tuple(kind for kind, _ in groupby(step)) for step in _runs(exchange, "assistant")]
    return tuple(kind for step in [*dict.fromkeys(steps[:-1]), steps[-1]] for kind in step)
