import random

import pytest

from aligner_data import ConfigError
from aligner_data.order.schedule import Progress, StepSchedule


def step_by_step(schedule, steps):
    step = consumed = epoch = offset = 0
    total = schedule.samples_per_epoch
    while step <= steps:
        size = [size for start, size in schedule.batch_sizes if start <= consumed][-1]
        if schedule.last_batch == "carry":
            epoch, offset = epoch + offset // total, offset % total
        elif offset + (size if schedule.last_batch == "drop" else 1) > total:
            epoch, offset = epoch + 1, 0
        yield Progress(step, consumed, epoch, offset)
        taken = min(size, total - offset) if schedule.last_batch == "pad" else size
        step, consumed, offset = step + 1, consumed + taken, offset + taken


@pytest.mark.slow
@pytest.mark.parametrize("last_batch", ["drop", "pad", "carry"])
def test_jumps_land_where_single_steps_do(last_batch):
    rng = random.Random(last_batch)
    for _ in range(150):
        total = rng.randint(1, 30)
        starts = [0, *sorted(rng.sample(range(1, 120), rng.randint(0, 4)))]
        schedule = StepSchedule(
            tuple((start, rng.randint(1, total if last_batch == "drop" else 40)) for start in starts), last_batch, total
        )
        places = list(step_by_step(schedule, 50))
        for place in places:
            earlier = places[rng.randint(0, place.step)]
            assert schedule.after(earlier, place.step - earlier.step) == place
            assert schedule.after_one(place) == schedule.after(place, 1)
            assert schedule.at_consumed(place.consumed_samples) == place
            assert schedule.start_of_epoch(places[0], place.epoch) == next(
                at for at in places if at.epoch >= place.epoch
            )
        unreached = set(range(places[-1].consumed_samples)) - {place.consumed_samples for place in places}
        for consumed in sorted(unreached)[::17]:
            with pytest.raises(ConfigError, match="no run gets there"):
                schedule.at_consumed(consumed)
