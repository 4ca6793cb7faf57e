"""Short ways to write an example, encode it and read its mask."""

from functools import cache
from itertools import groupby

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from aligner_data.encoding.encoder import Encoder
from aligner_data.encoding.tokenizers.loading import load_tokenizer
from aligner_data.errors import BadRow
from aligner_data.reading.records.example import Chat, Example
from aligner_data.tasks import TASKS

shared_tokenizer = cache(load_tokenizer)

END = "<|im_end|>"
TAGGED = "<{{ m.role }}>{{ m.content }}</s>"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "The forecast.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where."}},
                "required": ["city"],
            },
        },
    }
]


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(city, content="", **more):
    function = {"name": "weather", "arguments": {"city": city}}
    return assistant(content, tool_calls=[{"type": "function", "id": "abcdefghi", "function": function}], **more)


def result(content):
    return {"role": "tool", "content": content, "name": "weather", "tool_call_id": "abcdefghi"}


def chat(*contents, **more):
    """A chat from messages, or from strings that the user and the assistant say in turn."""
    speakers = (user, assistant)
    return Chat([speakers[n % 2](item) if isinstance(item, str) else item for n, item in enumerate(contents)], **more)


def encode_parts(*sides, tokenizer=None, task="sft", rules=None, **settings):
    """The parts of one example, or why it has none. The fast and the reference backends must agree on them."""
    settings |= {"rules": rules or TASKS[task].encoding, "tokenizer": tokenizer or shared_tokenizer("builtin")}
    fast, reference = (Encoder(fast=fast, **settings).encode_parts([Example(sides)])[0] for fast in (True, False))
    assert comparable(fast) == comparable(reference)
    return fast


def encode(*sides, **settings):
    """The result for an example that is not split."""
    return only_part(encode_parts(*sides, **settings))


def encode_each(encoder, examples):
    """The result for each of `examples`, none of which is split."""
    return [only_part(outcome) for outcome in encoder.encode_parts(examples)]


def only_part(outcome):
    (part,) = outcome if isinstance(outcome, list) else [outcome]
    return part


def shown(side, **settings):
    """Each part's text, with what carries loss in brackets."""
    parts = encode_parts(side, **settings)
    assert isinstance(parts, list), parts
    decode, texts = (settings.get("tokenizer") or shared_tokenizer("builtin")).decode, []
    for part in parts:
        runs = groupby(zip(*part.sides[0], strict=True), key=lambda token: token[1])
        texts.append("".join(("[{}]" if loss else "{}").format(decode([int(n) for n, _ in run])) for loss, run in runs))
    return texts


def refusal(*sides, **settings):
    outcome = encode(*sides, **settings)
    assert isinstance(outcome, BadRow)
    return str(outcome)


def template(turn, prompt="<assistant>", before=""):
    """A template that prints `turn` for each message `m`."""
    loop = "{% for m in messages %}" + turn + "{% endfor %}"
    return before + loop + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


def comparable(outcome):
    if isinstance(outcome, list):
        return [comparable(part) for part in outcome]
    if isinstance(outcome, Exception):
        return type(outcome), str(outcome)
    return [(ids.tolist(), mask.tolist()) for ids, mask in outcome.sides], outcome.cut, outcome.notes


def text_of(encoded, tokenizer=None, side=0):
    return (tokenizer or shared_tokenizer("builtin")).decode(encoded.sides[side][0])


def targets_of(encoded, tokenizer=None, side=0):
    """The text of each run of tokens that carry loss."""
    assert not isinstance(encoded, Exception), encoded
    decode = (tokenizer or shared_tokenizer("builtin")).decode
    runs = groupby(zip(*encoded.sides[side], strict=True), key=lambda token: token[1])
    return [decode([int(token) for token, _ in run]) for is_target, run in runs if is_target]


def small_tokenizer(*words, adds_bos=False, **settings):
    """Bytes, with one token for each of `words`, `<s>` as BOS and `</s>` as EOS."""
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(tokens))])
    return PreTrainedTokenizerFast(tokenizer_object=backend, **{"bos_token": "<s>", "eos_token": "</s>"} | settings)
