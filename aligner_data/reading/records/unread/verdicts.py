"""Decides from the votes of all a source's rows whether it has a column that cannot be left unread.

Votes are counts that add up, so a verdict does not depend on how the rows were divided or on which came first.
"""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from aligner_data.errors import FOR_SAVED_RUNS, setting, show
from aligner_data.reading.records.example import Chat, Plain, Side, Tokens
from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.rules import Findings, how_to_ignore
from aligner_data.reading.records.unread.choices import transform

CONTINUATION = "continuation"
_LABELS = {"false": "false", "rejected": "false", "0": "zero", "0.0": "zero"}
_LABELS |= dict.fromkeys(("true", "chosen", "1", "1.0"), "true")
_SCORES = re.compile(r"-?\d+\.\d+|\[(?=\D*\d)([-+\d\s.,e]|nan|none|null)+\]")
_PROBLEMS = {
    "passage": (
        "holds a text that the prompt lacks, so the model would learn to answer without it. To put it before the "
        "question, set {read}."
    ),
    "system": (
        "may be a system prompt, but the row is read without it. To read it, set {read}. If the row has another system "
        "prompt, join the two with data.transform."
    ),
    "reasoning": "may be the reply's reasoning, which would not be learned, or a judge's. To train on it, set {read}.",
    "choices": (
        "holds choices that the prompt lacks, so the model would learn to pick among them unseen. Write them into the "
        "prompt, labelled as the answers refer to them: set data.transform=my_data.with_choices, with this in "
        "my_data.py:\n{transform}"
    ),
    "media": (
        "holds images, audio or video that are not read, so the model would learn to answer without them. Images need "
        "a model's data.processor, data.task=sft, dpo or ppo, data.layout=huggingface, and a prompt beside the column "
        "images, image or that of data.columns.images. Drop rows with audio or video with data.transform."
    ),
    "speaker": (
        "names a speaker, so each row is one message and no document. Gather each conversation's rows into one row of "
        "messages first. A data.transform sees one row at a time, and can only keep the texts that stand alone."
    ),
    "mask": (
        "may say which tokens carry loss, and is not read, so the model may learn what it was meant to skip. With "
        'data.transform, turn it into a loss_mask beside ids, into "weight": 0 on messages, or into a prompt and a '
        "completion."
    ),
    "packing": (
        "says that a row packs several samples, which would attend to each other. Use the unpacked data, or return a "
        "record for each sample from data.transform."
    ),
    "scores": (
        "is a label that holds reward scores, and the model would learn to imitate every text, whatever its score. Set "
        "data.task=regression to learn the scores, or keep the good rows with data.transform."
    ),
}


def vote(found: Findings, kind: str, column: str, is_harmful: bool, detail: str = "") -> None:
    """Says for one row that fills the column whether it looks like the harmful kind."""
    found.votes["\n".join((kind, f"harmful {detail}" if is_harmful else "harmless", column))] = 1


def vote_on_label(found: Findings, column: str, label: Any, side: Side) -> None:
    """For a task that reads no label. The sums show whether each label has only one reply."""
    text = folded(label)
    value = _LABELS.get(text, "other")
    if value == "zero" and (isinstance(side, Tokens) or (isinstance(side, Plain) and not side.prompt)):
        value = "other"  # beside a document, 0 is a class or a score
    elif value == "other" and not isinstance(side, Tokens):
        vote(found, "scores", column, bool(_SCORES.fullmatch(text)))
    reply = side.messages[-1] if isinstance(side, Chat) else side.completion if isinstance(side, Plain) else side.ids
    code = zlib.crc32(str(reply).encode(errors="surrogatepass")) >> 12
    for power in range(3):
        found.votes[f"label\n{value} {power}\n{column}"] = code**power


def refusal(votes: Mapping[str, int], ignore: Collection[str]) -> str | None:
    """Why the rows that cast these votes cannot be trained on as they are read, if there is a reason."""
    tallies: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    # Rows with a column for each choice may fill different ones, and are judged together.
    lettered = {name for key in votes if key.startswith("choice\n") for name in key.split("\n", 2)[2].split("\t")}
    for key, count in votes.items():
        kind, verdict, column = key.split("\n", 2)
        tallies[("choices", "\t".join(sorted(lettered))) if kind == "choice" else (kind, column)][verdict] += count
    problems = {each: text for each, tally in tallies.items() if (text := _problem(*each, tally))}
    if not problems:
        return None
    columns = {key: None for _, column in problems for key in column.split("\t") if key}
    return f"{' '.join(problems.values())}{how_to_ignore(columns, ignore)} {FOR_SAVED_RUNS}"


def _problem(kind: str, column: str, tally: Counter[str]) -> str | None:
    if kind == "label":
        return _false_labels(column, tally)
    harmful = Counter({verdict: count for verdict, count in tally.items() if verdict != "harmless"})
    if harmful.total() <= tally["harmless"]:
        return None
    rows = f"In {harmful.total()} of {tally.total()} rows"
    if kind == CONTINUATION:
        return (
            f"{rows} the completion starts with white space, so the prompt may be a text to continue and no question. "
            "Set data.string_prompts=plain to continue it, or data.string_prompts=chat to make it a user turn."
        )
    detail, columns = harmful.most_common(1)[0][0].removeprefix("harmful "), column.split("\t")
    problem = _PROBLEMS[kind].format(transform=transform(columns, detail), read=setting(f"data.columns.{kind}", column))
    return f"{rows} the column {', '.join(map(show, columns))} {problem}"


def _false_labels(column: str, tally: Counter[str]) -> str | None:
    """One false label is enough, unless each label has one reply, repeated, and so is a class."""
    false = tally["false 0"] + (0 if tally["other 0"] else tally["zero 0"])
    sums = [[tally[f"{value} {power}"] for power in range(3)] for value in ("false", "zero", "true")]
    sums = [each for each in sums if each[0]]
    repeated = {total // rows for rows, total, squares in sums if rows > 1 and rows * squares == total**2}
    if not false or len(repeated) == len(sums):
        return None
    return (
        f"The column {show(column)} has a false label in {false} of its rows, which marks a reply as bad. The model "
        f"would learn to imitate it. Set data.task=kto to learn from both kinds, or "
        f"{setting('data.columns.label', column)} to keep only the good rows."
    )
