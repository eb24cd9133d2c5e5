"""The GPU's op for rotary position embeddings, into which preceding per-head norms and the KV's store are fused."""

from collections.abc import Sequence
from itertools import batched

from overspill.backends.cuda.graph_builder import CudaGraphBuilder
from overspill.backends.cuda.kernels import elementwise
from overspill.backends.cuda.kernels import rope as kernels
from overspill.backends.cuda.kernels.kernel_spec import CudaKernelLaunch
from overspill.backends.cuda.row_kernel import RowKernel
from overspill.backends.quantization.registry import check_format
from overspill.backends.specs.attention import AttentionSpec, RopeSpec
from overspill.backends.workspace import Buffer
from overspill.sizes import FLOAT32_BYTES, ceil_div

_BUFFERS_PER_LAUNCH = 2
_NO_KV_STORE = (0, 0, 0, 0, 0)  # The kernel's last arguments.


def apply_rope(builder: CudaGraphBuilder, rope: RopeSpec, head_size: int, *buffers: Buffer) -> None:
    builder.mark_modified(*buffers)
    for launch_buffers in batched(buffers, _BUFFERS_PER_LAUNCH):
        add_rope_launch(builder, rope, head_size, launch_buffers)


def add_rope_launch(
    builder: CudaGraphBuilder, rope: RopeSpec, head_size: int, buffers: Sequence[Buffer], *, is_shift: bool = False
) -> None:
    """Rotate one or two buffers in place. See `BatchMetadata.get_rope_table` for `is_shift`."""
    norm_launches = [] if rope.first_dim else _take_head_norms(builder, head_size, buffers)
    norm_settings = dict(norm_launches[0].kernel.settings) if norm_launches else {}
    table_address = _get_rope_table_address(builder, rope, is_shift)
    kernel = RowKernel.from_function(
        kernels.apply_rope,
        head_size if norm_launches else 2 * len(rope.frequencies),
        needs_whole_rows=True,
        pair_count=len(rope.frequencies),
        is_interleaved=rope.is_interleaved,
        head_size=head_size,
        has_norm=bool(norm_launches),
        epsilon=norm_settings.get("EPSILON", 0),
        scale=norm_settings.get("SCALE", 0),
        weight_offset=norm_settings.get("WEIGHT_OFFSET", 0),
        stores_kv=False,
        window_size=0,
    )
    operands: list[int] = []
    for index in (0, -1):  # The kernel always takes two sets of operands, and the grid selects how many are used.
        buffer = buffers[index]
        target_address = buffer.address + FLOAT32_BYTES * rope.first_dim
        source_address = target_address
        weight_address = 0
        if norm_launches:
            _, source_address, _, weight_address, _ = norm_launches[index].arguments
        operands += buffer.width // head_size, source_address, target_address, weight_address
    row_count = max(buffer.token_count * buffer.width // head_size for buffer in buffers)
    grid = ceil_div(row_count, kernel.tile_rows), len(buffers)
    builder.add_grid_launch(kernel.spec, grid, buffers[0].token_count, table_address, *operands, *_NO_KV_STORE)


def take_storable_rope(
    builder: CudaGraphBuilder, spec: AttentionSpec, keys: Buffer, values: Buffer
) -> CudaKernelLaunch | None:
    """Remove and return the latest launch, if it rotates whole heads of `keys`, so that it can also store the KV."""
    if not builder.pending_launches or not builder.is_small_batch or spec.latent_size or values.address == keys.address:
        return None
    launch = builder.pending_launches[-1]
    if launch.kernel.function is not kernels.apply_rope or launch.grid[1] != _BUFFERS_PER_LAUNCH:
        return None
    *_, second_target_address, _ = launch.arguments[: -len(_NO_KV_STORE)]
    if second_target_address != keys.address or launch.kernel.get_setting("width") != spec.head_size:
        return None
    return builder.pending_launches.pop()


def make_storing_launch(rope_launch: CudaKernelLaunch, spec: AttentionSpec, *store_arguments: int) -> CudaKernelLaunch:
    """`store_arguments` are those of `apply_rope` from `tile_count` on."""
    kernel = rope_launch.kernel.replace_settings(stores_kv=True, window_size=spec.window_size)
    return rope_launch._replace(kernel=kernel, arguments=rope_launch.arguments[: -len(_NO_KV_STORE)] + store_arguments)


def _get_rope_table_address(builder: CudaGraphBuilder, rope: RopeSpec, is_shift: bool) -> int:
    divisors = None
    if rope.divisors:
        check_format(rope.divisors)
        divisors = builder.resources.get_host_vector(rope.divisors)
    return builder.get_input_address(builder.metadata.get_rope_table(rope, divisors, is_shift=is_shift))


def _take_head_norms(builder: CudaGraphBuilder, head_size: int, buffers: Sequence[Buffer]) -> list[CudaKernelLaunch]:
    """Remove and return the latest launches, if they are the same weighted per-head norm and wrote `buffers`."""
    launches = builder.pending_launches[-len(buffers) :]
    if len(launches) < len(buffers) or launches[0].kernel.function is not elementwise.rms_norm:
        return []
    norm_kernel = launches[0].kernel
    if norm_kernel.get_setting("width") != head_size or not norm_kernel.get_setting("has_weight"):
        return []
    for launch, buffer in zip(launches, buffers, strict=True):
        if launch.kernel != norm_kernel:
            return []
        _, _, output_address, _, _ = launch.arguments
        if output_address != buffer.address:
            return []
    del builder.pending_launches[-len(buffers) :]
    return launches
