"""The length rules, and the checks that a row still teaches something after them."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from aligner_data.encoding.passage import MaskedIds
from aligner_data.encoding.rules import EncodingRules
from aligner_data.errors import BadRow, ConfigError, Dropped

NO_LIMIT = 2**20  # the limit of a model that states none
_LONGEST_DEFAULT_PIECE = 8192  # A model's own limit may be millions of tokens, which no step has room for.
CUT_WITH_ITS_SCORE = (
    "a text that is cut keeps the score of the whole, so the model learns to judge a reply that it may not see. "
    "Set data.overlong=drop, or raise data.max_length"
)


class Overlong(BadRow):
    """A row over the limit under `overlong=error`, which stops preparation whatever `bad_rows` says."""


class TooLong(Dropped):
    """A sample that is dropped for its length. Only under `overlong=null` is all of it tokenized to measure that."""

    def __init__(self, fitting_length: int) -> None:
        super().__init__("too_long")
        self.fitting_length = fitting_length  # the least `max_length` that would keep it


def check_room_for_prompt(max_length: int, max_new_tokens: int) -> None:
    """Refuse limits that no prompt can meet."""
    if max_new_tokens >= max_length:
        raise ConfigError(
            f"data.max_new_tokens={max_new_tokens} leaves no room for a prompt within "
            f"data.max_length={max_length}. Lower the first or raise the second."
        )


@dataclass(frozen=True, kw_only=True)
class LengthRules:
    """How long a task's sequences may be, and what becomes of longer ones."""

    rules: EncodingRules
    max_length: int
    overlong: str | None
    max_new_tokens: int
    model_limit: int | None = None
    # The tokens of the longest sequence that `apply` has met and of the longest document, which the cache resets.
    longest_met: list[int] = field(default_factory=lambda: [0, 0], compare=False)

    def __post_init__(self) -> None:
        if self.rules.prompt_only:
            check_room_for_prompt(self.max_length, self.max_new_tokens)
        if self.overlong == "split" and not self.rules.can_split:
            raise ConfigError(
                f"data.overlong=split cuts documents into pieces, which task={self.rules.task} cannot train on. "
                "Set data.overlong to drop, truncate or error."
            )
        if self.overlong == "split" and self.max_length < 2:
            raise ConfigError("data.overlong=split needs a data.max_length of 2 or more: a token, and its target.")

    @cached_property
    def limit(self) -> int:
        """The most tokens that a sequence may have."""
        return self.max_length - (self.max_new_tokens if self.rules.prompt_only else 0)

    @cached_property
    def piece_length(self) -> int | None:
        """The length of the pieces that a document is split into, or None if it stays whole."""
        if self.overlong is None and self.rules.can_split and self.max_length > 1:
            is_models_own = self.max_length == (self.model_limit or NO_LIMIT)
            return min(self.max_length, _LONGEST_DEFAULT_PIECE) if is_models_own else self.max_length
        return self.max_length if self.overlong == "split" else None

    @property
    def key(self) -> list[object]:
        """All that decides what becomes of a row which `leaves_alone` does not cover."""
        return [self.max_length, self.limit, self.piece_length, self.overlong]

    def leaves_alone(self, longest: int, longest_document: int) -> bool:
        """Whether rows of at most so many tokens come out as they would with no limit at all."""
        return longest <= self.limit and longest_document <= (self.piece_length or self.limit)

    def is_fine(self, sequence: MaskedIds | BadRow) -> bool:
        """A quick test which, if it passes, shows that `apply` would keep a sample of this one sequence as it is."""
        if isinstance(sequence, BadRow):
            return False
        ids, mask = sequence
        # As bytes, the mask is searched several times sooner than numpy can even be called.
        return 0 < len(ids) <= self.limit and (not self.rules.has_targets or mask.tobytes().find(1, 1) > 0)

    def pieces(self, document: MaskedIds) -> list[MaskedIds]:
        """A document in pieces of `piece_length`.

        Nothing predicts a piece's first token, so each piece starts with the last token of the one before.
        """
        (ids, mask), size = document, self.piece_length
        self.longest_met[1] = max(self.longest_met[1], len(ids))
        if size is None or len(ids) <= size:
            return [document]
        pieces = []
        for start in range(0, len(ids) - 1, size - 1):
            piece_mask = mask[start : start + size].copy()
            piece_mask[0] &= not start
            pieces.append((ids[start : start + size], piece_mask))
        return pieces

    def apply(self, sides: tuple[MaskedIds, ...], *, verbatim: bool = False) -> tuple[tuple[MaskedIds, ...], bool]:
        """The sides within the limit, and whether any was cut. Raises `Dropped` or `BadRow` for a row left out.

        Sides that are `verbatim` were prepared by a trainer, which keeps them even if they teach nothing.
        """
        limit, reserved = self.limit, self.max_length - self.limit
        length = max([len(ids) for ids, _ in sides])
        self.longest_met[0] = max(self.longest_met[0], length)
        if not verbatim:
            self._check_useful(sides)
        if length <= limit:
            return sides, False
        if self.overlong in (None, "drop", "split"):
            raise TooLong(length + reserved)
        if self.overlong == "error":
            room = f" less data.max_new_tokens={reserved} leaves {limit}" if reserved else ""
            raise Overlong(
                f"The row has {length} tokens, over the limit: data.max_length={self.max_length}{room}. "
                f"Raise data.max_length to {length + reserved} or more, or set data.overlong to drop or truncate."
            )
        # A prompt keeps its end, where the generation prompt is. A pair keeps its start, so its prompt stays shared.
        kept = slice(-limit, None) if self.rules.prompt_only else slice(limit)
        sides = tuple((ids[kept], mask[kept]) for ids, mask in sides)
        if not verbatim:
            self._check_useful(sides)
        return sides, True

    def _check_useful(self, sides: tuple[MaskedIds, ...]) -> None:
        if not self.rules.has_targets:
            if not all(len(ids) for ids, _ in sides):
                what, use = ("prompt", "continue") if self.rules.prompt_only else ("text", "read")
                raise BadRow(f"The {what} has no tokens, so a model has nothing to {use}.")
            return
        if self.rules.is_pair and all(np.array_equal(sides[0][0], ids) for ids, _ in sides[1:]):
            raise Dropped("identical_sides")
        for _, mask in sides:
            if not np.count_nonzero(mask[1:]):  # Nothing predicts the first token.
                raise Dropped("nothing_to_learn")
