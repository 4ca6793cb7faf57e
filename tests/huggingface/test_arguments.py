"""What `with_data_module` refuses at the start, and what it accepts."""

import dataclasses
import inspect
import math
import re
from pathlib import Path

import pytest
import torch
import transformers
import trl
from accelerate.scheduler import AcceleratedScheduler

from aligner_data import ConfigError
from aligner_data.huggingface import arguments as tables
from aligner_data.huggingface import settings, with_data_module
from tests.huggingface import classes
from tests.huggingface.trainers import TRAINERS, Reward, arguments, data_config, ported, tiny_model, trainer
from tests.modules import chat, module, rows_for

pytestmark = pytest.mark.slow

REFUSED_FIELDS = {
    "plain": {
        "auto_find_batch_size": True,
        "gradient_accumulation_steps": 2,
        "per_device_train_batch_size": 4,
        "average_tokens_across_devices": False,
        "ignore_data_skip": True,
        "dataloader_drop_last": True,
        "train_sampling_strategy": "group_by_length",
        "label_names": ["y"],
        "optim": "lomo",
    },
    "sft": {"truncation_mode": "keep_end", "dataset_kwargs": {}, "chat_template_path": "some/model"},
    "dpo": {"precompute_ref_log_probs": True, "loss_type": ["sigmoid", "aot"]},
    "grpo": {
        "num_iterations": 2,
        "num_generations": 4,
        "max_completion_length": 9,
        "loss_type": "bnpo",
        "top_entropy_quantile": 0.5,
        "entropy_coef": 0.1,
    },
}
# The trainer, fields of its arguments, and the keys that follow from them where data= names only the rows.
MEANINGS = [
    ("sft", {}, {"task": "sft", "seed": 42, "train_on": "assistant", "overlong": None, "max_length": 2**20}),
    ("sft", {"max_length": 40, "data_seed": 3}, {"max_length": 40, "overlong": "truncate", "seed": 3}),
    ("sft", {"completion_only_loss": False, "pad_to_multiple_of": 8}, {"train_on": "all", "pad_to_multiple_of": 8}),
    ("sft", {"padding_free": True, "max_length": 64}, {"pack_to": 512, "global_batch_size": 8}),
    ("sft", {"dataset_num_proc": 1, "dataloader_num_workers": 1}, {"prepare_processes": 1, "num_workers": 1}),
    (
        "plain",
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "per_device_eval_batch_size": 5},
        {"micro_batch_size": 2, "global_batch_size": 6, "validation_global_batch_size": 5},
    ),
    (
        "plain",
        {"train_sampling_strategy": "sequential", "dataloader_drop_last": True},
        {"shuffle": False, "last_batch": "drop"},
    ),
    ("dpo", {}, {"task": "dpo", "equal_micro_batches": False}),
    ("reward", {"max_length": 99}, {"task": "dpo", "max_length": 99, "overlong": "drop"}),
    ("kto", {}, {"task": "kto", "shuffle": True}),
    ("grpo", {}, {"task": "ppo", "samples_per_prompt": 8, "global_batch_size": 1, "max_new_tokens": 512}),
    (
        "grpo",
        {"num_generations": 4, "gradient_accumulation_steps": 3, "chat_template_kwargs": {"a": 1}},
        {"micro_batch_size": 2, "global_batch_size": 6, "chat_template_kwargs": {"a": 1}},
    ),
]


@pytest.mark.parametrize("kind", REFUSED_FIELDS)
def test_one_error_lists_every_argument_that_cannot_work_or_contradicts_the_data(kind, tmp_path):
    with pytest.raises(ConfigError) as raised:
        trainer(kind, tmp_path, fields=REFUSED_FIELDS[kind])
    assert {line[2:].split("=")[0] for line in str(raised.value).splitlines()[1:]} == set(REFUSED_FIELDS[kind])


@pytest.mark.parametrize(("kind", "fields", "keys"), MEANINGS)
def test_without_a_dataset_the_sizes_the_seed_and_each_changed_argument_hold(kind, fields, keys, tmp_path):
    run = ported(kind, tmp_path, None, fields, data={"train": rows_for(TRAINERS[kind][2], 9)})
    assert {key: getattr(run.data.config, key) for key in keys} == keys


