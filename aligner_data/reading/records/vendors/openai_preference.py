"""OpenAI's rows for preference fine-tuning: a chat request as `input`, and two outputs."""

from aligner_data.reading.records.values import as_object, by_lower_case_keys
from aligner_data.reading.records.vendors.interface import Fields, VendorSchema, holds_a_list

_OUTPUTS = ("preferred_output", "non_preferred_output")


def _read(row: Fields) -> Fields:
    given = row["input"]
    request = {"messages": given} if holds_a_list(given) else by_lower_case_keys(as_object(given, '"input"'))
    chosen, rejected = (row[column] for column in _OUTPUTS)
    return {
        "prompt": request.get("messages", []),
        "tools": request.get("tools"),
        "chosen": chosen,
        "rejected": rejected,
    }


SCHEMA = VendorSchema(
    name="openai_preference",
    columns=("input", *_OUTPUTS),
    takes=("pair", "prompt"),
    choosable=("reply",),
    answers=_OUTPUTS,
    fits=lambda row: all(column in row for column in ("input", *_OUTPUTS)),
    read=_read,
)
