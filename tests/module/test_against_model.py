"""Random runs with a chain of resumes, compared with a model that takes one draw at a time."""

import random
from collections import Counter
from fractions import Fraction
from itertools import count, islice

import numpy as np
import pytest

from aligner_data.order.blend import source_key
from aligner_data.order.permutation import hash_at, permute, stream_key
from tests.modules import blend, module, saved, walk


class Model:
    """The order as docs/order.md gives it, with a counter at every fork and no jumps."""

    def __init__(self, seed, sizes):
        self.seed, self.sizes, self.drawn = seed, sizes, Counter()
        self.shares, self.consumed, self.epoch, self.offset = None, 0, 0, 0

    def configure(self, weights, schedule, last_batch, total):
        shares = {name: Fraction(weight, sum(weights.values())) for name, weight in weights.items()}
        if shares != self.shares:
            nodes = [(share, name, self._rows(name)) for name, share in shares.items()]
            while len(nodes) > 1:
                light, heavy, *nodes = sorted(nodes, key=lambda node: node[:2])
                nodes.append((light[0] + heavy[0], min(light[1], heavy[1]), self._fork(light, heavy)))
            self.shares, self.stream, self.offset = shares, nodes[0][2], 0
        elif self.offset >= total:
            self.epoch, self.offset = self.epoch + 1, 0
        self.schedule, self.last_batch, self.total = schedule, last_batch, total
        self._roll_over()

    def step(self):
        size = min(self._size(), self.total - self.offset) if self.last_batch == "pad" else self._size()
        ids = list(islice(self.stream, size))
        self.consumed, self.offset = self.consumed + size, self.offset + size
        self._roll_over()
        return ids

    def _size(self):
        return [size for start, size in self.schedule if start <= self.consumed][-1]

    def _roll_over(self):
        if self.last_batch == "drop" and self.offset + self._size() > self.total:
            self.offset += len(list(islice(self.stream, self.total - self.offset)))
        self.epoch, self.offset = self.epoch + self.offset // self.total, self.offset % self.total

    def _rows(self, name):
        while True:
            pass_number, slot = divmod(self.drawn[name], self.sizes[name])
            self.drawn[name] += 1
            key = hash_at(source_key(self.seed, name), pass_number)
            yield name, int(permute(key, self.sizes[name], np.array([slot]))[0])

    def _fork(self, light, heavy):
        share, taken = light[0] / (light[0] + heavy[0]), 0
        key = stream_key("blend", self.seed, f'["{light[1]}", "{heavy[1]}"]')
        for draws in count(1):
            behind = draws * share - taken - Fraction(1, 2)
            lighter = behind > 0 or (behind == 0 and hash_at(key, draws // share.denominator) % 2 == 0)
            taken += lighter
            yield next((light if lighter else heavy)[2])


def targets_in(micro_batch):
    if "loss_mask" in micro_batch:
        return int(micro_batch["loss_mask"].sum())
    return int((micro_batch["labels"][:, 1:] != -100).sum()) if "labels" in micro_batch else 0


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_features_and_resumes_follows_the_model(seed):
    rng = random.Random(seed)
    task, sizes = rng.choice(["sft", "dpo", "ppo"]), {name: rng.choice([1, 5, 13, 30]) for name in "abc"}
    model, checkpoint, weights = Model(seed, sizes), None, None
    for _ in range(4):
        if weights is None or rng.random() < 0.5:
            weights = {name: rng.randint(1, 4) for name in rng.sample("abc", rng.randint(1, 3))}
        ranks, micro, generations = rng.randint(1, 3), rng.randint(1, 2), rng.randint(1, 3) if task == "ppo" else 1
        pack_to = None if task == "ppo" else rng.choice([None, 80, 200])
        unit = 1 if pack_to else ranks * micro
        schedule = [
            [start, unit * rng.randint(1, 3)] for start in [0, *sorted(rng.sample(range(1, 90), rng.randint(0, 2)))]
        ]
        last_batch, total = rng.choice(["drop", "pad", "carry"]), rng.randint(18, 25)
        layout, cp_size = rng.choice([("huggingface", 1), ("megatron", 1), ("megatron", 2)])
        options = {
            "blend": blend(task, **{name: (sizes[name], weight) for name, weight in weights.items()}),
            **{"task": task, "seed": seed, "on_change": "continue", "samples_per_prompt": generations},
            **{"batch_size_schedule": schedule, "last_batch": last_batch, "samples_per_epoch": total},
            **{"ranks": ranks, "cp_size": cp_size, "micro_batch_size": micro, "layout": layout, "pack_to": pack_to},
            "balance": rng.random() < 0.5,
        }
        modules = [module(rank=rank, cp_rank=cp, **options) for cp in range(cp_size) for rank in range(ranks)]
        walks = [walk(data, data.restore(checkpoint) if checkpoint else data.initial_state()) for data in modules]
        model.configure(weights, schedule, last_batch, total)
        for _ in range(rng.randint(1, 8)):
            expected = model.step()
            batches, states = zip(*map(next, walks), strict=True)
            assert {(state.consumed_samples, state.epoch) for state in states} == {(model.consumed, model.epoch)}
            assert all(batch.global_sample_ids == expected for batch in batches)
            assert sorted(each for batch in batches[:ranks] for each in batch.sample_ids) == sorted(
                expected * generations
            )
            assert len({len(batch.micro_batches) for batch in batches}) == len(set(states)) == 1
            targets = sum(targets_in(micro_batch) for batch in batches for micro_batch in batch.micro_batches)
            assert {batch.global_loss_tokens for batch in batches} == {targets}
        checkpoint = saved(states[0])
