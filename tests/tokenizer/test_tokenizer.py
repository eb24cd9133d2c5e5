"""Raw prompts of any length get the same token ids as in transformers."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import example, given

from overspill.chat.renderer import ChatRenderer
from overspill.errors import ContextError, InputError
from overspill.tokenizer import Tokenizer
from overspill.tokenizer.chunked_encoder import CHUNK_CHARS, encode_in_chunks
from tests.support import vocabularies
from tests.support.vocabularies import NO_TOKEN_LIMIT, TOKENIZER_CASES, load_tokenizers


def generate_long_texts():
    """Yield texts of several chunks, many of which have no word boundary to split at."""
    rng = random.Random(0)
    length = 2 * CHUNK_CHARS + 777
    for unit in ["a", " ", "\n", "7", "😀", "\x04", "</s>", "<|im_end|>a"]:
        yield unit * (length // len(unit))
    yield "".join(rng.choices("acgt", k=length))
    yield "".join(rng.choices(vocabularies.TEXT_FRAGMENTS + vocabularies.CONTROL_TOKENS, k=length // 2))
    yield "".join(rng.choice(vocabularies.TEXT_FRAGMENTS) * rng.choice([1, 2, 30, 700]) for _ in range(80))


class EncoderSpy:
    """Records the length of each text that reaches the `tokenizers` library."""

    def __init__(self, encoder):
        self.encoder = encoder
        self.text_lengths = []

    def encode(self, text):
        self.text_lengths.append(len(text))
        return self.encoder.encode(text)


@pytest.mark.parametrize("case", TOKENIZER_CASES)
@vocabularies.deterministic_examples
@given(text=vocabularies.arbitrary_text)
@example(text="x =   12 and\n\n  345")
def test_token_ids_match_transformers(case, text):
    tokenizer, reference = load_tokenizers(case)
    assert tokenizer.encode("a" + text, max_tokens=NO_TOKEN_LIMIT) == reference.encode("a" + text)
    assert tokenizer.vocab_size == len(reference)


@pytest.mark.parametrize("case", ["granite", "smollm-gguf", "sentencepiece-gguf"])
def test_chunked_encoding_matches_unchunked_encoding(case):
    tokenizer, reference = load_tokenizers(case)
    for text in generate_long_texts():
        assert tokenizer.encode(text, max_tokens=NO_TOKEN_LIMIT) == reference.encode(text), text[:20]


def test_metaspace_tokenizer_adds_one_prefix_space_to_long_text(tmp_path):
    encoder = vocabularies.build_sentencepiece_encoder(use_metaspace=True)
    tokenizer = Tokenizer.from_directory(vocabularies.save_tokenizer(tmp_path, encoder))
    for text in generate_long_texts():
        assert tokenizer.encode(text, max_tokens=NO_TOKEN_LIMIT) == encoder.encode(text).ids, text[:20]


def test_chunk_length_is_bounded():
    spy = EncoderSpy(vocabularies.load_reference("smollm").backend_tokenizer)
    for text in generate_long_texts():
        list(encode_in_chunks(spy, text, adds_prefix_space=False))
    assert max(spy.text_lengths) < 1.5 * CHUNK_CHARS


def test_bos_is_added_once_and_counts_against_max_tokens():
    tokenizer, _ = load_tokenizers("sentencepiece-gguf")
    expected_ids = [vocabularies.SENTENCEPIECE_BOS_ID, vocabularies.SENTENCEPIECE_TOKENS.index("▁cat")]
    assert tokenizer.encode("cat", max_tokens=2) == expected_ids
    assert tokenizer.encode("<s>cat", max_tokens=2) == expected_ids
    with pytest.raises(ContextError, match="limit of 1 tokens"):
        tokenizer.encode("cat", max_tokens=1)


def test_text_over_max_tokens_is_rejected_without_encoding_all_of_it(monkeypatch):
    tokenizer = Tokenizer.from_gguf(vocabularies.build_sentencepiece_metadata())
    spy = EncoderSpy(tokenizer._encoder)
    monkeypatch.setattr(tokenizer, "_encoder", spy)
    with pytest.raises(ContextError, match="4096"):
        tokenizer.encode("the cat " * 100_000, max_tokens=4096)
    assert sum(spy.text_lengths) < 5 * CHUNK_CHARS


@pytest.mark.parametrize("prompt", [b"a", None])
def test_prompt_that_is_not_unicode_text_is_rejected(prompt):
    tokenizer, _ = load_tokenizers("sentencepiece-gguf")
    with pytest.raises(InputError):
        tokenizer.encode(prompt, max_tokens=NO_TOKEN_LIMIT)


@pytest.mark.parametrize("case", ["granite", "sentencepiece-gguf"])
@pytest.mark.parametrize("prefix_length", [1, CHUNK_CHARS + 1])
def test_lone_surrogate_is_encoded_as_the_replacement_character(case, prefix_length):
    tokenizer, _ = load_tokenizers(case)
    prefix = ("the cat " * CHUNK_CHARS)[:prefix_length]
    expected_ids = tokenizer.encode(prefix + "\ufffd b\ufffd", max_tokens=NO_TOKEN_LIMIT)
    assert tokenizer.encode(prefix + "\ud83d b\udc80", max_tokens=NO_TOKEN_LIMIT) == expected_ids
    assert list(tokenizer.encode_lazily(prefix + "\ud83d b\udc80")) == expected_ids


def test_threads_can_share_a_tokenizer_and_a_renderer():
    tokenizer, _ = load_tokenizers("granite")
    renderer = ChatRenderer(tokenizer)

    def encode_raw_and_chat(index):
        text = f"{index}<|end_of_text|>" * 20
        raw_ids = tokenizer.encode(text, max_tokens=NO_TOKEN_LIMIT)
        chat_ids = renderer.encode_chat([{"role": "system", "content": text}], max_tokens=NO_TOKEN_LIMIT)
        return raw_ids, chat_ids

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(encode_raw_and_chat, range(100))) == [encode_raw_and_chat(index) for index in range(100)]
