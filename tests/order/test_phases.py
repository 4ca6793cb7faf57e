import json
import pickle
import random
from itertools import islice

import pytest

from aligner_data import ResumeError
from aligner_data.order.stored import read_state
from aligner_data.order.timeline import Timeline
from tests.order import model
from tests.order.model import counts_of, index_of, naive_steps, run, state_of

SIZES = {"a": 7, "b": 11, "c": 5, "never": 9}
PHASES = [(0, {"a": 3, "b": 1}), (22, {"b": 1, "c": 1}), (61, {"a": 1, "b": 2, "c": 4})]
RAMP = ((0, 2), (9, 3), (40, 5))
LAST_BATCH = pytest.mark.parametrize("last_batch", ["drop", "pad", "carry"])
STEPS = 24


def stored(state):
    return read_state(json.loads(json.dumps(state.to_dict())))


def resumed(state, current):
    return stored(model.resumed(stored(state), current))


def random_phases(rng, starts):
    return [(start, {name: rng.randint(1, 3) for name in rng.sample("abc", rng.randint(1, 3))}) for start in starts]


def random_run(seed, last_batch):
    """The first is three phases and a ramp. Others have phases that repeat, or that lie within one step."""
    if not seed:
        return PHASES, {"batch_sizes": RAMP, "last_batch": last_batch, "samples_per_epoch": 23}
    rng = random.Random(seed)
    phases = random_phases(rng, [0, *sorted(rng.sample(range(1, 45), rng.randint(1, 5)))])
    ramp = [(start, rng.randint(1, 6)) for start in (0, *sorted(rng.sample(range(1, 45), 2)))]
    shortest = 6 if last_batch == "drop" else 2
    return phases, {"batch_sizes": ramp, "last_batch": last_batch, "samples_per_epoch": rng.randint(shortest, 20)}


@pytest.mark.slow
@LAST_BATCH
@pytest.mark.parametrize("seed", range(8))
def test_steps_skips_resumes_and_searches_agree_with_a_naive_model(seed, last_batch):
    phases, keys = random_run(seed, last_batch)
    first = state_of(SIZES, phases, **keys)
    epochs, expected, counts = zip(*islice(naive_steps(SIZES, phases, **keys), STEPS), strict=True)
    steps, states = run(first, SIZES, STEPS)
    assert steps == list(expected)
    for step, state in enumerate(states[:-1]):
        assert (state.epoch, counts_of(state)) == (epochs[step], counts[step])
        assert state == Timeline(first).skip(step) == Timeline(first).at_consumed(state.consumed_samples)
        assert resumed(state, first) == state
        assert run(stored(state), SIZES, 1)[0] == [steps[step]]
    for name in Timeline(first).drawn_sources:
        for index in (0, 4):
            holding = [number for number, step in enumerate(steps, 1) for each in step if each == (name, index)]
            assert Timeline(first).steps_holding(name, index, STEPS) == holding
            assert Timeline(states[9]).steps_holding(name, index, 20) == [each for each in holding if 9 < each <= 20]


def test_an_epoch_is_all_samples_of_the_sources_that_any_phase_draws():
    timeline = Timeline(state_of(SIZES, PHASES))
    assert (timeline.drawn_sources, timeline.schedule.samples_per_epoch) == (["a", "b", "c"], 23)
    assert timeline.phases[1] == (22, {"a": 0, "b": 0.5, "c": 0.5, "never": 0})


def test_a_phase_with_the_weights_of_the_one_before_changes_nothing():
    sizes, weights = {"a": 7, "b": 11}, {"a": 7, "b": 11}
    assert run(state_of(sizes, [(0, weights), (5, weights)]), sizes, 12)[0] == run(state_of(sizes), sizes, 12)[0]


