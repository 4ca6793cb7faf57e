import random
import subprocess
import sys
import textwrap

import fastokens
import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from aligner_data.encoding.encoder import Encoder, FastMismatch
from aligner_data.encoding.tokenizers.reference import ReferenceBackend
from aligner_data.records.example import Example, Plain
from aligner_data.tasks import TASKS
from tests.encoding.helpers import chat, comparable, shared_tokenizer, small_tokenizer
from tests.real_data import SMOLLM

PIECES = [
    *"aabAZ019 \n\t\r'.,<>|_\x00\x04\x7f\x85\xa0\xadéßİ▁日ก\u0301\u200d\u2028\u3000\ufeff\ufffd\U0001f600\U000e0041",
    *["  ", "\n\n", "'s", "'LL", " the", "1234", "<|im_end|>", "</s>", "<0x41>", "<tag>", "\u1100\u1161", "\u0958"],
]


def odd_examples(count):
    draw = random.Random(0)

    def text():
        return "".join(draw.choices(PIECES, k=draw.randrange(6)))

    sides = (chat(text(), text(), text(), text()) if n % 2 else Plain(text(), text()) for n in range(count))
    return [Example((side,)) for side in sides]


def byte_fallback_tokenizer(normalizer=None, pre_tokenizer=None):
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab", "▁▁"]
    merges = [("▁", "a"), ("a", "b"), ("▁", "▁")]
    backend = Tokenizer(models.BPE({t: n for n, t in enumerate(tokens)}, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")


def normalizing_tokenizer():
    tokenizer = small_tokenizer("ab")
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens([AddedToken("<tag>", lstrip=True, rstrip=True)])
    return tokenizer


@pytest.mark.parametrize(
    ("make_tokenizer", "is_fast"),
    [
        (lambda: shared_tokenizer("builtin"), True),
        (lambda: shared_tokenizer(SMOLLM), True),
        (lambda: shared_tokenizer("openai-community/gpt2"), True),
        (normalizing_tokenizer, True),
        (lambda: byte_fallback_tokenizer(normalizers.Replace(" ", "▁")), True),
        (lambda: byte_fallback_tokenizer(pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first")), False),
    ],
    ids=["builtin", "smollm", "gpt2", "nfc", "byte_fallback", "metaspace"],
)
def test_fast_and_reference_agree_on_odd_strings(make_tokenizer, is_fast, monkeypatch):
    examples = odd_examples(800)
    settings = {"rules": TASKS["sft"].encoding, "tokenizer": make_tokenizer(), "chat_template": "chatml"}
    expected = Encoder(fast=False, **settings).encode(examples)
    by_reference, tokenize = [], ReferenceBackend.tokenize
    monkeypatch.setattr(ReferenceBackend, "tokenize", lambda *both: by_reference.append(1) or tokenize(*both))
    assert list(map(comparable, Encoder(**settings).encode(examples))) == list(map(comparable, expected))
    assert (len(by_reference) < 0.6 * len(examples)) == is_fast


def break_fastokens(monkeypatch, wrong, right):
    """Make fastokens give the builtin id of the byte `wrong` for each byte `right`."""
    real = fastokens.Tokenizer

    class Broken:
        def __init__(self, definition):
            self.tokenizer = real.from_json_str(definition)

        def encode_batch_flat(self, texts):
            ids, offsets = self.tokenizer.encode_batch_flat(texts)
            ids = np.frombuffer(ids, dtype="<i4")
            return np.where(ids == right, wrong, ids).astype("<i4").tobytes(), offsets

    Broken.from_json_str = Broken
    monkeypatch.setattr(fastokens, "Tokenizer", Broken)


def test_a_mismatch_on_the_probes_is_raised_and_says_what_differed(monkeypatch):
    break_fastokens(monkeypatch, wrong=ord("8"), right=ord("9"))
    with pytest.raises(FastMismatch, match=r"gives the ids \[56.* where the tokenizer gives \[57"):
        Encoder(rules=TASKS["sft"].encoding, tokenizer=shared_tokenizer("builtin")).encode(
            [Example((Plain("a", "b"),))]
        )


def test_a_mismatch_on_the_one_odd_row_of_a_later_shard_is_raised(monkeypatch):
    break_fastokens(monkeypatch, wrong=0xD5, right=0xD4)
    encoder = Encoder(rules=TASKS["sft"].encoding, tokenizer=shared_tokenizer("builtin"))
    examples = [Example((Plain("plain", "text"),))] * 300
    assert len(encoder.encode(examples)) == 300
    examples[157] = Example((Plain("Armenian", "Ա"),))
    with pytest.raises(FastMismatch, match="Armenian"):
        encoder.encode(examples)


def test_encoding_starts_no_thread_and_works_in_a_child_forked_after_it():
    script = """
        import os, signal, sys
        import aligner_data.encoding.encoder
        assert not {"transformers", "tokenizers", "fastokens"} & set(sys.modules)
        from aligner_data.encoding.encoder import Encoder
        from aligner_data.encoding.tokenizers.loading import load_tokenizer
        from aligner_data.records.example import Example, Plain
        from aligner_data.tasks import TASKS

        def threads():
            return len(os.listdir("/proc/self/task")) if os.path.isdir("/proc/self/task") else 0

        encoder = Encoder(rules=TASKS["sft"].encoding, tokenizer=load_tokenizer("builtin"), max_length=10**6)
        examples = [Example((Plain("q ", "word " * 20_000),))] * 4
        before = threads(), dict(os.environ)
        expected = encoder.encode(examples)[3].sides[0][0].tolist()
        assert (threads(), dict(os.environ)) == before
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(encoder.encode(examples)[3].sides[0][0].tolist() != expected)
        assert os.wait()[1] == 0
    """
    run = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
