"""Proximal policy optimisation (Schulman et al., 2017) with a value head and a KL penalty on each token."""

import copy
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from aligner_data import Batch, DataModule, DataState
from aligner_data.config.training import PpoConfig
from aligner_data.training import ranks
from aligner_data.training.optimizer import Optimizer
from aligner_data.training.ranks import Metrics
from aligner_data.training.rollouts import Rollout, RolloutMaker, collate
from aligner_data.training.scoring import score_targets

_GAE_LAMBDA = 0.95
_VALUE_LOSS_WEIGHT = 0.1

Item = TypeVar("Item")


@dataclass
class _Experience:
    """A rollout with one entry a completion token, as the policy that sampled it saw them."""

    rollout: Rollout
    log_probs: torch.Tensor
    advantages: torch.Tensor
    returns: torch.Tensor


def generalized_advantages(rewards: Sequence[float], values: Sequence[float], gae_lambda: float) -> list[float]:
    """Estimate advantages with no discount, for an episode that ends after its last token."""
    advantages, advantage, next_value = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        advantage = reward + next_value - value + gae_lambda * advantage
        advantages.append(advantage)
        next_value = value
    return advantages[::-1]


def clipped_policy_loss(ratios: torch.Tensor, advantages: torch.Tensor, clip_range: float) -> torch.Tensor:
    """Each token's loss from its new probability over its old one. A large change is no longer rewarded."""
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip_range, 1 + clip_range) * advantages)


class Ppo:
    """One step is one rollout and its inner epochs, so no rollout is in flight at a checkpoint. Dropout is off."""

    def __init__(self, model: Any, data: DataModule, config: PpoConfig) -> None:
        self._config = config
        self._micro_batch_size = data.config.micro_batch_size * data.config.samples_per_prompt
        self._make_rollouts = RolloutMaker(model, data, config.reward)
        value_head = torch.nn.Linear(model.get_output_embeddings().in_features, 1, bias=False)
        torch.nn.init.zeros_(value_head.weight)
        reference = copy.deepcopy(model).requires_grad_(False)
        self.modules = torch.nn.ModuleDict({"policy": model, "reference": reference, "value_head": value_head}).eval()

    def train_step(self, batch: Batch, state: DataState, optimizer: Optimizer, metrics: Metrics) -> None:
        """Sample the step's completions, then update once for each minibatch of each inner epoch."""
        rollouts = self._make_rollouts(batch, training=True)
        ours = {experience.rollout.key: experience for experience in self._experiences(rollouts, metrics)}
        _whiten_advantages(list(ours.values()))
        # Minibatches are cut from the whole step's rollouts, so that updates do not depend on the topology.
        our_lengths = {rollout.key: len(rollout.completion) for rollout in rollouts}
        lengths = {key: length for part in ranks.gather(our_lengths) for key, length in part.items()}
        keys = sorted(lengths)
        minibatch_count = min(self._config.minibatches, len(keys))
        for inner_epoch in range(self._config.inner_epochs):
            random.Random(f"{state.seed} {state.step} {inner_epoch}").shuffle(keys)
            for first in range(minibatch_count):
                minibatch = keys[first::minibatch_count]
                token_count = sum(lengths[key] for key in minibatch)
                for experiences in self._micro_batches([ours[key] for key in minibatch if key in ours]):
                    (self._summed_loss(experiences, metrics) / token_count).backward()
                optimizer.update()

    def evaluate(self, batch: Batch, metrics: Metrics) -> None:
        """Add the reward of one sampled completion for each generation."""
        rollouts = self._make_rollouts(batch, training=False)
        metrics.add(len(rollouts), reward=math.fsum(rollout.reward for rollout in rollouts))

    @torch.no_grad()
    def _experiences(self, rollouts: list[Rollout], metrics: Metrics) -> Iterator[_Experience]:
        for some in self._micro_batches(rollouts):
            log_probs, values = self._log_probs_and_values(some)
            kl = log_probs - score_targets(self.modules["reference"], collate(some)).log_probs
            lengths = [len(rollout.completion) for rollout in some]
            by_rollout = zip(some, log_probs.split(lengths), values.split(lengths), kl.split(lengths), strict=True)
            for rollout, own_log_probs, own_values, own_kl in by_rollout:
                rewards = (-self._config.kl_coefficient * own_kl).tolist()
                rewards[-1] += rollout.reward
                advantages = values.new_tensor(generalized_advantages(rewards, own_values.tolist(), _GAE_LAMBDA))
                metrics.add(1, reward=rollout.reward, kl=own_kl.sum().item())
                yield _Experience(rollout, own_log_probs, advantages, advantages + own_values)

    def _summed_loss(self, experiences: list[_Experience], metrics: Metrics) -> torch.Tensor:
        log_probs, values = self._log_probs_and_values([experience.rollout for experience in experiences])
        ratios = (log_probs - torch.cat([experience.log_probs for experience in experiences])).exp()
        advantages = torch.cat([experience.advantages for experience in experiences])
        returns = torch.cat([experience.returns for experience in experiences])
        policy_loss = clipped_policy_loss(ratios, advantages, self._config.clip_range).sum()
        loss = policy_loss + _VALUE_LOSS_WEIGHT * (values - returns).square().sum()
        metrics.add(len(log_probs), loss=loss.item())
        return loss

    def _log_probs_and_values(self, rollouts: list[Rollout]) -> tuple[torch.Tensor, torch.Tensor]:
        scores = score_targets(self.modules["policy"], collate(rollouts))
        return scores.log_probs, self.modules["value_head"](scores.hidden_states).squeeze(-1)

    def _micro_batches(self, items: list[Item]) -> list[list[Item]]:
        return [items[start : start + self._micro_batch_size] for start in range(0, len(items), self._micro_batch_size)]


def _whiten_advantages(experiences: list[_Experience]) -> None:
    """Shift and scale advantages to mean 0 and variance 1 over all tokens of all ranks."""
    moments = Metrics()
    for experience in experiences:
        advantages = experience.advantages.double()
        moments.add(len(advantages), first=advantages.sum().item(), second=advantages.square().sum().item())
    means = moments.means()
    deviation = math.sqrt(max(means["second"] - means["first"] ** 2, 0.0) + 1e-8)
    for experience in experiences:
        experience.advantages = (experience.advantages - means["first"]) / deviation
