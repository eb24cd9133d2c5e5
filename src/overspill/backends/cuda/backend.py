"""Runs a model's steps on a GPU, with the CPU computing some of the experts that the GPU lacks."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import triton
from numpy.typing import NDArray

from overspill.backends.batch_metadata import BatchShape, ExpertLookup
from overspill.backends.cpu.expert_service import CpuExpertService
from overspill.backends.cuda.allocators import GpuArena, PinnedArena
from overspill.backends.cuda.bandwidth import MAX_PROBE_BYTES, measure_bandwidth
from overspill.backends.cuda.device import Device, MemcpyKind, StreamKind
from overspill.backends.cuda.graph_builder import SMALL_BATCH_TOKENS, CudaGraphResources
from overspill.backends.cuda.interpreter_device import InterpreterDevice
from overspill.backends.cuda.kernel_digest import hash_kernels
from overspill.backends.cuda.kernels.dequantize_codegen import get_all_grids
from overspill.backends.cuda.kernels.kernel_spec import CudaKernelSpec
from overspill.backends.cuda.mapped_buffer import MappedBuffer
from overspill.backends.cuda.ops import CudaOps
from overspill.backends.cuda.ops.greedy import add_greedy_launch, read_greedy_tokens
from overspill.backends.cuda.runtime import CudaRuntime
from overspill.backends.cuda.step_context import CudaStepContext
from overspill.backends.cuda.step_graph import CudaStepGraph
from overspill.backends.cuda.weight_upload import (
    align_device_bytes,
    get_device_bytes,
    get_staging_bytes,
    read_host_vector,
    upload_weights,
)
from overspill.backends.expert_lease import LOOKAHEAD_LAYERS, CpuLeaseResult, StepLease, StepLeaseRequest, StepResult
from overspill.backends.forward_pass import MAX_DRAFT_SHAPE, ForwardPass, list_requested_weights
from overspill.backends.graph_cache import GraphCache, GraphLimits
from overspill.backends.interface import (
    DraftForward,
    EvictionConfig,
    ExpertTables,
    Float32Array,
    GpuExpertProvider,
    SequenceChunk,
    StepOutput,
)
from overspill.backends.ops import ForwardFunction
from overspill.backends.row_tables.table_set import TableSet
from overspill.backends.specs.moe import MoeSpec
from overspill.backends.workspace import EMPTY_BUFFER, Buffer, Workspace
from overspill.checkpoint.types import Tensor
from overspill.errors import DeviceError
from overspill.memory.arena import Arena
from overspill.sizes import round_up
from overspill.storage.weight_reader import WeightReader

_MAX_COMPILE_THREADS = 4  # Each one uses RAM from the reserve.
# Each batch size has its own graph, so that no step computes padding. A layer takes about 40 KiB of RAM.
_GRAPH_LIMITS = GraphLimits(small_layer_count=1536, large_graph_count=16)


def open_device() -> Device:
    if triton.knobs.runtime.interpret:
        return InterpreterDevice()
    from overspill.backends.cuda.driver import CudaDevice

    return CudaDevice()


class CudaBackend:
    """A `ModelRunner`. Construction needs only tensor headers, so memory can be planned before `load` uses any."""

    def __init__(
        self,
        device: Device,
        forward: ForwardFunction,
        layer_count: int,
        expert_tables: ExpertTables,
        thread_count: int,
        eviction: EvictionConfig | None,
        max_shape: BatchShape,
    ) -> None:
        """`max_shape` is the largest step that will run, with logits for all of its tokens."""
        self.device = device
        self.lookahead_layers = 0
        self.host_slot_addresses = np.zeros_like(expert_tables.slot_addresses)  # The host tier's slot table.
        self.tables = TableSet()
        self._model = ForwardPass(forward, layer_count, expert_tables, self.tables.create_subset())
        self._drafter: ForwardPass | None = None
        self._max_shape = max_shape
        self._expert_tables = expert_tables
        self._compile_thread_count = min(thread_count, _MAX_COMPILE_THREADS)
        host_tables = expert_tables._replace(slot_addresses=self.host_slot_addresses)
        self._service = CpuExpertService(host_tables, thread_count)
        self._cpu_share = 0
        self._hidden_states = EMPTY_BUFFER  # The latest step's output, in host memory.

        # Dry runs fill these three, and `load` sets their values.
        self.kernels: dict[CudaKernelSpec, None] = {}  # An ordered set.
        self._weight_addresses: dict[Tensor, int] = defaultdict(int)
        self._host_vectors: dict[Tensor, Float32Array | None] = {}

        matrix_offsets = np.ascontiguousarray(expert_tables.matrix_offsets.swapaxes(0, 1))
        self._constant_tables: list[NDArray[Any]] = [get_all_grids(), matrix_offsets]
        self._constant_table_addresses = [0, 0]
        self._mapped_buffer = MappedBuffer(0, 0, 0)
        self._service_workspace = MappedBuffer(0, 0, 0)

        self._mapped_bytes = 0
        self._service_workspace_bytes = 0
        self._hidden_state_bytes = 0  # The most that one step of the model downloads.
        self._draft_output_bytes = 0

        # The numerics id must depend on neither `max_shape`, token eviction nor a drafter. See `backends.numerics`.
        self._moe_specs = self._record_graph(BatchShape.make_worst_case(1, 1), 0).moe_specs
        self._model.max_top_k = _get_max_top_k(self._moe_specs)
        graphs = self._run_dry(_list_reference_shapes())
        self._reference_kernels = list(self.kernels)
        self._service.mark_reference_kernels()
        if eviction is not None:
            self._model.eviction = eviction
            self.kernels.clear()
            graphs = self._run_dry(_list_reference_shapes())
        self._run_dry([max_shape._replace(logit_count=1), max_shape._replace(is_greedy=True)])
        self._logit_row_bytes = graphs[0].logits.row_bytes
        self.decode_kernel_count = sum(len(launch_list.launches) for launch_list, _ in graphs[0].segments)

    def add_drafter(self, draft: DraftForward) -> list[Tensor]:
        self._drafter = ForwardPass.for_drafter(draft, self._expert_tables, self.tables)
        if draft.max_hidden_state_count:
            self._model.max_hidden_state_count = draft.max_hidden_state_count
            (graph,) = self._run_dry([self._model.request_hidden_states(self._max_shape._replace(logit_count=1))])
            self._hidden_state_bytes = graph.output_hidden_states.size_bytes
        with list_requested_weights(self._weight_addresses) as tensors:
            graph = self._record_graph(MAX_DRAFT_SHAPE, 0)
            self._drafter.max_top_k = _get_max_top_k(graph.moe_specs)
            self._draft_output_bytes = graph.logits.size_bytes + graph.output_hidden_states.size_bytes
            self._run_dry(_list_draft_shapes())
        return tensors

    @property
    def resident_tensors(self) -> list[Tensor]:
        return list(self._weight_addresses)

    @property
    def resident_bytes(self) -> int:
        table_bytes = sum(align_device_bytes(table.nbytes) for table in self._constant_tables)
        weight_bytes = sum(map(get_device_bytes, self._weight_addresses))
        return round_up(table_bytes + self._mapped_bytes + weight_bytes, Arena.granularity_bytes)

    def compute_workspace_bytes(self, token_count: int, sequence_count: int) -> int:
        shapes = [self._model.request_hidden_states(BatchShape.make_worst_case(token_count, sequence_count))]
        if self._drafter:
            shapes.append(MAX_DRAFT_SHAPE)
        return round_up(max(self._build_graph(shape, 0).workspace_bytes for shape in shapes), Arena.granularity_bytes)

    def compute_host_bytes(self, logit_count: int) -> int:
        """Return the peak use of the host arena, during loading or in a step with `logit_count` rows of logits."""
        mapped_bytes = self._mapped_bytes + self._service_workspace_bytes
        staging_bytes = get_staging_bytes([*self._weight_addresses, *self._host_vectors])
        output_bytes = logit_count * self._logit_row_bytes + self._hidden_state_bytes
        transient_bytes = max(output_bytes, self._draft_output_bytes, staging_bytes)
        slab_bytes = sum(round_up(size, Arena.granularity_bytes) for size in (mapped_bytes, transient_bytes))
        return self._service.resident_bytes + self.tables.host_bytes + slab_bytes

    def get_numerics_id(self) -> str:
        """Valid only after `compile_kernels`."""
        kernel_digest = hash_kernels(self._reference_kernels)
        return self.device.get_numerics_id() + self._service.get_numerics_id() + kernel_digest

    def compile_kernels(self, cache_dir: Path, notify: Callable[[str], None]) -> None:
        self._service.compile_kernels(cache_dir, notify)
        notify(f"Preparing {len(self.kernels)} kernels for {self.device.name}; only the first start compiles them")
        try:
            with ThreadPoolExecutor(self._compile_thread_count) as pool:
                list(pool.map(self.device.compile_kernel, self.kernels))
        except Exception as error:
            last_line = str(error).strip().rpartition("\n")[2]
            cause = last_line or type(error).__name__
            raise DeviceError(f"Triton cannot compile for {self.device.name}: {cause:.300}") from error

    def load(self, gpu_arena: GpuArena, host_arena: PinnedArena, reader: WeightReader, cleanup: ExitStack) -> None:
        """Allocate the resident memory, load the weights and start the CPU's threads. `cleanup` undoes all of it."""
        self._host_arena = host_arena
        mapped_slab = host_arena.allocate(self._mapped_bytes + self._service_workspace_bytes)
        cleanup.callback(host_arena.free, mapped_slab)
        mapped_device_address = host_arena.get_device_address(mapped_slab)
        if not mapped_device_address:
            raise DeviceError("no RAM can be pinned for the GPU: free some, or use --device cpu")
        self._runtime = CudaRuntime(gpu_arena)
        cleanup.callback(self._runtime.close)

        # The resident slab has the constant tables, the mapped buffer's mirror, and then the weights.
        resident_slab = gpu_arena.allocate(self.resident_bytes)
        cleanup.callback(gpu_arena.free, resident_slab)
        address = resident_slab.address
        for index, table in enumerate(self._constant_tables):
            self._constant_table_addresses[index] = address
            if table.size:
                gpu_arena.copy(address, table.ctypes.data, table.nbytes).wait()
            address += align_device_bytes(table.nbytes)
        self._mapped_buffer = MappedBuffer(mapped_slab.address, mapped_device_address, mirror_address=address)
        self._service_workspace = self._mapped_buffer.offset_by(self._mapped_bytes)._replace(mirror_address=0)
        self._service.set_workspace(self._service_workspace.host_address)
        cleanup.callback(self._service.set_workspace, 0)
        address += self._mapped_bytes
        self._weight_addresses = upload_weights(self._weight_addresses, reader, gpu_arena, host_arena, address)
        self._host_vectors = {vector: read_host_vector(vector, reader, host_arena) for vector in self._host_vectors}
        self.tables.open(host_arena, reader.open_row_reader, cleanup)

        self._graph_cache = GraphCache(gpu_arena, self._build_graph, _GRAPH_LIMITS)
        self._host_outputs = Workspace(host_arena)
        cleanup.callback(self.release_workspace)
        self._service.load(host_arena, reader, cleanup)

    def set_lookahead(self, layer_count: int) -> None:
        self.lookahead_layers = layer_count

    def set_cpu_share(self, cpu_share: int) -> None:
        """Have the CPU compute this many of every `CPU_SHARE_DENOMINATOR` misses that are in pinned RAM."""
        self._cpu_share = cpu_share
        self._graph_cache.reset()

    def measure_expert_rates(self) -> tuple[float, float]:
        """Return the bytes of experts per second that the CPU computes, and that the link copies.

        The model must have experts, and none may be cached yet.
        """
        host_arena = self._host_arena
        zeros = host_arena.allocate(
            min(max(MAX_PROBE_BYTES, *self._expert_tables.slot_bytes), host_arena.max_slab_bytes)
        )
        try:
            host_arena.clear(*zeros)  # Untouched pages may all be the same physical page.
            link_bytes_per_s = measure_bandwidth(self._runtime.arena, zeros).link_bytes_per_s
            return self._service.measure_expert_bytes_per_s(self._moe_specs[0], zeros), link_bytes_per_s
        finally:
            host_arena.free(zeros, is_cleared=True)

    def run(self, batch: Sequence[SequenceChunk], experts: GpuExpertProvider) -> StepOutput:
        return self._run_step(batch, experts, BatchShape.from_batch(batch, self.lookahead_layers))

    def run_draft(self, batch: Sequence[SequenceChunk], experts: GpuExpertProvider) -> StepOutput:
        return self._run_step(batch, experts, BatchShape.from_batch(batch, lookahead_layers=0)._replace(is_draft=True))

    def get_hidden_states(self) -> Float32Array:
        return self._hidden_states.view_on_host()

    def set_spare_bytes(self, size_bytes: int) -> None:
        self._graph_cache.set_spare_bytes(size_bytes)

    def release_workspace(self) -> None:
        self._hidden_states = EMPTY_BUFFER
        self._graph_cache.reset()
        self._host_outputs.release()

    def cancel(self) -> None:
        self._runtime.cancel()
        self._service.cancel()

    def _run_step(self, batch: Sequence[SequenceChunk], experts: GpuExpertProvider, shape: BatchShape) -> StepOutput:
        forward_pass = self._get_pass(shape)
        forward_pass.tables.start_reads(batch)
        is_greedy = shape.logit_count > 0 and all(chunk.is_greedy for chunk in batch if chunk.logit_count)
        may_lease = forward_pass.max_top_k > 0 and shape.token_count <= SMALL_BATCH_TOKENS
        shape = shape._replace(is_greedy=is_greedy, expert_lookup=forward_pass.expert_lookup if may_lease else "host")
        # Allocate before leasing, because an allocation can evict experts. Every lookup needs the same workspace.
        graph = self._graph_cache.get_graph(shape)
        output_bytes = graph.logits.size_bytes + graph.output_hidden_states.size_bytes
        if new_bytes := self._host_outputs.choose_new_size(max(output_bytes, 1), is_recurring=shape.is_recurring):
            self._host_outputs.resize(new_bytes)
        hidden_states_address = self._host_outputs.address + graph.logits.size_bytes
        self._hidden_states = graph.output_hidden_states._replace(address=hidden_states_address)
        lease = None
        if may_lease:
            request = StepLeaseRequest(
                assignment_count=shape.token_count * forward_pass.max_top_k,
                translate=self._host_arena.translate_addresses,
                allows_misses=not shape.host_driven_tile_count,  # Offloading KV allocates host memory during a step.
                has_cpu_share=self._cpu_share > 0,
            )
            lease = experts.lease_step(request)
            forward_pass.expert_lookup = _get_expert_lookup(lease)

        context = CudaStepContext(self._runtime, batch, experts)
        if lease:
            try:
                graph = self._graph_cache.get_variant(shape._replace(expert_lookup=forward_pass.expert_lookup))
            except BaseException:
                if lease.cpu_lease:
                    experts.end_cpu_lease(CpuLeaseResult.for_unused_lease(lease.cpu_lease))
                raise
            self._run_leased_step(graph, context, lease)
        else:
            graph = self._graph_cache.get_graph(shape._replace(expert_lookup="host", lookahead_layers=0))
            try:
                self._launch_step(graph, context)
            finally:
                self.device.record_event(StreamKind.COMPUTE).wait()
        forward_pass.tables.raise_deferred_error()
        if graph.greedy_tokens:
            return read_greedy_tokens(graph.greedy_tokens, shape.logit_count)
        return graph.logits._replace(address=self._host_outputs.address).view_on_host()

    def _launch_step(self, graph: CudaStepGraph, context: CudaStepContext) -> None:
        """Enqueue the step's kernels and the download of its logits and hidden states."""
        graph.write_inputs(context)
        graph.run(context)
        if not graph.greedy_tokens:
            self._download_buffer(self._host_outputs.address, graph.logits)
        self._download_buffer(self._hidden_states.address, graph.output_hidden_states)

    def _download_buffer(self, target_address: int, source: Buffer) -> None:
        if source.token_count:
            self.device.copy(StreamKind.COMPUTE, MemcpyKind.D2H, target_address, source.address, source.size_bytes)

    def _run_leased_step(self, graph: CudaStepGraph, context: CudaStepContext, lease: StepLease) -> None:
        """Upload the lease's tables, run the step, and give the expert cache the tables that the kernels changed."""
        tables = graph.admission_tables
        assert tables
        with ExitStack() as lease_cleanup, ExitStack() as service_cleanup:  # The CPU stops before any table changes.
            if lease.cpu_lease and graph.service_graph:
                end_cpu_lease = context.experts.end_cpu_lease
                service_cleanup.enter_context(
                    self._service.serve_step(graph.service_graph, lease.cpu_lease, end_cpu_lease)
                )
            tables.upload(self.device, lease)
            self._launch_leased_graph(graph, context, lease)
            tables.download(self.device, lease)
            step_event = self.device.record_event(StreamKind.COMPUTE)
            try:
                if lease.victims:
                    context.experts.rank_victims()
            finally:
                step_event.wait()
                lease_cleanup.callback(self._end_lease, context.experts, tables.read_result(lease))

    def _launch_leased_graph(self, graph: CudaStepGraph, context: CudaStepContext, lease: StepLease) -> None:
        try:
            self._launch_step(graph, context)
        except BaseException as error:
            self.device.record_event(StreamKind.COMPUTE).wait()
            if lease.victims and not self._runtime.is_cancelled:
                # Kernels may have overwritten victims' slots, so the host's slot table can no longer be trusted.
                cause = type(error).__name__
                raise DeviceError(
                    f"a step on the GPU was only partly launched ({cause}): restart the process"
                ) from error
            raise

    def _end_lease(self, experts: GpuExpertProvider, result: StepResult) -> None:
        arena = self._runtime.arena
        for slot_bytes, counts in result.miss_counts.items():
            arena.uploaded_bytes += slot_bytes * (counts.miss_count - counts.request_count)
            arena.downloaded_bytes += slot_bytes * counts.swap_count
        experts.end_lease(result)

    def _get_pass(self, shape: BatchShape) -> ForwardPass:
        return self._drafter if shape.is_draft and self._drafter else self._model

    def _run_dry(self, shapes: Sequence[BatchShape]) -> list[CudaStepGraph]:
        """List the kernels and the weights of these steps, and make the mapped memory large enough for them."""
        graphs = [self._record_graph(shape, 0) for shape in shapes]
        for graph in graphs:
            # Doubled, because a smaller step has shorter routed tiles but may have more of them.
            self._mapped_bytes = max(self._mapped_bytes, 2 * graph.mapped_bytes)
            self._service_workspace_bytes = max(self._service_workspace_bytes, graph.service_workspace_bytes)
        return graphs

    def _build_graph(self, shape: BatchShape, workspace_address: int) -> CudaStepGraph:
        graph = self._record_graph(shape, workspace_address)
        assert graph.mapped_bytes <= self._mapped_bytes, f"the dry runs underestimated the mapped memory of {shape}"
        assert graph.service_workspace_bytes <= self._service_workspace_bytes, (
            f"the dry runs underestimated the CPU's workspace for {shape}"
        )
        return graph

    def _record_graph(self, shape: BatchShape, workspace_address: int) -> CudaStepGraph:
        forward_pass = self._get_pass(shape)
        codebooks_address, matrix_offsets_address = self._constant_table_addresses
        resources = CudaGraphResources(
            register_kernel=self.kernels.setdefault,
            get_weight_address=self._weight_addresses.__getitem__,
            get_host_vector=self._host_vectors.setdefault,
            expert_tables=forward_pass.expert_tables,
            codebooks_address=codebooks_address,
            matrix_offsets_address=matrix_offsets_address,
            mapped_buffer=self._mapped_buffer,
            service=self._service,
            service_workspace=self._service_workspace,
            max_top_k=forward_pass.max_top_k,
            cpu_share=self._cpu_share,
            tables=forward_pass.tables,
        )
        builder = CudaOps(shape, workspace_address, resources, forward_pass.layer_count, forward_pass.eviction)
        logits = forward_pass.forward(builder)
        return builder.finish_graph(logits, add_greedy_launch(builder, logits) if shape.is_greedy else None)


