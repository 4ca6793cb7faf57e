"""A conversation in which each entry is a whole exchange, as XTuner and Firefly write it."""

from aligner_data.errors import BadRow
from aligner_data.reading.records.chat.keys import FLAG_KEYS
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.values import as_text, is_empty
from aligner_data.reading.records.vendors.interface import Fields, without

_ASKING = ("human", "user", "instruction", "question", "query", "prompt", "input")
_ANSWERING = ("assistant", "gpt", "bot", "answer", "response", "completion", "output")


def messages(fields: Fields, where: str, found: Findings) -> list[Fields] | None:
    """An exchange as its two messages, after its system prompt. Its other keys, such as a flag, go to the reply."""
    asking, answering = ([key for key in keys if key in fields] for keys in (_ASKING, _ANSWERING))
    if "role" in fields or "from" in fields or len(answering) > 1 or not asking:
        return None
    if len(asking) > 1 and asking != ["instruction", "input"]:
        return None
    pieces = [as_text(fields[key], f"the {key} of {where}") for key in asking]
    if not (question := "\n\n".join(piece for piece in pieces if piece.strip())):
        raise BadRow(f"the {asking[0]} of {where} is empty.")
    others = without(fields, "system", *asking, *answering)
    turns = [] if is_empty(fields.get("system")) else [{"role": "system", "content": fields["system"]}]
    turns.append({"role": "user", "content": question})
    if not answering:  # the last entry of a prompt, unless its answer has a name that is not known
        return turns if others.keys() <= FLAG_KEYS else None
    return [*turns, others | {"role": "assistant", "content": fields[answering[0]]}]
