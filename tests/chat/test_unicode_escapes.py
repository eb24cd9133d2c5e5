"""A JSON string may write a character as a Unicode escape under any constraint."""

import json
import random
import re

import pytest

from overspill.chat.grammar_compiler import GrammarCompiler
from overspill.chat.output_format import OutputFormat
from tests.chat.chat_models import (
    QWEN3,
    QWEN3_CODER,
    compile_matcher,
    make_single_tool,
    parametrize_models,
    try_accept_tokens,
)
from tests.support.vocabularies import NO_TOKEN_LIMIT, load_tokenizers


@parametrize_models(QWEN3)
@pytest.mark.parametrize(
    ("schema", "valid_value", "invalid_value"),
    [
        ({"enum": ["São Paulo", "Santos", "😀"]}, "São Paulo", "Säo Paulo"),
        ({"enum": ["São Paulo", "Santos", "😀"]}, "😀", "😁"),
        ({"type": "string", "pattern": "^[A-Z].{0,5}$"}, "Zürich", "Züriche"),
        ({"type": "string", "pattern": "^[一-鿿]+$"}, "北京", "北é"),
        ({"const": "\\u00fc"}, "\\u00fc", "ü"),
    ],
)
def test_constrained_string_accepts_the_escapes_of_its_characters(model, schema, valid_value, invalid_value):
    output_format = OutputFormat(schema)
    lowercase_escapes = json.dumps(valid_value)
    uppercase_escapes = re.sub(r"(?<=[^\\]\\u)\w{4}", lambda digits: digits[0].upper(), lowercase_escapes)
    assert model.accepts_output(output_format, lowercase_escapes)
    assert model.accepts_output(output_format, uppercase_escapes)
    assert not model.accepts_output(output_format, json.dumps(invalid_value))


@parametrize_models(QWEN3)
def test_every_output_that_the_mask_allows_matches_the_schema(model):
    values = ["ü", "é😀", "中\\"]
    (backslash_id,) = model.encode_text("\\")
    rng = random.Random(0)
    generated_values = set()
    for _ in range(20):
        matcher = model.compile_matcher(OutputFormat({"enum": values}))
        token_ids = []
        while not matcher.is_complete():
            allowed_ids = matcher.compute_token_mask().nonzero()[0].tolist()
            token_id = backslash_id if matcher.is_token_allowed(backslash_id) else rng.choice(allowed_ids)
            matcher.accept_token(token_id)
            token_ids.append(token_id)
        generated_values.add(json.loads(model.decode_tokens(token_ids)))
    assert generated_values == set(values)


def test_escapes_may_span_the_tokens_of_a_real_vocabulary():
    tokenizer, _ = load_tokenizers("granite")
    compiler = GrammarCompiler(tokenizer, tokenizer.vocab_size, tokenizer.eos_token_ids)
    value = 'São "Paulo" 😀\n\\'
    matcher = compile_matcher(compiler, OutputFormat({"const": value}))
    assert try_accept_tokens(matcher, tokenizer.encode(json.dumps(value), max_tokens=NO_TOKEN_LIMIT))
    assert matcher.is_complete()


@parametrize_models(QWEN3)
@pytest.mark.parametrize("text", ["C:\\", "C:\\users", "\\ud83d and \\u00f"])
def test_backslashes_in_free_text_are_unconstrained(model, text):
    assert model.accepts_output(model.make_output_format(tools=make_single_tool({})), text)


@parametrize_models(QWEN3_CODER)
def test_tagged_string_argument_has_no_escapes(model):
    output_format = model.make_output_format(tools=make_single_tool({"properties": {"city": {"enum": ["Zürich"]}}}))
    call = "<tool_call>\n<function=get>\n<parameter=city>\n{}\n</parameter>\n</function>\n</tool_call>"
    assert model.accepts_output(output_format, call.format("Zürich"))
    assert not model.accepts_output(output_format, call.format("Z\\u00fcrich"))
