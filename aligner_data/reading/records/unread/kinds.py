"""The kinds of column that a model may need, by their names. Whether it does need one depends on the values too."""

import re
from collections.abc import Iterable

from aligner_data.reading.records.lookup import folded

_MEDIA = r"(image|img|picture|photo|audio|video)s?(_(path|url|file|name|bytes|base64)s?)?"
_MEDIA += r"|(decoded|rejected)_images?|image_?\d"
_MASK = r"(loss|train|message|turn)_(masks?|weights)|loss_.*(spans|ranges)|mask(ed|ing)?_spans|trainable|train_on_turns"
_SPANS = "answer|completion|context|prompt|response"
# Where a name fits two kinds, the first counts.
_BESIDE_A_PROMPT = {
    "system": r"system([_ ]?(prompt|message|msg|instructions?))?|sys_prompt",
    "instructions": "instructions",
    "tools": r"(available_)?(tools|functions)|(tool|function)_?(list|definitions|schemas|specs|config)",
    "documents": "documents",
    "passage": (
        "input|question|contexts?|history|passages?|ctxs|document|article|paragraphs?|story|table|evidence|premise|"
        "hypothesis|background|sql_context|starter_code"
    ),
    "choices": "choices|options|answer_choices|endings|mc[12]_targets",
    "choice": r"(option|choice|ending)[_ ]?[a-j0-9]|op[a-d]",
    "media": _MEDIA,
}
_BESIDE_A_REPLY = {
    "reasoning_content": "reasoning_content",
    "reasoning": r"reasoning(_trace)?|thinking|thoughts?|rationale|chain_of_thought|(.*_)?cot",
    "mask": _MASK,
    "label": "preference",
}
_BESIDE_A_TEXT = {"speaker": "role|from|speaker|author|sender", "media": _MEDIA}
_BESIDE_IDS = {
    "": "prompt_id|special_tokens_mask",
    "packing": r"position(_id)?s|cu_seq_?lens.*|seq(uence)?_(lens|ids|boundaries)|(document|segment)_ids|doc_lens",
    "mask": rf".*(mask|label|loss|weights|target|({_SPANS})s?_(start|end|len|id|token)).*",
    "media": f"{_MEDIA}|pixel_values",
}


def watched_columns(keys: Iterable[str], schema: str, takes: str) -> list[tuple[str, str]]:
    """The kind and the key of each unread column whose name suggests a use. `takes` is that of the task."""
    is_imitated = takes in ("reply", "judged_reply")
    if schema == "tokens":
        patterns = _BESIDE_IDS if takes != "scored_text" else {"packing": _BESIDE_IDS["packing"]}
    elif schema == "text" and takes != "prompt":
        patterns = _BESIDE_A_TEXT | ({"mask": _MASK, "label": "preference"} if is_imitated else {})
    else:
        patterns = _BESIDE_A_PROMPT | (_BESIDE_A_REPLY if is_imitated else {})
        patterns |= _BESIDE_A_TEXT if schema == "text" else {}
    names = {key: folded(key) for key in keys}
    if "choice" in patterns and {"a", "b", "c"} <= {*names.values()}:  # a quiz with a column for each choice
        patterns = patterns | {"choice": patterns["choice"] + "|[a-j]"}
    kinds, anything = (
        list(patterns),
        re.compile("|".join(f"(?P<_{n}>{each})" for n, each in enumerate(patterns.values()))),
    )
    matches = ((anything.fullmatch(name), key) for key, name in names.items())
    found = [(kinds[int(str(match.lastgroup)[1:])], key) for match, key in matches if match]
    return [(kind, key) for kind, key in found if kind]
