"""The types with which the expert cache lends slots to a back end, for one launch or for a whole step."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from overspill.array_types import BoolArray, Float64Array, Int64Array
from overspill.memory.events import Event
from overspill.platform.linux_aio import AioCalls

# Starts computing the experts with these indices. Their slots must not be reused until the returned event completes.
type LaunchExperts = Callable[[Int64Array], Event]

LOOKAHEAD_LAYERS = 1  # Predictions for later layers are too often wrong to prefetch.
MAX_SLOT_PARTS = 8  # The reads that fill one slot: three matrices and their scales need six.
CPU_SHARE_DENOMINATOR = 8  # The CPU's share of a GPU's misses is in eighths.
# See `StepLease.host_slots`.
UNREACHABLE_SLOT = 1
SWAPPED_FLAG = 2


class SlotPool(NamedTuple):
    """Slots in host memory that any expert of some layers can use. In the engine, those layers have one slot size."""

    free_slots: Sequence[int]
    free_bytes: int
    max_prefetch_count: int  # The slots that unconfirmed prefetches may hold at once.


class AdmissionInputs(NamedTuple):
    """What the CPU's admission kernel decides from. Arrays are by expert index."""

    scores: Float64Array  # From `Policy.score_step`.
    tie_breaks: Int64Array
    is_pinned: BoolArray
    pool_indices: Int64Array  # Into `pools`, and equal within a layer.
    pools: Sequence[SlotPool]


class ExpertAdmissionResult(NamedTuple):
    """What the admission kernel did in one step. It has already updated the slot table."""

    used_experts: Int64Array  # Access i used `used_experts[access_bounds[i] : access_bounds[i + 1]]`.
    access_bounds: list[int]
    loaded_experts: Int64Array  # By load index, including prefetches that were cancelled.
    loaded_slots: Int64Array
    victims: Int64Array
    free_slots: list[list[int]]  # By pool. Those that are in `loaded_slots` have not been cleared.
    miss_count: int  # It includes `prefetch_hit_count`.
    prefetch_count: int
    prefetch_hit_count: int


class SlotReads(NamedTuple):
    """How kernels read each expert from disk into a slot."""

    parts: Int64Array  # [expert index; part; descriptor, offset in the slot, bytes or offset in the file]
    part_counts: Int64Array  # [expert index; the leading parts that hold the gate and up matrices, or all parts]
    aio_calls: AioCalls
    needs_verification: bool  # Call `finish_part` for every part, and not only for a short or failed one.
    is_verification_serial: bool  # `finish_part` holds the GIL, so a second caller would only wait.
    # Takes the expert index, its slot, the part index and the bytes that have arrived. Any thread may call it, in order
    # for the parts of one load. It raises if the data is unusable.
    finish_part: Callable[[int, int, int, int], None]


class ReadResult(NamedTuple):
    unusable_loads: Int64Array  # The load indices whose experts have a slot, but not their data.
    bytes_read: int
    stall_s: float  # The average thread's time spent waiting for reads, or verifying them.
    error: BaseException | None  # Of a demanded load. The step's results are then invalid.


class CpuLease(NamedTuple):
    """The expert cache in host memory, lent to a step that runs in compiled code. Both are None if nothing can miss."""

    admission: AdmissionInputs | None
    reads: SlotReads | None


class CpuLeaseResult(NamedTuple):
    admission: ExpertAdmissionResult
    reads: ReadResult

    @classmethod
    def for_unused_lease(cls, lease: CpuLease) -> Self:
        """Return the result of a step that failed before any kernel ran."""
        none = np.zeros(0, np.int64)
        free_slots = [list(pool.free_slots) for pool in lease.admission.pools] if lease.admission else []
        return cls(
            ExpertAdmissionResult(none, [0], none, none, none, free_slots, 0, 0, 0), ReadResult(none, 0, 0.0, None)
        )


class StepLeaseRequest(NamedTuple):
    assignment_count: int  # Of one layer: tokens * top_k.
    translate: Callable[[Int64Array], Int64Array]  # Maps host addresses to device addresses, or unpinned ones to 0.
    allows_misses: bool  # Otherwise only a cache that has every expert on the GPU is leased.
    has_cpu_share: bool


class StepLease(NamedTuple):
    """The GPU's expert cache and the one in host memory, lent to a step that runs as one graph."""

    slots: Int64Array  # [expert index] GPU addresses, or 0 for an expert that is not on the GPU.
    # [expert index] The device address of the expert's copy in pinned RAM, or 0 if host memory has none. It is
    # `UNREACHABLE_SLOT` for a copy that only the CPU may read, because it is not pinned or the CPU may evict it.
    # Kernels add `SWAPPED_FLAG` to an address that they assign. The array is None if every expert is on the GPU.
    host_slots: Int64Array | None
    victims: dict[int, Int64Array]  # By slot size: the expert indices that kernels may evict, worst first.
    cpu_lease: CpuLease | None  # Present if the CPU may have to compute a miss.


class MissCounts(NamedTuple):
    """A step's misses of one slot size. Those that were neither requested nor admitted were read from pinned RAM."""

    miss_count: int
    request_count: int  # Computed by the CPU.
    admission_count: int
    swap_count: int  # Admissions whose victim took the miss's slot in host memory.


class StepResult(NamedTuple):
    """What the GPU's kernels did in a leased step."""

    slots: Int64Array  # The two tables of `StepLease`, after the step's admissions.
    host_slots: Int64Array
    routed_experts: Int64Array  # The expert index of every selection of every token, in all layers.
    access_indices: Int64Array  # For each of those, the index of its access: the step's runs of MoE layers, in order.
    token_counts: Int64Array  # By access index.
    miss_counts: Mapping[int, MissCounts]  # By slot size.
