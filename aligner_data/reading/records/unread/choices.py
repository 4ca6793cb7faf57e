"""Writes the transform that a refusal prints for choices that the prompt lacks."""

from collections.abc import Mapping
from typing import Any

from aligner_data.reading.records.keys import ROLES, speaker_of
from aligner_data.reading.records.schemas.binding import Binding
from aligner_data.reading.records.values import parsed

_IMPORTS = {"parse(row[": "from ast import literal_eval as parse\n", "loads(row[": "from json import loads\n"}


def transform(columns: list[str], statements: str) -> str:
    """The whole file. It leaves alone a row that fills none of the columns."""
    imports = "".join(line for use, line in _IMPORTS.items() if use in statements)
    lines = [f"columns = {columns!r}", "if all(row.get(key) in (None, '') for key in columns):", "    return row"]
    body = "".join(f"    {line}\n" for line in (*lines, *statements.split("\t"), "return row"))
    return f"{imports}def with_choices(row):\n{body}"


def value_of(key: str, row: Mapping[str, Any]) -> str:
    """An expression for the column's list or object, which a cell may spell out as JSON or as Python."""
    if parsed(value := row[key]) is value:
        return f"row[{key!r}]"
    return f"loads(row[{key!r}])" if value.lstrip("[{ \n").startswith('"') else f"parse(row[{key!r}])"


def into_the_prompt(choices: str, row: Mapping[str, Any], binding: Binding) -> str:
    """Statements, with tabs between them, that add the choices to the last question wherever the row has it."""
    lines = f"f'\\n{{chr(65 + n)}}. {{each}}' for n, each in enumerate({choices}) if each not in (None, '')"
    statements = [f"text = ''.join({lines})"]
    for field, column in binding.required.items():
        key = str(column.key)
        messages = value if isinstance(value := parsed(row[column.key]), list) else []
        questions = [each for each in messages if isinstance(each, Mapping) and ROLES.get(speaker_of(each)) == "user"]
        if questions:
            role, content = ("from", "value") if "from" in questions[-1] else ("role", "content")
            turns = f"[each for each in row[{key!r}] if each[{role!r}] == {questions[-1].get(role)!r}]"
            statements += [] if messages is row[column.key] else [f"row[{key!r}] = {value_of(key, row)}"]
            statements.append(f"{turns}[-1][{content!r}] += text")
        elif field in ("prompt", "instruction", "text"):
            statements.append(f"row[{key!r}] += text")
    return "\t".join(statements)
