import pickle
import sys
from collections import Counter

import pytest
import torch

from aligner_data import ConfigError, DataError, DataModule
from tests.modules import module, plain, rows_for

pytestmark = pytest.mark.slow


def tokens(*samples):
    return [{"input_ids": list(sample)} for sample in samples]


def first_batch(rows, **keys):
    sizes = {"global_batch_size": len(rows), "micro_batch_size": len(rows)}
    data = module(rows, **{**sizes, "shuffle": False, **keys})
    return next(iter(data.train_dataloader(data.initial_state())))


def only(rows, **keys):
    (micro_batch,) = first_batch(rows, **keys).micro_batches
    return plain(micro_batch)


@pytest.fixture(scope="module")
def pad():
    return module().tokenizer.pad_token_id


def test_huggingface_rows_are_padded_on_the_right_with_unshifted_labels(pad):
    assert only(tokens([1, 2, 3], [4, 5]), pad_to_multiple_of=4) == {
        "input_ids": [[1, 2, 3, pad], [4, 5, pad, pad]],
        "attention_mask": [[1, 1, 1, 0], [1, 1, 0, 0]],
        "labels": [[1, 2, 3, -100], [4, 5, -100, -100]],
        "num_items_in_batch": 3,
    }


def test_megatron_rows_are_shifted_one_by_one_and_labels_are_valid_ids(pad):
    assert only(tokens([1, 2, 3], [4, 5]), layout="megatron") == {
        "tokens": [[1, 2], [4, pad]],
        "labels": [[2, 3], [5, pad]],
        "loss_mask": [[1, 1], [1, 0]],
        "position_ids": [[0, 1], [0, 1]],
    }


def test_a_packed_sample_does_not_predict_the_next():
    assert only(tokens([1, 2, 3], [4, 5]), pack_to=8) == {
        "input_ids": [[1, 2, 3, 4, 5]],
        "labels": [[-100, 2, 3, -100, 5]],
        "position_ids": [[0, 1, 2, 0, 1]],
        "seq_idx": [[0, 0, 0, 1, 1]],
        **{"cu_seq_lens_q": [0, 3, 5], "cu_seq_lens_k": [0, 3, 5], "max_length_q": 3, "max_length_k": 3},
        **{"use_cache": False, "num_items_in_batch": 3},
    }
    assert first_batch(tokens([1, 2]), pack_to=8).micro_batches[0]["cu_seq_lens_q"].dtype == torch.int32


def test_fixed_shape_padding_stays_within_the_positions_that_a_model_has():
    micro_batch = only(tokens([1, 2, 3]), pack_to=12, pack_fixed_shape=True, max_length=4)
    assert micro_batch["position_ids"] == [[0, 1, 2, 0, 1, 2, 3, 0, 1, 2, 3, 0]]
    assert micro_batch["labels"] == [[-100, 2, 3, *[-100] * 9]]


def test_packed_sequences_are_padded_then_sliced_for_context_parallelism(pad):
    rows, options = tokens(range(10, 16), range(20, 24)), {"layout": "megatron", "cp_size": 2}
    first, second = (only(rows, pack_to=12, cp_rank=rank, **options) for rank in (0, 1))
    assert (first["tokens"], second["tokens"]) == ([[10, 11, pad, pad, 20, pad]], [[12, 13, 14, pad, 21, 22]])
    assert (second["labels"], second["loss_mask"]) == ([[13, 14, 15, pad, 22, 23]], [[1, 1, 1, 0, 1, 1]])
    parameters = first["packed_seq_params"]
    assert (parameters["cu_seqlens_q"], parameters["cu_seqlens_q_padded"]) == ([0, 8, 12], [0, 8, 12])
    assert (parameters["qkv_format"], parameters["max_seqlen_q"]) == ("thd", 8)
    assert len(first_batch(rows, pack_to=11, **options).micro_batches) == 2


def test_pack_to_below_the_longest_sample_is_refused_before_training():
    with pytest.raises(ConfigError, match=r"pack_to=4 is below the longest sample: train, record 2 takes 5 tokens"):
        module(tokens([1, 2], range(5)), global_batch_size=2, pack_to=4)
    assert only(tokens(range(5)), pack_to=4, layout="megatron")["tokens"] == [[0, 1, 2, 3]]
    with pytest.raises(ConfigError, match="Use 16"):
        module(tokens([1, 2]), global_batch_size=1, pack_to=12, pack_fixed_shape=True, pad_to_multiple_of=8)


@pytest.mark.parametrize("pack_to", [None, 8])
def test_the_length_limit_is_the_same_packed_or_not(pack_to):
    data = module(
        tokens(range(7), range(8), range(9)), global_batch_size=2, max_length=8, overlong="drop", pack_to=pack_to
    )
    assert {key: data.report()["train"][key] for key in ("rows", "kept", "dropped")} == {
        "rows": 3,
        "kept": 2,
        "dropped": {"too_long": 1},
    }


