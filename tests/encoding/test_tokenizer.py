import json
import os
import pickle
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest
import transformers
from huggingface_hub import constants

from aligner_data.cache.tokenizer import LazyTokenizer
from aligner_data.encoding.tokenizers.loading import chatml_template, load_tokenizer
from aligner_data.encoding.tokenizers.model_files import ModelFacts
from aligner_data.errors import ConfigError
from aligner_data.reading.records.example import Plain
from tests.encoding.helpers import encode, shared_tokenizer, small_tokenizer, text_of

OTHER_TEMPLATE = "{% for message in messages %}{{ message.content }}</s>{% endfor %}"


def summary(tokenizer="builtin", **settings):
    loaded = load_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
    return LazyTokenizer(loaded, cache_dir="unused").summary(**settings)


def test_the_builtin_tokenizer_gives_each_byte_its_value_and_decodes_exactly():
    tokenizer = shared_tokenizer("builtin")
    text = "".join(map(chr, range(700))) + " do n't . 日本 \U0001f600  "
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert (tokenizer.pad_token_id, tokenizer.eos_token_id, len(tokenizer)) == (256, 258, 259)


@pytest.mark.slow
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
        summary(object())


def test_a_users_truncation_and_padding_are_neither_used_nor_changed():
    tokenizer = small_tokenizer()
    digest = summary(tokenizer).tokenizer_digest
    tokenizer.backend_tokenizer.enable_truncation(3)
    tokenizer.backend_tokenizer.enable_padding(length=50)
    before = tokenizer.backend_tokenizer.to_str()
    assert text_of(encode(Plain("abc", "def"), tokenizer=tokenizer), tokenizer) == "abcdef</s>"
    assert summary(tokenizer).tokenizer_digest == digest
    assert tokenizer.backend_tokenizer.to_str() == before


def test_digests_follow_content_and_not_the_folder(tmp_path):
    original = summary()
    for folder in ("a", "b"):
        shared_tokenizer("builtin").save_pretrained(tmp_path / folder)
        saved = summary(str(tmp_path / folder))
        assert (saved.tokenizer_digest, saved.template_digest) == (original.tokenizer_digest, original.template_digest)
    (tmp_path / "copy.jinja").write_text(chatml_template())
    for template in (str(tmp_path / "copy.jinja"), "chatml", chatml_template()):
        assert summary(chat_template=template).template_digest == original.template_digest


def test_whatever_changes_ids_changes_the_tokenizer_digest():
    extended = small_tokenizer()
    extended.add_tokens(["<think>"])
    variants = [small_tokenizer(), small_tokenizer("ab"), small_tokenizer(adds_bos=True), extended]
    variants.append(small_tokenizer(eos_token="<s>"))
    assert len({summary(tokenizer).tokenizer_digest for tokenizer in variants}) == len(variants)


def test_the_template_digest_covers_its_arguments_in_any_order():
    def digest(**kwargs):
        return summary(chat_template_kwargs=kwargs).template_digest

    assert digest(a=1, b=2) == digest(b=2, a=1) != digest(a=1, b=3) != digest()


def test_choosing_a_pad_token_changes_no_digest():
    bare, padded = (summary(small_tokenizer(**pad), chat_template="chatml") for pad in ({}, {"pad_token": "<s>"}))
    assert (bare.tokenizer_digest, bare.template_digest) == (padded.tokenizer_digest, padded.template_digest)


def test_the_digests_that_checkpoints_hold_are_pinned():
    assert summary().tokenizer_digest[:16] == "a5ea149617e62f54"
    assert summary().template_digest[:16] == "7605e8dd91e6cd8f"


def test_padding_is_pad_or_else_eos_or_else_zero():
    tokenizers = ["builtin", small_tokenizer(), small_tokenizer(eos_token=None)]
    assert [summary(tokenizer).pad_id for tokenizer in tokenizers] == [256, 257, 0]


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def saved(folder, *words, **settings):
    small_tokenizer(*words, **settings).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def lazy(tmp_path):
    return lambda name, **kwargs: LazyTokenizer(name, tokenizer_kwargs=kwargs, cache_dir=tmp_path / "cache")


