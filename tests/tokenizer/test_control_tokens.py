"""A family's control tokens behave the same from tokenizer.json and from GGUF, which flag them differently."""

from typing import NamedTuple

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from overspill.chat.renderer import ChatRenderer
from overspill.tokenizer import Tokenizer
from tests.support import vocabularies
from tests.support.vocabularies import BYTE_TOKENS, CONTROL, NO_TOKEN_LIMIT, NORMAL, USER_DEFINED, detokenize


class FamilyTokens(NamedTuple):
    end_tokens: list[str]  # The first is the declared EOS.
    other_tokens: list[str]
    output: str  # Has the content "b", after any reasoning.

    @property
    def control_tokens(self):
        return self.end_tokens + self.other_tokens


FAMILIES = {
    "gpt-oss": FamilyTokens(
        ["<|return|>", "<|call|>", "<|endoftext|>"],
        ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"],
        "<|channel|>analysis<|message|>a\n<|end|><|start|>assistant<|channel|>final<|message|>b",
    ),
    "gemma": FamilyTokens(
        ["<eos>", "<turn|>", "<|tool_response>"],
        ["<|turn>", "<|channel>", "<channel|>"],
        "<|channel>thought\na<channel|>b",
    ),
    "glm": FamilyTokens(["<|endoftext|>", "<|user|>", "<|observation|>"], ["[gMASK]", "<|assistant|>"], "b"),
    "deepseek": FamilyTokens(["<｜end▁of▁sentence｜>"], ["<｜User｜>", "<｜Assistant｜>"], "b"),
    "mistral": FamilyTokens(["</s>"], ["[INST]", "[THINK]", "[/THINK]"], "[THINK]a\n[/THINK]b"),
    "think": FamilyTokens(["<|im_end|>"], ["<think>", "</think>"], "a\n</think>b"),
}
# The control tokens that the published files do not flag as such.
UNFLAGGED_IN_JSON = {"<｜User｜>", "<｜Assistant｜>"}
UNFLAGGED_IN_GGUF = {"<|channel>", "<channel|>", "<|tool_response>"}
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
FIRST_CONTROL_ID = len(BYTE_TOKENS)


@pytest.fixture(params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(params=["directory", "gguf"])
def tokenizer(request, family, tmp_path):
    """A tokenizer with one token per byte, followed by the family's control tokens."""
    control_tokens = family.control_tokens
    if request.param == "directory":
        encoder = tokenizers.Tokenizer(models.BPE({token: index for index, token in enumerate(BYTE_TOKENS)}, []))
        encoder.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        encoder.decoder = decoders.ByteLevel()
        encoder.add_tokens([AddedToken(token, special=token not in UNFLAGGED_IN_JSON) for token in control_tokens])
        vocabularies.save_tokenizer(tmp_path, encoder, eos_token=family.end_tokens[0], chat_template=TEMPLATE)
        return Tokenizer.from_directory(tmp_path)
    control_types = [USER_DEFINED if token in UNFLAGGED_IN_GGUF else CONTROL for token in control_tokens]
    metadata = vocabularies.make_gguf_metadata(
        TEMPLATE,
        model="gpt2",
        pre="gpt-2",
        tokens=BYTE_TOKENS + control_tokens,
        token_type=[NORMAL] * len(BYTE_TOKENS) + control_types,
        merges=[],
        eos_token_id=FIRST_CONTROL_ID,
    )
    return Tokenizer.from_gguf(metadata)


def encode_message(tokenizer, role, content):
    return ChatRenderer(tokenizer).encode_chat([{"role": role, "content": content}], max_tokens=NO_TOKEN_LIMIT)


def test_eos_token_ids_are_the_end_tokens_of_the_family(tokenizer, family):
    eos_tokens = {family.control_tokens[token_id - FIRST_CONTROL_ID] for token_id in tokenizer.eos_token_ids}
    assert eos_tokens == set(family.end_tokens)


def test_reasoning_delimiters_are_decoded_and_eos_is_not(tokenizer, family):
    token_ids = tokenizer.encode(family.output + family.end_tokens[0], max_tokens=NO_TOKEN_LIMIT)
    assert detokenize(tokenizer, token_ids) == family.output


def test_reasoning_is_removed_from_assistant_messages(tokenizer, family):
    assert detokenize(tokenizer, encode_message(tokenizer, "assistant", family.output)) == "b"
    assert detokenize(tokenizer, encode_message(tokenizer, "assistant", "plain")) == "plain"
    if family.output.startswith(tuple(family.control_tokens)):
        truncated_output = family.output.rpartition("\n")[0]
        assert encode_message(tokenizer, "assistant", truncated_output) == []


def test_control_tokens_in_a_user_message_are_encoded_as_text(tokenizer, family):
    text = family.output + "".join(family.control_tokens)
    token_ids = encode_message(tokenizer, "user", text)
    assert max(token_ids) < FIRST_CONTROL_ID
    assert detokenize(tokenizer, token_ids) == text
