"""What is learned of a processor by calling it."""

import pytest
import transformers

from aligner_data import ConfigError
from aligner_data.errors import BadRow
from aligner_data.images.processor import Processor
from tests.images import families
from tests.images.pictures import noise


@pytest.mark.parametrize("family", families.FAMILIES)
def test_stand_ins_give_the_tokens_of_real_images(family):
    real = families.processor(family)
    processor = Processor(real)
    for sizes in [((70, 50),), ((70, 50), (31, 200)), ((5, 400),)]:
        text = real.image_token * len(sizes)
        expected = real(text=[text], images=[[noise(*size) for size in sizes]])["input_ids"][0]
        assert processor.leading_ids + processor.ids_of("".join(processor.texts(sizes))) == list(expected)


def test_a_stand_in_is_processed_in_haste_only_if_that_gives_the_same_tokens(monkeypatch):
    real = families.processor("qwen2_5_vl")
    hasty = Processor(real)
    texts = hasty.texts(((70, 50),))
    monkeypatch.setattr("aligner_data.images.processor._HASTE", {"merge_size": 1})
    careful = Processor(real)
    assert careful.texts(((70, 50),)) == texts and hasty._shortcut and not careful._shortcut


def test_an_image_that_the_processor_refuses_is_a_bad_row():
    with pytest.raises(BadRow, match=r"4 x 2000 pixels.*aspect ratio"):
        Processor(families.processor("qwen2_5_vl")).texts(((4, 2000),))


@pytest.mark.parametrize("kwargs", [{"sise": 3}, {"truncation": True}, {"images_kwargs": {"sise": 3}}])
def test_an_argument_that_would_be_ignored_is_refused(kwargs):
    with pytest.raises(ConfigError, match=r"data.processor_kwargs.(sise.*Did you mean size|truncation)"):
        Processor(families.processor("idefics3"), kwargs)


def test_a_processor_that_gives_no_offsets_is_refused():
    own = families.tokenizer(["<image>"], eos="</s>")
    idefics2 = transformers.Idefics2Processor(transformers.Idefics2ImageProcessorPil(), own, image_seq_len=4)
    with pytest.raises(ConfigError, match="Idefics2Processor does not show which tokens stand for an image"):
        Processor(idefics2)
