"""accelerate's `prepare` on each of the loaders, and the examples for SFTTrainer, accelerate and FSDP2."""

import json
import runpy
import sys

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

from tests.huggingface.trainers import distance, tiny_model
from tests.huggingface.two_ranks import EXAMPLES, example
from tests.modules import module, rows_for, write_rows

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("loader", "rows"),
    [
        ("train", range(17)),
        ("validation", range(11)),
        ("cursor", range(17)),
        ("build_dataloader", range(16)),
        ("distribute", range(4, 16)),
    ],
)
def test_a_loader_that_accelerate_prepared_gives_each_row_once(loader, rows, two_ranks):
    assert sorted(row for results in two_ranks.results for row in results["prepared"][loader]) == list(rows)


def test_the_accelerate_loop_resumed_on_fewer_processes_ends_with_the_weights_of_an_unbroken_one(two_ranks, tmp_path):
    AcceleratorState._reset_state(reset_partial_state=True)
    train = example("accelerate_loop.py")
    assert (two_ranks.folder / "accelerate").exists()
    assert distance(train(two_ranks.folder / "accelerate", 8), train(tmp_path / "unbroken", 8)) < 1e-5


def test_fsdp_resumed_on_fewer_ranks_ends_with_the_weights_of_an_unbroken_run(two_ranks, tmp_path):
    train = example("fsdp_resume.py")
    assert (two_ranks.folder / "fsdp/step-00000003/.metadata").exists()
    torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        torch.testing.assert_close(train(two_ranks.folder / "fsdp", 8), train(tmp_path / "new", 8), atol=1e-5, rtol=0)
    finally:
        torch.distributed.destroy_process_group()


def test_the_sft_example_trains_on_a_file_and_saves_a_model_that_loads(tmp_path, monkeypatch):
    script, start = EXAMPLES / "sft_trainer.py", tmp_path / "start"
    tiny_model().save_pretrained(start)
    module().tokenizer.save_pretrained(start)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        sys, "argv", [script.name, write_rows(tmp_path / "mine.jsonl", rows_for("sft", 40)), str(start)]
    )
    runpy.run_path(str(script))
    assert json.loads((tmp_path / "sft-run/checkpoint-4/data_state.json").read_text())["step"] == 4
    assert distance(transformers.AutoModelForCausalLM.from_pretrained("sft-run/model"), tiny_model()) > 0
