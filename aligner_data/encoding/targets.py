"""Decide which text of a chat or a plain example carries loss."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from aligner_data.encoding.passage import Passage
from aligner_data.encoding.rendering import ChatRenderer
from aligner_data.encoding.rules import EncodingRules
from aligner_data.encoding.templates.quoting import ControlTokens
from aligner_data.encoding.templates.tags import TAG
from aligner_data.encoding.templates.template import OWN_VARIABLES, ChatTemplate, TemplateChoice
from aligner_data.encoding.tokenizers.loading import chatml_template
from aligner_data.encoding.tokenizers.vocabulary import Vocabulary
from aligner_data.errors import BadRow, ConfigError, Dropped, show
from aligner_data.reading.records.example import Chat, Plain

BLANK_REPLY = (
    "a blank reply carries loss, which teaches the model to stop without answering. "
    'Give that message "weight": 0, or remove it'
)
_BUILTIN_SIZE = 259  # the bytes, and three special tokens
_OPENING_TAG = re.compile(rf"\s*({TAG})")
NO_EOS = "no EOS appended, as the tokenizer has none"
UNTEMPLATED = (
    "a plain prompt gets no chat template although the tokenizer has one, so the model is trained in a format that "
    "it will not see in a chat. Set data.string_prompts=chat, unless it is meant to continue plain text"
)


class Targets:
    """Turns one side of an example into passages, as the task's rules and `train_on` say."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        templates: TemplateChoice,
        *,
        rules: EncodingRules,
        train_on: str,
        match_inference: bool = False,
        keep_special_tokens: Iterable[str] = (),
        compile_template: Callable[[str, dict[str, Any]], ChatTemplate] = ChatTemplate,
    ) -> None:
        self._vocabulary, self._templates, self._rules = vocabulary, templates, rules
        self._train_on = rules.train_on.get(train_on, train_on)
        self._match_inference, self._compile_template = match_inference, compile_template
        self._kept_tokens = _checked_tokens(keep_special_tokens, vocabulary)
        self._template = lru_cache(maxsize=2)(self._new_template)
        self._renderer = lru_cache(maxsize=64)(self._new_renderer)

    def of_plain(self, plain: Plain) -> Passage:
        """Prompt and completion as one text."""
        text = plain.prompt + plain.completion
        start = 0 if self._train_on == "all" else len(plain.prompt)
        end = len(text.rstrip()) if self.ends_in_eos(plain) else len(text)
        notes: tuple[str, ...] = () if self._rules.prompt_only or self._vocabulary.eos_id is not None else (NO_EOS,)
        if plain.prompt and self._is_chat_model and not self._is_templated(plain.prompt):
            notes += (UNTEMPLATED,)
        return Passage(text, [(start, end)] if start < end and self._rules.has_targets else [], notes=notes)

    def ends_in_eos(self, plain: Plain) -> bool:
        """Whether the completion closes itself, white space aside."""
        eos = self._vocabulary.eos_text
        return eos is not None and plain.completion.rstrip().endswith(eos)

    def of_chat(self, chat: Chat) -> list[Passage]:
        """The conversation, rendered: one passage, or under `match_inference` one for each sample that it needs.

        Raises `Dropped` if it would only teach the model to stop at once, and `BadRow` if the template fails it.
        """
        trained = self.trained_replies(chat) if self._rules.has_targets else []
        blanks = sum(chat.is_blank_at([index]) for index in trained)
        if trained and blanks == len(trained):
            raise Dropped("nothing_to_learn")
        notes = [BLANK_REPLY] if blanks else []
        messages, tools, variables = chat.messages, chat.tools or None, chat.template_kwargs
        if variables:
            notes += [f"a row's chat_template_kwargs cannot set {name}" for name in OWN_VARIABLES if name in variables]
        quoted = self.control_tokens.found_in([messages, tools, variables])
        if quoted:
            messages, tools, variables = self.control_tokens.disguise([messages, tools, variables])
            notes += map(_spelled_as_text, quoted)
        text = self._templates.text_for_tools if tools else self._templates.text
        renderer = self._renderer(text, json.dumps(variables, default=str) if variables else "{}")
        passages = renderer.passages(replace(chat, messages=messages, tools=tools), trained)
        for passage in passages:
            passage.has_quotes = bool(quoted)
            passage.notes += tuple(notes)
        return passages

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
        So do those of `keep_special_tokens`.
        """
        turn_tags: tuple[str, ...] = ()
        # A template that is broken says so on the first chat, and must not stop a source that has none.
        with suppress(BadRow, ConfigError):
            turn_tags = self._renderer(self._templates.text, "{}").reader.style.turn_tags
        added = self._vocabulary.added_tokens
        names = {token["content"] for token in added if token["special"] or token["content"] in turn_tags}
        return ControlTokens(names - self._kept_tokens)

    def _is_templated(self, prompt: str) -> bool:
        """Whether a plain prompt has had a template already, this tokenizer's or another."""
        return bool(_OPENING_TAG.match(prompt) or self.control_tokens.found_in(prompt))

    @cached_property
    def _is_chat_model(self) -> bool:
        # The builtin tokenizer has a template so that anything can be tried on it, but belongs to no chat model.
        templates = self._templates
        is_builtin = (
            templates.is_tokenizers_own
            and templates.text == chatml_template()
            and self._vocabulary.size == _BUILTIN_SIZE
        )
        return templates.text is not None and not is_builtin

    def _new_template(self, text: str) -> ChatTemplate:
        return self._compile_template(text, self._templates.variables)

    def _new_renderer(self, text: str | None, row_variables: str) -> ChatRenderer:
        if text is None:
            raise ConfigError(
                "The data holds conversations, but the tokenizer has no chat template. "
                "Set data.chat_template=chatml, or to the path of a Jinja file."
            )
        template = self._template(text)
        return ChatRenderer(
            template if row_variables == "{}" else template.with_variables(json.loads(row_variables)),
            self._vocabulary,
            rules=self._rules,
            trains_all=self._train_on == "all",
            match_inference=self._match_inference,
        )


def _spelled_as_text(token: str) -> str:
    return (
        f"the special token {token} stands inside a message, and is spelled as text so that it cannot forge a turn. "
        "If the model should read or write it as one token, add it to data.keep_special_tokens"
    )


def _checked_tokens(names: Iterable[str], vocabulary: Vocabulary) -> frozenset[str]:
    kept = frozenset(names)
    unknown = kept - {token["content"] for token in vocabulary.added_tokens}
    if unknown:
        raise ConfigError(
            f"data.keep_special_tokens has {show(min(unknown))}, which is not one of the tokenizer's special or added "
            "tokens. Check its spelling, or add it with the tokenizer's add_special_tokens and save the tokenizer."
        )
    return kept
