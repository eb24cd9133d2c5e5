"""Checks the tokenizers against the real vocabularies and chat templates in llama.cpp's source.

Usage: python benchmarks/vocabularies.py DIRECTORY
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import peer
from tokenizers import pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from overspill.chat.renderer import ChatRenderer
from overspill.checkpoint.gguf_format import _read_header
from overspill.checkpoint.validation import open_source_file
from overspill.errors import UnsupportedError
from overspill.tokenizer import Tokenizer, resolve_gguf_pre_tokenizer
from overspill.tokenizer.pre_tokenizers import PRE_TOKENIZERS

MAX_TOKENS = 1 << 20
CONTROL_TOKEN_TYPE = 3
SEPARATOR = "\n__ggml_vocab_test__\n"
REASONING = "Add them.\n</think>"
HARMONY = "<|channel|>analysis<|message|>Add them.<|end|><|start|>assistant<|channel|>final<|message|>"
# Each template, and the reasoning that precedes the answer in its replies.
TEMPLATES = {
    "Qwen-Qwen3-0.6B": f"<think>\n{REASONING}\n\n",
    "Qwen3.5-4B": f"{REASONING}\n\n",
    "mistralai-Mistral-Nemo-Instruct-2407": "",
    "Mistral-Small-3.2-24B-Instruct-2506": "",
    "openai-gpt-oss-120b": HARMONY,
    "google-gemma-4-31B-it": "<|channel>thought\nAdd them.<channel|>",
    "deepseek-ai-DeepSeek-V3.1": REASONING,
    "GLM-4.7-Flash": REASONING,
}


def check_vocabulary(path: Path, metadata: dict[str, Any]) -> Iterator[bool]:
    """Check llama.cpp's samples without BOS, then that a message cannot produce a control token by spelling it."""
    changes = {"tokenizer.ggml.add_bos_token": False, "tokenizer.chat_template": "{{ messages[0].content }}"}
    tokenizer = Tokenizer.from_gguf(metadata | changes)
    bos_ids = tokenizer.encode("", max_tokens=MAX_TOKENS)  # Gemma 4 gets BOS whatever its metadata says.
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    for text, ids in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        yield tokenizer.encode(text, max_tokens=MAX_TOKENS) == bos_ids + list(map(int, ids.split()))
    token_types = metadata["tokenizer.ggml.token_type"]
    control_ids = {token_id for token_id, token_type in enumerate(token_types) if token_type == CONTROL_TOKEN_TYPE}
    spelled = "".join(metadata["tokenizer.ggml.tokens"][token_id] for token_id in control_ids)
    chat_ids = ChatRenderer(tokenizer).encode_chat([{"role": "user", "content": spelled}], max_tokens=MAX_TOKENS)
    yield control_ids.isdisjoint(chat_ids[len(bos_ids) :])


def check_template(source: str, reasoning: str) -> Iterator[bool]:
    """Compare with transformers, on a byte vocabulary. transformers gets earlier replies without their reasoning."""
    control = ["<s>", "</s>", *sorted(set(re.findall(r"<\|\w+\|?>|<\w+\|>|<\uff5c\w+\uff5c>|\[/?INST]", source)))]
    tokens = control + pre_tokenizers.ByteLevel.alphabet()
    fields = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": [], "bos_token_id": 0, "eos_token_id": 1}
    fields["token_type"] = [CONTROL_TOKEN_TYPE] * len(control) + [1] * 256
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    tokenizer = Tokenizer.from_gguf(metadata | {"tokenizer.chat_template": source})

    def make_chats(before_answer: str) -> list[list[dict[str, str]]]:
        turns = [
            ("system", "Be brief."),
            ("user", " 2 + 2? 中文\n"),
            ("assistant", before_answer + "4"),
            ("user", "Why?"),
        ]
        messages = [{"role": role, "content": content} for role, content in turns]
        return [messages[1:2], messages[:2], messages[1:], messages]

    for messages, reference_messages in zip(make_chats(reasoning), make_chats(""), strict=True):
        (text,), _ = render_jinja_template(
            [reference_messages], chat_template=source, add_generation_prompt=True, bos_token="<s>", eos_token="</s>"
        )
        yield ChatRenderer(tokenizer).encode_chat(messages, max_tokens=MAX_TOKENS) == tokenizer.encode(
            text, max_tokens=MAX_TOKENS
        )


def report_results(name: str, checks: Iterator[bool]) -> bool:
    results = list(checks)
    print(f"{name}: {sum(results)} of {len(results)} agree")
    return all(results)


def main(directory: Path) -> int:
    # llama.cpp's ids leave out the normalisation that these models' tokenizer.json asks for.
    PRE_TOKENIZERS.update({name: replace(config, normalizes_nfc=False) for name, config in PRE_TOKENIZERS.items()})
    models = peer.download_source(directory) / "models"
    passed = []
    for path in sorted(samples.with_suffix("") for samples in models.glob("ggml-vocab-*.gguf.inp")):
        metadata, _ = _read_header(path, open_source_file)  # It has no tensors, so it cannot be opened as a checkpoint.
        try:
            resolve_gguf_pre_tokenizer(metadata)
        except UnsupportedError:
            print(f"{path.stem}: not supported")
        else:
            passed.append(report_results(path.stem, check_vocabulary(path, metadata)))
    for name, reasoning in TEMPLATES.items():
        source = (models / "templates" / f"{name}.jinja").read_text("utf-8")
        passed.append(report_results(name, check_template(source, reasoning)))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
