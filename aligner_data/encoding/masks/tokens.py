"""Which of a tokenizer's tokens steer a conversation under its template, and which of them end a reply."""

import re
from collections.abc import Collection
from contextlib import suppress

from aligner_data.encoding.masks.conversation import MaskSettings
from aligner_data.encoding.masks.rendering import Renderers
from aligner_data.encoding.templates.tags import TurnStyle
from aligner_data.encoding.tokenizers.quoting import ControlTokens
from aligner_data.encoding.tokenizers.vocabulary import Vocabulary
from aligner_data.errors import BadRow, ConfigError, show


class TurnTokens:
    """The tokens with which turns are passed.

    Attributes:
        control: Those that are spelled as text inside a message. Other added tokens stay tokens there, since replies
            are written with `<think>` and `<tool_call>`.
        bare: The template's markers of a turn that the tokenizer has no token for.
        stop: The token in which the template ends a last reply, if it is one.
        stops: All texts that end a reply, the longest first.
        notes: A warning if generation would not stop where replies are trained to.
    """

    def __init__(self, renderers: Renderers, vocabulary: Vocabulary, settings: MaskSettings) -> None:
        added = {token["content"]: token for token in vocabulary.added_tokens}
        kept = set(settings.keep_special_tokens or ())
        if unknown := kept - added.keys():
            raise ConfigError(
                f"data.keep_special_tokens has {show(min(unknown))}, which is not one of the tokenizer's special or "
                "added tokens. Check its spelling, or add it with the tokenizer's add_special_tokens and save it."
            )
        model_stops = {name for name, token in added.items() if token["id"] in settings.stop_ids}
        model_stops |= {vocabulary.eos_text} if vocabulary.eos_text else set()
        special = {name for name, token in added.items() if token["special"]}
        style = TurnStyle(doubt="the chat template is broken")
        # A template that is broken says so on the first chat, and must not stop a source that has none.
        with suppress(BadRow, ConfigError):
            style = renderers.of().reader.style
        if settings.keep_special_tokens is None and settings.acts:
            with suppress(ConfigError):
                written = "\0".join(renderers.of(has_tools).habits.own_text for has_tools in (False, True))
                special &= {name for name in special if name in written} | model_stops | vocabulary.named_tokens
        turn_tags, reserved = added.keys() & style.turn_tags, added.keys() & settings.reserved_tokens
        self.control = ControlTokens((special | turn_tags) - kept | reserved)
        self.bare = ControlTokens(tag for tag in style.turn_tags if re.fullmatch(r"<\|.+\|>", tag) and tag not in added)
        self.stop = max((name for name in added if name.strip() and style.close.endswith(name)), key=len, default=None)
        stops = model_stops | {tag for tag in (*self.bare.disguises, self.stop) if tag and style.close.endswith(tag)}
        self.stops = tuple(sorted(filter(str.strip, stops - kept), key=len, reverse=True))
        self.notes = self._stop_notes(style, model_stops, settings)

    def _stop_notes(self, style: TurnStyle, model_stops: Collection[str], settings: MaskSettings) -> tuple[str, ...]:
        ending = style.close + (style.trailer if settings.train_on == "all" else "")
        if style.doubt or not settings.rules.has_targets or any(stop in ending for stop in model_stops):
            return ()
        if not self.stop:
            return (
                f"no single token stops a reply: replies are trained to end in {show(style.close)}, which the "
                "tokenizer spells as text, and never in its EOS. Generation needs that text as a stop string, unless "
                "you add it to the tokenizer as its EOS token or use a template that ends a reply with EOS",
            )
        return (
            f"replies are trained to end in the stop token {self.stop}, at which neither the tokenizer nor the "
            "model's generation config stops. Add it to eos_token_id in the generation config, as export does",
        )
