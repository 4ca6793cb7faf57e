"""Put a reply after exactly the text that the model gets at inference.

For each reply the template is asked twice: for the prompt, which is the earlier messages with the generation prompt,
and for the conversation with that reply as its last turn. The first gives the text before the reply, and the second
the reply itself:

    prompt      <user>hi</s><assistant><think></think>
    finished    <user>hi</s><assistant>yo</s>
    trained     <user>hi</s><assistant><think></think>yo</s>
                                                      ^^^^^^

A reply needs no text of its own if a later reply's text starts with all of that.
"""

from dataclasses import dataclass
from operator import contains

from aligner_data.encoding.masks.anchors import (
    CONTENT,
    REASONING,
    Anchor,
    Anchored,
    TaggedChat,
    anchor_messages,
    no_mask,
)
from aligner_data.encoding.masks.chats import ChatReader
from aligner_data.encoding.masks.omissions import Omissions
from aligner_data.encoding.masks.spans import content_span, marked_spans, shared_space
from aligner_data.encoding.passage import Span
from aligner_data.encoding.templates.habits import SWITCH
from aligner_data.encoding.templates.reasoning import (
    THINK_END,
    THINK_START,
    closing_tag,
    empty_block_length,
    leaves_block_open,
    split_inline,
)
from aligner_data.encoding.templates.template import Message, Tools
from aligner_data.encoding.templates.trace import observe, observe_comparison
from aligner_data.errors import BadRow, show

EMPTY_BLOCK = "the end of an empty reasoning block carries loss, as the prompt has thinking on"


class NoMatchError(BadRow):
    """A reply that cannot follow its inference prompt."""


def continues(text: str, prefix: str) -> bool:
    """Whether one rendered text starts with another. All that decides a split is asked through this."""
    observe_comparison(text, prefix)
    return text.startswith(prefix)


@dataclass(slots=True)
class MatchedReply:
    """A reply after its inference prompt."""

    index: int  # of its message
    text: str  # the prompt, the reply, and whatever the template prints after a last turn's stop token
    end: int  # of the stop token
    spans: list[Span]
    content_end: int | None
    notes: set[str]

    def is_in(self, text: str) -> bool:
        """Whether `text` has this reply, after this prompt."""
        return continues(text, self.text[: self.end])


@dataclass(frozen=True, slots=True)
class _Turn:
    """Where the last message lies in a rendered conversation."""

    index: int
    previous: Anchor | None  # the last anchor of an earlier message
    start: int  # that anchor's offset
    first: int  # the first offset that is known to belong to the message
    last: int  # and the last
    content_end: int | None
    has_reasoning: bool  # whether the template printed its `reasoning_content`


