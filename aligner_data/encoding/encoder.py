"""Examples to token ids and loss masks, for every task."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from aligner_data.encoding.lengths import CUT_WITH_ITS_SCORE, LengthRules, Overlong, TooLong
from aligner_data.encoding.masks.conversation import MaskSettings, Render
from aligner_data.encoding.masks.pairs import share_prompt
from aligner_data.encoding.masks.rendering import Renderers
from aligner_data.encoding.masks.targets import Targets
from aligner_data.encoding.passage import MaskedIds, Passage
from aligner_data.encoding.rules import EncodingRules
from aligner_data.encoding.shortcuts.bare import BareChats
from aligner_data.encoding.shortcuts.frames import Frames
from aligner_data.encoding.shortcuts.links import Links
from aligner_data.encoding.shortcuts.tracing import TracedTemplate
from aligner_data.encoding.templates.template import TemplateChoice
from aligner_data.encoding.tokenizers.backends import Backends
from aligner_data.encoding.tokenizers.excerpts import shortest_cut_text, tokenize_end
from aligner_data.encoding.tokenizers.fast import FastMismatch
from aligner_data.encoding.tokenizers.model_files import ModelFacts
from aligner_data.encoding.tokenizers.vocabulary import Vocabulary
from aligner_data.errors import BadRow, Dropped
from aligner_data.reading.records.example import Chat, Example, Plain, Side, Tokens

__all__ = ["VERSION", "Encoded", "Encoder", "FastMismatch", "Overlong", "TooLong"]

# Part of every cache's name. Raise it with any change that can alter an id, a mask, a note or a drop.
VERSION = 11


@dataclass(slots=True)
class Encoded:
    """One sample's sequences: one for most tasks, and chosen then rejected for a pair."""

    sides: tuple[MaskedIds, ...]  # A mask is unshifted, and can be set on token 0, which nothing predicts.
    cut: bool = False  # by `overlong=truncate`
    notes: tuple[str, ...] = ()  # what the report counts, once for each row
    added_tokens: int = 0  # those that are there only because the example was split into parts
    prompt: dict[str, Any] | None = None  # under a task that generates, what a server needs to render the same chat
    documents: dict[str, Any] | None = None  # what else the cache keeps with the sample, as JSON values by name

    @property
    def prompt_length(self) -> int:
        """The number of tokens before the first target of the first sequence."""
        return int(self.sides[0][1].argmax())


