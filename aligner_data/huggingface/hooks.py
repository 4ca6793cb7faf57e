"""What the adapters rely on in transformers and TRL, much of which is private there."""

import dataclasses
import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from aligner_data import ConfigError


def library_class(cls: type) -> type | None:
    """The nearest class that transformers or TRL defines among `cls` and its parents."""
    return next((each for each in cls.__mro__ if _package(each) in ("transformers", "trl")), None)


def library_module(cls: type) -> Any:
    """The module that defines `library_class(cls)`."""
    return inspect.getmodule(library_class(cls))


def overrides(cls: type, name: str) -> bool:
    """Whether the user's own code defines this method of a trainer."""
    owners = (each for each in cls.__mro__ if name in vars(each))
    return any(_package(each) not in ("transformers", "trl", "aligner_data") for each in owners)


def is_default_collator(collator: Any) -> bool:
    """Whether a trainer might have picked this collator by itself."""
    kind = collator if inspect.isfunction(collator) else type(collator)
    return _package(kind) == "trl" or kind.__name__ in ("default_data_collator", "DataCollatorWithPadding")


def require(owner: Any, names: Iterable[str]) -> None:
    """Refuse a version of a library that lacks one of `names`. An override of a renamed method would just not run."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        label = getattr(owner, "__name__", type(owner).__name__)
        raise ConfigError(
            f"{label} has no {', '.join(missing)}, which with_data_module relies on. This is transformers "
            f"{version('transformers')}. It needs transformers 5.15 or a later 5, and TRL 1.10 or a later 1: "
            "pip install 'aligner-data[huggingface]'. The newest that it was tested on are 5.27 and 1.21."
        )


def changed_fields(settings: Any) -> set[str]:
    """The fields that differ from the library's defaults. A user's subclass may set one by changing its default."""
    changed = set()
    for field in dataclasses.fields(library_class(type(settings)) or settings):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if getattr(settings, field.name, default) != default:
            changed.add(field.name)
    return changed


@contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Give attributes of `owner` other values until the block ends."""
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


def _package(defined: Any) -> str:
    return defined.__module__.partition(".")[0]
