"""The benchmarks' files: real chats, none repeated."""

import json
import random

from aligner_data.reading.records.example import Chat
from aligner_data.reading.records.source import Source
from aligner_data.tasks import TASKS
from tests.real_data import FOLDER

# Each with the task that it is read for. A pair gives its chosen side.
DEFAULT_FILES = [
    (FOLDER / "lf_kto_en_demo.json", "sft"),
    (FOLDER / "lf_dpo_en_demo.json", "dpo"),
    (FOLDER / "lf_alpaca_en_demo.json", "sft"),
    (FOLDER / "gsm8k_test.jsonl", "sft"),
    (FOLDER / "fastchat_dummy_conversation.json", "sft"),
]
DEFAULT_TOOL_FILE = FOLDER / "lf_glaive_toolcall_en_demo.json"


def _chats_in(path, task):
    source = Source(name="chats", path=str(path))
    sides = (source.examples(record, TASKS[task].needs)[0].sides[0] for record in source.read())
    return [side for side in sides if isinstance(side, Chat)]


def distinct_chats(files):
    """The files' conversations as lists of messages, shuffled."""
    chats = {}
    for path, task in files:
        for chat in _chats_in(path, task):
            messages = [{"role": each["role"], "content": each["content"]} for each in chat.messages]
            chats[json.dumps(messages)] = messages
    return random.Random(0).sample(list(chats.values()), len(chats))


def tool_chats(path):
    """A file's conversations as rows with `messages` and, where there are any, `tools`."""
    return [
        {"messages": chat.messages} | ({"tools": chat.tools} if chat.tools else {}) for chat in _chats_in(path, "sft")
    ]


def write_numbered(path, rows, count):
    """The rows over and over. After the first time, a row's number ends its first user turn, so that none repeats."""
    with path.open("w") as file:
        for number in range(count):
            row = rows[number % len(rows)]
            if number >= len(rows):
                messages = list(row["messages"])
                first = [message["role"] for message in messages].index("user")
                messages[first] = {"role": "user", "content": f"{messages[first]['content']} (Question {number})"}
                row = row | {"messages": messages}
            file.write(json.dumps(row) + "\n")
    return path


def write_chats(path, chats, rows=None):
    """The chats as they are or, to get `rows` distinct rows, each followed by the turns of another."""
    with path.open("w") as file:
        for row in range(rows or len(chats)):
            lap, number = divmod(row, len(chats))
            later = chats[(number + lap + 1) % len(chats)] if rows else []
            messages = chats[number] + [message for message in later if message["role"] != "system"]
            file.write(json.dumps({"messages": messages}) + "\n")
    return path
