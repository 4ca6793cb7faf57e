import pytest

from aligner_data import ConfigError, ResumeError
from tests.modules import blend, chat, module, rows_for, saved, train


def validating(rows, **keys):
    return module(**{"validation": {"records": rows_for("sft", rows, "v")}, **keys})


def rows_of(data, state, name="validation"):
    return [each.row for batch in data.validation_dataloaders(state)[name] for each in batch.global_sample_ids]


def runs(data, count):
    state, found = data.initial_state(), []
    for _ in range(count):
        found.append(rows_of(data, state))
        state = state.advance_validation()
    return found


def held_out(data, state=None):
    loader = data.validation_dataloaders(state or data.initial_state())["validation"]
    return {each for batch in loader for each in batch.sample_ids}


def test_a_set_smaller_than_a_step_is_one_step():
    data = validating(5, validation_global_batch_size=16, validation_micro_batch_size=8, equal_micro_batches=True)
    (batch,) = data.validation_dataloaders(data.initial_state())["validation"]
    assert sorted(batch.sample_ids) == [("validation", row) for row in range(5)]
    assert [len(ids) for ids in batch.micro_batch_ids] == [8, 8]


@pytest.mark.parametrize("keys", [{"ranks": 1}, {"ranks": 2, "micro_batch_size": 2}, {"ranks": 3, "pack_to": 100}])
def test_each_row_counts_once_whatever_the_topology(keys):
    modules = [validating(9, rank=rank, **keys) for rank in range(keys["ranks"])]
    by_rank = [list(data.validation_dataloaders(data.initial_state())["validation"]) for data in modules]
    assert sorted(each.row for batches in by_rank for batch in batches for each in batch.sample_ids) == list(range(9))
    assert len({tuple(len(batch.micro_batches) for batch in batches) for batches in by_rank}) == 1


def test_fresh_runs_have_new_orders_and_limited_ones_cover_the_set():
    assert len({tuple(rows) for rows in runs(validating(40), 10)}) == 10
    limited = runs(validating(40, limit_val_batches=2), 7)
    for first in range(3):
        assert sorted(row for rows in limited[first : first + 5] for row in rows) == list(range(40))


def test_fixed_runs_repeat_one_shuffled_choice():
    found = runs(validating(40, limit_val_batches=2, validation_shuffle="fixed"), 5)
    assert found == [found[0]] * 5
    assert len(set(found[0])) == 8
    assert set(found[0]) != set(range(8))


def test_unshuffled_runs_take_the_first_rows():
    assert runs(validating(40, limit_val_batches=2, validation_shuffle="none"), 2) == [list(range(8))] * 2


def test_a_window_that_wraps_around_repeats_no_row():
    assert [len(set(rows)) for rows in runs(validating(10, limit_val_batches=2), 6)] == [8] * 6


@pytest.mark.parametrize("limit, steps", [(1, 1), (1.0, 100), (0.29, 29), (0.001, 1), (500, 100)])
def test_an_int_limit_counts_steps_and_a_float_is_a_fraction(limit, steps):
    data = validating(100, limit_val_batches=limit, validation_global_batch_size=1)
    loader = data.validation_dataloaders(data.initial_state())["validation"]
    assert len(loader) == len(list(loader)) == steps


@pytest.mark.parametrize("keys", [{"limit_val_batches": 0}, {"validation": None}, {"validation": 0}])
def test_validation_can_be_turned_off(keys):
    data = validating(5, **keys)
    assert data.validation_dataloaders(data.initial_state()) == {}


def test_a_resume_between_two_runs_validates_on_the_same_rows_and_trains_on_the_same():
    data = validating(40, limit_val_batches=2)
    at_three = train(data, 1, train(data, 2)[1].advance_validation())[1]
    resumed = validating(40, limit_val_batches=2)
    step_four, at_four = train(resumed, 1, resumed.restore(saved(at_three)))
    assert rows_of(resumed, at_four) == runs(data, 2)[1]
    assert step_four == train(module(), 4)[0][3:]


