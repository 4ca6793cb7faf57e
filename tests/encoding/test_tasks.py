import numpy as np
import pytest

from aligner_data.encoding.encoder import Overlong
from aligner_data.errors import BadRow, ConfigError, Dropped
from aligner_data.reading.records.example import Plain, Tokens
from tests.encoding.helpers import chat, encode, shared_tokenizer, small_tokenizer, targets_of, text_of
from tests.real_data import SMOLLM

END = "<|im_end|>"


def reason(outcome):
    assert isinstance(outcome, Dropped)
    return str(outcome)


def pair(prompt, chosen, rejected):
    return [chat(*prompt, *reply, untrained=frozenset(range(len(prompt)))) for reply in (chosen, rejected)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("side", "train_on", "text", "targets"),
    [
        (Plain("q", "a"), "assistant", f"qa{END}", [f"a{END}"]),
        (Plain("q", "a"), "all", f"qa{END}", [f"qa{END}"]),
        (Plain("", "a document"), "assistant", f"a document{END}", [f"a document{END}"]),
        (Plain("q", f"a{END}"), "assistant", f"qa{END}", [f"a{END}"]),
        (Plain("q", f"a{END}\n"), "assistant", f"qa{END}\n", [f"a{END}"]),
        (Plain(f"q{END}", ""), "assistant", f"q{END}{END}", [END]),
    ],
)
def test_a_completion_ends_in_one_eos_that_carries_loss(side, train_on, text, targets):
    encoded = encode(side, train_on=train_on)
    assert (text_of(encoded), targets_of(encoded)) == (text, targets)


@pytest.mark.parametrize(("adds_bos", "prompt", "start"), [(True, "q", "<s>"), (True, "<s>q", "<s>"), (False, "q", "")])
def test_plain_text_follows_the_tokenizer_for_bos_and_never_has_two(adds_bos, prompt, start):
    tokenizer = small_tokenizer(adds_bos=adds_bos)
    encoded = encode(Plain(prompt, "a"), tokenizer=tokenizer)
    assert (text_of(encoded, tokenizer), targets_of(encoded, tokenizer)) == (f"{start}qa</s>", ["a</s>"])


def test_a_token_that_straddles_prompt_and_completion_carries_loss():
    tokenizer = small_tokenizer("sunset")
    ids, mask = encode(Plain("sun", "set"), tokenizer=tokenizer).sides[0]
    assert (tokenizer.convert_ids_to_tokens(ids), mask.tolist()) == (["sunset", "</s>"], [True, True])


def test_a_tokenizer_without_eos_is_refused_where_a_text_must_end():
    tokenizer = small_tokenizer(eos_token=None)
    with pytest.raises(ConfigError, match=r"tokenizer_kwargs\.eos_token"):
        encode(Plain("q", "a"), tokenizer=tokenizer)
    for settings in ({"task": "regression"}, {"task": "ppo"}, {"rules_version": 1}):
        assert text_of(encode(Plain("q", "a"), tokenizer=tokenizer, **settings), tokenizer) == "qa"


def test_an_empty_document_has_nothing_to_learn_even_with_bos():
    assert reason(encode(Plain("", ""), tokenizer=small_tokenizer(adds_bos=True))) == "nothing_to_learn"


def test_ready_made_ids_pass_through_with_their_mask():
    ids, mask = encode(Tokens(np.array([1, 2, 258], dtype=np.uint16), np.array([False, False, True]))).sides[0]
    assert (ids.tolist(), ids.dtype, mask.tolist()) == ([1, 2, 258], "int32", [False, False, True])
    assert encode(Tokens(np.array([1, 2]))).sides[0][1].all()
    assert reason(encode(Tokens(np.array([1, 2]), np.array([True, False])))) == "nothing_to_learn"


@pytest.mark.parametrize("wrong", [-1, 259, 2**32 + 1])
def test_an_id_outside_the_vocabulary_is_a_bad_row(wrong):
    outcome = encode(Tokens(np.array([1, wrong])))
    assert isinstance(outcome, BadRow)
    assert f"{wrong} is outside the vocabulary, 0 to 258" in str(outcome)


def test_lengths_7_and_8_are_kept_under_a_limit_of_8_and_9_is_dropped():
    seven, eight, nine = (encode(Plain("q", "a" * (length - 2)), max_length=8) for length in (7, 8, 9))
    assert [(len(kept.sides[0][0]), kept.cut) for kept in (seven, eight)] == [(7, False), (8, False)]
    assert reason(nine) == "too_long"


def test_truncation_cuts_the_end_and_drops_a_row_with_no_target_left():
    encoded = encode(Plain("qq", "a" * 10), max_length=8, overlong="truncate")
    assert (text_of(encoded), encoded.cut) == ("qqaaaaaa", True)
    assert reason(encode(Plain("q" * 10, "aa"), max_length=8, overlong="truncate")) == "nothing_to_learn"


