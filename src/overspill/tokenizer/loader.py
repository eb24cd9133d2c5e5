"""Loads a tokenizer's vocabulary and settings from a Hugging Face directory or from GGUF metadata."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from overspill.checkpoint import tokenizer_files
from overspill.checkpoint.tokenizer_files import TOKENIZER_FILE
from overspill.checkpoint.validation import read_json
from overspill.errors import CheckpointError, UnsupportedError
from overspill.tokenizer.bpe import Merge, build_bpe_model, load_tokenizer_json
from overspill.tokenizer.pre_tokenizers import PreTokenizerConfig, resolve_gguf_pre_tokenizer
from overspill.tokenizer.templates import find_builtin_template

SENTENCEPIECE_SPACE = "▁"

# Key in tokenizer_config.json -> ROLE in `tokenizer.ggml.ROLE_token_id`.
_GGUF_TOKEN_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_GGUF_ABSENT_TOKEN_IDS = (-1, 0xFFFFFFFF)
# Values of `tokenizer.ggml.token_type`.
_NORMAL_TYPE = 1
_UNKNOWN_TYPE = 2
_CONTROL_TYPE = 3
_USER_DEFINED_TYPE = 4
_UNUSED_TYPE = 5
_GEMMA4 = "gemma4"  # Gemma 4 needs BOS even if its files say otherwise, as in llama.cpp's llama-vocab.cpp.


@dataclass(frozen=True)
class TokenizerSpec:
    """What a checkpoint declares about its tokenizer, independent of the file format."""

    encoder: tokenizers.Tokenizer
    vocab_size: int
    is_byte_level: bool  # False for SentencePiece.
    bos_token_id: int | None  # None if prompts do not start with BOS.
    eos_token_ids: frozenset[int]
    special_tokens_map: dict[str, str]  # For example, "bos_token" -> "<s>".
    chat_template: str | None


def load_directory_spec(directory: Path) -> TokenizerSpec:
    """tokenizer.json defines the token ids. The files beside it name the special tokens and hold the chat template."""
    paths = tokenizer_files.find_tokenizer_files(directory)
    path = paths.get(TOKENIZER_FILE)
    if path is None:
        raise CheckpointError(f"{directory / TOKENIZER_FILE} is missing: download the model again, or use a GGUF of it")
    encoder = load_tokenizer_json(path)
    decoder_description = str(encoder.decoder)
    is_byte_level = "ByteLevel" in decoder_description
    if not is_byte_level and SENTENCEPIECE_SPACE not in decoder_description:
        raise UnsupportedError(
            f"{path} has the decoder {decoder_description}; only byte-level and SentencePiece are supported"
        )

    config = _read_optional_json(paths.get(tokenizer_files.SPECIAL_TOKENS_FILE))
    config |= _read_optional_json(paths.get(tokenizer_files.TOKENIZER_CONFIG_FILE))
    special_tokens_map = _read_special_tokens_map(config, encoder)
    flagged_tokens = {token.content for token in encoder.get_added_tokens_decoder().values() if token.special}
    encoder.add_special_tokens([token for token in special_tokens_map.values() if token not in flagged_tokens])
    special_token_ids = {name: encoder.token_to_id(token) for name, token in special_tokens_map.items()}
    eos_token_id = special_token_ids.get("eos_token")

    # If the config does not say whether to add BOS, the post-processor shows it on a sample text.
    sample = encoder.encode("a")
    prepended_token_id = sample.ids[0] if sample.special_tokens_mask[:1] == [1] else None
    model_type = str(_read_optional_json(directory / "config.json").get("model_type"))
    adds_bos = model_type.startswith(_GEMMA4) or config.get("add_bos_token", prepended_token_id is not None)
    return TokenizerSpec(
        encoder,
        vocab_size=encoder.get_vocab_size(),
        is_byte_level=is_byte_level,
        bos_token_id=special_token_ids.get("bos_token", prepended_token_id) if adds_bos else None,
        eos_token_ids=frozenset() if eos_token_id is None else frozenset([eos_token_id]),
        special_tokens_map=special_tokens_map,
        chat_template=_read_chat_template(paths, config) or find_builtin_template(model_type),
    )


def load_gguf_spec(metadata: Mapping[str, Any]) -> TokenizerSpec:
    """Build from GGUF metadata the encoder that the model's original tokenizer.json describes."""
    pre_tokenizer_config = resolve_gguf_pre_tokenizer(metadata)
    tokens: list[str] = _get_gguf_field(metadata, "tokens", list)
    token_types: list[int] = _get_gguf_field(metadata, "token_type", list, [_NORMAL_TYPE] * len(tokens))
    if len(token_types) != len(tokens):
        raise ValueError(f"there are {len(tokens)} tokens but {len(token_types)} token types")
    vocab = {token: token_id for token_id, token in enumerate(tokens) if token_types[token_id] != _UNUSED_TYPE}
    roles = ("eot", "eom", *_GGUF_TOKEN_ROLES.values())
    token_ids_by_role = {role: _get_gguf_token_id(metadata, role, len(tokens)) for role in roles}
    special_tokens_map = {}
    for name, role in _GGUF_TOKEN_ROLES.items():
        if (token_id := token_ids_by_role[role]) is not None:
            special_tokens_map[name] = tokens[token_id]

    if pre_tokenizer_config:
        encoder = _build_byte_level_encoder(metadata, vocab, pre_tokenizer_config)
        adds_bos_by_default = pre_tokenizer_config.adds_bos
    else:
        encoder = _build_sentencepiece_encoder(metadata, vocab, token_types, special_tokens_map.get("unk_token"))
        adds_bos_by_default = True
    user_defined_tokens = _select_tokens(vocab, token_types, _USER_DEFINED_TYPE)
    encoder.add_tokens([AddedToken(token, normalized=False) for token in user_defined_tokens])
    control_tokens = _select_tokens(vocab, token_types, _UNKNOWN_TYPE, _CONTROL_TYPE)
    encoder.add_special_tokens(control_tokens + [token for token in special_tokens_map.values() if token in vocab])

    eos_token_ids = [token_ids_by_role[role] for role in ("eos", "eot", "eom")]
    eos_token_ids += _get_gguf_field(metadata, "eos_token_ids", list, [])
    architecture = str(metadata.get("general.architecture"))
    adds_bos = _is_gemma4_gguf(metadata) or _get_gguf_field(metadata, "add_bos_token", bool, adds_bos_by_default)
    return TokenizerSpec(
        encoder,
        vocab_size=len(tokens),
        is_byte_level=pre_tokenizer_config is not None,
        bos_token_id=token_ids_by_role["bos"] if adds_bos else None,
        eos_token_ids=frozenset(token_id for token_id in eos_token_ids if token_id is not None),
        special_tokens_map=special_tokens_map,
        chat_template=metadata.get("tokenizer.chat_template") or find_builtin_template(architecture),
    )


