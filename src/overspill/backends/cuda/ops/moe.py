"""The GPU's ops for routing and routed experts.

An assignment is one token's selection of one expert. Its index is `token * top_k + rank`. A layer's experts run in one
of two ways:

- Leased (a small batch under a `StepLease`): in the graph, with no graph break. See `LeasedAccess`.
- Streamed (any other batch): experts are uploaded and launched in batches. See `StreamedMoeStep`.
"""

import numpy as np

from overspill.backends.cuda import tiling
from overspill.backends.cuda.admission import AccessPlan
from overspill.backends.cuda.device import LaunchList
from overspill.backends.cuda.graph_builder import NO_RESIDUAL, CudaGraphBuilder
from overspill.backends.cuda.kernels import routing
from overspill.backends.cuda.kernels.kernel_spec import CudaKernelLaunch
from overspill.backends.cuda.kernels.matmul import TILE_HEADER_WORDS
from overspill.backends.cuda.ops.elementwise import NO_NORM_ARGUMENTS, NO_NORM_SETTINGS
from overspill.backends.cuda.ops.leased_experts import ExpertOperands, LeasedAccess, ReplyArguments
from overspill.backends.cuda.ops.matmul import (
    MatmulInput,
    TokenTiles,
    allocate_encoded,
    encode_input,
    make_encode_launch,
    make_expert_operands,
    make_matmul_launches,
)
from overspill.backends.cuda.ops.routing import predict_routing, select_experts
from overspill.backends.cuda.row_kernel import RowKernel, get_row_stride
from overspill.backends.cuda.streamed_moe import StreamedMoeBuffers, StreamedMoeStep
from overspill.backends.cuda.tiling import get_encoding
from overspill.backends.specs.moe import MoeSpec
from overspill.backends.workspace import Buffer, get_row_bytes
from overspill.sizes import ceil_div

_NO_SHARED_EXPERT = (0, 0)  # The addresses of its output and of its gate's logits.


def routed_experts(builder: CudaGraphBuilder, moe: MoeSpec, x: Buffer, router_logits: Buffer) -> Buffer:
    """Every `ExpertLookup` uses the same workspace, so a step can change its lookup without allocating."""
    builder.moe_specs.append(moe)
    assignment_count = x.token_count * moe.router.top_k
    first_expert_index = builder.resources.expert_tables.first_expert_index[moe.layer_index]
    out = builder.allocate_buffer(x.token_count, x.width)
    expert_indices_address = builder.allocate(get_row_bytes(2 * assignment_count))  # Padded for `add_copy`.
    plan = AccessPlan.allocate(builder.allocate, first_expert_index, len(moe.experts))
    reply = None
    if builder.shape.expert_lookup == "host":
        weights_address = select_experts(builder, moe, router_logits, expert_indices_address)
        tokens_per_expert = ceil_div(assignment_count, len(moe.experts))
        tile_tokens = max(tiling.get_tile_tokens(tokens_per_expert), tiling.SMALL_TILE_TOKENS)
        operands = _prepare_operands(builder, moe, x, tile_tokens)
        _add_streamed_experts(builder, moe, operands, expert_indices_address, tile_tokens)
    else:
        access = LeasedAccess(builder, moe, x, plan)
        expert_indices_address = access.expert_indices_address
        reply = access.reply
        weights_address = select_experts(
            builder, moe, router_logits, expert_indices_address, access.admission, access.request
        )
        operands = _prepare_operands(builder, moe, x, tile_tokens=1)
        access.add_launches(operands)

    combine_kernel = RowKernel.from_function(
        routing.combine_experts,
        x.width,
        needs_whole_rows=builder.is_small_batch,  # The next norm may be fused.
        top_k=moe.router.top_k,
        has_bias=moe.biases is not None,
        has_cpu_results=reply is not None,
        **NO_NORM_SETTINGS,
        row_stride=get_row_stride(x.width),
    )
    combine_launch = combine_kernel.make_launch(
        x.token_count,
        operands.outputs.address,
        weights_address,
        out.address,
        expert_indices_address,
        builder.get_weight_address(moe.biases.down) if moe.biases else 0,
        first_expert_index,
        *(reply or ReplyArguments()),
        *_NO_SHARED_EXPERT,
        *NO_NORM_ARGUMENTS,
        *NO_RESIDUAL,
    )
    builder.add_fusable_launch(combine_launch, out)
    return out


