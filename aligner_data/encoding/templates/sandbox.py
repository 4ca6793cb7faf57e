"""Jinja's sandbox, with the names, filters and tags that transformers gives a chat template."""

import json
import marshal
from datetime import datetime
from types import SimpleNamespace
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from aligner_data.encoding.templates.budget import FILTERS

BRACKETS = ("generation_opening", "generation_closing")
TODAY = datetime(2025, 1, 1)
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset(["first", "last", "index", "index0"])
_MOST_REMEMBERED, _LARGEST_REMEMBERED = 4096, 8192  # values, and bytes of one
_remembered: dict[bytes, str] = {}
_plain_json = json.JSONEncoder(ensure_ascii=False).encode


class Sandbox(ImmutableSandboxedEnvironment):
    """Allows nothing that its base forbids. The two overrides only save time, about half of a render's."""

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationMarkers, loopcontrols])
        self._verdicts: dict[tuple[type, str], bool] = {}
        self.filters |= {"tojson": as_json, **FILTERS}
        self.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": lambda form: TODAY.strftime(form),
            # As classes, these two would hand a template their unbound methods.
            "dict": _DictMaker(fromkeys=dict.fromkeys),
            "namespace": _namespace,
        }

    def getattr(self, obj: Any, attribute: str) -> Any:
        """`message.role` and `loop.first`, without the checks that only other attributes need."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_COUNTERS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """The base's verdict, which depends only on the object's type and the name."""
        key = (type(obj), attr)
        if key not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]

    def checked_tree(self, text: str) -> nodes.Template:
        """The parsed template. Raises `TemplateSyntaxError`."""
        tree = self.parse(text)
        for target in tree.find_all(nodes.NSRef):
            if target.attr.startswith("_"):
                raise jinja2.TemplateSyntaxError(_PRIVATE_NAME, target.lineno)
        return tree


class _GenerationMarkers(Extension):
    """`{% generation %}...{% endgeneration %}`, which prints its body between the variables `BRACKETS`."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        opening, closing = (nodes.Output([nodes.Name(name, "load")]) for name in BRACKETS)
        return nodes.Scope([opening, *body, closing]).set_lineno(line)


class _DictMaker(SimpleNamespace):
    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


# Python would take such an attribute for one of its own hooks, and call it outside the sandbox.
_PRIVATE_NAME = "a namespace may hold no name that starts with an underscore"


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    attributes = dict(*args, **kwargs)
    if any(str(name).startswith("_") for name in attributes):
        raise SecurityError(_PRIVATE_NAME)
    return Namespace(attributes)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def as_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """The filter `tojson`. Jinja's own escapes HTML and sorts keys, which is not what models were trained on."""
    if ensure_ascii or indent is not None or separators is not None or sort_keys:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    try:
        key = marshal.dumps(value, 2)
    except ValueError:
        return _plain_json(value)
    # Tools and arguments are printed in several renders, and marshalling one is far quicker than spelling it.
    if (text := _remembered.get(key)) is None:
        text = _plain_json(value)
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        if len(key) <= _LARGEST_REMEMBERED:
            _remembered[key] = text
    return text
