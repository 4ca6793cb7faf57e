"""`Trainer`, `SFTTrainer` and `DPOTrainer` against a plain loop: the weights, the losses and the metrics."""

import pytest
import torch
import transformers

from aligner_data import ResumeError
from tests.huggingface.trainers import (
    alone,
    data_config,
    distance,
    log_probabilities,
    logged,
    mean_loss,
    plain_loop,
    real_micro_batches,
    tiny_model,
    trainer,
)
from tests.huggingface.two_ranks import RUNS, STOP
from tests.modules import rows_for

pytestmark = pytest.mark.slow


def start_of(name, two_ranks):
    model = tiny_model(lora="lora" in name)
    model.load_state_dict(two_ranks.results[0][name]["start"])
    return model


def after_the_stop(name, two_ranks):
    kind, options = RUNS[name]
    run = trainer(
        kind, two_ranks.folder / name, **{**options, "fields": {**options.get("fields", {}), "max_steps": STOP}}
    )
    run.train(resume_from_checkpoint=True)
    return run.model


def validation_samples(config, name="validation"):
    data = alone(config)
    return real_micro_batches(data.validation_dataloaders(data.initial_state())[name])


@pytest.mark.parametrize("name", RUNS)
def test_two_processes_resumed_on_one_end_with_a_plain_loops_weights_and_losses(name, two_ranks):
    kind, options = RUNS[name]
    resumed = trainer(kind, two_ranks.folder / name, **options)
    resumed.train(resume_from_checkpoint=True)
    expected = start_of(name, two_ranks)
    losses = plain_loop(kind, data_config(kind, **options.get("keys", {})), expected)
    assert distance(resumed.model, expected) < 1e-5 < 1e-3 < distance(expected, start_of(name, two_ranks))
    assert logged(resumed.state.log_history, "loss") == pytest.approx(losses, abs=1e-5)
    assert resumed.data_state == resumed.data.skip(resumed.data.initial_state(), 7)


def test_two_processes_resumed_on_two_keep_adams_moments(two_ranks):
    expected = tiny_model()
    plain_loop("sft", data_config("sft"), expected, optimizer=torch.optim.Adam(expected.parameters(), 0.1, eps=0.1))
    torch.testing.assert_close(two_ranks.results[1]["adam"], expected.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", RUNS)
def test_eval_loss_on_two_processes_is_the_exact_mean_over_the_validation_rows(name, two_ranks):
    kind = RUNS[name][0]
    loss = mean_loss(kind, after_the_stop(name, two_ranks), validation_samples(data_config(kind)), tiny_model())
    for results in two_ranks.results:
        assert results[name]["metrics"]["eval_loss"] == pytest.approx(loss.item(), abs=1e-5)


@pytest.mark.parametrize("name", ["sft", "sft-packed"])
def test_filler_and_padding_reach_none_of_the_metrics_of_sft(name, two_ranks):
    model, results, entropies = after_the_stop(name, two_ranks), two_ranks.results[0][name], []
    for sample in validation_samples(data_config("sft")):
        logits = model(input_ids=sample["input_ids"]).logits[:, :-1][sample["labels"][:, 1:] != -100]
        entropies.append(torch.distributions.Categorical(logits=logits).entropy())
    assert results["metrics"]["eval_entropy"] == pytest.approx(torch.cat(entropies).mean().item(), abs=1e-5)
    data = alone(data_config("sft"))
    tokens = sum(each["input_ids"].numel() for each in real_micro_batches(data.train_dataloader(data.initial_state())))
    assert logged(results["history"], "num_tokens")[2] == tokens
    assert logged(two_ranks.results[0]["sft"]["history"], "num_input_tokens_seen")[2] == tokens


def test_filler_reaches_none_of_the_metrics_of_dpo(two_ranks):
    model, results = after_the_stop("dpo", two_ranks), two_ranks.results[0]["dpo"]
    samples = validation_samples(data_config("dpo"))
    ours, theirs = (torch.stack([log_probabilities(each, pair) for pair in samples]) for each in (model, tiny_model()))
    margins = 0.1 * -(ours - theirs).diff().flatten()
    expected = {
        "eval_logps/chosen": ours[:, 0].mean().item(),
        "eval_rewards/margins": margins.mean().item(),
        "eval_rewards/accuracies": (margins > 0).float().mean().item(),
    }
    assert {name: results["metrics"][name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_a_training_step_logs_the_same_metrics_on_two_processes_as_on_one(two_ranks, tmp_path):
    run = trainer("dpo", tmp_path, keys={"micro_batch_size": 8})
    run.train()
    for one, two in zip(run.state.log_history[:STOP], two_ranks.results[0]["dpo"]["history"], strict=False):
        # Before the first update, the sign of a margin is rounding noise.
        assert one | {"rewards/accuracies": 0} == pytest.approx(two | {"rewards/accuracies": 0}, abs=1e-4)


@pytest.mark.parametrize("kind", ["plain", "sft", "dpo"])
def test_a_resume_with_another_data_seed_is_refused(kind, two_ranks):
    with pytest.raises(ResumeError, match="seed"):
        trainer(kind, two_ranks.folder / kind, keys={"seed": 1}).train(resume_from_checkpoint=True)


def test_processes_with_different_seeds_all_stop(two_ranks):
    assert all("seed" in results["other seeds"] for results in two_ranks.results)


def test_processes_that_would_not_average_their_gradients_are_refused(two_ranks):
    assert all("use_cpu=True" in results["without use_cpu"] for results in two_ranks.results)


def test_kto_takes_its_reference_point_from_the_real_rows_of_both_processes(two_ranks):
    model, reference, data = tiny_model(), tiny_model(), alone(data_config("kto"))
    for step, batch in enumerate(data.train_dataloader(data.initial_state())):
        samples = real_micro_batches([batch])  # each has its row, and then a mismatched one
        ratios = torch.stack([log_probabilities(model, each) - log_probabilities(reference, each) for each in samples])
        signs = torch.tensor([1 if each["desirable"] else -1 for each in samples])
        model.zero_grad()
        (1 - torch.sigmoid(0.1 * signs * (ratios[:, 0] - ratios[:, 1].mean().detach().clamp(min=0)))).mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1 * (1 - step / 3)).step()
    torch.testing.assert_close(two_ranks.results[1]["kto"], model.state_dict(), atol=1e-5, rtol=0)
    assert distance(model, reference) > 1e-3


def test_a_reward_model_on_a_data_config_takes_the_mean_over_the_pairs_with_their_margins(tmp_path):
    rows = [{**row, "margin": number / 4} for number, row in enumerate(rows_for("dpo", 5))]
    run = trainer("reward", tmp_path, keys={"train": {"records": rows}}, fields={"max_steps": 1})
    model, losses = tiny_model(classes=1), []
    for number, row in enumerate(rows):
        pair = run.data.batch_of([("train", number)]).micro_batches[0]
        sides = [ids[real.bool()][None] for ids, real in zip(pair["input_ids"], pair["attention_mask"], strict=True)]
        chosen, rejected = (model(input_ids=ids).logits for ids in sides)
        losses.append(-torch.nn.functional.logsigmoid(chosen - rejected - row["margin"]))
    torch.stack(losses).mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    run.train()
    assert distance(run.model, model) < 1e-5 < 1e-3 < distance(model, tiny_model(classes=1))


class NoLossKeywords(torch.nn.Module):
    """A model that takes the mean over its own micro-batch, and knows no num_items_in_batch."""

    def __init__(self):
        super().__init__()
        self.inner = tiny_model()

    def forward(self, input_ids, attention_mask, labels):
        return self.inner(input_ids=input_ids, attention_mask=attention_mask, labels=labels)


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return -log_probabilities(model, inputs).sum() / (inputs["labels"][:, 1:] != -100).sum()


def summed_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].transpose(1, 2)
    return torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="sum") / num_items_in_batch


