import copy

import pytest
from tokenizers import AddedToken

from aligner_data.encoding.encoder import Encoder
from aligner_data.errors import BadRow, ConfigError, Dropped
from aligner_data.reading.records.example import Example, Plain
from aligner_data.tasks import TASKS
from tests.encoding.helpers import (
    END,
    TAGGED,
    TOOLS,
    assistant,
    call,
    chat,
    encode,
    encode_each,
    refusal,
    result,
    shared_tokenizer,
    small_tokenizer,
    system,
    targets_of,
    template,
    text_of,
    user,
)
from tests.records.reading import side_of


def test_loss_falls_on_the_reply_and_its_close_but_not_the_header_or_the_last_newline():
    encoded = encode(chat("hi", "yo"))
    assert text_of(encoded) == f"<|im_start|>user\nhi{END}\n<|im_start|>assistant\nyo{END}\n"
    assert targets_of(encoded) == [f"yo{END}"]
    assert (encoded.sides[0][0].dtype, encoded.sides[0][1].dtype) == ("int32", "bool")


def test_both_closes_carry_loss_when_pad_is_eos():
    tokenizer = small_tokenizer(pad_token="</s>", chat_template=template(TAGGED))
    assert targets_of(encode(chat("a", "b", "c", "d"), tokenizer=tokenizer), tokenizer) == ["b</s>", "d</s>"]


def test_a_template_and_a_tokenizer_that_both_add_bos_give_one():
    tokenizer = small_tokenizer(adds_bos=True, chat_template=template(TAGGED, before="{{ bos_token }}"))
    assert text_of(encode(chat("a", "b"), tokenizer=tokenizer), tokenizer) == "<s><user>a</s><assistant>b</s>"


@pytest.mark.slow
@pytest.mark.parametrize("reply", ["hi", "assistant", "user\nhi", " \n spaced \n", "日本 \U0001f600", "{{ 1 }} ${x}"])
def test_only_the_reply_carries_loss_whatever_it_says(reply):
    for tools in (None, TOOLS):
        encoded = encode(chat("hi", reply, "hi", reply, "hi", "yo", tools=tools))
        assert targets_of(encoded) == [reply + END] * 2 + ["yo" + END]


def test_a_token_that_straddles_the_header_and_the_reply_carries_loss():
    tokenizer = small_tokenizer(">yo", chat_template=template(TAGGED))
    assert targets_of(encode(chat("hi", "yo"), tokenizer=tokenizer), tokenizer) == [">yo</s>"]


def test_a_header_tag_that_swallows_the_replys_white_space_carries_no_loss():
    tokenizer = small_tokenizer(chat_template=template(TAGGED))
    tokenizer.add_tokens([AddedToken("<assistant>", rstrip=True, special=True)])
    assert targets_of(encode(chat("hi", "  yo"), tokenizer=tokenizer), tokenizer) == ["yo</s>"]


def test_reasoning_and_tool_calls_carry_loss_and_results_do_not():
    messages = [
        system("s"),
        user("q"),
        call("Oslo", "Wait.", reasoning_content="hm"),
        result("cold"),
        assistant("Cold."),
    ]
    first = (
        '<think>\nhm\n</think>\nWait.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    )
    encoded = encode(chat(*messages, tools=TOOLS))
    assert targets_of(encoded) == [first + END, "Cold." + END]
    expected = shared_tokenizer("builtin").apply_chat_template(messages, tools=TOOLS, return_dict=False)
    assert encoded.sides[0][0].tolist() == expected


def test_encoding_leaves_the_example_as_it_was():
    side = chat(user(END), call(END, reasoning_content="hm"), result("cold"), assistant("ok"), tools=TOOLS)
    before = copy.deepcopy(side)
    assert not isinstance(encode(side), Exception)
    assert side == before


@pytest.mark.parametrize(
    ("train_on", "untrained", "expected"),
    [
        ("last_assistant", (), [f"d{END}"]),
        ("assistant", (3,), [f"b{END}"]),
        ("all", (0, 1), [f"c{END}\n<|im_start|>assistant\nd{END}\n"]),
        ("all", (1, 2), ["<|im_start|>user\na", f"d{END}\n"]),
    ],
)
def test_train_on_chooses_among_the_messages_that_may_carry_loss(train_on, untrained, expected):
    side = chat(*"abcd", untrained=frozenset(untrained), weightless=frozenset(untrained))
    assert targets_of(encode(side, train_on=train_on)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat(*"abcd").messages},
        {"messages": chat(*"abcd").messages, "mask": "User"},
        {"system": "s", "history": [["a", "b"]], "instruction": "c", "output": "d"},
        {"question": "a", "answer": "b"},
        {"prompt": chat(*"abc").messages, "completion": [assistant("d")]},
    ],
)
def test_train_on_all_covers_every_token_of_every_schema(row):
    assert encode(side_of(row), train_on="all").sides[0][1].all()


