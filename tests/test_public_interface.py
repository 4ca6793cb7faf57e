"""What users' programs rely on. A line changes here only with an upgrade step in CHANGELOG.md."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import yaml
from torch.utils.data import DataLoader

import aligner_data
from aligner_data import DataConfig
from aligner_data.config.sources import SourceSpec
from aligner_data.config.training import CommandConfig
from aligner_data.lightning import LightningData
from tests.modules import module

SAMPLER = (
    "total_samples, consumed_samples, micro_batch_size, global_batch_size, data_parallel_rank, data_parallel_size, "
    "drop_last=True, pad_samples_to_global_batch_size=False, seed=0, *, order='aligner_data'"
)
SIGNATURES = {
    "DataModule": "*, topology=None, collate_fn=None, **keys",
    "DataModule.from_config": "config, *, topology=None, tokenizer=None, collate_fn=None",
    "DataModule.initial_state": "self",
    "DataModule.restore": "self, mapping",
    "DataModule.state_from_consumed_samples": "self, n",
    "DataModule.skip": "self, state, steps=1",
    "DataModule.exclude": "self, state, sample_ids",
    "DataModule.total_steps": "self, epochs, state=None",
    "DataModule.train_dataloader": "self, state",
    "DataModule.validation_dataloaders": "self, state",
    "DataModule.report": "self",
    "DataModule.batch_of": "self, sample_ids, *, parts=None, group_ids=None",
    "DataModule.check_ranks": "self, state",
    "Cursor": "data, state=None, *, finish_epoch=False",
    "Cursor.state_dict": "self",
    "Cursor.load_state_dict": "self, saved",
    "pack": "samples, *, pack_to, pad_id, layout='huggingface', topology=None",
    "Topology.from_mesh": "mesh, dp='dp', cp=None",
    "DataState.advance": "self, batch",
    "DataState.advance_validation": "self",
    "DataState.to_dict": "self",
    "Batch.to": "self, device, non_blocking=False",
    "SampleId": "source, row",
    "Topology": "dp_rank=0, dp_size=1, cp_rank=0, cp_size=1",
    "Topology.detect": "",
    "MegatronPretrainingSampler": SAMPLER,
    "MegatronPretrainingRandomSampler": SAMPLER,
    "MegatronPretrainingBatchSampler": SAMPLER,
    "MegatronPretrainingRandomBatchSampler": SAMPLER,
    "build_dataloader": (
        "cfg, dataset, consumed_samples, mbs, gbs, drop_last=True, pad_samples_to_global_batch_size=False, "
        "collate_fn=None, load_gbs=True, use_random_sampler=True, *, order='aligner_data', topology=None"
    ),
    "distribute": "loader, *, consumed_samples=0, seed=0, topology=None",
}
DATA_KEYS = """{
    task: sft, max_new_tokens: 256, samples_per_prompt: 1, train: null, blend: null, samples_per_epoch: null,
    validation: null, validation_sets: null, schema: null, columns: {}, transform: null, string_prompts: null,
    tokenizer: null, fast_tokenizer: true, chat_template: null, chat_template_kwargs: null, train_on: assistant,
    max_length: null, overlong: null, bad_rows: error, seed: 1234, split_seed: 0, shuffle: true, global_batch_size: 32,
    micro_batch_size: 4, batch_size_schedule: null, last_batch: null, on_change: error,
    validation_global_batch_size: null, validation_micro_batch_size: null, validation_shuffle: fresh,
    limit_val_batches: 1.0, layout: huggingface, pack_to: null, pack_fixed_shape: false, balance: true,
    equal_micro_batches: null, global_batch_tokens: null,
    pad_to_multiple_of: null, num_workers: null, pin_memory: false, cache_dir: null, prepare_processes: null,
    match_inference: null, keep_special_tokens: null, tokenizer_kwargs: null, hold_out_by: null, deduplicate: null,
    validation_by_source: false, decontaminate: null, weight_by: samples, weight_schedule: null,
    micro_batches_multiple_of: 1, ignore: null, rules_version: null,
    processor: null, processor_kwargs: null, image_folder: null
}"""
COMMAND_KEYS = {
    "": "model trainer dpo ppo data format run step source row verify to keep_days keep_gb",
    "model": "name",
    "trainer": (
        "output_dir max_steps max_epochs val_check_interval save_interval keep_checkpoints learning_rate warmup_steps "
        "skip_steps resume_from"
    ),
    "dpo": "beta",
    "ppo": "reward kl_coefficient clip_range inner_epochs minibatches",
}
DOCS = Path(__file__).parents[1] / "docs"


def signature_of(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))[1:-1]


def public(value):
    return " ".join(name for name in dir(value) if not name.startswith("_"))


def test_the_exported_names():
    others = {"DataConfig", "AlignerDataError", "ConfigError", "DataError", "ResumeError"}
    assert set(aligner_data.__all__) == {name.split(".")[0] for name in SIGNATURES} | others
    for name in ("ConfigError", "DataError", "ResumeError"):
        assert getattr(aligner_data, name).__mro__[1:3] == (aligner_data.AlignerDataError, ValueError)


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature(name):
    owner, _, method = name.partition(".")
    value = getattr(aligner_data, owner)
    assert signature_of(getattr(value, method) if method else value) == SIGNATURES[name]


def test_the_attributes():
    data = module()
    state = data.initial_state()
    assert public(data) == (
        "batch_of check_ranks config exclude from_config initial_state report restore skip "
        "state_from_consumed_samples steps_per_epoch tokenizer total_steps train_dataloader validation_dataloaders"
    )
    assert (
        public(state)
        == "advance advance_validation changes consumed_samples epoch rules_version seed step to_dict validation_runs"
    )
    assert public(next(iter(data.train_dataloader(state)))) == (
        "extras global_loss_tokens global_sample_ids global_sample_parts group_ids micro_batch_ids micro_batches "
        "pin_memory prompts sample_ids sample_parts span to"
    )
    assert set(data.report()["train"]) == {
        *("rows", "kept", "cut", "held_out", "dropped", "locations", "notes"),
        *("samples", "tokens", "loss_tokens", "dropped_parts", "unused_columns"),
        *("held_out_share", "held_out_unused", "trained_prompts", "equal_rows", "files_left_out"),
    }
    sharded = aligner_data.distribute(DataLoader(range(4)))
    assert (sharded.repeated_samples, sharded.consumed_samples_after(steps=2)) == (0, 2)
    assert signature_of(LightningData) == "config, *, tokenizer=None, collate_fn=None"
    assert {"data", "state"} <= set(vars(LightningData))


def test_the_data_keys_and_their_defaults_are_pinned_and_documented():
    defaults = DataConfig().to_dict()
    defaults["columns"] = {name: key for name, key in defaults["columns"].items() if key}
    assert defaults == yaml.safe_load(DATA_KEYS)
    page = (DOCS / "config.md").read_text()
    documented = re.findall(r"^\| `(\w+)` \| `(.*?)` \|", page, re.MULTILINE)
    source_keys = {each.name for each in dataclasses.fields(SourceSpec)} - {"name", "key", "own_keys"}
    assert [key for key in source_keys if f"`{key}`" not in page.partition("## A source")[2]] == []
    assert {key: yaml.safe_load(default) for key, default in documented} == defaults


def test_the_command_keys_are_pinned_and_documented():
    config, manual = dataclasses.asdict(CommandConfig()), (DOCS / "training.md").read_text()
    for node, keys in COMMAND_KEYS.items():
        assert set(config[node] if node else config) == set(keys.split())
        assert [key for key in keys.split() if node and f"`{node}.{key}`" not in manual] == []
