"""Salesforce's xLAM rows: a `query`, its `tools`, and `answers` that are calls. Both lists are JSON in a string."""

from aligner_data.reading.records.values import as_list
from aligner_data.reading.records.vendors.interface import Fields, VendorSchema, holds_a_list


def _read(row: Fields) -> Fields:
    reply = {"role": "assistant", "content": "", "tool_calls": as_list(row["answers"], '"answers"')}
    return {"prompt": [{"role": "user", "content": row["query"]}], "completion": [reply], "tools": row["tools"]}


SCHEMA = VendorSchema(
    name="xlam",
    columns=("query", "answers", "tools"),
    takes=("reply", "prompt"),
    answers=("answers",),
    fits=lambda row: "query" in row and "tools" in row and holds_a_list(row.get("answers")),
    read=_read,
)
