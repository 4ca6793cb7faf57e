"""Samples completions for a left-padded micro-batch of prompts."""

import inspect
import random
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

# In log-probability: well above float32's rounding in a deep model.
_PROBE_TOLERANCE = 2e-3


@torch.no_grad()
def sample_completions(
    model: Any,
    micro_batch: Mapping[str, Any],
    generators: Sequence[random.Random],
    max_new_tokens: int,
    stop_ids: Collection[int],
) -> list[list[int]]:
    """Each left-padded row's new tokens, with its stop token, drawn from the model's own distribution.

    `model.generate` has one generator for a whole batch. With one a row, a completion does not depend on the rank
    or on the rows beside it.
    """
    decoder, input_ids = _Decoder(model, micro_batch["attention_mask"]), micro_batch["input_ids"]
    completions: list[list[int]] = [[] for _ in generators]
    for _ in range(max_new_tokens):
        cumulative = decoder.next_logits(input_ids).double().softmax(-1).cumsum(-1)
        draws = cumulative.new_tensor([[generator.random()] for generator in generators])
        input_ids = torch.searchsorted(cumulative, draws).clamp(max=cumulative.shape[-1] - 1)
        for completion, token in zip(completions, input_ids[:, 0].tolist(), strict=True):
            if not completion or completion[-1] not in stop_ids:
                completion.append(token)
        if all(completion[-1] in stop_ids for completion in completions):
            break
    return completions


@torch.no_grad()
def samples_as_it_scores(model: Any) -> bool:
    """Whether sampling, with left padding and a cache, sees the distribution of a plain forward pass."""
    tokens = torch.tensor([[5, 6, 7, 8, 9, 10]], device=model.device)
    plain = model(input_ids=tokens, use_cache=False).logits[0, 2:]
    prompt = torch.nn.functional.pad(tokens[:, :3], (2, 0))
    decoder = _Decoder(model, prompt != 0)
    try:
        cached = torch.cat([decoder.next_logits(ids) for ids in (prompt, *tokens[:, 3:].split(1, dim=1))])
    except (KeyError, TypeError, ValueError, RuntimeError):
        return False  # It takes other arguments, or keeps its cache under another name.
    return torch.allclose(cached.log_softmax(-1), plain.log_softmax(-1), atol=_PROBE_TOLERANCE, rtol=0)


class _Decoder:
    """Takes the left-padded prompts and then a token a row at a time, and keeps the model's cache."""

    def __init__(self, model: Any, attention_mask: torch.Tensor) -> None:
        self._model, self._attention_mask = model, attention_mask.long()
        self._position_ids = (self._attention_mask.cumsum(-1) - 1).clamp(min=0)
        # Releases of transformers 5 differ in what they call the cache.
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._cache = None

    def next_logits(self, input_ids: torch.Tensor) -> torch.Tensor:
        output = self._model(
            input_ids=input_ids,
            attention_mask=self._attention_mask,
            position_ids=self._position_ids,
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_name: self._cache},
        )
        self._cache, self._position_ids = output[self._cache_name], self._position_ids[:, -1:] + 1
        self._attention_mask = torch.nn.functional.pad(self._attention_mask, (0, 1), value=1)
        return output.logits[:, -1]
