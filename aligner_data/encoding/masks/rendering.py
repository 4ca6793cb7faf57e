"""A conversation to the text that is trained on, under one template with one set of variables."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby

from aligner_data.compat.inline_reasoning import MatcherOfVersion1
from aligner_data.encoding.masks.anchors import no_mask
from aligner_data.encoding.masks.chats import ChatReader
from aligner_data.encoding.masks.conversation import Conversation, MaskSettings
from aligner_data.encoding.masks.inference import InferenceMatcher, MatchedReply, NoMatchError
from aligner_data.encoding.masks.omissions import refuse_losses
from aligner_data.encoding.masks.ranges import find_ranges, without
from aligner_data.encoding.masks.spans import Turns
from aligner_data.encoding.passage import Passage, Span
from aligner_data.encoding.templates.habits import SWITCH, Habits
from aligner_data.encoding.templates.reasoning import THINK_END, THINK_START, split_inline
from aligner_data.encoding.templates.tags import Tags
from aligner_data.encoding.templates.template import ChatTemplate, Message
from aligner_data.errors import BadRow, Dropped

# Each reply's prompt may have to be rendered whole, so the work grows with the square of a conversation's length.
MAX_PROMPT_MESSAGES = 250_000
UNPROMPTED_REPLY = "a reply that opens the conversation has no prompt, and carries no loss"

Sample = tuple[str, list[MatchedReply]]


class ChatRenderer:
    """Renders conversations, and says which spans of them carry loss."""

    def __init__(self, template: ChatTemplate, added_tokens: Iterable[str], settings: MaskSettings) -> None:
        self._settings, self.habits, tags = settings, Habits(template), Tags(added_tokens)
        self._chooses = settings.acts and self.habits.has_switch and template.variables.get(SWITCH) is None
        templates: dict[bool | None, ChatTemplate] = {None: template}
        templates |= {switch: template.with_variables({SWITCH: switch}) for switch in (False, True)}
        acts = settings.acts and settings.rules.has_targets  # An open reply stays as `continue_final_message` has it.
        matcher = InferenceMatcher if settings.acts else MatcherOfVersion1
        self._matchers = {
            key: matcher(ChatReader(each, tags), acts=acts, is_chosen=key is not None)
            for key, each in templates.items()
        }
        self.reader = self._matchers[None].reader

    def switch_for(self, reply: Message) -> bool | None:
        """The value that `enable_thinking` gets for a reply, or None if it is not ours to choose."""
        if not self._chooses:
            return None
        if reply.get("reasoning_content", "").strip():
            return self.habits.has_place_for_reasoning(reply)
        return THINK_END in reply["content"] and split_inline(reply["content"]) is not None

    def matcher_for(self, reply: Message) -> InferenceMatcher:
        """The matcher whose template has the switch set for this reply."""
        return self._matchers[self.switch_for(reply)]

    def passages(self, conversation: Conversation) -> list[Passage]:
        """The text of each sample that the conversation gives."""
        if self._settings.rules.prompt_only:
            return [self._prompt(conversation)]
        if self._settings.match_inference and self._settings.rules.has_targets:
            return self._as_at_inference(conversation)
        return [self._whole(conversation)]

    def _prompt(self, conversation: Conversation) -> Passage:
        messages, tools = conversation.messages, conversation.tools
        text, notes = self.reader.text(
            messages[: len(messages) - conversation.ends_open], tools, generation_prompt=True
        )
        if conversation.ends_open:
            text = self._with_open_reply(conversation, text)
        return Passage(text, [], notes=tuple(sorted(set().union(*notes))))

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
                return reply.text[: reply.content_end] + (
                    space if reply.text.startswith(space, reply.content_end) else ""
                )
        is_open = prompt.rstrip().endswith(THINK_START)
        return prompt + (content.lstrip().removeprefix(THINK_START).lstrip() if is_open else content)

    def _whole(self, conversation: Conversation) -> Passage:
        settings, messages, trained = self._settings, conversation.messages, conversation.trained
        trains_all, has_targets = settings.train_on == "all", settings.rules.has_targets
        shown = trained if has_targets else [n for n, each in enumerate(messages) if each["role"] == "assistant"]
        reader = self.matcher_for(messages[shown[-1]]).reader if shown else self.reader
        if not has_targets:
            text, notes = reader.text(messages, conversation.tools, generation_prompt=False)
            spans = []
        elif trains_all and settings.acts and not (conversation.weightless or conversation.ranges):
            text, notes = reader.text(messages, conversation.tools, generation_prompt=False)
            text = reader.closed(messages, conversation.tools, text)
            spans = [(0, len(text))]
        else:
            turns = reader.read(messages, conversation.tools)
            text, notes = turns.text, turns.notes
            holes = [
                hole
                for index in conversation.ranges or ()
                if trains_all or index in trained
                for hole in _holes(conversation, index, text, turns.spans[index], turns.content_ends.get(index))
            ]
            spans = without(_all_but(conversation.weightless, turns) if trains_all else _replies(trained, turns), holes)
        for index in shown:
            self._refuse_losses(index, notes[index])
        return Passage(text, spans, notes=tuple(sorted(set().union(*notes))))

    def _as_at_inference(self, conversation: Conversation) -> list[Passage]:
        trained, on_all = conversation.trained, set()
        if trained[:1] == (0,) and self._settings.acts and not self.reader.can_open(conversation.tools):
            trained, on_all = trained[1:], {UNPROMPTED_REPLY}
        if not trained:
            raise Dropped("nothing_to_learn")
        if sum(trained) > MAX_PROMPT_MESSAGES:
            raise BadRow(
                f"data.match_inference renders each reply's prompt, and those of these {len(trained):,} replies hold "
                f"{sum(trained):,} messages in all, over the limit of {MAX_PROMPT_MESSAGES:,}. Divide the "
                "conversation into shorter ones, or set data.train_on=last_assistant or data.match_inference=false."
            )
        samples, rules = self._samples(conversation, trained), self._settings.rules
        if len(samples) > 1 and not rules.can_split:
            raise BadRow(
                f"The chat template rewrites message {samples[0][1][-1].index + 1} when more messages follow, so the "
                f"replies cannot all match inference in one sequence, and task={rules.task} cannot split a row. "
                "Set data.train_on=last_assistant."
            )
        passages = []
        for text, replies in samples:
            spans = [span for reply in replies for span in reply.spans]
            holes = [
                hole for one in replies for hole in _holes(conversation, one.index, text, one.spans, one.content_end)
            ]
            notes = on_all.union(*(reply.notes for reply in replies))
            passages.append(Passage(text, without(spans, holes), notes=tuple(sorted(notes))))
        return passages

    def _samples(self, conversation: Conversation, trained: tuple[int, ...]) -> list[Sample]:
        """The fewest texts that hold the trained replies, each with those that carry loss in it, all in order."""
        messages, tools = conversation.messages, conversation.tools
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
            is_off = self.habits.has_switch and not self._chooses and not self.reader.template.variables[SWITCH]
            refuse_losses(index, notes, self._settings.ignore, thinking_is_off=is_off)


def _holes(conversation: Conversation, index: int, text: str, own: list[Span], content_end: int | None) -> list[Span]:
    """Where the untrained ranges of message `index` lie in `text`. `own` are that message's spans."""
    content, ranges = (conversation.ranges or {}).get(index, ("", []))
    if not ranges or not own or content_end is None:
        return []
    return find_ranges(content, ranges, text, index=index, turn_start=own[0][0], content_end=content_end)


def _replies(trained: tuple[int, ...], turns: Turns) -> list[Span]:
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
