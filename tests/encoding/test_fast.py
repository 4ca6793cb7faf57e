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
from aligner_data.reading.records.example import Example, Plain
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


def metaspace(scheme, *, split=False, added=()):
    tokenizer = byte_fallback_tokenizer(pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split))
    tokenizer.add_tokens([AddedToken("<|im_end|>", special=True), *added])
    return tokenizer


def prepending_tokenizer():
    return byte_fallback_tokenizer(normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]))


def encoder_of(tokenizer, task="sft", **settings):
    return Encoder(rules=TASKS[task].encoding, tokenizer=tokenizer, chat_template="chatml", **settings)


def outcomes(encoder, examples):
    return [comparable(parts[0] if isinstance(parts, list) else parts) for parts in encoder.encode_parts(examples)]


def spy_on_reference(monkeypatch):
    """The texts that the reference is given from now on."""
    texts, tokenize = [], ReferenceBackend.tokenize
    monkeypatch.setattr(ReferenceBackend, "tokenize", lambda self, one: texts.append(one.text) or tokenize(self, one))
    return texts


def from_hub(name):
    return pytest.param(lambda: shared_tokenizer(name), True, id=name, marks=[pytest.mark.download, pytest.mark.slow])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_tokenizer", "is_fast"),
    [
        pytest.param(lambda: shared_tokenizer("builtin"), True, id="builtin"),
        from_hub(SMOLLM),
        from_hub("openai-community/gpt2"),
        pytest.param(normalizing_tokenizer, True, id="nfc"),
        pytest.param(lambda: byte_fallback_tokenizer(normalizers.Replace(" ", "▁")), True, id="byte_fallback"),
        pytest.param(prepending_tokenizer, True, id="prepend"),
        pytest.param(lambda: metaspace("first", added=["<tag>"]), True, id="first"),
        pytest.param(lambda: metaspace("always"), True, id="always"),
        pytest.param(lambda: metaspace("never"), True, id="never"),
        pytest.param(lambda: metaspace("always", split=True), True, id="split"),
        pytest.param(
            lambda: metaspace("always", added=[AddedToken("<tag>", lstrip=True, rstrip=True, normalized=False)]),
            True,
            id="stripping",
        ),
        pytest.param(lambda: metaspace("first", added=["▁a"]), False, id="normalized_bar"),
    ],
)
def test_fast_and_reference_agree_on_odd_strings(make_tokenizer, is_fast, monkeypatch):
    examples, tokenizer = odd_examples(400), make_tokenizer()
    expected = outcomes(encoder_of(tokenizer, fast=False), examples)
    by_reference = spy_on_reference(monkeypatch)
    assert outcomes(encoder_of(tokenizer), examples) == expected
    assert (len(by_reference) < 0.7 * len(examples)) == is_fast


@pytest.mark.download
@pytest.mark.slow
def test_a_small_source_gets_the_same_tokens_without_loading_fastokens(monkeypatch):
    examples, tokenizer = odd_examples(800), shared_tokenizer(SMOLLM)
    expected = outcomes(encoder_of(tokenizer, fast=False), examples)
    by_reference = spy_on_reference(monkeypatch)
    monkeypatch.delattr(fastokens, "Tokenizer")
    encoder = encoder_of(tokenizer)
    encoder.expect(500_000)
    assert outcomes(encoder, examples) == expected
    assert len(by_reference) < 0.6 * len(examples)


def test_words_are_not_tokenized_one_by_one_if_a_token_spans_two():
    tokenizer = small_tokenizer("aĠb")
    encoder = encoder_of(tokenizer)
    encoder.expect(1000)
    (parts,) = encoder.encode_parts([Example((Plain("", "a b"),))])
    assert tokenizer.convert_ids_to_tokens(parts[0].sides[0][0].tolist()) == ["aĠb", "</s>"]


