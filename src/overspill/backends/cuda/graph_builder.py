"""Records GPU kernel launches, lays out mapped memory, and tracks which neighbouring ops can be fused."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from overspill.backends.batch_metadata import MAX_SMALL_STEP_TOKENS, BatchShape
from overspill.backends.cpu.expert_service import CpuExpertService
from overspill.backends.cpu.graph_builder import RoutingPrediction
from overspill.backends.cuda.admission import AdmissionTables
from overspill.backends.cuda.device import LaunchList
from overspill.backends.cuda.kernels.encoding import Encoding
from overspill.backends.cuda.kernels.kernel_spec import CudaKernelLaunch, CudaKernelSpec, Grid
from overspill.backends.cuda.mapped_buffer import MappedBuffer
from overspill.backends.cuda.row_kernel import RowKernel, get_row_stride
from overspill.backends.cuda.step_context import CudaStepContext
from overspill.backends.cuda.step_graph import CudaStepGraph
from overspill.backends.graph_builder import GraphBuilder
from overspill.backends.interface import EvictionConfig, ExpertTables, Float32Array
from overspill.backends.row_tables.table_set import TableSet
from overspill.backends.specs.moe import MoeSpec
from overspill.backends.workspace import ROW_ALIGNMENT, Buffer
from overspill.checkpoint.types import Tensor
from overspill.sizes import FLOAT32_BYTES, ceil_div, round_up

SMALL_BATCH_TOKENS = MAX_SMALL_STEP_TOKENS  # A longer step uses most experts, so it streams them a layer ahead.
NO_RESIDUAL = (0, 0)  # The last two arguments of a kernel that calls `store_result`: a residual's address and scale.
_COPY_ROW_BYTES = FLOAT32_BYTES * ROW_ALIGNMENT


class CudaGraphResources(NamedTuple):
    """What a graph refers to outside its workspace. In a dry run the functions only note each request."""

    register_kernel: Callable[[CudaKernelSpec], None]
    get_weight_address: Callable[[Tensor], int]
    get_host_vector: Callable[[Tensor], Float32Array | None]  # For a weight that only the host reads.
    expert_tables: ExpertTables
    codebooks_address: int  # The lookup grids of the IQ formats.
    matrix_offsets_address: int  # `ExpertTables.matrix_offsets` as [expert index, matrix, values or scales].
    mapped_buffer: MappedBuffer
    service: CpuExpertService
    service_workspace: MappedBuffer  # It starts with the mailbox, and has no mirror.
    max_top_k: int  # Of all layers. It is 0 in the first dry run, which has no lease.
    cpu_share: int  # Of every `CPU_SHARE_DENOMINATOR` misses in pinned RAM, how many the CPU computes.
    tables: TableSet


class EncodedBuffer(NamedTuple):
    """An op's output, and the copy in a matmul's input encoding that its kernel also wrote."""

    buffer: Buffer
    encoding: Encoding
    address: int


class _FusableLaunch(NamedTuple):
    """A launch that can also add its output to a residual, unless that residual is its own input."""

    launch: CudaKernelLaunch
    output: Buffer
    input: Buffer | None
    residual: Buffer | None = None  # Set once the addition has been fused.


class CudaGraphBuilder(GraphBuilder[CudaKernelLaunch, LaunchList, CudaStepContext]):
    def __init__(
        self,
        shape: BatchShape,
        workspace_address: int,
        resources: CudaGraphResources,
        layer_count: int,
        eviction: EvictionConfig | None,
    ) -> None:
        super().__init__(shape, workspace_address, resources.get_weight_address, layer_count, eviction)
        self.resources = resources
        self.is_small_batch = shape.token_count <= SMALL_BATCH_TOKENS
        if not self.is_small_batch:
            self.lookahead_layers = 0  # A larger step streams whole layers of experts, so it needs no predictions.

        # State of the ops in `ops.moe`.
        self.pending_prediction: RoutingPrediction | None = None  # For the next `routed_experts`.
        self.service = None
        if shape.expert_lookup == "service":
            self.service = resources.service.create_graph_builder(resources.expert_tables.first_expert_index)
        self.admission_tables: AdmissionTables | None = None
        self.moe_specs: list[MoeSpec] = []  # One for each access.

        self.encoded_buffer: EncodedBuffer | None = None  # The latest one, unless its buffer has been modified since.
        self._fusable_launch: _FusableLaunch | None = None
        self._mapped_buffers: dict[tuple[Hashable, int], MappedBuffer] = {}
        self._mapped_inputs: list[tuple[NDArray[Any], MappedBuffer]] = []
        self._mapped_bytes = 0

    @override
    @contextmanager
    def scope(self) -> Iterator[None]:
        with super().scope():
            yield
        if self.encoded_buffer and self.encoded_buffer.address >= self.allocate(0):  # Its memory has been freed.
            self.encoded_buffer = None

    def add_launch(self, launch: CudaKernelLaunch) -> None:
        self.resources.register_kernel(launch.kernel)  # Even with an empty grid, so that a dry run lists it.
        if all(launch.grid):
            self.pending_launches.append(launch)

    def add_grid_launch(self, kernel: CudaKernelSpec, grid: Grid, *arguments: int) -> None:
        self.add_launch(CudaKernelLaunch(kernel, grid, arguments))

    def add_row_launch(self, kernel: RowKernel, row_count: int, *arguments: int) -> None:
        self.add_launch(kernel.make_launch(row_count, *arguments))

    def add_copy(self, target_address: int, source_address: int, size_bytes: int) -> None:
        """Copy with a kernel. The size is rounded up to 128 bytes, for which both ranges must have space."""
        kernel = RowKernel.for_copy(ROW_ALIGNMENT, ROW_ALIGNMENT, ROW_ALIGNMENT)
        self.add_row_launch(kernel, ceil_div(size_bytes, _COPY_ROW_BYTES), source_address, target_address, 0)

    def add_buffer_copy(self, target_address: int, source: Buffer) -> None:
        """Copy `source`, and write its rows' padding as zeros, which the CPU's kernels require."""
        row_stride = get_row_stride(source.width)
        kernel = RowKernel.for_copy(row_stride, row_stride, row_stride, source_width=source.width)
        self.add_row_launch(kernel, source.token_count, source.address, target_address, 0)

    def get_mapped_buffer(self, name: Hashable, size_bytes: int) -> MappedBuffer:
        """Allocate mapped memory for the graph's lifetime. Requests with the same name and size share it."""
        key = name, size_bytes
        if key not in self._mapped_buffers:
            self._mapped_buffers[key] = self.resources.mapped_buffer.offset_by(self._mapped_bytes)
            self._mapped_bytes += round_up(size_bytes, _COPY_ROW_BYTES)
        return self._mapped_buffers[key]

    def get_input_address(self, array: NDArray[Any]) -> int:
        """Return the GPU address of a `metadata` array. The first request adds the launch that copies it there."""
        is_first_use = (id(array), array.nbytes) not in self._mapped_buffers
        buffer = self.get_mapped_buffer(id(array), array.nbytes)
        if is_first_use:
            self._mapped_inputs.append((array, buffer))
            self.add_copy(buffer.mirror_address, buffer.device_address, array.nbytes)
        return buffer.mirror_address

    def add_fusable_launch(self, launch: CudaKernelLaunch, output: Buffer, input_buffer: Buffer | None = None) -> None:
        """Add a launch whose arguments end with `NO_RESIDUAL`, as a candidate for `try_fuse_add`."""
        self.add_launch(launch)
        self._fusable_launch = _FusableLaunch(launch, output, input_buffer)

    def try_fuse_add(self, x: Buffer, y: Buffer, scale: float) -> bool:
        """If the latest launch computes `y`, make it also do `x += scale * y`, and return True."""
        candidate = self._get_fusable_launch()
        if candidate is None or candidate.residual or candidate.output != y or x in (y, candidate.input):
            return False
        scale_bits = int(np.float32(scale).view(np.uint32))  # Every kernel argument is an integer.
        arguments = (*candidate.launch.arguments[: -len(NO_RESIDUAL)], x.address, scale_bits)
        self.pending_launches[-1] = candidate.launch._replace(arguments=arguments)
        self._fusable_launch = candidate._replace(launch=self.pending_launches[-1], residual=x)
        return True

    def find_residual_update(self, x: Buffer) -> tuple[CudaKernelLaunch, Buffer] | None:
        """If `try_fuse_add` has made the latest launch update `x`, return that launch and its lowest operand."""
        candidate = self._get_fusable_launch()
        if candidate is None or candidate.residual != x:
            return None
        return candidate.launch, min(candidate.output, candidate.input or candidate.output)

    def replace_latest_launch(self, launch: CudaKernelLaunch) -> None:
        del self.pending_launches[-1]
        self.add_launch(launch)

    def mark_modified(self, *buffers: Buffer) -> None:
        """Every op that works in place must call this, to invalidate `encoded_buffer`."""
        if self.encoded_buffer and self.encoded_buffer.buffer in buffers:
            self.encoded_buffer = None

    def finish_graph(self, logits: Buffer, greedy_tokens: MappedBuffer | None) -> CudaStepGraph:
        self.check_logits(logits)
        self.add_graph_break()
        return CudaStepGraph(
            metadata=self.metadata,
            segments=self._segments,
            logits=logits,
            workspace_bytes=self.workspace_bytes,
            mapped_inputs=self._mapped_inputs,
            admission_tables=self.admission_tables,
            mapped_bytes=self._mapped_bytes,
            service_graph=self.service.finish_graph() if self.service else None,
            greedy_tokens=greedy_tokens,
            moe_specs=self.moe_specs,
            layer_count=self.layer_count,
            input_hidden_states=self.input_hidden_states,
            output_hidden_states=self.output_hidden_states,
        )

    def _get_fusable_launch(self) -> _FusableLaunch | None:
        candidate = self._fusable_launch
        is_latest = candidate and self.pending_launches and self.pending_launches[-1] is candidate.launch
        return candidate if is_latest else None

    @override
    def _gather_rows(self, x: Buffer, row_indices: NDArray[np.int32]) -> Buffer:
        out = self.allocate_buffer(len(row_indices), x.width)
        row_stride = get_row_stride(x.width)
        kernel = RowKernel.for_copy(x.width, row_stride, row_stride, is_gather=True)
        self.add_row_launch(kernel, out.token_count, x.address, out.address, self.get_input_address(row_indices))
        return out

    @override
    def _pack_launches(self, launches: list[CudaKernelLaunch]) -> LaunchList:
        return LaunchList(launches)