def _read_optional_json(path: Path | None) -> dict[str, Any]:
    return read_json(path) if path and path.exists() else {}


def _read_special_tokens_map(config: Mapping[str, Any], encoder: tokenizers.Tokenizer) -> dict[str, str]:
    """Return the config's `*_token` entries, except those that are not in the vocabulary."""
    special_tokens_map = {}
    for name, entry in config.items():
        if name.endswith("_token") and isinstance(entry, str | dict):
            token = entry["content"] if isinstance(entry, dict) else entry
            if encoder.token_to_id(token) is not None:
                special_tokens_map[name] = token
    return special_tokens_map


def _read_chat_template(paths: Mapping[str, Path], config: Mapping[str, Any]) -> Any:
    """Read chat_template.jinja, or else chat_template.json, or else the tokenizer's `config`."""
    if jinja_path := paths.get(tokenizer_files.JINJA_TEMPLATE_FILE):
        return jinja_path.read_text(encoding="utf-8")
    template_file = _read_optional_json(paths.get(tokenizer_files.JSON_TEMPLATE_FILE))
    template = template_file.get("chat_template", config.get("chat_template"))
    if isinstance(template, list):
        templates_by_name = {entry["name"]: entry["template"] for entry in template}
        return templates_by_name.get("default")
    return template


