"""Says why no schema fits a file, and gives the fix that is most likely to work."""

import re
from collections.abc import Mapping
from typing import Any

from aligner_data.errors import setting
from aligner_data.reading.records.keys import ROLES, speaker_of
from aligner_data.reading.records.labels import as_judgement
from aligner_data.reading.records.lookup import folded, key_for, printable
from aligner_data.reading.records.schemas.columns import ColumnFinder, listed
from aligner_data.reading.records.schemas.vendors import VENDOR_SCHEMAS
from aligner_data.reading.records.values import by_lower_case_keys, holds_a_list

_METADATA = re.compile(r"(.*_)?(u?u?id|idx|index|source|split|dataset|category|lang|language|url|date|license)")
_MESSAGES = re.compile(r"""\W*(.{0,200}?["'])?(role|from|content|value)["']\s*:""", re.DOTALL | re.IGNORECASE)
_OWN_TURNS = '[{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]'


def why_nothing_fits(row: Mapping[str, Any], finder: ColumnFinder) -> str:
    """The problem and its fix, in sentences. `row` is the file's first usable record."""
    needs = "; ".join(" and ".join(finder.required_fields(name)) for name in finder.candidates)
    target = f"data.schema={finder.chosen}" if finder.chosen else f"data.task={finder.needs.task}"
    one_of = "" if len(finder.candidates) == 1 else " one of"
    fix = (not finder.chosen and _another_task(row, finder)) or _column_map(row, finder) or _transform(row, finder)
    return f"the columns {listed(row)} do not fit {target}, which needs{one_of}: {needs}. {fix}"


def why_no_label(row: Mapping[str, Any], finder: ColumnFinder) -> str:
    """The problem and its fix, for a task that needs a label and a file that has none."""
    fix = "For pairs, set data.task=dpo." if finder.is_pair(row) else "Name its column with data.columns.label=COLUMN."
    holds = "a number or a list of numbers" if finder.needs.label == "scores" else "true or false"
    return f"data.task={finder.needs.task} needs a label that is {holds}, but the columns are {listed(row)}. {fix}"


def _another_task(row: Mapping[str, Any], finder: ColumnFinder) -> str:
    takes, fields = finder.needs.takes, by_lower_case_keys(row)
    vendor = next((each for each in VENDOR_SCHEMAS.values() if each.fits(fields)), None)
    if finder.is_pair(row) or (vendor and "pair" in vendor.takes):
        chosen_side = f", or data.schema={vendor.name if vendor else 'preference'} to train on the chosen side"
        return "" if takes == "pair" else f"Set data.task=dpo{chosen_side if finder.needs.imitates else ''}."
    if vendor and takes not in vendor.takes and not finder.needs.label:
        task = "sft" if "reply" in vendor.takes else "ppo"
        return f"These rows have the schema {vendor.name}, which data.task={task} reads."
    if speaker_of(fields) in ROLES:
        return (
            "Each row is one message. Gather each conversation's rows into one row of messages first, since a "
            "data.transform sees one row at a time."
        )
    if takes != "pair":
        return ""
    label = next((row[key] for name in ("label", "kto_tag", "preference") if (key := key_for(name, row))), None)
    has_reply = any(finder.find(field, row) for field in ("completion", "messages", "conversations"))
    if has_reply and as_judgement(label) is not None:
        return "Each row has one reply and a true or false label, which data.task=kto reads."
    if label is not None and (has_reply or "text" in fields):
        return "Each row has one text and its scores, which data.task=regression reads."
    if [key for key in fields if not _METADATA.fullmatch(key)] == ["text"]:
        return (
            "If each two lines are a chosen and a rejected text, as in NeMo-Aligner's reward-model files, set "
            "`format: line_pairs` in the source."
        )
    return ""


def _column_map(row: Mapping[str, Any], finder: ColumnFinder) -> str:
    """The overrides to set, or nothing if the record's columns do not hold what they would have to."""
    schema, needs = finder.chosen or finder.needs.nearest, finder.needs
    fields = finder.required_fields(schema)
    missing = [field for field in fields if not finder.find(field, row)]
    taken = {column.key for field in (*fields, "label") for column in finder.find(field, row)}
    free = [key for key in row if key not in taken and not _METADATA.fullmatch(folded(key))]
    chats = [key for key in free if _holds_messages(row[key])]
    if not finder.chosen and "messages" in needs.detected and len(chats) == 1 and missing == fields:
        return f"If {printable(chats[0])} holds the conversation, set {setting('data.columns.messages', chats[0])}."
    texts = [key for key in free if isinstance(row[key], (str, int)) and not isinstance(row[key], bool)]
    only_prompts = " For prompts alone, set data.task=ppo." if needs.imitates and missing == ["completion"] else ""
    if not (finder.chosen or only_prompts) and len({*chats, *texts}) < len(missing):
        return ""
    if schema == "preference" and len({*chats, *texts}) > len(missing) and not finder.find("prompt", row):
        missing.insert(0, "prompt")
    overrides = " ".join(f"data.columns.{field}=COLUMN" for field in missing or ["NAME"])
    return f"Name your columns, as in {overrides}, or reshape the records with data.transform.{only_prompts}"


def _holds_messages(value: Any) -> bool:
    if not holds_a_list(value) or not len(value):
        return False
    if isinstance(value, str):
        return _MESSAGES.match(value) is not None
    return isinstance(value[0], Mapping) and not by_lower_case_keys(value[0]).keys().isdisjoint(("role", "from"))


def _transform(row: Mapping[str, Any], finder: ColumnFinder) -> str:
    takes = finder.needs.takes
    if takes == "pair":
        record = '{"prompt": [{"role": "user", "content": ...}], "chosen": ..., "rejected": ...}'
    elif takes == "prompt":
        record = '{"messages": [{"role": "user", "content": ...}]}'
    else:
        record = f'{{"messages": {_OWN_TURNS}' + (', "label": ...}' if finder.needs.label else "}")
    fix = (
        "Reshape the records with data.transform. For example, set data.transform=my_data.convert, and write in "
        f"my_data.py: def convert(row): return {record}"
    )
    if any(isinstance(value, Mapping) for value in row.values()):
        fix += ". A text inside an object can also be named by a dotted name, such as a.b.0, in data.columns"
    elif "text" in finder.needs.detected and any(isinstance(value, str) for value in row.values()):
        fix += ". If one column holds a whole text, name it with data.columns.text=COLUMN instead"
    return f"{fix}."
