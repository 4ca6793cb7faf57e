"""Tokenize each passage with the fastest backend that is exact for it."""

from functools import cached_property

from aligner_data.encoding.passage import MaskedIds, Passage
from aligner_data.encoding.templates.quoting import ControlTokens
from aligner_data.encoding.tokenizers.fast import FastBackend
from aligner_data.encoding.tokenizers.reference import ReferenceBackend
from aligner_data.encoding.tokenizers.vocabulary import Vocabulary
from aligner_data.errors import BadRow


class Backends:
    """The reference backend, and the fast one where the tokenizer allows it.

    Args:
        vocabulary: The tokenizer's definition.
        control_tokens: The tokens that are spelled as text where a message quotes them.
        fast: Whether the fast backend may be used.
    """

    def __init__(self, vocabulary: Vocabulary, control_tokens: ControlTokens, *, fast: bool) -> None:
        self._vocabulary, self._wants_fast = vocabulary, fast
        self._reference = ReferenceBackend(vocabulary, control_tokens)

    @cached_property
    def _fast(self) -> FastBackend | None:
        return FastBackend.build(self._vocabulary, self._reference) if self._wants_fast else None

    def tokenize(self, passages: list[Passage]) -> list[MaskedIds | BadRow]:
        """Tokenize passages.

        Args:
            passages: Texts with the spans that carry loss.

        Returns:
            For each passage its ids and mask, or why it has none.

        Raises:
            FastMismatch: The fast backend disagreed with the reference.
        """
        fast = self._fast.tokenize(passages) if passages and self._fast else [None] * len(passages)
        results: list[MaskedIds | BadRow] = []
        for passage, result in zip(passages, fast, strict=True):
            try:
                results.append(result or self._reference.tokenize(passage))
            except BadRow as error:
                results.append(error)
        return results