def test_a_far_phase_is_reached_without_walking_there():
    far = 4 * 10**15
    timeline = Timeline(state_of(SIZES, [(0, {"a": 1}), (far, {"b": 1}), (2 * far, {"a": 1})], last_batch="carry"))
    state = stored(timeline.skip(far // 2))
    assert counts_of(state) == {"a": far, "b": far, "c": 0, "never": 0}
    assert run(state, SIZES, 1)[0] == [[("a", index_of("a", 7, far + draw)) for draw in range(4)]]


@pytest.mark.parametrize(
    "phases, message",
    [
        (PHASES[:2], "weight_schedule changed, first at 61"),
        ([*PHASES[:2], (60, PHASES[2][1])], "weight_schedule changed, first at 60"),
        ([PHASES[0], (22, {"b": 1, "c": 2}), PHASES[2]], "weight_schedule changed, first at 22"),
        ([(0, {"a": 1, "b": 1}), *PHASES[1:]], "weight of source a changed from 0.75 to 0.5"),
        (PHASES[:1], "source c was removed"),
    ],
)
def test_an_edit_of_the_schedule_is_refused_unless_changes_are_accepted(phases, message):
    with pytest.raises(ResumeError, match=f"{message}.*on_change=continue"):
        model.resumed(Timeline(state_of(SIZES, PHASES)).skip(20), state_of(SIZES, phases), "error")


@LAST_BATCH
@pytest.mark.slow
def test_an_edit_of_phases_that_have_not_begun_gives_the_run_that_always_had_them(last_batch):
    keys = {"batch_sizes": RAMP, "last_batch": last_batch, "samples_per_epoch": 23}
    _, states = run(state_of(SIZES, PHASES, **keys), SIZES, 20)
    for step, state in enumerate(states[1:], 1):
        begun = [phase for phase in PHASES if phase[0] <= states[step - 1].consumed_samples]
        for later in ([], [(state.consumed_samples, {"never": 1, "a": 1})], [(state.consumed_samples + 7, {"c": 1})]):
            edited = state_of(SIZES, begun + later, **keys)
            steps, unbroken = run(edited, SIZES, step + 6)
            found, after = run(resumed(state, edited), SIZES, 6)
            assert found == steps[step:]
            assert after[-1].epoch == unbroken[-1].epoch


@LAST_BATCH
@pytest.mark.slow
def test_no_edit_changes_past_counts_and_every_source_goes_on_from_its_own(last_batch):
    rng = random.Random(last_batch)
    for _ in range(15):
        state = state_of(SIZES, PHASES, last_batch=last_batch, samples_per_epoch=20)
        counts = dict.fromkeys(SIZES, 0)
        for _ in range(4):
            phases = random_phases(rng, [0, *sorted(rng.sample(range(1, 90), 2))])
            current = state_of(SIZES, phases, last_batch=last_batch, samples_per_epoch=20)
            before, state = state, resumed(state, current)
            assert (counts_of(state), state.epoch) == (counts, before.epoch)
            assert Timeline(state).steps_left_in_epoch == Timeline(before).steps_left_in_epoch
            steps, states = run(state, SIZES, rng.randint(0, 7))
            for step, at in zip(steps, states, strict=False):
                in_force = [by_name for start, by_name in phases if start <= at.consumed_samples][-1]
                for name, index in step:
                    assert name in in_force
                    assert index == index_of(name, SIZES[name], counts[name])
                    counts[name] += 1
            state = states[-1]


def test_draws_that_a_larger_batch_passes_over_belong_to_the_phase_of_the_step_before():
    phases, keys = [(0, {"a": 1}), (12, {"b": 1})], {"samples_per_epoch": 18}
    state = Timeline(state_of(SIZES, phases, **keys)).skip(3)
    state = resumed(state, state_of(SIZES, phases, batch_sizes=((0, 8),), **keys))
    assert (state.epoch, counts_of(state)) == (1, {"a": 18, "b": 0, "c": 0, "never": 0})


def test_a_source_that_is_edited_between_its_phases_starts_again_and_the_others_go_on():
    state = Timeline(state_of(SIZES, PHASES, last_batch="carry")).skip(8)
    steps, _ = run(state, SIZES, 5)
    sizes = {**SIZES, "a": 8}
    state = resumed(state, state_of(sizes, PHASES, last_batch="carry"))
    assert counts_of(state) == {"a": 0, "b": 10, "c": 4, "never": 0}
    assert run(state, sizes, 5)[0] == steps


def test_a_state_with_phases_can_be_pickled_and_hashed():
    state = resumed(Timeline(state_of(SIZES, PHASES)).skip(7), state_of(SIZES, PHASES[:2]))
    copied = pickle.loads(pickle.dumps(state))
    assert {state: "found"}[copied] == "found"
    assert run(copied, SIZES, 5) == run(state, SIZES, 5)