def add_shared_expert(
    builder: CudaGraphBuilder, output: Buffer, shared_output: Buffer, gate_logits: Buffer | None
) -> None:
    """Move the layer's `combine_experts` after the shared expert, which then also overlaps the CPU's work."""
    if not output.token_count:
        return
    launches = builder.pending_launches
    launch = next(launch for launch in reversed(launches) if launch.kernel.function is routing.combine_experts)
    launches.remove(launch)
    later_arguments = NO_NORM_ARGUMENTS + NO_RESIDUAL
    earlier_arguments = launch.arguments[: -len(_NO_SHARED_EXPERT + later_arguments)]
    shared_arguments = shared_output.address, gate_logits.address if gate_logits else 0
    launch = launch._replace(arguments=earlier_arguments + shared_arguments + later_arguments)
    builder.add_fusable_launch(launch, output, input_buffer=gate_logits)


def _prepare_operands(builder: CudaGraphBuilder, moe: MoeSpec, x: Buffer, tile_tokens: int) -> ExpertOperands:
    """Encode `x`, and allocate the other buffers."""
    expert = moe.experts[0]
    assignment_count = x.token_count * moe.router.top_k
    gate, up, down = make_expert_operands(builder, moe)
    first_matrices = [gate] if expert.gate is expert.up else [gate, up]
    return ExpertOperands(
        gate,
        up,
        down,
        inputs=encode_input(builder, x, get_encoding(tile_tokens, [gate.layout, up.layout])),
        gate_and_up=[builder.allocate_buffer(assignment_count, matrix.height) for matrix in first_matrices],
        intermediate_address=allocate_encoded(builder, assignment_count, down.layout.columns),
        intermediate_encoding=get_encoding(tile_tokens, [down.layout]),
        outputs=builder.allocate_buffer(assignment_count, x.width),
    )


def _make_tiled_launches(
    builder: CudaGraphBuilder, moe: MoeSpec, operands: ExpertOperands, tiles: TokenTiles
) -> list[CudaKernelLaunch]:
    first_matrices = [operands.gate, operands.up][: len(operands.gate_and_up)]
    gate_and_up_launches = make_matmul_launches(
        builder, tiles, operands.inputs, first_matrices, operands.gate_and_up, assignments_per_input=moe.router.top_k
    )
    activation_launch = make_encode_launch(
        builder,
        tiles,
        operands.gate_and_up,
        operands.intermediate_encoding,
        operands.intermediate_address,
        moe.activation,
        first_expert_index=operands.gate.first_expert_index,
        biases=moe.biases,
    )
    intermediate = MatmulInput(operands.intermediate_address, operands.intermediate_address)
    down_launches = make_matmul_launches(
        builder, tiles, intermediate, [operands.down], [operands.outputs], assignments_per_input=1
    )
    return [*gate_and_up_launches, activation_launch, *down_launches]


def _add_streamed_experts(
    builder: CudaGraphBuilder, moe: MoeSpec, operands: ExpertOperands, expert_indices_address: int, tile_tokens: int
) -> None:
    assignment_count = operands.outputs.token_count
    index_bytes = 8 * assignment_count
    tile_words = TILE_HEADER_WORDS + tile_tokens
    max_tile_count = len(moe.experts) + assignment_count // tile_tokens
    expert_indices = builder.get_mapped_buffer("expert indices", index_bytes)
    all_tiles = builder.get_mapped_buffer("tiles", 8 * max_tile_count * tile_words)
    builder.add_copy(expert_indices.device_address, expert_indices_address, index_bytes)
    tile_width = 2 * tile_words  # In the 32-bit words that the copy kernel counts.
    copy_kernel = RowKernel.for_copy(tile_width, tile_width, tile_width)

    def build_launches(first_tile: int, tile_count: int) -> LaunchList:
        batch_tiles = all_tiles.offset_by(8 * tile_words * first_tile)
        copy_launch = copy_kernel.make_launch(tile_count, batch_tiles.device_address, batch_tiles.mirror_address, 0)
        tiles = TokenTiles(
            tile_tokens,
            tile_count,
            token_count=0,
            is_gathered=True,
            tiles_address=batch_tiles.mirror_address,
            expert_indices_address=expert_indices_address,
        )
        return LaunchList([copy_launch, *_make_tiled_launches(builder, moe, operands, tiles)])

    def view_buffers() -> StreamedMoeBuffers:
        return StreamedMoeBuffers(
            expert_indices.view_array(np.int64, assignment_count // moe.router.top_k, moe.router.top_k),
            all_tiles.view_array(np.int64, max_tile_count, tile_words),
        )

    if assignment_count:  # The last layer has no rows if the batch needs no logits.
        for launch in build_launches(0, 1).launches:
            builder.resources.register_kernel(launch.kernel)
        builder.add_graph_break(StreamedMoeStep(moe, builder.resources.expert_tables, view_buffers, build_launches))


class CudaMoeOps(CudaGraphBuilder):
    routed_experts = routed_experts
    predict_routing = predict_routing
    add_shared_expert = add_shared_expert
