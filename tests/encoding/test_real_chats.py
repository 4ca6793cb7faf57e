from functools import cache

import pytest

from aligner_data.encoding.encoder import Encoder
from aligner_data.encoding.tokenizers.loading import chatml_template
from aligner_data.reading.records.source import Source
from aligner_data.tasks import TASKS
from tests.encoding.helpers import comparable, encode_each, shared_tokenizer, targets_of
from tests.real_data import SMOLLM, real_file

pytestmark = [pytest.mark.download, pytest.mark.slow]


@cache
def encoder(task, template, *, fast):
    return Encoder(
        rules=TASKS[task].encoding,
        tokenizer=shared_tokenizer(SMOLLM),
        chat_template=template,
        max_length=32768,
        fast=fast,
    )


def examples_of(name, task):
    source = Source(name="train", path=str(real_file(name)))
    return [example for record in source.read() for example in source.examples(record, TASKS[task].needs)]


@pytest.mark.parametrize(
    ("name", "task", "template"),
    [
        ("aligner_dummy-sft.jsonl", "sft", None),
        ("fastchat_dummy_conversation.json", "sft", None),
        ("lf_alpaca_en_demo.json", "sft", None),
        ("lf_kto_en_demo.json", "sft", None),
        ("azure_stock_function_call.jsonl", "sft", "chatml"),
        ("lf_glaive_toolcall_en_demo.json", "sft", "chatml"),
        ("lf_reason_tool_use_demo_50.jsonl", "sft", "chatml"),
        ("lf_dpo_en_demo.json", "dpo", None),
        ("torchtune_hh_rlhf_tiny.json", "dpo", None),
        ("verl_arithmetic_train.parquet", "ppo", None),
    ],
)
def test_real_chats_get_the_ids_of_apply_chat_template_from_both_backends(name, task, template):
    examples = examples_of(name, task)
    outcomes = encode_each(encoder(task, template, fast=True), examples)
    assert list(map(comparable, outcomes)) == list(
        map(comparable, encode_each(encoder(task, template, fast=False), examples))
    )

    tokenizer = shared_tokenizer(SMOLLM)
    for example, outcome in zip(examples[::7], outcomes[::7], strict=True):
        for number, side in enumerate(example.sides):
            assert outcome.sides[number][0].tolist() == tokenizer.apply_chat_template(
                side.messages,
                tools=side.tools,
                chat_template=template and chatml_template(),
                add_generation_prompt=task == "ppo",
                return_dict=False,
            )
            replies = [m for n, m in enumerate(side.messages) if m["role"] == "assistant" and n not in side.untrained]
            if task != "ppo":
                for reply, target in zip(replies, targets_of(outcome, tokenizer, number), strict=True):
                    if len(reply) == 2:
                        assert target.lstrip() == (reply["content"] + "<|im_end|>").lstrip()
                    else:
                        assert reply["content"] in target
                        assert target.count("<tool_call>") >= len(reply.get("tool_calls", ()))
