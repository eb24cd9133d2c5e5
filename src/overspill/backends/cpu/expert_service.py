"""Computes the experts that a GPU's kernels request during a step, with no Python and no CUDA call.

It runs the launches of the CPU's own decode step for each layer's experts, so it also admits them into host memory and
reads them from disk. See `expert_mailbox` for the protocol.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, override

import numpy as np

from overspill.backends import expert_mailbox
from overspill.backends.batch_metadata import BatchShape
from overspill.backends.cpu.admission_runtime import CpuAdmissionRuntime
from overspill.backends.cpu.graph_builder import CpuGraphBuilder, CpuStepGraph, RoutingPrediction
from overspill.backends.cpu.jit.kernel_spec import CpuKernelSpec
from overspill.backends.cpu.kernels import expert_requests as kernels
from overspill.backends.cpu.ops.moe import ExpertBuffers, add_admitted_experts
from overspill.backends.expert_lease import CpuLease, CpuLeaseResult
from overspill.backends.expert_mailbox import StopReason
from overspill.backends.interface import ExpertTables
from overspill.backends.specs.moe import MoeSpec
from overspill.backends.workspace import Buffer
from overspill.errors import OverspillError
from overspill.memory.arena import MemoryRange, view_host_memory
from overspill.sizes import INT32_BYTES

_REQUEST_TIMEOUT_S = 600  # A kernel that no dry run listed may be compiled in the middle of a step.
_MIN_THREAD_COUNT = 2  # The engine's thread waits for the GPU, so it cannot serve requests.
_CALIBRATION_ROUNDS = 16


class ServiceReply(NamedTuple):
    request_number: int
    outputs_address: int  # See `ExpertBuffers` for both.
    output_rows_address: int


class ServiceGraphBuilder:
    """Records the CPU's launches for one GPU graph. The mailbox is at the start of its workspace."""

    def __init__(self, builder: CpuGraphBuilder) -> None:
        self._builder = builder
        self._mailbox_address = builder.allocate(8 * expert_mailbox.MAILBOX_WORDS)

    def add_request(
        self, moe: MoeSpec, request_address: int, inputs: Buffer, prediction: RoutingPrediction | None
    ) -> ServiceReply:
        """The reply's memory is valid until the next request is posted. `prediction.address` is ignored."""
        builder = self._builder
        assert builder.resources.admission
        request_number = len(builder.max_access_sizes) + 1
        assignment_count = inputs.token_count * moe.router.top_k
        prediction_count = prediction.token_count * prediction.top_k if prediction else 0
        word_count = expert_mailbox.count_request_words(len(moe.experts), assignment_count, prediction_count)
        routing_stop = word_count - prediction_count
        routing_start = routing_stop - assignment_count
        with builder.scope():
            words_address = builder.allocate(8 * word_count)
            buffers = ExpertBuffers(
                inputs,
                expert_indices_address=words_address + 8 * routing_start,
                outputs_address=builder.allocate(assignment_count * inputs.row_bytes),
                output_rows_address=builder.allocate(INT32_BYTES * assignment_count),
            )
            builder.add_launch(
                CpuKernelSpec.from_function(kernels.receive_request),
                1,
                builder.resources.admission.reader_address,
                self._mailbox_address,
                int(1e6 * _REQUEST_TIMEOUT_S / kernels.SLEEP_US),
                request_number,
                request_address,
                words_address,
                word_count,
                builder.resources.expert_tables.first_expert_index[moe.layer_index],
                routing_start,
                routing_stop,
            )
            if prediction:
                builder.pending_prediction = prediction._replace(address=words_address + 8 * routing_stop)
            add_admitted_experts(builder, moe, buffers, active_experts_address=words_address)
            builder.add_launch(
                CpuKernelSpec.from_function(kernels.send_reply), 1, self._mailbox_address, request_number
            )
        return ServiceReply(request_number, buffers.outputs_address, buffers.output_rows_address)

    def finish_graph(self) -> CpuStepGraph:
        return self._builder.finish_graph(logits=Buffer(0, 0, 0))


