"""Reading a stored state of any format, and refusing one that no run could have written."""

import zlib
from collections.abc import Mapping
from typing import Any

from aligner_data.compat.states import read_old_state
from aligner_data.errors import ResumeError
from aligner_data.order.permutation import ORDER_VERSION
from aligner_data.order.state import FORMAT_VERSION, DataState, from_dict

_PASS_IT_WHOLE = "Pass the mapping that state.to_dict() returned, whole and unedited."


def read_state(saved: Mapping[str, Any]) -> DataState:
    """The inverse of `DataState.to_dict`. The state has not been compared with any data."""
    if not isinstance(saved, Mapping) or "format_version" not in saved:
        raise ResumeError(
            f"This is not a saved data state: it has no format_version. {_PASS_IT_WHOLE} What a Cursor saved goes to "
            "Cursor.load_state_dict."
        )
    try:
        for key, known in (("format_version", FORMAT_VERSION), ("order_version", ORDER_VERSION)):
            if type(saved[key]) is not int or saved[key] < 1:
                raise ValueError(f"its {key} is {saved[key]!r}, not a version")
            if saved[key] > known:
                raise ResumeError(
                    f"This data state has {key} {saved[key]}, and this aligner-data reads up to {known}. "
                    "A newer release saved it: upgrade aligner-data."
                )
        return from_dict(saved) if saved["format_version"] == FORMAT_VERSION else read_old_state(saved)
    except ResumeError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, zlib.error) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ResumeError(
            f"This data state is damaged: {cause}. {_PASS_IT_WHOLE} To move a state, use data.skip(). If it came "
            "through torch.distributed.checkpoint from before version 0.2, CHANGELOG.md says how to read it whole, "
            "with dcp_to_torch_save."
        ) from error
