"""Maps a GGUF's `tokenizer.ggml.pre` to the pre-tokenizer that the model's tokenizer.json defines."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, pre_tokenizers

from overspill.errors import UnsupportedError


@dataclass(frozen=True)
class PreTokenizerConfig:
    """How a byte-level BPE tokenizer splits text into words, and the related settings that GGUF does not store."""

    patterns: tuple[str, ...] = ()  # Applied in order, each to the pieces of the previous one. Empty for GPT-2's regex.
    splits_digits: bool = False  # Each digit becomes a word before the patterns are applied.
    normalizes_nfc: bool = False
    ignores_merges: bool = False  # A word that is in the vocabulary becomes one token, without running BPE.
    adds_bos: bool = False  # The default for `tokenizer.ggml.add_bos_token`.

    def build_pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        steps: list[pre_tokenizers.PreTokenizer] = []
        if self.splits_digits:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        steps += [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not self.patterns))
        return pre_tokenizers.Sequence(steps)


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _build_cl100k_pattern(max_digits: int, letters: str = r"\p{L}") -> str:
    """Return a variant of the pattern of tiktoken's cl100k_base."""
    word = f"{_WORD_PREFIX}[{letters}]+"
    number = rf"\p{{N}}{{1,{max_digits}}}"
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"{_CONTRACTION}|{word}|{number}|{symbols}|{_WHITESPACE}"


def _build_o200k_pattern(max_digits: int, word_suffix: str = "") -> str:
    """Return a variant of the pattern of tiktoken's o200k_base, which also splits camelCase words."""
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    word = f"{_WORD_PREFIX}{upper}*{lower}+{word_suffix}|{_WORD_PREFIX}{upper}+{lower}*{word_suffix}"
    number = rf"\p{{N}}{{1,{max_digits}}}"
    symbols = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
    return f"{word}|{number}|{symbols}|{_WHITESPACE}"


_DEEPSEEK_PATTERNS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",  # Han and kana.
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _WHITESPACE,
)
_OLMO = PreTokenizerConfig(normalizes_nfc=True)
_STARCODER = PreTokenizerConfig(splits_digits=True)
_LLAMA3 = PreTokenizerConfig((_build_cl100k_pattern(max_digits=3),), ignores_merges=True, adds_bos=True)
_QWEN2 = PreTokenizerConfig((_build_cl100k_pattern(max_digits=1),), normalizes_nfc=True)
_QWEN3_5_PATTERNS = (_build_cl100k_pattern(max_digits=1, letters=r"\p{L}\p{M}"),)
_GLM = PreTokenizerConfig((_build_cl100k_pattern(max_digits=3),), ignores_merges=True)
_GPT_4O = PreTokenizerConfig((_build_o200k_pattern(max_digits=3, word_suffix=f"{_CONTRACTION}?"),), ignores_merges=True)

# Keyed by `tokenizer.ggml.pre`.
PRE_TOKENIZERS = {
    "dbrx": PreTokenizerConfig((_build_cl100k_pattern(max_digits=3),)),
    "deepseek-r1-qwen": _QWEN2,
    "deepseek-v3": PreTokenizerConfig(_DEEPSEEK_PATTERNS, adds_bos=True),
    "glm4": _GLM,
    "glm5": _GLM,
    "gpt-2": PreTokenizerConfig(),
    "gpt-4o": _GPT_4O,
    "inkling2": _GPT_4O,
    "joyai-llm": PreTokenizerConfig(_DEEPSEEK_PATTERNS),  # The converter gives DeepSeek-V4's tokenizer this name.
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "mpt": _OLMO,
    "olmo": _OLMO,
    "qwen2": _QWEN2,
    "qwen35": PreTokenizerConfig(_QWEN3_5_PATTERNS, normalizes_nfc=True),
    "qwen4": PreTokenizerConfig(_QWEN3_5_PATTERNS, ignores_merges=True),
    "refact": _STARCODER,
    "smollm": _STARCODER,
    "starcoder": _STARCODER,
    "tekken": PreTokenizerConfig((_build_o200k_pattern(max_digits=1),), ignores_merges=True, adds_bos=True),
}


def resolve_gguf_pre_tokenizer(metadata: Mapping[str, Any]) -> PreTokenizerConfig | None:
    """Return the pre-tokenizer of a byte-level GGUF tokenizer, or None for a SentencePiece one.

    Raise `UnsupportedError` for any other tokenizer model, or an unknown pre-tokenizer.
    """
    tokenizer_model = metadata.get("tokenizer.ggml.model")
    if tokenizer_model in ("llama", "gemma4") or not isinstance(tokenizer_model, str):
        return None  # A value that is not a string is reported when the tokenizer is loaded.
    if tokenizer_model != "gpt2":
        raise UnsupportedError(
            f"the GGUF's tokenizer model {tokenizer_model!r:.60} is not supported; gpt2, llama and gemma4 are"
        )
    architecture = str(metadata.get("general.architecture"))
    name = str(metadata.get("tokenizer.ggml.pre", "default"))
    if name == "default" and architecture in ("gptoss", "gpt-oss"):  # Ollama's converter does not write the name.
        return PRE_TOKENIZERS["gpt-4o"]
    # llama.cpp's converter identifies a pre-tokenizer by the ids of one sample text, on which Granite and Refact agree.
    # Granite's tokenizer.json does not split digits first, which changes how the spaces before a number are grouped.
    if name == "refact" and architecture.startswith("granite"):
        return PRE_TOKENIZERS["gpt-2"]
    if name == "default":
        raise UnsupportedError(
            "the GGUF's pre-tokenizer is 'default', which does not say how to split text: "
            "it is an old file or one of Ollama's, so use a recent GGUF from the Hub"
        )
    if name not in PRE_TOKENIZERS:
        supported_names = ", ".join(sorted(PRE_TOKENIZERS))
        raise UnsupportedError(f"the GGUF's pre-tokenizer {name!r:.60} is not supported; these are: {supported_names}")
    return PRE_TOKENIZERS[name]
