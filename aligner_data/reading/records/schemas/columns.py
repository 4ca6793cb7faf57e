"""Works out which schema a file has, and where its fields are in each record."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from aligner_data.errors import BadRow, ConfigError, DataError, show, suggest
from aligner_data.reading.records.labels import LABELS
from aligner_data.reading.records.lookup import DottedName, folded, holders_of_paths, key_for, printable
from aligner_data.reading.records.reading import Reading
from aligner_data.reading.records.schemas.advice import why_no_label, why_nothing_fits
from aligner_data.reading.records.schemas.fields import COLUMN_NAMES, NAMED_ONLY, NAMES, PROMPT_FIELDS, SCHEMAS
from aligner_data.reading.records.schemas.finder import Ambiguous, Column, ColumnFinder, Fit, listed
from aligner_data.reading.records.schemas.unused import suspects
from aligner_data.reading.records.values import is_empty, is_null
from aligner_data.reading.records.vendors import VENDOR_SCHEMAS, bedrock
from aligner_data.reading.records.vendors.interface import VendorSchema, columns_of

__all__ = ["COLUMN_NAMES", "Binding", "FileSchema", "vendor_fields"]

_LIKELY_A_REPLY = (*NAMES["completion"], "reply", "target")
# These are read where a record is a chat, and still reach the extras.
_CHAT_SETTINGS = (bedrock.TOOLS_COLUMN, "enable_thinking", "chat_template_kwargs")
_RECORDS_THAT_VOTE = 100
_RECORDS_TO_DETECT_FROM = 1000
_KEY_SETS_TO_REMEMBER = 256


@dataclass(slots=True, kw_only=True)
class Binding:
    """Where each field is in the records that have one set of keys.

    Attributes:
        required: By field, the column that must hold a value.
        optional: Each other field that is there, with its key.
        extra_keys: The columns that go to the extras.
        unused_columns: Those of them that nothing reads.
        settings: By their own names, the keys of a chat's further settings, such as its template's arguments.
        label_key: The column of the label.
        preference_key: The column in which NeMo-Aligner says whether a reply is chosen or rejected.
        suspects: The unused columns that the model may need, each with the phrase of its note.
        reply_keys: The extras that are named like a reply.
        rivals: The vendors' schemas that might read these records differently.
        is_ambiguous_if_full: The keys can be read in several ways, unless some of their values are null.
        plain_chat_key: The conversation's column, if there is nothing else to look at but tools. Otherwise empty.
    """

    required: dict[str, Column]
    optional: list[tuple[str, str]]
    extra_keys: list[str]
    unused_columns: tuple[str, ...]
    settings: dict[str, str]
    label_key: str | None
    preference_key: str | None
    suspects: list[tuple[str, str]]
    reply_keys: list[str]
    rivals: list[VendorSchema]
    is_ambiguous_if_full: bool = False
    plain_chat_key: str = ""

    def fields_of(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The record's values by field, without the optional ones that are empty."""
        fields = {}
        for field, (_, key) in self.required.items():
            value = fields[field] = row[key]
            if type(value) is not str and is_null(value):
                raise BadRow(f"{show(key)} is null.")
        for field, key in self.optional:
            if not is_empty(row[key]):
                if field in fields:
                    raise BadRow(f"{show(key)} is a second column for {field}. Choose with data.columns.{field}.")
                fields[field] = row[key]
        return fields


