"""A sandbox that reports to the current trace all that a template does with a slot.

An operation goes unguarded only where its outcome is the same for all contents. A content is never empty and has no
white space at its ends, so that holds for printing it, joining it to other text, stripping it, and testing its type or
its truth. It also holds for moving it about in a list or a dict. Whatever is not listed here is guarded or refused.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

from jinja2 import nodes
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.visitor import NodeTransformer
from markupsafe import Markup

from aligner_data.encoding.templates.sandbox import Sandbox, as_json
from aligner_data.encoding.templates.template import ChatTemplate
from aligner_data.encoding.templates.trace import Opaque, Trace, Untraceable, current_trace
from aligner_data.errors import BadRow

_TYPE_TESTS = {"boolean", "callable", "float", "integer", "iterable", "mapping", "number", "sequence", "string"}
_TYPE_TESTS |= {"defined", "undefined", "none", "true", "false"}
# These look at a container's items only through the sandbox's other filters, tests and look-ups.
_CONTAINER_FILTERS = {"budgeted", "count", "dictsort", "first", "items", "last", "length", "list", "reverse"}
_CONTAINER_FILTERS |= {"map", "reject", "rejectattr", "select", "selectattr"}
_STRIPPING = ("trim", "strip", "lstrip", "rstrip")
_SEARCHING = ("split", "rsplit", "replace", "startswith", "endswith", "partition", "rpartition", "count")
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "gt": operator.gt,
    "gteq": operator.ge,
    "lt": operator.lt,
    "lteq": operator.le,
    "in": lambda item, container: item in container,
    "notin": lambda item, container: item not in container,
}


def _trace() -> Trace:
    return current_trace.get() or Trace()  # Jinja folds constants while it compiles, which may be outside any trace.


def _is_content(value: Any) -> bool:
    return isinstance(value, str) and _trace().holds_slot(value)


def _refuse_if(condition: Any) -> None:
    if condition:
        _trace().is_sound = False


class TracingSandbox(Sandbox):
    """Renders exactly what its base does."""

    intercepted_binops = Sandbox.intercepted_binops | {"+", "*", "%"}

    def __init__(self) -> None:
        super().__init__()
        self.finalize, self.optimized = _printed, False  # Optimizing takes longer than a few probes could repay.
        self.tests = {name: _traced_test(name, test) for name, test in self.tests.items()}
        self.filters = {name: _traced_filter(name, function) for name, function in self.filters.items()}
        self.filters |= {hook.__name__: hook for hook in (_compare, _compare_length, _printed, _slice, _iterated, _key)}

    def checked_tree(self, text: str) -> nodes.Template:
        """The parsed template, in which the operations that Python would do unseen go through filters."""
        return _Instrumenter().visit(super().checked_tree(text)).set_lineno(1)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja wraps a string's `format`, after which the string can no longer be seen."""
        _refuse_if(attribute.startswith("format") and _is_content(obj))
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        """One character of a content is guarded, and a look-up by a content is refused."""
        _refuse_if(_trace().holds_slot(argument))
        if _is_content(obj):
            return _trace().guard(super().getitem, obj, argument, name="[]")
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Joining is free, but text that is marked as safe escapes whatever is added to it."""
        function = partial(super().call_binop, context, operator)
        if operator == "+" and not isinstance(left, Markup) and not isinstance(right, Markup):
            return function(left, right)
        return (
            _trace().guard(self.binop_table[operator], left, right) if _any_slot(left, right) else function(left, right)
        )

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A string's methods are guarded. Other callables may get a slot only if they just pass it on."""
        owner, name = getattr(obj, "__self__", None), getattr(obj, "__name__", "")
        options = {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}
        if isinstance(owner, str):
            args = tuple(map(_listed, args))
            if _any_slot(owner, args, options) and not (not options and _is_free(name, owner, args)):
                return _trace().guard(_call_method, owner, name, args, options)
        elif isinstance(owner, dict):
            _refuse_if(name == "fromkeys" or _any_slot(args[:1]))
        elif isinstance(obj, LoopContext):
            _refuse_if(any(map(_is_content, args)))
        elif not isinstance(obj, Macro) and name not in ("_namespace", "_raise_exception"):
            _refuse_if(_any_slot(owner, args, options) or any(isinstance(each, Iterator) for each in args))
        return super().call(context, obj, *args, **kwargs)


class TracedTemplate(ChatTemplate):
    """A chat template that reports to the current trace."""

    sandbox_class = TracingSandbox

    def render(self, *args: Any, **kwargs: Any) -> str:
        """The text that `ChatTemplate.render` gives."""
        trace = _trace()
        try:
            with trace.inside_template(True):
                text = super().render(*args, **kwargs)
            trace.split(text)
        except Untraceable:
            trace.is_sound = False
        except BadRow as refusal:
            # Unpacking a string is not traced, and fails for a marker where it may not for a content.
            _refuse_if(isinstance(refusal.__cause__, ValueError))
            raise
        return text


