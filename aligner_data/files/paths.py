"""Turns a source's paths, globs and folders into its files, in an order that is the same on every machine."""

import glob
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from aligner_data.errors import ConfigError, DataError, suggest
from aligner_data.files.formats import format_of, is_named_as_data
from aligner_data.files.splits import choose_split, files_of_split, warn_of_several_splits

logger = logging.getLogger(__name__)

_HIDDEN = (".", "_")
_DOCUMENTATION = re.compile(r"(readme|licen[cs]e)(\.\w+)?|.*\.md", re.IGNORECASE)
_METADATA = re.compile(r"dataset_(infos?|dict)\.json")


def find_files(paths: Sequence[str], split: str | None) -> tuple[Path, ...]:
    """The files of each path in turn. Those of a glob or a folder are sorted by name."""
    files = [file for path in paths for file in _files_of(Path(path), split)]
    for file, count in Counter(files).items():
        if count > 1:
            raise ConfigError(f"{file} is in one source {count} times. List it once; data.blend can give it a weight.")
    return tuple(_with_partners(files))


def _files_of(path: Path, split: str | None) -> list[Path]:
    try:
        if path.is_dir():
            return _files_of_folder(path, split)
        if path.is_file():
            return files_of_split([path], path.parent, split, path) if split else [path]
        if path.exists():
            raise DataError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
        if (binary := path.with_name(path.name + ".bin")).is_file():
            return _files_of(binary, split)
        # The folders that exist are taken literally, since their names may hold [ or ].
        root = next(parent for parent in path.parents if parent.is_dir())
        pattern = str(path.relative_to(root))
        if glob.escape(pattern) == pattern:
            missing = Path(pattern).parts[0]
            hint = suggest(missing, [each.name for each in root.iterdir()])
            raise DataError(f"{path} does not exist. {hint if hint.startswith('Did') else 'Check the path.'}")
        matches = sorted(root / name for name in glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
        # A pattern with ** matches a folder and also what is in it.
        parents = {match.parent for match in matches}
        matches = [match for match in matches if match not in parents and not _is_no_data(match)]
        if not split:
            warn_of_several_splits(matches, root, path)
        elif matches and not all(match.is_dir() for match in matches):
            matches, split = files_of_split(matches, root, split, path), None
        files = [file for match in matches for file in _files_of_match(match, split)]
    except OSError as error:
        raise DataError(f"{error.filename or path} cannot be read: {error.strerror}.") from None
    if not files:
        raise DataError(f"{path} matches no file. Check the pattern.")
    return files


def _files_of_match(match: Path, split: str | None) -> list[Path]:
    if match.is_symlink() and not match.exists():
        raise DataError(f"{match} is a link to a file that does not exist. Restore the file or remove the link.")
    return _files_of(match, split)


def _files_of_folder(folder: Path, split: str | None) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        names = _saved_names(folder / "dataset_dict.json", "splits")
        return _files_of(folder / choose_split(split, names, folder), None)
    files = list(_walk(folder))
    if not files and not _is_saved_dataset(folder):
        raise DataError(f"{folder} holds no data file. Name the files with a glob if their extension is unusual.")
    return files_of_split(files, folder, None if split == folder.name else split, folder)


def _walk(folder: Path) -> Iterator[Path]:
    if _is_saved_dataset(folder):
        for name in _saved_names(folder / "state.json", "_data_files"):
            yield from _files_of(folder / name, None)
        return
    for path in sorted(folder.iterdir()):
        if _is_no_data(path):
            continue
        if path.name.startswith(_HIDDEN):
            if not path.is_dir() or any(map(is_named_as_data, path.rglob("*"))):
                logger.warning("%s is left out, as its name starts with %r. List it to read it.", path, path.name[0])
        elif path.is_dir():
            yield from _walk(path)
        elif is_named_as_data(path):
            yield from _files_of_match(path, None)
        else:
            logger.warning("%s is left out, as its extension is not a data file's. List it by name to read it.", path)


def _is_no_data(path: Path) -> bool:
    """Whether the file only describes the data, or is a marker such as _SUCCESS."""
    if _METADATA.fullmatch(path.name):
        logger.warning("%s is left out, as it describes a data set. List it by name to read it.", path)
        return True
    is_named_as_other = path.name.startswith(_HIDDEN) or _DOCUMENTATION.fullmatch(path.name) is not None
    return is_named_as_other and not is_named_as_data(path) and not path.is_dir()


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _saved_names(path: Path, key: str) -> list[str]:
    """The splits or the files that `save_to_disk` listed under `key`."""
    try:
        return [each if isinstance(each, str) else each["filename"] for each in json.loads(path.read_bytes())[key]]
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{path} is not as `save_to_disk` writes it. Save the data set again.") from None


def _with_partners(files: list[Path]) -> list[Path]:
    """The files, with each Megatron pair as its .bin and then its .idx."""
    completed = []
    for file in files:
        if not format_of(file).startswith("megatron"):
            completed.append(file)
            continue
        for half in (file.with_suffix(".bin"), file.with_suffix(".idx")):
            if not half.is_file():
                raise DataError(f"{half} does not exist. Megatron data is a .bin and an .idx file of the same name.")
            completed.append(half)
    return list(dict.fromkeys(completed))
