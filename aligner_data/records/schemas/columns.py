"""Works out which schema a file has, and which of its columns plays which part."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from aligner_data.errors import BadRow, ConfigError, DataError, show, suggest
from aligner_data.records.reading import Reading
from aligner_data.records.schemas.fields import NAMES, PROMPT_FIELDS, SCHEMAS, names_read_by
from aligner_data.records.values import is_empty, is_null

COLUMN_NAMES = frozenset(name for names in NAMES.values() for name in names)
# A reply may make no sense without these, so it is worth a note if the schema leaves one out.
_LIKELY_PART_OF_THE_PROMPT = (
    *("input", "context", "documents", "history", "system", "tools", "chat_template_kwargs"),
    *("image", "images", "audios", "videos"),
)
_LIKELY_A_REPLY = (*NAMES["completion"], "reply", "target")
_RECORDS_THAT_VOTE = 100
_RECORDS_TO_DETECT_FROM = 1000
_KEY_SETS_TO_REMEMBER = 256


class Column(NamedTuple):
    """A file's column: the name that we know it by, and its key in the record."""

    name: str
    key: str


@dataclass(slots=True)
class Binding:
    """Where each field is in the records that have one set of keys."""

    required: dict[str, Column]
    optional: list[tuple[str, str]]  # a field and a key
    extra_keys: list[str]
    label_key: str | None
    unread_keys: list[str]
    reply_keys: list[str]  # extras that are named like a reply
    is_ambiguous_if_full: bool = False

    def fields_of(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The record's values by field, without the optional ones that are empty."""
        fields = {}
        for field, (_, key) in self.required.items():
            fields[field] = row[key]
            if is_null(fields[field]):
                raise BadRow(f"{show(key)} is null.")
        for field, key in self.optional:
            if not is_empty(row[key]):
                if field in fields:
                    raise BadRow(f"{show(key)} is a second column for {field}. Choose with data.columns.{field}.")
                fields[field] = row[key]
        return fields


_Fit = tuple[str, dict[str, Column]]  # a schema, and the column of each field that it requires


class _Ambiguous(Exception):
    """Several columns could be one field. The argument gives the overrides that choose."""


class FileSchema:
    """The schema of one file for one task, fixed by most of its first records."""

    def __init__(
        self,
        rows: Iterable[tuple[str, Mapping[str, Any]]],
        *,
        reading: Reading,
        schema: str | None,
        columns: Mapping[str, str],
    ) -> None:
        """`rows` are the file's usable records from its start, each with its place."""
        self._reading, self._chosen, self._columns = reading, schema, columns
        self._bindings: dict[tuple[str, ...], Binding] = {}
        self._fits: dict[tuple[str, ...], _Fit | None] = {}
        detected = list(reading.detected)
        self._candidates = [schema] if schema else detected
        if schema and schema not in detected and schema not in reading.choosable:
            usable = ", ".join(detected)
            raise ConfigError(
                f"data.schema={schema} does not hold what data.task={reading.task} needs. Use one of: {usable}."
            )
        first_place, first_keys, unseen = "", [], dict(columns)
        fits: list[_Fit] = []
        labels: set[str] = set()
        for number, (place, row) in enumerate(rows, 1):
            if number == 1:
                first_place, first_keys = place, list(row)
            unseen = {name: key for name, key in unseen.items() if _key_for(key, row) is None}
            labels |= {_folded(row[key]) for _, key in self._find("label", row) if not is_empty(row[key])}
            try:
                if fit := self._fit(row):
                    fits.append(fit)
            except DataError as error:
                raise DataError(f"{place}: {error}") from None
            if (fits and not unseen and number >= _RECORDS_THAT_VOTE) or number == _RECORDS_TO_DETECT_FROM:
                break
        for name, key in unseen.items():
            raise DataError(
                f"{first_place}: data.columns.{name}={key} names no column. The columns are {_listed(first_keys)}. "
                f"{suggest(key, map(_printable, first_keys))}"
            )
        if not fits:
            raise DataError(f"{first_place}: {self._why_nothing_fits(first_keys)}")
        # A line of metadata at the top may fit a schema too, and must not make all the other rows bad.
        self.name = Counter(name for name, _ in fits).most_common(1)[0][0]
        self._required = next(required for name, required in fits if name == self.name)
        # Beside a document, or among other numbers, 0 is a class or a score.
        zero_is_false = self.name not in ("text", "tokens") and labels <= {"0", "1", "0.0", "1.0", "false", "true"}
        self.false_labels = ("false", "0", "0.0") if zero_is_false else ("false",)

    def summary(self) -> dict[str, Any]:
        """All that was taken from the file's first records, as JSON."""
        required = {field: [name, str(key)] for field, (name, key) in self._required.items()}
        return {"schema": self.name, "required": required, "false_labels": list(self.false_labels)}

    def bind(self, row: Mapping[str, Any]) -> Binding:
        """Where the fields are in this record. Raises `BadRow` if it lacks one, `DataError` if it is ambiguous."""
        keys = tuple(row)
        binding = self._bindings.get(keys)
        if binding is None:
            if len(self._bindings) == _KEY_SETS_TO_REMEMBER:
                self._bindings.clear()
            binding = self._bindings[keys] = self._bind(keys)
            try:
                self._detect(keys)
            except DataError:
                binding.is_ambiguous_if_full = True
        if binding.is_ambiguous_if_full:
            self._fit(row)  # Nulls in the first records may have hidden a second way to read the file.
        return binding

    def _fit(self, row: Mapping[str, Any]) -> _Fit | None:
        """The schema of the columns that are not null. Raises `DataError` if they can be read in several ways."""
        keys = tuple(key for key, value in row.items() if not is_null(value))
        if keys not in self._fits:
            if len(self._fits) == _KEY_SETS_TO_REMEMBER:
                self._fits.clear()
            self._fits[keys] = self._detect(keys)
        return self._fits[keys]

    def _bind(self, keys: tuple[str, ...]) -> Binding:
        required = {}
        for field, (name, wanted) in self._required.items():
            if (key := _key_for(wanted, keys)) is None:
                raise BadRow(f"the row has no {show(wanted)}, unlike others in its file. It has {_listed(keys)}.")
            required[field] = Column(name, key)
        # The file's first record may itself lack a column, which must not hide that column in the others.
        if self.name == "preference" and not required.keys() & set(PROMPT_FIELDS):
            try:
                required |= self._prompts_of_pair(keys)
            except _Ambiguous as error:
                raise BadRow(f"the row has several prompts. Choose with {error}.") from None
        elif "prompt" in required and required["prompt"].name == "input" and not self._find("prompt", keys):
            raise BadRow('the row has an "instruction", unlike the first in its file. Set data.schema=alpaca.')
        optional_fields = {*SCHEMAS[self.name].optional, *(["input"] if "instruction" in required else [])}
        optional = [(field, column.key) for field in sorted(optional_fields) for column in self._find(field, keys)]
        used = {column.key for column in required.values()} | {key for _, key in optional}
        if self.name == "preference" and self._reading.takes != "pair":
            used -= {required["rejected"].key, required["chosen"].key if self._reading.takes == "prompt" else ""}
        extra_keys = [key for key in keys if key not in used]
        label = self._find("label", keys)
        unread = [key for key in extra_keys if _folded(key) in _LIKELY_PART_OF_THE_PROMPT]
        replies = [key for key in extra_keys if _folded(key) in _LIKELY_A_REPLY]
        return Binding(required, optional, extra_keys, label[0].key if label else None, unread, replies)

    def _find(self, field: str, keys: Iterable[str]) -> list[Column]:
        """The columns that could be the field. One that the user named shuts out the rest."""
        named = [name for name in NAMES[field] if name in self._columns]
        if named:
            found = [Column(name, key) for name in named if (key := _key_for(self._columns[name], keys)) is not None]
        else:
            taken = {_key_for(key, keys) for key in self._columns.values()}
            free = [key for key in keys if key not in taken]
            found = [Column(name, key) for name in NAMES[field] if (key := _key_for(name, free)) is not None]
        if field == "prompt" and self._find("instruction", keys):
            return [column for column in found if column.name != "input"]  # Alpaca's, which is not a whole prompt
        if field == "completion" and found and found[0].name == "completion":
            return found[:1]  # an `answer` beside it is a reference, not another reply
        return found

    def _one(self, field: str, keys: Iterable[str]) -> Column | None:
        found = self._find(field, keys)
        if len(found) > 1:
            raise _Ambiguous(_overrides(found))
        return found[0] if found else None

    def _is_pair(self, keys: Iterable[str]) -> bool:
        return bool(self._find("chosen", keys) and self._find("rejected", keys))

    def _prompts_of_pair(self, keys: Iterable[str]) -> dict[str, Column]:
        found = {field: column for field in PROMPT_FIELDS if (column := self._one(field, keys))}
        found = {field: column for field, column in found.items() if column.name in self._columns} or found
        # UltraFeedback and its kin have a `prompt`, and the chosen side once more as `messages`.
        if len(found) > 1 and found.keys() != {"prompt", "messages"}:
            raise _Ambiguous(_overrides(found.values()))
        return found

    def _required_fields(self, schema: str) -> list[str]:
        # For PPO a completion is left among the extras, so no path leads from it into the prompt.
        return [field for field in SCHEMAS[schema].required if field != "completion" or self._reading.takes != "prompt"]

    def _detect(self, keys: tuple[str, ...]) -> _Fit | None:
        chosen, names = self._chosen, self._candidates
        fitting = [name for name in names if all(self._find(field, keys) for field in self._required_fields(name))]
        if not chosen:
            fitting = [name for name in fitting if self._columns.keys() <= names_read_by(name)]
        if fitting and not chosen and self._reading.takes == "reply" and self._is_pair(keys):
            fitting.append("preference")  # a conversation beside a pair may be its prompt, with no reply to learn
        elif "preference" in fitting:
            fitting = [name for name in fitting if SCHEMAS[name].required[0] not in PROMPT_FIELDS]
        if not fitting:
            return None
        try:
            if len(fitting) > 1:
                raise _Ambiguous(" or ".join(f"data.schema={name}" for name in fitting))
            required = {
                field: column for field in self._required_fields(fitting[0]) if (column := self._one(field, keys))
            }
            return fitting[0], required | (self._prompts_of_pair(keys) if fitting[0] == "preference" else {})
        except _Ambiguous as error:
            raise DataError(
                f"the columns {_listed(keys)} can be read in more than one way. Choose with {error}."
            ) from None

    def _why_nothing_fits(self, keys: list[str]) -> str:
        chosen, names = self._chosen, self._candidates
        needs = "; ".join(" and ".join(self._required_fields(name)) for name in names)
        target = f"data.schema={chosen}" if chosen else f"data.task={self._reading.task}"
        problem = (
            f"the columns {_listed(keys)} do not fit {target}, which needs{'' if len(names) == 1 else ' one of'}: "
        )
        if not chosen and self._reading.takes == "reply" and self._is_pair(keys):
            return f"{problem}{needs}. Set data.task=dpo, or data.schema=preference to train on the chosen side."
        nearest = chosen or self._reading.nearest
        missing = [field for field in self._required_fields(nearest) if not self._find(field, keys)]
        overrides = " ".join(f"data.columns.{field}=COLUMN" for field in missing or ["NAME"])
        fix = f"Name your columns, as in {overrides}, or reshape the records with data.transform."
        if self._reading.takes == "reply" and missing == ["completion"]:
            fix += " For prompts alone, set data.task=ppo."
        return f"{problem}{needs}. {fix}"


def _folded(key: object) -> str:
    return str(key).strip().lower()


def _key_for(wanted: str, keys: Iterable[str]) -> str | None:
    """The key that is `wanted`, or else the first that differs only in letter case or surrounding space."""
    if wanted in keys:
        return wanted
    return next((key for key in keys if _folded(key) == _folded(wanted)), None)


def _printable(key: object) -> str:
    return str(key) if re.fullmatch(r"[\w.-]{1,60}", str(key)) else show(key)


def _listed(keys: Iterable[str]) -> str:
    names = [_printable(key) for key in keys]
    return ", ".join(names[:40] + ["..."] * (len(names) > 40)) or "(none)"


def _overrides(columns: Iterable[Column]) -> str:
    return " or ".join(f"data.columns.{name}={_printable(key)}" for name, key in columns)
