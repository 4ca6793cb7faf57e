"""Short ways for the tests to read rows through a `Source`."""

import json

from aligner_data.errors import BadRow
from aligner_data.records.source import Source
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
            results.append(source.example(record, TASKS[task].reading))
        except BadRow as error:
            results.append(error)
    return results


def example_of(row, task="sft", **options):
    source = Source(name="train", records=[row], **options)
    return source.example(next(source.read()), TASKS[task].reading)


def side_of(row, task="sft", **options):
    (side,) = example_of(row, task, **options).sides
    return side
