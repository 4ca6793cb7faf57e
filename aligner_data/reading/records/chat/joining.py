"""Puts chats together, and keeps each message and character as trained as it was."""

from collections.abc import Iterable
from dataclasses import replace

from aligner_data.reading.records.example import Chat


def one_turn(role: str, content: str) -> Chat:
    """A chat of one message."""
    return Chat([{"role": role, "content": content}])


def spliced(*pieces: tuple[Chat, Iterable[int]]) -> Chat:
    """The first chat, with these messages of each in place of its own."""
    places = list(enumerate((chat, index) for chat, indices in pieces for index in indices))
    ranges = {new: each for new, (chat, old) in places if (each := (chat.untrained_ranges or {}).get(old))}
    return replace(
        pieces[0][0],
        messages=[chat.messages[old] for _, (chat, old) in places],
        untrained=frozenset(new for new, (chat, old) in places if old in chat.untrained),
        weightless=frozenset(new for new, (chat, old) in places if old in chat.weightless),
        untrained_ranges=ranges or None,
    )


def inserted(chat: Chat, at: int, other: Chat) -> Chat:
    """The messages of a chat that is being built, with another's before its message `at`."""
    if not (chat.untrained or chat.untrained_ranges or other.untrained or other.untrained_ranges):
        return Chat(chat.messages[:at] + other.messages + chat.messages[at:])
    return spliced((chat, range(at)), (other, range(len(other.messages))), (chat, range(at, len(chat.messages))))


def with_prompt_of(count: int, chat: Chat) -> Chat:
    """The chat with its first `count` messages as a given prompt."""
    return Chat(chat.messages, chat.tools, chat.untrained.union(range(count)), chat.weightless, chat.untrained_ranges)


def with_system(system: str, chat: Chat) -> Chat:
    """The chat after a system message, which belongs to the given prompt if the first message does."""
    opening = with_prompt_of(int(0 in chat.untrained), one_turn("system", system))
    return spliced((chat, ()), (opening, [0]), (chat, range(len(chat.messages))))


def with_text_before(text: str, chat: Chat, at: int, *, has_loss: bool = True) -> Chat:
    """The chat with a text before the content of its message `at`."""
    messages, ranges = list(chat.messages), dict(chat.untrained_ranges or {})
    messages[at] = messages[at] | {"content": text + messages[at]["content"]}
    moved = [(start + len(text), end + len(text)) for start, end in ranges.get(at, ())]
    if own := moved if has_loss or not text else [(0, len(text)), *moved]:
        ranges[at] = own
    return replace(chat, messages=messages, untrained_ranges=ranges or None)
