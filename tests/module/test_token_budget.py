"""`global_batch_tokens`: steps of so many packs, on the same stream and with the same exact resume."""

import json
from itertools import islice
from pathlib import Path

import pytest

from aligner_data import ConfigError, Cursor, ResumeError
from aligner_data.order.budget import TokenBudget
from tests.modules import blend, chat, check_resume_at_every_step, module, plain, rows_for, saved, train, walk

BUDGET = {"pack_to": 128, "global_batch_tokens": 512}
PHASES = {"blend": blend(a=19, b=12), "weight_schedule": [[0, {"a": 3, "b": 1}], [20, {"a": 1, "b": 2}]]}
RUNS = {
    "pad": {},
    "carry": {"last_batch": "carry"},
    "drop": {"last_batch": "drop", "rows": 35},
    "steps longer than an epoch": {"last_batch": "carry", "rows": 3},
    "a blend": {"blend": blend(a=(19, 1), b=(12, 2)), "validation": 0.3, "limit_val_batches": 1},
    "phases": PHASES,
    "phases and drop": {**PHASES, "weight_schedule": [[0, {"a": 3, "b": 1}], [45, {"b": 1}]], "last_batch": "drop"},
    "pairs": {"task": "dpo", "pack_fixed_shape": True, "validation": 9},
    "scores": {"task": "regression", "rows": 150},
    "megatron": {"layout": "megatron", "cp_size": 2},
}

pytestmark = pytest.mark.filterwarnings("ignore:::megatron", "ignore::DeprecationWarning")


def in_tokens(rows=40, **keys):
    return module(rows, **BUDGET | keys)


def flat(steps):
    return [each for step in steps for each in step]


def packs_of(step):
    return sorted(str(ids) for batch in step for ids in batch.micro_batch_ids)


@pytest.mark.parametrize("keys", RUNS.values(), ids=RUNS)
def test_a_run_resumes_at_every_step_and_its_counts_are_exact(keys):
    check_resume_at_every_step(lambda: in_tokens(**keys), 9)
    data = in_tokens(**keys)
    states = [data.initial_state(), *(state for _, state in islice(walk(data, data.initial_state()), 12))]
    ends = [next(state.step for state in states if state.epoch >= epochs) for epochs in range(3)]
    for state in states:
        assert len(data.train_dataloader(state)) == sum(1 for _ in data.train_dataloader(state))
        assert [data.total_steps(epochs, state) for epochs in range(3)] == ends
        assert data.skip(state, 12 - state.step) == states[-1]
    assert data.steps_per_epoch == ends[1]


