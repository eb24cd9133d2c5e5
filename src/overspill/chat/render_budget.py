"""The limits on one rendering of a chat template: text length, live memory and CPU time.

Memory is counted while it is live, not cumulatively, because published templates append to a string in a loop. The
budget keeps a reference to each value that the template creates, and periodically drops those that nothing else
references. This relies on CPython's reference counts.
"""

import sys
from collections.abc import Iterable, Iterator, KeysView, ValuesView
from contextvars import ContextVar
from io import StringIO
from time import monotonic, thread_time
from types import MethodType
from typing import Any

from jinja2.utils import Namespace

from overspill.errors import InputError

ITEM_BYTES = 64  # A container's slot, and a small untracked object in it, such as a number.
TRACKING_BYTES = 192  # The budget's entry for one value, and the value's header.
OBJECT_BYTES = 1024  # A generator, a loop context or a stack frame.
MAX_INTEGER_BITS = 256
_LIVE_BYTES_PER_CHAR = 6  # The memory limit, per character of the length limit.
_MAX_BYTES_PER_CHAR = 4
_MIN_SWEEP_INTERVAL_BYTES = 65_536
_UNREFERENCED_COUNT = 2  # The budget's entry, and the argument of `sys.getrefcount`.
_REPR_CHUNK_CHARS = 4096


class RenderLimitError(InputError):
    """A template exceeded the current limit on text length or memory. It may succeed under a higher one."""


class RenderTimeoutError(InputError):
    """A template exceeded its CPU time limit."""


