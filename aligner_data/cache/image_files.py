"""Keeps a source's units in step with the image files that its rows name.

A unit lists those files as they were. If one differs now, its piece gets another key, so no unit is ever rewritten
under a job that is reading it.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import orjson

from aligner_data.cache.array_file import Arrays
from aligner_data.cache.fingerprints import digest
from aligner_data.cache.index import FILE, LINES_BEFORE, Index
from aligner_data.cache.pieces import SourcePiece
from aligner_data.cache.remember import remembered
from aligner_data.images.image import digest_of_file, stamp_of
from aligner_data.reading.records.source import Source

_THREADS = 16  # A network file system answers many questions at once as quickly as one.


class WatchedImages:
    """The image files of one source. With `verify`, their bytes are compared whatever their stamps say."""

    def __init__(self, source: Source, cache_dir: Path, *, verify: bool) -> None:
        self._cache_dir, self._verify = cache_dir, verify
        self._folders = [str(source.folder_of_images(file)) for file in range(max(len(source.files), 1))]
        self._changes: dict[tuple[int, int], str] = {}  # by a piece's file and first line
        self._unchanged: set[Path] = set()

    @property
    def key(self) -> str:
        """Covers where relative paths start, and the changes that were followed."""
        return digest(self._folders, sorted(self._changes.items()))

    def pieces(self, pieces: list[SourcePiece]) -> list[SourcePiece]:
        """The pieces, with digests that cover their share of `key`."""
        return [
            replace(each, digest=digest(each.digest, self._folders[each.file], self._changes.get(_place(each))))
            for each in pieces
        ]

    def follow_changes(self, index: Index) -> list[str]:
        """Move `key` on if files differ from what the index's units were made from, and give those files."""
        units = [unit for unit in range(len(index)) if index.path_of(unit) not in self._unchanged]
        with ThreadPoolExecutor(_THREADS) as pool:
            found = list(pool.map(lambda unit: self._differences(index, unit), units))
        for unit, differences in zip(units, found, strict=True):
            place = index.units.item(unit, FILE), index.units.item(unit, LINES_BEFORE)
            if differences:
                self._changes[place] = digest(self._changes.get(place), sorted(differences.items()))
            else:
                self._unchanged.add(index.path_of(unit))
        return [path for differences in found for path in differences]

    def _differences(self, index: Index, unit: int) -> dict[str, str | None]:
        stored = index.read_unit(unit)
        files = orjson.loads(stored.arrays["image_files"].data) if stored else {}
        stamps = {path: stamp_of(path) for path in files}
        doubted = [path for path, stamp in stamps.items() if self._verify or not stamp or stamp != files[path][0]]

        def changed() -> Iterator[tuple[str, str | None]]:
            return ((path, now) for path in doubted if (now := digest_of_file(path)) != files[path][1])

        if not doubted or self._verify or not all(stamps.values()):
            return dict(changed())
        # A copy of the files has other stamps, and should be read only at its first start.
        key = ["image files", [(path, stamps[path], files[path][1]) for path in doubted]]
        return dict(remembered(self._cache_dir, key, lambda: Arrays({}, dict(changed()))).metadata)


def _place(piece: SourcePiece) -> tuple[int, int]:
    return piece.file, piece.lines_before
