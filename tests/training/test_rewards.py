"""The shipped reward functions, and what PPO says about one that fails."""

import pytest

from aligner_data.training.rewards import answer_or_plain_text, answer_similarity, final_number, plain_text
from tests.training.launching import train


@pytest.mark.parametrize(
    ("reward", "completion", "extras", "expected"),
    [
        (answer_similarity, " 42\n", {"answer": 42}, 1),
        (answer_similarity, "47", {"answer": "42"}, 0.5),
        (answer_similarity, "", {"answer": "42"}, 0),
        (final_number, "3 boxes make 1200.0.", {"answer": "3 x 400 = <<3*400=1200>>\n#### 1,200"}, 1),
        (final_number, "It is -3", {"answer": "#### 3"}, 0),
        (final_number, "5-3", {"answer": "#### 3"}, 1),
        (final_number, "no idea", {"answer": "none"}, 0),
        (plain_text, "ab\x00\x01", {}, 0.5),
        (plain_text, "", {}, 0),
        (answer_or_plain_text, "abc", {"answer": 0}, 0),
        (answer_or_plain_text, "abc", {}, 1),
    ],
)
def test_a_reward_scores_a_completion(reward, completion, extras, expected):
    assert reward(completion, extras) == expected


def not_a_number(completion, extras):
    return float("nan")


def missing_column(completion, extras):
    return extras["score"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("aligner_data.training.rewards.final_number", "needs an `answer`"),
        ("final_number", "needs an `answer`"),
        (f"{__name__}.not_a_number", "returned nan"),
        (f"{__name__}.missing_column", f"raised KeyError('score') at {__file__}:"),
        ("builtins.len", "raised TypeError"),
    ],
)
def test_a_reward_that_cannot_score_a_row_names_the_row(tmp_path, capsys, reward, message):
    (tmp_path / "prompts.jsonl").write_text("".join(f'{{"prompt": "Count to {n}."}}\n' for n in range(8)))
    with pytest.raises(SystemExit):
        train(
            tmp_path / "run",
            f"data.train='{tmp_path}/prompts.jsonl'",
            "data.validation=null",
            f"ppo.reward={reward}",
            task="ppo",
        )
    printed = capsys.readouterr().err
    assert message in printed
    assert f"ppo.reward={reward}, on row " in printed
