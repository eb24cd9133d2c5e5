"""Device functions that admit a layer's missing experts into the GPU's expert cache, within a step's CUDA graph.

Every table has 64-bit entries. These are indexed by expert index, and last for a step:

    slot_addresses   the address of the expert's slot on the GPU, or 0 if it is not resident
    host_slots       its copy in host memory. See `StepLease.host_slots`
    last_accesses    the step's latest access that routed a token to the expert, or 0. An access is identified by the
                     address of its part of the routing log, since a looped layer has several

Each slot size has a victim queue: a header with the fields below, and then a ring of resident experts in the order in
which to evict them.

An access writes an *access plan*: a header, then three tables of weight addresses by expert id, in which 0 means that
the expert is skipped, and then the transfers. The tables are for the hits, for the misses that the GPU computes, and
for both.
"""

import triton.language as tl

from overspill.backends import expert_lease
from overspill.backends.cuda.kernels.kernel_spec import device_function, get_aligned_pointer, get_pointer

# A queue's header starts with the fields of `MissCounts`.
QUEUE_LENGTH = 4
QUEUE_HEADER = 6  # the number of header words
_QUEUE_MISS_COUNT = tl.constexpr(0)
_QUEUE_REQUEST_COUNT = tl.constexpr(1)
_QUEUE_ADMISSION_COUNT = tl.constexpr(2)
_QUEUE_SWAP_COUNT = tl.constexpr(3)
_QUEUE_LENGTH = tl.constexpr(QUEUE_LENGTH)
_QUEUE_CURSOR = tl.constexpr(5)
_QUEUE_HEADER = tl.constexpr(QUEUE_HEADER)

PLAN_HEADER = 2
PLAN_TABLE_COUNT = 3
TRANSFER_WORDS = 4
PLAN_REQUEST_COUNT = tl.constexpr(0)  # the number of experts that the CPU computes
_PLAN_TRANSFER_COUNT = tl.constexpr(1)
_PLAN_HEADER = tl.constexpr(PLAN_HEADER)
_PLAN_TABLE_COUNT = tl.constexpr(PLAN_TABLE_COUNT)
_TRANSFER_EXPERT_ID = tl.constexpr(0)
_TRANSFER_HOST_SLOT = tl.constexpr(1)
_TRANSFER_GPU_SLOT = tl.constexpr(2)
_TRANSFER_IS_SWAP = tl.constexpr(3)
_TRANSFER_WORDS = tl.constexpr(TRANSFER_WORDS)

UNREACHABLE_SLOT = tl.constexpr(expert_lease.UNREACHABLE_SLOT)
_SWAPPED_FLAG = tl.constexpr(expert_lease.SWAPPED_FLAG)
_CPU_SHARE_DENOMINATOR = tl.constexpr(expert_lease.CPU_SHARE_DENOMINATOR)


@device_function
def _count_lanes(mask: tl.tensor) -> tl.tensor:
    return tl.sum(mask.to(tl.int32))


