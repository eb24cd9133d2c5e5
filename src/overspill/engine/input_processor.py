"""Validates and tokenizes a caller's input and builds its requests, on the caller's thread.

Invalid input is rejected here, so it never reaches the engine thread.
"""

import sys
from array import array
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from overspill.budget.plan import MemoryPlan
from overspill.budget.request_memory import Allocation, MemoryAccount
from overspill.chat.grammar_compiler import CheckedGrammar, GrammarCompiler
from overspill.chat.grammar_probe import MAX_PROBE_BYTES
from overspill.chat.output_format import OutputFormat
from overspill.chat.output_parser import OutputParser
from overspill.checkpoint import Checkpoint
from overspill.config.sampling import ChatParams, SamplingParams
from overspill.engine.generation_config import (
    apply_defaults,
    read_eos_token_ids,
    read_model_defaults,
    resolve_generation_config,
)
from overspill.engine.model_info import describe_model
from overspill.engine.prompt_encoder import PromptEncoder, PromptOptions
from overspill.engine.request_sizes import RequestSizes, measure_json
from overspill.engine.sampler import Sampler
from overspill.engine.sampling_request import DecodingState, RequestSpec, SamplingRequest
from overspill.tokenizer import IncrementalDetokenizer, Tokenizer


class _CachedGrammar(NamedTuple):
    output_format: OutputFormat
    grammar: CheckedGrammar
    allocation: Allocation


@dataclass
class CallOptions(PromptOptions):
    """The validated options of one call, which all its prompts share."""

    returns_top_logprobs: bool
    cached_grammar: _CachedGrammar | None = None  # The most recent one, which the next prompt usually needs too.

    def release(self) -> None:
        self.allocation.release()
        if self.cached_grammar:
            self.cached_grammar.allocation.release()


