"""Prompts that several benchmarks use."""

from functools import cache
from itertools import islice
from pathlib import Path

import peer
from huggingface_hub import snapshot_download

from overspill.tokenizer import Tokenizer

QUESTIONS = (
    "Explain how vaccines train the immune system, and why some need boosters.",
    "Write a Python class for a bounded queue, with a short test.",
    "Plan a three-day walking trip in Scotland for two people on a small budget.",
)
EIGHT_QUESTIONS = (
    *QUESTIONS,
    "Write a short story about a lighthouse keeper who is afraid of the dark.",
    "What caused the First World War?",
    "Prove that the square root of two is irrational.",
    "Draft an email that asks my landlord to repair the heating.",
    "Compare SQL and document databases for a small online shop.",
)


def format_chat(question: str) -> str:
    """Apply Granite's chat template, so that both engines get the same raw prompt."""
    return f"<|start_of_role|>user<|end_of_role|>{question}<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"


@cache
def load_tokenizer(repo_id: str) -> Tokenizer:
    return Tokenizer.from_directory(Path(snapshot_download(repo_id, allow_patterns="*.json")))


def truncate_to_tokens(text: str, token_count: int) -> str:
    """Return the prefix of `text` that is `token_count` of Granite's tokens."""
    tokenizer = load_tokenizer(peer.GRANITE)
    token_ids = islice(tokenizer.encode_lazily(text), token_count)
    return b"".join(map(tokenizer.get_token_bytes, token_ids)).decode(errors="ignore")
