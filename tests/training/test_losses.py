"""Each loss against an independent oracle, and however a step is laid out."""

import json
import math
import random
from importlib.resources import files

import pytest
import torch

from aligner_data import DataModule
from aligner_data.config.training import DpoConfig
from aligner_data.history import read_history
from aligner_data.training.generation import sample_completions
from aligner_data.training.model import build_model
from aligner_data.training.ppo import clipped_policy_loss, generalized_advantages
from aligner_data.training.ranks import Metrics
from aligner_data.training.rollouts import RolloutMaker
from aligner_data.training.supervised import Dpo, Sft
from tests.training.launching import assert_same_run, column, lines, train


class GradientsStay:
    """An optimizer that leaves the gradients for the test to read."""

    def update(self):
        pass


def module(task, **options):
    return DataModule.from_config({"task": task, "train": f"builtin:{task}", "tokenizer": "builtin", **options})


def first_batch(data):
    return next(iter(data.train_dataloader(data.initial_state())))


def one_step(objective, data):
    """The first step's loss and gradients."""
    metrics = Metrics()
    objective.modules.zero_grad()
    objective.train_step(first_batch(data), data.initial_state(), GradientsStay(), metrics)
    return metrics.means()["loss"], gradients(objective.modules["policy"])


def gradients(model):
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    "layout", [{"micro_batch_size": 2}, {"pack_to": 512}, {"pack_to": 512, "pack_fixed_shape": True}]
)
def test_the_sft_loss_and_gradient_are_the_models_own_on_the_whole_step(layout):
    whole = module("sft", global_batch_size=8, micro_batch_size=8)
    model = build_model("tiny", whole)
    expected = model(**first_batch(whole).micro_batches[0]).loss
    expected.backward()
    expected_gradients = gradients(model)
    loss, ours = one_step(Sft(model), module("sft", global_batch_size=8, **layout))
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(ours, expected_gradients)


@pytest.mark.slow
def test_the_dpo_loss_and_gradient_are_trls_padded_or_packed_and_with_filler(tmp_path):
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    pairs = [json.loads(line) for line in files("aligner_data.bundled").joinpath("dpo.jsonl").read_text().splitlines()]
    # TRL also scores the white space after a turn's end, so this template has none.
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant: {% endif %}"
    )
    (tmp_path / "template.jinja").write_text(template)
    options = {"train": {"records": pairs[:5]}, "global_batch_size": 8, "last_batch": "pad"}
    options["chat_template"] = str(tmp_path / "template.jinja")
    data = module("dpo", **options)
    objective = Dpo(build_model("tiny", data), DpoConfig(beta=0.3))
    policy, reference = objective.modules["policy"], objective.modules["reference"]
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.3)
    layouts = [{"micro_batch_size": 2}, {"pack_to": 512}, {"pack_to": 512, "pack_fixed_shape": True}]
    ours = [one_step(objective, module("dpo", **options, **layout)) for layout in layouts]

    policy.zero_grad()
    data.tokenizer.chat_template = template
    settings = trl.DPOConfig(output_dir=str(tmp_path), beta=0.3, use_cpu=True, bf16=False, report_to=[])
    trainer = trl.DPOTrainer(
        model=policy,
        ref_model=reference,
        args=settings,
        train_dataset=datasets.Dataset.from_list(pairs[:5]),
        processing_class=data.tokenizer,
    )
    expected = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    expected.backward()
    assert abs(expected.item() - math.log(2)) > 0.05
    for loss, our_gradients in ours:
        assert loss == pytest.approx(expected.item(), rel=1e-4)
        torch.testing.assert_close(our_gradients, gradients(policy), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("gae_lambda", "expected"), [(1.0, [2.5, 1.0, 1.5]), (0.0, [1.5, -0.5, 1.5]), (0.5, [1.625, 0.25, 1.5])]
)
def test_advantages_run_from_one_step_errors_to_whole_returns(gae_lambda, expected):
    assert generalized_advantages([1.0, 0.0, 2.0], [0.5, 1.0, 0.5], gae_lambda) == expected


