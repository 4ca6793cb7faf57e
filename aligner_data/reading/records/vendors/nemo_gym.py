"""NeMo Gym's tasks: a request to the Responses API, beside whatever the environment needs to judge the answer."""

from aligner_data.reading.records.values import as_object, by_lower_case_keys
from aligner_data.reading.records.vendors.interface import Fields, VendorSchema
from aligner_data.reading.records.vendors.openai_responses import read_request

_COLUMN = "responses_create_params"


def _read(row: Fields) -> Fields:
    return read_request({"input": []} | by_lower_case_keys(as_object(row[_COLUMN], f'"{_COLUMN}"')))


SCHEMA = VendorSchema(
    name="nemo_gym",
    columns=(_COLUMN,),
    takes=("prompt",),
    choosable=("reply",),
    is_unmistakable=True,
    fits=lambda row: _COLUMN in row,
    read=_read,
)
