"""Performs the loads that admission lists, through the interface of Linux AIO, between the tasks of compute threads.

A load is a few reads, its *parts*, in the order in which kernels need them. A part is submitted, then arrives, and is
then *finished*: checked in order, and passed to Python if it is short or if the store must verify or decrypt it. Any
thread may do any of this. Timing decides when a part is read, and never what is cached.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from overspill.backends.cpu.jit.ir_builder import Operand, Value, Variable
from overspill.backends.cpu.jit.kernel_spec import TaskBuilder
from overspill.backends.cpu.jit.records import ArrayView, AtomicField, Field, InlineArrayField, Record
from overspill.backends.cpu.kernels.admission import AdmissionState, LoadState, SlotLoad
from overspill.backends.expert_lease import MAX_SLOT_PARTS
from overspill.platform.linux_aio import IO_EVENT_RESULT_WORD, IO_EVENT_WORDS, IOCB_READ_WORD, IOCB_WORDS

_EVENTS_PER_CALL = 16
# One waiting thread blocks for the next part. The others sleep for as long as the fastest disk would need for the bytes
# in flight, so they seldom wake in vain, and the disk is never idle because of them.
_MAX_DISK_BYTES_PER_US = 16_000
_MIN_SLEEP_US = 20


class Part(Record):
    """A row of `SlotReads.parts`."""

    descriptor = Field()
    slot_offset = Field()
    size_bytes = Field()
    file_offset = Field()


class Transfer(Record):
    """The progress of the load with the same index. It starts as zeros."""

    submitted_count = AtomicField()
    in_flight_count = AtomicField()
    finished_count = AtomicField()
    has_failed = AtomicField()
    finish_lock = AtomicField()
    results = InlineArrayField(MAX_SLOT_PARTS)  # By part: 1 + the bytes that were read, or 0 until it has arrived.


class ReaderState(Record):
    admission = Field()
    transfers = Field()
    # The fields of `SlotReads` and of its `AioCalls`.
    parts = Field()
    parts_per_expert = Field()
    part_counts = Field()
    needs_verification = Field()
    is_verification_serial = Field()
    syscall = Field()
    context = Field()
    submit_number = Field()
    get_events_number = Field()
    finish_part = Field()  # int64 (load index, part index, byte count), which returns 0 if the part is valid.
    sleep = Field()  # void (microseconds)
    poll_count = Field()  # How often a waiting thread polls before it blocks.
    max_in_flight_bytes = InlineArrayField(2)  # By `LoadState`: a part is submitted while fewer are in flight.
    timeouts = InlineArrayField(4)  # Two `struct timespec`s: zero, and the longest that a thread blocks.

    is_aborted = AtomicField()  # A demanded load has failed, or the step was cancelled.
    first_open_index = AtomicField()  # Earlier loads need no more work.
    in_flight_bytes = AtomicField()
    submitted_bytes = Field()
    wait_ticks = AtomicField()  # Summed over threads, in the unit of `read_clock`.
    finish_lock = AtomicField()  # With `is_verification_serial`, it replaces each `Transfer.finish_lock`.
    submit_lock = AtomicField()
    iocb = InlineArrayField(IOCB_WORDS + 1)  # It is followed by a pointer to it.
    events_lock = AtomicField()
    events = InlineArrayField(IO_EVENT_WORDS * _EVENTS_PER_CALL)


def poll_reads(task: TaskBuilder, reader_address: Value) -> None:
    ExpertReader(task, ReaderState(reader_address)).poll_if_busy()


def drain_reads(task: TaskBuilder, reader_address: Value) -> None:
    """Wait for the reads in flight, and submit no more. No other kernel may be running."""
    state = ReaderState(reader_address)
    with task.while_loop(lambda: state.in_flight_bytes.load_acquire() > 0):
        ExpertReader(task, state).collect_events(task.make_constant(1))


def read_clock(task: TaskBuilder) -> Value:
    return task.read_clock()


class ExpertReader:
    """Emits the code that advances loads."""

    def __init__(self, task: TaskBuilder, state: ReaderState) -> None:
        self.state = state
        self.admission = AdmissionState(state.admission)
        self._task = task

    def poll_if_busy(self) -> None:
        """Collect the parts that have arrived, and submit more. It never waits for the disk or for a lock."""
        state = self.state
        with self._task.if_then(state.first_open_index.load_acquire() < self.admission.load_count):
            with self._try_lock(state.events_lock):
                self.collect_events(self._task.make_constant(0))
            self._submit_parts()

    def verify_demanded_parts(self) -> None:
        """Verify the demanded parts that have arrived, so that this overlaps the tasks of other threads."""
        has_finished = Variable(self.state.needs_verification > 0)
        with self._task.while_loop(lambda: has_finished.value):
            has_finished.value = self._finish_one_part(LoadState.DEMANDED)
            self.poll_if_busy()

    def wait_for_parts(self, load_index: Value, is_whole: Value) -> None:
        """Work on any load until this one has its gate and up matrices, or with `is_whole` all. See `is_aborted`."""
        task = self._task
        state = self.state
        transfer = self.get_transfer(load_index)
        required_count = self._get_part_count(self.get_load(load_index), is_whole.select(1, 0))

        def is_waiting() -> Value:
            return (transfer.finished_count.load_acquire() < required_count) & state.is_aborted.load_acquire().equals(0)

        with task.if_then(is_waiting()):
            start_ticks = task.read_clock()
            idle_count = Variable(task.make_constant(0))
            with task.while_loop(is_waiting):
                with task.if_then(transfer.has_failed.load_acquire() > 0):
                    state.is_aborted.store_release(1)
                may_block = idle_count.value > state.poll_count
                has_polled = Variable(task.make_constant(0))
                with self._try_lock(state.events_lock):
                    # While this thread holds the lock, no other can collect the part that it would block for.
                    is_missing = self._get_next_result(transfer, required_count - 1).equals(0)
                    self.collect_events((may_block & is_missing).select(1, 0))
                    has_polled.value = is_missing.select(1, 0)
                self._submit_parts()
                idle_count.value = self._finish_one_part(LoadState.PREDICTED).select(0, idle_count.value + 1)
                with task.if_then(may_block & has_polled.value.equals(0) & is_waiting()):
                    backlog_us = state.in_flight_bytes.load_acquire() // _MAX_DISK_BYTES_PER_US
                    task.call_address(state.sleep, backlog_us.max(_MIN_SLEEP_US))
                task.emit_spin_hint()
            state.wait_ticks.add_atomically(task.read_clock() - start_ticks)

    def is_open(self, load_index: Value) -> Value:
        """Return whether the load has a part in flight, or one that may yet be submitted or finished."""
        load = self.get_load(load_index)
        transfer = self.get_transfer(load_index)
        is_incomplete = transfer.finished_count.load_acquire() < self._get_part_count(load)
        is_needed = (load.state < LoadState.CANCELLED) & transfer.has_failed.load_acquire().equals(0)
        return (is_incomplete & is_needed) | (transfer.in_flight_count.load_acquire() > 0)

    def get_load(self, load_index: Value) -> SlotLoad:
        return SlotLoad.from_array(self.admission.loads, load_index)

    def get_transfer(self, load_index: Value) -> Transfer:
        return Transfer.from_array(self.state.transfers, load_index)

    @contextmanager
    def for_each_recent_load(self) -> Iterator[Value]:
        """Yield the index of every open load, and of some closed ones."""
        with self._task.for_range(self.state.first_open_index.load_acquire(), self.admission.load_count) as load_index:
            yield load_index

    def collect_events(self, min_count: Value) -> None:
        """Record the parts that have arrived. With a `min_count` of 1, block until one has, or until the timeout."""
        task = self._task
        state = self.state
        with task.if_then(state.in_flight_bytes.load_acquire() > 0):
            event_count = task.call_address(  # It is -1 after a signal, and the caller then tries again.
                state.syscall,
                state.get_events_number,
                state.context,
                min_count,
                task.make_constant(_EVENTS_PER_CALL),
                state.events.get_address(0),
                state.timeouts.get_address(2 * min_count),
            )
            with task.for_range(0, event_count * IO_EVENT_WORDS, IO_EVENT_WORDS) as word_index:
                self._record_arrival(state.events[word_index], state.events[word_index + IO_EVENT_RESULT_WORD].max(0))

    def _record_arrival(self, request_id: Value, byte_count: Operand) -> None:
        load_index = request_id // MAX_SLOT_PARTS
        part_index = request_id % MAX_SLOT_PARTS
        transfer = self.get_transfer(load_index)
        transfer.results.get_address(part_index).store_release(byte_count + 1)
        transfer.in_flight_count.add_atomically(-1)
        self.state.in_flight_bytes.add_atomically(0 - self._get_part(self.get_load(load_index), part_index).size_bytes)

    def _submit_parts(self) -> None:
        """Submit demanded parts, and then predicted ones, each up to their `max_in_flight_bytes`."""
        task = self._task
        state = self.state
        with self._try_lock(state.submit_lock):
            with self.for_each_recent_load() as load_index:
                is_first = load_index.equals(state.first_open_index.load_acquire())
                with task.if_then(is_first & (self.is_open(load_index) ^ 1)):
                    state.first_open_index.store_release(load_index + 1)
            with task.for_range(0, LoadState.CANCELLED) as load_state, self.for_each_recent_load() as load_index:
                load = self.get_load(load_index)
                submitted_count = self.get_transfer(load_index).submitted_count

                def may_submit() -> Value:
                    has_capacity = state.in_flight_bytes.load_acquire() < state.max_in_flight_bytes[load_state]
                    return has_capacity & (submitted_count.load_acquire() < self._get_part_count(load))

                with (
                    task.if_then(load.state.equals(load_state) & may_submit()),
                    task.if_then(self._is_slot_idle(load_index)),
                    task.while_loop(may_submit),
                ):
                    self._submit_next_part(load_index)

    def _is_slot_idle(self, load_index: Value) -> Value:
        """Return whether no cancelled load is still reading into this load's slot."""
        slot = self.get_load(load_index).slot
        in_flight_count = Variable(self._task.make_constant(0))
        with (
            self._task.for_range(self.state.first_open_index.load_acquire(), load_index) as earlier_index,
            self._task.if_then(self.get_load(earlier_index).slot.equals(slot)),
        ):
            in_flight_count.value += self.get_transfer(earlier_index).in_flight_count.load_acquire()
        return in_flight_count.value.equals(0)

    def _submit_next_part(self, load_index: Value) -> None:
        """A part that the system refuses arrives with 0 bytes, and is read synchronously when it is finished."""
        task = self._task
        state = self.state
        load = self.get_load(load_index)
        transfer = self.get_transfer(load_index)
        part_index = transfer.submitted_count.add_atomically(1)
        part = self._get_part(load, part_index)
        request_id = load_index * MAX_SLOT_PARTS + part_index
        iocb = state.iocb
        iocb[0] = request_id
        words = part.descriptor << 32, load.slot + part.slot_offset, part.size_bytes, part.file_offset
        for word_index, word in enumerate(words, IOCB_READ_WORD):
            iocb[word_index] = word
        iocb[IOCB_WORDS] = iocb.get_address(0)
        transfer.in_flight_count.add_atomically(1)
        state.in_flight_bytes.add_atomically(part.size_bytes)
        state.submitted_bytes += part.size_bytes
        one = task.make_constant(1)
        arguments = state.submit_number, state.context, one, iocb.get_address(IOCB_WORDS), one, one
        with task.if_then(task.call_address(state.syscall, *arguments) < 1):
            self._record_arrival(request_id, 0)

    def _finish_one_part(self, last_state: LoadState) -> Value:
        """Finish the next part of the first load that has one, with demanded loads first. Return whether any had."""
        task = self._task
        state = self.state
        has_finished = Variable(task.make_constant(0))
        with task.for_range(0, last_state + 1) as load_state, self.for_each_recent_load() as load_index:
            load = self.get_load(load_index)
            transfer = self.get_transfer(load_index)
            finish_lock = (state.is_verification_serial > 0).select(state.finish_lock, transfer.finish_lock)

            def has_arrived_part() -> Value:
                part_count = self._get_part_count(load)
                is_incomplete = transfer.finished_count.load_acquire() < part_count
                has_arrived = self._get_next_result(transfer, part_count - 1) > 0
                return is_incomplete & has_arrived & transfer.has_failed.load_acquire().equals(0)

            with (
                task.if_then(has_finished.value.equals(0) & load.state.equals(load_state) & has_arrived_part()),
                self._try_lock(finish_lock),
                task.if_then(has_arrived_part()),
            ):
                has_finished.value = task.make_constant(1)
                part_index = transfer.finished_count.load_acquire()
                byte_count = transfer.results[part_index] - 1
                is_short = byte_count < self._get_part(load, part_index).size_bytes
                error = Variable(task.make_constant(0))
                with task.if_then(is_short | (state.needs_verification > 0)):
                    error.value = task.call_address(state.finish_part, load_index, part_index, byte_count)
                transfer.has_failed.store_release(error.value)
                transfer.finished_count.store_release(error.value.equals(0).select(part_index + 1, part_index))
        return has_finished.value > 0

    def _get_next_result(self, transfer: Transfer, max_part_index: Value) -> Value:
        """Return the result of the first unfinished part, or of `max_part_index` if that is finished too."""
        part_index = transfer.finished_count.load_acquire().min(max_part_index)
        return transfer.results.get_address(part_index).load_acquire()

    def _get_part(self, load: SlotLoad, part_index: Value) -> Part:
        return Part.from_array(self.state.parts, load.expert_index * self.state.parts_per_expert + part_index)

    def _get_part_count(self, load: SlotLoad, column: Operand = 1) -> Value:
        return ArrayView(self.state.part_counts)[2 * load.expert_index + column]

    @contextmanager
    def _try_lock(self, lock: Value) -> Iterator[None]:
        """Run the body only if no other thread holds `lock`."""
        with self._task.if_then(lock.load_acquire().equals(0)), self._task.if_then(lock.compare_and_swap(0, 1)):
            yield
            lock.store_release(0)
