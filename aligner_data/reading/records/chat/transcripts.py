"""Conversations that are written as one text, with `Human:` and `Assistant:` before the turns."""

import re
from typing import Any

from aligner_data.reading.records.example import Chat
from aligner_data.reading.records.keys import ROLES

_START = re.compile(r"\s*Human:")
# The tags stand after a blank line. Only a transcript without any such tag is split at single line breaks.
_TAGS = [re.compile(rf"(?:\A\s*|(?:\r?\n){{{breaks}}})(Human|Assistant): ?") for breaks in (2, 1)]


def read_transcript(text: str) -> Chat | None:
    """The transcript as a chat, or None if the text is not one."""
    if not _START.match(text):
        return None
    for tags in _TAGS:
        _, *pieces = tags.split(text)
        if "Assistant" in pieces[::2]:
            turns = zip(pieces[::2], pieces[1::2], strict=True)
            return Chat([{"role": ROLES[speaker.lower()], "content": content} for speaker, content in turns])
    return None


def open_transcript(prompt: Any) -> Chat | None:
    """The turns of a transcript that ends in "Assistant:" with no reply, or None for any other prompt."""
    if isinstance(prompt, str) and prompt.rstrip().endswith("Assistant:") and (transcript := read_transcript(prompt)):
        *earlier, last = transcript.messages
        if not last["content"].strip():
            return Chat(earlier)
    return None


def answer_of_transcript(text: str) -> str | None:
    """The reply in which a transcript ends, if it ends in one."""
    last = transcript.messages[-1] if (transcript := read_transcript(text)) else None
    return last["content"] if last and last["role"] == "assistant" and last["content"].strip() else None
