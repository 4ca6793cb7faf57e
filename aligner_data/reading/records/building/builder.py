"""Turns the fields of a record into the sequences that a task needs."""

from dataclasses import replace
from typing import Any

from aligner_data.errors import BadRow, ConfigError, Dropped
from aligner_data.reading.records.building.answers import without_answer
from aligner_data.reading.records.building.pairs import SIDES, read_pair, without_repeated_prompt
from aligner_data.reading.records.building.prompts import (
    StringPrompts,
    as_turns,
    continued,
    read_prompt,
    text_or_chat,
    with_context,
)
from aligner_data.reading.records.building.tokens import read_tokens
from aligner_data.reading.records.chat.messages import role_named
from aligner_data.reading.records.chat.tools import as_json_text, read_tools
from aligner_data.reading.records.chat.transcripts import answer_of_transcript, open_transcript, read_transcript
from aligner_data.reading.records.example import Chat, Plain, Side
from aligner_data.reading.records.rules import Findings, Rules
from aligner_data.reading.records.unread.verdicts import CONTINUATION, vote
from aligner_data.reading.records.values import as_text

_REPLIES = ("completion", *SIDES)


class Builder:
    """Builds sequences for one task, which `takes` a "reply", a "pair" or a "prompt"."""

    def __init__(self, takes: str, strings: StringPrompts, rules: Rules) -> None:
        self._takes, self._strings, self._rules = takes, strings, rules

    def sides(
        self, fields: dict[str, Any], extras: dict[str, Any], found: Findings, is_question: bool = False
    ) -> tuple[Side, ...]:
        """The sequences that the fields mean. An answer that is taken out of a prompt is added to `extras`.

        Raises `BadRow` for a malformed field, `Dropped` for a blank reply, and `ConfigError` if the fields need a chat
        template that their prompt does not get.
        """
        sides = self._sides(fields, is_question, found)
        if len(fields) == 1 and self._takes != "prompt":
            return sides
        tools = read_tools(fields["tools"]) if "tools" in fields else None
        for side in sides if tools else ():
            if isinstance(side, Chat):
                side.tools = tools
        if type(sides[0]) is Plain and (tools or "system" in fields or str(fields.get("history", "[]")) != "[]"):
            found.notes += (self._strings.context_left_out("the row has a system prompt, tools or a history"),)
        if "passage" in fields:
            sides = tuple(_after_passage(fields["passage"], side) for side in sides)
        if self._takes == "prompt":
            is_prompt_column = isinstance(fields.get("prompt"), Chat) and "chosen" not in fields
            return (without_answer(sides[0], extras, is_prompt_column=is_prompt_column, rules=self._rules),)
        if "reasoning" in fields:
            return _with_reasoning(as_text(fields["reasoning"], "the reasoning"), sides)
        return sides

    def _sides(self, fields: dict[str, Any], is_question: bool, found: Findings) -> tuple[Side, ...]:
        if "chosen" not in fields and (chat := fields.get("messages") or fields.get("conversations")):
            return (chat if len(fields) == 1 else _conversation(chat, fields),)
        if "input_ids" in fields:
            return (read_tokens(fields),)
        if "text" in fields:
            text = as_text(fields["text"], "the text")
            if self._takes == "reply":
                return (Plain("", text),)
            fields = fields | {"prompt": text}
        prompt = fields.get("prompt")
        is_turn = self._strings.is_turn(prompt, is_question)
        if self._takes == "prompt" and isinstance(prompt, str):
            # As one user turn, a transcript that ends in its answer would give it away.
            is_unset = self._strings.choice is None and self._strings.splits_transcripts
            is_turn = is_turn or bool(is_unset and answer_of_transcript(prompt))
            if is_turn and not open_transcript(prompt) and (transcript := read_transcript(prompt)):
                return self._sides_of_transcript(fields, transcript, found)
        if isinstance(prompt, str):
            fields = self._with_own_replies(fields, prompt, is_turn, is_question, found)
        if "chosen" not in fields:
            return (self._prompt_and_completion(fields, is_turn),)
        pair = read_pair(fields, is_turn, self._strings, found)
        return {"pair": (pair.chosen, pair.rejected), "reply": (pair.chosen,), "prompt": (pair.prompt,)}[self._takes]

    def _sides_of_transcript(self, fields: dict[str, Any], transcript: Chat, found: Findings) -> tuple[Side, ...]:
        if "chosen" in fields:
            return (read_pair(fields | {"prompt": transcript}, True, self._strings, found, may_go_on=False).prompt,)
        return (with_context(transcript, fields),)

    def _with_own_replies(
        self, fields: dict[str, Any], prompt: str, is_turn: bool, is_question: bool, found: Findings
    ) -> dict[str, Any]:
        """The fields without what replies that are strings have of a prompt that is one."""
        replies = {field: fields[field] for field in _REPLIES if isinstance(fields.get(field), str)}
        shortened = (
            without_repeated_prompt(prompt, replies) if self._rules.act and not read_transcript(prompt) else None
        )
        replies = shortened or replies
        if is_turn and open_transcript(prompt):
            # The space after "Assistant:" belongs to the tag, not to the reply.
            return fields | {field: reply.removeprefix(" ") for field, reply in replies.items()}
        if is_turn and replies and self._strings.guesses_turns and not is_question and self._takes != "prompt":
            vote(found, CONTINUATION, "", all(reply[:1].isspace() for reply in replies.values()))
        return fields | {field: reply.lstrip() if shortened and is_turn else reply for field, reply in replies.items()}

    def _prompt_and_completion(self, fields: dict[str, Any], strings_are_turns: bool) -> Chat | Plain:
        prompt = read_prompt(fields, strings_are_turns) or ""
        if "completion" not in fields:
            return Plain(prompt) if isinstance(prompt, str) else with_context(prompt, fields)
        completion = text_or_chat(fields["completion"], "the completion")
        if isinstance(completion, str) and not completion.strip():
            raise Dropped("nothing_to_learn")  # usually an empty cell, which would teach the model to stop at once
        if isinstance(prompt, str) and isinstance(completion, str):
            return Plain(prompt, completion)
        chat = continued(as_turns(prompt), completion, "the completion", may_go_on=True, rules=self._rules)
        # LLaMA-Factory, whose format has a history beside an instruction, trains its replies.
        return with_context(chat, fields, trains_history=self._rules.act and "instruction" in fields)