class Encoder:
    """Encodes on the calling thread, and is safe to use on both sides of a fork.

    Most arguments are the config's keys of the same names. Without `fast` it takes no shortcut, and is their oracle.
    Given its `vocabulary`, only the tokenizer's template and special tokens are read.
    """

    _keeps_chats_as_tokenized = True

    def __init__(
        self,
        *,
        rules: EncodingRules,
        tokenizer: Any,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        train_on: str = "assistant",
        max_length: int = 2048,
        overlong: str | None = None,
        max_new_tokens: int = 256,
        match_inference: bool = True,
        keep_special_tokens: Sequence[str] | None = None,
        ignore: Collection[str] = (),
        rules_version: int = 2,
        fast: bool = True,
        vocabulary: Vocabulary | None = None,
        model: ModelFacts | None = None,
        reserved_tokens: Collection[str] = (),
    ) -> None:
        model, train_on = model or ModelFacts(), rules.train_on.get(train_on, train_on)
        self._rules = rules
        self.match_inference = match_inference and train_on != "all"
        self._settings = MaskSettings(
            rules=rules,
            train_on=train_on,
            match_inference=self.match_inference,
            ignore=ignore,
            keep_special_tokens=keep_special_tokens,
            reserved_tokens=reserved_tokens,
            stop_ids=model.stop_ids,
            acts=rules_version > 1,
        )
        self.lengths = LengthRules(
            rules=rules,
            max_length=max_length,
            overlong=overlong,
            max_new_tokens=max_new_tokens,
            model_limit=model.max_length,
        )
        self._vocabulary = vocabulary or Vocabulary(tokenizer)
        self._templates = TemplateChoice(tokenizer, chat_template, chat_template_kwargs)
        self._renderers = Renderers(self._templates, self._vocabulary, self._settings)
        self._targets = Targets(self._renderers, self._vocabulary, self._settings)
        self._backends = Backends(self._vocabulary, self._targets.tokens.control, fast=fast)
        self.stop_token = self._targets.tokens.stop
        traced = Renderers(self._templates, self._vocabulary, self._settings, TracedTemplate)
        frames = Frames(self._renderers.passages, traced.passages)
        self._bare = BareChats(self._targets, frames) if fast else None
        self._render: Render = frames.passages if fast else self._renderers.passages
        if fast and self.match_inference and rules.can_split:
            self._render = partial(frames.passages, otherwise=Links(self._renderers, frames).passages)

    def encode_parts(self, examples: Sequence[Example]) -> list[list[Encoded | Dropped] | Dropped | BadRow]:
        """For each example its parts, among which a dropped one keeps its place, or else why it has none.

        Raises `ConfigError` if no such row can be served, and `FastMismatch` if a shortcut fails a check.
        """
        drafts = [self._draft(example) for example in examples]
        passages = [passage for draft in drafts if type(draft) is list for passage in draft]
        longest = shortest_cut_text(self.lengths.limit)
        ordinary = [passage for passage in passages if len(passage.text) < longest]
        tokenized = iter(self._backends.tokenize(ordinary))
        results: list[list[Encoded | Dropped] | Dropped | BadRow] = []
        simple = Chat if self._keeps_chats_as_tokenized else None
        for example, draft in zip(examples, drafts, strict=True):
            if not isinstance(draft, list):
                results.append(draft)
                continue
            own = [next(tokenized) if len(one.text) < longest else self._tokenize_long(example, one) for one in draft]
            if len(own) == 1 and type(example.sides[0]) is simple and self.lengths.is_fine(own[0]):
                results.append([Encoded(tuple(own), False, draft[0].notes)])  # type: ignore[arg-type]
                continue
            try:
                results.append(self._parts(example, draft, own))
            except BadRow as verdict:
                # A traceback would keep the frames, and with them all of these examples, alive.
                results.append(verdict.with_traceback(None))
        if self._rules.prompt_only:
            for example, parts in zip(examples, results, strict=True):
                if type(side := example.sides[0]) is Chat and type(parts) is list and type(parts[0]) is Encoded:
                    parts[0].prompt = self._prompt(side)
        return results

    def _prompt(self, chat: Chat) -> dict[str, Any]:
        arguments = self._templates.arguments | (chat.template_kwargs or {})
        prompt: dict[str, Any] = {"messages": self._targets.conversation(chat).messages, "tools": chat.tools or None}
        prompt |= {"chat_template_kwargs": arguments} if arguments else {}
        return prompt | ({"continue_final_message": True} if chat.ends_open else {})

    def expect(self, size_in_bytes: int) -> None:
        """Say how many bytes of records will come, so that a small source is spared a fast tokenizer's set-up."""
        self._backends.expected_bytes = (self._backends.expected_bytes or 0) + size_in_bytes

    def _tokenize_long(self, example: Example, passage: Passage) -> MaskedIds | BadRow:
        """The tokens of a passage that is probably far over the limit, or as many as decide what becomes of it."""

        def tokenize(passage: Passage) -> MaskedIds | BadRow:
            return self._backends.tokenize([passage])[0]

        overlong = self.lengths.overlong
        # The error says how long the row is, and a document that is split is kept whole.
        if overlong in (None, "error") or (overlong == "split" and _is_document(example.sides[0], overlong)):
            return tokenize(passage)
        last = overlong == "truncate" and self._rules.prompt_only
        # Under BPE a word's end reaches only a few tokens back. Its start can shift every token, as in "aaaa".
        cuts_words = overlong != "truncate" or (not last and self._vocabulary.definition["model"]["type"] == "BPE")
        return tokenize_end(tokenize, passage, self.lengths.limit, last=last, cuts_words=cuts_words)

    def _draft(self, example: Example) -> list[Passage] | Dropped | BadRow:
        """The text of each side or, for a chat that is split, of each part. Ids that are made already have none."""
        sides: Any = example.sides  # They are all of one kind.
        try:
            if type(sides[0]) is Chat:
                filled = self._bare.passages(sides[0]) if self._bare and len(sides) == 1 else None
                return filled or self._targets.of_chats(sides, self._render)
            return [self._targets.of_plain(side) for side in sides if type(side) is Plain]
        except (Dropped, BadRow) as verdict:
            return verdict.with_traceback(None)

    def _parts(
        self, example: Example, passages: list[Passage], tokenized: list[MaskedIds | BadRow]
    ) -> list[Encoded | Dropped]:
        sequences = self._sequences(example, tokenized)
        first = example.sides[0]
        part = partial(self._part, verbatim=isinstance(first, Tokens) and first.verbatim)
        if len(example.sides) > 1:
            if self._rules.is_pair and passages and self._loss_starts_at_prompt_end(example):
                sequences = share_prompt(passages, sequences)
            return [part(tuple(sequences), tuple(sorted({note for one in passages for note in one.notes})))]
        if isinstance(first, Chat):
            # The last part stands for the conversation that would have been the only sample.
            return [
                part((sequence,), passage.notes, 0 if passage is passages[-1] else None)
                for passage, sequence in zip(passages, sequences, strict=True)
            ]
        pieces = self.lengths.pieces(sequences[0]) if _is_document(first, self.lengths.overlong) else sequences
        notes = passages[0].notes if passages else ()
        return [part((piece,), notes, min(number, 1)) for number, piece in enumerate(pieces)]

    def _sequences(self, example: Example, tokenized: list[MaskedIds | BadRow]) -> list[MaskedIds]:
        """The ids of each passage, or the example's own. All sides of an example are of one kind."""
        sequences = [self._checked(side) for side in example.sides if isinstance(side, Tokens)]
        for number, result in enumerate(tokenized):
            if isinstance(result, BadRow):
                raise result
            side = example.sides[min(number, len(example.sides) - 1)]
            sequences.append(self._with_bos_and_eos(side, result) if isinstance(side, Plain) else result)
        return sequences

    def _part(
        self, sequences: tuple[MaskedIds, ...], notes: tuple[str, ...], added_tokens: int | None = 0, *, verbatim: bool
    ) -> Encoded | Dropped:
        """One sample within the length rules. With `added_tokens=None`, all of its tokens count as added."""
        try:
            sequences, cut = self.lengths.apply(sequences, verbatim=verbatim)
        except Dropped as verdict:
            return verdict.with_traceback(None)
        if cut and not (self._rules.has_targets or self._rules.prompt_only):
            notes += (CUT_WITH_ITS_SCORE,)
        return Encoded(sequences, cut, notes, len(sequences[0][0]) if added_tokens is None else added_tokens)

    def _loss_starts_at_prompt_end(self, pair: Example) -> bool:
        """False for chats that part before their first trained reply: what lies between must stay without loss."""
        chats = [side for side in pair.sides if isinstance(side, Chat)]
        if any(chat.untrained_ranges for chat in chats):
            return False  # A range without loss may open a reply.
        sides = [self._targets.conversation(chat) for chat in chats]
        prompts = [side.messages[: min(side.trained, default=0)] for side in sides]
        return all(prompt == prompts[0] for prompt in prompts[1:])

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
        if not self._rules.has_targets or tokens.loss_mask is None:
            return ids.astype(np.int32), np.full(len(ids), self._rules.has_targets)
        return ids.astype(np.int32), np.array(tokens.loss_mask, dtype=bool)


def _is_document(side: Side, overlong: str | None) -> bool:
    if isinstance(side, Tokens):
        # Ids with a prompt would have their reply trained without it, so splitting them has to be asked for.
        return overlong == "split" or side.loss_mask is None or bool(side.loss_mask[1:].all())
    return isinstance(side, Plain) and not side.prompt
