"""Restate a tokenizer of Llama 2's kind in the steps that `fastokens` has.

Such a tokenizer spells each space as `▁`, and puts one more `▁` before the text, or before each piece of text between
added tokens. The spelling becomes a `Replace` normalizer, and the extra `▁` becomes a space that is put into the text:

    text        <s>Hi you</s>
    rewritten   <s> Hi you</s>
    tokens      <s> ▁Hi ▁you </s>
"""

import re
from bisect import bisect_left
from typing import Any

from aligner_data.encoding.passage import Passage
from aligner_data.encoding.tokenizers.vocabulary import Vocabulary

BAR = "▁"
SPACE_TO_BAR = {"type": "Replace", "pattern": {"String": " "}, "content": BAR}
_PREPEND_BAR = {"type": "Prepend", "prepend": BAR}
_SPLIT_AT_BARS = {"type": "Split", "pattern": {"String": BAR}, "behavior": "MergedWithNext", "invert": False}


class MetaspaceRewrite:
    """A definition and a change of the text which together give a tokenizer's ids.

    `scheme` says where the extra `▁` goes. "first", "always" and "never" are as in `Metaspace`, which adds none to a
    piece that starts with one. "regardless" is as in a `Prepend` normalizer, which adds one to every piece. With
    `splits`, each `▁` starts a new word.
    """

    def __init__(self, vocabulary: Vocabulary, scheme: str, *, splits: bool) -> None:
        steps = {"normalizer": SPACE_TO_BAR, "pre_tokenizer": _SPLIT_AT_BARS if splits else None}
        self.definition: dict[str, Any] = vocabulary.definition | steps
        self._scheme = scheme
        names = sorted((token["content"] for token in vocabulary.added_tokens), key=len, reverse=True)
        self._added = re.compile("(" + ("|".join(map(re.escape, names)) or "(?!)") + ")")

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> "MetaspaceRewrite | None":
        """The rewrite, or None for a tokenizer of another kind, or one whose added tokens it would disturb."""
        match vocabulary.steps("normalizer"), vocabulary.steps("pre_tokenizer"):
            case [], [{"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": splits}]:
                pass
            case normalizers, [] if normalizers == [_PREPEND_BAR, SPACE_TO_BAR]:
                scheme, splits = "regardless", False
            case _:
                return None
        for token in vocabulary.added_tokens:
            # A normalized token is looked for after the normalizer has run, and in a pass of its own.
            moves = token["normalized"] and (BAR in token["content"] or scheme in ("always", "regardless"))
            if moves or token["single_word"] or " " in token["content"]:
                return None
        return cls(vocabulary, scheme, splits=splits)

    def apply(self, passage: Passage) -> Passage:
        """The passage with the extra spaces. Each belongs to the character after it, as it does in the tokenizer."""
        text = passage.text
        if self._scheme == "never" or (self._scheme == "first" and self._added.match(text)):
            return passage
        pieces = [text] if self._scheme == "first" else self._added.split(text)
        places, offset = [], 0
        for number, piece in enumerate(pieces):
            if piece and not number % 2 and (self._scheme == "regardless" or piece[0] not in " ▁"):
                places.append(offset)
                pieces[number] = " " + piece
            offset += len(piece)
        spans = [(start + bisect_left(places, start), end + bisect_left(places, end)) for start, end in passage.spans]
        return Passage("".join(pieces), spans, passage.has_quotes)