class InputProcessor:
    """Builds the `SamplingRequest`s for one model, and reserves request memory before each stage. It is thread-safe."""

    def __init__(
        self, checkpoint: Checkpoint, vocab_size: int, chat_template: str | None, *, requires_snapshots: bool
    ) -> None:
        """`chat_template` is Jinja source that replaces the checkpoint's."""
        self.tokenizer = Tokenizer.from_checkpoint(checkpoint)
        if chat_template:
            self.tokenizer.chat_template = chat_template
        self.prompt_encoder = PromptEncoder(self.tokenizer, vocab_size, requires_snapshots=requires_snapshots)
        self.model_info = describe_model(checkpoint, self.prompt_encoder.chat_renderer, vocab_size)
        self._default_sampling = read_model_defaults(resolve_generation_config(checkpoint))
        self._eos_token_ids = self.tokenizer.eos_token_ids.union(read_eos_token_ids(checkpoint))
        self._grammar_compiler = GrammarCompiler(self.tokenizer, vocab_size, self._eos_token_ids)

    def parse_options(
        self, options: Mapping[str, Any], account: MemoryAccount, *, is_chat: bool, returns_top_logprobs: bool
    ) -> CallOptions:
        """Validate a call's sampling `options`, and fill in the model's defaults."""
        json_size = measure_json(options)
        allocation = account.allocate(json_size.copy_bytes, "its options and tools")
        sampling = apply_defaults(options, self._default_sampling, ChatParams if is_chat else SamplingParams)
        for token_id in sampling.logit_bias or ():
            self.prompt_encoder.validate_token_id(token_id, "logit_bias")
        for token_id in sampling.stop_token_ids or ():
            self.prompt_encoder.validate_token_id(token_id, "stop_token_ids")
        return CallOptions(sampling, json_size, allocation, returns_top_logprobs)

    def prepare_requests(
        self, prompts: Sequence[Any], options: CallOptions, plan: MemoryPlan, *, reply_count: int, max_running: int
    ) -> list[SamplingRequest]:
        """Return `reply_count` requests for each prompt, all in memory at once. An error releases `options`."""
        account = options.allocation.account
        requests: list[SamplingRequest] = []
        try:
            for prompt in prompts:
                token_ids, spec = self.encode_prompt(prompt, options, plan)
                worst_case_bytes = spec.sizes.estimate_worst_case_bytes(reply_count * len(prompts), max_running)
                account.worst_case_bytes = max(account.worst_case_bytes, worst_case_bytes)
                requests += self.build_requests(token_ids, spec, account, reply_count)
        except BaseException:
            options.release()
            requests.clear()  # The exception's traceback would keep them and their allocations alive.
            raise
        return requests

    def encode_prompt(self, prompt: Any, options: CallOptions, plan: MemoryPlan) -> tuple["array[int]", RequestSpec]:
        """Validate `prompt`, and return its token ids and the specification of its requests."""
        token_ids, output_format = self.prompt_encoder.encode_within_context(prompt, options, plan)
        grammar = None
        allocations = [options.allocation]
        if output_format.is_constrained:
            if not options.cached_grammar or options.cached_grammar.output_format != output_format:
                options.cached_grammar = self._check_grammar(output_format, options)
            # The cached format is equal. Sharing it keeps each prompt from holding a copy of the schema.
            output_format, grammar, grammar_allocation = options.cached_grammar
            allocations.append(grammar_allocation)

        sampling = options.sampling
        remaining_context = plan.context_length - len(token_ids)
        scored_token_count = min(sampling.scored_tokens, len(token_ids) - 1)
        sizes = RequestSizes.estimate(
            prompt_tokens=len(token_ids),
            scored_tokens=scored_token_count,
            max_reply_tokens=min(sampling.max_tokens or remaining_context, remaining_context),
            top_logprob_count=sampling.top_logprobs,
            returns_top_logprobs=options.returns_top_logprobs,
            matcher_bytes=grammar.matcher_bytes if grammar else 0,
        )
        spec = RequestSpec(
            sampling=sampling,
            end_token_ids=self._get_end_token_ids(sampling),
            scored_token_count=scored_token_count,
            snapshot_positions=self.prompt_encoder.find_snapshot_positions(token_ids, options),
            build_decoding_state=partial(self._build_decoding_state, sampling, output_format, grammar),
            has_grammar=grammar is not None,
            sizes=sizes,
            returns_top_logprobs=options.returns_top_logprobs,
            allocations=allocations,
        )
        return token_ids, spec

    def build_requests(
        self, token_ids: Sequence[int], spec: RequestSpec, account: MemoryAccount, reply_count: int
    ) -> list[SamplingRequest]:
        """Return `reply_count` requests for one prompt, with consecutive seeds. Submit only the first.

        The others are its child requests, which the engine queues after its prefill so that they reuse its KV.
        """
        requests = [SamplingRequest(token_ids, spec, reply_index, account) for reply_index in range(reply_count)]
        requests[0].child_requests = requests[1:]
        return requests

    def _get_end_token_ids(self, sampling: SamplingParams) -> frozenset[int]:
        eos_token_ids = frozenset[int]() if sampling.ignore_eos else self._eos_token_ids
        return eos_token_ids.union(sampling.stop_token_ids) if sampling.stop_token_ids else eos_token_ids

    def _build_decoding_state(
        self,
        sampling: SamplingParams,
        output_format: OutputFormat,
        grammar: CheckedGrammar | None,
        prompt_token_ids: Sequence[int],
        reply_index: int,
    ) -> DecodingState:
        """Called on the engine thread for a request's first token, so that waiting requests hold no matcher."""
        matcher = self._grammar_compiler.create_matcher(grammar) if grammar else None
        parser = OutputParser(output_format)
        is_continuation = not isinstance(sampling, ChatParams) or output_format.is_continuation
        detokenizer = IncrementalDetokenizer(
            self.tokenizer, sampling.stop, is_continuation=is_continuation, parser=parser
        )
        sampler = Sampler(sampling, prompt_token_ids, matcher, reply_index, self._get_end_token_ids(sampling))
        return DecodingState(sampler, matcher, detokenizer, parser)

    def _check_grammar(self, output_format: OutputFormat, options: CallOptions) -> _CachedGrammar:
        account = options.allocation.account
        source_bytes = 2 * options.json_size.copy_bytes  # The grammar's text, and its copies while it is built.
        account.worst_case_bytes += MAX_PROBE_BYTES
        try:
            with closing(account.allocate(source_bytes, "compiling its JSON schema")) as workspace:
                grammar = self._grammar_compiler.check_grammar(
                    output_format, lambda probe_bytes: workspace.resize(source_bytes + probe_bytes)
                )
        finally:
            account.worst_case_bytes -= MAX_PROBE_BYTES
        allocation = account.allocate(sys.getsizeof(grammar.text), "its grammar")
        return _CachedGrammar(output_format, grammar, allocation)
