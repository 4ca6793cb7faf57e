"""Cut a conversation into its shape and the contents of its slots, and make the probe of a shape.

    conversation    user: "Hi\\n"         assistant: "<think>Hm</think>Yo"
    slots           ["Hi", "Hm", "Yo"]
    probe           user: "zqm000mqz\\n"  assistant: "<think>zqm001mqz</think>zqm002mqz"

The shape has all that is not in a slot: roles, keys, outer white space, reasoning tags, loss flags and variables.
"""

import marshal
import re
from typing import Any

from aligner_data.encoding.masks.conversation import Conversation
from aligner_data.encoding.templates.habits import PROBE_CALL
from aligner_data.encoding.templates.sandbox import as_json
from aligner_data.encoding.templates.tags import PROBE_TOOLS
from aligner_data.encoding.templates.trace import Opaque, Trace, marker

Shape = tuple[Any, ...]

_REASONING_TAG = re.compile("(</?think>)")
_is_identifier = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:-]*").fullmatch
_TEXT_KEYS = ("content", "reasoning_content")
_IDENTIFIER_KEYS = ("name", "id", "tool_call_id")

# A reply for stand-ins, by whether it has a call and whether it has reasoning. They need no cutting.
ANY_REPLY = {
    (has_call, has_reasoning): reply | ({"reasoning_content": "Hm."} if has_reasoning else {})
    for has_call, reply in ((True, PROBE_CALL), (False, {"role": "assistant", "content": "Yes."}))
    for has_reasoning in (False, True)
}
_FIXED_SHAPES = {id(each): ("constant", marshal.dumps(each, 2)) for each in (PROBE_TOOLS, *ANY_REPLY.values())}


class Cutter:
    """Cuts one conversation. Each value's part of the shape starts with a word that says how it was cut."""

    __slots__ = ("_identifiers", "_opened", "objects", "slots")

    def __init__(self, opened: set[str]) -> None:
        self._opened = opened  # "tools" and "arguments", if the template looks into them. Otherwise each is one slot.
        self.slots: list[str] = []  # None is empty, or has white space at its ends.
        self.objects: dict[int, Any] = {}  # by slot, the object that it spells as JSON
        self._identifiers: dict[str, tuple[str, int]] = {}

    def shape(self, chat: Conversation) -> Shape:
        """The conversation's shape. Raises `TypeError` or `ValueError` if it holds something that JSON does not."""
        turns: list[Any] = []
        slots = self.slots
        for message in chat.messages:
            content = message["content"]
            is_plain = len(message) == 2 and next(iter(message)) == "role"
            # A search for one character is many times quicker than one for a word, and rules out most text.
            if is_plain and content and content.strip() == content and (">" not in content or "think>" not in content):
                turns.append(message["role"])
                slots.append(content)
            else:
                turns.append(_FIXED_SHAPES.get(id(message)) or self._fields(message))
        tools = self._tools(chat.tools) if chat.tools else None
        variables = _constant(chat.variables) if chat.variables else None
        return tuple(turns), tools, variables, chat.trained, chat.weightless

    def _fields(self, fields: dict[str, Any]) -> Shape:
        """A message, a tool call, or the function in a call."""
        shapes: list[Any] = ["dict", tuple(fields)]
        for key, value in fields.items():
            if type(value) is str:
                if key in _TEXT_KEYS:
                    shapes.append(self._text(value) if value else value)
                else:
                    shapes.append(self._identifier(value) if key in _IDENTIFIER_KEYS else value)
            elif key == "tool_calls":
                shapes.append(("list", *map(self._fields, value)))
            elif key == "function":
                shapes.append(self._fields(value))
            else:
                shapes.append(self._arguments(value) if key == "arguments" else _constant(value))
        return tuple(shapes)

    def _text(self, text: str) -> Shape:
        """The text around the slots of a string."""
        gaps = [""]
        for number, piece in enumerate(_REASONING_TAG.split(text) if ">" in text else [text]):
            if number % 2 or not (core := piece.strip()):
                gaps[-1] += piece
                continue
            start = piece.index(core[0])
            gaps[-1] += piece[:start]
            gaps.append(piece[start + len(core) :])
            self.slots.append(core)
        return ("text", *gaps)

    def _identifier(self, name: str) -> Shape | str:
        """Equal names share a slot, since templates match a result to its call by them."""
        if name not in self._identifiers:
            if not _is_identifier(name):
                return name
            self._identifiers[name] = ("identifier", len(self.slots))
            self.slots.append(name)
        return self._identifiers[name]

    def _arguments(self, arguments: Any) -> Shape:
        # The check that a template prints the arguments looks for their words, which a plain key always supplies.
        if type(arguments) is not dict or not _is_identifier(next(iter(arguments), "").lstrip("_")):
            return _constant(arguments)
        if "arguments" not in self._opened:
            return self._object("arguments", arguments, as_json(arguments))
        values = (self._text(value) if type(value) is str else _constant(value) for value in arguments.values())
        return ("dict", tuple(arguments), *values)

    def _tools(self, tools: list[dict[str, Any]]) -> Shape:
        if id(tools) in _FIXED_SHAPES:
            return _FIXED_SHAPES[id(tools)]
        if "tools" in self._opened:
            return _constant(tools)
        shapes: list[Any] = ["list"]
        for tool in tools:
            if len(tool) == 2 and type(function := tool.get("function")) is dict and function:
                inner = self._object("tools", function, as_json(function))
                values = [inner if value is function else _constant(value) for value in tool.values()]
                shapes.append(("dict", tuple(tool), *values))
            else:
                shapes.append(_constant(tool))
        return tuple(shapes)

    def _object(self, kind: str, value: dict[str, Any], text: str) -> Shape:
        self.objects[len(self.slots)] = value
        self.slots.append(text)
        return ("object", kind)


def _constant(value: Any) -> Any:
    # Unlike a tuple of the values, these bytes tell 1 from 1.0 and True. Version 2 gives equal values equal bytes.
    return value if type(value) is str else ("constant", marshal.dumps(value, 2))


def probe_of(shape: Shape, trace: Trace) -> Conversation:
    """The conversation of a shape that has a marker in each slot. The trace learns the text that stands for each."""
    texts = trace.slot_texts

    def new_marker() -> str:
        texts.append(marker(len(texts)))
        return texts[-1]

    def build(part: Any) -> Any:
        match part:
            case ("dict", keys, *values):
                return dict(zip(keys, map(build, values), strict=True))
            case ("list", *items):
                return list(map(build, items))
            case ("text", first, *gaps):
                return first + "".join(new_marker() + gap for gap in gaps)
            case ("identifier", slot):
                trace.identifiers.add(slot)
                return texts[slot] if slot < len(texts) else new_marker()
            case ("object", kind):
                opaque = Opaque(kind, len(texts))
                texts.append(as_json(opaque))
                return opaque
            case ("constant", marshalled):
                return marshal.loads(marshalled)
        return part

    turns, tools, variables, trained, weightless = shape
    messages = [{"role": turn, "content": new_marker()} if isinstance(turn, str) else build(turn) for turn in turns]
    return Conversation(messages, build(tools), build(variables), trained, weightless)