@pytest.mark.parametrize("column", ["prompt", "history"])
def test_train_on_all_leaves_out_a_message_of_weight_zero_in_a_given_prompt(column):
    row = {"system": "s", "prompt": [user("c")], "completion": "d"}
    row[column] = [user("a"), assistant("wrong", weight=0), *row.get(column, [])]
    expected = [f"<|im_start|>system\ns{END}\n<|im_start|>user\na", f"c{END}\n<|im_start|>assistant\nd{END}\n"]
    assert targets_of(encode(side_of(row), train_on="all")) == expected


@pytest.mark.parametrize("side", [chat("a"), chat("a", "b", untrained=frozenset({1}))])
def test_a_chat_without_a_trained_reply_is_dropped(side):
    outcome = encode(side)
    assert (type(outcome), str(outcome)) == (Dropped, "nothing_to_learn")


@pytest.mark.parametrize("inline", [False, True])
def test_reasoning_that_the_template_strips_is_noted_and_each_answer_is_there_once(inline):
    stripping = template(
        "<{{ m.role }}>{% if loop.last %}{{ m.reasoning_content }}{{ m.content }}"
        "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}</s>"
    )
    thoughts = [f"<think>thought{n}</think>" for n in (1, 2)]
    one, two = (
        assistant(thought + answer) if inline else assistant(answer, reasoning_content=thought)
        for thought, answer in zip(thoughts, ("one", "two"), strict=True)
    )
    encoded = encode(chat("a", one, "b", two), chat_template=stripping, match_inference=False, rules_version=1)
    assert targets_of(encoded) == ["one</s>", "<think>thought2</think>two</s>"]
    assert "earlier reasoning stripped by the template" in encoded.notes


@pytest.mark.parametrize("task", ["sft", "ppo"])
def test_a_template_that_drops_part_of_a_conversation_says_what(task):
    no_system = template("{% if m.role != 'system' %}" + TAGGED + "{% endif %}")
    names_only = template("<{{ m.role }}>{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}</s>")
    calling = chat("q", call("Oslo"), result("cold"))
    for side, text, words in [
        (chat(system("s"), user("q"), assistant("a")), no_system, "drops message 1 (system)"),
        (calling, template(TAGGED), "drops the tool call weather of message 2"),
        (calling, names_only, "drops the arguments of the tool call weather"),
        (chat("weather?", "a", tools=TOOLS), template(TAGGED), "drops the list of tools"),
    ]:
        assert words in refusal(side, chat_template=text, task=task)


def test_a_template_that_joins_arguments_to_strings_gets_them_as_json_encoded_once():
    joining = template(
        "<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}"
        "{{ c.function.name + ' ' + c.function.arguments }}{% endfor %}</s>"
    )
    assert targets_of(encode(chat("q", call("Köln")), chat_template=joining)) == ['weather {"city": "Köln"}</s>']


def test_a_tokenizers_tool_template_is_used_for_rows_with_tools():
    texts = {"default": template(TAGGED), "tool_use": template(TAGGED, before="{{ tools[0].function.name }}")}
    tokenizer = small_tokenizer(chat_template=texts)
    assert text_of(encode(chat("a", "b"), tokenizer=tokenizer), tokenizer).startswith("<user>")
    assert text_of(encode(chat("a", "b", tools=TOOLS), tokenizer=tokenizer), tokenizer).startswith("weather<user>")


