"""Runs whose data changes, against a model that only keeps sets."""

import os
import random
from collections import Counter
from itertools import islice

import pytest

from tests.modules import module, saved, walk

SEEDS = int(os.environ.get("ALIGNER_DATA_SEEDS", 4))


def parts_of(record):
    return [{"prompt": f"{record['text']}?", "completion": f"part {part}"} for part in range(record["parts"])]


class World:
    """The files, the config and what a run should have left of each pass. A sample is (text, repeat, part)."""

    def __init__(self, seed, last_batch, weighted):
        self.rng, self.last_batch, self.weighted = random.Random(seed), last_batch, weighted
        self.texts = (f"row {seed} {number}" for number in range(10**6))
        self.files = {name: self.new_rows(self.rng.randint(6, 14)) for name in "abc"}
        self.present, self.removed_rows = set(self.rng.sample("abc", self.rng.randint(1, 3))), []
        self.weights = dict.fromkeys("abc", 1)
        self.keys = {"shuffle": seed % 4 > 0, "validation": 0.15 if seed % 2 else None, "transform": parts_of}
        self.in_tokens = last_batch != "drop" and seed % 3 == 0
        if self.in_tokens:
            self.keys |= {"global_batch_tokens": 256, "pack_to": 64, "global_batch_size": 32}
        self.drawn, self.excluded, self.is_held = {name: set() for name in "abc"}, set(), {}
        self.state, self.epoch, self.in_step = None, 0, False
        self.resume()

    def new_rows(self, count):
        return [{"text": next(self.texts), "parts": self.rng.choice([1, 1, 2, 3])} for _ in range(count)]

    def resume(self):
        """Open the data on another number of ranks, and go on from the stored state."""
        weights = self.weights if self.weighted else dict.fromkeys("abc")
        blend = {name: {"records": list(self.files[name]), "weight": weights[name]} for name in self.present}
        ranks = self.rng.choice([1, 2, 4])
        keys = {"last_batch": self.last_batch, "samples_per_epoch": 20 if self.weighted else None, **self.keys}
        self.data = module(blend=blend, on_change="continue", ranks=ranks, rank=ranks - 1, **keys)
        self.state = self.data.restore(saved(self.state)) if self.state else self.data.initial_state()
        self.rows = {name: self.identities(name) for name in self.present}
        loaders = self.data.validation_dataloaders(self.state).values()
        held = {each for loader in loaders for batch in loader for each in batch.global_sample_ids}
        for name, rows in self.rows.items():
            for number, (text, _) in enumerate(rows):
                assert self.is_held.setdefault(text, (name, number) in held) == ((name, number) in held)
        self.end_passes()

    def identities(self, name):
        seen = Counter()
        return [(row["text"], seen.update([row["text"]]) or seen[row["text"]]) for row in self.files[name]]

    def live(self, name):
        return {
            (*row, part)
            for row, record in zip(self.rows[name], self.files[name], strict=True)
            for part in range(record["parts"])
            if row not in self.excluded and not self.is_held[row[0]]
        }

    def left(self):
        return sum(len(self.live(name) - self.drawn[name]) for name in self.present)

    def end_passes(self):
        """Without weights all sources end their passes together, and `drop` passes over less than a step."""
        if self.weighted:
            ended = [name for name in self.present if self.live(name) <= self.drawn[name]]
        else:
            ended = self.present if self.left() < (4 if self.last_batch == "drop" and not self.in_step else 1) else []
            self.epoch += bool(ended)
        for name in ended:
            self.drawn[name] = set()

    def train(self):
        steps, before = self.rng.randint(1, 5), self.state
        for batch, self.state in islice(walk(self.data, before), steps):  # noqa: B020
            expected = min(4, self.left()) if self.last_batch == "pad" and not self.weighted else 4
            assert self.in_tokens or len(batch.global_sample_ids) == expected
            self.in_step = True
            for (name, row), part in zip(batch.global_sample_ids, batch.global_sample_parts, strict=True):
                sample = (*self.rows[name][row], part)
                assert sample in self.live(name) - self.drawn[name]
                self.drawn[name].add(sample)
                self.end_passes()
            self.in_step = False
            self.end_passes()
        assert self.data.skip(before, steps) == self.state

    def exclude(self):
        name = self.rng.choice(sorted(self.present))
        if len({sample[:2] for sample in self.live(name)}) > 5:
            rows = self.rng.sample(range(len(self.rows[name])), self.rng.randint(1, 2))
            self.state = self.data.exclude(self.state, [(name, row) for row in rows])
            self.excluded |= {self.rows[name][row] for row in rows}
            self.end_passes()

    def edit(self):
        rng, name = self.rng, self.rng.choice(sorted(self.present))
        rows, is_large = self.files[name], len({sample[:2] for sample in self.live(name)}) > 7
        for kind in rng.sample(["add", "repeat", "move", "remove", "rewrite", "return"], rng.randint(1, 3)):
            place = rng.randrange(len(rows))
            if kind in ("remove", "rewrite") and is_large:
                self.removed_rows.append((name, rows.pop(place)))
            if kind in ("add", "rewrite"):
                rows[place:place] = self.new_rows(rng.randint(1, 3))
            elif kind in ("repeat", "move"):
                row = rows.pop(place) if kind == "move" else rows[place]
                rows.insert(rng.randint(0, len(rows)), row)
            elif kind == "return":
                rows += [row for source, row in self.removed_rows[-2:] if source == name]
        self.resume()

    def change_blend(self):
        name = self.rng.choice("abc")
        if self.weighted and self.rng.random() < 0.6:
            self.weights[name] = self.rng.randint(1, 5)
        elif self.present != {name}:
            if name in self.present and self.live(name) <= self.drawn[name]:
                self.drawn[name] = set()
            self.present ^= {name}
        self.resume()

    def check_epoch(self):
        if not self.weighted:
            steps = self.left() // 4 if self.last_batch == "drop" else -(-self.left() // 4)
            steps = len(list(self.data.train_dataloader(self.state))) if self.in_tokens else steps
            assert self.state.epoch == self.epoch
            assert self.data.total_steps(self.epoch + 1, self.state) == self.state.step + steps


@pytest.mark.slow
@pytest.mark.parametrize("weighted", [False, True], ids=["one pass", "weights"])
@pytest.mark.parametrize("last_batch", ["drop", "pad", "carry"])
@pytest.mark.parametrize("number", range(SEEDS))
def test_no_sample_comes_twice_in_a_pass_and_none_is_missed(number, last_batch, weighted):
    world = World(number * 7 + len(last_batch) + weighted, last_batch, weighted)
    actions = [world.train] * 4 + [world.edit] * 3 + [world.exclude] * 2 + [world.change_blend, world.resume]
    for _ in range(25):
        world.rng.choice(actions)()
        world.check_epoch()
