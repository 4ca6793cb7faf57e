"""Benchmarks of a cold preparation."""

import json
import random
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, LlamaTokenizer

from tests.benchmarks import by_hand, ours
from tests.benchmarks.bench import same_work
from tests.benchmarks.chats import tool_chats

_LLAMA_2_TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'assistant' %}"
    "{{ ' ' + message.content.strip() + ' ' + eos_token }}"
    "{% else %}{{ bos_token + '[INST] ' + message.content.strip() + ' [/INST]' }}{% endif %}{% endfor %}"
)


def trl_template(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def marked_smollm_template():
    """SmolLM2's template with generation markers, as TRL ships it."""
    path = Path(find_spec("trl").origin).parent / "chat_templates"
    own = next(each for each in path.glob("*.jinja") if each.read_text("utf-8").strip() == ours.smollm().chat_template)
    return trl_template(f"{own.stem}_training")


def _about_as_many(tokens, others):
    # The loop by hand tokenizes a reply apart from its header, which now and then gives a token more.
    same_work(abs(tokens / others - 1) < 0.002, f"one has {tokens:,} tokens and the other {others:,}")


def _against_hand(bench, label, path, marked_template, keys, target):
    our, hand, ordinary = bench.compare(
        ours=(ours.prepare, path, keys),
        by_hand=(by_hand.prepare, path, marked_template),
        by_hand_in_sandbox=(by_hand.prepare, path, marked_template, by_hand.transformers_jinja),
    )
    _about_as_many(our.output, hand.output)
    _about_as_many(our.output, ordinary.output)
    print(f"  {our.output:,} tokens; ours {our.output / our.cpu / 1e6:.2f} M a CPU second")
    bench.result(f"{label}, against the loop by hand", hand.cpu / our.cpu, at_least=target)
    bench.result(f"{label}, against that loop with transformers' renderer", ordinary.cpu / our.cpu, at_least=target)


def plain(bench):
    """Plain chats to a finished cache, against the loop by hand."""
    rows = bench.scaled(50_000)
    _against_hand(bench, f"{rows:,} plain chats", bench.file(rows), marked_smollm_template(), {}, 1.5)


def trl(bench):
    """The same plain chats, against TRL."""
    from tests.benchmarks import peers

    path = bench.file(rows := bench.scaled(50_000))
    our, peer = bench.compare(
        1, ours=(ours.prepare, path, {}, ours.smollm, ours.ids_and_mask), trl=(peers.trl_prepare, path)
    )
    (ids, mask), (their_ids, their_mask) = our.output, peer.output
    same_work(np.array_equal(ids, their_ids), "the ids differ")
    differing = ours.smollm().decode(ids[mask != their_mask].tolist())
    same_work(not differing.strip(), "the masks differ on more than the white space around a turn")
    bench.result(f"{rows:,} plain chats, against TRL", peer.cpu / our.cpu, at_least=20)


def tools(bench):
    """Chats with tool calls to a finished cache, under Qwen2.5's template."""
    rows, keys = bench.scaled(10_000), {"chat_template": trl_template("qwen2_5")}
    path, marked = bench.file_with_tools(rows), trl_template("qwen2_5_training")
    _against_hand(bench, f"{rows:,} chats with tools", path, marked, keys, 1.2)


def _with_own_arguments(call, key):
    function = call["function"] | {"arguments": call["function"]["arguments"] | {"request": key}}
    return call | {"id": key, "function": function}


def write_traces(path, chats, rows, length):
    """Tool conversations of about `length` messages, drawn step by step from real ones, so that no shape recurs."""
    draw, pairs = random.Random(0), [pair for chat in chats for pair in pairwise(chat["messages"])]
    calls = [
        (one["tool_calls"][0], other["content"])
        for one, other in pairs
        if other["role"] == "tool" and "tool_calls" in one
    ]
    talk = [
        pair for pair in pairs if pair[1]["role"] == "user" and pair[0]["role"] == "assistant" and len(pair[0]) == 2
    ]
    tools = [tool for chat in chats for tool in chat.get("tools", ())]
    with path.open("w") as file:
        for _ in range(rows):
            messages = [draw.choice(talk)[1]]
            while len(messages) < length - 2:
                step = {
                    f"call_{draw.getrandbits(40):x}": draw.choice(calls) for _ in range(draw.choice([0, 1, 1, 2, 3]))
                }
                made = [_with_own_arguments(call, key) for key, (call, _) in step.items()]
                calling = {"role": "assistant", "content": draw.choice(["", "", "Let me look."]), "tool_calls": made}
                results = [{"role": "tool", "content": text, "tool_call_id": key} for key, (_, text) in step.items()]
                messages += [calling, *results] if step else draw.choice(talk)
            row = {"messages": [*messages, draw.choice(talk)[0]], "tools": draw.sample(tools, draw.randint(2, 5))}
            file.write(json.dumps(row) + "\n")
    return path


def traces(bench):
    """Long tool conversations, each of another shape, under Qwen2.5's template and with default settings."""
    chats, keys, costs = tool_chats(bench.tool_file), {"chat_template": trl_template("qwen2_5")}, []
    for length, rows in ((23, bench.scaled(5000)), (200, bench.scaled(600))):
        path = write_traces(bench.folder / f"traces-{length}.jsonl", chats, rows, length)
        our, hand = bench.compare(
            ours=(ours.prepare, path, keys),
            by_hand_in_sandbox=(by_hand.prepare, path, trl_template("qwen2_5_training"), by_hand.transformers_jinja),
        )
        _about_as_many(our.output, hand.output)
        label = f"{rows:,} tool chats of {length} messages, against the loop by hand with transformers' renderer"
        bench.result(label, hand.cpu / our.cpu, at_least=0.5)
        costs.append(np.array([our.cpu, hand.cpu]) / our.output)
    our_growth, hand_growth = (costs[1] / costs[0]).tolist()
    bench.result("The time for each token at 200 messages, over that at 23", our_growth, at_most=1)
    bench.result("The same for the loop by hand, as short chats spend more tokens on their tools", hand_growth)


def inference(bench):
    """Chats with tool calls, with and without match_inference. Qwen2.5 keeps a chat whole, and Qwen3 splits it."""
    path = bench.file_with_tools(bench.scaled(10_000))
    for name, label in (("qwen2_5", "Qwen2.5"), ("qwen3", "Qwen3")):
        keys = {"chat_template": trl_template(name)}
        off, on = bench.compare(
            without=(ours.prepare, path, keys | {"match_inference": False}), matched=(ours.prepare, path, keys)
        )
        print(f"  {off.output:,} tokens without it, and {on.output:,} with it")
        ratio = (on.output / on.cpu) / (off.output / off.cpu)
        bench.result(f"match_inference under {label}, for each token, against without", ratio, at_least=0.5)


def _train_llama_tokenizer(chats, folder):
    """BPE with a Metaspace pre-tokenizer and byte fallback, in transformers' own class for Llama 2."""
    trained = Tokenizer(models.BPE(unk_token="<unk>"))
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=32_000, special_tokens=reserved, limit_alphabet=200, show_progress=False)
    trained.train_from_iterator(
        (line for chat in chats for turn in chat for line in turn["content"].splitlines()), trainer
    )
    model = json.loads(trained.to_str())["model"]
    tokenizer = LlamaTokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))
    tokenizer.chat_template = _LLAMA_2_TEMPLATE
    tokenizer.save_pretrained(folder)


