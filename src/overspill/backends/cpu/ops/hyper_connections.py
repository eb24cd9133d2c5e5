"""The CPU's ops for manifold-constrained hyper-connections (mHC)."""

from overspill.backends.cpu.graph_builder import CpuGraphBuilder
from overspill.backends.cpu.jit.kernel_spec import CpuKernelSpec
from overspill.backends.cpu.kernels import hyper_connections as kernels
from overspill.backends.specs.hyper_connections import HyperConnectionSpec
from overspill.backends.workspace import Buffer


def read_streams(builder: CpuGraphBuilder, spec: HyperConnectionSpec, streams: Buffer, coefficients: Buffer) -> Buffer:
    out = builder.allocate_buffer(streams.token_count, streams.width // spec.stream_count)
    builder.add_row_launch(
        CpuKernelSpec.from_function(kernels.read_streams, width=out.width, **spec.get_kernel_settings()),
        streams.token_count,
        streams.address,
        out.address,
        coefficients.address,
        coefficients.row_bytes,
        builder.get_weight_address(spec.scales),
        builder.get_weight_address(spec.biases),
    )
    return out


def write_streams(builder: CpuGraphBuilder, streams: Buffer, output: Buffer, coefficients: Buffer) -> None:
    stream_count = streams.width // output.width
    kernel = CpuKernelSpec.from_function(kernels.write_streams, width=output.width, stream_count=stream_count)
    builder.add_row_launch(
        kernel, streams.token_count, streams.address, output.address, coefficients.address, coefficients.row_bytes
    )


class CpuHyperConnectionOps(CpuGraphBuilder):
    read_streams = read_streams
    write_streams = write_streams
