"""A conversation to the text that is trained on."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from itertools import groupby
from typing import Any

from aligner_data.compat.inline_reasoning import MatcherOfVersion1
from aligner_data.encoding.masks.anchors import CONTENT, Anchor, no_mask
from aligner_data.encoding.masks.chats import ChatReader
from aligner_data.encoding.masks.conversation import Conversation, MaskSettings
from aligner_data.encoding.masks.inference import InferenceMatcher, MatchedReply, NoMatchError
from aligner_data.encoding.masks.omissions import Omissions, refuse_losses
from aligner_data.encoding.masks.ranges import find_ranges, without
from aligner_data.encoding.passage import Passage, Span
from aligner_data.encoding.templates.habits import SWITCH, THINK_END, THINK_START, Habits, for_its_content, split_inline
from aligner_data.encoding.templates.tags import Tags
from aligner_data.encoding.templates.template import ChatTemplate, Message, TemplateChoice
from aligner_data.encoding.tokenizers.vocabulary import Vocabulary
from aligner_data.errors import BadRow, ConfigError, Dropped

# Each reply's prompt may have to be rendered whole, so the work grows with the square of a conversation's length.
MAX_PROMPT_MESSAGES = 250_000

Sample = tuple[str, list[MatchedReply]]


class Renderers:
    """The renderer of each conversation, which depends on whether it has tools and on its own variables."""

    def __init__(
        self,
        templates: TemplateChoice,
        vocabulary: Vocabulary,
        settings: MaskSettings,
        template_class: type[ChatTemplate] = ChatTemplate,
    ) -> None:
        @cache
        def compiled(text: str) -> ChatTemplate:
            template = template_class(text, templates.variables)
            return for_its_content(template) if settings.acts else template

        @lru_cache(maxsize=64)
        def renderer(text: str, variables: str) -> ChatRenderer:
            return ChatRenderer(compiled(text).with_variables(json.loads(variables)), tags, settings)

        tags = Tags(token["content"] for token in vocabulary.added_tokens)
        self._templates, self._renderer = templates, renderer

    def of(self, has_tools: bool = False, variables: dict[str, Any] | None = None) -> "ChatRenderer":
        """Raises `ConfigError` if there is no template that can be compiled."""
        text = self._templates.text_for_tools if has_tools else self._templates.text
        if text is None:
            raise ConfigError(
                "The data holds conversations, but the tokenizer has no chat template. "
                "Set data.chat_template=chatml, or to the path of a Jinja file."
            )
        return self._renderer(text, json.dumps(variables, default=str) if variables else "{}")

    def passages(self, conversation: Conversation) -> list[Passage]:
        """The text of each sample that a conversation gives. This is the slow path, which defines the result."""
        return self.of(bool(conversation.tools), conversation.variables).passages(conversation)


class ChatRenderer:
    """Renders conversations under one template with one set of variables, and says which spans carry loss."""

    def __init__(self, template: ChatTemplate, tags: Tags, settings: MaskSettings) -> None:
        self._settings, self.habits = settings, Habits(template)
        is_users_switch = self.habits.has_switch and template.variables.get(SWITCH) is not None
        self._chooses = settings.acts and self.habits.has_switch and not is_users_switch
        self._thinking_is_off = is_users_switch and not template.variables[SWITCH]
        templates = {None: template} | {switch: template.with_variables({SWITCH: switch}) for switch in (False, True)}
        acts = settings.acts and settings.rules.has_targets  # An open reply stays as `continue_final_message` has it.
        matcher = InferenceMatcher if settings.acts else MatcherOfVersion1
        self._matchers = {
            switch: matcher(ChatReader(each, tags), acts=acts, is_users_switch=is_users_switch)
            for switch, each in templates.items()
        }
        self.reader = self._matchers[None].reader
        self.can_open = cache(self._can_open)

    def switch_for(self, reply: Message) -> bool | None:
        """The value that `enable_thinking` gets for a reply, or None if it is not ours to choose."""
        if not self._chooses:
            return None
        if reply.get("reasoning_content", "").strip():
            return self.habits.has_place_for_reasoning(reply)
        if THINK_END in reply["content"]:
            return split_inline(reply["content"]) is not None
        return reply["content"].lstrip().startswith(THINK_START) and THINK_START in self.habits.own_text

    def matcher_for(self, reply: Message) -> InferenceMatcher:
        """The matcher whose template has the switch set for this reply."""
        return self._matchers[self.switch_for(reply)]

    def _can_open(self, system_messages: int, has_reasoning: bool) -> bool:
        """Whether the template can prompt for a reply that follows only so many system messages."""
        reply = {"role": "assistant", "content": "Hi."} | ({"reasoning_content": "Hm."} if has_reasoning else {})
        matcher = self.matcher_for(reply)
        with suppress(BadRow):
            matched = matcher.reply([{"role": "system", "content": "Be brief."}] * system_messages + [reply], None)
            prompt = matched.text[: matched.spans[0][0] if matched.spans else 0]
            return bool(prompt) and matcher.reader.style.header in prompt
        return False

    def passages(self, conversation: Conversation) -> list[Passage]:
        """The text of each sample that the conversation gives."""
        if self._settings.rules.prompt_only:
            return [self._prompt(conversation)]
        if self._settings.match_inference and self._settings.rules.has_targets:
            return self._as_at_inference(conversation)
        return [self._whole(conversation)]

    def _prompt(self, conversation: Conversation) -> Passage:
        messages = conversation.messages[:-1] if conversation.ends_open else conversation.messages
        found = self.reader.read(messages, conversation.tools, is_prompt=True)
        notes = _joined(Omissions(found).notes())
        if self.reader.style.missing_header:
            raise BadRow(
                "The chat template ignores add_generation_prompt, so the model would not know that its turn has "
                "come. Set data.chat_template to one that has a generation prompt, such as chatml."
            )
        text = self._with_open_reply(conversation, found.text) if conversation.ends_open else found.text
        return Passage(text, [], notes=notes)

    def _with_open_reply(self, conversation: Conversation, prompt: str) -> str:
        """The text up to the end of the last message's content, so that the model goes on from there."""
        content = conversation.messages[-1]["content"]
        if not content.lstrip().startswith(THINK_START):
            try:
                reply = self._matchers[None].reply(conversation.messages, conversation.tools)
            except NoMatchError:  # The prompt opens a block of reasoning, and this is its beginning.
                return prompt + content
            if reply.content_end is not None:
                space = content[len(content.rstrip()) :]
                kept_space = space if reply.text.startswith(space, reply.content_end) else ""
                return reply.text[: reply.content_end] + kept_space
        is_open = prompt.rstrip().endswith(THINK_START)
        return prompt + (content.lstrip().removeprefix(THINK_START).lstrip() if is_open else content)

    def _whole(self, conversation: Conversation) -> Passage:
        settings, messages, trained = self._settings, conversation.messages, conversation.trained
        trains_all, has_targets = settings.train_on == "all", settings.rules.has_targets
        shown = trained if has_targets else [n for n, each in enumerate(messages) if each["role"] == "assistant"]
        reader = self.matcher_for(messages[shown[-1]]).reader if shown else self.reader
        found = reader.read(messages, conversation.tools)
        text, notes = found.text, Omissions(found).notes()
        for index in shown:
            self._refuse_losses(index, notes[index])
        if not has_targets:
            return Passage(text, [], notes=_joined(notes))
        if trains_all and settings.acts and not (conversation.weightless or conversation.ranges):
            text += reader.missing_stop(found.chat.messages, conversation.tools, text)
            return Passage(text, [(0, len(text))], notes=_joined(notes))
        own = reader.spans(found)
        if own[-1] and (stop := reader.missing_stop(found.chat.messages, conversation.tools, text)):
            text += stop
            own[-1][-1] = (own[-1][-1][0], len(text))
        spans = _all_but(conversation.weightless, own, len(text)) if trains_all else _replies(trained, own)
        for index in range(len(messages)) if trains_all else trained:
            content_end = found.offsets.get(Anchor(CONTENT, index))
            spans = _less_ranges(spans, conversation, index, text, own[index], content_end)
        return Passage(text, spans, notes=_joined(notes))

    def _as_at_inference(self, conversation: Conversation) -> list[Passage]:
        if not (trained := conversation.trained):
            raise Dropped("nothing_to_learn")
        if sum(trained) > MAX_PROMPT_MESSAGES:
            raise BadRow(
                f"data.match_inference renders each reply's prompt, and those of these {len(trained):,} replies hold "
                f"{sum(trained):,} messages in all, over the limit of {MAX_PROMPT_MESSAGES:,}. Divide the "
                "conversation into shorter ones, or set data.train_on=last_assistant or data.match_inference=false."
            )
        samples, rules = self._samples(conversation), self._settings.rules
        if len(samples) > 1 and not rules.can_split:
            raise BadRow(
                f"The chat template rewrites message {samples[0][1][-1].index + 1} when more messages follow, so the "
                f"replies cannot all match inference in one sequence, and task={rules.task} cannot split a row. "
                "Set data.train_on=last_assistant."
            )
        passages = []
        for text, replies in samples:
            spans = [span for reply in replies for span in reply.spans]
            for reply in replies:
                spans = _less_ranges(spans, conversation, reply.index, text, reply.spans, reply.content_end)
            passages.append(Passage(text, spans, notes=_joined(reply.notes for reply in replies)))
        return passages

    def _samples(self, conversation: Conversation) -> list[Sample]:
        """The fewest texts that hold the trained replies, each with those that carry loss in it, all in order."""
        messages, tools, trained = conversation.messages, conversation.tools, conversation.trained
        samples: list[Sample] = []
        for index in reversed(trained):
            reply = self.matcher_for(messages[index]).reply(messages[: index + 1], tools)
            self._refuse_losses(index, reply.notes)
            # The shortest text that has a reply is the least likely to be too long.
            if host := next((sample for sample in reversed(samples) if reply.is_in(sample[0])), None):
                reply.text = host[0]  # Its own copy would only take up memory.
                host[1].insert(0, reply)
            else:
                samples.append((reply.text, [reply]))
        if trained[-1] < len(messages) - 1:
            # A conversation that matches as it stands keeps its last messages, as it does without `match_inference`.
            with suppress(BadRow):
                whole = self.matcher_for(messages[trained[-1]]).reader.whole_text(messages, tools)
                if samples[0][1][-1].is_in(whole):
                    samples[0] = (whole, samples[0][1])
        return samples[::-1]

    def _refuse_losses(self, index: int, notes: set[str]) -> None:
        if self._settings.acts:
            refuse_losses(index, notes, self._settings.ignore, thinking_is_off=self._thinking_is_off)


