"""Samples completions for a left-padded micro-batch of prompts."""

import inspect
import random
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch


@torch.no_grad()
def sample_completions(
    model: Any,
    micro_batch: Mapping[str, Any],
    generators: Sequence[random.Random],
    max_new_tokens: int,
    stop_ids: Collection[int],
) -> list[list[int]]:
    """Each row's new tokens, with its stop token, drawn from the model's own distribution.

    `model.generate` has one generator for a whole batch. With one a row, a completion does not depend on the rank
    or on the rows beside it.
    """
    input_ids, attention_mask = micro_batch["input_ids"], micro_batch["attention_mask"].long()
    position_ids = (attention_mask.cumsum(-1) - 1).clamp(min=0)
    completions: list[list[int]] = [[] for _ in generators]
    # Releases of transformers 5 differ in what they call the cache.
    cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = None
    for _ in range(max_new_tokens):
        output = model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            use_cache=True,
            logits_to_keep=1,
            **{cache_name: cache},
        )
        cumulative = output.logits[:, -1].double().softmax(-1).cumsum(-1)
        draws = cumulative.new_tensor([[generator.random()] for generator in generators])
        input_ids = torch.searchsorted(cumulative, draws).clamp(max=cumulative.shape[-1] - 1)
        for completion, token in zip(completions, input_ids[:, 0].tolist(), strict=True):
            if not completion or completion[-1] not in stop_ids:
                completion.append(token)
        if all(completion[-1] in stop_ids for completion in completions):
            break
        cache, position_ids = output[cache_name], position_ids[:, -1:] + 1
        attention_mask = torch.nn.functional.pad(attention_mask, (0, 1), value=1)
    return completions
