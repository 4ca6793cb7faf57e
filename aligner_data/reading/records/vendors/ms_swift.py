"""ms-swift's pairs: `messages` is the chosen side, and `rejected_response` replaces all after its last user turn."""

from aligner_data.errors import BadRow
from aligner_data.reading.records.chat.keys import ROLES
from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.values import as_list, as_object, by_lower_case_keys
from aligner_data.reading.records.vendors.interface import Fields, VendorSchema

_REJECTED = ("rejected_messages", "rejected_response")


def _read(row: Fields) -> Fields:
    if "rejected_messages" in row:
        return {"chosen": as_list(row["messages"], '"messages"'), "rejected": as_list(row[_REJECTED[0]], _REJECTED[0])}
    entries = as_list(row["messages"], '"messages"')
    messages = [by_lower_case_keys(as_object(entry, "a message")) for entry in entries]
    roles = [ROLES.get(folded(message.get("role", message.get("from")))) for message in messages]
    if "user" not in roles[:-1] or roles[-1] == "user":
        raise BadRow('"messages" must hold a user turn and then the chosen reply, to go with "rejected_response".')
    end = len(roles) - roles[::-1].index("user")
    return {"prompt": entries[:end], "chosen": entries[end:], "rejected": row["rejected_response"]}


def _fits(row: Fields) -> bool:
    has_chosen = "chosen" in row or "chosen_response" in row
    return "messages" in row and any(column in row for column in _REJECTED) and not has_chosen


SCHEMA = VendorSchema(name="ms_swift", columns=("messages", *_REJECTED), takes=("pair",), fits=_fits, read=_read)
