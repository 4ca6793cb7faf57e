"""Decide which text of a chat or a plain example carries loss."""

from contextlib import suppress
from functools import cached_property
from itertools import groupby

from aligner_data.encoding.passage import Passage, Span
from aligner_data.encoding.rules import EncodingRules
from aligner_data.encoding.templates.anchors import no_mask
from aligner_data.encoding.templates.chats import ChatReader
from aligner_data.encoding.templates.quoting import ControlTokens
from aligner_data.encoding.templates.spans import Turns
from aligner_data.encoding.templates.template import ChatTemplate, TemplateChoice
from aligner_data.encoding.tokenizers.vocabulary import Vocabulary
from aligner_data.errors import BadRow, ConfigError, Dropped
from aligner_data.records.example import Chat, Plain


class Targets:
    """Turns one side of an example into a passage, as the task's rules and `train_on` say."""

    def __init__(
        self, vocabulary: Vocabulary, templates: TemplateChoice, *, rules: EncodingRules, train_on: str
    ) -> None:
        self._vocabulary, self._templates = vocabulary, templates
        self._is_prompt = rules.prompt_only
        self._train_on = rules.train_on.get(train_on, train_on)
        self._readers: dict[str, ChatReader] = {}

    def of_plain(self, plain: Plain) -> Passage:
        """Prompt and completion as one text."""
        text = plain.prompt + plain.completion
        start = 0 if self._train_on == "all" else len(plain.prompt)
        end = len(text.rstrip()) if self.ends_in_eos(plain) else len(text)
        return Passage(text, [(start, end)] if start < end and not self._is_prompt else [])

    def ends_in_eos(self, plain: Plain) -> bool:
        """Whether the completion closes itself, white space aside."""
        eos = self._vocabulary.eos_text
        return eos is not None and plain.completion.rstrip().endswith(eos)

    def of_chat(self, chat: Chat) -> Passage:
        """The whole conversation, rendered. Raises `Dropped` if it would only teach the model to stop at once."""
        trained = self.trained_replies(chat)
        if trained and not self._is_prompt and chat.is_blank_at(trained):
            raise Dropped("nothing_to_learn")
        messages, tools = chat.messages, chat.tools or None
        reader = self._reader(self._templates.text_for_tools if tools else self._templates.text)
        has_quotes = self.control_tokens.occur_in(messages, tools)
        if has_quotes:
            messages, tools = self.control_tokens.disguise([messages, tools])
        turns = reader.read(messages, tools)
        spans = _all_but(chat.weightless, turns) if self._train_on == "all" else _replies(trained, turns)
        return Passage(turns.text, [span for span in spans if span[0] < span[1]], has_quotes, turns.notes)

    def trained_replies(self, chat: Chat) -> list[int]:
        """The indices of the replies that carry loss."""
        replies = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if self._train_on == "last_assistant":
            replies = replies[-1:]
        return [index for index in replies if index not in chat.untrained]

    @cached_property
    def control_tokens(self) -> ControlTokens:
        """The special tokens, and the added tokens with which the template passes the turn.

        Other added tokens stay tokens inside a message, since replies are written with `<think>` and `<tool_call>`.
        """
        turn_tags: tuple[str, ...] = ()
        # A template that is broken says so on the first chat, and must not stop a source that has none.
        with suppress(BadRow, ConfigError):
            turn_tags = self._reader(self._templates.text).style.turn_tags
        added = self._vocabulary.added_tokens
        return ControlTokens(token["content"] for token in added if token["special"] or token["content"] in turn_tags)

    def _reader(self, text: str | None) -> ChatReader:
        if text is None:
            raise ConfigError(
                "The data holds conversations, but the tokenizer has no chat template. "
                "Set data.chat_template=chatml, or to the path of a Jinja file."
            )
        if text not in self._readers:
            template = ChatTemplate(text, self._templates.variables)
            added_tokens = [token["content"] for token in self._vocabulary.added_tokens]
            self._readers[text] = ChatReader(template, added_tokens, generation_prompt=self._is_prompt)
        return self._readers[text]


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
