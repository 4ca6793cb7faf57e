"""`decontaminate`, `deduplicate` and `max_rows`."""

import pytest

from aligner_data import ConfigError, DataError, ResumeError
from tests.modules import check_resume_at_every_step, module, rows_for, saved, sides_of, write_rows


def chat(*texts, **more):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)], **more}


def trained_rows(rows=12, **keys):
    return sorted(each.row for each in sides_of(module(rows, global_batch_size=1, **keys))[0])


def test_only_the_first_of_equal_rows_is_kept_and_the_others_are_counted_and_located():
    rows = [chat("a", "x", id=1), chat("b", "x"), chat("a", "x", id=2), chat("a", "y"), chat("a", "x")]
    data = module(rows, deduplicate="row", global_batch_size=1)
    report, alone = data.report()["train"], module([rows[0], rows[1], rows[3]], global_batch_size=1).report()["train"]
    assert trained_rows(rows, deduplicate="row") == [0, 1, 3]
    assert (report["rows"], report["kept"], report["dropped"]) == (5, 3, {"duplicate": 2})
    assert report["locations"] == {"duplicate": ["train, record 3", "train, record 5"]}
    assert [report[key] for key in ("samples", "tokens", "loss_tokens")] == [3, alone["tokens"], alone["loss_tokens"]]
    assert data.report()["train"] == report


def test_rows_that_differ_in_a_mask_a_label_or_an_answer_are_no_duplicates():
    masks = [{"input_ids": [1, 2, 3], "loss_mask": mask} for mask in ([0, 1, 1], [0, 0, 1], [0, 1, 1])]
    labels = [{"prompt": "p", "completion": "c", "label": label} for label in (True, False, True)]
    answers = [{"prompt": "p", "answer": answer} for answer in "121"]
    for task, rows in {"sft": masks, "kto": labels, "ppo": answers}.items():
        assert trained_rows(rows, task=task, deduplicate="row") == [0, 1]


def test_by_prompt_all_user_turns_count_and_no_reply_does():
    rows = [chat("a", "x", "b", "y"), chat("A ", "other", "b", "z"), chat("a", "x", "c", "y"), chat("a", "x")]
    assert trained_rows(rows, deduplicate="prompt") == [0, 2, 3]


def test_sources_are_taken_in_the_order_of_their_names_and_an_undrawn_one_takes_no_part():
    rows = rows_for("sft", 9)
    sources = {"b": {"records": rows[3:], "weight": 1}, "a": {"records": rows[:6], "weight": 1}}
    assert [each["dropped"] for each in module(blend=sources, deduplicate="row").report().values()] == [
        {},
        {"duplicate": 3},
    ]
    sources["a"]["weight"] = 0
    assert module(blend=sources, deduplicate="row").report()["b"]["kept"] == 6


def test_a_change_to_one_source_that_moves_another_s_rows_names_both():
    rows = rows_for("sft", 12)
    before, after = ({"a": {"records": rows[:end]}, "b": {"records": rows[6:]}} for end in (6, 8))
    state = saved(module(blend=before, deduplicate="row").initial_state())
    with pytest.raises(ResumeError, match=r"content of source a changed.*kept rows of source b changed"):
        module(blend=after, deduplicate="row").restore(state)


def test_a_source_that_a_filter_empties_is_an_error():
    with pytest.raises(DataError, match="Source b has no row left to train on: 6 dropped as duplicate"):
        module(blend=dict.fromkeys("ab", rows_for("sft", 6)), deduplicate="row")


def test_a_benchmark_s_prompts_are_dropped_whatever_its_schema_and_their_spelling(tmp_path):
    benchmark = write_rows(
        tmp_path / "test.jsonl", [{"question": " Q3", "answer": "7"}, {"question": "q5\n", "answer": "8"}]
    )
    rows = [{"q": f"q{n}", "a": "x"} for n in range(8)]
    keys = {"columns": {"prompt": "q", "completion": "a"}, "string_prompts": "chat", "decontaminate": benchmark}
    assert trained_rows(rows, **keys) == [0, 1, 2, 4, 6, 7]
    assert module(rows, **keys).report()["train"]["dropped"] == {"contaminated": 2}

    state = saved(module(rows, **keys).initial_state())
    write_rows(tmp_path / "test.jsonl", [{"question": "q4"}])
    assert trained_rows(rows, **keys) == [0, 1, 2, 3, 5, 6, 7]
    with pytest.raises(ResumeError, match="decontaminate"):
        module(rows, **keys).restore(state)


def test_a_row_is_contaminated_by_any_of_its_parts():
    keys = {"transform": lambda row: [chat(text, "x") for text in row["asks"]], "decontaminate": [{"prompt": "d"}]}
    assert trained_rows([{"asks": ["a", "b"]}, {"asks": ["c", "d"]}], **keys) == [0]


def test_a_bad_row_of_the_benchmark_is_an_error_even_under_skip():
    with pytest.raises(DataError, match=r"decontaminate, record 2.*never skipped"):
        module(decontaminate=[{"prompt": "a"}, {"prompt": ""}], bad_rows="skip")


def test_a_smaller_max_rows_lies_inside_a_larger_one_and_follows_the_content():
    rows = rows_for("sft", 60)
    five, twenty = (trained_rows(train={"records": rows, "max_rows": limit}) for limit in (5, 20))
    assert (len(five), len(twenty)) == (5, 20)
    assert set(five) < set(twenty) != set(range(20))
    assert sorted(59 - row for row in trained_rows(train={"records": rows[::-1], "max_rows": 5})) == five
    assert trained_rows(train={"records": rows, "max_rows": 5}, seed=9) == five
    assert trained_rows(train={"records": rows, "max_rows": 5}, split_seed=9) != five
    assert module(train={"records": rows, "max_rows": 20}).report()["train"]["dropped"] == {"over_max_rows": 40}


@pytest.mark.parametrize("value", [0, -1, 1.5, "ten", True])
def test_max_rows_is_a_whole_number(value):
    with pytest.raises(ConfigError, match=r"data\.train\.max_rows"):
        module(train={"path": "builtin:sft", "max_rows": value})


ALL_FILTERS = {
    "train": {"records": rows_for("sft", 40) * 2, "max_rows": 12},
    "deduplicate": "row",
    "decontaminate": [{"prompt": f"q{n}"} for n in range(10)],
}


def test_the_filters_run_in_order_and_never_change_the_hold_out():
    data = module(validation=0.2, **ALL_FILTERS)
    trained, held = sides_of(data)
    assert held == sides_of(module(rows_for("sft", 40) * 2, validation=0.2))[1]
    assert len(trained) == 12
    assert all(10 <= each.row < 40 for each in trained)
    contaminated = sum(("train", row) not in held for row in range(80) if row % 40 < 10)
    distinct = (80 - len(held) - contaminated) // 2
    expected = {"contaminated": contaminated, "duplicate": distinct, "over_max_rows": distinct - 12}
    assert data.report()["train"]["dropped"] == expected


def test_a_filtered_run_resumes_at_every_step():
    check_resume_at_every_step(lambda: module(validation=0.2, **ALL_FILTERS), 7)
