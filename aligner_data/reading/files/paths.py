"""Turns a source's paths, globs and folders into its files, in an order that is the same wherever they lie."""

import glob
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from aligner_data.errors import ConfigError, DataError, suggest
from aligner_data.reading.files.data_file import DataFile, LocalFile
from aligner_data.reading.files.formats import format_by_name, formats_that_take, is_named_as_data
from aligner_data.reading.files.remote import RemoteFile, RemotePath
from aligner_data.reading.files.splits import AnyPath, choose_split, files_of_split, warn_of_several_splits
from aligner_data.reading.files.urls import is_url

__all__ = ["find_files", "is_url"]

logger = logging.getLogger(__name__)

_HIDDEN = (".", "_")
_README_OR_LICENCE = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)
_METADATA = re.compile(r"dataset_(infos?|dict)\.json")
_EXCEL_LOCK = re.compile(r"~\$.*\.xlsx", re.IGNORECASE)


def find_files(
    paths: Sequence[str], split: str | None, format: str | None, storage_options: Mapping[str, Any]
) -> tuple[DataFile, ...]:
    """List a source."""
    files = [file for path in paths for file in _files_of(_parsed(path, storage_options), split, format)]
    for file, count in Counter(files).items():
        if count > 1:
            raise ConfigError(f"{file} is in one source {count} times. List it once; data.blend can give it a weight.")
    files = files if format else _with_partners(files)
    return tuple(LocalFile(file) if isinstance(file, Path) else RemoteFile(file) for file in files)


def _parsed(path: str, storage_options: Mapping[str, Any]) -> AnyPath:
    path = path.removeprefix("file://")
    return RemotePath.of(path, storage_options) if is_url(path) else Path(path).absolute()


def _files_of(path: AnyPath, split: str | None, format: str | None) -> list[AnyPath]:
    try:
        if path.is_dir():
            return _files_of_folder(path, split, format)
        if path.is_file():
            return files_of_split([path], path.parent, split, path) if split else [path]
        if isinstance(path, Path) and path.exists():
            raise DataError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
        if isinstance(path, Path) and (binary := path.with_name(path.name + ".bin")).is_file():
            return _files_of(binary, split, format)
        root, matches = _expand(path)
        # A pattern with ** matches a folder and also what is in it.
        parents = {match.parent for match in matches}
        matches = [match for match in _by_name(matches) if match not in parents and not _is_no_data(match, format)]
        if not split:
            warn_of_several_splits(matches, root, path)
        elif matches and not all(match.is_dir() for match in matches):
            matches, split = files_of_split(matches, root, split, path), None
        files = [file for match in matches for file in _files_of_match(match, split, format)]
    except OSError as error:
        raise DataError(f"{error.filename or path} cannot be read: {error.strerror}.") from None
    if not files:
        raise DataError(f"{path} matches no file. Check the pattern.")
    return files


def _expand(path: AnyPath) -> tuple[AnyPath, list[Any]]:
    """The folder in which a glob starts, and its matches. Raises if the path is no glob, as it does not exist."""
    root: AnyPath
    if isinstance(path, RemotePath):
        if any(glob.escape(part) != part for part in path.parts):
            return path.expand()
        root = path.parent
    else:
        # The folders that exist are taken literally, since their names may hold [ or ].
        root = start = next(parent for parent in path.parents if parent.is_dir())
        pattern = str(path.relative_to(start))
        if glob.escape(pattern) != pattern:
            return root, [start / name for name in glob.glob(pattern, root_dir=start, recursive=True)]  # noqa: PTH207
    hint = ""
    with suppress(DataError):  # a server may give files and list no folder
        if any(root.parts):
            hint = suggest(path.parts[len(root.parts)], [each.name for each in root.iterdir()])
    raise DataError(f"{path} does not exist. {hint if hint.startswith('Did') else 'Check the path.'}")


def _files_of_match(match: AnyPath, split: str | None, format: str | None) -> list[AnyPath]:
    if isinstance(match, Path) and match.is_symlink() and not match.exists():
        raise DataError(f"{match} is a link to a file that does not exist. Restore the file or remove the link.")
    return _files_of(match, split, format)


