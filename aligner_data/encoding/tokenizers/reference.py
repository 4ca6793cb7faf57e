"""Passages to ids and masks by `tokenizers`, which defines the right answer."""

from bisect import bisect_left, bisect_right
from functools import cached_property
from typing import Any

import numpy as np

from aligner_data.encoding.passage import MaskedIds, Passage, Span
from aligner_data.encoding.tokenizers.quoting import ControlTokens
from aligner_data.encoding.tokenizers.vocabulary import Vocabulary, build_backend
from aligner_data.errors import BadRow


class ReferenceBackend:
    """Tokenizes one text at a time, which never starts the thread pool that a fork would break."""

    def __init__(self, vocabulary: Vocabulary, control_tokens: ControlTokens) -> None:
        self._vocabulary = vocabulary
        self._control_tokens = control_tokens
        self._space_eaters = {token["id"] for token in vocabulary.added_tokens if token["lstrip"] or token["rstrip"]}

    def tokenize(self, passage: Passage) -> MaskedIds | BadRow:
        """The passage's ids, or why it has none. A token is a target if any of its characters lies in a span."""
        try:
            ids, offsets = self._encode(passage)
        except BadRow as refusal:
            return refusal
        if self._space_eaters:
            # A header's tag may swallow the white space that a reply starts with. It is still the header.
            for position in np.flatnonzero(np.isin(ids, list(self._space_eaters))):
                start, end = offsets[position]
                token = passage.text[start:end]
                if token.strip():
                    offsets[position] = (end - len(token.lstrip()), start + len(token.rstrip()))
        mask = np.zeros(len(ids), dtype=bool)
        for start, end in passage.spans:
            first = bisect_right(offsets, start, key=lambda offset: offset[1])
            mask[first : bisect_left(offsets, end, key=lambda offset: offset[0])] = True
        return ids, mask

    def _encode(self, passage: Passage) -> tuple[np.ndarray, list[Span]]:
        text, tokenizer = passage.text, self._vocabulary.backend
        if passage.has_quotes:
            text, (tokenizer, true_ids, forged) = self._control_tokens.trade(text), self._disguised
        try:
            data = text.encode()
            encoding = tokenizer.encode(text, add_special_tokens=False)
        except UnicodeEncodeError as error:
            raise BadRow(f"The text holds half of a surrogate pair, {text[error.start]!a}.") from error
        except Exception as error:  # tokenizers raises the base class.
            raise BadRow(f"The tokenizer refuses the text: {str(error).rstrip('.')}.") from error
        dropped = self._vocabulary.dropped_bytes
        if dropped and len(data.translate(None, dropped)) < len(data):
            _refuse_shifted_edges(text, passage.spans, encoding, frozenset(dropped))
        ids = np.array(encoding.ids, dtype=np.int32)
        if passage.has_quotes and forged[ids].any():
            raise BadRow("A message quotes a control token, and this tokenizer has no way to spell it as text.")
        return true_ids[ids] if passage.has_quotes else ids, encoding.offsets

    @cached_property
    def _disguised(self) -> tuple[Any, np.ndarray, np.ndarray]:
        """A tokenizer with disguised control tokens; for each of its ids, the true id and whether it is a forgery."""
        disguises, definition = self._control_tokens.disguises, self._vocabulary.definition
        added = self._vocabulary.added_tokens
        renamed = [token | {"content": disguises.get(token["content"], token["content"])} for token in added]
        tokenizer = build_backend(definition | {"added_tokens": renamed})
        true_ids = np.arange(self._vocabulary.size + len(added), dtype=np.int32)
        for token in renamed:
            true_ids[tokenizer.token_to_id(token["content"])] = token["id"]
        # A model whose own vocabulary lists a control token can still arrive at it from the text.
        forged = np.zeros(len(true_ids), dtype=bool)
        for name in disguises.keys() - {definition["model"].get("unk_token")}:
            if (own_id := tokenizer.model.token_to_id(name)) is not None:
                forged[own_id] = True
        return tokenizer, true_ids, forged


def _refuse_shifted_edges(text: str, spans: list[Span], encoding: Any, dropped: frozenset[int]) -> None:
    """After a byte that it drops, `tokenizers` gives offsets that are too small until the word ends."""
    word_starts: dict[int, int] = {}
    for word, (start, _) in zip(encoding.word_ids, encoding.offsets, strict=True):
        word_starts.setdefault(word, start)
    starts = [*word_starts.values(), len(text)]
    for edge in (edge for span in spans for edge in span):
        following = bisect_left(starts, edge)
        if starts[following] == edge:
            continue
        for character in text[starts[following - 1] if following else 0 : edge]:
            if not dropped.isdisjoint(character.encode()):
                raise BadRow(
                    f"The loss mask cannot be established: the tokenizer has no token for {character!a}, which stands "
                    "in the word where loss starts or ends. Remove that character."
                )
