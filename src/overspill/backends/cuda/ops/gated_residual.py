"""The GPU's ops for Qwen4's gated residual streams. Each kernel before a matmul also encodes that matmul's input."""

from typing import Any

from overspill.backends.cuda.graph_builder import CudaGraphBuilder, EncodedBuffer
from overspill.backends.cuda.kernels import gated_residual as kernels
from overspill.backends.cuda.kernels.encoding import Encoding, get_encoded_row_bytes
from overspill.backends.cuda.ops.matmul import linear
from overspill.backends.cuda.row_kernel import RowKernel, get_row_stride
from overspill.backends.cuda.tiling import get_tile_tokens
from overspill.backends.quantization.unpack_primitives import SUB_BLOCK_SIZE
from overspill.backends.specs.gated_residual import GatedResidualSpec, StreamNormSpec
from overspill.backends.workspace import Buffer

_NO_INJECTION = (0, 0)  # The addresses of a sublayer's output and of its injection weights.


def normalize_streams(builder: CudaGraphBuilder, spec: StreamNormSpec, streams: Buffer) -> Buffer:
    out = builder.allocate_buffer(streams.token_count, streams.width)
    _add_norm_launch(builder, spec, streams, out, encoded_address=None)
    return out


def read_gated_streams(builder: CudaGraphBuilder, spec: GatedResidualSpec, streams: Buffer) -> tuple[Buffer, Buffer]:
    token_count = streams.token_count
    stream_count = spec.norm.stream_count
    out, encoded_out = _allocate_matmul_input(builder, token_count, spec.norm.hidden_size)
    injection_weights = builder.allocate_buffer(token_count, stream_count)
    with builder.scope():
        normalized, encoded_normalized = _allocate_matmul_input(builder, token_count, streams.width)
        _add_norm_launch(builder, spec.norm, streams, normalized, encoded_normalized)
        projections = linear(builder, normalized, *spec.input_matrices)
        low_rank = projections[0]  # [token, rank]
        injection_logits = projections[-1]  # [token, stream]; not read without `spec.inject`

        activated, encoded_activated = _allocate_matmul_input(builder, token_count, low_rank.width)
        _add_encoding_launch(
            builder,
            kernels.activate_low_rank,
            (low_rank.address, injection_logits.address, injection_weights.address),
            activated,
            encoded_activated,
            stream_count=stream_count,
            has_injection=spec.inject is not None,
            row_stride=get_row_stride(low_rank.width),
        )

        (gates,) = linear(builder, activated, spec.up)  # [token, stream, hidden_size]
        inputs = normalized.address, gates.address
        _add_encoding_launch(builder, kernels.mix_streams, inputs, out, encoded_out, stream_count=stream_count)
    return out, injection_weights


def inject_into_streams(builder: CudaGraphBuilder, streams: Buffer, output: Buffer, injection_weights: Buffer) -> None:
    builder.mark_modified(streams)
    kernel = RowKernel.from_function(kernels.inject_into_streams, streams.width, hidden_size=output.width)
    builder.add_row_launch(kernel, streams.token_count, streams.address, output.address, injection_weights.address)


def gate_by_similarity(builder: CudaGraphBuilder, keys: Buffer, queries: Buffer, values: Buffer) -> None:
    builder.mark_modified(keys)
    stream_count = keys.width // values.width
    kernel = RowKernel.from_function(
        kernels.gate_by_similarity,
        values.width,
        needs_whole_rows=True,
        stream_count=stream_count,
        scale=values.width**-0.5,
    )
    builder.add_row_launch(kernel, keys.token_count * stream_count, keys.address, queries.address, values.address)


def _add_norm_launch(
    builder: CudaGraphBuilder, spec: StreamNormSpec, streams: Buffer, out: Buffer, encoded_address: int | None
) -> None:
    inputs = streams.address, *_take_injection(builder, streams), builder.get_weight_address(spec.weight)
    _add_encoding_launch(builder, kernels.normalize_streams, inputs, out, encoded_address, **spec.get_kernel_settings())


def _take_injection(builder: CudaGraphBuilder, streams: Buffer) -> tuple[int, int]:
    """If the latest launch injects into `streams`, remove it and return its operands, to be fused into a norm.

    Those operands' scope has exited, so the norm's output may overlap them. That is safe only in a single program.
    """
    if streams.token_count != 1 or not builder.pending_launches:
        return _NO_INJECTION
    launch = builder.pending_launches[-1]
    if launch.kernel.function is not kernels.inject_into_streams:
        return _NO_INJECTION
    _, streams_address, output_address, weights_address = launch.arguments
    if streams_address != streams.address:
        return _NO_INJECTION
    builder.pending_launches.pop()
    return output_address, weights_address


def _allocate_matmul_input(builder: CudaGraphBuilder, token_count: int, width: int) -> tuple[Buffer, int]:
    """Return a buffer, and the address of space for its encoded copy."""
    buffer = builder.allocate_buffer(token_count, width)
    return buffer, builder.allocate(token_count * get_encoded_row_bytes("half", width))


def _add_encoding_launch(
    builder: CudaGraphBuilder,
    function: Any,
    inputs: tuple[int, ...],
    out: Buffer,
    encoded_address: int | None,
    **settings: Any,
) -> None:
    """Launch a kernel that writes `out` and, unless `encoded_address` is None, the copy that `linear` then reads."""
    encoding: Encoding = "float"
    if encoded_address is not None and out.width % SUB_BLOCK_SIZE == 0:
        encoding = "int8" if get_tile_tokens(out.token_count) == 1 else "half"
        builder.encoded_buffer = EncodedBuffer(out, encoding, encoded_address)
    kernel = RowKernel.from_function(
        function,
        out.width,
        needs_whole_rows=True,
        **settings,
        encoding=encoding,
        encoded_row_bytes=get_encoded_row_bytes(encoding, out.width),
    )
    builder.add_row_launch(kernel, out.token_count, *inputs, out.address, encoded_address or 0)


class CudaGatedResidualOps(CudaGraphBuilder):
    normalize_streams = normalize_streams
    read_gated_streams = read_gated_streams
    inject_into_streams = inject_into_streams
    gate_by_similarity = gate_by_similarity
