"""Real and synthetic vocabularies, each as a Hugging Face directory, as GGUF metadata, and loaded by transformers."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from overspill.tokenizer import IncrementalDetokenizer, Tokenizer

# Name -> (Hub repository, GGUF architecture, GGUF pre-tokenizer).
REAL_VOCABULARIES = {
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", "granitemoe", "refact"),
    "smollm": ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama", "smollm"),
}
# Arguments of `load_tokenizers`: a vocabulary's name, with `-gguf` to load it from GGUF metadata.
TOKENIZER_CASES = ["granite", "granite-gguf", "smollm", "smollm-gguf", "sentencepiece-gguf"]
NO_TOKEN_LIMIT = 10**7
BYTE_TOKENS = sorted(pre_tokenizers.ByteLevel.alphabet())
# Values of `tokenizer.ggml.token_type`.
NORMAL = 1
UNKNOWN = 2
CONTROL = 3
USER_DEFINED = 4
UNUSED = 5
BYTE = 6

TEXT_FRAGMENTS = [
    *["a", "the", "cat", " ", "   ", "\n", "\r\n", "\t", "\u00a0", "1", "2024", "½", "'s", "'LL", "'", "=", "<", "|>"],
    *["é", "e\u0301", "中文", "😀", "👩‍👩‍👧", "\x00", "\x04", "\ufffd"],
]
CONTROL_TOKENS = ["<|end_of_text|>", "<|start_of_role|>", "<|im_start|>", "<|im_end|>", "<s>", "</s>"]
text_without_control_tokens = st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=20).map("".join)
arbitrary_text = st.lists(
    st.sampled_from(TEXT_FRAGMENTS + CONTROL_TOKENS) | st.characters(codec="utf-8"), max_size=20
).map("".join)
deterministic_examples = settings(derandomize=True, deadline=None, database=None, max_examples=80)

# The vocabulary `sentencepiece` is a small one in Llama 2's style. Its merges are in order of priority.
SENTENCEPIECE_MERGES = [
    *[("h", "e"), ("▁", "t"), ("a", "t"), ("▁t", "he"), ("c", "at")],
    *[("▁", "cat"), ("a", "a"), ("▁", "a"), ("▁", "▁"), ("c", "a")],
]
SENTENCEPIECE_TOKENS = [
    *["<unk>", "<s>", "</s>"],
    *(f"<0x{byte:02X}>" for byte in range(256)),
    *"▁acehst<>",
    *map("".join, SENTENCEPIECE_MERGES),
]
SENTENCEPIECE_TOKEN_TYPES = [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * (len(SENTENCEPIECE_TOKENS) - 259)
SENTENCEPIECE_BOS_ID = SENTENCEPIECE_TOKENS.index("<s>")
SENTENCEPIECE_EOS_ID = SENTENCEPIECE_TOKENS.index("</s>")
SENTENCEPIECE_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
)


@cache
def load_tokenizers(case: str) -> tuple[Tokenizer, PreTrainedTokenizerFast]:
    """Return Overspill's tokenizer and the reference for one of `TOKENIZER_CASES`."""
    name = case.removesuffix("-gguf")
    if case.endswith("-gguf"):
        tokenizer = Tokenizer.from_gguf(build_gguf_metadata(name))
    else:
        tokenizer = Tokenizer.from_directory(download_tokenizer(name))
    return tokenizer, load_reference(name)


@cache
def download_tokenizer(name: str) -> Path:
    """Return the directory with the tokenizer files of one of `REAL_VOCABULARIES`."""
    repository, _, _ = REAL_VOCABULARIES[name]
    file_names = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
    paths = [Path(hf_hub_download(repository, file_name)) for file_name in file_names]
    return paths[-1].parent


@cache
def load_reference(name: str) -> PreTrainedTokenizerFast:
    if name == "sentencepiece":
        return PreTrainedTokenizerFast(
            tokenizer_object=build_sentencepiece_encoder(),
            bos_token="<s>",
            eos_token="</s>",
            chat_template=SENTENCEPIECE_TEMPLATE,
        )
    # Not AutoTokenizer, whose GPT2Tokenizer discards the digit splitting in SmolLM2's tokenizer.json.
    return PreTrainedTokenizerFast.from_pretrained(download_tokenizer(name))


def make_gguf_metadata(chat_template: Any = None, **fields: Any) -> dict[str, Any]:
    """Return metadata with a key `tokenizer.ggml.NAME` for each of `fields` that is not None."""
    metadata = {f"tokenizer.ggml.{name}": value for name, value in fields.items() if value is not None}
    return metadata | {"tokenizer.chat_template": chat_template}


def build_gguf_metadata(name: str) -> dict[str, Any]:
    """Return the metadata that llama.cpp's converter writes for a vocabulary."""
    if name == "sentencepiece":
        return build_sentencepiece_metadata()
    _, architecture, pre_tokenizer = REAL_VOCABULARIES[name]
    reference = load_reference(name)
    merges = json.loads((download_tokenizer(name) / "tokenizer.json").read_bytes())["model"]["merges"]
    control_ids = set(reference.added_tokens_decoder)
    return {"general.architecture": architecture} | make_gguf_metadata(
        reference.chat_template,
        model="gpt2",
        pre=pre_tokenizer,
        tokens=reference.convert_ids_to_tokens(range(len(reference))),
        token_type=[CONTROL if token_id in control_ids else NORMAL for token_id in range(len(reference))],
        merges=[merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        bos_token_id=reference.bos_token_id,
        eos_token_id=reference.eos_token_id,
    )


def build_sentencepiece_metadata(chat_template: Any = SENTENCEPIECE_TEMPLATE, **overrides: Any) -> dict[str, Any]:
    fields = {
        "model": "llama",
        "tokens": SENTENCEPIECE_TOKENS,
        "token_type": SENTENCEPIECE_TOKEN_TYPES,
        "scores": [-float(token_id) for token_id in range(len(SENTENCEPIECE_TOKENS))],
        "unknown_token_id": 0,
        "bos_token_id": SENTENCEPIECE_BOS_ID,
        "eos_token_id": SENTENCEPIECE_EOS_ID,
    }
    return make_gguf_metadata(chat_template, **fields | overrides)


def build_sentencepiece_encoder(*, use_metaspace: bool = False) -> tokenizers.Tokenizer:
    vocab = {token: token_id for token_id, token in enumerate(SENTENCEPIECE_TOKENS)}
    merges = [*SENTENCEPIECE_MERGES[:5], ("ca", "t"), *SENTENCEPIECE_MERGES[5:]]  # "cat" has a second split.
    encoder = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    if use_metaspace:
        encoder.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        encoder.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    encoder.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    encoder.add_special_tokens(SENTENCEPIECE_TOKENS[:3])
    encoder.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", SENTENCEPIECE_BOS_ID)])
    return encoder


def save_tokenizer(directory: Path, encoder: tokenizers.Tokenizer, **config: Any) -> Path:
    """Write tokenizer.json, and `config` as tokenizer_config.json."""
    encoder.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>", **config}))
    return directory


def detokenize(tokenizer: Tokenizer, token_ids: list[int]) -> str:
    """Return the text that a request streams for `token_ids`."""
    return "".join(map(IncrementalDetokenizer(tokenizer).decode_token, token_ids))
