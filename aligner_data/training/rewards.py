"""Reward functions for `ppo.reward`. Each maps a completion and its row's other columns to a number."""

import difflib
import re
import string
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from aligner_data.errors import ConfigError

_NUMBER = re.compile(r"(?:(?<!\w)-)?\d+(?:,\d{3})*(?:\.\d+)?")
_PLAIN_CHARACTERS = frozenset(string.ascii_letters + string.digits + " .,\n")


def answer_similarity(completion: str, extras: Mapping[str, Any]) -> float:
    """From 0 to 1, how much of the completion and the row's `answer` match, character by character."""
    return difflib.SequenceMatcher(None, completion.strip(), _answer(extras).strip(), autojunk=False).ratio()


def final_number(completion: str, extras: Mapping[str, Any]) -> float:
    """1 if the last number of the completion is the last number of the row's `answer`, as for GSM8K; else 0."""
    given, wanted = (_last_number(text) for text in (completion, _answer(extras)))
    return float(given is not None and given == wanted)


def plain_text(completion: str, extras: Mapping[str, Any]) -> float:
    """The share of the completion that is ASCII letters, digits, spaces and simple punctuation. Needs no answer."""
    return sum(character in _PLAIN_CHARACTERS for character in completion) / max(len(completion), 1)


def answer_or_plain_text(completion: str, extras: Mapping[str, Any]) -> float:
    """A toy reward for any prompt file: `answer_similarity` if the row has an `answer`, else `plain_text`."""
    return (plain_text if extras.get("answer") is None else answer_similarity)(completion, extras)


def _answer(extras: Mapping[str, Any]) -> str:
    if extras.get("answer") is None:
        raise ConfigError(
            f"it needs an `answer` column, and the row's other columns are {sorted(extras)}. "
            "Add that column with data.transform, or name another function in ppo.reward."
        )
    return str(extras["answer"])


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None
