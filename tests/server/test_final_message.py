"""The server and `LLM.chat` continue a final assistant message."""

import openai
import pytest

MESSAGES = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "It is"}]
CONTINUED_PROMPT = "user: hi<end>assistant: It is"
NEW_TURN_PROMPT = "user: hi<end>assistant: It is<end>assistant:"


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, CONTINUED_PROMPT),
        ({"continue_final_message": True, "add_generation_prompt": False}, CONTINUED_PROMPT),
        ({"continue_final_message": False}, NEW_TURN_PROMPT),
    ],
)
def test_chat_reply_equals_the_completion_of_the_rendered_prompt(client, reference_llm, fields, prompt):
    expected = reference_llm.generate(prompt, max_tokens=8)
    completion = client.chat.completions.create(model="any", messages=MESSAGES, max_tokens=8, extra_body=fields)
    assert completion.choices[0].message.content == expected.text
    assert completion.usage.prompt_tokens == expected.prompt_tokens
    reply = reference_llm.chat(MESSAGES, max_tokens=8, continue_final_message=fields.get("continue_final_message"))
    assert reply.logprobs == expected.logprobs


def test_contradictory_fields_are_rejected(client):
    fields = {"continue_final_message": True, "add_generation_prompt": True}
    with pytest.raises(openai.BadRequestError, match="add_generation_prompt"):
        client.chat.completions.create(model="any", messages=MESSAGES, extra_body=fields)
