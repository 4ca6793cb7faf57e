"""Compare template text tag by tag, and learn how a template opens and closes its turns."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from aligner_data.encoding.templates.template import ChatTemplate, Message, Tools
from aligner_data.encoding.templates.trace import observe_comparison
from aligner_data.errors import BadRow

_WORD = "zqxword"
_SYSTEM = [{"role": "system", "content": "Be brief."}]
_NO_PARAMETERS = {"type": "object", "properties": {}, "required": []}
PROBE_TOOLS: list[dict[str, Any]] = [
    {"type": "function", "function": {"name": "now", "description": "The time.", "parameters": _NO_PARAMETERS}}
]
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_NAMES_REASONING = re.compile("think|thought|reason|analysis", re.IGNORECASE)
_EMPTY_BLOCK = re.compile(rf"\s*(?:{_TAG})(?:thought)?\s*(?:{_TAG})\s*")


class Tags:
    """Cuts text into tags, words and signs, so that `<|end|>` and `<|user|>` share nothing, not `<|`."""

    def __init__(self, added_tokens: Iterable[str]) -> None:
        odd = {token for token in added_tokens if token == token.strip() and not re.fullmatch(rf"{_TAG}|\w*", token)}
        tag = "|".join([*map(re.escape, sorted(odd, key=len, reverse=True)), _TAG])
        self._tag = re.compile(tag)
        self._piece = re.compile(rf"{tag}|\w+|\S")

    def is_tag(self, text: str) -> bool:
        """Whether `text` is one tag."""
        return self._tag.fullmatch(text) is not None

    def find_all(self, text: str) -> list[str]:
        """The tags in `text`."""
        return self._tag.findall(text)

    def shared(self, one: str, other: str) -> tuple[int, int]:
        """Where the pieces that both texts start with end, in each. White space does not count."""
        observe_comparison(one, other)
        ends = (0, 0)
        for left, right in zip(self._piece.finditer(one), self._piece.finditer(other), strict=False):
            if left[0] != right[0]:
                break
            ends = (left.end(), right.end())
        return ends

    def first(self, text: str) -> str:
        """`text` up to the end of its first tag or, for a header in plain words such as `### User:`, its first line."""
        start = len(text) - len(text.lstrip())
        tag = self._tag.match(text, start)
        return text[: tag.end()] if tag else (text[:start] + text[start:].partition("\n")[0]).rstrip()

    def closing(self, text: str) -> str | None:
        """The last tag of `text` if it closes a block, as `</think>` does, or `<channel|>` after `<|channel>`."""
        *earlier, last = self.find_all(text) or [""]
        is_closing = last[1:2] == "/" or any(tag != last and _name(tag) == _name(last) for tag in earlier)
        return last if is_closing else None

    def leaves_block_open(self, text: str) -> bool:
        """Whether a model that goes on from `text` has a block to close. A tag like `<|fast|>` only sets a mode."""
        found = self.find_all(text)
        if not found or self.closing(text):
            return False
        return not (found[-1].startswith("<|") and found[-1].endswith("|>")) or bool(_NAMES_REASONING.search(text))

    def empty_block_length(self, text: str) -> int:
        """The length of the empty block of reasoning that `text` starts with, with its white space, or 0."""
        found = _EMPTY_BLOCK.match(text)
        return found.end() if found and self.closing(found[0]) and _NAMES_REASONING.search(found[0]) else 0


def _name(tag: str) -> str:
    return re.sub(r"start|begin|end|[\W_]", "", tag.lower())


@dataclass(frozen=True, slots=True)
class TurnStyle:
    """What a short plain conversation shows of a template."""

    generation_prompt: str = ""
    header: str = ""  # as much of it as a finished reply starts with
    missing_header: str = ""  # the header again, if the template ignores add_generation_prompt
    header_is_in_user_turn: bool = False  # as in `[INST] hi [/INST]`
    trailer: str = ""  # what follows the last turn's close: an extra EOS, or a header that is always added
    stop: str = ""  # if the template closes no turn, the tag that opens a user's
    close: str = ""  # what follows the content of a last reply, up to the trailer
    doubt: str = ""  # why the end of a reply cannot be found without generation markers
    turn_tags: tuple[str, ...] = ()  # the tags that pass the turn from one speaker to the other

    def without_trailer(self, tail: str) -> str:
        """The end of a conversation, up to the close of its last turn."""
        return tail.rstrip().removesuffix(self.trailer).rstrip()


def learn_style(template: ChatTemplate, tags: Tags) -> TurnStyle:
    """The template's style. Raises `BadRow` if it cannot render a plain conversation."""
    # Some templates insist on a system message, or on tools.
    for system, tools in (([], None), (_SYSTEM, None), ([], PROBE_TOOLS)):
        with suppress(BadRow):
            return _learn_style(template, tags, system, tools)
    return _learn_style(template, tags, _SYSTEM, PROBE_TOOLS)


def _learn_style(template: ChatTemplate, tags: Tags, system: list[Message], tools: Tools) -> TurnStyle:
    chat = [{"role": role, "content": _WORD} for role in ("user", "assistant", "user", "assistant", "user")]

    def gaps(count: int, *, generation_prompt: bool = False) -> list[str]:
        found = template.render(system + chat[:count], tools, generation_prompt=generation_prompt).split(_WORD)
        if len(found) <= count:
            raise BadRow(
                "The chat template drops messages from a plain conversation. "
                "Set data.chat_template to one that renders them all, such as chatml."
            )
        return found

    asked, prompted = gaps(1)[-1], gaps(1, generation_prompt=True)[-1]
    *_, to_reply, ending = gaps(2)
    try:
        to_user = gaps(3)[-2]
    except BadRow:  # A template for a single exchange.
        to_user = ending

    prompt = prompted[tags.shared(prompted, asked)[0] :].lstrip()
    opening = to_reply[tags.shared(to_reply, asked)[0] :].lstrip()
    missing_header = "" if prompt else opening
    prompt = prompt or opening
    header = prompt[: tags.shared(prompt, opening)[0]]

    close_end = tags.shared(ending, to_user)[0]
    if re.match(r"\s*\w", ending[close_end:]) and len(shared_tags := tags.find_all(ending[:close_end])) > 1:
        # The two part at a role's name, so the tag before it already opens the next turn.
        close_end = ending.rindex(shared_tags[-1], 0, close_end)
    stop, doubt = "" if ending.strip() else tags.first(to_user).removeprefix(ending), ""
    with suppress(BadRow):
        if stop and tags.first(gaps(5)[-2]) != tags.first(to_user):  # as with [Round 1], [Round 2]
            stop, doubt = "", "the chat template closes no turn, and opens each with another text"
    if not close_end and ending.strip() and to_reply.rstrip().endswith(ending.strip()):
        doubt = "the chat template closes no turn, and always appends the header of a reply"
    trailer = ending[close_end:].strip() if close_end else ""
    return TurnStyle(
        generation_prompt=prompt,
        header=header,
        missing_header=missing_header,
        header_is_in_user_turn=not opening,
        trailer=trailer,
        stop=stop,
        close=(ending.rstrip().removesuffix(trailer) + stop).strip(),
        doubt=doubt,
        turn_tags=(*tags.find_all(to_user), *tags.find_all(asked), *tags.find_all(header)[:1]),
    )