@pytest.mark.parametrize("keys", RUNS.values(), ids=RUNS)
def test_the_packs_are_the_same_on_any_ranks(keys):
    by_ranks = []
    for ranks in (1, 2, 4):
        modules = [in_tokens(rank=rank, ranks=ranks, **keys) for rank in range(ranks)]
        runs = ([batch for batch, _ in islice(walk(data, data.initial_state()), 6)] for data in modules)
        steps = list(zip(*runs, strict=True))
        assert {len(batch.micro_batches) for step in steps for batch in step} == {4 // ranks}
        for step in steps:
            assert sorted(flat(batch.sample_ids for batch in step)) == sorted(step[0].global_sample_ids)
            widths = [each["position_ids"].shape[1] for batch in step for each in batch.micro_batches]
            assert max(widths) * keys.get("cp_size", 1) <= 128
        by_ranks.append([packs_of(step) for step in steps])
    assert by_ranks[0] == by_ranks[1] == by_ranks[2]


@pytest.mark.parametrize("keys", [{}, {"last_batch": "carry"}, {"blend": blend(a=(19, 1), b=(12, 2))}, PHASES])
def test_the_stream_is_that_of_steps_counted_in_samples(keys):
    stream = flat(train(in_tokens(**keys), 12)[0])
    assert stream == flat(train(module(40, global_batch_size=1, **keys), len(stream))[0])


def test_only_an_epochs_last_step_has_filler_and_drop_passes_over_a_step_with_an_empty_pack():
    rows = [chat(f"{row:02}", 30) for row in range(18)]  # two fit a pack
    data = in_tokens(rows)
    batches = list(data.train_dataloader(data.initial_state()))
    assert [len(batch.sample_ids) for batch in batches] == [8, 8, 2]
    assert [batch.micro_batch_ids.count([None]) for batch in batches] == [0, 0, 2]
    for count, sizes in [(18, [8, 8, 8]), (23, [8, 8, 7]), (2, [2, 2, 2])]:
        data = in_tokens([chat(f"{row:02}", 30) for row in range(count)], last_batch="drop")
        assert [len(step) for step in train(data, 3)[0]] == sizes


@pytest.mark.parametrize("start", [16, 17, 20, 32, 35])
def test_under_drop_a_phase_starts_at_its_sample_also_after_a_change(start):
    sources = {name: {"records": [chat(f"{name}{row}", 30) for row in range(9)]} for name in "ab"}  # two fit a pack
    keys = {"blend": sources, "weight_schedule": [[0, {"a": 1}], [start, {"b": 1}]], "last_batch": "drop"}
    for stop in range(7):
        before, state = train(in_tokens(**keys), stop)
        data = in_tokens(global_batch_tokens=384, **keys)
        stream = flat(before + train(data, 7, data.restore(saved(state)))[0])
        assert [each.source for each in stream] == ["a"] * start + ["b"] * (len(stream) - start)


@pytest.mark.parametrize("last_batch", ["pad", "carry"])
def test_a_resume_may_change_the_budget_or_switch_to_samples_and_back(last_batch):
    stream, taken, starts, state = flat(train(module(40, global_batch_size=1), 400)[0]), [], [0], None
    for keys in (BUDGET, {}, BUDGET | {"pack_to": 256}, BUDGET | {"global_batch_tokens": 256}, {}, BUDGET):
        data = module(40, last_batch=last_batch, **keys)
        state = data.restore(saved(state)) if state else data.initial_state()
        for batch, after in islice(walk(data, state), 4):
            taken += batch.global_sample_ids
            starts += [after.step] * (after.epoch - state.epoch)
            state = after
    assert taken == stream[: len(taken)]
    assert [data.total_steps(epochs, state) for epochs in range(len(starts))] == starts
    assert state.changes[0] == "the global batch size changed from 4 packs of 128 tokens to 4"


def test_changed_data_and_excluded_rows_leave_each_other_row_once_in_the_epoch():
    rows = rows_for("sft", 70)
    before, state = train(in_tokens(rows[:50]), 2)
    data = in_tokens(rows, on_change="continue")
    state = data.restore(saved(state))
    gone = sorted(set(range(70)) - {each.row for each in flat(before)})[:5]
    state = data.exclude(state, [("train", row) for row in gone])
    rest = [batch.global_sample_ids for batch in data.train_dataloader(state)]
    assert sorted([each.row for each in flat(before + rest)] + gone) == list(range(70))
    assert data.total_steps(1, state) == 2 + len(rest)


def test_a_batch_of_another_budget_or_step_is_refused():
    data, other = in_tokens(), in_tokens(global_batch_tokens=256)
    first, second, *_ = data.train_dataloader(data.initial_state())
    for state, batch in [(other.initial_state(), first), (data.initial_state(), second)]:
        with pytest.raises(ResumeError, match="next step is 1"):
            state.advance(batch)
    with pytest.raises(ConfigError, match=f"Use 0 or {len(first.sample_ids)}"):
        in_tokens(rules_version=2).state_from_consumed_samples(1)


@pytest.mark.parametrize("mode", ["fresh", "fixed", "none"])
def test_validation_is_counted_in_tokens_too_and_every_run_has_as_many_steps(mode):
    def runs(**keys):
        data = in_tokens(validation={"records": rows_for("sft", 45, "held")}, validation_shuffle=mode, **keys)
        state, found = data.initial_state(), []
        (loader,) = data.validation_dataloaders(lambda: state).values()
        for _ in range(5):
            found.append([[each.row for each in batch.global_sample_ids] for batch in loader])
            assert len(found[-1]) == len(loader)
            state = state.advance_validation()
        return found

    whole, limited = runs(), runs(limit_val_batches=1)
    assert [sorted(flat(run)) for run in whole] == [list(range(45))] * 5
    assert len({str(run) for run in whole}) == (5 if mode == "fresh" else 1)
    assert len(set(flat(flat(limited)))) == (45 if mode == "fresh" else len(limited[0][0]))
    assert (flat(whole[0]) == list(range(45))) is (mode == "none")
    assert [len(step) for step in runs(validation_global_batch_size=20)[0]] == [20, 20, 5]


def test_a_resume_reads_only_the_next_lengths_and_an_epoch_is_scanned_once(monkeypatch, tmp_path):
    def build():
        return in_tokens([{"input_ids": [1] * (9 + row % 50)} for row in range(3000)], cache_dir=tmp_path)

    measured, costs = [], TokenBudget.costs
    monkeypatch.setattr(TokenBudget, "costs", lambda self, own: measured.append(len(own)) or costs(self, own))
    data = build()
    late = data.skip(data.initial_state(), data.steps_per_epoch * 3 // 2)
    assert 6000 <= sum(measured) < 7000
    measured.clear()
    assert (build().total_steps(2), measured) == (data.total_steps(2), [])
    for index in (tmp_path / "remembered").glob("*.*"):
        index.unlink()
    cursor = Cursor(build())
    cursor.load_state_dict(saved(late))
    next(iter(cursor))
    assert measured == [256]


def test_workers_give_the_same_batches():
    alone, shared = (in_tokens(num_workers=workers) for workers in (0, 1))
    assert plain([*shared.train_dataloader(shared.initial_state())]) == plain(
        [*alone.train_dataloader(alone.initial_state())]
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pack_to": None}, "data.pack_to tokens, which is not set"),
        ({"global_batch_tokens": 500}, "not a multiple of data.pack_to=128. Use 512"),
        ({"global_batch_tokens": 2**40}, "too large"),
        ({"ranks": 3}, "4 packs.*3 ranks.*Use 384 or 768"),
        ({"ranks": 2, "micro_batches_multiple_of": 4}, "Use 1024"),
        ({"task": "ppo", "pack_to": None}, "needs packing"),
        ({"batch_size_schedule": [[0, 2]]}, "batch_size_schedule counts samples"),
        ({"pack_to": 32}, "below the longest sample"),
    ],
)
def test_a_budget_that_cannot_work_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        in_tokens(**keys)


@pytest.mark.parametrize("case", json.loads((Path(__file__).parents[1] / "fixtures" / "token-steps.json").read_text()))
def test_a_stored_state_goes_on_with_its_steps(case):
    """Never regenerate this fixture: the rule that decides what fits is a stored format."""
    rows = [{"input_ids": [1 + row % 200] * length} for row, length in enumerate(case["lengths"])]
    data = module(rows, **case["keys"])
    state = data.restore(case["state"])
    assert [[each.row for each in step] for step in train(data, len(case["steps"]), state)[0]] == case["steps"]
    assert [data.total_steps(epochs, state) for epochs in (1, 2, 3)] == case["total_steps"]