class FileSchema:
    """The schema of one file for one task, fixed by most of its first records.

    A vendor's schema is detected only if none of those records fits a usual one.

    Args:
        rows: The file's usable records from its start, each after its place.
        reading: What the task takes.
        schema: The schema that the user chose, if any.
        columns: The user's own column for some of our names.

    Raises:
        ConfigError: The chosen schema does not hold what the task needs.
        DataError: No schema fits, or several do, or a named column is missing.
    """

    def __init__(
        self,
        rows: Iterable[tuple[str, Mapping[str, Any]]],
        *,
        reading: Reading,
        schema: str | None,
        columns: Mapping[str, str],
    ) -> None:
        _check_choice(schema, reading)
        self._takes = reading.takes
        self._finder = ColumnFinder(reading, schema, columns)
        self._bindings: dict[tuple[str, ...], Binding] = {}
        self._fits: dict[tuple[str, ...], Fit | None] = {}
        takes = "reply" if reading.takes in LABELS else reading.takes
        self._vendors = [each for each in VENDOR_SCHEMAS.values() if not schema and takes in each.takes]
        self.vendor = VENDOR_SCHEMAS.get(schema or "")
        fits, vendors, labels = self._votes(rows)
        if fits:
            # A line of metadata at the top may fit a schema too, and must not make all the other rows bad.
            self.name = Counter(fit.schema for fit in fits).most_common(1)[0][0]
            self._required = next(fit.required for fit in fits if fit.schema == self.name)
        else:
            self.name, self._required = vendors.most_common(1)[0][0], {}
            self.vendor = VENDOR_SCHEMAS[self.name]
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
        if binding.is_ambiguous_if_full:
            self._fit(row)  # Nulls in the first records may have hidden a second way to read the file.
        return binding

    def _votes(self, rows: Iterable[tuple[str, Mapping[str, Any]]]) -> tuple[list[Fit], Counter[str], set[str]]:
        """The usual schemas and the vendors' that the first records fit, of which there is one, and their labels."""
        finder, chosen = self._finder, self.vendor
        first: Mapping[str, Any] = {}
        place, unseen = "", dict(finder.columns)
        fits: list[Fit] = []
        vendors: Counter[str] = Counter()
        labels: set[str] = set()
        label_keys: dict[tuple[str, ...], list[str]] = {}
        has_label = self._takes not in LABELS
        for number, (where, row) in enumerate(rows, 1):
            if number == 1:
                place, first = where, row
            unseen = {name: key for name, key in unseen.items() if key_for(key, row) is None}
            if (keys := tuple(row)) not in label_keys:
                label_keys[keys] = [key for _, key in finder.find("label", keys)]
                has_label = has_label or finder.label_key(keys) is not None
            labels |= {folded(row[key]) for key in label_keys[keys] if not is_empty(row[key])}
            try:
                fit = None if chosen else self._fit(row)
            except DataError as error:
                raise DataError(f"{where}: {error}") from None
            if not fit or _is_a_request(row, fit):
                fields = columns_of(row)
                if name := next(
                    (each.name for each in ([chosen] if chosen else self._vendors) if each.fits(fields)), ""
                ):
                    fit, vendors[name] = None, vendors[name] + 1
            fits += [fit] if fit else []
            is_decided = (fits or (chosen and vendors)) and not unseen and has_label
            if (is_decided and number >= _RECORDS_THAT_VOTE) or number == _RECORDS_TO_DETECT_FROM:
                break
        for name, key in unseen.items():
            raise DataError(
                f"{place}: data.columns.{name}={key} names no column. The columns are {listed(first)}. "
                f"{suggest(key, map(printable, first))}"
            )
        if chosen and not vendors:
            raise DataError(f"{place}: {_misfit(first, chosen)}")
        if not fits and not vendors:
            raise DataError(f"{place}: {why_nothing_fits(first, finder)}")
        if not has_label:
            raise DataError(f"{place}: {why_no_label(first, finder)}")
        return fits, vendors, labels

    def _fit(self, row: Mapping[str, Any]) -> Fit | None:
        """The schema of the columns that are not null. Raises `DataError` if they can be read in several ways."""
        keys = tuple(key for key, value in row.items() if not is_null(value))
        if keys not in self._fits:
            if len(self._fits) == _KEY_SETS_TO_REMEMBER:
                self._fits.clear()
            self._fits[keys] = self._finder.detect(keys)
        return self._fits[keys]

    def _bind(self, keys: tuple[str, ...]) -> Binding:
        finder, vendor = self._finder, self.vendor
        required = self._required_columns(keys)
        fields = {*(("system", "tools") if vendor else SCHEMAS[self.name].optional), *NAMED_ONLY}
        fields |= {"input"} if "instruction" in required else set()
        optional = [(field, column.key) for field in sorted(fields) for column in finder.find(field, keys)]
        used = {column.key for column in required.values()} | {key for _, key in optional}
        if self.name == "preference" and self._takes != "pair":
            used -= {required["rejected"].key, required["chosen"].key if self._takes == "prompt" else ""}
        read_too = holders_of_paths(keys)
        if vendor:
            read_too |= {key for key in keys if folded(key) in vendor.columns}
            answers = vendor.answers if self._takes == "prompt" else ()
            used |= {key for key in keys if folded(key) in vendor.columns and folded(key) not in answers}
        label_key = finder.label_key(keys)
        if self._takes in LABELS:
            if label_key is None:
                raise BadRow(f"the row has no label, unlike others in its file. It has {listed(keys)}.")
            used.add(label_key)
        extra_keys = [key for key in keys if key not in used]
        settings = {name: key for name in _CHAT_SETTINGS if (key := key_for(name, extra_keys)) is not None}
        unread = [key for key in extra_keys if key not in read_too]
        # A vendor's schema may read a column that this one leaves out, or one that the user gave another meaning.
        disputed = {*map(folded, unread), *map(folded, finder.columns.values())}
        binding = Binding(
            required=required,
            optional=optional,
            extra_keys=[str(key) if isinstance(key, DottedName) else key for key in extra_keys],
            unused_columns=tuple(str(key) for key in unread),
            settings=settings,
            label_key=label_key,
            preference_key=key_for("preference", extra_keys),
            suspects=suspects(unread, self.name, self._takes),
            reply_keys=[key for key in unread if folded(key) in _LIKELY_A_REPLY],
            rivals=[each for each in self._vendors if not vendor and disputed & {*each.columns}],
        )
        try:
            vendor or finder.detect(keys)
        except DataError:
            binding.is_ambiguous_if_full = True
        to_look_at = (settings, label_key, binding.preference_key, binding.suspects, binding.reply_keys, binding.rivals)
        is_chat = self._takes == "reply" and self.name in ("messages", "sharegpt") and not binding.is_ambiguous_if_full
        if is_chat and not any(to_look_at) and [field for field, _ in optional] in ([], ["tools"]):
            (binding.plain_chat_key,) = (column.key for column in required.values())
        return binding

    def _required_columns(self, keys: tuple[str, ...]) -> dict[str, Column]:
        required = {}
        for field, (name, wanted) in self._required.items():
            if (key := key_for(wanted, keys)) is None:
                raise BadRow(f"the row has no {show(str(wanted))}, unlike others in its file. It has {listed(keys)}.")
            required[field] = Column(name, key)
        # The file's first record may itself lack a column, which must not hide that column in the others.
        if self.name == "preference" and not required.keys() & set(PROMPT_FIELDS):
            try:
                required |= self._finder.prompts_of_pair(keys)
            except Ambiguous as error:
                raise BadRow(f"the row has several prompts. Choose with {error}.") from None
        elif "prompt" in required and required["prompt"].name == "input" and not self._finder.find("prompt", keys):
            raise BadRow('the row has an "instruction", unlike the first in its file. Set data.schema=alpaca.')
        return required


