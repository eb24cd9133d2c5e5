"""Validates the grammar for an `OutputFormat`, and creates matchers for it over one model's vocabulary."""

import contextlib
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Set
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from overspill.chat.grammar_builder import build_grammar
from overspill.chat.grammar_matcher import GrammarMatcher, LlguidanceMatcher, summarize_llguidance_error
from overspill.chat.grammar_probe import PARSER_LIMITS, ProbeResult, ReserveMemory, probe_grammars
from overspill.chat.output_format import OutputFormat
from overspill.chat.schema_rewriting import remove_patterns, rewrite_schema
from overspill.chat.unicode_escapes import UnicodeEscapeMatcher
from overspill.errors import InputError
from overspill.sizes import MIB
from overspill.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_MATCHER_BASE_BYTES = MIB  # Added to the measured size, for the free heap that the probe's matcher reused.
_PROBE_CACHE_SIZE = 256
_PREFILL_MISMATCH = "the final assistant message is not the start of a reply that matches the schema and tools"


class CheckedGrammar(NamedTuple):
    """A grammar that is known to compile."""

    text: str
    prefill: str  # Text that a new matcher consumes first.
    matcher_bytes: int  # The memory that one matcher needs before it accepts a token.
    has_unescaped_strings: bool


class _Relaxation(NamedTuple):
    """The parts of an `OutputFormat` that are enforced only in part, because they do not compile otherwise."""

    tool_names: tuple[str, ...] = ()
    removes_patterns: bool = False  # From `json_schema`.

    def build_grammar(self, output_format: OutputFormat) -> str:
        relaxed_tools = {name: output_format.tools[name]._replace(is_relaxed=True) for name in self.tool_names}
        json_schema = output_format.json_schema
        if self.removes_patterns and json_schema:
            json_schema = remove_patterns(rewrite_schema(json_schema, is_strict=False))
        tools = {**output_format.tools, **relaxed_tools}
        return build_grammar(replace(output_format, json_schema=json_schema, tools=tools))


class GrammarCompiler:
    """Makes `GrammarMatcher`s for one model. Threads may share it.

    llguidance sees each token as its decoded bytes, even a control token. So a grammar's markers match whether a model
    has them as one token or as several. llguidance is imported on first use, to keep it out of the base memory.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Set[int]) -> None:
        """`vocab_size` is the width of the model's logits, which may differ from the tokenizer's size."""
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = sorted(token_id for token_id in eos_token_ids if token_id < vocab_size)
        self._lock = threading.Lock()  # Guards the three fields below.
        self._ll_tokenizer: LLTokenizer | None = None
        self._byte_token_ids: dict[int, int] = {}  # Set together with `_ll_tokenizer`.
        self._probe_cache: OrderedDict[bytes, tuple[_Relaxation, ProbeResult]] = OrderedDict()  # LRU.

    def check_grammar(self, output_format: OutputFormat, reserve_memory: ReserveMemory) -> CheckedGrammar:
        """Validate and measure the grammar of `output_format` in a child process, or raise `InputError`."""
        self._get_ll_tokenizer()  # Built now, on the caller's thread, so that it never stalls the engine thread.
        relaxation, result = self._probe_with_cache(output_format, reserve_memory)
        _check_compile_error(result.error)
        grammar = relaxation.build_grammar(output_format)
        if not result.matches_prefill:
            raise InputError(_PREFILL_MISMATCH)
        matcher_bytes = _MATCHER_BASE_BYTES + result.size_bytes
        return CheckedGrammar(grammar, output_format.prefill, matcher_bytes, output_format.has_unescaped_strings)

    def create_matcher(self, grammar: CheckedGrammar) -> GrammarMatcher:
        """Return a matcher at the start of `grammar`. It compiles the grammar on first use."""
        return GrammarMatcher(partial(self._build_llguidance_matcher, grammar), self._eos_token_ids, self._vocab_size)

    def _build_llguidance_matcher(self, grammar: CheckedGrammar) -> LlguidanceMatcher:
        from llguidance import LLMatcher, LLParserLimits

        ll_tokenizer = self._get_ll_tokenizer()
        matcher = LLMatcher(ll_tokenizer, grammar.text, log_level=0, limits=LLParserLimits(**PARSER_LIMITS))
        _check_compile_error(matcher.get_error())
        prefill_ids = ll_tokenizer.tokenize_str(grammar.prefill) if grammar.prefill else []
        if prefill_ids and matcher.try_consume_tokens(prefill_ids) < len(prefill_ids):
            raise InputError(_PREFILL_MISMATCH)
        if grammar.has_unescaped_strings:  # A backslash is then literal text.
            return matcher
        return UnicodeEscapeMatcher(matcher, self._tokenizer.get_token_bytes, self._byte_token_ids)

    def _probe_with_cache(
        self, output_format: OutputFormat, reserve_memory: ReserveMemory
    ) -> tuple[_Relaxation, ProbeResult]:
        """An agent sends the same tools every turn, so only its first request starts a child process."""
        cache_key = hashlib.sha256(ascii(output_format).encode()).digest()
        with self._lock:
            entry = self._probe_cache.get(cache_key)
        if entry is None:
            entry = _probe_strictest_grammar(output_format, reserve_memory)
        with self._lock:
            self._probe_cache[cache_key] = entry
            self._probe_cache.move_to_end(cache_key)
            if len(self._probe_cache) > _PROBE_CACHE_SIZE:
                self._probe_cache.popitem(last=False)
        return entry

    def _get_ll_tokenizer(self) -> "LLTokenizer":
        """Return llguidance's index of the vocabulary, which the first call builds."""
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._ll_tokenizer is None:
                adapter = _TokenizerAdapter(self._tokenizer, self._vocab_size, self._eos_token_ids)
                # Slices only speed up full masks, which the sampler rarely computes.
                self._ll_tokenizer = LLTokenizer(TokenizerWrapper(adapter), slices=[])
                self._byte_token_ids = adapter.byte_token_ids
                adapter.tokens.clear()  # llguidance has copied them.
            return self._ll_tokenizer


