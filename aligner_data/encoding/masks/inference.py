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

from aligner_data.encoding.masks.anchors import CONTENT, REASONING, Anchor, Anchored, find_anchors, no_mask
from aligner_data.encoding.masks.chats import ChatReader
from aligner_data.encoding.masks.omissions import Omissions
from aligner_data.encoding.masks.spans import marked_spans, shared_space
from aligner_data.encoding.passage import Span
from aligner_data.encoding.templates.habits import SWITCH, THINK_END, THINK_START, split_inline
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


class _Turn:
    """Where the last message lies in a rendered conversation."""

    def __init__(self, found: Anchored) -> None:
        self.index = index = len(found.chat.messages) - 1
        own = [offset for anchor, offset in found.offsets.items() if anchor.message == index]
        if not own:
            raise no_mask(f"message {index + 1} is an empty reply that leaves no trace in the text")
        # The first and the last offset that are known to belong to the message.
        self.first, self.last = min([own[0], *(start for start, _ in found.content_span(index))]), own[-1]
        earlier = [anchor for anchor, at in found.offsets.items() if 0 <= anchor.message < index and at <= self.first]
        self.previous: Anchor | None = earlier[-1] if earlier else None  # the last anchor of an earlier message
        self.start = found.offsets[earlier[-1]] if earlier else 0
        self.content: str = found.chat.messages[index]["content"]
        self.content_end = found.offsets.get(Anchor(CONTENT, index))
        self.has_reasoning = Anchor(REASONING, index) in found.offsets
        self.lead = found.text[self.start : self.first]


class InferenceMatcher:
    """Renders replies as a model would have written them. The rules of version 2 apply if it `acts`."""

    def __init__(self, reader: ChatReader, *, acts: bool, is_users_switch: bool) -> None:
        self.reader, self._acts, self._is_users_switch = reader, acts, is_users_switch

    def reply(self, messages: list[Message], tools: Tools) -> MatchedReply:
        """The last of `messages`, after its prompt. Raises `NoMatchError`, or another `BadRow`."""
        reader = self.reader
        reader.check_ends()
        found = reader.read(messages, tools)
        messages, finished = found.chat.messages, found.text
        prompt = self._prompt(messages[:-1], tools)
        if self._acts and (header := reader.style.missing_header) and continues(finished, prompt + header):
            prompt += header  # The template ignores add_generation_prompt, and a header is not the model's to write.
        # The finished conversation may have another history than the prompt, and it is the prompt's that is trained.
        goes_on = continues(finished, prompt)
        history = found if goes_on else find_anchors(reader.template, messages[:-1], tools, prompt, True)
        earlier = Omissions(history).notes()
        notes = earlier[-1] if goes_on else Omissions(found).of_message(len(messages) - 1)
        turn = _Turn(found)
        if self._acts and (cut_short := _start_if_cut_short(prompt, finished, turn)):
            start = cut_short
        else:
            start = len(prompt) if goes_on else turn.start + self._prompted_length(history, finished, turn)
            if self._acts and not turn.has_reasoning:
                start = self._after_empty_block(prompt, finished, start, turn, notes)

        stop = reader.missing_stop(messages, tools, finished)
        end = len(finished + stop) if stop else turn.last + len(reader.style.without_trailer(finished[turn.last :]))
        if end <= start:
            raise self._no_match(prompt, finished, turn)
        spans = [(start, end)]
        if reader.template.has_markers:
            spans = _within(marked_spans(found)[turn.index], finished, start, end)
        shift = len(prompt) - start
        return MatchedReply(
            index=turn.index,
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

    def _prompted_length(self, prompt: Anchored, finished: str, turn: _Turn) -> int:
        """How much of the finished turn the end of the prompt takes the place of."""
        tags, written, prompt_end = self.reader.tags, finished[turn.start :], prompt.after(turn.previous)
        if prompt_end is None:
            raise no_mask(f"the prompt for message {turn.index + 1} lacks what the finished turn follows")
        if continues(written, prompt_end):
            return len(prompt_end)
        in_prompt, in_lead = tags.shared(prompt_end, turn.lead)
        added = prompt_end[in_prompt:]
        if closer := tags.closing(added):
            # The prompt ends the reasoning, so the turn must have none.
            fits = not turn.has_reasoning and not observe(contains, written[in_lead:], closer)
        else:
            only_closes = self._acts and THINK_START not in turn.content and split_inline(turn.content) is not None
            fits = not turn.lead[in_lead:].strip() and (only_closes or not tags.leaves_block_open(added))
        if not fits:
            raise self._no_match(prompt_end, finished, turn)
        return in_lead + shared_space(turn.lead[in_lead:], added)

    def _after_empty_block(self, prompt: str, finished: str, start: int, turn: _Turn, notes: set[str]) -> int:
        """Where a reply starts, if the template adds an empty block that neither the prompt nor the data has."""
        tags, has_block = self.reader.tags, split_inline(turn.content) is not None
        if not self._is_users_switch:
            start += tags.empty_block_length(finished[start : turn.first])
        if has_block and (prompt + finished[start : turn.first]).rstrip().endswith(THINK_END):
            raise self._no_match(prompt, finished, turn)
        if not has_block and turn.content_end is not None and tags.closing(finished[start : turn.first]):
            notes.add(EMPTY_BLOCK)
        return start

    def _no_match(self, prompt: str, finished: str, turn: _Turn) -> NoMatchError:
        fix = "Set data.chat_template to one that takes replies with and without reasoning, such as chatml."
        if not self._acts and SWITCH in self.reader.template.names:
            fix = "Set enable_thinking in data.chat_template_kwargs to fit the replies."
        elif self._is_users_switch:
            fix = "Remove enable_thinking from the template's arguments, so that it is chosen for each reply."
        return NoMatchError(
            f"Message {turn.index + 1} cannot follow its inference prompt: the prompt ends in {show(prompt[-50:])}, "
            f"but the template writes the finished turn as {show(finished[turn.start : turn.first + 20][-50:])}. "
            f"Usually one of the two has reasoning and the other has none. {fix}"
        )


def _start_if_cut_short(prompt: str, finished: str, turn: _Turn) -> int | None:
    """Where a reply starts that never closes its block, as a rejected one may. It gets no block of the template's."""
    if turn.has_reasoning or THINK_END in turn.content or not finished.startswith(THINK_START, turn.first):
        return None
    if prompt.rstrip().endswith(THINK_START):
        return len(finished) - len(finished[turn.first :].removeprefix(THINK_START).lstrip())
    return turn.first if THINK_START in turn.lead and not prompt.rstrip().endswith(THINK_END) else None


def _within(marked: list[Span], finished: str, start: int, end: int) -> list[Span]:
    """What generation markers cover of a reply, with the white space that leads up to them and an appended stop."""
    spans = [(max(left, start), min(right, end)) for left, right in marked]
    if spans and not finished[start : spans[0][0]].strip():
        spans[0] = (start, spans[0][1])
    if spans and end > len(finished):
        spans[-1] = (spans[-1][0], end)
    return spans
