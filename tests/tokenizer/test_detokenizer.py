"""The detokenizer's deltas concatenate to the non-incremental decoding, up to the first stop string."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from overspill.tokenizer import IncrementalDetokenizer
from tests.support.vocabularies import (
    NO_TOKEN_LIMIT,
    SENTENCEPIECE_TOKENS,
    TOKENIZER_CASES,
    arbitrary_text,
    deterministic_examples,
    load_tokenizers,
)

GRANITE_TOOL_CALL_ID = 49154  # The last token. The reference skips it as special, but it must stay visible.


def collect_deltas(detokenizer, token_ids):
    """Return the text emitted for each token, and then the text emitted at the end."""
    return [*map(detokenizer.decode_token, token_ids), detokenizer.finish()]


def decode_with_reference(reference, token_ids):
    return reference.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@pytest.mark.parametrize("case", TOKENIZER_CASES)
@deterministic_examples
@given(text=arbitrary_text)
def test_deltas_concatenate_to_the_reference_decoding(case, text):
    tokenizer, reference = load_tokenizers(case)
    token_ids = tokenizer.encode(text, max_tokens=NO_TOKEN_LIMIT)
    deltas = collect_deltas(IncrementalDetokenizer(tokenizer), token_ids)
    assert "".join(deltas) == decode_with_reference(reference, token_ids)


def test_lone_surrogate_in_a_stop_string_matches_the_replacement_character():
    tokenizer, _ = load_tokenizers("granite")
    token_ids = tokenizer.encode("a \ufffd b", max_tokens=NO_TOKEN_LIMIT)
    assert "".join(collect_deltas(IncrementalDetokenizer(tokenizer, ["\ud83d"]), token_ids)) == "a "


def test_tool_call_marker_is_visible():
    tokenizer, _ = load_tokenizers("granite")
    assert "".join(collect_deltas(IncrementalDetokenizer(tokenizer), [GRANITE_TOOL_CALL_ID])) == "<|tool_call|>"


@deterministic_examples
@given(token_ids=st.lists(st.integers(0, 300) | st.integers(0, GRANITE_TOOL_CALL_ID - 1), max_size=30))
def test_invalid_utf8_decodes_as_in_the_reference(token_ids):
    tokenizer, reference = load_tokenizers("granite")
    deltas = collect_deltas(IncrementalDetokenizer(tokenizer), token_ids)
    assert "".join(deltas) == decode_with_reference(reference, token_ids)


@pytest.mark.parametrize("case", TOKENIZER_CASES)
def test_multi_token_character_is_buffered_until_complete(case):
    tokenizer, reference = load_tokenizers(case)
    token_ids = tokenizer.encode("🦩", max_tokens=NO_TOKEN_LIMIT)
    assert collect_deltas(IncrementalDetokenizer(tokenizer), token_ids) == [""] * (len(token_ids) - 1) + ["🦩", ""]
    truncated_deltas = collect_deltas(IncrementalDetokenizer(tokenizer), token_ids[:-1])
    assert truncated_deltas[-1] == decode_with_reference(reference, token_ids[:-1]) != ""


def test_ids_outside_the_vocabulary_decode_to_nothing():
    tokenizer, _ = load_tokenizers("granite")
    assert collect_deltas(IncrementalDetokenizer(tokenizer), [tokenizer.vocab_size, 2**40, -1]) == [""] * 4


@pytest.mark.parametrize(
    ("stop", "expected_deltas", "is_stopped"),
    [
        (["rld"], ["Hello", " wo", "", ""], True),
        (["lo wo"], ["Hel", "", "", ""], True),
        (["orl", " w"], ["Hell", "o", "", ""], True),
        (["lo there"], ["Hel", "lo world", " again", ""], False),
        (["again!", ""], ["Hello", " world", " ", "again"], False),
    ],
)
def test_text_is_buffered_only_while_it_could_start_a_stop_string(stop, expected_deltas, is_stopped):
    tokenizer, _ = load_tokenizers("granite")
    detokenizer = IncrementalDetokenizer(tokenizer, stop)
    assert collect_deltas(detokenizer, tokenizer.encode("Hello world again", max_tokens=3)) == expected_deltas
    assert detokenizer.is_stopped == is_stopped


@deterministic_examples
@given(text=st.text("ab 🦩", max_size=30), stop=st.text("ab 🦩", min_size=1, max_size=4))
def test_output_is_all_the_text_before_the_stop_string(text, stop):
    tokenizer, _ = load_tokenizers("granite")
    detokenizer = IncrementalDetokenizer(tokenizer, [stop])
    deltas = collect_deltas(detokenizer, tokenizer.encode(text, max_tokens=NO_TOKEN_LIMIT))
    assert "".join(deltas) == text.partition(stop)[0]
    assert detokenizer.is_stopped == (stop in text)


@pytest.mark.parametrize(
    ("stop", "expected_text", "is_stopped"),
    [
        ("<|start_of_role|>", "Hello\n", True),
        ("<|start_of_role|>user", "Hello\n", True),
        ("\n<|start", "Hello", True),
        ("<|end_of_role|>", "Hello\nuser", True),
        ("<|start_of_role|>system", "Hello\nuser again", False),
        ("\nuser", "Hello", True),
        ("role", "Hello\nuser again", False),
    ],
)
def test_stop_string_matches_the_text_of_a_hidden_control_token(stop, expected_text, is_stopped):
    tokenizer, _ = load_tokenizers("granite")
    detokenizer = IncrementalDetokenizer(tokenizer, [stop])
    token_ids = tokenizer.encode("Hello\n<|start_of_role|>user<|end_of_role|> again", max_tokens=NO_TOKEN_LIMIT)
    assert "".join(collect_deltas(detokenizer, token_ids)) == expected_text
    assert detokenizer.is_stopped == is_stopped
    assert detokenizer.emitted_char_count == len(expected_text)


@pytest.mark.parametrize(("is_continuation", "expected_text"), [(False, "the cat"), (True, " the cat")])
def test_only_a_continuation_keeps_the_sentencepiece_prefix_space(is_continuation, expected_text):
    tokenizer, _ = load_tokenizers("sentencepiece-gguf")
    token_ids = [SENTENCEPIECE_TOKENS.index(token) for token in ["<s>", "▁the", "▁cat"]]
    detokenizer = IncrementalDetokenizer(tokenizer, is_continuation=is_continuation)
    assert "".join(collect_deltas(detokenizer, token_ids)) == expected_text
