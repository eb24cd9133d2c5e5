"""The constant facts about a loaded model that the server's APIs report."""

from collections.abc import Mapping
from typing import NamedTuple

from overspill.chat.renderer import ChatRenderer
from overspill.checkpoint import Checkpoint


class ModelInfo(NamedTuple):
    architecture: str
    file_format: str
    size_bytes: int  # Of all tensors.
    vocab_size: int
    chat_template: str | None
    has_reasoning: bool
    special_tokens_map: Mapping[str, str]  # For example, "eos_token" -> "</s>".
    hidden_token_texts: Mapping[int, str]  # By token id, for the control tokens that add no text to a reply.


def describe_model(checkpoint: Checkpoint, renderer: ChatRenderer, vocab_size: int) -> ModelInfo:
    tokenizer = renderer.tokenizer
    return ModelInfo(
        architecture=checkpoint.architecture,
        file_format=checkpoint.format,
        size_bytes=sum(tensor.size_bytes for tensor in checkpoint.tensors.values()),
        vocab_size=vocab_size,
        chat_template=str(tokenizer.chat_template) if tokenizer.chat_template else None,
        has_reasoning=bool(renderer.reasoning_delimiters or renderer.tool_call_format.message_headers),
        special_tokens_map=tokenizer.special_tokens_map,
        hidden_token_texts=tokenizer.get_hidden_token_texts(),
    )
