"""Digests of a user's transform, found without running it."""

import dis
import functools
import hashlib
import importlib.metadata
import importlib.util
import inspect
import io
import os
import pickle
import random
import re
import sys
import sysconfig
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, ValuesView
from contextlib import suppress
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import orjson
from blake3 import blake3
from omegaconf import Container, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from aligner_data.cache.fingerprints import digest
from aligner_data.errors import ConfigError

_SCALARS = (str, bytes, int, float, type(None))
# Their state differs in each process, and a transform that draws from them must find its units again.
_SHARED_GENERATORS = (random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]
_PLAIN_ONLY = orjson.OPT_NON_STR_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_SUBCLASS


class TransformDigests(NamedTuple):
    """The digests are None for a source with no transform.

    `state` is a stored format. It covers the function's own text, so that an edit elsewhere in a training script does
    not stop a resume; digests of the rows catch any other effect. `cache` also covers the values that the function is
    bound to, the code and data that it reaches, their files, and the versions of the libraries among them.
    """

    state: str | None = None
    cache: str | None = None
    memos: tuple[Any, ...] = ()  # the functions under `functools.cache` that it reaches
    paths: tuple[str, ...] = ()  # the texts in its arguments, code and variables that may name a file


def is_installed(file: str) -> bool:
    """Whether a file belongs to Python or to an installed library."""
    return file.startswith(sysconfig.get_path("stdlib")) or bool(
        {"site-packages", "dist-packages"} & {*Path(file).parts}
    )


def transform_digests(transform: Callable[..., Any] | None) -> TransformDigests:
    """Call it before the transform runs, which may change a counter or a memo that it keeps."""
    if transform is None:
        return TransformDigests()
    code: Any = inspect.unwrap(transform.func if isinstance(transform, functools.partial) else transform)
    code = code if inspect.isroutine(code) or inspect.isclass(code) else type(code)
    text, file_text = code.__qualname__, ""
    with suppress(OSError, TypeError):  # typed at a prompt, or built in
        text, file_text = inspect.getsource(code), "".join(inspect.findsource(code)[0])
    bound = io.BytesIO()
    try:
        _SteadyPickler(bound).dump(transform)
    except (pickle.PicklingError, TypeError) as error:
        raise ConfigError(
            f"The transform {code.__qualname__} cannot be fingerprinted for the cache: {error}. Make it a function at "
            "the top level of a module that your script imports."
        ) from error
    wide = hashlib.sha256(bound.getvalue())
    walk = _Walk(package=str(code.__module__).partition(".")[0])
    for word in walk.words(transform):
        wide.update(word.encode(errors="backslashreplace") + b"\n")
    if isinstance(transform, functools.partial):
        walk.note_paths([*transform.args, *transform.keywords.values()])
    walk.note_paths(getattr(transform, "__dict__", {}).values())
    return TransformDigests(digest(text), digest(file_text, wide.hexdigest()), tuple(walk.memos), tuple(walk.paths))


class _SteadyPickler(cloudpickle.Pickler):
    """Sees into the library objects that a transform is bound to. Classes and sets pickle anew in each process."""

    def persistent_id(self, value: Any) -> str | None:
        return "left to the walk" if isinstance(value, type | set | frozenset) or _is_shared(value) else None


