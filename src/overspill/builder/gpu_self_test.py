"""Checks a GPU by running a reduced model on it and on the CPU, and comparing the logits."""

from contextlib import ExitStack
from enum import Enum
from typing import override

import numpy as np

from overspill.backends.expert_lease import CPU_SHARE_DENOMINATOR
from overspill.backends.interface import GreedyToken
from overspill.budget.reserve import CUDA_LIBRARY_BYTES
from overspill.builder.engine_builder import CpuEngineBuilder, EngineBuilder, GpuEngineBuilder
from overspill.config.load import LoadOptions
from overspill.engine.outputs import FinishReason
from overspill.engine.request import BaseRequest
from overspill.engine.sampler import Logits, compute_logsumexp
from overspill.errors import DeviceError
from overspill.expert_cache.manager import ExpertCache
from overspill.kv_cache.prefix.storage_config import create_temporary_storage

_VOCAB_SIZE = 256
_CONTEXT_LENGTH = 128
_PROMPT_TOKENS = 70  # Spans two KV blocks.
_STEPS_PER_PHASE = 5  # Enough to capture and replay a CUDA graph.
_MAX_LOGPROB_ERROR = 0.5
_MAX_RELATIVE_ERROR = 0.05  # Relative to a row's L2 norm. The CPU differs since it quantizes activations to 8 bits.


class _Phase(Enum):
    """The phases of decode, in order. Each keeps the changes of the earlier ones."""

    RESIDENT = "with every expert on the GPU"
    ADMISSION = "with experts in RAM"
    CPU_SHARE = "with experts on the CPU"
    DISK = "with experts on disk"
    GREEDY = "in greedy sampling"


_DECODE_STEPS = len(_Phase) * _STEPS_PER_PHASE


def run_gpu_self_test(builder: GpuEngineBuilder) -> None:
    """Raise `DeviceError` unless the GPU's logits match the CPU's in prefill and in every phase of decode."""
    model = builder.model.build_reduced_model(_VOCAB_SIZE)
    host_budget_bytes = builder.host_budget_bytes
    options = LoadOptions(
        memory=host_budget_bytes,
        reserve=builder.options.reserve,
        threads=builder.options.threads,
        cache_dir=builder.options.cache_dir,
        context=min(_CONTEXT_LENGTH, model.max_position_embeddings),
        prefill_chunk=_CONTEXT_LENGTH,
        max_running=1,
        disk=0,
        speculative="off",
    )
    cpu_builder = CpuEngineBuilder(model, builder.weight_source, options, host_budget_bytes, CUDA_LIBRARY_BYTES)
    expected = np.concatenate(_run_request(cpu_builder).step_logits)
    try:
        gpu_builder = GpuEngineBuilder(
            model, builder.weight_source, options, host_budget_bytes, builder.device, builder.gpu_budget_bytes
        )
        request = _run_request(gpu_builder)
    except Exception as error:
        raise DeviceError(f"the GPU failed its self-test: {error!s:.200}") from error

    actual = np.concatenate(request.step_logits)
    expected, greedy_logits = np.split(expected, [len(actual)])
    row_errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)  # [tokens]
    logit_phases = [phase.value for phase in _Phase if phase is not _Phase.GREEDY]
    phase_starts = len(row_errors) - _STEPS_PER_PHASE * np.arange(len(logit_phases), 0, -1)
    # Use medians: near a tie the routers may select different experts, and that token's error is then large.
    for description, errors in zip(["in prefill", *logit_phases], np.split(row_errors, phase_starts), strict=True):
        if not (error_fraction := np.median(errors)) <= _MAX_RELATIVE_ERROR:
            raise DeviceError(
                f"the GPU failed its self-test: its logits differ from the CPU's by {error_fraction:.0%} {description}"
            )
    logprob_errors = list(map(_compute_logprob_error, request.greedy_tokens, greedy_logits))
    if not np.median(logprob_errors) <= _MAX_LOGPROB_ERROR:
        raise DeviceError(f"the GPU failed its self-test: its tokens differ from the CPU's {_Phase.GREEDY.value}")


def _compute_logprob_error(token: GreedyToken, expected_logits: Logits) -> float:
    """Return the distance of `token.logprob` from the expected maximum, plus that of the token's expected value."""
    if token.token_id not in range(len(expected_logits)):
        return np.inf
    logprobs = expected_logits - compute_logsumexp(expected_logits)
    return float(abs(token.logprob - logprobs.max()) + logprobs.max() - logprobs[token.token_id])


class _SelfTestRequest(BaseRequest):
    """Collects the output at every position of a fixed sequence. Decode is teacher-forced, so nothing is sampled."""

    def __init__(self, builder: EngineBuilder, expert_cache: ExpertCache) -> None:
        model = builder.model
        token_count = min(_PROMPT_TOKENS + _DECODE_STEPS, model.max_position_embeddings - 1)
        self._sequence = np.random.default_rng(0).integers(model.vocab_size, size=token_count).tolist()
        prompt = self._sequence[:-_DECODE_STEPS]
        super().__init__(prompt, len(prompt))
        self._builder = builder
        self._expert_cache = expert_cache
        self._phases_by_position = dict(zip(range(len(prompt), token_count, _STEPS_PER_PHASE), _Phase, strict=True))
        self.step_logits: list[Logits] = []
        self.greedy_tokens: list[GreedyToken] = []

    @override
    def process_logits(self, logits: Logits, end_position: int, context_length: int) -> FinishReason | None:
        self.step_logits.append(logits.copy())
        return self._advance_to(end_position)

    @override
    def process_greedy_token(self, token: GreedyToken, end_position: int, context_length: int) -> FinishReason | None:
        self.greedy_tokens.append(token)
        return self._advance_to(end_position)

    def _advance_to(self, position: int) -> FinishReason | None:
        if position == len(self._sequence):
            return "length"
        if position in self._phases_by_position and isinstance(self._builder, GpuEngineBuilder):
            self._begin_phase(self._builder, self._phases_by_position[position])
        if position == len(self.token_ids):
            self.token_ids.append(self._sequence[position])
            self.logit_count = 1
        return None

    def _begin_phase(self, builder: GpuEngineBuilder, phase: _Phase) -> None:
        cache = self._expert_cache
        match phase:
            case _Phase.ADMISSION:
                builder.cuda.set_cpu_share(0)
                cache.set_limits(compute_bytes=cache.compute_allocated_bytes // 4)
                cache.evict_until_fits()
            case _Phase.CPU_SHARE:
                builder.cuda.set_cpu_share(CPU_SHARE_DENOMINATOR // 2)
            case _Phase.DISK:
                cache.set_limits(host_bytes=max(cache.host_allocated_bytes // 2, builder.expert_memory.one_slab_bytes))
                cache.evict_host_until_fits()
            case _Phase.GREEDY:
                self.is_greedy = True


def _run_request(builder: EngineBuilder) -> _SelfTestRequest:
    """Run a `_SelfTestRequest` to its end, on a temporary engine."""
    builder.compile_kernels(_discard_message)
    with ExitStack() as cleanup:
        components = builder.start_engine(create_temporary_storage(builder.cache_dir, 0), _discard_message, cleanup)
        request = _SelfTestRequest(builder, components.expert_cache)
        components.engine.submit_requests([request])
        request.wait_for_result()
    return request


def _discard_message(message: str) -> None:
    pass