def test_a_kept_validation_loader_follows_a_function():
    data = validating(12)
    state = data.initial_state().advance_validation()
    loader = data.validation_dataloaders(lambda: state)["validation"]
    state = state.advance_validation()
    assert [each.row for batch in loader for each in batch.global_sample_ids] == runs(data, 3)[2]


def test_named_sets_replace_validation_and_may_share_a_training_source_s_name():
    data = module(blend=blend(a=8), validation=0.5, validation_sets={"a": rows_for("sft", 2), "b": rows_for("sft", 3)})
    loaders = data.validation_dataloaders(data.initial_state())
    sources = {name: [each.source for batch in loader for each in batch.sample_ids] for name, loader in loaders.items()}
    assert sources == {"a": ["validation/a"] * 2, "b": ["b"] * 3}
    assert data.steps_per_epoch == 2


@pytest.mark.slow
@pytest.mark.parametrize("amount, count", [(0.25, 10), (7, 7), (0.001, 1)])
def test_the_hold_out_has_the_size_asked_for_and_follows_split_seed_alone(amount, count):
    keys = {"validation": amount, "hold_out_by": "row"}
    held = held_out(module(40, **keys))
    assert len(held) == count == module(40, **keys).report()["train"]["held_out"]
    assert held == held_out(module(40, **keys, seed=5))
    assert held != held_out(module(40, **keys, split_seed=5))
    backwards = module(rows_for("sft", 40)[::-1], **keys)
    assert {39 - each.row for each in held_out(backwards)} == {each.row for each in held}


def test_duplicates_stay_on_one_side_even_with_other_ids():
    rows = [{**chat(row % 10), "id": row} for row in range(40)]
    held = {each.row for each in held_out(module(rows, validation=0.25, hold_out_by="row"))}
    assert held == {row for row in range(40) if row % 10 in {each % 10 for each in held}}
    assert 10 <= len(held) <= 12


def test_no_held_out_row_is_trained_on_however_often_its_source_is_drawn():
    data = module(blend=blend(small=(8, 1), large=(40, 1)), validation=0.25, hold_out_by="row", samples_per_epoch=60)
    trained = {each for step in train(data, 30)[0] for each in step}
    held = held_out(data)
    assert [each.source for each in sorted(held)] == ["large"] * 10 + ["small"] * 2
    assert (len(trained), trained & held) == (36, set())


@pytest.mark.parametrize("amount", [0.25, 10])
def test_no_row_changes_sides_when_the_file_grows_during_a_run(amount):
    before = module(40, validation=amount)
    after = module(60, validation=amount, on_change="continue", last_batch="pad")
    steps, state = train(before, 3)
    state = after.restore(saved(state))
    held = held_out(after, state)
    assert {each for each in held if each.row < 40} == held_out(before)
    trained = {each for batch in after.train_dataloader(state) for each in batch.sample_ids}
    trained.update(*steps)
    assert (len(trained | held), trained & held) == (60, set())
    assert module(60, validation=amount, last_batch="pad").restore(saved(state)) == state


@pytest.mark.parametrize("by", ["row", "prompt"])
def test_a_row_keeps_its_side_when_the_file_grows_many_times_over(by):
    before = module(40, validation=4, hold_out_by=by)
    after = module(400, validation=4, hold_out_by=by, on_change="continue")
    held = held_out(after, after.restore(saved(before.initial_state())))
    assert len(held) > 8 and {each for each in held if each.row < 40} == held_out(before)


@pytest.mark.parametrize("rows, amount, held", [(40, 20, 20), (5, 0.01, 10)])
def test_under_version_1_a_hold_out_by_row_shrinks_back(rows, amount, held):
    before = module(rows, validation=amount, rules_version=1)
    after = module(1000, validation=amount, on_change="continue")
    state = after.restore(saved(before.initial_state()))
    assert len(held_out(after, state)) == held
    assert {each for each in held_out(after, state) if each.row < rows} <= held_out(before)


