"""What `with_data_module` refuses at the start, and what it accepts."""

import dataclasses
import inspect
import math

import pytest
import torch
import transformers
import trl
from accelerate.scheduler import AcceleratedScheduler

from aligner_data import ConfigError
from aligner_data.huggingface import arguments as tables
from aligner_data.huggingface import with_data_module
from tests.huggingface.trainers import TRAINERS, Reward, arguments, data_config, tiny_model, trainer
from tests.modules import module

pytestmark = pytest.mark.slow

REFUSED_FIELDS = {
    "plain": {
        "gradient_accumulation_steps": 2,
        "auto_find_batch_size": True,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "average_tokens_across_devices": False,
        "data_seed": 1,
        "ignore_data_skip": True,
        "dataloader_drop_last": True,
        "dataloader_num_workers": 2,
        "train_sampling_strategy": "sequential",
        "optim": "lomo",
    },
    "sft": {"packing": True, "max_length": 64, "assistant_only_loss": True, "padding_free": True, "eos_token": "a"},
    "dpo": {"precompute_ref_log_probs": True, "max_length": None, "loss_type": ["sigmoid", "aot"]},
    "grpo": {
        "num_iterations": 2,
        "num_generations": 4,
        "max_completion_length": 9,
        "shuffle_dataset": False,
        "chat_template_kwargs": {"enable_thinking": False},
        "loss_type": "bnpo",
    },
}


@pytest.mark.parametrize("kind", REFUSED_FIELDS)
def test_one_error_lists_every_argument_that_would_be_ignored_or_change_the_loss(kind, tmp_path):
    with pytest.raises(ConfigError) as raised:
        trainer(kind, tmp_path, fields=REFUSED_FIELDS[kind])
    assert {line[2:].split("=")[0] for line in str(raised.value).splitlines()[1:]} == set(REFUSED_FIELDS[kind])


def test_every_refused_name_is_an_argument_of_the_installed_libraries():
    fields = {field.name for _, config, _ in TRAINERS.values() for field in dataclasses.fields(config)}
    keywords = {name for cls, _, _ in TRAINERS.values() for name in inspect.signature(cls.__init__).parameters}
    assert fields >= set(tables._FIELDS)
    assert keywords >= set(tables._KEYWORDS)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("plain", {"train_dataset": []}, "train_dataset: Set data.train"),
        ("plain", {"data_collator": list}, "data_collator"),
        ("plain", {"optimizers": (None, AcceleratedScheduler(None, []))}, "once for each process"),
        ("plain", {"fields": {"accelerator_config": {"split_batches": True}}}, "split_batches"),
        ("plain", {"fields": {"eval_strategy": "epoch"}, "keys": {"validation": None}}, "no validation"),
        ("plain", {"keys": {"layout": "megatron"}}, "data.layout=huggingface"),
        ("plain", {"data": {"train": torch.utils.data.TensorDataset(torch.zeros(64))}}, "torch Dataset"),
        ("plain", {"processing_class": object()}, "processor.tokenizer"),
        ("sft", {"compute_metrics": dict}, "compute_metrics"),
        ("sft", {"data": data_config("dpo")}, "data.task=sft"),
        ("dpo", {"data": data_config("sft")}, "data.task=dpo"),
        ("dpo", {"keys": {"pack_to": 256}}, "without data.pack_to"),
        ("grpo", {"data": data_config("sft")}, "data.task=ppo"),
        ("grpo", {"keys": {"samples_per_prompt": 1}}, "at least 2"),
        ("grpo", {"fields": {"steps_per_generation": 3}}, "steps_per_generation=3"),
        ("grpo", {"tools": [len]}, "tools"),
    ],
)
def test_what_does_not_suit_the_trainer_is_refused_with_a_fix(kind, options, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        trainer(kind, tmp_path, **options)


def test_a_default_that_a_subclass_of_the_arguments_changed_counts_as_set(tmp_path):
    @dataclasses.dataclass
    class Packed(trl.SFTConfig):
        packing: bool = True

    with pytest.raises(ConfigError, match="packing=True"):
        trainer("sft", tmp_path, args=Packed(str(tmp_path), use_cpu=True))


def test_sizes_that_agree_with_the_data_are_accepted_and_the_arguments_serve_a_second_trainer(tmp_path):
    args = arguments("grpo", tmp_path, num_generations=2, max_completion_length=3, per_device_train_batch_size=4)
    for size in (8, 4):
        run = with_data_module(trl.GRPOTrainer)(
            tiny_model(), Reward(), args, data=data_config("grpo", global_batch_size=size)
        )
        assert run.args.generation_batch_size == 2 * size


def test_evaluating_or_predicting_on_a_dataset_is_refused(tmp_path):
    run = trainer("plain", tmp_path)
    for method in (run.evaluate, run.predict):
        with pytest.raises(ConfigError, match="With data="):
            method([{"input_ids": [1]}])


def test_tensor_parallelism_is_refused(tmp_path):
    model = torch.nn.Linear(1, 1)
    model._tp_size = 2
    with pytest.raises(ConfigError, match="tensor parallelism"):
        trainer("plain", tmp_path, model=model)


@pytest.mark.parametrize("other", [trl.RewardTrainer, transformers.Seq2SeqTrainer, dict, "SFTTrainer"])
def test_another_kind_of_trainer_is_refused(other):
    with pytest.raises(ConfigError, match="cannot adapt"):
        with_data_module(other)


def test_an_override_that_would_never_be_called_is_refused():
    with pytest.raises(ConfigError, match="Mine overrides _get_train_sampler"):
        with_data_module(type("Mine", (trl.SFTTrainer,), {"_get_train_sampler": lambda self: None}))


@pytest.mark.parametrize(
    ("base", "owner", "hook"),
    [
        (trl.SFTTrainer, transformers.Trainer, "get_resumed_dataloader"),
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
