"""A change to the code or the data that a transform uses must miss the cache."""

import importlib
import os
import subprocess
import sys

import pytest

from tests.modules import chat, module

KEEP = "def keep(row):\n    return row if {} else None\n"
WANTED = "def wanted(n):\n    return n < LIMIT\n"

# The text of `rules.py`, in which LIMIT is edited, and the test of a row in the transform's unchanged file.
RULES = {
    "function": (WANTED, "wanted(row['n'])"),
    "module": (WANTED, "rules.wanted(row['n'])"),
    "set": ("IDS = {f'id{n}' for n in range(LIMIT)}", "f\"id{row['n']}\" in IDS"),
    "list": ("IDS = list(range(LIMIT))", "any(row['n'] == each for each in rules.IDS)"),
    "dict": ("BOUNDS = {'n': [LIMIT]}", "row['n'] < BOUNDS['n'][0]"),
    "array": ("import numpy\nIDS = numpy.arange(LIMIT)", "row['n'] in IDS"),
    "pattern": ("import re\nLONG = re.compile('(?#' + 'x' * 300 + ')a{LIMIT}')", "not LONG.match('a' * row['n'])"),
    "namespace": ("import argparse\nOPTIONS = argparse.Namespace(limit=LIMIT)", "row['n'] < OPTIONS.limit"),
    "cached": ("import functools\n@functools.cache\n" + WANTED, "wanted(row['n'])"),
    "partial": ("import functools, operator\nwanted = functools.partial(operator.gt, LIMIT)", "wanted(row['n'])"),
    "closure": ("wanted = (lambda limit: lambda n: n < limit)(LIMIT)", "wanted(row['n'])"),
    "keyword": ("def wanted(n, *, limit=LIMIT):\n    return n < limit", "wanted(row['n'])"),
    "recursion": ("def wanted(n):\n    return n < 1 or (n < LIMIT and wanted(n - 1))", "wanted(row['n'])"),
    "method": (
        "class Rule:\n    def holds(self, n):\n        return n < self.limit\n"
        "rule = Rule()\nrule.limit = LIMIT\nwanted = rule.holds",
        "wanted(row['n'])",
    ),
    "inherited": (
        "class Base:\n    @property\n    def limit(self):\n        return LIMIT\nclass Rule(Base):\n    pass",
        "row['n'] < Rule().limit",
    ),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python itself misses a quick edit of the same size
    yield tmp_path
    forget()


def forget():
    for name in ("rules", "cleaning"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


def write(folder, rules, test, limit):
    (folder / "rules.py").write_text(rules.replace("LIMIT", str(limit)))
    (folder / "cleaning.py").write_text("import rules\nfrom rules import *\n" + KEEP.format(test))


@pytest.mark.parametrize("kind", RULES)
def test_an_edit_in_another_module_that_the_transform_uses_misses(folder, kind):
    rows = [{**chat(row), "n": row} for row in range(12)]
    for limit in (5, 9):
        write(folder, *RULES[kind], limit)
        forget()
        assert module(rows, transform="cleaning.keep").report()["train"]["kept"] == limit


def test_every_process_finds_the_same_digests_whatever_its_hash_seed_and_bytecode(tmp_path):
    rules = "\n".join(f"{text}\nuse_{kind} = lambda row: {test}" for kind, (text, test) in RULES.items())
    uses = " and ".join(f"use_{kind}(row)" for kind in RULES)
    write(tmp_path, f"import rules\n{rules}", uses + " and row['tag'] in {'a', 'b', 'c', 'd'}", 9)
    code = "import cleaning, aligner_data.store.transforms as t; print(t.transform_digests(cleaning.keep))"

    def digests(seed):
        environment = {**os.environ, "PYTHONHASHSEED": seed, "PYTHONDONTWRITEBYTECODE": ""}
        return subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment)

    assert digests("1") == digests("2")
