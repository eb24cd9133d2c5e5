"""The CPU's ops that read resident weight matrices, and the matmul helpers that they share with `moe`."""

import math

from overspill.backends.cpu.graph_builder import CpuGraphBuilder
from overspill.backends.cpu.jit.kernel_spec import CpuKernelSpec, Setting
from overspill.backends.cpu.kernels import elementwise
from overspill.backends.cpu.kernels import matmul as kernels
from overspill.backends.cpu.kernels.matmul_panel import PANEL_ROWS
from overspill.backends.matrix_scales import gather_global_scales, get_matrix_addresses
from overspill.backends.quantization.block_scales import get_scale_layout
from overspill.backends.quantization.registry import get_weight_format
from overspill.backends.specs.matmul import HeadMatrices, MlpWeights
from overspill.backends.specs.moe import Activation, MoeSpec
from overspill.backends.weight_loader import get_column_pitch, is_quantized, resolve_head_matrices
from overspill.backends.workspace import Buffer, get_row_bytes
from overspill.checkpoint.types import Tensor
from overspill.sizes import FLOAT32_BYTES, MIB, ceil_div, round_up

# The weight bytes in one single-token task: enough to reach full memory bandwidth, while the last task is still short.
_TASK_WEIGHT_BYTES = MIB
_MAX_TASK_SPLIT = 8  # With more tokens a task takes longer, so its weight bytes are divided by up to this factor.
_NO_ROUTING = (0, 0, 0)  # The addresses of a routed matmul's expert indices, slot table and assignment starts.
_NO_BIASES = (0, 0)


def embed(builder: CpuGraphBuilder, table: Tensor, scale: float) -> Buffer:
    out = builder.allocate_buffer(builder.shape.token_count, table.shape[1])
    rows_address = builder.get_weight_address(table.without_scales())
    gather_rows(builder, table, out, out.token_count, builder.metadata.token_ids.ctypes.data, rows_address, scale)
    return out


def gather_rows(
    builder: CpuGraphBuilder,
    table: Tensor,
    out: Buffer,
    row_count: int,
    row_indices_address: int,
    rows_address: int,
    scale: float,
) -> None:
    """Dequantize `row_count` of the rows at `rows_address`, by their int32 indices, to consecutive rows of `out`.

    The rows have the format and the width of `table`. If it has `scales`, they must also have its row indices.
    """
    require_matmul_scratch(builder, table)
    kernel = CpuKernelSpec.from_function(kernels.embed_tokens, **_get_matrix_settings(table), scale=scale)
    builder.add_row_launch(
        kernel,
        row_count,
        row_indices_address,
        out.address,
        rows_address,
        builder.get_weight_address(table.scales.tensor if table.scales else None),
        builder.get_weight_address(gather_global_scales([table])),
    )


def linear(builder: CpuGraphBuilder, x: Buffer, *matrices: Tensor) -> list[Buffer]:
    return linear_prequantized(builder, x, None, *matrices)


def linear_prequantized(
    builder: CpuGraphBuilder, x: Buffer, quantized_address: int | None, *matrices: Tensor
) -> list[Buffer]:
    """Like `linear`, where `quantized_address` may have the int8 copy of `x` that `store_inputs` writes by default."""
    outs = [builder.allocate_buffer(x.token_count, matrix.shape[0]) for matrix in matrices]
    require_matmul_scratch(builder, *matrices)
    with builder.scope():
        input_addresses = prepare_inputs(builder, x, *matrices, quantized_address=quantized_address)
        for index, matrix in enumerate(matrices):
            kernel = make_matmul_kernel(matrix, is_routed=False)
            matrix_addresses = get_matrix_addresses(builder.get_weight_address, matrix)
            operands = input_addresses[index], outs[index].address, *matrix_addresses
            _add_dense_matmul(builder, kernel, matrix, x.token_count, *operands, may_run_concurrently=index > 0)
    return outs