WORDS, RUN = "ab aab é " * 9000, "aab" * 30_000 + "a"
LONG_ROWS = {
    "sft": [
        *((chat("q", text),) for text in (WORDS, RUN, WORDS + "<s>" + WORDS, "<s>" * 30_000)),
        (chat(WORDS, "a"),),
        (chat(WORDS, "a", untrained=frozenset({1})),),
        (Plain("q", WORDS),),
        (Plain("", WORDS),),
    ],
    "dpo": [
        (Plain("q", WORDS + "a"), Plain("q", WORDS + "b")),
        (Plain("q", WORDS), Plain("q", WORDS)),
        (Plain("q", "b" + WORDS), Plain("q", "a")),
        (Plain(WORDS, "a"), Plain(WORDS, "b")),
    ],
    "ppo": [(chat(WORDS),), (chat(RUN),), (Plain(WORDS),)],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "overlong"), [*((task, each) for task in LONG_ROWS for each in ("drop", "truncate")), ("sft", "split")]
)
def test_a_row_far_over_the_limit_ends_as_it_would_if_all_of_it_were_tokenized(task, overlong, monkeypatch):
    settings = {"task": task, "overlong": overlong, "max_length": 40, "max_new_tokens": 8}
    examples, encoder = list(map(Example, LONG_ROWS[task])), encoder_of(small_tokenizer("aa", "ab"), **settings)
    found = outcomes(encoder, examples)
    monkeypatch.setattr("aligner_data.encoding.encoder.shortest_cut_text", lambda limit: 10**9)
    assert found == outcomes(encoder, examples)


@pytest.mark.parametrize("task", ["sft", "ppo"])
@pytest.mark.parametrize("overlong", ["drop", "truncate"])
def test_only_one_end_of_a_huge_message_is_tokenized(task, overlong, monkeypatch):
    by_reference = spy_on_reference(monkeypatch)
    messages = ["word " * 400_000] if task == "ppo" else ["q", "word " * 400_000]
    encoder = encoder_of(shared_tokenizer("builtin"), task, overlong=overlong, max_length=512, fast=False)
    ((part,),) = encoder.encode_parts([Example((chat(*messages),))])
    assert part.cut if overlong == "truncate" else str(part) == "too_long"
    assert 0 < sum(map(len, by_reference)) < 20_000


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


def test_a_mismatch_on_the_probes_is_raised(monkeypatch):
    break_fastokens(monkeypatch, wrong=ord("8"), right=ord("9"))
    with pytest.raises(FastMismatch, match="14159"):
        Encoder(rules=TASKS["sft"].encoding, tokenizer=shared_tokenizer("builtin")).encode_parts(
            [Example((Plain("a", "b"),))]
        )


def test_a_mismatch_on_the_one_odd_row_of_a_later_shard_is_raised(monkeypatch):
    break_fastokens(monkeypatch, wrong=0xD5, right=0xD4)
    encoder = Encoder(rules=TASKS["sft"].encoding, tokenizer=shared_tokenizer("builtin"))
    examples = [Example((Plain("plain", "text"),))] * 300
    assert len(encoder.encode_parts(examples)) == 300
    examples[157] = Example((Plain("Armenian", "Ա"),))
    with pytest.raises(FastMismatch, match="Armenian"):
        encoder.encode_parts(examples)


@pytest.mark.slow
def test_encoding_starts_no_thread_and_works_in_a_child_forked_after_it():
    script = """
        import os, signal, sys
        import aligner_data.encoding.encoder
        assert not {"transformers", "tokenizers", "fastokens"} & set(sys.modules)
        from aligner_data.encoding.encoder import Encoder
        from aligner_data.encoding.tokenizers.loading import load_tokenizer
        from aligner_data.reading.records.example import Example, Plain
        from aligner_data.tasks import TASKS

        def threads():
            return len(os.listdir("/proc/self/task")) if os.path.isdir("/proc/self/task") else 0

        encoder = Encoder(rules=TASKS["sft"].encoding, tokenizer=load_tokenizer("builtin"), max_length=10**6)
        examples = [Example((Plain("q ", "word " * 20_000),))] * 4
        before = threads(), dict(os.environ)
        expected = encoder.encode_parts(examples)[3][0].sides[0][0].tolist()
        assert (threads(), dict(os.environ)) == before
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(encoder.encode_parts(examples)[3][0].sides[0][0].tolist() != expected)
        assert os.wait()[1] == 0
    """
    run = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
