"""The defaults of rules version 1."""

from typing import Any

VERSION_1_COMMAND_MAX_LENGTH = 8192  # the commands had a default of their own
VERSION_1_DEFAULTS: dict[str, Any] = {
    "match_inference": False,
    "hold_out_by": "row",
    "string_prompts": "auto",
    "max_length": 2048,
    "overlong": "drop",
    "last_batch": "drop",
    "equal_micro_batches": True,
}