@pytest.mark.parametrize(
    ("turn", "prompt", "expected"),
    [
        ("<|{{ m.role }}|>\n{{ m.content }}", "<|assistant|>\n", ["b<|user|>", "d<|user|>"]),
        ("### {{ m.role }}:\n{{ m.content }}\n\n", "### assistant:\n", ["b\n\n### user:", "d\n\n### user:"]),
    ],
)
def test_where_no_turn_is_closed_the_next_turns_whole_tag_is_the_stop(turn, prompt, expected):
    encoded = encode(chat(*"abcd"), chat_template=template(turn, prompt))
    assert targets_of(encoded) == expected
    assert text_of(encoded).endswith(expected[-1])


def test_a_close_in_plain_words_carries_loss():
    plain = template("{{ m.role }}: {{ m.content }} END OF TURN\n", "assistant:")
    assert targets_of(encode(chat(*"abcd"), chat_template=plain)) == [" b END OF TURN", " d END OF TURN"]


def test_a_template_without_a_generation_prompt_trains_no_header_and_makes_no_prompt():
    unprompted = template(TAGGED, prompt="")
    assert targets_of(encode(chat(*"abcd"), chat_template=unprompted)) == ["b</s>", "d</s>"]
    assert "ignores add_generation_prompt" in refusal(chat("a"), chat_template=unprompted, task="ppo")


def test_a_template_that_insists_on_a_system_message_and_one_exchange_works():
    strict = template(TAGGED, before="{{ raise_exception('No!') if messages[0].role != 'system' or messages[3] }}")
    assert targets_of(encode(chat(system("s"), user("a"), assistant("b")), chat_template=strict)) == ["b</s>"]
    assert "refuses this conversation: No!" in refusal(chat("a", "b"), chat_template=strict)


def test_a_template_that_branches_on_content_is_followed():
    branching = template("<{{ m.role }}>{{ '[code]' if m.content.endswith('```') }}{{ m.content | trim }}</s>")
    encoded = encode(chat("```a```", "```b```", "c", " d "), chat_template=branching)
    assert targets_of(encoded) == ["[code]```b```</s>", "d</s>"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        template(TAGGED, prompt="<bot>"),
        template("<|{{ m.role }}|>{{ m.content }}", prompt="") + "<|assistant|>",
        template("{{ m.role }}: {{ m.content }}\n", prompt="") + "assistant:",
        template(
            "{% if m.role == 'user' %}[Round {{ loop.index0 // 2 }}]\nQ: {{ m.content }}\nA: "
            "{% else %}{{ m.content }}\n{% endif %}",
            prompt="",
        ),
        template("<s>{{ m.role }}\n{{ m.content }}</s>", prompt="<s>bot\n"),
        template("<{{ m.role }}>{{ m.content }}{{ m.content }}</s>"),
        template("<{{ m.role }}>{{ m.content | length }}:{{ m.content }}</s>"),
    ],
)
def test_a_mask_that_cannot_be_established_is_refused(text):
    for side in (chat(*"ab"), chat(*"abcd")):
        assert "cannot be established" in refusal(side, chat_template=text, match_inference=False)


def test_a_templates_own_generation_markers_are_followed():
    marked = template(
        "{% if m.role == 'assistant' %}{% generation %}<bot>{{ m.content }}{% endgeneration %}</s>"
        "{% generation %}!{% endgeneration %}{% else %}" + TAGGED + "{% endif %}"
    )
    assert targets_of(encode(chat(*"abcd"), chat_template=marked, match_inference=False)) == [
        "<bot>b",
        "!",
        "<bot>d",
        "!",
    ]
    last = encode(chat(*"abcd"), chat_template=marked, train_on="last_assistant", match_inference=False)
    assert targets_of(last) == ["<bot>d", "!"]


