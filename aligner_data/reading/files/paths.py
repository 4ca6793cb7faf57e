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

from aligner_data.errors import FOR_SAVED_RUNS, ConfigError, DataError, suggest
from aligner_data.reading.files.data_file import DataFile, LocalFile
from aligner_data.reading.files.formats import cannot_be_opened, format_by_name, formats_that_take, is_named_as_data
from aligner_data.reading.files.splits import AnyPath, choose_split, files_of_split, refuse_several_splits
from aligner_data.reading.files.urls import is_url

logger = logging.getLogger(__name__)

_HIDDEN = (".", "_")
_NEEDS_FORMAT = "it is read only if you set the source's `format` to"
_README_OR_LICENCE = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)
_METADATA = re.compile(r"dataset_(infos?|dict)\.json")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_EXCEL_LOCK = re.compile(r"~\$.*\.xlsx", re.IGNORECASE)


class Listing:
    """Finds the files of one source, whose `format` decides the extensions that a folder gives.

    `left_out` has each file or folder that was passed over, with the reason. Markers such as _SUCCESS are not in it.
    """

    def __init__(self, format: str | None, rules_version: int) -> None:
        self._format, self._has_new_rules = format, rules_version > 1
        self.left_out: dict[str, str] = {}

    def files(self, paths: Sequence[str], split: str | None, options: Mapping[str, Any]) -> tuple[DataFile, ...]:
        """The files of each path in turn. Those of a glob or a folder are sorted by name."""
        files = [file for path in paths for file in self._files_of(_parsed(path, options), split)]
        for file, count in Counter(files).items():
            if count > 1:
                raise ConfigError(f"{file} is in one source {count} times. List it once; data.blend can weight it.")
            self.left_out.pop(str(file), None)
        for name, reason in self.left_out.items():
            if reason.startswith(_NEEDS_FORMAT):  # It may be notes or data.
                logger.warning("%s is left out, as %s.", name, reason)
        files = files if self._format else _with_partners(files)
        return tuple(LocalFile(file) if isinstance(file, Path) else file.as_file() for file in files)

    def _files_of(self, path: AnyPath, split: str | None) -> list[AnyPath]:
        if path.is_dir():
            return self._files_of_folder(path, split)
        if path.is_file():
            return files_of_split([path], path.parent, split, path) if split else [path]
        if isinstance(path, Path):
            if path.exists():
                raise DataError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
            if path.is_symlink():
                raise DataError(f"{path} is a link to a file that does not exist. Restore the file or remove the link.")
            if (binary := path.with_name(path.name + ".bin")).is_file():
                return self._files_of(binary, split)
        return self._files_of_glob(path, split)

    def _files_of_glob(self, pattern: AnyPath, split: str | None) -> list[AnyPath]:
        root, matches = _expand(pattern)
        # A pattern with ** matches a folder and also what is in it.
        parents = {match.parent for match in matches}
        matches = [match for match in _by_name(matches) if match not in parents and not self._is_no_data(match)]
        if not split and self._has_new_rules:
            refuse_several_splits(matches, root, pattern)
        elif split and not all(match.is_dir() for match in matches):
            matches, split = self._of_split(matches, root, split, pattern), None
        if files := [file for match in matches for file in self._files_of(match, split)]:
            return files
        raise DataError(f"{pattern} matches no file. Check the pattern.")

    def _files_of_folder(self, folder: AnyPath, split: str | None) -> list[AnyPath]:
        if _holds(folder, "dataset_dict.json"):
            names = _saved_names(folder / "dataset_dict.json", "splits")
            return self._files_of(folder / choose_split(split, names, folder), None)
        files = list(self._walk(folder))
        if not files and not _is_saved_dataset(folder):
            raise DataError(
                f"{folder} holds no data file{f' of the format {self._format}' if self._format else ''}. Name the "
                "files with a glob if their extension is unusual. For .txt or .xlsx files, set the source's `format` "
                "to lines, document or xlsx."
            )
        files = self._of_split(files, folder, None if split == folder.name else split, folder)
        if closed := next(filter(self._cannot_be_opened, files), None):
            raise DataError(
                f"{closed} may hold data, but cannot be opened. Unpack it or convert it, or name the files to read in "
                f"the source's `path`. {FOR_SAVED_RUNS}"
            )
        return files

    def _walk(self, folder: AnyPath) -> Iterator[AnyPath]:
        if _is_saved_dataset(folder):
            for name in _saved_names(folder / "state.json", "_data_files"):
                yield from self._files_of(folder / name, None)
            return
        for path in _by_name(folder.iterdir()):
            if self._is_no_data(path):
                continue
            if path.name.startswith(_HIDDEN):
                self.left_out[str(path)] = f"its name starts with {path.name[0]!r}"
            elif path.is_dir():
                yield from self._walk(path)
            elif is_named_as_data(path.name, self._format) or self._cannot_be_opened(path):
                yield from self._files_of(path, None)
            elif not self._format and (formats := formats_that_take(path.name)):
                self.left_out[str(path)] = f"{_NEEDS_FORMAT} {' or '.join(formats)}"
            else:
                self.left_out[str(path)] = f"its extension is not that of a {self._format or 'data'} file"

    def _of_split(self, files: list[AnyPath], root: AnyPath, split: str | None, place: AnyPath) -> list[AnyPath]:
        chosen = files_of_split(files, root, split, place)
        others = _by_name(set(files).difference(chosen))
        self.left_out.update(dict.fromkeys(map(str, others), f"it is not of the split {split}"))
        return chosen

    def _cannot_be_opened(self, path: AnyPath) -> bool:
        return self._has_new_rules and cannot_be_opened(path.name, self._format)

    def _is_no_data(self, path: AnyPath) -> bool:
        """Whether the file only describes the data, or is a marker such as _SUCCESS."""
        name = path.name
        is_readme, is_data = _README_OR_LICENCE.fullmatch(name), is_named_as_data(name, self._format)
        # Under a format of plain text, README.txt has a data file's extension.
        if _METADATA.fullmatch(name) or (is_readme and is_data and not is_named_as_data(name, None)):
            self.left_out[str(path)] = "it describes a data set"
            return True
        if (is_readme or name.startswith(_HIDDEN)) and not is_data:
            return not path.is_dir()
        if name.lower().endswith(".md") and not is_data and not path.is_dir():
            self.left_out[str(path)] = "it is Markdown" if self._format else f"{_NEEDS_FORMAT} document"
            return True
        return _EXCEL_LOCK.fullmatch(name) is not None


