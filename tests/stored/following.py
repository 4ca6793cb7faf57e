"""What a run goes on with, in the form that the fixtures hold it. It uses public names alone."""

import hashlib
import json
import re
import shutil
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from aligner_data import AlignerDataError, DataModule

FOLDER = Path(__file__).parents[1] / "fixtures" / "release-5f4dcc5"
TRL_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
_COMPARED = ("input_ids", "labels", "tokens", "loss_mask", "chosen", "rejected", "chosen_labels", "rejected_labels")


def stored(name):
    return json.loads((FOLDER / name).read_text())


def unpack(name, folder):
    """Put the data files into `folder`, and beside them the checkpoints of the archive `name`."""
    shutil.copytree(FOLDER / "data", folder, dirs_exist_ok=True)
    shutil.unpack_archive(FOLDER / f"{name}.tar.gz", folder, filter="data")
    for history in folder.rglob("history.json"):
        history.write_text(history.read_text().replace("$FOLDER", str(folder)))


def opened(config, *, may_be_refused=False):
    """The data of an unchanged config. If a new run on it is refused, the message must give the way out."""
    try:
        return DataModule.from_config(config)
    except AlignerDataError as error:
        if not (may_be_refused and re.search(r"rules_version=1", str(error))):
            raise
    return DataModule.from_config({**config, "rules_version": 1})


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def samples_of(data, batch):
    """The ids of a step's samples, and a digest of their tokens and masks."""
    ids = [[*each, part] for each, part in zip(batch.global_sample_ids, batch.global_sample_parts, strict=True)]
    alone = [data.batch_of([each[:2]], parts=each[2:]).micro_batches[0] for each in ids]
    tensors = [
        [each[key].tolist() for key in _COMPARED if key in each] if isinstance(each, dict) else each.tolist()
        for each in alone
    ]
    return {"ids": " ".join(f"{source}:{row}.{part}" for source, row, part in ids), "tokens": digest(tensors)}


def batches_from(data, state):
    while True:
        for batch in data.train_dataloader(state):
            state = state.advance(batch)
            yield batch


def what_follows(data, state, steps):
    loaders = data.validation_dataloaders(state)
    return {
        "steps": [samples_of(data, batch) for batch in islice(batches_from(data, state), steps)],
        "validation": {name: [samples_of(data, batch) for batch in loader] for name, loader in loaders.items()},
        "total_steps": data.total_steps(state.epoch + 2, state),
    }


def config_of_rows(case, folder):
    """Write a case's rows into `folder`. Its template, if it has one, is one of TRL's."""
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in case["rows"]))
    config = {**case["config"], "train": str(path)}
    if "chat_template" in config:
        config["chat_template"] = str(TRL_TEMPLATES / config["chat_template"])
    return config
