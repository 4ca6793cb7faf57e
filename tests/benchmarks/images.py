"""Preparing rows with images, against decoding and processing each image to learn its length."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
from transformers import AutoProcessor

from aligner_data import DataModule
from tests.benchmarks.bench import same_work

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SIZES = 100
_PEER_ROWS = slice(0, _SIZES, 3)  # It remembers nothing, so a sample of the sizes gives its cost for each file.


def write_photos(folder, count):
    """Distinct JPEG files of 1 to 2 megapixels in a hundred sizes, and a chat about each."""
    folder.mkdir()
    random, rows = np.random.default_rng(0), []
    for kind in range(_SIZES):
        pixels, ratio = 1e6 * (1.01 + 0.0098 * kind), (4 / 3, 3 / 4, 16 / 9, 1)[kind % 4]
        size = round((pixels * ratio) ** 0.5), round((pixels / ratio) ** 0.5)
        coarse = random.integers(0, 256, (size[1] // 16, size[0] // 16, 3), np.uint8)
        PIL.Image.fromarray(coarse).resize(size).save(folder / f"{kind}.jpg", quality=80)
    for number in range(count):
        if number >= _SIZES:  # A comment makes the bytes differ, and spares encoding each.
            data, comment = (folder / f"{number % _SIZES}.jpg").read_bytes(), b"\xff\xfe\x00\x0a%08d" % number
            (folder / f"{number}.jpg").write_bytes(data[:2] + comment + data[2:])
        question = [{"type": "image", "image": str(folder / f"{number}.jpg")}, {"type": "text", "text": "Describe it."}]
        answer = [{"type": "text", "text": f"Picture {number} shows blurred patches of many colours."}]
        rows.append({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]})
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def prepare(cost, path, processor):
    with tempfile.TemporaryDirectory() as cache:
        with cost.counting():
            config = {"train": str(path), "processor": processor, "cache_dir": cache, "prepare_processes": 1}
            data = DataModule.from_config(config)
        size = sum(each.stat().st_size for each in Path(cache).rglob("*") if each.is_file())
        batches = [data.batch_of([("train", row)]) for row in range(_SIZES)[_PEER_ROWS][:4]]
        lengths = [batch.micro_batches[0]["input_ids"].shape[1] for batch in batches]
        cost.output = lengths, size, data.report()["train"]["tokens"]


def process_each(cost, rows, processor):
    with cost.counting():
        cost.output = [len(processor.apply_chat_template(row["messages"], tokenize=True)[0]) for row in rows]


def images(bench):
    """Preparing 10,000 JPEG files for SmolVLM, against its processor on each, which is timed on 34 of them."""
    processor, folder = AutoProcessor.from_pretrained(SMOLVLM), bench.folder / "photos"
    rows = write_photos(folder, max(bench.scaled(10_000), _SIZES))
    our, peer = bench.compare(
        repeats=1,
        ours=(prepare, folder / "chats.jsonl", processor),
        processor=(process_each, rows[_PEER_ROWS], processor),
    )
    shutil.rmtree(folder)  # 3 GB
    lengths, cache_bytes, tokens = our.output
    same_work(lengths == peer.output[:4], "the lengths differ")
    ratio = peer.cpu / len(peer.output) * len(rows) / our.cpu
    bench.result("Preparing images, against processing each", ratio, at_least=5)
    # An id and its mask take 5 bytes, and the smallest image has 3 million.
    bench.result("The cache's bytes for each token", cache_bytes / tokens, at_most=8, unit="")


BENCHMARKS = [images]