def test_markers_that_move_with_the_content_are_followed():
    moving = template(
        "<{{ m.role }}>{% if m.role == 'user' %}{{ m.content }}{% else %}{{ '!' if m.content[0] == '!' }}"
        "{% generation %}{{ m.content.lstrip('!') }}{% endgeneration %}{% endif %}</s>"
    )
    assert targets_of(encode(chat("a", "!b", "c", "d"), chat_template=moving)) == ["b", "d"]


def test_markers_that_join_a_trained_reply_to_an_untrained_one_are_refused():
    joined = "{% generation %}" + template(TAGGED) + "{% endgeneration %}"
    assert "join a reply" in refusal(
        chat(*"abcd"), chat_template=joined, train_on="last_assistant", match_inference=False
    )


def test_a_templates_today_is_the_first_of_january_2025():
    dated = template(TAGGED, before="{{ strftime_now('%d %b %Y') }}")
    assert text_of(encode(chat("a", "b"), chat_template=dated)).startswith("01 Jan 2025<user>")


def test_template_arguments_reach_the_template_as_text():
    encoded = encode(
        chat("a", "b"), chat_template=template(TAGGED, before="{{ x }}"), chat_template_kwargs={"x": "${y}"}
    )
    assert text_of(encoded).startswith("${y}<user>")
    with pytest.raises(ConfigError, match=r"chat_template_kwargs\.tools"):
        encode(chat("a", "b"), chat_template_kwargs={"tools": []})


@pytest.mark.parametrize(
    "code", ["messages.__class__.__mro__", "messages.append(1)", "dict.clear(messages[0])", "namespace(__html__=1)"]
)
def test_templates_run_in_the_sandbox(code):
    assert "refuses this conversation" in refusal(
        chat("a", "b"), chat_template=template(TAGGED, before=f"{{{{ {code} }}}}")
    )


def test_a_missing_or_broken_template_is_a_config_error_only_for_chats(tmp_path):
    for settings, words in [({}, r"data\.chat_template=chatml"), ({"chat_template": "a\n{% if %}"}, "line 2")]:
        encoder = Encoder(rules=TASKS["sft"].encoding, tokenizer=small_tokenizer(), **settings)
        assert not isinstance(encode_each(encoder, [Example((Plain("a", "b"),))])[0], Exception)
        with pytest.raises(ConfigError, match=words):
            encoder.encode_parts([Example((chat("a", "b"),))])
    with pytest.raises(ConfigError, match=r"absent\.jinja cannot be read"):
        encode(chat("a", "b"), chat_template=str(tmp_path / "absent.jinja"))


def test_a_bad_row_leaves_its_neighbours_alone():
    sides = [chat("a", "b"), chat("a", "half \ud83d"), chat("a"), chat("é", "ü")]
    encoder = Encoder(rules=TASKS["sft"].encoding, tokenizer=shared_tokenizer("builtin"))
    first, broken, dropped, last = encode_each(encoder, [Example((side,)) for side in sides])
    assert (targets_of(first), targets_of(last)) == ([f"b{END}"], [f"ü{END}"])
    assert "surrogate" in str(broken)
    assert (type(broken), type(dropped)) == (BadRow, Dropped)


@pytest.mark.parametrize(
    ("side", "train_on"),
    [
        (chat("a", ""), "all"),
        (chat("a", "", "b", " \n"), "assistant"),
        (chat("a", "b", "c", ""), "last_assistant"),
        (chat("a", "b", "c", "", untrained=frozenset({1})), "assistant"),
    ],
)
def test_a_chat_whose_trained_replies_are_all_blank_is_dropped(side, train_on):
    outcome = encode(side, train_on=train_on)
    assert (type(outcome), str(outcome)) == (Dropped, "nothing_to_learn")


@pytest.mark.parametrize("reply", [call("Oslo"), assistant("", reasoning_content="hm")])
def test_a_call_or_reasoning_alone_is_a_reply_to_learn(reply):
    assert targets_of(encode(chat("a", reply)))
