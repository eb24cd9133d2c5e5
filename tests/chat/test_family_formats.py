"""What is particular to the prompts and outputs of Qwen4, DeepSeek-V3.2, DeepSeek-V4 and Inkling."""

import re
from dataclasses import replace
from itertools import permutations, takewhile

import pytest

from overspill.chat.renderer import ChatRenderer
from overspill.tokenizer import Tokenizer
from overspill.tokenizer.special_tokens import DSML, INKLING_CALL, INKLING_END, INKLING_ROLE, INKLING_TEXT
from tests.chat.chat_models import (
    ARGUMENTS,
    DEEPSEEK_V4,
    DEEPSEEK_V32,
    GLM,
    INKLING,
    QWEN3_5,
    QWEN3_CODER,
    USER_MESSAGE,
    ChatModel,
    make_single_tool,
    make_tool_exchange,
    make_tools,
    parametrize_models,
    parse_output,
)
from tests.support.vocabularies import BYTE_TOKENS, CONTROL, NO_TOKEN_LIMIT, NORMAL, USER_DEFINED, make_gguf_metadata

QWEN4_LIKE_TEMPLATE = (
    "{# Reasoning effort is set to #}{% for message in messages %}"
    "{{ '<|im_start|>tool\\n' if message.role == 'tool' else '<|im_start|>user\\n' }}"
    "{{ message.content }}{{ '\\n<|im_end|>' }}{% endfor %}"
)
ANSWER = {"role": "assistant", "content": "ANSWER", "reasoning_content": "OLD THOUGHT"}
SYSTEM_MESSAGE = {"role": "system", "content": "RULES"}


def make_tokenizer(template_source, architecture="llama"):
    """The vocabulary has the 256 bytes, two newlines as one token, and two control tokens."""
    tokens = [*BYTE_TOKENS, "ĊĊ", "<|im_start|>", "<|im_end|>"]
    token_types = [NORMAL] * (len(tokens) - 2) + [CONTROL] * 2
    metadata = make_gguf_metadata(
        template_source, model="gpt2", pre="qwen4", tokens=tokens, token_type=token_types, merges=["Ċ Ċ"]
    )
    return Tokenizer.from_gguf(metadata | {"general.architecture": architecture})


@pytest.mark.parametrize(
    ("template_source", "merge_count"), [(QWEN4_LIKE_TEMPLATE, 0), (QWEN4_LIKE_TEMPLATE.replace("effort", ""), 2)]
)
def test_only_qwen4_encodes_content_apart_from_the_markup(template_source, merge_count):
    tokenizer = make_tokenizer(template_source)
    messages = [{"role": "user", "content": "\n1\n"}]
    token_ids = ChatRenderer(tokenizer).encode_chat(messages, max_tokens=NO_TOKEN_LIMIT)
    assert tokenizer.decode_bytes(token_ids) == b"user\n\n1\n\n"
    assert token_ids.count(len(BYTE_TOKENS)) == merge_count


@parametrize_models(DEEPSEEK_V32, DEEPSEEK_V4)
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": True}, {"thinking": True, "reasoning_effort": "max"}])
def test_builtin_template_writes_the_same_prompts_as_llama_cpp(model, variables):
    architecture = "deepseek32" if model.name == DEEPSEEK_V32 else "deepseek4"
    builtin_model = ChatModel(model.name, make_tokenizer(None, architecture).chat_template)
    assert builtin_model.renderer.tool_call_format is model.renderer.tool_call_format
    exchange = make_tool_exchange(("get", ARGUMENTS), ("get", {"text": "a"}))
    for messages in (
        [USER_MESSAGE],
        [SYSTEM_MESSAGE, USER_MESSAGE, ANSWER, USER_MESSAGE, USER_MESSAGE],
        [SYSTEM_MESSAGE, USER_MESSAGE, *exchange],
        [USER_MESSAGE, *exchange, *exchange, ANSWER, SYSTEM_MESSAGE, USER_MESSAGE],
    ):
        for tools in ((), make_tools()):
            options = {"max_tokens": NO_TOKEN_LIMIT, "tools": tools, "variables": variables}
            prompt, expected_prompt = (
                "".join(
                    chat_model.tokenizer.get_added_token_text(token_id) or chat_model.decode_tokens([token_id])
                    for token_id in chat_model.renderer.encode_chat(messages, **options)
                )
                for chat_model in (builtin_model, model)
            )
            if not variables:  # DeepSeek's encoder ends the prompt as it writes earlier turns, without `<think>`.
                expected_prompt = expected_prompt.replace("<think></think>", "</think>")
            # DeepSeek's encoder also separates the tools from an empty system message.
            assert prompt == re.sub(r"(?<!RULES\n\n)## Tools", "\n\n## Tools", expected_prompt)


