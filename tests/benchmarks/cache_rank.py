"""One rank of a preparation under torchrun. It writes down its CPU time, less its imports and set-up."""

import os
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer

from aligner_data.cache.building import Recipe
from aligner_data.cache.lookup import open_source
from aligner_data.cache.processes import collecting_rarely
from aligner_data.cache.transform_inputs import WatchedTransform
from aligner_data.encoding.encoder import Encoder
from aligner_data.reading.records.source import Source
from aligner_data.tasks import TASKS
from tests.real_data import SMOLLM


def warm_preparer(sample):
    """A function that prepares a path, with an encoder that the file `sample` has already set up."""
    task = TASKS["sft"]
    encoder = Encoder(rules=task.encoding, tokenizer=AutoTokenizer.from_pretrained(SMOLLM), max_length=32768)
    encoder.expect(2**30)
    options = {"task": task, "lengths": encoder.lengths, "encoding": {}, "fast": True, "skip_bad_rows": False}

    def prepare(path, cache, processes=1):
        own = {"source": Source(name="train", path=str(path)), "cache_dir": Path(cache), "processes": processes}
        own["transform"] = WatchedTransform(None, Path(cache))
        with collecting_rarely():
            return open_source(Recipe(encoder=lambda _: encoder, labels={}, **own, **options))

    with tempfile.TemporaryDirectory() as cache:
        prepare(sample, cache)
    return prepare


def main(sample, path, folder):
    prepare, rank = warm_preparer(sample), os.environ["RANK"]
    (folder / f"ready-{rank}").touch()
    while len(list(folder.glob("ready-*"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.2)
    start = time.process_time()
    source = prepare(path, folder / "cache")
    (folder / f"result-{rank}").write_text(f"{time.process_time() - start} {source.key}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
