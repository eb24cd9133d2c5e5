"""The GPU's side of `expert_mailbox`, as device functions."""

import triton.language as tl

from overspill.backends import expert_mailbox
from overspill.backends.cuda.kernels.admission import UNREACHABLE_SLOT
from overspill.backends.cuda.kernels.kernel_spec import IS_INTERPRETED, device_function, get_pointer

_REQUEST_COUNT = tl.constexpr(expert_mailbox.REQUEST_COUNT)
_REPLY_COUNT = tl.constexpr(expert_mailbox.REPLY_COUNT)
_STOP_REASON = tl.constexpr(expert_mailbox.STOP_REASON)
_NO_PREDICTION = tl.constexpr(expert_mailbox.NO_PREDICTION)
_TIMEOUT = tl.constexpr(int(expert_mailbox.StopReason.TIMEOUT))
_INDEX_LANES = tl.constexpr(128)
_INPUT_LANES = tl.constexpr(1024)


@device_function
def _fence_system_memory() -> None:
    """Order each thread's earlier and later accesses, as the CPU observes them."""
    if not IS_INTERPRETED:
        tl.inline_asm_elementwise("fence.acq_rel.sys; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)


@device_function
def post_request(
    tables: tl.tuple,
    destination: tl.tuple,
    routing: tl.tuple,
    inputs: tl.tuple,
    is_requested: tl.tensor,
    EXPERT_COUNT: tl.constexpr,
) -> None:
    """Request the expert ids in `is_requested`, from `admit_misses`, which takes the same `tables`.

    destination   the mailbox, the request's address and number, and the address for the inputs in pinned memory
    routing       the layer's first expert index, and the address and count of its assignments and of the predictions
    inputs        the address of the experts' float32 inputs, and their row count, row stride and width
    """
    slot_table = tables[0]
    host_table = tables[1]
    mailbox, request, request_number, host_inputs = destination
    first_expert_index, topk_indices, assignment_count, predictions, prediction_count = routing
    inputs_address, row_count, row_stride, width = inputs
    words = get_pointer(request, tl.int64)
    request_count = tl.sum(is_requested.to(tl.int32))
    expert_index = first_expert_index + tl.arange(0, is_requested.shape[0])
    tl.store(words, request_count)
    tl.store(words + tl.cumsum(is_requested.to(tl.int32), 0), expert_index, is_requested)
    tl.debug_barrier()  # The slot tables are complete.

    words += 1 + EXPERT_COUNT
    for start in range(0, assignment_count.to(tl.int32), _INDEX_LANES):
        index = start + tl.arange(0, _INDEX_LANES)
        is_assignment = index < assignment_count
        tl.store(words + index, tl.load(get_pointer(topk_indices, tl.int64) + index, is_assignment), is_assignment)
    words += assignment_count
    for start in range(0, prediction_count.to(tl.int32), _INDEX_LANES):
        index = start + tl.arange(0, _INDEX_LANES)
        is_prediction = index < prediction_count
        predicted = tl.load(get_pointer(predictions, tl.int64) + index, is_prediction, 0)
        is_unreachable = (tl.load(slot_table + predicted) == 0) & (tl.load(host_table + predicted) <= UNREACHABLE_SLOT)
        tl.store(words + index, tl.where(is_unreachable, predicted, _NO_PREDICTION), is_prediction)
    if request_count > 0:
        value_count = (row_count * row_stride).to(tl.int32)
        for start in range(0, value_count, _INPUT_LANES):
            offset = start + tl.arange(0, _INPUT_LANES)
            is_value = (offset < value_count) & (offset % row_stride.to(tl.int32) < width)
            values = tl.load(get_pointer(inputs_address, tl.float32) + offset, is_value, 0)  # The CPU needs 0 padding.
            tl.store(get_pointer(host_inputs, tl.float32) + offset, values, offset < value_count)
    _fence_system_memory()
    tl.debug_barrier()
    tl.store(get_pointer(mailbox, tl.int64) + _REQUEST_COUNT, request_number)


@device_function
def wait_for_reply(mailbox: tl.tensor, request_number: tl.tensor, max_poll_count: tl.tensor) -> None:
    """Return when the reply has arrived or the step has stopped. Read the reply with volatile loads.

    A thread ends its wait only for a word in the mailbox, so no thread can time out without the host's knowledge.
    """
    words = get_pointer(mailbox, tl.int64)
    poll_count = tl.full((), 0, tl.int64)
    is_waiting = tl.load(words + _REPLY_COUNT, volatile=True) < request_number
    while is_waiting:
        poll_count += 1
        tl.store(words + _STOP_REASON, _TIMEOUT, poll_count > max_poll_count)
        is_running = tl.load(words + _STOP_REASON, volatile=True) == 0
        is_waiting = is_running & (tl.load(words + _REPLY_COUNT, volatile=True) < request_number)
    _fence_system_memory()