def test_clipping_stops_the_gradient_only_where_the_policy_has_already_moved_far_the_right_way():
    ratios = torch.tensor([1.5, 0.5, 1.5, 0.5, 1.1], requires_grad=True)
    clipped_policy_loss(ratios, torch.tensor([1.0, 1.0, -1.0, -1.0, 1.0]), 0.2).sum().backward()
    assert ratios.grad.tolist() == [0, -1, 1, 0, -1]


def test_cached_sampling_of_padded_prompts_equals_sampling_each_alone_with_no_cache():
    data = module("ppo", global_batch_size=16, micro_batch_size=16)
    model = build_model("tiny", data)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.5)  # so that the context matters
    prompts = first_batch(data).micro_batches[0]
    assert not prompts["attention_mask"].all()
    stops = range(0, 256, 5)
    completions = sample_completions(model, prompts, [random.Random(row) for row in range(16)], 6, stops)
    for row, completion in enumerate(completions):
        tokens, generator, expected = (
            prompts["input_ids"][row][prompts["attention_mask"][row].bool()],
            random.Random(row),
            [],
        )
        while len(expected) < 6 and not (expected and expected[-1] in stops):
            probabilities = model(torch.tensor([tokens.tolist() + expected])).logits[0, -1].softmax(-1)
            expected.append(int((probabilities.cumsum(0) < generator.random()).sum()))
        assert completion == expected
    assert len({len(completion) for completion in completions}) > 1


def the_answer(completion, extras):
    return float(extras["answer"])


def test_each_generation_is_rewarded_with_its_own_rows_columns_and_a_group_is_not_copies():
    data = module("ppo", global_batch_size=6, micro_batch_size=2, samples_per_prompt=3, max_new_tokens=4)
    rollouts = RolloutMaker(build_model("tiny", data), data, f"{__name__}.the_answer")(first_batch(data), training=True)
    assert len({rollout.key for rollout in rollouts}) == len({tuple(rollout.completion) for rollout in rollouts}) == 18
    for rollout in rollouts:
        terms = data.tokenizer.decode(rollout.prompt).split("What is ")[1].split("?")[0].split(" + ")
        assert rollout.reward == sum(map(int, terms))


@pytest.mark.slow
def test_ppo_validates_on_every_row_whatever_the_rollout_size(tmp_path):
    (tmp_path / "held.jsonl").write_text("".join(f'{{"prompt": "p{n}", "answer": {2**n}}}\n' for n in range(11)))
    options = [f"data.validation='{tmp_path}/held.jsonl'", f"ppo.reward={__name__}.the_answer", "trainer.max_steps=1"]
    run = train(tmp_path / "run", *options, "data.global_batch_size=4", "data.samples_per_prompt=2", task="ppo")
    assert column(run, "reward", "validation.jsonl") == [2047 / 11] * 2


def ask_twice(row):
    return [{"prompt": "Count.", "answer": row["answer"] + step} for step in range(2)]


def test_the_parts_of_a_row_get_their_own_completions_and_rewards():
    options = {"train": [{"answer": 0}, {"answer": 10}], "transform": ask_twice, "max_new_tokens": 4}
    data = module("ppo", global_batch_size=4, micro_batch_size=2, **options)
    batch = first_batch(data)
    rollouts = RolloutMaker(build_model("tiny", data), data, f"{__name__}.the_answer")(batch, training=False)
    wanted = [10 * sample.row + part for sample, part in zip(batch.sample_ids, batch.sample_parts, strict=True)]
    assert [rollout.reward for rollout in rollouts] == wanted
    assert len({tuple(rollout.completion) for rollout in rollouts}) == 4