def per_head_linear(builder: CpuGraphBuilder, x: Buffer, matrices: HeadMatrices) -> Buffer:
    weight, loaded_weight = resolve_head_matrices(matrices)
    head_count = matrices.head_count
    weight_row_bytes = loaded_weight.size_bytes // loaded_weight.shape[0]
    if matrices.is_transposed:
        input_size = len(matrices.rows)
        output_size = loaded_weight.shape[1]
        column_pitch = weight_row_bytes
    else:
        input_size = loaded_weight.shape[1]
        output_size = len(matrices.rows)
        column_pitch = 0
    builder.resources.require_scratch(kernels.get_scratch_bytes(input_size))
    out = builder.allocate_buffer(x.token_count, head_count * output_size)
    settings = _get_matrix_settings(loaded_weight) | {"column_count": input_size, "column_pitch": column_pitch}
    kernel = CpuKernelSpec.from_function(kernels.matmul_per_head, **settings)
    matmul_count = head_count * ceil_div(x.token_count, kernels.TOKENS_PER_PANEL)
    matrix_bytes = len(matrices.rows) * weight_row_bytes
    rows_per_task = choose_rows_per_task(
        output_size, matrix_bytes, max(matmul_count, 1), x.token_count, builder.resources.thread_count
    )
    with builder.scope():
        (input_address,) = prepare_inputs(builder, x, loaded_weight)
        builder.add_launch(
            kernel,
            matmul_count * ceil_div(output_size, rows_per_task),
            x.token_count,
            head_count,
            output_size,
            rows_per_task,
            input_address,
            out.address,
            *get_matrix_addresses(builder.get_weight_address, weight),
            loaded_weight.size_bytes // head_count,
            matrices.rows.start * weight_row_bytes,
        )
    return out


def mlp(builder: CpuGraphBuilder, x: Buffer, weights: MlpWeights, activation: Activation) -> Buffer:
    gate, up, down = (get_matrix_addresses(builder.get_weight_address, matrix) for matrix in weights)
    out = builder.allocate_buffer(x.token_count, x.width)
    require_matmul_scratch(builder, *weights)
    with builder.scope():
        intermediate_address = allocate_intermediate(builder, x.token_count, weights)
        input_addresses = prepare_inputs(builder, x, weights.gate, weights.up)
        _add_dense_matmul(
            builder,
            make_gated_matmul_kernel(weights, activation, is_routed=False, has_bias=False),
            weights.gate,
            x.token_count,
            *input_addresses,
            0,  # Only a routed matmul gathers its input rows.
            intermediate_address,
            gate.values,
            up.values,
            *_NO_BIASES,
            gate.global_scale,
            up.global_scale,
            gate.scales,
            up.scales,
        )
        down_kernel = make_matmul_kernel(weights.down, is_routed=False)
        _add_dense_matmul(builder, down_kernel, weights.down, x.token_count, intermediate_address, out.address, *down)
    return out


def make_matmul_kernel(matrix: Tensor, *, is_routed: bool) -> CpuKernelSpec:
    return CpuKernelSpec.from_function(
        kernels.matmul, **_get_matrix_settings(matrix), column_pitch=get_column_pitch(matrix), is_routed=is_routed
    )


def make_gated_matmul_kernel(
    weights: MlpWeights, activation: Activation, *, is_routed: bool, has_bias: bool
) -> CpuKernelSpec:
    gate_settings = _get_matrix_settings(weights.gate)
    up_settings = _get_matrix_settings(weights.up)
    down_format = get_weight_format(weights.down)
    return CpuKernelSpec.from_function(
        kernels.gated_matmul,
        gate_format=gate_settings["format_name"],
        up_format=up_settings["format_name"],
        gate_scale_layout=gate_settings["scale_layout"],
        up_scale_layout=up_settings["scale_layout"],
        column_count=weights.gate.shape[1],
        column_pitch=get_column_pitch(weights.gate),
        is_routed=is_routed,
        quantizes_output=down_format.is_quantized,
        output_column_stride=down_format.column_stride,
        is_interleaved=weights.gate is weights.up,
        has_bias=has_bias,
        activation=activation,
    )