@pytest.mark.parametrize(
    ("keys", "sizes"),
    [({"global_batch_size": 12}, (12, 4)), ({"micro_batch_size": 2}, (8, 2)), ({"micro_batch_size": 3}, (3, 3))],
)
def test_a_size_that_the_data_leaves_unset_fits_the_one_that_it_sets(keys, sizes, tmp_path):
    config = ported("plain", tmp_path, None, data={"train": rows_for("sft", 9), **keys}).data.config
    assert (config.global_batch_size, config.micro_batch_size) == sizes


def test_the_arguments_on_reading_rows_hold_without_a_dataset(tmp_path):
    def text_of(rows, fields=(), **keywords):
        run = ported("sft", tmp_path, None, fields, data={"train": rows}, **keywords)
        return run.processing_class.decode(run.data.batch_of([("train", 0)]).micro_batches[0]["input_ids"][0])

    (tmp_path / "own.jinja").write_text("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    assert text_of([chat(1)], {"chat_template_path": str(tmp_path / "own.jinja")}) == "q1<|im_end|>a<|im_end|>"
    assert text_of([{"body": "b"}], {"dataset_text_field": "body", "eos_token": "<|im_start|>"}) == "b<|im_start|>"
    assert text_of([{"a": "x"}], formatting_func=lambda row: row["a"] * 2).startswith("xx<")


def test_every_argument_of_the_six_trainers_is_classed():
    """If this fails for a new version, find out what the argument does to the rows, and honour or refuse it."""
    fields = {field.name for _, config, _ in TRAINERS.values() for field in dataclasses.fields(config)}
    keywords = {name for cls, _, _ in TRAINERS.values() for name in inspect.signature(cls.__init__).parameters}
    tabled = {*settings.MEANINGS, *tables.REFUSED, *tables.REFUSED_ON_OUR_ROWS}
    assert (fields | keywords) - tabled - classes.IN_CODE - classes.LEFT_TO_THE_TRAINER - classes.NOT_ON_DATA == set()
    source = "".join(path.read_text() for path in Path(tables.__file__).parent.glob("*.py"))
    assert [name for name in classes.IN_CODE if not re.search(rf"\b{name}\b", source)] == []
    assert tabled <= fields | keywords


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("plain", {"train_dataset": [chat(0)]}, "Name the rows to train on once"),
        ("plain", {"data_collator": list}, "data_collator"),
        ("plain", {"optimizers": (None, AcceleratedScheduler(None, []))}, "once for each process"),
        ("plain", {"fields": {"accelerator_config": {"split_batches": True}}}, "split_batches"),
        ("plain", {"fields": {"eval_strategy": "epoch"}, "keys": {"validation": None}}, "no validation"),
        ("plain", {"keys": {"layout": "megatron"}}, "data.layout=huggingface"),
        ("plain", {"data": {"train": torch.utils.data.TensorDataset(torch.zeros(64))}}, "torch Dataset"),
        ("plain", {"processing_class": object()}, "processor.tokenizer"),
        ("sft", {"data": data_config("dpo")}, "data.task=sft"),
        ("dpo", {"data": data_config("sft")}, "data.task=dpo"),
        ("dpo", {"keys": {"pack_to": 256}}, "data.pack_to: DPOTrainer"),
        ("grpo", {"data": data_config("sft")}, "data.task=ppo"),
        ("grpo", {"keys": {"samples_per_prompt": 1}}, "at least 2"),
        ("grpo", {"fields": {"steps_per_generation": 2}}, "steps_per_generation=2"),
        ("grpo", {"rollout_func": len}, "rollout_func"),
    ],
)
def test_what_does_not_suit_the_trainer_is_refused_with_a_fix(kind, options, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        trainer(kind, tmp_path, **options)


def test_a_default_that_a_subclass_of_the_arguments_changed_counts_as_set(tmp_path):
    @dataclasses.dataclass
    class Short(trl.SFTConfig):
        max_length: int = 40

    assert trainer("sft", tmp_path, args=Short(str(tmp_path), use_cpu=True)).data.config.max_length == 40


def test_sizes_that_agree_with_the_data_are_accepted_and_the_arguments_serve_a_second_trainer(tmp_path):
    args = arguments("grpo", tmp_path, num_generations=3, max_completion_length=3, per_device_train_batch_size=6)
    for size in (8, 4):
        run = with_data_module(trl.GRPOTrainer)(
            tiny_model(), Reward(), args, data=data_config("grpo", global_batch_size=size)
        )
        assert (run.data.config.global_batch_size, run.args.generation_batch_size) == (size, 6)


@pytest.mark.parametrize("kind", ["tp", "cp", "sp"])
def test_parallelism_that_the_datas_ranks_do_not_describe_is_refused(kind, tmp_path):
    base = type("Parallel", (transformers.Trainer,), {f"get_{kind}_size": lambda self: 2})
    with pytest.raises(ConfigError, match="context or sequence parallelism"):
        trainer("plain", tmp_path, base=base)


@pytest.mark.parametrize("other", [trl.RLOOTrainer, transformers.Seq2SeqTrainer, dict, "SFTTrainer"])
def test_another_kind_of_trainer_is_refused(other):
    with pytest.raises(ConfigError, match="cannot adapt"):
        with_data_module(other)


def test_an_override_that_would_never_be_called_or_would_get_a_whole_step_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="Mine overrides _get_train_sampler"):
        trainer("sft", tmp_path, base=type("Mine", (trl.SFTTrainer,), {"_get_train_sampler": lambda self: None}))
    later = type("Later", (with_data_module(trl.SFTTrainer),), {"training_step": lambda self: None})
    with pytest.raises(ConfigError, match=r"Later\.training_step would get a whole step"):
        trainer("sft", tmp_path, base=later)


