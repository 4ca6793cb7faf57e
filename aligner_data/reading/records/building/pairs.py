"""Reads a preference pair as two sides that start with the same prompt."""

import os
import re
from typing import Any, NamedTuple

from aligner_data.errors import BadRow
from aligner_data.reading.records import notes
from aligner_data.reading.records.building import prompts
from aligner_data.reading.records.chat.joining import with_prompt_of
from aligner_data.reading.records.chat.transcripts import read_transcript
from aligner_data.reading.records.example import Chat, Plain
from aligner_data.reading.records.keys import PROMPT_ROLES
from aligner_data.reading.records.rules import Findings, Rules
from aligner_data.reading.records.values import Fields

SIDES = ("chosen", "rejected")
_UP_TO_THE_LAST_REPLY_TAG = re.compile(r".*\nAssistant:", re.DOTALL)
_UP_TO_THE_LAST_SPACE = re.compile(r".*\S(?=\s)", re.DOTALL)
_NO_PROMPT = "the pair has no prompt, and its sides do not start with one. Name its column with data.columns.prompt."


class Pair(NamedTuple):
    """Both sides, and what they share."""

    prompt: Chat | Plain
    chosen: Chat | Plain
    rejected: Chat | Plain


def read_pair(fields: Fields, strings_are_turns: bool, found: Findings, *, may_go_on: bool = True) -> Pair:
    """The pair, whether its prompt has a column of its own or opens both sides."""
    chosen, rejected = (_side(fields[name], name, found.rules) for name in SIDES)
    prompt = prompts.read_prompt(fields, strings_are_turns)
    if "prompt" in fields and "messages" in fields and not prompts.holds_a_prompt(chosen):
        raise BadRow("the pair has both a prompt and messages. Choose with data.columns.prompt=COLUMN.")
    if isinstance(chosen, str) and isinstance(rejected, str) and not isinstance(prompt, Chat):
        if prompt is not None:
            return _plain_pair(prompt, chosen, rejected)
        if found.rules.string_prompts == "chat":
            raise BadRow(_NO_PROMPT)
        transcripts = [transcript for side in (chosen, rejected) if (transcript := read_transcript(side))]
        if len(transcripts) == 2:
            _split_chats(*transcripts)  # refuses two different prompts, though the text is to stay plain
        return _split_strings(chosen, rejected, found)

    given = None if prompt is None else prompts.as_turns(prompt)
    if given and isinstance(chosen, Chat) and given.messages == chosen.messages:
        given = None  # the column is a copy of the chosen side
    chats = []
    for name, side in zip(SIDES, (chosen, rejected), strict=True):
        if given:
            side = prompts.continued(given, side, f"the {name} side", found.rules, may_go_on and "prompt" in fields)
        elif isinstance(side, str) or not prompts.holds_a_prompt(side):
            raise BadRow(_NO_PROMPT)
        if side.messages[-1]["role"] in PROMPT_ROLES:
            raise BadRow(f"the {name} side is missing its reply: it ends with a {side.messages[-1]['role']} message.")
        chats.append(prompts.with_context(side, fields))
    return _split_chats(*chats)


def _side(value: Any, name: str, rules: Rules) -> str | Chat:
    side = prompts.text_or_chat(value, f"the {name} side")
    if not isinstance(side, str):
        return side
    if not side.strip():
        raise BadRow(f"the {name} side is empty.")
    return (prompts.splits_transcripts(rules) and read_transcript(side)) or side


def without_repeated_prompt(prompt: str, replies: dict[str, str], rules: Rules) -> dict[str, str] | None:
    """The sides of a pair without the prompt, if both repeat it as whole words and then go on."""
    if not (rules.act and prompt.strip() and all(replies.get(name, "").startswith(prompt) for name in SIDES)):
        return None
    if prompts.splits_transcripts(rules) and read_transcript(prompt):
        return None  # the sides become messages, whose shared start is the prompt
    rest = {name: replies[name].removeprefix(prompt) for name in SIDES}
    splits_a_word = prompt[-1].isalnum() and any(text[:1].isascii() and text[:1].isalnum() for text in rest.values())
    return rest if all(map(str.strip, rest.values())) and not splits_a_word else None


def _split_chats(chosen: Chat, rejected: Chat) -> Pair:
    """The prompt is the whole messages that the sides share, up to the last place where both go on with a reply."""
    shared = 0
    shortest = min(len(chosen.messages), len(rejected.messages))
    while shared < shortest and chosen.messages[shared] == rejected.messages[shared]:
        shared += 1
    if shared == shortest:
        # One side is all of the other's start, or the same as it. Each must keep a reply.
        shared -= 1
        while shared > 0 and chosen.messages[shared]["role"] != "assistant":
            shared -= 1
    roles = {side.messages[shared]["role"] for side in (chosen, rejected)}
    if roles != {"assistant"}:
        raise BadRow(
            f"the sides have two different prompts: they differ at message {shared + 1}, which is not a reply in both."
        )
    for name, side in zip(SIDES, (chosen, rejected), strict=True):
        if side.is_blank_at(range(shared, len(side.messages))):
            raise BadRow(f"the {name} side is empty.")
    prompt = Chat(chosen.messages[:shared])
    return Pair(with_prompt_of(shared, prompt), with_prompt_of(shared, chosen), with_prompt_of(shared, rejected))


def _split_strings(chosen: str, rejected: str, found: Findings) -> Pair:
    """The prompt ends at the last "Assistant:" that the sides share, or else after their last shared word."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are texts, not paths)
    tagged = _UP_TO_THE_LAST_REPLY_TAG.match(shared)
    if not (prompt := tagged or _UP_TO_THE_LAST_SPACE.match(shared)):
        raise BadRow(_NO_PROMPT)
    found.notes += () if tagged else (notes.PROMPT_GUESSED,)
    return _plain_pair(prompt[0], chosen[prompt.end() :], rejected[prompt.end() :])


def _plain_pair(prompt: str, chosen: str, rejected: str) -> Pair:
    if not prompt:
        raise BadRow("the prompt is empty.")
    return Pair(Plain(prompt), Plain(prompt, chosen), Plain(prompt, rejected))
