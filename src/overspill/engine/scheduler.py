"""Decides which requests run, and which of their tokens each step computes.

It uses only the requests' lengths, priorities and states, and counts time in steps, so it is deterministic.
"""

import itertools
import math
from bisect import insort
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from overspill.backends.interface import ChunkPhase
from overspill.backends.specs.kv_cache import BLOCK_TOKENS
from overspill.engine.request import BaseRequest, RequestStatus
from overspill.engine.scheduler_output import ScheduledChunk, SchedulerOutput
from overspill.sizes import ceil_div

INTERACTIVE_PREFILL_TOKENS = 128  # The prefill limit of a step that a streaming or higher-priority decode shares.
MAX_WAIT_STEPS = 256  # The number of steps without service after which a request gets a priority boost.
BOOST_TOKENS = 32  # The length of a priority boost, in decode tokens.
_PREFILL_TOKENS_PER_BOOST_TOKEN = 32


class AdmissionResult(NamedTuple):
    preempted: list[BaseRequest]
    started: list[BaseRequest]


class Scheduler:
    """Tracks every unfinished request, in a waiting queue or a running list.

    Both are ordered by priority (lower values first) and then by arrival. A running request reserves KV memory for
    its whole current length. To prevent starvation, a request that has waited for `MAX_WAIT_STEPS` gets a priority
    boost: it precedes all others for `BOOST_TOKENS` tokens.
    """

    def __init__(self, compute_reserved_bytes: Callable[[Iterable[int]], int], max_running: int) -> None:
        """`compute_reserved_bytes` returns the KV bytes that sequences of the given lengths reserve together."""
        self._compute_reserved_bytes = compute_reserved_bytes
        self._max_running = max_running
        self._request_ids = itertools.count()
        self._requests: dict[int, BaseRequest] = {}  # By request id, in arrival order.
        self._waiting: list[BaseRequest] = []  # WAITING and PREEMPTED.
        self._running: list[BaseRequest] = []  # LOADING_KV, RECEIVING_KV and RUNNING.
        self._preempted: dict[int, BaseRequest] = {}  # An index into `_waiting`, which may be long.
        self._request_count_by_priority: Counter[int] = Counter()
        self._unserved_steps_by_priority: dict[int, int] = {}
        self._blocked_request: BaseRequest | None = None  # The next waiting request, if it lacks only KV memory.
        self._blocked_steps = 0

    @property
    def request_count(self) -> int:
        return len(self._requests)

    @property
    def next_waiting_request(self) -> BaseRequest | None:
        return self._waiting[0] if self._waiting else None

    @property
    def running_lengths(self) -> list[int]:
        """The number of tokens for which each running request reserves KV memory."""
        return [_get_kv_length(request) for request in self._running]

    def get_request(self, request_id: int) -> BaseRequest:
        return self._requests[request_id]

    def get_requests(self) -> list[BaseRequest]:
        """Return all unfinished requests in arrival order."""
        return list(self._requests.values())

    def get_running_requests(self) -> list[BaseRequest]:
        """Return the running list in priority order, including the requests whose KV is still loading."""
        return list(self._running)

    def get_loading_requests(self) -> list[BaseRequest]:
        """Return the requests of the running list that are loading or receiving KV."""
        return [request for request in self._running if request.status is not RequestStatus.RUNNING]

    def get_started_requests(self) -> list[BaseRequest]:
        """Return the running and the preempted requests."""
        return [*self._running, *self._preempted.values()]

    def add_request(self, request: BaseRequest) -> None:
        """Assign the request's id, and put it in the waiting queue."""
        request.request_id = next(self._request_ids)
        request.status = RequestStatus.WAITING
        self._requests[request.request_id] = request
        self._request_count_by_priority[request.priority] += 1
        insort(self._waiting, request, key=_get_sort_key)

    def remove_request(self, request: BaseRequest) -> None:
        del self._requests[request.request_id]
        self._preempted.pop(request.request_id, None)
        if request in self._running:
            self._running.remove(request)
        else:
            self._waiting.remove(request)
        self._request_count_by_priority[request.priority] -= 1
        if not self._request_count_by_priority[request.priority]:
            del self._request_count_by_priority[request.priority]
        if request is self._blocked_request:
            self._blocked_request = None

    def preempt_request(self, request: BaseRequest) -> None:
        """Move a running request back to the waiting queue."""
        self._move_to_waiting(request)
        self._mark_preempted(request)

    def admit_requests(
        self, kv_capacity_bytes: int, reserve_memory: Callable[[BaseRequest], bool] = lambda request: True
    ) -> AdmissionResult:
        """Preempt and start requests, so that the running list has the first requests that fit `kv_capacity_bytes`.

        A request preempts another of equal priority only during a priority boost. `reserve_memory` is called before
        a request first starts, and the request keeps waiting while it returns False.
        """
        previously_running = list(self._running)
        while self._compute_reserved_bytes(self.running_lengths) > kv_capacity_bytes:
            self._move_to_waiting(self._running[-1])
        while self._try_start_next_request(kv_capacity_bytes, reserve_memory):
            pass

        preempted = [request for request in previously_running if request not in self._running]
        started = [request for request in self._running if request not in previously_running]
        for request in preempted:
            self._mark_preempted(request)
        for request in started:
            request.status = RequestStatus.LOADING_KV
            self._preempted.pop(request.request_id, None)
        return AdmissionResult(preempted, started)

    def should_wait_for_load(self, request: BaseRequest) -> bool:
        """Return whether nothing of equal or higher priority could run while the KV of `request` loads."""
        priority = _get_effective_priority(request)
        return not any(_has_work(other) and _get_effective_priority(other) <= priority for other in self._running)

    def schedule_step(self, token_budget: int) -> SchedulerOutput:
        """Select up to `token_budget` tokens: one for each decoding request, and the rest for chunked prefill."""
        decodes: list[BaseRequest] = []
        prefills: list[BaseRequest] = []
        for request in filter(_has_work, self._running):
            if request.phase is ChunkPhase.DECODE:
                decodes.append(request)
            else:
                prefills.append(request)

        prefill_budget = token_budget
        if prefills:
            # Only the highest-priority prompts take part.
            top_priority = _get_effective_priority(prefills[0])
            prefills = [request for request in prefills if _get_effective_priority(request) == top_priority]
            decodes = _select_decodes_beside_prefill(decodes, prefills[0], token_budget)
            if _should_limit_prefill(decodes, prefills[0]):
                prefill_budget = INTERACTIVE_PREFILL_TOKENS

        chunks = [_make_chunk(request, 1, ChunkPhase.DECODE) for request in decodes[:token_budget]]
        prefill_budget = min(prefill_budget, token_budget - len(chunks))
        for request in prefills:
            token_count = min(request.uncomputed_token_count, prefill_budget)
            if token_count:
                chunks.append(_make_chunk(request, token_count, ChunkPhase.PREFILL))
                prefill_budget -= token_count
        self._prevent_starvation(chunks)
        return SchedulerOutput(chunks)

    def update_progress(self, request: BaseRequest, computed_token_count: int) -> None:
        """Record that the first `computed_token_count` tokens of `request` have KV, after a load or a step."""
        # Recomputing tokens after a preemption does not consume a priority boost.
        new_token_count = computed_token_count - request.max_computed_token_count
        if request.boost_tokens and new_token_count > 0:
            used_boost_tokens = ceil_div(new_token_count, _PREFILL_TOKENS_PER_BOOST_TOKEN)
            request.boost_tokens = max(request.boost_tokens - used_boost_tokens, 0)
            self._running.sort(key=_get_sort_key)
        request.status = RequestStatus.RUNNING
        request.computed_token_count = computed_token_count
        request.max_computed_token_count = max(request.max_computed_token_count, computed_token_count)

    def _move_to_waiting(self, request: BaseRequest) -> None:
        self._running.remove(request)
        insort(self._waiting, request, key=_get_sort_key)

    def _mark_preempted(self, request: BaseRequest) -> None:
        request.status = RequestStatus.PREEMPTED
        self._preempted[request.request_id] = request

    def _try_start_next_request(self, kv_capacity_bytes: int, reserve_memory: Callable[[BaseRequest], bool]) -> bool:
        """Move one waiting request to the running list, displacing lower priorities. Return whether one moved."""
        candidate = self.next_waiting_request
        if candidate is None:
            return False
        kept_count = self._count_kept_requests(candidate, kv_capacity_bytes)
        if kept_count is None:
            return False
        if not candidate.has_reserved_memory and not reserve_memory(candidate):
            # Preempted requests hold request memory that is freed only when they finish, so resume one of them.
            candidate = next((request for request in self._waiting if request.has_reserved_memory), None)
            if candidate is None:
                return False
            kept_count = self._count_kept_requests(candidate, kv_capacity_bytes)
            if kept_count is None:
                return False

        candidate.has_reserved_memory = True
        self._waiting.remove(candidate)
        for request in self._running[kept_count:]:
            self._move_to_waiting(request)
        insort(self._running, candidate, key=_get_sort_key)
        return True

    def _count_kept_requests(self, candidate: BaseRequest, kv_capacity_bytes: int) -> int | None:
        """Return how many running requests can stay if `candidate` starts, or None if it cannot start."""
        kept_count = len(self._running)
        while not self._can_run_together(self._running[:kept_count], candidate, kv_capacity_bytes):
            kept_count -= 1
            if kept_count < 0:
                return None
            if _get_effective_priority(self._running[kept_count]) <= _get_effective_priority(candidate):
                return None
        return kept_count

    def _can_run_together(self, running: list[BaseRequest], candidate: BaseRequest, kv_capacity_bytes: int) -> bool:
        if len(running) >= self._max_running:
            return False
        # Leave one block for each running request to grow into, or `candidate` would be preempted at once. The
        # current lengths must fit too: a sequence that outgrows the capacity is offloaded, and then reserves less.
        for growth_tokens in (0, BLOCK_TOKENS):
            lengths = [_get_kv_length(request) + growth_tokens for request in running]
            if self._compute_reserved_bytes([*lengths, _get_kv_length(candidate)]) > kv_capacity_bytes:
                return False
        return True

    def _prevent_starvation(self, chunks: Sequence[ScheduledChunk]) -> None:
        """Count the steps that the unserved requests have waited, and boost one of them if it has waited too long."""
        if not chunks or any(request.boost_tokens for request in self._running + self._waiting[:1]):
            return
        served_priorities = {chunk.request.priority for chunk in chunks}
        unserved_steps = {
            priority: self._unserved_steps_by_priority.get(priority, 0) + 1
            for priority in self._request_count_by_priority.keys() - served_priorities
        }
        self._unserved_steps_by_priority = unserved_steps
        self._count_blocked_step(max(served_priorities))

        starved_priority = max(unserved_steps, key=lambda priority: (unserved_steps[priority], -priority), default=0)
        if unserved_steps.get(starved_priority, 0) >= MAX_WAIT_STEPS and starved_priority > min(served_priorities):
            # Delay the boosts of the other priorities, so that boosts never run back to back.
            self._unserved_steps_by_priority = {
                priority: steps - MAX_WAIT_STEPS // 2
                for priority, steps in unserved_steps.items()
                if priority != starved_priority
            }
            oldest = next(request for request in self._requests.values() if request.priority == starved_priority)
            self._start_boost(oldest)
        elif self._blocked_request and self._blocked_steps >= MAX_WAIT_STEPS:
            self._blocked_steps = 0
            self._start_boost(self._blocked_request)

    def _count_blocked_step(self, max_served_priority: int) -> None:
        """Count the steps for which the next waiting request has lacked only KV memory.

        Without a boost, long replies would keep a long prompt of the same priority waiting until they end.
        """
        blocked = self.next_waiting_request
        if blocked and (len(self._running) >= self._max_running or blocked.priority > max_served_priority):
            blocked = None
        self._blocked_steps = self._blocked_steps + 1 if blocked is self._blocked_request else 0
        self._blocked_request = blocked

    def _start_boost(self, request: BaseRequest) -> None:
        request.boost_tokens = BOOST_TOKENS
        self._running.sort(key=_get_sort_key)
        self._waiting.sort(key=_get_sort_key)


