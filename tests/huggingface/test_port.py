"""A ported script against the plain one: the same weights, from the same arguments."""

import json
import math
from itertools import islice

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl

from aligner_data import ConfigError, ResumeError
from aligner_data.huggingface import with_data_module
from tests.huggingface.trainers import (
    Reseed,
    StopAfter,
    arguments,
    distance,
    logged,
    mean_loss,
    ported,
    table,
    tiny_model,
    tokenizer,
)
from tests.modules import chat, rows_for
from tests.real_data import real_file

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def turn(role, content):
    return [{"role": role, "content": content}]


CHATS = rows_for("sft", 19)
TEXTS = [{"text": f"text {row} " * (1 + row % 5)} for row in range(19)]
COMPLETIONS = [{"prompt": f"q{row}" * (1 + row % 7), "completion": " a" * (1 + row % 4)} for row in range(19)]
CHAT_COMPLETIONS = [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in CHATS]
PAIRS = rows_for("dpo", 19)
CHAT_PAIRS = [
    {side: turn("user", row["prompt"]) + turn("assistant", row[side]) for side in ("chosen", "rejected")}
    for row in PAIRS
]
# Our own reading would change or refuse each of these rows, or their other columns.
ODD_CHATS = [
    {"messages": messages, "label": False, "system": "unread", "context": "a passage of four words or more"}
    for messages in (
        *(row["messages"] for row in CHATS[:5]),
        turn("user", "no reply"),
        turn("user", "a <|im_end|> inside") + turn("assistant", " "),
        turn("developer", "d") + turn("user", "q") + turn("assistant", "<think>never closed"),
        turn("narrator", "an unknown role") + turn("assistant", "a<|im_end|>"),
    )
]
ODD_PAIRS = [*PAIRS[:6], {"prompt": "p", "chosen": "same", "rejected": "same"}, {**PAIRS[0], "chosen": ""}]
TOKENS = [{"input_ids": [*range(3, 8 + row % 5)], "labels": [-100, *range(4, 8 + row % 5)]} for row in range(19)]
OTHER_LABELS = [{**row, "labels": [-100, *row["input_ids"][:0:-1]]} for row in TOKENS]
LEFT_PADDED = [
    {"input_ids": [0] * pad + ids, "labels": [-100] * pad + ids, "attention_mask": [0] * pad + [1] * len(ids)}
    for ids, pad in ((row["input_ids"], 9 - len(row["input_ids"])) for row in TOKENS)
]
ACCUMULATED = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
MARKED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def without_the_first_target(rows):
    batch = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(pad_token_id=0)(rows)
    batch["labels"][:, :2] = -100
    return batch


