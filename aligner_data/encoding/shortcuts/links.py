"""Put a long conversation together from its steps, so that it costs a few renders whatever its shape.

The slow path renders the whole history again for each reply, and a long conversation's shape is too rare for a frame.
But the step from one reply to the next has one of a few shapes. So each step is rendered in a short stand-in:

    conversation    system  user  call-1  result-1  call-2  result-2  reply
    stand-in        system  user                    call-2  result-2  any reply
    link                                            ^^^^^^^^^^^^^^^^^^

If the stand-in gives one sample, the template only appends there, and the link is the text from the start of one reply
to the start of the next. A run of links is joined to the prompt of its first reply. The result is believed only if the
template gives that very text for the whole run, and the same prompt for its last reply. Any other conversation takes
the slow path.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from random import Random

from aligner_data.encoding.masks.chats import ChatReader
from aligner_data.encoding.masks.conversation import Conversation, Render
from aligner_data.encoding.masks.rendering import MAX_PROMPT_MESSAGES, Renderers
from aligner_data.encoding.passage import Passage
from aligner_data.encoding.shortcuts.frames import Frames
from aligner_data.encoding.shortcuts.shapes import ANY_REPLY
from aligner_data.encoding.templates.habits import THINK_END, THINK_START
from aligner_data.encoding.templates.tags import PROBE_TOOLS
from aligner_data.encoding.templates.template import Message
from aligner_data.encoding.tokenizers.fast import FastMismatch
from aligner_data.errors import BadRow, Dropped

FEWEST_REPLIES = 3  # With fewer, the stand-ins are about as long as the conversation.
# Of these runs, one reply in the middle also goes through the slow path.
_CHECKED_FIRST, _CHECKED_EVERY = 8, 64


@dataclass(slots=True)
class _Run:
    """Replies between which the template only appends. The first and the last carry loss."""

    replies: list[int]
    links: list[Passage | None]  # the stand-in of each reply, unless there is only one


class _Unconfirmed(Exception):
    """The template does something in the whole conversation that the stand-ins do not show."""


class Links:
    """Gives what the slow path of `renderers` gives under `match_inference`."""

    def __init__(self, renderers: Renderers, frames: Frames) -> None:
        self._renderers, self._frames = renderers, frames
        self._joined, self._draw = 0, Random(0)

    def passages(self, conversation: Conversation) -> list[Passage]:
        """The conversation's samples. Raises `FastMismatch` if a check against the slow path fails."""
        trained = conversation.trained
        if len(trained) >= FEWEST_REPLIES and sum(trained) <= MAX_PROMPT_MESSAGES and not conversation.ranges:
            # The slow path says what is wrong with a row.
            with suppress(_Unconfirmed, BadRow, Dropped):
                passages = [self._joined_run(conversation, run) for run in self._runs(conversation)]
                # A later sample can hold an earlier one, as when thinking is on, off and on again.
                for number, passage in enumerate(passages, 1):
                    own = passage.text[: passage.spans[-1][1]]
                    if any(later.text.startswith(own) for later in passages[number:]):
                        raise _Unconfirmed
                return passages
        return self._renderers.passages(conversation)

    def _runs(self, conversation: Conversation) -> list[_Run]:
        messages, trained = conversation.messages, set(conversation.trained)
        contexts = _contexts(messages, conversation.trained[0], conversation.trained[-1])
        runs = [_Run([conversation.trained[0]], [])]
        for index, following in pairwise(contexts):
            later = [*messages[index + 1 : following], _any_like(messages[following])]
            link = self._stand_in(conversation, contexts[index], [messages[index], *later])
            # A note does not say which of the two replies it is about.
            if link and runs[-1].replies[-1] == index and (not link.notes or {index, following} <= trained):
                runs[-1].replies.append(following)
                runs[-1].links.append(link)
            elif following in trained:
                runs.append(_Run([following], []))
        for run in runs:
            while run.replies[-1] not in trained:
                del run.replies[-1], run.links[-1]
            if run.links:
                run.links.append(self._stand_in(conversation, contexts[run.replies[-1]], [messages[run.replies[-1]]]))
        return runs

    def _stand_in(self, conversation: Conversation, context: list[Message], step: list[Message]) -> Passage | None:
        """The sample in which the first and last messages of `step` carry loss, if one sample holds both."""
        short, tools = context + step, conversation.tools and PROBE_TOOLS
        trained = (len(context), len(short) - 1) if len(step) > 1 else (len(context),)
        stand_in = Conversation(short, tools, conversation.variables, trained)
        # Where the template walks through a call's arguments, their names and numbers would make each shape rare.
        has_own_arguments = "tool_calls" in step[0] and "arguments" in self._frames.opened
        if has_own_arguments:
            stand_in.messages = [*context, _with_any_arguments(step[0]), *step[1:]]
        try:
            passage, *others = self._frames.passages(stand_in)
            if others or len(passage.spans) != len(trained):
                return None
            return self._with_arguments(passage, replace(stand_in, messages=short)) if has_own_arguments else passage
        except BadRow:
            return None

    def _with_arguments(self, passage: Passage, stand_in: Conversation) -> Passage | None:
        """The sample of `stand_in`, given that for other arguments. One render must differ only inside the reply."""
        (start, end), *following = passage.spans
        reader, messages = self._reader(stand_in, stand_in.messages[-1]), stand_in.messages
        if following:
            text = reader.render(messages[:-1], stand_in.tools, is_prompt=True)[1]
        else:
            text = reader.whole_text(messages, stand_in.tools)
        after = passage.text[end : following[0][0] if following else None]
        if not text.startswith(passage.text[:start]) or not text.endswith(after):
            return None
        return Passage(text, [(start, len(text) - len(after)), (len(text), len(text))], notes=passage.notes)

    def _reader(self, conversation: Conversation, reply: Message) -> ChatReader:
        return self._renderers.of(bool(conversation.tools), conversation.variables).matcher_for(reply).reader

    def _joined_run(self, conversation: Conversation, run: _Run) -> Passage:
        first, last, trained = run.replies[0], run.replies[-1], set(conversation.trained)
        opening = self._alone(conversation, first, self._frames.passages)
        if first == last:
            return opening
        offset = opening.spans[0][0]
        pieces, spans, notes = [opening.text[:offset]], [], {*opening.notes}
        for index, link in zip(run.replies, run.links, strict=True):
            if link is None:
                raise _Unconfirmed
            start, end = link.spans[0]
            pieces.append(link.text[start : None if index == last else link.spans[1][0]])
            if index in trained:
                spans.append((offset, offset + end - start))
            offset += len(pieces[-1])
            notes.update(link.notes)
        joined = Passage("".join(pieces), spans, notes=tuple(sorted(notes)))
        if not _holds(opening, joined, 0):
            raise _Unconfirmed
        if not self._template_gives(conversation, last, joined):
            alone = self._alone(conversation, last, self._frames.passages)
            if not _holds(alone, joined, -1):
                raise _Unconfirmed
            joined.text = alone.text
        self._check_now_and_then(conversation, [index for index in run.replies if index in trained], joined)
        return joined

    def _alone(self, conversation: Conversation, index: int, render: Render) -> Passage:
        """The sample in which only this reply carries loss."""
        messages = conversation.messages if index == conversation.trained[-1] else conversation.messages[: index + 1]
        (passage,) = render(replace(conversation, messages=messages, trained=(index,), weightless=frozenset()))
        if len(passage.spans) != 1:
            raise _Unconfirmed
        return passage

    def _template_gives(self, conversation: Conversation, last: int, joined: Passage) -> bool:
        """Whether the template gives the run's text for the messages up to its last reply, and that reply's prompt."""
        messages, tools = conversation.messages[: last + 1], conversation.tools
        if last == conversation.trained[-1] and last < len(conversation.messages) - 1:
            return False  # The sample may also hold the messages that follow.
        reader = self._reader(conversation, messages[-1])
        return (
            reader.whole_text(messages, tools) == joined.text
            and reader.render(messages[:-1], tools, is_prompt=True)[1] == joined.text[: joined.spans[-1][0]]
        )

    def _check_now_and_then(self, conversation: Conversation, trained: list[int], joined: Passage) -> None:
        self._joined += 1
        if len(trained) > 2 and (self._joined <= _CHECKED_FIRST or not self._joined % _CHECKED_EVERY):
            number = self._draw.randrange(1, len(trained) - 1)
            with suppress(_Unconfirmed, BadRow):
                if _holds(self._alone(conversation, trained[number], self._renderers.passages), joined, number):
                    return
            raise FastMismatch(f"The steps of a conversation do not add up, in the text {joined.text[:200]!r}.")


def _contexts(messages: list[Message], first: int, last: int) -> dict[int, list[Message]]:
    """For each reply from `first` to `last`, the opening system messages and the latest question."""
    opening = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    contexts, context = {}, opening
    for index, message in enumerate(messages[: last + 1]):
        if message["role"] == "user":
            context = [*opening, message]
        elif message["role"] == "assistant" and index >= first:
            contexts[index] = context
    return contexts


def _with_any_arguments(reply: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": {"key": "value"}}}
        if call["function"]["arguments"]
        else call
        for call in reply["tool_calls"]
    ]
    return reply | {"tool_calls": calls}


def _any_like(reply: Message) -> Message:
    """A reply that gets the same prompt as this one, and whose shape is one of a few."""
    if THINK_START in reply["content"] or THINK_END in reply["content"]:
        return reply
    return ANY_REPLY["tool_calls" in reply, bool(reply.get("reasoning_content", "").strip())]


def _holds(alone: Passage, joined: Passage, number: int) -> bool:
    """Whether a reply's own sample has the same text up to its end, and the same span, as the joined one."""
    span = joined.spans[number]
    return alone.spans == [span] and alone.text[: span[1]] == joined.text[: span[1]]