def test_a_kept_loader_follows_a_hold_out_that_grew_and_the_log_gives_the_new_size(caplog):
    data = module(60, validation=10, on_change="continue")
    state = data.restore(saved(module(40, validation=10).initial_state()))
    assert f"the hold-out of source train changed from 10 to {len(held_out(data, state))}" in caplog.text
    with pytest.warns(UserWarning, match="this loader's len says 3"):
        assert rows_of(data, lambda: state) == rows_of(data, state)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["sft", "dpo", "ppo"])
def test_string_prompts_moves_no_row_across_the_hold_out(task):
    rows = [{"prompt": f"q{row}", "completion": "a"} for row in range(40)] if task == "sft" else 40
    as_chats, as_text = (module(rows, task=task, validation=10, string_prompts=each) for each in ("chat", "plain"))
    assert held_out(as_chats) == held_out(as_text)


def test_an_edit_of_a_source_of_weight_zero_is_a_change_as_its_hold_out_is_validated_on():
    paused = module(blend=blend(a=(40, 0), b=(40, 1)), validation=0.25, on_change="continue")
    state = saved(paused.restore(saved(train(module(blend=blend(a=40, b=40), validation=0.25), 3)[1])))
    edited = {**blend(b=(40, 1)), "a": {"records": rows_for("sft", 40, "new"), "weight": 0}}
    with pytest.raises(ResumeError, match=r"content of source a changed.*since a row whose text changed"):
        module(blend=edited, validation=0.25).restore(state)
    state = module(blend=edited, validation=0.25, on_change="continue").restore(state)
    assert module(blend=edited, validation=0.25).restore(saved(state)) == state


def with_system(row):
    return {**row, "system": "Be brief."}


@pytest.mark.slow
@pytest.mark.parametrize(
    "change, risk",
    [
        ({"transform": with_system}, "source a trained on, since a row whose text changed may have changed sides"),
        ({"blend": {**blend(b=40), "a": {"records": rows_for("sft", 40, "new")}}}, "source a trained on, since a row"),
        ({"blend": blend(a=40)}, "Validation may now hold rows that source b trained on"),
        ({"blend": blend(a=40, b=20)}, "Validation may now hold rows that source b trained on"),
        ({"max_length": 40}, None),
        ({"blend": blend(a=(40, 3), b=(40, 1))}, None),
        ({"blend": blend(a=40, b=40, c=40)}, None),
    ],
)
def test_a_change_that_may_bring_trained_rows_into_validation_says_so_before_and_after(change, risk, caplog):
    keys = {"blend": blend(a=40, b=40), "validation": 0.25, "hold_out_by": "row", "overlong": "drop"}
    state = saved(train(module(**keys), 3)[1])
    with pytest.raises(ResumeError) as refusal:
        module(**keys | change).restore(state)
    module(**keys | change, on_change="continue").restore(state)
    for text in (str(refusal.value), caplog.text):
        assert risk in text if risk else "may now hold" not in text


def test_a_held_out_row_that_another_source_trains_on_is_not_validated_on():
    data = module(blend={"a": rows_for("sft", 40), "b": rows_for("sft", 400)}, validation=10, last_batch="pad")
    trained = {each.row for step in train(data, data.steps_per_epoch)[0] for each in step}
    assert {each.row for each in held_out(data)} == set(range(400)) - trained


def test_holding_out_everything_is_an_error_and_a_fraction_never_does():
    with pytest.raises(ConfigError, match="holds out all 8 rows"):
        module(8, validation=8)
    with pytest.raises(ConfigError, match="holds out no row"):
        module([chat(0)] * 8, validation=0.5, hold_out_by="row")
    assert module([chat(0)] * 8, validation=0.5, rules_version=1).steps_per_epoch == 2
