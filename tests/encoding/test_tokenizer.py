import json

import pytest

from aligner_data.encoding.encoder import Encoder
from aligner_data.encoding.tokenizers.loading import chatml_template, load_tokenizer
from aligner_data.errors import ConfigError
from aligner_data.records.example import Plain
from aligner_data.tasks import TASKS
from tests.encoding.helpers import encode, shared_tokenizer, small_tokenizer, text_of


def encoder(tokenizer="builtin", **settings):
    return Encoder(rules=TASKS["sft"].encoding, tokenizer=load_tokenizer(tokenizer), **settings)


def test_the_builtin_tokenizer_gives_each_byte_its_value_and_decodes_exactly():
    tokenizer = shared_tokenizer("builtin")
    text = "".join(map(chr, range(700))) + " do n't . 日本 \U0001f600  "
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert (tokenizer.pad_token_id, tokenizer.eos_token_id, len(tokenizer)) == (256, 258, 259)


def test_a_tokenizer_that_cannot_be_loaded_is_a_config_error(tmp_path):
    with pytest.raises(ConfigError, match="no such folder"):
        load_tokenizer(str(tmp_path / "absent"))
    with pytest.raises(ConfigError, match="save_pretrained"):
        load_tokenizer(str(tmp_path))


def test_a_model_folder_without_tokenizer_files_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    with pytest.raises(ConfigError, match="cannot be loaded"):
        load_tokenizer(str(tmp_path))


def test_an_object_without_offsets_is_refused():
    with pytest.raises(ConfigError, match=r"tokenizer\.json"):
        encoder(object())


def test_a_users_truncation_and_padding_are_neither_used_nor_changed():
    tokenizer = small_tokenizer()
    digest = encoder(tokenizer).tokenizer_digest
    tokenizer.backend_tokenizer.enable_truncation(3)
    tokenizer.backend_tokenizer.enable_padding(length=50)
    before = tokenizer.backend_tokenizer.to_str()
    assert load_tokenizer(tokenizer) is tokenizer
    assert text_of(encode(Plain("abc", "def"), tokenizer=tokenizer), tokenizer) == "abcdef</s>"
    assert encoder(tokenizer).tokenizer_digest == digest
    assert tokenizer.backend_tokenizer.to_str() == before


def test_digests_follow_content_and_not_the_folder(tmp_path):
    original = encoder()
    for folder in ("a", "b"):
        shared_tokenizer("builtin").save_pretrained(tmp_path / folder)
        saved = encoder(str(tmp_path / folder))
        assert (saved.tokenizer_digest, saved.template_digest) == (original.tokenizer_digest, original.template_digest)
    (tmp_path / "copy.jinja").write_text(chatml_template())
    for template in (str(tmp_path / "copy.jinja"), "chatml", chatml_template()):
        assert encoder(chat_template=template).template_digest == original.template_digest


def test_whatever_changes_ids_changes_the_tokenizer_digest():
    extended = small_tokenizer()
    extended.add_tokens(["<think>"])
    variants = [small_tokenizer(), small_tokenizer("ab"), small_tokenizer(adds_bos=True), extended]
    variants.append(small_tokenizer(eos_token="<s>"))
    assert len({encoder(tokenizer).tokenizer_digest for tokenizer in variants}) == len(variants)


def test_the_template_digest_covers_its_arguments_in_any_order():
    def digest(**kwargs):
        return encoder(chat_template_kwargs=kwargs).template_digest

    assert digest(a=1, b=2) == digest(b=2, a=1) != digest(a=1, b=3) != digest()


def test_choosing_a_pad_token_changes_no_digest():
    bare, padded = (encoder(small_tokenizer(**pad), chat_template="chatml") for pad in ({}, {"pad_token": "<s>"}))
    assert (bare.tokenizer_digest, bare.template_digest) == (padded.tokenizer_digest, padded.template_digest)


def test_the_digests_that_checkpoints_hold_are_pinned():
    assert encoder().tokenizer_digest[:16] == "a5ea149617e62f54"
    assert encoder().template_digest[:16] == "7605e8dd91e6cd8f"


def test_padding_is_pad_or_else_eos_or_else_zero():
    tokenizers = ["builtin", small_tokenizer(), small_tokenizer(eos_token=None)]
    assert [encoder(tokenizer).pad_id for tokenizer in tokenizers] == [256, 257, 0]
