import math

import numpy
import pytest

from aligner_data.errors import BadRow, DataError, Dropped
from aligner_data.reading.records.source import Source
from tests.real_data import real_file
from tests.records.reading import assistant, example_of, examples, saved_as_csv, user

CHAT = [user("hi"), assistant("yo")]


@pytest.mark.parametrize(
    ("row", "label", "good", "bad"),
    [
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, "label", True, False),
        ({"messages": CHAT}, "Label", 1, 0.0),
        ({"instruction": "hi", "output": "yo"}, "kto_tag", "TRUE", "False"),
        ({"question": "hi", "response": "yo"}, "preference", "chosen", "rejected"),
    ],
)
def test_each_trainers_kto_row_gives_a_reply_and_its_label(tmp_path, row, label, good, bad):
    rows = [row | {label: value, "id": "x"} for value in (good, bad)]
    for source in (Source(name="train", records=rows), saved_as_csv(tmp_path / "a.csv", rows)):
        found = [(each.sides[0].messages, each.values, each.extras, each.notes) for each in examples(source, "kto")]
        assert found == [(CHAT, {"desirable": desirable}, {"id": "x"}, ()) for desirable in (True, False)]


def test_a_label_under_another_name_is_asked_for_and_then_read():
    row = {"messages": CHAT, "thumbs": {"up": True}}
    with pytest.raises(DataError, match=r"needs a label that is true or false.*data\.columns\.label=COLUMN"):
        example_of(row, "kto")
    assert example_of(row, "kto", columns={"label": "thumbs.up"}).values == {"desirable": True}


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"messages": CHAT, "label": 0.5}, "must be true or false"),
        ({"messages": CHAT, "label": None}, "must be true or false"),
        ({"messages": CHAT}, "has no label"),
        ({"messages": CHAT[:1], "label": True}, "no reply to judge"),
    ],
)
def test_a_row_with_no_usable_judgement_is_bad(row, problem):
    bad, good = examples(Source(name="train", records=[row, {"messages": CHAT, "label": True}]), "kto")
    assert (type(bad), good.values) == (BadRow, {"desirable": True})
    assert problem in str(bad)


def test_llama_factorys_kto_file_loads_as_it_is():
    found = examples(Source(name="train", path=str(real_file("lf_kto_en_demo.json"))), "kto")
    assert (len(found), sum(example.values["desirable"] for example in found)) == (300, 150)


@pytest.mark.parametrize(
    ("label", "scores"),
    [
        (3, [3]),
        ("0.5", [0.5]),
        ([0.0, 1, -100], [0, 1, math.nan]),
        ("[null, 2, NaN]", [math.nan, 2, math.nan]),
        (numpy.array([1.5, numpy.nan], "float32"), [1.5, math.nan]),
    ],
)
@pytest.mark.parametrize("row", [{"text": "t"}, {"messages": CHAT}, {"input_ids": [1, 2]}])
def test_scores_are_a_list_with_nan_for_each_missing_one(row, label, scores):
    example = example_of(row | {"label": label}, "regression")
    assert example.values["scores"] == pytest.approx(scores, nan_ok=True)
    assert (example.extras, example.notes) == ({}, ())


@pytest.mark.parametrize("label", [None, "", "good", True, [], [[1]], ["1"], {"a": 1}, math.inf, 1e39, 10**400])
def test_a_label_that_is_no_score_is_a_bad_row(label):
    with pytest.raises(BadRow, match="must be a number"):
        example_of({"text": "t", "label": label}, "regression")


def test_a_row_whose_scores_are_all_missing_has_nothing_to_learn():
    with pytest.raises(Dropped, match="nothing_to_learn"):
        example_of({"text": "t", "label": [-100, None]}, "regression")
