import subprocess
import sys
from types import MappingProxyType

import datasets
import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_module
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import OmegaConf

from aligner_data import AlignerDataError, ConfigError, DataConfig, DataError, DataModule, Topology
from tests.modules import chat, module, rows_for, train, write_rows


def composed(*overrides):
    with initialize_config_module("aligner_data.conf", version_base="1.3"):
        return compose("sft", list(overrides)).data


def first_text(data):
    return data.tokenizer.decode(data.batch_of([(next(iter(data.report())), 0)]).micro_batches[0]["input_ids"][0])


@pytest.mark.slow
def test_instantiate_from_config_and_the_dataclass_agree():
    config = composed("data.seed=3", "data.limit_val_batches=2")
    expected = train(DataModule.from_config(config), 2)
    assert train(instantiate(config), 2) == expected
    assert train(DataModule.from_config(DataConfig(**config)), 2) == expected
    data = instantiate(config, topology=Topology(1, 2))
    assert data.train_dataloader(data.initial_state()).batch_sampler.data_parallel_rank == 1


def test_an_unknown_key_suggests_the_nearest_on_every_way_in():
    with pytest.raises(ConfigError, match=r"data\.shufle is not a known key\. Did you mean shuffle"):
        DataModule.from_config({"shufle": True})
    with pytest.raises(InstantiationException, match="Did you mean shuffle"):
        instantiate(composed("+data.shufle=true"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides", [["data.train={}", "data.columns.prompt=q"], ["+data.blend.a.path={}", "data.columns.prompt=q"]]
)
def test_an_override_leaves_no_bundled_row(tmp_path, overrides):
    path = write_rows(tmp_path / "a.jsonl", [{"q": f"mine {row}", "completion": "yes"} for row in range(40)])
    data = DataModule.from_config(composed(*(each.format(path) for each in overrides)))
    assert [each["rows"] for each in data.report().values()] == [40]
    assert first_text(data).startswith("mine 0yes")


def test_a_row_that_looks_like_an_interpolation_stays_text():
    rows = [chat("${x} [bold] ???")] * 4
    assert "q${x} [bold] ???" in first_text(module(rows))
    for source in ({"records": rows}, rows):
        config = OmegaConf.create({"train": source, "tokenizer": "builtin", "global_batch_size": 4})
        assert "q${x} [bold] ???" in first_text(DataModule.from_config(config))


def test_any_mapping_and_numpy_s_numbers_are_taken_and_the_state_stays_plain():
    data = module(
        train=MappingProxyType({"records": rows_for("sft", 12)}), validation=np.float64(0.25), seed=np.int64(3)
    )
    assert repr(data.initial_state().to_dict()) == repr(module(12, validation=0.25, seed=3).initial_state().to_dict())


@pytest.mark.parametrize(
    "keys",
    [
        {"train": "s3://me:SECRET@bucket/x?signature=SECRET"},
        {"blend": {"a": {"path": ["https://me:SECRET@host/x"], "storage_options": {"client": {"key": "SECRET"}}}}},
        {"validation_sets": OmegaConf.create([{"path": "x", "storage_options": {"key": "SECRET"}}])},
        {"tokenizer_kwargs": {"token": "SECRET"}, "chat_template": "https://host/template?key=SECRET"},
        {"transform": {"_target_": "my.translator", "token": "SECRET"}},
    ],
)
def test_a_printed_config_shows_no_secret(keys):
    config = DataConfig(**keys, seed=77)
    assert "SECRET" not in f"{config} {config!r}" and "seed=77" in str(config)
    assert "SECRET" in str(config.to_dict())


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"cache_dir": "s3://me:SECRET@bucket/x"}, "cache_dir is a URL"),
        ({"tokenizer_kwargs": "token=SECRET"}, "tokenizer_kwargs is not a mapping"),
        ({"num_workers": 10**6}, "The limit is 1,024"),
    ],
)
def test_a_value_that_cannot_work_is_refused_without_its_secret(keys, message):
    with pytest.raises(ConfigError, match=message) as raised:
        module(**keys)
    assert "SECRET" not in str(raised.value)


