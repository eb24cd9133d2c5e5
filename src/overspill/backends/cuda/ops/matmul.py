"""The GPU's ops that read resident weight matrices, and the matmul helpers that they share with `moe`.

A matmul kernel reads its input in one of the encodings of `kernels.encoding`, so an encoding launch may precede it.
"""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

from overspill.backends.cuda import tiling
from overspill.backends.cuda.graph_builder import NO_RESIDUAL, CudaGraphBuilder, EncodedBuffer
from overspill.backends.cuda.kernels import matmul as kernels
from overspill.backends.cuda.kernels.activations import get_activation_settings
from overspill.backends.cuda.kernels.dequantize_codegen import WeightLayout
from overspill.backends.cuda.kernels.encoding import Encoding, get_encoded_row_bytes
from overspill.backends.cuda.kernels.kernel_spec import CudaKernelLaunch, CudaKernelSpec
from overspill.backends.cuda.kernels.matvec import MAX_MATRICES
from overspill.backends.cuda.row_kernel import RowKernel, get_row_stride
from overspill.backends.cuda.tiling import MatrixOperand, get_encoding, get_tile_tokens, get_weight_layout
from overspill.backends.matrix_scales import gather_global_scales, get_matrix_addresses
from overspill.backends.quantization.block_scales import get_scale_layout
from overspill.backends.quantization.unpack_primitives import SUB_BLOCK_SIZE
from overspill.backends.specs.matmul import HeadMatrices, MlpWeights
from overspill.backends.specs.moe import Activation, MoeSpec
from overspill.backends.weight_loader import resolve_head_matrices
from overspill.backends.workspace import Buffer
from overspill.checkpoint.types import Tensor
from overspill.sizes import FLOAT32_BYTES, ceil_div

_UNUSED_MATRIX = (0, 0, 0, 0, 0)  # The three addresses, the output and the row count of a matvec's unused operand.


class TokenTiles(NamedTuple):
    """The rows that a matmul computes (tokens, or a routed matmul's assignments), and how it finds their experts."""

    tile_tokens: int  # 1 selects the matvec kernel, and more the tensor core kernel.
    tile_count: int
    token_count: int
    is_gathered: bool = False  # The rows are listed in routed tiles at `tiles_address`. See `kernels.matmul`.
    tiles_address: int = 0
    expert_indices_address: int = 0  # int64 [assignment]
    slot_table_address: int = 0  # int64 [expert index], for a routed matvec.


class MatmulInput(NamedTuple):
    """Two addresses of the same activations. A matvec reads the first for float weights and the second otherwise."""

    float_address: int
    encoded_address: int


def embed(builder: CudaGraphBuilder, table: Tensor, scale: float) -> Buffer:
    out = builder.allocate_buffer(builder.shape.token_count, table.shape[1])
    token_ids_address = builder.get_input_address(builder.metadata.token_ids)
    rows_address = builder.get_weight_address(table.without_scales())
    gather_rows(builder, table, out, out.token_count, token_ids_address, rows_address, scale)
    return out


