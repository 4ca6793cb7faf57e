"""Under rules version 1, inline reasoning moves to its field only where the template cannot take it as it is."""

from functools import cached_property

from aligner_data.encoding.masks.inference import InferenceMatcher, MatchedReply, NoMatchError
from aligner_data.encoding.templates.habits import THINK_END, THINK_START, probe, split_inline
from aligner_data.encoding.templates.template import Message, Tools


class MatcherOfVersion1(InferenceMatcher):
    """Gets its messages as they are written."""

    def reply(self, messages: list[Message], tools: Tools) -> MatchedReply:
        """The last of `messages`, after its prompt."""
        with_fields = [_with_reasoning_field(message) for message in messages]
        if with_fields != messages and self._prints_reasoning and self._mangles_inline_reasoning:
            messages = with_fields
        try:
            return super().reply(messages, tools)
        except NoMatchError:
            # A block that is spaced in another way than the prompt's can be left to the template to write.
            if with_fields[-1] is messages[-1] or not self._prints_reasoning:
                raise
            return super().reply([*messages[:-1], with_fields[-1]], tools)

    @cached_property
    def _prints_reasoning(self) -> bool:
        return "zqxwhy" in self._text_of(content="zqxword", reasoning_content="zqxwhy")

    @cached_property
    def _mangles_inline_reasoning(self) -> bool:
        """Whether the template cuts a last reply's own block out, or puts a block of its own before it."""
        text = self._text_of(content="<think>\nzqxwhy\n</think>\n\nzqxword")
        return "zqxwhy" not in text or text.rpartition("zqxask")[2].count(THINK_END) > 1

    def _text_of(self, **reply: str) -> str:
        return probe(self.reader.template, {"role": "assistant", **reply})


def _with_reasoning_field(message: Message) -> Message:
    is_inline = message["role"] == "assistant" and message["content"].lstrip().startswith(THINK_START)
    inline = split_inline(message["content"]) if is_inline and "reasoning_content" not in message else None
    return message | {"reasoning_content": inline[0], "content": inline[1]} if inline else message