def _conversation(chat: Chat, fields: dict[str, Any]) -> Chat:
    chat = with_context(chat, fields)
    if "mask" in fields:
        # NeMo-Aligner names the speakers that carry no loss.
        masked = {role_named(speaker, '"mask"') for speaker in as_text(fields["mask"], '"mask"').split(",")}
        chat.untrained |= {index for index, message in enumerate(chat.messages) if message["role"] in masked}
    return chat


def _after_passage(passage: Any, side: Side) -> Side:
    """The side with the passage and a blank line before its plain prompt, or before its first user turn."""
    pieces = passage if isinstance(passage, list) else [passage]
    text = "".join(f"{each if isinstance(each, str) else as_json_text(each, 'the passage')}\n\n" for each in pieces)
    if isinstance(side, Plain):
        return Plain(text + side.prompt, side.completion)
    roles = [message["role"] for message in side.messages] if isinstance(side, Chat) else []
    if not isinstance(side, Chat) or "user" not in roles:
        raise BadRow("the row has a passage, but no user turn to put it in.")
    at, messages, ranges = roles.index("user"), list(side.messages), dict(side.untrained_ranges or {})
    messages[at] = messages[at] | {"content": text + messages[at]["content"]}
    if at in ranges:
        ranges[at] = [(start + len(text), end + len(text)) for start, end in ranges[at]]
    return replace(side, messages=messages, untrained_ranges=ranges or None)


def _with_reasoning(reasoning: str, sides: tuple[Side, ...]) -> tuple[Side, ...]:
    side = sides[0]
    if len(sides) > 1:
        raise ConfigError(
            "data.columns.reasoning is for one reply. In a pair, give each side its own reasoning_content."
        )
    if not isinstance(side, Chat):
        raise ConfigError("data.columns.reasoning needs a chat template to write it. Set data.string_prompts=chat.")
    *earlier, reply = side.messages
    if reply["role"] != "assistant" or reply.get("reasoning_content", reasoning) != reasoning:
        raise BadRow("the row has a column of reasoning, but its last message is no reply or has other reasoning.")
    return (replace(side, messages=[*earlier, reply | {"reasoning_content": reasoning}]),)
