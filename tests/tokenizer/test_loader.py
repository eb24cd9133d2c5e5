"""Tokenizer files and GGUF metadata load with the model's behaviour, or raise a one-line error."""

import json

import pytest
import tokenizers
from tokenizers import AddedToken, models

from overspill.chat.renderer import ChatRenderer
from overspill.errors import CheckpointError, UnsupportedError
from overspill.tokenizer import Tokenizer, resolve_gguf_pre_tokenizer
from tests.support import vocabularies
from tests.support.vocabularies import (
    CONTROL,
    NO_TOKEN_LIMIT,
    NORMAL,
    SENTENCEPIECE_EOS_ID,
    SENTENCEPIECE_TOKENS,
    UNUSED,
    USER_DEFINED,
    build_sentencepiece_encoder,
    build_sentencepiece_metadata,
    detokenize,
    save_tokenizer,
)

NORMAL_TOKENS = [*vocabularies.BYTE_TOKENS, "12", "123", "1234", "ĠĠ", "Ã©", "whole"]
ADDED_TOKEN_TYPES = {
    "<|begin|>": CONTROL,
    "<|stop|>": CONTROL,
    "<|eot_id|>": CONTROL,
    "<|tool|>": CONTROL,
    "<think>": USER_DEFINED,
    "[PAD]": UNUSED,
}
TOKENS = [*NORMAL_TOKENS, *ADDED_TOKEN_TYPES]
ONE_LINE_PATTERN = r"\A[^\n]+\Z"


def build_byte_level_metadata(**overrides):
    """Return the GGUF metadata of `TOKENS`. An override of None removes that field."""
    fields = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": TOKENS,
        "token_type": [NORMAL] * len(NORMAL_TOKENS) + list(ADDED_TOKEN_TYPES.values()),
        "merges": ["1 2", "12 3", "123 4", "Ġ Ġ", "Ã ©"],
        "bos_token_id": TOKENS.index("<|begin|>"),
        "eos_token_id": TOKENS.index("<|stop|>"),
    }
    return vocabularies.make_gguf_metadata(**fields | overrides)


def encode_user_message(tokenizer, content):
    return ChatRenderer(tokenizer).encode_chat([{"role": "user", "content": content}], max_tokens=NO_TOKEN_LIMIT)


@pytest.mark.parametrize(
    ("pre_tokenizer", "text", "expected_tokens"),
    [
        ("gpt-2", "1234  1", "1234 Ġ Ġ 1"),
        ("smollm", "1234  1", "1 2 3 4 ĠĠ 1"),
        ("refact", "1234  1", "1 2 3 4 ĠĠ 1"),
        ("qwen2", "12  1e\u0301", "1 2 Ġ Ġ 1 Ã©"),
        ("qwen35", "whole1e\u0301", "w h o l e 1 Ã©"),
        ("qwen4", "whole1e\u0301", "whole 1 e Ì ģ"),
        ("dbrx", "1234whole", "123 4 w h o l e"),
        ("llama-bpe", "1234whole", "<|begin|> 123 4 whole"),
    ],
)
def test_pre_tokenizer_determines_the_tokens(pre_tokenizer, text, expected_tokens):
    tokenizer = Tokenizer.from_gguf(build_byte_level_metadata(pre=pre_tokenizer))
    token_ids = tokenizer.encode(text, max_tokens=NO_TOKEN_LIMIT)
    assert [TOKENS[token_id] for token_id in token_ids] == expected_tokens.split()


@pytest.mark.parametrize(
    ("pre_tokenizer", "text", "expected_words"),
    [
        ("olmo", "it's 1234 ab", "it|'s| 1234| ab"),
        ("qwen2", "कित 12", "क|ित| |1|2"),
        ("qwen35", "कित 12", "कित| |1|2"),
        ("glm4", "it'S 1234 aB", "it|'S| |123|4| aB"),
        ("gpt-4o", "it'S 1234 aBCd;\n/x", "it'S| |123|4| a|BCd|;\n/|x"),
        ("tekken", "it's 12 aBCd;\n/x", "it|'s| |1|2| a|BCd|;\n/|x"),
        ("deepseek-v3", "a中文か 1234 x.y_é", "a|中文か| |123|4| x|.y|_|é"),
    ],
)
def test_pre_tokenizer_determines_the_word_boundaries(pre_tokenizer, text, expected_words):
    config = resolve_gguf_pre_tokenizer(build_byte_level_metadata(pre=pre_tokenizer))
    words = config.build_pre_tokenizer().pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in words) == expected_words