PAIRS = [
    {"prompt": "p", "chosen": "a", "rejected": "bb", "margin": 0.5},
    {"prompt": "q", "chosen": "c", "rejected": "d"},
]


def texts(rows):
    return module().tokenizer.batch_decode(rows, skip_special_tokens=True)


def test_chosen_rows_come_first_and_scores_pass_through():
    batch = first_batch(PAIRS, task="dpo")
    assert texts(batch.micro_batches[0]["input_ids"]) == ["pa", "qc", "pbb", "qd"]
    assert (batch.micro_batch_ids, batch.extras) == ([[("train", 0), ("train", 1)]], [{"margin": 0.5}, {}])


def test_a_packed_pair_is_adjacent_and_padding_belongs_to_neither_side():
    micro_batch = only(PAIRS, task="dpo", pack_to=16, pack_fixed_shape=True)
    assert (texts(micro_batch["input_ids"]), micro_batch["cu_seq_lens_q"]) == (["papbbqcqd"], [0, 3, 7, 10, 13, 16])
    assert [len(ids) for ids in first_batch(PAIRS, task="dpo", pack_to=12).micro_batch_ids] == [1, 1]


def test_prompts_are_padded_on_the_side_that_the_layout_needs(pad):
    rows, (a, b) = [{"prompt": "ab"}, {"prompt": "a"}], module().tokenizer.encode("ab")
    assert only(rows, task="ppo") == {"input_ids": [[a, b], [pad, a]], "attention_mask": [[1, 1], [0, 1]]}
    assert only(rows, task="ppo", layout="megatron") == {"tokens": [[a, b], [a, pad]], "lengths": [2, 1]}


def test_each_rank_gets_whole_groups_and_a_prompt_counts_once():
    groups = Counter()
    for rank in (0, 1):
        data = module(8, task="ppo", micro_batch_size=2, samples_per_prompt=3, rank=rank, ranks=2)
        batches = list(data.train_dataloader(data.initial_state()))
        assert data.initial_state().advance(batches[0]).consumed_samples == 4
        for batch in batches:
            assert len(batch.micro_batches[0]["input_ids"]) == 6
            assert list(Counter(zip(batch.group_ids, batch.sample_ids, strict=True)).values()) == [3, 3]
            assert batch.extras == [{"answer": str(each.row)} for each in batch.sample_ids]
            groups.update(batch.group_ids)
    assert groups == dict.fromkeys(range(8), 3)


@pytest.mark.parametrize(
    "keys", [{"micro_batch_size": 2}, {"task": "dpo", "pack_to": 999}, {"task": "ppo", "samples_per_prompt": 2}]
)
def test_batch_of_fetches_a_batch_s_rows_again(keys):
    data = module(**keys)
    batch = next(iter(data.train_dataloader(data.initial_state())))
    again = data.batch_of([list(each) for each in batch.sample_ids])
    assert (plain(again.micro_batches), again.sample_ids, again.extras) == (
        plain(batch.micro_batches),
        batch.sample_ids,
        batch.extras,
    )
    assert len(set(again.group_ids)) == 4
    for wrong, message in [(("trian", 0), "Did you mean train"), (("train", 12), "no kept row 12")]:
        with pytest.raises(DataError, match=message):
            data.batch_of([wrong])


def test_row_numbers_count_the_records_before_filtering():
    rows = tokens([1, 2], range(9), [3, 4])
    batch = first_batch(rows, max_length=8, overlong="drop", global_batch_size=2, micro_batch_size=2)
    assert batch.sample_ids == [("train", 0), ("train", 2)]


@pytest.mark.parametrize(("equal", "filler"), [(True, [None, None]), (False, [None])])
def test_a_padded_last_step_keeps_ranks_in_step_and_filler_carries_no_loss(equal, filler):
    options = {"global_batch_size": 8, "micro_batch_size": 2, "ranks": 4, "last_batch": "pad"}
    modules = [module(9, rank=rank, equal_micro_batches=equal, **options) for rank in range(4)]
    by_rank = [list(data.train_dataloader(data.initial_state())) for data in modules]
    assert [len(batches) for batches in by_rank] == [2] * 4
    assert sorted(each.row for batches in by_rank for batch in batches for each in batch.sample_ids) == list(range(9))
    empty = [batches[1] for batches in by_rank if not batches[1].sample_ids]
    assert [batch.micro_batch_ids for batch in empty] == [[filler]] * 3
    assert (empty[0].micro_batches[0]["labels"] == -100).all()
    assert empty[0].micro_batches[0]["attention_mask"].any(dim=1).all()