def _joined(notes: Iterable[set[str]]) -> tuple[str, ...]:
    return tuple(sorted(set().union(*notes)))


def _less_ranges(
    spans: list[Span], conversation: Conversation, index: int, text: str, own: list[Span], content_end: int | None
) -> list[Span]:
    """`spans` without the untrained ranges of message `index`, whose `own` spans and whose end in `text` are given."""
    if not conversation.ranges or index not in conversation.ranges or not own or content_end is None:
        return spans
    return without(spans, find_ranges(*conversation.ranges[index], text, index, own[0][0], content_end))


def _replies(trained: tuple[int, ...], spans: list[list[Span]]) -> list[Span]:
    chosen = {span for index in trained for span in spans[index]}
    # One block of generation markers may hold several replies.
    if sum(span in chosen for own in spans for span in own) > sum(len(spans[index]) for index in trained):
        raise no_mask("the template's generation markers join a reply that carries loss to one that does not")
    return without(sorted(chosen), [])


def _all_but(weightless: frozenset[int], spans: list[list[Span]], length: int) -> list[Span]:
    """The whole text, less each message of weight 0 and the template's text on both sides of it."""
    if not all(spans[index] for index in weightless):
        raise no_mask("a message that must carry no loss cannot be told from the text around it")
    placed = sorted((span, index in weightless) for index, own in enumerate(spans) for span in own)
    placed = [((0, 0), False), *placed, ((length, length), False)]
    runs = (list(run) for is_weightless, run in groupby(placed, key=lambda item: item[1]) if not is_weightless)
    return without([(run[0][0][0], max(end for (_, end), _ in run)) for run in runs], [])
