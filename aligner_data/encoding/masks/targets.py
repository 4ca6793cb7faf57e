"""Decide which text of a chat or a plain example carries loss."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from aligner_data.encoding.masks.conversation import Conversation, MaskSettings
from aligner_data.encoding.masks.messages import MessageRules
from aligner_data.encoding.masks.rendering import ChatRenderer
from aligner_data.encoding.passage import Passage
from aligner_data.encoding.templates.habits import SWITCH, for_its_content
from aligner_data.encoding.templates.tags import TurnStyle
from aligner_data.encoding.templates.template import OWN_VARIABLES, ChatTemplate, TemplateChoice
from aligner_data.encoding.tokenizers.quoting import ControlTokens
from aligner_data.encoding.tokenizers.vocabulary import Vocabulary
from aligner_data.errors import BadRow, ConfigError, Dropped, show
from aligner_data.reading.records.example import Chat, Plain

FOR_A_SAVED_RUN = "For a saved run, set data.rules_version=1."
BLANK_REPLY = "a blank reply carries no loss"
Render = Callable[[Conversation], list[Passage]]


class Renderers:
    """The renderer of each conversation, which depends on whether it has tools and on its own variables."""

    def __init__(
        self,
        templates: TemplateChoice,
        vocabulary: Vocabulary,
        settings: MaskSettings,
        template_class: type[ChatTemplate] = ChatTemplate,
    ) -> None:
        self._templates, self._settings, self._template_class = templates, settings, template_class
        self._added_tokens = [token["content"] for token in vocabulary.added_tokens]
        self._template = lru_cache(maxsize=2)(self._new_template)
        self._renderer = lru_cache(maxsize=64)(self._new_renderer)

    def of(self, has_tools: bool = False, variables: dict[str, Any] | None = None) -> ChatRenderer:
        """Raises `ConfigError` if there is no template that can be compiled."""
        text = self._templates.text_for_tools if has_tools else self._templates.text
        return self._renderer(text, json.dumps(variables, default=str) if variables else "{}")

    def passages(self, conversation: Conversation) -> list[Passage]:
        """The text of each sample that a conversation gives. This is the slow path, which defines the result."""
        return self.of(bool(conversation.tools), conversation.variables).passages(conversation)

    def _new_template(self, text: str) -> ChatTemplate:
        template = self._template_class(text, self._templates.variables)
        return for_its_content(template) if self._settings.acts else template

    def _new_renderer(self, text: str | None, row_variables: str) -> ChatRenderer:
        if text is None:
            raise ConfigError(
                "The data holds conversations, but the tokenizer has no chat template. "
                "Set data.chat_template=chatml, or to the path of a Jinja file."
            )
        template = self._template(text).with_variables(json.loads(row_variables))
        return ChatRenderer(template, self._added_tokens, self._settings)


class Targets:
    """Turns the sides of an example into passages, as the settings say."""

    def __init__(
        self,
        renderers: Renderers,
        vocabulary: Vocabulary,
        settings: MaskSettings,
        *,
        stop_ids: Sequence[int],
        keep_special_tokens: Iterable[str] | None,
        reserved_tokens: Iterable[str] = (),
    ) -> None:
        self._renderers, self._vocabulary, self._settings = renderers, vocabulary, settings
        self._added = {token["content"]: token for token in vocabulary.added_tokens}
        self._model_stops = {name for name, token in self._added.items() if token["id"] in stop_ids}
        self._model_stops |= {vocabulary.eos_text} if vocabulary.eos_text else set()
        self._reserved_tokens = frozenset(reserved_tokens)
        self._kept_tokens = frozenset(keep_special_tokens or ())
        self._keeps_harmless_tokens = keep_special_tokens is None and settings.acts
        if unknown := self._kept_tokens - self._added.keys():
            raise ConfigError(
                f"data.keep_special_tokens has {show(min(unknown))}, which is not one of the tokenizer's special or "
                "added tokens. Check its spelling, or add it with the tokenizer's add_special_tokens and save it."
            )

    def of_plain(self, plain: Plain) -> Passage:
        """Prompt and completion as one text."""
        has_targets = self._settings.rules.has_targets
        if has_targets and self._vocabulary.eos_id is None and self._settings.acts:
            raise ConfigError(
                "The tokenizer has no EOS token to end a text with, so the model would never learn to stop. "
                f"Name one in data.tokenizer_kwargs.eos_token. {FOR_A_SAVED_RUN}"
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
        try:
            read = [self.conversation(chat) for chat in chats]
            if len(read) > 1:
                self._share_switch([conversation for conversation, _, _ in read])
            for conversation, notes, quoted in read:
                own = render(self._disguised(conversation) if quoted else conversation)
                if notes := notes + self._stop_notes:
                    for passage in own:
                        passage.has_quotes, passage.notes = quoted, passage.notes + notes
                passages += own
        except BadRow as refusal:
            raise BadRow(f"{refusal} {FOR_A_SAVED_RUN}") if self._settings.acts else refusal from refusal.__cause__
        return passages

    def conversation(self, chat: Chat) -> tuple[Conversation, tuple[str, ...], bool]:
        """The chat as the template gets it, the notes on it, and whether it quotes a control token."""
        settings, tools, variables = self._settings, chat.tools or None, chat.template_kwargs
        if chat.asks_loss_on_prompt and settings.train_on != "all":
            raise BadRow(
                "A flag asks for loss on a message that is no reply, which only data.train_on=all gives. Set that, "
                "or remove the flag."
            )
        messages, notes, quoted = chat.messages, [], []
        roles = [message["role"] for message in messages]
        if "developer" in roles and not self._renderers.of(bool(tools), variables).habits.names_developer:
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        if self._message_rules.may_apply([messages, tools, variables]):
            if settings.acts:
                habits, closed = self._renderers.of(bool(tools), variables).habits, len(messages) - chat.ends_open
                rewritten = [self._message_rules.rewritten(each, habits) for each in messages[:closed]]
                messages = rewritten + messages[closed:]
                self._message_rules.refuse_forged_turns([messages, tools, variables])
            quoted = self.control_tokens.found_in([messages, tools, variables])
            notes += [f"the control token {token} inside a message is spelled as text" for token in quoted]
        if variables:
            notes += [f"a row's chat_template_kwargs cannot set {name}" for name in OWN_VARIABLES if name in variables]
        conversation = Conversation(messages, tools, variables, (), chat.weightless, None, chat.ends_open)
        if chat.untrained_ranges:
            conversation.ranges = {n: (self._written(chat, n), ranges) for n, ranges in chat.untrained_ranges.items()}
        if settings.rules.has_targets:
            notes += self._choose_replies(conversation, roles, chat.untrained)
        return conversation, tuple(notes), bool(quoted)

    def _written(self, chat: Chat, index: int) -> str:
        content, is_reply = chat.messages[index]["content"], chat.messages[index]["role"] == "assistant"
        return self._message_rules.without_stop(content) if is_reply and self._settings.acts else content

    def _choose_replies(self, conversation: Conversation, roles: list[str], untrained: frozenset[int]) -> list[str]:
        """Set the replies that carry loss, and give the notes on them."""
        replies = [index for index, role in enumerate(roles) if role == "assistant"]
        if self._settings.train_on == "last_assistant":
            replies = replies[-1:]
        if untrained:
            replies = [index for index in replies if index not in untrained]
        messages = conversation.messages
        blanks = [n for n in replies if not messages[n]["content"].strip() and Chat(messages).is_blank_at([n])]
        if blanks and blanks == replies:
            raise Dropped("nothing_to_learn")
        if not blanks or not self._settings.acts:
            conversation.trained = tuple(replies)
            return []
        conversation.weightless = conversation.weightless.union(blanks)
        conversation.trained = tuple(index for index in replies if index not in conversation.weightless)
        return [BLANK_REPLY]

    def _share_switch(self, sides: list[Conversation]) -> None:
        """The sides of a pair answer one prompt, so thinking is on for both if it is for one."""
        renderer = self._renderers.of(bool(sides[0].tools), sides[0].variables)
        if len({renderer.switch_for(side.messages[index]) for side in sides for index in side.trained}) > 1:
            for side in sides:
                side.variables = (side.variables or {}) | {SWITCH: True}

    def _disguised(self, conversation: Conversation) -> Conversation:
        disguise, ranges = self.control_tokens.disguise, conversation.ranges
        messages, tools, variables = disguise([conversation.messages, conversation.tools, conversation.variables])
        ranges = ranges and {index: (disguise(content), spans) for index, (content, spans) in ranges.items()}
        return replace(conversation, messages=messages, tools=tools, variables=variables, ranges=ranges)

    @cached_property
    def _style(self) -> TurnStyle | None:
        # A template that is broken says so on the first chat, and must not stop a source that has none.
        with suppress(BadRow, ConfigError):
            return self._renderers.of().reader.style
        return None

    @cached_property
    def control_tokens(self) -> ControlTokens:
        """The special tokens that steer a conversation, and the added tokens with which the template passes the turn.

        Other added tokens stay tokens inside a message, since replies are written with `<think>` and `<tool_call>`.
        """
        special = {name for name, token in self._added.items() if token["special"]}
        if self._keeps_harmless_tokens:
            with suppress(ConfigError):
                written = "\0".join(self._renderers.of(has_tools).habits.own_text for has_tools in (False, True))
                steering = self._model_stops | self._vocabulary.named_tokens
                special = {name for name in special if name in steering or name in written}
        turn_tags = self._added.keys() & (self._style.turn_tags if self._style else ())
        return ControlTokens((special | turn_tags) - self._kept_tokens | (self._added.keys() & self._reserved_tokens))

    @cached_property
    def stop_token(self) -> str | None:
        """The token in which the template ends a last reply, if it is one."""
        close = self._style.close if self._style else ""
        return max((name for name in self._added if name.strip() and close.endswith(name)), key=len, default=None)

    @cached_property
    def _message_rules(self) -> MessageRules:
        tags, close = (self._style.turn_tags, self._style.close) if self._style else ((), "")
        bare = {tag for tag in tags if re.fullmatch(r"<\|.+\|>", tag) and tag not in self._added}
        stops = self._model_stops | {tag for tag in (*bare, self.stop_token) if tag and close.endswith(tag)}
        return MessageRules(self.control_tokens, {stop for stop in stops - self._kept_tokens if stop.strip()}, bare)

    @cached_property
    def _stop_notes(self) -> tuple[str, ...]:
        """A warning if generation would not stop where replies are trained to."""
        style = self._style
        if not style or style.doubt or not self._settings.rules.has_targets:
            return ()
        ending = style.close + (style.trailer if self._settings.train_on == "all" else "")
        if any(stop in ending for stop in self._model_stops):
            return ()
        if not self.stop_token:
            return (
                f"no single token stops a reply: replies are trained to end in {show(style.close)}, which the "
                "tokenizer spells as text, and never in its EOS. Generation needs that text as a stop string, unless "
                "you add it to the tokenizer as its EOS token or use a template that ends a reply with EOS",
            )
        return (
            f"replies are trained to end in the stop token {self.stop_token}, at which neither the tokenizer nor the "
            "model's generation config stops. Add it to eos_token_id in the generation config, as export does",
        )
