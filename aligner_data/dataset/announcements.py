"""Saying what became of a source's rows, on every start: a warm cache must not hide what was dropped."""

import logging
import warnings
from collections.abc import Iterable
from typing import Any

from aligner_data.cache.source import CachedSource
from aligner_data.config import DataConfig
from aligner_data.config.sources import SourceSpec
from aligner_data.dataset.opened import OpenedSource
from aligner_data.errors import FOR_SAVED_RUNS, DataError, hide_secrets
from aligner_data.reading.records.notes import CALLS_WITHOUT_TOOLS
from aligner_data.reading.records.unread.verdicts import refusal

logger = logging.getLogger("aligner_data")

_MOST_OVERLONG = 0.01  # the share of a source's rows that is dropped for their length without being asked
# The beginnings of the notes that warn, with any advice that they lack. All other notes are only counted.
_WARNED_NOTES = {
    CALLS_WITHOUT_TOOLS: (
        "The model would learn to call tools that it was never shown. Add a tools column, or set the source's tools."
    ),
    "replies are trained to end in the stop token": "",
    "no single token stops a reply": "",
    "a text that is cut keeps the score": "",
}


def announce(config: DataConfig, spec: SourceSpec, source: OpenedSource) -> None:
    """Log the source's counts, and warn of its notes. Raises `DataError` if it loses more than any key asked for."""
    report = source.report()
    name = hide_secrets(f"Source {spec.name} ({', '.join(spec.path or ['in memory'])})")
    ignore = (config.ignore if spec.ignore is None else spec.ignore) or ()
    if isinstance(source, CachedSource) and (problem := refusal(source.votes, ignore)):
        raise DataError(f"{name}: {problem}")
    if config.overlong is None and isinstance(source, CachedSource):
        _check_overlong_share(config, name, source, report)
    outcome = f"{report['kept']} of {report['rows']} rows kept" + (f", {report['cut']} cut" if report["cut"] else "")
    outcome += f", as {report['samples']} samples" if report["samples"] != report["kept"] else ""
    outcome += "".join(f"; {text}" for text in describe_drops(report, report["dropped"]))
    outcome += "".join(f"; {count} parts dropped as {reason}" for reason, count in report["dropped_parts"].items())
    if not report["kept"]:
        fix = "Raise data.max_length, or see data.overlong." if "too_long" in report["dropped"] else "Check its rows."
        raise DataError(f"{name}, which {spec.key} names, is empty: {outcome}. {fix}")
    asked_for = {"transform", "bad_row", "false_label", *(["too_long"] if config.overlong else [])}
    is_surprise = {*report["dropped"], *report["dropped_parts"]} - asked_for
    logger.log(logging.WARNING if is_surprise else logging.INFO, "%s: %s", name, outcome)
    for note, count in report["notes"].items():
        for start in filter(note.startswith, _WARNED_NOTES):
            text = f"Source {spec.name}, {count} of {report['kept']} rows: {note}. {_WARNED_NOTES[start]}"
            warnings.warn(text.rstrip(), stacklevel=2)
    for text in source.warnings:
        warnings.warn(f"Source {spec.name}: {text}", stacklevel=2)


def describe_drops(report: dict[str, Any], reasons: Iterable[str]) -> list[str]:
    """A phrase for each of these reasons in the `dropped` and `locations` of a report."""
    return [f"{report['dropped'][why]} dropped as {why} (first {report['locations'][why][0]})" for why in reasons]


def _check_overlong_share(config: DataConfig, name: str, source: CachedSource, report: dict[str, Any]) -> None:
    if source.overlong_rows > _MOST_OVERLONG * report["rows"]:
        first = "".join(f", first {place}" for place in report["locations"].get("too_long", [])[:1])
        raise DataError(
            f"{name}: {source.overlong_rows} of {report['rows']} rows are too long for data.max_length="
            f"{config.max_length}{first}. That is more than {_MOST_OVERLONG:.0%}, so they are not dropped unasked. All "
            f"would fit data.max_length={source.fitting_length}. If the model cannot take that, set data.overlong=drop "
            f"or data.overlong=truncate. {FOR_SAVED_RUNS}"
        )
