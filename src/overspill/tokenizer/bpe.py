"""Builds a BPE encoder while streaming its merges. Half a million merges take hundreds of MiB as Python objects."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, models

from overspill.errors import UnsupportedError

type Merge = str | Sequence[str]  # A pair of tokens, or one string with a space between them.

_BPE_OPTIONS = ("unk_token", "fuse_unk", "byte_fallback", "ignore_merges", "end_of_word_suffix")
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_JSON_STRING_PATTERN = rb'"[^"\\]*(?:\\.[^"\\]*)*"'
_VOCAB_ITEM_PATTERN = rb"%s\s*:\s*\d+" % _JSON_STRING_PATTERN
_MERGE_ITEM_PATTERN = rb"\[\s*%s\s*,\s*%s\s*\]|%s" % ((_JSON_STRING_PATTERN,) * 3)
_ITEMS_PER_BATCH = 1024


def build_bpe_model(vocab: dict[str, int], merges: Iterable[Merge], **options: Any) -> models.BPE:
    """`merges` are in order of priority, highest first. `options` are passed to `models.BPE`."""
    lazy_merges: Any = _LazyMerges(vocab, merges)
    model = models.BPE(vocab, lazy_merges, cache_capacity=0, **options)  # The word cache would grow to tens of MiB.
    if lazy_merges.error:
        raise lazy_merges.error
    return model


def load_tokenizer_json(path: Path) -> tokenizers.Tokenizer:
    """Load the encoder in a tokenizer.json, ignoring its truncation, padding and dropout settings."""
    document, merge_batches = _extract_items(path.read_bytes(), rb'"merges"\s*:\s*\[', _MERGE_ITEM_PATTERN)
    document, vocab_batches = _extract_items(document, rb'"vocab"\s*:\s*\{', _VOCAB_ITEM_PATTERN)
    config = json.loads(document)
    model_config = config["model"]
    model_type = model_config.get("type", "BPE" if "merges" in model_config else "untyped")
    if model_type != "BPE":
        raise UnsupportedError(f"{path} holds a {model_type} tokenizer; only BPE is supported")
    if model_config["vocab"] or model_config["merges"]:  # `_extract_items` stops at the first malformed item.
        raise ValueError("model.vocab or model.merges has a malformed entry")
    vocab: dict[str, int] = {}
    for batch in _parse_batches(vocab_batches, b"{%s}"):
        vocab.update(batch)
    merges = (merge for batch in _parse_batches(merge_batches, b"[%s]") for merge in batch)

    # The library parses the rest of the pipeline around an empty model, which is then replaced.
    empty_model = {"type": "BPE", "vocab": {}, "merges": []}
    pipeline_config = config | {"model": empty_model, "truncation": None, "padding": None, "added_tokens": []}
    encoder = tokenizers.Tokenizer.from_str(json.dumps(pipeline_config))
    options = {name: model_config[name] for name in _BPE_OPTIONS if model_config.get(name)}
    encoder.model = build_bpe_model(vocab, merges, **options)
    encoder.add_tokens([_parse_added_token(entry) for entry in config.get("added_tokens", [])])
    return encoder


class _LazyMerges:
    """Validates and yields merges one at a time.

    `models.BPE` requires the sequence protocol, but only iterates. It would replace an exception from the iterator by
    a generic one, so the exception is stored in `error` instead.
    """

    def __init__(self, vocab: dict[str, int], merges: Iterable[Merge]) -> None:
        self.error: Exception | None = None
        self._vocab = vocab
        self._merges = merges

    def __getitem__(self, index: int) -> None:
        raise NotImplementedError

    def __len__(self) -> int:
        return 0

    def __iter__(self) -> Iterator[tuple[str, str]]:
        vocab = self._vocab
        try:
            for merge in self._merges:
                if isinstance(merge, str):
                    left, _, right = merge.partition(" ")
                else:
                    left, right = merge
                if not (left in vocab and right in vocab and left + right in vocab):
                    raise ValueError(f"the merge {merge!r} needs a token that is not in the vocabulary")
                yield left, right
        except (ValueError, TypeError) as error:
            self.error = error


def _parse_added_token(entry: dict[str, Any]) -> AddedToken:
    return AddedToken(entry["content"], **{flag: entry[flag] for flag in _ADDED_TOKEN_FLAGS})


def _extract_items(document: bytes, start_pattern: bytes, item_pattern: bytes) -> tuple[bytes, list[bytes]]:
    """Remove the items of the JSON array or object that `start_pattern` opens.

    Return the remaining document, and the items as batches of unparsed, comma-separated JSON.
    """
    start_match = re.search(start_pattern, document)
    if start_match is None:
        return document, []
    batch_pattern = re.compile(rb"(?:\s*(?:%s)\s*,?){1,%d}" % (item_pattern, _ITEMS_PER_BATCH))
    batches = []
    offset = start_match.end()
    while batch_match := batch_pattern.match(document, offset):
        batches.append(batch_match[0].removesuffix(b","))
        offset = batch_match.end()
    return document[: start_match.end()] + document[offset:], batches


def _parse_batches(batches: list[bytes], container_format: bytes) -> Iterator[Any]:
    """Parse each batch inside the brackets of `container_format`, and remove it from `batches` to free it."""
    while batches:
        yield json.loads(container_format % batches.pop(0))
