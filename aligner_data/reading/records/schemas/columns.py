"""The schemas, and the fields that each is made of.

A field is a part, such as the completion. Each goes by several names, which are also the keys of `data.columns`.
"""

from typing import NamedTuple

NAMES = {
    "messages": ("messages",),
    "conversations": ("conversations", "conversation"),
    "instruction": ("instruction",),
    "prompt": ("prompt", "question", "input"),
    "completion": ("completion", "answer", "output", "response"),
    "chosen": ("chosen", "chosen_response"),
    "rejected": ("rejected", "rejected_response"),
    "text": ("text",),
    "input_ids": ("input_ids", "token_ids", "tokens"),
    "input": ("input", "context"),
    "history": ("history",),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "mask": ("mask",),
    "label": ("label", "kto_tag"),
    "labels": ("labels",),
    "loss_mask": ("loss_mask",),
    "completion_mask": ("completion_mask",),
    "assistant_masks": ("assistant_masks", "assistant_mask"),
    "attention_mask": ("attention_mask",),
    "seq_lengths": ("seq_lengths", "seq_start_id"),
    "passage": ("passage",),
    "reasoning": ("reasoning",),
    "images": ("images",),
}
# A column's name does not prove that it is one of these, so they are read only where `data.columns` names them.
NAMED_ONLY = ("passage", "reasoning", "images")
COLUMN_NAMES = frozenset(name for names in NAMES.values() for name in names)
# The names by which a table's header is told from a title above it.
HEADER_NAMES = COLUMN_NAMES.difference(NAMED_ONLY)
PROMPT_FIELDS = ("prompt", "instruction", "messages", "conversations")
_CHAT_FIELDS = ("system", "tools", "history")
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks", "mask")
_TOKEN_FIELDS = ("labels", *LOSS_MASKS, "attention_mask", "seq_lengths")


class _Schema(NamedTuple):
    required: tuple[str, ...]
    optional: tuple[str, ...]


SCHEMAS = {
    "messages": _Schema(("messages",), ("system", "tools", "mask")),
    "sharegpt": _Schema(("conversations",), ("system", "tools", "mask")),
    "alpaca": _Schema(("instruction", "completion"), ("input", *_CHAT_FIELDS)),
    "prompt_completion": _Schema(("prompt", "completion"), _CHAT_FIELDS),
    "preference": _Schema(("chosen", "rejected"), _CHAT_FIELDS),
    "prompt": _Schema(("prompt",), _CHAT_FIELDS),
    "text": _Schema(("text",), ()),
    "tokens": _Schema(("input_ids",), _TOKEN_FIELDS),
}


def names_read_by(schema: str) -> set[str]:
    """The keys of `data.columns` that make sense with the schema. The others rule it out."""
    fields = {*SCHEMAS[schema].required, *SCHEMAS[schema].optional, "label"}
    if schema != "tokens":
        fields |= {*NAMED_ONLY}
    if schema == "preference":
        fields |= {*PROMPT_FIELDS, "input"}
    elif schema == "prompt":
        fields.add("completion")
    return {name for field in fields for name in NAMES[field]}
