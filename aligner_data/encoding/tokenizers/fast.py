"""Passages to ids and masks by an engine that is faster than the reference, and checked against it.

The engines give no offsets, so those are summed from each token's length in bytes. That is done only for
tokenizers whose tokens can cover fewer bytes than they stand for, and never more: a row whose lengths add up to
its text's is then exact, and any other row goes to the reference.
"""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate, chain
from typing import Any

import numpy as np
import orjson

from aligner_data.encoding.passage import MaskedIds, Passage, Span
from aligner_data.encoding.tokenizers.excerpts import excerpt
from aligner_data.encoding.tokenizers.metaspace import BAR, SPACE_TO_BAR, MetaspaceRewrite
from aligner_data.encoding.tokenizers.reference import ReferenceBackend
from aligner_data.encoding.tokenizers.vocabulary import Vocabulary, flatten
from aligner_data.encoding.tokenizers.words import WordCache
from aligner_data.errors import BadRow

# The reference takes about fifty times as long as fastokens, so these bound what the checks cost.
_CHECKED_EVERY = 1024  # rows
_CHECKED_CHARACTERS = 2048  # of such a row
_CHECKED_ODD_CHARACTERS = 256  # of the two oddest rows in each call
_PROBES = (
    "It's 3.14159, isn't it? I'LL say 1234567890 and they'Re $5,000!",
    "  two  spaces\tand a tab \n\n\n \r\n trailing   ",
    "def f(x):\n        return x**2  # //--> {'a': [1, 2]}\n",
    "naïve café Straße İstanbul ǅ ſ Привет مرحبا שלום नमस्ते สวัสดี 한국어 日本語、中文。",
    "e\u0301 \ufb01 \u00b2\u00bd\u0663 \u00a0\u2003\u3000\u200b\u2028\u0085\ufeff \u201cq\u201d\u2026",
    "\U0001f600 \U0001f469\u200d\U0001f469\u200d\U0001f467 \U0001f1eb\U0001f1f7\u2764\ufe0f",
    "a" * 300 + " " * 70 + "=" * 90 + "9" * 40,
)
_LAST_BYTE_LEVEL_LETTER = "\u0143"
_NOT_ASCII = re.compile("[^\0-\x7f]")


class FastMismatch(Exception):
    """A shortcut and the slow path disagree, so nothing that the shortcuts made of this source can be trusted."""


