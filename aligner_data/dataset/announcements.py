"""Saying what became of a source's rows, on every start: a warm cache must not hide what was dropped."""

import logging
import warnings
from typing import Any

from aligner_data.config.sources import SourceSpec
from aligner_data.dataset.opened import OpenedSource
from aligner_data.errors import DataError
from aligner_data.reading.files.urls import without_secrets
from aligner_data.reading.records.notes import advice_for, deserves_warning

logger = logging.getLogger("aligner_data")


def announce(spec: SourceSpec, source: OpenedSource) -> None:
    """Log the source's counts, and warn of each note. Raises `DataError` if no row is left."""
    report = source.report()
    outcome = f"{report['kept']} of {report['rows']} rows kept" + (f", {report['cut']} cut" if report["cut"] else "")
    outcome += f", as {report['samples']} samples" if report["samples"] != report["kept"] else ""
    outcome += "".join(f"; {text}" for text in describe_drops(report))
    outcome += "".join(f"; {count} parts dropped as {reason}" for reason, count in report["dropped_parts"].items())
    place = ", ".join(map(without_secrets, spec.path or ["in memory"]))
    if not report["kept"]:
        fix = "Raise data.max_length, or see data.overlong." if "too_long" in report["dropped"] else "Check its rows."
        raise DataError(f"Source {spec.name} ({spec.key}, {place}) is empty: {outcome}. {fix}")
    level = logging.WARNING if report["dropped"] or report["cut"] or report["dropped_parts"] else logging.INFO
    logger.log(level, "Source %s (%s): %s", spec.name, place, outcome)
    for note, count in report["notes"].items():
        text = f"Source {spec.name}, {count} of {report['kept']} rows: {note}. {advice_for(note)}"
        if deserves_warning(note):
            warnings.warn(text.rstrip(), stacklevel=2)
    for text in source.warnings:
        warnings.warn(f"Source {spec.name}: {text}", stacklevel=2)


def describe_drops(report: dict[str, Any]) -> list[str]:
    """A phrase for each reason in the `dropped` and `locations` of a report."""
    locations = report["locations"]
    return [f"{count} dropped as {why} (first {locations[why][0]})" for why, count in report["dropped"].items()]
