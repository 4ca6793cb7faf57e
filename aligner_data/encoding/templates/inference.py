"""Put each reply after exactly the text that the model gets at inference, in as few texts as will do.

For each reply the template is asked twice: for the prompt, which is the earlier messages with the generation prompt,
and for the conversation with that reply as its last turn. The first gives the text before the reply, and the second
the reply itself:

    prompt      <user>hi</s><assistant><think></think>
    finished    <user>hi</s><assistant>yo</s>
    trained     <user>hi</s><assistant><think></think>yo</s>
                                                      ^^^^^^

A reply needs no text of its own if a later reply's text starts with all of that.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from operator import contains

from aligner_data.encoding.passage import Span
from aligner_data.encoding.templates.anchors import (
    CONTENT,
    REASONING,
    Anchor,
    Anchored,
    TaggedChat,
    anchor_messages,
    no_mask,
)
from aligner_data.encoding.templates.chats import ChatReader
from aligner_data.encoding.templates.frame_trace import observe, observe_comparison
from aligner_data.encoding.templates.omissions import Omissions
from aligner_data.encoding.templates.reasoning import (
    THINK_END,
    closing_tag,
    leaves_block_open,
    split_inline,
    with_reasoning_field,
)
from aligner_data.encoding.templates.spans import content_span, marked_spans, shared_space
from aligner_data.encoding.templates.template import Message, Tools
from aligner_data.errors import BadRow, show

# Each reply's prompt is rendered whole, so the work grows with the square of a conversation's length.
MAX_PROMPT_MESSAGES = 250_000

EMPTY_BLOCK = (
    "the template adds an empty reasoning block that the data lacks, and it carries loss, so the model learns to "
    "skip its reasoning. Set data.chat_template_kwargs={enable_thinking: false} if the template has that switch, "
    "or else set data.chat_template to one that adds no such block"
)
SECOND_BLOCK = (
    "a reply's own <think> block follows an empty one that the template adds, so the model learns to write it after "
    "its reasoning has ended. Move it to reasoning_content, with enable_thinking: true in data.chat_template_kwargs"
)


class NoMatchError(BadRow):
    """A reply that cannot follow its inference prompt, however the conversation is split."""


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
    omission_notes: set[str]
    block_notes: set[str]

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
    """Renders replies as a model would have written them, under one template."""

    def __init__(self, reader: ChatReader) -> None:
        self._reader = reader

    def samples(
        self, messages: list[Message], tools: Tools, trained: list[int]
    ) -> list[tuple[str, list[MatchedReply]]]:
        """The fewest texts that hold the replies at `trained`, each with those that carry loss in it, all in order."""
        samples: list[tuple[str, list[MatchedReply]]] = []
        for reply in self.replies(messages, tools, trained[::-1]):
            # The shortest text that has a reply is the least likely to be too long.
            host = next((sample for sample in reversed(samples) if reply.is_in(sample[0])), None)
            if host:
                reply.text = host[0]  # Its own copy would only take up memory.
                host[1].insert(0, reply)
            else:
                samples.append((reply.text, [reply]))
        if samples and trained[-1] < len(messages) - 1:
            # A conversation that matches as it stands keeps its last messages, as it does without `match_inference`.
            with suppress(BadRow):
                whole = self._reader.whole_text(messages, tools)
                if samples[0][1][-1].is_in(whole):
                    samples[0] = (whole, samples[0][1])
        return samples[::-1]

    def replies(self, messages: list[Message], tools: Tools, indices: list[int]) -> Iterator[MatchedReply]:
        """The reply at each of `indices`. Raises `NoMatchError`, or another `BadRow` if the template fails it."""
        if sum(indices) > MAX_PROMPT_MESSAGES:
            raise BadRow(
                f"data.match_inference renders each reply's prompt, and those of these {len(indices):,} replies hold "
                f"{sum(indices):,} messages in all, over the limit of {MAX_PROMPT_MESSAGES:,}. Divide the "
                "conversation into shorter ones, or set data.train_on=last_assistant."
            )
        with_fields = [with_reasoning_field(message) for message in messages]
        if with_fields != messages and self._prints_reasoning and self._mangles_inline_reasoning:
            messages = with_fields
        for index in indices:
            try:
                yield self._reply(messages[: index + 1], tools)
            except NoMatchError:
                # A block that is spaced in another way than the prompt's can be left to the template to write.
                if with_fields[index] is messages[index] or not self._prints_reasoning:
                    raise
                yield self._reply([*messages[:index], with_fields[index]], tools)

    @cached_property
    def _prints_reasoning(self) -> bool:
        return "zqxwhy" in self._probe({"content": "zqxword", "reasoning_content": "zqxwhy"})

    @cached_property
    def _mangles_inline_reasoning(self) -> bool:
        """Whether the template cuts a last reply's own block out, or puts a block of its own before it."""
        text = self._probe({"content": "<think>\nzqxwhy\n</think>\n\nzqxword"})
        return "zqxwhy" not in text or text.rpartition("zqxask")[2].count(THINK_END) > 1

    def _probe(self, reply: Message) -> str:
        try:
            return self._reader.template.render([{"role": "user", "content": "zqxask"}, {"role": "assistant", **reply}])
        except BadRow:
            return ""

    def _reply(self, messages: list[Message], tools: Tools) -> MatchedReply:
        """The last of `messages`, after its prompt."""
        reader, index = self._reader, len(messages) - 1
        if reader.style.doubt and not reader.template.has_markers:
            raise no_mask(reader.style.doubt)
        messages, finished = reader.render(messages, tools)
        prompt = self._prompt(messages[:-1], tools)
        chat, found = anchor_messages(reader.template, messages, tools, finished, generation_prompt=False)
        omissions = Omissions(chat, found, generation_prompt=False)
        omission_notes = omissions.of_message(index)
        turn = _last_turn(chat, found)
        if continues(finished, prompt):
            omissions.check_messages(range(index))
            start = len(prompt)
        else:
            start = turn.start + self._prompted_length(self._prompt_end(chat, prompt, turn), finished, turn)

        stop = reader.missing_stop(messages, tools, finished)
        end = len(finished + stop) if stop else turn.last + len(reader.style.without_trailer(finished[turn.last :]))
        if end <= start:
            raise _no_match(index, prompt, finished[turn.start :])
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
            omission_notes=omission_notes,
            block_notes=self._block_notes(messages[-1], finished, turn, start),
        )

    def _prompt(self, messages: list[Message], tools: Tools) -> str:
        try:
            return self._reader.template.render(messages, tools, generation_prompt=True)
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

    def _prompted_length(self, prompt_end: str, finished: str, turn: _Turn) -> int:
        """How much of the finished turn the end of the prompt takes the place of."""
        tags, written, lead = self._reader.tags, finished[turn.start :], finished[turn.start : turn.first]
        if continues(written, prompt_end):
            return len(prompt_end)
        in_prompt, in_lead = tags.shared(prompt_end, lead)
        added = prompt_end[in_prompt:]
        if closer := closing_tag(added, tags):
            # The prompt ends the reasoning, so the turn must have none.
            fits = not turn.has_reasoning and not observe(contains, written[in_lead:], closer)
        else:
            fits = not lead[in_lead:].strip() and not leaves_block_open(added, tags)
        if not fits:
            raise _no_match(turn.index, prompt_end, written[: len(lead) + 20])
        return in_lead + shared_space(lead[in_lead:], added)

    def _block_notes(self, reply: Message, finished: str, turn: _Turn, start: int) -> set[str]:
        """Notes on a reasoning block that stands before a reply's content and holds nothing of the data."""
        if turn.content_end is None or "reasoning_content" in reply:
            return set()
        if split_inline(reply):
            is_doubled = finished.count(THINK_END, turn.start) > reply["content"].count(THINK_END)
            return {SECOND_BLOCK} if is_doubled else set()
        if THINK_END in reply["content"]:
            return set()
        return {EMPTY_BLOCK} if closing_tag(finished[start : turn.first], self._reader.tags) else set()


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


def _no_match(index: int, prompt_end: str, turn: str) -> NoMatchError:
    return NoMatchError(
        f"Message {index + 1} cannot follow its inference prompt: the prompt ends in {show(prompt_end[-50:])}, but "
        f"the template writes the finished turn as {show(turn[-50:])}. Usually one of the two has reasoning and the "
        "other has none. If the template has the switch, set data.chat_template_kwargs={enable_thinking: false} for "
        "replies without reasoning, and true for replies with it. Otherwise set data.chat_template to one that keeps "
        "a reply's reasoning, such as chatml."
    )
