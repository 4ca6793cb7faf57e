"""Turns the fields of a record into the sequences that a task needs."""

from dataclasses import dataclass, replace
from typing import Any

from aligner_data.errors import BadRow, ConfigError, Dropped
from aligner_data.reading.records import notes
from aligner_data.reading.records.chat.messages import read_messages, read_transcript, role_named
from aligner_data.reading.records.chat.mistakes import has_unclosed_think
from aligner_data.reading.records.chat.tools import as_json_text, read_tools
from aligner_data.reading.records.example import Chat, Example, Plain, Side, Tokens
from aligner_data.reading.records.schemas.pairs import read_pair
from aligner_data.reading.records.schemas.prompts import (
    as_turns,
    continued,
    is_messages,
    open_transcript,
    read_prompt,
    text_or_chat,
    with_context,
)
from aligner_data.reading.records.schemas.tokens import read_tokens
from aligner_data.reading.records.values import as_text

REPLIES = ("completion", "chosen", "rejected")


@dataclass(frozen=True, slots=True)
class Builder:
    """Builds examples for one task.

    Attributes:
        takes: "reply", "pair" or "prompt", as in `Reading`.
        string_prompts: The config's value.
    """

    takes: str
    string_prompts: str

    def example(self, fields: dict[str, Any], extras: dict[str, Any], is_question: bool = False) -> Example:
        """The example that the fields mean.

        Args:
            fields: A record's values by field. Which fields there are tells its schema.
            extras: The columns that no field holds. It becomes the example's own.
            is_question: The prompt's column is a `question`, which is a user's turn by default.

        Raises:
            BadRow: A field is malformed.
            Dropped: The reply is blank.
            ConfigError: The fields need a chat template, but the prompt is to get none.
        """
        found: list[str] = []
        sides = self._sides(
            fields, self.string_prompts == "chat" or (self.string_prompts == "auto" and is_question), found
        )
        tools = read_tools(fields.get("tools"))
        for side in sides:
            if isinstance(side, Chat):
                side.tools = tools
        if isinstance(sides[0], Plain) and (tools or "system" in fields or fields.get("history", "[]") != "[]"):
            found.append(self.context_left_out("the row has a system prompt, tools or a history"))
        if "passage" in fields:
            sides = tuple(_after_passage(fields["passage"], side) for side in sides)
        if "reasoning" in fields and self.takes != "prompt":
            sides = _with_reasoning(as_text(fields["reasoning"], "the reasoning"), sides)
        if self.takes == "prompt":
            if _ends_in_prefill(sides[0], fields, extras):
                found.append(notes.PREFILL_REMOVED)
            sides = (_without_answer(sides[0], extras),)
            if (
                isinstance(sides[0], Plain)
                and read_transcript(sides[0].prompt)
                and not open_transcript(sides[0].prompt)
            ):
                found.append(notes.ANSWER_IN_PROMPT)
        elif is_messages(fields.get("prompt")) and any(map(_follows_prefill, sides)):
            found.append(notes.PREFILL_CLOSED)
        return Example(sides, extras, tuple(found))

    def context_left_out(self, what: str) -> str:
        """The note for a plain prompt that has no place for `what`. Raises `ConfigError` unless the user chose so."""
        if self.string_prompts == "auto":
            raise ConfigError(
                f"{what}, but its prompt is a string that takes no template. "
                "Set data.string_prompts=chat to make it a user turn, or plain to leave them out."
            )
        return notes.CONTEXT_LEFT_OUT

    def _sides(self, fields: dict[str, Any], strings_are_turns: bool, found: list[str]) -> tuple[Side, ...]:
        if "input_ids" in fields:
            return (read_tokens(fields),)
        if "text" in fields:
            text = as_text(fields["text"], "the text")
            if self.takes == "reply":
                return (Plain("", text),)
            return (_prompt_turns(text) if self.string_prompts == "chat" else Plain(text),)
        if "chosen" not in fields and ("messages" in fields or "conversations" in fields):
            return (_conversation(fields),)
        if strings_are_turns and open_transcript(fields.get("prompt")):
            # The space after "Assistant:" belongs to the tag, not to the reply.
            replies = [field for field in REPLIES if isinstance(fields.get(field), str)]
            fields = fields | {field: fields[field].removeprefix(" ") for field in replies}
        elif self.takes == "prompt" and strings_are_turns and isinstance(fields.get("prompt"), str):
            fields = fields | {"prompt": _prompt_turns(fields["prompt"])}
        if "chosen" not in fields:
            return (_prompt_and_completion(fields, strings_are_turns),)
        pair = read_pair(fields, strings_are_turns, self.string_prompts)
        found += pair.notes
        return {"pair": (pair.chosen, pair.rejected), "reply": (pair.chosen,), "prompt": (pair.prompt,)}[self.takes]


def _conversation(fields: dict[str, Any]) -> Chat:
    chat = read_messages(fields["messages"] if "messages" in fields else fields["conversations"], "the conversation")
    chat = with_context(chat, fields)
    if "mask" in fields:
        # NeMo-Aligner names the speakers that carry no loss.
        masked = {role_named(speaker, '"mask"') for speaker in as_text(fields["mask"], '"mask"').split(",")}
        chat.untrained |= {index for index, message in enumerate(chat.messages) if message["role"] in masked}
    return chat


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


def _follows_prefill(side: Side) -> bool:
    """Whether the given prompt ends in text of the assistant's, and the first trained message is another such turn."""
    if not isinstance(side, Chat):
        return False
    first = next((index for index in range(len(side.messages)) if index not in side.untrained), 0)
    before = side.messages[first - 1]
    return (
        first > 0
        and before["role"] == side.messages[first]["role"] == "assistant"
        and first - 1 not in side.weightless
        and "tool_calls" not in before
    )


def _ends_in_prefill(side: Side, fields: dict[str, Any], extras: dict[str, Any]) -> bool:
    """A whole conversation usually ends in its answer. A prompt's column, or a reply that breaks off, does not."""
    if not isinstance(side, Chat) or side.messages[-1]["role"] != "assistant":
        return False
    reply = side.messages[-1]["content"].rstrip()
    breaks_off = has_unclosed_think(reply) or (reply.endswith(":") and "answer" in extras)
    return bool(reply) and (breaks_off or is_messages(fields.get("prompt")))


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
        if (end := side.prompt_length()) < len(side.ids):
            answer, side = side.ids[end:].tolist(), Tokens(side.ids[:end])
        is_blank = len(side.ids) == 0
    else:
        is_blank = not side.prompt.strip()
    if is_blank:
        raise BadRow("the prompt is empty.")
    if answer is not None:
        extras["final_reply" if "answer" in extras else "answer"] = answer
    return side
