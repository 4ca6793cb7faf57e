"""Load a Hugging Face tokenizer, or make the builtin one."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from textwrap import shorten
from typing import Any

from aligner_data.errors import ConfigError, safe_cause

BUILTIN = "builtin"
BUILTIN_PAD_ID = 256


def chatml_template() -> str:
    """The text of the ChatML template that ships with the package."""
    return files("aligner_data.encoding.templates").joinpath("chatml.jinja").read_text(encoding="utf-8")


def load_tokenizer(name: str, tokenizer_kwargs: Mapping[str, Any] | None = None) -> Any:
    """Load `builtin`, a Hugging Face name or a folder. Raises `ConfigError`."""
    if name == BUILTIN:
        return _builtin_tokenizer()

    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # Left unset, transformers would stop to ask at the terminal whether to run a repository's code.
    arguments = {"trust_remote_code": False, **(tokenizer_kwargs or {})}
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **arguments)
        if type(tokenizer).__name__ == "MistralCommonBackend":
            # It has neither offsets nor a Jinja template. This is the class that is used without mistral-common.
            tokenizer = PreTrainedTokenizerFast.from_pretrained(name, **arguments)
    except Exception as error:  # The hub, the file readers and the Rust backend share no narrower class.
        if "trust_remote_code" in str(error):
            raise ConfigError(
                f"data.tokenizer={name} comes with Python code of its own. If you trust that code, set "
                "data.tokenizer_kwargs={trust_remote_code: true}."
            ) from safe_cause(error)
        is_missing_folder = name.startswith(("/", ".")) and not Path(name).is_dir()
        raise _unloadable(name, "there is no such folder" if is_missing_folder else str(error)) from safe_cause(error)
    # From a model's folder that has no tokenizer files, transformers makes one that turns all text into nothing.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise _unloadable(name, "it has no vocabulary file")
    return tokenizer


def _unloadable(name: str, cause: str) -> ConfigError:
    return ConfigError(
        f"data.tokenizer={name} cannot be loaded: {shorten(cause, 300).rstrip('.')}. "
        f"Use a Hugging Face name, a folder written by a tokenizer's save_pretrained, or {BUILTIN}."
    )


def byte_letters() -> list[str]:
    """How a byte-level vocabulary spells each of the 256 bytes."""
    from tokenizers import pre_tokenizers

    # A printable byte is spelled as itself, and the others, in order, as the characters from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    return [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]


def _builtin_tokenizer() -> Any:
    """One token a byte, whose id is the byte's value, then pad (256), <|im_start|> (257) and <|im_end|> (258)."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {letter: byte for byte, letter in enumerate(byte_letters())}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|pad|>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<|pad|>",
        eos_token="<|im_end|>",
        chat_template=chatml_template(),
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )
