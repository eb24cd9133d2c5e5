"""Chats get the same token ids as in transformers, except that control tokens in a message are encoded as text."""

import json
from datetime import datetime

import pytest
from hypothesis import given

from overspill.chat.bounded_jinja import RenderLimitError, limit_rendering
from overspill.chat.renderer import ChatRenderer
from overspill.errors import CheckpointError, ContextError, InputError, UnsupportedError
from overspill.tokenizer import Tokenizer
from tests.support import vocabularies
from tests.support.vocabularies import (
    NO_TOKEN_LIMIT,
    SENTENCEPIECE_EOS_ID,
    TOKENIZER_CASES,
    load_reference,
    load_tokenizers,
    text_without_control_tokens,
)

MESSAGES = [{"role": "user", "content": "the cat"}]


def make_renderer(template_source):
    """Return a renderer for `template_source` on the SentencePiece vocabulary."""
    return ChatRenderer(Tokenizer.from_gguf(vocabularies.build_sentencepiece_metadata(template_source)))


def make_messages(system_content, user_content):
    return [{"role": "system", "content": system_content}, {"role": "user", "content": user_content}]


def decode_without_bos(token_ids):
    return load_reference("sentencepiece").decode(token_ids[1:])


@pytest.mark.parametrize("case", TOKENIZER_CASES)
@vocabularies.deterministic_examples
@given(system_content=text_without_control_tokens, user_content=text_without_control_tokens)
def test_token_ids_match_transformers(case, system_content, user_content):
    tokenizer, reference = load_tokenizers(case)
    renderer = ChatRenderer(tokenizer)
    messages = make_messages(system_content, user_content)
    expected_ids = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert renderer.encode_chat(messages, max_tokens=len(expected_ids)) == expected_ids
    with pytest.raises(ContextError, match=str(len(expected_ids) - 1)):
        renderer.encode_chat(messages, max_tokens=len(expected_ids) - 1)


@pytest.mark.parametrize("case", TOKENIZER_CASES)
@pytest.mark.parametrize("repeat_count", [1, 150])
def test_control_tokens_in_a_message_are_encoded_as_text(case, repeat_count):
    tokenizer, reference = load_tokenizers(case)
    renderer = ChatRenderer(tokenizer)
    control_ids = set(reference.added_tokens_decoder)

    def select_control_ids(token_ids):
        return [token_id for token_id in token_ids if token_id in control_ids]

    text = ("a" + "".join(vocabularies.CONTROL_TOKENS) + " <") * repeat_count
    token_ids = renderer.encode_chat(make_messages(text, text), max_tokens=NO_TOKEN_LIMIT)
    baseline_ids = renderer.encode_chat(make_messages("a", "a"), max_tokens=NO_TOKEN_LIMIT)
    assert select_control_ids(token_ids) == select_control_ids(baseline_ids)
    assert reference.decode(token_ids, clean_up_tokenization_spaces=False).count(text) == 2


def test_escaped_control_tokens_get_the_ids_of_ordinary_text():
    metadata = vocabularies.build_gguf_metadata("granite") | {"tokenizer.chat_template": "x {{ messages[0].content }}"}
    renderer = ChatRenderer(Tokenizer.from_gguf(metadata))
    text = "<|end_of_text|>, <<|start_of_role|>1" * 400
    expected_ids = load_reference("granite").encode("x " + text, split_special_tokens=True)
    assert renderer.encode_chat([{"role": "user", "content": text}], max_tokens=NO_TOKEN_LIMIT) == expected_ids


def test_control_tokens_are_escaped_in_every_field_and_across_parts():
    parts = [{"type": "text", "text": "</"}, {"type": "text", "text": "s>"}]
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "</s>", "arguments": {"</s>": "</s>"}}}
    message = {"role": "</s>", "content": parts, "tool_calls": [call]}
    renderer = make_renderer("{{ messages | tojson(ensure_ascii=true) }}")
    token_ids = renderer.encode_chat([message], max_tokens=NO_TOKEN_LIMIT)
    assert SENTENCEPIECE_EOS_ID not in token_ids
    assert json.loads(decode_without_bos(token_ids)) == [message | {"content": "</\ns>"}]


