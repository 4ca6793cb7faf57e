"""What an expert would write in place of this package: as fast as we could make it, and with no checks at all."""

import json
import os
import re
import tempfile
from itertools import islice, pairwise
from pathlib import Path

import fastokens
import jinja2
import numpy as np
import orjson
import torch
from torch.utils.data import DataLoader
from transformers.utils.chat_template_utils import render_jinja_template

from tests.benchmarks.meter import fastest
from tests.benchmarks.ours import MAX_LENGTH, smollm

_ROWS_AT_A_TIME = 256


def bare_jinja(template):
    """Renders outside the sandbox, with a NUL for each generation marker. Every second piece carries loss."""
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = json.JSONEncoder(ensure_ascii=False).encode
    render = environment.from_string(
        re.sub(r"\{%(-?) *(?:end)?generation *(-?)%\}", r"{{\1 '\0' \2}}", template)
    ).render
    return lambda row: render(row).split("\0")


def transformers_jinja(template):
    """Renders with the function behind `apply_chat_template`, which gives the spans of the generation markers."""

    def pieces(row):
        (text,), (spans,) = render_jinja_template(
            [row["messages"]], tools=row.get("tools"), chat_template=template, return_assistant_tokens_mask=True
        )
        edges = [0, *(edge for span in spans for edge in span), len(text)]
        return [text[start:end] for start, end in pairwise(edges)]

    return pieces


def write_tokens(path, folder, tokenizer, pieces_of):
    """The loop by hand. Tokenizing the pieces one by one needs no offsets, but can split a token at a piece's edge."""
    os.environ["FASTOKENS_BPE_THREADS"] = "1"  # more threads cost more CPU time
    encode = fastokens.Tokenizer.from_json_str(tokenizer.backend_tokenizer.to_str()).encode_batch_flat
    lengths = []
    with path.open("rb") as lines, (folder / "ids").open("wb") as ids, (folder / "mask").open("wb") as mask:
        while rows := [pieces_of(orjson.loads(line)) for line in islice(lines, _ROWS_AT_A_TIME)]:
            tokens, offsets = encode([piece for pieces in rows for piece in pieces])
            offsets = np.frombuffer(offsets, np.int64)
            is_target = np.array([number & 1 for pieces in rows for number in range(len(pieces))], bool)
            ids.write(tokens)
            mask.write(np.repeat(is_target, np.diff(offsets)))
            lengths.append(np.diff(offsets[np.cumsum([0, *map(len, rows)])]))
    np.save(folder / "offsets.npy", np.cumsum([0, *np.concatenate(lengths)]))


def prepare(cost, path, template, renderer=bare_jinja):
    tokenizer = smollm()
    with tempfile.TemporaryDirectory() as folder:
        with cost.counting():
            write_tokens(path, Path(folder), tokenizer, renderer(template))
        cost.output = Path(folder, "ids").stat().st_size // 4


def padded_batches(_cost, path, template):
    """The loader by hand: a plain DataLoader whose collate copies slices of two memory maps into three arrays."""
    tokenizer = smollm()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tokens(path, folder, tokenizer, bare_jinja(template))
        # Slicing an np.memmap is several times slower than slicing a plain array over the same pages.
        ids, mask = (
            np.asarray(np.memmap(folder / "ids", np.int32, "r")),
            np.asarray(np.memmap(folder / "mask", bool, "r")),
        )
        offsets = np.load(folder / "offsets.npy").tolist()

        def collate(rows):
            shape = len(rows), max(offsets[row + 1] - offsets[row] for row in rows)
            input_ids = np.full(shape, tokenizer.pad_token_id, np.int64)
            attention_mask, is_target = np.zeros(shape, np.int64), np.zeros(shape, bool)
            for place, row in enumerate(rows):
                start, end = offsets[row], offsets[row + 1]
                input_ids[place, : end - start] = ids[start:end]
                is_target[place, : end - start] = mask[start:end]
                attention_mask[place, : end - start] = 1
            arrays = {
                "input_ids": input_ids,
                "attention_mask": attention_mask,
                "labels": np.where(is_target, input_ids, -100),
            }
            return {key: torch.from_numpy(array) for key, array in arrays.items()}

        loader = DataLoader(range(len(offsets) - 1), 32, shuffle=True, collate_fn=collate)
        cost = fastest(lambda: sum(1 for _ in loader), 20)
        cost.output = sum(int(batch["attention_mask"].sum()) for batch in loader)
        return cost


def apply_chat_template(cost, path, template):
    """The shortest way to ids and masks, which stores nothing."""
    tokenizer = smollm()
    options = {"chat_template": template, "return_dict": True, "return_assistant_tokens_mask": True}
    tokenizer.model_max_length = MAX_LENGTH  # or it warns of long chats
    with cost.counting(), path.open("rb") as lines:
        rows = [
            tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), **options)
            for row in map(orjson.loads, lines)
        ]
    cost.output = sum(len(row["input_ids"]) for row in rows)


def ids_alone(cost, path, make_tokenizer, max_length=MAX_LENGTH):
    """`apply_chat_template` with no mask, for a template that has no generation markers."""
    encode = make_tokenizer().apply_chat_template
    with cost.counting(), path.open("rb") as lines:
        rows = (encode(orjson.loads(line)["messages"], truncation=True, max_length=max_length) for line in lines)
        cost.output = sum(len(row["input_ids"]) for row in rows)
