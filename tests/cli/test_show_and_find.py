import io
import shutil
from itertools import islice

import pytest

from aligner_data.inspection import describe_step
from tests.modules import chat, module, rows_for, walk, write_rows
from tests.training.launching import arguments, command, exit_codes, lines, start, train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def changed_run(tmp_path_factory):
    """Four launches that change the weights, the batch size, the ranks and the sources, and skip a step."""
    folder = tmp_path_factory.mktemp("changed")
    for name, rows in {"a": [*rows_for("sft", 13, "a"), chat("long", 999)], "b": rows_for("sft", 6, "b")}.items():
        write_rows(folder / f"{name}.jsonl", rows)

    def options(steps, size, **weights):
        words = [f"trainer.max_steps={steps}", f"data.global_batch_size={size}", "data.micro_batch_size=1"]
        for name, weight in weights.items():
            words += [f"+data.blend.{name}.path='{folder / name}.jsonl'", f"+data.blend.{name}.weight={weight}"]
        return [*words, "data.on_change=continue", "data.validation=1", "data.max_length=200", "data.overlong=drop"]

    run = train(folder / "run", *options(5, 4, a=1, b=1))
    assert exit_codes(start(arguments(run, *options(9, 6, a=1, b=3)), processes=2)) == [0, 0]
    train(run, *options(12, 3, a=1), "trainer.skip_steps=[[11,11]]")
    return train(run, *options(16, 5, a=1, b=1))


def test_show_agrees_with_every_logged_step(changed_run, ask):
    for line in lines(changed_run):
        samples = ask("show", f"run='{changed_run}'", f"step={line['step']}")
        assert [[each["source"], each["row"]] for each in samples] == line["global_sample_ids"]
        for each in samples:
            assert f"user\nq{each['source']}{each['row']}<|im_end|>" in each["text"]
            assert (each["file"], each["line"]) == (f"{changed_run.parent / each['source']}.jsonl", each["row"] + 1)
        assert {each["rank"] for each in samples} == ({0, 1} if 5 < line["step"] <= 9 else {0})


def test_show_says_that_a_step_was_skipped(changed_run, ask, capsys):
    assert [ask("show", f"run={changed_run}", f"step={n}")[0]["status"] for n in (10, 11)] == ["trained", "skipped"]
    command("show", f"run={changed_run}", "step=11")
    assert "It is in trainer.skip_steps" in capsys.readouterr().out


@pytest.mark.parametrize("keys", [{"micro_batch_size": 2}, {"balance": False}, {"pack_to": 99}])
def test_a_sample_is_shown_on_the_rank_that_gets_it(keys):
    modules = [module(40, global_batch_size=12, rank=rank, ranks=3, **keys) for rank in range(3)]
    for step in range(3):
        state = modules[0].skip(modules[0].initial_state(), step)
        dealt = {
            row: rank
            for rank, data in enumerate(modules)
            for _, row in next(iter(data.train_dataloader(state))).sample_ids
        }
        assert {each["row"]: each["rank"] for each in describe_step(modules[0]._run, state)} == dealt


def test_find_agrees_with_the_log_for_every_row(changed_run, ask):
    reasons = []
    for source, rows in {"a": 14, "b": 6}.items():
        for row in range(rows):
            found = ask("find", f"run='{changed_run}'", f"source={source}", f"row={row}")
            assert found["steps"] == [
                line["step"] for line in lines(changed_run) if [source, row] in line["global_sample_ids"]
            ]
            reasons += [found["reason"]] if "reason" in found else []
    assert ["held out" in reason for reason in reasons] == [True, False, True]
    assert reasons[1].endswith("a.jsonl:14 was dropped before training: too_long.")


def test_a_config_alone_shows_and_finds_steps_not_yet_run(tmp_path, ask):
    words = arguments(tmp_path, "trainer.max_steps=3")
    shown = ask("show", *words, "step=3")
    assert ask("find", *words, f"row={shown[0]['row']}") == {"steps": [3]}
    assert len(ask("show", *words, "step=1000000001")) == 8
    assert [[each["source"], each["row"]] for each in shown] == lines(train(tmp_path, "trainer.max_steps=3"))[2][
        "global_sample_ids"
    ]


