"""Short ways for the tests to read rows through a `Source`."""

import csv
import io
import json
from collections import Counter

from aligner_data.compat.rows import Version1Source
from aligner_data.errors import BadRow
from aligner_data.reading.records.rules import ModelFormat
from aligner_data.reading.records.source import Source
from aligner_data.reading.records.unread.verdicts import refusal
from aligner_data.tasks import TASKS

CHAT_MODEL = ModelFormat(is_chat_model=True, control_tokens=("<bos>",))
BASE_MODEL = ModelFormat(has_template=False)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def saved(path, content, **options):
    """A source of one file with exactly these bytes."""
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Source(name="train", path=str(path), **options)


def values(source):
    return [record.value for record in source.read()]


def examples(source, task="sft"):
    """Each row's example, or its `BadRow`."""
    results = []
    for record in source.read():
        try:
            results.append(source.examples(record, TASKS[task].needs)[0])
        except BadRow as error:
            results.append(error)
    return results


def source_of(rows, model=None, **options):
    source = (Version1Source if options.get("rules_version") == 1 else Source)(name="train", records=rows, **options)
    source.model = model or source.model
    return source


def example_of(row, task="sft", **options):
    return parts_of(row, task, **options)[0]


def side_of(row, task="sft", **options):
    (side,) = example_of(row, task, **options).sides
    return side


def parts_of(row, task="sft", **options):
    """The examples of a source of one row."""
    source = source_of([row], **options)
    return source.examples(next(source.read()), TASKS[task].needs)


def refusal_of(rows, task="sft", **options):
    """Why the votes of these rows stop a run, or None."""
    source, votes = source_of(rows, **options), Counter()
    for example in examples(source, task):
        votes.update(example.votes)
    return refusal(votes, source.ignore)


def saved_as_csv(path, rows, **options):
    """A source of the rows as a spreadsheet holds them: lists and objects as JSON, and no value as an empty cell."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list({key: None for row in rows for key in row}))
    writer.writeheader()
    for row in rows:
        writer.writerow({key: json.dumps(each) if isinstance(each, list | dict) else each for key, each in row.items()})
    return saved(path, "\ufeff" + text.getvalue(), **options)