@pytest.mark.parametrize(
    ("base", "owner", "hook"),
    [
        (trl.SFTTrainer, transformers.Trainer, "_init_training_state"),
        (trl.GRPOTrainer, trl.GRPOTrainer, "_tokenize_prompts"),
    ],
)
def test_a_library_that_lacks_a_hook_is_refused_at_the_start(base, owner, hook, monkeypatch):
    monkeypatch.delattr(owner, hook)
    with pytest.raises(ConfigError, match=rf"has no {hook}.*aligner-data\[huggingface\]"):
        with_data_module(base)


def test_the_tokenizer_may_come_from_either_side_or_from_both(tmp_path):
    tokenizer = module().tokenizer
    states = [
        trainer("sft", tmp_path, processing_class=theirs, keys={"tokenizer": ours}).data_state
        for theirs, ours in ((tokenizer, None), (None, "builtin"), (tokenizer, "builtin"))
    ]
    assert states[0] == states[1] == states[2]


@pytest.mark.parametrize("difference", ["vocabulary", "chat template"])
def test_two_different_tokenizers_are_refused(difference, tmp_path):
    tokenizer = module().tokenizer
    if difference == "vocabulary":
        tokenizer.add_tokens(["<new>"])
    else:
        tokenizer.chat_template += " "
    with pytest.raises(ConfigError, match=f"two different tokenizers: they differ in their {difference}"):
        trainer("sft", tmp_path, processing_class=tokenizer)


def test_the_saved_tokenizer_has_the_datas_template_and_the_users_object_is_left_alone(tmp_path):
    tokenizer = module().tokenizer
    chatml, tokenizer.chat_template, tokenizer.pad_token = tokenizer.chat_template, None, None
    run = trainer("sft", tmp_path, processing_class=tokenizer, keys={"tokenizer": None, "chat_template": "chatml"})
    run.save_model()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template == chatml
    assert (tokenizer.chat_template, tokenizer.pad_token) == (None, None)


SIZES = {"vocab_size": 259, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def model_of(kind, **sizes):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES | sizes))


@pytest.mark.parametrize("method", ["train", "evaluate"])
@pytest.mark.parametrize(("kind", "model"), [("plain", "mamba"), ("sft", "mpt"), ("sft", "bloom")])
def test_a_model_that_leaks_between_packed_samples_is_refused(kind, model, method, tmp_path):
    run = trainer(kind, tmp_path, model=model_of(model), keys={"pack_to": 256})
    with pytest.raises(ConfigError, match=r"data\.pack_to=null"):
        getattr(run, method)()


def test_a_hybrid_model_that_leaks_only_through_its_mamba_layers_is_refused(tmp_path):
    layers = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False, "num_experts": 1}
    model = model_of(
        "jamba", hidden_size=64, num_hidden_layers=4, intermediate_size=64, num_key_value_heads=2, **layers
    )
    with pytest.raises(ConfigError, match=r"data\.pack_to=null"):
        trainer("plain", tmp_path, model=model, keys={"pack_to": 256}).train()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mixture_of_experts_is_evaluated_on_packs_before_any_training(dtype, tmp_path):
    model = model_of("mixtral", intermediate_size=32, num_key_value_heads=2).to(dtype)
    loss = trainer("sft", tmp_path, model=model, keys={"pack_to": 256}).evaluate()["eval_loss"]
    assert loss == pytest.approx(math.log(SIZES["vocab_size"]), abs=0.1)
