"""The notes that reading a record can give, and the advice that a warning adds to each.

A note is a short fixed phrase, which the report counts. Some end in a colon and the name of a column or a key.
"""

FALSE_LABEL = "marked as bad by a false label"

_ADVICE = {
    FALSE_LABEL: (
        "The model would learn to imitate these replies. Set data.task=kto to learn from both kinds, or drop them "
        "with data.transform."
    ),
}


def advice_for(note: str) -> str:
    """What the model would learn from rows with this note, and what to set. Empty for a note from elsewhere."""
    phrase, _, name = note.partition(": ")
    return _ADVICE.get(phrase, "").replace("NAME", name)
