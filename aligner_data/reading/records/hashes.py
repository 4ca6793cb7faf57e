"""64-bit hashes of a row. Each is a stored format: it decides a hold-out, or goes into a data state.

Each function takes the parts of one row, as `Source.examples` returns them, and passes over those that were dropped.
"""

import json
import struct
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from aligner_data.errors import Dropped
from aligner_data.reading.records.chat.messages import read_transcript
from aligner_data.reading.records.example import Chat, Example, Plain, Side, Tokens

Parts = Sequence[Example | Dropped]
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
    """What a row says, before any correction. Extras, such as an id, are left out, so that duplicates hash alike."""
    texts: list[str] = []
    for part in parts:
        if not isinstance(part, Example):
            continue
        for side in (part.uncorrected or part).sides:
            if isinstance(side, Chat):
                for message in side.messages:
                    texts += (message["role"], message["content"])
                    if "tool_calls" in message:
                        texts += [to_json(call["function"]) for call in message["tool_calls"]]
            elif isinstance(side, Plain):
                # As the turns that they could be, so that string_prompts moves no row across the hold-out.
                for role, text in (("user", side.prompt), ("assistant", side.completion)):
                    texts += [role, text] if text else []
            else:
                texts.append(_ids_as_text(side.ids))
    return _first_64_bits(sha256("\0".join(texts).encode("utf-8", "surrogatepass")).digest())[0]


def details_hash(parts: Parts) -> int:
    """What `content_hash` leaves out of a row, any of which a transform may have set."""
    details: list[Any] = []
    for part in parts:
        if isinstance(part, Dropped):
            continue
        example = part.uncorrected or part
        details.append(example.extras)
        for side in example.sides:
            if isinstance(side, Chat):
                reasoning = [message.get("reasoning_content") for message in side.messages]
                details += [side.tools, sorted(side.untrained), reasoning]
                details += [side.untrained_ranges] if side.untrained_ranges else []
            elif isinstance(side, Tokens):
                details.append(side.loss_mask)
        details += [each for each in (example.values, part.group) if each]
    return int(sha256(to_json(details).encode() + b"\n").hexdigest()[:16], 16)


def prompt_hash(parts: Parts) -> int:
    """The first part's first user turn, or its plain prompt or text, whatever its letter case and spacing."""
    for part in parts:
        if isinstance(part, Example):
            side = part.sides[0]
            messages = side.messages if isinstance(side, Chat) else _as_messages(side)
            for message in messages:
                if message["role"] == "user":
                    return _first_64_bits(sha256(_normalised(message["content"])).digest())[0]
            return _hash(_normalised(messages[0]["content"]))
    raise ValueError("A row with no example has no prompt.")


def turns_hash(parts: Parts) -> int:
    """All system and user turns of all parts, whatever their letter case and spacing."""
    texts: list[bytes] = []
    for part in parts:
        if isinstance(part, Example):
            messages = _as_messages(part.sides[0])
            for message in [each for each in messages if each["role"] in ("system", "user")] or messages:
                texts += (message["role"].encode(), _normalised(message["content"]))
    return _hash(b"\0".join(texts))


def group_hash(parts: Parts) -> int:
    """The value of the column that `hold_out_by` names, which all parts share."""
    for part in parts:
        if isinstance(part, Example) and part.group is not None:
            return _hash(part.group.encode(errors="surrogatepass"))
    raise ValueError("The row has no group, as its source was made without hold_out_by.")


def _as_messages(side: Side) -> list[dict[str, Any]]:
    """The turns that a side would be under `string_prompts=chat`, or at least those of its prompt."""
    if isinstance(side, Chat):
        return side.messages
    if isinstance(side, Tokens):
        return side.prompt or [{"role": "user", "content": _ids_as_text(side.ids[: side.prompt_length() or None])}]
    text = side.prompt or side.completion
    transcript = read_transcript(text)
    return transcript.messages if transcript else [{"role": "user", "content": text}]


def _ids_as_text(ids: Any) -> str:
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


def _hash(data: bytes) -> int:
    return _first_64_bits(sha256(data).digest())[0]
