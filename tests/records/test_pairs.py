import pytest

from aligner_data.errors import BadRow, DataError
from aligner_data.reading.records.example import Chat, Example, Plain
from aligner_data.reading.records.source import Source
from tests.records.reading import assistant, example_of, examples, side_of, system, user

PROMPT = [user("hi")]
OK, OKAY = [*PROMPT, assistant("ok")], [*PROMPT, assistant("okay")]
SIDES = (Chat(OK, untrained=frozenset({0})), Chat(OKAY, untrained=frozenset({0})))
TRANSCRIPT = "\n\nHuman: hi\n\nAssistant:"


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": OK, "rejected": OKAY},
        {"prompt": PROMPT, "chosen": OK[1:], "rejected": OKAY[1:]},
        {"prompt": PROMPT, "chosen": OK, "rejected": OKAY},
        {"prompt": PROMPT, "chosen_response": "ok", "rejected_response": "okay"},
        {"prompt": "hi", "chosen": OK[1], "rejected": OKAY[1]},
        {"prompt": "hi", "chosen": OK, "rejected": OKAY, "messages": OK},
        {"messages": OK, "chosen": OK, "rejected": OKAY},
        {
            "conversations": [{"from": "human", "value": "hi"}],
            "chosen": {"from": "gpt", "value": "ok"},
            "rejected": "okay",
        },
        {"question": "hi", "chosen": "ok", "rejected": "okay", "system": ""},
        {"instruction": "hi", "input": "", "chosen": "ok", "rejected": "okay"},
        {"chosen": f"{TRANSCRIPT} ok", "rejected": f"{TRANSCRIPT} okay"},
        {"chosen": "Human: hi\nAssistant: ok", "rejected": "Human: hi\nAssistant: okay"},
        {"prompt": TRANSCRIPT, "chosen": f"{TRANSCRIPT} ok", "rejected": f"{TRANSCRIPT} okay"},
    ],
)
def test_every_form_of_a_pair_is_split_between_messages(row):
    assert example_of({**row, "margin": 0.5}, "dpo") == Example(SIDES, {"margin": 0.5})


def test_nemo_aligners_templated_pair_stays_plain():
    row = {"prompt": "<extra_id_1>User\n", "chosen_response": "a", "rejected_response": "b", "chosen_reward": 2}
    sides = (Plain("<extra_id_1>User\n", "a"), Plain("<extra_id_1>User\n", "b"))
    assert example_of(row, "dpo") == Example(sides, {"chosen_reward": 2})


def test_replies_that_both_sides_share_belong_to_the_prompt():
    start = f"{TRANSCRIPT} one\nHuman: quoted\n\nHuman: more\n\nAssistant:"
    chosen, rejected = example_of({"system": "s", "chosen": f"{start} a", "rejected": f"{start} b"}, "dpo").sides
    assert chosen.messages == [system("s"), user("hi"), assistant("one\nHuman: quoted"), user("more"), assistant("a")]
    assert chosen.untrained == rejected.untrained == {0, 1, 2, 3}


def test_a_side_that_goes_on_after_the_other_ends_leaves_each_a_reply():
    chosen, rejected = example_of({"chosen": OK, "rejected": [*OK, user("more"), assistant("no")]}, "dpo").sides
    assert chosen.untrained == rejected.untrained == {0}


def test_identical_sides_stay_a_pair_for_the_encoder_to_count():
    assert example_of({"chosen": OK, "rejected": OK}, "dpo").sides == (SIDES[0], SIDES[0])


def test_plain_transcripts_are_split_at_the_last_shared_reply():
    row = {"chosen": f"{TRANSCRIPT} it is ok", "rejected": f"{TRANSCRIPT} it is okay"}
    example = example_of(row, "dpo", string_prompts="plain")
    assert example == Example((Plain(TRANSCRIPT, " it is ok"), Plain(TRANSCRIPT, " it is okay")))


def test_other_strings_are_split_between_words_and_noted():
    example = example_of({"chosen": "It is ok", "rejected": "It is okay"}, "dpo")
    assert example.sides == (Plain("It is", " ok"), Plain("It is", " okay"))
    assert "no prompt column" in example.notes[0]


def test_a_first_row_without_a_prompt_does_not_hide_the_prompts_of_the_others():
    rows = [{"chosen": "a", "rejected": "b"}, {"prompt": "p", "chosen": "so a", "rejected": "so b"}]
    bad, good = examples(Source(name="train", records=rows), "dpo")
    assert isinstance(bad, BadRow)
    assert good.sides == (Plain("p", "so a"), Plain("p", "so b"))


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"chosen": OK, "rejected": [user("bye"), assistant("ok")]}, "two different prompts"),
        ({"chosen": OK, "rejected": [system("s"), *OKAY]}, "two different prompts"),
        ({"chosen": [*OK, *OK], "rejected": [*OK, user("bye"), assistant("ok")]}, "differ at message 3"),
        ({"prompt": "bye", "chosen": OK, "rejected": OKAY}, "two different prompts"),
        ({"chosen": f"{TRANSCRIPT} a", "rejected": "\n\nHuman: ho\n\nAssistant: b"}, "two different prompts"),
        ({"chosen": OK}, 'no "rejected"'),
        ({"chosen": OK, "rejected": None}, '"rejected" is null'),
        ({"chosen": OK, "rejected": []}, "rejected side has no message"),
        ({"chosen": PROMPT, "rejected": OK}, "chosen side is missing its reply"),
        ({"prompt": "a", "chosen": "b", "rejected": " "}, "rejected side is empty"),
        ({"prompt": "a", "chosen": "b", "rejected": assistant("")}, "rejected side is empty"),
        ({"chosen": [*PROMPT, assistant(" ")], "rejected": OK}, "chosen side is empty"),
        ({"q": "a", "chosen": "yes", "rejected": "no"}, r"data\.columns\.prompt"),
        ({"chosen": OK[1:], "rejected": OKAY[1:]}, "no prompt"),
        ({"prompt": "a", "messages": PROMPT, "chosen": "b", "rejected": "c"}, "both a prompt and messages"),
    ],
)
def test_a_missing_side_or_two_prompts_is_a_bad_row(row, problem):
    _, bad = examples(Source(name="train", records=[{"chosen": OK, "rejected": OKAY}, row]), "dpo")
    with pytest.raises(BadRow, match=problem):
        raise bad


def test_plain_transcripts_of_two_different_prompts_are_a_bad_row():
    row = {"chosen": "Human: say a\n\nAssistant: a", "rejected": "Human: say b\n\nAssistant: b"}
    with pytest.raises(BadRow, match="two different prompts"):
        example_of(row, "dpo", string_prompts="plain")


def test_sft_takes_the_chosen_side_only_when_told_to():
    row = {"chosen": OK, "rejected": OKAY}
    with pytest.raises(DataError, match=r"data\.task=dpo, or data\.schema=preference"):
        side_of(row)
    assert example_of(row, schema="preference") == Example(SIDES[:1], {"rejected": OKAY})
