"""Turns a record of a known schema into the example that a task needs."""

import re
from collections.abc import Mapping
from typing import Any

from aligner_data.errors import BadRow, ConfigError, Dropped
from aligner_data.records.chat.messages import read_messages, read_transcript, role_named
from aligner_data.records.chat.tools import read_tools
from aligner_data.records.example import Chat, Example, Plain, Side, Tokens
from aligner_data.records.reading import Reading
from aligner_data.records.schemas.columns import Binding, FileSchema
from aligner_data.records.schemas.pairs import read_pair
from aligner_data.records.schemas.prompts import (
    as_turns,
    continued,
    open_transcript,
    read_prompt,
    text_or_chat,
    with_context,
)
from aligner_data.records.schemas.tokens import read_tokens
from aligner_data.records.values import as_text, is_empty, parse_json

_REPLIES = ("completion", "chosen", "rejected")
_LIKELY_A_MASK = re.compile(
    r"mask|label|loss|weights|target|(answer|completion|context|prompt|response)s?_(start|end|len|id|token)",
    re.IGNORECASE,
)
_MESSAGE_KEY = r"""["'](?:role|from|content|value)["']\s*:"""
_WRITTEN_OUT_MESSAGES = re.compile(rf"\s*\[?\s*\{{\s*{_MESSAGE_KEY}.*?{_MESSAGE_KEY}", re.DOTALL | re.IGNORECASE)


def build_example(
    row: Mapping[str, Any], schema: FileSchema, *, reading: Reading, string_prompts: str, cells_are_strings: bool
) -> Example:
    """The example, with the columns that the schema did not use as its extras."""
    binding = schema.bind(row)
    fields = binding.fields_of(row)
    if cells_are_strings and "prompt" in fields and fields["prompt"] == "":
        raise BadRow("the prompt is empty.")  # a table has no other way to leave a value out
    extras = {key: row[key] for key in binding.extra_keys}
    notes = [f"a column that is not part of the prompt: {key}" for key in binding.unread_keys if not is_empty(row[key])]
    if (
        reading.takes == "reply"
        and binding.label_key
        and str(row[binding.label_key]).strip().lower() in schema.false_labels
    ):
        notes.append("marked as bad by a false label")

    sides: tuple[Side, ...]
    if schema.name in ("messages", "sharegpt"):
        chat = _conversation(fields)
        if reading.takes == "reply" and chat.messages[-1]["role"] != "assistant":
            _refuse_reply_column(row, binding)
        sides = (chat,)
    elif schema.name == "tokens":
        sides = (read_tokens(fields),)
        masks = [key for key in extras if _LIKELY_A_MASK.search(str(key)) and not is_empty(row[key])]
        notes += [f"a column that may say which tokens carry loss, and is not read: {key}" for key in masks]
    elif schema.name == "text":
        text = as_text(fields["text"], "the text")
        if reading.takes == "reply":
            sides = (Plain("", text),)
        else:
            sides = (_prompt_turns(text) if string_prompts == "chat" else Plain(text),)
    else:
        for field in ("prompt", *_REPLIES):
            if isinstance(fields.get(field), str) and _WRITTEN_OUT_MESSAGES.match(fields[field]):
                if cells_are_strings:
                    fields[field] = parse_json(fields[field], f"the {field} cell")
                else:
                    notes.append("messages written out in a string, which is read as text")
        is_question = "prompt" in fields and binding.required["prompt"].name == "question"
        strings_are_turns = string_prompts == "chat" or (string_prompts == "auto" and is_question)
        if strings_are_turns and open_transcript(fields.get("prompt")):
            # The space after "Assistant:" belongs to the tag, not to the reply.
            replies = [field for field in _REPLIES if isinstance(fields.get(field), str)]
            fields |= {field: fields[field].removeprefix(" ") for field in replies}
        elif reading.takes == "prompt" and strings_are_turns and isinstance(fields.get("prompt"), str):
            fields["prompt"] = _prompt_turns(fields["prompt"]).messages
        if schema.name == "preference":
            pair = read_pair(fields, strings_are_turns, string_prompts)
            sides = {"pair": (pair.chosen, pair.rejected), "reply": (pair.chosen,), "prompt": (pair.prompt,)}[
                reading.takes
            ]
            notes += pair.notes
        else:
            sides = (_prompt_and_completion(fields, strings_are_turns),)

    tools = read_tools(fields.get("tools"))
    for side in sides:
        if isinstance(side, Chat):
            side.tools = tools
    if isinstance(sides[0], Plain) and (tools or "system" in fields or fields.get("history", "[]") != "[]"):
        if string_prompts == "auto":
            raise ConfigError(
                "the row has a system prompt, tools or a history, but its prompt is a string that takes no template. "
                "Set data.string_prompts=chat to make it a user turn, or plain to leave them out."
            )
        extras |= {key: row[key] for _, key in binding.optional}
        notes.append("a system prompt, tools or a history that a plain prompt leaves out")
    if reading.takes == "prompt":
        sides = (_without_answer(sides[0], extras),)
        if isinstance(sides[0], Plain) and read_transcript(sides[0].prompt) and not open_transcript(sides[0].prompt):
            notes.append("a plain prompt that is a transcript with its answer, which string_prompts=chat takes out")
    return Example(sides, extras, tuple(notes), {}, tuple(map(str, binding.extra_keys)))


