"""`Event`, the completion handle of every asynchronous read, copy and kernel launch."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Protocol


class Event(Protocol):
    """The completion of asynchronous work. Memory that the work accesses must not be reused until it completes."""

    def is_done(self) -> bool:
        """Return whether `wait` would return without blocking.

        The result depends on timing, so no decision to load or evict may use it.
        """

    def wait(self) -> None:
        """Block until the work has stopped accessing memory, and then raise its error, if any."""


class CompletedEvent:
    """The event of work that was done synchronously."""

    def is_done(self) -> bool:
        return True

    def wait(self) -> None:
        pass


class FutureEvent:
    """The event of work that runs on an executor."""

    def __init__(self, future: Future[None]) -> None:
        self._future = future

    def is_done(self) -> bool:
        return self._future.done()

    def wait(self) -> None:
        self._future.result()


class EventGroup:
    """An event that completes when all of `events` have."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._pending_events = deque(events)

    def is_done(self) -> bool:
        return all(event.is_done() for event in self._pending_events)

    def wait(self) -> None:
        """Wait for all events in order, and then raise the first error. After a failure the rest still use memory."""
        first_error: Exception | None = None
        while self._pending_events:
            try:
                self._pending_events.popleft().wait()
            except Exception as error:
                first_error = first_error or error
        if first_error:
            raise first_error
