"""Keeps the answer out of a prompt that a model is to generate from."""

import re
from typing import Any

from aligner_data.errors import BadRow
from aligner_data.reading.records.building.prompts import ends_in_prefill
from aligner_data.reading.records.chat.transcripts import answer_of_transcript
from aligner_data.reading.records.example import Chat, Plain, Side, Tokens
from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.repairs import is_cut_short
from aligner_data.reading.records.rules import Rules
from aligner_data.reading.records.values import is_empty

_ANSWER_COLUMN = re.compile(
    r"(.*_)?(answer|solution|completion|output|response|target|reference)s?|ground_?truth|label|reward_model|chosen"
    r"|gold|tests?|test_(cases|list)|unit_tests|verification_info"
)


def without_answer(side: Side, extras: dict[str, Any], is_prompt_column: bool, rules: Rules) -> Side:
    """The prompt alone. A reply at its end moves to the extras, unless it is only a beginning to go on from."""
    answer: Any = None
    if isinstance(side, Chat):
        if rules.act and _stays_open(side, extras, is_prompt_column, rules):
            return Chat(side.messages, side.tools, frozenset(range(len(side.messages))), ends_open=True)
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
        if rules.act and (answer := answer_of_transcript(side.prompt)):
            side = Plain(side.prompt.removesuffix(answer).removesuffix(" "))
        is_blank = not side.prompt.strip()
    if is_blank:
        raise BadRow("the prompt is empty.")
    if answer is not None:
        extras["final_reply" if "answer" in extras else "answer"] = answer
    return side


def _stays_open(chat: Chat, extras: dict[str, Any], is_prompt_column: bool, rules: Rules) -> bool:
    """A whole conversation usually ends in its answer. A prompt's column, or a reply that breaks off, does not."""
    if not ends_in_prefill(chat) or not (reply := chat.messages[-1]["content"].strip()):
        return False
    if not (is_prompt_column or is_cut_short(reply) or reply.endswith(":")):
        return False
    answers = [value for key, value in extras.items() if _ANSWER_COLUMN.fullmatch(folded(key)) and not is_empty(value)]
    if is_prompt_column and not answers:
        rules.refuse(
            "the prompt ends in a reply, which may be its answer or a beginning to go on from. If it is the answer, "
            "name the column as a whole conversation, as in data.columns.messages=prompt. If it is a beginning, give "
            'the row an "answer" column.'
        )
    return bool(answers) and all(str(answer).strip() != reply for answer in answers)
