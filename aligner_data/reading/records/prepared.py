"""Reads a row that a trainer has tokenized already, and that no rule of ours may change or refuse."""

from collections.abc import Mapping
from typing import Any

import numpy

from aligner_data.errors import BadRow, Dropped
from aligner_data.reading.records.example import Example, Tokens

PREPARED = "prepared"  # the schema's name


def read_prepared(row: Mapping[str, Any]) -> list[Example | Dropped]:
    """An example for each of the row's `samples`. `aligner_data.huggingface` writes such rows.

    A sample has `input_ids` and perhaps `loss_mask`, each a list for each side, and perhaps `values` and `extras`. The
    row's `prompt` holds the messages that its prompt hash is taken from. With no sample, `dropped` gives the reason.
    """
    if not isinstance(row, Mapping) or "samples" not in row:
        raise BadRow("schema=prepared is only for the rows that with_data_module writes. Remove it.")
    if not row["samples"]:
        raise Dropped(row["dropped"])
    return [_example(sample, row.get("prompt")) for sample in row["samples"]]


def _example(sample: Mapping[str, Any], prompt: list[dict[str, Any]] | None) -> Example:
    masks = sample.get("loss_mask") or [None] * len(sample["input_ids"])
    sides = tuple(
        Tokens(
            numpy.array(ids, numpy.int64),
            None if mask is None else numpy.array(mask, bool),
            verbatim=True,
            prompt=prompt,
        )
        for ids, mask in zip(sample["input_ids"], masks, strict=True)
    )
    return Example(sides, extras=sample.get("extras") or {}, values=sample.get("values") or {})
