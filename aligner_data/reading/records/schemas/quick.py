"""The quick path for the most common row: a list of messages, with perhaps tools and metadata beside it."""

from typing import Any

from aligner_data.reading.files.limits import MAX_RECORD_BYTES, check_row
from aligner_data.reading.records.chat.common import ROLES, common_messages, common_tools
from aligner_data.reading.records.chat.mistakes import has_unclosed_think, mistakes_in
from aligner_data.reading.records.example import Chat, Example
from aligner_data.reading.records.schemas.columns import Binding

# JSON writes an ASCII character in at most six bytes, and a message's keys and role in fewer than 60.
_SURELY_SMALL = MAX_RECORD_BYTES // 12
_CHARACTERS_OF_KEYS = 10


def quick_example(row: dict[str, Any], binding: Binding) -> Example | None:
    """What `check_row` and then `RowReader.example` give for a record, or None if it is not of a common shape.

    Args:
        row: The record, not yet checked.
        binding: Its binding, which has a `plain_chat_key`.

    Raises:
        BadRow: The record breaks a limit that all records have.
    """
    entries = row[binding.plain_chat_key]
    if type(entries) is not list or not entries:
        return None
    if len(row) == 1:
        # Nothing but roles and texts: one pass reads them, and shows that they are within the limits.
        messages, size = [], _CHARACTERS_OF_KEYS * len(entries)
        for entry in entries:
            if type(entry) is not dict or len(entry) != 2:
                break
            role, content = entry.get("role"), entry.get("content")
            if type(content) is not str or type(role) is not str or (role := ROLES.get(role, "tool")) == "tool":
                break
            messages.append({"role": role, "content": content})
            size += len(content) if content.isascii() else MAX_RECORD_BYTES  # other text may not be Unicode
        else:
            if size > _SURELY_SMALL:
                check_row(row)
            chat = Chat(messages)
            return Example(
                (chat,), {}, mistakes_in(chat) if has_unclosed_think(messages[-1]["content"]) else (), {}, ()
            )
    check_row(row)
    tools = row[binding.optional[0][1]] if binding.optional else None
    if tools is not None and (type(tools) is not list or (tools := common_tools(tools)) is None):
        return None
    if not (common := common_messages(entries)):
        return None
    chat = Chat(common, tools or None)
    return Example(
        (chat,), {key: row[key] for key in binding.extra_keys}, mistakes_in(chat), {}, binding.unused_columns
    )
