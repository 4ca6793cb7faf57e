"""Random runs with a chain of resumes, compared with a model that takes one draw at a time."""

import random
from collections import Counter
from fractions import Fraction
from itertools import count, islice

import numpy as np
import pytest

from aligner_data.order.permutation import hash_at, permute, source_key, stream_key
from tests.modules import module, rows_for, saved, sides_of, walk

pytestmark = pytest.mark.slow


class Model:
    """The order as docs/formats.md gives it, with a counter at every fork and no jumps."""

    def __init__(self, seed, samples):
        self.seed, self.samples, self.drawn = seed, samples, Counter()
        self.phases = []
        self.shares, self.consumed, self.epoch, self.offset = None, 0, 0, 0

    def configure(self, phases, schedule, last_batch, total):
        """`phases` has (consumed samples, weights) from 0 on."""
        had_phases, self.phases = len(self.phases) > 1, phases
        if self._follow_the_weights() and not had_phases and len(phases) == 1:
            self.offset = 0
        elif self.offset >= total:
            self.epoch, self.offset = self.epoch + 1, 0
        self.schedule, self.last_batch, self.total = schedule, last_batch, total
        self._roll_over()

    def step(self):
        size = min(self._size(), self.total - self.offset) if self.last_batch == "pad" else self._size()
        ids = list(islice(self.stream, size))
        self.consumed, self.offset = self.consumed + size, self.offset + size
        self._roll_over()  # what `drop` passes over belongs to the phase of the step before
        self._follow_the_weights()
        return ids

    def _follow_the_weights(self):
        weights = [weights for start, weights in self.phases if start <= self.consumed][-1]
        shares = {name: Fraction(weight) / sum(weights.values()) for name, weight in weights.items() if weight}
        if shares == self.shares:
            return False
        nodes = [(share, name, self._rows(name)) for name, share in shares.items()]
        while len(nodes) > 1:
            light, heavy, *nodes = sorted(nodes, key=lambda node: node[:2])
            nodes.append((light[0] + heavy[0], min(light[1], heavy[1]), self._fork(light, heavy)))
        self.shares, self.stream = shares, nodes[0][2]
        return True

    def _size(self):
        return [size for start, size in self.schedule if start <= self.consumed][-1]

    def _roll_over(self):
        if self.last_batch == "drop" and self.offset + self._size() > self.total:
            self.offset += len(list(islice(self.stream, self.total - self.offset)))
        self.epoch, self.offset = self.epoch + self.offset // self.total, self.offset % self.total

    def _rows(self, name):
        while True:
            pass_number, slot = divmod(self.drawn[name], len(self.samples[name]))
            self.drawn[name] += 1
            key = hash_at(source_key(self.seed, name), pass_number)
            yield name, *self.samples[name][permute(key, len(self.samples[name]), np.array([slot]))[0]]

    def _fork(self, light, heavy):
        share, taken = light[0] / (light[0] + heavy[0]), 0
        key = stream_key("blend", self.seed, f'["{light[1]}", "{heavy[1]}"]')
        for draws in count(1):
            behind = draws * share - taken - Fraction(1, 2)
            lighter = behind > 0 or (behind == 0 and hash_at(key, draws // share.denominator) % 2 == 0)
            taken += lighter
            yield next((light if lighter else heavy)[2])


def targets_in(micro_batch):
    own = slice(len(micro_batch["desirable"]) if "desirable" in micro_batch else None)
    if "loss_mask" in micro_batch:
        return int(micro_batch["loss_mask"][own].sum())
    return int((micro_batch["labels"][own, 1:] != -100).sum()) if "labels" in micro_batch else 0


def twice(row):
    return [row, row] if len(str(row)) % 2 else row


def random_sources(rng, task):
    """Three sources, the keys that choose among their rows, and each source's (row, part) to train on."""
    sources, keys, samples = {}, {"task": task, "deduplicate": rng.choice([None, "row"])}, {}
    if rng.random() < 0.4:
        keys |= {"validation": 0.2, "hold_out_by": "prompt", "validation_by_source": rng.random() < 0.5}
    if rng.random() < 0.4:
        keys["decontaminate"] = rows_for("sft" if task == "sft" else "ppo", 2, "a")[1:]
    for name in "abc":
        size = rng.choice([30, 40] if "validation" in keys else [1, 5, 13, 30])
        rows, parts = rows_for(task, size, name) * rng.randint(1, 2), rng.choice([None, twice])
        sources[name] = {"records": rows, "transform": parts, "max_rows": rng.choice([None, None, 4])}
        if task == "sft":
            sources[name] |= {"train_on": rng.choice([None, "all"]), "system": rng.choice([None, "S"])}
        # Which rows a hash picks is tested elsewhere. Here it must be the same in any blend, at any step.
        trained, _ = sides_of(module(blend={name: sources[name]}, last_batch="pad", **keys))
        assert keys["deduplicate"] is None or all(row < size for _, row in trained)
        assert "decontaminate" not in keys or not any(name == "a" and row % size == 1 for _, row in trained)
        counts = {row: 2 if parts and isinstance(twice(rows[row]), list) else 1 for _, row in sorted(trained)}
        samples[name] = [(row, part) for row, count in counts.items() for part in range(count)]
    return sources, keys, samples


def random_mix(rng, sources, keys, samples):
    """The keys of a mix, its phases in samples, and the length of its epoch if the mix decides that."""

    def some_weights(names):
        return {name: rng.randint(1, 4) for name in rng.sample(names, rng.randint(1, len(names)))}

    def tokens(name):
        data = module(blend={name: sources[name]}, last_batch="pad", **keys)
        rows, parts = zip(*samples[name], strict=True)
        batch = data.batch_of([(name, row) for row in rows], parts=parts)
        return sum(int(each["attention_mask"][: 1 if "desirable" in each else 2].sum()) for each in batch.micro_batches)

    weights, kind = some_weights("abc"), rng.choice(["weight", "weight", "passes", "phases"])
    if kind == "passes":
        passes = {name: weight * 19.5 for name, weight in weights.items()}
        draws = {name: round(each * len(samples[name])) for name, each in passes.items()}
        return {"blend": {name: {**sources[name], "passes": passes[name]} for name in passes}}, [(0, draws)], draws
    mix = {"blend": {name: {**sources[name], "weight": weights.get(name, 0)} for name in "abc"}}
    phases = [(0, weights)]
    if kind == "phases":
        phases += [(start, some_weights("abc")) for start in sorted(rng.sample(range(1, 90), 2))]
        mix["weight_schedule"] = [list(phase) for phase in phases[1:]]
    if rng.random() < 0.3:
        mix["weight_by"], means = "tokens", {name: Fraction(tokens(name), len(samples[name])) for name in "abc"}
        rates = [(start, {name: weight / means[name] for name, weight in each.items()}) for start, each in phases]
        phases = [
            (start, {n: round(r / sum(each.values()) * 10**12) for n, r in each.items()}) for start, each in rates
        ]
    return mix, phases, None


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 4)) for seed in range(40)])
def test_any_mix_of_features_and_resumes_follows_the_model(seed):
    rng = random.Random(seed)
    task = rng.choice(["sft", "sft", "dpo", "ppo", "kto", "regression"])
    sources, keys, samples = random_sources(rng, task)
    model, checkpoint, mix = Model(seed, samples), None, None
    for _ in range(4):
        if mix is None or rng.random() < 0.5:
            mix, phases, draws = random_mix(rng, sources, keys, samples)
        ranks, micro, generations = rng.randint(1, 3), rng.randint(1, 2), rng.randint(1, 3) if task == "ppo" else 1
        pack_to = None if task in ("ppo", "kto") else rng.choice([None, 100, 200])
        unit, multiple = (1, rng.randint(1, 3)) if pack_to else (ranks * micro, 1)
        schedule = [
            [start, unit * rng.randint(1, 3)] for start in [0, *sorted(rng.sample(range(1, 90), rng.randint(0, 2)))]
        ]
        last_batch, total = rng.choice(["drop", "pad", "carry"]), sum(draws.values()) if draws else rng.randint(18, 25)
        layout, cp_size = rng.choice([("huggingface", 1), ("megatron", 1), ("megatron", 2)])
        options = {
            **keys,
            **mix,
            **{"seed": seed, "on_change": "continue", "samples_per_prompt": generations},
            **{
                "batch_size_schedule": schedule,
                "last_batch": last_batch,
                "samples_per_epoch": None if draws else total,
            },
            **{"ranks": ranks, "cp_size": cp_size, "micro_batch_size": micro, "layout": layout, "pack_to": pack_to},
            **{"validation_global_batch_size": unit, "micro_batches_multiple_of": multiple},
            "balance": rng.random() < 0.5,
        }
        modules = [module(rank=rank, cp_rank=cp, **options) for cp in range(cp_size) for rank in range(ranks)]
        walks = [walk(data, data.restore(checkpoint) if checkpoint else data.initial_state()) for data in modules]
        model.configure(phases, schedule, last_batch, total)
        for _ in range(rng.randint(1, 8)):
            expected = model.step()
            batches, states = zip(*map(next, walks), strict=True)
            assert {(state.consumed_samples, state.epoch) for state in states} == {(model.consumed, model.epoch)}
            assert all(with_parts(each.global_sample_ids, each.global_sample_parts) == expected for each in batches)
            dealt = [each for batch in batches[:ranks] for each in with_parts(batch.sample_ids, batch.sample_parts)]
            assert sorted(dealt) == sorted(expected * generations)
            assert len({len(batch.micro_batches) for batch in batches}) == len(set(states)) == 1
            assert len(batches[0].micro_batches) % multiple == 0
            targets = sum(targets_in(micro_batch) for batch in batches for micro_batch in batch.micro_batches)
            assert {batch.global_loss_tokens for batch in batches} == {targets}
        checkpoint = saved(states[0])


def with_parts(ids, parts):
    return [(*each, part) for each, part in zip(ids, parts, strict=True)]
