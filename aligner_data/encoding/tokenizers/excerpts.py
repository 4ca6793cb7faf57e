"""Tokenize only one end of a passage that is far too long to be kept whole."""

import re
import zlib
from collections.abc import Callable

import numpy as np

from aligner_data.encoding.passage import MaskedIds, Passage
from aligner_data.errors import BadRow

# Tokens between those that are kept and the cut, where the text may be tokenized in another way than in the whole.
MARGIN = 1024
_CHARACTERS_PER_TOKEN = 6  # a first guess
_WORD_START = re.compile(r"(?<=\S) (?=\S)")


def shortest_cut_text(limit: int) -> int:
    """The number of characters from which `tokenize_end` does less work than tokenizing the whole text."""
    return 2 * _CHARACTERS_PER_TOKEN * (limit + MARGIN)


def excerpt(passage: Passage, start: int, end: int) -> Passage:
    """The passage's characters from `start` to `end`, with what lies there of its spans."""
    spans = [(max(left, start) - start, min(right, end) - start) for left, right in passage.spans]
    return Passage(passage.text[start:end], [span for span in spans if span[0] < span[1]], passage.has_quotes)


def tokenize_end(
    tokenize: Callable[[Passage], MaskedIds | BadRow], passage: Passage, limit: int, *, last: bool, cuts_words: bool
) -> MaskedIds | BadRow:
    """Tokenize as much of a passage as the length rules need, which keep its first or `last` tokens up to `limit`.

    The result is all of the passage's tokens, or else more than `limit` of them, of which the kept ones are exact.
    First tokens are followed by one that stands for the rest: it differs if the rest does, and is a target if the rest
    has one. So the length rules give the verdict that they would give on all tokens. With `cuts_words`, the text may be
    cut inside a word, if no word starts near the cut.
    """
    text, size = passage.text, shortest_cut_text(limit) // 2
    while 2 * size <= len(text):
        near = len(text) - size if last else size
        word = _WORD_START.search(text, near - size // 4, near + size // 4)
        size = 4 * size
        if not word and not cuts_words:
            continue
        cut = word.start() if word else near
        result = tokenize(excerpt(passage, cut, len(text)) if last else excerpt(passage, 0, cut))
        if isinstance(result, BadRow) or len(result[0]) <= limit + MARGIN:
            continue
        try:
            rest = zlib.crc32(text.encode()) >> 1
        except UnicodeEncodeError:
            break
        has_target = bool(passage.spans) and passage.spans[-1][1] > cut
        return result if last else (np.append(result[0], np.int32(rest)), np.append(result[1], has_target))
    return tokenize(passage)
