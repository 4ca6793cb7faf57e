"""A change of the length rules makes only those units again in which it affects a row."""

import gzip
import itertools
import random

import pytest

from aligner_data.tasks import TASKS
from tests.cache.sources import ROWS, opened, samples
from tests.modules import chat, module, rows_for, write_rows

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.jsonl.gz"])
def test_only_the_unit_with_the_long_row_is_made_again(tmp_path, cache, small_units, encoded, name):
    path = tmp_path / name
    write_rows(path, [*ROWS[:200], chat("long", 300), *ROWS[200:]])
    if name.endswith("gz"):
        path.write_bytes(gzip.compress(path.read_bytes()))
    opened(cache, path, limits={"max_length": 100, "overlong": "drop"})
    for length, overlong, made in [(200, "drop", 1), (200, "truncate", 1), (400, "drop", 1), (9999, "error", 0)]:
        encoded.clear()
        source = opened(cache, path, limits={"max_length": length, "overlong": overlong})
        assert (source.units - source.reused_units, (0, 201) in encoded) == (made, bool(made))
        assert len(encoded) < 70 * made + 1


def test_the_config_keys_reach_this_rule(encoded):
    for keys in ({"max_length": 500}, {"max_length": 90, "overlong": "truncate"}, {}):
        module(rows_for("sft", 12, "only here"), **keys)
    assert len(encoded) == 12


LONG = "word " * 40
ODD_ROWS = {
    "sft": [
        {"text": LONG},
        {"text": LONG * 42},
        {"input_ids": [7] * 8300},
        {"prompt": LONG, "completion": "a"},
        chat("long", 180),
        {"messages": [*chat("")["messages"], {"role": "user", "content": LONG}]},
    ],
    "dpo": [{"prompt": LONG, "chosen": "a", "rejected": "a"}, {"prompt": "p", "chosen": LONG + "a", "rejected": LONG}],
    "ppo": [{"prompt": LONG}],
}


@pytest.mark.parametrize("task", ODD_ROWS)
def test_the_samples_are_those_of_an_empty_cache_whatever_it_was_filled_with(tmp_path, cache, task):
    for number, row in enumerate([*rows_for(task, 1), *ODD_ROWS[task]]):
        write_rows(tmp_path / f"{number}.jsonl", [row])
    # The last length is the model's own limit, under which documents are split at 8,192 tokens.
    lengths, ways = [60, 201, 230, 9000, 2**20], [None, "drop", "truncate", *["split"] * (task == "sft")]
    rules = list(itertools.product(lengths, ways))
    random.Random(0).shuffle(rules)
    for number, (length, overlong) in enumerate([(9000, "drop"), *rules]):
        keys = {"task": TASKS[task], "limits": {"max_length": length, "overlong": overlong, "max_new_tokens": 8}}
        warm, cold = (opened(each, tmp_path / "*.jsonl", fast=True, **keys) for each in (cache, tmp_path / str(number)))
        assert (samples(warm), warm.counts) == (samples(cold), cold.counts)
        assert warm.reused_units or not number