class CpuExpertService(CpuAdmissionRuntime):
    idle_spin_count = 100_000  # Longer than the gap between two steps, since a thread needs the GIL to wake.

    def __init__(self, expert_tables: ExpertTables, thread_count: int) -> None:
        super().__init__(expert_tables, max(thread_count, _MIN_THREAD_COUNT))
        self._workspace_address = 0
        self._mailbox = np.zeros(expert_mailbox.MAILBOX_WORDS, np.int64)

    def set_workspace(self, address: int) -> None:
        """Use pinned memory that holds every graph's `workspace_bytes`. Pass 0 before that memory is freed."""
        self._workspace_address = address
        self._mailbox = np.zeros_like(self._mailbox)
        if address:
            self._mailbox = np.frombuffer(view_host_memory(address, self._mailbox.nbytes), np.int64)

    def create_graph_builder(self, first_expert_index: dict[int, int]) -> ServiceGraphBuilder:
        """`first_expert_index` is by the layer indices of the graph's forward function."""
        shape = BatchShape(0, 0, 0, 0)  # Experts read no batch metadata.
        expert_tables = self._expert_tables._replace(first_expert_index=first_expert_index)
        resources = self._get_graph_resources()._replace(expert_tables=expert_tables)
        return ServiceGraphBuilder(CpuGraphBuilder(shape, self._workspace_address, resources, 0, None))

    @contextmanager
    def serve_step(
        self, graph: CpuStepGraph, lease: CpuLease, end_lease: Callable[[CpuLeaseResult], None]
    ) -> Iterator[None]:
        """Answer requests during the body, after which the GPU must be idle. `end_lease` is called in every case."""
        self._mailbox[:] = 0
        self._begin_lease(lease, graph)
        try:
            self.thread_pool.synchronize()  # It raises if `cancel` wrote to the mailbox before the reset.
            ((commands, _),) = graph.segments
            self.thread_pool.submit(commands)
            yield
        finally:
            has_timed_out = self._mailbox[expert_mailbox.STOP_REASON] == StopReason.TIMEOUT
            self._mailbox[expert_mailbox.STOP_REASON] = StopReason.STEP_ENDED
            try:
                self.thread_pool.synchronize()
            finally:
                end_lease(self._end_lease())
        if has_timed_out:
            raise OverspillError("a step timed out while the GPU and the CPU exchanged experts: check the disk")

    @override
    def cancel(self) -> None:
        super().cancel()
        self._mailbox[expert_mailbox.STOP_REASON] = StopReason.STEP_ENDED  # No reply will be sent.

    def measure_expert_bytes_per_s(self, moe: MoeSpec, zeros: MemoryRange) -> float:
        """Time requests for one expert, with `zeros` as its weights and its input. No expert may be in host memory.

        Most layers give the CPU at most one, so a request's latency counts in full.
        """
        tables = self._expert_tables
        top_k = moe.router.top_k
        expert_indices = tables.first_expert_index[moe.layer_index] + np.arange(top_k)
        slot_bytes = tables.slot_bytes[int(expert_indices[0])]
        request = np.zeros(expert_mailbox.count_request_words(len(moe.experts), top_k, 0), np.int64)
        request[:2] = 1, expert_indices[0]
        request[-top_k:] = expert_indices
        builder = self.create_graph_builder(tables.first_expert_index)
        builder.add_request(moe, request.ctypes.data, Buffer(zeros.address, 1, moe.experts[0].gate.shape[1]), None)
        graph = builder.finish_graph()
        durations_s = []
        for slot_indices in np.arange(_CALIBRATION_ROUNDS * top_k).reshape(-1, top_k):
            slot_offsets = slot_bytes * (slot_indices % (zeros.size_bytes // slot_bytes))
            tables.slot_addresses[expert_indices] = zeros.address + slot_offsets
            start_time = time.perf_counter()
            with self.serve_step(graph, CpuLease(None, None), lambda _: None):
                self._mailbox[expert_mailbox.REQUEST_COUNT] = 1
                while not self._mailbox[expert_mailbox.REPLY_COUNT]:  # As in a step, this thread runs no task.
                    time.sleep(0)
                durations_s.append(time.perf_counter() - start_time)
        tables.slot_addresses[expert_indices] = 0
        return slot_bytes / float(np.median(durations_s))
