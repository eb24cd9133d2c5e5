"""Records a layer's routed experts for a small batch under a `StepLease`, with no graph break. See `ops.moe`."""

from collections import Counter
from typing import NamedTuple

from overspill.backends.cuda import tiling
from overspill.backends.cuda.admission import AccessPlan, AdmissionTables
from overspill.backends.cuda.graph_builder import CudaGraphBuilder
from overspill.backends.cuda.kernels.encoding import Encoding
from overspill.backends.cuda.kernels.kernel_spec import CudaKernelLaunch
from overspill.backends.cuda.ops.matmul import MatmulInput, TokenTiles, make_matmul_launches
from overspill.backends.cuda.ops.routing import AdmissionArguments, RequestArguments
from overspill.backends.cuda.row_kernel import get_row_stride
from overspill.backends.cuda.tiling import MatrixOperand
from overspill.backends.expert_mailbox import count_request_words
from overspill.backends.specs.moe import MoeSpec
from overspill.backends.workspace import Buffer

TRANSFER_PROGRAMS = 16  # Enough to saturate the link, and few enough to leave a small GPU to the hits.
# The GPU's timeout for a reply. Each poll crosses the link twice, so this is about a minute.
MAX_POLL_COUNT = 30_000_000


class ReplyArguments(NamedTuple):
    """The arguments of `combine_experts` for the CPU's results, in order."""

    plan_address: int = 0
    slot_table_address: int = 0
    mailbox_address: int = 0
    request_number: int = 0
    max_poll_count: int = 0
    output_rows_address: int = 0
    outputs_address: int = 0


class ExpertOperands(NamedTuple):
    """What a layer's expert kernels read and write, whichever way they find the weights."""

    gate: MatrixOperand
    up: MatrixOperand
    down: MatrixOperand
    inputs: MatmulInput
    gate_and_up: list[Buffer]  # One buffer if they are interleaved.
    intermediate_address: int
    intermediate_encoding: Encoding
    outputs: Buffer  # [assignment, width]


class LeasedAccess:
    """One run of a layer. Construct it before the routing launch, and call `add_launches` after."""

    def __init__(self, builder: CudaGraphBuilder, moe: MoeSpec, x: Buffer, plan: AccessPlan) -> None:
        self._builder = builder
        self._moe = moe
        self._plan = plan
        expert_tables = builder.resources.expert_tables
        self._first_expert_index = expert_tables.first_expert_index[moe.layer_index]
        self._slot_bytes = expert_tables.slot_bytes[self._first_expert_index]
        self._tables = _get_admission_tables(builder)
        self.expert_indices_address = self._tables.extend_log(x.token_count, moe.router.top_k)
        self.admission: AdmissionArguments | None = None
        self.request: RequestArguments | None = None
        self.reply: ReplyArguments | None = None
        if builder.shape.expert_lookup == "resident":
            return
        self.admission = AdmissionArguments(
            self._tables.slots_address,
            self._tables.host_slots_address,
            self._tables.last_accesses_address,
            self._tables.get_queue_address(self._slot_bytes),
            plan.address,
            builder.resources.cpu_share if builder.service else 0,
        )
        if builder.service and x.token_count:  # The last layer has no rows if the batch needs no logits.
            self._add_request(x)

    def add_launches(self, operands: ExpertOperands) -> None:
        """The hits' gated launch also copies the misses, and a second one computes those."""
        builder = self._builder
        assignment_count = operands.outputs.token_count
        if self.admission:
            slot_table_address = self._plan.slot_table_address
            builder.add_launch(self._make_gated_launch(operands, self._plan.hit_table_address, TRANSFER_PROGRAMS))
            builder.add_launch(self._make_gated_launch(operands, self._plan.miss_table_address, 0))
        else:
            slot_table_address = self._tables.slots_address
            builder.add_launch(self._make_gated_launch(operands, slot_table_address, 0))
        tiles = TokenTiles(
            tile_tokens=1,
            tile_count=assignment_count,
            token_count=assignment_count,
            expert_indices_address=self.expert_indices_address,
            slot_table_address=slot_table_address,
        )
        intermediate = MatmulInput(operands.intermediate_address, operands.intermediate_address)
        (down_launch,) = make_matmul_launches(
            builder, tiles, intermediate, [operands.down], [operands.outputs], assignments_per_input=1
        )
        builder.add_launch(down_launch)

    def _add_request(self, x: Buffer) -> None:
        builder = self._builder
        moe = self._moe
        assert builder.service
        prediction = builder.pending_prediction
        builder.pending_prediction = None
        prediction_count = prediction.token_count * prediction.top_k if prediction else 0
        word_count = count_request_words(len(moe.experts), x.token_count * moe.router.top_k, prediction_count)
        request = builder.get_mapped_buffer(("request", self.expert_indices_address), 8 * word_count)
        host_inputs = builder.get_mapped_buffer("cpu inputs", x.size_bytes)
        cpu_inputs = x._replace(address=host_inputs.host_address)
        reply = builder.service.add_request(moe, request.host_address, cpu_inputs, prediction)

        workspace = builder.resources.service_workspace
        self.request = RequestArguments(
            workspace.device_address,
            request.device_address,
            reply.request_number,
            host_inputs.device_address,
            x.address,
            get_row_stride(x.width),
            x.width,
            prediction.address if prediction else 0,
            prediction_count,
        )
        device_offset = workspace.device_address - workspace.host_address
        self.reply = ReplyArguments(
            self._plan.address,
            self._plan.slot_table_address,
            workspace.device_address,
            reply.request_number,
            MAX_POLL_COUNT,
            reply.output_rows_address + device_offset,
            reply.outputs_address + device_offset,
        )

    def _make_gated_launch(
        self, operands: ExpertOperands, slot_table_address: int, transfer_program_count: int
    ) -> CudaKernelLaunch:
        builder = self._builder
        moe = self._moe
        assignment_count = operands.outputs.token_count
        kernel, tile_count = tiling.build_gated_kernel(
            moe, operands.gate.layout, operands.up.layout, operands.intermediate_encoding
        )
        arguments = (
            assignment_count,
            operands.gate.layout.columns,
            *operands.inputs,
            operands.intermediate_address,
            builder.resources.codebooks_address,
            self.expert_indices_address,
            builder.resources.matrix_offsets_address,
            self._first_expert_index,
            operands.gate.global_scales,
            operands.up.global_scales,
            builder.get_weight_address(moe.biases.gate) if moe.biases else 0,
            builder.get_weight_address(moe.biases.up) if moe.biases else 0,
            slot_table_address,
            transfer_program_count,
            self._plan.address,
            self._slot_bytes,
        )
        program_count = transfer_program_count + tile_count * assignment_count if assignment_count else 0
        return CudaKernelLaunch(kernel, (program_count,), arguments)


def _get_admission_tables(builder: CudaGraphBuilder) -> AdmissionTables:
    """Return the graph's tables, which the first MoE layer creates."""
    if not builder.admission_tables:
        expert_counts = Counter(builder.resources.expert_tables.slot_bytes)
        # `layer_count` counts KV caches, of which each run of a layer has at least one.
        max_log_length = builder.layer_count * builder.shape.token_count * builder.resources.max_top_k
        builder.admission_tables = AdmissionTables(expert_counts, max_log_length, builder.get_mapped_buffer)
    return builder.admission_tables