def test_ollama_gpt_oss_gets_the_gpt_4o_pre_tokenizer_and_its_eos_list():
    metadata = build_byte_level_metadata(pre="default", eos_token_ids=[5, 6]) | {"general.architecture": "gptoss"}
    assert resolve_gguf_pre_tokenizer(metadata) == resolve_gguf_pre_tokenizer(build_byte_level_metadata(pre="gpt-4o"))
    assert {5, 6} < Tokenizer.from_gguf(metadata).eos_token_ids


@pytest.mark.parametrize("names", [{"model": "gemma4"}, {"model": "llama", "pre": "gemma4"}])
def test_gemma_uses_its_merge_list_and_adds_no_prefix_space(names):
    tokenizer = Tokenizer.from_gguf(build_sentencepiece_metadata(merges=["c a", "a t", "▁ a"], **names))
    token_ids = tokenizer.encode("cat a\n", max_tokens=NO_TOKEN_LIMIT)
    assert [SENTENCEPIECE_TOKENS[token_id] for token_id in token_ids] == ["<s>", "ca", "t", "▁a", "<0x0A>"]
    assert detokenize(tokenizer, token_ids[3:]) == " a\n"


def test_mistral_gguf_adds_no_second_space_after_a_control_token(tmp_path):
    template = "{{ bos_token + ' [INST] ' + messages[0].content + eos_token + 'a' }}"
    save_tokenizer(tmp_path, build_sentencepiece_encoder(use_metaspace=True), chat_template=template)
    json_tokenizer = Tokenizer.from_directory(tmp_path)
    gguf_tokenizer = Tokenizer.from_gguf(build_sentencepiece_metadata(template))
    assert encode_user_message(gguf_tokenizer, "cat") == encode_user_message(json_tokenizer, "cat")
    expected_raw_ids = json_tokenizer.encode("cat", max_tokens=NO_TOKEN_LIMIT)
    assert gguf_tokenizer.encode("cat", max_tokens=NO_TOKEN_LIMIT) == expected_raw_ids


@pytest.mark.parametrize("pretty", [False, True])
def test_tokens_that_contain_json_syntax_are_loaded(tmp_path, pretty):
    text = '"merges":["vocab":{\\"}],'
    prefixes = [text[:end] for end in range(len(text) + 1)]
    tokens = SENTENCEPIECE_TOKENS[:3] + list(dict.fromkeys([*text, "▁", *prefixes]))
    encoder = build_sentencepiece_encoder()
    encoder.model = models.BPE(
        {token: token_id for token_id, token in enumerate(tokens)},
        [(text[:end], text[end]) for end in range(1, len(text))],
    )
    save_tokenizer(tmp_path, encoder)
    encoder.save(str(tmp_path / "tokenizer.json"), pretty=pretty)
    assert Tokenizer.from_directory(tmp_path).encode(text, max_tokens=3) == encoder.encode(text).ids


@pytest.mark.parametrize(
    ("overrides", "expected_tokens"),
    [
        ({}, {"<|stop|>", "<|eot_id|>"}),
        ({"eom_token_id": TOKENS.index("<|tool|>")}, {"<|stop|>", "<|eot_id|>", "<|tool|>"}),
    ],
)
def test_eos_token_ids_include_end_of_turn_tokens(overrides, expected_tokens):
    tokenizer = Tokenizer.from_gguf(build_byte_level_metadata(**overrides))
    assert {TOKENS[token_id] for token_id in tokenizer.eos_token_ids} == expected_tokens


def test_user_defined_tokens_are_decoded_but_control_and_unused_tokens_are_not():
    tokenizer = Tokenizer.from_gguf(build_byte_level_metadata())
    token_ids = tokenizer.encode("<think><|tool|>", max_tokens=2)
    assert detokenize(tokenizer, [*token_ids, TOKENS.index("[PAD]")]) == "<think>"


@pytest.mark.parametrize(
    ("overrides", "name"), [({"pre": "falcon"}, "falcon"), ({"pre": None}, "default"), ({"model": "bert"}, "bert")]
)
def test_unsupported_gguf_tokenizer_error_names_it(overrides, name):
    with pytest.raises(UnsupportedError, match=name):
        Tokenizer.from_gguf(build_byte_level_metadata(**overrides))