@pytest.mark.parametrize("way", ["model", "base", "compute_loss_func"])
def test_a_loss_of_the_users_own_is_weighted_by_its_targets(way, tmp_path):
    options = {"model": NoLossKeywords(), "base": OwnLoss, "compute_loss_func": summed_loss}
    run, expected = trainer("plain", tmp_path, **{way: options[way]}), tiny_model()
    run.train()
    plain_loop("plain", data_config("plain"), expected)
    assert distance(run.model, expected) < 1e-5


@pytest.mark.parametrize("kind", ["sft", "dpo", "reward"])
def test_micro_batches_are_unequal_by_default_and_give_the_weights_of_equal_ones(kind, tmp_path):
    rows = [{"prompt": f"q{row}", "chosen": "a" * (80 if row < 2 else 2), "rejected": "b"} for row in range(8)]
    if kind == "sft":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    keys = {"train": {"records": rows}, "micro_batch_size": 4}
    runs = [
        trainer(kind, tmp_path, keys=keys | {"equal_micro_batches": equal}, fields={"max_steps": 2})
        for equal in (None, True)
    ]
    for run, sizes in zip(runs, ([2, 6], [4, 4]), strict=True):
        assert sorted(map(len, next(iter(run.get_train_dataloader())).micro_batch_ids)) == sizes
        run.train()
    assert distance(runs[0].model, runs[1].model) < 1e-5


def test_each_validation_set_has_its_own_loss_and_eval_loss_covers_them_all(tmp_path):
    sets = {name: {"records": rows_for("sft", rows, name)} for name, rows in (("few", 3), ("many", 9))}
    keys = {"validation": None, "validation_sets": sets}
    metrics = trainer("sft", tmp_path, keys=keys).evaluate(metric_key_prefix="test")
    few, many = (validation_samples(data_config("sft", **keys), name) for name in sets)
    for name, samples in (("test_few_loss", few), ("test_many_loss", many), ("test_loss", few + many)):
        assert metrics[name] == pytest.approx(mean_loss("sft", tiny_model(), samples, None).item(), abs=1e-5)
    assert metrics["test_few_entropy"] != metrics["test_many_entropy"]