def metaspace(bench):
    """Plain chats with a tokenizer of Llama 2's kind, which is trained here on the real chats."""
    folder, path = bench.folder / "llama", bench.file(rows := bench.scaled(20_000))
    # In a child, because training starts threads that a later fork would break.
    bench.compare(1, training=(_in_cost, partial(_train_llama_tokenizer, bench.chats, folder)))
    load = partial(AutoTokenizer.from_pretrained, folder)
    our, peer = bench.compare(ours=(ours.prepare, path, {}, load), transformers=(by_hand.ids_alone, path, load))
    _about_as_many(our.output, peer.output)  # One real chat holds "</s>", which we spell as text.
    bench.result(f"{rows:,} plain chats with Metaspace, against apply_chat_template", peer.cpu / our.cpu, at_least=1)


def _in_cost(cost, work):
    with cost.counting():
        work()


def small(bench):
    """A file of 300 chats with tool calls, cold, against apply_chat_template with its assistant mask."""
    path, marked = bench.file_with_tools(300), trl_template("qwen2_5_training")
    our, unmarked, peer = bench.compare(
        2 * bench.repeats + 1,
        ours=(ours.prepare, path, {"chat_template": marked}),
        ours_without_markers=(ours.prepare, path, {"chat_template": trl_template("qwen2_5")}),
        apply_chat_template=(by_hand.apply_chat_template, path, marked),
    )
    same_work(our.output == unmarked.output == peer.output, "the numbers of tokens differ")
    bench.result("300 chats with tools, against apply_chat_template", peer.cpu / our.cpu, at_least=1)
    bench.result("The same, where our template has no generation markers", peer.cpu / unmarked.cpu)


