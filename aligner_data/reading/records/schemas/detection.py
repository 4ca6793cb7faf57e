"""Works out which schema a file has, and where its fields are in each record."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from numbers import Real
from typing import Any

from aligner_data.errors import BadRow, ConfigError, DataError, setting, show, suggest
from aligner_data.reading.records.keys import ROLES, content_of, speaker_of
from aligner_data.reading.records.lookup import DottedName, folded, holders_of_paths, key_for, printable
from aligner_data.reading.records.needs import Needs
from aligner_data.reading.records.schemas.advice import why_no_label, why_nothing_fits
from aligner_data.reading.records.schemas.binding import Binding, misfit
from aligner_data.reading.records.schemas.columns import (
    CONVERSATIONS,
    NAMED_ONLY,
    NAMES,
    PROMPT_FIELDS,
    SCHEMAS,
    Ambiguous,
    Column,
    ColumnFinder,
    Fit,
    listed,
)
from aligner_data.reading.records.schemas.vendors import VENDOR_SCHEMAS, VendorSchema, columns_of
from aligner_data.reading.records.schemas.watched import watched_columns
from aligner_data.reading.records.values import is_empty, is_null, parsed, parts_of

# These are read where a record is a chat, and still reach the extras.
_CHAT_SETTINGS = ("toolconfig", "enable_thinking", "reasoning_effort", "chat_template_kwargs")
_EXCHANGE = (CONVERSATIONS, ("prompt", "instruction"), ("completion",), ("input", "history"))
_RECORDS_THAT_VOTE = 100
_RECORDS_TO_DETECT_FROM = 1000

PlacedRows = Iterable[tuple[str, Mapping[str, Any]]]


class FileSchema:
    """The schema of one file for one task, fixed by most of its first records.

    A vendor's schema is detected only if none of those records fits a usual one.
    `rows` are the usable records from the file's start, each after its place. Raises `ConfigError` if the chosen
    `schema` does not hold what the task needs, and `DataError` if no schema fits, or several, or a column is missing.
    """

    def __init__(
        self,
        rows: PlacedRows,
        needs: Needs,
        schema: str | None,
        columns: Mapping[str, str],
        ignore: Collection[str],
        act: bool,
    ) -> None:
        _check_choice(schema, needs)
        self._needs, self._ignore = needs, {*ignore} - {*map(folded, columns.values())}
        self._finder = ColumnFinder(needs, schema, columns)
        self._binding_of, self._fit_of = lru_cache(256)(self._bind), lru_cache(256)(self._finder.detect)
        self._is_ambiguous, self._keys_of = lru_cache(256)(self._fits_in_several_ways), lru_cache(256)(self._find_keys)
        self._looks_at_values = act
        self._vendors = [each for each in VENDOR_SCHEMAS.values() if not schema and needs.takes in each.takes]
        fits = self._first_fits(rows, VENDOR_SCHEMAS.get(schema or ""))
        fits = [fit for fit in fits if fit.schema in SCHEMAS] or fits
        # A line of metadata at the top may fit a schema too, and must not make all the other rows bad.
        self.name = Counter(fit.schema for fit in fits).most_common(1)[0][0]
        self._required = next(fit.required for fit in fits if fit.schema == self.name)
        self.names_fields = any(column.name in columns for column in self._required.values())
        self.names_label = any(name in columns for name in NAMES["label"])

    def summary(self) -> dict[str, Any]:
        """All that was taken from the file's first records, as JSON."""
        required = {field: [name, str(key)] for field, (name, key) in self._required.items()}
        return {"schema": self.name, "required": required}

    def bind(self, row: Mapping[str, Any]) -> Binding:
        """Where the fields are in this record. Raises `BadRow` if it lacks one, `DataError` if it is ambiguous."""
        binding = self._binding_of(tuple(row))
        if binding.is_ambiguous_if_full:
            self._fit(row)  # Nulls in the first records may have hidden a second way to read the file.
        return binding

    def _first_fits(self, rows: PlacedRows, chosen: VendorSchema | None) -> list[Fit]:
        """The schemas that the first records fit, of which there is one."""
        finder, vendors = self._finder, [chosen] if chosen else self._vendors
        first: Mapping[str, Any] = {}
        fits: list[Fit] = []
        place, unseen, has_label, is_decided = "", dict(finder.columns), not self._needs.label, False
        for number, (where, whole) in enumerate(rows, 1):
            row = {key: whole[key] for key in self._visible(whole)} if self._ignore else whole
            if number == 1:
                place, first = where, row
            unseen = {name: key for name, key in unseen.items() if key_for(key, row) is None}
            has_label = has_label or finder.label_key(tuple(row)) is not None
            try:
                fit = None if chosen else self._fit(row)
            except DataError as error:
                raise DataError(f"{where}: {error}") from None
            if not fit or _is_a_request(row, fit):
                columns = columns_of(row)
                fit = next((Fit(each.name, {}) for each in vendors if each.fits(columns)), fit)
            if fit:
                fits.append(fit)
                is_decided = is_decided or bool(chosen) or fit.schema in SCHEMAS
            if number >= (_RECORDS_THAT_VOTE if is_decided and has_label and not unseen else _RECORDS_TO_DETECT_FROM):
                break
        for name, key in unseen.items():
            raise DataError(
                f"{place}: {setting(f'data.columns.{name}', key)} names no column. The columns are {listed(first)}. "
                f"{suggest(key, map(printable, first))}"
            )
        if not fits:
            raise DataError(f"{place}: {misfit(first, chosen) if chosen else why_nothing_fits(first, finder)}")
        if not has_label:
            raise DataError(f"{place}: {why_no_label(first, finder)}")
        return fits

    def _fit(self, row: Mapping[str, Any]) -> Fit | None:
        """The schema of the columns that are not null. Raises `DataError` if their readings may differ."""
        keys = self._visible(key for key, value in row.items() if not is_null(value))
        if self._looks_at_values and self._is_ambiguous(keys):
            counts = [key for key in self._keys_of(("input_ids",), keys) if _is_a_count(row[key])]
            fewer = self._without_copies(row, tuple(key for key in keys if key not in counts))
            keys = keys if self._is_ambiguous(fewer) else fewer
        return self._fit_of(keys)

    def _without_copies(self, row: Mapping[str, Any], keys: tuple[str, ...]) -> tuple[str, ...]:
        """The keys without a prompt and a completion that a conversation of one exchange only repeats."""
        chats, prompts, replies, more = (self._keys_of(fields, keys) for fields in _EXCHANGE)
        messages = parts_of(parsed(row[chats[0]])) if chats else []
        has_more = any(key not in prompts and not is_empty(row[key]) for key in more)
        if has_more or [ROLES.get(speaker_of(each)) for each in messages] != ["user", "assistant"]:
            return keys
        texts = zip((prompts, replies), map(content_of, messages), strict=True)
        are_copies = all(isinstance(row[key], str) and row[key] == text for own, text in texts for key in own)
        return tuple(key for key in keys if key not in prompts + replies) if are_copies else keys

    def _find_keys(self, fields: tuple[str, ...], keys: tuple[str, ...]) -> list[str]:
        return [column.key for field in fields for column in self._finder.find(field, keys)]

    def _visible(self, keys: Iterable[str]) -> tuple[str, ...]:
        return tuple(key for key in keys if folded(key) not in self._ignore) if self._ignore else tuple(keys)

    def _bind(self, all_keys: tuple[str, ...], rival: str | None = None) -> Binding:
        finder, keys, name, takes = self._finder, self._visible(all_keys), rival or self.name, self._needs.takes
        vendor = VENDOR_SCHEMAS.get(name)
        required = {} if vendor else self._required_columns(keys)
        fields = {*(("system", "tools") if vendor else SCHEMAS[name].optional), *NAMED_ONLY}
        fields |= {"input"} if "instruction" in required else set()
        optional = [(field, column.key) for field in sorted(fields) for column in finder.find(field, keys)]
        used = {column.key for column in required.values()} | {key for _, key in optional}
        if name == "preference" and takes != "pair":
            used -= {required["rejected"].key, required["chosen"].key if takes == "prompt" else ""}
        vendors_keys = {key for key in keys if folded(key) in vendor.columns} if vendor else set()
        used |= {key for key in vendors_keys if vendor and not (takes == "prompt" and folded(key) in vendor.answers)}
        label_key = finder.label_key(keys)
        if self._needs.label:
            if label_key is None:
                raise BadRow(f"the row has no label, unlike others in its file. It has {listed(keys)}.")
            used.add(label_key)
        extra_keys, read_too = [key for key in all_keys if key not in used], holders_of_paths(keys) | vendors_keys
        unused = [key for key in extra_keys if key not in read_too]
        unread, visible_extras = self._visible(unused), self._visible(extra_keys)
        # A vendor's schema may read a column that this one leaves out, or one that the user gave another meaning.
        disputed = set() if vendor else {*map(folded, unread), *map(folded, finder.columns.values())}
        rivals = [each for each in self._vendors if disputed & {*each.columns} and name not in each.gives_way_to]
        return Binding(
            schema=name,
            vendor=vendor,
            required=required,
            optional=optional,
            extra_keys=[str(key) if isinstance(key, DottedName) else key for key in extra_keys],
            unused_columns=tuple(map(str, unused)),
            ignored={*all_keys} - {*keys},
            settings={each: key for each in _CHAT_SETTINGS if (key := key_for(each, visible_extras)) is not None},
            label_key=label_key,
            watched=watched_columns([key for key in unread if key != label_key], name, self._needs),
            rivals=[self._bind(all_keys, each.name) for each in rivals],
            is_ambiguous_if_full=not vendor and self._is_ambiguous(keys),
        )

    def _fits_in_several_ways(self, keys: tuple[str, ...]) -> bool:
        try:
            self._fit_of(keys)
        except DataError:
            return True
        return False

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


def _is_a_count(value: Any) -> bool:
    """Many files have a column `tokens` that gives their number."""
    return isinstance(value, Real) or (isinstance(value, str) and value.isdecimal())


def _is_a_request(row: Mapping[str, Any], fit: Fit) -> bool:
    """Whether the prompt's column holds a whole request to an API, as some vendors' rows have one."""
    prompt = row[fit.required["prompt"].key] if "prompt" in fit.required else None
    return isinstance(prompt, Mapping) and "messages" in prompt and "role" not in prompt


def _check_choice(schema: str | None, needs: Needs) -> None:
    vendors = [name for name, each in VENDOR_SCHEMAS.items() if needs.takes in each.takes]
    vendors += [name for name, each in VENDOR_SCHEMAS.items() if needs.imitates and each.can_be_imitated]
    if schema and schema not in (*needs.detected, *needs.choosable, *vendors):
        raise ConfigError(
            f"data.schema={schema} does not hold what data.task={needs.task} needs. "
            f"Use one of: {', '.join([*needs.detected, *vendors])}."
        )
