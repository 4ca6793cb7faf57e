"""The manual's loaders for NeMo RL, verl and torchtitan, each under a model of that framework's loop.

A model starts from a checkpoint or from nothing. It gives what each step trained on, and the checkpoint after each.
"""

import io
import re
from pathlib import Path

import pytest
import torch

from aligner_data import Cursor, DataModule, Topology

EPOCHS = 3


@pytest.fixture(scope="module")
def recipes():
    page, names = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", page.partition("## Put a Cursor into")[2], re.DOTALL)[:3]:
        exec(code, names)
    return names


def opened(topology=None, **keys):
    rows = [{"question": f"{number}+1?", "answer": str(number + 1)} for number in range(7)]
    return DataModule.from_config({"train": rows, "tokenizer": "builtin", **keys}, topology=topology or Topology())


def prompts():
    return opened(task="ppo", global_batch_size=2, micro_batch_size=2, last_batch="drop")


def stored(loader):
    torch.save(loader.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def nemo_rl(loader, checkpoint=None):
    """It counts an epoch when a loop ends, and saves inside the loop."""
    epoch, steps = 0, []
    if checkpoint:
        epoch = checkpoint["epoch"]
        loader.load_state_dict(checkpoint["loader"])
    while epoch < EPOCHS:
        for batch in loader:
            steps.append(((epoch, batch), {"epoch": epoch, "loader": stored(loader)}))
        epoch += 1
    return steps


def verl(loader, checkpoint=None):
    """It takes the epoch from the number of steps, and stops at the last step."""
    done, total, steps = 0, len(loader) * EPOCHS, []
    if checkpoint:
        done = checkpoint["steps"]
        loader.load_state_dict(checkpoint["loader"])
    for epoch in range(done // len(loader), EPOCHS):
        for batch in loader:
            done += 1
            steps.append(((epoch, batch, loader.sampler), {"steps": done, "loader": stored(loader)}))
            if done >= total:
                return steps
    return steps


def torchtitan(loader, checkpoint=None, micro_batches=2, total=6):
    """It keeps one iterator, and takes a fixed number of micro-batches for each step."""
    if checkpoint:
        loader.load_state_dict(checkpoint["loader"])
    iterator, steps = iter(loader), []
    for done in range(checkpoint["steps"] if checkpoint else 0, total):
        taken = [next(iterator) for _ in range(micro_batches)]
        listed = [(each["input"].tolist(), each["positions"].tolist(), labels.tolist()) for each, labels in taken]
        steps.append((listed, {"steps": done + 1, "loader": stored(loader)}))
    loader.close()
    return steps


def trained_with_a_resume_at_every_step(framework, make_loader):
    whole = framework(make_loader())
    for done, (_, checkpoint) in enumerate(whole, 1):
        assert framework(make_loader(), checkpoint) == whole[done:]
    return [trained for trained, _ in whole]


def test_nemo_rl_resumes_at_every_step_and_needs_finish_epoch_for_that(recipes):
    data = prompts()

    def collate(rows):
        return [(row["message_log"][0]["content"], row["length"], row["extra_env_info"]) for row in rows]

    trained = trained_with_a_resume_at_every_step(nemo_rl, lambda: recipes["NemoLoader"](data, collate))
    assert [epoch for epoch, _ in trained] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    for text, length, info in trained[0][1]:
        assert text == f"<|im_start|>user\n{int(info['ground_truth']) - 1}+1?<|im_end|>\n<|im_start|>assistant\n"
        assert length == len(data.tokenizer.encode(text))
    at_an_epochs_end = nemo_rl(Cursor(data))[2][1]
    assert len(nemo_rl(Cursor(data), at_an_epochs_end)) == 9


def test_finish_epoch_gives_no_empty_loop_to_a_cursor_that_was_saved_between_two_loops():
    data = prompts()
    cursor, resumed = Cursor(data, finish_epoch=True), Cursor(data, finish_epoch=True)
    list(cursor)
    resumed.load_state_dict(cursor.state_dict())
    assert len(list(resumed)) == 3


def test_verl_resumes_at_every_step(recipes):
    data = prompts()

    def collate(rows):
        return [(row["raw_prompt"], row["answer"], row["index"]) for row in rows]

    trained = trained_with_a_resume_at_every_step(verl, lambda: recipes["VerlLoader"](data, collate))
    assert [epoch for epoch, _, _ in trained] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    for messages, answer, _ in trained[0][1]:
        assert messages == [{"role": "user", "content": f"{int(answer) - 1}+1?"}]


def test_torchtitan_resumes_at_every_step_and_learns_each_reply_once_in_an_epoch(recipes):
    replies = []
    for rank in range(2):
        keys = {"pack_to": 64, "global_batch_tokens": 4 * 64, "pack_fixed_shape": True}
        data = opened(Topology(dp_rank=rank, dp_size=2), **keys)
        trained = trained_with_a_resume_at_every_step(torchtitan, lambda data=data: recipes["TitanLoader"](data))
        for ids, positions, labels in (each for step in trained[: data.steps_per_epoch] for each in step):
            targets = [place for place, label in enumerate(labels) if label != -100]
            assert len(ids) == len(positions) == len(labels) == 64
            assert all(labels[place] == ids[place + 1] and positions[place + 1] for place in targets)
            replies += data.tokenizer.decode([labels[place] for place in targets]).split("<|im_end|>")[:-1]
    assert sorted(replies) == list("1234567")