def test_dsml_in_a_message_is_text_although_ggufs_declare_it_user_defined():
    token_types = [NORMAL] * len(BYTE_TOKENS) + [USER_DEFINED]
    metadata = make_gguf_metadata(
        "{{ messages[0].content }}",
        model="gpt2",
        pre="joyai-llm",
        tokens=[*BYTE_TOKENS, DSML],
        token_type=token_types,
        merges=[],
    )
    renderer = ChatRenderer(Tokenizer.from_gguf(metadata))
    token_ids = renderer.encode_chat([{"role": "user", "content": DSML}], max_tokens=NO_TOKEN_LIMIT)
    assert len(token_ids) == len(DSML.encode())


@parametrize_models(DEEPSEEK_V4)
@pytest.mark.parametrize("value", ["12", 12, "null", None, [f"</{DSML}parameter>"], "", {"a": "b"}])
def test_dsml_attribute_determines_the_type_of_an_untyped_argument(model, value):
    tools = make_single_tool({"properties": {"a": {}}})
    _, text = model.render_calls(("get", {"a": value}))
    output_format = model.make_output_format(tools=tools)
    assert model.accepts_output(output_format, text)
    assert parse_output(output_format, text).decode_calls() == [("get", {"a": value})]


@parametrize_models(DEEPSEEK_V4)
@pytest.mark.parametrize("arguments", [{"text": 1, "count": 1}, {"text": "a", "count": "1"}])
def test_dsml_attribute_must_match_the_schema(model, arguments):
    assert not model.accepts_output(model.make_output_format(), model.render_call("get", arguments))


@parametrize_models(INKLING)
def test_inkling_call_may_follow_content_and_omit_the_name_in_its_header(model):
    preamble = f"{INKLING_ROLE}{INKLING_TEXT}One moment.{INKLING_END}"
    call = f'{INKLING_ROLE}{INKLING_CALL}{{"name":"get_all","args":{{}}}}{INKLING_END}'
    output_format = model.make_output_format()
    assert model.accepts_output(output_format, preamble + call + call)
    assert parse_output(output_format, preamble + call + call) == ("", "One moment.", [("get_all", "{}")] * 2)
    assert not model.accepts_output(replace(output_format, allows_parallel_calls=False), call + call)
    assert not model.accepts_output(model.make_output_format("required"), preamble)


@parametrize_models(INKLING)
def test_inkling_end_marker_inside_a_json_string_is_content(model):
    output_format = model.make_output_format("none", json_schema={"type": "string"})
    content = f'"a{INKLING_END}b"'
    text = INKLING_ROLE + INKLING_TEXT + content + INKLING_END
    assert model.accepts_output(output_format, text)
    assert parse_output(output_format, text) == ("", content, [])


@parametrize_models(INKLING)
def test_inkling_history_ignores_the_name_of_an_agent(model):
    call_message, result = make_tool_exchange(("get", ARGUMENTS))
    named_history = [USER_MESSAGE, call_message | {"name": "planner"}, result, ANSWER | {"name": "planner"}]
    assert model.encode_chat(named_history) == model.encode_chat([USER_MESSAGE, call_message, result, ANSWER])


