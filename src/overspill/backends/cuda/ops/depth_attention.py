"""The GPU's ops for attention over earlier layers' outputs."""

from overspill.backends.cuda.graph_builder import CudaGraphBuilder
from overspill.backends.cuda.kernels import depth_attention as kernels
from overspill.backends.cuda.kernels import elementwise
from overspill.backends.cuda.ops.matmul import linear
from overspill.backends.cuda.row_kernel import RowKernel
from overspill.backends.specs.depth_attention import DepthQuery, MessageGate
from overspill.backends.workspace import Buffer
from overspill.checkpoint.types import Tensor


def write_depth_state(
    builder: CudaGraphBuilder, states: Buffer, state_index: int, x: Buffer, *, accumulate: bool
) -> None:
    builder.mark_modified(states)
    state_address = states.address + state_index * x.row_bytes
    if accumulate:
        kernel = RowKernel.from_function(
            elementwise.update_rows,
            x.width,
            operation="add",
            factor=1.0,
            row_stride=states.width,
            y_row_stride=x.width,
            y_column_stride=1,
        )
        builder.add_row_launch(kernel, x.token_count, state_address, x.address)
    else:
        kernel = RowKernel.for_copy(x.width, source_row_stride=x.width, target_row_stride=states.width)
        builder.add_row_launch(kernel, x.token_count, x.address, state_address, 0)


def attend_over_depth(
    builder: CudaGraphBuilder,
    states: Buffer,
    query: DepthQuery,
    norm_weight: Tensor,
    epsilon: float,
    gate: MessageGate | None = None,
) -> Buffer:
    width = query.weight.shape[0]
    token_count = states.token_count
    out = builder.allocate_buffer(token_count, width)
    builder.mark_modified(out)  # A freed norm's output may have had the same address.
    weight_address = builder.get_weight_address(norm_weight)
    kernel = RowKernel.from_function(
        kernels.attend_over_depth,
        width,
        needs_whole_rows=True,
        states_row_stride=states.width,
        logit_scale=width**-0.5,
        epsilon=epsilon,
        is_gated=gate is not None,
    )

    def add_query_launch(query: DepthQuery, result: Buffer, normalized_address: int) -> None:
        builder.add_row_launch(
            kernel,
            token_count,
            states.address + query.state_indices.start * out.row_bytes,
            len(query.state_indices),
            builder.get_weight_address(query.weight),
            result.address,
            normalized_address,
            weight_address,
        )

    if gate is None:
        add_query_launch(query, out, normalized_address=0)
        return out
    with builder.scope():
        message = builder.allocate_buffer(token_count, width)
        gate_input = builder.allocate_buffer(token_count, 2 * width)
        add_query_launch(query, out, gate_input.address)
        add_query_launch(gate.query, message, gate_input.address + out.row_bytes)
        (low_rank_states,) = linear(builder, gate_input, gate.down)
        forget_logits, gain_logits = linear(builder, low_rank_states, gate.forget, gate.gain)
        gate_kernel = RowKernel.from_function(kernels.gate_message, width, needs_whole_rows=True, epsilon=epsilon)
        addresses = [buffer.address for buffer in (out, message, forget_logits, gain_logits)]
        builder.add_row_launch(gate_kernel, token_count, *addresses, weight_address)
    return out


class CudaDepthAttentionOps(CudaGraphBuilder):
    write_depth_state = write_depth_state
    attend_over_depth = attend_over_depth
