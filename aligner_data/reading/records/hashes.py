"""64-bit hashes of a row. Each is a stored format: it decides a hold-out, or goes into a data state.

Each function takes the parts of one row, as `Source.examples` returns them, and passes over those that were dropped.
"""

import json
import marshal
import struct
from collections.abc import Collection, Sequence
from hashlib import sha256
from typing import Any

from xxhash import xxh3_64_intdigest

from aligner_data.errors import Dropped
from aligner_data.reading.records.chat.transcripts import read_transcript
from aligner_data.reading.records.example import Chat, Example, Plain, Side, Tokens
from aligner_data.reading.records.keys import PROMPT_ROLES
from aligner_data.reading.records.lookup import folded

Parts = Sequence[Example | Dropped]
_CALL_KEYS = ("tool_calls", "name", "tool_call_id")
_SETTINGS_TO_REMEMBER = 256
_recent_settings: dict[bytes, str] = {}
_ASCII = bytes(range(128))
_FOLDED_ASCII = bytes(32 if code < 128 and chr(code).isspace() else code for code in range(256)).lower()
_first_64_bits = struct.Struct("<Q").unpack_from


def listed_or_text(value: Any) -> Any:
    """What stands in JSON for a value that it lacks. A set is sorted if each process would order it differently."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, set | frozenset) or all(isinstance(item, int | float) for item in value):
        return str(value)
    items = "{" + ", ".join(sorted(map(repr, value))) + "}"
    return items if type(value) is set else f"{type(value).__name__}({items})"


to_json = json.JSONEncoder(default=listed_or_text).encode


def content_hash(parts: Parts) -> int:
    """All that a row says as it is read. Extras, such as an id, are left out, so that duplicates hash alike."""
    texts: list[str] = []
    for part in parts:
        if not isinstance(part, Example):
            continue
        for side in part.own_sides or part.sides:
            if type(side) is Chat:
                for message in side.messages:
                    texts += (message["role"], message["content"])
                    if len(message) > 2:
                        texts += (message.get("reasoning_content", ""), to_json([*map(message.get, _CALL_KEYS)]))
                if side.untrained or side.tools or side.untrained_ranges or side.template_kwargs or side.ends_open:
                    texts += _settings_of(side)
                if side.images:
                    texts += [image.digest for image in side.images]
            elif isinstance(side, Plain):
                # As the turns that they could be, so that string_prompts moves no row across the hold-out.
                for role, text in (("user", side.prompt), ("assistant", side.completion)):
                    texts += [role, text] if text else []
                texts += [image.digest for image in side.images]
            elif isinstance(side, Tokens):
                texts += (ids_as_text(side.ids), "" if side.loss_mask is None else side.loss_mask.tobytes().hex())
        if part.values:
            texts.append(to_json(part.values))
    return xxh3_64_intdigest("\0".join(texts).encode("utf-8", "surrogatepass"))


def _settings_of(chat: Chat) -> list[str]:
    """Nothing for a chat whose only untrained messages are its prompt's, which have no reply among them."""
    untrained = [index for index in sorted(chat.untrained) if chat.messages[index]["role"] == "assistant"]
    ranges = sorted((chat.untrained_ranges or {}).items())
    settings = [chat.tools, untrained, sorted(chat.weightless), ranges, chat.template_kwargs, chat.ends_open]
    if not any(settings):
        return []
    try:
        key = marshal.dumps(settings, 2)  # far quicker than JSON, and most files repeat their lists of tools
    except ValueError:
        return [to_json(settings)]
    if (text := _recent_settings.get(key)) is None:
        if len(_recent_settings) >= _SETTINGS_TO_REMEMBER:
            _recent_settings.clear()
        text = _recent_settings[key] = to_json(settings)
    return [text]


def details_hash(parts: Parts, ignore: Collection[str] = ()) -> int:
    """What `content_hash` leaves out of a row and a transform may have set, except for the columns in `ignore`."""
    details = [
        [{key: value for key, value in part.extras.items() if folded(key) not in ignore}, part.group]
        for part in parts
        if isinstance(part, Example)
    ]
    return xxh3_64_intdigest(to_json(details).encode())


def prompt_hash(parts: Parts) -> int:
    """The first part's first user turn, or its plain prompt or text, whatever its letter case and spacing."""
    for part in parts:
        if isinstance(part, Example):
            side = part.sides[0]
            messages = side.messages if isinstance(side, Chat) else _as_messages(side)
            for message in messages:
                if message["role"] == "user":
                    return _first_64_bits(sha256(_normalised(part.hashed_prompt or message["content"])).digest())[0]
            return stable_hash(_normalised(messages[0]["content"]))
    raise ValueError("A row with no example has no prompt.")


def turns_hash(parts: Parts) -> int:
    """All system and user turns of all parts, whatever their letter case and spacing."""
    texts: list[bytes] = []
    for part in parts:
        if isinstance(part, Example):
            messages = _as_messages(part.sides[0])
            for message in [each for each in messages if each["role"] in PROMPT_ROLES] or messages:
                texts += (message["role"].replace("developer", "system").encode(), _normalised(message["content"]))
            texts += [image.digest.encode() for image in getattr(part.sides[0], "images", ())]
    return stable_hash(b"\0".join(texts))


def group_hash(parts: Parts) -> int:
    """The value of the column that `hold_out_by` names, which all parts share."""
    for part in parts:
        if isinstance(part, Example) and part.group is not None:
            return stable_hash(part.group.encode(errors="surrogatepass"))
    raise ValueError("The row has no group, as its source was made without hold_out_by.")


def _as_messages(side: Side) -> list[dict[str, Any]]:
    """The turns that a side would be under `string_prompts=chat`, or at least those of its prompt."""
    if isinstance(side, Chat):
        return side.messages
    if isinstance(side, Tokens):
        return side.prompt or [{"role": "user", "content": ids_as_text(side.ids[: side.prompt_length() or None])}]
    text = side.prompt or side.completion
    transcript = read_transcript(text)
    return transcript.messages if transcript else [{"role": "user", "content": text}]


def ids_as_text(ids: Any) -> str:
    """The ids in one spelling, whatever their type."""
    return ids.astype("<i8").data.hex()


def _normalised(text: str) -> bytes:
    """The text in UTF-8, case-folded and stripped, with each run of white space made one space."""
    data = text.encode()
    if not text.isascii():
        others = data.translate(None, _ASCII).decode()
        if not others.isprintable() or others.casefold() != others:
            return " ".join(text.casefold().split()).encode()
    # Only ASCII is left to fold, which needs no object for each word.
    pieces = data.translate(_FOLDED_ASCII).rsplit(b"  ")
    return pieces[0].strip() if len(pieces) == 1 else b" ".join(filter(None, map(bytes.strip, pieces)))


def stable_hash(data: bytes) -> int:
    """The first 64 bits of the SHA-256."""
    return _first_64_bits(sha256(data).digest())[0]
