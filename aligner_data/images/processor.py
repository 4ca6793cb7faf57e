"""What a model's processor makes of images, learned by calling it. There is no table of models.

A chat template writes one token for an image, and the processor replaces that token by a text which depends only on
the images' sizes. So blank stand-ins give a sample's exact tokens, and only loading needs the pixels.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from textwrap import shorten
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch

from aligner_data.errors import BadRow, ConfigError, suggest
from aligner_data.images.pixels import Size

_PROBES: tuple[tuple[Size, ...], ...] = (((64, 48),), ((150, 700), (1300, 1000)))
_BLANK_SIZES = ((64, 64), (256, 64))  # A processor that scales up to a long edge gives the second fewer tiles.
_MOST_REMEMBERED = 2**16
_OWN_KEYS = ("input_ids", "attention_mask")
_HASTE = {"resample": PIL.Image.Resampling.NEAREST, "do_rescale": False, "do_normalize": False}  # no effect on sizes
StandIn = Callable[[Size], Any]


class Blank(NamedTuple):
    """A white image and the ids that stand for it."""

    image: PIL.Image.Image
    ids: np.ndarray


class Shape(NamedTuple):
    """The text that replaces an image, counted: its image tokens, and its other tokens on each side of them."""

    tokens: int
    before: int
    after: int


class Processor:
    """A transformers processor with the arguments of its calls.

    Attributes:
        image_token: What the chat template writes for an image.
        image_ids: The tokens whose embeddings the model replaces by an image's.
        leading_ids: What the processor puts before a text that does not start with BOS.
        token_inputs: For each further input that has a value for each token, the ids whose value is not 0.

    Raises:
        ConfigError: The processor cannot be used in this way.
    """

    def __init__(self, processor: Any, kwargs: Mapping[str, Any] | None = None) -> None:
        self.processor, self.tokenizer, self._kwargs = processor, processor.tokenizer, dict(kwargs or {})
        self._texts: dict[tuple[Size, ...], tuple[str, ...]] = {}
        self._shapes: dict[str, Shape] = {}
        self._check_kwargs()
        try:
            self.image_token = str(processor.image_token)
            self.image_ids = np.array([each for each in processor.image_token_ids if each is not None])
            self._probed = [self._learn(sizes) for sizes in _PROBES]
            self.shape_of(self._probed[0][0])
            self.leading_ids = self._leading_ids()
            self.token_inputs = self._token_inputs()
        except Exception as error:  # A processor is a program, and can fail in any way.
            raise ConfigError(
                f"{type(processor).__name__} does not show which tokens stand for an image, so the lengths of rows "
                f"with images cannot be known ({type(error).__name__}: {shorten(str(error), 200)}). Check "
                "data.processor_kwargs, upgrade transformers, or use another model."
            ) from error

    @property
    def behaviour(self) -> list[Any]:
        """How some images become tokens, as JSON. It does not change with the libraries, so a state can keep it."""
        return [self._probed, self.leading_ids]

    @property
    def identity(self) -> list[Any]:
        """All that may decide an image's tokens, as JSON for a cache key."""
        own = self.processor
        classes = [type(own).__name__, type(own.image_processor).__name__]
        return [version("transformers"), classes, own.to_json_string(), repr(self._kwargs), self.behaviour]

    @cached_property
    def control_tokens(self) -> frozenset[str]:
        """The added tokens that only the processor may write."""
        added = self.tokenizer.added_tokens_decoder
        ids = {each for texts in self._probed for text in texts for each in self.ids_of(text)}
        own = {added[each].content for each in ids if each in added}
        return frozenset(filter(str.strip, own | {*map(str, self.processor.all_special_multimodal_tokens)}))

    @cached_property
    def blank(self) -> Blank:
        """The cheapest image, for a micro-batch that has none."""
        blanks = (Blank(_white(size), np.array(self.ids_of(*self.texts((size,))))) for size in _BLANK_SIZES)
        return min(blanks, key=lambda blank: len(blank.ids))

    def ids_of(self, text: str) -> list[int]:
        """A text's tokens, with nothing added."""
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def texts(self, sizes: tuple[Size, ...]) -> tuple[str, ...]:
        """The text that replaces each image of one sample. Raises `BadRow` if the processor refuses them."""
        if sizes not in self._texts:
            if len(self._texts) >= _MOST_REMEMBERED:
                self._texts.clear()
            try:
                # A tensor with a side of 1 or 3 does not show which side its colours are on.
                self._texts[sizes] = self._learn(sizes, self._shortcut if min(map(min, sizes)) > 3 else None)
            except Exception as error:
                shown = ", ".join(f"{width} x {height}" for width, height in sizes)
                raise BadRow(f"The processor refuses images of {shown} pixels: {str(error).rstrip('.')}.") from error
        return self._texts[sizes]

    def shape_of(self, text: str) -> Shape:
        """How one of the `texts` is made of tokens."""
        if text not in self._shapes:
            found = np.flatnonzero(np.isin(ids := self.ids_of(text), self.image_ids)).tolist()
            self._shapes[text] = Shape(len(found), found[0], len(ids) - 1 - found[-1])
        return self._shapes[text]

    def inputs(self, images: Sequence[Sequence[PIL.Image.Image]]) -> tuple[dict[str, Any], list[int]]:
        """For the images of each sequence of a micro-batch: their tensors, and each sequence's image tokens.

        One call makes them all, because each family joins its tensors in a way of its own.
        """
        found = self._call(images, padding=True, return_tensors="pt")
        counts = np.isin(found["input_ids"].numpy(), self.image_ids).sum(axis=1).tolist()
        return {key: value for key, value in found.items() if key not in (*_OWN_KEYS, *self.token_inputs)}, counts

    def inputs_of_tokens(self, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        """The further inputs that have a value for each token, such as `token_type_ids`."""
        inputs = {name: torch.zeros_like(input_ids) for name in self.token_inputs}
        for name, values in self.token_inputs.items():
            for token, value in values.items():
                inputs[name][input_ids == token] = value
        return inputs

    def _call(self, images: Sequence[Sequence[Any]], *, around: str = " ", **options: Any) -> Any:
        texts = [around + around.join([self.image_token] * len(own)) + around for own in images]
        return self.processor(text=texts, images=[*map(list, images)], **copy.deepcopy(self._kwargs) | options)

    def _learn(self, sizes: tuple[Size, ...], shortcut: StandIn | None = None) -> tuple[str, ...]:
        images = [[*map(shortcut or _white, sizes)]]
        options: dict[str, Any] = _HASTE if shortcut else {}
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # A forked process has lost its parent's threads, and would wait for them.
        try:
            (found,) = self._call(images, return_text_replacement_offsets=True, **options)["text_replacement_offsets"]
        finally:
            torch.set_num_threads(threads)
        if len(found) != len(sizes):
            raise ValueError(f"{len(sizes)} image(s) gave {len(found)} replacement(s)")
        return tuple(each["replacement"] for each in found)

    @cached_property
    def _shortcut(self) -> StandIn | None:
        """The quickest stand-in that, processed in haste, gives the texts that the probes gave."""
        for stand_in in (_empty, _white):
            with suppress(Exception):
                if [self._learn(sizes, stand_in) for sizes in _PROBES] == self._probed:
                    return stand_in
        return None

    def _leading_ids(self) -> list[int]:
        whole, bare = list(self.processor(text=["a"])["input_ids"][0]), self.ids_of("a")
        return [int(each) for each in whole[: whole.index(bare[0])]]

    def _token_inputs(self) -> dict[str, dict[int, int]]:
        """An input belongs to the tokens if it grows with the text."""
        images = [[_white(size) for size in _PROBES[0] * 2]]
        short, long = (self._call(images, around=text, return_tensors="pt") for text in ("a", "a\n b, c"))
        ids, inputs = long["input_ids"], {}
        for name, value in long.items():
            if name in _OWN_KEYS or not torch.is_tensor(value) or value.shape == short[name].shape:
                continue
            pairs = set(zip(ids.flatten().tolist(), value.flatten().tolist(), strict=False))
            inputs[name] = {token: each for token, each in sorted(pairs) if each}
            if value.shape != ids.shape or len(pairs) > len(ids.unique()) or inputs[name].keys() & self.ids_of("b, c"):
                raise ValueError(f"its input {name} does not follow from the token ids")
        return inputs

    def _check_kwargs(self) -> None:
        """transformers ignores an argument that it does not know, and one for the text would not reach ours."""
        kinds = (
            self.processor.valid_processor_kwargs.__annotations__["images_kwargs"],
            self.processor.image_processor.valid_kwargs,
        )
        known = {name for kind in kinds for name in kind.__annotations__} - {"return_tensors"}
        for name in [*self._kwargs.keys() - {"images_kwargs"}, *self._kwargs.get("images_kwargs", ())]:
            if name not in known:
                raise ConfigError(
                    f"data.processor_kwargs.{name} is no argument for images that {type(self.processor).__name__} "
                    f"takes. {suggest(name, known)}"
                )


def _empty(size: Size) -> torch.Tensor:
    return torch.empty(3, *reversed(size), dtype=torch.uint8, device="meta")


def _white(size: Size) -> PIL.Image.Image:
    # Idefics3 takes an image whose values are all zero for padding.
    return PIL.Image.new("RGB", size, "white")