@pytest.fixture
def loads():
    """Counts the calls of from_pretrained."""
    real = transformers.AutoTokenizer.from_pretrained
    with mock.patch.object(transformers.AutoTokenizer, "from_pretrained", side_effect=real) as spy:
        yield spy


def test_a_folder_is_loaded_again_only_after_one_of_its_files_has_changed(tmp_path, lazy, loads):
    name = saved(tmp_path / "model", "ab", chat_template=OTHER_TEMPLATE)
    first = lazy(name).summary()
    assert (lazy(name).summary(), loads.call_count) == (first, 1)
    assert lazy(name).summary("chatml").template_digest != first.template_digest
    assert loads.call_count == 1
    saved(tmp_path / "model", "ba", chat_template=OTHER_TEMPLATE)
    assert lazy(name).summary().tokenizer_digest != first.tokenizer_digest
    (tmp_path / "model" / "chat_template.jinja").write_text(OTHER_TEMPLATE + "!")
    assert lazy(name).summary().template_digest != first.template_digest


def test_a_folder_that_changes_after_the_start_is_refused_when_it_is_loaded(tmp_path, lazy):
    name = saved(tmp_path / "model", "ab")
    lazy(name).summary()
    started, unharmed = lazy(name), lazy(name)
    assert started.summary() == unharmed.summary()
    (tmp_path / "model" / "notes.txt").write_text("This changes no token.")
    assert len(unharmed.load()) == 259
    saved(tmp_path / "model", "ba")
    with pytest.raises(ConfigError, match="has changed since"):
        pickle.loads(pickle.dumps(started)).load()


def test_a_damaged_copy_in_the_cache_is_not_used(tmp_path, lazy):
    name = saved(
        tmp_path / "model", *(f"{a}{b}{c}" for a in "abcdefghijkl" for b in "mnopqrstuvwx" for c in "0123456789")
    )
    expected = lazy(name)
    expected.summary()
    (stored,) = files_in(tmp_path / "cache")
    stored.write_bytes(stored.read_bytes().replace(b'"lx9"', b'"lx!"'))
    found = lazy(name)
    last = len(expected.load()) - 3
    assert found.decode([last]) == "lx9"
    assert found.encoder_arguments()["vocabulary"].digest == expected.vocabulary.digest


