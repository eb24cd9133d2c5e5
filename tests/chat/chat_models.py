"""Published chat templates on a byte vocabulary, with helpers that run scripted outputs through grammar and parser."""

import json
import re
from collections import defaultdict
from itertools import takewhile
from typing import NamedTuple

import pytest

from overspill.chat.grammar_compiler import GrammarCompiler
from overspill.chat.output_format import OutputFormat
from overspill.chat.output_parser import OutputParser
from overspill.chat.renderer import ChatRenderer
from overspill.chat.tools import resolve_tool_choice, validate_tools
from overspill.tokenizer import IncrementalDetokenizer, Tokenizer
from overspill.tokenizer.special_tokens import VISIBLE_CONTROL_TOKENS
from tests.support.vocabularies import BYTE_TOKENS, CONTROL, NO_TOKEN_LIMIT, NORMAL, detokenize, make_gguf_metadata

# The names of cases in `TOKENIZER_CASES`.
GRANITE_3_1 = "granite"
SMOLLM2 = "smollm"
# The names of templates in llama.cpp's models/templates.
QWEN3 = "Qwen-Qwen3-0.6B"
QWEN3_5 = "Qwen3.5-4B"
QWEN3_CODER = "Qwen3-Coder"
GLM = "GLM-4.7-Flash"
GEMMA4 = "google-gemma-4-31B-it"
GPT_OSS = "openai-gpt-oss-120b"
LLAMA3 = "meta-llama-Llama-3.1-8B-Instruct"
GRANITE = "ibm-granite-granite-3.3-2B-Instruct"
INKLING = "thinkingmachines-Inkling-2-Small"
DEEPSEEK_V32 = "deepseek-ai-DeepSeek-V3.2"
DEEPSEEK_V4 = "deepseek-ai-DeepSeek-V4"
MINISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"
MISTRAL_NEMO = "mistralai-Mistral-Nemo-Instruct-2407"
MISTRAL_SMALL = "Mistral-Small-3.2-24B-Instruct-2506"
REASONING_TEMPLATES = [QWEN3, QWEN3_5, GLM, GEMMA4, GPT_OSS, INKLING, DEEPSEEK_V32, DEEPSEEK_V4]
ALL_TEMPLATES = [
    *REASONING_TEMPLATES,
    QWEN3_CODER,
    "deepseek-ai-DeepSeek-V3.1",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    LLAMA3,
    MINISTRAL,
    MISTRAL_NEMO,
    GRANITE,
    "google-gemma-2-2b-it",  # It has no system role and no tools, and requires alternating roles.
]

POINT_SCHEMA = {
    "type": "object",
    "properties": {"x": {"type": "integer"}},
    "required": ["x"],
    "additionalProperties": False,
}
PARAMETERS = {
    "type": "object",
    "properties": {
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "text": {"type": "string"},
        "count": {"type": "integer", "minimum": 0},
        "unit": {"type": "string", "enum": ["c", "é f"]},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
    },
    "required": ["text", "count"],
    "additionalProperties": False,
    "$defs": {"point": POINT_SCHEMA},
}
ARGUMENTS = {"text": ' 7 "}{\\\n😀', "count": 12, "points": [{"x": -1}], "note": "true", "unit": "é f"}
USER_MESSAGE = {"role": "user", "content": "QUESTION"}


class ParsedOutput(NamedTuple):
    reasoning: str
    content: str
    calls: list[tuple[str, str]]  # (tool name, arguments as JSON text, which may be truncated)

    def decode_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


class StreamedOutput(NamedTuple):
    texts_by_type: dict[str, str]  # The concatenated segments of each type.
    is_stopped: bool
    has_complete_tool_call: bool


