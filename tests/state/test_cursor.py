import json
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

import pytest

from aligner_data import ConfigError, Cursor, ResumeError
from tests.modules import blend, module, plain, saved, train


def ids(batches):
    return [batch.global_sample_ids for batch in batches]


@pytest.mark.parametrize("last_batch", ["drop", "pad", "carry"])
def test_each_loop_is_the_rest_of_an_epoch(last_batch):
    data = module(14, last_batch=last_batch)
    cursor = Cursor(data)
    steps = ids(islice(cursor, 2))
    for epoch in (1, 2, 3):
        assert len(cursor) == data.steps_per_epoch
        steps += ids(cursor)
        assert cursor.state.epoch == epoch
    assert (steps, cursor.state) == train(data, data.total_steps(3))


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_batch_counts_when_it_is_handed_out_and_a_new_cursor_goes_on_after_it(workers):
    cursor, expected = Cursor(module(24, num_workers=workers)), train(module(24), 7)[0]
    batches = iter(cursor)
    assert cursor.state.step == 0
    for step, batch in enumerate(batches, 1):
        assert (cursor.state.step, batch.global_sample_ids) == (step, expected[step - 1])
        other = Cursor(module(24, rank=1, ranks=2))
        other.load_state_dict(json.loads(json.dumps(cursor.state_dict())))
        assert ids(islice(other, 1)) == [expected[step]]


def test_a_state_that_is_assigned_inside_the_loop_decides_what_comes_next():
    data = module(40)
    expected, cursor, found = train(data, 10)[0], Cursor(data), []
    for batch in cursor:
        found.append(batch.global_sample_ids)
        cursor.state = cursor.state.advance_validation()
        if cursor.state.step in (2, 8):
            cursor.state = data.skip(cursor.state, 3)
    assert found == expected[:2] + expected[5:8]
    assert (cursor.state.step, cursor.state.epoch, cursor.state.validation_runs) == (11, 1, 5)


def test_an_iterator_that_was_made_earlier_follows_a_load():
    data = module(40)
    expected, cursor = train(data, 14)[0], Cursor(data)
    batches = iter(cursor)
    cursor.load_state_dict(saved(data.skip(cursor.state, 12)))
    checkpoint = cursor.state_dict()
    assert ids(islice(batches, 2)) == expected[12:]
    cursor.load_state_dict(checkpoint)
    assert ids(islice(batches, 2)) == expected[12:]


def test_the_saved_form_is_one_string_whatever_the_history():
    cursor = Cursor(module(blend=blend(a=9, b=9), on_change="continue"))
    before = cursor.state_dict()
    cursor.load_state_dict(Cursor(module(blend=blend(a=9, c=9))).state_dict())
    after = cursor.state_dict()
    assert list(before) == list(after) == ["data_state"]
    assert json.loads(after["data_state"]) == cursor.state.to_dict() != json.loads(before["data_state"])


def test_what_does_not_fit_is_refused_and_leaves_the_cursor_where_it_was():
    data, other = module(12), module(12, seed=1)
    cursor = Cursor(data, data.skip(data.initial_state(), 1))
    for wrong, message in [
        (Cursor(other).state_dict(), "seed"),
        ({"data_state": cursor.state_dict()["data_state"][:-9]}, "not JSON text"),
        ({"data_state": None}, "not JSON text"),
        ({}, "not a saved data state"),
        (None, "not a saved data state"),
    ]:
        with pytest.raises(ResumeError, match=message):
            cursor.load_state_dict(wrong)
    with pytest.raises(ResumeError, match="another configuration"):
        cursor.state = other.initial_state()
    with pytest.raises(ConfigError, match="not a DataState"):
        Cursor(data, saved(cursor.state))
    with pytest.raises(ResumeError, match=r"Cursor\.load_state_dict"):
        data.restore(cursor.state_dict())
    assert cursor.state.step == 1


def test_a_cursor_can_be_pickled_in_the_middle_of_a_loop():
    cursor = Cursor(module(24))
    batches = iter(cursor)
    next(batches)
    assert plain(list(pickle.loads(pickle.dumps(cursor)))) == plain(list(batches))


@pytest.mark.slow
def test_a_cursor_goes_on_in_a_spawned_process():
    cursor = Cursor(module(blend=blend(a=9, b=15), weight_schedule=[[12, {"a": 1}]]))
    next(iter(cursor))
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        # Pickled here, so that the tensors come back as bytes and outlive the process.
        there = pool.submit(_pickled_batches, cursor).result(timeout=120)
    assert plain(pickle.loads(there)) == plain(list(cursor))


def _pickled_batches(cursor):
    return pickle.dumps(list(cursor))