def gather_rows(
    builder: CudaGraphBuilder,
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
    width = table.shape[1]
    settings = tiling.get_tile_settings(get_weight_layout(table), tiling.SMALL_TILE_TOKENS)
    kernel = CudaKernelSpec.from_function(
        kernels.embed_tokens, **settings, scale=scale, out_row_stride=get_row_stride(width)
    )
    tile_columns = settings["tile_blocks"] * settings["block_values"]
    builder.add_grid_launch(
        kernel,
        (ceil_div(row_count, settings["tile_rows"]), ceil_div(width, tile_columns)),
        row_count,
        row_indices_address,
        out.address,
        builder.resources.codebooks_address,
        rows_address,
        builder.get_weight_address(table.scales.tensor if table.scales else None),
        builder.get_weight_address(gather_global_scales([table])),
    )


def linear(builder: CudaGraphBuilder, x: Buffer, *matrices: Tensor) -> list[Buffer]:
    outs = [builder.allocate_buffer(x.token_count, matrix.shape[0]) for matrix in matrices]
    operands = [_make_operand(builder, matrix) for matrix in matrices]
    _add_dense_matmuls(builder, x, operands, outs)
    return outs


def per_head_linear(builder: CudaGraphBuilder, x: Buffer, matrices: HeadMatrices) -> Buffer:
    weight, loaded_weight = resolve_head_matrices(matrices)
    weight_row_bytes = loaded_weight.size_bytes // loaded_weight.shape[0]
    head_bytes = loaded_weight.size_bytes // matrices.head_count
    offset_bytes = matrices.rows.start * weight_row_bytes
    if matrices.is_transposed:
        input_size = len(matrices.rows)
        output_size = loaded_weight.shape[1]
        column_pitch = weight_row_bytes
    else:
        input_size = loaded_weight.shape[1]
        output_size = len(matrices.rows)
        column_pitch = 0
    layout = WeightLayout.from_format(loaded_weight.format, input_size, column_pitch, [head_bytes, offset_bytes])
    if scale_layout := get_scale_layout(loaded_weight):
        layout = layout.with_scales(scale_layout._replace(first_row=scale_layout.first_row + matrices.rows.start))
    out = builder.allocate_buffer(x.token_count, matrices.head_count * output_size)
    addresses = get_matrix_addresses(builder.get_weight_address, weight)
    operand = MatrixOperand(
        layout, output_size, addresses.values + offset_bytes, addresses.scales, addresses.global_scale
    )
    _add_dense_matmuls(builder, x, [operand], [out], head_count=matrices.head_count, head_bytes=head_bytes)
    return out


def mlp(builder: CudaGraphBuilder, x: Buffer, weights: MlpWeights, activation: Activation) -> Buffer:
    out = builder.allocate_buffer(x.token_count, x.width)
    down = _make_operand(builder, weights.down)
    tiles = _get_dense_tiles(x.token_count)
    first_matrices = [weights.gate] if weights.gate == weights.up else [weights.gate, weights.up]
    with builder.scope():
        gate_and_up = linear(builder, x, *first_matrices)
        encoding = get_encoding(tiles.tile_tokens, [down.layout])
        intermediate_address = allocate_encoded(builder, x.token_count, down.layout.columns)
        builder.add_launch(make_encode_launch(builder, tiles, gate_and_up, encoding, intermediate_address, activation))
        intermediate = MatmulInput(intermediate_address, intermediate_address)
        (down_launch,) = make_matmul_launches(builder, tiles, intermediate, [down], [out])
        builder.add_fusable_launch(down_launch, out)
    return out


def make_expert_operands(builder: CudaGraphBuilder, moe: MoeSpec) -> list[MatrixOperand]:
    """Return the gate, up and down operands of a layer's routed matmuls."""
    tables = builder.resources.expert_tables
    first_expert_index = tables.first_expert_index[moe.layer_index]
    layer_offsets = tables.matrix_offsets[:, first_expert_index : first_expert_index + len(moe.experts)]
    operands = []
    for index, matrices in enumerate(zip(*moe.experts, strict=True)):
        value_offsets, scale_offsets = layer_offsets[index].T.tolist()
        layout = get_weight_layout(matrices[0], value_offsets, scale_offsets)
        global_scales = builder.get_weight_address(gather_global_scales(matrices))
        operands.append(MatrixOperand(layout, matrices[0].shape[0], index, 0, global_scales, first_expert_index))
    return operands


def encode_input(builder: CudaGraphBuilder, x: Buffer, encoding: Encoding) -> MatmulInput:
    """Encode `x`, unless its own kernel has done so already. The workspace use is the same in every case."""
    encoded_address = allocate_encoded(builder, x.token_count, x.width)
    if encoding == "float":
        return MatmulInput(x.address, x.address)
    encoded = builder.encoded_buffer
    if encoded and encoded.buffer is x and encoded.encoding == encoding:
        return MatmulInput(x.address, encoded.address)
    builder.add_launch(make_encode_launch(builder, _get_dense_tiles(x.token_count), [x], encoding, encoded_address))
    return MatmulInput(x.address, encoded_address)


def allocate_encoded(builder: CudaGraphBuilder, row_count: int, width: int) -> int:
    """Allocate enough for any encoding, so that workspace use grows monotonically with the batch size."""
    row_bytes = max(get_encoded_row_bytes("float", width), get_encoded_row_bytes("half", width))
    return builder.allocate(row_count * row_bytes)


def declare_int8_copy(builder: CudaGraphBuilder, x: Buffer, encoded_address: int) -> int:
    """If a matvec can read `x`, record that its kernel also encodes it. Return the bytes of an encoded row, or 0."""
    if get_tile_tokens(x.token_count) > 1 or x.width % SUB_BLOCK_SIZE:
        return 0
    builder.encoded_buffer = EncodedBuffer(x, "int8", encoded_address)
    return get_encoded_row_bytes("int8", x.width)


def make_encode_launch(
    builder: CudaGraphBuilder,
    tiles: TokenTiles,
    sources: Sequence[Buffer],
    encoding: Encoding,
    target_address: int,
    activation: Activation | None = None,
    *,
    first_expert_index: int = 0,
    biases: MlpWeights | None = None,
) -> CudaKernelLaunch:
    """With an `activation`, `sources` are the gate and up outputs, or one buffer in which they are interleaved."""
    column_stride = 2 if activation and len(sources) == 1 else 1
    width = sources[0].width // column_stride
    tile_tokens = tiles.tile_tokens if tiles.is_gathered else 0
    kernel = RowKernel.from_function(
        kernels.encode_inputs,
        width,
        needs_whole_rows=True,
        encoding=encoding,
        encoded_row_bytes=get_encoded_row_bytes(encoding, width),
        **get_activation_settings(activation),
        column_stride=column_stride,
        has_bias=biases is not None,
        tile_tokens=tile_tokens,
        row_stride=get_row_stride(sources[0].width),
    )
    return kernel.make_launch(
        tiles.tile_count * tile_tokens if tiles.is_gathered else tiles.token_count,
        tiles.tiles_address,
        sources[0].address,
        sources[-1].address,
        target_address,
        tiles.expert_indices_address,
        first_expert_index,
        builder.get_weight_address(biases.gate) if biases else 0,
        builder.get_weight_address(biases.up) if biases else 0,
    )


def make_matmul_launches(
    builder: CudaGraphBuilder,
    tiles: TokenTiles,
    inputs: MatmulInput,
    matrices: Sequence[MatrixOperand],
    outs: Sequence[Buffer],
    *,
    head_count: int = 1,
    head_bytes: int = 0,
    assignments_per_input: int = 0,
) -> list[CudaKernelLaunch]:
    """Multiply `inputs` by each matrix. Every launch's arguments end with `NO_RESIDUAL`.

    `assignments_per_input` is 0 for a dense matmul. In a routed one, that many assignments share each input row.
    """
    column_count = matrices[0].layout.columns
    resources = builder.resources
    operands = []
    for matrix, out in zip(matrices, outs, strict=True):
        global_scales = matrix.global_scales
        if global_scales and tiles.tile_tokens == 1:  # A matvec has expert indices, and a routed tile has expert ids.
            global_scales -= FLOAT32_BYTES * matrix.first_expert_index
        operands.append((matrix.weights, matrix.scales, global_scales, out.address, matrix.height))
    launches = []

    if tiles.tile_tokens > 1:
        shared_arguments = (
            tiles.tile_count,
            tiles.tiles_address,
            tiles.token_count,
            column_count,
            inputs.encoded_address,
            resources.codebooks_address,
            head_bytes,
        )
        for matrix, operand in zip(matrices, operands, strict=True):
            kernel, program_count = tiling.build_matmul_kernel(
                matrix, tiles.tile_tokens, head_count, assignments_per_input
            )
            grid = program_count * tiles.tile_count, head_count
            launches.append(CudaKernelLaunch(kernel, grid, shared_arguments + operand + NO_RESIDUAL))
        return launches

    for indices in batched(range(len(matrices)), MAX_MATRICES):  # One matvec launch computes several matrices.
        launch_matrices = [matrices[index] for index in indices]
        kernel, program_count = tiling.build_matvec_kernel(launch_matrices, head_count, assignments_per_input)
        arguments = (
            tiles.token_count,
            column_count,
            *inputs,
            resources.codebooks_address,
            head_bytes,
            tiles.expert_indices_address,
            tiles.slot_table_address,
            resources.matrix_offsets_address,
            *(value for index in indices for value in operands[index]),
            *(_UNUSED_MATRIX * (MAX_MATRICES - len(indices))),
            *NO_RESIDUAL,
        )
        launches.append(CudaKernelLaunch(kernel, (program_count * tiles.token_count, head_count), arguments))
    return launches


def _make_operand(builder: CudaGraphBuilder, matrix: Tensor) -> MatrixOperand:
    addresses = get_matrix_addresses(builder.get_weight_address, matrix)
    return MatrixOperand(get_weight_layout(matrix), matrix.shape[0], *addresses)


def _add_dense_matmuls(
    builder: CudaGraphBuilder,
    x: Buffer,
    matrices: Sequence[MatrixOperand],
    outs: Sequence[Buffer],
    *,
    head_count: int = 1,
    head_bytes: int = 0,
) -> None:
    tiles = _get_dense_tiles(x.token_count)
    encoding = get_encoding(tiles.tile_tokens, [matrix.layout for matrix in matrices])
    with builder.scope():
        inputs = encode_input(builder, x, encoding)
        launches = make_matmul_launches(
            builder, tiles, inputs, matrices, outs, head_count=head_count, head_bytes=head_bytes
        )
    if len(matrices) == 1:
        builder.add_fusable_launch(launches[0], outs[0], input_buffer=x)
    else:
        for launch in launches:
            builder.add_launch(launch)


def _get_dense_tiles(token_count: int) -> TokenTiles:
    tile_tokens = get_tile_tokens(token_count)
    return TokenTiles(tile_tokens, ceil_div(token_count, tile_tokens), token_count)


class CudaMatmulOps(CudaGraphBuilder):
    linear = linear
    per_head_linear = per_head_linear
    mlp = mlp
