"""Short ways for the tests to read rows through a `Source`."""

import csv
import io
import json

from aligner_data.errors import BadRow
from aligner_data.reading.records.notes import advice_for
from aligner_data.reading.records.source import Source
from aligner_data.tasks import TASKS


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
            results.append(source.examples(record, TASKS[task].reading)[0])
        except BadRow as error:
            results.append(error)
    return results


def example_of(row, task="sft", **options):
    source = Source(name="train", records=[row], **options)
    return source.examples(next(source.read()), TASKS[task].reading)[0]


def side_of(row, task="sft", **options):
    (side,) = example_of(row, task, **options).sides
    return side


def parts_of(row, task="sft", **options):
    """The examples of a source of one row."""
    source = Source(name="train", records=[row], **options)
    return source.examples(next(source.read()), TASKS[task].reading)


def advice_of(row, task="sft", **options):
    """Each note on the row with its advice, as a warning has them."""
    return [f"{note}. {advice_for(note)}" for note in example_of(row, task, **options).notes]


def saved_as_csv(path, rows, **options):
    """A source of the rows as a spreadsheet holds them: lists and objects as JSON, and no value as an empty cell."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list({key: None for row in rows for key in row}))
    writer.writeheader()
    for row in rows:
        writer.writerow({key: json.dumps(each) if isinstance(each, list | dict) else each for key, each in row.items()})
    return saved(path, "\ufeff" + text.getvalue(), **options)
