"""The notes that reading a record can give, and the advice that a warning adds to each.

A note is a short fixed phrase, which the report counts. Some end in a colon and the name of a column or a key.
"""

import re

from aligner_data.reading.records.lookup import folded, printable

_ADVICE: dict[str, str] = {}
# Keys of a message that say nothing about what a model should see or learn.
_BOOKKEEPING = frozenset(
    {"id", "uuid", "message_id", "parent_id", "turn_id", "turn_identifier", "index", "turn", "source", "model"}
    | {"timestamp", "time", "date", "created", "created_at", "create_time", "language", "lang", "metadata", "usage"}
)


def _note(phrase: str, advice: str) -> str:
    _ADVICE[phrase] = advice
    return phrase


# Labels
FALSE_LABEL = _note(
    "marked as bad by a false label",
    "The model would learn to imitate these replies. Set data.task=kto to learn from both kinds, or drop them with "
    "data.transform.",
)
SCORED = _note(
    "a label that holds reward scores",
    "The model would learn to imitate the text, whatever its score. Set data.task=regression to learn the scores, or "
    "keep the good rows with data.transform.",
)

# Columns
UNUSED_PROMPT = _note(
    "a column that is not part of the prompt",
    "The model would learn to answer without seeing it. To put it before the question, set data.columns.passage=NAME.",
)
# The advice on such a column where it is no passage, by its name.
_NO_PASSAGE = {
    "(image|audio|video)s?": (
        "Only text can be read, so the model would learn to answer without it. Drop these rows with data.transform."
    ),
    ".*(choice|option|ending|target).*|op[a-d]|[a-e]": (
        "The model would learn to pick among choices that it never sees. Write them into the prompt with "
        "data.transform, labelled as the answers refer to them."
    ),
    "history|system|tools|chat_template_kwargs": (
        "These rows have no place for it, so the model would learn to answer without it. Turn them into messages "
        "with data.transform."
    ),
}
UNUSED_SYSTEM = _note(
    "a column that looks like a system prompt, and is not read",
    "The model would learn to answer without it. To read it, set data.columns.system=NAME.",
)
UNUSED_TOOLS = _note(
    "a column that looks like a list of tools, and is not read",
    "The model would learn to answer without knowing them. To read it, set data.columns.tools=NAME.",
)
UNUSED_REASONING = _note(
    "a column that looks like the reply's reasoning, and is not read",
    "The model would learn to answer without reasoning. To train on it, set data.columns.reasoning=NAME.",
)
UNUSED_ARGUMENT = _note(
    "a column that looks like an argument of the chat template, and is not read",
    "The rows are rendered without it. Move it into a chat_template_kwargs column with data.transform.",
)
UNUSED_MASK = _note(
    "a column that may say which tokens carry loss, and is not read",
    "The model may learn what it was meant to skip. With data.transform, turn it into a loss_mask beside ids, or "
    'into "weight": 0 on messages.',
)
OTHER_SCHEMA = _note(
    "columns that another schema reads differently",
    "As they are read, the model would miss part of the row or see it in the wrong form. Set data.schema=NAME.",
)
BAD_TEMPLATE_KWARGS = _note(
    "template arguments that cannot be read",
    "The rows are rendered without them. chat_template_kwargs must be an object, and enable_thinking true or false.",
)

# Prompts and replies
MESSAGES_IN_A_STRING = _note(
    "messages written out in a string, which is read as text",
    "The model would learn the brackets and keys. Parse the string with data.transform.",
)
CONTEXT_LEFT_OUT = _note(
    "a system prompt, tools or a history that a plain prompt leaves out",
    "The model would learn to answer without them. Set data.string_prompts=chat to keep them.",
)
ANSWER_IN_PROMPT = _note(
    "a plain prompt that is a transcript with its answer, which string_prompts=chat takes out",
    "The model would be shown the answer that it is asked for.",
)
PROMPT_REPEATED = _note(
    "both sides repeat the prompt",
    "The model would learn to write the prompt again. Remove it from the sides with data.transform.",
)
PROMPT_GUESSED = _note(
    "no prompt column, so the words that both sides start with are the prompt",
    "Words that both replies start with carry no loss. If the prompt has a column, name it with data.columns.prompt.",
)
MIDDLE_RANKS = _note(
    "more than two ranked completions, of which only the best and the worst are read",
    "To learn from the others, return a list of pairs from data.transform.",
)
PREFILL_CLOSED = _note(
    "a prompt that ends in the beginning of a reply, which is closed as a turn of its own",
    "The model would learn to write a second assistant turn, not to go on with the first. With data.transform, join "
    'both into one message whose content is two parts, the first with "train": false.',
)
PREFILL_REMOVED = _note(
    "a prompt that ends in a reply or its beginning, which is removed and put into the extras",
    "The model would generate from an empty turn. To have it go on from that text, write the prompt as a string with "
    "the template applied, and set data.string_prompts=plain. If it is the answer, give it a column of its own.",
)
UNCLOSED_THINK = _note(
    "a last reply whose <think> is never closed",
    "The reply was probably cut short, and the model would learn to stop while it is still reasoning. Drop these rows "
    "with data.transform.",
)

