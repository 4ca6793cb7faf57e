"""An image as a row gives it: a path, bytes, a data URL, a `{bytes, path}` value or a PIL image."""

import base64
import re
import stat
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import PIL.Image
from blake3 import blake3

from aligner_data.errors import BadRow, show
from aligner_data.images.pixels import Size, Unreadable, as_png, decode, size_of, upright

_MAX_FILE_BYTES = 2**30
_ADDRESS = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[A-Za-z0-9+/]{40}")  # JPEG, PNG, GIF and WebP
_SETTLED_AFTER_SECONDS = 2  # Until then, a coarse clock may hide a second change.


@dataclass(frozen=True, slots=True)
class Image:
    """What preparation knows of an image.

    Attributes:
        name: What messages call it.
        size: Its upright width and height.
        digest: Of its bytes, or of the pixels of a PIL image.
        content: Its file, its bytes or its pixels. None stands for a content that has to be taken from the row.
        stays_in_row: Whether its row is in memory and will be there at load, so that the cache needs no copy.
    """

    name: str
    size: Size
    digest: str
    content: Path | bytes | PIL.Image.Image | None = field(compare=False, repr=False)
    stays_in_row: bool = field(default=False, compare=False)

    def to_json(self) -> dict[str, Any]:
        """The image for the cache, which keeps it under its digest. A content that it needs is stored encoded."""
        stored: dict[str, Any] = {"name": self.name, "size": self.size}
        if isinstance(self.content, Path):
            stored["is_file"] = True
        elif not self.stays_in_row and self.content is not None:
            data = self.content if isinstance(self.content, bytes) else as_png(upright(self.content))
            stored["base64"] = base64.b64encode(data).decode()
        return stored

    @classmethod
    def from_json(cls, digest: str, stored: Mapping[str, Any]) -> "Image":
        """The reverse of `to_json`."""
        embedded = base64.b64decode(stored["base64"]) if "base64" in stored else None
        content = Path(stored["name"]) if stored.get("is_file") else embedded
        return cls(stored["name"], tuple(stored["size"]), digest, content)

    def pixels(self) -> PIL.Image.Image:
        """Decode the image. Raises `BadRow` if it cannot be read, or is no longer what preparation saw."""
        try:
            content = self.content
            if isinstance(content, Path):
                content = _read(content)
                if _digest(content) != self.digest:
                    content = None
            if content is None:
                raise Unreadable(
                    "has changed since the data was prepared. Put it back, or prepare the data again with verify=true"
                )
            return decode(content) if isinstance(content, bytes) else upright(content)
        except Unreadable as fault:
            raise BadRow(f"The image {self.name} {fault}.") from None


@dataclass
class ImageReader:
    """Reads the images that rows name, without decoding them.

    Attributes:
        token: What stands for an image in a text that has been through the chat template.
        rows_stay: Each image's `stays_in_row`.
    """

    token: str
    rows_stay: bool = False
    _seen: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)

    def take_seen(self) -> dict[str, tuple[str | None, str | None]]:
        """The stamp and the digest of each file that was asked for since the last call. A missing one has no digest."""
        seen, self._seen = self._seen, {}
        return seen

    def read(self, value: Any, folder: Path | None, name: str) -> Image:
        """The image that a row's value stands for. A relative path starts at `folder`. A file has its own `name`."""
        try:
            if isinstance(value, Mapping):
                name = f"{value['path']} {name}" if value.get("path") else name
                value = _from_base64(value["bytes"]) if isinstance(value["bytes"], str) else value["bytes"]
            elif isinstance(value, str) and (value.startswith("data:") or _BARE_BASE64.match(value)):
                value = _from_base64(value.rpartition(";base64,")[2])
            if isinstance(value, bytes | bytearray | memoryview):
                return Image(name, size_of(data := bytes(value)), _digest(data), data, self.rows_stay)
            if isinstance(value, PIL.Image.Image):
                return Image(name, *_size_and_digest(value), value, self.rows_stay)
            if not isinstance(value, str | Path):
                raise Unreadable(
                    f"is of the type {type(value).__name__}. Give a path, bytes, a data URL or a PIL image"
                )
            name = show(str(value))
            name = str(path := _path(str(value), folder))
            stamp = stamp_of(path)
            digest, size = _examine(path, stamp) if stamp else _examine.__wrapped__(path, stamp)
            self._seen[name] = stamp, digest
            if isinstance(size, str):
                raise Unreadable(size)
            return Image(name, size, str(digest), path)
        except Unreadable as fault:
            raise BadRow(f"The image {name} {fault}.") from None


def stamp_of(path: str | Path) -> str | None:
    """What changes when a file does, and can be had without reading it. None if the file has only just changed."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return "missing"
    is_settled = abs(time.time() - status.st_ctime) > _SETTLED_AFTER_SECONDS
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}" if is_settled else None


def digest_of_file(path: str | Path) -> str | None:
    """The digest that `ImageReader.take_seen` would have for the file as it is now."""
    try:
        return _digest(_read(Path(path)))
    except Unreadable:
        return None


def digest_of_pixels(image: PIL.Image.Image) -> str:
    """What stands for a PIL image in the digest of its row."""
    try:
        return _size_and_digest(image)[1]
    except Unreadable as fault:
        return str(fault)


@lru_cache(maxsize=1024)  # Several questions about one image are usually neighbours.
def _examine(path: Path, stamp: str | None) -> tuple[str | None, Size | str]:
    """The file's digest, and its size or else its fault."""
    digest = None
    try:
        digest = _digest(data := _read(path))
        return digest, size_of(data)
    except Unreadable as fault:
        return digest, str(fault)


def _size_and_digest(image: PIL.Image.Image) -> tuple[Size, str]:
    try:
        pixels = upright(image)
    except (OSError, ValueError) as error:  # Its file is read only now.
        raise Unreadable(f"cannot be decoded: {str(error).rstrip('.')}") from None
    return pixels.size, _digest(b"%d %d " % pixels.size + pixels.tobytes())


def _path(text: str, folder: Path | None) -> Path:
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    elif _ADDRESS.match(text):
        raise Unreadable("is an address, and nothing that a row names is fetched. Download it, and give its path")
    if (path := Path(text)).is_absolute():
        return path
    if folder is None:
        raise Unreadable("has a relative path in a remote file. Set data.image_folder to a local folder that has it")
    return folder / path


def _read(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_FILE_BYTES:
            raise Unreadable("is no ordinary file of at most 1 GiB")
        return path.read_bytes()
    except FileNotFoundError:
        raise Unreadable("does not exist. A relative path starts at data.image_folder, or at the data file") from None
    except (OSError, ValueError) as error:
        raise Unreadable(f"cannot be read: {getattr(error, 'strerror', error)}") from None


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise Unreadable("is not valid base64") from None


def _digest(data: bytes) -> str:
    return blake3(data).hexdigest(16)