@device_function
def _replace_victims(
    tables: tl.tuple,
    access: tl.tensor,
    first_expert_index: tl.tensor,
    miss_count: tl.tensor,
    EXPERT_COUNT: tl.constexpr,
    WINDOW_SIZE: tl.constexpr,
) -> None:
    """Give a victim's slot to as many as possible of the `miss_count` transfers, and complete those transfers.

    Victims come from a window at the queue's cursor: first those that this step has not used, then those of earlier
    accesses, whose kernels have finished. An admitted expert replaces its victim in the queue. A victim that has no
    copy in host memory swaps slots with its miss, so that the two tiers together lose no expert.
    """
    slot_table, host_table, access_table, queue, plan = tables
    queue_length = tl.load(queue + _QUEUE_LENGTH).to(tl.int32)
    cursor = tl.load(queue + _QUEUE_CURSOR).to(tl.int32)
    admission_count = tl.load(queue + _QUEUE_ADMISSION_COUNT)
    swap_count = tl.load(queue + _QUEUE_SWAP_COUNT)
    lane = tl.arange(0, WINDOW_SIZE)
    is_queued = lane < queue_length
    ring_length = tl.maximum(queue_length, 1)
    queue_entry = queue + _QUEUE_HEADER + (cursor + lane) % ring_length
    victim = tl.load(queue_entry, is_queued, 0)
    victim_access = tl.load(access_table + victim)
    is_unused = is_queued & (victim_access == 0)
    is_finished = is_queued & ~is_unused & (victim_access != access)
    unused_rank = tl.cumsum(is_unused.to(tl.int32), 0)
    finished_rank = tl.max(unused_rank) + tl.cumsum(is_finished.to(tl.int32), 0)
    rank = tl.where(is_unused, unused_rank, finished_rank)  # from 1
    is_evicted = (is_unused | is_finished) & (rank <= miss_count)
    gpu_slot = tl.load(slot_table + victim, is_evicted, 0)
    is_swap = tl.load(host_table + victim, is_evicted, 1) == 0
    transfer = plan + (_PLAN_HEADER + _PLAN_TABLE_COUNT * EXPERT_COUNT) + (rank - 1) * _TRANSFER_WORDS
    expert_id = tl.load(transfer + _TRANSFER_EXPERT_ID, is_evicted, 0)
    host_slot = tl.load(transfer + _TRANSFER_HOST_SLOT, is_evicted, 0)
    admitted = first_expert_index + expert_id
    tl.debug_barrier()  # Every thread has read the tables.

    tl.store(slot_table + victim, 0, is_evicted)
    tl.store(slot_table + admitted, gpu_slot, is_evicted)
    tl.store(host_table + victim, host_slot | _SWAPPED_FLAG, is_swap)
    tl.store(host_table + admitted, 0, is_swap)
    tl.store(queue_entry, admitted, is_evicted)
    for table_index in tl.static_range(1, _PLAN_TABLE_COUNT):
        tl.store(plan + (_PLAN_HEADER + table_index * EXPERT_COUNT) + expert_id, gpu_slot, is_evicted)
    tl.store(transfer + _TRANSFER_GPU_SLOT, gpu_slot, is_evicted)
    tl.store(transfer + _TRANSFER_IS_SWAP, is_swap, is_evicted)
    tl.store(plan + _PLAN_TRANSFER_COUNT, _count_lanes(is_evicted))
    tl.store(queue + _QUEUE_CURSOR, (cursor + tl.max(tl.where(is_evicted, lane + 1, 0))) % ring_length)
    tl.store(queue + _QUEUE_ADMISSION_COUNT, admission_count + _count_lanes(is_evicted))
    tl.store(queue + _QUEUE_SWAP_COUNT, swap_count + _count_lanes(is_swap))


