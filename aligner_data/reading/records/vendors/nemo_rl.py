"""NeMo RL's preference rows: a `context`, and `completions` of which the lowest `rank` is the best."""

from aligner_data.errors import BadRow, show
from aligner_data.reading.records.values import as_list, as_object, by_lower_case_keys
from aligner_data.reading.records.vendors.interface import Fields, VendorSchema, holds_objects


def _read(row: Fields) -> Fields:
    entries = as_list(row["completions"], '"completions"')
    completions = [by_lower_case_keys(as_object(entry, "a ranked completion")) for entry in entries]
    if len(completions) < 2 or not all("completion" in each for each in completions):
        raise BadRow(f'"completions" is {show(entries)}, but must hold at least two of {{"rank", "completion"}}.')
    best, worst = min(completions, key=_rank), max(completions, key=_rank)
    if best is worst:
        raise BadRow("all completions have the same rank, so none is preferred.")
    worse = [each["completion"] for each in sorted(completions, key=_rank) if _rank(each) != _rank(best)]
    pair = {"prompt": row["context"], "chosen": best["completion"], "rejected": worst["completion"]}
    return pair | {"all_rejected": worse}


def _rank(completion: Fields) -> float:
    try:
        return float(completion["rank"])
    except (KeyError, TypeError, ValueError, OverflowError):
        raise BadRow(f"a completion has the rank {show(completion.get('rank'))}, but must have a number.") from None


SCHEMA = VendorSchema(
    name="nemo_rl",
    columns=("context", "completions"),
    takes=("pair", "prompt"),
    choosable=("reply",),
    answers=("completions",),
    fits=lambda row: "context" in row and holds_objects(row.get("completions")),
    read=_read,
)
