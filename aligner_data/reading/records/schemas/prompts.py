"""Reads a record's prompt, and joins it to what follows it."""

from typing import Any

from aligner_data.errors import BadRow, show
from aligner_data.reading.records.chat.joining import inserted, one_turn, with_prompt_of, with_system
from aligner_data.reading.records.chat.messages import read_messages, read_transcript
from aligner_data.reading.records.example import Chat
from aligner_data.reading.records.values import as_list, as_text


def text_or_chat(value: Any, what: str) -> str | Chat:
    """A value that may be a string, one message or a list of messages."""
    return read_messages(value, what) if is_messages(value) else as_text(value, what)


def is_messages(value: Any) -> bool:
    """Whether a value that may be text or messages is the latter."""
    return not isinstance(value, (str, bytes)) and (isinstance(value, Chat) or hasattr(value, "__len__"))


def read_prompt(fields: dict[str, Any], strings_are_turns: bool) -> str | Chat | None:
    """The prompt that the record gives: a string if it takes no template, None if there is none."""
    if "instruction" in fields:
        pieces = [as_text(fields[field], f"the {field}") for field in ("instruction", "input") if field in fields]
        return one_turn("user", _not_blank("\n\n".join(piece for piece in pieces if piece.strip())))
    if "prompt" in fields:
        prompt = text_or_chat(fields["prompt"], "the prompt")
        return as_turns(prompt) if strings_are_turns else prompt
    conversation = fields.get("messages", fields.get("conversations"))
    return None if conversation is None else read_messages(conversation, "the conversation")


def as_turns(prompt: str | Chat) -> Chat:
    """The prompt as messages. A transcript that ends in an open "Assistant:" gives its turns."""
    if isinstance(prompt, Chat):
        return prompt
    return open_transcript(prompt) or one_turn("user", _not_blank(prompt))


def open_transcript(prompt: Any) -> Chat | None:
    """The turns of a transcript that ends in "Assistant:" with no reply, or None for any other prompt."""
    if isinstance(prompt, str) and prompt.rstrip().endswith("Assistant:") and (transcript := read_transcript(prompt)):
        *earlier, last = transcript.messages
        if not last["content"].strip():
            return Chat(earlier)
    return None


def continued(prompt: Chat, reply: str | Chat, what: str) -> Chat:
    """The prompt, which is `untrained`, and then the reply. A reply may repeat the prompt's messages."""
    count = len(prompt.messages)
    if isinstance(reply, str):
        messages = [*prompt.messages, {"role": "assistant", "content": reply}]
        whole = Chat(messages, weightless=prompt.weightless, untrained_ranges=prompt.untrained_ranges)
    elif reply.messages[:count] == prompt.messages:
        ranges = (prompt.untrained_ranges or {}) | (reply.untrained_ranges or {})
        whole = Chat(reply.messages, None, reply.untrained, reply.weightless | prompt.weightless, ranges or None)
    elif prompt.messages[-1]["role"] == "user" and reply.messages[0]["role"] in ("system", "user"):
        # Such a reply is a whole conversation, which may add a system message to the prompt, or earlier turns.
        count = _end_of(prompt.messages, reply.messages, what)
        whole = reply
    else:
        whole = inserted(prompt, count, reply)
    return with_prompt_of(count, whole)


def with_context(chat: Chat, fields: dict[str, Any]) -> Chat:
    """The chat after the record's `system` prompt and its `history`, whose replies are `untrained`."""
    if "history" in fields:
        earlier = _history(fields["history"])
        has_system = chat.messages[0]["role"] == "system"
        if has_system and any(message["role"] == "system" for message in earlier.messages):
            raise BadRow("the row has two system prompts: one in its history, and its first message.")
        chat = inserted(chat, int(has_system), with_prompt_of(len(earlier.messages), earlier))
    if "system" not in fields:
        return chat
    system = as_text(fields["system"], "the system prompt")
    if chat.messages[0]["role"] != "system":
        return with_system(system, chat)
    if chat.messages[0]["content"].strip() != system.strip():
        raise BadRow("the row has two different system prompts: a column, and its first message.")
    return chat


def _history(value: Any) -> Chat:
    if isinstance(value, Chat):
        return value
    entries = as_list(value, "the history")
    if entries and isinstance(entries[0], dict):
        return read_messages(entries, "the history")
    messages = []
    for entry in entries:
        if isinstance(entry, str) or len(exchange := as_list(entry, "an entry of the history")) != 2:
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
