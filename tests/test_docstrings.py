"""Every public name is in the reference, and an editor's tooltip is enough to call it."""

import dataclasses
import importlib
import inspect
import re
from functools import cached_property
from pathlib import Path

import pytest

from aligner_data import Batch, DataConfig, DataState

DOCS = Path(__file__).parents[1] / "docs"
REFERENCE = (DOCS / "config.md").read_text().partition("## Python names")[2]
MODULES = ("aligner_data", "aligner_data.huggingface", "aligner_data.lightning", "aligner_data.training.rewards")
# The package makes these for the user, so their constructors are not public.
NOT_CONSTRUCTED = (Batch, DataState)


def members(owner):
    """The public methods and properties of a class, without the hooks that it overrides for another library."""
    own = [each for each in owner.__mro__ if each.__module__.startswith("aligner_data")]
    foreign = {name for each in owner.__mro__ if each not in own for name in vars(each)}
    for name in sorted({name for each in own for name in vars(each)} - foreign):
        value = getattr(owner, name, None)
        if not name.startswith("_") and (inspect.isroutine(value) or isinstance(value, property | cached_property)):
            yield name, value


def public_names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            yield name, value
            if inspect.isclass(value):
                yield from ((f"{name}.{member}", each) for member, each in members(value))


def explained(value, heading):
    """The names that the docstring explains under this heading."""
    sections = re.findall(rf"^{heading}:\n((?:    .*\n?)+)", inspect.getdoc(value) or "", re.MULTILINE)
    return {name for section in sections for name in re.findall(r"^    \**(\w+): \S", section, re.MULTILINE)}


PUBLIC = dict(public_names())
CALLED = {
    name: value
    for name, value in PUBLIC.items()
    if callable(value) and not (inspect.isclass(value) and issubclass(value, (Exception, *NOT_CONSTRUCTED)))
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_docstring_and_is_in_the_reference(name):
    assert PUBLIC[name].__doc__
    owner, _, member = name.partition(".")
    assert re.search(rf"[`.]{member or owner}[`(]", REFERENCE)


# docs/config.md explains the fields of DataConfig, which tests/test_public_interface.py checks.
@pytest.mark.parametrize("name", [name for name, value in CALLED.items() if value is not DataConfig])
def test_a_docstring_explains_each_argument_and_no_other(name):
    value = CALLED[name]
    # A named tuple's arguments are its attributes.
    documented = explained(value, "Attributes" if hasattr(value, "_fields") else "Args")
    if inspect.isclass(value):
        documented |= explained(value.__init__, "Args")
    assert documented == set(inspect.signature(value).parameters) - {"self"}


@pytest.mark.parametrize("name", [name for name, value in CALLED.items() if not inspect.isclass(value)])
def test_a_docstring_says_what_is_returned(name):
    value = CALLED[name]
    returns_something = inspect.signature(value).return_annotation not in (None, "None")
    assert ("\nReturns:\n" in inspect.getdoc(value)) == returns_something


def test_the_attributes_of_a_batch_and_a_state_are_explained_and_in_the_reference():
    state = {each.name for each in dataclasses.fields(DataState) if not each.name.startswith("_")}
    batch = {*inspect.signature(Batch).parameters, "sample_ids"}
    assert (explained(DataState, "Attributes"), explained(Batch, "Attributes")) == (state, batch)
    pages = REFERENCE + (DOCS / "batches.md").read_text()  # Only `DataState.advance` reads a batch's span.
    assert [name for name in (state | batch) - {"span"} if f"`{name}`" not in pages] == []