class _Instrumenter(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        match node:
            case nodes.Compare(expr=nodes.Filter(name="length" | "count") as length, ops=[only]) if length.node:
                return _through(_compare_length, length.node, nodes.Const(only.op), only.expr)
            case nodes.Compare(ops=[only]):
                return _through(_compare, node.expr, nodes.Const(only.op), only.expr)
            case nodes.Compare():
                for operand in (node, *node.ops):
                    operand.expr = _through(_key, operand.expr)  # type: ignore[attr-defined]
            case nodes.Getitem(arg=nodes.Slice() as part):
                edges = (edge or nodes.Const(None) for edge in (part.start, part.stop, part.step))
                return _through(_slice, node.node, *edges)
            case nodes.Concat():
                node.nodes = [_through(_printed, item) for item in node.nodes]
            case nodes.For():
                node.iter = _through(_iterated, node.iter)
            case nodes.Pair():
                node.key = _through(_key, node.key)
            case nodes.Call() | nodes.Filter() | nodes.Test() if node.dyn_args:
                node.dyn_args = _through(_iterated, node.dyn_args)
            case nodes.EvalContextModifier():  # `{% autoescape %}`
                raise Untraceable
        return node


def _through(hook: Callable[..., Any], value: Any, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, hook.__name__, list(arguments), [], None, None)


def _any_slot(*values: Any) -> bool:
    return any(map(_trace().holds_slot, values))


def _listed(value: Any) -> Any:
    """A generator's items cannot be seen without using them up."""
    return list(value) if isinstance(value, Iterator) else value


def _call_method(text: str, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return getattr(text, name)(*args, **options)


def _is_free(name: str, value: Any, args: tuple[Any, ...]) -> bool:
    """Whether a filter or a string's method, given no keywords, does the same whatever is in the slots."""
    if name == "join":
        texts = [text for each in (value, *args) for text in (each if type(each) is list else [each])]
        return any(type(each) is list for each in (value, *args)) and all(type(text) is str for text in texts)
    if type(value) is not str or _any_slot(args):
        return False
    if name in _STRIPPING:
        return not args or (isinstance(args[0], str) and args[0].isspace())
    if name in _SEARCHING and args and isinstance(args[0], str):
        counts_characters = name in ("startswith", "endswith", "count") and len(args) > 1
        return not counts_characters and _trace().rule_out(args[0], value)
    return name in ("string", "safe")


def _traced_test(name: str, test: Any) -> Callable[..., bool]:
    @wraps(test)
    def traced(*args: Any, **kwargs: Any) -> bool:
        if name not in _TYPE_TESTS:
            _refuse_if(_any_slot(kwargs) or (name == "sameas" and _any_slot(args[1:])))
            return _trace().guard(partial(test, **kwargs), *map(_listed, args), name=(name, kwargs))
        with _trace().inside_template(False):
            return test(*args, **kwargs)

    return traced


def _traced_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja then passes its context or environment first.

    @wraps(function)
    def traced(*args: Any, **kwargs: Any) -> Any:
        bound, (value, *rest) = partial(function, *args[:skipped]), args[skipped:]
        sorts_by_value = name == "dictsort" and "value" in (*rest, *kwargs.values())
        if name in ("default", "d") or (name in _CONTAINER_FILTERS and not (_is_content(value) or sorts_by_value)):
            return bound(value, *rest, **kwargs)
        value = _listed(value)
        if not _any_slot(value, rest, kwargs) or (not kwargs and _is_free(name, value, tuple(rest))):
            return bound(value, *rest, **kwargs)
        _refuse_if(name == "random" or _any_slot(rest, kwargs))

        def apply(value: Any) -> Any:
            return bound(value, *rest, **kwargs)

        if name == "tojson" and (text := _traced_json(apply, value)) is not None:
            return text
        return _trace().guard(apply, value, name=(name, rest, kwargs))

    return traced


def _traced_json(apply: Callable[[Any], str], value: Any) -> str | None:
    """The JSON of a value whose slots are objects and identifiers, or None if it takes a guard."""
    trace = _trace()
    leaves = list(_leaves(value))
    try:
        slots = {piece for leaf in leaves if isinstance(leaf, str) for piece in trace.split(leaf)}
        slots = {slot for slot in slots if isinstance(slot, int)}
        if not slots <= trace.identifiers:
            return None
        with trace.inside_template(False):
            text, source = apply(value), trace.filler(value)
            if text == as_json(value) or not any(isinstance(leaf, Opaque) for leaf in leaves):
                return text
    except Untraceable:
        return None
    if slots:
        return None
    if text not in trace.slot_texts:
        trace.slot_texts.append(text)
        trace.derived.append(lambda texts, objects: apply(source(texts, objects)))
    return text


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (dict, list, tuple):
        for item in value.values() if type(value) is dict else value:
            yield from _leaves(item)
    else:
        yield value


def _compare(left: Any, name: str, right: Any) -> bool:
    if name in ("in", "notin"):
        right = _listed(right)
        is_key = isinstance(right, dict) and not _any_slot(left)
        is_free = is_key or (
            isinstance(left, str) and _is_content(right) and not _any_slot(left) and _trace().rule_out(left, right)
        )
    else:
        is_empty = [type(side) in (str, list, dict, bool, type(None)) and not side for side in (left, right)]
        is_free = name in ("eq", "ne") and any(is_empty)
    return _COMPARISONS[name](left, right) if is_free else _trace().guard(_COMPARISONS[name], left, right)


def _compare_length(value: Any, name: str, other: Any) -> bool:
    if not _is_content(value) or other == 0:
        return _compare(len(value), name, other)
    return _trace().guard(_length_is, value, name, other)


def _length_is(text: str, name: str, other: Any) -> bool:
    return _COMPARISONS[name](len(text), other)


def _printed(value: Any) -> Any:
    """Python prints a container with the strings in it escaped."""
    if not isinstance(value, str) and _any_slot(value):
        _trace().guard(str, value)
    return value


def _slice(value: Any, *edges: Any) -> Any:
    return _trace().guard(operator.getitem, value, slice(*edges)) if _is_content(value) else value[slice(*edges)]


def _iterated(value: Any) -> Any:
    _refuse_if(_is_content(value))
    return value


def _key(value: Any) -> Any:
    _refuse_if(_any_slot(value))
    return value
