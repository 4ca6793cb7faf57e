"""Reads a record that is already token ids."""

from typing import Any

import numpy

from aligner_data.errors import BadRow, show
from aligner_data.reading.records.example import Tokens
from aligner_data.reading.records.schemas.columns import LOSS_MASKS
from aligner_data.reading.records.values import as_list, is_empty

_IGNORED_LABEL = -100


def read_tokens(fields: dict[str, Any]) -> Tokens:
    """The ids without their padding. A token carries loss only if every mask in the record says so."""
    ids = _integers(fields["input_ids"], "input_ids")
    if len(ids) and ids.min() < 0:
        raise BadRow(f"input_ids holds {ids.min()}, but an id is not negative.")
    if not is_empty(fields.get("seq_lengths")) and len(as_list(fields["seq_lengths"], "seq_lengths")) > 1:
        raise BadRow(
            "the row packs several samples, as its seq_lengths or seq_start_id says, and they would attend to each "
            "other. Use the unpacked data, return a record for each sample from data.transform, or list the column in "
            "data.ignore."
        )
    masks = [_flags(fields[name], name, len(ids)) for name in LOSS_MASKS if name in fields]
    if "labels" in fields:
        labels = _integers(fields["labels"], "labels", len(ids))
        masks.append(labels != _IGNORED_LABEL)
    real = _flags(fields["attention_mask"], "attention_mask", len(ids)) if "attention_mask" in fields else None
    if "labels" in fields and ((labels != ids) & masks[-1] & (True if real is None else real)).any():
        raise BadRow("labels must repeat input_ids without a shift, with -100 where there is no loss.")
    loss_mask = numpy.logical_and.reduce(masks) if masks else None
    if real is None:
        return Tokens(ids, loss_mask)
    return Tokens(ids[real], None if loss_mask is None else loss_mask[real])


def _array(value: Any, name: str, length: int | None) -> Any:
    try:
        array = numpy.asarray(value if hasattr(value, "__array__") else as_list(value, name))
    except ValueError:
        array = None
    if array is None or array.ndim != 1 or (len(array) and array.dtype.kind not in "biuf"):
        raise BadRow(f"{name} is {show(value)}, but must be a flat list of integers.")
    if length is not None and len(array) != length:
        raise BadRow(f"{name} has {len(array)} entries and input_ids has {length}. They must be equally long.")
    return array


def _integers(value: Any, name: str, length: int | None = None) -> Any:
    array = _array(value, name, length)
    if not len(array):
        return array.astype(numpy.int64)
    if array.dtype.kind not in "iu":
        raise BadRow(f"{name} is {show(value)}, but must be a flat list of integers.")
    return array


def _flags(value: Any, name: str, length: int) -> Any:
    array = _array(value, name, length)
    flags = array == 1
    if not (flags | (array == 0)).all():
        raise BadRow(f"{name} is {show(value)}, but must hold only 0 and 1.")
    return flags
