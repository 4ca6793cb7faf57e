"""Chooses a split. A file's name is only a hint, so it never decides in silence what is trained on."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from aligner_data.errors import FOR_SAVED_RUNS, ConfigError, suggest

if TYPE_CHECKING:
    from aligner_data.reading.files.remote import RemotePath

AnyPath: TypeAlias = "Path | RemotePath"

_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train|validation|valid|val|dev|test|eval|holdout|heldout)(?:ing|uation|set|s)?(?![a-z])"
)
_HUB_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}")
_FIX = "Name the files to read in a list or a narrower glob, and set no `split`."


def choose_split(split: str | None, names: Collection[str], place: object) -> str:
    """Check a split against those that the data has."""
    listed = ", ".join(names)
    if split is None:
        raise ConfigError(f"{place} has the splits {listed}. Choose one with the source's `split` key.")
    if split not in names:
        raise ConfigError(f"{place} has no split {split!r}, only {listed}. {suggest(split, names)}")
    return split


def refuse_split(split: str | None, place: object) -> None:
    """Check the split of data that has none. As in `datasets`, such data is all `train`."""
    if split not in (None, "train"):
        raise ConfigError(f"{place} has no splits, so split={split} cannot be chosen. Remove the source's `split`.")


def files_of_split(files: list[AnyPath], root: AnyPath, split: str | None, place: AnyPath) -> list[AnyPath]:
    """The files whose names below `root` say that they are of the split. Raises if any name leaves it in doubt."""
    hints = {file: _hints(_below(root, file)) for file in files}
    if not any(hints.values()):
        refuse_split(split, place)
        return files
    if split is None and len(set(hints.values())) == 1:
        return files
    splits = {file: _split_shown_by(hints[file]) for file in files}
    if unclear := [file for file in files if not splits[file]]:
        raise ConfigError(
            f"{place} holds {_listed(files, root)}. Names among them point to a split, but the split of "
            f"{_listed(unclear, root)} is not clear, so a test set could be trained on or a file lost. {_FIX}"
        )
    if split and (word := _SPLIT_WORD.fullmatch(split)):
        split = word[1]
    chosen = choose_split(split, sorted(set(splits.values())), f"{place}, which holds {_listed(files, root)},")
    return [file for file in files if splits[file] == chosen]


def refuse_several_splits(files: list[AnyPath], root: AnyPath, pattern: AnyPath) -> None:
    """Refuse a glob that matches more than its author can have meant. A name with no hint counts as `train`."""
    hints = {_hints(_below(root, file)) for file in files}
    if len({(_split_shown_by(each) or each) if each else "train" for each in hints}) > 1:
        raise ConfigError(
            f"{pattern} matches {_listed(files, root)}, whose names point to different splits, so a test set could be "
            f"trained on. Choose one with the source's `split` key, or name the files in a list. {FOR_SAVED_RUNS}"
        )


def _below(root: AnyPath, file: AnyPath) -> tuple[str, ...]:
    return file.parts[len(root.parts) :]


def _hints(parts: tuple[str, ...]) -> frozenset[frozenset[str]]:
    """The splits that each part of a path mentions: train_test_split/test.jsonl gives {train, test} and {test}."""
    hints = set()
    for part in parts:
        shard = _HUB_SHARD.match(part)
        if shard and _SPLIT_WORD.match(shard[1]) and not _SPLIT_WORD.fullmatch(shard[1]):
            hints.add(frozenset([shard[1]]))  # the hub's own name for it, such as train_sft
        elif words := _SPLIT_WORD.findall(part.lower()):
            hints.add(frozenset(words))
    return frozenset(hints)


def _split_shown_by(hints: frozenset[frozenset[str]]) -> str:
    """The one split that every hint allows, or "" if there is no such one."""
    allowed = frozenset.intersection(*hints) if hints else frozenset()
    return min(allowed) if len(allowed) == 1 else ""


def _listed(files: Iterable[AnyPath], root: AnyPath) -> str:
    names = ["/".join(_below(root, file)) for file in files]
    return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
