"""The CPU's side of `expert_mailbox`."""

from overspill.backends import expert_mailbox
from overspill.backends.cpu.jit.ir_builder import Value, Variable
from overspill.backends.cpu.jit.kernel_spec import TaskBuilder
from overspill.backends.cpu.jit.records import ArrayView
from overspill.backends.cpu.kernels.expert_reads import ExpertReader, ReaderState
from overspill.backends.expert_mailbox import StopReason

SLEEP_US = 50
_SPIN_COUNT = 50_000  # About a millisecond, which is longer than a GPU needs for a layer.


def receive_request(
    task: TaskBuilder,
    reader_address: Value,
    mailbox_address: Value,
    max_sleep_count: Value,
    request_number: Value,
    request: Value,
    target: Value,
    word_count: Value,
    first_expert_index: Value,
    routing_start: Value,
    routing_stop: Value,
) -> None:
    """Wait for a request, and copy it to `target`. If the step stops first, write a valid request for no expert.

    The request's words from `routing_start` to `routing_stop` are the assignments' expert indices.
    """
    reader = ExpertReader(task, ReaderState(reader_address))
    mailbox = ArrayView(mailbox_address)
    stop_reason = mailbox.get_address(expert_mailbox.STOP_REASON)

    def is_missing() -> Value:
        return mailbox.get_address(expert_mailbox.REQUEST_COUNT).load_acquire() < request_number

    poll_count = Variable(task.make_constant(0))
    with task.while_loop(lambda: is_missing() & stop_reason.load_acquire().equals(StopReason.NONE)):
        reader.poll_if_busy()  # Prefetches continue during the GPU's work.
        task.emit_spin_hint()
        poll_count.value += 1
        with task.if_then(poll_count.value > _SPIN_COUNT):
            task.call_address(reader.state.sleep, task.make_constant(SLEEP_US))
            with task.if_then(poll_count.value > max_sleep_count + _SPIN_COUNT):
                stop_reason.store_release(StopReason.TIMEOUT)
    # After a timeout the GPU routes invalid activations, whose experts must not displace others.
    is_empty = is_missing() | stop_reason.load_acquire().equals(StopReason.TIMEOUT)
    with task.for_range(0, word_count) as index:
        empty_word = (index < routing_stop).select(first_expert_index, expert_mailbox.NO_PREDICTION)
        empty_word = (index < routing_start).select(0, empty_word)
        ArrayView(target)[index] = is_empty.select(empty_word, ArrayView(request)[index])


def send_reply(task: TaskBuilder, mailbox_address: Value, request_number: Value) -> None:
    ArrayView(mailbox_address).get_address(expert_mailbox.REPLY_COUNT).store_release(request_number)
