"""The engine thread, which runs `EngineCore.step` in a loop and executes other threads' commands between steps."""

import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from overspill.budget.controller import POLL_INTERVAL_S, KvDemand
from overspill.engine.core import EngineActivity, EngineCore
from overspill.engine.failures import format_fatal_error
from overspill.engine.request import BaseRequest, check_not_forked, count_with_children
from overspill.errors import OverspillError

# How long to wait for a command before the next step.
_COMMAND_TIMEOUTS_S = {EngineActivity.READY: 0.0, EngineActivity.BLOCKED: 0.05, EngineActivity.IDLE: POLL_INTERVAL_S}


class _Command(NamedTuple):
    execute: Callable[[], None]
    reject: Callable[[Exception], None]  # Called if the engine thread dies before or during `execute`.


class EngineThread:
    """The thread-safe interface to an `EngineCore`. Any thread may call its methods.

    Only the engine thread touches the core and the caches, so a caller's Ctrl-C never leaves them partly updated.
    """

    def __init__(self, core: EngineCore) -> None:
        self.core = core
        self._commands: queue.SimpleQueue[_Command | None] = queue.SimpleQueue()  # None stops the thread.
        self._process_id = os.getpid()
        self._lock = threading.Lock()  # Guards the next two fields.
        self._close_reason: str | None = None
        self._submitted_request_count = 0  # Including child requests.

        memory_controller = core.memory_controller
        grow_request_memory = partial(self.call_between_steps, memory_controller.grow_request_memory)
        memory_controller.request_memory.set_growth_callback(grow_request_memory)
        self._thread = threading.Thread(target=self._run_thread, name="overspill-engine", daemon=True)
        self._thread.start()

    @property
    def failure(self) -> str | None:
        """The reason why requests are not expected to succeed, or None if the engine is healthy."""
        return self._close_reason or self.core.failure

    @property
    def pending_count(self) -> int:
        """The number of submitted requests that wait for the current step to end, or for their parent's prefill."""
        received_count = self.core.received_request_count  # Read first, so that it cannot exceed the submitted count.
        return max(self._submitted_request_count - received_count, 0)

    @property
    def is_idle(self) -> bool:
        return not self.pending_count and not self.core.has_requests

    def submit_requests(self, requests: Sequence[BaseRequest]) -> None:
        """Queue `requests`, all of which reach the scheduler before the same step."""
        command = _Command(partial(self.core.add_requests, requests), partial(self._reject_requests, requests))
        self._send_command(command, count_with_children(requests))

    def call_between_steps(self, callback: Callable[[KvDemand], None]) -> None:
        """Run `callback` on the engine thread with the current KV demand, wait for it, and re-raise its exception."""
        result: Future[None] = Future()

        def execute() -> None:
            demand = self.core.get_kv_demand()
            try:
                callback(demand)
            except Exception as error:
                result.set_exception(error)
            else:
                result.set_result(None)

        self._send_command(_Command(execute, result.set_exception))
        result.result()

    def wake(self) -> None:
        """End the thread's wait for a command, because the KV connector can make progress."""
        self._commands.put(_Command(execute=lambda: None, reject=lambda error: None))

    def close(self) -> None:
        """Stop the thread, interrupting the current step. Unfinished requests fail."""
        with self._lock:
            self._close_reason = self._close_reason or "the model is closed: create a new LLM"
            self._commands.put(None)
        self.core.interrupt_step()
        self._thread.join()

    def _send_command(self, command: _Command, request_count: int = 0) -> None:
        check_not_forked(self._process_id)
        with self._lock:
            if self._close_reason:
                raise OverspillError(self._close_reason)
            self._submitted_request_count += request_count
            self._commands.put(command)

    def _reject_requests(self, requests: Sequence[BaseRequest], error: Exception) -> None:
        with self._lock:
            self._submitted_request_count -= count_with_children(requests)
        for request in requests:
            request.abort_with_children(error)

    def _run_thread(self) -> None:
        try:
            activity = EngineActivity.IDLE
            while self._execute_commands(_COMMAND_TIMEOUTS_S[activity]):
                activity = self.core.step()
            self.core.fail_all_requests(OverspillError("the model was closed before the reply ended"))
            self.core.reset_score_cache()
        except BaseException as error:
            self._handle_fatal_error(error)

    def _execute_commands(self, timeout_s: float) -> bool:
        """Execute the queued commands, and return False if the engine is closing.

        It waits up to `timeout_s` for the first command, and for later ones only while the core has no requests.
        """
        while True:
            try:
                command = self._commands.get(timeout=timeout_s)
            except queue.Empty:
                return True
            if command is None:
                return False
            try:
                command.execute()
            except BaseException as error:
                command.reject(OverspillError(format_fatal_error(error)))
                raise
            if self.core.has_requests:
                timeout_s = 0.0

    def _handle_fatal_error(self, cause: BaseException) -> None:
        """The engine's state is unknown, so fail every request and command to leave no caller waiting."""
        with self._lock:
            self._close_reason = format_fatal_error(cause)
        error = OverspillError(self._close_reason)
        error.__cause__ = cause
        while not self._commands.empty():
            command = self._commands.get()
            if command:
                command.reject(error)
        self.core.abort_after_fatal_error(error)
