"""Reward functions for `ppo.reward`. Each maps a completion and its row's other columns to a number."""

import difflib
import re
import string
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from aligner_data.errors import ConfigError

__all__ = ["answer_or_plain_text", "answer_similarity", "final_number", "plain_text"]

_NUMBER = re.compile(r"(?:(?<!\w)-)?\d+(?:,\d{3})*(?:\.\d+)?")
_PLAIN_CHARACTERS = frozenset(string.ascii_letters + string.digits + " .,\n")


def answer_similarity(completion: str, extras: Mapping[str, Any]) -> float:
    """Reward a completion for resembling the row's `answer`.

    Args:
        completion: The sampled text, without special tokens.
        extras: The other columns of the prompt's row.

    Returns:
        From 0 to 1, how much of the two texts match, character by character.

    Raises:
        ConfigError: The row has no `answer`.
    """
    return difflib.SequenceMatcher(None, completion.strip(), _answer(extras).strip(), autojunk=False).ratio()


def final_number(completion: str, extras: Mapping[str, Any]) -> float:
    """Reward a completion for ending on the right number, as for GSM8K.

    Args:
        completion: The sampled text, without special tokens.
        extras: The other columns of the prompt's row.

    Returns:
        1 if its last number equals the last number of the row's `answer`, and otherwise 0.

    Raises:
        ConfigError: The row has no `answer`.
    """
    given, wanted = (_last_number(text) for text in (completion, _answer(extras)))
    return float(given is not None and given == wanted)


def plain_text(completion: str, extras: Mapping[str, Any]) -> float:
    """Reward a completion for being plain text. It needs no answer.

    Args:
        completion: The sampled text, without special tokens.
        extras: The other columns of the prompt's row.

    Returns:
        The share of its characters that are ASCII letters, digits, spaces and simple punctuation.
    """
    return sum(character in _PLAIN_CHARACTERS for character in completion) / max(len(completion), 1)


def answer_or_plain_text(completion: str, extras: Mapping[str, Any]) -> float:
    """Give a toy reward that works on any file of prompts.

    Args:
        completion: The sampled text, without special tokens.
        extras: The other columns of the prompt's row.

    Returns:
        `answer_similarity` if the row has an `answer`, and otherwise `plain_text`.
    """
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