@device_function
def admit_misses(
    tables: tl.tuple,
    access: tl.tensor,
    first_expert_index: tl.tensor,
    cpu_share: tl.tensor,
    EXPERT_COUNT: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
) -> tl.tensor:
    """Write the plan of the access that `last_accesses` has recorded. Return which expert ids the CPU must compute.

    Those are the misses that kernels cannot reach, and `cpu_share` of every `CPU_SHARE_DENOMINATOR` misses of the
    step. Any other miss is admitted, or if no victim is left, it is read directly from pinned RAM. Only one program may
    call this. `tables` has pointers to the three step tables, the victim queue and the plan.
    """
    slot_table, host_table, access_table, queue, plan = tables
    expert_id = tl.arange(0, EXPERT_LANES)
    is_expert = expert_id < EXPERT_COUNT
    expert_index = first_expert_index + expert_id
    earlier_miss_count = tl.load(queue + _QUEUE_MISS_COUNT)
    earlier_request_count = tl.load(queue + _QUEUE_REQUEST_COUNT)
    tl.debug_barrier()  # `access_table` is complete.
    is_used = tl.load(access_table + expert_index, is_expert, 0) == access
    hit_slot = tl.load(slot_table + expert_index, is_used, 0)
    is_miss = is_used & (hit_slot == 0)
    host_entry = tl.load(host_table + expert_index, is_miss, 0)
    miss_number = earlier_miss_count.to(tl.int32) + tl.cumsum(is_miss.to(tl.int32), 0)  # from 1
    share = cpu_share.to(tl.int32)
    # The CPU's own slot table does not have this step's swaps.
    is_shared = (miss_number * share % _CPU_SHARE_DENOMINATOR < share) & ((host_entry & _SWAPPED_FLAG) == 0)
    is_requested = is_miss & (is_shared | (host_entry <= UNREACHABLE_SLOT))
    is_copied = is_miss & ~is_requested
    host_slot = tl.where(is_copied, host_entry - (host_entry & _SWAPPED_FLAG), 0)

    tl.store(plan + _PLAN_HEADER + expert_id, hit_slot, is_expert)
    tl.store(plan + (_PLAN_HEADER + EXPERT_COUNT) + expert_id, host_slot, is_expert)
    tl.store(plan + (_PLAN_HEADER + 2 * EXPERT_COUNT) + expert_id, hit_slot | host_slot, is_expert)
    transfer_index = tl.cumsum(is_copied.to(tl.int32), 0) - 1
    transfer = plan + (_PLAN_HEADER + _PLAN_TABLE_COUNT * EXPERT_COUNT) + transfer_index * _TRANSFER_WORDS
    tl.store(transfer + _TRANSFER_EXPERT_ID, expert_id, is_copied)
    tl.store(transfer + _TRANSFER_HOST_SLOT, host_slot, is_copied)
    request_count = _count_lanes(is_requested)
    copy_count = _count_lanes(is_copied)
    tl.store(plan + PLAN_REQUEST_COUNT, request_count)
    tl.store(plan + _PLAN_TRANSFER_COUNT, 0)
    tl.store(queue + _QUEUE_MISS_COUNT, earlier_miss_count + request_count + copy_count)
    tl.store(queue + _QUEUE_REQUEST_COUNT, earlier_request_count + request_count)
    tl.debug_barrier()  # The plan is complete, except for what `_replace_victims` overwrites.
    if copy_count > 0:
        _replace_victims(tables, access, first_expert_index, copy_count, EXPERT_COUNT, 2 * EXPERT_LANES)
    return is_requested


@device_function
def run_transfers(
    access_plan: tl.tensor,
    slot_bytes: tl.tensor,
    program_count: tl.tensor,
    EXPERT_COUNT: tl.constexpr,
    CHUNK_WORDS: tl.constexpr,
) -> None:
    """Copy or swap the plan's slots. The first `program_count` programs take chunks of 32-bit words round-robin."""
    plan = get_pointer(access_plan, tl.int64)
    # Counting 16-byte vectors shows Triton that the mask allows vector accesses.
    vector_count = (slot_bytes // 16).to(tl.int32)
    chunks_per_slot = tl.cdiv(4 * vector_count, CHUNK_WORDS)
    chunk_count = tl.load(plan + _PLAN_TRANSFER_COUNT).to(tl.int32) * chunks_per_slot
    for chunk in range(tl.program_id(0), chunk_count, program_count.to(tl.int32)):
        transfer = plan + (_PLAN_HEADER + _PLAN_TABLE_COUNT * EXPERT_COUNT) + chunk // chunks_per_slot * _TRANSFER_WORDS
        word = chunk % chunks_per_slot * CHUNK_WORDS + tl.arange(0, CHUNK_WORDS)
        mask = word < 4 * vector_count
        host_pointers = get_aligned_pointer(tl.load(transfer + _TRANSFER_HOST_SLOT), tl.int32) + word
        gpu_pointers = get_aligned_pointer(tl.load(transfer + _TRANSFER_GPU_SLOT), tl.int32) + word
        admitted_words = tl.load(host_pointers, mask)
        if tl.load(transfer + _TRANSFER_IS_SWAP) != 0:
            victim_words = tl.load(gpu_pointers, mask)
            tl.debug_barrier()  # Another thread may still be reading the words that this one overwrites.
            tl.store(host_pointers, victim_words, mask)
        tl.store(gpu_pointers, admitted_words, mask)
