"""Reads a record's prompt, and joins it to what follows it."""

import re
from typing import Any

from aligner_data.errors import FOR_SAVED_RUNS, BadRow, ConfigError, show
from aligner_data.reading.records import notes
from aligner_data.reading.records.chat import joining
from aligner_data.reading.records.chat.transcripts import open_transcript
from aligner_data.reading.records.example import Chat
from aligner_data.reading.records.keys import PROMPT_ROLES, SYSTEM_ROLES
from aligner_data.reading.records.rules import Findings, Rules
from aligner_data.reading.records.values import Fields, as_list, as_text

_TURN_MARKER = re.compile(
    r"<[|｜][^<>\s]+>|<extra_id_\d+>|<(start|end)_of_turn>|\[/?INST\]|<<SYS>>"
    r"|### ?(Response|Assistant|Human|User):|### ?(Answer|Output):\s*\Z|\s(ASSISTANT|Assistant):\s*\Z"
)


def splits_transcripts(rules: Rules) -> bool:
    """Whether a transcript of `Human:` and `Assistant:` turns becomes messages."""
    return rules.string_prompts == "chat" or (rules.string_prompts != "plain" and rules.model.has_template)


def guesses_turns(rules: Rules) -> bool:
    """Whether it depends on a string prompt's text that it is a user's turn."""
    return rules.string_prompts is None and rules.model.is_chat_model


def is_turn(prompt: Any, is_question: bool, rules: Rules) -> bool:
    """Whether a prompt that is a string is a user's turn."""
    if guesses_turns(rules) and isinstance(prompt, str):
        marked = _TURN_MARKER.search(prompt) and not prompt.lstrip().startswith("Human:")
        return not (marked or any(map(prompt.__contains__, rules.model.control_tokens)))
    return rules.string_prompts == "chat" or (is_question and splits_transcripts(rules))


def leave_out_context(what: str, found: Findings) -> None:
    """Notes that a plain prompt has no place for `what`. Raises `ConfigError` unless the user chose so."""
    if found.rules.string_prompts != "plain":
        template = "" if found.rules.model.has_template else " with a data.chat_template"
        raise ConfigError(
            f"{what}, but its prompt is a string that takes no template. Set data.string_prompts=chat{template} to "
            f"make it a user turn, or data.string_prompts=plain to leave them out. {FOR_SAVED_RUNS}"
        )
    found.notes += (notes.CONTEXT_LEFT_OUT,)


def text_or_chat(value: Any, what: str) -> str | Chat:
    """A field that may be a string or messages."""
    return value if isinstance(value, Chat) else as_text(value, what)


def read_prompt(fields: Fields, strings_are_turns: bool) -> str | Chat | None:
    """The prompt that the record gives: a string if it takes no template, None if there is none."""
    if "instruction" in fields:
        pieces = [as_text(fields[field], f"the {field}") for field in ("instruction", "input") if field in fields]
        return joining.one_turn("user", _not_blank("\n\n".join(piece for piece in pieces if piece.strip())))
    if "prompt" in fields:
        prompt = text_or_chat(fields["prompt"], "the prompt")
        return as_turns(prompt) if strings_are_turns else prompt
    return fields.get("messages", fields.get("conversations"))


def as_turns(prompt: str | Chat) -> Chat:
    """The prompt as messages. A transcript that ends in an open "Assistant:" gives its turns."""
    if isinstance(prompt, Chat):
        return prompt
    return open_transcript(prompt) or joining.one_turn("user", _not_blank(prompt))


