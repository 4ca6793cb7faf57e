"""Documents that are split, tasks without targets, and the limits on a template's work."""

import numpy as np
import pytest

from aligner_data.encoding.lengths import TooLong
from aligner_data.encoding.rules import EncodingRules
from aligner_data.encoding.templates import budget
from aligner_data.encoding.templates.template import ChatTemplate
from aligner_data.encoding.tokenizers.model_files import ModelFacts
from aligner_data.errors import BadRow, ConfigError, Dropped
from aligner_data.reading.records.example import Plain, Tokens
from tests.encoding.helpers import TAGGED, chat, encode, encode_parts, refusal, targets_of, template, text_of

SCORED = EncodingRules(task="regression", has_targets=False)


@pytest.mark.parametrize("max_length", [2, 3, 7])
def test_each_target_of_a_split_document_is_trained_once_after_its_own_predecessor(max_length):
    random = np.random.default_rng(0)
    for length in (max_length, max_length + 1, 2 * max_length - 1, 2 * max_length, 40):
        ids, mask = np.arange(length), random.random(length) < 0.6
        parts = encode_parts(Tokens(ids, mask), max_length=max_length, overlong="split")
        pieces = [part.sides[0] for part in parts if not isinstance(part, Dropped)]
        assert len(parts) == -(-(length - 1) // (max_length - 1))
        assert all(len(piece) <= max_length and (np.diff(piece) == 1).all() for piece, _ in pieces)
        assert [token for piece, flags in pieces for token in piece[1:][flags[1:]]] == list(ids[1:][mask[1:]])


def test_a_split_text_ends_in_one_eos_and_says_what_splitting_added():
    parts = encode_parts(Plain("", "abcdefg"), max_length=4, overlong="split")
    assert [text_of(part) for part in parts] == ["abcd", "defg", "g<|im_end|>"]
    assert [(part.added_tokens, part.cut) for part in parts] == [(0, False), (1, False), (1, False)]


@pytest.mark.parametrize("side", [chat("a", "b"), Plain("prompt", "completion")])
def test_an_overlong_row_that_is_no_document_is_dropped_under_split(side):
    outcome = encode(side, max_length=4, overlong="split")
    assert (type(outcome), str(outcome)) == (TooLong, "too_long")


@pytest.mark.parametrize(
    ("max_length", "model_limit", "lengths"),
    [(9000, 9000, [8192, 1810]), (2**20, None, [8192, 1810]), (9000, 20000, [9000, 1002]), (6000, 6000, [6000, 4002])],
)
def test_with_overlong_unset_a_document_is_split_into_pieces_of_a_usable_size(max_length, model_limit, lengths):
    parts = encode_parts(Plain("", "a" * 10_000), max_length=max_length, model=ModelFacts(model_limit))
    assert [len(part.sides[0][0]) for part in parts] == lengths


def test_with_overlong_unset_ids_are_split_only_if_they_hold_no_prompt():
    document, answer = (Tokens(np.arange(10), np.arange(10) >= start) for start in (1, 5))
    assert len(encode_parts(document, max_length=4)) == 3
    assert encode(answer, max_length=4).fitting_length == 10


def test_with_overlong_unset_a_dropped_row_knows_the_limit_that_would_fit_it():
    assert encode(Plain("q" * 50_000, "a"), max_length=8).fitting_length == 50_002
    assert encode(Plain("q" * 100), task="ppo", max_length=50, max_new_tokens=20).fitting_length == 120


@pytest.mark.parametrize("settings", [{"task": "dpo"}, {"max_length": 1}])
def test_a_split_that_cannot_work_is_a_config_error(settings):
    with pytest.raises(ConfigError, match=r"data\.overlong=split"):
        encode(Plain("", "a"), overlong="split", **settings)


def test_the_length_rules_cover_every_sequence():
    sides = Plain("q", "a"), Plain("q", "long" * 5), Plain("q", "b")
    rules = EncodingRules(task="ranking", is_pair=True)
    assert str(encode(*sides, rules=rules, max_length=8)) == "too_long"
    cut = encode(*sides, rules=rules, max_length=8, overlong="truncate")
    assert [len(ids) for ids, _ in cut.sides] == [3, 8, 3]


def test_a_task_without_targets_takes_the_whole_conversation_however_it_ends():
    for side, text in [(chat("a"), "<user>a</s>"), (chat("a", ""), "<user>a</s><assistant></s>")]:
        assert text_of(encode(side, rules=SCORED, chat_template=template(TAGGED), match_inference=True)) == text
    assert text_of(encode(Plain("", "a"), rules=SCORED)) == "a<|im_end|>"
    assert "no tokens" in refusal(Plain("", ""), rules=SCORED)


@pytest.mark.parametrize(
    "code",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{% for i in range(99999) %}{% for j in range(99999) if j < 0 %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for i in range(9) recursive %}{{ loop(range(9)) if loop.depth < 30 }}{% endfor %}",
    ],
)
def test_a_template_that_loops_without_end_is_refused_whatever_bad_rows_says(code, monkeypatch):
    monkeypatch.setattr(budget, "MAX_STEPS", 2000)
    with pytest.raises(ConfigError, match="limit of 2,000 loop steps"):
        encode(chat("a", "b"), chat_template=template(TAGGED, before=code))


def test_a_template_whose_steps_are_slow_is_stopped_by_the_clock(monkeypatch):
    monkeypatch.setattr(budget, "MAX_SECONDS", 0.01)
    code = "{% for i in range(99999) %}{{ range(i, 999) | join | length }}{% endfor %}"
    with pytest.raises(ConfigError, match=r"limit of 0\.01 seconds"):
        encode(chat("a", "b"), chat_template=template(TAGGED, before=code))


def test_a_loop_that_breaks_pays_only_for_its_passes():
    searching = template("{% for i in range(99999) %}{% break %}{% endfor %}" + TAGGED)
    assert len(targets_of(encode(chat(*"ab" * 10), chat_template=searching))) == 10


@pytest.mark.slow
def test_a_conversation_that_is_too_long_for_its_template_is_a_bad_row():
    quadratic = template("{% for other in messages %}{% endfor %}" + TAGGED)
    outcome = encode(chat(*"ab" * 600), chat_template=quadratic, match_inference=False)
    assert isinstance(outcome, BadRow)
    assert "limit of 1,000,000 loop steps and macro calls on this conversation of 1,200 messages" in str(outcome)


def test_the_messages_that_are_rendered_grow_in_step_with_a_conversation(monkeypatch):
    render, rendered = ChatTemplate.render, []

    def counting(self, messages, *arguments, **settings):
        rendered.append(len(messages))
        return render(self, messages, *arguments, **settings)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    assert len(targets_of(encode(chat(*"ab" * 300), max_length=10**5, match_inference=False))) == 300
    assert 600 <= sum(rendered) < 40 * 600
