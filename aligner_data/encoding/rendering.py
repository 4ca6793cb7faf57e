"""A conversation to the text that is trained on, under one template with one set of variables."""

from itertools import groupby

from aligner_data.encoding.passage import Passage, Span
from aligner_data.encoding.rules import EncodingRules
from aligner_data.encoding.templates.anchors import no_mask
from aligner_data.encoding.templates.chats import ChatReader
from aligner_data.encoding.templates.spans import Turns
from aligner_data.encoding.templates.template import ChatTemplate
from aligner_data.encoding.tokenizers.vocabulary import Vocabulary
from aligner_data.records.example import Chat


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
        self.reader = ChatReader(template, [token["content"] for token in vocabulary.added_tokens])

    def passages(self, chat: Chat, trained: list[int]) -> list[Passage]:
        """The text of each sample that `chat` gives, in which the replies at `trained` carry loss."""
        if not self._rules.has_targets:
            text, notes = self.reader.text(chat.messages, chat.tools, generation_prompt=self._rules.prompt_only)
            return [Passage(text, [], notes=notes)]
        turns = self.reader.read(chat.messages, chat.tools)
        spans = _all_but(chat.weightless, turns) if self._trains_all else _replies(trained, turns)
        return [Passage(turns.text, [span for span in spans if span[0] < span[1]], notes=turns.notes)]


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
