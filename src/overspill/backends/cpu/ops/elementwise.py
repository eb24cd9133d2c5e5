"""The CPU's ops that work on each row independently: norms, arithmetic and copies."""

from collections.abc import Sequence

from overspill.backends.cpu.graph_builder import CpuGraphBuilder
from overspill.backends.cpu.jit.kernel_spec import CpuKernelSpec
from overspill.backends.cpu.kernels import elementwise as kernels
from overspill.backends.specs.moe import GateFunction
from overspill.backends.workspace import ROW_ALIGNMENT, Buffer
from overspill.checkpoint.types import Tensor

_BROADCAST_PITCH = 0  # As an operand's row pitch, it makes every token read the same row.


def rms_norm(
    builder: CpuGraphBuilder,
    x: Buffer,
    weight: Tensor | None,
    epsilon: float,
    scale: float = 1.0,
    *,
    size: int = 0,
    offset: float = 0,
) -> Buffer:
    out = builder.allocate_buffer(x.token_count, x.width)
    size = size or x.width
    kernel = CpuKernelSpec.from_function(
        kernels.rms_norm, width=size, epsilon=epsilon, scale=scale, has_weight=weight is not None, weight_offset=offset
    )
    weight_address = builder.get_weight_address(weight)
    builder.add_row_launch(
        kernel, x.token_count, x.address, out.address, weight_address, rows_per_token=x.width // size
    )
    return out


def add(builder: CpuGraphBuilder, x: Buffer, y: Buffer, scale: float) -> None:
    kernel = CpuKernelSpec.from_function(kernels.add_scaled, scale=scale)
    builder.add_row_launch(kernel, x.token_count, x.address, y.address, x.row_bytes, x.row_bytes)


def add_bias(builder: CpuGraphBuilder, x: Buffer, bias: Tensor) -> None:
    kernel = CpuKernelSpec.from_function(kernels.add_scaled, scale=1.0)
    bias_address = builder.get_weight_address(bias)
    builder.add_row_launch(kernel, x.token_count, x.address, bias_address, x.row_bytes, _BROADCAST_PITCH)


def apply_gate(builder: CpuGraphBuilder, x: Buffer, gate: Buffer, activation: GateFunction) -> None:
    kernel = CpuKernelSpec.from_function(kernels.gate_rows, activation=activation, is_scalar_gate=gate.width == 1)
    builder.add_row_launch(kernel, x.token_count, x.address, gate.address, x.row_bytes, gate.row_bytes)


def multiply_scalar(builder: CpuGraphBuilder, x: Buffer, factor: Tensor) -> None:
    kernel = CpuKernelSpec.from_function(kernels.gate_rows, activation="identity", is_scalar_gate=True)
    factor_address = builder.get_weight_address(factor)
    builder.add_row_launch(kernel, x.token_count, x.address, factor_address, x.row_bytes, _BROADCAST_PITCH)


def soft_cap(builder: CpuGraphBuilder, x: Buffer, limit: float) -> None:
    kernel = CpuKernelSpec.from_function(kernels.soft_cap, limit=limit)
    builder.add_row_launch(kernel, x.token_count, x.address, x.row_bytes)


def split_heads(builder: CpuGraphBuilder, x: Buffer, *sizes: int) -> list[Buffer]:
    head_count = x.width // sum(sizes)
    parts = [builder.allocate_buffer(x.token_count, head_count * size) for size in sizes]
    if all(size % ROW_ALIGNMENT == 0 for size in sizes):
        _copy_head_parts(builder, x, parts, head_count, is_split=True)
        return parts
    for index, part in enumerate(parts):
        kernel = CpuKernelSpec.from_function(
            kernels.copy_unaligned_head_part,
            head_count=head_count,
            head_size=sum(sizes),
            part_start=sum(sizes[:index]),
            part_size=sizes[index],
        )
        builder.add_row_launch(kernel, x.token_count, x.address, part.address, may_run_concurrently=index > 0)
    return parts


def concat_heads(builder: CpuGraphBuilder, head_count: int, *parts: Buffer) -> Buffer:
    out = builder.allocate_buffer(parts[0].token_count, sum(part.width for part in parts))
    _copy_head_parts(builder, out, parts, head_count, is_split=False)
    return out


def layer_norm(builder: CpuGraphBuilder, x: Buffer, weight: Tensor, bias: Tensor, epsilon: float) -> None:
    kernel = CpuKernelSpec.from_function(kernels.layer_norm, width=x.width, epsilon=epsilon)
    weight_address = builder.get_weight_address(weight)
    builder.add_row_launch(kernel, x.token_count, x.address, weight_address, builder.get_weight_address(bias))


def gated_rms_norm(
    builder: CpuGraphBuilder, x: Buffer, weight: Tensor, epsilon: float, gate: Buffer, activation: GateFunction
) -> Buffer:
    out = rms_norm(builder, x, weight, epsilon, size=weight.shape[0])
    apply_gate(builder, out, gate, activation)
    return out


def _copy_head_parts(
    builder: CpuGraphBuilder, joined: Buffer, parts: Sequence[Buffer], head_count: int, *, is_split: bool
) -> None:
    """Copy from `joined` to `parts` if `is_split`, or else the reverse. A copied row is one head's part."""
    kernel = CpuKernelSpec.from_function(kernels.copy_rows)
    head_bytes = sum(part.row_bytes // head_count for part in parts)
    offset_bytes = 0
    for part in parts:
        part_bytes = part.row_bytes // head_count
        joined_operand = joined.address + offset_bytes, head_bytes  # An address and a row pitch.
        part_operand = part.address, part_bytes
        operands = joined_operand + part_operand if is_split else part_operand + joined_operand
        builder.add_row_launch(
            kernel,
            joined.token_count,
            *operands,
            part_bytes,
            rows_per_token=head_count,
            may_run_concurrently=offset_bytes > 0,
        )
        offset_bytes += part_bytes


class CpuElementwiseOps(CpuGraphBuilder):
    rms_norm = rms_norm
    add = add
    add_bias = add_bias
    apply_gate = apply_gate
    multiply_scalar = multiply_scalar
    soft_cap = soft_cap
    split_heads = split_heads
    concat_heads = concat_heads
    layer_norm = layer_norm
    gated_rms_norm = gated_rms_norm