def _is_gemma4_gguf(metadata: Mapping[str, Any]) -> bool:
    # Ollama writes `llama` as Gemma 4's tokenizer model, and `gemma4` as its pre-tokenizer.
    return _GEMMA4 in (_get_gguf_field(metadata, "model", str), metadata.get("tokenizer.ggml.pre"))


def _get_gguf_field(metadata: Mapping[str, Any], name: str, expected_type: type, default: Any = None) -> Any:
    value = metadata.get(f"tokenizer.ggml.{name}", default)
    if not isinstance(value, expected_type):
        raise ValueError(f"tokenizer.ggml.{name} is missing or is not a {expected_type.__name__}")
    return value


def _get_gguf_token_id(metadata: Mapping[str, Any], role: str, vocab_size: int) -> int | None:
    token_id: int = _get_gguf_field(metadata, f"{role}_token_id", int, -1)
    if token_id in _GGUF_ABSENT_TOKEN_IDS:
        return None
    if not 0 <= token_id < vocab_size:
        raise ValueError(f"tokenizer.ggml.{role}_token_id is {token_id}, but there are {vocab_size} tokens")
    return token_id


def _select_tokens(vocab: Mapping[str, int], token_types: Sequence[int], *selected_types: int) -> list[str]:
    return [token for token, token_id in vocab.items() if token_types[token_id] in selected_types]


def _build_byte_level_encoder(
    metadata: Mapping[str, Any], vocab: dict[str, int], config: PreTokenizerConfig
) -> tokenizers.Tokenizer:
    merges = _get_gguf_field(metadata, "merges", list)
    encoder = tokenizers.Tokenizer(build_bpe_model(vocab, merges, ignore_merges=config.ignores_merges))
    encoder.pre_tokenizer = config.build_pre_tokenizer()
    if config.normalizes_nfc:
        encoder.normalizer = normalizers.NFC()
    return encoder


def _build_sentencepiece_encoder(
    metadata: Mapping[str, Any], vocab: dict[str, int], token_types: Sequence[int], unk_token: str | None
) -> tokenizers.Tokenizer:
    is_gemma4 = _is_gemma4_gguf(metadata)
    if is_gemma4:
        merges = _get_gguf_field(metadata, "merges", list)
    else:
        merges = _derive_merges(vocab, token_types, _get_gguf_field(metadata, "scores", list))
    options = {"unk_token": unk_token} if unk_token in vocab else {}
    encoder = tokenizers.Tokenizer(build_bpe_model(vocab, merges, fuse_unk=True, byte_fallback=True, **options))

    adds_prefix_space = not is_gemma4 and _get_gguf_field(metadata, "add_space_prefix", bool, True)
    is_mistral = "[INST]" in vocab or " [INST] " in str(metadata.get("tokenizer.chat_template"))
    if adds_prefix_space and is_mistral:
        # Mistral's and Mixtral's templates write the space after a control token, so only the start gets one added.
        encoder.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        prefix_steps = [normalizers.Prepend(SENTENCEPIECE_SPACE)] if adds_prefix_space else []
        encoder.normalizer = normalizers.Sequence([*prefix_steps, normalizers.Replace(" ", SENTENCEPIECE_SPACE)])
    return encoder


def _derive_merges(vocab: Mapping[str, int], token_types: Sequence[int], scores: Sequence[float]) -> Iterator[Merge]:
    """Yield the BPE merges that are equivalent to SentencePiece's `scores`.

    SentencePiece merges the adjacent pair that forms the token with the highest score. So every split of a token into
    two tokens is a merge, with that token's priority.
    """
    if len(scores) != len(token_types):
        raise ValueError(f"there are {len(token_types)} tokens but {len(scores)} scores")
    normal_tokens = _select_tokens(vocab, token_types, _NORMAL_TYPE)
    normal_tokens.sort(key=lambda token: -scores[vocab[token]])
    for token in normal_tokens:
        splits = [(token[:index], token[index:]) for index in range(1, len(token))]
        merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
        yield from sorted(merges, key=lambda merge: vocab[merge[0]])
