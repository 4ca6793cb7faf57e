"""An RL loop that fetches prompts until it has enough useful groups, and loses none at a checkpoint.

A group whose generations all get the same reward teaches nothing, so it is passed over (dynamic sampling).
One update thus takes a varying number of Batches, and the loop counts its updates itself. Rollouts run ahead
of training, so at a checkpoint some prompts are fetched but not yet used: the data state is past them, and
the checkpoint holds their ids for `batch_of`. This example runs on one rank; with more, each saves its own ids.
"""

import json
import random
from collections import deque
from dataclasses import dataclass
from typing import Any

from aligner_data import Batch, DataModule, SampleId

GENERATIONS = 4
GROUPS_PER_UPDATE = 6
GROUPS_IN_FLIGHT = 5
CONFIG = {
    "task": "ppo",
    "train": "builtin:ppo",
    "tokenizer": "builtin",
    "global_batch_size": 4,
    "micro_batch_size": 2,
    "samples_per_prompt": GENERATIONS,
}


@dataclass
class Group:
    """A prompt that was handed to the rollout workers, and the rewards that they send back."""

    sample_id: SampleId
    part: int  # which sample of its row it is, if a transform makes several
    rewards: list[float]


def roll_out(batch: Batch) -> list[Group]:
    """Stands in for generation: a policy that misses a sum by up to 2, and a reward of 1 for the right answer."""
    groups = []
    for first in range(0, len(batch.sample_ids), GENERATIONS):  # a group's generations are adjacent
        sample_id, answer = batch.sample_ids[first], int(batch.extras[first]["answer"])
        policy = random.Random(sample_id.row)
        guesses = [answer + policy.randint(-2, 2) for _ in range(GENERATIONS)]
        groups.append(Group(sample_id, batch.sample_parts[first], [float(guess == answer) for guess in guesses]))
    return groups


def train(checkpoint: dict[str, Any] | None, updates: int) -> tuple[list[list[SampleId]], list[SampleId], str]:
    """Make `updates` updates. Returns each one's prompts, the prompts passed over, and a checkpoint."""
    data = DataModule.from_config(CONFIG)
    state = data.restore(checkpoint["data"]) if checkpoint else data.initial_state()
    in_flight: deque[Group] = deque()
    if checkpoint:
        ids, parts = zip(*(saved for saved in checkpoint["in_flight"] for _ in range(GENERATIONS)), strict=True)
        in_flight.extend(roll_out(data.batch_of(ids, parts=parts)))

    trained, passed_over = [], []
    for _ in range(updates):
        useful: list[SampleId] = []
        while len(useful) < GROUPS_PER_UPDATE:
            while len(in_flight) <= GROUPS_IN_FLIGHT:
                batch = next(iter(data.train_dataloader(state)))  # cheap: a loader keeps no cursor
                state = state.advance(batch)
                in_flight.extend(roll_out(batch))
            group = in_flight.popleft()
            (useful if len(set(group.rewards)) > 1 else passed_over).append(group.sample_id)
        trained.append(useful)  # The policy's update goes here.
    saved = {"data": state.to_dict(), "in_flight": [(group.sample_id, group.part) for group in in_flight]}
    return trained, passed_over, json.dumps(saved)


def main() -> None:
    """Compare 10 updates in one go with 4 and then 6, and account for every prompt that was fetched."""
    unbroken, _, _ = train(None, updates=10)
    first, first_passed_over, saved = train(None, updates=4)
    checkpoint = json.loads(saved)
    later, later_passed_over, saved = train(checkpoint, updates=6)
    final = json.loads(saved)

    accounted_for = {sample_id for update in first + later for sample_id in update}
    accounted_for |= {*first_passed_over, *later_passed_over, *(SampleId(*each) for each, _ in final["in_flight"])}
    fetched = DataModule.from_config(CONFIG).restore(final["data"]).consumed_samples
    if first + later != unbroken or len(accounted_for) != fetched:
        raise SystemExit("The resumed run lost or repeated a prompt.")
    print(f"{len(checkpoint['in_flight'])} groups were in flight at the checkpoint, and the 10 updates are unchanged.")
    print(f"All {fetched} fetched prompts were trained on, passed over, or are still in flight.")


if __name__ == "__main__":
    main()
