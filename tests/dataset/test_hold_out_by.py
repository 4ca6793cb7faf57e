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


@pytest.mark.slow
@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_the_default_counts_the_leaked_prompts_and_names_the_key(task):
    pairs = [{"prompt": f"Q{n // 3}?", "chosen": "Yes.", "rejected": f"No {n}."} for n in range(60)]
    options = {"rows": respelt(20) if task == "sft" else pairs, "task": task, "validation": 0.25}
    with pytest.warns(UserWarning, match="hold_out_by=prompt") as caught:
        trained, held = sides_of(module(**options))
    leaked = [each for each in held if each.row // 3 in {other.row // 3 for other in trained}]
    assert f"{len(leaked)} of the 15 validation rows have a prompt that is also trained on" in str(caught[0].message)
    trained, held = sides_of(module(**options, hold_out_by="prompt"))
    assert not {each.row // 3 for each in trained} & {each.row // 3 for each in held}


def test_distinct_prompts_raise_no_warning():
    with warnings.catch_warnings(action="error"):
        assert module(40, validation=0.25).report()["train"]["held_out"] == 10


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


@pytest.mark.parametrize("keys", [{"validation": 5}, {}, {"validation": 0.1, "validation_sets": {"a": "builtin:sft"}}])
def test_it_needs_a_fraction(keys):
    with pytest.raises(ConfigError, match="hold_out_by=prompt needs a fraction"):
        module(hold_out_by="prompt", **keys)


@pytest.mark.parametrize(("fraction", "message"), [(1e-9, "holds out no row"), (1 - 1e-9, "holds out all 6 rows")])
def test_an_empty_side_is_an_error(fraction, message):
    with pytest.raises(ConfigError, match=message):
        module(respelt(2), validation=fraction, hold_out_by="prompt")


def test_a_lopsided_share_names_the_largest_group():
    rows = [chat(f"Question {n}?") for n in range(40)] + [chat("Who are you?", f"Number {n}.") for n in range(260)]
    with pytest.warns(
        UserWarning, match=r'asks for 25%.* 260 rows whose prompt is "Who are you\?", first train, record 41'
    ):
        module(rows, validation=0.25, hold_out_by="prompt")


def test_the_key_never_changes_within_a_run():
    state = saved(module(40, validation=0.25).initial_state())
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
    with pytest.warns(UserWarning, match=r"34 of the \d+ validation rows have a prompt that is also trained on"):
        _, held = sides_of(module(blend={"train": rows, **others}, validation=0.2, hold_out_by="user"))
    assert sum(name == "train" for name, _ in held) == 34