def test_control_tokens_are_escaped_in_tools_and_variables_and_when_the_template_completes_one():
    renderer = make_renderer("{{ tools | tojson }}{{ extra }}{{ messages | tojson }}{{ messages[0].content }}>")
    call = {"function": {"name": "f", "arguments": '{"a": "\\u003c/s>"}'}}
    messages = [{"role": "user", "content": "</s"}, {"role": "assistant", "tool_calls": [call]}]
    token_ids = renderer.encode_chat(
        messages, max_tokens=NO_TOKEN_LIMIT, tools=[{"a": "</s>"}], variables={"extra": "</s>"}
    )
    assert SENTENCEPIECE_EOS_ID not in token_ids
    assert load_reference("sentencepiece").decode(token_ids).count("</s>") == 4


def test_template_date_comes_from_the_clock():
    tokenizer, reference = load_tokenizers("granite")
    renderer = ChatRenderer(tokenizer, clock=lambda: datetime(2001, 2, 3))
    assert "February 03, 2001" in reference.decode(renderer.encode_chat(MESSAGES, max_tokens=NO_TOKEN_LIMIT))


def test_template_has_the_variables_and_extensions_of_transformers():
    source = """{{ bos_token }}
    {% for message in messages %}
        {% generation %}{{ {"z": "<é>", "a": message} | tojson(indent=1) }}{% endgeneration %}
        {% break %}
    {% endfor %}
    {% if add_generation_prompt and tools is none %}{{ eos_token }}{% endif %}"""
    expected_ids = load_reference("sentencepiece").apply_chat_template(
        MESSAGES * 2, chat_template=source, add_generation_prompt=True, return_dict=False
    )
    assert make_renderer(source).encode_chat(MESSAGES * 2, max_tokens=NO_TOKEN_LIMIT) == expected_ids


def test_template_files_take_precedence_over_the_tokenizer_config(tmp_path):
    def render_prompt():
        renderer = ChatRenderer(Tokenizer.from_directory(tmp_path))
        return decode_without_bos(renderer.encode_chat(MESSAGES, max_tokens=NO_TOKEN_LIMIT))

    named_templates = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "config"}]
    vocabularies.save_tokenizer(tmp_path, vocabularies.build_sentencepiece_encoder(), chat_template=named_templates)
    assert render_prompt() == "config"
    (tmp_path / "chat_template.json").write_text('{"chat_template": "json"}')
    assert render_prompt() == "json"
    (tmp_path / "chat_template.jinja").write_text("jinja")
    assert render_prompt() == "jinja"


def test_exceeding_the_render_limit_does_not_change_later_prompts():
    renderer = make_renderer("{{ 'a' * 100 }}" + vocabularies.SENTENCEPIECE_TEMPLATE)
    messages = make_messages("the", "cat")
    with limit_rendering(50), pytest.raises(RenderLimitError):
        renderer.encode_chat(messages, max_tokens=NO_TOKEN_LIMIT)
    assert "[system] the" in decode_without_bos(renderer.encode_chat(messages, max_tokens=NO_TOKEN_LIMIT))


@pytest.mark.parametrize(
    ("source", "error_type", "message"),
    [
        (None, UnsupportedError, "--raw"),
        ("{% if %}", CheckpointError, "--raw"),
        (7, CheckpointError, "malformed"),
        ("{{ raise_exception('roles must\nalternate') }}", InputError, "roles must alternate"),
        ("{{ 1 / 0 }}", InputError, "division by zero"),
        ("{{ messages.__class__.__mro__ }}", InputError, "unsafe"),
    ],
)
def test_missing_or_failing_template_raises_but_raw_prompts_still_work(source, error_type, message):
    renderer = make_renderer(source)
    with pytest.raises(error_type, match=message):
        renderer.encode_chat(MESSAGES, max_tokens=NO_TOKEN_LIMIT)
    assert len(renderer.tokenizer.encode("cat", max_tokens=NO_TOKEN_LIMIT)) == 2


@pytest.mark.parametrize(
    "messages",
    [
        [],
        "hello",
        MESSAGES[0],
        ["hello"],
        [{"content": "hello"}],
        *([{"role": "user", "content": content}] for content in (None, 7, [{"type": "image_url"}])),
        [{"role": "user", "content": "hello", "name": object()}],
    ],
)
def test_invalid_messages_are_rejected(messages):
    renderer = make_renderer(vocabularies.SENTENCEPIECE_TEMPLATE)
    with pytest.raises(InputError):
        renderer.encode_chat(messages, max_tokens=NO_TOKEN_LIMIT)