def test_an_overlong_error_gives_the_length_the_limit_and_the_fix():
    outcome = encode(Plain("q", "a" * 10), max_length=8, overlong="error")
    assert isinstance(outcome, Overlong)
    assert all(words in str(outcome) for words in ("12 tokens", "max_length=8", "truncate"))


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_a_pair_has_loss_only_on_the_replies_after_its_prompt(train_on):
    encoded = encode(*pair("abc", ["ok"], ["okay", "e", "f"]), task="dpo", train_on=train_on)
    assert [targets_of(encoded, side=side) for side in (0, 1)] == [[f"ok{END}"], [f"okay{END}", f"f{END}"]]


def test_a_truncated_pair_keeps_one_prompt_and_both_sides():
    encoded = encode(Plain("pp", "c"), Plain("pp", "r" * 13), task="dpo", max_length=8, overlong="truncate")
    assert [text_of(encoded, side=side) for side in (0, 1)] == [f"ppc{END}", "pprrrrrr"]
    assert encoded.cut


def test_a_pair_is_dropped_if_either_side_is_too_long_or_its_prompt_leaves_no_room():
    assert reason(encode(Plain("p", "c"), Plain("p", "r" * 9), task="dpo", max_length=8)) == "too_long"
    crowded = Plain("p" * 7, "c"), Plain("p" * 7, "r")
    assert encode(*crowded, task="dpo", max_length=8, overlong="truncate").cut
    assert isinstance(encode(*crowded, task="dpo", max_length=7, overlong="truncate"), Dropped)


def test_sides_that_are_identical_or_become_so_are_dropped():
    assert reason(encode(*pair("a", "b", "b"), task="dpo")) == "identical_sides"
    late = Plain("p", "same" * 3 + "c"), Plain("p", "same" * 3 + "r")
    assert reason(encode(*late, task="dpo", max_length=8, overlong="truncate")) == "identical_sides"


def test_a_token_that_straddles_on_one_side_moves_the_start_of_loss_on_both():
    tokenizer = small_tokenizer("sunset")
    encoded = encode(Plain("a sun", "set"), Plain("a sun", "day"), task="dpo", tokenizer=tokenizer)
    assert [targets_of(encoded, tokenizer, side) for side in (0, 1)] == [["sunset</s>"], ["sunday</s>"]]
    assert [ids[~mask].tolist() for ids, mask in encoded.sides] == [tokenizer.encode("a ")] * 2


def test_a_prompt_that_renders_differently_for_the_two_sides_is_refused():
    counting = (
        "{{ messages | length }}{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt }}"
    )
    outcome = encode(*pair("a", "b", "cde"), task="dpo", chat_template=counting, match_inference=False)
    assert isinstance(outcome, BadRow)
    assert "renders the prompt differently" in str(outcome)


def test_a_prompt_ends_in_the_generation_prompt_and_has_no_target():
    encoded = encode(chat(*"abc"), task="ppo", train_on="all")
    assert text_of(encoded).endswith(f"c{END}\n<|im_start|>assistant\n")
    assert not encoded.sides[0][1].any()
    assert text_of(encode(Plain("1 + 1 ="), task="ppo")) == "1 + 1 ="
    assert not encode(Tokens(np.array([1, 2])), task="ppo").sides[0][1].any()


def test_a_prompt_leaves_room_for_new_tokens_and_keeps_its_end_when_cut():
    limits = {"task": "ppo", "max_length": 8, "max_new_tokens": 5}
    assert not encode(Plain("abc"), **limits).cut
    assert reason(encode(Plain("abcd"), **limits)) == "too_long"
    assert text_of(encode(Plain("abcd"), overlong="truncate", **limits)) == "bcd"
    assert "max_new_tokens=5 leaves 3" in str(encode(Plain("abcd"), overlong="error", **limits))
    with pytest.raises(ConfigError, match="leaves no room"):
        encode(Plain("a"), task="ppo", max_length=8, max_new_tokens=8)


def test_an_empty_prompt_is_a_bad_row():
    assert isinstance(encode(Plain(""), task="ppo"), BadRow)


@pytest.mark.download
@pytest.mark.slow
def test_a_byte_that_the_vocabulary_drops_never_moves_a_mask():
    tokenizer = shared_tokenizer(SMOLLM)
    for prompt in ("a \x04\x04\x04", "a\x04?", "a \U00040000"):
        assert "has no token for" in str(encode(Plain(prompt, "!!!"), tokenizer=tokenizer))
    assert targets_of(encode(Plain("\x04\x04! a", " b"), tokenizer=tokenizer), tokenizer) == [f" b{END}"]
    side = chat("q\x04\x04", "\x04\x04hi\x04", f"{END}\x04", "b")
    assert targets_of(encode(side, tokenizer=tokenizer), tokenizer) == [f"hi{END}", f"b{END}"]


def test_ids_that_a_trainer_prepared_are_kept_even_if_they_teach_nothing():
    side = Tokens(np.array([1, 2, 3]), np.array([False, False, True]), verbatim=True)
    assert [mask.tolist() for _, mask in encode(side, side, task="dpo", max_length=2, overlong="truncate").sides] == [
        [False, False]
    ] * 2
