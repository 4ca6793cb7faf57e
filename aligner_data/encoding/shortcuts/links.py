"""Put a long conversation together from its steps, so that it costs a few renders whatever its shape.

The slow path renders the whole history again for each reply, and a long conversation's shape is too rare for a frame.
But the step from one reply to the next has one of a few shapes. So each step is rendered in a short stand-in:

    conversation    system  user  call-1  result-1  call-2  result-2  reply
    stand-in        system  user                    call-2  result-2  reply
    link                                                    ^^^^^^^^^^^^^^^

If the stand-in gives one sample, the template only appends there, and the link is what it appends. A run of links is
joined to the sample of its first reply. The result is believed only if the template gives that very text for the whole
run, and the same prompt for its last reply. Any other conversation takes the slow path.
"""

from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from random import Random

from aligner_data.encoding.masks.conversation import Conversation
from aligner_data.encoding.masks.rendering import MAX_PROMPT_MESSAGES
from aligner_data.encoding.masks.targets import Render, Renderers
from aligner_data.encoding.passage import Passage
from aligner_data.encoding.templates.tags import PROBE_TOOLS
from aligner_data.encoding.tokenizers.fast import FastMismatch
from aligner_data.errors import BadRow, Dropped

FEWEST_REPLIES = 3  # With fewer, the stand-ins are about as long as the conversation.
# Of these runs, one reply in the middle also goes through the slow path.
_CHECKED_FIRST, _CHECKED_EVERY = 8, 64

Run = list[tuple[int, Passage | None]]  # replies, each with its link from the one before; the first needs none


class _Unconfirmed(Exception):
    """The template does something in the whole conversation that the stand-ins do not show."""


class Links:
    """Gives what the slow path gives under `match_inference`.

    Args:
        renderers: The slow path.
        render_short: The same, but faster for short conversations whose shapes recur.
    """

    def __init__(self, renderers: Renderers, render_short: Render) -> None:
        self._renderers, self._render_short = renderers, render_short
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

    def _runs(self, conversation: Conversation) -> list[Run]:
        """The runs of replies within which the template only appends. Each starts and ends with a trained one."""
        messages, trained = conversation.messages, set(conversation.trained)
        roles = [message["role"] for message in messages]
        replies = [n for n in range(conversation.trained[0], conversation.trained[-1] + 1) if roles[n] == "assistant"]
        if "user" not in roles[: replies[0]]:
            raise _Unconfirmed
        head, tools = messages[: roles.index("user")], PROBE_TOOLS if conversation.tools else None
        runs: list[Run] = [[(replies[0], None)]]
        question = len(head)
        for before, index in pairwise(replies):
            question = next((n for n in range(before, question, -1) if roles[n] == "user"), question)
            short = [*head, messages[question], *messages[before : index + 1]]
            link = self._link(Conversation(short, tools, conversation.variables, (len(head) + 1, len(short) - 1)))
            # A note does not say which of the two replies it is about.
            if link and runs[-1] and (not link.notes or {before, index} <= trained):
                runs[-1].append((index, link))
            else:
                runs.append([(index, None)] if index in trained else [])
        for run in runs:
            while run and run[-1][0] not in trained:
                run.pop()
        return [run for run in runs if run]

    def _link(self, stand_in: Conversation) -> Passage | None:
        with suppress(BadRow):
            passages = self._render_short(stand_in)
            if len(passages) == 1 and len(passages[0].spans) == 2:
                return passages[0]
        return None

    def _joined_run(self, conversation: Conversation, run: Run) -> Passage:
        first, last = run[0][0], run[-1][0]
        if first == last:
            return self._alone(conversation, last)
        opening = self._alone(conversation, first)
        ((start, end),) = spans = opening.spans
        pieces, reply, notes, trailer = [opening.text[:end]], opening.text[start:end], {*opening.notes}, ""
        for index, link in run[1:]:
            assert link is not None
            (before_start, before_end), (own_start, own_end) = link.spans
            if link.text[before_start:before_end] != reply:
                raise _Unconfirmed
            pieces.append(link.text[before_end:own_end])
            start, end = end + own_start - before_end, end + own_end - before_end
            reply, trailer = link.text[own_start:own_end], link.text[own_end:]
            notes.update(link.notes)
            if index in conversation.trained:
                spans.append((start, end))
        joined = Passage("".join(pieces) + trailer, spans, notes=tuple(sorted(notes)))
        if not self._template_gives(conversation, last, joined):
            alone = self._alone(conversation, last)
            if not _holds(alone, joined, -1):
                raise _Unconfirmed
            joined.text = alone.text
        self._check_now_and_then(conversation, [index for index, _ in run if index in conversation.trained], joined)
        return joined

    def _alone(self, conversation: Conversation, index: int) -> Passage:
        """The sample in which only this reply carries loss."""
        messages = conversation.messages if index == conversation.trained[-1] else conversation.messages[: index + 1]
        render = self._render_short if index == conversation.trained[0] else self._renderers.passages
        (passage,) = render(replace(conversation, messages=messages, trained=(index,), weightless=frozenset()))
        if len(passage.spans) != 1:
            raise _Unconfirmed
        return passage

    def _template_gives(self, conversation: Conversation, last: int, joined: Passage) -> bool:
        """Whether the template gives the run's text for the messages up to its last reply, and that reply's prompt."""
        messages, tools = conversation.messages[: last + 1], conversation.tools
        if last == conversation.trained[-1] and last < len(conversation.messages) - 1:
            return False  # The sample may also hold the messages that follow.
        reader = self._renderers.of(bool(tools), conversation.variables).matcher_for(messages[-1]).reader
        return (
            reader.whole_text(messages, tools) == joined.text
            and reader.render(messages[:-1], tools, generation_prompt=True)[1] == joined.text[: joined.spans[-1][0]]
        )

    def _check_now_and_then(self, conversation: Conversation, trained: list[int], joined: Passage) -> None:
        self._joined += 1
        if len(trained) > 2 and (self._joined <= _CHECKED_FIRST or not self._joined % _CHECKED_EVERY):
            number = self._draw.randrange(1, len(trained) - 1)
            with suppress(_Unconfirmed, BadRow):
                if _holds(self._alone(conversation, trained[number]), joined, number):
                    return
            raise FastMismatch(f"The steps of a conversation do not add up, in the text {joined.text[:200]!r}.")


def _holds(alone: Passage, joined: Passage, number: int) -> bool:
    """Whether a reply's own sample has the same text up to its end, and the same span, as the joined one."""
    span = joined.spans[number]
    return alone.spans == [span] and alone.text[: span[1]] == joined.text[: span[1]]
