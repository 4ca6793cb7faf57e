"""FSDP, tensor parallelism and ZeRO on two processes, against the plain loop that test_weights.py holds DDP to."""

from importlib.util import find_spec

import pytest
import torch

from tests.huggingface.launch import results_of
from tests.huggingface.sharded import FIELDS, RUNS
from tests.huggingface.trainers import alone, data_config, mean_loss, plain_loop, real_micro_batches, tiny_model

pytestmark = pytest.mark.slow


def check(results):
    for name, (kind, _) in RUNS.items():
        model, data = tiny_model(), alone(data_config(kind))
        adam = torch.optim.Adam(model.parameters(), 0.1, eps=FIELDS["adam_epsilon"])
        plain_loop(kind, data_config(kind), model, FIELDS["max_steps"], adam)
        held = real_micro_batches(data.validation_dataloaders(data.initial_state())["validation"])
        (unbroken, loss), (resumed, _) = results[name]
        torch.testing.assert_close(unbroken, model.state_dict(), atol=1e-5, rtol=0)
        torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)
        assert loss == pytest.approx(mean_loss(kind, model, held, tiny_model()).item(), abs=1e-5)


def test_fsdp_gives_the_plain_loops_weights_and_resumes_bitwise(two_ranks):
    check(two_ranks.results[1]["fsdp"])


@pytest.mark.parametrize("kind", ["plain", "sft", "dpo"])
def test_tensor_parallel_peers_share_their_samples_and_give_the_plain_loops_weights(kind, two_ranks):
    (weights, metrics), model = two_ranks.results[1]["tensor parallel"][kind], tiny_model(vocabulary=260)
    plain_loop(kind, data_config(kind), model, 3)
    for name, whole in model.state_dict().items():
        last_shard = tuple(slice(-size, None) for size in weights[name].shape)  # all that transformers 5.15 gives
        torch.testing.assert_close(weights[name], whole[last_shard], atol=1e-5, rtol=0)
    assert metrics["eval_rows"] == (22 if kind == "dpo" else 11)


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed: make test-deepspeed")
@pytest.mark.parametrize("stage", ["1", "2", "3"])
def test_zero_gives_the_plain_loops_weights_and_resumes_bitwise(stage, tmp_path):
    check(results_of("sharded", tmp_path, stage)[1])
