"""The GPU's ops for manifold-constrained hyper-connections (mHC)."""

from overspill.backends.cuda.graph_builder import CudaGraphBuilder
from overspill.backends.cuda.kernels import hyper_connections as kernels
from overspill.backends.cuda.kernels.kernel_spec import next_power_of_two
from overspill.backends.cuda.row_kernel import RowKernel, get_row_stride
from overspill.backends.specs.hyper_connections import HyperConnectionSpec
from overspill.backends.workspace import Buffer


def read_streams(builder: CudaGraphBuilder, spec: HyperConnectionSpec, streams: Buffer, coefficients: Buffer) -> Buffer:
    builder.mark_modified(coefficients)
    out = builder.allocate_buffer(streams.token_count, streams.width // spec.stream_count)
    kernel = RowKernel.from_function(
        kernels.read_streams,
        out.width,
        needs_whole_rows=True,
        **spec.get_kernel_settings(),
        coefficients_stride=get_row_stride(coefficients.width),
        tile_streams=next_power_of_two(spec.stream_count),
    )
    builder.add_row_launch(
        kernel,
        streams.token_count,
        streams.address,
        out.address,
        coefficients.address,
        builder.get_weight_address(spec.scales),
        builder.get_weight_address(spec.biases),
    )
    return out


def write_streams(builder: CudaGraphBuilder, streams: Buffer, output: Buffer, coefficients: Buffer) -> None:
    builder.mark_modified(streams)
    stream_count = streams.width // output.width
    kernel = RowKernel.from_function(
        kernels.write_streams,
        output.width,
        stream_count=stream_count,
        coefficients_stride=get_row_stride(coefficients.width),
        tile_streams=next_power_of_two(stream_count),
    )
    builder.add_row_launch(kernel, streams.token_count, streams.address, output.address, coefficients.address)


class CudaHyperConnectionOps(CudaGraphBuilder):
    read_streams = read_streams
    write_streams = write_streams
