"""The CPU's ops for Qwen4's gated residual streams."""

from overspill.backends.cpu.graph_builder import CpuGraphBuilder
from overspill.backends.cpu.jit.kernel_spec import CpuKernelSpec
from overspill.backends.cpu.kernels import gated_residual as kernels
from overspill.backends.cpu.kernels.elementwise import get_quantized_row_bytes
from overspill.backends.cpu.ops.matmul import linear_prequantized
from overspill.backends.specs.gated_residual import GatedResidualSpec, StreamNormSpec
from overspill.backends.weight_loader import is_quantized
from overspill.backends.workspace import Buffer


def normalize_streams(builder: CpuGraphBuilder, spec: StreamNormSpec, streams: Buffer) -> Buffer:
    out, _ = _add_norm_launch(builder, spec, streams, quantizes=False)
    return out


def read_gated_streams(builder: CpuGraphBuilder, spec: GatedResidualSpec, streams: Buffer) -> tuple[Buffer, Buffer]:
    token_count = streams.token_count
    stream_count = spec.norm.stream_count
    out = builder.allocate_buffer(token_count, spec.norm.hidden_size)
    injection_weights = builder.allocate_buffer(token_count, stream_count)
    with builder.scope():
        quantizes_streams = any(map(is_quantized, spec.input_matrices))
        normalized, quantized_address = _add_norm_launch(builder, spec.norm, streams, quantizes=quantizes_streams)
        projections = linear_prequantized(builder, normalized, quantized_address, *spec.input_matrices)
        low_rank = projections[0]  # [token, rank]
        injection_logits = projections[-1]  # [token, stream]; not read without `spec.inject`

        quantized_address = builder.allocate(token_count * get_quantized_row_bytes(low_rank.width))
        activation_kernel = CpuKernelSpec.from_function(
            kernels.activate_low_rank,
            stream_count=stream_count,
            rank=low_rank.width,
            has_injection=spec.inject is not None,
            quantizes=is_quantized(spec.up),
        )
        operands = low_rank.address, quantized_address, injection_logits.address, injection_weights.address
        builder.add_launch(activation_kernel, token_count, *operands)

        (gates,) = linear_prequantized(builder, low_rank, quantized_address, spec.up)  # [token, stream, hidden_size]
        mix_kernel = CpuKernelSpec.from_function(kernels.mix_streams, stream_count=stream_count, hidden_size=out.width)
        builder.add_launch(mix_kernel, token_count, normalized.address, gates.address, out.address)
    return out, injection_weights


def inject_into_streams(builder: CpuGraphBuilder, streams: Buffer, output: Buffer, injection_weights: Buffer) -> None:
    kernel = CpuKernelSpec.from_function(
        kernels.inject_into_streams, stream_count=injection_weights.width, hidden_size=output.width
    )
    builder.add_launch(kernel, streams.token_count, streams.address, output.address, injection_weights.address)


def gate_by_similarity(builder: CpuGraphBuilder, keys: Buffer, queries: Buffer, values: Buffer) -> None:
    kernel = CpuKernelSpec.from_function(
        kernels.gate_by_similarity, stream_count=keys.width // values.width, hidden_size=values.width
    )
    builder.add_launch(kernel, keys.token_count, keys.address, queries.address, values.address)


def _add_norm_launch(
    builder: CpuGraphBuilder, spec: StreamNormSpec, streams: Buffer, *, quantizes: bool
) -> tuple[Buffer, int]:
    """Return the normalized streams, and with `quantizes` the address of their int8 copy."""
    out = builder.allocate_buffer(streams.token_count, streams.width)
    quantized_address = builder.allocate(out.token_count * get_quantized_row_bytes(out.width)) if quantizes else 0
    kernel = CpuKernelSpec.from_function(kernels.normalize_streams, **spec.get_kernel_settings(), quantizes=quantizes)
    weight_address = builder.get_weight_address(spec.weight)
    builder.add_launch(kernel, out.token_count, streams.address, weight_address, out.address, quantized_address)
    return out, quantized_address


class CpuGatedResidualOps(CpuGraphBuilder):
    normalize_streams = normalize_streams
    read_gated_streams = read_gated_streams
    inject_into_streams = inject_into_streams
    gate_by_similarity = gate_by_similarity