def test_a_torch_dataset_is_collated_as_the_user_says_and_filler_repeats_a_real_row():
    config = {"train": torch.utils.data.TensorDataset(torch.arange(100, 105)), "last_batch": "pad", "shuffle": False}
    data = DataModule.from_config(
        {**config, "global_batch_size": 4, "micro_batch_size": 2}, collate_fn=lambda rows: [int(x) for (x,) in rows]
    )
    _, last = data.train_dataloader(data.initial_state())
    assert (last.micro_batches, last.global_loss_tokens) == ([[104, 104], [104, 104]], None)
    assert last.micro_batch_ids == [[("train", 4), None], [None, None]]


def test_to_moves_every_tensor_of_a_copy():
    batch = first_batch(tokens([1, 2, 3]), layout="megatron", pack_to=8)
    moved = batch.to("meta").micro_batches[0]
    assert moved["tokens"].is_meta
    assert moved["packed_seq_params"].cu_seqlens_q_padded.is_meta
    assert not batch.micro_batches[0]["tokens"].is_meta


def test_a_spawned_worker_gets_the_cache_s_path_and_not_its_contents():
    data = module(rows_for("sft", 400))
    loader = data.train_dataloader(data.initial_state())
    sent = pickle.dumps(loader.dataset)
    plan = pickle.loads(pickle.dumps(next(iter(loader.batch_sampler))))
    assert len(sent) < 2000
    assert plain(pickle.loads(sent).__getitems__(plan)) == plain(next(iter(loader)))


@pytest.mark.slow  # it imports megatron-core
def test_megatron_s_four_offsets_are_one_object_after_a_move_and_a_worker():
    batch = first_batch(tokens([1, 2, 3], [4, 5]), layout="megatron", pack_to=8, pack_fixed_shape=True, num_workers=1)
    for each in (batch, batch.to("meta")):
        fields = vars(each.micro_batches[0]["packed_seq_params"])
        assert len({id(fields[f"cu_seqlens_{name}"]) for name in ("q", "kv", "q_padded", "kv_padded")}) == 1
        assert fields.get("total_tokens", 8) == 8
    assert batch.micro_batches[0]["packed_seq_params"].cu_seqlens_q.tolist() == [0, 2, 8]


def test_without_megatron_core_only_its_packed_layout_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron.core.packed_seq_params", None)
    assert only(tokens([1, 2]), layout="megatron")["labels"] == [[2]]
    with pytest.raises(ConfigError, match=r"needs megatron-core.*pip install megatron-core"):
        module(layout="megatron", pack_to=99)


def test_seq_idx_numbers_the_padding_too():
    micro_batch = first_batch(tokens([1, 2], [3, 4, 5]), pack_to=8, pack_fixed_shape=True).micro_batches[0]
    assert (micro_batch["seq_idx"].tolist(), micro_batch["seq_idx"].dtype) == ([[0, 0, 1, 1, 1, 2, 2, 2]], torch.int32)


def test_under_context_parallelism_a_hugging_face_model_gets_positions_and_shifted_labels():
    padded, packed = (only(tokens([1, 2, 3], [4, 5]), cp_size=2, pack_to=size) for size in (None, 8))
    assert (padded["position_ids"], padded["shift_labels"]) == ([[0, 1, 2]] * 2, [[2, 3, -100], [5, -100, -100]])
    assert packed["shift_labels"] == [[2, 3, -100, 5, -100]]


def test_micro_batches_come_in_the_multiple_that_a_pipeline_needs():
    rows = tokens(*([number] * 4 for number in range(5)))
    for multiple, count in {1: 3, 2: 4, 8: 8}.items():
        batch = first_batch(rows, pack_to=8, micro_batches_multiple_of=multiple)
        assert (len(batch.micro_batches), sorted(row for _, row in batch.sample_ids)) == (count, [0, 1, 2, 3, 4])
    with pytest.raises(ConfigError, match="micro_batches_multiple_of applies to packed batches"):
        module(micro_batches_multiple_of=2)


@pytest.mark.parametrize(("key", "off"), [("labels", -100), ("loss_mask", 0)])
def test_the_filler_of_a_torch_dataset_carries_no_loss_in_training_or_validation(key, off):
    items = [{key: torch.tensor([row + 1])} for row in range(5)]
    data = module(train={"dataset": items}, validation={"dataset": items}, micro_batch_size=2, last_batch="pad")
    state = data.initial_state()
    for loader in (data.train_dataloader(state), *data.validation_dataloaders(state).values()):
        values = [value for batch in loader for each in batch.micro_batches for value in each[key][:, 0].tolist()]
        assert sorted(values) == [off, off, off, 1, 2, 3, 4, 5]
