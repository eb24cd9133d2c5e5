"""Tests the OpenAI API with the official client and a tiny model. The Python API gives the expected results."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from overspill import LLM
from tests.support import tiny
from tests.support.server import HELLO, JSON_HEADERS, serve_in_thread

SIXTY_TOKENS = {"max_tokens": 60, "extra_body": {"ignore_eos": True}}
HIGH_TEMPERATURE = {"temperature": 5, "seed": 1}
BAN_WHITESPACE = {str(tiny.VOCAB.index(token)): -100 for token in "ĠĊĉ"}  # Space, newline and tab in byte-level BPE.
BAN_EOS = {"0": -100}


class Lamp(pydantic.BaseModel):
    color: Literal["red", "tan"]


def create_checked_chat(client, messages=HELLO, **request_kwargs):
    """Return a chat completion, after checking that streaming gives the same result and that both match the types."""
    create = client.chat.completions.with_raw_response.create
    response = create(model="any", messages=messages, **request_kwargs)
    completion = ChatCompletion.model_validate_json(response.text, strict=True)
    stream_state = ChatCompletionStreamState()
    for chunk in create(model="any", messages=messages, stream=True, **request_kwargs).parse():
        stream_state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True))
    streamed_choices = stream_state.current_completion_snapshot.choices
    assert list(map(normalize_choice, streamed_choices)) == list(map(normalize_choice, completion.choices))
    return completion


def normalize_choice(choice):
    """Return the fields that must be equal in a streamed and a non-streamed choice."""
    message = choice.message
    return {
        "content": message.content or "",
        "reasoning": getattr(message, "reasoning_content", ""),
        "tool_calls": [(call.function.name, call.function.arguments) for call in message.tool_calls or ()],
        "logprobs": choice.logprobs.content if choice.logprobs else [],
        "finish_reason": choice.finish_reason,
    }


def make_response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": True}}


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        HIGH_TEMPERATURE,
        HIGH_TEMPERATURE | {"top_p": 0.5, "top_k": 20, "min_p": 0.1},
        {"presence_penalty": 1.0, "frequency_penalty": 2.0, "repetition_penalty": 1.5},
        {"logit_bias": {"70": 100}},
    ],
    ids=str,
)
def test_chat_completion_equals_the_python_reply(client, reference_llm, sampling):
    expected = reference_llm.chat(HELLO, max_tokens=60, ignore_eos=True, **sampling)
    completion = create_checked_chat(client, max_completion_tokens=60, extra_body={"ignore_eos": True, **sampling})
    assert completion.choices[0].message.content == expected.text
    assert completion.choices[0].finish_reason == "length"
    assert completion.usage.prompt_tokens == expected.prompt_tokens
    assert completion.usage.completion_tokens == 60
    default_text = reference_llm.chat(HELLO, max_tokens=60, ignore_eos=True).text
    assert (expected.text != default_text) == bool(sampling)  # Otherwise the parameters might have been ignored.


def test_logprobs_cover_the_text_when_tokens_split_characters(client, reference_llm):
    expected = reference_llm.chat(HELLO, max_tokens=60, ignore_eos=True, top_logprobs=3, **HIGH_TEMPERATURE)
    (choice,) = create_checked_chat(client, logprobs=True, top_logprobs=3, **SIXTY_TOKENS, **HIGH_TEMPERATURE).choices
    tokens = choice.logprobs.content
    assert [token.logprob for token in tokens] == expected.logprobs
    top_logprobs = [[top.logprob for top in token.top_logprobs] for token in tokens]
    assert top_logprobs == [list(entry.values()) for entry in expected.top_logprobs]
    text_bytes = bytes(byte for token in tokens for byte in token.bytes)
    assert text_bytes.decode(errors="replace") == choice.message.content
    assert "\ufffd" in choice.message.content


@pytest.mark.parametrize(("max_tokens", "expected_content"), [(6, '"😀"'), (3, '"\ufffd')])
def test_multi_token_character_is_complete_or_one_replacement_character(client, max_tokens, expected_content):
    response_format = make_response_format({"const": "😀"})
    completion = create_checked_chat(
        client, response_format=response_format, max_tokens=max_tokens, logit_bias=BAN_WHITESPACE
    )
    assert completion.choices[0].message.content == expected_content


def test_stop_string_is_excluded_from_the_text_and_the_logprobs(client):
    logit_bias = {str(tiny.VOCAB.index(token)): 100 for token in ("ab", "c", "d")}
    request_kwargs = {"logit_bias": logit_bias, **HIGH_TEMPERATURE, **SIXTY_TOKENS}
    full_text = create_checked_chat(client, **request_kwargs).choices[0].message.content
    (choice,) = create_checked_chat(client, stop=["bcd", "never"], logprobs=True, **request_kwargs).choices
    assert choice.message.content == full_text[: full_text.index("bcd")]
    assert choice.finish_reason == "stop"
    # The stop string starts inside the token "ab", which is reported in full.
    assert "".join(token.token for token in choice.logprobs.content) == choice.message.content + "b"


def test_choices_use_consecutive_seeds_and_share_one_prefill(client, reference_llm, steps):
    messages = [{"role": "user", "content": "x" * 200}]
    request_kwargs = {"n": 3, **HIGH_TEMPERATURE, **SIXTY_TOKENS}
    usage = client.chat.completions.create(model="", messages=messages, **request_kwargs).usage
    prefill_lengths = [len(token_ids) for step in steps for _, token_ids in step if len(token_ids) > 1]
    assert sum(prefill_lengths) == usage.prompt_tokens
    assert usage.completion_tokens == 180
    expected_texts = [
        reference_llm.chat(messages, temperature=5, seed=seed, max_tokens=60, ignore_eos=True).text
        for seed in (1, 2, 3)
    ]
    completion = create_checked_chat(client, messages, **request_kwargs)
    assert [choice.message.content for choice in completion.choices] == expected_texts
    assert len(set(expected_texts)) == 3


def test_stream_usage_is_optional_and_counts_cached_tokens_per_salt(client):
    def list_chunks(cache_salt, **request_kwargs):
        messages = [{"role": "user", "content": "y" * 150}]
        request_kwargs["extra_body"] = {"cache_salt": cache_salt}
        stream = client.chat.completions.create(
            model="", messages=messages, max_tokens=3, stream=True, **request_kwargs
        )
        return list(stream)

    assert all(chunk.choices and not chunk.usage for chunk in list_chunks("a"))
    *content_chunks, usage_chunk = list_chunks("a", stream_options={"include_usage": True})
    assert not any(chunk.usage for chunk in content_chunks)
    assert usage_chunk.choices == []
    assert usage_chunk.usage.prompt_tokens_details.cached_tokens >= 128
    other_salt_chunk = list_chunks("b", stream_options={"include_usage": True})[-1]
    assert other_salt_chunk.usage.prompt_tokens_details.cached_tokens == 0


def test_content_parts_are_joined_and_the_developer_role_means_system(client):
    parts = [{"type": "text", "text": "be "}, {"type": "text", "text": "<end>"}]
    developer_messages = [{"role": "developer", "content": parts}, *HELLO]
    system_messages = [{"role": "system", "content": "be <end>"}, *HELLO]
    developer_completion = create_checked_chat(client, developer_messages, logprobs=True, **SIXTY_TOKENS)
    system_completion = create_checked_chat(client, system_messages, logprobs=True, **SIXTY_TOKENS)
    assert normalize_choice(developer_completion.choices[0]) == normalize_choice(system_completion.choices[0])
    # Each character is one token, including those of the user's "<end>". Each "." stands for a control token.
    assert system_completion.usage.prompt_tokens == len("system: be <end>.user: hello.assistant:")


def test_context_length_truncates_a_reply_and_rejects_a_long_prompt(client):
    assert client.models.list().data[0].context_length == 512
    assert client.models.retrieve("tiny").max_model_len == 512
    messages = [{"role": "user", "content": "x" * 480}]
    completion = create_checked_chat(client, messages, max_tokens=10**6, extra_body={"ignore_eos": True})
    assert completion.usage.total_tokens == 512
    assert completion.choices[0].finish_reason == "length"
    too_long_messages = [{"role": "user", "content": "x" * 500}]
    for is_streaming in (False, True):
        with pytest.raises(openai.BadRequestError, match="maximum context length") as error_info:
            client.chat.completions.create(model="", messages=too_long_messages, stream=is_streaming)
        assert error_info.value.code == "context_length_exceeded"


def test_client_parses_structured_output(client):
    completion = client.chat.completions.parse(model="", messages=HELLO, response_format=Lamp)
    assert isinstance(completion.choices[0].message.parsed, Lamp)


def test_client_parses_a_streamed_tool_call(client):
    request_kwargs = {
        "tools": [openai.pydantic_function_tool(Lamp)],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "logit_bias": BAN_WHITESPACE,
    }
    with client.chat.completions.stream(model="", messages=HELLO, **request_kwargs) as stream:
        (done_event,) = (event for event in stream if event.type == "tool_calls.function.arguments.done")
        (choice,) = stream.get_final_completion().choices
    assert type(done_event.parsed_arguments) is Lamp
    assert done_event.index == 0
    assert choice.finish_reason == "tool_calls"
    assert create_checked_chat(client, **request_kwargs).choices[0].message.content is None
    assert create_checked_chat(client, max_tokens=5, **request_kwargs).choices[0].finish_reason == "length"


def test_each_streamed_tool_call_has_its_own_index_and_id(client):
    function = {"name": "f", "strict": True, "parameters": {"additionalProperties": False}}
    request_kwargs = {
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "required",
        "logit_bias": BAN_EOS | BAN_WHITESPACE,
        "max_tokens": 150,
    }
    stream = client.chat.completions.create(model="", messages=HELLO, stream=True, **request_kwargs)
    started_calls = [call for chunk in stream for call in chunk.choices[0].delta.tool_calls or () if call.id]
    assert [call.index for call in started_calls] == [0, 1, 2]
    assert len({call.id for call in started_calls}) == 3
    assert create_checked_chat(client, **request_kwargs).choices[0].message.tool_calls[1].function.arguments == "{}"

    request_kwargs["tool_choice"] = {"type": "function", "function": {"name": "f"}}
    (choice,) = create_checked_chat(client, **request_kwargs).choices
    assert len(choice.message.tool_calls) == 1
    assert choice.finish_reason == "tool_calls"


def test_seed_of_minus_one_is_random(client):
    completions = [
        client.chat.completions.create(model="", messages=HELLO, temperature=5, seed=-1, **SIXTY_TOKENS)
        for _ in range(2)
    ]
    assert len({completion.choices[0].message.content for completion in completions}) == 2


def test_reasoning_is_separate_from_content_and_follows_reasoning_effort(granite, tmp_path):
    model_directory = tiny.save_safetensors(granite, tmp_path)
    chat_template = tiny.CHAT_TEMPLATE + "{{ extra }}{{ '<think>' if enable_thinking }}"
    (model_directory / "chat_template.jinja").write_text(chat_template)
    with LLM(model_directory) as llm, serve_in_thread(llm) as server:
        (reasoning_choice,) = create_checked_chat(server.client, reasoning_effort="low", **SIXTY_TOKENS).choices
        (direct_choice,) = create_checked_chat(server.client, reasoning_effort="none", **SIXTY_TOKENS).choices
        default_usage = create_checked_chat(server.client, **SIXTY_TOKENS).usage
        extra_body = {"chat_template_kwargs": {"extra": "12345"}}
        extended_usage = create_checked_chat(server.client, max_tokens=1, extra_body=extra_body).usage
    assert extended_usage.prompt_tokens == default_usage.prompt_tokens + 5
    assert reasoning_choice.message.content == ""
    assert reasoning_choice.message.reasoning_content
    assert direct_choice.message.content
    assert not hasattr(direct_choice.message, "reasoning_content")


def test_completions_accept_text_token_ids_and_batches(client, reference_llm):
    prompts = ["one", tiny.make_prompt(9)]
    request_kwargs = {"model": "", "extra_body": {"ignore_eos": True}}
    expected_replies = [reference_llm.generate(prompt, max_tokens=16, ignore_eos=True) for prompt in prompts]

    response = client.completions.create(prompt=prompts, n=2, logprobs=2, **request_kwargs)
    completion = Completion.model_validate(response.to_dict(), strict=True)
    expected_choices = [(reply.text, reply.logprobs) for reply in expected_replies for _ in range(2)]
    assert [(choice.text, choice.logprobs.token_logprobs) for choice in completion.choices] == expected_choices
    assert completion.usage.prompt_tokens == 12
    assert completion.usage.completion_tokens == 64

    chunks = client.completions.create(prompt=prompts[1], stream=True, logprobs=2, **request_kwargs)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected_replies[1].text

    echo_completion = client.completions.create(prompt="one", echo=True, logprobs=None, **request_kwargs)
    assert echo_completion.choices[0].text == "one" + expected_replies[0].text


def make_nested_array_schema(depth):
    return {"type": "array", "items": make_nested_array_schema(depth - 1)} if depth else {}


def make_reference_chain_schema(length):
    return {"$ref": "#/$defs/0", "$defs": {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}}


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"best_of": 2}, "best_of"),
        ({"dry_multiplier": 0.8}, "dry_multiplier"),
        ({"stop_token_ids": list(range(65))}, "limited to 64"),
        ({"stop_token_ids": [9999]}, "stop_token_ids"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"n": 100}, "limit is 64"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"9999": 1}}, "token ids are"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "1024 tokens"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [{"type": "custom"}]}, "tool 1"),
        ({"tools": [{"function": {"name": "f"}}], "tool_choice": {"function": {"name": "g"}}}, "'g'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text only"),
        ({"messages": []}, "messages"),
        ({"response_format": make_response_format(make_nested_array_schema(70))}, "64 levels"),
        ({"response_format": make_response_format(make_reference_chain_schema(5000))}, "2000 objects"),
        ({"response_format": make_response_format({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": make_response_format({"$ref": "other.json"})}, "other.json"),
        ({"response_format": make_response_format({"type": "integer", "minimum": 2, "maximum": 1})}, "minimum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_gets_400_that_names_the_cause(server, fields, expected_text):
    body = json.dumps({"messages": HELLO} | fields)
    response = server.http.post("/v1/chat/completions", content=body, headers=JSON_HEADERS)
    assert response.status_code == 400
    error = response.json()["error"]
    assert error["type"] == "invalid_request_error"
    assert expected_text in error["message"]


def test_parameters_without_effect_are_accepted(client):
    no_op_fields = {"user": "a", "store": False, "best_of": 1, "stop": [], "tools": [], "top_k": -1, "audio": None}
    assert create_checked_chat(client, max_tokens=1, extra_body=no_op_fields).usage.completion_tokens == 1
