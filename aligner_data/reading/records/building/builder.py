"""Turns the fields of a record into the sequences that a task needs."""

from dataclasses import replace
from typing import Any

from aligner_data.errors import BadRow, ConfigError, Dropped
from aligner_data.reading.records.building import prompts
from aligner_data.reading.records.building.answers import without_answer
from aligner_data.reading.records.building.pairs import SIDES, read_pair, without_repeated_prompt
from aligner_data.reading.records.building.tokens import read_tokens
from aligner_data.reading.records.chat.joining import with_text_before
from aligner_data.reading.records.chat.messages import role_named
from aligner_data.reading.records.chat.tools import as_json_text, read_tools
from aligner_data.reading.records.chat.transcripts import answer_of_transcript, open_transcript, read_transcript
from aligner_data.reading.records.example import Chat, Plain, Side
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.unread.verdicts import CONTINUATION, vote
from aligner_data.reading.records.values import Fields, as_text


def build_sides(fields: Fields, extras: dict[str, Any], is_question: bool, found: Findings) -> tuple[Side, ...]:
    """The sequences that the fields mean. An answer that is taken out of a prompt is added to `extras`.

    `is_question` says that the prompt's column is named so. Raises `BadRow` for a malformed field, `Dropped` for a
    blank reply, and `ConfigError` if the fields need a chat template that their prompt does not get.
    """
    sides, rules = _sides(fields, is_question, found), found.rules
    tools = read_tools(fields["tools"]) if "tools" in fields else None
    for side in sides if tools else ():
        if isinstance(side, Chat):
            side.tools = tools
    if type(sides[0]) is Plain and (tools or "system" in fields or str(fields.get("history", "[]")) != "[]"):
        prompts.leave_out_context("the row has a system prompt, tools or a history", found)
    if "passage" in fields:
        sides = tuple(_after_passage(fields["passage"], side) for side in sides)
    if rules.needs.takes == "prompt":
        is_prompt_column = isinstance(fields.get("prompt"), Chat) and "chosen" not in fields
        return (without_answer(sides[0], extras, is_prompt_column, rules),)
    if "reasoning" in fields:
        steps = fields["reasoning"] if rules.act and isinstance(fields["reasoning"], list) else [fields["reasoning"]]
        return (_with_reasoning("\n\n".join(as_text(step, "the reasoning") for step in steps), sides),)
    return sides


def _sides(fields: Fields, is_question: bool, found: Findings) -> tuple[Side, ...]:
    rules, takes = found.rules, found.rules.needs.takes
    if "chosen" not in fields and (chat := fields.get("messages") or fields.get("conversations")):
        return (_masked(prompts.with_context(chat, fields), fields),)
    if "input_ids" in fields:
        return (read_tokens(fields),)
    if "text" in fields:
        text = as_text(fields["text"], "the text")
        if takes == "reply":
            return (Plain("", text),)
        fields = fields | {"prompt": text}
    prompt = fields.get("prompt")
    is_turn = prompts.is_turn(prompt, is_question, rules)
    if isinstance(prompt, str) and takes == "prompt":
        # As one user turn, a transcript that ends in its answer would give it away.
        if not rules.string_prompts and rules.model.has_template and answer_of_transcript(prompt):
            is_turn = True
        if is_turn and not open_transcript(prompt) and (transcript := read_transcript(prompt)):
            if "chosen" in fields:
                return (read_pair(fields | {"prompt": transcript}, True, found, may_go_on=False).prompt,)
            return (prompts.with_context(transcript, fields),)
    if isinstance(prompt, str):
        fields = fields | _own_replies(fields, prompt, is_turn, is_question, found)
    if "chosen" not in fields:
        return (_prompt_and_completion(fields, is_turn, found),)
    pair = read_pair(fields, is_turn, found)
    return {"pair": (pair.chosen, pair.rejected), "reply": (pair.chosen,), "prompt": (pair.prompt,)}[takes]


def _own_replies(fields: Fields, prompt: str, is_turn: bool, is_question: bool, found: Findings) -> dict[str, str]:
    """The replies that are strings, without what they have of a prompt that is one."""
    rules = found.rules
    replies = {field: fields[field] for field in ("completion", *SIDES) if isinstance(fields.get(field), str)}
    shortened = without_repeated_prompt(prompt, replies, rules)
    replies = shortened or replies
    if is_turn and open_transcript(prompt):
        # The space after "Assistant:" belongs to the tag, not to the reply.
        return {field: reply.removeprefix(" ") for field, reply in replies.items()}
    if is_turn and replies and prompts.guesses_turns(rules) and not is_question and rules.needs.takes != "prompt":
        vote(found, CONTINUATION, "", all(reply[:1].isspace() for reply in replies.values()))
    return {field: reply.lstrip() for field, reply in replies.items()} if shortened and is_turn else replies


def _prompt_and_completion(fields: Fields, is_turn: bool, found: Findings) -> Chat | Plain:
    prompt = prompts.read_prompt(fields, is_turn) or ""
    if "completion" not in fields:
        return Plain(prompt) if isinstance(prompt, str) else prompts.with_context(prompt, fields)
    completion = prompts.text_or_chat(fields["completion"], "the completion")
    if isinstance(completion, str) and not completion.strip():
        raise Dropped("nothing_to_learn")  # usually an empty cell, which would teach the model to stop at once
    if isinstance(prompt, str) and isinstance(completion, str):
        return Plain(prompt, completion)
    chat = prompts.continued(prompts.as_turns(prompt), completion, "the completion", found.rules)
    # LLaMA-Factory, whose format has a history beside an instruction, trains its replies.
    return prompts.with_context(chat, fields, trains_history=found.rules.act and "instruction" in fields)


def _masked(chat: Chat, fields: Fields) -> Chat:
    """NeMo-Aligner's `mask` names the speakers that carry no loss."""
    if "mask" in fields:
        masked = {role_named(speaker, '"mask"') for speaker in as_text(fields["mask"], '"mask"').split(",")}
        chat.untrained |= {index for index, message in enumerate(chat.messages) if message["role"] in masked}
    return chat


def _after_passage(passage: Any, side: Side) -> Side:
    """The side with the passage and a blank line before its plain prompt, or before its first user turn."""
    pieces = passage if isinstance(passage, list) else [passage]
    text = "".join(f"{each if isinstance(each, str) else as_json_text(each, 'the passage')}\n\n" for each in pieces)
    if isinstance(side, Plain):
        return Plain(text + side.prompt, side.completion)
    if not isinstance(side, Chat) or "user" not in (roles := [message["role"] for message in side.messages]):
        raise BadRow("the row has a passage, but no user turn to put it in.")
    return with_text_before(text, side, roles.index("user"))


def _with_reasoning(reasoning: str, sides: tuple[Side, ...]) -> Chat:
    if len(sides) > 1:
        raise ConfigError("data.columns.reasoning is for one reply. In a pair, give each side its reasoning_content.")
    if not isinstance(side := sides[0], Chat):
        raise ConfigError("data.columns.reasoning needs a chat template to write it. Set data.string_prompts=chat.")
    *earlier, reply = side.messages
    if reply["role"] != "assistant" or reply.get("reasoning_content", reasoning) != reasoning:
        raise BadRow("the row has a column of reasoning, but its last message is no reply or has other reasoning.")
    return replace(side, messages=[*earlier, reply | {"reasoning_content": reasoning}])
