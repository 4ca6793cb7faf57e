"""Turns a Batch of prompts into sampled completions with their rewards."""

import math
import numbers
import random
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import hydra.utils
import torch
from torch.nn.utils.rnn import pad_sequence

from aligner_data import Batch, DataModule, SampleId
from aligner_data.errors import ConfigError, suggest
from aligner_data.training import ranks, rewards
from aligner_data.training.generation import sample_completions
from aligner_data.training.scoring import NO_LABEL


@dataclass(frozen=True)
class Rollout:
    """One generation. `key` is its group and its place in the group, the same on any topology."""

    key: tuple[int, int]
    prompt: list[int]
    completion: list[int]
    reward: float


class RolloutMaker:
    """Samples from a model and scores the text with the function that `ppo.reward` names."""

    def __init__(self, model: Any, data: DataModule, reward_name: str) -> None:
        self._model, self._config, self._reward_name = model, data.config, reward_name
        self._tokenizer = data.tokenizer
        self._reward_function = _reward_function(reward_name)
        model_stops = model.generation_config.eos_token_id
        stops = [self._tokenizer.eos_token_id, *(model_stops if isinstance(model_stops, list) else [model_stops])]
        self._stops = {stop for stop in stops if stop is not None}

    def __call__(self, batch: Batch, *, training: bool) -> list[Rollout]:
        """Sample and score this rank's generations."""
        keys, generators, places = [], [], Counter[int]()
        for sample_id, part, group in zip(batch.sample_ids, batch.sample_parts, batch.group_ids, strict=True):
            keys.append((group, places[group]))
            # Part 0 goes unnamed, so that a stored run keeps its validation draws.
            draw = group if training else (*sample_id, part) if part else tuple(sample_id)
            generators.append(random.Random(f"{self._config.seed} {draw} {places[group]}"))
            places[group] += 1
        completions: list[list[int]] = []
        for micro_batch, ids in zip(batch.micro_batches, batch.micro_batch_ids, strict=True):
            if real := [row for row, sample_id in enumerate(ids) if sample_id is not None]:
                prompts = {name: tensor[real] for name, tensor in micro_batch.items()}
                own = generators[len(completions) :][: len(real)]
                completions += sample_completions(self._model, prompts, own, self._config.max_new_tokens, self._stops)
        scores = map(self._reward, completions, batch.extras, batch.sample_ids)
        return [*map(Rollout, keys, [prompt["input_ids"] for prompt in batch.prompts or ()], completions, scores)]

    def _reward(self, completion: list[int], extras: dict[str, Any], sample_id: SampleId) -> float:
        text = self._tokenizer.decode(completion, skip_special_tokens=True)
        place = f"ppo.reward={self._reward_name}, on row {sample_id.row} of {sample_id.source}"
        try:
            reward = self._reward_function(text, extras)
        except ConfigError as error:
            raise ConfigError(f"{place}: {error}") from error
        except Exception as error:
            raised_at = traceback.extract_tb(error.__traceback__)[-1]
            where = "" if raised_at.filename == __file__ else f" at {raised_at.filename}:{raised_at.lineno}"
            raise ConfigError(
                f"{place}, raised {error!r}{where}. Make it a function (completion, extras) -> float that can score "
                f"this row, whose extras has the keys {list(extras)}."
            ) from error
        if not isinstance(reward, numbers.Real) or not math.isfinite(reward):
            raise ConfigError(f"{place}, returned {reward!r}. Make it return a finite float.")
        return float(reward)


def _reward_function(name: str) -> Any:
    if name in rewards.__all__:
        return getattr(rewards, name)
    if "." not in name:
        raise ConfigError(
            f"ppo.reward={name} is not a reward of this package. {suggest(name, rewards.__all__)} Name a function of "
            "your own as module.function."
        )
    try:
        function = hydra.utils.get_object(name)
    except (ImportError, ValueError) as error:
        raise ConfigError(
            f"ppo.reward={name} cannot be imported. Name a function as package.module.function, "
            f"and put its folder on PYTHONPATH. {error}"
        ) from error
    if not callable(function):
        raise ConfigError(f"ppo.reward={name} is not a function. Name one as package.module.function.")
    return function


def collate(rollouts: Sequence[Rollout]) -> dict[str, torch.Tensor]:
    """Rollouts as a padded micro-batch, whose labels are the completions."""

    def padded(rows: list[list[int]], padding: int) -> torch.Tensor:
        tensors = [torch.tensor(row) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=padding).to(ranks.device())

    # No attention mask is needed: a causal model never looks at the padding to a token's right.
    return {
        "input_ids": padded([rollout.prompt + rollout.completion for rollout in rollouts], 0),
        "labels": padded([[NO_LABEL] * len(rollout.prompt) + rollout.completion for rollout in rollouts], NO_LABEL),
    }