def _list_reference_shapes() -> list[BatchShape]:
    """Return a shape for each path through the ops. The first is one greedy decode token, with admission."""
    single_token = BatchShape(token_count=1, tile_count=1, sequence_count=1, logit_count=1, is_greedy=True)
    small_batch = BatchShape.make_worst_case(SMALL_BATCH_TOKENS, SMALL_BATCH_TOKENS)
    leased_batch = small_batch._replace(host_driven_tile_count=0, is_greedy=True)
    return [
        single_token._replace(expert_lookup="admission"),
        single_token._replace(expert_lookup="service", lookahead_layers=LOOKAHEAD_LAYERS),
        BatchShape.make_worst_case(1, 1),
        small_batch,
        leased_batch._replace(expert_lookup="resident"),
        leased_batch._replace(expert_lookup="service", lookahead_layers=LOOKAHEAD_LAYERS),
        BatchShape.make_worst_case(SMALL_BATCH_TOKENS + 1, 1),
    ]


def _list_draft_shapes() -> list[BatchShape]:
    single_token = MAX_DRAFT_SHAPE._replace(
        token_count=1, tile_count=1, sequence_count=1, logit_count=1, hidden_state_count=1
    )
    return [
        shape._replace(expert_lookup=expert_lookup, is_greedy=True)
        for shape in (single_token, MAX_DRAFT_SHAPE)
        for expert_lookup in ("host", "resident", "admission", "service")
    ]


def _get_max_top_k(moe_specs: Sequence[MoeSpec]) -> int:
    return max((moe.router.top_k for moe in moe_specs), default=0)


def _get_expert_lookup(lease: StepLease | None) -> ExpertLookup:
    if lease is None:
        return "host"
    if lease.host_slots is None:
        return "resident"
    return "service" if lease.cpu_lease else "admission"