class RenderBudget:
    """The resource use of one rendering. Only the thread that created it may use it."""

    def __init__(self, max_chars: int, timeout_s: float) -> None:
        self.max_chars = max_chars
        self.used_bytes = 0  # Includes the values that became unreferenced after the last sweep.
        self.buffer_bytes = 0  # The part of `used_bytes` in `OutputBuffer`s.
        self._sweep_threshold_bytes = 0
        self._entries: dict[int, tuple[Any, int]] = {}  # id(value) -> (value, bytes), oldest first.
        self._timeout_s = timeout_s
        self._cpu_deadline = thread_time() + timeout_s
        self._next_cpu_check = monotonic() + timeout_s  # The CPU clock needs a system call, so it is read rarely.

    def check_time(self) -> None:
        if monotonic() > self._next_cpu_check:
            remaining_s = self._cpu_deadline - thread_time()
            if remaining_s <= 0:
                raise RenderTimeoutError(f"the chat template exceeds the limit of {self._timeout_s:g} s of CPU time")
            self._next_cpu_check = monotonic() + remaining_s

    def check_length(self, char_count: int) -> None:
        if char_count > self.max_chars:
            raise RenderLimitError(f"the chat template's output exceeds the limit of {self.max_chars} characters")

    def check_memory(self, additional_bytes: int = 0) -> None:
        """Raise `RenderLimitError` unless `additional_bytes` fit beside the live values."""
        if self.used_bytes + additional_bytes <= self._sweep_threshold_bytes:
            return
        self._drop_unreferenced_values()
        max_bytes = _LIVE_BYTES_PER_CHAR * self.max_chars
        if self.used_bytes + additional_bytes > max_bytes:
            raise RenderLimitError(f"the chat template's memory use exceeds the limit of {max_bytes} bytes")
        interval_bytes = min(max(self.used_bytes, _MIN_SWEEP_INTERVAL_BYTES), self.max_chars)
        self._sweep_threshold_bytes = self.used_bytes + interval_bytes

    def track_value[T](self, value: T, extra_bytes: int = 0) -> T:
        """Count `value` and `extra_bytes` for as long as `value` is referenced. Its items are tracked separately."""
        if isinstance(value, str):
            char_count = len(value)
            if char_count > self.max_chars:
                self.check_length(char_count)
            size_bytes = char_count if value.isascii() else _MAX_BYTES_PER_CHAR * char_count
        elif isinstance(value, (list, tuple, dict)):
            size_bytes = ITEM_BYTES * len(value)
        elif isinstance(value, int):
            check_integer_bits(value.bit_length())
            return value
        else:
            size_bytes = OBJECT_BYTES
        size_bytes += TRACKING_BYTES + extra_bytes
        self._entries[id(value)] = (value, size_bytes)
        self.used_bytes += size_bytes
        if self.used_bytes > self._sweep_threshold_bytes:
            self.check_memory()
        if monotonic() > self._next_cpu_check:
            self.check_time()
        return value

    def track_items(self, items: Iterable[Any]) -> Iterator[Any]:
        """Yield `items`, tracking those of the types that an iterator can create."""
        for item in items:
            self.check_time()
            yield self.track_value(item) if isinstance(item, (str, tuple)) else item

    def collect_items(self, items: Iterable[Any]) -> list[Any]:
        """Return a tracked list of `items`, whose count may be unknown."""
        collected = []
        for item in self.track_items(items):
            collected.append(item)
            self.check_memory(ITEM_BYTES * len(collected) if len(collected).bit_count() == 1 else 0)
        return self.track_value(collected)

    def measure_repr(self, value: Any) -> int:
        """Return the approximate length of `repr(value)` without building it, or raise if it exceeds the limit.

        A container can reference one value many times. This bounds the cost of printing, comparing or hashing it.
        """
        if isinstance(value, str):
            if len(value) <= _REPR_CHUNK_CHARS:
                return len(repr(value))
            starts = range(0, len(value), _REPR_CHUNK_CHARS)
            return sum(len(repr(value[start : start + _REPR_CHUNK_CHARS])) for start in starts)
        if isinstance(value, dict):
            value = (*value, *value.values())
        elif isinstance(value, Namespace):
            value = (value._Namespace__attrs,)
        elif isinstance(value, MethodType):
            value = (value.__self__,)
        elif not isinstance(value, (list, tuple, KeysView, ValuesView)):
            return len(repr(value))
        self.check_time()
        char_count = 2
        for item in value:
            char_count += self.measure_repr(item) + 2
            self.check_length(char_count)
        return char_count

    def convert_to_text(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        self.measure_repr(value)
        return self.track_value(str(value))

    def join_output(self, pieces: Iterable[str]) -> str:
        """Join `pieces`, and stop consuming them as soon as their total length exceeds the limit."""
        output = StringIO()
        char_count = 0
        for piece in pieces:
            char_count += len(piece)
            if char_count > self.max_chars:
                self.check_length(char_count)
            output.write(piece)
        return output.getvalue()

    def release_values(self) -> None:
        """Free the tracked values now, including those in a reference cycle through a namespace."""
        for value, _ in self._entries.values():
            if isinstance(value, Namespace):
                value._Namespace__attrs.clear()
        self._entries.clear()

    def _drop_unreferenced_values(self) -> None:
        live_entries = []
        while self._entries:  # Newest first, so that a container is freed before its items are examined.
            key, entry = self._entries.popitem()
            if sys.getrefcount(entry[0]) > _UNREFERENCED_COUNT:
                live_entries.append((key, entry))
        self._entries = dict(reversed(live_entries))
        self.used_bytes = self.buffer_bytes + sum(entry[1] for _, entry in live_entries)


current_budget: ContextVar[RenderBudget] = ContextVar("render_budget")


class OutputBuffer:
    """Collects the output of a macro or a block, in place of the list that Jinja uses."""

    def __init__(self, frame_bytes: int) -> None:
        """`frame_bytes` covers the local variables of the macro or block, and so limits recursion."""
        self._budget = current_budget.get()
        self._output = StringIO()
        self._char_count = 0
        self._size_bytes = 0
        self._allocate_bytes(frame_bytes)
        self._budget.check_time()

    def __del__(self) -> None:
        self._budget.buffer_bytes -= self._size_bytes

    def append(self, piece: str) -> None:
        self.extend((piece,))

    def extend(self, pieces: tuple[str, ...]) -> None:
        added_chars = sum(map(len, pieces))
        self._char_count += added_chars
        self._budget.check_length(self._char_count)
        self._allocate_bytes(_MAX_BYTES_PER_CHAR * added_chars)
        self._output.writelines(pieces)

    def get_text(self) -> str:
        return self._budget.track_value(self._output.getvalue())

    def _allocate_bytes(self, size_bytes: int) -> None:
        self._size_bytes += size_bytes
        self._budget.buffer_bytes += size_bytes
        self._budget.used_bytes += size_bytes
        self._budget.check_memory()


def check_integer_bits(bit_count: int) -> None:
    if bit_count > MAX_INTEGER_BITS:
        raise OverflowError(f"an integer exceeds the limit of {MAX_INTEGER_BITS} bits")