def _files_of_folder(folder: AnyPath, split: str | None, format: str | None) -> list[AnyPath]:
    if _holds(folder, "dataset_dict.json"):
        names = _saved_names(folder / "dataset_dict.json", "splits")
        return _files_of(folder / choose_split(split, names, folder), None, format)
    files = list(_walk(folder, format))
    if not files and not _is_saved_dataset(folder):
        raise DataError(
            f"{folder} holds no data file{f' of the format {format}' if format else ''}. Name the files with a glob if "
            "their extension is unusual. For .txt or .xlsx files, set the source's `format` to lines, document or xlsx."
        )
    return files_of_split(files, folder, None if split == folder.name else split, folder)


def _walk(folder: AnyPath, format: str | None) -> Iterator[AnyPath]:
    if _is_saved_dataset(folder):
        for name in _saved_names(folder / "state.json", "_data_files"):
            yield from _files_of(folder / name, None, format)
        return
    for path in _by_name(folder.iterdir()):
        if _is_no_data(path, format):
            continue
        if path.name.startswith(_HIDDEN):
            if not path.is_dir() or _holds_data(path, format):
                logger.warning("%s is left out, as its name starts with %r. List it to read it.", path, path.name[0])
        elif path.is_dir():
            yield from _walk(path, format)
        elif is_named_as_data(path.name, format):
            yield from _files_of_match(path, None, format)
        elif format:
            logger.warning("%s is left out, as its extension is not one of the format %s.", path, format)
        elif formats := formats_that_take(path.name):
            logger.warning("%s is left out. To read it, set the source's `format` to %s.", path, " or ".join(formats))
        else:
            logger.warning("%s is left out, as its extension is not a data file's. List it by name to read it.", path)


def _is_no_data(path: AnyPath, format: str | None) -> bool:
    """Whether the file only describes the data, or is a marker such as _SUCCESS."""
    name = path.name
    is_readme = _README_OR_LICENCE.fullmatch(name) is not None
    # Under a format of plain text, README.txt has a data file's extension.
    if _METADATA.fullmatch(name) or (is_readme and is_named_as_data(name, format) and not is_named_as_data(name, None)):
        logger.warning("%s is left out, as it describes a data set. List it by name to read it.", path)
        return True
    is_named_as_other = is_readme or name.startswith(_HIDDEN) or name.lower().endswith(".md")
    if is_named_as_other and not is_named_as_data(name, format):
        return not path.is_dir()
    return _EXCEL_LOCK.fullmatch(name) is not None


def _by_name(paths: Iterable[AnyPath]) -> list[AnyPath]:
    return sorted(paths, key=lambda path: path.parts)


def _holds(folder: AnyPath, name: str) -> bool:
    if isinstance(folder, RemotePath):
        folder.iterdir()  # one listing answers for every name
    return (folder / name).is_file()


def _holds_data(folder: AnyPath, format: str | None) -> bool:
    if isinstance(folder, Path):
        return any(is_named_as_data(path.name, format) for path in folder.rglob("*"))
    return any(_holds_data(p, format) if p.is_dir() else is_named_as_data(p.name, format) for p in folder.iterdir())


def _is_saved_dataset(folder: AnyPath) -> bool:
    return _holds(folder, "state.json") and _holds(folder, "dataset_info.json")


def _saved_names(path: AnyPath, key: str) -> list[str]:
    """The splits or the files that `save_to_disk` listed under `key`."""
    saved = path.read_bytes()
    try:
        return [each if isinstance(each, str) else each["filename"] for each in json.loads(saved)[key]]
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{path} is not as `save_to_disk` writes it. Save the data set again.") from None


def _with_partners(files: list[AnyPath]) -> list[AnyPath]:
    """The files, with each Megatron pair as its .bin and then its .idx."""
    completed: list[AnyPath] = []
    for file in files:
        if not (format_by_name(file.name) or "").startswith("megatron"):
            completed.append(file)
            continue
        if not isinstance(file, Path):
            raise DataError(f"{file} is Megatron data, which is read through a memory map. Copy the pair to a disk.")
        for half in (file.with_suffix(".bin"), file.with_suffix(".idx")):
            if not half.is_file():
                raise DataError(f"{half} does not exist. Megatron data is a .bin and an .idx file of the same name.")
            completed.append(half)
    return list(dict.fromkeys(completed))
