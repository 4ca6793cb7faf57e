import json
import re
from contextlib import suppress
from pathlib import Path

from aligner_data.errors import BadRow, DataError
from aligner_data.reading.records.schemas.columns import SCHEMAS
from aligner_data.reading.records.schemas.vendors import VENDOR_SCHEMAS
from aligner_data.reading.records.source import Source
from aligner_data.tasks import TASKS

PAGE = Path(__file__).parents[2] / "docs" / "data-formats.md"


def test_every_example_row_of_the_manual_loads_without_a_note_and_every_schema_has_one():
    blocks = re.findall(r"^```json\n(.*?)^```$", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    shown = set()
    for text in (text for block in blocks for text in re.split(r"\n(?=\{)", block)):
        source, schemas = Source(name="manual", records=[json.loads(text)]), set()
        for task in TASKS.values():
            with suppress(BadRow, DataError):
                if not source.examples(next(source.read()), task.needs)[0].notes:
                    schemas.add(source.detected(0, task.needs)["schema"])
        assert schemas, text
        shown |= schemas
    assert shown == {*SCHEMAS, *VENDOR_SCHEMAS}
