"""A conversation to its turns: rendered once, checked for omissions, and with each reply's spans."""

import json
from functools import cached_property

from aligner_data.encoding.masks.anchors import CONTENT, anchor_messages, no_mask
from aligner_data.encoding.masks.omissions import Omissions
from aligner_data.encoding.masks.spans import ReplyFinder, Turns, content_span, marked_spans
from aligner_data.encoding.templates.tags import Tags, TurnStyle, learn_style
from aligner_data.encoding.templates.template import ChatTemplate, Message, Tools
from aligner_data.errors import BadRow


class ChatReader:
    """Reads whole conversations through one template. Raises `BadRow` wherever the template loses part of one."""

    def __init__(self, template: ChatTemplate, tags: Tags) -> None:
        self.template, self.tags = template, tags

    @cached_property
    def style(self) -> TurnStyle:
        """How the template opens and closes turns. Raises `BadRow` if it cannot render a plain conversation."""
        return learn_style(self.template, self.tags)

    def text(self, messages: list[Message], tools: Tools, *, generation_prompt: bool) -> tuple[str, list[set[str]]]:
        """The conversation's text with no spans, and for each message the notes on what the template strips."""
        messages, text = self.render(messages, tools, generation_prompt=generation_prompt)
        chat, found = anchor_messages(self.template, messages, tools, text, generation_prompt=generation_prompt)
        notes = Omissions(chat, found, generation_prompt=generation_prompt).check_messages()
        if generation_prompt and self.style.missing_header:
            raise BadRow(
                "The chat template ignores add_generation_prompt, so the model would not know that its turn has "
                "come. Set data.chat_template to one that has a generation prompt, such as chatml."
            )
        return text, notes

    def read(self, messages: list[Message], tools: Tools) -> Turns:
        """The conversation's turns. Raises `BadRow` if its replies cannot be found."""
        messages, text = self.render(messages, tools)
        chat, found = anchor_messages(self.template, messages, tools, text, generation_prompt=False)
        notes = Omissions(chat, found, generation_prompt=False).check_messages()
        if self.template.has_markers:
            replies = marked_spans(chat, found)
        else:
            replies = ReplyFinder(chat, found, self.tags, self.style).spans()
        spans = [replies[n] if n in replies else content_span(chat, found, n) for n in range(len(messages))]
        if replies.get(len(messages) - 1) and self.style.stop:
            text += self.missing_stop(messages, tools, text)
            spans[-1][-1] = (spans[-1][-1][0], len(text))
        ends = {anchor.message: offset for anchor, offset in found.offsets.items() if anchor.kind == CONTENT}
        return Turns(text, spans, ends, notes)

    def render(
        self, messages: list[Message], tools: Tools, *, generation_prompt: bool = False
    ) -> tuple[list[Message], str]:
        """The messages in the form that the template takes, and their text."""
        try:
            return messages, self.template.render(messages, tools, generation_prompt=generation_prompt)
        except BadRow as refusal:
            if not any("tool_calls" in message for message in messages):
                raise
            # Most templates take a call's arguments as an object. The rest join them to other strings.
            messages = [_with_arguments_as_text(message) for message in messages]
            try:
                return messages, self.template.render(messages, tools, generation_prompt=generation_prompt)
            except BadRow:
                raise refusal from None

    def whole_text(self, messages: list[Message], tools: Tools) -> str:
        """The text that `read` gives, without the work of finding anything in it."""
        messages, text = self.render(messages, tools)
        return text + self.missing_stop(messages, tools, text) if messages[-1]["role"] == "assistant" else text

    def closed(self, messages: list[Message], tools: Tools, text: str) -> str:
        """`text`, which the template gives for `messages`, with a stop after a last reply if it has none."""
        return self.whole_text(messages, tools) if self.style.stop else text

    def can_open(self, tools: Tools) -> bool:
        """Whether the template can prompt for a reply that no message precedes."""
        try:
            return bool(self.template.render([], tools, generation_prompt=True))
        except BadRow:
            return False

    def missing_stop(self, messages: list[Message], tools: Tools, text: str) -> str:
        """On a template that closes no turn, the tag that would open the turn after `text`. On others, nothing."""
        if not self.style.stop or not messages[-1].get("tool_calls"):
            return self.style.stop
        call = messages[-1]["tool_calls"][0]
        result = {"role": "tool", "content": "\nzqx", "name": call["function"]["name"]}
        result |= {"tool_call_id": call["id"]} if "id" in call else {}
        longer = self.template.render([*messages, result], tools)
        stop = self.tags.first(longer[len(text) :])
        if not longer.startswith(text) or not stop or "zqx" in stop:
            raise no_mask("the chat template has nothing that ends the last tool call's turn")
        return stop


def _with_arguments_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}
