"""Converts text to token ids and back. Chat templates and output parsing are in `overspill.chat`."""

from overspill.tokenizer.detokenizer import IncrementalDetokenizer
from overspill.tokenizer.pre_tokenizers import resolve_gguf_pre_tokenizer
from overspill.tokenizer.tokenizer import Tokenizer

__all__ = ["IncrementalDetokenizer", "Tokenizer", "resolve_gguf_pre_tokenizer"]
