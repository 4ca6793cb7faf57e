"""Limit the work of one render, since a template is a program and may loop for ever."""

import time
from collections.abc import Iterable, Iterator
from itertools import chain, compress, repeat
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context

MAX_STEPS = 1_000_000  # passes through a loop's body and calls of a macro, together
MAX_SECONDS = 5  # of processor time, for steps that are few but slow
BUDGET = "<budget>"  # the variable that holds it, under a name that no template can spell
_STEPS_BETWEEN_CLOCKS = 100


class OverBudgetError(Exception):
    """A render went over the limit that the message names."""


class TooSlowError(OverBudgetError):
    """That limit is the time, which differs between machines, and so must not decide whether a row is kept."""


def new_budget() -> Iterator[bool]:
    """An iterator that gives True for each step that one render may take, and then raises."""
    return chain.from_iterable(_instalments())


def _instalments() -> Iterator[Iterable[bool]]:
    yield repeat(True, _STEPS_BETWEEN_CLOCKS)  # Most renders end here, and never read the clock.
    deadline = time.thread_time() + MAX_SECONDS
    for _ in range(1, MAX_STEPS // _STEPS_BETWEEN_CLOCKS):
        if time.thread_time() > deadline:
            raise TooSlowError(f"{MAX_SECONDS} seconds")
        yield repeat(True, _STEPS_BETWEEN_CLOCKS)
    raise OverBudgetError(f"{MAX_STEPS:,} loop steps and macro calls")


@jinja2.pass_context
def _budgeted(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    return compress(items, context.parent[BUDGET])


@jinja2.pass_context
def _spend_step(context: Context, _: None) -> bool:
    return bool(next(context.parent[BUDGET]))


FILTERS = {"budgeted": _budgeted, "spend_step": _spend_step}


def add_budget(tree: nodes.Template) -> None:
    """Make each loop and each macro of a parsed template draw on the budget, through `FILTERS`."""
    loops = list(tree.find_all(nodes.For))
    for loop in loops:
        if not loop.recursive:
            loop.iter = nodes.Filter(loop.iter, "budgeted", [], [], None, None, lineno=loop.lineno)
    # A recursive loop gets its further items from a call, so it pays in its body as a macro does.
    bodies = [loop.body for loop in loops if loop.recursive] + [macro.body for macro in tree.find_all(nodes.Macro)]
    for body in bodies:
        spend = nodes.Filter(nodes.Const(None), "spend_step", [], [], None, None)
        body.insert(0, nodes.ExprStmt(spend).set_lineno(tree.lineno or 1))
