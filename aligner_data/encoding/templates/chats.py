"""A conversation to its turns: rendered once, checked for omissions, and with each reply's spans."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate

from aligner_data.encoding.passage import Span
from aligner_data.encoding.templates.anchors import anchor_messages, no_mask
from aligner_data.encoding.templates.omissions import check_omissions
from aligner_data.encoding.templates.spans import ReplyFinder, Turns, content_span, marked_spans
from aligner_data.encoding.templates.tags import Tags, TurnStyle, learn_style
from aligner_data.encoding.templates.template import ChatTemplate, Message, Tools, has_only_roles_and_contents
from aligner_data.errors import BadRow


@dataclass(slots=True)
class _Frame:
    """What a template puts around the contents of all plain conversations with the same roles."""

    gaps: list[str]  # one more than there are messages
    stop: str
    # For each message its spans, each edge as the number of contents before it and of other characters before it.
    edges: list[list[tuple[int, int, int, int]]]

    def fill(self, text: str, contents: list[str]) -> Turns | None:
        """The turns of `text`, if it is exactly these gaps with these contents between them."""
        pieces = [""] * (2 * len(contents) + 1)
        pieces[::2], pieces[1::2] = self.gaps, contents
        if "".join(pieces) != text:
            return None
        lengths = [0, *accumulate(map(len, contents))]
        spans = [[(lengths[a] + start, lengths[b] + end) for a, start, b, end in edges] for edges in self.edges]
        return Turns(text + self.stop, spans, ())


class ChatReader:
    """Reads conversations through one template, for training on them or, with `generation_prompt`, continuing them."""

    def __init__(self, template: ChatTemplate, added_tokens: Iterable[str], *, generation_prompt: bool) -> None:
        self._template = template
        self._tags = Tags(added_tokens)
        self._generation_prompt = generation_prompt
        self._frame = lru_cache(maxsize=1024)(self._learn_frame)

    @cached_property
    def style(self) -> TurnStyle:
        """How the template opens and closes turns. Raises `BadRow` if it cannot render a plain conversation."""
        return learn_style(self._template, self._tags)

    def read(self, messages: list[Message], tools: Tools) -> Turns:
        """The conversation's turns. Raises `BadRow` if the template loses part of it or its replies cannot be found."""
        try:
            text = self._template.render(messages, tools, generation_prompt=self._generation_prompt)
        except BadRow as refusal:
            if not any("tool_calls" in message for message in messages):
                raise
            # Most templates take a call's arguments as an object. The rest join them to other strings.
            messages = [_with_arguments_as_text(message) for message in messages]
            try:
                text = self._template.render(messages, tools, generation_prompt=self._generation_prompt)
            except BadRow:
                raise refusal from None
        # Generation markers can move with the content and leave the text as it was, which a frame would not see.
        if not tools and not self._template.has_markers and has_only_roles_and_contents(messages):
            frame = self._frame(tuple([message["role"] for message in messages]))
            contents = [message["content"] for message in messages]
            if frame and (turns := frame.fill(text, contents) or frame.fill(text, list(map(str.strip, contents)))):
                return turns
        return self.analyse(messages, tools, text)

    def analyse(self, messages: list[Message], tools: Tools, text: str) -> Turns:
        """What `read` gives, by the general method alone. `text` is the rendered conversation."""
        chat, found = anchor_messages(self._template, messages, tools, text, generation_prompt=self._generation_prompt)
        notes = check_omissions(chat, found, generation_prompt=self._generation_prompt)
        if self._generation_prompt:
            if self.style.missing_header:
                raise BadRow(
                    "The chat template ignores add_generation_prompt, so the model would not know that its turn has "
                    "come. Set data.chat_template to one that has a generation prompt, such as chatml."
                )
            return Turns(text, [[] for _ in messages], notes)
        if self._template.has_markers:
            replies = marked_spans(chat, found)
        else:
            replies = ReplyFinder(chat, found, self._tags, self.style).spans()
        spans = [replies[n] if n in replies else content_span(chat, found, n) for n in range(len(messages))]
        if replies.get(len(messages) - 1) and self.style.stop:
            text += self._stop_after_call(messages, tools, text) if messages[-1].get("tool_calls") else self.style.stop
            spans[-1][-1] = (spans[-1][-1][0], len(text))
        return Turns(text, spans, notes)

    def _stop_after_call(self, messages: list[Message], tools: Tools, text: str) -> str:
        """The tag that would open the tool's turn, on a template that closes no turn."""
        call = messages[-1]["tool_calls"][0]
        result = {"role": "tool", "content": "\nzqx", "name": call["function"]["name"]}
        result |= {"tool_call_id": call["id"]} if "id" in call else {}
        longer = self._template.render([*messages, result], tools)
        stop = self._tags.first(longer[len(text) :])
        if not longer.startswith(text) or not stop or "zqx" in stop:
            raise no_mask("the chat template has nothing that ends the last tool call's turn")
        return stop

    def _learn_frame(self, roles: tuple[str, ...]) -> _Frame | None:
        contents = [f"zqx{index:06}xqz" for index in range(len(roles))]
        messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
        try:
            text = self._template.render(messages, generation_prompt=self._generation_prompt)
            turns = self.analyse(messages, None, text)
        except BadRow:
            return None
        starts = [text.find(content) for content in contents]
        if starts != sorted(starts) or any(text.count(content) != 1 for content in contents):
            return None
        ends = [start + len(content) for start, content in zip(starts, contents, strict=True)]

        def edge(offset: int) -> tuple[int, int]:
            before = sum(end <= offset for end in ends)
            return before, offset - before * len(contents[0])

        def edges(spans: list[Span]) -> list[tuple[int, int, int, int]]:
            return [(*edge(start), *edge(end)) for start, end in spans]

        gaps = [text[start:end] for start, end in zip([0, *ends], [*starts, len(text)], strict=True)]
        return _Frame(gaps, turns.text[len(text) :], [edges(spans) for spans in turns.spans])


def _with_arguments_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}
