"""A final assistant message is continued: the prompt ends inside it."""

import pytest

from overspill.chat.renderer import ChatRenderer
from overspill.chat.request_encoder import encode_chat_request
from overspill.config.sampling import ChatParams
from overspill.errors import InputError
from tests.chat.chat_models import (
    ALL_TEMPLATES,
    GRANITE,
    QWEN3,
    QWEN3_5,
    REASONING_TEMPLATES,
    USER_MESSAGE,
    make_tool_exchange,
    make_tools,
    parametrize_models,
)
from tests.support.vocabularies import NO_TOKEN_LIMIT, TOKENIZER_CASES, load_tokenizers

PREFILL = '{"colour": "'
MESSAGES = [USER_MESSAGE, {"role": "assistant", "content": PREFILL}]
SCHEMA = {"type": "object", "properties": {"colour": {"enum": ["red"]}}, "required": ["colour"]}


@pytest.fixture
def granite_renderer():
    tokenizer, _ = load_tokenizers("granite")
    return ChatRenderer(tokenizer)


def encode_request(renderer, messages, **params):
    return encode_chat_request(renderer, messages, ChatParams(**params), NO_TOKEN_LIMIT)


@pytest.mark.parametrize("case", TOKENIZER_CASES)
@pytest.mark.parametrize("continue_final_message", [None, True, False])
def test_prompt_ids_match_transformers(case, continue_final_message):
    tokenizer, reference = load_tokenizers(case)
    starts_turn = continue_final_message is False
    expected_ids = reference.apply_chat_template(
        MESSAGES, continue_final_message=not starts_turn, add_generation_prompt=starts_turn, return_dict=False
    )
    token_ids, _ = encode_request(ChatRenderer(tokenizer), MESSAGES, continue_final_message=continue_final_message)
    assert token_ids == expected_ids


@parametrize_models(*ALL_TEMPLATES)
@pytest.mark.parametrize("params", [{}, {"tools": make_tools()}], ids=["plain", "tools"])
def test_continuation_is_parsed_as_content(model, params):
    messages = [USER_MESSAGE, {"role": "assistant", "content": "It is"}]
    token_ids, output_format = encode_request(model.renderer, messages, **params)
    assert model.decode_tokens(token_ids).endswith("It is")
    assert model.accepts_output(output_format, " red.")
    assert model.stream_output(output_format, " red.").texts_by_type == {"content": " red."}


@parametrize_models(*ALL_TEMPLATES)
def test_schema_resumes_inside_the_message(model):
    _, output_format = encode_request(model.renderer, MESSAGES, json_schema=SCHEMA)
    assert model.accepts_output(output_format, 'red"}')
    assert not model.accepts_output(output_format, 'blue"}')
    assert not model.accepts_output(output_format, PREFILL + 'red"}')
    assert model.stream_output(output_format, 'red"}').texts_by_type == {"content": 'red"}'}


@parametrize_models(QWEN3)
def test_message_that_contradicts_the_schema_is_rejected(model):
    _, output_format = encode_request(model.renderer, MESSAGES, json_schema={"type": "array"})
    with pytest.raises(InputError, match="final assistant message"):
        model.compile_matcher(output_format)


@parametrize_models(*REASONING_TEMPLATES)
def test_unfinished_reasoning_is_continued(model):
    messages = [USER_MESSAGE, {"role": "assistant", "reasoning_content": "Let me"}]
    token_ids, output_format = encode_request(model.renderer, messages)
    delimiters = output_format.reasoning_delimiters
    prompt = model.decode_tokens(token_ids)
    assert prompt.endswith("Let me")
    assert prompt.count(delimiters.start) == 1
    output = model.stream_output(output_format, f" see{delimiters.end}Red")
    assert output.texts_by_type == {"reasoning": " see", "content": "Red"}


@parametrize_models(QWEN3, QWEN3_5)
def test_inline_reasoning_is_kept(model):
    content = "<think>\nEasy.\n</think>\n\nIt is"
    token_ids, output_format = encode_request(model.renderer, [USER_MESSAGE, {"role": "assistant", "content": content}])
    assert model.decode_tokens(token_ids).endswith(f"assistant\n{content}")
    assert model.stream_output(output_format, " red.").texts_by_type == {"content": " red."}


@parametrize_models(GRANITE)
def test_required_call_follows_the_message(model):
    messages = [USER_MESSAGE, {"role": "assistant", "content": "One moment."}]
    _, output_format = encode_request(model.renderer, messages, tools=make_tools(), tool_choice="required")
    assert model.accepts_output(output_format, model.render_call("get_all", {}))


def test_empty_assistant_message_starts_a_new_turn(granite_renderer):
    expected = encode_request(granite_renderer, [USER_MESSAGE])
    assert encode_request(granite_renderer, [USER_MESSAGE, {"role": "assistant", "content": ""}]) == expected


@pytest.mark.parametrize(
    "messages", [[USER_MESSAGE], [USER_MESSAGE, make_tool_exchange(("get", {}))[0]]], ids=["user", "calls"]
)
def test_only_an_assistant_message_without_calls_can_be_continued(granite_renderer, messages):
    _, output_format = encode_request(granite_renderer, messages)
    assert not output_format.is_continuation
    with pytest.raises(InputError, match="continue_final_message"):
        encode_request(granite_renderer, messages, continue_final_message=True)
