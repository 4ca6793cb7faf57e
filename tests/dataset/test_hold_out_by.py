"""A hold-out that keeps the rows of one prompt, or of one value of a column, on one side."""

import warnings

import pytest

from aligner_data import ConfigError, DataError, ResumeError
from tests.modules import blend, check_resume_at_every_step, module, saved, sides_of, write_rows
from tests.real_data import real_file


def chat(prompt, reply="Yes.", **more):
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}], **more}


def respelt(prompts):
    """Three rows for each prompt. Row r has prompt r // 3."""
    spellings = ("What is {}?", "  WHAT  is\n{}? ", "what is {}?")
    return [chat(text.format(number), f"Reply {n}.") for number in range(prompts) for n, text in enumerate(spellings)]


@pytest.mark.slow
def test_no_prompt_is_on_both_sides_whatever_its_case_or_spacing_or_source():
    sources = {"a": {"records": respelt(60)}, "b": {"records": [chat(f"what is {n}?", "Other.") for n in range(90)]}}
    trained, held = sides_of(module(blend=sources, validation=0.3, hold_out_by="prompt"))
    trained, held = ({row // 3 if name == "a" else row for name, row in side} for side in (trained, held))
    assert (trained & held, trained | held) == (set(), set(range(90)))
    assert 15 < len(held) < 40


@pytest.mark.slow
def test_an_sft_run_never_trains_on_what_a_ppo_run_on_the_same_file_validates_on():
    options = {"train": str(real_file("gsm8k_test.jsonl")), "validation": 0.1, "hold_out_by": "prompt"}
    sft, ppo = (
        sides_of(module(task=task, max_length=4096, global_batch_size=64, **options)) for task in ("sft", "ppo")
    )
    assert sft == ppo
    assert 100 < len(sft[1]) < 165


@pytest.mark.parametrize("task", ["sft", "dpo"])
@pytest.mark.parametrize("amount", [0.25, 14])
def test_no_prompt_leaks_by_default_and_by_row_the_report_counts_those_that_do(task, amount):
    pairs = [{"prompt": f"Q{n // 3}?", "chosen": "Yes.", "rejected": f"No {n}."} for n in range(60)]
    options = {"rows": respelt(20) if task == "sft" else pairs, "task": task, "validation": amount}
    with warnings.catch_warnings(action="error"):
        by_row, default = module(**options, hold_out_by="row"), module(**options)
    trained, held = sides_of(by_row)
    leaked = [each for each in held if each.row // 3 in {other.row // 3 for other in trained}]
    assert by_row.report()["train"]["trained_prompts"] == len(leaked) > 0
    trained, held = sides_of(default)
    assert held
    assert not {each.row // 3 for each in trained} & {each.row // 3 for each in held}
    assert default.report()["train"]["held_out_share"] == len(held) / 60


def held_rows(data, state=None):
    loader = data.validation_dataloaders(state or data.initial_state())["validation"]
    return {each.row for batch in loader for each in batch.global_sample_ids}


def test_a_number_of_rows_takes_whole_groups_in_the_order_that_a_fraction_does():
    by_count = [held_rows(module(respelt(20), validation=count)) for count in (1, 3, 4, 14)]
    assert [len(rows) for rows in by_count] == [3, 3, 6, 15]
    assert by_count[0] == by_count[1] < by_count[2] < by_count[3]
    by_fraction = held_rows(module(respelt(20), validation=0.4))
    assert held_rows(module(respelt(20), validation=len(by_fraction))) == by_fraction


def test_a_validation_file_with_trained_prompts_is_counted_too():
    validation = {"records": [chat("WHAT is 3?", "New."), chat("Unseen?")]}
    with pytest.warns(UserWarning, match=r"1 of the 2 validation rows .* first validation, record 1.*decontaminate"):
        module(respelt(5), validation=validation)
    with warnings.catch_warnings(action="error"):
        module(respelt(5), validation=validation, decontaminate=validation)


def test_a_column_gives_a_value_the_same_side_in_csv_and_in_json(tmp_path):
    rows = [{"prompt": f"q{n}", "completion": "a", "user": n % 25} for n in range(100)]
    (tmp_path / "b.csv").write_text("prompt,completion,user\n" + "".join(f"r{n},b,{n % 25}\n" for n in range(50)))
    sources = {"a": write_rows(tmp_path / "a.jsonl", rows), "b": str(tmp_path / "b.csv")}
    trained, held = (
        {row % 25 for _, row in side} for side in sides_of(module(blend=sources, validation=0.3, hold_out_by="user"))
    )
    assert held
    assert (trained & held, trained | held) == (set(), set(range(25)))


def test_a_row_without_the_column_is_bad():
    with pytest.raises(DataError, match=r"record 2.*user"):
        module([chat("a", user=1), chat("b")], validation=0.5, hold_out_by="user")


@pytest.mark.slow
def test_a_side_does_not_depend_on_the_other_rows():
    small, large = (sides_of(module(count, validation=0.2, hold_out_by="prompt"))[1] for count in (50, 400))
    assert small == {each for each in large if each.row < 50}


@pytest.mark.parametrize("keys", [{}, {"validation": 0.1, "validation_sets": {"a": "builtin:sft"}}])
def test_a_column_needs_something_to_hold_out(keys):
    with pytest.raises(ConfigError, match="hold_out_by=user has nothing to hold out"):
        module(hold_out_by="user", **keys)


@pytest.mark.parametrize("fraction", [1e-9, 1 - 1e-9])
def test_a_fraction_leaves_a_group_on_each_side(fraction):
    assert len(held_rows(module(respelt(2), validation=fraction))) == 3


def test_one_prompt_cannot_be_divided_except_by_row():
    with pytest.raises(ConfigError, match=r"only one prompt.*hold_out_by=row.*rules_version=1"):
        module(respelt(1), validation=0.3)
    assert len(held_rows(module(respelt(1), validation=0.3, hold_out_by="row"))) == 1
    with pytest.raises(ConfigError, match="holds out all 6 rows"):
        module(respelt(2), validation=6)


QUESTIONS = [chat(f"Question {n}?") for n in range(40)]


def with_copies(row, count):
    return QUESTIONS + [chat(f"Question {row}?", f"Number {n}.") for n in range(count)]


@pytest.mark.parametrize("amount", [0.25, 10])
def test_a_large_group_stays_in_training_and_no_change_of_size_moves_a_prompt(amount):
    small = module(QUESTIONS, validation=amount, on_change="continue")
    held = held_rows(small)
    large = module(with_copies(min(held), 260), validation=amount, on_change="continue")
    assert held - {min(held)} <= held_rows(large) <= set(range(40)) - {min(held)}
    assert held_rows(large, large.restore(saved(small.initial_state()))) == held | set(range(40, 300))
    assert held_rows(small, small.restore(saved(large.initial_state()))) == held_rows(large)


def test_a_held_out_prompt_that_another_source_trains_on_is_not_validated_on():
    held = held_rows(module(QUESTIONS, validation=0.25))
    data = module(blend={"a": QUESTIONS, "b": with_copies(min(held), 260)}, validation=0.25)
    assert held_rows(data) == held - {min(held)}
    assert [each["held_out_unused"] for each in data.report().values()] == [1, 0]


def test_a_row_whose_parts_have_other_prompts_is_read_and_leaks_none():
    rows = [{"asks": [f"own {n}", f"shared {n}" if n % 2 else "shared"]} for n in range(60)]
    trained, held = sides_of(module(rows, transform=lambda row: [*map(chat, row["asks"])], validation=0.3))
    trained, held = ({ask for each in side for ask in rows[each.row]["asks"]} for side in (trained, held))
    assert held
    assert not held & trained


def test_the_key_never_changes_within_a_run():
    state = saved(module(40, validation=0.25, hold_out_by="row").initial_state())
    with pytest.raises(ResumeError, match="hold_out_by"):
        module(40, validation=0.25, hold_out_by="prompt", on_change="continue").restore(state)


def test_validation_by_source_divides_the_same_rows_among_loaders():
    options = {"blend": blend(a=20, b=12), "validation": 0.25}
    data = module(**options, validation_by_source=True)
    found = {
        name: {each for batch in loader for each in batch.global_sample_ids}
        for name, loader in data.validation_dataloaders(data.initial_state()).items()
    }
    held = sides_of(module(**options))[1]
    assert found == {name: {each for each in held if each.source == name} for name in "ab"}


def test_such_a_run_resumes_at_every_step():
    keys = {"validation": 0.3, "hold_out_by": "prompt", "validation_by_source": True}
    check_resume_at_every_step(lambda: module(blend=blend(a=20, b=12), **keys), 8)


@pytest.mark.slow
@pytest.mark.parametrize("others", [{}, {"other": [chat(f"Other {n}?", user=n) for n in range(50)]}])
def test_a_column_decides_alone_and_copies_under_other_values_are_counted(others):
    rows = [chat(f"q{n % 50}", user=n // 2) for n in range(200)]
    data = module(blend={"train": rows, **others}, validation=0.2, hold_out_by="user")
    assert sum(name == "train" for name, _ in sides_of(data)[1]) == data.report()["train"]["trained_prompts"] == 34


@pytest.mark.parametrize("split_seed", range(4))
def test_a_number_of_rows_leaves_a_group_to_train_on(split_seed):
    rows = [{"prompt": f"q{row // 4}", "completion": f"a{row}"} for row in range(8)]
    assert module(rows, validation=5, split_seed=split_seed).report()["train"]["held_out"] == 4
