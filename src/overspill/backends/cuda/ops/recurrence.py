"""The GPU's ops for recurrent layers."""

from overspill.backends.cuda.graph_builder import CudaGraphBuilder
from overspill.backends.cuda.kernels import recurrence as kernels
from overspill.backends.cuda.kernels.kernel_spec import CudaKernelSpec, next_power_of_two
from overspill.backends.cuda.ops.elementwise import rms_norm
from overspill.backends.cuda.row_kernel import RowKernel, get_row_stride
from overspill.backends.specs.recurrence import DEFAULT_CONV_OPTIONS, ChannelDecay, ConvOptions, DeltaRuleSpec
from overspill.backends.workspace import ROW_ALIGNMENT, Buffer
from overspill.checkpoint.types import Tensor
from overspill.sizes import ceil_div

_CHANNELS_PER_PROGRAM = 128


def causal_conv1d(
    builder: CudaGraphBuilder,
    cache_index: int,
    x: Buffer,
    weights: Tensor,
    options: ConvOptions = DEFAULT_CONV_OPTIONS,
    dynamic_weights: Buffer | None = None,
) -> None:
    builder.mark_modified(x)
    dynamic_width = dynamic_weights.width if dynamic_weights else 0
    settings = options.get_kernel_settings(x.width, weights, dynamic_width)
    window_size = (settings["tap_count"] - 1) * options.dilation + 1
    kernel = CudaKernelSpec.from_function(
        kernels.causal_conv1d,
        **settings,
        dynamic_row_stride=get_row_stride(dynamic_width),
        window_size=window_size,
        ring_size=next_power_of_two(window_size),
        tile_channels=_CHANNELS_PER_PROGRAM,
    )
    builder.add_grid_launch(
        kernel,
        (builder.shape.sequence_count, ceil_div(x.width, _CHANNELS_PER_PROGRAM)),
        *get_state_arguments(builder, cache_index),
        options.state_offset_bytes,
        x.address,
        builder.get_weight_address(weights),
        dynamic_weights.address if dynamic_weights else 0,
    )


def gated_delta_rule(
    builder: CudaGraphBuilder,
    spec: DeltaRuleSpec,
    queries: Buffer,
    keys: Buffer,
    values: Buffer,
    dt: Buffer,
    beta: Buffer,
) -> None:
    builder.mark_modified(values, dt)
    if spec.channel_decay:
        _compute_channel_decays(builder, spec, spec.channel_decay, dt)
    norm = spec.norm_constants
    if not builder.is_small_batch:  # In the kernel, the norms would lengthen each iteration of its loop over tokens.
        queries = rms_norm(builder, queries, None, norm.epsilon, norm.query_scale, size=spec.key_size)
        keys = rms_norm(builder, keys, None, norm.epsilon, norm.key_scale, size=spec.key_size)
    kernel = CudaKernelSpec.from_function(
        kernels.gated_delta_rule,
        **spec.get_kernel_settings(beta.width, keys.width, values.width),
        has_norms=builder.is_small_batch,
        **norm._asdict(),
        row_stride=get_row_stride(beta.width),
        tile_dims=next_power_of_two(spec.key_size),
    )
    builder.add_grid_launch(
        kernel,
        (builder.shape.sequence_count, values.width // ROW_ALIGNMENT),  # A program computes that many value dimensions.
        *get_state_arguments(builder, spec.cache_index),
        spec.conv_state_bytes,
        *(buffer.address for buffer in (queries, keys, values, dt, beta)),
        builder.get_weight_address(spec.decay_rates),
        builder.get_weight_address(spec.dt_bias),
    )


def _compute_channel_decays(
    builder: CudaGraphBuilder, spec: DeltaRuleSpec, channel_decay: ChannelDecay, dt: Buffer
) -> None:
    settings = spec.get_decay_kernel_settings(channel_decay)
    kernel = RowKernel.from_function(kernels.compute_channel_decays, dt.width, **settings)
    bias_address = builder.get_weight_address(spec.dt_bias)
    rates_address = builder.get_weight_address(spec.decay_rates)
    builder.add_row_launch(kernel, dt.token_count, dt.address, bias_address, rates_address)


def get_state_arguments(builder: CudaGraphBuilder, cache_index: int) -> tuple[int, int, int]:
    """Return the arguments with which a kernel finds each sequence's state and snapshots."""
    sequences_address = builder.get_input_address(builder.metadata.sequences)
    snapshots_address = builder.get_input_address(builder.metadata.snapshot_tables)
    return sequences_address, snapshots_address, cache_index


class CudaRecurrenceOps(CudaGraphBuilder):
    causal_conv1d = causal_conv1d
    gated_delta_rule = gated_delta_rule
