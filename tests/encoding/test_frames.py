"""Frames against the slow path, which is their oracle."""

import copy
import random
from collections import Counter
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest

from aligner_data.encoding.encoder import Encoder, FastMismatch
from aligner_data.encoding.masks.conversation import MaskSettings
from aligner_data.encoding.masks.rendering import Renderers
from aligner_data.encoding.masks.targets import Targets
from aligner_data.encoding.rules import EncodingRules
from aligner_data.encoding.shortcuts import frames
from aligner_data.encoding.shortcuts.tracing import TracedTemplate
from aligner_data.encoding.templates.template import ChatTemplate, TemplateChoice
from aligner_data.encoding.tokenizers.vocabulary import Vocabulary
from aligner_data.errors import BadRow, Dropped
from aligner_data.reading.records.example import Chat, Example
from tests.encoding.helpers import assistant, chat, comparable, shared_tokenizer, system, user

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted({path.read_text(encoding="utf-8"): path.stem for path in FOLDER.glob("*.jinja")}.values())
# A `_training` variant differs from its original only by its markers, so a few of them will do.
TEMPLATES = [name for number, name in enumerate(TEMPLATES) if not name.endswith("_training") or not number % 5]
SFT = EncodingRules(task="sft", can_split=True)
PROMPT = EncodingRules(task="ppo", prompt_only=True, has_targets=False)
# What templates trim, split at, escape or branch on.
ODD = [
    *["<think>", "</think>", "<tool_response>", "</tool_response>", "<tool_call>", "<|im_end|>", "</s>", "<|channel|>"],
    *["/no_think", "/think", "<image>", "<|channel>", "<channel|>", "[INST]", "assistant", "think", "zqxj7wc0n0w7jxqz"],
    *[
        '"',
        "'",
        "\\",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        " ",
        "<",
        ">",
        "&",
        "{",
        "}",
        "{}",
        "%s",
        "#",
        "é",
        "日本",
        "zqm000mqz",
    ],
]
WORDS = ["Paris", "is", "4", "warm,", "why?", "The", "x_1", "true"]


