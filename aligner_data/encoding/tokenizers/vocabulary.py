"""A private snapshot of what decides a tokenizer's ids, and its digest."""

import hashlib
from functools import cached_property
from typing import Any

import orjson

from aligner_data.encoding.tokenizers.loading import byte_letters
from aligner_data.errors import ConfigError


class Vocabulary:
    """A tokenizer's definition without its truncation, padding and post-processing. The original is only read."""

    def __init__(self, tokenizer: Any) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise ConfigError(
                f"data.tokenizer is a {type(tokenizer).__name__}, which cannot say where its tokens lie in the text. "
                "Use a transformers tokenizer that has a tokenizer.json, as AutoTokenizer gives for most models."
            )
        definition = orjson.loads(backend.to_str())
        self.eos_id: int | None = tokenizer.eos_token_id
        self.eos_text: str | None = tokenizer.eos_token
        names = tokenizer.special_tokens_map
        self.named_tokens = {
            str(names[f"{kind}_token"]) for kind in ("bos", "eos", "pad", "unk") if f"{kind}_token" in names
        }
        self.leading_ids = _leading_ids(definition["post_processor"])
        alters_output = (
            definition["truncation"]
            or definition["padding"]
            or definition["model"].get("dropout")
            or backend.encode_special_tokens
            or any(step.get("trim_offsets") for step in flatten(definition["post_processor"]))
        )
        # Where the tokenizer already behaves as its bare definition does, a copy would only cost time.
        self._unaltered_backend = None if alters_output else backend
        if definition["model"].get("dropout"):
            definition["model"]["dropout"] = None  # It draws at random, and a row must always give the same ids.
        # Some post-processors trim offsets, which would move a mask's edge.
        self.definition: dict[str, Any] = definition | {"truncation": None, "padding": None, "post_processor": None}
        self.added_tokens: list[dict[str, Any]] = definition["added_tokens"]

    @cached_property
    def backend(self) -> Any:
        """The `tokenizers.Tokenizer` of the definition."""
        return self._unaltered_backend or build_backend(self.definition)

    @cached_property
    def size(self) -> int:
        """One more than the largest id."""
        entries = self.definition["model"]["vocab"]
        largest = max(entries.values(), default=-1) if isinstance(entries, dict) else len(entries) - 1
        return max([largest, *(token["id"] for token in self.added_tokens)]) + 1

    @cached_property
    def dropped_bytes(self) -> bytes:
        """The bytes that a byte-level vocabulary has no token for, not even an unknown one."""
        model = self.definition["model"]
        is_byte_level = any(step["type"] == "ByteLevel" for step in self.steps("pre_tokenizer"))
        if model["type"] != "BPE" or not is_byte_level or model.get("unk_token"):
            return b""
        return bytes(byte for byte, letter in enumerate(byte_letters()) if letter not in model["vocab"])

    @cached_property
    def digest(self) -> str:
        """Equal for tokenizers that are defined to give equal ids, however they were saved."""
        model = dict(self.definition["model"])
        entries = model.pop("vocab")
        # tokenizers has written a merge both as "a b" and as ["a", "b"].
        merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model.pop("merges", [])]
        content = {
            "vocabulary": entries,
            "merges": merges,
            "model": _essentials(model),
            "added_tokens": _essentials(sorted(self.added_tokens, key=lambda token: token["id"])),
            "normalizers": _essentials(self.steps("normalizer")),
            "pre_tokenizers": _essentials(self.steps("pre_tokenizer")),
            "leading_ids": self.leading_ids,
            "eos_id": self.eos_id,
        }
        return hashlib.sha256(orjson.dumps(content, option=orjson.OPT_SORT_KEYS)).hexdigest()

    def steps(self, stage: str) -> list[dict[str, Any]]:
        """The steps of the `normalizer` or the `pre_tokenizer`, in order."""
        return flatten(self.definition[stage])


def build_backend(definition: dict[str, Any]) -> Any:
    """The `tokenizers.Tokenizer` of a definition."""
    from tokenizers import Tokenizer

    return Tokenizer.from_str(orjson.dumps(definition).decode())


def flatten(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The steps of one stage of a tokenizer's definition, which may be missing or a nested sequence."""
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    children = next(value for value in step.values() if isinstance(value, list))
    return [leaf for child in children for leaf in flatten(child)]


def _essentials(value: Any) -> Any:
    """`value` without options that are off, since a new release of tokenizers writes each new option that way."""
    if isinstance(value, list):
        return [_essentials(item) for item in value]
    if isinstance(value, dict):
        return {
            key: _essentials(item)
            for key, item in value.items()
            if item is not None and item is not False and item != "" and key != "trim_offsets"
        }
    return value


def _leading_ids(post_processor: dict[str, Any] | None) -> list[int]:
    """The ids that the tokenizer puts before plain text: BOS, or nothing."""
    ids: list[int] = []
    for step in flatten(post_processor):
        if "cls" in step:
            ids = [step["cls"][1], *ids]
        elif step["type"] == "TemplateProcessing":
            pieces = step["single"][: next(n for n, piece in enumerate(step["single"]) if "Sequence" in piece)]
            ids = [n for piece in pieces for n in step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]] + ids
    return ids
