import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from aligner_data import ConfigError
from tests.modules import check_resume_at_every_step, module, plain
from tests.real_data import real_file
from tests.tasks.kto_loss import manual_loss, tiny_model

ROWS = [
    {"prompt": "p", "completion": "a", "label": True},
    {"prompt": "qq", "completion": "bbb", "label": False},
    {"prompt": "rrrr", "completion": "cc", "label": True},
]


def first_batch(rows=ROWS, **keys):
    data = module(rows, task="kto", shuffle=False, last_batch="pad", **keys)
    return next(iter(data.train_dataloader(data.initial_state())))


def texts(rows):
    return module().tokenizer.batch_decode([[id for id in row if id >= 0] for row in rows], skip_special_tokens=True)


def test_a_prompt_is_mismatched_with_the_next_reply_of_the_step():
    batch = first_batch(micro_batch_size=4)
    (micro_batch,) = batch.micro_batches
    assert texts(micro_batch["input_ids"]) == ["pa", "qqbbb", "rrrrcc", "", "pbbb", "qqcc", "rrrra", ""]
    assert texts(micro_batch["labels"]) == ["a", "bbb", "cc", "", "bbb", "cc", "a", ""]
    assert (micro_batch["desirable"].tolist(), micro_batch["desirable"].dtype) == (
        [True, False, True, False],
        torch.bool,
    )
    assert batch.global_loss_tokens == 9


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["huggingface", "megatron"])
def test_the_pairing_does_not_depend_on_the_ranks(layout):
    def pairs(ranks):
        options = {"global_batch_size": 12, "ranks": ranks, "layout": layout}
        batches = [first_batch(11, rank=rank, **options) for rank in range(ranks)]
        return {
            ids[0]: plain(each) for b in batches for ids, each in zip(b.micro_batch_ids, b.micro_batches, strict=True)
        }

    assert pairs(1) == pairs(3) == pairs(12)


def test_a_mismatched_row_is_cut_at_max_length_and_is_filler_in_a_step_of_one():
    rows = [{**ROWS[2], "completion": "c"}, {**ROWS[0], "completion": "aaaa"}]
    assert texts(first_batch(rows, micro_batch_size=2, max_length=6).micro_batches[0]["input_ids"])[2] == "rrrraa"
    assert texts(first_batch(global_batch_size=1).micro_batches[0]["input_ids"]) == ["pa", ""]


def test_only_the_last_reply_carries_loss():
    turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, "wxyz", strict=True)]
    assert texts(first_batch([{"messages": turns, "label": True}]).micro_batches[0]["labels"])[0] == "z"


def test_it_cannot_be_packed():
    with pytest.raises(ConfigError, match="pack_to does not apply to task=kto"):
        module(task="kto", pack_to=99)


def test_it_resumes_at_every_step():
    check_resume_at_every_step(lambda: module(14, task="kto", validation=3, last_batch="pad"), 7)


@pytest.mark.slow
def test_llama_factory_s_demo_file_loads_as_it_is():
    path = real_file("lf_kto_en_demo.json")
    data = module(train=str(path), task="kto", max_length=10**5, global_batch_size=300, micro_batch_size=300)
    (batch,), rows = data.train_dataloader(data.initial_state()), json.loads(path.read_text())
    assert batch.micro_batches[0]["desirable"].tolist() == [rows[each.row]["label"] for each in batch.sample_ids]


@pytest.mark.slow
def test_the_manual_s_loss_equals_trl_s_on_the_whole_step_on_any_number_of_ranks(tmp_path):
    from datasets import Dataset
    from trl import KTOConfig, KTOTrainer

    model, reference = tiny_model(0), tiny_model(1)
    batch = first_batch(7, global_batch_size=7, micro_batch_size=7)
    ours, whole = float(sum(manual_loss()(model, reference, batch)).detach()), batch.micro_batches[0]
    trainer = KTOTrainer(
        model=model,
        ref_model=reference,
        args=KTOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[]),
        train_dataset=Dataset.from_list(ROWS),
        processing_class=module().tokenizer,
    )
    tensors = {key: whole[key] for key in ("input_ids", "attention_mask")} | {
        "completion_mask": (whole["labels"] >= 0).long()
    }
    inputs = {key: rows[:7] for key, rows in tensors.items()} | {f"KL_{key}": rows[7:] for key, rows in tensors.items()}
    assert ours == pytest.approx(
        trainer.compute_loss(trainer.model, {**inputs, "label": whole["desirable"]}).item(), abs=1e-5
    )
    assert trainer._metrics["train" if model.training else "eval"]["kl"][0] > 0.1  # or z would not be tested

    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    done = subprocess.run([*torchrun, "-m", "tests.tasks.kto_loss"], capture_output=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr.decode()
    assert float(done.stdout) == pytest.approx(ours, abs=1e-5)
