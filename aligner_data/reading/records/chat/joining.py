"""Puts chats together, and keeps each message as trained as it was."""

from collections.abc import Collection
from dataclasses import replace

from aligner_data.reading.records.example import Chat


def one_turn(role: str, content: str) -> Chat:
    """A chat of one message."""
    return Chat([{"role": role, "content": content}])


def inserted(chat: Chat, at: int, other: Chat) -> Chat:
    """The chat with another's messages before its message `at`."""
    messages = chat.messages[:at] + other.messages + chat.messages[at:]
    if not (chat.untrained or chat.weightless or chat.untrained_ranges or other.untrained or other.untrained_ranges):
        return replace(chat, messages=messages)

    def moved(index: int) -> int:
        return index if index < at else index + len(other.messages)

    def merged(own: frozenset[int], others: frozenset[int]) -> frozenset[int]:
        return frozenset([*map(moved, own), *(index + at for index in others)]) if own or others else own

    ranges = {moved(index): each for index, each in (chat.untrained_ranges or {}).items()}
    ranges |= {index + at: each for index, each in (other.untrained_ranges or {}).items()}
    untrained, weightless = merged(chat.untrained, other.untrained), merged(chat.weightless, other.weightless)
    return replace(chat, messages=messages, untrained=untrained, weightless=weightless, untrained_ranges=ranges or None)


def with_prompt_of(count: int, chat: Chat) -> Chat:
    """The chat with its first `count` messages as a given prompt."""
    return Chat(chat.messages, chat.tools, chat.untrained.union(range(count)), chat.weightless, chat.untrained_ranges)


def with_system(system: str, chat: Chat) -> Chat:
    """The chat after a system message, which belongs to the given prompt if the first message does."""
    opening = one_turn("system", system)
    opening.untrained = chat.untrained & {0}
    return inserted(chat, 0, opening)


def without_loss_on(indices: Collection[int], chat: Chat) -> Chat:
    """The chat as if these messages had the weight 0."""
    return replace(chat, untrained=chat.untrained.union(indices), weightless=chat.weightless.union(indices))