@pytest.mark.parametrize(
    "words, message",
    [
        (["show", "step=0"], "Steps count from 1"),
        (["show", "step=17"], "has steps 1 to 16"),
        (["show"], "step is not set"),
        (["find", "source=c", "row=0"], "Use one of: a, b"),
        (["find", "row=0"], "source is not set"),
        (["find", "source=b", "row=6"], "Use 0 to 5"),
        (["find", "source=b", "row=-1"], "Use 0 to 5"),
        (["show", "step=1", "data.global_batch_size=2"], "cannot go with run="),
        (["find", "source=a", "row=0", "trainer.max_steps=-5"], "trainer.max_steps=-5"),
    ],
)
def test_a_question_with_no_answer_is_refused(changed_run, refusal, words, message):
    assert message in refusal(*words, f"run='{changed_run}'")


def test_data_that_changed_since_the_run_is_refused_and_data_that_moved_can_be_named(tmp_path, ask, refusal):
    path = write_rows(tmp_path / "a.jsonl", rows_for("sft", 20))
    run = f"run='{train(tmp_path / 'run', f'data.train={path}', 'trainer.max_steps=1')}'"
    rows = [each["row"] for each in ask("show", run, "step=1")]
    moved = shutil.copy(path, tmp_path / "moved.jsonl")
    write_rows(tmp_path / "a.jsonl", rows_for("sft", 20)[::-1])
    assert "data has changed since" in refusal("show", run, "step=1")
    assert "data has changed since" in refusal("find", run, "row=0")
    assert [each["row"] for each in ask("show", run, "step=1", f"data.train={moved}")] == rows
    assert "history.json" in refusal("show", f"run='{tmp_path}'", "step=1")


def test_a_run_that_went_on_over_a_move_and_an_edit_answers_for_what_it_still_can(tmp_path, ask, refusal):
    def launch(steps, **paths):
        sources = [f"+data.blend.{name}.path={path}" for name, path in paths.items()]
        return train(
            tmp_path / "run", *sources, f"trainer.max_steps={steps}", "data.on_change=continue", "data.validation=0"
        )

    a = write_rows(tmp_path / "a.jsonl", rows_for("sft", 8, "a"))
    launch(1, a=a)
    a, b = shutil.move(a, tmp_path / "moved.jsonl"), write_rows(tmp_path / "b.jsonl", rows_for("sft", 8, "b"))
    launch(3, a=a, b=b)
    write_rows(tmp_path / "b.jsonl", rows_for("sft", 8, "edited"))
    logged, run = lines(launch(5, a=a, b=b)), f"run={tmp_path / 'run'}"
    moved = f"+data.blend.b.path={shutil.move(b, tmp_path / 'b2.jsonl')}"

    empty_cache = f"data.cache_dir={tmp_path / 'empty'}"

    def steps(source, since):
        return [line["step"] for line in logged[since:] if [source, 0] in line["global_sample_ids"]]

    assert len(ask("show", run, "step=1", moved)) == 8
    assert all("qb" in each["text"] for each in ask("show", run, "step=2", moved) if each["source"] == "b")
    assert "data has changed since" in refusal("show", run, "step=2", moved, empty_cache)
    assert ask("find", run, "source=a", "row=0") == {"steps": steps("a", 0)}
    assert ask("find", run, "source=b", "row=0", moved) == {"steps": steps("b", 3)}
    assert ask("find", run, "source=b", "row=0", moved, empty_cache)["steps_not_searched"] == [[2, 3]]


def test_a_row_is_found_by_its_content_before_an_edit_that_moved_it(tmp_path, ask):
    def launch(rows, steps):
        keys = (f"data.train={write_rows(tmp_path / 'a.jsonl', rows)}", "data.on_change=continue", "data.validation=0")
        return lines(train(tmp_path / "run", *keys, f"trainer.max_steps={steps}"))

    old = rows_for("sft", 16)
    new = [*rows_for("sft", 2, "new"), *old[3:]]
    launch(old, 3)
    logged = launch(new, 5)
    for number in (0, 2, 9, 14):
        holding = [
            line["step"]
            for line in logged
            if new[number] in [(old if line["step"] <= 3 else new)[row] for _, row in line["global_sample_ids"]]
        ]
        assert ask("find", f"run={tmp_path / 'run'}", f"row={number}") == {"steps": holding}


def test_a_sweep_s_folder_can_be_named_as_it_is(tmp_path, ask, refusal):
    command("train", "--multirun", *arguments(tmp_path, "data.seed=1,2", "trainer.max_steps=1"))
    assert [len(ask("show", f"run={folder}", "step=1")) for folder in tmp_path.iterdir()] == [8, 8]
    assert "past the order's last sample" in refusal("show", f"step={10**20}")


