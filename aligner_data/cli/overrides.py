"""Rewrites the command line for Hydra: a path gets its quotes, and a secret is replaced by a reference to it.

Hydra copies its overrides and its config into files, log lines and error messages. So a secret is moved into an
environment variable of this process, which the jobs of a launcher inherit, and Hydra sees only the variable's name.
"""

import os
import re
from itertools import count
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from aligner_data.config.secrets import secret_keys, value_at
from aligner_data.errors import ConfigError
from aligner_data.reading.files.urls import is_url

_SECRET_VARIABLE = "ALIGNER_DATA_SECRET_"
_MULTIRUN_WORDS = {"--multirun", "-m", "hydra.mode=MULTIRUN"}
_FOLDERS_TO_WRITE = ("trainer.output_dir", "data.cache_dir", "to")
_SPECIAL_IN_A_KEY = re.compile(r"[][(){}:=, \\]")
_HOW_TO_QUOTE = (
    "Put the whole override in double quotes, and each path in it in single quotes, as in "
    "\"data.train=['données 1.jsonl','b.jsonl']\". A key may hold only ASCII letters, digits, _ and -."
)


def rewrite_overrides(words: list[str]) -> list[str]:
    """Make a command line safe to hand to Hydra. An override that Hydra reads as meant stays as it is.

    Args:
        words: The arguments after the command's name.

    Returns:
        The same arguments, with quotes around each value that needs them, and with no secret.

    Raises:
        ConfigError: An override cannot be read even so. The message shows how to quote it.
    """
    multirun = not _MULTIRUN_WORDS.isdisjoint(words)
    return [word if word.startswith("-") or "=" not in word else _rewritten(word, multirun) for word in words]


def parse_error_message(override: str) -> str:
    """Say how to quote an override that Hydra cannot parse.

    Args:
        override: The word of the command line. Its value is not repeated, as it may hold a secret.

    Returns:
        The message.
    """
    return f"Hydra cannot read the override that starts with {override.partition('=')[0]}. {_HOW_TO_QUOTE}"


def without_references(message: str) -> str:
    """Keep the names of our variables out of a message in which Hydra repeats an override as advice.

    Args:
        message: The text of an error.

    Returns:
        The text, with "..." in the place of each hidden value.
    """
    return re.sub(rf"(\$\{{oc\.decode:)?\$\{{oc\.env:{_SECRET_VARIABLE}\d+\}}(?(1)\}})", "...", message)


def hide_secrets(config: DictConfig) -> None:
    """Replace the secrets that a config file spells out. The config still resolves to the same values.

    Args:
        config: A command's config, which is changed in place.
    """
    data = value_at(OmegaConf.to_container(config, resolve=False), ("data",))
    for key in secret_keys(data):
        value_at(config.data, key[:-1])[key[-1]] = _hidden(value_at(data, key))


class HideSecrets(Callback):
    """Runs `hide_secrets` before Hydra writes a config down. conf/common.yaml names it."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        hide_secrets(config)

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        hide_secrets(config)


def _rewritten(word: str, multirun: bool) -> str:
    head, _, text = word.partition("=")
    key, override = head.lstrip("+~"), _parsed(word)
    if (override is None or override.is_sweep_override()) and (texts := _texts_to_quote(key, text, override, multirun)):
        word = f"{head}={','.join(map(_text_of, texts))}"
        override = _parsed(word)
    if override is None:
        raise ConfigError(parse_error_message(word))
    values = [override.value()]
    if override.is_choice_sweep():
        parser = OverridesParser.create()
        values = [parser.parse_override(f"key={choice}").value() for choice in override.sweep_string_iterator()]
    if not any(_has_secret(key, value) for value in values):
        return word
    return f"{head}={','.join(_text_of(_with_hidden_secrets(key, value)) for value in values)}"


def _texts_to_quote(key: str, text: str, sweep: Override | None, multirun: bool) -> list[str]:
    """What is meant by a value that Hydra cannot parse, or takes for a sweep. Nothing, if quotes would be a guess."""
    if os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111 (these never raise)
        return [text]
    if text.startswith(("[", "{", "'", '"')):
        return []
    if multirun:
        return [] if sweep else text.split(",")
    return [text] if not sweep or key in _FOLDERS_TO_WRITE or is_url(text) or _has_secret(key, text) else []


def _parsed(word: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(word)
    except HydraException:
        return None


def _nested(key: str, value: Any) -> Any:
    """The config that holds only `value`, under a dotted key."""
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def _has_secret(key: str, value: Any) -> bool:
    return any(secret_keys(_nested(key, value).get("data")))


def _with_hidden_secrets(key: str, value: Any) -> Any:
    config = _nested(key, value)
    for secret in list(secret_keys(config.get("data"))):
        parent = value_at(config["data"], secret[:-1])
        parent[secret[-1]] = _hidden(parent[secret[-1]])
    return value_at(config, tuple(key.split(".")))


def _hidden(value: Any) -> Any:
    """The same shape, in which each text and number is an interpolation that resolves to it."""
    if isinstance(value, dict):
        return {name: _hidden(child) for name, child in value.items()}
    if isinstance(value, list):
        return [_hidden(item) for item in value]
    if value is None or isinstance(value, bool) or "${" in str(value):
        return value
    variable = next(name for n in count() if (name := f"{_SECRET_VARIABLE}{n}") not in os.environ)
    os.environ[variable] = str(value)
    reference = f"${{oc.env:{variable}}}"
    return reference if isinstance(value, str) else f"${{oc.decode:{reference}}}"


def _text_of(value: Any) -> str:
    """A value in Hydra's grammar."""
    if isinstance(value, dict):
        entries = (
            _SPECIAL_IN_A_KEY.sub(r"\\\g<0>", str(name)) + f":{_text_of(child)}" for name, child in value.items()
        )
        return f"{{{','.join(entries)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_text_of, value))}]"
    if isinstance(value, str):
        return QuotedString(value, Quote.single).with_quotes()
    return "null" if value is None else str(value)