def _get_effective_priority(request: BaseRequest) -> float:
    return -math.inf if request.boost_tokens else request.priority


def _get_sort_key(request: BaseRequest) -> tuple[float, int]:
    return _get_effective_priority(request), request.request_id


def _get_kv_length(request: BaseRequest) -> int:
    length = len(request.token_ids)
    return min(length, request.kv_length_cap or length)


def _has_work(request: BaseRequest) -> bool:
    return request.status is RequestStatus.RUNNING and request.uncomputed_token_count > 0


def _make_chunk(request: BaseRequest, token_count: int, phase: ChunkPhase) -> ScheduledChunk:
    start = request.computed_token_count
    return ScheduledChunk(request, range(start, start + token_count), phase)


def _select_decodes_beside_prefill(
    decodes: list[BaseRequest], first_prefill: BaseRequest, token_budget: int
) -> list[BaseRequest]:
    """Return the decoding requests that may share a step with `first_prefill`.

    Lower-priority decodes never slow down a short prompt, and take at most half of the step beside a long one.
    """
    prefill_priority = _get_effective_priority(first_prefill)
    selected = [request for request in decodes if _get_effective_priority(request) <= prefill_priority]
    if first_prefill.uncomputed_token_count > INTERACTIVE_PREFILL_TOKENS:
        lower_priority = [request for request in decodes if _get_effective_priority(request) > prefill_priority]
        selected += lower_priority[: token_budget // 2]
    return selected


def _should_limit_prefill(decodes: list[BaseRequest], first_prefill: BaseRequest) -> bool:
    """Return whether a full prefill chunk would delay a higher-priority request, or a stream of equal priority."""
    if first_prefill.boost_tokens:
        return True
    for request in decodes:
        priority = _get_effective_priority(request)
        if priority < first_prefill.priority or (priority == first_prefill.priority and request.is_streaming):
            return True
    return False
