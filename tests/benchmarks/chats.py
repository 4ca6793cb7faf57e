"""The benchmarks' files: real chats, none repeated."""

import json
import random

from aligner_data.records.example import Chat
from aligner_data.records.source import Source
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


def distinct_chats(files):
    """The files' conversations as lists of messages, shuffled."""
    chats = {}
    for path, task in files:
        source = Source(name="chats", path=str(path))
        for record in source.read():
            if isinstance(side := source.example(record, TASKS[task].reading).sides[0], Chat):
                messages = [{"role": each["role"], "content": each["content"]} for each in side.messages]
                chats[json.dumps(messages)] = messages
    return random.Random(0).sample(list(chats.values()), len(chats))


def write_chats(path, chats, rows=None):
    """The chats as they are or, to get `rows` distinct rows, each followed by the turns of another."""
    with path.open("w") as file:
        for row in range(rows or len(chats)):
            lap, number = divmod(row, len(chats))
            later = chats[(number + lap + 1) % len(chats)] if rows else []
            messages = chats[number] + [message for message in later if message["role"] != "system"]
            file.write(json.dumps({"messages": messages}) + "\n")
    return path
