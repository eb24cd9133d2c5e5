"""The histories that clients send reach every family's prompt in full and in order."""

import re

import pytest

from tests.chat.chat_models import (
    ALL_TEMPLATES,
    GEMMA4,
    GPT_OSS,
    GRANITE_3_1,
    MISTRAL_NEMO,
    MISTRAL_SMALL,
    QWEN3,
    QWEN3_5,
    SMOLLM2,
    USER_MESSAGE,
    make_single_tool,
    make_tool_exchange,
    parametrize_models,
)

parametrize_all_models = parametrize_models(*ALL_TEMPLATES, MISTRAL_SMALL, GRANITE_3_1, SMOLLM2)
# "call" is a tool call, "both" a call with reasoning and content, and "empty" an assistant's message without content.
HISTORIES = [
    "system developer system user",
    "developer developer user user",
    "system user system",
    "user assistant system user",
    "user call tool user",
    "user call tool system",
    "user call tool system call tool user system",
    "user call user",
    "user call system tool",
    "system user both tool",
    "user both tool both tool",
    "user assistant call tool assistant assistant user",
    "assistant user",
    "system assistant user",
    "user empty user",
    "system",
    "system call tool",
    "system tool user",
    "user assistant tool",
]


def make_history(roles):
    """Return the messages for an entry of `HISTORIES`. Their texts are TEXT0, TEXT1 and so on, in order."""
    messages = []
    texts = []

    def make_text():
        texts.append(f"TEXT{len(texts)}")
        return texts[-1]

    for role in roles.split():
        if role in ("call", "both"):
            content = make_text() if role == "both" else None
            message, _ = make_tool_exchange(("get", {"text": make_text()}))
            messages.append(message | {"content": content})
        elif role == "empty":
            messages.append({"role": "assistant", "content": ""})
        else:
            messages.append({"role": role, "content": make_text()})
    return messages, texts


@parametrize_all_models
def test_every_text_is_rendered_once_and_in_order(model):
    for roles in HISTORIES:
        messages, texts = make_history(roles)
        prompt = model.render_prompt(messages)
        rendered_texts = re.findall(r"TEXT\d", prompt)
        if model.name == MISTRAL_NEMO and roles.endswith(("user", "system")):  # It moves the first system message.
            rendered_texts.sort()
        assert rendered_texts == texts, roles
        assert prompt.count("EVERY") == 1, roles
        assert not re.search(r"\d{20}", prompt), roles


@parametrize_all_models
@pytest.mark.parametrize("roles", ["user call tool", "user assistant user"])
def test_late_system_message_leaves_the_earlier_prompt_unchanged(model, roles):
    messages, texts = make_history(roles)
    earlier_prompt, last_text, _ = model.render_prompt(messages).partition(texts[-1])
    messages.append({"role": "system", "content": "REMINDER"})
    prompt, reminder, _ = model.render_prompt(messages).partition("REMINDER")
    assert prompt.startswith(earlier_prompt + last_text)
    assert model.render_prompt([*messages, *make_tool_exchange(("get_all", {}))]).startswith(prompt + reminder)


@parametrize_all_models
def test_final_system_message_is_followed_by_the_generation_prompt(model):
    _, _, expected_ending = model.render_prompt([USER_MESSAGE]).partition("QUESTION")
    assert model.render_prompt([USER_MESSAGE, {"role": "system", "content": "REMINDER"}]).endswith(expected_ending)


@parametrize_models(GEMMA4, GPT_OSS, QWEN3, QWEN3_5)
@pytest.mark.parametrize("is_one_message", [True, False])
def test_content_of_a_call_is_rendered_as_the_model_wrote_it(model, is_one_message):
    call_message, result = make_tool_exchange(("get_all", {}))
    messages = [call_message | {"content": "One moment."}]
    if not is_one_message:
        messages = [{"role": "assistant", "content": "One moment."}, call_message]
    prompt = model.render_prompt([USER_MESSAGE, *messages, result])
    output = prompt.removeprefix(model.render_prompt([USER_MESSAGE]))
    output = re.split(r"<\|(?:tool_response|call\||im_end\|)>", output)[0]
    output_format = model.make_output_format()
    assert model.accepts_output(output_format, output)
    texts_by_type = model.stream_output(output_format, output).texts_by_type
    assert texts_by_type == {"reasoning": "THOUGHT", "content": "One moment.", "name": "get_all", "arguments": "{}"}


@parametrize_models(GEMMA4)
def test_gemma_turn_stays_open_after_a_result_and_closes_before_a_user_message(model):
    messages, _ = make_history("user both tool")
    assert model.render_prompt(messages).endswith("<tool_response|>")
    assert "<tool_response|><turn|>\n<|turn>user\n" in model.render_prompt([*messages, USER_MESSAGE])


@parametrize_models(GEMMA4, GPT_OSS)
def test_control_tokens_in_the_content_of_a_call_are_text(model):
    def count_control_tokens(content):
        call_message, result = make_tool_exchange(("get_all", {}))
        token_ids = model.encode_chat([USER_MESSAGE, call_message | {"content": content}, result])
        return sum(bool(model.tokenizer.get_added_token_text(token_id)) for token_id in token_ids)

    assert count_control_tokens("a<|tool_call><turn|><|end|><|start|>") == count_control_tokens("a")


@parametrize_models(QWEN3, GEMMA4, GRANITE_3_1)
def test_lone_surrogate_is_rendered_as_the_replacement_character(model):
    def encode_history(text):
        call_message, result = make_tool_exchange(("get", {"text": text}))
        messages = [{"role": "user", "content": text}, call_message, result | {"content": text}]
        return model.encode_chat(messages, make_single_tool({"properties": {text: {"description": text}}}))

    assert encode_history("11 C \ud83c") == encode_history("11 C \ufffd")
