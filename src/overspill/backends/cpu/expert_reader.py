"""Owns the state of the kernels that read experts during a step, and does the parts of a read that need Python."""

import ctypes
import struct
import time
from collections.abc import Mapping

import numpy as np

from overspill import platform
from overspill.backends.cpu.admission import CpuAdmissionTables
from overspill.backends.cpu.jit.kernel_spec import CpuKernelSpec
from overspill.backends.cpu.kernels import expert_reads as kernels
from overspill.backends.cpu.kernels.admission import LoadState
from overspill.backends.cpu.thread_pool import KERNEL_TYPE
from overspill.backends.expert_lease import ExpertAdmissionResult, ReadResult, SlotReads
from overspill.sizes import MIB

_DRAIN_KERNEL = CpuKernelSpec.from_function(kernels.drain_reads)
_CLOCK_KERNEL = CpuKernelSpec.from_function(kernels.read_clock)
READER_KERNELS = (_DRAIN_KERNEL, _CLOCK_KERNEL)

_MAX_DEMAND_BYTES = 8 * MIB  # In flight: enough to saturate a disk, while the earliest parts still arrive first.
_MAX_BLOCKING_NS = 10_000_000  # After this, a blocked thread checks whether the step was cancelled.
_POLL_COUNT = 30  # Some tens of microseconds, which is about what blocking and waking cost.
# A prefetch is submitted while fewer bytes than a limit are in flight. The longer threads wait, the less compute there
# is to hide reads behind, and the more a mispredicted read delays a needed one. So prefetches then use only an idle
# disk, and finally wait until they are demanded. These are pairs of a wait fraction and the limit from that one on.
_PREFETCH_LIMITS = ((0.0, 3 * MIB), (0.7, 1), (0.9, 0))
_WAIT_FRACTION_WEIGHT = 0.25  # The latest step's, in the moving average.
_FINISH_PART_TYPE = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)


class CpuExpertReader:
    """Launches refer to `state_address`, which never changes."""

    def __init__(self, admission: CpuAdmissionTables, thread_count: int) -> None:
        self._admission = admission
        self._thread_count = thread_count
        self._state = np.zeros((), kernels.ReaderState.dtype)
        self.state_address: int = self._state.ctypes.data
        self._transfers = np.zeros(0, kernels.Transfer.dtype)
        self._reads: SlotReads | None = None
        self._errors: dict[int, BaseException] = {}  # By load index.
        self._wait_fraction = 0.0
        self._is_cancelled = False
        self._start_ticks = 0
        self._start_time = 0.0

    def open(self, kernel_addresses: Mapping[CpuKernelSpec, int]) -> None:
        self._drain_reads = KERNEL_TYPE(kernel_addresses[_DRAIN_KERNEL])
        self._read_clock = KERNEL_TYPE(kernel_addresses[_CLOCK_KERNEL])
        self._finish_callback = _FINISH_PART_TYPE(self._finish_part)
        state = self._state
        state["admission"] = self._admission.state_address
        state["finish_part"] = platform.get_function_address(self._finish_callback)
        state["sleep"] = platform.get_sleep_function()
        state["timeouts"][-1] = _MAX_BLOCKING_NS

    def cancel(self) -> None:
        """Stop every wait, in this step and all later ones. Any thread may call it."""
        self._is_cancelled = True
        self._state["is_aborted"] = 1

    def begin_step(self, reads: SlotReads | None) -> None:
        """Call it after `CpuAdmissionTables.begin_step`. `reads` is None if every expert is resident."""
        state = self._state
        self._reads = reads
        for name in ("is_aborted", "first_open_index", "submitted_bytes", "wait_ticks"):
            state[name] = 0
        if self._is_cancelled:  # Checked after the reset, so that a concurrent `cancel` is never lost.
            self.cancel()
        if reads is None:
            return
        if len(self._transfers) < len(self._admission.loads):
            self._transfers = np.zeros(len(self._admission.loads), kernels.Transfer.dtype)
            state["transfers"] = self._transfers.ctypes.data
        state["parts"] = reads.parts.ctypes.data
        state["parts_per_expert"] = reads.parts.shape[1]
        state["part_counts"] = reads.part_counts.ctypes.data
        state["needs_verification"] = reads.needs_verification
        state["is_verification_serial"] = reads.is_verification_serial
        calls = reads.aio_calls
        state["syscall"] = calls.syscall_address
        state["context"] = calls.context
        state["submit_number"] = calls.submit_number
        state["get_events_number"] = calls.get_events_number
        state["poll_count"] = 0 if calls.takes_gil else _POLL_COUNT  # Polling would take the GIL from the readers.
        prefetch_bytes = min(limit for fraction, limit in _PREFETCH_LIMITS if self._wait_fraction >= fraction)
        state["max_in_flight_bytes"] = _MAX_DEMAND_BYTES, prefetch_bytes
        self._start_time = time.perf_counter()
        self._start_ticks = self._read_clock(None, None, None)

    def end_step(self, admission_result: ExpertAdmissionResult) -> ReadResult:
        """Wait for the reads in flight, which may be mispredicted ones. No kernel may be running."""
        load_count = len(admission_result.loaded_experts)
        if self._reads is None or not load_count:
            return ReadResult(np.zeros(0, np.int64), 0, 0.0, None)
        self._drain_reads(struct.pack("q", self.state_address), None, None)
        elapsed_ticks = max(self._read_clock(None, None, None) - self._start_ticks, 1)
        elapsed_s = time.perf_counter() - self._start_time
        wait_fraction = min(int(self._state["wait_ticks"]) / (elapsed_ticks * self._thread_count), 1)
        self._wait_fraction += _WAIT_FRACTION_WEIGHT * (wait_fraction - self._wait_fraction)

        loads = self._admission.loads[:load_count]
        transfers = self._transfers[:load_count]
        is_complete = transfers["finished_count"] == self._reads.part_counts[loads["expert_index"], 1]
        is_demanded = loads["state"] == LoadState.DEMANDED
        # A prefetch whose layer never ran may have finished, but that depends on timing.
        is_unusable = np.where(is_demanded, ~is_complete, loads["state"] == LoadState.PREDICTED)
        transfers[:] = 0
        errors = [error for load_index, error in sorted(self._errors.items()) if is_demanded[load_index]]
        self._errors.clear()
        return ReadResult(
            unusable_loads=np.flatnonzero(is_unusable),
            bytes_read=int(self._state["submitted_bytes"]),
            stall_s=wait_fraction * elapsed_s,
            error=errors[0] if errors else None,
        )

    def _finish_part(self, load_index: int, part_index: int, byte_count: int) -> int:
        """Compute threads call this. Exceptions cannot cross compiled code, so they are stored for `end_step`."""
        try:
            assert self._reads
            expert_index, slot, _ = self._admission.loads.item(load_index)
            self._reads.finish_part(expert_index, slot, part_index, byte_count)
        except BaseException as error:
            self._errors[load_index] = error
            return 1
        return 0
