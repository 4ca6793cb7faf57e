"""Encodes for a model that reads images: the template writes a token for each, and the processor's text replaces it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np

from aligner_data.encoding.encoder import Encoded, Encoder
from aligner_data.encoding.masks.ranges import without
from aligner_data.encoding.masks.rendering import Renderers
from aligner_data.encoding.passage import MaskedIds, Passage
from aligner_data.encoding.templates.template import ChatTemplate, Message, Tools
from aligner_data.errors import BadRow, ConfigError, Dropped
from aligner_data.images.image import Image
from aligner_data.images.processor import Processor, Shape
from aligner_data.reading.records.example import IMAGE, Chat, Example, Plain


@dataclass(slots=True)
class _Illustrated(Passage):
    """A passage with its images, and the text that stands in it for each."""

    images: Sequence[Image] = ()
    texts: Sequence[str] = ()


class ImageEncoder(Encoder):
    """Rows without images go through it too, since the processor adds a BOS and reserves some tokens."""

    _keeps_chats_as_tokenized = False

    def __init__(self, processor: Processor, **options: Any) -> None:
        super().__init__(reserved_tokens=processor.control_tokens, **options)
        self._processor = processor
        added = {token["content"]: token["id"] for token in self._vocabulary.added_tokens}
        for token in sorted(processor.control_tokens):
            if processor.ids_of(token) != [added.get(token)] and len(processor.ids_of(token)) == 1:
                raise ConfigError(
                    f"data.tokenizer is not the processor's: they do not give {token} the same id. Remove "
                    "data.tokenizer, or set data.processor to the processor of that model."
                )

    @cached_property
    def _image_renderers(self) -> Renderers:
        template_class = type("Template", (_ImageTemplate,), {"image_token": self._processor.image_token})
        return Renderers(self._templates, self._vocabulary, self._settings, template_class)

    def _draft(self, example: Example) -> list[Passage] | Dropped | BadRow:
        sides: Any = example.sides
        try:
            if type(sides[0]) is Plain:
                return [self._of_plain(side) for side in sides]
            if type(sides[0]) is not Chat or not any(side.images for side in sides):
                return super()._draft(example)
            for side in sides:
                _check_places(sum(message["content"].count(IMAGE) for message in side.messages), side.images)
            # The shortcuts fill a message's text in as a whole, and an image divides it.
            passages = self._targets.of_chats(sides, self._image_renderers.passages)
            owners = sides if len(sides) > 1 else sides * len(passages)
            token = self._processor.image_token
            return [self._spliced(each, token, side.images) for each, side in zip(passages, owners, strict=True)]
        except (Dropped, BadRow) as verdict:
            return verdict.with_traceback(None)

    def _of_plain(self, plain: Plain) -> Passage:
        passage = self._targets.of_plain(plain)
        for token in self._processor.control_tokens & self._targets.tokens.control.disguises.keys():
            if token in passage.text:
                passage.text = passage.text.replace(token, self._targets.tokens.control.disguises[token])
                passage.has_quotes = True
        if not plain.images:
            return passage
        _check_places(passage.text.count(IMAGE), plain.images)
        return self._spliced(passage, IMAGE, plain.images)

    def _spliced(self, passage: Passage, token: str, images: Sequence[Image]) -> Passage:
        """Text is spliced and not ids, because an image's text may merge with its neighbours, as in Gemma 3."""
        first, *pieces = passage.text.split(token)
        images = images[: len(pieces)]  # One part of a split row may end before the last of them.
        if not images:
            return passage
        texts = self._texts(images)
        growth, text, holes = [0, *accumulate(len(own) - len(token) for own in texts)], first, []
        for own, piece in zip(texts, pieces, strict=True):
            holes.append((len(text), len(text) + len(own)))
            text += own + piece

        def moved(offset: int) -> int:
            return offset + growth[passage.text.count(token, 0, offset)]

        spans = without([(moved(start), moved(end)) for start, end in passage.spans], holes)
        return _Illustrated(text, spans, passage.has_quotes, passage.notes, images, texts)

    def _tokenize_long(self, example: Example, passage: Passage) -> MaskedIds | BadRow:
        return self._backends.tokenize([passage])[0]

    def _parts(
        self, example: Example, passages: list[Passage], tokenized: list[MaskedIds | BadRow]
    ) -> list[Encoded | Dropped]:
        is_chat = type(example.sides[0]) is Chat
        parts = super()._parts(example, passages, [*map(self._with_leading_ids, tokenized)] if is_chat else tokenized)
        is_split = is_chat and len(example.sides) == 1
        for number, part in enumerate(parts):
            if isinstance(part, Encoded):
                own = passages[number : number + 1] if is_split else passages
                parts[number] = self._with_images(example, part, own)
        return parts

    def _with_leading_ids(self, tokenized: MaskedIds | BadRow) -> MaskedIds | BadRow:
        leading = self._processor.leading_ids
        if isinstance(tokenized, BadRow) or tokenized[0][: len(leading)].tolist() == leading:
            return tokenized
        return np.insert(tokenized[0], 0, leading), np.insert(tokenized[1], 0, [False] * len(leading))

    def _with_images(self, example: Example, part: Encoded, passages: list[Passage]) -> Encoded | Dropped:
        """The sample with the images that its sequences hold whole."""
        sides, places = [], []
        stored: dict[str, Any] = {}
        try:
            for (ids, mask), passage in zip_longest(part.sides, passages):
                images, texts = (passage.images, passage.texts) if isinstance(passage, _Illustrated) else ((), ())
                shapes = [*map(self._processor.shape_of, texts)]
                kept, length = self._whole_images(ids, shapes, is_cut=part.cut)
                # Some processors give an image more tokens once its neighbours are gone.
                if 0 < kept < len(images) and self._texts(images[:kept]) != texts[:kept]:
                    return Dropped("too_long")
                sides.append((ids[:length], mask[:length]))
                stored |= {image.digest: image.to_json() for image in images[:kept] if image.digest not in stored}
                places.append([[each.digest, shape.tokens] for each, shape in zip(images[:kept], shapes, strict=False)])
            own_sides = self.lengths.apply(tuple(sides))[0] if part.cut and passages else part.sides
        except Dropped as verdict:
            return verdict.with_traceback(None)
        if self._rules.prompt_only and stored and type(side := example.sides[0]) is Plain:
            part.prompt = {"text": side.prompt.replace(IMAGE, self._processor.image_token)}
        return replace(part, sides=own_sides, documents={"images": stored, "image_places": places} if stored else None)

    def _whole_images(self, ids: np.ndarray, shapes: list[Shape], *, is_cut: bool) -> tuple[int, int]:
        """How many images a sequence holds whole, and its length without what is left of one that was cut."""
        found = np.flatnonzero(np.isin(ids, self._processor.image_ids))
        ends = [0, *accumulate(shape.tokens for shape in shapes)]
        if len(found) > ends[-1] or (len(found) < ends[-1] and not is_cut):
            raise BadRow(f"The row has {len(found)} image tokens, but its images need {ends[-1]}.")
        lost_its_start = is_cut and self._rules.prompt_only
        if lost_its_start and shapes and (len(found) < ends[-1] or found[0] <= shapes[0].before):
            raise Dropped("too_long")
        kept = sum(
            end <= len(found) and found[end - 1] + shape.after < len(ids)
            for end, shape in zip(ends[1:], shapes, strict=True)
        )
        if len(found) and not kept:  # Only a turn's opening would be left.
            raise Dropped("too_long")
        return kept, found[ends[kept]] - shapes[kept].before if len(found) > ends[kept] else len(ids)

    def _texts(self, images: Sequence[Image]) -> tuple[str, ...]:
        return self._processor.texts(tuple(image.size for image in images))

    def _prompt(self, chat: Chat) -> dict[str, Any]:
        prompt = super()._prompt(chat)
        template = self._renderers.of(bool(chat.tools), chat.template_kwargs).reader.template
        return prompt | {"messages": template.as_given(_with_image_parts(prompt["messages"]))}


class _ImageTemplate(ChatTemplate):
    """Gets each message that has images as a list of parts."""

    image_token: str

    def render(self, messages: list[Message], tools: Tools = None, **options: Any) -> str:
        text = super().render(_with_image_parts(messages), tools, **options)
        written, given = text.count(self.image_token), sum(message["content"].count(IMAGE) for message in messages)
        if written != given:
            raise BadRow(
                f"The chat template writes {self.image_token} {written} time(s) for {given} image(s). Put the images "
                "into the user's turns, or set data.chat_template to one that takes them where they are."
            )
        return text


def _with_image_parts(messages: list[Message]) -> list[Message]:
    return [each | {"content": _parts(each["content"])} if IMAGE in each["content"] else each for each in messages]


def _parts(content: str) -> list[dict[str, str]]:
    parts: list[dict[str, str]] = []
    for text in content.split(IMAGE):
        parts += [{"type": "text", "text": text}, {"type": "image"}][not text :]
    return parts[:-1]


def _check_places(places: int, images: Sequence[Image]) -> None:
    if places != len(images):
        raise BadRow(f"A row with images holds the private-use character {IMAGE!a}, which marks an image's place.")
