"""Runs the prompts of one Python call through a sliding window, so that only the window and the replies take memory."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing, closing
from typing import Any

from overspill.budget.controller import MemoryController
from overspill.budget.request_memory import MemoryAccount
from overspill.engine import memory_stalls
from overspill.engine.core_thread import EngineThread
from overspill.engine.input_processor import CallOptions, InputProcessor
from overspill.engine.output_stream import watch_updates
from overspill.engine.outputs import Reply
from overspill.engine.request_sizes import estimate_reply_bytes
from overspill.engine.sampling_request import RequestSpec, SamplingRequest
from overspill.errors import BudgetError, OverloadedError

_COLLECT_INTERVAL_S = 0.5  # The longest wait for the oldest request before later, finished ones are collected.
_RETRY_INTERVAL_S = 0.05
_WINDOW_REQUESTS_PER_RUNNING_SLOT = 4
_MIN_WINDOW_REQUESTS = 64


def retry_while_overloaded[Result](action: Callable[[], Result], engine: EngineThread) -> Result:
    """Call `action` until it does not raise `OverloadedError`, which applies back-pressure to the caller.

    The timeout counts only while the engine is idle, since no request memory is then likely to be freed.
    """
    last_busy_time = time.monotonic()
    while True:
        try:
            return action()
        except OverloadedError:
            if not engine.is_idle:
                last_busy_time = time.monotonic()
            if engine.failure or time.monotonic() - last_busy_time >= memory_stalls.MEMORY_TIMEOUT_S:
                raise
        time.sleep(_RETRY_INTERVAL_S)


class PromptBatch:
    """The prompts of one `generate` or `chat` call. Call either `run` or `run_async`, once."""

    def __init__(
        self,
        engine: EngineThread,
        memory_controller: MemoryController,
        input_processor: InputProcessor,
        account: MemoryAccount,
        prompts: Sequence[Any],
        sampling: Mapping[str, Any],
        *,
        is_chat: bool,
    ) -> None:
        self._engine = engine
        self._memory_controller = memory_controller
        self._input_processor = input_processor
        self._account = account
        self._prompts = prompts
        self._sampling = sampling
        self._is_chat = is_chat
        self._window_size = max(_WINDOW_REQUESTS_PER_RUNNING_SLOT * memory_controller.max_running, _MIN_WINDOW_REQUESTS)
        self._options: CallOptions | None = None
        self._window: dict[int, SamplingRequest] = {}  # The uncollected requests, by prompt index.
        self._validated_count = 0
        self._next_prompt_index = 0
        self._replies: dict[int, Reply] = {}  # By prompt index.
        self._reply_allocation = account.allocate(0, "the replies of its batch")
        self._is_closed = False

    def run(self) -> list[Reply]:
        """Return the replies in the order of the prompts. Any error cancels the unfinished requests."""
        with closing(self):
            while oldest_request := self._advance_window():
                oldest_request.wait_for_end(_COLLECT_INTERVAL_S)
            return self._get_replies()

    async def run_async(self) -> list[Reply]:
        """Like `run`, but tokenizes on a worker thread, so that it never blocks the event loop."""
        with closing(self):
            while oldest_request := await asyncio.to_thread(self._advance_window):
                async with aclosing(watch_updates([oldest_request], _COLLECT_INTERVAL_S)) as updates:
                    async for has_timed_out in updates:
                        if has_timed_out or oldest_request.has_ended():
                            break
            return self._get_replies()

    def close(self) -> None:
        """Cancel the unfinished requests and free the batch's request memory. Any thread may call it."""
        self._is_closed = True
        for request in list(self._window.values()):
            request.release()
        self._reply_allocation.release()
        if self._options:
            self._options.release()

    def _advance_window(self) -> SamplingRequest | None:
        """Collect finished replies and submit more prompts. Return the oldest unfinished request, if there is one."""
        try:
            self._collect_replies()
            retry_while_overloaded(self._fill_window, self._engine)
        finally:
            if self._is_closed:  # A cancelled task closed the batch during this call, and missed the new requests.
                self.close()
        return next(iter(self._window.values()), None)

    def _get_replies(self) -> list[Reply]:
        return [self._replies[index] for index in range(len(self._prompts))]

    def _collect_replies(self) -> None:
        for index, request in list(self._window.items()):
            if request.has_ended():
                reply = request.get_reply()
                self._replies[index] = reply
                request.transfer_memory(self._reply_allocation, estimate_reply_bytes(reply))
                del self._window[index]

    def _fill_window(self) -> None:
        if not self._options:
            self._options = self._input_processor.parse_options(
                self._sampling, self._account, is_chat=self._is_chat, returns_top_logprobs=True
            )
        if len(self._prompts) > 1:
            self._validate_prompts(self._options)
        start_index = self._next_prompt_index
        try:
            while self._next_prompt_index < len(self._prompts) and len(self._window) < self._window_size:
                if self._is_closed:
                    return
                token_ids, spec = self._encode_prompt(self._next_prompt_index, self._options)
                (request,) = self._input_processor.build_requests(token_ids, spec, self._account, reply_count=1)
                self._window[self._next_prompt_index] = request
                self._next_prompt_index += 1
        except BudgetError:
            if not self._window:  # Otherwise the window's requests free memory as they finish.
                raise
        new_requests = [self._window[index] for index in range(start_index, self._next_prompt_index)]
        if new_requests:
            self._engine.submit_requests(new_requests)

    def _validate_prompts(self, options: CallOptions) -> None:
        """Reject an invalid prompt before any work is done, since a later error would discard the finished replies."""
        while self._validated_count < len(self._prompts) and not self._is_closed:
            self._encode_prompt(self._validated_count, options)
            self._validated_count += 1

    def _encode_prompt(self, index: int, options: CallOptions) -> tuple[Sequence[int], RequestSpec]:
        plan = self._memory_controller.plan
        token_ids, spec = self._input_processor.encode_prompt(self._prompts[index], options, plan)
        # The batch can finish with memory for only one request at a time, plus all the replies.
        request_bytes = spec.sizes.estimate_worst_case_bytes(reply_count=1, max_running=1)
        worst_case_bytes = request_bytes + len(self._prompts) * spec.sizes.max_reply_bytes
        self._account.worst_case_bytes = max(self._account.worst_case_bytes, worst_case_bytes)
        return token_ids, spec
