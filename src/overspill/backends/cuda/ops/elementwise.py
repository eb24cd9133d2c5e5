"""The GPU's ops that work on each row independently: norms, arithmetic and copies."""

from itertools import accumulate
from typing import Any

from overspill.backends.cuda.graph_builder import NO_RESIDUAL, CudaGraphBuilder, EncodedBuffer
from overspill.backends.cuda.kernels import elementwise as kernels
from overspill.backends.cuda.kernels.encoding import Encoding, get_encoded_row_bytes
from overspill.backends.cuda.kernels.routing import combine_experts
from overspill.backends.cuda.ops.matmul import allocate_encoded, declare_int8_copy
from overspill.backends.cuda.row_kernel import RowKernel, get_row_stride
from overspill.backends.cuda.tiling import get_tile_tokens
from overspill.backends.quantization.unpack_primitives import SUB_BLOCK_SIZE
from overspill.backends.specs.moe import GateFunction
from overspill.backends.workspace import ROW_ALIGNMENT, Buffer
from overspill.checkpoint.types import Tensor
from overspill.sizes import FLOAT32_BYTES

_PARTS_PER_SPLIT = 3
# What a launch of `combine_experts` has until a norm is fused into it.
NO_NORM_ARGUMENTS = (0, 0, 0)
NO_NORM_SETTINGS: dict[str, Any] = {
    "has_norm": False,
    "epsilon": 0.0,
    "scale": 0.0,
    "has_weight": False,
    "weight_offset": 0.0,
    "encoding": "float",
    "encoded_row_bytes": 0,
}


