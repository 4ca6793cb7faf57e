"""The vendors' rows that have columns of their own, and the usual fields that each stands for."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from aligner_data.errors import BadRow, show
from aligner_data.reading.records.keys import ROLES, speaker_of
from aligner_data.reading.records.values import (
    Fields,
    as_fields,
    as_list,
    by_lower_case_keys,
    holds_a_list,
    holds_objects,
)

_OUTPUTS = ("preferred_output", "non_preferred_output")
_GYM_REQUEST = "responses_create_params"
_GEMINI_SYSTEM = ("systeminstruction", "system_instruction")
_SWIFT_REJECTED = ("rejected_messages", "rejected_response")


class VendorSchema(NamedTuple):
    """A shape of row. `read` and `fits` take a row as `columns_of` gives it."""

    name: str  # its value of `data.schema`
    read: Callable[[Fields], Fields]
    fits: Callable[[Fields], bool]
    columns: tuple[str, ...]
    takes: tuple[str, ...]  # the values of `Needs.takes` for which it is detected
    answers: tuple[str, ...] = ()  # the columns that stay among the extras when a task takes the prompt alone
    can_be_imitated: bool = False  # under a task that imitates, if `data.schema` names it
    gives_way_to: tuple[str, ...] = ()  # the usual schemas over which it does not win where a row fits both
    is_unmistakable: bool = False  # no metadata looks like its columns, so a row that it cannot read is bad


def columns_of(row: Mapping[str, Any]) -> Fields:
    """A row as a vendor's schema takes it. An empty string is left out too, as a table's way to have no value."""
    return {key: value for key, value in by_lower_case_keys(row).items() if not isinstance(value, str) or value}


def _openai_preference(row: Fields) -> Fields:
    request = {"messages": row["input"]} if holds_a_list(row["input"]) else as_fields(row["input"], '"input"')
    sides = {"chosen": row["preferred_output"], "rejected": row["non_preferred_output"]}
    return {"prompt": request.get("messages", []), "tools": request.get("tools"), **sides}


def _openai_responses(request: Fields) -> Fields:
    given = request.get("input", [])
    if isinstance(given, str) and not holds_objects(given):
        given = [{"role": "user", "content": given}]
    fields = {"prompt": given, "completion": request["output"]} if "output" in request else {"messages": given}
    return {"system": request.get("instructions"), "tools": request.get("tools"), **fields}


def _gemini(row: Fields) -> Fields:
    fields = {"messages": row["contents"]}
    for system in (row[column] for column in _GEMINI_SYSTEM if column in row):
        is_text = isinstance(system, str) and not system.lstrip().startswith("{")
        fields["system"] = system if is_text else as_fields(system, "systemInstruction").get("parts")
    return fields


def _nemo_rl(row: Fields) -> Fields:
    """The lowest `rank` is the best. `all_rejected` has each completion that is worse than it."""
    entries = as_list(row["completions"], '"completions"')
    completions = [as_fields(entry, "a ranked completion") for entry in entries]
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


def _ms_swift(row: Fields) -> Fields:
    """`messages` is the chosen side, and `rejected_response` replaces all after its last user turn."""
    entries = as_list(row["messages"], '"messages"')
    if "rejected_messages" in row:
        return {"chosen": entries, "rejected": as_list(row["rejected_messages"], "rejected_messages")}
    roles = [ROLES.get(speaker_of(as_fields(entry, "a message"))) for entry in entries]
    if "user" not in roles[:-1] or roles[-1] == "user":
        raise BadRow('"messages" must hold a user turn and then the chosen reply, to go with "rejected_response".')
    end = len(roles) - roles[::-1].index("user")
    return {"prompt": entries[:end], "chosen": entries[end:], "rejected": row["rejected_response"]}


def _is_ms_swift(row: Fields) -> bool:
    has_chosen = "chosen" in row or "chosen_response" in row
    return "messages" in row and any(column in row for column in _SWIFT_REJECTED) and not has_chosen


def _xlam(row: Fields) -> Fields:
    reply = {"role": "assistant", "content": "", "tool_calls": as_list(row["answers"], '"answers"')}
    return {"prompt": [{"role": "user", "content": row["query"]}], "completion": [reply], "tools": row["tools"]}


def _mt_bench(row: Fields) -> Fields:
    """`turns` are what a user asks, one after another. Only the first can be a prompt."""
    turns = as_list(row["turns"], '"turns"')
    if not turns or not isinstance(turns[0], str) or not turns[0].strip():
        raise BadRow(f'"turns" is {show(turns)}, but must be a list of questions.')
    return {"messages": [{"role": "user", "content": turns[0]}]}


def _is_mt_bench(row: Fields) -> bool:
    """A list of objects under this name is a conversation, which `data.columns.messages` can name."""
    if not holds_a_list(turns := row.get("turns", "")) or not len(turns):
        return False
    return turns.lstrip("[ \n").startswith('"') if isinstance(turns, str) else isinstance(turns[0], str)


# The first that fits is used.
_SCHEMAS = (
    VendorSchema(
        "openai_preference",
        _openai_preference,
        lambda row: row.keys() >= {"input", *_OUTPUTS},
        columns=("input", *_OUTPUTS),
        takes=("pair", "prompt"),
        answers=_OUTPUTS,
        can_be_imitated=True,
    ),
    VendorSchema(
        "nemo_gym",
        lambda row: _openai_responses(as_fields(row[_GYM_REQUEST], f'"{_GYM_REQUEST}"')),
        lambda row: _GYM_REQUEST in row,
        columns=(_GYM_REQUEST,),
        takes=("prompt",),
        can_be_imitated=True,
        is_unmistakable=True,
    ),
    VendorSchema(
        "openai_responses",
        _openai_responses,
        lambda row: holds_objects(row.get("input")) or row.keys() >= {"input", "instructions"},
        columns=("input", "instructions", "output", "tools"),
        takes=("reply", "prompt"),
        answers=("output",),
        gives_way_to=("alpaca", "messages", "sharegpt", "text"),
    ),
    VendorSchema(
        "gemini",
        _gemini,
        lambda row: holds_objects(row.get("contents")),
        columns=("contents", *_GEMINI_SYSTEM),
        takes=("reply", "prompt"),
    ),
    VendorSchema(
        "nemo_rl",
        _nemo_rl,
        lambda row: "context" in row and holds_objects(row.get("completions")),
        columns=("context", "completions"),
        takes=("pair", "prompt"),
        answers=("completions",),
        can_be_imitated=True,
    ),
    VendorSchema("ms_swift", _ms_swift, _is_ms_swift, columns=("messages", *_SWIFT_REJECTED), takes=("pair",)),
    VendorSchema(
        "xlam",
        _xlam,
        lambda row: "query" in row and "tools" in row and holds_a_list(row.get("answers")),
        columns=("query", "answers", "tools"),
        takes=("reply", "prompt"),
        answers=("answers",),
    ),
    VendorSchema("mt_bench", _mt_bench, _is_mt_bench, columns=("turns",), takes=("prompt",), answers=("turns",)),
)
VENDOR_SCHEMAS = {schema.name: schema for schema in _SCHEMAS}
