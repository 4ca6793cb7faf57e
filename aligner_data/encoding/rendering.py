"""A conversation to the text that is trained on, under one template with one set of variables."""

from functools import cached_property
from itertools import groupby

from aligner_data.encoding.passage import Passage, Span
from aligner_data.encoding.rules import EncodingRules
from aligner_data.encoding.templates.anchors import no_mask
from aligner_data.encoding.templates.chats import ChatReader
from aligner_data.encoding.templates.inference import InferenceMatcher
from aligner_data.encoding.templates.mismatch import MismatchFinder
from aligner_data.encoding.templates.ranges import find_ranges, without
from aligner_data.encoding.templates.spans import Turns
from aligner_data.encoding.templates.template import ChatTemplate
from aligner_data.encoding.tokenizers.vocabulary import Vocabulary
from aligner_data.errors import BadRow, Dropped, show
from aligner_data.reading.records.example import Chat


class ChatRenderer:
    """Renders conversations, and says which spans of them carry loss."""

    def __init__(
        self,
        template: ChatTemplate,
        vocabulary: Vocabulary,
        *,
        rules: EncodingRules,
        trains_all: bool,
        match_inference: bool,
    ) -> None:
        self._rules, self._trains_all, self._match_inference = rules, trains_all, match_inference
        self._added_tokens = [token["content"] for token in vocabulary.added_tokens]
        self._eos_text = vocabulary.eos_text
        self.reader = ChatReader(template, self._added_tokens)
        self._matcher = InferenceMatcher(self.reader)
        self._mismatches = MismatchFinder(self.reader, self._matcher, can_split=rules.can_split)

    def passages(self, chat: Chat, trained: list[int]) -> list[Passage]:
        """The text of each sample that `chat` gives, in which the replies at `trained` carry loss."""
        if not self._rules.has_targets:
            text, notes = self.reader.text(chat.messages, chat.tools, generation_prompt=self._rules.prompt_only)
            return [Passage(text, [], notes=notes)]
        return self._as_at_inference(chat, trained) if self._match_inference else [self._whole(chat, trained)]

    def _whole(self, chat: Chat, trained: list[int]) -> Passage:
        turns = self.reader.read(chat.messages, chat.tools)
        notes = {*turns.notes}
        if self._trains_all:
            spans = _all_but(chat.weightless, turns)
        else:
            spans = _replies(trained, turns)
            if trained:
                notes |= self._mismatches.notes(chat.messages, trained, has_tools=bool(chat.tools))
        holes = [
            hole
            for index in chat.untrained_ranges or ()
            if self._trains_all or index in trained
            for hole in _holes(chat, index, turns.text, turns.spans[index], turns.content_ends.get(index))
        ]
        return self._passage(turns.text, without(spans, holes), notes)

    def _as_at_inference(self, chat: Chat, trained: list[int]) -> list[Passage]:
        if not trained:
            raise Dropped("nothing_to_learn")
        samples = self._matcher.samples(chat.messages, chat.tools, trained)
        if len(samples) > 1 and not self._rules.can_split:
            raise BadRow(
                f"The chat template rewrites message {samples[0][1][-1].index + 1} when more messages follow, so the "
                f"replies cannot all match inference in one sequence, and task={self._rules.task} cannot split a row. "
                "Set data.train_on=last_assistant."
            )
        passages = []
        for text, replies in samples:
            spans = [span for reply in replies for span in reply.spans]
            holes = [hole for one in replies for hole in _holes(chat, one.index, text, one.spans, one.content_end)]
            notes = {note for reply in replies for note in reply.omission_notes | reply.block_notes}
            passages.append(self._passage(text, without(spans, holes), notes))
        return passages

    def _passage(self, text: str, spans: list[Span], notes: set[str]) -> Passage:
        return Passage(text, spans, notes=(*sorted(notes), *self._stop_notes))

    @cached_property
    def _stop_notes(self) -> tuple[str, ...]:
        """A note if generation that waits for the tokenizer's EOS would not stop where replies are trained to."""
        try:
            style = self.reader.style
        except BadRow:  # A template with generation markers need not render the probes.
            return ()
        close, eos = style.close, self._eos_text
        if style.doubt or (eos and eos in close + (style.trailer if self._trains_all else "")):
            return ()
        stop = max(
            (token for token in self._added_tokens if token.strip() and close.endswith(token)), key=len, default=""
        )
        if not stop:
            return (
                f"no single token stops a reply: replies are trained to end in {show(close)}, which the tokenizer "
                "spells as text, and never in its EOS. Generation needs that text as a stop string, unless you add "
                "it to the tokenizer as its EOS token or use a template that ends a reply with EOS",
            )
        return (
            f"replies are trained to end in the stop token {stop}, which is not the tokenizer's EOS ({eos or 'none'}). "
            f"Generation must stop at {stop}: check that it is among the eos_token_id of the generation config",
        )


def _holes(chat: Chat, index: int, text: str, own: list[Span], content_end: int | None) -> list[Span]:
    """Where the untrained ranges of message `index` lie in `text`. `own` are that message's spans."""
    ranges = (chat.untrained_ranges or {}).get(index)
    if not ranges or not own or content_end is None:
        return []
    content = chat.messages[index]["content"]
    return find_ranges(content, ranges, text, index=index, turn_start=own[0][0], content_end=content_end)


def _replies(trained: list[int], turns: Turns) -> list[Span]:
    spans = {span for index in trained for span in turns.spans[index]}
    # One block of generation markers may hold several replies.
    if sum(span in spans for own in turns.spans for span in own) > sum(len(turns.spans[index]) for index in trained):
        raise no_mask("the template's generation markers join a reply that carries loss to one that does not")
    return sorted(spans)


def _all_but(weightless: frozenset[int], turns: Turns) -> list[Span]:
    """The whole text, less each message of weight 0 and the template's text on both sides of it."""
    if any(not own for index, own in enumerate(turns.spans) if index in weightless):
        raise no_mask("a message that must carry no loss cannot be told from the text around it")
    placed = sorted((span, index in weightless) for index, own in enumerate(turns.spans) for span in own)
    placed = [((0, 0), False), *placed, ((len(turns.text), len(turns.text)), False)]
    runs = (list(run) for is_weightless, run in groupby(placed, key=lambda item: item[1]) if not is_weightless)
    return [(run[0][0][0], max(end for (_, end), _ in run)) for run in runs]
