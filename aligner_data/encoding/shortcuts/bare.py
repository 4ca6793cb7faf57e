"""Take a chat that is only roles and plain text straight to its frame, which halves the time to render one.

No rule finds anything in such a chat, so its roles and loss flags alone decide its shape.
"""

from functools import lru_cache

from aligner_data.encoding.masks.targets import Targets
from aligner_data.encoding.passage import Passage
from aligner_data.encoding.shortcuts.frames import Frames
from aligner_data.encoding.shortcuts.shapes import Cutter, Shape
from aligner_data.reading.records.example import Chat


class BareChats:
    """Fills the frames that `frames` has learned and checked."""

    def __init__(self, targets: Targets, frames: Frames) -> None:
        self._targets, self._frames = targets, frames
        self._shape = lru_cache(maxsize=256)(self._new_shape)

    def passages(self, chat: Chat) -> list[Passage] | None:
        """The chat's passages, or None if it has to go through the rules."""
        if chat.tools or chat.template_kwargs or chat.untrained_ranges or chat.ends_open or chat.asks_loss_on_prompt:
            return None
        roles, contents = [], []
        for message in chat.messages:
            content = message["content"]
            if tuple(message) != ("role", "content") or not content or content.strip() != content:
                return None
            roles.append(message["role"])
            contents.append(content)
        if self._targets.has_markup(contents):
            return None
        return self._frames.filled(self._shape(tuple(roles), chat.untrained, chat.weightless), contents)

    def _new_shape(self, roles: tuple[str, ...], untrained: frozenset[int], weightless: frozenset[int]) -> Shape:
        messages = [{"role": role, "content": "Hi."} for role in roles]
        conversation = self._targets.conversation(Chat(messages, None, untrained, weightless))
        return () if conversation.notes else Cutter(set()).shape(conversation)