@pytest.mark.parametrize(
    "overrides",
    [
        *({key: value} for key in ("model", "tokens", "merges") for value in (None, 7, [7])),
        {"token_type": [1]},
        {"tokens": list(range(len(TOKENS)))},
        {"merges": ["1234 1234"]},
        {"merges": ["12\n"]},
        {"eos_token_id": len(TOKENS)},
        {"bos_token_id": "1"},
        {"model": "llama", "scores": [0.0]},
    ],
    ids=lambda overrides: str(overrides)[:30],
)
def test_malformed_metadata_raises_a_one_line_error(overrides):
    with pytest.raises(CheckpointError, match=ONE_LINE_PATTERN):
        Tokenizer.from_gguf(build_byte_level_metadata(**overrides))


@pytest.mark.parametrize("file_name", ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize("content", [b"", b'{"model": {', b"[]", b"\xff\xfe\xfd"])
def test_malformed_file_raises_a_one_line_error(tmp_path, file_name, content):
    save_tokenizer(tmp_path, build_sentencepiece_encoder())
    (tmp_path / file_name).write_bytes(content)
    with pytest.raises(CheckpointError, match=ONE_LINE_PATTERN):
        Tokenizer.from_directory(tmp_path)


def test_config_with_millions_of_values_is_rejected_before_parsing(tmp_path):
    save_tokenizer(tmp_path, build_sentencepiece_encoder())
    (tmp_path / "tokenizer_config.json").write_text('{"a": [%s0]}' % ("0," * 2_000_000))
    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json: declares .* JSON values, over the limit"):
        Tokenizer.from_directory(tmp_path)


def test_merge_longer_than_any_token_raises_a_checkpoint_error(tmp_path):
    path = save_tokenizer(tmp_path, build_sentencepiece_encoder()) / "tokenizer.json"
    document = json.loads(path.read_bytes())
    document["model"]["merges"].append(["▁cat", "▁cat"])
    path.write_text(json.dumps(document))
    with pytest.raises(CheckpointError):
        Tokenizer.from_directory(tmp_path)


def test_missing_or_unsupported_tokenizer_json_error_names_the_cause(tmp_path):
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is missing"):
        Tokenizer.from_directory(tmp_path)
    save_tokenizer(tmp_path, tokenizers.Tokenizer(models.WordPiece({"[UNK]": 0})))
    with pytest.raises(UnsupportedError, match="WordPiece"):
        Tokenizer.from_directory(tmp_path)


def test_tokenizer_in_the_compat_directory_takes_priority_over_files_for_a_python_tokenizer(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>", "chat_template": "root"}')
    compat_directory = tmp_path / "tokenizer-compat"
    compat_directory.mkdir()
    save_tokenizer(compat_directory, build_sentencepiece_encoder(), eos_token="<unk>")
    (compat_directory / "chat_template.jinja").write_text("compat")
    tokenizer = Tokenizer.from_directory(tmp_path)
    assert tokenizer.chat_template == "compat"
    assert tokenizer.special_tokens_map["eos_token"] == "<unk>"


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    encoder = build_sentencepiece_encoder()
    expected_ids = encoder.encode("the cat the cat").ids
    encoder.enable_truncation(2)
    encoder.enable_padding(length=30)
    tokenizer = Tokenizer.from_directory(save_tokenizer(tmp_path, encoder))
    assert tokenizer.encode("the cat the cat", max_tokens=NO_TOKEN_LIMIT) == expected_ids


def test_tokenizer_config_sets_eos_and_can_disable_bos(tmp_path):
    save_tokenizer(tmp_path, build_sentencepiece_encoder(), add_bos_token=False, eos_token={"content": "<unk>"})
    tokenizer = Tokenizer.from_directory(tmp_path)
    assert tokenizer.encode("cat", max_tokens=1) == [SENTENCEPIECE_TOKENS.index("▁cat")]
    assert tokenizer.eos_token_ids == {SENTENCEPIECE_TOKENS.index("<unk>"), SENTENCEPIECE_EOS_ID}


def test_gguf_can_disable_bos_and_the_prefix_space():
    tokenizer = Tokenizer.from_gguf(build_sentencepiece_metadata(add_bos_token=False, add_space_prefix=False))
    assert tokenizer.encode("cat", max_tokens=1) == [SENTENCEPIECE_TOKENS.index("cat")]


def test_control_token_saved_as_normalized_is_still_escaped_in_messages(tmp_path):
    encoder = build_sentencepiece_encoder(use_metaspace=True)
    encoder.add_special_tokens([AddedToken("</s>", normalized=True, special=True)])
    save_tokenizer(tmp_path, encoder, chat_template="{{ messages[0].content }}</s>")
    token_ids = encode_user_message(Tokenizer.from_directory(tmp_path), "a</s>a")
    assert token_ids.count(SENTENCEPIECE_EOS_ID) == 1
