"""The order as docs/formats.md describes it, one draw at a time, and small states that need no data."""

import hashlib
import json
import math
from collections import Counter, defaultdict
from fractions import Fraction
from itertools import count

from aligner_data.order.resume import Data, resume
from aligner_data.order.stream import stream_of
from aligner_data.order.timeline import Timeline, TrainingSource, first_state
from aligner_data.order.turn import Sizing

SEED = 7


def state_of(sizes, weights=None, *, batch_sizes=((0, 4),), last_batch="drop", entries=None, kept=None, **keys):
    """`weights` is a list of phases. `entries` and `kept` replace parts of a source's record, and `keys` settings."""
    sources = {
        name: TrainingSource(size, (kept or {}).get(name, name), {"content": name, **(entries or {}).get(name, {})})
        for name, size in sizes.items()
    }
    weights = weights or [(0, sizes)]
    drawn = {name for _, by_name in weights for name, weight in by_name.items() if weight}
    return first_state(
        seed=SEED,
        samples_per_epoch=keys.pop("samples_per_epoch", None) or sum(sizes[name] for name in drawn),
        settings={"task": "sft", "shuffle": True, **keys},
        sources=sources,
        weights=weights,
        batch_sizes=batch_sizes,
        last_batch=last_batch,
    )


class NoList:
    def is_numbered_like(self, kept, size):
        return False

    def earlier(self, kept, size):
        return None


def resumed(state, current, on_change="restart"):
    return resume(state, Data(current, Sizing(), defaultdict(NoList)), on_change)


def counts_of(state):
    """How often each source has been drawn, with the draws that `drop` passed over."""
    course = state._record.course
    mix = stream_of(state).mix_at(course.draw_at(state._progress))
    return {name: source.drawn for name, source in mix.sources.items()}


def run(state, sizes, steps):
    """The (source, index) pairs of each of the next steps, and the state before each step and after the last."""
    names = Timeline(state).drawn_sources
    samples = [(name, index) for name in names for index in range(sizes[name])]
    taken, states = [], [state]
    while len(taken) < steps:
        for step in Timeline(states[-1]).steps():
            taken.append([samples[index] for index in step.indices])
            states.append(states[-1].advance(step))
    return taken[:steps], states[: steps + 1]


def splitmix(key, index):
    z = (key + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def key_of(purpose, seed, name):
    return int.from_bytes(
        hashlib.blake2b(json.dumps([1, purpose, seed, name]).encode(), digest_size=8).digest(), "little"
    )


def permuted(key, size, slot):
    if size <= 1024:
        return sorted(range(size), key=lambda index: splitmix(key, index) >> 10)[slot]
    height = math.isqrt(size - 1) + 1
    width = -(-size // height)
    left, right = divmod(slot, width)
    for number in range(6):
        z = (right + splitmix(key, number)) * 0xBF58476D1CE4E5B9 % 2**64
        z = ((z ^ z >> 32) * 0x94D049BB133111EB % 2**64 >> 32) * height >> 32
        left, right, height, width = right, (left + z) % height, width, height
    value = left * width + right
    return value if value < size else permuted(key, size, value)


def index_of(name, size, draw, seed=SEED):
    return permuted(splitmix(key_of("source", seed, name), draw // size), size, draw % size)


def tree_of(weights, seed=SEED):
    nodes = [(Fraction(weight), name, name) for name, weight in weights.items() if weight]
    while len(nodes) > 1:
        nodes.sort(key=lambda node: node[:2])
        (light, light_name, lighter), (heavy, heavy_name, heavier), *nodes = nodes
        share = (light / (light + heavy)).limit_denominator(2**46)
        fork = (lighter, heavier, share, key_of("blend", seed, json.dumps([light_name, heavy_name])))
        nodes.append((light + heavy, min(light_name, heavy_name), fork))
    return nodes[0][2]


def source_of(node, draw):
    """The source that takes a blend's draw, and how many draws that source had before."""
    while not isinstance(node, str):
        lighter, heavier, share, key = node
        taken, period = share.as_integer_ratio()
        before, after = (
            (2 * draws * taken + period - splitmix(key, draws // period) % 2) // (2 * period)
            for draws in (draw, draw + 1)
        )
        node, draw = (lighter, before) if after > before else (heavier, draw - before)
    return node, draw


def naive_steps(sizes, weights, *, batch_sizes, last_batch, samples_per_epoch):
    """Yields each step's epoch, its (source, index) pairs, and every source's count before it."""
    counts, consumed, epoch, offset, shares, tree, draws = Counter(), 0, 0, 0, None, None, None

    def draw():
        name, _ = source_of(tree, next(draws))
        counts[name] += 1
        return name, index_of(name, sizes[name], counts[name] - 1)

    while True:
        size = [size for start, size in batch_sizes if start <= consumed][-1]
        if last_batch == "carry":
            epoch, offset = epoch + offset // samples_per_epoch, offset % samples_per_epoch
        elif offset + (size if last_batch == "drop" else 1) > samples_per_epoch:
            for _ in range(offset, samples_per_epoch):
                draw()  # passed over, in the phase of the step before
            epoch, offset = epoch + 1, 0
        in_force = [by_name for start, by_name in weights if start <= consumed][-1]
        wanted = {name: Fraction(weight, sum(in_force.values())) for name, weight in in_force.items() if weight}
        if wanted != shares:
            shares, tree, draws = wanted, tree_of(wanted), count()
        before = {name: counts[name] for name in sizes}
        samples = [draw() for _ in range(min(size, samples_per_epoch - offset) if last_batch == "pad" else size)]
        yield epoch, samples, before
        consumed, offset = consumed + len(samples), offset + len(samples)
