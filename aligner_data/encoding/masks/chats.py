"""Render a conversation in the form that its template takes, and find what is in the text."""

import json
from functools import cached_property

from aligner_data.encoding.masks.anchors import Anchored, find_anchors, no_mask
from aligner_data.encoding.masks.spans import ReplyFinder, marked_spans
from aligner_data.encoding.passage import Span
from aligner_data.encoding.templates.tags import Tags, TurnStyle, learn_style
from aligner_data.encoding.templates.template import ChatTemplate, Message, Tools
from aligner_data.errors import BadRow


class ChatReader:
    """Reads conversations through one template. Raises `BadRow` wherever that fails."""

    def __init__(self, template: ChatTemplate, tags: Tags) -> None:
        self.template, self.tags = template, tags

    @cached_property
    def style(self) -> TurnStyle:
        """How the template opens and closes turns."""
        return learn_style(self.template, self.tags)

    def render(self, messages: list[Message], tools: Tools, *, is_prompt: bool = False) -> tuple[list[Message], str]:
        """The messages in the form that the template takes, and their text."""
        try:
            return messages, self.template.render(messages, tools, generation_prompt=is_prompt)
        except BadRow as refusal:
            # Most templates take a call's arguments as an object. The rest join them to other strings.
            messages = [_with_arguments_as_text(message) for message in messages]
            try:
                return messages, self.template.render(messages, tools, generation_prompt=is_prompt)
            except BadRow:
                raise refusal from None

    def read(self, messages: list[Message], tools: Tools, *, is_prompt: bool = False) -> Anchored:
        """The conversation's text, and where each message is in it."""
        messages, text = self.render(messages, tools, is_prompt=is_prompt)
        return find_anchors(self.template, messages, tools, text, is_prompt)

    def whole_text(self, messages: list[Message], tools: Tools) -> str:
        """The conversation's text, with a stop after a last reply."""
        messages, text = self.render(messages, tools)
        return text + self.missing_stop(messages, tools, text)

    def spans(self, found: Anchored) -> list[list[Span]]:
        """For each message its spans: all that a model writes of a reply, or else the content."""
        self.check_ends()
        is_marked = self.template.has_markers
        replies = marked_spans(found) if is_marked else ReplyFinder(found, self.tags, self.style).spans()
        return [replies[n] if n in replies else found.content_span(n) for n in range(len(found.chat.messages))]

    def check_ends(self) -> None:
        """Refuse a template in which the end of a reply cannot be found."""
        if not self.template.has_markers and self.style.doubt:
            raise no_mask(self.style.doubt)

    def missing_stop(self, messages: list[Message], tools: Tools, text: str) -> str:
        """If the template closes no turn, the tag that would open the turn after a last reply. Otherwise nothing."""
        if messages[-1]["role"] != "assistant":
            return ""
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