class ChatModel:
    """Everything of a model but its weights. The vocabulary has the 256 bytes and the template's control tokens."""

    def __init__(self, name, template_source):
        self.name = name
        template_tokens = re.findall(r"<[|｜](?!DSML)[^<> ]+>|<[^<> ]+\|>|<end_of_turn>", template_source)
        visible_tokens = [token for token in VISIBLE_CONTROL_TOKENS if token in template_source]
        control_tokens = sorted({"</s>", "<s>", *template_tokens, *visible_tokens})
        tokens = BYTE_TOKENS + control_tokens
        metadata = make_gguf_metadata(
            template_source,
            model="gpt2",
            pre="gpt-2",
            tokens=tokens,
            token_type=[NORMAL] * len(BYTE_TOKENS) + [CONTROL] * len(control_tokens),
            merges=[],
            eos_token_id=tokens.index("</s>"),
            bos_token_id=tokens.index("<s>"),
        )
        self.tokenizer = Tokenizer.from_gguf(metadata)
        self.eos_token_id = min(self.tokenizer.eos_token_ids)
        self.renderer = ChatRenderer(self.tokenizer)
        self._compiler = GrammarCompiler(self.tokenizer, self.tokenizer.vocab_size, self.tokenizer.eos_token_ids)

    def encode_text(self, text):
        return self.tokenizer.encode(text, max_tokens=NO_TOKEN_LIMIT)

    def decode_tokens(self, token_ids):
        return detokenize(self.tokenizer, token_ids)

    def encode_chat(self, messages, tools=None):
        """Return the prompt for `messages`, with reasoning enabled. `tools` defaults to the sample tools."""
        tools = make_tools() if tools is None else tools
        variables = {"enable_thinking": True}
        return self.renderer.encode_chat(messages, max_tokens=NO_TOKEN_LIMIT, tools=tools, variables=variables)

    def render_prompt(self, messages, tools=None):
        """Return the text of `encode_chat`, including that of hidden control tokens."""
        tokenizer = self.tokenizer
        pieces = [
            tokenizer.get_added_token_text(token_id).encode() or tokenizer.get_token_bytes(token_id)
            for token_id in self.encode_chat(messages, tools)
        ]
        return b"".join(pieces).decode()

    def make_output_format(self, tool_choice="auto", *, tools=None, json_schema=None, prompt_ids=None):
        """`tools` defaults to the sample tools, and `prompt_ids` to the prompt for `USER_MESSAGE`."""
        choice = resolve_tool_choice(tools or make_tools(), tool_choice)
        delimiters, starts_in_reasoning = self.renderer.detect_reasoning(prompt_ids or self.encode_chat([USER_MESSAGE]))
        return OutputFormat(
            json_schema,
            reasoning_delimiters=delimiters,
            starts_in_reasoning=starts_in_reasoning,
            tool_call_format=self.renderer.tool_call_format,
            tools=choice.tools,
            requires_tool_call=choice.requires_call,
            allows_parallel_calls=choice.allows_parallel_calls,
        )

    def compile_matcher(self, output_format):
        return compile_matcher(self._compiler, output_format)

    def accepts_output(self, output_format, text, *, is_complete=True):
        """Return whether the grammar allows each token of `text` and, if `is_complete`, EOS after them."""
        token_ids = self.encode_text(text)
        if is_complete:
            token_ids.append(self.eos_token_id)
        return try_accept_tokens(self.compile_matcher(output_format), token_ids)

    def render_calls(self, *functions):
        """Return prompt ids, and an output with the (name, arguments) calls as the template writes them."""
        prompt_ids = self.encode_chat([USER_MESSAGE])
        chat_ids = self.encode_chat([USER_MESSAGE, *make_tool_exchange(*functions)])
        # A template may end its generation prompt with tokens that it omits from the history.
        shared_pairs = takewhile(lambda pair: pair[0] == pair[1], zip(prompt_ids, chat_ids, strict=False))
        prompt_length = len(list(shared_pairs))
        output_ids = takewhile(lambda token_id: token_id not in self.tokenizer.eos_token_ids, chat_ids[prompt_length:])
        return prompt_ids[:prompt_length], self.decode_tokens(output_ids)

    def render_call(self, name, arguments):
        """Return an output with one call, as the template writes it."""
        _, output = self.render_calls((name, arguments))
        return output

    def stream_output(self, output_format, text, stop=()):
        """Run the tokens of `text` through a detokenizer and a parser, as the engine does."""
        parser = OutputParser(output_format)
        detokenizer = IncrementalDetokenizer(self.tokenizer, stop, parser=parser)
        for token_id in self.encode_text(text):
            detokenizer.decode_token(token_id)
        detokenizer.finish()
        parser.finish()
        texts_by_type = defaultdict(str)
        for segment in parser.take_segments():
            texts_by_type[segment.type] += segment.text
        return StreamedOutput(texts_by_type, detokenizer.is_stopped, parser.has_complete_tool_call)


def parametrize_models(*template_names):
    """Run a test once for each template, with its `ChatModel` as the fixture `model`."""
    return pytest.mark.parametrize("model", template_names, indirect=True)


def make_tools(strict=False):
    """Return the sample tools. One name is a prefix of the other."""
    functions = [
        {"name": "get", "parameters": PARAMETERS, "strict": strict},
        {"name": "get_all", "description": "EVERY"},
    ]
    return validate_tools([{"type": "function", "function": function} for function in functions])


def make_single_tool(parameters, strict=False):
    """Return a list with one tool, named `get`."""
    return validate_tools([{"function": {"name": "get", "parameters": parameters, "strict": strict}}])


def make_tool_exchange(*functions):
    """Return an assistant message that calls each (name, arguments) of `functions`, followed by a result for each."""
    calls = []
    results = []
    for index, (name, arguments) in enumerate(functions):
        function = {"name": name, "arguments": json.dumps(arguments)}
        calls.append({"id": f"call_{index}", "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": f"call_{index}", "content": f"RESULT{index}"})
    return [{"role": "assistant", "content": None, "reasoning": "THOUGHT", "tool_calls": calls}, *results]


def compile_matcher(compiler, output_format):
    grammar = compiler.check_grammar(output_format, lambda size_bytes: None)
    return compiler.create_matcher(grammar)


def try_accept_tokens(matcher, token_ids):
    """Advance `matcher` up to the first token that it does not allow. Return whether it allowed them all."""
    for token_id in token_ids:
        if not matcher.is_token_allowed(token_id):
            return False
        matcher.accept_token(token_id)
    return True


def parse_pieces(output_format, pieces):
    parser = OutputParser(output_format)
    for piece in pieces:
        parser.feed_text(piece)
    parser.finish()
    texts = {"reasoning": "", "content": ""}
    calls = []
    for segment in parser.take_segments():
        if segment.type == "name":
            calls.append((segment.text, ""))
        elif segment.type == "arguments":
            name, arguments = calls[-1]
            calls[-1] = (name, arguments + segment.text)
        else:
            texts[segment.type] += segment.text
    return ParsedOutput(texts["reasoning"], texts["content"], calls)


def parse_output(output_format, text):
    """Parse `text`, and check that the result is the same in one piece as one character at a time."""
    parsed = parse_pieces(output_format, [text])
    assert parse_pieces(output_format, list(text)) == parsed, text
    return parsed
