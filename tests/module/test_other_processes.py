"""A module that is sent to another process, and batches that come back from workers."""

import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from aligner_data import Cursor, DataModule
from tests.modules import module, plain, rows_for, write_rows


@pytest.mark.slow
def test_a_module_and_its_loaders_are_pickled_without_tokens_or_indices(tmp_path):
    def sent(count):
        path = write_rows(tmp_path / f"{count}.jsonl", rows_for("sft", count))
        data = module(train=path, validation=0.1, deduplicate="row", transform=lambda row: row)
        state = data.skip(data.initial_state(), 2)
        things = [data.train_dataloader(state), data.validation_dataloaders(state)["validation"]]
        copies = pickle.loads(pickle.dumps(things))
        assert [plain(next(iter(each))) for each in copies] == [plain(next(iter(each))) for each in things]
        assert data.tokenizer.eos_token == pickle.loads(pickle.dumps(data)).tokenizer.eos_token
        return len(pickle.dumps([data, *things]))

    assert sent(4000) < sent(40) + 200


@pytest.mark.slow
def test_a_module_its_loader_and_a_cursor_go_on_in_a_spawned_process():
    data = module(30, validation=0.2, transform=lambda row: row)
    state = data.skip(data.initial_state(), 2)
    expected = plain(list(data.train_dataloader(state)))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        assert other.submit(DataModule.restore, data, state.to_dict()).result() == state
        for thing in (data.train_dataloader(state), Cursor(data, state)):
            assert plain(other.submit(list, thing).result()) == expected


def test_a_worker_gives_a_dataset_s_tensors_back_as_they_were():
    def collate(items):
        ids = torch.stack(items)
        return {"ids": ids, "same": ids, "low": ids.bfloat16(), "turned": ids.T, "one": ids.sum(), "none": ids[:0]}

    def batches(workers):
        config = {"train": {"dataset": torch.arange(24).view(8, 3)}, "global_batch_size": 4, "micro_batch_size": 2}
        data = DataModule.from_config({**config, "num_workers": workers}, collate_fn=collate)
        return list(data.train_dataloader(data.initial_state()))

    direct, sent = batches(0), batches(1)
    assert plain(sent) == plain(direct)
    micro_batch = sent[0].micro_batches[0]
    assert (micro_batch["low"].dtype, micro_batch["same"] is micro_batch["ids"]) == (torch.bfloat16, True)


FEW_FILES = """
import resource, sys
from pathlib import Path
from tests.modules import module, plain, rows_for, write_rows

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
sources = {f"s{n}": write_rows(Path(sys.argv[1], f"{n}.jsonl"), rows_for("sft", 2, n)) for n in range(200)}
direct, sent = (module(blend=sources, global_batch_size=256, num_workers=workers) for workers in (0, 2))
batches = list(sent.train_dataloader(sent.initial_state()))
assert [len(batch.micro_batches) for batch in batches] == [256] * 2
assert plain(batches) == plain(list(direct.train_dataloader(direct.initial_state())))
"""


@pytest.mark.slow
def test_200_sources_and_256_micro_batches_a_step_need_few_open_files(tmp_path):
    command = [sys.executable, "-c", FEW_FILES, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