class Writer:
    """Draws the contents of conversations. `oddness` is the chance that a string holds something odd."""

    def __init__(self, seed, oddness):
        self.draw, self.oddness = random.Random(seed), oddness

    def text(self):
        pieces = [" ".join(self.draw.choices(WORDS, k=self.draw.randint(1, 3)))]
        if self.draw.random() < self.oddness:
            pieces = self.draw.sample([*pieces, *self.draw.choices(ODD, k=2), "."], self.draw.randint(1, 4))
        return "".join(pieces)

    def tool(self, name):
        city = {"type": "string", "description": self.text() if self.draw.random() < 0.3 else "Where."}
        parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
        return {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": parameters}}

    def call(self, name, identity):
        value = self.text() if self.draw.random() < 0.8 else self.draw.choice([1, 1.0, True, None, [self.text()]])
        return {"type": "function", "id": identity, "function": {"name": name, "arguments": {"city": value}}}

    def plain(self):
        return chat(*(self.text() for _ in range(4)))

    def spaced(self):
        return chat(system(self.text()), user(f" {self.text()}\n"), assistant(f"\n{self.text()} "))

    def reasoning(self):
        replies = [assistant(self.text(), reasoning_content=self.text()) for _ in range(2)]
        return chat(self.text(), replies[0], self.text(), replies[1])

    def inline(self):
        replies = [f"<think>\n{self.text()}\n</think>\n\n{self.text()}" for _ in range(2)]
        return chat(self.text(), replies[0], self.text(), replies[1])

    def tools(self):
        name = self.draw.choice(["weather", "weather", "weather", "get.time", "python"])
        identity = self.draw.choice(["abcdefghi", "abcdefghi", "123456789", "call_1"])
        result = {"role": "tool", "content": self.text(), "name": name, "tool_call_id": identity}
        reply = assistant("", tool_calls=[self.call(name, identity)])
        return chat(self.text(), reply, result, self.text(), tools=[self.tool(name)])


SHAPES = [Writer.plain, Writer.spaced, Writer.reasoning, Writer.inline, Writer.tools]


class Paths:
    """The slow path, and frames that are learned at the first sighting and never checked against it."""

    def __init__(self, template, rules=SFT, train_on="assistant", match_inference=False):
        tokenizer = shared_tokenizer("builtin")
        choice = TemplateChoice(tokenizer, template, {"bos_token": "<s>", "eos_token": "</s>"})
        keys = {"train_on": train_on, "match_inference": match_inference, "ignore": frozenset(["reasoning"])}
        vocabulary, settings = Vocabulary(tokenizer), MaskSettings(rules=rules, **keys)
        self.renderers, traced = (
            Renderers(choice, vocabulary, settings, kind) for kind in (ChatTemplate, TracedTemplate)
        )
        self.targets = Targets(self.renderers, vocabulary, settings)
        self.frames = frames.Frames(None, traced.passages)

    def slow(self, side):
        return self.targets.of_chats([side], self.renderers.passages)

    def compare(self, side):
        """Whether the chat was filled into a frame, in which case the result must be the slow path's."""
        before = copy.deepcopy(side)
        try:
            passages = self.targets.of_chats([side], partial(self.frames.passages, otherwise=self._fall_back))
        except (LookupError, BadRow, Dropped):
            return False
        assert passages == self.slow(side), side
        assert side == before
        return True

    def _fall_back(self, conversation):
        raise LookupError


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(frames, "_SIGHTINGS_TO_LEARN", 0)
    monkeypatch.setattr(frames, "_CHECKED_EVERY", 10**9)
    monkeypatch.setattr(frames._Frame, "is_checked", True)


def is_refused(paths, conversation):
    try:
        paths.slow(conversation)
    except (BadRow, Dropped):
        return True
    return False


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked")
def test_frames_give_what_the_slow_path_gives_on_trls_templates():
    framed, accepted = Counter(), Counter()
    for seed, name in enumerate(TEMPLATES):
        settings = [{}, {"match_inference": True}, {}, {"rules": PROMPT}, {"match_inference": True}][seed % 5]
        paths = Paths((FOLDER / f"{name}.jinja").read_text(encoding="utf-8"), **settings)
        for shape in SHAPES:
            ordinary, odd = Writer(seed, 0), Writer(seed, 0.15)
            if not is_refused(paths, shape(ordinary)):
                accepted[shape.__name__] += 1
                framed[shape.__name__] += any(paths.compare(shape(ordinary)) for _ in range(4))
                for _ in range(5):
                    paths.compare(shape(odd))
    assert accepted["plain"] > 80
    assert {shape: framed[shape] / count for shape, count in accepted.items() if framed[shape] < 0.8 * count} == {}


def wrapped(expression):
    return (
        "{% for m in messages %}{% set c = m.content %}<|im_start|>{{ m.role }}\n" + expression + "<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


# Each prints its content as it is for a marker, and something else for some real contents.
HIDDEN_BRANCHES = [
    "{{ '!' if c.startswith('#') }}{{ c }}",
    "{{ '!' if 'is' in c }}{{ c }}",
    "{{ '!' if 'Paris' in c }}{{ c }}",
    "{{ '!' if '>Paris' in '>' + c }}{{ c }}",
    "{{ '!' if c | length < 4 }}{{ c }}",
    "{% set n = c | length %}{{ '!' if n < 4 }}{{ c }}",
    "{{ '!' if 'A' < c < 'Z' }}{{ c }}",
    "{{ '!' if c[0] == 'T' }}{{ c }}",
    "{{ '!' if c[:2] == 'is' }}{{ c }}",
    "{{ '!' if c | first == '4' }}{{ c }}",
    "{{ '!' if c.0 == '4' }}{{ c }}",
    "{{ '!' if c is not lower }}{{ c }}",
    "{{ '!' if c is in(['is', '4']) }}{{ c }}",
    "{{ '!' if c in {'is': 1, '4': 2} }}{{ c }}",
    "{{ {'is': '!', '4': '?'}[c] }}{{ c }}",
    "{{ {'is': '!', '4': '?'}.get(c, '') }}{{ c }}",
    "{{ {c: '!'}['is'] }}{{ c }}",
    "{{ '!' if ['is', '4'].count(c) }}{{ c }}",
    "{{ '!' if messages | selectattr('content', 'equalto', 'is') | list }}{{ c }}",
    "{{ '!' if messages | map(attribute='content') | unique | list | length < messages | length }}{{ c }}",
    "{{ '!' if messages | map(attribute='content.0') | select('eq', '4') | list }}{{ c }}",
    "{{ '!' if not loop.changed(c) }}{{ c }}",
    "{{ '!' if not loop.first and c == loop.previtem.content }}{{ c }}",
    "{% for letter in c %}{{ '!' if letter == '?' }}{% endfor %}{{ c }}",
    "{% macro f() %}{{ '!' if varargs | length < 3 }}{% endmacro %}{{ f(*c) }}{{ c }}",
    "{{ '!' if c | int }}{{ c }}",
    "{{ '!' if c | wordcount > 1 }}{{ c }}",
    "{{ c | lower }}",
    "{{ c | e }}",
    "{{ c | tojson }}",
    "{{ c | indent }}",
    "{{ c | replace(' ', '_') }}",
    "{{ c.replace('Paris', 'Rome') }}",
    "{{ c.split(' ')[-1] }}",
    "{{ c.strip('?') }}",
    "{{ c.format() }}",
    "{{ '{!r}'.format(c) }}",
    "{{ '%r' % c }}",
    "{{ [c] }}",
    "{{ '' ~ [c] }}",
    "{{ [[c]] | join }}",
    "{{ '' | safe + c }}",
    "{{ ('' | safe).join([c]) }}",
    "{% filter lower %}{{ c }}{% endfilter %}",
    "{% autoescape true %}{{ c }}{% endautoescape %}",
]


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("expression", HIDDEN_BRANCHES)
def test_a_branch_that_a_marker_does_not_take_is_still_followed(expression):
    paths, writer = Paths(wrapped(expression), rules=PROMPT), Writer(0, 0.3)
    marker_like = Chat([user("abcdefghi"), user("jklmnopqr")])
    for conversation in [marker_like, *(Chat([user(writer.text()), user(writer.text())]) for _ in range(40))]:
        paths.compare(conversation)
    for text in ["is", "4", "Paris", "The", "#1", "why?", "a\nb", "it's <b>", "{{}}"]:
        paths.compare(Chat([user(text), user(text)]))


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    "expression",
    [
        "{{ tools | tojson }}",
        "{{ tools | tojson(indent=2) }}",
        "{{ tools[0].function | tojson(sort_keys=true, ensure_ascii=true) }}",
        "{{ tools[0].function.name }}"
        "{{ '!' if tools[0].function.parameters.properties.city.description | length < 7 }}",
        "{{ tools }}",
    ],
)
def test_a_list_of_tools_is_filled_in_however_the_template_prints_it(expression):
    paths = Paths("{% if tools %}" + expression + "{% endif %}" + wrapped("{{ c }}"))
    writer = Writer(1, 0.3)
    conversations = [chat("Hi", "Yo", tools=[writer.tool("weather")]) for _ in range(20)]
    assert sum(map(paths.compare, conversations)) >= 15


@pytest.mark.usefixtures("unchecked")
def test_loss_flags_and_a_rows_own_variables_are_part_of_the_shape():
    paths = Paths(wrapped("{{ mood | tojson if mood is defined }}{{ c }}"), train_on="all")
    flags = [{}, {"untrained": frozenset({1}), "weightless": frozenset({1})}]
    flags += [{"template_kwargs": {"mood": mood}} for mood in (1, 1.0, True, "1")]
    assert all(paths.compare(chat("a", "b", "c", "d", **each)) for each in flags * 2)
    assert not paths.compare(chat("a", "bcd", untrained_ranges={1: [(0, 1)]}))


def test_a_frame_that_goes_wrong_after_its_first_check_stops_the_source(monkeypatch):
    encoder = Encoder(rules=SFT, tokenizer=shared_tokenizer("builtin"))
    examples = [Example((chat(f"q{number}", "a"),)) for number in range(1100)]
    encoder.encode_parts(examples[:20])
    fill = frames._Frame.fill
    monkeypatch.setattr(frames._Frame, "fill", lambda self, slots, objects: fill(self, slots[::-1], objects))
    with pytest.raises(FastMismatch, match="frame"):
        encoder.encode_parts(examples)


def test_a_frame_that_fails_its_first_check_is_never_used(monkeypatch):
    fill = frames._Frame.fill
    monkeypatch.setattr(frames._Frame, "fill", lambda self, slots, objects: fill(self, slots[::-1], objects))
    tokenizer = shared_tokenizer("builtin")
    results = Encoder(rules=SFT, tokenizer=tokenizer).encode_parts([Example((chat("ask", "say"),))] * 20)
    expected = "<|im_start|>user\nask<|im_end|>\n<|im_start|>assistant\nsay<|im_end|>\n"
    assert {tokenizer.decode(parts[0].sides[0][0]) for parts in results} == {expected}


@pytest.mark.parametrize("text", [None, (FOLDER / "qwen3.jinja").read_text(encoding="utf-8")], ids=["chatml", "qwen3"])
def test_a_chat_goes_straight_to_its_frame_only_if_no_rule_finds_anything_in_it(text):
    replies = ["Yes.", "Yes.<|im_end|>", " ", "a <|im_start|>", "<think>Hm.</think>Yes.", "<think>Hm.", "Yes.\n"]
    sides = [chat("a", "b", "c", "d")] * 8 + [chat("a", reply, "c", "d") for reply in replies]
    sides += [chat(*"abcd", **{key: frozenset({1})}) for key in ("untrained", "weightless")]
    sides += [chat(*"abcd", asks_loss_on_prompt=True), chat(*"abcd", untrained_ranges={1: [(0, 1)]})]
    settings = {"rules": SFT, "tokenizer": shared_tokenizer("builtin"), "chat_template": text}
    fast, slow = (Encoder(fast=fast, **settings).encode_parts([Example((s,)) for s in sides]) for fast in (True, False))
    assert comparable(fast) == comparable(slow)
