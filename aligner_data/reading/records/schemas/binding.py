"""Where each field is in the records that have one set of keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aligner_data.errors import BadRow, setting, show
from aligner_data.reading.records.schemas.finder import Column, listed
from aligner_data.reading.records.values import is_empty, is_null
from aligner_data.reading.records.vendors.interface import Fields, VendorSchema, columns_of


@dataclass(slots=True, kw_only=True)
class Binding:
    """The part that each column plays."""

    schema: str
    vendor: VendorSchema | None
    required: dict[str, Column]  # by field, the column that must hold a value
    is_question: bool  # the prompt's column is a `question`
    optional: list[tuple[str, str]]  # each other field that is there, with its key
    extra_keys: list[str]  # the columns that go to the extras
    unused_columns: tuple[str, ...]  # those of them that the schema does not read
    unread: list[str]  # those of these that the user does not ignore
    settings: dict[str, str]  # by their own names, the keys of a chat's further settings
    label_key: str | None
    watched: list[tuple[str, str]]  # the kind and the key of each unread column whose name suggests a use
    rivals: list["Binding"]  # the same keys under each vendor's schema that might read them differently
    is_ambiguous_if_full: bool = False  # the keys can be read in several ways, unless some values are null

    def fields_of(self, row: Mapping[str, Any]) -> Fields:
        """The record's values by field, without the optional ones that are empty."""
        fields = {}
        for field, (_, key) in self.required.items():
            value = fields[field] = row[key]
            if value is None or (isinstance(value, float) and is_null(value)):
                raise BadRow(f"{show(key)} is null.")
        for field, key in self.optional:
            if not is_empty(row[key]):
                if field in fields:
                    raise BadRow(f"{show(key)} is a second column for {field}. Choose with data.columns.{field}.")
                fields[field] = row[key]
        if self.vendor:
            if not self.vendor.fits(columns := self.vendors_columns(row)):
                raise BadRow(misfit(columns, self.vendor))
            read = self.vendor.read(columns)
            fields |= {
                key: value for key, value in read.items() if key not in ("system", "tools") or not is_empty(value)
            }
        return fields

    def vendors_columns(self, row: Mapping[str, Any]) -> Fields:
        """The record as a vendor's schema takes it, without the columns that the user ignores."""
        ignored = {*self.unused_columns} - {*self.unread}
        return columns_of({key: value for key, value in row.items() if key not in ignored})


def misfit(row: Mapping[str, Any], vendor: VendorSchema) -> str:
    """Says that the record is not one of the vendor's."""
    schema = setting("data.schema", vendor.name)
    return f"the columns {listed(row)} do not hold what {schema} reads: {listed(vendor.columns)}."