def vendor_fields(row: Mapping[str, Any], vendor: VendorSchema, found: list[str]) -> dict[str, Any]:
    """The fields that a vendor's record means, with any notes added to `found`. Raises `BadRow` if it is not one."""
    columns = columns_of(row)
    if not vendor.fits(columns):
        raise BadRow(_misfit(columns, vendor))
    fields = vendor.read(columns, found)
    return {field: value for field, value in fields.items() if field not in ("system", "tools") or not is_empty(value)}


def _misfit(row: Mapping[str, Any], vendor: VendorSchema) -> str:
    return f"the columns {listed(row)} do not hold what data.schema={vendor.name} reads: {listed(vendor.columns)}."


def _is_a_request(row: Mapping[str, Any], fit: Fit) -> bool:
    """Whether the prompt's column holds a whole request to an API, which no usual schema can read."""
    prompt = row[fit.required["prompt"].key] if "prompt" in fit.required else None
    return isinstance(prompt, Mapping) and "messages" in prompt and "role" not in prompt


def _check_choice(schema: str | None, reading: Reading) -> None:
    takes = "reply" if reading.takes in LABELS else reading.takes
    vendors = [name for name, each in VENDOR_SCHEMAS.items() if takes in each.takes or reading.takes in each.choosable]
    if schema and schema not in (*reading.detected, *reading.choosable, *vendors):
        raise ConfigError(
            f"data.schema={schema} does not hold what data.task={reading.task} needs. "
            f"Use one of: {', '.join([*reading.detected, *vendors])}."
        )
