"""Digests of a user's transform, found without running it."""

import argparse
import functools
import hashlib
import inspect
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from aligner_data.errors import ConfigError
from aligner_data.store.fingerprints import digest

_SCALARS = (str, bytes, int, float, range, PurePath, np.generic, type(None))


def transform_digests(transform: Callable[..., Any] | None) -> tuple[str | None, str | None]:
    """Two digests of a transform: a narrow one for the data state, which is a stored format, and a wide one.

    The state's covers the function's own text, so that an edit elsewhere in a training script does not stop a
    resume; digests of the rows catch any other effect. The cache's also covers the function's whole file, the values
    that it is bound to, and the loaded code and data that it reaches. There a needless miss costs only time.
    """
    if transform is None:
        return None, None
    code: Any = inspect.unwrap(transform.func if isinstance(transform, functools.partial) else transform)
    code = code if inspect.isroutine(code) or inspect.isclass(code) else type(code)
    text, file_text = code.__qualname__, ""
    with suppress(OSError, TypeError):  # typed at a prompt, or built in
        text, file_text = inspect.getsource(code), "".join(inspect.findsource(code)[0])
    try:
        wide = hashlib.sha256(cloudpickle.dumps(transform))
    except (pickle.PicklingError, TypeError) as error:
        raise ConfigError(
            f"The transform {code.__qualname__} cannot be fingerprinted for the cache: {error}. Make it a function at "
            "the top level of a module."
        ) from error
    for word in _reached_from(transform, package=str(code.__module__).partition(".")[0]):
        wide.update(word.encode(errors="backslashreplace") + b"\n")
    return digest(text), digest(file_text, wide.hexdigest())


def _reached_from(transform: Any, package: str) -> Iterator[str]:
    """Spells out all that the transform can reach by name, alike in every process."""

    @functools.cache
    def is_users(module: str) -> bool:
        top, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None)
        installed = top in sys.stdlib_module_names or {"site-packages", "dist-packages"} & {*Path(file or "").parts}
        return top == package or not installed

    pending = [transform]
    seen: dict[int, tuple[int, Any]] = {}  # holds each value, so that its id is not used again
    while pending:
        value = pending.pop()
        if isinstance(value, _SCALARS):
            yield repr(value)
        elif id(value) in seen:
            yield f"again {seen[id(value)][0]}"
        else:
            # Whether equal constants are one object depends on whether the code came from a .pyc file.
            if not isinstance(value, tuple | frozenset | CodeType):
                seen[id(value)] = (len(seen), value)
            parts = _parts(value, is_users)
            named = value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
            yield f"{getattr(named, '__qualname__', '')} of {len(parts)}"
            pending += parts


def _parts(value: Any, is_users: Callable[[str], bool]) -> list[Any]:
    """The values that decide what this one does. A library's code and objects have none."""
    match value:
        case list() | tuple():
            return list(value)
        case set() | frozenset():
            return sorted(value, key=repr)
        case dict():
            return [part for item in value.items() for part in item]
        case np.ndarray():
            return [value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).hexdigest()]
        case re.Pattern():
            return [value.pattern, value.flags]
        case CodeType():
            return [value.co_code, value.co_names, value.co_consts]
        case FunctionType() if is_users(value.__globals__.get("__name__", "")):
            enclosed = []
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # not assigned yet
                    enclosed.append(cell.cell_contents)
            return [value.__code__, value.__defaults__, value.__kwdefaults__, enclosed, _globals_of(value, is_users)]
        case MethodType():
            return [value.__func__, value.__self__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case property():
            return [value.fget]
        case type():
            return [dict(vars(value)), value.__bases__] if is_users(value.__module__) else []
    if isinstance(value, argparse.Namespace | SimpleNamespace) or is_users(type(value).__module__):
        return [type(value), object.__getstate__(value)]
    decorated = callable(value) or isinstance(value, classmethod)
    return [getattr(value, "__wrapped__", None)] if decorated else []


def _globals_of(function: FunctionType, is_users: Callable[[str], bool]) -> list[Any]:
    """What the function's names stand for, in its module and in the user's modules that it names."""
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    names = sorted({name for code in codes for name in code.co_names})
    namespaces, found = [function.__globals__], []
    for namespace in namespaces:
        for value in (namespace[name] for name in names if name in namespace):
            if not isinstance(value, ModuleType):
                found.append(value)
            elif is_users(value.__name__) and all(vars(value) is not known for known in namespaces):
                namespaces.append(vars(value))
    return found