@pytest.mark.slow
def test_a_tokenizer_that_the_cache_has_seen_encodes_and_decodes_without_transformers(tmp_path, lazy):
    name = saved(tmp_path / "model", "ab", adds_bos=True)
    cold = lazy(name)
    digest, ids = cold.summary().tokenizer_digest, [*cold.load().encode("ab é"), 258]
    script = f"""
import sys
from aligner_data.cache.tokenizer import LazyTokenizer
from aligner_data.encoding.encoder import Encoder
from aligner_data.reading.records.example import Example, Plain
from aligner_data.tasks import TASKS
lazy = LazyTokenizer({name!r}, cache_dir={str(tmp_path / "cache")!r})
assert lazy.summary().tokenizer_digest == {digest!r}
encoder = Encoder(rules=TASKS["sft"].encoding, **lazy.encoder_arguments())
((part,),) = encoder.encode_parts([Example((Plain("", "ab é"),))])
assert part.sides[0][0].tolist() == {ids}
assert lazy.decode({ids}) == "<s>ab é</s>"
assert not {{"transformers", "torch"}} & set(sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ)
    assert run.returncode == 0, run.stderr


@pytest.fixture
def hub(tmp_path, monkeypatch, loads):
    """A hub on loopback that knows one model's newest commit. Loading the model takes it from a folder."""
    hub = mock.Mock(commit="a" * 40, word="ab", requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            hub.requests.append(self.path)
            self.send_response(200 if hub.commit else 503)
            self.end_headers()
            self.wfile.write(json.dumps({"sha": hub.commit} if hub.commit else {}).encode())

        def log_message(self, *arguments):
            pass

    def download(name, **kwargs):
        (refs := tmp_path / "hub" / "models--some--model" / "refs").mkdir(parents=True, exist_ok=True)
        (refs / "main").write_text(hub.commit)
        return small_tokenizer(hub.word)

    loads.side_effect = download
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("aligner_data.cache.tokenizer.read_model_facts", lambda *_: ModelFacts())
        yield hub
        server.shutdown()


def test_a_warm_start_asks_the_hub_once_and_follows_a_new_commit(hub, lazy, loads):
    first = lazy("some/model").summary()
    hub.requests.clear()
    warm = lazy("some/model")
    assert (warm.summary(), warm.summary(), warm.decode([256])) == (first, first, "ab")
    assert (hub.requests, loads.call_count) == (["/api/models/some/model"], 1)
    hub.commit, hub.word = "b" * 40, "ba"
    assert lazy("some/model").summary() != first


def test_a_warm_start_needs_no_hub(hub, lazy, loads, monkeypatch):
    first, pinned = lazy("some/model").summary(), lazy("some/model", revision="c" * 40).summary()
    hub.commit = None
    assert lazy("some/model").summary() == first
    hub.requests.clear()
    assert lazy("some/model", revision="c" * 40).summary() == pinned
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert lazy("some/model").summary() == first
    assert (hub.requests, loads.call_count) == ([], 2)


def test_tokenizer_kwargs_reach_from_pretrained_and_name_what_is_stored(tmp_path, lazy):
    saved(tmp_path / "model" / "inner")
    name = str(tmp_path / "model")
    assert lazy(name, subfolder="inner").summary().pad_id == 257
    assert lazy(name, subfolder="inner", pad_token="<s>").summary().pad_id == 256
    lazy(name, subfolder="inner", token="hf_secret").summary()
    assert not any(b"hf_secret" in path.read_bytes() for path in files_in(tmp_path / "cache"))


@pytest.mark.parametrize("tokenizer", ["builtin", object()])
def test_tokenizer_kwargs_that_would_do_nothing_are_refused(tokenizer, lazy):
    with pytest.raises(ConfigError, match=r"Remove data\.tokenizer_kwargs"):
        lazy(tokenizer, revision="main")


def test_a_tokenizer_with_code_of_its_own_is_refused_with_the_key_that_allows_it(tmp_path):
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=r"data\.tokenizer_kwargs=\{trust_remote_code: true\}"):
        load_tokenizer(str(tmp_path))


def test_a_folder_that_mistral_common_would_take_is_loaded_with_offsets(tmp_path, loads):
    loads.side_effect = lambda *args, **kwargs: type("MistralCommonBackend", (), {})()
    assert load_tokenizer(saved(tmp_path, "ab")).backend_tokenizer.encode("ab").offsets == [(0, 2)]


def test_the_template_in_chat_template_json_is_used_from_version_2_on(tmp_path):
    name = saved(tmp_path / "model", "ab", chat_template=OTHER_TEMPLATE)
    (tmp_path / "model" / "chat_template.json").write_text(json.dumps({"chat_template": chatml_template()}))
    for version, template in [(1, OTHER_TEMPLATE), (2, chatml_template())] * 2:
        found = LazyTokenizer(name, cache_dir=tmp_path / "cache", rules_version=version)
        assert found.summary() == found.summary(template)
        assert found.with_template(None).chat_template == template


@pytest.mark.parametrize(
    ("stated", "config", "limit"),
    [
        ({}, {}, None),
        ({"model_max_length": 300}, {}, 300),
        ({"model_max_length": 300}, {"max_position_embeddings": 200}, 200),
        ({"model_max_length": 300}, {"text_config": {"max_position_embeddings": 400}}, 300),
        ({}, {"n_positions": 100}, 100),
    ],
)
def test_the_models_limit_is_the_smaller_of_those_that_it_states(tmp_path, lazy, stated, config, limit):
    name = saved(tmp_path / "model", "ab", **stated)
    (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    assert [lazy(each).summary().max_length for each in (name, name, load_tokenizer(name))] == [limit] * 3


def test_the_tokenizer_carries_the_template_in_use_and_a_users_object_is_not_changed(lazy):
    own = small_tokenizer(chat_template=OTHER_TEMPLATE)
    assert lazy(own).with_template(None) is lazy(own).with_template(OTHER_TEMPLATE) is own
    assert lazy(own).with_template("chatml").chat_template == chatml_template()
    assert own.chat_template == OTHER_TEMPLATE