# Tools
CALLS_WITHOUT_TOOLS = _note(
    "tool calls with no tool list",
    "The model would learn to call tools that it was never shown. Add a tools column, or set the source's tools.",
)
TOOLS_TWICE = _note(
    "a tool list that the system prompt also spells out",
    "The model would see the tools twice, since the chat template writes them too. Remove one with data.transform.",
)
WRAPPED_RESULT = _note(
    "a tool result that is already inside <tool_response> tags",
    "Many chat templates add these tags, so the model would see them twice. Remove them with data.transform.",
)

# Keys of a message
IGNORED_KEY = _note(
    "a key in a message that is ignored",
    'The model never sees it, and it changes no loss. If it marks a message to skip, turn it into "weight": 0 with '
    "data.transform.",
)
STEERLM_LABEL = _note(
    "a label on a turn, as SteerLM writes it, which is ignored",
    "The model would learn every reply alike, and not to be steered by the label. Write it into the text, or drop the "
    "poor replies, with data.transform.",
)
UNFOLLOWED_FLAG = _note(
    "a loss flag that cannot be followed",
    "That text carries loss as if it had no flag. NAME can switch a whole message, or a part of its visible text, on "
    "or off with 1 or 0. Rewrite it with data.transform.",
)
FLAG_ON_PROMPT = _note(
    "a loss flag that asks for loss on a message which is no reply",
    'Such a message carries loss only under data.train_on=all. Set that, and give "weight": 0 to the others.',
)
RANGES_WITH_GAPS = _note(
    "ranges of characters of which none is marked for training",
    'The text outside them carries loss, though Axolotl would skip it. To skip the whole message, give it "weight": 0.',
)
HIDDEN_REASONING = _note(
    "reasoning that the vendor encrypted, which is left out",
    "The model would learn to give these replies without reasoning. To avoid that, drop the rows with data.transform.",
)
NOT_TRANSLATED = _note(
    "a vendor's channels, recipients or tools that cannot be translated",
    "The messages are read as plain turns, so the model may learn reasoning or a call as a visible answer. A call's "
    "arguments must be a JSON object, and reasoning cannot be switched off without its reply. Rewrite or drop these "
    "rows with data.transform.",
)
NOT_RENDERED = _note(
    "a vendor's tools or channels, loss ranges or template arguments that the chat template cannot follow",
    "The rows are rendered without them, so the model may miss a tool list, or learn text that was not meant as a "
    "reply. Set data.chat_template to one that can write them, such as chatml, or drop the rows with data.transform.",
)


def about(phrase: str, name: object) -> str:
    """The note for one column or key."""
    return f"{phrase}: {printable(name)}"


def advice_for(note: str) -> str:
    """What the model would learn from rows with this note, and what to set. Empty for a note from elsewhere."""
    phrase, _, name = note.partition(": ")
    advice = _ADVICE.get(phrase, "")
    if phrase == UNUSED_PROMPT:
        advice = next((text for names, text in _NO_PASSAGE.items() if re.fullmatch(names, folded(name))), advice)
    return advice.replace("NAME", name.partition(" (")[0] if phrase == OTHER_SCHEMA else name)


def deserves_warning(note: str) -> bool:
    """False for a note that is only counted, because it is about ordinary metadata such as a message's id."""
    phrase, _, name = note.partition(": ")
    return phrase != IGNORED_KEY or folded(name) not in _BOOKKEEPING
