"""The peers' side of each comparison, each in its best ordinary configuration."""

import tempfile
from itertools import chain

import datasets
import grain
import numpy as np
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import BatchSampler, StatefulDistributedSampler
from transformers import LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from tests.benchmarks.meter import Cost, fastest
from tests.benchmarks.ours import MAX_LENGTH, smollm

datasets.disable_progress_bars()


def _trl_dataset(cost, path, folder):
    """Only reading the file and preparing it are counted, not the rest of the trainer's start."""

    class Timed(SFTTrainer):
        def _prepare_dataset(self, *arguments, **options):
            with cost.counting():
                return super()._prepare_dataset(*arguments, **options)

    tokenizer = smollm()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    # One process costs TRL the least CPU time.
    config = SFTConfig(folder, assistant_only_loss=True, max_length=MAX_LENGTH, use_cpu=True, bf16=False, report_to=[])
    with cost.counting():
        rows = datasets.Dataset.from_json(str(path), cache_dir=folder)
    return Timed(model, config, train_dataset=rows, processing_class=tokenizer).train_dataset, tokenizer


def trl_prepare(cost, path):
    with tempfile.TemporaryDirectory() as folder:
        rows, _ = _trl_dataset(cost, path, folder)
        first = rows[:2000]
        ids, labels = (np.fromiter(chain.from_iterable(first[name]), np.int64) for name in ("input_ids", "labels"))
        cost.output = [ids, labels != -100]


def trl_padded_batches(_cost, path):
    with tempfile.TemporaryDirectory() as folder:
        rows, tokenizer = _trl_dataset(Cost(), path, folder)
        rows = rows.select_columns(["input_ids", "labels"]).with_format("numpy")
        loader = DataLoader(rows, 32, shuffle=True, collate_fn=DataCollatorForLanguageModeling(tokenizer.pad_token_id))
        cost = fastest(lambda: sum(1 for _ in loader), 20)
        cost.output = sum(int(batch["attention_mask"].sum()) for batch in loader)
        return cost


def grain_first_indices(_cost, total, consumed):
    def first():
        own = grain.MapDataset.range(total).shuffle(seed=0)[3::8].batch(64)
        iterator = iter(own.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)))
        iterator.set_state({"next_index": consumed // 512})
        return next(iterator).tolist()

    return fastest(first, 501)


def _torchdata_sampler(total):
    return StatefulDistributedSampler(range(total), num_replicas=8, rank=3, drop_last=True)


def torchdata_first_indices(cost, total, consumed):
    with cost.counting():
        sampler = _torchdata_sampler(total)
        sampler.load_state_dict({"yielded": consumed // 8})
        cost.output = next(iter(StatefulDataLoader(range(total), 64, sampler=sampler, collate_fn=list)))


def torchdata_steady_indices(cost, total):
    with cost.counting():
        cost.output = sum(map(len, BatchSampler(_torchdata_sampler(total), 64, drop_last=True)))
