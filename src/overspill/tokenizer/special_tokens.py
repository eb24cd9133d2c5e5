"""Classifies added tokens by their text, because a model's tokenizer.json and its GGUF often flag them differently."""

import re
from collections.abc import Set

GEMMA_QUOTE = '<|"|>'
# DeepSeek's tokens use a full-width vertical bar, U+FF5C, and U+2581 in place of a space.
DEEPSEEK_CALLS_BEGIN = "<\uff5ctool▁calls▁begin\uff5c>"
DEEPSEEK_CALLS_END = "<\uff5ctool▁calls▁end\uff5c>"
DEEPSEEK_CALL_BEGIN = "<\uff5ctool▁call▁begin\uff5c>"
DEEPSEEK_CALL_END = "<\uff5ctool▁call▁end\uff5c>"
DEEPSEEK_SEPARATOR = "<\uff5ctool▁sep\uff5c>"
DSML = "\uff5cDSML\uff5c"  # Part of each tag in DeepSeek-V3.2's and V4's tool calls.
INKLING_ROLE = "<|message_model|>"
INKLING_THINKING = "<|content_thinking|>"
INKLING_TEXT = "<|content_text|>"
INKLING_CALL = "<|content_invoke_tool_json|>"
INKLING_END = "<|end_message|>"

# Control tokens that delimit reasoning or tool calls. The output parser needs them, so they are decoded to their text.
# Every other control token is decoded to nothing.
VISIBLE_CONTROL_TOKENS = {
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),  # gpt-oss
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", GEMMA_QUOTE),  # Gemma 4
    *("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),  # Mistral
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),  # GLM
    *(DEEPSEEK_CALLS_BEGIN, DEEPSEEK_CALLS_END, DEEPSEEK_CALL_BEGIN, DEEPSEEK_CALL_END, DEEPSEEK_SEPARATOR, DSML),
    *(INKLING_ROLE, INKLING_THINKING, INKLING_TEXT, INKLING_CALL, INKLING_END),
}

_END_OF_TURN_TOKENS = {
    *("</s>", "<eos>", "<end_of_turn>"),
    *("<|end|>", "<|end_of_text|>", "<|endoftext|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>"),
    *("<|return|>", "<|call|>"),  # gpt-oss
    *("<turn|>", "<|tool_response>"),  # Gemma 4
    *("<|user|>", "<|observation|>"),  # GLM
    "<\uff5cend▁of▁sentence\uff5c>",  # DeepSeek
    "<|content_model_end_sampling|>",  # Inkling
}
# These are control tokens in any vocabulary that has them, whatever their declared type. `</s>` is excluded because
# Qwen and Gemma have it as an HTML tag.
RESERVED_END_OF_TURN_TOKENS = frozenset(_END_OF_TURN_TOKENS - {"</s>"})

_CONTROL_TOKEN_PATTERN = re.compile("<[|\uff5c].+>|<.+[|\uff5c]>")


def has_control_token_syntax(token: str) -> bool:
    """Return whether `token` starts with `<|`, ends with `|>`, or is `DSML`.

    DeepSeek's tokenizer.json does not flag its role tokens as special, nor Gemma 4's GGUF its channel tokens.
    """
    return token == DSML or bool(_CONTROL_TOKEN_PATTERN.fullmatch(token))


def select_end_of_turn_tokens(control_tokens: Set[str]) -> set[str]:
    """Return those of a model's `control_tokens` that end generation."""
    end_tokens = _END_OF_TURN_TOKENS.intersection(control_tokens)
    if "<|return|>" in control_tokens:
        end_tokens.discard("<|end|>")  # A gpt-oss turn has several messages, and this token only ends one of them.
    return end_tokens
