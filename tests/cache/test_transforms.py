"""A change to the code or the data that a transform uses must miss the cache."""

import functools
import importlib
import os
import shutil
import subprocess
import sys

import pyarrow.parquet
import pytest

from aligner_data import DataError
from tests.cache import sources
from tests.cache.sources import exit_codes, forked, opened
from tests.modules import blend, chat, module, saved, train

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
    "tensor": ("import torch\nEND = torch.tensor(LIMIT)", "row['n'] < END"),
    "table": ("import pyarrow\nIDS = pyarrow.array(range(LIMIT))", "row['n'] < len(IDS)"),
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
    for name in ("rules", "cleaning", "lent"):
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


READ = "int(open('limit.txt').read())"
# What comes before the transform, and an expression for the limit that it learns only while it runs.
LATE = {
    "file": ("", READ),
    "memo": (f"import functools\n@functools.cache\ndef limit():\n    return {READ}", "limit()"),
    "file that compiled code reads": ("import pyarrow", "int(pyarrow.OSFile('limit.txt').read())"),
    "file that a thread reads": (
        "import concurrent.futures, pathlib\nFILE = pathlib.Path('limit.txt')",
        "int(concurrent.futures.ThreadPoolExecutor().submit(FILE.read_text).result())",
    ),
    "folder": ("import glob", "len(glob.glob('marks/*'))"),
    "missing file": (
        "def limit():\n    try:\n        return len(open('marks/8').name) + 2\n    except OSError:\n        return 5",
        "limit()",
    ),
    "import": ("def limit():\n    from rules import LIMIT\n    return LIMIT", "limit()"),
    "import by name": ("import importlib", "importlib.import_module('rules').LIMIT"),
    "import by a made name": ("import importlib", "importlib.import_module('SELUR'.lower()[::-1]).LIMIT"),
    "library": ("def limit():\n    import lent\n    return lent.LIMIT", "limit()"),
    "environment": ("import os", "int(os.environ['ROW_LIMIT'])"),
}


@pytest.mark.parametrize("kind", LATE)
def test_a_change_in_what_the_transform_reads_while_it_runs_misses_and_nothing_else_does(
    folder, monkeypatch, encoded, kind
):
    (folder / "site-packages").mkdir()
    monkeypatch.syspath_prepend(folder / "site-packages")
    monkeypatch.chdir(folder)
    (folder / "cleaning.py").write_text(f"{LATE[kind][0]}\n" + KEEP.format(f"row['n'] < {LATE[kind][1]}"))
    (folder / "rules.py").write_text(f"LIMIT = {READ}")
    for limit, is_new in [(5, True), (5, False), (9, True), (9, False), (5, False)]:
        (folder / "limit.txt").write_text(str(limit))
        (folder / "site-packages/lent.py").write_text(f"LIMIT = {limit}")
        shutil.rmtree(folder / "marks", ignore_errors=True)
        (folder / "marks").mkdir()
        for mark in range(limit):
            (folder / f"marks/{mark}").touch()
        monkeypatch.setenv("ROW_LIMIT", str(limit))
        if kind != "memo":  # A memo outlives the edit, as in a notebook.
            forget()
        encoded.clear()
        data = module(ROWS, transform="cleaning.keep", cache_dir=str(folder / "cache"))
        assert (data.report()["train"]["kept"], bool(encoded)) == (limit, is_new)


def test_a_table_that_an_argument_names_counts_though_compiled_code_reads_it(tmp_path, cache):
    def unless_listed(row, table):
        return None if row["n"] in pyarrow.parquet.read_table(table)["n"].to_pylist() else row

    for listed in ([1], [2, 3, 4]):
        pyarrow.parquet.write_table(pyarrow.table({"n": listed}), tmp_path / "listed.parquet")
        transform = functools.partial(unless_listed, table=str(tmp_path / "listed.parquet"))
        assert opened(cache, ROWS, transform=transform).kept_rows == len(ROWS) - len(listed)


def test_a_file_that_only_another_process_reads_counts_too(tmp_path, cache, small_units):
    def last_row_reads(row):
        return {"text": (tmp_path / "last.txt").read_text() if row["id"] == 399 else "a"}

    for text in ("b", "cc"):
        (tmp_path / "last.txt").write_text(text)
        assert exit_codes([forked(lambda: opened(cache, sources.ROWS, transform=last_row_reads, processes=3))]) == [0]
        assert opened(cache, sources.ROWS, transform=last_row_reads).longest == len(text) + 1


def test_a_file_that_keeps_changing_is_named(tmp_path, cache):
    def reads(row):
        return {"text": (tmp_path / "clock").read_text() + str(os.system(f"echo >> {tmp_path}/clock"))}

    (tmp_path / "clock").touch()
    with pytest.raises(DataError, match="clock, which keeps changing"):
        opened(cache, ROWS[:1], transform=reads)


def test_a_transform_that_draws_random_numbers_and_keeps_a_log_resumes_from_its_cache(folder):
    (folder / "cleaning.py").write_text(
        "from random import random\n"
        "def keep(row):\n"
        f"    with open({str(folder / 'log')!r}, 'a') as log:\n        log.write('.')\n"
        f"    return {{'text': str(random()) + open({str(folder / 'log')!r}).read()[:1]}}\n"
    )
    unbroken = module(ROWS, transform="cleaning.keep")
    state = train(unbroken, 1)[1]
    forget()
    resumed = module(ROWS, transform="cleaning.keep")
    assert train(resumed, 4, resumed.restore(saved(state)))[0] == train(unbroken, 4, state)[0]


def test_a_transform_that_counts_its_calls_hits_for_every_source_of_the_next_start(folder):
    write(folder, "CALLS = []", "not CALLS.append(1)", 0)
    for _ in range(2):
        forget()
        module(blend=blend(a=4, b=4, c=4), transform="cleaning.keep", prepare_processes=1)
    assert sys.modules["rules"].CALLS == []


@pytest.mark.parametrize("place", ["module", "script"])
def test_every_process_finds_the_same_digests_whatever_its_hash_seed_and_bytecode(tmp_path, place):
    quick = {kind: rule for kind, rule in RULES.items() if kind != "tensor"}
    rules = "\n".join(f"{text}\nuse_{kind} = lambda row: {test}" for kind, (text, test) in quick.items())
    uses = " and ".join(f"use_{kind}(row)" for kind in quick)
    write(tmp_path, f"import rules\n{rules}\n", uses + " and row['tag'] in {'a', 'b', 'c', 'd'}", 9)
    code = "import cleaning, aligner_data.cache.transforms as t; print(t.transform_digests(cleaning.keep)[:2])"
    if place == "script":
        code = (tmp_path / "rules.py").read_text() + KEEP.format(uses) + code.replace("cleaning.keep", "keep")

    def digests(seed):
        environment = {**os.environ, "PYTHONHASHSEED": seed, "PYTHONDONTWRITEBYTECODE": ""}
        return subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment)

    assert digests("1") == digests("2")
