"""Tokenize each passage with the fastest backend that is exact for it."""

from functools import cached_property

from aligner_data.encoding.passage import MaskedIds, Passage
from aligner_data.encoding.tokenizers.fast import FastBackend
from aligner_data.encoding.tokenizers.quoting import ControlTokens
from aligner_data.encoding.tokenizers.reference import ReferenceBackend
from aligner_data.encoding.tokenizers.vocabulary import Vocabulary
from aligner_data.errors import BadRow

# Setting a fast backend up takes time for each token of the vocabulary. Below these amounts of text for each such
# token, the reference and the word cache finish sooner than the next faster backend would.
_REFERENCE_BYTES_PER_TOKEN = 1
_WORD_CACHE_BYTES_PER_TOKEN = 24


class Backends:
    """The reference backend and, if `fast` allows it, the fast one that suits the tokenizer and the amount of text."""

    def __init__(self, vocabulary: Vocabulary, control_tokens: ControlTokens, *, fast: bool) -> None:
        self._vocabulary, self._wants_fast = vocabulary, fast
        self._reference = ReferenceBackend(vocabulary, control_tokens)
        self.expected_bytes: int | None = None  # about how much text all calls together will bring
        self._characters = 0

    @cached_property
    def _fastokens(self) -> FastBackend | None:
        return FastBackend.with_fastokens(self._vocabulary, self._reference)

    @cached_property
    def _word_cache(self) -> FastBackend | None:
        return FastBackend.with_word_cache(self._vocabulary, self._reference)

    def _choose(self, passages: list[Passage]) -> FastBackend | None:
        if self.expected_bytes is None or "_fastokens" in vars(self):
            return self._fastokens
        # What was expected can be too little, as for a compressed file.
        self._characters += sum(len(passage.text) for passage in passages)
        per_token = max(self.expected_bytes, self._characters // 2) / self._vocabulary.size
        if per_token < _REFERENCE_BYTES_PER_TOKEN:
            return None
        return (self._word_cache if per_token < _WORD_CACHE_BYTES_PER_TOKEN else None) or self._fastokens

    def tokenize(self, passages: list[Passage]) -> list[MaskedIds | BadRow]:
        """For each passage its ids and mask, or why it has none. Raises `FastMismatch`."""
        backend = self._choose(passages) if self._wants_fast and passages else None
        fast = backend.tokenize(passages) if backend else [None] * len(passages)
        return [result or self._reference.tokenize(passage) for passage, result in zip(passages, fast, strict=True)]
