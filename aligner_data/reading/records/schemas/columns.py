"""The schemas, the fields that each is made of, and which of them a record's keys fit.

A field is a part, such as the completion. Each goes by several names, which are also the keys of `data.columns`.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from aligner_data.errors import DataError, setting
from aligner_data.reading.records.lookup import holders_of_paths, key_for, printable
from aligner_data.reading.records.needs import Needs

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
CONVERSATIONS = ("messages", "conversations")
PROMPT_FIELDS = ("prompt", "instruction", *CONVERSATIONS)
_CHAT_FIELDS = ("system", "tools", "history")
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks", "mask")
_TOKEN_FIELDS = ("labels", *LOSS_MASKS, "attention_mask", "seq_lengths")
_PAIRS_FOR_IMITATION = (
    "These rows look like preference pairs. For DPO, set data.task=dpo instead, or add --config-name dpo to a command. "
    "Under this task, the schema preference trains on the chosen reply, and any other ignores the pair."
)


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


def _names_read_by(schema: str) -> set[str]:
    """The keys of `data.columns` that make sense with the schema. The others rule it out."""
    fields = {*SCHEMAS[schema].required, *SCHEMAS[schema].optional, "label"}
    if schema != "tokens":
        fields |= {*NAMED_ONLY}
    if schema == "preference":
        fields |= {*PROMPT_FIELDS, "input"}
    elif schema == "prompt":
        fields.add("completion")
    return {name for field in fields for name in NAMES[field]}


class Column(NamedTuple):
    """A file's column: the name that we know it by, and its key in the record."""

    name: str
    key: str


class Fit(NamedTuple):
    """A schema, and the column of each field that it requires."""

    schema: str
    required: dict[str, Column]


class Ambiguous(Exception):
    """Several columns could be one field. The argument gives the overrides that choose."""


class ColumnFinder:
    """Finds fields among keys, for one task and one source's `schema` and `columns`."""

    def __init__(self, needs: Needs, schema: str | None, columns: Mapping[str, str]) -> None:
        self.needs, self.chosen, self.columns = needs, schema, columns
        self.candidates = [schema] if schema else list(needs.detected)

    def find(self, field: str, keys: Iterable[str]) -> list[Column]:
        """The columns that could be the field. One that the user named shuts out the rest."""
        named = [name for name in NAMES[field] if name in self.columns]
        if named or field in NAMED_ONLY:
            found = [Column(name, key) for name in named if (key := key_for(self.columns[name], keys)) is not None]
        else:
            taken = {key_for(key, keys) for key in self.columns.values()} | holders_of_paths(keys)
            free = [key for key in keys if key not in taken]
            found = [Column(name, key) for name in NAMES[field] if (key := key_for(name, free)) is not None]
        if field == "prompt" and self.find("instruction", keys):
            return [column for column in found if column.name != "input"]  # Alpaca's, which is not a whole prompt
        if self.needs.takes == "prompt" and not named and [column.name for column in found] == ["prompt", "question"]:
            return found[:1]  # as in TRL, whose scripts add a prompt that is made from the question
        if field == "completion" and found and found[0].name == "completion":
            return found[:1]  # an `answer` beside it is a reference, not another reply
        return found

    def label_key(self, keys: Iterable[str]) -> str | None:
        """The column of the label, under any name that the task knows for one."""
        if columns := self.find("label", keys):
            return columns[0].key
        return key_for("preference", keys) if self.needs.label == "judgement" and "label" not in self.columns else None

    def is_pair(self, keys: Iterable[str]) -> bool:
        """Whether there is a chosen and a rejected column."""
        return bool(self.find("chosen", keys) and self.find("rejected", keys))

    def prompts_of_pair(self, keys: Iterable[str]) -> dict[str, Column]:
        """The columns that hold a pair's prompt, by field. Raises `Ambiguous`."""
        found = {field: column for field in PROMPT_FIELDS if (column := self._one(field, keys))}
        found = {field: column for field, column in found.items() if column.name in self.columns} or found
        # UltraFeedback and its kin have a `prompt`, and the chosen side once more as `messages`.
        if len(found) > 1 and found.keys() != {"prompt", "messages"}:
            raise Ambiguous(_overrides(found.values()))
        return found

    def required_fields(self, schema: str) -> list[str]:
        """The fields that a record must have to fit the schema."""
        # For PPO a completion is left among the extras, so no path leads from it into the prompt.
        return [field for field in SCHEMAS[schema].required if field != "completion" or self.needs.takes != "prompt"]

    def detect(self, keys: tuple[str, ...]) -> Fit | None:
        """The one schema that the keys fit, or None. Raises `DataError` if they can be read in several ways."""
        names = [name for name in self.candidates if self.chosen or self.columns.keys() <= _names_read_by(name)]
        fitting = [name for name in names if all(self.find(field, keys) for field in self.required_fields(name))]
        if fitting and not self.chosen and self.needs.imitates and self.is_pair(keys):
            fitting.append("preference")  # a conversation beside a pair may be its prompt, with no reply to learn
        elif "preference" in fitting:
            fitting = [name for name in fitting if SCHEMAS[name].required[0] not in PROMPT_FIELDS]
        if not fitting:
            return None
        try:
            if len(fitting) > 1:
                raise Ambiguous(" or ".join(f"data.schema={name}" for name in fitting))
            (schema,) = fitting
            required = {field: column for field in self.required_fields(schema) if (column := self._one(field, keys))}
            return Fit(schema, required | (self.prompts_of_pair(keys) if schema == "preference" else {}))
        except Ambiguous as error:
            message = f"the columns {listed(keys)} can be read in more than one way. Choose with {error}."
            if len(fitting) > 1 and "preference" in fitting and self.needs.imitates:
                message += f" {_PAIRS_FOR_IMITATION}"
            raise DataError(message) from None

    def _one(self, field: str, keys: Iterable[str]) -> Column | None:
        found = self.find(field, keys)
        if len(found) > 1:
            raise Ambiguous(_overrides(found))
        return found[0] if found else None


def listed(keys: Iterable[str]) -> str:
    """The keys for a message."""
    names = [printable(key) for key in keys]
    return ", ".join(names[:40] + ["..."] * (len(names) > 40)) or "(none)"


def _overrides(columns: Iterable[Column]) -> str:
    return " or ".join(setting(f"data.columns.{name}", str(key)) for name, key in columns)
