"""Kernels for recurrent layers: the short causal convolution and the gated delta rule.

The state's layout and the arguments `sequences` and `snapshots` are those of `cpu/kernels/recurrence.py`. A program
keeps its part of one sequence's state in registers, and processes the sequence's tokens in order.
"""

import triton.language as tl

from overspill.backends.cuda.kernels.activations import sigmoid, softplus
from overspill.backends.cuda.kernels.elementwise import get_tile_indices
from overspill.backends.cuda.kernels.kernel_spec import (
    device_function,
    get_float_pointer,
    get_pointer,
    kernel,
    wait_for_previous_kernel,
)
from overspill.backends.workspace import ROW_ALIGNMENT

_STRIP_WIDTH = tl.constexpr(ROW_ALIGNMENT)


@device_function
def load_sequence(sequences: tl.tensor, layer_index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the start and stop of the rows of this program's sequence, and the address of the layer's state."""
    entry = get_pointer(sequences, tl.int64) + tl.program_id(0) * 4
    start_row = tl.load(entry)
    stop_row = tl.load(entry) + tl.load(entry + 1)
    block_table = get_pointer(tl.load(entry + 3), tl.int64)
    return start_row, stop_row, tl.load(block_table + layer_index)


@device_function
def load_snapshot_address(snapshots: tl.tensor, row: tl.tensor, layer_index: tl.tensor) -> tl.tensor:
    """Return the address to which the state is to be copied after `row`, or 0."""
    snapshot_table = tl.load(get_pointer(snapshots, tl.int64) + row)
    return tl.load(get_pointer(snapshot_table, tl.int64) + layer_index, snapshot_table > 0, 0)


@kernel
def causal_conv1d(
    sequences: tl.int64,
    snapshots: tl.int64,
    layer_index: tl.int64,
    state_offset_bytes: tl.int64,
    x: tl.int64,
    weights: tl.int64,
    dynamic_weights: tl.int64,
    CHANNEL_COUNT: tl.constexpr,
    TAP_COUNT: tl.constexpr,
    DILATION: tl.constexpr,
    HAS_ACTIVATION: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
    RESIDUAL_SCALE: tl.constexpr,
    HAS_LAG_MAJOR_WEIGHTS: tl.constexpr,
    HAS_DYNAMIC_WEIGHTS: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    DYNAMIC_ROW_STRIDE: tl.constexpr,
    WINDOW_SIZE: tl.constexpr,
    RING_SIZE: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Replace `x`, [row, channel], by its depthwise causal convolution, as `ConvOptions` defines it.

    `dynamic_weights` is [row, head, lag]. The grid is (sequences, channel tiles). The last `WINDOW_SIZE` inputs are a
    ring buffer in registers, [RING_SIZE, TILE_CHANNELS]. They never move; instead `window_index`, each entry's index in
    the window from the oldest token, rotates after each token.
    """
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    row, stop_row, state = load_sequence(sequences, layer_index)
    channel = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    window_index = tl.arange(0, RING_SIZE)[:, None]
    mask = (channel < CHANNEL_COUNT)[None, :] & (window_index < WINDOW_SIZE)
    history = get_float_pointer(state + state_offset_bytes) + channel[None, :]
    ring = tl.load(history + window_index * CHANNEL_COUNT, mask & (window_index < WINDOW_SIZE - 1), 0)
    while row < stop_row:
        x_pointers = get_float_pointer(x) + row * CHANNEL_COUNT + channel
        inputs = tl.load(x_pointers, channel < CHANNEL_COUNT, 0)
        ring = tl.where(window_index == WINDOW_SIZE - 1, inputs[None, :], ring)
        is_tap = mask & (window_index % DILATION == 0)
        tap = window_index // DILATION
        lag = TAP_COUNT - 1 - tap
        if HAS_LAG_MAJOR_WEIGHTS:
            weight_index = lag * CHANNEL_COUNT + channel[None, :]
        else:
            weight_index = channel[None, :] * TAP_COUNT + tap
        tap_weights = tl.load(get_float_pointer(weights) + weight_index, is_tap, 0)
        if HAS_DYNAMIC_WEIGHTS:
            head = channel[None, :] // (CHANNEL_COUNT // HEAD_COUNT)
            row_weights = get_float_pointer(dynamic_weights) + row * DYNAMIC_ROW_STRIDE
            tap_weights += tl.load(row_weights + head * TAP_COUNT + lag, is_tap, 0)
        result = tl.sum(ring * tap_weights, 0)
        if HAS_ACTIVATION:
            result *= sigmoid(result)
        if HAS_RESIDUAL:
            result = (result + inputs) * RESIDUAL_SCALE
        tl.debug_barrier()  # Another thread may still be reading the value that this one overwrites.
        tl.store(x_pointers, result, channel < CHANNEL_COUNT)
        window_index = (window_index + WINDOW_SIZE - 1) % WINDOW_SIZE
        snapshot = load_snapshot_address(snapshots, row, layer_index)
        snapshot_history = get_float_pointer(snapshot + state_offset_bytes) + channel[None, :]
        is_saved = mask & (window_index < WINDOW_SIZE - 1) & (snapshot + 0 * window_index > 0)
        tl.store(snapshot_history + window_index * CHANNEL_COUNT, ring, is_saved)
        row += 1
    tl.store(history + window_index * CHANNEL_COUNT, ring, mask & (window_index < WINDOW_SIZE - 1))


@kernel
def compute_channel_decays(
    row_count: tl.int64,
    dt: tl.int64,
    bias: tl.int64,
    decay_rates: tl.int64,
    KEY_SIZE: tl.constexpr,
    HAS_LOG_RATES: tl.constexpr,
    HAS_LOWER_BOUND: tl.constexpr,
    LOWER_BOUND: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Replace `dt`, [row, head, KEY_SIZE], by the decays of `ChannelDecay`. The grid is (row tiles, column tiles)."""
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    row, column = get_tile_indices(TILE_ROWS, TILE_COLUMNS)
    mask = (row < row_count) & (column < WIDTH)
    rate = tl.load(get_float_pointer(decay_rates) + column // KEY_SIZE, column < WIDTH, 0)
    if HAS_LOG_RATES:
        rate = -tl.exp(rate)
    dt_pointers = get_float_pointer(dt) + row * WIDTH + column
    gate = tl.load(dt_pointers, mask, 0) + tl.load(get_float_pointer(bias) + column, column < WIDTH, 0)
    log_decay = sigmoid(-rate * gate) * LOWER_BOUND if HAS_LOWER_BOUND else rate * softplus(gate)
    tl.store(dt_pointers, tl.exp(log_decay), mask)


@kernel
def gated_delta_rule(
    sequences: tl.int64,
    snapshots: tl.int64,
    layer_index: tl.int64,
    conv_state_bytes: tl.int64,
    queries: tl.int64,
    keys: tl.int64,
    values: tl.int64,
    dt: tl.int64,
    beta: tl.int64,
    decay_rates: tl.int64,
    dt_bias: tl.int64,
    HEAD_COUNT: tl.constexpr,
    KEY_HEAD_COUNT: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    HAS_TILED_HEADS: tl.constexpr,
    HAS_LOG_RATES: tl.constexpr,
    HAS_CHANNEL_DECAY: tl.constexpr,
    HAS_NORMS: tl.constexpr,
    EPSILON: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    KEY_SCALE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    TILE_DIMS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """For each token and head, with the state matrix S of shape [KEY_SIZE, VALUE_SIZE]:

        S *= exp(rate * softplus(dt + dt_bias))
        S += outer(k, (v - S.T @ k) * sigmoid(beta))
        v = S.T @ q

    `queries` and `keys` are [row, key head, KEY_SIZE], `values` is [row, head, VALUE_SIZE] and receives the results,
    `dt` and `beta` are [row, ROW_STRIDE]; `decay_rates` and `dt_bias` are [head]. The grid is (sequences, strips), and
    a strip is 32 value dimensions of one head. With `HAS_NORMS`, the kernel applies the norms of `L2NormConstants`.

    With `HAS_CHANNEL_DECAY`, `dt` is the output of `compute_channel_decays`, and holds a decay for each row of S.
    """
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    row, stop_row, state = load_sequence(sequences, layer_index)
    strip = tl.program_id(1)
    key_dim = tl.arange(0, TILE_DIMS)[:, None]
    lane = tl.arange(0, _STRIP_WIDTH)
    head = strip // (VALUE_SIZE // _STRIP_WIDTH)
    mask = key_dim < KEY_SIZE
    key_head = head % KEY_HEAD_COUNT if HAS_TILED_HEADS else head // (HEAD_COUNT // KEY_HEAD_COUNT)
    state_index = (strip * KEY_SIZE + key_dim) * _STRIP_WIDTH + lane[None, :]
    rate = tl.load(get_float_pointer(decay_rates) + head)
    if HAS_LOG_RATES:
        rate = -tl.exp(rate)
    strip_state = tl.load(get_float_pointer(state + conv_state_bytes) + state_index, mask, 0)  # [key dim, lane]
    while row < stop_row:
        key_index = (row * KEY_HEAD_COUNT + key_head) * KEY_SIZE + key_dim
        value_pointers = get_float_pointer(values) + row * (HEAD_COUNT * VALUE_SIZE) + strip * _STRIP_WIDTH + lane
        key = tl.load(get_float_pointer(keys) + key_index, mask, 0)
        query = tl.load(get_float_pointer(queries) + key_index, mask, 0)
        if HAS_NORMS:
            key *= KEY_SCALE / tl.sqrt(tl.sum(key * key) / KEY_SIZE + EPSILON)
            query *= QUERY_SCALE / tl.sqrt(tl.sum(query * query) / KEY_SIZE + EPSILON)
        if HAS_CHANNEL_DECAY:
            strip_state *= tl.load(get_float_pointer(dt) + (row * HEAD_COUNT + head) * KEY_SIZE + key_dim, mask, 0)
        else:
            time_step = tl.load(get_float_pointer(dt) + row * ROW_STRIDE + head)
            strip_state *= tl.exp(rate * softplus(time_step + tl.load(get_float_pointer(dt_bias) + head)))
        error = tl.load(value_pointers) - tl.sum(strip_state * key, 0)
        delta = error * sigmoid(tl.load(get_float_pointer(beta) + row * ROW_STRIDE + head))
        strip_state += key * delta[None, :]
        result = tl.sum(strip_state * query, 0)
        snapshot = load_snapshot_address(snapshots, row, layer_index)
        tl.debug_barrier()  # Another thread may still be reading the value that this one overwrites.
        tl.store(value_pointers, result)
        snapshot_pointers = get_float_pointer(snapshot + conv_state_bytes) + state_index
        tl.store(snapshot_pointers, strip_state, mask & (snapshot + 0 * key_dim > 0))
        row += 1
    tl.store(get_float_pointer(state + conv_state_bytes) + state_index, strip_state, mask)
