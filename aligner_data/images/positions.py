"""The positions of a pack, for a model that gives the tokens of an image positions in three dimensions."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from aligner_data.errors import ConfigError
from aligner_data.images.processor import Processor


class PackPositions:
    """Asks the model's own `get_rope_index`, which needs no weights.

    A model that is told which tokens are an image's uses that either for their positions, or to let them attend to
    later tokens. A mask of the second kind undoes a pack's boundaries.

    Raises:
        ConfigError: The model cannot take packs.
    """

    def __init__(self, processor: Processor) -> None:
        self._processor, self._model = processor, None
        if any(processor.token_inputs.values()):
            self._model = next(filter(self._fits, _models(processor.processor)), None)
            if self._model is None:
                raise ConfigError(
                    f"The model of {type(processor.processor).__name__} reads {' and '.join(processor.token_inputs)} "
                    "and has no get_rope_index, so in a pack its samples would attend to later tokens. Set "
                    "data.pack_to=null, and data.global_batch_size in place of any data.global_batch_tokens."
                )

    def of(self, pack: Mapping[str, Any]) -> torch.Tensor:
        """The `position_ids` of a pack that has all its other inputs: its own, then any that the model adds."""
        own = pack["position_ids"]
        if self._model is None:
            return own
        lengths = pack["cu_seq_lens_q"].diff()
        rows = {
            name: pad_sequence(list(pack[name][0].split(lengths.tolist())), batch_first=True)
            for name in ("input_ids", *self._processor.token_inputs)
        }
        is_token = torch.arange(int(lengths.max())) < lengths[:, None]
        found = _rope_index(self._model, {**pack, **rows, "attention_mask": is_token.long()})
        return torch.cat([own, found[:, is_token]])[:, None]

    def _fits(self, model: Any) -> bool:
        """Whether the model counts an image's tokens as the processor does."""
        image, ids = self._processor.blank
        input_ids = torch.from_numpy(ids)[None]
        inputs = {**self._processor.inputs([[image]])[0], **self._processor.inputs_of_tokens(input_ids)}
        with suppress(RuntimeError, TypeError):
            _rope_index(model, {**inputs, "input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)})
            return True
        return False


def _rope_index(model: Any, inputs: Mapping[str, Any]) -> torch.Tensor:
    names = inspect.signature(model.get_rope_index).parameters
    return model.get_rope_index(**{name: inputs[name] for name in names if name in inputs})[0]


def _models(processor: Any) -> Iterator[Any]:
    """Models without weights that have `get_rope_index`: that of the processor's folder, then its family's default."""
    from transformers import CONFIG_MAPPING, MODEL_MAPPING, AutoConfig

    configs = []
    if name := processor.tokenizer.name_or_path:
        with suppress(OSError, ValueError):
            configs.append(AutoConfig.from_pretrained(name, trust_remote_code=False))
    families = (kind.__module__.rpartition(".processing_")[2] for kind in type(processor).__mro__)
    configs += [CONFIG_MAPPING[family]() for family in families if family in CONFIG_MAPPING]
    for config in configs:
        if hasattr(kind := MODEL_MAPPING.get(type(config), None), "get_rope_index"):
            with torch.device("meta"), torch.random.fork_rng(devices=[]):
                model = kind(config)
            yield model
