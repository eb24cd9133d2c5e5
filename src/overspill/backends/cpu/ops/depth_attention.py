"""The CPU's ops for attention over earlier layers' outputs."""

from overspill.backends.cpu.graph_builder import CpuGraphBuilder
from overspill.backends.cpu.jit.kernel_spec import CpuKernelSpec
from overspill.backends.cpu.kernels import depth_attention as kernels
from overspill.backends.cpu.kernels import elementwise
from overspill.backends.cpu.ops.matmul import linear
from overspill.backends.specs.depth_attention import DepthQuery, MessageGate
from overspill.backends.workspace import Buffer
from overspill.checkpoint.types import Tensor


def write_depth_state(
    builder: CpuGraphBuilder, states: Buffer, state_index: int, x: Buffer, *, accumulate: bool
) -> None:
    target = states.address + state_index * x.row_bytes, states.row_bytes  # An address and a row stride.
    if accumulate:
        kernel = CpuKernelSpec.from_function(kernels.add_to_state, width=x.width)
        builder.add_row_launch(kernel, x.token_count, x.address, *target)
    else:
        kernel = CpuKernelSpec.from_function(elementwise.copy_rows)
        builder.add_row_launch(kernel, x.token_count, x.address, x.row_bytes, *target, x.row_bytes)


def attend_over_depth(
    builder: CpuGraphBuilder,
    states: Buffer,
    query: DepthQuery,
    norm_weight: Tensor,
    epsilon: float,
    gate: MessageGate | None = None,
) -> Buffer:
    width = query.weight.shape[0]
    token_count = states.token_count
    out = builder.allocate_buffer(token_count, width)
    weight_address = builder.get_weight_address(norm_weight)
    kernel = CpuKernelSpec.from_function(
        kernels.attend_over_depth, width=width, epsilon=epsilon, has_weight=gate is None
    )

    def add_query_launch(query: DepthQuery, result: Buffer, normalized_address: int, normalized_stride: int) -> None:
        builder.resources.require_scratch(kernels.SCRATCH_BYTES_PER_STATE * len(query.state_indices))
        builder.add_row_launch(
            kernel,
            token_count,
            states.address + query.state_indices.start * out.row_bytes,
            states.row_bytes,
            len(query.state_indices),
            builder.get_weight_address(query.weight),
            result.address,
            normalized_address,
            normalized_stride,
            weight_address,
            may_run_concurrently=result is not out,  # The message does not depend on `out`.
        )

    if gate is None:
        add_query_launch(query, out, out.address, out.row_bytes)
        return out
    with builder.scope():
        message = builder.allocate_buffer(token_count, width)
        gate_input = builder.allocate_buffer(token_count, 2 * width)
        add_query_launch(query, out, gate_input.address, gate_input.row_bytes)
        add_query_launch(gate.query, message, gate_input.address + out.row_bytes, gate_input.row_bytes)
        (low_rank_states,) = linear(builder, gate_input, gate.down)
        forget_logits, gain_logits = linear(builder, low_rank_states, gate.forget, gate.gain)
        gate_kernel = CpuKernelSpec.from_function(kernels.gate_message, width=width, epsilon=epsilon)
        addresses = [buffer.address for buffer in (out, message, forget_logits, gain_logits)]
        builder.add_row_launch(gate_kernel, token_count, *addresses, weight_address)
    return out


class CpuDepthAttentionOps(CpuGraphBuilder):
    write_depth_state = write_depth_state
    attend_over_depth = attend_over_depth
