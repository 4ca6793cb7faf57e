"""Apply the rules for what a message says, and decide which replies of a chat carry loss."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import orjson

from aligner_data.encoding.masks.conversation import Conversation, MaskSettings, Render
from aligner_data.encoding.masks.inference import NoMatchError
from aligner_data.encoding.masks.rendering import ChatRenderer, Renderers
from aligner_data.encoding.masks.tokens import TurnTokens
from aligner_data.encoding.passage import Passage
from aligner_data.encoding.templates.habits import (
    RESULT_END,
    RESULT_START,
    SWITCH,
    THINK_END,
    THINK_START,
    Habits,
    split_inline,
)
from aligner_data.encoding.templates.template import OWN_VARIABLES, Message
from aligner_data.encoding.tokenizers.vocabulary import Vocabulary
from aligner_data.errors import FOR_SAVED_RUNS, BadRow, ConfigError, Dropped
from aligner_data.reading.records.example import Chat, Plain

BLANK_REPLY = "a blank reply carries no loss"
UNPROMPTED_REPLY = "a reply that opens the conversation has no prompt, and carries no loss"
_MIXED_PAIR = (
    "One side of the pair has reasoning and the other has none, and the chat template cannot write both after one "
    "prompt. Set data.chat_template to one that can, such as chatml."
)


class Targets:
    """Turns the sides of an example into passages, as the settings say."""

    def __init__(self, renderers: Renderers, vocabulary: Vocabulary, settings: MaskSettings) -> None:
        self._renderers, self._vocabulary, self._settings = renderers, vocabulary, settings
        self.tokens = tokens = TurnTokens(renderers, vocabulary, settings)
        needles = [THINK_START, THINK_END, RESULT_START, *tokens.stops]
        needles += [*tokens.bare.disguises, *tokens.control.disguises]
        spellings = sorted({orjson.dumps(needle)[1:-1] for needle in needles})
        self._search = re.compile(b"|".join(map(re.escape, spellings))).search
        self._initials = bytes({spelling[0] for spelling in spellings})

    def of_plain(self, plain: Plain) -> Passage:
        """Prompt and completion as one text."""
        has_targets = self._settings.rules.has_targets
        if has_targets and self._vocabulary.eos_id is None and self._settings.acts:
            raise ConfigError(
                "The tokenizer has no EOS token to end a text with, so the model would never learn to stop. "
                f"Name one in data.tokenizer_kwargs.eos_token. {FOR_SAVED_RUNS}"
            )
        text = plain.prompt + plain.completion
        start = 0 if self._settings.train_on == "all" else len(plain.prompt)
        end = len(text.rstrip()) if self.ends_in_eos(plain) else len(text)
        return Passage(text, [(start, end)] if start < end and has_targets else [])

    def ends_in_eos(self, plain: Plain) -> bool:
        """Whether the completion closes itself, white space aside."""
        eos = self._vocabulary.eos_text
        return eos is not None and plain.completion.rstrip().endswith(eos)

    def of_chats(self, chats: Sequence[Chat], render: Render) -> list[Passage]:
        """The passage of each side or, for a chat that is split, of each part.

        Raises `Dropped` if a side would only teach the model to stop at once, and `BadRow` if the template fails it.
        """
        passages: list[Passage] = []
        is_mixed = False
        try:
            sides = [self._disguised(side) if side.has_quotes else side for side in map(self.conversation, chats)]
            is_mixed = len(sides) > 1 and self._share_switch(sides)
            for side in sides:
                own = render(side)
                if side.notes:  # which a side with quotes always has
                    for passage in own:
                        passage.has_quotes, passage.notes = side.has_quotes, passage.notes + side.notes
                passages += own
        except BadRow as refusal:
            problem = _MIXED_PAIR if is_mixed and isinstance(refusal, NoMatchError) else refusal
            raise BadRow(f"{problem} {FOR_SAVED_RUNS}") if self._settings.acts else refusal from refusal.__cause__
        return passages

    def conversation(self, chat: Chat) -> Conversation:
        """The chat as the template gets it."""
        settings, messages, tools, variables = self._settings, chat.messages, chat.tools or None, chat.template_kwargs
        if chat.asks_loss_on_prompt and settings.train_on != "all":
            raise BadRow(
                "A flag asks for loss on a message that is no reply, which only data.train_on=all gives. Set that, "
                "or remove the flag."
            )
        side = Conversation(messages, tools, variables, (), chat.weightless, None, chat.ends_open)
        replies = []
        for index, message in enumerate(messages):
            if (role := message["role"]) == "assistant":
                replies.append(index)
            elif role == "developer" and not self._renderer(side).habits.names_developer:
                side.messages = [*side.messages[:index], message | {"role": "system"}, *messages[index + 1 :]]
        if self.has_markup((messages, tools, variables)):
            self._read_markup(side)
        if variables:
            side.notes += tuple(f"a row's chat_template_kwargs cannot set {n}" for n in OWN_VARIABLES if n in variables)
        if chat.untrained_ranges:
            side.ranges = {n: (self._without_stop(messages[n]), own) for n, own in chat.untrained_ranges.items()}
        if settings.rules.has_targets:
            self._train(side, replies[-1:] if settings.train_on == "last_assistant" else replies, chat.untrained)
        side.notes += self.tokens.notes
        return side

    def has_markup(self, row: Any) -> bool:
        """False for nearly every row. Searching its JSON is many times quicker than walking through it."""
        try:
            text = orjson.dumps(row)
        except TypeError:
            return True
        return any(map(text.__contains__, self._initials)) and self._search(text) is not None

    def _read_markup(self, side: Conversation) -> None:
        """Rewrite what the messages spell with tags and tokens, and note the control tokens that are left."""
        if self._settings.acts:
            habits, closed = self._renderer(side).habits, len(side.messages) - side.ends_open
            side.messages = [self._rewritten(each, habits) for each in side.messages[:closed]] + side.messages[closed:]
        row = [side.messages, side.tools, side.variables]
        if self._settings.acts and (forged := self.tokens.bare.found_in(row)):
            raise BadRow(
                f"The row holds {forged[0]}, with which the chat template passes the turn. The tokenizer has no token "
                "for it, so it would read as a real turn. Add the template's markers to the tokenizer as special "
                f"tokens ({', '.join(sorted(self.tokens.bare.disguises))}), or remove it from the row."
            )
        for token in self.tokens.control.found_in(row):
            side.has_quotes = True
            side.notes += (f"the control token {token} inside a message is spelled as text",)

    def _rewritten(self, message: Message, habits: Habits) -> Message:
        """The message without what the template would write a second time, and with its reasoning in the field."""
        if message["role"] == "assistant":
            return _with_reasoning_apart(message | {"content": self._without_stop(message)}, habits)
        result = message["content"].strip()
        is_wrapped = message["role"] == "tool" and result.startswith(RESULT_START) and result.endswith(RESULT_END)
        if is_wrapped and habits.wraps_results:
            inner = result.removeprefix(RESULT_START).removesuffix(RESULT_END)
            # On a line of its own, a result keeps its indentation.
            return message | {"content": inner.strip("\n") if inner.startswith("\n") else inner.strip()}
        return message

    def _without_stop(self, message: Message) -> str:
        """A message's content. A reply loses the stop tokens at its end, since the template closes the turn itself."""
        content: str = message["content"]
        stops = self.tokens.stops if message["role"] == "assistant" and self._settings.acts else ()
        while (stripped := content.rstrip()).endswith(stops):
            content = stripped.removesuffix(next(stop for stop in stops if stripped.endswith(stop)))
        return content

    def _train(self, side: Conversation, replies: list[int], untrained: frozenset[int]) -> None:
        """Put loss on these replies, less those that are untrained, blank or without a prompt."""
        if untrained:
            replies = [index for index in replies if index not in untrained]
        messages = side.messages
        if blanks := [n for n in replies if not messages[n]["content"].strip() and Chat(messages).is_blank_at([n])]:
            if blanks == replies:
                raise Dropped("nothing_to_learn")
            if self._settings.acts:
                side.weightless, side.notes = side.weightless.union(blanks), (*side.notes, BLANK_REPLY)
                replies = [index for index in replies if index not in side.weightless]
        if replies and self._settings.match_inference and self._settings.acts and self._is_unprompted(side, replies[0]):
            replies, side.notes = replies[1:], (*side.notes, UNPROMPTED_REPLY)
        side.trained = tuple(replies)

    def _is_unprompted(self, side: Conversation, index: int) -> bool:
        """Whether a reply greets the user, under a template that cannot prompt for that."""
        messages = side.messages
        if index > 1 or 0 < index == len(messages) - 1 or messages[0]["role"] == "user":
            return False
        return not self._renderer(side).can_open(index, "reasoning_content" in messages[index])

    def _renderer(self, side: Conversation) -> ChatRenderer:
        return self._renderers.of(bool(side.tools), side.variables)

    def _share_switch(self, sides: list[Conversation]) -> bool:
        """The sides of a pair answer one prompt, so thinking is on for both if it is for one. True if they differed."""
        renderer = self._renderer(sides[0])
        if len({renderer.switch_for(side.messages[index]) for side in sides for index in side.trained}) < 2:
            return False
        for side in sides:
            side.variables = (side.variables or {}) | {SWITCH: True}
        return True

    def _disguised(self, side: Conversation) -> Conversation:
        disguise = self.tokens.control.disguise
        messages, tools, variables = disguise([side.messages, side.tools, side.variables])
        ranges = side.ranges and {index: (disguise(content), own) for index, (content, own) in side.ranges.items()}
        return replace(side, messages=messages, tools=tools, variables=variables, ranges=ranges)


def _with_reasoning_apart(reply: Message, habits: Habits) -> Message:
    if THINK_END not in reply["content"]:
        return reply
    reasoning, answer = split_inline(reply["content"]) or ("", reply["content"])
    if not habits.has_place_for_reasoning(reply):
        # An empty block says that thinking is off, and a template with the switch has its own way to say so.
        return reply | {"content": answer} if habits.has_switch and not reasoning else reply
    if in_field := reply.get("reasoning_content", "").strip():
        return reply | {"content": answer} if reasoning in ("", in_field) else reply
    # Even an empty field keeps a template from cutting the answer at a closing tag that it quotes.
    field = {"reasoning_content": reasoning} if reasoning or THINK_END in answer else {}
    return reply | {"content": answer} | field