def _conversation(fields: dict[str, Any]) -> Chat:
    chat = read_messages(fields["messages"] if "messages" in fields else fields["conversations"], "the conversation")
    chat = with_context(chat, fields)
    if "mask" in fields:
        # NeMo-Aligner names the speakers that carry no loss.
        masked = {role_named(speaker, '"mask"') for speaker in as_text(fields["mask"], '"mask"').split(",")}
        chat.untrained |= {index for index, message in enumerate(chat.messages) if message["role"] in masked}
    return chat


def _refuse_reply_column(row: Mapping[str, Any], binding: Binding) -> None:
    (conversation,) = binding.required.values()
    for key in binding.reply_keys:
        if not is_empty(row[key]):
            raise BadRow(
                f'the conversation ends without a reply, and the column "{key}" would not be trained on. '
                f"To make it the reply, set data.columns.prompt={conversation.key} data.columns.completion={key}."
            )


def _prompt_and_completion(fields: dict[str, Any], strings_are_turns: bool) -> Chat | Plain:
    prompt = read_prompt(fields, strings_are_turns) or ""
    if "completion" not in fields:
        return Plain(prompt) if isinstance(prompt, str) else with_context(prompt, fields)
    completion = text_or_chat(fields["completion"], "the completion")
    if isinstance(completion, str) and not completion.strip():
        raise Dropped("nothing_to_learn")  # usually an empty cell, which would teach the model to stop at once
    if isinstance(prompt, str) and isinstance(completion, str):
        return Plain(prompt, completion)
    return with_context(continued(as_turns(prompt), completion, "the completion"), fields)


def _prompt_turns(text: str) -> Chat:
    """A PPO prompt as messages. As one user turn, a transcript that ends in its answer would give it away."""
    return open_transcript(text) or read_transcript(text) or as_turns(text)


def _without_answer(side: Side, extras: dict[str, Any]) -> Side:
    """The prompt alone. A reply at its end moves to the extras."""
    answer: Any = None
    if isinstance(side, Chat):
        end = len(side.messages)
        while end and side.messages[end - 1]["role"] == "assistant":
            end -= 1
        if replies := side.messages[end:]:
            is_text = len(replies) == 1 and "tool_calls" not in replies[0]
            answer = replies[0]["content"] if is_text else replies
        side = Chat(side.messages[:end], side.tools, frozenset(range(end)))
        is_blank = end == 0
    elif isinstance(side, Tokens):
        # The answer is the last run of tokens that carry loss. If all do, nothing marks one.
        if side.loss_mask is not None and side.loss_mask.any() and not side.loss_mask.all():
            end = side.loss_mask.nonzero()[0][-1]
            while end and side.loss_mask[end - 1]:
                end -= 1
            answer, side = side.ids[end:].tolist(), Tokens(side.ids[:end])
        is_blank = len(side.ids) == 0
    else:
        is_blank = not side.prompt.strip()
    if is_blank:
        raise BadRow("the prompt is empty.")
    if answer is not None:
        extras["final_reply" if "answer" in extras else "answer"] = answer
    return side