def get_expert_global_scales(builder: CpuGraphBuilder, moe: MoeSpec) -> list[int]:
    """Return the `global_scales` arguments of the routed gate, up and down matmuls, which use expert indices."""
    offset = FLOAT32_BYTES * builder.resources.expert_tables.first_expert_index[moe.layer_index]
    vectors = map(gather_global_scales, zip(*moe.experts, strict=True))
    return [builder.get_weight_address(vector) - offset if vector else 0 for vector in vectors]


def require_matmul_scratch(builder: CpuGraphBuilder, *matrices: Tensor) -> None:
    for matrix in matrices:
        builder.resources.require_scratch(kernels.get_scratch_bytes(matrix.shape[1]))


def prepare_inputs(
    builder: CpuGraphBuilder, x: Buffer, *matrices: Tensor, quantized_address: int | None = None
) -> list[int]:
    """Return the input address for each matrix: an int8 copy of `x` for a quantized one, and otherwise `x` itself.

    Matrices of one `column_stride` share a copy. `quantized_address` is an existing copy with a stride of 1.
    """
    copy_addresses = {} if quantized_address is None else {1: quantized_address}  # By column stride.
    weight_formats = [get_weight_format(matrix) for matrix in matrices]
    for weight_format in weight_formats:
        column_stride = weight_format.column_stride
        if weight_format.is_quantized and column_stride not in copy_addresses:
            address = builder.allocate(x.token_count * elementwise.get_quantized_row_bytes(x.width))
            kernel = CpuKernelSpec.from_function(kernels.quantize_inputs, column_stride=column_stride)
            builder.add_row_launch(kernel, x.token_count, x.address, address, x.width)
            copy_addresses[column_stride] = address
    return [
        copy_addresses[weight_format.column_stride] if weight_format.is_quantized else x.address
        for weight_format in weight_formats
    ]


def allocate_intermediate(builder: CpuGraphBuilder, row_count: int, weights: MlpWeights) -> int:
    """Allocate the gated matmul's output, which is written in the input format of `weights.down`."""
    intermediate_size = weights.down.shape[1]
    if is_quantized(weights.down):
        return builder.allocate(row_count * elementwise.get_quantized_row_bytes(intermediate_size))
    return builder.allocate(row_count * get_row_bytes(intermediate_size))


def choose_rows_per_task(
    row_count: int, matrix_bytes: int, matmul_count: int, token_count: int, thread_count: int
) -> int:
    """Split each of a launch's `matmul_count` matmuls (experts or token ranges) into tasks of equal size.

    The launch's total number of tasks is made a multiple of `thread_count`, so that no thread is idle at its end.
    """
    split_factor = min(max(token_count, 1), _MAX_TASK_SPLIT)
    tasks_per_matmul = ceil_div(matrix_bytes * split_factor, _TASK_WEIGHT_BYTES)
    tasks_per_matmul = round_up(tasks_per_matmul, thread_count // math.gcd(matmul_count, thread_count))
    return round_up(ceil_div(row_count, tasks_per_matmul), PANEL_ROWS)


def _get_matrix_settings(matrix: Tensor) -> dict[str, Setting]:
    get_weight_format(matrix)  # Raises for an unsupported format.
    return {
        "format_name": matrix.format,
        "column_count": matrix.shape[1],
        "scale_layout": tuple(get_scale_layout(matrix) or ()),
    }


def _add_dense_matmul(
    builder: CpuGraphBuilder,
    kernel: CpuKernelSpec,
    matrix: Tensor,
    token_count: int,
    *operands: int,
    may_run_concurrently: bool = False,
) -> None:
    row_count = matrix.shape[0]
    token_range_count = ceil_div(token_count, kernels.TOKENS_PER_PANEL)
    rows_per_task = choose_rows_per_task(
        row_count, matrix.size_bytes, max(token_range_count, 1), token_count, builder.resources.thread_count
    )
    task_count = token_range_count * ceil_div(row_count, rows_per_task)
    builder.add_launch(
        kernel,
        task_count,
        *_NO_ROUTING,
        token_count,
        row_count,
        rows_per_task,
        *operands,
        may_run_concurrently=may_run_concurrently,
    )


class CpuMatmulOps(CpuGraphBuilder):
    linear = linear
    per_head_linear = per_head_linear
    mlp = mlp
