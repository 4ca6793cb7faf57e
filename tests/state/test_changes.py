"""What a user sees of `on_change` and `exclude`."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

from aligner_data import ConfigError, Cursor, DataError, DataModule, ResumeError
from aligner_data.order.timeline import Timeline
from tests.modules import blend, chat, module, rows_for, saved, train
from tests.stored.following import FOLDER as RELEASE
from tests.stored.following import stored as stored_by_release


def rest_of_epoch(data, state):
    return [each for batch in data.train_dataloader(state) for each in batch.global_sample_ids]


def halfway(rows, **keys):
    """The rows that the first half of an epoch drew, and the stored state."""
    data = module(rows, **keys)
    steps, state = train(data, data.steps_per_epoch // 2)
    return [each.row for step in steps for each in step], saved(state)


def going_on(rows, stored, **keys):
    data = module(rows, **{"on_change": "continue", **keys})
    return data, data.restore(stored)


@pytest.mark.parametrize("rules_version", [1, 2])
def test_a_fixed_typo_repeats_only_its_row_and_the_messages_give_the_counts(rules_version, caplog):
    rows = rows_for("sft", 1500)
    drawn, stored = halfway(rows, global_batch_size=10, rules_version=rules_version)
    rows[drawn[3]] = chat("fixed")
    counts = "1 row is new, 1 is gone, and 1 of those had been trained on, which leaves 749 drawn and 751 to come"
    with pytest.raises(ResumeError, match=f"{counts}.*on_change=continue.*No row that was drawn"):
        module(rows, global_batch_size=10).restore(stored)
    data, state = going_on(rows, stored, global_batch_size=10, last_batch="pad")
    assert counts in caplog.text and any(counts in change for change in state.changes)
    assert sorted(each.row for each in rest_of_epoch(data, state)) == sorted({*range(1500)} - {*drawn} | {drawn[3]})
    assert [data.total_steps(epochs, state) for epochs in range(3)] == [0, 151, 301]


def test_the_counts_leave_out_excluded_rows_and_give_the_size_of_a_new_source():
    data = module(blend=blend(a=20))
    state = data.skip(data.initial_state(), 2)
    state = data.exclude(state, rest_of_epoch(data, state)[:5])
    data, state = going_on(0, saved(state), blend=blend(a=23, b=7))
    assert "3 rows are new, 0 are gone, and 0 of those had been trained on" in state.changes[1]
    assert state.changes[1].endswith("8 drawn and 10 to come in this pass")
    assert state.changes[2] == "source b was added, with 7 samples"
    assert len(rest_of_epoch(data, state)) == 17


def test_moving_rows_changes_nothing_in_the_pass():
    rows = rows_for("sft", 40)
    data, (_, stored) = module(rows), halfway(rows)
    expected = [rows[each.row] for each in rest_of_epoch(data, data.restore(stored))]
    moved = random.Random(0).sample(rows, len(rows))
    data, state = going_on(moved, stored)
    assert [moved[each.row] for each in rest_of_epoch(data, state)] == expected
    assert "they only moved, which leaves 20 drawn and 20 to come" in state.changes[-1]


def test_new_rows_are_spread_over_the_rest_and_a_run_of_them_costs_as_one():
    rows = rows_for("sft", 4000)
    _, stored = halfway(rows, global_batch_size=100)
    data, state = going_on(rows[:500] + rows[1500:] + rows_for("sft", 1000, "new"), stored, global_batch_size=100)
    rest = rest_of_epoch(data, state)
    first_half = sum(each.row >= 3000 for each in rest[: len(rest) // 2])
    assert 450 < first_half < 550
    assert len(json.dumps(saved(state))) < len(json.dumps(stored)) + 600


def test_without_shuffling_a_new_row_follows_the_one_before_it():
    rows = rows_for("sft", 16)
    _, stored = halfway(rows, shuffle=False)
    edited = [*rows[:2], chat("early"), *rows[2:10], chat("mended"), *rows[11:], chat("appended")]
    assert [each.row for each in rest_of_epoch(*going_on(edited, stored, shuffle=False))] == [2, *range(9, 18)]


def test_a_length_rule_that_changes_the_parts_of_documents_keeps_the_place():
    rows = [{"text": f"{number} " * (5 + number)} for number in range(12)]
    before = module(rows, max_length=20)
    batch = next(iter(before.train_dataloader(before.initial_state())))
    data, state = going_on(rows, saved(before.initial_state().advance(batch)), max_length=12)

    def samples(batches):
        return sorted(pair for each in batches for pair in zip(each.sample_ids, each.sample_parts, strict=True))

    assert samples([batch, *data.train_dataloader(state)]) == samples(data.train_dataloader(data.initial_state()))


def test_the_old_list_is_needed_once_and_not_for_rows_at_the_end(tmp_path):
    rows, keys = rows_for("sft", 40), {"cache_dir": tmp_path / "cache", "validation": 0.2}
    _, stored = halfway(rows, **keys)
    appended = going_on([*rows, chat("new")], stored, **keys)[1]
    shutil.rmtree(tmp_path / "cache")
    assert going_on([*rows, chat("new")], stored, **keys)[1] == appended
    with pytest.raises(ResumeError, match=r"old list of row hashes.*Prepare the old data.*on_change=restart"):
        going_on(rows[10:], stored, **keys)
    data, restarted = going_on(rows[10:], stored, on_change="restart", **keys)
    assert len(rest_of_epoch(data, restarted)) == 30 - data.report()["train"]["held_out"]

    module(rows, **keys)
    data, state = going_on(rows[10:], stored, **keys)
    elsewhere = module(rows[10:], cache_dir=tmp_path / "other", validation=0.2)
    assert rest_of_epoch(elsewhere, elsewhere.restore(saved(state))) == rest_of_epoch(data, state)


def test_a_row_that_is_put_back_counts_as_new_only_without_its_list(tmp_path, caplog):
    rows = rows_for("sft", 16)
    drawn, stored = halfway(rows, cache_dir=tmp_path)
    fewer = [row for number, row in enumerate(rows) if number != drawn[0]]
    stored, back = saved(going_on(fewer, stored, cache_dir=tmp_path)[1]), [rows[drawn[0]], *reversed(fewer)]
    assert len(rest_of_epoch(*going_on(back, stored, cache_dir=tmp_path))) == 8
    module(fewer, cache_dir=tmp_path / "other")
    assert len(rest_of_epoch(*going_on(back, stored, cache_dir=tmp_path / "other"))) == 9
    assert "counts as new" in caplog.text


@pytest.mark.parametrize("length", [14, 25])
def test_a_torch_dataset_is_known_by_its_numbers(length):
    def keys(count):
        return {"train": torch.utils.data.TensorDataset(torch.arange(count)), "last_batch": "pad"}

    drawn, stored = halfway(0, **keys(20))
    rest = rest_of_epoch(*going_on(0, stored, **keys(length)))
    assert sorted(each.row for each in rest) == sorted({*range(length)} - {*drawn})


def test_a_huge_torch_dataset_grows_without_a_list_of_its_numbers():
    data = module(train={"dataset": range(10**12)})
    stored = saved(data.skip(data.initial_state(), 10**10))
    data, state = going_on(0, stored, train={"dataset": range(10**12 + 400)})
    assert data.total_steps(1, state) == 10**12 // 4 + 100


def test_a_run_that_the_release_saved_takes_a_change(tmp_path, monkeypatch):
    case = stored_by_release("states.json")["strings"]
    monkeypatch.chdir(shutil.copytree(RELEASE / "data", tmp_path / "data"))
    before, file = DataModule.from_config(case["config"]), Path(case["config"]["train"])
    old = file.read_text().splitlines()
    left = rest_of_epoch(before, before.restore(case["state"]))
    new = [json.dumps({"prompt": "New?", "completion": " Yes."}), *old[: left[0].row], *old[left[0].row + 1 :]]
    file.write_text("\n".join(new))
    data = DataModule.from_config({**case["config"], "on_change": "continue", "last_batch": "pad"})
    rest = [new[each.row] for each in rest_of_epoch(data, data.restore(case["state"]))]
    assert [line for line in rest if line != new[0]][: len(left) - 1] == [old[each.row] for each in left[1:]]
    assert data.config.rules_version == 1 and rest.count(new[0]) == 1


def test_an_epoch_of_several_passes_grows_by_the_passes_that_are_left():
    def sources(count):
        return {"a": {"records": rows_for("sft", count, "a"), "passes": 3}, **blend(b=10)}

    steps, state = train(module(blend=sources(10)), 4)
    rest = rest_of_epoch(*going_on(0, saved(state), blend=sources(12)))
    counts = Counter([each for step in steps for each in step] + rest)
    assert counts == {**{("a", n): 3 if n < 10 else 2 for n in range(12)}, **{("b", n): 1 for n in range(10)}}


def test_another_batch_size_after_a_change_goes_on_from_the_same_sample():
    data, state = going_on(0, halfway(0, blend=blend(a=30, b=10))[1], blend=blend(a=33, b=21))
    state = data.skip(state, 2)
    other = module(blend=blend(a=33, b=21), global_batch_size=3)
    assert rest_of_epoch(other, other.restore(saved(state))) == rest_of_epoch(data, state)


def test_the_steps_that_hold_a_sample_are_found_across_changes_and_exclusions():
    data, state = going_on(0, halfway(0, blend=blend(a=12, b=8))[1], blend=blend(a=15, b=6))
    state = data.exclude(state, [("a", 3), ("a", 13), ("b", 0)])
    steps, _ = train(data, 12, state)
    for name, row in [("a", row) for row in range(15)] + [("b", row) for row in range(6)]:
        holding = [number for number, step in enumerate(steps, state.step + 1) for each in step if each == (name, row)]
        assert Timeline(state).steps_holding(name, row, state.step + 12) == holding


def test_excluded_rows_stay_out_after_a_restart_but_can_be_fetched():
    rows = rows_for("sft", 12)
    data = module(rows)
    state = data.exclude(data.initial_state(), [("train", 3), None, ("train", 3), ("train", 7)])
    assert state.changes == ["2 rows of source train excluded"]
    assert data.exclude(state, [("train", 7)]) is state
    data, state = going_on(rows[2:], saved(state), on_change="restart")
    assert sorted(each.row for each in rest_of_epoch(data, state)) == [0, 2, 3, 4, 6, 7, 8, 9]
    assert data.batch_of([("train", 1)]).sample_ids == [("train", 1)]


def test_weights_hold_under_exclusions_until_a_source_is_empty():
    data = module(blend=blend(a=(10, 1), b=(10, 1)))
    state = data.exclude(data.initial_state(), [("a", row) for row in range(8)])
    assert Counter(each.source for each in rest_of_epoch(data, state)) == {"a": 6, "b": 6}
    state = data.exclude(state, [("a", 8), ("a", 9)])
    assert sorted(rest_of_epoch(data, data.restore(saved(state)))) == [("b", row) for row in range(10)]


def test_an_exclusion_at_every_step_starves_no_small_source_and_leaves_no_layers():
    data = module(blend=blend(large=900, small=60), samples_per_epoch=10**6)
    cursor, sources = Cursor(data), Counter()
    for batch, _ in zip(cursor, range(150), strict=False):
        sources.update(each.source for each in batch.sample_ids)
        cursor.state = data.exclude(cursor.state, batch.sample_ids[:1])
    assert 25 < sources["small"] < 50
    assert len(json.dumps(saved(cursor.state))) < len(json.dumps(saved(data.initial_state()))) + 150 * 16


def test_excluding_the_rest_ends_the_epoch_and_an_older_loader_is_refused():
    data = module(12)
    _, state = train(data, 1)
    stale = next(iter(data.train_dataloader(state)))
    with pytest.raises(ResumeError, match="new loader"):
        data.exclude(state, stale.sample_ids[:1]).advance(stale)
    state = data.exclude(state, rest_of_epoch(data, state))
    assert (state.epoch, [data.total_steps(epochs, state) for epochs in (1, 3)]) == (1, [1, 3])


@pytest.mark.parametrize(
    "ids, error, message",
    [
        (("train", 3), DataError, "not a .source, row. pair"),
        ([("trian", 3)], DataError, "Did you mean train"),
        ([("train", 12)], DataError, "has no row 12"),
        ([("train", 1.5)], ConfigError, "row"),
        ([("train", row) for row in range(12)], ConfigError, "nothing left"),
        ([("train", row) for row in range(9)], ConfigError, "last_batch=drop leaves no step"),
    ],
)
def test_a_bad_exclusion_is_refused(ids, error, message):
    data = module(12, last_batch="drop")
    with pytest.raises(error, match=message):
        data.exclude(data.initial_state(), ids)