def huge_message(bench):
    """One message of 10 MB, cut to 2,048 tokens."""
    text = " ".join(turn["content"] for chat in bench.chats for turn in chat)
    size = bench.scaled(10**7)
    turns = [
        {"role": "user", "content": "Go on."},
        {"role": "assistant", "content": (text * (size // len(text) + 1))[:size]},
    ]
    (path := bench.folder / "huge.jsonl").write_text(json.dumps({"messages": turns}) + "\n")
    our, peer = bench.compare(
        1,
        ours=(ours.prepare, path, {"max_length": 2048, "overlong": "truncate"}),
        transformers=(by_hand.ids_alone, path, ours.smollm, 2048),
    )
    same_work(our.output == peer.output, "the numbers of tokens differ")
    bench.result("A message of 10 MB, against apply_chat_template", peer.cpu / our.cpu, at_least=1)
    bench.result("The same, memory over that of apply_chat_template", our.memory / peer.memory, at_most=1)


def filters(bench):
    """A million short chats, of which 1% are held out, with and without deduplicate."""
    path = bench.short_file(rows := bench.scaled(1_000_000))
    base = {"validation": 0.01}
    without, *others = bench.compare(
        1,
        without=(ours.prepare, path, base),
        **{f"deduplicate_{kind}": (ours.prepare, path, base | {"deduplicate": kind}) for kind in ("row", "prompt")},
    )
    for kind, cost in zip(("row", "prompt"), others, strict=True):
        label = f"deduplicate={kind} on {rows:,} rows"
        bench.result(f"{label}, added time", 100 * (cost.cpu / without.cpu - 1), at_most=15, unit="%")
        added = round((cost.memory - without.memory) * 2**20 / rows)
        bench.result(f"{label}, added memory a row", added, at_most=64, unit=" bytes")


def cores(bench):
    """Preparing 100,000 chats on 1 core and on 2, by the wall clock."""
    path = bench.file(bench.scaled(100_000))
    one, two = bench.compare(**{f"cores_{count}": (ours.prepare_on_cores, path, count) for count in (1, 2)})
    same_work(one.output == two.output, "the numbers of tokens differ")
    bench.result("Preparing on 2 cores, against 1", one.wall / two.wall, at_least=1.6)


def growth(bench):
    """Preparing 20,000 chats and 200,000."""
    sizes = (bench.scaled(20_000), bench.scaled(200_000))
    few, many = bench.compare(1, **{f"rows_{rows}": (ours.prepare, bench.file(rows)) for rows in sizes})
    bench.result("Ten times the rows, time", many.cpu / few.cpu, at_most=12)
    bench.result("Ten times the rows, memory", many.memory / few.memory)


BENCHMARKS = [plain, trl, tools, traces, inference, metaspace, small, huge_message, filters, cores, growth]
