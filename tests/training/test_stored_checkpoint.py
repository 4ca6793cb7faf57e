"""A checkpoint in format 1 must resume in every later release.

`python -m tests.training.test_stored_checkpoint` stores it anew. Once it is released, store a second one instead.
"""

import gzip
import io
import json
import tempfile
from pathlib import Path

import torch

from tests.training.launching import column, newest, train

STORED = Path(__file__).parent / "fixtures" / "sft-step-2.pt.gz"


def train_on_twenty_rows(folder, max_steps):
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps({"prompt": f"{n} + 1 =", "completion": f" {n + 1}"}) + "\n" for n in range(20)))
    options = [f"data.train='{path}'", "data.global_batch_size=4", "data.validation=4"]
    return train(folder / "run", *options, f"trainer.max_steps={max_steps}")


def test_the_stored_checkpoint_resumes_with_the_pinned_samples(tmp_path):
    (tmp_path / "run" / "checkpoints").mkdir(parents=True)
    (tmp_path / "run" / "checkpoints" / "step-000000000002.pt").write_bytes(gzip.decompress(STORED.read_bytes()))
    run = train_on_twenty_rows(tmp_path, max_steps=5)
    assert column(run, "step") == [3, 4, 5]
    assert [[row for _, row in step] for step in column(run, "global_sample_ids")] == [
        [7, 16, 10, 8],
        [14, 17, 9, 2],
        [1, 12, 9, 17],
    ]
    assert {moments["step"].item() for moments in newest(run)["optimizer"]["state"].values()} == {5}


def store():
    with tempfile.TemporaryDirectory() as folder:
        saved = newest(train_on_twenty_rows(Path(folder), max_steps=2))
    # Only names and shapes matter here, and constants compress to almost nothing.
    moments = [tensor for each in saved["optimizer"]["state"].values() for tensor in each.values() if tensor.dim()]
    for tensor in [*saved["model"].values(), *moments]:
        tensor.fill_(0.01)
    buffer = io.BytesIO()
    torch.save(saved, buffer)
    STORED.write_bytes(gzip.compress(buffer.getvalue(), mtime=0))


if __name__ == "__main__":
    store()