def continued(prompt: Chat, reply: str | Chat, what: str, rules: Rules, may_go_on: bool = True) -> Chat:
    """The prompt, which is `untrained`, and then the reply. A reply may repeat the prompt's messages.

    With `may_go_on`, a prompt that ends in a reply's beginning shares that turn with the reply.
    """
    count = len(prompt.messages)
    if isinstance(reply, Chat) and reply.messages[:count] == prompt.messages:
        ranges = (prompt.untrained_ranges or {}) | (reply.untrained_ranges or {})
        whole = Chat(reply.messages, None, reply.untrained, reply.weightless | prompt.weightless, ranges or None)
    elif isinstance(reply, Chat) and prompt.messages[-1]["role"] == "user" and holds_a_prompt(reply):
        # Such a reply is a whole conversation, which may add a system message to the prompt, or earlier turns.
        count = _end_of(prompt.messages, reply.messages, what)
        whole = reply
    else:
        reply = reply if isinstance(reply, Chat) else joining.one_turn("assistant", reply)
        if may_go_on and rules.act and ends_in_prefill(prompt) and reply.messages[0]["role"] == "assistant":
            count, prefill = count - 1, prompt.messages[-1]
            if "reasoning_content" in prefill or (prefill["content"] and "reasoning_content" in reply.messages[0]):
                rules.refuse(
                    f"the prompt ends in the beginning of a reply, and {what} goes on with it, but one of them has "
                    "reasoning, which stands before a reply's text. Join them into one message with data.transform."
                )
            prompt = joining.spliced((prompt, range(count)))
            reply = joining.with_text_before(prefill["content"], reply, 0, has_loss=False)
        whole = joining.inserted(prompt, count, reply)
    return joining.with_prompt_of(count, whole)


def holds_a_prompt(side: str | Chat) -> bool:
    """Whether a reply's column starts with the messages that lead to it."""
    return isinstance(side, Chat) and side.messages[0]["role"] in PROMPT_ROLES


def ends_in_prefill(prompt: Chat) -> bool:
    """Whether the prompt's last message may be the beginning of a reply. One with a call or a weight of 0 is whole."""
    last = prompt.messages[-1]
    is_whole = "tool_calls" in last or len(prompt.messages) - 1 in prompt.weightless
    return last["role"] == "assistant" and not is_whole and len(prompt.messages) > 1


def with_context(chat: Chat, fields: Fields, trains_history: bool = False) -> Chat:
    """The chat after the record's `system` prompt and its `history`."""
    if "history" in fields:
        earlier = _history(fields["history"])
        has_system = chat.messages[0]["role"] in SYSTEM_ROLES
        if has_system and any(message["role"] in SYSTEM_ROLES for message in earlier.messages):
            raise BadRow("the row has two system prompts: one in its history, and its first message.")
        given = earlier if trains_history else joining.with_prompt_of(len(earlier.messages), earlier)
        chat = joining.inserted(chat, int(has_system), given)
    if "system" not in fields:
        return chat
    system = as_text(fields["system"], "the system prompt")
    if chat.messages[0]["role"] not in SYSTEM_ROLES:
        return joining.with_system(system, chat)
    if chat.messages[0]["content"].strip() != system.strip():
        raise BadRow(
            "the row has two different system prompts: a column, and its first message. Join them with "
            "data.transform, or list the column in data.ignore."
        )
    return chat


def _history(value: Any) -> Chat:
    if isinstance(value, Chat):
        return value
    messages = []
    for entry in as_list(value, "the history"):
        if isinstance(entry, str | dict) or len(exchange := as_list(entry, "an entry of the history")) != 2:
            raise BadRow(f"the history holds {show(entry)}, but each entry must be [prompt, reply].")
        for role, content in zip(("user", "assistant"), exchange, strict=True):
            messages.append({"role": role, "content": as_text(content, "a turn of the history")})
    return Chat(messages)


def _end_of(prompt: list[dict[str, Any]], whole: list[dict[str, Any]], what: str) -> int:
    """The number of messages in `whole` up to the end of the prompt."""
    wanted = [(message["role"], message["content"].strip()) for message in prompt]
    present = [(message["role"], message["content"].strip()) for message in whole]
    for end in range(len(wanted), len(present) + 1):
        if present[end - len(wanted) : end] == wanted:
            return end
    raise BadRow(f"the row has two different prompts: its prompt column, and the start of {what}.")


def _not_blank(prompt: str) -> str:
    if not prompt.strip():
        raise BadRow("the prompt is empty.")
    return prompt
