"""Mixes in tokens, in passes and in phases, and a source's own settings."""

from collections import Counter

import pytest
import torch

from aligner_data import ConfigError, ResumeError
from tests.modules import blend, check_resume_at_every_step, module, rows_for, saved, train


def masked(count, length, targets):
    rows = ([0] * (length + n % 5) + [1] * (targets + n % 3) for n in range(count))
    return [{"input_ids": [n % 200] * len(mask), "loss_mask": mask} for n, mask in enumerate(rows)]


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["tokens", "loss_tokens"])
def test_the_shares_measured_over_ten_epochs_are_the_weights(unit):
    rows = {"a": masked(70, 90, 3), "b": masked(50, 4, 40), "c": masked(30, 10, 10)}
    weights = {"a": 0.5, "b": 0.3, "c": 0.2}
    sources = {name: {"records": rows[name], "weight": weights[name]} for name in rows}
    data = module(blend=sources, weight_by=unit, validation=0.1, global_batch_size=16)
    measured, size = Counter(), sum if unit == "loss_tokens" else len
    for ids in train(data, data.total_steps(10))[0]:
        for name, row in ids:
            measured[name] += size(rows[name][row]["loss_mask"])
    assert {name: count / measured.total() for name, count in measured.items()} == pytest.approx(weights, abs=0.01)


def test_a_task_without_loss_tokens_refuses_to_weigh_by_them():
    with pytest.raises(ConfigError, match="weight_by=loss_tokens does not apply to task=ppo"):
        module(task="ppo", weight_by="loss_tokens")


def with_passes(**passes):
    sizes = {"a": 6, "b": 20, "c": 10}
    return {name: {"records": rows_for("sft", size, name), "passes": passes.get(name)} for name, size in sizes.items()}


def test_an_epoch_sees_each_source_as_often_as_its_passes_say():
    data = module(blend=with_passes(a=2, b=0.5))
    steps, _ = train(data, 16)
    first, second = (Counter(each for ids in epoch for each in ids) for epoch in (steps[:8], steps[8:]))
    assert data.steps_per_epoch == 8
    assert Counter((name, times) for (name, _), times in first.items()) == {("a", 2): 6, ("b", 1): 10, ("c", 1): 10}
    assert sorted(row for name, row in (first + second).elements() if name == "b") == list(range(20))


def test_passes_apply_to_one_source_and_to_a_torch_dataset():
    assert module(train={"records": rows_for("sft", 6), "passes": 2}).steps_per_epoch == 3
    assert module(train={"dataset": torch.arange(100), "max_rows": 8, "passes": 3}).steps_per_epoch == 6


@pytest.mark.parametrize(
    "keys", [{"weight_by": "tokens"}, {"weight_schedule": [[0, {"a": 1}]]}, {"samples_per_epoch": 8}]
)
def test_passes_cannot_go_with_a_key_that_decides_the_same(keys):
    with pytest.raises(ConfigError, match=rf"a\.passes cannot go with data\.{next(iter(keys))}: passes already decide"):
        module(blend=with_passes(a=2), **keys)


def test_passes_cannot_go_with_a_weight():
    sources = with_passes(a=2)
    sources["b"]["weight"] = 1
    with pytest.raises(ConfigError, match=r"a\.passes cannot go with data\.blend\.b\.weight"):
        module(blend=sources)


PHASES = {
    "blend": blend(a=(9, 1), b=(14, 0), c=(11, 0)),
    "weight_schedule": [[10, {"a": 1, "b": 1}], [41, {"b": 1, "c": 3}]],
    "batch_size_schedule": [[0, 2], [8, 4], [50, 8]],
}


def test_phases_follow_the_consumed_samples_and_no_source_starts_again():
    data = module(**PHASES, last_batch="carry")
    steps, _ = train(data, 20)
    assert [{name for ids in part for name, _ in ids} for part in (steps[:5], steps[5:13], steps[13:])] == [
        {"a"},
        {"a", "b"},
        {"b", "c"},
    ]
    for source, size in {"a": 9, "b": 14, "c": 11}.items():
        rows = [row for ids in steps for name, row in ids if name == source]
        alone = train(module(blend=blend(**{source: size}), global_batch_size=1), len(rows))[0]
        assert rows == [ids[0].row for ids in alone]
    assert train(module(**PHASES, last_batch="carry", ranks=2, rank=1), 20)[0] == steps


@pytest.mark.slow
@pytest.mark.parametrize("last_batch", ["drop", "pad", "carry"])
def test_a_run_in_phases_resumes_at_every_step(last_batch):
    check_resume_at_every_step(lambda: module(**PHASES, last_batch=last_batch, weight_by="tokens"), 18)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ([[0, {"trian": 1}]], "trian is not a source to train on. Did you mean train"),
        ([[0, {"train": 0}]], "every weight is 0"),
        ([[0, {"train": -1}]], "train=-1 is not a weight"),
        ([[8, {"train": 1}], [4, {"train": 1}]], "out of order"),
        ([[0, 1]], "is not a list of"),
        ({"train": 1}, "is not a list of"),
    ],
)
def test_a_schedule_that_cannot_work_says_why(schedule, message):
    with pytest.raises(ConfigError, match=message):
        module(weight_schedule=schedule)


TWO_TURNS = [{"messages": [{"role": role, "content": role[0]} for role in ("user", "assistant") * 2]}]
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {}}}


def test_a_source_s_own_settings_apply_to_it_alone():
    template = "{{ mark }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    template += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    own = {"train_on": "last_assistant", "chat_template_kwargs": {"mark": "B:"}, "system": "Be brief."}
    sources = {"a": {"records": TWO_TURNS}, "b": {"records": TWO_TURNS, **own}}
    data = module(blend=sources, global_batch_size=2, chat_template=template, chat_template_kwargs={"mark": "A:"})
    a, b = (data.tokenizer.decode(data.batch_of([(name, 0)]).micro_batches[0]["input_ids"][0]) for name in "ab")
    assert a.startswith("A:<|im_start|>user")
    assert b.startswith("B:<|im_start|>system\nBe brief.")
    assert [each["loss_tokens"] for each in data.report().values()] == [4, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "keys"),
    [
        *(({key: value}, {}) for key, value in {"passes": 2, "max_rows": 99, "train_on": "last_assistant"}.items()),
        *(
            ({key: value}, {})
            for key, value in {"system": "S", "tools": [TOOL], "chat_template_kwargs": {"x": 1}}.items()
        ),
        *(({}, {key: value}) for key, value in {"deduplicate": "row", "decontaminate": [{"prompt": "z"}]}.items()),
        *(({}, {key: value}) for key, value in {"weight_by": "tokens", "validation_by_source": True}.items()),
        *(({}, {key: value}) for key, value in {"match_inference": False, "keep_special_tokens": ["<|pad|>"]}.items()),
    ],
    ids=str,
)
def test_each_key_is_compared_on_resume_in_both_directions(source, keys):
    plain, changed = module(), module(train={"records": rows_for("sft", 12), **source}, **keys)
    for before, after in ((plain, changed), (changed, plain)):
        with pytest.raises(ResumeError, match="on_change=continue"):
            after.restore(saved(before.initial_state()))
