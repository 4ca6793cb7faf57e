import pytest
import torch

from aligner_data import ConfigError, DataError
from tests.modules import check_resume_at_every_step, module, plain

ROWS = [{"input_ids": [1, 2, 3], "label": [0.5, -100]}, {"input_ids": [4, 5], "label": [None, 2]}]
SCORES = {"scores": [[0.5, 0], [0, 2]], "score_mask": [[True, False], [False, True]]}


def only(rows=ROWS, size=2, **keys):
    sizes = {"global_batch_size": size, "micro_batch_size": size}
    data = module(rows, task="regression", shuffle=False, last_batch="pad", **sizes, **keys)
    (batch,) = data.train_dataloader(data.initial_state())
    assert batch.global_loss_tokens == 0
    return batch.micro_batches[0]


def test_both_layouts_have_whole_sequences_and_masked_scores_and_no_labels():
    pad = module().tokenizer.pad_token_id
    ids = [[1, 2, 3], [4, 5, pad]]
    assert plain(only()) == {"input_ids": ids, "attention_mask": [[1, 1, 1], [1, 1, 0]], **SCORES}
    assert plain(only(layout="megatron")) == {
        "tokens": ids,
        "position_ids": [[0, 1, 2]] * 2,
        "lengths": [3, 2],
        **SCORES,
    }
    assert (only()["scores"].dtype, only()["score_mask"].dtype) == (torch.float32, torch.bool)


def test_a_pack_has_a_row_of_scores_for_each_sequence():
    packed = plain(only(pack_to=5))
    assert (packed["input_ids"], packed["cu_seq_lens_q"], packed["scores"]) == (
        [[1, 2, 3, 4, 5]],
        [0, 3, 5],
        SCORES["scores"],
    )


def test_a_number_is_one_score_and_filler_has_none():
    micro_batch = plain(only([{"text": "a", "label": 3}]))
    assert (micro_batch["scores"], micro_batch["score_mask"]) == ([[3], [0]], [[True], [False]])


def test_rows_with_unequal_numbers_of_scores_are_refused_across_sources_too():
    odd = {"input_ids": [6, 7], "label": [1, 2, 3]}
    with pytest.raises(DataError, match="train, record 3 has 3 scores, but train, record 1 has 2"):
        module([*ROWS, odd], task="regression")
    with pytest.raises(DataError, match="validation, record 1 has 3 scores"):
        module(ROWS, task="regression", validation=[odd])


def test_only_sft_can_split_a_row():
    with pytest.raises(ConfigError, match="overlong=split applies to task=sft only"):
        module(task="regression", overlong="split")


def test_it_resumes_at_every_step():
    check_resume_at_every_step(lambda: module(14, task="regression", validation=3, last_batch="pad"), 7)


def test_a_cut_text_that_keeps_its_score_is_counted():
    with pytest.warns(UserWarning, match="keeps the score of the whole"):
        data = module(ROWS * 2, task="regression", max_length=2, overlong="truncate")
    assert list(data.report()["train"]["notes"].values()) == [2]
