"""Encodes long text in chunks, because `tokenizers` allocates hundreds of bytes per input character."""

from collections.abc import Iterator
from itertools import islice

import tokenizers

from overspill.tokenizer.surrogates import replace_surrogates

CHUNK_CHARS = 8192
# A private-use character, which merges with nothing. An encoder that adds a prefix space adds it to this character,
# so the text after it is encoded as it would be in the middle of a document.
PREFIX_SPACE_GUARD = "\U0010fffd"
# The tokens at the end of a chunk may depend on the text that follows, so no split is made within these margins.
_MARGIN_CHARS = 1024
_MARGIN_TOKENS = 8
_MAX_SPLIT_ATTEMPTS = 32


def encode_in_chunks(encoder: tokenizers.Tokenizer, text: str, *, adds_prefix_space: bool) -> Iterator[list[int]]:
    """Yield lists of token ids whose concatenation equals the encoding of the whole `text`.

    Each chunk is split at a token boundary from which a fresh encoding reproduces the chunk's remaining ids. The text
    after the split starts the next chunk.
    """
    guard = PREFIX_SPACE_GUARD if adds_prefix_space else ""
    guard_token_count = len(encoder.encode(guard))
    chunk = replace_surrogates(text[:CHUNK_CHARS])
    read_char_count = CHUNK_CHARS
    first_index = 0  # The index of the chunk's first token after the guard. The first chunk has no guard.
    while read_char_count < len(text):
        encoding = encoder.encode(chunk)
        token_ids = encoding.ids
        # Without a valid split, as in a run of characters that the vocabulary drops, the whole chunk is emitted.
        end_index = len(token_ids)
        remainder = ""
        candidates = _iterate_split_candidates(encoding.offsets, first_index, len(chunk))
        for token_index, char_offset in islice(candidates, _MAX_SPLIT_ATTEMPTS):
            suffix_ids = encoder.encode(guard + chunk[char_offset:]).ids[guard_token_count:]
            if suffix_ids == token_ids[token_index:]:
                end_index = token_index
                remainder = chunk[char_offset:]
                break
        yield token_ids[first_index:end_index]

        new_char_count = max(CHUNK_CHARS - len(remainder), _MARGIN_CHARS)
        chunk = guard + remainder + replace_surrogates(text[read_char_count : read_char_count + new_char_count])
        read_char_count += new_char_count
        first_index = guard_token_count
    yield encoder.encode(chunk).ids[first_index:]


def _iterate_split_candidates(
    offsets: list[tuple[int, int]], first_index: int, chunk_length: int
) -> Iterator[tuple[int, int]]:
    """Yield (token index, character offset) for the tokens before the margin that start a character, last first."""
    for token_index in range(len(offsets) - _MARGIN_TOKENS, first_index, -1):
        char_offset = offsets[token_index][0]
        starts_character = offsets[token_index - 1][1] <= char_offset
        if starts_character and _MARGIN_CHARS <= chunk_length - char_offset < CHUNK_CHARS:
            yield token_index, char_offset