class FastBackend:
    """Tokenizes the passages that it can. Make one with `with_fastokens` or `with_word_cache`."""

    def __init__(
        self,
        encode: Callable[[str], bytes],
        byte_lengths: np.ndarray,
        vocabulary: Vocabulary,
        reference: ReferenceBackend,
        rewrite: MetaspaceRewrite | None = None,
    ) -> None:
        self._encode, self._byte_lengths, self._reference, self._rewrite = encode, byte_lengths, reference, rewrite
        self._nfc = {"type": "NFC"} in vocabulary.steps("normalizer")
        self._rows_until_check = 0
        added = [token["content"] for token in vocabulary.added_tokens]
        texts = [*_PROBES, "".join(added), *(f"a {token} b\n{token}\n{token}c" for token in added[:8] + added[-8:])]
        self._check([Passage(text, [(len(text) // 3, len(text) // 2 + 1)]) for text in texts if text])

    @classmethod
    def with_fastokens(cls, vocabulary: Vocabulary, reference: ReferenceBackend) -> "FastBackend | None":
        """A backend, or None for a tokenizer that fastokens cannot take. Raises `FastMismatch` if it fails a probe."""
        import fastokens

        rewrite = MetaspaceRewrite.of(vocabulary)
        definition = rewrite.definition if rewrite else vocabulary.definition
        byte_lengths = _byte_lengths(definition, vocabulary.size)
        if byte_lengths is None:
            return None
        with _one_thread():
            try:
                encode = fastokens.Tokenizer.from_json_str(_compact_json(definition)).encode_batch_flat
                encode(["one two " * 4096] * 2)
            except ValueError:
                return None
        # One row a call costs little more than a batch, and a refusal then costs only that row.
        return cls(lambda text: encode([text])[0], byte_lengths, vocabulary, reference, rewrite)

    @classmethod
    def with_word_cache(cls, vocabulary: Vocabulary, reference: ReferenceBackend) -> "FastBackend | None":
        """A backend that is ready at once, or None for a tokenizer whose words cannot be tokenized one by one."""
        byte_lengths = _byte_lengths(vocabulary.definition, vocabulary.size)
        if byte_lengths is None or not WordCache.fits(vocabulary):
            return None
        try:
            return cls(WordCache(vocabulary.backend).encode, byte_lengths, vocabulary, reference)
        except FastMismatch:  # Its pre-tokenizer has a pattern that does not start anew at each word.
            return None

    def tokenize(self, passages: list[Passage]) -> list[MaskedIds | None]:
        """Ids and a mask for each passage, or None where it takes the reference. Raises `FastMismatch`."""
        results, byte_counts, token_counts = self._tokenize(passages)
        done = np.flatnonzero(token_counts)
        if not len(done):
            return results
        checked = dict.fromkeys(done[self._rows_until_check :: _CHECKED_EVERY].tolist(), _CHECKED_CHARACTERS)
        self._rows_until_check = (self._rows_until_check - len(done)) % _CHECKED_EVERY
        # The row that is least like ASCII, and the one that is cut into the smallest tokens.
        character_counts = np.array([len(passage.text) for passage in passages])
        for ratio in (byte_counts[done] / character_counts[done], token_counts[done] / byte_counts[done]):
            checked.setdefault(int(done[ratio.argmax()]), _CHECKED_ODD_CHARACTERS)
        self._check([_oddest_part(passages[row], size) for row, size in checked.items()])
        return results

    def _tokenize(self, passages: list[Passage]) -> tuple[list[MaskedIds | None], np.ndarray, np.ndarray]:
        """The results, and each row's numbers of bytes and of tokens. A row without a result has no tokens."""
        buffers, byte_counts, row_spans = [], [], []
        encode = self._encode
        for passage in map(self._rewrite.apply, passages) if self._rewrite else passages:
            text = passage.text
            try:
                if passage.has_quotes or (self._nfc and not unicodedata.is_normalized("NFC", text)):
                    raise ValueError
                byte_count, spans = (len(text), passage.spans) if text.isascii() else _in_bytes(passage)
                buffers.append(encode(text))
            except ValueError:
                byte_count, spans = -1, []
                buffers.append(b"")
            byte_counts.append(byte_count)
            row_spans.append(spans)

        ids = np.frombuffer(bytearray().join(buffers), dtype="<i4")
        # In bytes, as if all rows were one text. In place and in 32 bits, this takes a third of the time.
        token_starts: np.ndarray = np.zeros(len(ids) + 1, dtype=np.int32 if sum(byte_counts) < 2**30 else np.int64)
        self._byte_lengths.astype(token_starts.dtype, copy=False).take(ids, out=token_starts[1:], mode="clip")
        token_starts.cumsum(out=token_starts)
        row_edges = [0, *accumulate([len(buffer) // 4 for buffer in buffers])]
        row_starts = token_starts[row_edges]
        exact = np.diff(row_starts) == byte_counts

        # The spans of a row that is not exact could reach into the next row.
        span_rows = np.repeat(np.arange(len(passages)), list(map(len, row_spans)))
        edges = np.fromiter(chain.from_iterable(chain.from_iterable(row_spans)), np.int64).reshape(-1, 2)
        edges = (edges + row_starts[span_rows][:, None])[exact[span_rows]].astype(token_starts.dtype)
        firsts = token_starts.searchsorted(edges[:, 0], side="right") - 1
        mask = np.zeros(len(ids), dtype=bool)
        for first, end in zip(firsts.tolist(), token_starts.searchsorted(edges[:, 1]).tolist(), strict=True):
            mask[first:end] = True
        rows = zip(row_edges, row_edges[1:], exact.tolist(), strict=False)
        results = [(ids[start:end], mask[start:end]) if is_exact else None for start, end, is_exact in rows]
        return results, np.array(byte_counts), np.diff(row_edges) * exact

    def _check(self, passages: list[Passage]) -> None:
        for passage, result in zip(passages, self._tokenize(passages)[0], strict=True):
            if result is None:
                continue
            expected = self._reference.tokenize(passage)
            if isinstance(expected, BadRow) or not all(map(np.array_equal, result, expected)):
                raise FastMismatch(f"The fast tokenizer is wrong for the text that starts {passage.text[:200]!r}.")


def _in_bytes(passage: Passage) -> tuple[int, list[Span]]:
    """The text's length, and its spans, in bytes of UTF-8."""
    text, spans, done, offset = passage.text, [], 0, 0
    for start, end in passage.spans:
        byte_start = offset + len(text[done:start].encode())
        done, offset = end, byte_start + len(text[start:end].encode())
        spans.append((byte_start, offset))
    return offset + len(text[done:].encode()), spans


def _oddest_part(passage: Passage, size: int) -> Passage:
    """`size` characters from just before the first that is not ASCII, or else the last."""
    found = None if passage.text.isascii() else _NOT_ASCII.search(passage.text)
    start = max(0, min(found.start() - size // 8 if found else len(passage.text), len(passage.text) - size))
    return excerpt(passage, start, start + size)


def _compact_json(definition: dict[str, Any]) -> str:
    """With each merge as "a b" where that is unambiguous, which fastokens reads in less time and memory than a pair."""
    model = definition["model"]
    if all(type(merge) is list for merge in model["merges"][:1]) and " " not in "".join(model["vocab"]):
        definition = definition | {"model": model | {"merges": list(map(" ".join, model["merges"]))}}
    return orjson.dumps(definition).decode()


def _byte_lengths(definition: dict[str, Any], size: int) -> np.ndarray | None:
    """The fewest bytes of text that each id can stand for, or None if the tokenizer may add text of its own."""
    model = definition["model"]
    normalizers, splitters = flatten(definition["normalizer"]), flatten(definition["pre_tokenizer"])
    byte_level = sum(step["type"] == "ByteLevel" for step in splitters)
    has_bars = SPACE_TO_BAR in normalizers
    if (
        model["type"] != "BPE"
        or model.get("continuing_subword_prefix")
        or model.get("end_of_word_suffix")
        or byte_level + has_bars > 1
        or any(step not in ({"type": "NFC"}, SPACE_TO_BAR) for step in normalizers)
        or any(step["type"] not in ("ByteLevel", "Split", "Digits") for step in splitters)
        or any(step.get("add_prefix_space") for step in splitters)
    ):
        return None

    def length(token: str) -> int:
        return len((token.replace(BAR, " ") if has_bars else token).encode())

    entries: dict[str, int] = model["vocab"]
    lengths = np.zeros(size, dtype=np.int32)
    lengths[np.fromiter(entries.values(), np.int64)] = np.fromiter(
        map(len if byte_level else length, entries), np.int64
    )
    for token in definition["added_tokens"]:
        # One that is spelled in ByteLevel's alphabet may also come from the model, at one byte a character.
        is_ambiguous = byte_level and token["content"] in entries and max(token["content"]) <= _LAST_BYTE_LEVEL_LETTER
        lengths[token["id"]] = len(token["content"]) if is_ambiguous else length(token["content"])
    if model.get("byte_fallback"):
        lengths[[entries[name] for byte in range(256) if (name := f"<0x{byte:02X}>") in entries]] = 1
    if model.get("unk_token") in entries:
        lengths[entries[model["unk_token"]]] = 0
    return lengths


@contextmanager
def _one_thread() -> Iterator[None]:
    """`fastokens` sizes its pool from this variable, once, at its first large batch."""
    name = "FASTOKENS_BPE_THREADS"
    is_ours = name not in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[name]