class InferenceMatcher:
    """Renders replies as a model would have written them, under one template.

    Args:
        acts: Whether the rules of version 2 act.
        is_chosen: Whether the template's `enable_thinking` was chosen for the replies that this matcher gets.
    """

    def __init__(self, reader: ChatReader, *, acts: bool, is_chosen: bool) -> None:
        self.reader, self._acts = reader, acts
        # Whether the user has set the template's switch, which is otherwise missing or set for the reply at hand.
        self._is_users_switch = (
            not is_chosen and SWITCH in reader.template.names and SWITCH in reader.template.variables
        )

    def reply(self, messages: list[Message], tools: Tools) -> MatchedReply:
        """The last of `messages`, after its prompt. Raises `NoMatchError`, or another `BadRow`."""
        reader, index = self.reader, len(messages) - 1
        if reader.style.doubt and not reader.template.has_markers:
            raise no_mask(reader.style.doubt)
        messages, finished = reader.render(messages, tools)
        prompt = self._prompt(messages[:-1], tools)
        if self._acts and (header := reader.style.missing_header) and continues(finished, prompt + header):
            prompt += header  # The template ignores add_generation_prompt, and a header is not the model's to write.
        chat, found = anchor_messages(reader.template, messages, tools, finished, generation_prompt=False)
        omissions = Omissions(chat, found, generation_prompt=False)
        notes = omissions.of_message(index)
        turn = _last_turn(chat, found)
        if continues(finished, prompt):
            omissions.check_messages(range(index))
            start = len(prompt)
        else:
            opens = self._acts and _lacks_opening_tag(messages[-1]["content"])
            start = turn.start + self._prompted_length(self._prompt_end(chat, prompt, turn), finished, turn, opens)
        if self._acts and not turn.has_reasoning:
            start = self._after_empty_block(messages[-1]["content"], prompt, finished, start, turn, notes)

        stop = reader.missing_stop(messages, tools, finished)
        end = len(finished + stop) if stop else turn.last + len(reader.style.without_trailer(finished[turn.last :]))
        if end <= start:
            raise self._no_match(index, prompt, finished[turn.start :])
        spans = [(start, end)]
        if reader.template.has_markers:
            spans = _within(marked_spans(chat, found)[index], finished, start, end)
        shift = len(prompt) - start
        return MatchedReply(
            index=index,
            text=prompt + finished[start:] + stop,
            end=end + shift,
            spans=[(left + shift, right + shift) for left, right in spans if left < right],
            content_end=None if turn.content_end is None else turn.content_end + shift,
            notes=notes,
        )

    def _prompt(self, messages: list[Message], tools: Tools) -> str:
        try:
            return self.reader.template.render(messages, tools, generation_prompt=True)
        except BadRow as refusal:
            raise NoMatchError(
                f"Message {len(messages) + 1} has no inference prompt, as the template cannot prompt for a reply "
                f'there. {refusal} Give that message "weight": 0, or set data.chat_template to another template.'
            ) from None

    def _prompt_end(self, chat: TaggedChat, prompt: str, turn: _Turn) -> str:
        """The prompt after the last earlier message. Before it, the finished conversation may have another history."""
        before, found = anchor_messages(chat.template, chat.messages[:-1], chat.tools, prompt, generation_prompt=True)
        Omissions(before, found, generation_prompt=True).check_messages()
        prompt_end = found.after(turn.previous)
        if prompt_end is None:
            raise no_mask(f"the prompt for message {turn.index + 1} lacks what the finished turn follows")
        return prompt_end

    def _prompted_length(self, prompt_end: str, finished: str, turn: _Turn, may_open: bool) -> int:
        """How much of the finished turn the end of the prompt takes the place of. It `may_open` the reply's block."""
        tags, written, lead = self.reader.tags, finished[turn.start :], finished[turn.start : turn.first]
        if continues(written, prompt_end):
            return len(prompt_end)
        in_prompt, in_lead = tags.shared(prompt_end, lead)
        added = prompt_end[in_prompt:]
        if closer := closing_tag(added, tags):
            # The prompt ends the reasoning, so the turn must have none.
            fits = not turn.has_reasoning and not observe(contains, written[in_lead:], closer)
        else:
            fits = not lead[in_lead:].strip() and (may_open or not leaves_block_open(added, tags))
        if not fits:
            raise self._no_match(turn.index, prompt_end, written[: len(lead) + 20])
        return in_lead + shared_space(lead[in_lead:], added)

    def _after_empty_block(
        self, content: str, prompt: str, finished: str, start: int, turn: _Turn, notes: set[str]
    ) -> int:
        """Where a reply starts, if the template adds an empty block that neither the prompt nor the data has."""
        tags, has_block = self.reader.tags, THINK_END in content and split_inline(content) is not None
        if not self._is_users_switch:
            start += empty_block_length(finished[start : turn.first], tags)
        if has_block and (prompt + finished[start : turn.first]).rstrip().endswith(THINK_END):
            raise self._no_match(turn.index, prompt, finished[turn.start : turn.first + 20])
        if not has_block and turn.content_end is not None and closing_tag(finished[start : turn.first], tags):
            notes.add(EMPTY_BLOCK)
        return start

    def _no_match(self, index: int, prompt_end: str, turn: str) -> NoMatchError:
        fix = "Set data.chat_template to one that takes replies with and without reasoning, such as chatml."
        if self._is_users_switch:
            fix = "Remove enable_thinking from the template's arguments, so that it is chosen for each reply."
        elif not self._acts and SWITCH in self.reader.template.names:
            fix = f"Set enable_thinking in data.chat_template_kwargs to fit the replies. Or s{fix[1:]}"
        return NoMatchError(
            f"Message {index + 1} cannot follow its inference prompt: the prompt ends in {show(prompt_end[-50:])}, but "
            f"the template writes the finished turn as {show(turn[-50:])}. Usually one of the two has reasoning and "
            f"the other has none. {fix}"
        )


def _lacks_opening_tag(content: str) -> bool:
    return THINK_START not in content and split_inline(content) is not None


def _last_turn(chat: TaggedChat, found: Anchored) -> _Turn:
    index = len(chat.messages) - 1
    own = [offset for anchor, offset in found.offsets.items() if anchor.message == index]
    if not own:
        raise no_mask(f"message {index + 1} is an empty reply that leaves no trace in the text")
    first = min([own[0], *(start for start, _ in content_span(chat, found, index))])
    earlier = [anchor for anchor, offset in found.offsets.items() if 0 <= anchor.message < index and offset <= first]
    return _Turn(
        index=index,
        previous=earlier[-1] if earlier else None,
        start=found.offsets[earlier[-1]] if earlier else 0,
        first=first,
        last=own[-1],
        content_end=found.offsets.get(Anchor(CONTENT, index, 0)),
        has_reasoning=Anchor(REASONING, index, 0) in found.offsets,
    )


def _within(marked: list[Span], finished: str, start: int, end: int) -> list[Span]:
    """What generation markers cover of a reply, with the white space that leads up to them and an appended stop."""
    spans = [(max(left, start), min(right, end)) for left, right in marked]
    if spans and not finished[start : spans[0][0]].strip():
        spans[0] = (start, spans[0][1])
    if spans and end > len(finished):
        spans[-1] = (spans[-1][0], end)
    return spans
