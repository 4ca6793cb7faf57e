"""Examples to token ids and loss masks, for every task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from aligner_data.encoding.lengths import LengthRules, Overlong
from aligner_data.encoding.pairs import share_prompt
from aligner_data.encoding.passage import MaskedIds, Passage
from aligner_data.encoding.rules import EncodingRules
from aligner_data.encoding.targets import Targets
from aligner_data.encoding.templates.template import TemplateChoice
from aligner_data.encoding.tokenizers.fast import FastBackend, FastMismatch
from aligner_data.encoding.tokenizers.reference import ReferenceBackend
from aligner_data.encoding.tokenizers.vocabulary import Vocabulary
from aligner_data.errors import BadRow, Dropped
from aligner_data.records.example import Chat, Example, Plain, Tokens

__all__ = ["VERSION", "Encoded", "Encoder", "FastMismatch", "Overlong"]

# Part of every cache's name. Raise it with any change that can alter an id, a mask, a note or a drop.
VERSION = 3

NO_EOS = "no EOS appended, as the tokenizer has none"


@dataclass(slots=True)
class Encoded:
    """A kept row: one side for `sft` and `ppo`, chosen then rejected for `dpo`.

    `mask[i]` says that token i is a target, unshifted. It can be set on token 0, which nothing predicts.
    """

    sides: tuple[MaskedIds, ...]
    cut: bool = False
    notes: tuple[str, ...] = ()


class Encoder:
    """Encodes on the calling thread, and is safe to use on both sides of a fork."""

    def __init__(
        self,
        *,
        rules: EncodingRules,
        tokenizer: Any,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        train_on: str = "assistant",
        max_length: int = 2048,
        overlong: str = "drop",
        max_new_tokens: int = 256,
        fast: bool = True,
    ) -> None:
        self._rules, self._wants_fast = rules, fast
        self._lengths = LengthRules(
            rules=rules, max_length=max_length, overlong=overlong, max_new_tokens=max_new_tokens
        )
        self._vocabulary = Vocabulary(tokenizer)
        templates = TemplateChoice(tokenizer, chat_template, chat_template_kwargs)
        self._targets = Targets(self._vocabulary, templates, rules=rules, train_on=train_on)
        self.tokenizer_digest: str = self._vocabulary.digest
        self.template_digest: str = templates.digest
        self.has_template: bool = templates.text is not None
        self.pad_id: int = next(n for n in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if n is not None)

    def encode(self, examples: Sequence[Example]) -> list[Encoded | Dropped | BadRow]:
        """One result for each example. Raises only what concerns a whole source: `ConfigError` and `FastMismatch`."""
        drafts = [self._draft(example) for example in examples]
        passages = [passage for draft in drafts if isinstance(draft, list) for passage in draft]
        tokenized = iter(self._tokenize(passages))
        results: list[Encoded | Dropped | BadRow] = []
        for example, draft in zip(examples, drafts, strict=True):
            if not isinstance(draft, list):
                results.append(draft)
                continue
            try:
                results.append(self._finish(example, draft, [next(tokenized) for _ in draft]))
            except (Dropped, BadRow) as verdict:
                # A traceback would keep the whole shard's frames alive.
                results.append(verdict.with_traceback(None))
        return results

    def _draft(self, example: Example) -> list[Passage] | Dropped | BadRow:
        """The text of each side, or nothing for sides that are ids already."""
        try:
            return [
                self._targets.of_chat(side) if isinstance(side, Chat) else self._targets.of_plain(side)
                for side in example.sides
                if not isinstance(side, Tokens)
            ]
        except (Dropped, BadRow) as verdict:
            return verdict.with_traceback(None)

    @cached_property
    def _reference(self) -> ReferenceBackend:
        return ReferenceBackend(self._vocabulary, self._targets.control_tokens)

    @cached_property
    def _fast(self) -> FastBackend | None:
        return FastBackend.build(self._vocabulary, self._reference) if self._wants_fast else None

    def _tokenize(self, passages: list[Passage]) -> list[MaskedIds | BadRow]:
        fast = self._fast.tokenize(passages) if passages and self._fast else [None] * len(passages)
        results: list[MaskedIds | BadRow] = []
        for passage, result in zip(passages, fast, strict=True):
            try:
                results.append(result or self._reference.tokenize(passage))
            except BadRow as error:
                results.append(error)
        return results

    def _finish(self, example: Example, passages: list[Passage], tokenized: list[MaskedIds | BadRow]) -> Encoded:
        sides: list[MaskedIds] = []
        notes: tuple[str, ...] = ()
        for number, side in enumerate(example.sides):
            if isinstance(side, Tokens):
                sides.append(self._checked(side))
                continue
            result = tokenized[number]
            if isinstance(result, BadRow):
                raise result
            if isinstance(side, Plain):
                result = self._with_bos_and_eos(side, result)
                if not self._rules.prompt_only and self._vocabulary.eos_id is None:
                    notes = (NO_EOS,)
            elif passages[number].notes:
                notes = tuple(sorted({*notes, *passages[number].notes}))
            sides.append(result)
        if len(passages) == 2 and self._loss_starts_at_prompt_end(example):
            sides = share_prompt(passages, sides)
        return Encoded(*self._lengths.apply(tuple(sides)), notes)

    def _loss_starts_at_prompt_end(self, pair: Example) -> bool:
        """False for chats that part before their first trained reply: what lies between must stay without loss."""
        chosen, rejected = pair.sides
        if not isinstance(chosen, Chat) or not isinstance(rejected, Chat):
            return True
        prompts = [side.messages[: min(self._targets.trained_replies(side), default=0)] for side in (chosen, rejected)]
        return prompts[0] == prompts[1]

    def _with_bos_and_eos(self, plain: Plain, tokenized: MaskedIds) -> MaskedIds:
        ids, mask = tokenized
        if not len(ids):
            return tokenized
        leading, eos_id = self._vocabulary.leading_ids, self._vocabulary.eos_id
        if ids[: len(leading)].tolist() == leading:
            leading = []
        closing = [] if self._rules.prompt_only or eos_id is None or self._targets.ends_in_eos(plain) else [eos_id]
        whole_ids = np.concatenate([leading, ids, closing], dtype=np.int32, casting="unsafe")
        whole_mask = np.ones(len(whole_ids), dtype=bool)
        whole_mask[: len(leading)] = False
        whole_mask[len(leading) : len(leading) + len(ids)] = mask
        return whole_ids, whole_mask

    def _checked(self, tokens: Tokens) -> MaskedIds:
        ids, size = np.asarray(tokens.ids), self._vocabulary.size
        if len(ids) and (ids.min() < 0 or ids.max() >= size):
            raise BadRow(
                f"The token id {ids[(ids < 0) | (ids >= size)][0]} is outside the vocabulary, 0 to {size - 1}. "
                "Set data.tokenizer to the one that made these ids."
            )
        if self._rules.prompt_only or tokens.loss_mask is None:
            return ids.astype(np.int32), np.full(len(ids), not self._rules.prompt_only)
        return ids.astype(np.int32), np.array(tokens.loss_mask, dtype=bool)