def rms_norm(
    builder: CudaGraphBuilder,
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
    encoding: Encoding = "float"
    encoded_address = 0
    if size == x.width:  # A matmul almost always follows a whole-row norm, so the kernel also encodes its input.
        encoded_address = builder.allocate(x.token_count * get_encoded_row_bytes("half", size))
        if size % SUB_BLOCK_SIZE == 0:
            encoding = "int8" if get_tile_tokens(x.token_count) == 1 else "half"
            builder.encoded_buffer = EncodedBuffer(out, encoding, encoded_address)
    settings: dict[str, Any] = {
        "epsilon": epsilon,
        "scale": scale,
        "has_weight": weight is not None,
        "weight_offset": offset,
        "encoding": encoding,
        "encoded_row_bytes": get_encoded_row_bytes(encoding, size),
    }
    addresses = out.address, builder.get_weight_address(weight), encoded_address
    if size == x.width and builder.is_small_batch and _try_fuse_norm(builder, x, settings, addresses):
        return out
    kernel = RowKernel.from_function(
        kernels.rms_norm, size, needs_whole_rows=True, **settings, row_stride=get_row_stride(size)
    )
    builder.add_row_launch(kernel, x.token_count * x.width // size, x.address, *addresses)
    return out


def _try_fuse_norm(
    builder: CudaGraphBuilder, x: Buffer, settings: dict[str, Any], addresses: tuple[int, int, int]
) -> bool:
    """If the latest launch adds a layer's experts to `x`, make it also normalize `x`, and return True."""
    residual_update = builder.find_residual_update(x)
    if residual_update is None:
        return False
    launch, first_operand = residual_update
    # That launch's operands have been freed, and the norm's outputs must not have taken their memory.
    if launch.kernel.function is not combine_experts or builder.allocate(0) > first_operand.address:
        return False
    residual_start = len(launch.arguments) - len(NO_RESIDUAL)
    arguments = launch.arguments[: residual_start - len(addresses)] + addresses + launch.arguments[residual_start:]
    kernel = launch.kernel.replace_settings(has_norm=True, **settings)
    builder.replace_latest_launch(launch._replace(kernel=kernel, arguments=arguments))
    return True


def add(builder: CudaGraphBuilder, x: Buffer, y: Buffer, scale: float) -> None:
    builder.mark_modified(x)
    if not builder.try_fuse_add(x, y, scale):
        _update_rows(
            builder, x, "add", y.address, y_row_stride=get_row_stride(y.width), y_column_stride=1, factor=scale
        )


def add_bias(builder: CudaGraphBuilder, x: Buffer, bias: Tensor) -> None:
    _update_rows(builder, x, "add", builder.get_weight_address(bias), y_column_stride=1)


def apply_gate(builder: CudaGraphBuilder, x: Buffer, gate: Buffer, activation: GateFunction) -> None:
    column_stride = 1 if gate.width > 1 else 0
    # A matmul follows an elementwise gate, so the kernel also encodes a matvec's input.
    encoded_address = allocate_encoded(builder, x.token_count, x.width) if column_stride else None
    _update_rows(
        builder,
        x,
        activation,
        gate.address,
        y_row_stride=get_row_stride(gate.width),
        y_column_stride=column_stride,
        encoded_address=encoded_address,
    )


def multiply_scalar(builder: CudaGraphBuilder, x: Buffer, factor: Tensor) -> None:
    _update_rows(builder, x, "identity", builder.get_weight_address(factor))


def soft_cap(builder: CudaGraphBuilder, x: Buffer, limit: float) -> None:
    _update_rows(builder, x, "cap", x.address, factor=limit)  # The second operand is unused, but must be readable.


def split_heads(builder: CudaGraphBuilder, x: Buffer, *sizes: int) -> list[Buffer]:
    head_size = sum(sizes)
    head_count = x.width // head_size
    bounds = list(accumulate(sizes, initial=0))
    if x.token_count == 1 and head_count == 1 and all(size % ROW_ALIGNMENT == 0 for size in sizes):
        # Each part is contiguous and aligned already.
        return [Buffer(x.address + FLOAT32_BYTES * start, 1, size) for start, size in zip(bounds, sizes, strict=False)]
    parts = [builder.allocate_buffer(x.token_count, head_count * size) for size in sizes]
    for first_index in range(0, len(parts), _PARTS_PER_SPLIT):
        indices = range(first_index, first_index + _PARTS_PER_SPLIT + 1)
        *starts, stop = (bounds[min(index, len(parts))] for index in indices)
        kernel = RowKernel.from_function(
            kernels.split_head_parts,
            x.width,
            head_size=head_size,
            start_0=starts[0],
            start_1=starts[1],
            start_2=starts[2],
            stop=stop,
            row_stride=get_row_stride(x.width),
        )
        addresses = (parts[min(index, len(parts) - 1)].address for index in indices[:-1])
        builder.add_row_launch(kernel, x.token_count, x.address, *addresses)
    return parts


def concat_heads(builder: CudaGraphBuilder, head_count: int, *parts: Buffer) -> Buffer:
    sizes = [part.width // head_count for part in parts]
    head_size = sum(sizes)
    out = builder.allocate_buffer(parts[0].token_count, head_count * head_size)
    target_address = out.address
    for part, size in zip(parts, sizes, strict=True):
        kernel = RowKernel.for_copy(size, source_row_stride=size, target_row_stride=head_size)
        builder.add_row_launch(kernel, out.token_count * head_count, part.address, target_address, 0)
        target_address += FLOAT32_BYTES * size
    return out


def layer_norm(builder: CudaGraphBuilder, x: Buffer, weight: Tensor, bias: Tensor, epsilon: float) -> None:
    builder.mark_modified(x)
    kernel = RowKernel.from_function(kernels.layer_norm, x.width, needs_whole_rows=True, epsilon=epsilon)
    weight_address = builder.get_weight_address(weight)
    builder.add_row_launch(kernel, x.token_count, x.address, weight_address, builder.get_weight_address(bias))


def gated_rms_norm(
    builder: CudaGraphBuilder, x: Buffer, weight: Tensor, epsilon: float, gate: Buffer, activation: GateFunction
) -> Buffer:
    head_size = weight.shape[0]
    head_count = x.width // head_size
    out = builder.allocate_buffer(x.token_count, x.width)
    encoded_address = allocate_encoded(builder, x.token_count, x.width)
    kernel = RowKernel.from_function(
        kernels.gated_rms_norm,
        head_size,
        needs_whole_rows=True,
        epsilon=epsilon,
        activation=activation,
        head_count=head_count,
        int8_row_bytes=declare_int8_copy(builder, out, encoded_address),
    )
    addresses = x.address, gate.address, builder.get_weight_address(weight), out.address, encoded_address
    builder.add_row_launch(kernel, x.token_count * head_count, *addresses)
    return out


def _update_rows(
    builder: CudaGraphBuilder,
    x: Buffer,
    operation: str,
    y_address: int,
    *,
    y_row_stride: int = 0,
    y_column_stride: int = 0,
    factor: float = 1.0,
    encoded_address: int | None = None,
) -> None:
    """Update `x` in place with a second operand y. A pitch or stride of 0 broadcasts y along that axis."""
    builder.mark_modified(x)
    kernel = RowKernel.from_function(
        kernels.update_rows,
        x.width,
        int8_row_bytes=0 if encoded_address is None else declare_int8_copy(builder, x, encoded_address),
        operation=operation,
        factor=factor,
        row_stride=get_row_stride(x.width),
        y_row_stride=y_row_stride,
        y_column_stride=y_column_stride,
    )
    builder.add_row_launch(kernel, x.token_count, x.address, y_address, encoded_address or 0)


class CudaElementwiseOps(CudaGraphBuilder):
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
