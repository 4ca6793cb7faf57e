"""Works out from a record's keys alone which schema they fit, and which column plays which part."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from aligner_data.errors import DataError, setting
from aligner_data.reading.records.labels import LABELS
from aligner_data.reading.records.lookup import holders_of_paths, key_for, printable
from aligner_data.reading.records.needs import Needs
from aligner_data.reading.records.schemas.columns import NAMED_ONLY, NAMES, PROMPT_FIELDS, SCHEMAS, names_read_by

_PAIRS_FOR_IMITATION = (
    "These rows look like preference pairs. For DPO, set data.task=dpo instead, or add --config-name dpo to a command. "
    "Under this task, the schema preference trains on the chosen reply, and any other ignores the pair."
)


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
        kind = LABELS.get(self.needs.takes)
        others = [key_for(name, keys) for name in kind.other_columns] if kind and "label" not in self.columns else []
        return next(filter(None, [*(column.key for column in self.find("label", keys)), *others]), None)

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
        fitting = [
            name for name in self.candidates if all(self.find(field, keys) for field in self.required_fields(name))
        ]
        if not self.chosen:
            fitting = [name for name in fitting if self.columns.keys() <= names_read_by(name)]
        if fitting and not self.chosen and self.needs.takes == "reply" and self.is_pair(keys):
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
            if len(fitting) > 1 and "preference" in fitting and self.needs.takes == "reply":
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