@pytest.mark.parametrize("task, sides", [("dpo", ["chosen", "rejected"]), ("ppo", ["prompt"])])
def test_pairs_and_prompts_are_shown_side_by_side(ask, task, sides):
    assert list(ask("show", "--config-name", task, "step=1")[0]["spans"]) == sides


def test_kto_s_label_and_regression_s_scores_are_shown_and_their_rows_found(tmp_path, ask):
    for task, values in {"kto": {"desirable": True}, "regression": {"scores": [0.0, None]}}.items():
        words = [f"data.task={task}", f"data.train={write_rows(tmp_path / 'a.jsonl', rows_for(task, 16))}"]
        words += ["data.validation=0", "data.shuffle=false", "data.tokenizer=builtin"]
        assert ask("prepare", *words)["train"]["samples"] == 16
        assert ask("show", *words, "step=1")[0]["values"] == values
        assert ask("find", *words, "row=3") == {"steps": [1]}


def test_show_and_find_agree_with_the_loader_on_parts_phases_and_filters(tmp_path, ask, capsys):
    documents = [{"text": f"{n}" * (1 + n)} for n in range(10)]
    rows = {"a": documents[:7], "b": documents[5:]}
    paths = {name: write_rows(tmp_path / f"{name}.jsonl", own) for name, own in rows.items()}
    keys = {"max_length": 4, "overlong": "split", "deduplicate": "row", "global_batch_size": 4, "micro_batch_size": 1}
    data = module(blend=paths, weight_schedule=[[6, {"b": 1}], [17, {"a": 2, "b": 1}]], **keys)
    batches = [batch for batch, _ in islice(walk(data, data.initial_state()), 9)]
    steps = [
        [(*id, part) for id, part in zip(b.global_sample_ids, b.global_sample_parts, strict=True)] for b in batches
    ]
    words = [f"+data.blend.{name}={path}" for name, path in paths.items()] + [f"data.{k}={v}" for k, v in keys.items()]
    words += [
        "data.weight_schedule=[[6,{b:1}],[17,{a:2,b:1}]]",
        "data.validation=0",
        "trainer.max_steps=9",
        "model.name=tiny",
    ]
    for number in (2, 3, 6, 9):
        shown = ask("show", *words, f"step={number}")
        assert [(each["source"], each["row"], each["part"]) for each in shown] == steps[number - 1]
    for name, row, parts in (("a", 6, 3), ("b", 4, 4)):
        held = {str(part): [n for n, step in enumerate(steps, 1) if (name, row, part) in step] for part in range(parts)}
        expected = {"steps": sorted(set().union(*held.values())), "parts": held}
        assert ask("find", *words, f"source={name}", f"row={row}") == expected
    assert ask("find", *words, "source=b", "row=1")["reason"].endswith(
        "b.jsonl:2 was dropped before training: duplicate."
    )
    command("show", *words, "step=3")
    assert "b row {1}, part {2}, ".format(*steps[2][0]) in capsys.readouterr().out


def test_a_row_stays_text_and_its_mask_is_marked_with_or_without_colour(tmp_path, capsys, monkeypatch):
    row = {"messages": [{"role": "user", "content": "[bold]${x}:smile:\x1b[2J"}, {"role": "assistant", "content": "é"}]}
    words = [
        "show",
        f"data.train={write_rows(tmp_path / 'a.jsonl', [row])}",
        "data.validation=0",
        "data.tokenizer=builtin",
        "step=1",
    ]
    command(*words)
    assert "[bold]${x}:smile:\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦é<|im_end|>⟧\n" in capsys.readouterr().out
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    command(*words)
    assert "\x1b[1;32mé<|im_end|>\x1b[0m" in capsys.readouterr().out


def test_a_short_flag_that_names_a_config_hides_nothing_in_a_row(tmp_path, ask):
    row = {"text": "See https://example.invalid/a?b=1 there."}
    words = [f"data.train={write_rows(tmp_path / 'a.jsonl', [row])}", "data.validation=0", "data.tokenizer=builtin"]
    assert ask("show", "-cn", "sft", *words, "step=1")[0]["text"].startswith(row["text"])


def test_a_terminal_that_lacks_a_character_gets_its_escape(monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    command("show", "step=1")
    assert b"<|im_end|>\\u27e7" in terminal.buffer.getvalue()
