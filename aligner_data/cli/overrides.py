"""Keeps secrets out of Hydra's sight, and quotes a path that it could not read.

Hydra copies its overrides and its config into files, log lines and error messages. So a secret is moved into an
environment variable of this process, which the jobs of a launcher inherit, and Hydra sees only the variable's name.
"""

import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from itertools import count
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from aligner_data.config.stored import LOGIN_KEYS, secret_keys, value_at, with_value
from aligner_data.errors import HIDDEN, ConfigError, hide_secrets
from aligner_data.reading.files.urls import is_url

_SECRET_VARIABLE = "ALIGNER_DATA_SECRET_"
_REFERENCE = re.compile(rf"(\$\{{oc\.decode:)?\$\{{oc\.env:{_SECRET_VARIABLE}\d+\}}(?(1)\}})")
# In YAML: a login's key with its value, and all lines below that are indented further or are items of its list.
_LOGIN_BLOCK = re.compile(rf"^( *)({'|'.join(LOGIN_KEYS)}):(?! null$).*(?:\n+\1(?: |- ).*)*", re.MULTILINE)
_LOGIN_PACKAGE = re.compile(rf"(-.*)?data\.[^=]*\b({'|'.join(LOGIN_KEYS)})\b[^=]*")
_PRINTING_FLAG = re.compile(r"--cf|--i|-[mr]*(i|c(?![dnp]))")  # but not -cd, -cn and -cp, which name a config
_MULTIRUN_WORDS = {"--multirun", "-m", "hydra.mode=MULTIRUN"}
_FOLDERS_TO_WRITE = ("trainer.output_dir", "data.cache_dir", "to")


def rewrite_overrides(words: list[str]) -> list[str]:
    """The command's arguments with no secret, and with quotes around each single value that Hydra would misread."""
    multirun = not _MULTIRUN_WORDS.isdisjoint(words)
    return [word if word.startswith("-") or "=" not in word else _rewritten(word, multirun) for word in words]


def parse_error_message(override: str) -> str:
    """How to write an override that Hydra cannot parse. Its value is not repeated, as it may hold a secret."""
    if "=" not in override:
        return (
            f"{override} is not of the form KEY=VALUE, such as data.train=chats.jsonl. Put no space around the =, and "
            "put an argument that holds a space in quotes."
        )
    return (
        f"Hydra cannot read the override that starts with {override.partition('=')[0]}. Put the whole override in "
        "double quotes, and each path in it in single quotes, as in \"data.train=['données 1.jsonl','b.jsonl']\". "
        "A key may hold only ASCII letters, digits, _ and -."
    )


def without_references(message: str) -> str:
    """Keep the names of our variables out of a message in which Hydra repeats an override as advice."""
    return _REFERENCE.sub("...", message)


def move_secrets_out(config: DictConfig) -> None:
    """Replace the secrets that a config file spells out, in place. The config still resolves to the same values."""
    data = value_at(OmegaConf.to_container(config, resolve=False), ("data",))
    for key in secret_keys(data):
        value_at(config.data, key[:-1])[key[-1]] = _as_references(value_at(data, key))


class HideSecrets(Callback):
    """Runs `move_secrets_out` before Hydra writes a config down. conf/common.yaml names it."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        move_secrets_out(config)

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        move_secrets_out(config)


@contextmanager
def printing_without_secrets(words: list[str]) -> Iterator[None]:
    """Hide the secrets in what `--cfg` and `--info` print. Hydra calls no callback for them."""
    if not any(map(_PRINTING_FLAG.match, words)):
        yield
        return
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            yield
    finally:
        text = _LOGIN_BLOCK.sub(rf"\1\2: '{HIDDEN}'", printed.getvalue())
        if any(map(_LOGIN_PACKAGE.fullmatch, words)):
            text = f"{HIDDEN}\n"  # --package names a login, which is then printed without its key
        for secret in (value for name, value in os.environ.items() if name.startswith(_SECRET_VARIABLE)):
            text = text.replace(f"'{secret}'", f"'{HIDDEN}'")  # --resolve puts it back into Hydra's list of overrides
        print(hide_secrets(without_references(text)), end="")


def _rewritten(word: str, multirun: bool) -> str:
    head, _, text = word.partition("=")
    key, override = tuple(head.lstrip("+~").split(".")), _parsed(word)
    if (override is None or override.is_sweep_override()) and _is_one_text(key, text, override, multirun):
        override = _parsed(word := f"{head}={QuotedString(text, Quote.single).with_quotes()}")
    if override is None:
        raise ConfigError(parse_error_message(word))
    choices = [override]
    if override.is_choice_sweep():
        choices = [OverridesParser.create().parse_override(f"key={each}") for each in override.sweep_string_iterator()]
    if not any(_secrets_in(key, choice.value()) for choice in choices):
        return word
    hidden = (replace(choice, _value=_quoted(_with_references(key, choice.value()))) for choice in choices)
    return f"{head}={','.join(choice.get_value_element_as_str() for choice in hidden)}"


def _is_one_text(key: tuple[str, ...], text: str, sweep: Override | None, multirun: bool) -> bool:
    """Whether a value that Hydra cannot parse, or takes for a sweep, can only be a path or a secret.

    The quoting is Hydra's, but it cannot be left to the user: Hydra's grammar has no letter beyond ASCII, no `=` and no
    bracket, so it refuses or splits ordinary names, such as `chats (1).jsonl` and `lang=en`, and every signed URL.
    """
    if os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111 (these never raise)
        return True
    if text.startswith(("[", "{", "'", '"')) or (multirun and "," in text):
        return False
    return not sweep or (
        not multirun and (".".join(key) in _FOLDERS_TO_WRITE or is_url(text) or any(_secrets_in(key, text)))
    )


def _parsed(word: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(word)
    except HydraException:
        return None


def _secrets_in(key: tuple[str, ...], value: Any) -> list[tuple[str, ...]]:
    return [("data", *found) for found in secret_keys(with_value({}, key, value).get("data"))]


def _with_references(key: tuple[str, ...], value: Any) -> Any:
    config = with_value({}, key, value)
    for secret in _secrets_in(key, value):
        config = with_value(config, secret, _as_references(value_at(config, secret)))
    return value_at(config, key)


def _as_references(node: Any) -> Any:
    """The same shape, in which each text and number is an interpolation that resolves to it."""

    def reference(value: Any) -> Any:
        if value is None or isinstance(value, bool) or "${" in str(value):
            return value
        variable = next(name for n in count() if (name := f"{_SECRET_VARIABLE}{n}") not in os.environ)
        os.environ[variable] = str(value)
        return f"${{oc.env:{variable}}}" if isinstance(value, str) else f"${{oc.decode:${{oc.env:{variable}}}}}"

    return _each_leaf(node, reference)


def _quoted(node: Any) -> Any:
    return _each_leaf(node, lambda value: QuotedString(value, Quote.single) if isinstance(value, str) else value)


def _each_leaf(node: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(node, dict):
        return {name: _each_leaf(child, function) for name, child in node.items()}
    return [_each_leaf(item, function) for item in node] if isinstance(node, list) else function(node)
