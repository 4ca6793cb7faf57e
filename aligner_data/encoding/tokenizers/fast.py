"""Passages to ids and masks by `fastokens`, checked against the reference.

`fastokens` gives no offsets, so they are summed from each token's length in bytes. That is done only for
tokenizers whose tokens can cover fewer bytes than they stand for, and never more: a row whose lengths add up to
its text's is then exact, and any other row goes to the reference.
"""

import os
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
import orjson

from aligner_data.encoding.passage import MaskedIds, Passage, Span
from aligner_data.encoding.tokenizers.reference import ReferenceBackend
from aligner_data.encoding.tokenizers.vocabulary import Vocabulary
from aligner_data.errors import BadRow

_CHECKED_EVERY = 256  # rows; checking costs over ten times what tokenizing does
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
_SPACE_TO_BAR = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


class FastMismatch(Exception):
    """`fastokens` and the reference disagree, so nothing that it made of this source can be trusted."""


class FastBackend:
    """Tokenizes the passages that it can, about ten times as fast as the reference."""

    def __init__(self, tokenizer: Any, byte_lengths: np.ndarray, reference: ReferenceBackend, *, nfc: bool) -> None:
        self._tokenizer, self._byte_lengths, self._reference, self._nfc = tokenizer, byte_lengths, reference, nfc

    @classmethod
    def build(cls, vocabulary: Vocabulary, reference: ReferenceBackend) -> "FastBackend | None":
        """A backend that has passed the probes, or None for a tokenizer that it cannot take."""
        import fastokens

        byte_lengths = _byte_lengths(vocabulary)
        if byte_lengths is None:
            return None
        with _one_thread():
            try:
                tokenizer = fastokens.Tokenizer.from_json_str(orjson.dumps(vocabulary.definition).decode())
                tokenizer.encode_batch_flat(["one two " * 4096] * 2)
            except ValueError:
                return None
        backend = cls(tokenizer, byte_lengths, reference, nfc={"type": "NFC"} in vocabulary.steps("normalizer"))
        added = [token["content"] for token in vocabulary.added_tokens]
        texts = [*_PROBES, "".join(added), *(f"a {token} b\n{token}\n{token}c" for token in added[:8] + added[-8:])]
        probes = [Passage(text, [(len(text) // 3, len(text) // 2 + 1)]) for text in texts if text]
        for probe, result in zip(probes, backend._tokenize(probes)[0], strict=True):
            backend._compare(probe, result)
        return backend

    def tokenize(self, passages: list[Passage]) -> list[MaskedIds | None]:
        """Ids and a mask for each passage, or None where it takes the reference. Raises `FastMismatch`."""
        results, byte_counts = self._tokenize(passages)
        for row in _sample(passages, results, byte_counts):
            self._compare(passages[row], results[row])
        return results

    def _tokenize(self, passages: list[Passage]) -> tuple[list[MaskedIds | None], list[int]]:
        buffers, byte_counts, span_rows = [], [], []
        spans: list[Span] = []
        for row, passage in enumerate(passages):
            text = passage.text
            try:
                # One row a call costs no more than a batch, and a refusal then costs only that row.
                skipped = passage.has_quotes or (self._nfc and not unicodedata.is_normalized("NFC", text))
                buffer = b"" if skipped else self._tokenizer.encode_batch_flat([text])[0]
            except ValueError:
                buffer = b""
            buffers.append(buffer)
            if not buffer:
                byte_counts.append(-1)
                continue
            byte_count, byte_spans = (len(text), passage.spans) if text.isascii() else _in_bytes(passage)
            byte_counts.append(byte_count)
            spans += byte_spans
            span_rows += [row] * len(byte_spans)

        ids = np.frombuffer(bytearray().join(buffers), dtype="<i4")
        token_starts = np.zeros(len(ids) + 1, dtype=np.int64)  # in bytes, as if all rows were one text
        np.cumsum(self._byte_lengths.take(ids), out=token_starts[1:])
        row_edges = [0, *accumulate(len(buffer) // 4 for buffer in buffers)]
        row_starts = token_starts[row_edges]
        exact = np.diff(row_starts) == byte_counts

        # The spans of a row that is not exact could reach into the next row.
        edges = (np.array(spans, dtype=np.int64).reshape(-1, 2) + row_starts[span_rows][:, None])[exact[span_rows]]
        firsts = token_starts.searchsorted(edges[:, 0], side="right") - 1
        mask = np.zeros(len(ids), dtype=bool)
        for first, end in zip(firsts.tolist(), token_starts.searchsorted(edges[:, 1]).tolist(), strict=True):
            mask[first:end] = True
        rows = zip(row_edges, row_edges[1:], exact.tolist(), strict=False)
        return [(ids[start:end], mask[start:end]) if is_exact else None for start, end, is_exact in rows], byte_counts

    def _compare(self, passage: Passage, result: MaskedIds | None) -> None:
        if result is None:
            return
        try:
            expected = self._reference.tokenize(passage)
        except BadRow as error:
            raise FastMismatch(f"fastokens takes a text that the tokenizer does not. {error}") from error
        for name, fast, reference in zip(("ids", "loss flags"), result, expected, strict=True):
            if not np.array_equal(fast, reference):
                shared = min(len(fast), len(reference))
                at = int(np.append(fast[:shared] != reference[:shared], True).argmax())
                raise FastMismatch(
                    f"fastokens gives the {name} {fast[at : at + 4].tolist()} where the tokenizer gives "
                    f"{reference[at : at + 4].tolist()}, from token {at} of the text that starts {passage.text[:60]!r}."
                )


def _in_bytes(passage: Passage) -> tuple[int, list[Span]]:
    """The text's length, and its spans, in bytes of UTF-8."""
    text, spans, done, offset = passage.text, [], 0, 0
    for start, end in passage.spans:
        byte_start = offset + len(text[done:start].encode())
        done, offset = end, byte_start + len(text[start:end].encode())
        spans.append((byte_start, offset))
    return offset + len(text[done:].encode()), spans


def _sample(passages: list[Passage], results: list[MaskedIds | None], byte_counts: list[int]) -> set[int]:
    """Evenly spaced rows, with the one least like ASCII and the one cut into the smallest tokens."""
    token_counts = {row: len(result[0]) for row, result in enumerate(results) if result is not None}
    if not token_counts:
        return set()
    return {
        *list(token_counts)[::_CHECKED_EVERY],
        max(token_counts, key=lambda row: byte_counts[row] / len(passages[row].text)),
        max(token_counts, key=lambda row: token_counts[row] / byte_counts[row]),
    }


def _byte_lengths(vocabulary: Vocabulary) -> np.ndarray | None:
    """The fewest bytes of text that each id can stand for, or None if the tokenizer may add text of its own."""
    model, normalizers = vocabulary.definition["model"], vocabulary.steps("normalizer")
    splitters = vocabulary.steps("pre_tokenizer")
    byte_level = sum(step["type"] == "ByteLevel" for step in splitters)
    has_bars = _SPACE_TO_BAR in normalizers
    if (
        model["type"] != "BPE"
        or model.get("continuing_subword_prefix")
        or model.get("end_of_word_suffix")
        or byte_level + has_bars > 1
        or any(step not in ({"type": "NFC"}, _SPACE_TO_BAR) for step in normalizers)
        or any(step["type"] not in ("ByteLevel", "Split", "Digits") for step in splitters)
        or any(step.get("add_prefix_space") for step in splitters)
    ):
        return None

    def length(token: str) -> int:
        return len((token.replace("▁", " ") if has_bars else token).encode())

    entries: dict[str, int] = model["vocab"]
    lengths = np.zeros(vocabulary.size, dtype=np.int32)
    lengths[list(entries.values())] = list(map(len if byte_level else length, entries))
    for token in vocabulary.added_tokens:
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
