import dataclasses
import random
import shutil
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch

from aligner_data import ConfigError, MegatronPretrainingRandomBatchSampler, ResumeError
from aligner_data.encoding.tokenizers.loading import load_tokenizer
from tests.modules import (
    blend,
    chat,
    check_resume_at_every_step,
    module,
    plain,
    rows_for,
    saved,
    train,
    walk,
    write_rows,
)


@pytest.mark.slow
@pytest.mark.parametrize("last_batch", ["drop", "pad", "carry"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rank": 1, "ranks": 2, "validation": 5, "limit_val_batches": 1},
        {"task": "dpo", "layout": "megatron", "cp_rank": 1, "cp_size": 2},
        {"task": "ppo", "samples_per_prompt": 3, "micro_batch_size": 2},
        {"blend": blend(a=(3, 3), b=(20, 1)), "samples_per_epoch": 11},
        {"batch_size_schedule": [[0, 1], [3, 2], [14, 6]]},
        {"blend": blend(a=5, b=9, c=4), "weight_schedule": [[7, {"a": 1}], [18, {"b": 1, "c": 2}]], "validation": 1},
        {"pack_to": 128, "rank": 2, "ranks": 3},
        {"train": torch.utils.data.TensorDataset(torch.arange(14)), "validation": 0.2},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_resume_at_any_step_gives_the_unbroken_run(options, last_batch):
    check_resume_at_every_step(lambda: module(14, last_batch=last_batch, **options), 9)


def test_the_offset_applies_once():
    data = module(12, rules_version=2)
    state, sizes = data.state_from_consumed_samples(8), []
    for _ in range(3):
        batches = list(data.train_dataloader(state))
        sizes.append(sum(len(batch.sample_ids) for batch in batches))
        state = data.skip(state, len(batches))
    assert sizes == [4, 12, 12]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_resume_in_the_second_epoch_starts_at_the_fifth_batch(workers):
    fifth = list(islice(walk(module(12), module(12).initial_state()), 5))[-1][0]
    data = module(12, num_workers=workers, rules_version=2)
    assert plain(next(iter(data.train_dataloader(data.state_from_consumed_samples(16))))) == plain(fifth)


def test_a_save_at_the_end_of_an_epoch_leaves_exactly_the_next():
    data = module(8)
    state = data.restore(saved(train(data, 2)[1]))
    assert (state.epoch, len(data.train_dataloader(state)), data.skip(state, 2).epoch) == (1, 2, 2)


def test_len_is_what_is_left_and_the_sizes_of_the_run_are_unchanged():
    data = module(40, rules_version=2)
    state = data.state_from_consumed_samples(16)
    loader = data.train_dataloader(state)
    assert [len(loader) for _ in loader] == [6] * 6
    assert (len(loader), data.steps_per_epoch, data.total_steps(3, state)) == (6, 10, 30)


@pytest.mark.parametrize("ranks", [1, 3, 6])
def test_resume_on_another_number_of_ranks_gives_the_same_steps(ranks):
    before = module(48, global_batch_size=12, ranks=2)
    steps, _ = train(before, 7)
    checkpoint = saved(train(before, 2)[1])
    modules = [module(48, global_batch_size=12, rank=rank, ranks=ranks) for rank in range(ranks)]
    walks = [walk(data, data.restore(checkpoint)) for data in modules]
    for step in steps[2:]:
        assert sorted(each for steps in walks for each in next(steps)[0].sample_ids) == sorted(step)


@pytest.mark.slow
@pytest.mark.parametrize("last_batch", ["drop", "pad", "carry"])
def test_three_phases_and_a_ramp_resume_at_every_step_on_other_ranks(last_batch):
    keys = {
        "blend": blend(a=(7, 3), b=(11, 1), c=(5, 0)),
        "weight_schedule": [[13, {"b": 1, "c": 1}], [41, {"a": 1, "c": 2}]],
        "batch_size_schedule": [[0, 2], [9, 4], [30, 6]],
        "last_batch": last_batch,
    }
    data, ranks = module(**keys), [module(rank=rank, ranks=2, **keys) for rank in range(2)]
    state, sources = data.initial_state(), {}
    for batch, after in islice(walk(data, state), 16):
        shares = [next(walk(each, each.restore(saved(state))))[0].sample_ids for each in ranks]
        assert sorted(shares[0] + shares[1]) == sorted(batch.sample_ids)
        phase = (state.consumed_samples >= 13) + (state.consumed_samples >= 41)
        sources.setdefault(phase, set()).update(each.source for each in batch.sample_ids)
        state = after
    assert sources == {0: {"a", "b"}, 1: {"b", "c"}, 2: {"a", "c"}}


def test_another_batch_size_goes_on_from_the_same_sample():
    stream = [step[0] for step in train(module(22, last_batch="drop", global_batch_size=1), 44)[0]]
    data = module(22, last_batch="drop", global_batch_size=6)
    state = data.restore(saved(train(module(22, last_batch="drop"), 7)[1]))
    assert (state.epoch, state.consumed_samples) == (1, 28)
    assert train(data, 2, state)[0] == [stream[30:36], stream[36:42]]
    assert [data.total_steps(epochs, state) for epochs in range(4)] == [0, 5, 9, 12]


def test_a_batch_that_no_longer_fits_rolls_over_to_the_next_epoch():
    data = module(22, last_batch="drop", global_batch_size=8)
    state = data.restore(saved(train(module(22, last_batch="drop"), 4)[1]))
    assert (state.epoch, state.step, len(list(data.train_dataloader(state)))) == (1, 4, 2)
    assert data.total_steps(1, state) == 4


def test_fetching_ahead_does_not_move_the_position():
    data = module(40)
    fetched = list(islice(data.train_dataloader(data.initial_state()), 6))
    state = data.initial_state().advance(fetched[0]).advance(fetched[1])
    assert train(data, 1, data.restore(saved(state)))[0] == [fetched[2].global_sample_ids]


def test_one_loader_serves_three_epochs_when_its_position_is_a_function():
    data = module(12, rules_version=2)
    loader = data.train_dataloader(lambda: state)
    assert len(loader) == 3
    state, epochs = data.state_from_consumed_samples(8), []
    for _ in range(3):
        epochs.append([])
        for batch in loader:
            state = state.advance(batch)
            epochs[-1].append(batch.global_sample_ids)
    assert [len(steps) for steps in epochs] == [1, 3, 3]
    assert epochs[1] != epochs[2]


def test_the_batch_sampler_is_a_megatron_sampler():
    data = module(12, micro_batch_size=2, ranks=2, rank=1, seed=5, last_batch="drop", rules_version=2)
    loader = data.train_dataloader(data.state_from_consumed_samples(4))
    sampler = loader.batch_sampler
    assert isinstance(sampler, MegatronPretrainingRandomBatchSampler)
    assert (sampler.total_samples, sampler.consumed_samples, sampler.seed, sampler.drop_last) == (12, 4, 5, True)
    assert (sampler.micro_batch_size, sampler.global_batch_size, sampler.data_parallel_rank) == (2, 4, 1)
    assert list(sampler) == [[each.row for each in batch.sample_ids] for batch in loader]


def test_no_global_generator_is_read_or_moved():
    def generators():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = generators()
    data = module(13, validation=4)
    train(data, 5)
    list(data.validation_dataloaders(data.initial_state())["validation"])
    assert generators() == before


def test_advance_refuses_any_batch_but_the_next():
    data = module(16, validation=4)
    state = data.initial_state()
    first, second, _ = data.train_dataloader(state)
    other = module(16, validation=4, seed=1)
    with pytest.raises(ResumeError, match="next step is 1, but this batch is step 2"):
        state.advance(second)
    with pytest.raises(ResumeError, match="next step is 2, but this batch is step 1"):
        state.advance(first).advance(first)
    with pytest.raises(ResumeError, match="another run"):
        other.initial_state().advance(first)
    with pytest.raises(ResumeError, match="another run"):
        module(17, validation=4).initial_state().advance(first)
    with pytest.raises(ResumeError, match="advance_validation"):
        state.advance(next(iter(data.validation_dataloaders(state)["validation"])))
    with pytest.raises(dataclasses.FrozenInstanceError):
        state.step = 1


def test_a_loader_refuses_the_state_of_another_configuration():
    with pytest.raises(ResumeError, match="restore"):
        module(12, global_batch_size=6).train_dataloader(module(12).initial_state())
    with pytest.raises(ConfigError, match="state_from_consumed_samples"):
        module(12).train_dataloader(8)


@pytest.mark.slow
def test_a_resume_on_other_data_says_what_changed(tmp_path):
    first = write_rows(tmp_path / "first.jsonl", rows_for("sft", 20))
    checkpoint = saved(train(module(train=first), 2)[1])
    (tmp_path / "other.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant: {% endif %}"
    )
    larger = load_tokenizer("builtin")
    larger.add_tokens(["aa"])
    for change, message in [
        ({"train": write_rows(tmp_path / "second.jsonl", rows_for("sft", 20, "x"))}, "content of source train"),
        ({"tokenizer": larger}, "data.tokenizer changed"),
        ({"chat_template": str(tmp_path / "other.jinja")}, "data.chat_template changed"),
        ({"seed": 7}, "data.seed changed from 1234 to 7"),
        ({"max_length": 999}, "data.max_length changed from 1048576 to 999"),
        ({"train_on": "all"}, "data.train_on"),
        ({"last_batch": "drop"}, "last_batch changed from pad to drop"),
        ({"transform": "builtins.dict"}, "transform of source train"),
    ]:
        with pytest.raises(ResumeError, match=message):
            module(**{"train": first, **change}).restore(checkpoint)


def test_under_deduplicate_an_edit_names_both_sources():
    def over(rows):
        return module(blend={"a": {"records": rows}, "b": {"records": rows_for("sft", 9)}}, deduplicate="row")

    checkpoint = saved(over(rows_for("sft", 2)).initial_state())
    with pytest.raises(ResumeError, match=r"content of source a changed.*rows of source b moved.*of source a, which"):
        over(rows_for("sft", 3)).restore(checkpoint)


def weighted(row, weight):
    return {"messages": [*chat("first")["messages"], row["messages"][0], {**row["messages"][1], "weight": weight}]}


def test_a_transform_that_only_moves_the_mask_is_a_change():
    checkpoint = saved(module(transform=partial(weighted, weight=1)).initial_state())
    assert module(transform=partial(weighted, weight=1)).restore(checkpoint).step == 0
    with pytest.raises(ResumeError, match="transform of source train"):
        module(transform=partial(weighted, weight=0)).restore(checkpoint)


@pytest.mark.parametrize("change", [{"seed": 1}, {"shuffle": False}, {"validation": 8}, {"split_seed": 1}])
def test_seed_shuffle_and_hold_out_never_change(change):
    checkpoint = saved(module(20, validation=4).initial_state())
    with pytest.raises(ResumeError, match="never change"):
        module(20, **{"validation": 4, "on_change": "continue", **change}).restore(checkpoint)


def test_a_moved_file_and_a_new_layout_resume_with_no_recorded_change(tmp_path):
    first = write_rows(tmp_path / "first.jsonl", rows_for("sft", 20))
    _, state = train(module(train=first), 2)
    (tmp_path / "elsewhere").mkdir()
    moved = shutil.move(first, tmp_path / "elsewhere" / "renamed.jsonl")
    data = module(train=moved, layout="megatron", micro_batch_size=2, balance=False, cache_dir=tmp_path / "cache")
    assert data.restore(saved(state)) == state


@pytest.mark.parametrize(
    "edit, message",
    [
        ({"format_version": 99}, "upgrade aligner-data"),
        ({"order_version": 99}, "upgrade aligner-data"),
        ({"consumed_samples": 4}, "checksum does not fit"),
        ({"record": None}, "damaged"),
    ],
)
def test_a_newer_or_damaged_state_is_refused(edit, message):
    data = module(12)
    with pytest.raises(ResumeError, match=message):
        data.restore({**saved(train(data, 2)[1]), **edit})


def test_the_state_does_not_grow_with_steps_and_skip_is_exact_far_away():
    data = module(22, last_batch="drop")
    far = data.skip(data.initial_state(), 10**15)
    assert (far.epoch, far.consumed_samples) == (2 * 10**14, 4 * 10**15)
    assert len(str(saved(far))) < len(str(saved(data.initial_state()))) + 50
    assert len(set(train(data, 1, data.restore(saved(far)))[0][0])) == 4


def test_too_few_rows_for_one_step_is_an_error_under_drop_only():
    with pytest.raises(ConfigError, match="global_batch_size=8 is more than the 3 samples"):
        module(3, global_batch_size=8, last_batch="drop")
    assert [len(step) for step in train(module(3, global_batch_size=8, last_batch="pad"), 2)[0]] == [3, 3]
    steps, state = train(module(3, global_batch_size=8, last_batch="carry"), 3)
    assert (sorted(each.row for step in steps for each in step), state.epoch) == (sorted([0, 1, 2] * 8), 8)
