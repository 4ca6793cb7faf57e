"""Turns a source's paths, globs and folders into its files, in an order that is the same on every machine."""

import glob
import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from aligner_data.errors import ConfigError, DataError, suggest
from aligner_data.records.formats import format_of, is_named_as_data

logger = logging.getLogger(__name__)

_NOT_DATA = re.compile(r"[._].*|(readme|licen[cs]e)(\.\w+)?|.*\.md|dataset_infos?\.json", re.IGNORECASE)
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|test|eval)(?![a-z])")
_HUB_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}")


def find_files(paths: Sequence[str], split: str | None) -> tuple[Path, ...]:
    """The files of each path in turn. Those of a glob or a folder are sorted by name."""
    files = [file for path in paths for file in _files_of(Path(path), split)]
    for file, count in Counter(files).items():
        if count > 1:
            raise ConfigError(f"{file} is in one source {count} times. List it once; data.blend can give it a weight.")
    return tuple(_with_partners(files))


def choose_split(split: str | None, names: Collection[str], place: object) -> str:
    """`split`, once it is known to be one of the `names` that `place` offers."""
    listed = ", ".join(names)
    if split is None:
        raise ConfigError(f"{place} has the splits {listed}. Choose one with the source's `split` key.")
    if split not in names:
        raise ConfigError(f"{place} has no split {split!r}, only {listed}. {suggest(split, names)}")
    return split


def refuse_split(split: str | None, place: object) -> None:
    """Raise if a split is asked of data that has none. As in `datasets`, such data is all `train`."""
    if split not in (None, "train"):
        raise ConfigError(f"{place} has no splits, so split={split} cannot be chosen. Remove the source's `split`.")


def _files_of(path: Path, split: str | None) -> list[Path]:
    try:
        if path.is_dir():
            return _files_of_folder(path, split)
        if path.is_file():
            return _of_split([path], path.parent, split, path) if split else [path]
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
        matches = [match for match in matches if not _NOT_DATA.fullmatch(match.name)]
        if split and matches and not any(match.is_dir() for match in matches):
            matches, split = _of_split(matches, root, split, path), None
        files = [file for match in matches for file in _files_of_match(match, split)]
    except OSError as error:
        raise DataError(f"{error.filename or path} cannot be read: {error.strerror}.") from None
    if not files:
        raise DataError(f"{path} matches no file. Check the pattern.")
    # A pattern with ** matches a folder and also the files in it.
    return list(dict.fromkeys(files))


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
    return _of_split(files, folder, None if split == folder.name else split, folder)


def _of_split(files: list[Path], root: Path, split: str | None, place: Path) -> list[Path]:
    """The files whose names below `root` say that they are of the split."""
    splits = {file: _split_named_by(file.relative_to(root)) for file in files}
    names = sorted({name for name in splits.values() if name})
    # Reading a folder of several splits whole would train on its test set.
    if len(names) > 1 or (names and split):
        chosen = choose_split(split, names, place)
        return [file for file in files if splits[file] == chosen]
    refuse_split(split, place)
    return files


def _walk(folder: Path) -> Iterator[Path]:
    if _is_saved_dataset(folder):
        for name in _saved_names(folder / "state.json", "_data_files"):
            yield from _files_of(folder / name, None)
        return
    for path in sorted(folder.iterdir()):
        if _NOT_DATA.fullmatch(path.name) or path.name == "dataset_dict.json":
            continue
        if path.is_dir():
            yield from _walk(path)
        elif is_named_as_data(path):
            yield from _files_of_match(path, None)
        else:
            logger.warning("%s is left out, as its extension is not a data file's. List it by name to read it.", path)


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _saved_names(path: Path, key: str) -> list[str]:
    """The splits or the files that `save_to_disk` listed under `key`."""
    try:
        return [each if isinstance(each, str) else each["filename"] for each in json.loads(path.read_bytes())[key]]
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{path} is not as `save_to_disk` writes it. Save the data set again.") from None


def _split_named_by(relative: Path) -> str | None:
    for part in relative.parts:
        if word := _SPLIT_WORD.search(part.lower()):
            shard = _HUB_SHARD.match(part)
            return shard[1] if shard and shard[1].startswith(word[1]) else word[1]
    return None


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
