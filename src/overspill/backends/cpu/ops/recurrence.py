"""The CPU's ops for recurrent layers."""

from overspill.backends.cpu.graph_builder import CpuGraphBuilder
from overspill.backends.cpu.jit.kernel_spec import CpuKernelSpec
from overspill.backends.cpu.kernels import recurrence as kernels
from overspill.backends.cpu.ops.elementwise import add_bias, rms_norm
from overspill.backends.specs.recurrence import DEFAULT_CONV_OPTIONS, ChannelDecay, ConvOptions, DeltaRuleSpec
from overspill.backends.workspace import ROW_ALIGNMENT, Buffer
from overspill.checkpoint.types import Tensor
from overspill.sizes import ceil_div


def causal_conv1d(
    builder: CpuGraphBuilder,
    cache_index: int,
    x: Buffer,
    weights: Tensor,
    options: ConvOptions = DEFAULT_CONV_OPTIONS,
    dynamic_weights: Buffer | None = None,
) -> None:
    settings = options.get_kernel_settings(x.width, weights, dynamic_weights.width if dynamic_weights else 0)
    builder.add_launch(
        CpuKernelSpec.from_function(kernels.causal_conv1d, **settings),
        builder.shape.sequence_count * ceil_div(x.width, kernels.CHANNELS_PER_TASK),
        *get_state_arguments(builder, cache_index),
        options.state_offset_bytes,
        x.address,
        builder.get_weight_address(weights),
        dynamic_weights.address if dynamic_weights else 0,
    )


def gated_delta_rule(
    builder: CpuGraphBuilder,
    spec: DeltaRuleSpec,
    queries: Buffer,
    keys: Buffer,
    values: Buffer,
    dt: Buffer,
    beta: Buffer,
) -> None:
    if spec.channel_decay:
        _compute_channel_decays(builder, spec, spec.channel_decay, dt)
    else:
        add_bias(builder, dt, spec.dt_bias)
    norm = spec.norm_constants
    queries = rms_norm(builder, queries, None, norm.epsilon, norm.query_scale, size=spec.key_size)
    keys = rms_norm(builder, keys, None, norm.epsilon, norm.key_scale, size=spec.key_size)
    settings = spec.get_kernel_settings(beta.width, keys.width, values.width)
    builder.add_launch(
        CpuKernelSpec.from_function(kernels.gated_delta_rule, **settings),
        builder.shape.sequence_count * values.width // ROW_ALIGNMENT,  # A task computes that many value dimensions.
        *get_state_arguments(builder, spec.cache_index),
        spec.conv_state_bytes,
        *(buffer.address for buffer in (queries, keys, values, dt, beta)),
        builder.get_weight_address(spec.decay_rates),
    )


def _compute_channel_decays(
    builder: CpuGraphBuilder, spec: DeltaRuleSpec, channel_decay: ChannelDecay, dt: Buffer
) -> None:
    settings = spec.get_decay_kernel_settings(channel_decay)
    kernel = CpuKernelSpec.from_function(kernels.compute_channel_decays, width=dt.width, **settings)
    bias_address = builder.get_weight_address(spec.dt_bias)
    rates_address = builder.get_weight_address(spec.decay_rates)
    builder.add_row_launch(kernel, dt.token_count, dt.address, bias_address, rates_address)


def get_state_arguments(builder: CpuGraphBuilder, cache_index: int) -> tuple[int, int, int]:
    """Return the arguments with which a kernel finds each sequence's state and snapshots."""
    metadata = builder.metadata
    return metadata.sequences.ctypes.data, metadata.snapshot_tables.ctypes.data, cache_index


class CpuRecurrenceOps(CpuGraphBuilder):
    causal_conv1d = causal_conv1d
    gated_delta_rule = gated_delta_rule
