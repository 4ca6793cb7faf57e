"""The kinds of column that a model may need, by their names. Whether it does need one depends on the values too."""

import re

from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.needs import Needs

_MEDIA = r"(image|img|picture|photo|audio|video)s?(_(path|url|file|name|bytes|base64)s?)?"
_MEDIA += r"|(decoded|rejected)_images?|image_?\d"
_PACKING = r"position(_id)?s|cu_seq_?lens.*|seq(uence)?_(lens|ids|boundaries)|(document|segment)_ids|doc_lens"
# Where a name fits two kinds, the first counts.
_BESIDE_A_PROMPT = {
    "system": r"system([_ ]?(prompt|message|msg|instructions?))?|sys_prompt|instructions",
    "tools": (
        r"(available_?)?(tools|functions|apis)|(tool|function)s?_?(list|set|json|def(inition)?s|schemas?|specs?|config)"
    ),
    "passage": (
        "input|question|contexts?|history|passages?|ctxs|documents?|article|paragraphs?|story|table|evidence|premise|"
        "hypothesis|background|sql_context|starter_code"
    ),
    "choices": "choices|options|answer_choices|endings|mc[12]_targets",
    "choice": r"(option|choice|ending)[_ ]?[a-j0-9]|op[a-d]",
    "media": _MEDIA,
}
_BESIDE_A_REPLY = {
    "reasoning": r"reasoning(_content|_trace)?|thinking|thoughts?|rationale|chain_of_thought|(.*_)?cot",
    "mask": r"(loss|train|message|turn)_(masks?|weights)|(loss_.*|mask(ed|ing)?_)(spans|ranges)|train(able|_on_turns)",
    "label": "preference",
}
_BESIDE_IDS = {
    "packing": _PACKING,
    "mask": (
        r"(?!prompt_id$|special_tokens_mask$)"
        r".*(mask|label|loss|weights|target|(answer|completion|context|prompt|response)s?_(start|end|len|id|token)).*"
    ),
    "media": f"{_MEDIA}|pixel_values",
}


def watched_columns(keys: list[str], schema: str, needs: Needs) -> list[tuple[str, str]]:
    """The kind and the key of each unread column whose name suggests a use."""
    names, is_scored = {key: folded(key) for key in keys}, needs.label == "scores"
    patterns = _BESIDE_A_PROMPT | (_BESIDE_A_REPLY if needs.takes == "reply" and not is_scored else {})
    if schema == "tokens":
        patterns = {"packing": _PACKING} if is_scored else _BESIDE_IDS
    elif schema == "text":
        patterns["speaker"] = "role|from|speaker|author|sender"
    elif {"a", "b", "c"} <= {*names.values()}:  # a quiz with a column for each choice
        patterns["choice"] += "|[a-j]"
    anything = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in patterns.items()))
    return [(str(match.lastgroup), key) for key, name in names.items() if (match := anything.fullmatch(name))]
