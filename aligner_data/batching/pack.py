"""`pack`: balancing and packing sequences that were made at run time, such as an RL step's rollouts."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
import torch

from aligner_data.batching import LAYOUTS
from aligner_data.batching.batch import Batch, SampleId
from aligner_data.batching.deal import deal_packed
from aligner_data.batching.sequences import INPUT_IDS, LOSS_MASK, Sequences, concatenate, filler
from aligner_data.errors import ConfigError, DataError, suggest
from aligner_data.topology import Topology

_SOURCE = "samples"
_LAYOUT_KEYS = {
    *("tokens", "labels", "shift_labels", "position_ids", "attention_mask", "seq_idx", "packed_seq_params"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "use_cache", "num_items_in_batch"),
}


def pack(
    samples: Sequence[Mapping[str, Any]],
    *,
    pack_to: int,
    pad_id: int,
    layout: str = "huggingface",
    topology: Topology | None = None,
) -> Batch:
    """Balance sequences over the ranks, and pack this rank's share into micro-batches.

    Every rank passes the same whole step, so gather the sequences first if each rank made its own. The ranks then agree
    on the deal without any communication, which also means that a list that differs between them goes unnoticed.

    Args:
        samples: A dict for each sequence, with `input_ids`, `loss_mask` and any other arrays that have a value for
            each token, such as `advantages`. Lists, numpy arrays and tensors will do. All are unshifted: entry i is
            about token i.
        pack_to: The most tokens in a micro-batch.
        pad_id: The token that pads, and that fills a rank which has no sample.
        layout: `huggingface` or `megatron`.
        topology: This process's ranks. By default they are detected.

    Returns:
        This rank's share, on the CPU. Each of its ids has the sample's place in `samples` as its `row`. The other
        arrays keep their name and type, and are aligned as `labels` is, with 0 in the padding.

    Raises:
        ConfigError: An argument cannot work, or a sample is longer than `pack_to`.
        DataError: A sample lacks a key, or one of its arrays has another length than its `input_ids`.

    Example:
        >>> rollout = {"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1], "advantages": [0.0, 0.5, 0.5]}
        >>> pack([rollout, rollout], pack_to=8, pad_id=0).micro_batches[0]["advantages"]
        tensor([[0.0000, 0.5000, 0.5000, 0.0000, 0.5000, 0.5000]])
    """
    if layout not in LAYOUTS:
        raise ConfigError(f"pack: layout={layout} is not known. {suggest(layout, LAYOUTS)}")
    for name, value, least in (("pack_to", pack_to, 2), ("pad_id", pad_id, 0)):
        if not isinstance(value, int | np.integer) or value < least:
            raise ConfigError(f"pack: {name}={value!r} cannot work. Pass a whole number, {least} or more.")
    topology = topology or Topology.detect()
    chosen = LAYOUTS[layout](
        use="predict",
        pad_id=pad_id,
        pack_to=pack_to,
        max_length=pack_to,
        cp_rank=topology.cp_rank,
        cp_size=topology.cp_size,
    )
    step, dtypes = _joined(samples)
    costs, capacity = chosen.packed_length(step.lengths), chosen.capacity or 0
    if costs.max() > capacity:
        raise ConfigError(
            f"pack: sample {costs.argmax()} takes {costs.max()} tokens, more than pack_to={pack_to}, and nothing is "
            "cut. Raise pack_to."
        )
    deal = deal_packed(costs, ranks=topology.dp_size, capacity=capacity, balance=True)
    places = [sorted(each) for each in deal[topology.dp_rank]]
    own = concatenate([step, filler(step.columns, 1, pad_id)]).take(np.fromiter(chain(*places), np.intp))
    is_target = step.columns[LOSS_MASK] != 0
    loss_tokens = int(is_target.sum() - is_target[step.starts].sum())
    micro_batches = chosen.micro_batches(own, [*map(len, places)])
    for micro_batch in micro_batches:
        micro_batch |= {name: micro_batch[name].to(dtype) for name, dtype in dtypes.items()}
        micro_batch |= chosen.loss_scale(loss_tokens)
    ids = [SampleId(_SOURCE, place) for place in range(len(samples))]
    real = [place for place in chain(*places) if place < len(ids)]
    return Batch(
        micro_batches=micro_batches,
        micro_batch_ids=[[ids[place] if place < len(ids) else None for place in each] for each in places],
        extras=[{} for _ in real],
        group_ids=real,
        global_sample_ids=ids,
        global_loss_tokens=loss_tokens,
        span=None,
    )


def _joined(samples: Sequence[Mapping[str, Any]]) -> tuple[Sequences, dict[str, torch.dtype]]:
    """The samples end to end, and the type of each array that is the user's own."""
    if not isinstance(samples, Sequence) or not samples:
        raise DataError("pack: samples must be a list with a dict for each sequence of the whole step, at least one.")
    rows = [_tensors(number, sample) for number, sample in enumerate(samples)]
    for number, row in enumerate(rows):
        for name in row.keys() ^ rows[0].keys():
            raise DataError(f"pack: only one of samples 0 and {number} has {name}. Give every sample the same keys.")
        for name in (name for name in row if row[name].shape[1:] != rows[0][name].shape[1:]):
            raise DataError(
                f"pack: a token's {name} has one shape in sample 0 and another in {number}. Pad them alike."
            )
    columns, dtypes = {}, {}
    for name in rows[0]:
        dtypes[name] = reduce(torch.promote_types, {row[name].dtype for row in rows})
        # numpy has no bfloat16, and float32 holds each of its values.
        dtype = torch.float32 if dtypes[name] == torch.bfloat16 else dtypes[name]
        columns[name] = torch.cat([row[name].to(dtype) for row in rows]).numpy()
    del dtypes[INPUT_IDS], dtypes[LOSS_MASK]
    return Sequences(columns, np.array([len(row[INPUT_IDS]) for row in rows])), dtypes


def _tensors(number: int, sample: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    where = f"pack: sample {number}"
    if not isinstance(sample, Mapping) or not {INPUT_IDS, LOSS_MASK} <= sample.keys():
        raise DataError(f"{where} must be a dict with input_ids and loss_mask.")
    for name in _LAYOUT_KEYS.intersection(sample):
        raise DataError(f"{where} has {name}, which a packed micro-batch makes or must not have. Remove or rename it.")
    row = {}
    for name, values in sample.items():
        try:
            row[name] = torch.as_tensor(values.copy() if isinstance(values, np.ndarray) else values).detach().cpu()
        except (TypeError, ValueError, RuntimeError) as error:
            raise DataError(f"{where}: {name} is not an array of numbers ({error}). Keep it out of the dict.") from None
    ids = row[INPUT_IDS]
    if ids.ndim != 1 or len(ids) < 2 or ids.is_floating_point() or row[LOSS_MASK].ndim != 1:
        raise DataError(f"{where}: input_ids must be a flat list of at least two token ids, and loss_mask flat too.")
    if not ((mask := row[LOSS_MASK].double()).isfinite() & (mask >= 0)).all():
        raise DataError(f"{where}: loss_mask has a negative or non-finite value. Use 0 for a token without loss.")
    row[INPUT_IDS] = ids.long()
    for name, values in row.items():
        if values.shape[:1] != ids.shape:
            raise DataError(
                f"{where}: {name} has the shape {list(values.shape)}, but there are {len(ids)} tokens. Give one value "
                "for each token, those of the prompt included."
            )
    return row
