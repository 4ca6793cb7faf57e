"""A change to the code or the data that a transform uses must miss the cache."""

import importlib
import os
import subprocess
import sys

import pytest

from tests.modules import blend, chat, module

pytestmark = pytest.mark.slow

ROWS = [{**chat(row), "n": row} for row in range(12)]
KEEP = "def keep(row):\n    return row if {} else None\n"
WANTED = "def wanted(n):\n    return n < LIMIT\n"

# The text of `rules.py`, which reads LIMIT from a file as it is imported, and the transform's test of a row.
RULES = {
    "function": (WANTED, "wanted(row['n'])"),
    "module": (WANTED, "rules.wanted(row['n'])"),
    "set": ("IDS = {f'id{n}' for n in range(LIMIT)}", "f\"id{row['n']}\" in IDS"),
    "list": ("IDS = list(range(LIMIT))", "any(row['n'] == each for each in rules.IDS)"),
    "dict": ("BOUNDS = {'n': [LIMIT]}", "row['n'] < BOUNDS['n'][0]"),
    "array": ("import numpy\nIDS = numpy.arange(LIMIT)", "row['n'] in IDS"),
    "pattern": ("import re\nLONG = re.compile('(?#' + 'x' * 300 + ')a{%d}' % LIMIT)", "not LONG.match('a' * row['n'])"),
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
    "bound": ("import re\nshort = re.compile('a{0,%d}' % (LIMIT - 1)).fullmatch", "short('a' * row['n'])"),
    "date": ("import datetime\nEND = datetime.date(2000, 1, LIMIT)", "row['n'] < END.day"),
    "hydra": ("import omegaconf\nCFG = omegaconf.OmegaConf.create({'n': LIMIT})", "row['n'] < CFG.n"),
    "named_tuple": (
        "import typing\nclass Span(typing.NamedTuple):\n    start: int\n    def holds(self, n):\n"
        "        return n < LIMIT\nSPAN = Span(0)",
        "SPAN.holds(row['n'])",
    ),
    "cached_property": (
        "import functools\nclass Lazy:\n    @functools.cached_property\n    def limit(self):\n        return LIMIT",
        "row['n'] < Lazy().limit",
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
    (folder / "limit.txt").write_text(str(limit))
    reading = f"import pathlib\nLIMIT = int(pathlib.Path({str(folder / 'limit.txt')!r}).read_text())\n"
    (folder / "rules.py").write_text(reading + rules)
    (folder / "cleaning.py").write_text("import rules\nfrom rules import *\n" + KEEP.format(test))


@pytest.mark.parametrize("kind", RULES)
def test_a_change_in_the_data_of_another_module_that_the_transform_uses_misses(folder, kind):
    for limit in (5, 9):
        write(folder, *RULES[kind], limit)
        forget()
        assert module(ROWS, transform="cleaning.keep").report()["train"]["kept"] == limit


@pytest.mark.parametrize(
    "text",
    [
        "def make():\n    import rules\n    return lambda row: row if rules.wanted(row['n']) else None\nkeep = make()",
        "import rules as r\ndef keep(row, rules=r):\n    return row if rules.wanted(row['n']) else None",
        "import rules\nALL = [rules]\ndel rules\ndef keep(row):\n    return row if ALL[0].wanted(row['n']) else None",
    ],
    ids=["closure", "default", "list"],
)
def test_an_edit_of_a_module_that_is_no_global_of_the_transform_misses(folder, text):
    (folder / "cleaning.py").write_text(text)
    for limit in (5, 9):
        (folder / "rules.py").write_text(f"LIMIT = {limit}\n{WANTED}")
        forget()
        assert module(ROWS, transform="cleaning.keep").report()["train"]["kept"] == limit


def test_an_edit_that_only_a_library_s_object_holds_misses(folder):
    for limit in (5, 9):
        write(folder, f"import torch\nEND = torch.tensor({limit})", "row['n'] < rules.END", 0)
        forget()
        assert module(ROWS, transform="cleaning.keep").report()["train"]["kept"] == limit


def test_a_transform_that_counts_its_calls_hits_for_every_source_of_the_next_start(folder):
    write(folder, "CALLS = []", "not CALLS.append(1)", 0)
    for _ in range(2):
        forget()
        module(blend=blend(a=4, b=4, c=4), transform="cleaning.keep", prepare_processes=1)
    assert sys.modules["rules"].CALLS == []


@pytest.mark.parametrize("place", ["module", "script"])
def test_every_process_finds_the_same_digests_whatever_its_hash_seed_and_bytecode(tmp_path, place):
    rules = "\n".join(f"{text}\nuse_{kind} = lambda row: {test}" for kind, (text, test) in RULES.items())
    uses = " and ".join(f"use_{kind}(row)" for kind in RULES)
    write(tmp_path, f"import rules\n{rules}\n", uses + " and row['tag'] in {'a', 'b', 'c', 'd'}", 9)
    code = "import cleaning, aligner_data.cache.transforms as t; print(t.transform_digests(cleaning.keep))"
    if place == "script":
        code = (tmp_path / "rules.py").read_text() + KEEP.format(uses) + code.replace("cleaning.keep", "keep")

    def digests(seed):
        environment = {**os.environ, "PYTHONHASHSEED": seed, "PYTHONDONTWRITEBYTECODE": ""}
        return subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment)

    assert digests("1") == digests("2")