class _Walk:
    """Spells out the user's code and data that a value reaches by name, alike in every process."""

    def __init__(self, package: str) -> None:
        self._package = package  # the transform's own, which is the user's even if it is installed
        self._files: set[str] = set()
        self._libraries: set[str] = set()
        self.memos: list[Any] = []
        self.paths: set[str] = set()
        self._is_users = functools.cache(self._note_module)

    def note_paths(self, values: Iterable[Any]) -> None:
        self.paths.update(os.path.normpath(value) for value in values if isinstance(value, str | PurePath))

    def words(self, start: Any) -> Iterator[str]:
        pending = [start]
        seen: dict[int, tuple[int, Any]] = {}  # holds each value, so that its id is not used again
        while pending:
            value = pending.pop()
            if type(value) in _SCALARS:
                yield hex(value) if type(value) is int else repr(value)  # repr refuses a very long int
            elif id(value) in seen:
                yield f"again {seen[id(value)][0]}"
            else:
                # Whether equal constants are one object depends on whether the code came from a .pyc file.
                if not isinstance(value, tuple | frozenset | CodeType):
                    seen[id(value)] = (len(seen), value)
                parts = self._parts(value)
                named = value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
                yield f"{getattr(named, '__qualname__', '')} of {len(parts)}"
                pending += parts
        # The files' text stands in for what a library keeps out of sight, such as a pydantic field's bounds.
        for file in sorted(self._files):
            with suppress(OSError):
                yield hashlib.sha256(Path(file).read_bytes()).hexdigest()
        yield from map(_library_digest, sorted(self._libraries))

    def _note_module(self, module: str) -> bool:
        top = module.partition(".")[0]
        file = getattr(sys.modules.get(module), "__file__", None) or _origin(top)
        if top != self._package and top in sys.stdlib_module_names:
            return False
        is_users = top == self._package or not is_installed(file)
        (self._files if is_users else self._libraries).add(file if is_users else top)
        return is_users

    def _parts(self, value: Any) -> list[Any]:
        """The values that decide what this one does. An installed library's code has none, and most of its objects."""
        if _is_shared(value):
            return []
        if type(value) in (list, tuple, dict, set, frozenset):
            with suppress(TypeError):  # a large table of plain values, in one call
                return [hashlib.sha256(orjson.dumps(value, _sorted_set, _PLAIN_ONLY)).hexdigest()]
        match value:
            case set() | frozenset():
                return [type(value), *sorted(value, key=repr)]
            case list() | tuple() | KeysView() | ValuesView() | ItemsView() if type(value).__module__ == "builtins":
                return list(value)
            case dict() | MappingProxyType() if type(value).__module__ == "builtins":
                return [part for item in value.items() for part in item]
            case np.ndarray() | np.generic():
                return [value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).hexdigest()]
            case Container():
                with suppress(OmegaConfBaseException):
                    return [OmegaConf.to_container(value, resolve=True)]
                return [OmegaConf.to_container(value)]
            case re.Pattern():
                return [value.pattern, value.flags]
            case CodeType():
                return [value.co_code, value.co_names, *value.co_consts]
            case FunctionType() if self._is_users(value.__globals__.get("__name__", "")):
                return [value.__code__, value.__defaults__, value.__kwdefaults__, *self._named_by(value)]
            case ModuleType():  # One that is passed around counts by its file, and `_named_by` follows its members.
                return [value.__name__, self._is_users(value.__name__)]
            case property():
                return [value.fget]
            case type():
                return [*_members(value), *value.__bases__] if self._is_users(value.__module__) else []
        if isinstance(value, functools._lru_cache_wrapper) and self._is_users(value.__module__):
            self.memos.append(value)
        parts = [getattr(value, "__wrapped__", None)] if callable(value) or isinstance(value, classmethod) else []
        module = type(value).__module__
        if self._is_users(module) or module.partition(".")[0] in sys.stdlib_module_names:
            parts += _as_pickle_sees(value)
        elif hasattr(type(value), "__array__"):  # a DataFrame, a tensor or an Arrow table
            with suppress(Exception):
                parts.append(np.asarray(value))
        return parts

    def _named_by(self, function: FunctionType) -> list[Any]:
        """What the function's names stand for: in its closure, its module, and the user's modules that it names."""
        found = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                found.append(cell.cell_contents)
        codes = [function.__code__]
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        names = sorted({name for code in codes for name in code.co_names})
        namespaces = [function.__globals__]
        found += [namespaces[0][name] for name in names if name in namespaces[0]]
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        found += [value for value in defaults if isinstance(value, ModuleType)]
        texts = sorted({each for code in codes for each in (*code.co_consts, *found) if type(each) is str})
        if {"environ", "getenv"}.intersection(names):  # Ranks must agree on the key, to share their units.
            found += [(text, os.environ[text]) for text in texts if text in {*os.environ} and "RANK" not in text]
        imports = [each for code in codes for each in _imports_of(code)]
        if {"import_module", "__import__"}.intersection(names):
            imports += [(text, ("*",), 0) for text in texts if re.fullmatch(r"\w[\w.]*", text)]
        for name, members, level in imports:
            # It is imported as the function will import it, so that it counts the same whether that has run or not.
            if level or self._is_users(name.partition(".")[0]):
                with suppress(Exception, SystemExit):
                    found.append(__import__(name, function.__globals__, None, members, level))
        for value in found:  # which grows
            is_users = isinstance(value, ModuleType) and self._is_users(value.__name__)
            if is_users and all(vars(value) is not known for known in namespaces):
                namespaces.append(vars(value))
                found += [vars(value)[name] for name in names if name in vars(value)]
        self.note_paths([*texts, *defaults, *found])
        return found


def _is_shared(value: Any) -> bool:
    return value is os.environ or any(value is each for each in _SHARED_GENERATORS)


def _imports_of(code: CodeType) -> Iterator[tuple[str, Any, int]]:
    """The module, the members and the level of each import statement."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            yield step.argval, members.argval, level.argval


def _origin(top: str) -> str:
    """The file or the folder of a top-level module, found without importing it, or "" if there is none."""
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            return spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    return ""


def _library_digest(top: str) -> str:
    """Its version, and the files at its top, since a library may be installed under another name than its module's."""
    origin, total = Path(_origin(top)), blake3(top.encode())
    with suppress(importlib.metadata.PackageNotFoundError):
        total.update(str(importlib.metadata.version(top)).encode())
    for file in sorted(origin.parent.glob("*.py")) if origin.stem == "__init__" else [origin]:
        with suppress(OSError):
            total.update(file.read_bytes())
    return total.hexdigest()


def _sorted_set(value: Any) -> list[Any]:
    if type(value) not in (set, frozenset):
        raise TypeError
    return sorted(value)


def _members(kind: type) -> list[Any]:
    """Less what libraries generate under special names, which may hold an address or a salted hash."""
    members = vars(kind).items()
    return [each for name, each in members if not name.startswith("__") or (callable(each) and name != "__hash__")]


def _as_pickle_sees(value: Any) -> list[Any]:
    """Its class, arguments, state and items. A lock or an open file has none."""
    try:
        recipe = value.__reduce_ex__(4)
    except (TypeError, RuntimeError, NotImplementedError, pickle.PicklingError):
        return []
    if isinstance(recipe, str):
        return [recipe]
    return [list(part) if isinstance(part, Iterator) else part for part in recipe]
