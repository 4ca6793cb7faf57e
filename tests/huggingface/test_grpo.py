"""`GRPOTrainer`: what its reward functions see, and the step that follows from their rewards."""

from collections import Counter

import pytest
import torch

from aligner_data import ConfigError
from tests.huggingface.trainers import (
    LEARNING_RATE,
    Reward,
    StopAfter,
    alone,
    data_config,
    distance,
    log_probabilities,
    tiny_model,
    trainer,
)
from tests.huggingface.two_ranks import GRPO_LOSSES, STOP
from tests.modules import rows_for, train

pytestmark = pytest.mark.slow

ROWS = rows_for("ppo", 17)


def test_reward_functions_see_exactly_the_streams_prompts_across_a_stop_and_a_resume_on_other_ranks(two_ranks):
    reward = Reward()
    trainer("grpo", two_ranks.folder / "dapo", reward_funcs=reward).train(resume_from_checkpoint=True)
    seen = [row for results in two_ranks.results for row in results["dapo"]["trained"]] + reward.seen
    steps, _ = train(alone(data_config("grpo")), 7)
    expected = Counter((step, str(row)) for step, ids in enumerate(steps) for _, row in ids * 3)
    assert Counter((step, answer) for step, _, answer, _ in seen) == expected
    for _, prompt, answer, _ in seen:
        assert prompt == [{"role": "user", "content": ROWS[int(answer)]["prompt"]}]


@pytest.mark.parametrize("loss_type", GRPO_LOSSES)
def test_two_processes_with_filler_take_the_policy_gradient_of_the_datas_own_tokens(loss_type, two_ranks):
    data, model = alone(data_config("grpo")), tiny_model()
    seen = [row for results in two_ranks.results for row in results[loss_type]["trained"]]
    for step in range(STOP):
        scores, lengths = [], []
        rows = [row[2:] for row in seen if row[0] == step]
        for answer, completion in rows:
            group = torch.tensor([sum(ids) % 5 for other, ids in rows if other == answer], dtype=torch.float)
            prompt = data.batch_of([("train", int(answer))]).micro_batches[0]["input_ids"][0].tolist()
            ids, labels = torch.tensor([prompt + completion]), torch.tensor([[-100] * len(prompt) + completion])
            score = log_probabilities(model, {"input_ids": ids, "attention_mask": None, "labels": labels})
            scores.append(score * (sum(completion) % 5 - group.mean()) / (group.std() + 1e-4))
            lengths.append(len(completion))
        scores, lengths = torch.cat(scores), torch.tensor(lengths)
        model.zero_grad()
        (-scores.sum() / lengths.sum() if loss_type == "dapo" else -(scores / lengths).mean()).backward()
        torch.optim.SGD(model.parameters(), lr=LEARNING_RATE * (1 - step / 7)).step()
    trained = tiny_model()
    trained.load_state_dict(two_ranks.results[0][loss_type]["weights"])
    assert distance(trained, model) < 1e-5 < 1e-3 < distance(trained, tiny_model())


def test_evaluation_scores_each_prompt_once_and_no_filler(two_ranks):
    seen = [row for results in two_ranks.results for row in results["dapo"]["validated"]]
    assert Counter(answer for _, _, answer, _ in seen) == {str(row): 3 for row in range(11)}
    metrics = two_ranks.results[0]["dapo"]["metrics"]
    assert metrics["eval_reward"] == pytest.approx(sum(sum(ids) % 5 + int(answer) for *_, answer, ids in seen) / 33)
    assert metrics["eval_five"] == pytest.approx(5)
    assert metrics["eval_completions/mean_length"] == pytest.approx(sum(len(ids) for *_, ids in seen) / 33)


def test_a_resume_on_the_same_ranks_samples_the_same_completions_under_a_ramp(tmp_path):
    keys, unbroken, broken = {"global_batch_size": 2, "batch_size_schedule": [[4, 6]]}, Reward(), Reward()
    runs = [
        trainer("grpo", tmp_path, keys=keys, reward_funcs=reward, callbacks=callbacks)
        for reward, callbacks in ((unbroken, []), (broken, [StopAfter(3)]), (broken, []))
    ]
    for run, resume in zip(runs, (False, False, True), strict=True):
        torch.manual_seed(0)
        run.train(resume_from_checkpoint=resume)
    assert broken.seen == unbroken.seen
    assert distance(runs[0].model, runs[2].model) == 0


def test_every_step_of_a_blend_has_the_columns_of_all_its_sources(tmp_path):
    seen = []

    def reward(prompts, answer, tests, **others):
        seen.extend(zip(prompts, answer, tests, strict=True))
        return [0.0] * len(prompts)

    blend = {"code": {"records": [{"prompt": "c", "tests": [1]}]}, "math": {"records": [{"prompt": "m", "answer": 2}]}}
    keys = {"train": None, "blend": blend, "validation": None, "string_prompts": "plain"}
    sizes = {"global_batch_size": 1, "micro_batch_size": 1}
    trainer("grpo", tmp_path, keys=keys | sizes, fields={"max_steps": 2}, reward_funcs=reward).train()
    assert sorted(seen) == [("c", None, [1])] * 3 + [("m", 2, None)] * 3


def test_prompt_is_the_prompt_beside_a_question(tmp_path):
    rows, reward = [{"prompt": "Solve: q", "question": "q", "answer": "1"}], Reward()
    keys = {"train": rows, "validation": None, "global_batch_size": 1, "micro_batch_size": 1}
    trainer("grpo", tmp_path, keys=keys, fields={"max_steps": 1}, reward_funcs=reward).train()
    assert [prompt for _, prompt, *_ in reward.seen] == [[{"role": "user", "content": "Solve: q"}]] * 3


def test_conversations_and_plain_texts_in_one_step_are_refused(tmp_path):
    blend = {"chat": [{"prompt": [{"role": "user", "content": "a"}]}], "text": [{"prompt": "b"}]}
    keys = {"train": None, "blend": {name: {"records": rows} for name, rows in blend.items()}}
    with pytest.raises(ConfigError, match="both conversations and plain texts"):
        trainer("grpo", tmp_path, keys=keys | {"string_prompts": "plain"}).train()


@pytest.mark.parametrize("rows", ["train_dataset", "data"])
def test_tools_are_in_the_prompts_and_run_for_each_real_generation(rows, two_ranks):
    prompts, calls = ([each for results in two_ranks.results for each in results["tools"][rows][at]] for at in (0, 1))
    assert {'"name": "double"' in prompt for prompt in prompts} == {True}
    assert calls == [21] * (6 + 3)  # a step of two prompts, and an evaluation of one, beside as much filler
