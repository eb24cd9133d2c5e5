"""Runs a model's steps on the CPU."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import override

from overspill.array_types import Int64Array
from overspill.backends.batch_metadata import BatchShape, copy_input_hidden_states, is_decode_batch
from overspill.backends.cpu.admission_runtime import CpuAdmissionRuntime
from overspill.backends.cpu.graph_builder import CpuStepGraph
from overspill.backends.cpu.ops import CpuOps
from overspill.backends.cpu.step_context import CpuStepContext
from overspill.backends.expert_lease import CpuLease
from overspill.backends.forward_pass import MAX_DRAFT_SHAPE, ForwardPass, list_requested_weights
from overspill.backends.graph_cache import GraphCache, GraphLimits
from overspill.backends.interface import (
    CpuExpertProvider,
    DraftForward,
    EvictionConfig,
    ExpertTables,
    Float32Array,
    SequenceChunk,
)
from overspill.backends.ops import ForwardFunction
from overspill.backends.workspace import EMPTY_BUFFER
from overspill.checkpoint.types import Tensor
from overspill.memory.arena import Arena
from overspill.sizes import round_up

_GRAPH_LIMITS = GraphLimits(small_layer_count=1024, large_graph_count=4)  # A layer takes about 10 KiB.
_DRY_RUN_SHAPE = BatchShape.make_worst_case(1, 1)  # Every shape uses the same arithmetic and weights.


class CpuBackend(CpuAdmissionRuntime):
    """A `ModelRunner`. Construction needs only tensor headers, so memory can be planned before `load` uses any."""

    def __init__(
        self,
        forward: ForwardFunction,
        layer_count: int,
        expert_tables: ExpertTables,
        thread_count: int,
        eviction: EvictionConfig | None = None,
    ) -> None:
        super().__init__(expert_tables, thread_count)
        self.lookahead_layers = 0
        self._model = ForwardPass(forward, layer_count, expert_tables, self.tables.create_subset())
        self._drafter: ForwardPass | None = None
        self._hidden_states = EMPTY_BUFFER  # The latest step's output.
        # The numerics id covers the kernels of a step on one thread, without token eviction. See `backends.numerics`.
        self._build_graph(_DRY_RUN_SHAPE, 0, thread_count=1)
        self.mark_reference_kernels()
        self._model.eviction = eviction
        self._register_pass(self._model, _DRY_RUN_SHAPE)

    def add_drafter(self, draft: DraftForward) -> list[Tensor]:
        self._drafter = ForwardPass.for_drafter(draft, self._expert_tables, self.tables)
        self._model.max_hidden_state_count = draft.max_hidden_state_count
        with list_requested_weights(self._weight_addresses) as tensors:
            self._register_pass(self._drafter, _DRY_RUN_SHAPE._replace(is_draft=True))
        return tensors

    def compute_workspace_bytes(self, token_count: int, sequence_count: int) -> int:
        shapes = [self._model.request_hidden_states(BatchShape.make_worst_case(token_count, sequence_count))]
        if self._drafter:
            shapes.append(MAX_DRAFT_SHAPE)
        return round_up(max(self._build_graph(shape, 0).workspace_bytes for shape in shapes), Arena.granularity_bytes)

    @override
    def start_threads(self, arena: Arena, weight_addresses: dict[Tensor, int], cleanup: ExitStack) -> None:
        self._graph_cache = GraphCache(arena, self._build_graph, _GRAPH_LIMITS)
        cleanup.callback(self.release_workspace)
        super().start_threads(arena, weight_addresses, cleanup)

    def set_lookahead(self, layer_count: int) -> None:
        self.lookahead_layers = layer_count

    def run(self, batch: Sequence[SequenceChunk], experts: CpuExpertProvider) -> Float32Array:
        return self._run_step(
            batch, experts, BatchShape.from_batch(batch, self.lookahead_layers), is_decode_batch(batch)
        )

    def run_draft(self, batch: Sequence[SequenceChunk], experts: CpuExpertProvider) -> Float32Array:
        shape = BatchShape.from_batch(batch, lookahead_layers=0)._replace(is_draft=True)
        return self._run_step(batch, experts, shape, is_decode=shape.logit_count > 0)

    def get_hidden_states(self) -> Float32Array:
        return self._hidden_states.view_on_host()

    def set_spare_bytes(self, size_bytes: int) -> None:
        self._graph_cache.set_spare_bytes(size_bytes)

    def release_workspace(self) -> None:
        self._hidden_states = EMPTY_BUFFER
        self._graph_cache.reset()

    def _run_step(
        self, batch: Sequence[SequenceChunk], experts: CpuExpertProvider, shape: BatchShape, is_decode: bool
    ) -> Float32Array:
        forward_pass = self._get_pass(shape)
        forward_pass.tables.start_reads(batch)
        lease = None
        if is_decode and forward_pass.expert_lookup == "admission":
            # Before the lease, because allocating the workspace can evict experts.
            graph = self._graph_cache.get_graph(shape._replace(expert_lookup="admission"))
            lease = experts.lease_cpu_step(max(graph.max_access_sizes))
        if lease is None:
            graph = self._graph_cache.get_graph(shape._replace(lookahead_layers=0))
        if graph.input_hidden_states.token_count:
            copy_input_hidden_states(batch, graph.input_hidden_states.view_padded_rows())
        self._hidden_states = graph.output_hidden_states
        context = CpuStepContext(self.thread_pool, batch, experts)
        try:
            if lease is None:
                graph.metadata.write(batch, _get_host_address)
                graph.run(context)
            else:
                self._run_leased_graph(graph, context, lease, experts)
        finally:
            self.thread_pool.synchronize()  # Also after an error: the caller may free memory that kernels still use.
        return graph.logits.view_on_host()

    def _run_leased_graph(
        self, graph: CpuStepGraph, context: CpuStepContext, lease: CpuLease, experts: CpuExpertProvider
    ) -> None:
        """The lease ends after the last expert, so that the cache's work overlaps the other threads' output head."""
        self._begin_lease(lease, graph)
        remaining_task_count = 0
        try:
            graph.metadata.write(context.batch, _get_host_address)
            graph.run(context)
            remaining_task_count = graph.tail_task_count
        finally:
            try:
                self.thread_pool.synchronize(remaining_task_count)
            finally:
                experts.end_cpu_lease(self._end_lease())

    def _register_pass(self, forward_pass: ForwardPass, shape: BatchShape) -> None:
        """List the kernels and the weights of `forward_pass` with a dry run."""
        if self._build_graph(shape._replace(expert_lookup="admission"), 0).max_access_sizes:
            forward_pass.expert_lookup = "admission"

    def _get_pass(self, shape: BatchShape) -> ForwardPass:
        return self._drafter if shape.is_draft and self._drafter else self._model

    def _build_graph(self, shape: BatchShape, workspace_address: int, thread_count: int = 0) -> CpuStepGraph:
        forward_pass = self._get_pass(shape)
        resources = self._get_graph_resources()._replace(
            thread_count=thread_count or self._thread_count,
            expert_tables=forward_pass.expert_tables,
            tables=forward_pass.tables,
        )
        builder = CpuOps(shape, workspace_address, resources, forward_pass.layer_count, forward_pass.eviction)
        return builder.finish_graph(forward_pass.forward(builder))


def _get_host_address(table: Int64Array) -> int:
    return table.ctypes.data
