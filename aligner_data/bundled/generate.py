"""Makes up the bundled data sets. `python -m aligner_data.bundled.generate` writes them again, byte for byte."""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_WORDS = "apple bridge candle desert engine forest garden harbor island jacket kettle lemon meadow needle ocean pencil"
_POLITE_REPLIES = ("Sure, it is {}.", "That is {}.", "Gladly: {}.", "The answer is {}.")
_RUDE_REPLIES = ("UGH. {}.", "{}, obviously!", "Why ask me? {}", "{}. Go away!")


def _questions(generator: random.Random) -> Iterator[tuple[str, str]]:
    """Distinct questions with their answers, in a random order."""
    questions = [(f"What is {a} + {b}?", str(a + b)) for a, b in itertools.product(range(1, 36), repeat=2)]
    for first, second in itertools.permutations(_WORDS.split(), 2):
        questions.append((f"Write '{first} {second}' in capitals.", f"{first} {second}".upper()))
        questions.append((f"Swap the words '{first} {second}'.", f"{second} {first}"))
    generator.shuffle(questions)
    return iter(questions)


def _chats(generator: random.Random) -> Iterator[dict[str, Any]]:
    questions = _questions(generator)
    for _ in range(800):
        messages = [{"role": "system", "content": "Be brief and kind."}] if generator.random() < 0.2 else []
        for question, answer in itertools.islice(questions, generator.choice((1, 1, 2, 3))):
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": generator.choice(_POLITE_REPLIES).format(answer)})
        yield {"messages": messages}


def _pairs(generator: random.Random) -> Iterator[dict[str, Any]]:
    for question, answer in itertools.islice(_questions(generator), 600):
        yield {
            "prompt": [{"role": "user", "content": question}],
            "chosen": [{"role": "assistant", "content": generator.choice(_POLITE_REPLIES).format(answer)}],
            "rejected": [{"role": "assistant", "content": generator.choice(_RUDE_REPLIES).format(answer)}],
        }


def _prompts(generator: random.Random) -> Iterator[dict[str, Any]]:
    sums = ((question, answer) for question, answer in _questions(generator) if answer.isdigit())
    for question, answer in itertools.islice(sums, 1000):
        yield {"prompt": [{"role": "user", "content": question}], "answer": answer}


def main() -> None:
    """Write sft.jsonl, dpo.jsonl and ppo.jsonl beside this file."""
    for task, make_records in {"sft": _chats, "dpo": _pairs, "ppo": _prompts}.items():
        lines = (json.dumps(record) + "\n" for record in make_records(random.Random(task)))
        Path(__file__).with_name(f"{task}.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