def test_validation_sets_that_are_all_null_replace_nothing():
    assert module(validation=4, validation_sets={"x": None}).report()["train"]["held_out"] == 4


@pytest.mark.slow
def test_every_way_to_write_a_source_gives_the_same_stream(tmp_path):
    rows = rows_for("sft", 8)
    whole, halves = write_rows(tmp_path / "all.json", rows), [tmp_path / "0.jsonl", tmp_path / "1.jsonl"]
    write_rows(halves[0], rows[:3]), write_rows(halves[1], rows[3:])
    target = {"_target_": "tests.modules.rows_for", "task": "sft", "count": 8}
    table = datasets.Dataset.from_list(rows)
    splits = {"records": datasets.DatasetDict(train=table, test=table.select([0])), "split": "train"}
    expected = module(rows)
    for source in (
        whole,
        {"path": whole},
        halves,
        str(tmp_path / "*.jsonl"),
        rows,
        target,
        {"records": target},
        table,
        splits,
    ):
        data = module(train=source)
        assert (train(data, 3)[0], first_text(data)) == (train(expected, 3)[0], first_text(expected))


@pytest.mark.parametrize(
    "keys, message",
    [
        (
            {"global_batch_size": 100, "micro_batch_size": 4, "ranks": 8},
            r"data\.global_batch_size=100 .* Use 96 or 128",
        ),
        ({"validation": 2, "validation_global_batch_size": 3, "ranks": 2}, "validation_global_batch_size=3"),
        ({"global_batch_size": 0}, "Use 1 or more"),
        ({"global_batch_size": "many"}, "Use a whole number"),
        ({"limit_val_batches": "all"}, "Use a number"),
        ({"limit_val_batches": 2.0}, "use an int"),
        ({"last_batch": "padd"}, "Did you mean pad"),
        ({"validation": 1.5}, "fraction below 1"),
        ({"validation": True}, "fraction below 1"),
        ({"train": None}, "nothing to train on"),
        ({"train": "/no/such/file.jsonl"}, "/no/such/file.jsonl"),
        ({"train": "builtin:stf"}, "Did you mean builtin:sft"),
        ({"train": {"split": "x"}}, "exactly one of path"),
        ({"train": iter([])}, "distribute"),
        ({"train": {"_target_": "no.such.thing"}}, "data.train could not be built"),
        ({"transform": "no_such_module.clean"}, "cannot be loaded"),
        ({"cache_dir": 5}, "Name a folder"),
        ({"train": [{(1, 2): "x", "text": "a"}]}, "not like JSON"),
        (
            {"train": torch.utils.data.TensorDataset(torch.arange(8)), "transform": dict},
            "data.transform does not apply",
        ),
        ({"tokenizer": None}, "data.tokenizer is not set"),
        ({"blend": ["a.jsonl"]}, "not a mapping"),
        ({"samples_per_prompt": 2}, "task=ppo only"),
        ({"task": "ppo", "pack_to": 99}, "does not apply"),
        ({"task": "ppo", "max_length": 200}, "leaves no room"),
        ({"pack_fixed_shape": True}, "Set data.pack_to"),
        ({"train": torch.utils.data.TensorDataset(torch.arange(8)), "pack_to": 64}, "torch Dataset"),
    ],
)
def test_a_mistake_is_named_with_its_fix(keys, message):
    with pytest.raises(AlignerDataError, match=message):
        module(**keys)


@pytest.mark.slow
def test_importing_every_public_name_loads_neither_transformers_nor_megatron():
    code = (
        "from aligner_data import *; import sys; print([m for m in ('transformers', 'megatron') if m in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_a_topology_or_a_sample_id_of_the_wrong_kind_is_named():
    with pytest.raises(ConfigError, match=r"topology=\(0, 2\) is not a Topology"):
        DataModule.from_config({"train": "builtin:sft", "tokenizer": "builtin"}, topology=(0, 2))
    with pytest.raises(DataError, match=r"1 is not a \(source, row\) pair"):
        module().batch_of([1, 2])