class MeanOfRows(trl.SFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return super().compute_loss(model, inputs, return_outputs) / self.current_gradient_accumulation_steps


class OwnCollator(trl.SFTTrainer):
    def __init__(self, **keywords):
        super().__init__(**keywords, data_collator=without_the_first_target)


# By name: the trainer, its rows, the fields of its arguments, and its other arguments.
PORTS = {
    "messages": ("sft", CHATS, {}, {}),
    "messages, accumulated": ("sft", CHATS, {**ACCUMULATED, "warmup_steps": 2, "pad_to_multiple_of": 8}, {}),
    "odd messages": ("sft", ODD_CHATS, {"per_device_train_batch_size": 2}, {}),
    "text, cut": ("sft", TEXTS, {"max_length": 12, **ACCUMULATED}, {}),
    "text, cut at its start": ("sft", TEXTS, {"max_length": 12, "truncation_mode": "keep_end"}, {}),
    "text, wrapped": ("sft", TEXTS, {"max_length": 16, "packing": True, "packing_strategy": "wrapped"}, {}),
    "text field": ("sft", [{"body": row["text"]} for row in TEXTS], {"dataset_text_field": "body"}, {}),
    "formatted": ("sft", TEXTS, {}, {"formatting_func": lambda row: row["text"].upper()}),
    "completions, some cut away": ("sft", COMPLETIONS, {"max_length": 12, "per_device_train_batch_size": 3}, {}),
    "completions and prompts": ("sft", COMPLETIONS, {"completion_only_loss": False, "eos_token": "<|im_start|>"}, {}),
    "chat completions": ("sft", CHAT_COMPLETIONS, ACCUMULATED, {"template": MARKED}),
    "replies": ("sft", CHATS, {"assistant_only_loss": True, "max_length": 36, **ACCUMULATED}, {"template": MARKED}),
    "no padding": ("sft", CHATS, {"padding_free": True, "max_length": None, **ACCUMULATED}, {}),
    "last rows dropped": ("sft", CHATS, {"dataloader_drop_last": True}, {}),
    "other labels": ("sft", OTHER_LABELS, ACCUMULATED, {}),
    "other labels, packed": ("sft", OTHER_LABELS, {"packing": True, "max_length": 16, **ACCUMULATED}, {}),
    "padding that TRL attends to": ("sft", LEFT_PADDED, {}, {}),
    "collator": ("sft", CHATS, ACCUMULATED, {"data_collator": without_the_first_target}),
    "collator of a subclass": ("sft", CHATS, ACCUMULATED, {"base": OwnCollator}),
    "own loss": ("sft", CHATS, ACCUMULATED, {"base": MeanOfRows}),
    "pairs": ("dpo", PAIRS, {}, {}),
    "chat pairs, accumulated": ("dpo", CHAT_PAIRS, {**ACCUMULATED, "beta": 0.5}, {}),
    "odd pairs, cut": ("dpo", ODD_PAIRS, {"max_length": 8, "per_device_train_batch_size": 2}, {}),
    "pairs, by micro-batch": ("dpo", PAIRS, {"loss_type": ["aot", "sft"], **ACCUMULATED}, {}),
    "pairs, scored before": ("dpo", PAIRS, {"precompute_ref_log_probs": True}, {}),
    "reward": ("reward", CHAT_PAIRS, {}, {}),
    "reward, with margins": (
        "reward",
        [{**row, "margin": number / 9} for number, row in enumerate(PAIRS)],
        {"max_length": 15, "center_rewards_coefficient": 0.1, **ACCUMULATED},
        {},
    ),
    "tokens": ("plain", TOKENS, ACCUMULATED, {"data_collator": transformers.DataCollatorForSeq2Seq(tokenizer())}),
    "tokens of one length": ("plain", TOKENS[::5], {"per_device_train_batch_size": 3}, {}),
    "tokens, padded": ("plain", LEFT_PADDED, {}, {}),
    "classes": ("classifier", [{**row, "labels": len(row["labels"]) % 2} for row in TOKENS], ACCUMULATED, {}),
}


@pytest.mark.parametrize("name", PORTS)
def test_the_port_ends_with_the_weights_and_the_losses_of_the_plain_script(name, tmp_path):
    kind, rows, fields, options = PORTS[name]
    fields = {"train_sampling_strategy": "sequential", **fields}
    plain, port = (ported(kind, tmp_path, rows, fields, adapt=adapt, **options) for adapt in (False, True))
    start = [each.clone() for each in plain.model.parameters()]
    for run in (plain, port):
        run.train()
    moved = max((now - was).abs().max() for now, was in zip(plain.model.parameters(), start, strict=True))
    assert distance(port.model, plain.model) < 1e-5 < 1e-3 < moved
    assert logged(port.state.log_history, "loss") == pytest.approx(logged(plain.state.log_history, "loss"), abs=1e-5)
    assert (port.state.epoch, port.state.num_train_epochs) == (plain.state.epoch, plain.state.num_train_epochs)


@pytest.mark.parametrize("fields", [{}, {"loss_type": "bnpo", "top_entropy_quantile": 0.5, "entropy_coef": 0.1}])
def test_ported_grpo_ends_with_the_weights_of_the_plain_script(fields, tmp_path):
    def reward(completion_ids, question, **others):
        return [float(sum(ids) % 3) + len(each) for ids, each in zip(completion_ids, question, strict=True)]

    rows = [{"prompt": turn("user", f"p{row}" * row), "question": "q" * row, "answer": "a"} for row in range(1, 8)]
    # A pass has half of a prompt's generations.
    sizes = {"num_generations": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    fields = {**fields, **sizes, "max_completion_length": 4, "shuffle_dataset": False, "num_train_epochs": 1}
    options = {"reward_funcs": reward, "callbacks": [Reseed()]}
    plain, port = (ported("grpo", tmp_path, rows, fields, adapt=adapt, **options) for adapt in (False, True))
    for run in (plain, port):
        run.train()
    assert distance(port.model, plain.model) < 1e-5 < 1e-3 < distance(plain.model, tiny_model())
    assert port.state.global_step == plain.state.global_step == 3


@pytest.mark.parametrize("kind", ["sft", "reward", "grpo"])
def test_on_two_processes_too_the_port_ends_with_the_weights_of_the_plain_script(kind, two_ranks):
    plain, port = two_ranks.results[0]["ports"][kind]
    torch.testing.assert_close(port, plain, atol=1e-5, rtol=0)
    start = tiny_model().state_dict()["model.norm.weight"]
    assert (plain["model.norm.weight"] - start).abs().max() > 1e-4


def test_ported_kto_takes_trls_step_and_makes_two_samples_of_a_pair(tmp_path):
    fields = {"per_device_train_batch_size": 12, "num_train_epochs": 3}  # a step is all rows, in whatever order
    plain, port = (ported("kto", tmp_path, PAIRS[:6], fields, adapt=adapt) for adapt in (False, True))
    for run in (plain, port):
        run.train()
    assert distance(port.model, plain.model) < 1e-5 < 1e-3 < distance(plain.model, tiny_model())
    assert port.data.batch_of([("train", 2)] * 2, parts=[0, 1]).micro_batches[0]["desirable"].sum() == 1


def order(run):
    return [row for batch in run.get_train_dataloader() for _, row in batch.global_sample_ids]


@pytest.mark.parametrize("rows", [{"rows": CHATS}, {"rows": None, "data": {"train": CHATS}}])
def test_the_seed_and_the_default_batch_size_of_the_arguments_hold(rows, tmp_path):
    seeds = ({"seed": 1}, {"seed": 2}, {"seed": 2, "data_seed": 1})
    runs = [ported("sft", tmp_path, fields=fields, **rows) for fields in seeds]
    assert order(runs[0]) == order(runs[2]) != order(runs[1])
    assert (runs[0].data.config.global_batch_size, runs[0].data.config.micro_batch_size) == (8, 8)


def test_a_sample_has_the_number_of_the_users_row_though_trl_drops_some(tmp_path):
    run = ported("sft", tmp_path, COMPLETIONS, {"max_length": 12, "shuffle_dataset": True})
    assert sorted(order(run)) == [number for number, row in enumerate(COMPLETIONS) if len(row["prompt"]) < 12]
    ids = run.data.batch_of([("train", 15)]).micro_batches[0]["input_ids"][0]
    assert run.processing_class.decode(ids).startswith(COMPLETIONS[15]["prompt"])
    assert run.data.report()["train"]["rows"] == 19


def test_the_line_break_after_a_completions_stop_token_carries_no_loss(tmp_path):
    run = ported("sft", tmp_path, CHAT_COMPLETIONS)
    labels = run.data.batch_of([("train", 0)]).micro_batches[0]["labels"][0]
    assert run.processing_class.decode(labels[labels != -100]) == "a<|im_end|>"


def test_assistant_only_loss_needs_no_marks_in_the_template_and_reads_only_trls_columns(tmp_path):
    run = ported("sft", tmp_path, ODD_CHATS[:5], {"assistant_only_loss": True})
    sample = run.data.batch_of([("train", 0)]).micro_batches[0]
    assert run.processing_class.decode(sample["labels"][sample["labels"] != -100]) == "a<|im_end|>"
    assert "unread" not in run.processing_class.decode(sample["input_ids"][0])
    assert run.args.assistant_only_loss


@pytest.mark.parametrize("row", [{"instruction": "q", "output": "a"}, {"prompt": "q", "response": "a"}])
def test_assistant_only_loss_makes_turns_of_strings(row, tmp_path):
    run = ported("sft", tmp_path, [row], {"assistant_only_loss": True}, template=MARKED)
    ids = run.data.batch_of([("train", 0)]).micro_batches[0]["input_ids"][0]
    assert run.processing_class.decode(ids).startswith("<|im_start|>user\nq<|im_end|><|im_start|>assistant\na")


def test_data_beside_a_dataset_adds_and_overrides_keys(tmp_path):
    rows = [chat(row // 2, row) for row in range(20)]  # each prompt twice
    data = {"validation": 6, "global_batch_size": 4, "max_length": 40}
    run = ported("sft", tmp_path, rows, {"per_device_train_batch_size": 16}, data=data)
    held = {row for batch in run.get_eval_dataloader().loaders["validation"] for _, row in batch.global_sample_ids}
    assert len(held) == 6
    assert {row // 2 for row in held}.isdisjoint(row // 2 for row in order(run))
    assert max(len(row["input_ids"]) for row in run.train_dataset) == 40
    assert (len(run.get_train_dataloader()), run.args.max_length) == (4, 1024)


@pytest.mark.parametrize("kind", ["sft", "dpo", "reward", "kto"])
def test_a_port_resumes_bitwise_saves_the_users_arguments_and_notices_other_rows(kind, tmp_path):
    rows, fields = CHATS if kind == "sft" else PAIRS, {**ACCUMULATED, "optim": "adamw_torch"}
    unbroken, resumed = ported(kind, tmp_path / "unbroken", rows, fields), ported(kind, tmp_path, rows, fields)
    unbroken.train()
    ported(kind, tmp_path, rows, fields, callbacks=[StopAfter(2)]).train()
    resumed.train(resume_from_checkpoint=True)
    assert distance(resumed.model, unbroken.model) == 0
    saved = torch.load(tmp_path / "checkpoint-2" / "training_args.bin", weights_only=False)
    assert (saved.gradient_accumulation_steps, saved.per_device_train_batch_size) == (4, 2)
    assert json.loads((tmp_path / "checkpoint-2" / "data_state.json").read_text())["consumed_samples"] == 16
    with pytest.raises(ResumeError, match=r'data.on_change=continue .* as data=\{"KEY": "VALUE"\}'):
        ported(kind, tmp_path, [rows[1], *rows[1:]], fields).train(resume_from_checkpoint=True)


def test_a_dataset_or_a_batch_size_that_a_script_sets_later_holds(tmp_path):
    run = ported("sft", tmp_path, CHATS, {"num_train_epochs": 1})
    run.train_dataset, run.args.per_device_train_batch_size = run.train_dataset.select(range(3, 9)), 2
    run.train()
    assert (run.state.global_step, run.data_state.consumed_samples) == (3, 6)


@pytest.mark.parametrize("fields", [{"packing": True}, {"assistant_only_loss": True}])
def test_a_collator_that_a_script_sets_later_is_refused_where_it_cannot_act(fields, tmp_path):
    run = ported("sft", tmp_path, CHATS, fields)
    run.data_collator = without_the_first_target
    with pytest.raises(ConfigError, match="collator"):
        run.train()


REAL_FILES = (
    *("aligner_dummy-sft.jsonl", "azure_stock_function_call.jsonl", "fastchat_dummy_conversation.json"),
    *("gsm8k_test.jsonl", "lf_alpaca_en_demo.json", "lf_glaive_toolcall_en_demo.json"),
    *("lf_kto_en_demo.json", "lf_reason_tool_use_demo_50.jsonl"),
)


@pytest.mark.parametrize("name", REAL_FILES)
def test_the_readmes_port_trains_and_resumes_on_a_real_file(name, tmp_path):
    rows = datasets.Dataset.from_json(str(real_file(name)), cache_dir=str(tmp_path)).select(range(30))
    fields = {"assistant_only_loss": True, "max_length": 4096, "per_device_train_batch_size": 1}
    for steps in (1, 2):
        run = ported("sft", tmp_path, rows, fields | {"max_steps": steps, "save_strategy": "steps"})
        run.train(resume_from_checkpoint=steps > 1)
    assert run.data_state.consumed_samples == 2
    assert min(logged(run.state.log_history, "loss")) > 0


def test_an_eval_dataset_that_a_script_sets_later_holds(tmp_path):
    run = ported("sft", tmp_path, CHATS, eval_dataset=table(CHATS[:3]))
    run.eval_dataset = table(CHATS[3:7])
    expected = ported("sft", tmp_path, CHATS, adapt=False, eval_dataset=table(CHATS[3:7])).evaluate()
    assert run.evaluate()["eval_loss"] == pytest.approx(expected["eval_loss"])


def test_a_hold_out_serves_eval_strategy_and_plain_training_arguments_serve_sft(tmp_path):
    args = arguments("plain", tmp_path, max_steps=1, eval_strategy="epoch")
    run = ported("sft", tmp_path, CHATS, args=args, data={"validation": 4})
    run.train()
    assert (len(logged(run.state.log_history, "eval_loss")), run.data.report()["train"]["held_out"]) == (1, 4)


def test_a_stream_is_refused(tmp_path):
    stream = table(CHATS).to_iterable_dataset()
    with pytest.raises(ConfigError, match="without streaming"):
        ported("sft", tmp_path, stream)
    with pytest.raises(ConfigError, match="without streaming"):
        ported("sft", tmp_path, CHATS).evaluate(stream)


def test_a_model_that_is_named_brings_its_tokenizer(tmp_path):
    tiny_model().save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    args = trl.SFTConfig(tmp_path / "run", use_cpu=True, bf16=False)
    for rows in ({"train_dataset": datasets.Dataset.from_list(CHATS)}, {"data": {"train": CHATS}}):
        run = with_data_module(trl.SFTTrainer)(str(tmp_path / "model"), args, **rows)
        assert run.data.tokenizer.get_vocab() == tokenizer().get_vocab()


def long_chats(count):
    lengths = np.random.default_rng(0).lognormal(4, 0.8, count).astype(int)
    return [chat(row, length) for row, length in enumerate(lengths)]


@pytest.mark.parametrize(
    "fields",
    [{"max_length": 512}, {**ACCUMULATED, "max_length": 256}, {"max_length": 96, "packing_strategy": "bfd_split"}],
)
def test_packing_makes_as_many_steps_as_in_trl_to_within_a_tenth(fields, tmp_path):
    plain, port = (ported("sft", tmp_path, long_chats(600), {**fields, "packing": True}, adapt=on) for on in (0, 1))
    steps = math.ceil(len(plain.get_train_dataloader()) / plain.args.gradient_accumulation_steps)
    assert port.data.steps_per_epoch == pytest.approx(steps, rel=0.1)
    assert port.data.config.global_batch_tokens == 8 * fields["max_length"]


def test_packed_steps_take_the_mean_over_their_rows_in_rows_no_longer_than_trls(tmp_path):
    fields = {"packing": True, "max_length": 128, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    run, model, widths = ported("sft", tmp_path, long_chats(30), {**fields, "max_steps": 3}), tiny_model(), []
    run.model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    for step, batch in enumerate(islice(run.get_train_dataloader(), 3)):
        rows = [run.data_collator([run.train_dataset[row]]) for _, row in batch.global_sample_ids]
        model.zero_grad()
        mean_loss("sft", model, [{"attention_mask": None, **row} for row in rows], None).backward()
        torch.optim.SGD(model.parameters(), lr=0.1 * (1 - step / 3)).step()
    run.train()
    assert distance(run.model, model) < 1e-5 < 1e-3 < distance(model, tiny_model())
    assert max(widths) <= (384 if run.padding_free else 128)
