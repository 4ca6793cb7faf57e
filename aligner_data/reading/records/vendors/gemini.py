"""Google's Gemini API, with `contents` that are made of `parts`. It takes keys in camel case and in snake case."""

from collections.abc import Mapping
from typing import Any

from aligner_data.reading.records.chat.flags import flags_of
from aligner_data.reading.records.chat.tools import as_json_text
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.values import as_list, as_object, by_lower_case_keys
from aligner_data.reading.records.vendors.anthropic import messages_of_blocks
from aligner_data.reading.records.vendors.interface import Fields, VendorSchema, holds_objects, without

_SYSTEM_COLUMNS = ("systeminstruction", "system_instruction")
_TYPES = ("STRING", "NUMBER", "INTEGER", "BOOLEAN", "ARRAY", "OBJECT", "NULL")


def messages(fields: Fields, where: str, found: Findings) -> list[Fields] | None:
    """A `Content`, as the usual messages. One without a role is the user's."""
    if "parts" not in fields or not fields.keys().isdisjoint(("content", "value", "tool_calls", "function_call")):
        return None
    parts = [fields["parts"]] if isinstance(fields["parts"], str) else as_list(fields["parts"], f"the parts of {where}")
    blocks = [_block(part, f"a part of {where}") for part in parts]
    speaker = {} if "from" in fields else {"role": "user"}
    return messages_of_blocks(speaker | without(fields, "parts"), blocks, found)


def tools(tool: Fields) -> list[Any] | None:
    """The functions that a `Tool` declares."""
    declarations = tool.get("functiondeclarations", tool.get("function_declarations"))
    if declarations is None:
        return None
    functions = []
    for entry in as_list(declarations, "functionDeclarations"):
        declared = _in_one_case(entry, "a function declaration")
        function: Fields = {key: declared[key] for key in ("name", "description") if key in declared}
        if (schema := declared.get("parameters", declared.get("parametersjsonschema"))) is not None:
            function["parameters"] = _as_json_schema(schema)
        functions.append(function)
    return functions


def _in_one_case(value: Any, what: str) -> Fields:
    return {key.replace("_", ""): item for key, item in by_lower_case_keys(as_object(value, what)).items()}


def _block(value: Any, what: str) -> Fields:
    """The part as Anthropic's API writes it."""
    if isinstance(value, str):
        return {"type": "text", "text": value}
    part, keys = _in_one_case(value, what), by_lower_case_keys(as_object(value, what))
    if "functioncall" in part:
        call = _in_one_case(part["functioncall"], f"the functionCall in {what}")
        use = {"type": "tool_use", "id": call.get("id"), "name": call.get("name"), "input": call.get("args", {})}
        return use | flags_of(keys)
    if "functionresponse" in part:
        result = _in_one_case(part["functionresponse"], f"the functionResponse in {what}")
        response = result.get("response", "")
        content = response if isinstance(response, str) else as_json_text(response, what)
        return {
            "type": "tool_result",
            "tool_use_id": result.get("id", ""),
            "name": result.get("name", ""),
            "content": content,
        } | flags_of(keys)
    if "text" in part:
        others = without(keys, "thought", "thoughtsignature", "thought_signature")
        return others | {"type": "thinking" if part.get("thought") is True else "text"}
    for key in {"inlinedata", "filedata"} & part.keys():
        blob = _in_one_case(part[key], f"the data in {what}")
        medium = str(blob.get("mimetype")).partition("/")[0]
        return blob | {"type": medium if medium in ("image", "audio", "video") else key}
    return {"type": next(iter(part), "empty")}


def _as_json_schema(schema: Any) -> Any:
    """Gemini writes types in capitals, which templates that look at a type do not know."""
    if isinstance(schema, list):
        return [_as_json_schema(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: item.lower() if key == "type" and isinstance(item, str) and item in _TYPES else _as_json_schema(item)
        for key, item in schema.items()
    }


def _read(row: Fields) -> Fields:
    fields = {"messages": row["contents"]}
    for system in (row[column] for column in _SYSTEM_COLUMNS if column in row):
        is_text = isinstance(system, str) and not system.lstrip().startswith("{")
        fields["system"] = system if is_text else _in_one_case(system, "systemInstruction").get("parts")
    return fields


SCHEMA = VendorSchema(
    name="gemini",
    columns=("contents", *_SYSTEM_COLUMNS),
    takes=("reply", "prompt"),
    fits=lambda row: holds_objects(row.get("contents")),
    read=_read,
)
