"""Pauses the requests that lack request memory for a step, and breaks the deadlock if all of them do."""

import math
import time

from overspill.engine.request import BaseRequest, RequestStatus
from overspill.engine.scheduler import Scheduler

MEMORY_TIMEOUT_S = 10.0  # The time without progress for lack of request memory, after which one request fails.
_SHRINK_DELAY_S = 0.05  # Gives the memory controller a chance to grow the pool before any request shrinks.


class MemoryStallTracker:
    """Reserves each step's request memory. A request whose reservation fails is stalled, and skips the step."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.stalled_requests: list[BaseRequest] = []  # In the current step.
        self._scheduler = scheduler
        self._deadlock_start_time = math.inf

    def begin_step(self) -> None:
        self.stalled_requests = []

    def try_reserve(self, request: BaseRequest) -> bool:
        """Reserve the request memory for the next step of `request`, and return whether there was enough."""
        is_reserved = request.reserve_step_memory()
        if not is_reserved:
            self.stalled_requests.append(request)
        return is_reserved

    def resolve_deadlock(self, *, has_run_step: bool) -> BaseRequest | None:
        """Call after each step. Return the request that must fail so that the others can continue, if there is one.

        It first shrinks the newest request that can rebuild its state later. A request fails only if none can shrink
        and the deadlock has lasted for `MEMORY_TIMEOUT_S`.
        """
        stalled = [request for request in self.stalled_requests if not request.has_ended()]
        if has_run_step or not stalled or self._scheduler.get_loading_requests():
            self._deadlock_start_time = math.inf
            return None
        now = time.monotonic()
        self._deadlock_start_time = min(self._deadlock_start_time, now)
        deadlock_s = now - self._deadlock_start_time
        if deadlock_s >= _SHRINK_DELAY_S and self._shrink_newest_request():
            return None
        if deadlock_s < MEMORY_TIMEOUT_S:
            return None
        # A request that has started frees more memory than one that has not.
        started = [request for request in stalled if request.status is not RequestStatus.WAITING]
        return max(started or stalled, key=_get_request_id)

    def _shrink_newest_request(self) -> bool:
        """Return whether any memory was freed. The first running request is exempt, so that it can finish."""
        exempt = self._scheduler.get_running_requests()[:1]
        candidates = [request for request in self._scheduler.get_started_requests() if request not in exempt]
        candidates.sort(key=_get_request_id, reverse=True)
        return any(request.shrink_memory() for request in candidates)


def _get_request_id(request: BaseRequest) -> int:
    return request.request_id
