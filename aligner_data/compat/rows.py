"""Rows under rules version 1, where a row is also built without translation.

That reading gives the row's content hash. It is also trained on if the row cannot be translated, or if the template
refuses the translated row.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from typing import Any

from aligner_data.encoding.encoder import Encoder
from aligner_data.errors import BadRow, ConfigError, Dropped
from aligner_data.reading.records.chat.flags import flagged_turn
from aligner_data.reading.records.chat.messages import Turn, read_turn
from aligner_data.reading.records.example import Chat, Example, Plain, Tokens
from aligner_data.reading.records.hashes import Parts, ids_as_text, stable_hash, to_json
from aligner_data.reading.records.rows import Row, RowReader
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.schemas.binding import Binding
from aligner_data.reading.records.source import Source
from aligner_data.reading.records.translate import translate, with_chats
from aligner_data.reading.records.values import Fields, without


@dataclass(slots=True)
class _StoredExample(Example):
    hashed: Example | None = None
    untranslated: Callable[[], Example] | None = None


class _Reader(RowReader):
    def example(self, fields: Fields, row: Row, binding: Binding) -> Example:
        found, as_written, example = Findings(self.rules), None, None
        with suppress(BadRow, Dropped, ConfigError):
            as_written = None if binding.vendor else self._untranslated(read_turn, fields, row, binding)
        try:
            example = self.build(translate(fields, row, binding, found), row, binding, found)
        except (BadRow, ConfigError):
            if not as_written:
                raise
        untranslated = partial(self._untranslated, flagged_turn, fields, row, binding)
        if example is None or (as_written and found.trains_flagged_reasoning):
            found, example = Findings(self.rules), untranslated()
        hashed = as_written or copy(example)
        stored = _StoredExample(example.sides, example.extras, hashed=hashed)
        stored.untranslated = untranslated if as_written and not (self.needs.label or self.defaults) else None
        hashed.values = self.finish(stored, fields, row, binding, found).values
        return stored

    def _untranslated(self, turn_of: Callable[..., Turn], fields: Fields, row: Row, binding: Binding) -> Example:
        found = Findings(self.rules)
        read = partial(with_chats, binding=binding, found=found, turns_of=lambda *entry: [turn_of(*entry)])
        usual = fields | read(without(fields, "history"))
        with suppress(BadRow):  # a plain prompt leaves out its history unread
            usual |= read({"history": fields["history"]}) if "history" in fields else {}
        return self.build(usual, row, binding, found)


class Version1Source(Source):
    """A source of a run that began under rules version 1."""

    row_reader = _Reader

    @staticmethod
    def content_hash(parts: Parts) -> int:
        """Of the texts and the calls."""
        texts: list[str] = []
        for side in (side for _, example in _hashed(parts) for side in example.sides):
            if isinstance(side, Chat):
                for message in side.messages:
                    texts += (message["role"], message["content"])
                    texts += [to_json(call["function"]) for call in message.get("tool_calls", ())]
            elif isinstance(side, Plain):
                for role, text in (("user", side.prompt), ("assistant", side.completion)):
                    texts += [role, text] if text else []
            else:
                texts.append(ids_as_text(side.ids))
        return stable_hash("\0".join(texts).encode("utf-8", "surrogatepass"))

    def details_hash(self, parts: Parts) -> int:
        """Of what `content_hash` leaves out."""
        details: list[Any] = []
        for part, example in _hashed(parts):
            details.append(example.extras)
            for side in example.sides:
                if isinstance(side, Chat):
                    reasoning = [message.get("reasoning_content") for message in side.messages]
                    details += [side.tools, sorted(side.untrained), reasoning]
                    details += [side.untrained_ranges] if side.untrained_ranges else []
                elif isinstance(side, Tokens):
                    details.append(side.loss_mask)
            details += [each for each in (example.values, part.group) if each]
        return int(sha256(to_json(details).encode() + b"\n").hexdigest()[:16], 16)


def _hashed(parts: Parts) -> list[tuple[Example, Example]]:
    return [(part, getattr(part, "hashed", part)) for part in parts if isinstance(part, Example)]


def retry_untranslated(encoder: Encoder, examples: Sequence[Example], results: list[Any]) -> None:
    """Replaces each of the encoder's refusals by its result for the untranslated row, if it takes that.

    The row is tried with all its loss flags, and then with only those on whole messages.
    """
    for place, example in enumerate(() if encoder.match_inference else examples):
        if type(results[place]) is BadRow and isinstance(example, _StoredExample) and example.untranslated:
            sides = example.untranslated().sides
            whole = tuple(replace(side, untrained_ranges=None) if isinstance(side, Chat) else side for side in sides)
            tried = (encoder.encode_parts([Example(each)])[0] for each in (sides, whole))
            results[place] = next((each for each in tried if not isinstance(each, BadRow)), results[place])