@pytest.mark.slow
def test_the_journal_names_each_part_and_validation_has_a_loss_for_each_source(tmp_path):
    for name, word in {"long": "document ", "short": "x"}.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(f'{{"text": "{n} {word * 4}"}}\n' for n in range(5)))
    blend = f"data.blend={{long:'{tmp_path}/long.jsonl',short:'{tmp_path}/short.jsonl'}}"
    options = [blend, "data.overlong=split", "data.max_length=16", "data.validation=1", "trainer.learning_rate=0"]
    run = train(tmp_path / "apart", *options, "data.validation_by_source=true")
    samples = [
        (*sample, part)
        for line in lines(run)
        for sample, part in zip(line["global_sample_ids"], line["global_sample_parts"], strict=True)
    ]
    assert len(set(samples)) == len(samples) == 4 * 3 + 4
    assert column(run, "name", "validation.jsonl") == ["long", "short"] * 2
    long, short = column(run, "loss", "validation.jsonl")[:2]
    together = column(train(tmp_path / "together", *options), "loss", "validation.jsonl")[0]
    assert long != short
    assert together == pytest.approx((38 * long + 6 * short) / 44)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_packing_changes_no_step_of_a_blend_whose_batch_size_ramps_up(tmp_path, task):
    options = [
        f"data.blend={{a:{{path:'builtin:{task}',weight:1}},b:{{path:'builtin:{task}',weight:3}}}}",
        "data.batch_size_schedule=[[0,4],[8,8]]",
        "data.samples_per_epoch=18",
        "data.last_batch=carry",
        "data.train_on=last_assistant",
        "trainer.max_steps=4",
    ]
    padded = train(tmp_path / "padded", *options, task=task)
    packed = train(tmp_path / "packed", *options, "data.pack_to=512", task=task)
    assert column(packed, "consumed_samples") == [4, 8, 16, 24]
    assert column(packed, "global_sample_ids") == column(padded, "global_sample_ids")
    assert column(packed, "loss") == pytest.approx(column(padded, "loss"), rel=1e-4)


@pytest.mark.slow
def test_pairs_go_in_unequal_micro_batches_unless_a_key_says_otherwise_and_the_loss_is_the_same(tmp_path):
    options = ["trainer.max_steps=2", "trainer.val_check_interval=0", "data.micro_batch_size=2"]
    unequal = train(tmp_path / "unequal", *options, task="dpo")
    equal = train(tmp_path / "equal", *options, "data.equal_micro_batches=true", task="dpo")
    assert [read_history(run)[0].data["equal_micro_batches"] for run in (unequal, equal)] == [False, True]
    assert column(unequal, "loss") == pytest.approx(column(equal, "loss"), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_a_run_in_tokens_resumes_bitwise_and_its_first_step_has_the_loss_of_those_samples_padded(tmp_path, task):
    options = ["data.pack_to=512", "data.global_batch_tokens=1024", "data.samples_per_epoch=20"]
    unbroken = train(tmp_path / "unbroken", *options, "trainer.max_epochs=2", task=task)
    for limit in ("trainer.max_steps=1", "trainer.max_epochs=2"):
        train(tmp_path / "resumed", *options, limit, task=task)
    assert_same_run(tmp_path / "resumed", unbroken)
    first, *_, last = column(unbroken, "consumed_samples")
    assert last == 40
    sizes = [f"data.global_batch_size={first}", "data.micro_batch_size=1"]
    padded = train(tmp_path / "padded", *sizes, "trainer.max_steps=1", task=task)
    for name in ("steps.jsonl", "validation.jsonl"):
        assert column(padded, "loss", name)[0] == pytest.approx(column(unbroken, "loss", name)[0], rel=1e-5)


def held_out(folder, task, steps, *options):
    sizes = ["data.global_batch_size=16", "data.micro_batch_size=16", "data.validation=32", "trainer.save_interval=0"]
    train(folder, *sizes, *options, f"trainer.max_steps={steps}", f"trainer.val_check_interval={steps}", task=task)
    return lines(folder, "validation.jsonl")


@pytest.mark.slow
def test_sft_learns(tmp_path):
    before, after = held_out(tmp_path, "sft", 20)
    assert after["loss"] < before["loss"] - 1


@pytest.mark.slow
def test_dpo_starts_at_ln_2_and_learns_to_rank_held_out_pairs(tmp_path):
    before, after = held_out(tmp_path, "dpo", 10)
    assert [before["loss"], column(tmp_path, "loss")[0]] == pytest.approx([math.log(2)] * 2)
    assert (before["accuracy"], after["accuracy"] > 0.9) == (0.5, True)


@pytest.mark.slow
def test_ppo_raises_the_held_out_reward(tmp_path):
    # A random model almost never writes an answer's digits, so under that reward it is luck when learning starts.
    before, after = held_out(tmp_path, "ppo", 20, "ppo.reward=plain_text")
    assert after["reward"] > before["reward"] + 0.5
