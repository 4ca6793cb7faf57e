"""The commands on steps that are counted in tokens."""

import re

import pytest

from tests.modules import module, rows_for, write_rows
from tests.training.launching import column, command, train

pytestmark = pytest.mark.slow


def test_a_resumed_run_is_an_unbroken_one_and_show_and_find_agree_with_it(tmp_path, ask):
    paths = {name: write_rows(tmp_path / f"{name}.jsonl", rows_for("sft", 25, name)) for name in "ab"}
    keys = [f"+data.blend.{name}.path={path}" for name, path in paths.items()]
    keys += ["data.tokenizer=builtin", "data.pack_to=128", "data.global_batch_tokens=512"]
    steps = column(train(tmp_path / "whole", *keys, "trainer.max_epochs=2"), "global_sample_ids")
    train(tmp_path / "run", *keys, "trainer.max_steps=3")
    run = train(tmp_path / "run", *keys, "trainer.max_epochs=2")
    assert column(run, "global_sample_ids") == steps
    assert len({len(step) for step in steps}) > 1
    for step in (2, len(steps)):
        assert [[each["source"], each["row"]] for each in ask("show", f"run={run}", f"step={step}")] == steps[step - 1]
    source, row = wanted = steps[1][-1]
    holding = [number for number, step in enumerate(steps, 1) if wanted in step]
    assert (ask("find", f"run={run}", f"source={source}", f"row={row}")["steps"], len(holding)) == (holding, 2)


@pytest.mark.parametrize("keys", [{}, {"pack_to": 128, "global_batch_tokens": 512, "pack_fixed_shape": True}])
def test_prepare_prints_the_share_of_slots_that_hold_real_tokens(tmp_path, capsys, keys):
    keys = {"train": write_rows(tmp_path / "rows.jsonl", rows_for("sft", 50)), "global_batch_size": 16, **keys}
    command("prepare", "data.tokenizer=builtin", "data.validation=null", *(f"data.{k}={v}" for k, v in keys.items()))
    data = module(micro_batch_size=2, **keys)
    batches = data.train_dataloader(data.initial_state())
    slots = sum(each["input_ids"].numel() for batch in batches for each in batch.micro_batches)
    printed = re.search(r"The fill is (\S+):", capsys.readouterr().out)[1]
    assert printed == f"{data.report()['train']['tokens'] / slots:.1%}"
