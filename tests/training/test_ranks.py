"""Real processes over gloo: what a run learns and reports does not depend on how many there are."""

import functools
import os
import shutil
import sys

import pytest
import torch

from aligner_data.config.training import TrainingConfig
from aligner_data.training import ranks
from aligner_data.training.optimizer import Optimizer
from tests.training.launching import TASKS, arguments, command, exit_codes, lines, start, train_each_in_processes

pytestmark = pytest.mark.slow


def assert_same_to_rounding(folder, other):
    for name in ("steps.jsonl", "validation.jsonl"):
        for line, expected in zip(lines(folder, name), lines(other, name), strict=True):
            for exact in ("global_sample_ids", "global_sample_parts", "name"):
                assert line.pop(exact, None) == expected.pop(exact, None)
            assert line == pytest.approx(expected, rel=1e-3, abs=1e-4)


def test_saved_on_two_processes_and_resumed_on_one_and_four_a_run_has_the_same_samples_and_metrics(tmp_path):
    def run(folder, steps, task):
        # Step 3 has 3 real samples, so on 4 ranks one holds only filler.
        options = ["data.micro_batch_size=2", "data.samples_per_epoch=19", "data.last_batch=pad"]
        return arguments(tmp_path / folder / task, *options, f"trainer.max_steps={steps}", task=task)

    for task in TASKS:
        command("train", *run("unbroken", 4, task))
    train_each_in_processes([run("on four", 2, task) for task in TASKS], processes=2)
    shutil.copytree(tmp_path / "on four", tmp_path / "on one")
    train_each_in_processes([run("on four", 4, task) for task in TASKS], processes=4)
    for task in TASKS:
        command("train", *run("on one", 4, task))
        for resumed in ("on one", "on four"):
            assert_same_to_rounding(tmp_path / resumed / task, tmp_path / "unbroken" / task)


def reduce_uneven_shares(path):
    ranks.join()
    metrics = ranks.Metrics()
    scores, losses = [([1, 0], [4.0]), ([0], [0.0, 0.0, 0.0])][ranks.rank()]
    metrics.add(len(scores), score=sum(scores))
    metrics.add(len(losses), loss=sum(losses))
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = Optimizer(model, TrainingConfig())
    (model(torch.tensor(losses).unsqueeze(1) / 8).sum() / 4).backward()
    gradient = model.weight.grad
    optimizer.update()
    torch.save({**metrics.means(), "gradient": gradient.item()}, path / str(ranks.rank()))
    sys.exit(0)


def test_uneven_shares_on_two_ranks_give_the_means_and_the_gradient_of_one_process(tmp_path):
    assert exit_codes(start([], processes=2, prepare=functools.partial(reduce_uneven_shares, tmp_path))) == [0, 0]
    for rank in "01":
        assert torch.load(tmp_path / rank) == {"score": 1 / 3, "loss": 1.0, "gradient": 1 / 8}


def use_a_seed_of_the_ranks_own(path):
    os.environ["OWN_SEED"] = os.environ["RANK"]
    sys.stderr = (path / os.environ["RANK"]).open("w", buffering=1)


def test_ranks_with_different_seeds_all_stop_and_say_so_before_they_write(tmp_path):
    words = arguments(tmp_path / "run", "data.seed=${oc.env:OWN_SEED}")
    assert exit_codes(start(words, 2, functools.partial(use_a_seed_of_the_ranks_own, tmp_path))) == [1, 1]
    assert all("seed" in (tmp_path / rank).read_text().partition("error:")[2] for rank in "01")
    assert not (tmp_path / "run").exists()


def note_the_end_of_the_process_group(path):
    destroy = torch.distributed.destroy_process_group
    torch.distributed.destroy_process_group = lambda: ((path / os.environ["RANK"]).touch(), destroy())


def test_a_mistake_that_only_the_first_rank_can_see_stops_every_rank_without_destroying_the_group(tmp_path):
    watch = functools.partial(note_the_end_of_the_process_group, tmp_path)
    words = arguments(tmp_path / "run", "trainer.max_steps=1", "trainer.val_check_interval=0")
    assert exit_codes(start([*words, f"trainer.resume_from={tmp_path}/other/checkpoints/no.pt"], 2, watch)) == [1, 1]
    assert not list(tmp_path.glob("[01]"))
    assert exit_codes(start(words, 2, watch)) == [0, 0]
    assert len(list(tmp_path.glob("[01]"))) == 2
