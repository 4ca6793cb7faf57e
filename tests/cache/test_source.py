"""Looking samples up: named columns, parts, hashes, and what a process holds open meanwhile."""

import pickle
import resource
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from aligner_data.cache import array_file
from aligner_data.tasks import TASKS
from tests.cache.sources import ROWS, exit_codes, forked, opened, samples
from tests.modules import blend, chat, module, rows_for, train

pytestmark = pytest.mark.slow


class Weighted(type(TASKS["sft"])):
    """Three sequences, one of them empty, with a mask of weights, a column of its own, and values."""

    def sample(self, example, encoded):
        number = example.extras["id"]
        sequences = tuple(
            {
                "input_ids": np.arange(length, dtype=np.int32) + number,
                "loss_mask": np.arange(1, length + 1, dtype=np.float32) % 3 / 4,
                "advantages": np.full(length, number, np.float16),
            }
            for length in (number % 7 + 1, 0, number % 3)
        )
        values = {"scores": np.full(example.extras.get("width", 2), number / 2), "good": np.array([number % 2 == 0])}
        documents = {"tag": ["é", number]} if number > 350 else {}
        return replace(super().sample(example, encoded), sequences=sequences, values=values, documents=documents)


@pytest.mark.parametrize("count", [0, 1, 9, 2000])
def test_columns_of_any_type_come_back_for_any_samples_in_any_order(cache, small_units, count):
    source = opened(cache, ROWS, task=Weighted())
    indices = np.random.default_rng(count).integers(len(ROWS), size=count)
    lengths = [[number % 7 + 1, 0, number % 3] for number in indices.tolist()]
    described, columns, values = source.describe(indices), source.sequences(indices), source.values(indices)
    assert (described.rows.tolist(), described.lengths.tolist()) == (indices.tolist(), lengths)
    assert described.loss_tokens.tolist() == [sum(i % 3 > 0 for n in each for i in range(2, n + 1)) for each in lengths]
    assert [column.dtype for column in columns.values()] == [np.int32, np.float32, np.float16]
    assert columns["loss_mask"].tolist() == [i % 3 / 4 for each in lengths for n in each for i in range(1, n + 1)]
    assert columns["advantages"].tolist() == np.repeat(indices, described.lengths.sum(axis=1)).tolist()
    assert values["scores"].tolist() == [[number / 2] * 2 for number in indices]
    assert values["good"].tolist() == [[number % 2 == 0] for number in indices]
    assert source.documents(indices, "tag") == [["é", number] if number > 350 else {} for number in indices]
    assert source.documents(indices, "other") == [{}] * count


def test_each_width_of_a_value_is_located(cache, small_units):
    rows = [{**row, "width": 3 if row["id"] >= 333 else 2} for row in ROWS]
    widths = opened(cache, rows, task=Weighted()).value_widths
    assert widths == {"scores": {2: "train, record 1", 3: "train, record 334"}, "good": {1: "train, record 1"}}


@pytest.mark.parametrize("index", [-1, len(ROWS)])
def test_a_sample_that_is_not_there_is_an_index_error(cache, small_units, index):
    source = opened(cache, ROWS)
    for look_up in (source.describe, source.sequences):
        with pytest.raises(IndexError):
            look_up(np.array([3, index]))


def test_parts_keep_their_numbers_when_others_are_dropped(cache):
    parts = [[chat("a"), chat("b", 99), chat("c")], [], [chat("d", 99), chat("e", 99)], [chat("f")], [chat("g", 99)]]
    rows = [{"parts": each} for each in [*parts, [chat("h"), {"messages": [{"role": "bot2", "content": "hi"}]}]]]
    source = opened(cache, rows, transform=lambda row: row["parts"], limits={"max_length": 60}, skip_bad_rows=True)
    described, report = source.describe(np.arange(len(source))), source.report()
    assert (described.rows.tolist(), described.parts.tolist()) == ([0, 0, 3], [0, 2, 0])
    assert (source.row_starts().tolist(), source.samples_of(0), source.samples_of(2)) == ([0, 2, 3], range(2), range(0))
    assert report["dropped"] == {"transform": 1, "too_long": 2, "bad_row": 1}
    assert (report["kept"], report["samples"], report["dropped_parts"]) == (2, 3, {"too_long": 3})
    assert (report["tokens"], report["loss_tokens"]) == (described.lengths.sum(), described.loss_tokens.sum())
    places, hashes = source.later_prompts()
    assert places.tolist() == [0, 0]
    assert set(hashes) == set(opened(cache, [chat("b"), chat("c")]).row_hashes("prompt"))


def test_what_splitting_adds_is_counted(cache):
    rows = [{"input_ids": list(range(1, length + 1))} for length in (25, 4)]
    source = opened(cache, rows, limits={"max_length": 10, "overlong": "split"})
    totals = source.counts.totals
    assert (len(source), totals["added_samples"], totals["added_tokens"], source.longest) == (4, 2, 2, 10)


@pytest.mark.parametrize(("task", "equal"), [("sft", [0, 0, 0, 3]), ("ppo", [0, 0, 2, 3])])
def test_equal_samples_hash_alike_in_any_unit_and_extras_count_where_the_task_says_so(cache, small_units, task, equal):
    row, other = rows_for(task, 2, "x")
    alike = [{**row, "a": 1, "b": 2}, {"b": 2, "a": 1, **row}, {**row, "a": 1, "b": 3}, {**other, "a": 1, "b": 2}]
    rows = [each for chosen in alike for each in [chosen, *rows_for(task, 99)]]
    hashes = opened(cache, rows, task=TASKS[task], hash_kinds=["samples"]).row_hashes("samples")[::100].tolist()
    assert [hashes.index(each) for each in hashes] == equal


def test_a_pickle_holds_no_tokens_and_no_records(cache):
    source = opened(cache, ROWS)
    copy = pickle.loads(pickled := pickle.dumps(source))
    assert len(pickled) < 1000
    assert (samples(copy), copy.where(5), copy.fingerprint) == (samples(source), "train, record 6", source.fingerprint)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_no_file_stays_open_and_the_maps_of_all_sources_are_bounded(cache, small_units, monkeypatch):
    def maps():
        return Path("/proc/self/maps").read_text().count(str(cache / "units"))

    monkeypatch.setattr(array_file, "_SMALLEST_MAP", 1)
    expected = samples(opened(cache, ROWS))
    monkeypatch.setattr("aligner_data.cache.source._MOST_OPEN_UNITS", 5)
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    sources = [opened(cache, ROWS) for _ in range(3)]
    assert [samples(source) for source in sources] == [expected] * 3
    assert (maps(), len(list(Path("/proc/self/fd").iterdir()))) == (5, descriptors)
    sources.clear()
    assert maps() == 0


def test_300_sources_open_under_a_limit_of_200_files(cache):
    def prepare_and_train():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        array_file._SMALLEST_MAP = 1
        sources = blend(**{f"s{number}": 2 for number in range(300)})
        (step,), _ = train(module(blend=sources, train=None, cache_dir=cache, global_batch_size=600), 1)
        assert len(set(step)) == 600

    assert exit_codes([forked(prepare_and_train)]) == [0]
