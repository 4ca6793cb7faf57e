"""MT-Bench's questions: `turns` are what a user asks, one after another. Only the first can be a prompt."""

from aligner_data.errors import BadRow, show
from aligner_data.reading.records.values import as_list
from aligner_data.reading.records.vendors.interface import Fields, VendorSchema, holds_a_list


def _read(row: Fields) -> Fields:
    turns = as_list(row["turns"], '"turns"')
    if not turns or not isinstance(turns[0], str) or not turns[0].strip():
        raise BadRow(f'"turns" is {show(turns)}, but must be a list of questions.')
    return {"messages": [{"role": "user", "content": turns[0]}]}


def _fits(row: Fields) -> bool:
    """A list of objects under this name is a conversation, which `data.columns.messages` can name."""
    turns = row.get("turns", "")
    if not holds_a_list(turns) or not len(turns):
        return False
    return turns.lstrip("[ \n").startswith('"') if isinstance(turns, str) else isinstance(turns[0], str)


SCHEMA = VendorSchema(
    name="mt_bench", columns=("turns",), takes=("prompt",), answers=("turns",), fits=_fits, read=_read
)