def _parsed(path: str, storage_options: Mapping[str, Any]) -> AnyPath:
    if not is_url(path := path.removeprefix("file://")):
        return Path(path).absolute()
    from aligner_data.reading.files.remote import RemotePath  # it imports fsspec

    return RemotePath.of(path, storage_options)


def _expand(path: AnyPath) -> tuple[AnyPath, list[Any]]:
    """The folder in which a glob starts, and its matches. Raises if the path is no glob, as it does not exist."""
    root: AnyPath
    if not isinstance(path, Path):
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
    hint = hint if hint.startswith("Did") else "Check the path."
    # A config has made the path absolute, so owner/name lies two levels below the last folder that exists, or ours.
    name, is_two_deep = "/".join(path.parts[-2:]), path.parent.parent in (root, Path.cwd())
    if isinstance(path, Path) and is_two_deep and _HUB_NAME.fullmatch(name) and not format_by_name(path.name):
        hint += f" For a data set on the Hugging Face hub, write hf://datasets/{name}."
    raise DataError(f"{path} does not exist. {hint}")


def _by_name(paths: Iterable[AnyPath]) -> list[AnyPath]:
    return sorted(paths, key=lambda path: path.parts)


def _holds(folder: AnyPath, name: str) -> bool:
    return (folder / name).is_file() if isinstance(folder, Path) else name in folder.children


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