class _TokenizerAdapter:
    """The interface that llguidance's `TokenizerWrapper` requires.

    llguidance never allows a token that starts with the byte 0xFF. EOS and hidden control tokens get that prefix.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self.tokens = []
        for token_id in range(vocab_size):
            token_bytes = b"" if token_id in eos_token_ids else tokenizer.get_token_bytes(token_id)
            self.tokens.append(token_bytes or b"\xff<%d>" % token_id)
        # llguidance requires an EOS token. It gets one outside the vocabulary, as `GrammarMatcher` handles EOS itself.
        self.tokens.append(b"\xff<end>")
        self.eos_token_id = vocab_size
        self.bos_token_id = None
        self.byte_token_ids = {token[0]: token_id for token_id, token in enumerate(self.tokens) if len(token) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """Tokenize text that the grammar forces, or a prefill. Fall back to one token per byte."""
        if token_ids := self._tokenizer.encode_bytes(data):
            return token_ids
        return [self.byte_token_ids[byte] for byte in data if byte in self.byte_token_ids]


def _probe_strictest_grammar(
    output_format: OutputFormat, reserve_memory: ReserveMemory
) -> tuple[_Relaxation, ProbeResult]:
    """Return the least relaxation that compiles, or else the greatest one with its error. Nothing strict is relaxed."""

    def probe_relaxation(relaxation: _Relaxation) -> tuple[_Relaxation, ProbeResult]:
        (result,) = probe_grammars([relaxation.build_grammar(output_format)], output_format.prefill, reserve_memory)
        return relaxation, result

    tool_names = tuple(name for name, tool in output_format.tools.items() if not tool.is_strict)
    can_remove_patterns = not output_format.is_schema_strict and "pattern" in ascii(output_format.json_schema)

    def iterate_lesser_relaxations() -> Iterator[_Relaxation]:
        if tool_names or can_remove_patterns:
            yield _Relaxation()
        if tool_names:
            with contextlib.suppress(InputError):
                yield _Relaxation(_find_failing_tools(output_format, tool_names, reserve_memory))
        if tool_names and can_remove_patterns:
            yield _Relaxation(tool_names)

    for lesser_relaxation in iterate_lesser_relaxations():
        with contextlib.suppress(InputError):
            relaxation, result = probe_relaxation(lesser_relaxation)
            if not result.error:
                return relaxation, result
    return probe_relaxation(_Relaxation(tool_names, can_remove_patterns))


def _find_failing_tools(
    output_format: OutputFormat, names: tuple[str, ...], reserve_memory: ReserveMemory
) -> tuple[str, ...]:
    """Return those of `names` whose grammar does not compile by itself."""
    grammars_by_name = {}
    for name in names:
        single_tool_format = replace(output_format, json_schema=None, tools={name: output_format.tools[name]})
        with contextlib.suppress(InputError):
            grammars_by_name[name] = build_grammar(single_tool_format)
    results = probe_grammars(list(grammars_by_name.values()), "", reserve_memory)
    compiled_names = {name for name, result in zip(grammars_by_name, results, strict=True) if not result.error}
    return tuple(name for name in names if name not in compiled_names)


def _check_compile_error(error: str) -> None:
    if error:
        raise InputError(f"the JSON schema cannot be used: {summarize_llguidance_error(error)}")
