"""Real processes over gloo: what a run learns and reports does not depend on how many there are."""

import functools
import shutil
import sys

import pytest
import torch

from aligner_data.config.training import TrainingConfig
from aligner_data.training import ranks
from aligner_data.training.metrics import Metrics
from aligner_data.training.optimizer import Optimizer
from tests.training.launching import TASKS, arguments, exit_codes, lines, start, train, train_in_processes


def assert_same_to_rounding(folder, other):
    for name in ("steps.jsonl", "validation.jsonl"):
        for line, expected in zip(lines(folder, name), lines(other, name), strict=True):
            for exact in ("global_sample_ids", "name"):
                assert line.pop(exact, None) == expected.pop(exact, None)
            assert line == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("task", TASKS)
def test_saved_on_two_processes_and_resumed_on_one_and_four_a_run_has_the_same_samples_and_metrics(tmp_path, task):
    # Step 3 has 3 real samples, so on 4 ranks one holds only filler.
    options = ["data.micro_batch_size=2", "data.samples_per_epoch=19", "data.last_batch=pad"]
    unbroken = train(tmp_path / "unbroken", *options, "trainer.max_steps=4", task=task)
    saved = train_in_processes(tmp_path / "saved", *options, "trainer.max_steps=2", task=task, processes=2)
    for processes in (1, 4):
        resumed = shutil.copytree(saved, tmp_path / f"resumed on {processes}")
        train_in_processes(resumed, *options, "trainer.max_steps=4", task=task, processes=processes)
        assert_same_to_rounding(resumed, unbroken)


def reduce_uneven_shares(path):
    ranks.join()
    metrics = Metrics()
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


def test_a_mistake_that_only_the_first_rank_can_see_stops_every_rank(tmp_path):
    words = arguments(tmp_path / "run", f"trainer.resume_from='{tmp_path}/other/checkpoints/missing.pt'")
    assert exit_codes(start(words, processes=2)) == [1, 1]