@parametrize_models(INKLING, DEEPSEEK_V4)
def test_output_text_in_a_history_extends_the_previous_prompt(model):
    prompt_ids = model.encode_chat([USER_MESSAGE])
    expected_ids = model.encode_chat([USER_MESSAGE, ANSWER, USER_MESSAGE])
    output_ids = takewhile(
        lambda token_id: token_id not in model.tokenizer.eos_token_ids, expected_ids[len(prompt_ids) :]
    )
    output = model.decode_tokens(output_ids)
    assert parse_output(model.make_output_format(), output) == ("OLD THOUGHT", "ANSWER", [])
    assert model.encode_chat([USER_MESSAGE, {"role": "assistant", "content": output}, USER_MESSAGE]) == expected_ids


@pytest.mark.parametrize("token_type", [CONTROL, USER_DEFINED], ids=["qwen4", "flash_next"])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"content": "a</think>b"}, b"<think>a</think>b"),
        ({"content": "<think>a</think>b</think>c"}, b"<think>a</think>b</think>c"),
        ({"content": "b</think>c", "reasoning": "a"}, b"<think>a</think>b</think>c"),
    ],
)
def test_inline_reasoning_reaches_a_template_that_reads_only_reasoning_content(token_type, fields, expected):
    metadata = make_gguf_metadata(
        "<think>{{ messages[-1].reasoning_content }}</think>{{ messages[-1].content }}",
        model="gpt2",
        pre="qwen4",
        tokens=[*BYTE_TOKENS, "<think>", "</think>"],
        token_type=[NORMAL] * len(BYTE_TOKENS) + [token_type] * 2,
        merges=[],
    )
    tokenizer = Tokenizer.from_gguf(metadata)
    token_ids = ChatRenderer(tokenizer).encode_chat([{"role": "assistant", **fields}], max_tokens=NO_TOKEN_LIMIT)
    assert tokenizer.decode_bytes(token_ids) == expected


@parametrize_models(QWEN3_5, QWEN3_CODER)
@pytest.mark.parametrize("empty_value", ["\n", "\n\n"])
def test_qwen_empty_string_does_not_consume_the_next_argument(model, empty_value):
    arguments = {"text": "", "count": 1}
    text = model.render_call("get", arguments).replace("<parameter=text>\n\n", f"<parameter=text>{empty_value}")
    assert model.accepts_output(model.make_output_format(), text)
    assert parse_output(model.make_output_format(), text).decode_calls() == [("get", arguments)]


@parametrize_models(QWEN3_5, GLM, DEEPSEEK_V4)
def test_required_tagged_arguments_may_come_in_any_order(model):
    properties = {key: {"type": "string"} for key in "abcd"}
    output_format = model.make_output_format(
        tools=make_single_tool({"properties": properties, "required": list("abc")})
    )
    for keys in permutations("abc"):
        assert model.accepts_output(output_format, model.render_call("get", dict.fromkeys((*keys, "d"), "x")))
        assert not model.accepts_output(output_format, model.render_call("get", dict.fromkeys(("d", *keys[1:]), "x")))


@parametrize_models(QWEN3_CODER)
@pytest.mark.parametrize("content", ["", "One moment."])
def test_qwen3_coder_call_may_omit_its_first_tag(model, content):
    _, calls_text = model.render_calls(("get", ARGUMENTS), ("get_all", {}))
    text = f"{content}\n\n{calls_text.replace('<tool_call>', '', 1).lstrip()}"
    assert model.accepts_output(model.make_output_format(), text)
    parsed = parse_output(model.make_output_format(), text)
    assert (parsed.content, parsed.decode_calls()) == (content, [("get", ARGUMENTS), ("get_all", {})])
