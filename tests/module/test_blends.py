import logging
from collections import Counter

import pytest

from aligner_data import AlignerDataError, ConfigError, ResumeError
from tests.modules import blend, chat, module, rows_for, saved, train


def draws(data, steps, state=None):
    taken, state = train(data, steps, state)
    return [each for step in taken for each in step], state


def rows_from(name, ids):
    return [each.row for each in ids if each.source == name]


def own_order(name, size, count):
    return rows_from(name, draws(module(blend=blend(**{name: size}), global_batch_size=1), count)[0])


def test_weights_are_shares_of_the_samples_and_each_pass_is_reshuffled():
    ids, _ = draws(module(blend=blend(small=(3, 0.9), large=(100, 0.1)), global_batch_size=10), 5)
    assert Counter(each.source for each in ids) == {"small": 45, "large": 5}
    passes = [tuple(rows_from("small", ids)[first : first + 3]) for first in range(0, 45, 3)]
    assert {tuple(sorted(each)) for each in passes} == {(0, 1, 2)}
    assert len(set(passes)) > 2


def test_without_weights_an_epoch_holds_each_row_once():
    data = module(blend=blend(a=2, b=5), global_batch_size=7)
    every_row = [("a", 0), ("a", 1), *(("b", row) for row in range(5))]
    assert [sorted(step) for step in train(data, 3)[0]] == [every_row] * 3


@pytest.mark.slow
def test_drop_starves_no_source():
    ids, _ = draws(
        module(blend=blend(a=1000, b=1, c=1), global_batch_size=512, micro_batch_size=512, last_batch="drop"), 50
    )
    assert len(set(ids)) == 1002


def test_the_order_of_the_sources_and_the_scale_of_the_weights_do_not_matter():
    first, second = (
        module(blend=blend(a=(9, 1), b=(5, 2), c=(7, 1))),
        module(blend=blend(c=(7, 0.1), b=(5, 0.2), a=(9, 0.1))),
    )
    assert train(first, 12) == train(second, 12)


def test_a_null_entry_and_a_weight_of_zero_leave_a_source_out():
    expected = train(module(blend=blend(a=(8, 1))), 5)[0]
    assert train(module(blend={**blend(a=(8, 1)), "b": None}), 5)[0] == expected
    assert train(module(blend=blend(a=(8, 1), A=(5, 0))), 5)[0] == expected


def test_new_weights_need_consent_and_each_source_goes_on_from_its_own_count(caplog):
    checkpoint = saved(train(module(blend=blend(a=(20, 1), b=(20, 1))), 2)[1])
    with pytest.raises(ResumeError, match=r"weight of source a changed from 0\.5 to 0\.75.*on_change=continue"):
        module(blend=blend(a=(20, 3), b=(20, 1))).restore(checkpoint)
    data = module(blend=blend(a=(20, 3), b=(20, 1)), on_change="continue")
    with caplog.at_level(logging.WARNING):
        state = data.restore(checkpoint)
    ids, _ = draws(data, 4, state)
    assert rows_from("a", ids) == own_order("a", 20, 16)[4:]
    assert rows_from("b", ids) == own_order("b", 20, 8)[4:]
    assert (state.epoch, len(data.train_dataloader(state))) == (0, 10)
    assert "weight of source b changed" in caplog.text


def test_a_source_that_is_brought_back_goes_on_where_it_stopped():
    state, ids = None, []
    for sources in ({"a": (9, 1), "b": (9, 1)}, {"a": (9, 1)}, {"a": (9, 1), "c": (9, 1)}, {"b": (9, 1), "a": (9, 1)}):
        data = module(blend=blend(**sources), on_change="continue", last_batch="carry")
        more, state = draws(data, 3, state and data.restore(saved(state)))
        ids += more
    for name, count in {"a": 30, "b": 12, "c": 6}.items():
        assert rows_from(name, ids) == own_order(name, 9, count)
    assert "source b was brought back, with 9 samples" in state.changes


def test_under_restart_an_edited_source_starts_again_and_the_other_goes_on():
    checkpoint = saved(train(module(blend=blend(a=(10, 1), b=(10, 1))), 2)[1])
    edited = {"records": [*rows_for("sft", 9, "b"), chat("new")], "weight": 1}
    data = module(blend={**blend(a=(10, 1)), "b": edited}, on_change="restart")
    ids, _ = draws(data, 2, data.restore(checkpoint))
    assert (rows_from("a", ids), rows_from("b", ids)) == (own_order("a", 10, 8)[4:], own_order("b", 10, 4))


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"samples_per_epoch": 6}, {"samples_per_epoch": 99}, {"train_on": "all"}])
def test_a_change_that_leaves_the_mix_alone_does_not_restart_its_pattern(change):
    options = {"blend": blend(a=(9, 2), b=(7, 5)), "last_batch": "carry"}
    data = module(on_change="continue", **options, **change)
    state = data.restore(saved(train(module(**options), 3)[1]))
    assert train(data, 6, state)[0] == train(module(**options), 9)[0][3:]


@pytest.mark.parametrize(
    "sources, message",
    [
        (blend(a=(5, 1), b=(5, -1)), r"data\.blend\.b\.weight=-1"),
        (blend(a=(5, 1), b=(5, float("nan"))), r"data\.blend\.b\.weight=nan"),
        (blend(a=(5, 1), b=(5, float("inf"))), r"data\.blend\.b\.weight=inf"),
        (blend(a=(5, 1), b=5), r"data\.blend\.b has no weight"),
        (blend(a=(5, 0)), "Every weight"),
        ({**blend(a=5), "none": {"records": []}}, "Source none .* is empty"),
        ({"a": {"records": [chat(0)], "wieght": 1}}, "Did you mean weight"),
    ],
)
def test_a_bad_source_is_refused_by_name(sources, message):
    with pytest.raises(AlignerDataError, match=message):
        module(blend=sources)


def test_a_step_takes_the_size_in_force_at_its_start():
    data = module(30, global_batch_size=2, batch_size_schedule=[[5, 4], [14, 8]], last_batch="drop")
    assert [len(step) for step in train(data, 9)[0]] == [2, 2, 2, 4, 4, 8, 8, 8, 8]
    assert (data.steps_per_epoch, data.total_steps(10**12)) == (7, 7 + 3 * (10**12 - 1))


@pytest.mark.parametrize(
    "schedule, message",
    [
        ([[0, 4], [16, 8], [8, 12]], "out of order"),
        ([[0, 4], [8, 6]], r"batch_size_schedule: at 8 samples, size=6 .* Use 4 or 8"),
        ([[0, 4], [8, 400]], "batch_size_schedule's size 400"),
        ([4, 8], "not a list of"),
        ([[0, 0]], "not a list of"),
    ],
)
def test_a_bad_schedule_is_refused(schedule, message):
    with pytest.raises(ConfigError, match=message):
        module(30, batch_size_schedule=schedule, ranks=2, micro_batch_size=2, last_batch="drop")


@pytest.mark.slow
@pytest.mark.parametrize("balance", [True, False])
@pytest.mark.parametrize("weight", [1, 3])
def test_no_rank_is_tied_to_a_source(weight, balance):
    sources = {"a": {"records": [chat(row, 50) for row in range(9)], "weight": 1}, **blend(b=(9, weight))}
    data = module(blend=sources, global_batch_size=2, ranks=2, balance=balance, samples_per_epoch=800)
    own = Counter(batch.sample_ids[0].source for batch in data.train_dataloader(data.initial_state()))
    assert own["a"] / 400 == pytest.approx(1 / (1 + weight), abs=0.08)
