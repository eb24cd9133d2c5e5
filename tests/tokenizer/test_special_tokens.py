"""BOS, EOS and text encodings are handled correctly even if the tokenizer's files declare them incorrectly."""

import codecs
import json

import pytest

from overspill.chat.renderer import ChatRenderer
from overspill.tokenizer import Tokenizer
from tests.support import vocabularies
from tests.support.vocabularies import CONTROL, NO_TOKEN_LIMIT, NORMAL, SENTENCEPIECE_BOS_ID, USER_DEFINED

TEMPLATE = "{% for message in messages %}\n{{ message.content }}\n{% endfor %}\nassistant:\n"


def load_from_gguf(chat_template=TEMPLATE, **overrides):
    return Tokenizer.from_gguf(vocabularies.build_sentencepiece_metadata(chat_template, **overrides))


def save_sentencepiece_tokenizer(directory, **config):
    vocabularies.save_tokenizer(directory, vocabularies.build_sentencepiece_encoder(), **config)


def encode_sample_chat(tokenizer):
    return ChatRenderer(tokenizer).encode_chat([{"role": "user", "content": "the cat"}], max_tokens=NO_TOKEN_LIMIT)


@pytest.mark.parametrize(
    ("prefix", "add_bos", "expected_count"),
    [("", True, 1), ("{{ bos_token }}", True, 1), ("\n{{ bos_token }}", True, 1), ("", False, 0)],
)
def test_chat_has_one_bos_if_the_model_adds_it(tmp_path, prefix, add_bos, expected_count):
    template = prefix + TEMPLATE
    save_sentencepiece_tokenizer(tmp_path, chat_template=template, add_bos_token=add_bos)
    for tokenizer in (load_from_gguf(template, add_bos_token=add_bos), Tokenizer.from_directory(tmp_path)):
        assert encode_sample_chat(tokenizer).count(SENTENCEPIECE_BOS_ID) == expected_count


def test_gemma4_has_bos_even_if_its_files_say_otherwise(tmp_path):
    save_sentencepiece_tokenizer(tmp_path, chat_template=TEMPLATE, add_bos_token=False)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4_text"}))
    gguf_tokenizer = load_from_gguf(model="gemma4", merges=[], add_bos_token=False)
    for tokenizer in (gguf_tokenizer, Tokenizer.from_directory(tmp_path)):
        assert encode_sample_chat(tokenizer)[0] == SENTENCEPIECE_BOS_ID
        assert tokenizer.encode("the cat", max_tokens=NO_TOKEN_LIMIT)[0] == SENTENCEPIECE_BOS_ID


@pytest.mark.parametrize("token_type", [NORMAL, USER_DEFINED], ids=["normal", "user-defined"])
def test_eos_ends_generation_whatever_its_type_but_an_html_tag_does_not(token_type):
    tokens = [*vocabularies.SENTENCEPIECE_TOKENS, "<eos>", "<turn|>"]
    token_types = [*vocabularies.SENTENCEPIECE_TOKEN_TYPES, token_type, CONTROL]
    token_types[tokens.index("</s>")] = token_type
    tokenizer = load_from_gguf(
        model="gemma4", merges=[], tokens=tokens, token_type=token_types, eos_token_id=tokens.index("<turn|>")
    )
    assert {tokens[token_id] for token_id in tokenizer.eos_token_ids} == {"<eos>", "<turn|>"}
    assert tokenizer.get_token_bytes(tokens.index("<eos>")) == b""


def test_byte_order_mark_and_crlf_do_not_change_the_prompt(tmp_path):
    save_sentencepiece_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    expected_ids = encode_sample_chat(Tokenizer.from_directory(tmp_path))
    for path in tmp_path.iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert encode_sample_chat(Tokenizer.from_directory(tmp_path)) == expected_ids
    assert encode_sample_chat(load_from_gguf("\ufeff" + TEMPLATE.replace("\n", "\r\n"))) == expected_ids
