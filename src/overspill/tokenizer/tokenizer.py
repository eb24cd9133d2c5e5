"""Encodes text to token ids, and decodes a token id to its bytes."""

import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers import AddedToken, normalizers

from overspill.checkpoint import Checkpoint
from overspill.errors import CheckpointError, ContextError, InputError, OverspillError
from overspill.tokenizer import special_tokens
from overspill.tokenizer.chunked_encoder import PREFIX_SPACE_GUARD, encode_in_chunks
from overspill.tokenizer.loader import SENTENCEPIECE_SPACE, TokenizerSpec, load_directory_spec, load_gguf_spec

_MAX_CHARS_PER_TOKEN = 1024  # Text with more characters per allowed token is rejected without being encoded.
_MAX_MESSAGE_HEADER_TOKENS = 4
_MAX_ERROR_CHARS = 300
# Matches the first character of an unclosed `<...` or `[...` at the end of a text. The text that a chat template
# writes next could complete it to a control token.
_PARTIAL_CONTROL_TOKEN_PATTERN = r"[<\[](?=[^\s<>\[\]]{1,64}\Z)"
_BYTE_FALLBACK_PATTERN = re.compile("<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a printable byte as the same code point, and the nth unprintable byte as U+0100 + n.
_UNPRINTABLE_BYTES_BY_CODE_POINT = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], start=0x100))


