"""Where each field is in the records that have one set of keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aligner_data.errors import BadRow, setting, show
from aligner_data.reading.records.schemas.columns import Column, listed
from aligner_data.reading.records.schemas.vendors import VendorSchema, columns_of
from aligner_data.reading.records.values import Fields, is_empty, is_null


@dataclass(slots=True, kw_only=True)
class Binding:
    """The part that each column plays."""

    schema: str
    vendor: VendorSchema | None
    required: dict[str, Column]  # by field, the column that must hold a value
    optional: list[tuple[str, str]]  # each other field that is there, with its key
    extra_keys: list[str]  # the columns that go to the extras
    unused_columns: tuple[str, ...]  # those of them that the schema does not read
    ignored: set[str]  # those that the user ignores
    settings: dict[str, str]  # by their own names, the keys of a chat's further settings
    label_key: str | None
    watched: list[tuple[str, str]]  # the kind and the key of each unread column whose name suggests a use
    rivals: list["Binding"]  # the same keys under each vendor's schema that might read them differently
    is_ambiguous_if_full: bool  # the keys can be read in several ways, unless some values are null
    only_chat: str = ""  # the key of the conversation, if nothing else is read or watched but perhaps its tools

    def __post_init__(self) -> None:
        is_chat = self.schema in ("messages", "sharegpt") and [field for field, _ in self.optional] in ([], ["tools"])
        if is_chat and not (self.settings or self.label_key or self.watched or self.rivals):
            ((_, self.only_chat),) = self.required.values()

    def fields_of(self, row: Mapping[str, Any], takes: str) -> Fields:
        """The record's values by field, without the optional ones that are empty."""
        fields = {}
        for field, (_, key) in self.required.items():
            value = fields[field] = row[key]
            if type(value) is not list and is_null(value):
                raise BadRow(f"{show(key)} is null.")
        for field, key in self.optional:
            if not is_empty(row[key]):
                if field in fields:
                    raise BadRow(f"{show(key)} is a second column for {field}. Choose with data.columns.{field}.")
                fields[field] = row[key]
        if self.vendor:
            if not self.vendor.fits(columns := columns_of({key: row[key] for key in row if key not in self.ignored})):
                raise BadRow(misfit(columns, self.vendor))
            for field, value in self.vendor.read(columns).items():
                is_absent = field in ("system", "tools") and is_empty(value)
                if not is_absent and (field, takes) != ("completion", "prompt"):
                    fields[field] = value
        return fields

    def is_unmistakable(self, row: Mapping[str, Any]) -> bool:
        """Whether the record is the vendor's even if it cannot be read so."""
        return bool(self.vendor and self.vendor.is_unmistakable and self.vendor.fits(columns_of(row)))


def misfit(row: Mapping[str, Any], vendor: VendorSchema) -> str:
    """Says that the record is not one of the vendor's."""
    schema = setting("data.schema", vendor.name)
    return f"the columns {listed(row)} do not hold what {schema} reads: {listed(vendor.columns)}."
