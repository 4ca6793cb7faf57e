"""Rows that give several samples."""

from itertools import islice

import pytest

from aligner_data import DataError
from tests.modules import check_resume_at_every_step, module, plain, saved, sides_of, walk

ROWS = [{"number": number} for number in range(24)]


def zero_to_three(row):
    return [{"prompt": f"q{row['number']}", "completion": "abc"[part]} for part in range(row["number"] % 4)]


def parts_module(**keys):
    return module(ROWS, transform=zero_to_three, validation=0.25, last_batch="pad", **keys)


@pytest.mark.parametrize("layout", ["huggingface", "megatron"])
def test_every_target_of_a_split_document_is_trained_exactly_once(layout):
    documents = [list(range(100)), list(range(100, 108)), list(range(110, 119))]
    keys = {"max_length": 8, "overlong": "split", "last_batch": "pad", "layout": layout}
    data, targets = module([{"input_ids": ids} for ids in documents], **keys), []
    for batch in data.train_dataloader(data.initial_state()):
        for each in batch.micro_batches:
            labels = each["labels"][each["loss_mask"] > 0] if layout == "megatron" else each["labels"][0, 1:]
            targets += labels[labels >= 0].tolist()
    assert sorted(targets) == [id for ids in documents for id in ids[1:]]
    assert [data.report()["train"][key] for key in ("kept", "samples", "loss_tokens")] == [3, 18, len(targets)]


def test_an_epoch_counts_samples_and_the_hold_out_counts_rows():
    data = parts_module()
    report, (trained, held) = data.report()["train"], sides_of(data)
    assert (report["kept"], report["samples"], report["dropped"], report["held_out"]) == (
        18,
        36,
        {"transform": 6},
        len(held),
    )
    assert not trained & held
    for ids, loader in (
        (trained, data.train_dataloader),
        (held, lambda s: data.validation_dataloaders(s)["validation"]),
    ):
        batches = list(loader(data.initial_state()))
        seen = [each for b in batches for each in zip(b.global_sample_ids, b.global_sample_parts, strict=True)]
        assert sorted(seen) == sorted((each, part) for each in ids for part in range(each.row % 4))


@pytest.mark.slow
def test_such_a_run_resumes_at_every_step_and_on_other_ranks():
    check_resume_at_every_step(parts_module, 10)
    data = parts_module()
    unbroken = list(islice(walk(data, data.initial_state()), 12))
    others = [parts_module(rank=rank, ranks=2) for rank in (0, 1)]
    resumed = zip(*(walk(each, each.restore(saved(unbroken[2][1]))) for each in others), strict=True)
    for (expected, _), ranks in zip(unbroken[3:], resumed, strict=False):
        found = [each for batch, _ in ranks for each in zip(batch.sample_ids, batch.sample_parts, strict=True)]
        assert sorted(found) == sorted(zip(expected.global_sample_ids, expected.global_sample_parts, strict=True))


def test_batch_of_takes_the_parts_back_and_will_not_guess_one():
    data = parts_module()
    batch = next(iter(data.train_dataloader(data.initial_state())))
    again = data.batch_of(batch.sample_ids, parts=batch.sample_parts)
    assert (plain(again.micro_batches), again.sample_parts) == (plain(batch.micro_batches), batch.sample_parts)
    assert data.batch_of([("train", 1)]).sample_parts == [0]
    for parts, message in [
        (None, "has 3 samples.*parts="),
        ([3], "no kept part 3"),
        ([0, 1], "1 sample_ids but 2 parts"),
    ]:
        with pytest.raises(DataError, match=message):
            data.batch_of([("train", 3)], parts=parts)


def test_a_dropped_part_keeps_its_number():
    keys = {"transform": lambda row: [{"text": text} for text in row["texts"]], "max_length": 4, "global_batch_size": 2}
    data = module([{"texts": ["a", "too long", "c"]}], overlong="drop", **keys)
    (batch,) = data.train_dataloader(data.initial_state())
    assert (sorted(batch.sample_parts), data.report()["train"]["dropped_parts"]) == ([0, 2], {"too_long": 1})