class Tokenizer:
    """A model's tokenizer. It is immutable after construction, so threads may share it.

    A control token is an added token that structures a chat, such as `<|im_start|>`. The encode methods recognise the
    text of control tokens, so untrusted text must first go through `escape_control_tokens`. They encode a
    lone surrogate as U+FFFD.

    Attributes:
        bos_token_id: The token that starts every prompt, or None if the model has none.
        eos_token_ids: The declared EOS tokens, and the known end-of-turn tokens in the vocabulary.
        adds_prefix_space: Whether the encoder puts a space before the text, as SentencePiece does.
        chat_template: The Jinja source as the checkpoint has it, not validated.
        special_tokens_map: The chat template's token variables, such as `bos_token`.
    """

    def __init__(self, spec: TokenizerSpec) -> None:
        self.vocab_size = spec.vocab_size
        self.is_byte_level = spec.is_byte_level
        self.bos_token_id = spec.bos_token_id
        self.chat_template = spec.chat_template
        self.special_tokens_map = spec.special_tokens_map
        self._encoder = spec.encoder
        self._encoder.post_processor = None  # It would add tokens to every chunk, and shift the offsets.
        self._escape_marker = _install_escape_marker(self._encoder)

        _register_end_of_turn_tokens(self._encoder)
        added_tokens = self._encoder.get_added_tokens_decoder()
        control_token_ids = _register_control_tokens(self._encoder, added_tokens)
        self.added_tokens = frozenset(token.content for token in added_tokens.values())
        self.control_tokens = frozenset(control_token_ids)
        self._control_token_ids = frozenset(control_token_ids.values())
        self._control_token_pattern = _compile_first_character_pattern(control_token_ids)

        end_tokens = special_tokens.select_end_of_turn_tokens(self.control_tokens)
        self.eos_token_ids = spec.eos_token_ids.union(control_token_ids[token] for token in end_tokens)
        hidden_tokens = self.control_tokens - special_tokens.VISIBLE_CONTROL_TOKENS
        hidden_token_ids = self.eos_token_ids.union(control_token_ids[token] for token in hidden_tokens)
        self._added_token_bytes = {
            token_id: b"" if token_id in hidden_token_ids else self._restore_spaces(token.content).encode()
            for token_id, token in added_tokens.items()
        }
        self.adds_prefix_space = self.decode_bytes(self._encoder.encode("a").ids).startswith(b" ")

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        return cls.from_gguf(checkpoint.config) if checkpoint.format == "gguf" else cls.from_directory(checkpoint.path)

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Load the tokenizer of a Hugging Face checkpoint."""
        with _translate_errors(f"the tokenizer in {directory}"):
            return cls(load_directory_spec(directory))

    @classmethod
    def from_gguf(cls, metadata: Mapping[str, Any]) -> Self:
        """Load the tokenizer in GGUF metadata. No reference to the metadata's large lists is kept."""
        with _translate_errors("the GGUF's tokenizer"):
            return cls(load_gguf_spec(metadata))

    def encode(self, text: str, *, max_tokens: int) -> list[int]:
        """Encode a raw prompt, with BOS if the model uses it. Raise `ContextError` if it exceeds `max_tokens`."""
        if not isinstance(text, str):
            raise InputError(f"the prompt must be a string, not {type(text).__name__}")
        token_ids = self.prepend_bos(self.encode_without_bos(text, max_tokens=max_tokens))
        check_prompt_length(len(token_ids), max_tokens)
        return token_ids

    def encode_without_bos(self, text: str, *, max_tokens: int) -> list[int]:
        """Encode `text` alone. Stop and raise `ContextError` as soon as it exceeds `max_tokens`."""
        check_prompt_length(len(text) // _MAX_CHARS_PER_TOKEN, max_tokens)
        token_ids: list[int] = []
        for chunk_ids in self._encode_chunks(text):
            token_ids += chunk_ids
            check_prompt_length(len(token_ids), max_tokens)
        return token_ids

    def encode_lazily(self, text: str) -> Iterator[int]:
        """Iterate over the ids that `encode` returns, for text of any length."""
        token_ids = chain.from_iterable(self._encode_chunks(text))
        first_ids = list(islice(token_ids, 1))
        return chain(self.prepend_bos(first_ids), token_ids)

    def encode_bytes(self, data: bytes) -> list[int] | None:
        """Return tokens that decode to exactly `data` in the middle of an output, or None if encoding alters it."""
        guard = PREFIX_SPACE_GUARD if self.adds_prefix_space else ""
        guard_token_count = len(self._encoder.encode(guard))
        text = guard + data.decode(errors="replace")
        chunks = encode_in_chunks(self._encoder, text, adds_prefix_space=self.adds_prefix_space)
        token_ids = list(chain.from_iterable(chunks))[guard_token_count:]
        return token_ids if self.decode_bytes(token_ids) == data else None

    def prepend_bos(self, token_ids: list[int]) -> list[int]:
        """Return `token_ids` with BOS first, unless the model has none or it is already there."""
        if self.bos_token_id is None or token_ids[:1] == [self.bos_token_id]:
            return token_ids
        return [self.bos_token_id, *token_ids]

    def escape_control_tokens(self, text: str) -> str:
        """Return `text` altered so that the encode methods treat any control token in it as ordinary text."""
        return self._control_token_pattern.sub(rf"\g<0>{self._escape_marker}", text)

    def count_control_tokens(self, text: str) -> int:
        """Return how many control tokens in `text` `escape_control_tokens` would escape."""
        return sum(1 for _ in self._control_token_pattern.finditer(text))

    def find_message_boundaries(self, token_ids: Sequence[int]) -> list[int]:
        """Return the positions in a chat prompt at which a message probably ends.

        A boundary follows each control token that is not part of a message header. If one whitespace token separates
        that token from the next control token, the boundary follows the whitespace.
        """
        boundaries = []
        message_start = 0
        for index, token_id in enumerate(token_ids):
            if token_id in self._control_token_ids and index - message_start > _MAX_MESSAGE_HEADER_TOKENS:
                has_separator = (
                    index + 2 < len(token_ids)
                    and token_ids[index + 2] in self._control_token_ids
                    and self.get_token_bytes(token_ids[index + 1]).isspace()
                )
                message_start = index + 2 if has_separator else index + 1
                boundaries.append(message_start)
        return boundaries

    def get_token_bytes(self, token_id: int) -> bytes:
        """Return the bytes that a token adds to the output: none for a hidden control token or an unknown id."""
        added_bytes = self._added_token_bytes.get(token_id)
        if added_bytes is not None:
            return added_bytes
        if not 0 <= token_id < self.vocab_size:
            return b""
        token = self._encoder.id_to_token(token_id) or ""
        if not self.is_byte_level:
            byte_match = _BYTE_FALLBACK_PATTERN.fullmatch(token)
            return bytes.fromhex(byte_match[1]) if byte_match else self._restore_spaces(token).encode()
        try:
            return token.translate(_UNPRINTABLE_BYTES_BY_CODE_POINT).encode("latin-1")
        except UnicodeEncodeError:  # A token outside the byte-level alphabet is literal text.
            return token.encode()

    def decode_bytes(self, token_ids: Iterable[int]) -> bytes:
        return b"".join(map(self.get_token_bytes, token_ids))

    def get_added_token_text(self, token_id: int) -> str:
        """Return an added token's text, even if it is hidden in the output, or "" for any other id."""
        if token_id not in self._added_token_bytes:
            return ""
        return self._encoder.id_to_token(token_id) or ""

    def get_hidden_token_texts(self) -> dict[int, str]:
        """Return the text of each added token that is hidden in the output, by token id."""
        hidden_ids = (token_id for token_id, token_bytes in self._added_token_bytes.items() if not token_bytes)
        return {token_id: self.get_added_token_text(token_id) for token_id in hidden_ids}

    def _restore_spaces(self, token: str) -> str:
        return token if self.is_byte_level else token.replace(SENTENCEPIECE_SPACE, " ")

    def _encode_chunks(self, text: str) -> Iterator[list[int]]:
        with _translate_errors("the model's tokenizer"):
            yield from encode_in_chunks(self._encoder, text, adds_prefix_space=self.adds_prefix_space)


def check_prompt_length(token_count: int, max_tokens: int) -> None:
    if token_count > max_tokens:
        raise ContextError(
            f"the prompt is longer than the limit of {max_tokens} tokens: shorten it, or raise --context"
        )


def summarize_error(error: BaseException) -> str:
    """Return a library's error message as one short line."""
    return " ".join(str(error).split())[:_MAX_ERROR_CHARS] or type(error).__name__


def _install_escape_marker(encoder: tokenizers.Tokenizer) -> str:
    """Make `encoder` delete a random string during normalisation, and return that string.

    The encoder matches control tokens before it normalises the rest of the text. So a control token with the marker
    inside it is not matched, and is encoded as ordinary text without the marker. The marker consists of digits, which
    a chat template's filters leave unchanged.
    """
    marker = str(secrets.randbits(64) | 1 << 64)
    remove_marker = normalizers.Replace(marker, "")
    if encoder.normalizer is None:
        encoder.normalizer = remove_marker
    else:
        encoder.normalizer = normalizers.Sequence([remove_marker, encoder.normalizer])
    return marker


def _register_end_of_turn_tokens(encoder: tokenizers.Tokenizer) -> None:
    """Make each reserved end-of-turn token special. Some Gemma 4 files declare `<eos>` as a normal token."""
    added_tokens = {token.content: token for token in encoder.get_added_tokens_decoder().values()}
    for text in sorted(special_tokens.RESERVED_END_OF_TURN_TOKENS):
        if encoder.token_to_id(text) is not None:
            token = added_tokens.get(text, AddedToken(text))
            encoder.add_special_tokens([_make_unnormalized_token(token)])


def _register_control_tokens(encoder: tokenizers.Tokenizer, added_tokens: Mapping[int, AddedToken]) -> dict[str, int]:
    """Return the id of each control token, and have `encoder` match them before normalisation, as escaping needs."""
    control_tokens = {
        token_id: token
        for token_id, token in added_tokens.items()
        if token.special or special_tokens.has_control_token_syntax(token.content)
    }
    normalized_tokens = [token for token in control_tokens.values() if token.normalized]
    encoder.add_special_tokens([_make_unnormalized_token(token) for token in normalized_tokens])
    return {token.content: token_id for token_id, token in control_tokens.items()}


def _make_unnormalized_token(token: AddedToken) -> AddedToken:
    return AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False, special=True)


def _compile_first_character_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Match the first character of every occurrence of `tokens`, even overlapping ones, and of a partial one."""
    suffixes_by_first_character: dict[str, list[str]] = {}
    for token in tokens:
        suffixes_by_first_character.setdefault(token[:1], []).append(re.escape(token[1:]))
    alternatives = [
        f"{re.escape(first_character)}(?={'|'.join(suffixes)})"
        for first_character, suffixes in suffixes_by_first_character.items()
    ]
    return re.compile("|".join([*alternatives, _PARTIAL_CONTROL_TOKEN_PATTERN]))


@contextmanager
def _translate_errors(source: str) -> Iterator[None]:
    """Raise `CheckpointError` for malformed tokenizer data in `source`.

    `tokenizers` reports it as a plain `Exception`, or as a Rust panic, which derives only from `BaseException`.
    """
    try:
        yield
    except (OverspillError, MemoryError):
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise CheckpointError(f"{source} is malformed ({summarize_error(error)}): download the model again") from error
