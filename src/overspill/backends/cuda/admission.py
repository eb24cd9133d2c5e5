"""The tables with which kernels look up and admit experts without the host, so that a step is one CUDA graph."""

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from overspill.array_types import Int64Array
from overspill.backends.cuda.device import Device, MemcpyKind, StreamKind
from overspill.backends.cuda.kernels import admission as kernels
from overspill.backends.cuda.mapped_buffer import MappedBuffer
from overspill.backends.expert_lease import MissCounts, StepLease, StepResult

_WORD_BYTES = 8


class AccessPlan(NamedTuple):
    """The addresses in one access's plan. Its tables are offset, so that kernels index them by expert index."""

    address: int = 0
    hit_table_address: int = 0
    miss_table_address: int = 0
    slot_table_address: int = 0  # Both hits and misses.

    @classmethod
    def allocate(cls, allocate: Callable[[int], int], first_expert_index: int, expert_count: int) -> "AccessPlan":
        words_per_expert = kernels.PLAN_TABLE_COUNT + kernels.TRANSFER_WORDS
        address = allocate(_WORD_BYTES * (kernels.PLAN_HEADER + words_per_expert * expert_count))
        table_starts = (kernels.PLAN_HEADER + index * expert_count for index in range(kernels.PLAN_TABLE_COUNT))
        return cls(address, *(address + _WORD_BYTES * (start - first_expert_index) for start in table_starts))


class AdmissionTables:
    """One array of 64-bit words, uploaded before the step and downloaded after it.

    In order, it has the last accesses, the host slot table, a victim queue for each slot size, the GPU slot table and
    the routing log. See `kernels.admission`. A step with every expert on the GPU uploads only the GPU slot table, and
    downloads only the log.
    """

    def __init__(
        self,
        expert_counts: Mapping[int, int],
        max_log_length: int,
        allocate: Callable[[Hashable, int], MappedBuffer],
    ) -> None:
        """`expert_counts` has the number of experts of each slot size."""
        self._expert_count = sum(expert_counts.values())
        self._host_slots = slice(self._expert_count, 2 * self._expert_count)
        queue_lengths = [kernels.QUEUE_HEADER + count for count in expert_counts.values()]
        *queue_starts, self._slots_start = accumulate(queue_lengths, initial=self._host_slots.stop)
        self._queue_starts = dict(zip(expert_counts, queue_starts, strict=True))  # By slot size.
        self._log_start = self._slots_start + self._expert_count
        self._log_stop = self._log_start
        self._access_indices = np.zeros(0, np.int64)  # For each word of the log.
        self._token_counts = np.zeros(0, np.int64)  # By access index.
        self._buffer = allocate("admission tables", _WORD_BYTES * (self._log_start + max_log_length))
        self.last_accesses_address = self._get_address(0)
        self.host_slots_address = self._get_address(self._host_slots.start)
        self.slots_address = self._get_address(self._slots_start)

    def get_queue_address(self, slot_bytes: int) -> int:
        return self._get_address(self._queue_starts[slot_bytes])

    def extend_log(self, token_count: int, top_k: int) -> int:
        """Add an access, and return the address to which its router writes the selected expert indices."""
        address = self._get_address(self._log_stop)
        self._log_stop += token_count * top_k
        self._access_indices = np.append(self._access_indices, np.full(token_count * top_k, len(self._token_counts)))
        self._token_counts = np.append(self._token_counts, token_count)
        return address

    def upload(self, device: Device, lease: StepLease) -> None:
        words = self._words
        words[self._slots_start : self._log_start] = lease.slots
        start = self._slots_start
        if lease.host_slots is not None:
            start = 0
            words[: self._expert_count] = 0
            words[self._host_slots] = lease.host_slots
            for slot_bytes, victims in lease.victims.items():
                queue = words[self._queue_starts[slot_bytes] :]
                queue[: kernels.QUEUE_HEADER] = 0
                queue[kernels.QUEUE_LENGTH] = len(victims)
                queue[kernels.QUEUE_HEADER : kernels.QUEUE_HEADER + len(victims)] = victims
        buffer = self._buffer.offset_by(_WORD_BYTES * start)
        size_bytes = _WORD_BYTES * (self._log_start - start)
        device.copy(StreamKind.COMPUTE, MemcpyKind.H2D, buffer.mirror_address, buffer.host_address, size_bytes)

    def download(self, device: Device, lease: StepLease) -> None:
        start = self._log_start if lease.host_slots is None else self._host_slots.start
        if start < self._log_stop:
            buffer = self._buffer.offset_by(_WORD_BYTES * start)
            size_bytes = _WORD_BYTES * (self._log_stop - start)
            device.copy(StreamKind.COMPUTE, MemcpyKind.D2H, buffer.host_address, buffer.mirror_address, size_bytes)

    def read_result(self, lease: StepLease) -> StepResult:
        """Call it once the download has finished."""
        words = self._words
        miss_counts = {
            slot_bytes: MissCounts._make(words[self._queue_starts[slot_bytes] :][: len(MissCounts._fields)].tolist())
            for slot_bytes in lease.victims
        }
        return StepResult(
            slots=words[self._slots_start : self._log_start],
            host_slots=words[self._host_slots],
            routed_experts=words[self._log_start :],
            access_indices=self._access_indices,
            token_counts=self._token_counts,
            miss_counts=miss_counts,
        )

    @cached_property
    def _words(self) -> Int64Array:
        """The host's view, which is created only after the graph has been recorded."""
        return self._buffer.view_array(np.int64, self._log_stop)

    def _get_address(self, word_index: int) -> int:
        return self._buffer.mirror_address + _WORD_BYTES * word_index
