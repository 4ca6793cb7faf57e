"""Tokenize each distinct word once, which suits a source that is too small to repay loading `fastokens`.

A file of 700 kB takes 0.15 s this way, and 0.3 s with `fastokens` or the reference, which would add a third to its
whole preparation.
"""

import re
from array import array
from itertools import groupby
from operator import itemgetter
from typing import Any

from aligner_data.encoding.tokenizers.vocabulary import Vocabulary

# A byte-level pre-tokenizer starts a new word at a space that follows a visible character.
_split_at_spaces = re.compile(" (?<=[!-~] )").split


class WordCache:
    """Gives the ids of a text as those of its words, one after another, under a tokenizer that `fits`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._ids: dict[str, bytes] = {}  # of a word with the space before it, by the word without

    @staticmethod
    def fits(vocabulary: Vocabulary) -> bool:
        """Whether the tokenizer is byte-level, and none of its tokens can reach across the start of a word."""
        return (
            any(step["type"] == "ByteLevel" for step in vocabulary.steps("pre_tokenizer"))
            and not re.search("Ġ(?<=[!-~]Ġ)", "\n".join(vocabulary.definition["model"]["vocab"]))
            and not any(
                token["lstrip"] or token["rstrip"] or token["single_word"] or re.search("[!-~] ", token["content"])
                for token in vocabulary.added_tokens
            )
        )

    def encode(self, text: str) -> bytes:
        """The text's ids as int32. Raises `ValueError` for a text that the tokenizer refuses."""
        first, *words = _split_at_spaces(text)
        known = self._ids
        new = list(set(words).difference(known))
        try:
            encoding = self._tokenizer.encode(
                [first, *[" " + word for word in new]], is_pretokenized=True, add_special_tokens=False
            )
        except Exception as error:  # tokenizers raises the base class.
            raise ValueError from error
        pieces = [b""] * (1 + len(new))
        for number, tokens in groupby(zip(encoding.word_ids, encoding.ids, strict=True), itemgetter(0)):
            pieces[number] = array("i", map(itemgetter(1), tokens)).tobytes()
        known.update(zip(new, pieces[1:], strict=True))
        return pieces[0] + b"".join(map(known.__getitem__, words))
