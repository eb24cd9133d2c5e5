"""Multiplies matrix rows by any number of tokens, reading weights in the checkpoint's own layout.

For a few tokens, weights are multiplied as they are unpacked. For more, a panel of 32 rows is unpacked into the
thread's scratch, and then multiplied by one register tile of tokens at a time. Both paths use `accumulate_sub_block`,
so they give the same bits.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from overspill.backends.cpu.jit.ir_builder import CACHE_LINE_BYTES, F32, I1, I8, VOID, Value, Variable
from overspill.backends.cpu.jit.kernel_spec import TaskBuilder
from overspill.backends.cpu.kernels.block_loader import CpuBlockLoader, TransposedBlockLoader
from overspill.backends.cpu.kernels.dot_product import (
    FlatGroup,
    FlatSubBlock,
    accumulate_sub_block,
    flatten_sub_block,
    get_input_sub_block_bytes,
)
from overspill.backends.cpu.kernels.scale_loader import ScaleLoader
from overspill.backends.quantization.block_scales import ScaleLayout, apply_block_scales
from overspill.backends.quantization.registry import WEIGHT_FORMATS
from overspill.backends.quantization.unpack_primitives import SUB_BLOCK_SIZE
from overspill.sizes import ceil_div

PANEL_ROWS = 32
MAX_FUSED_TOKENS = 3  # Each count up to this has its own copy of the unpacking code.
MAX_FUSED_ROWS = 3072  # in one `multiply_rows`
_MIN_PREFETCH_DISTANCE_BYTES = 4096  # enough to cover the latency of RAM
# If each lane can read this many consecutive bytes, the CPU's own prefetcher is faster than prefetch instructions.
_MIN_STREAM_BYTES = 8192
_STREAM_PREFETCH_BYTES = 256  # That prefetcher fills the L2 cache, so instructions need only cover its latency.
_CACHE_WAY_BYTES = 4096  # Addresses that differ by a multiple of this compete for one set of the L1 cache.
# The multiplication of a panel prefetches this fraction of the next one for each tile of tokens. Prefetches that are
# all issued while the panel is unpacked stall it, so that a few tokens' arithmetic would never overlap a read.
_PREFETCH_FRACTION_PER_TILE = 1 / 4


type ScaleSetting = Sequence[Any]  # The fields of a `ScaleLayout`, or none for a matrix without `scales`.


def get_panel_scratch_bytes(column_count: int) -> int:
    return sum(_get_buffer_sizes(column_count))


def _get_buffer_sizes(column_count: int) -> tuple[int, int, int]:
    """Return the bytes for a zero-padded copy of a panel, for the unpacked panel, and for its expanded scales."""
    sub_block_count = ceil_div(column_count, SUB_BLOCK_SIZE)
    item_bytes = 4 * PANEL_ROWS * sub_block_count  # for one float in each sub-block of the panel
    return SUB_BLOCK_SIZE * item_bytes, (SUB_BLOCK_SIZE + 1) * item_bytes, item_bytes


class MatrixPointers(NamedTuple):
    values: Value  # an address
    scales: Value  # an address
    global_scale: Value  # a float32
    first_scaled_row: Value | int = 0  # the row, as `scales` counts them, that is at `values`


def get_row_step(token_count: Value) -> Value:
    """Return the most rows that one `multiply_rows` computes."""
    return (token_count <= MAX_FUSED_TOKENS).select(MAX_FUSED_ROWS, PANEL_ROWS)


def count_result_rows(token_count: Value, remaining_rows: Value) -> Value:
    return ((remaining_rows + (PANEL_ROWS - 1)) // PANEL_ROWS * PANEL_ROWS).min(get_row_step(token_count))


class _Rows(NamedTuple):
    """Consecutive rows of a task."""

    values: Value  # the address of the first, which may be in a padded copy
    prefetch_limit: Value  # the end of the task's rows
    scales: ScaleLoader | None
    first_scaled_row: Value
    last_scaled_row: Value  # of the task


class PanelMultiplier:
    """Emits the code for panels of one format and width.

    A nonzero `column_pitch` means a column-major float matrix, with that many bytes between columns. Such a matrix
    cannot be padded, so both its dimensions must be multiples of 32.
    """

    def __init__(
        self,
        task: TaskBuilder,
        format_name: str,
        column_count: int,
        column_pitch: int = 0,
        scale_layout: ScaleSetting = (),
    ) -> None:
        self._task = task
        self._isa = task.isa
        self._format = WEIGHT_FORMATS[format_name]
        self._column_pitch = column_pitch
        self.scale_layout = ScaleLayout(*scale_layout) if scale_layout else None
        self.row_bytes = self._format.get_row_bytes(column_count)
        self._block_count = ceil_div(column_count, self._format.block_values)  # in a row
        self._padded_row_bytes = self._block_count * self._format.block_bytes
        self._sub_block_count = ceil_div(column_count, SUB_BLOCK_SIZE)
        self._sub_blocks_per_block = self._format.block_values // SUB_BLOCK_SIZE
        self._input_sub_block_bytes = get_input_sub_block_bytes(self._format.is_quantized)
        padded_bytes, unpacked_bytes, _ = _get_buffer_sizes(column_count)
        self._padded_buffer = task.scratch
        self._unpacked_buffer = task.scratch + padded_bytes
        self._scale_buffer = task.scratch + (padded_bytes + unpacked_bytes)

    def multiply_rows(
        self,
        matrix: MatrixPointers,
        first_row: Value,
        remaining_rows: Value,
        result_rows: Value,
        inputs: Value,
        get_input_row: Callable[[Value], Value],
        token_count: Value,
        out: Value,
        out_stride: Value | int,
    ) -> None:
        """Write `matrix[first_row:][:result_rows] @ inputs[get_input_row(i)]` to `out + i * out_stride` for token `i`.

        `result_rows` is from `count_result_rows`. The task has `remaining_rows` from `first_row` on. That limits
        prefetching, and the results beyond them are 0.
        """
        task = self._task
        row_count = remaining_rows.min(result_rows).max(0)

        def locate_rows(start: Value, count: Value, padded_count: Value) -> _Rows:
            values = self._skip_rows(matrix.values, first_row + start, self.row_bytes)
            if not self._column_pitch:
                values = self.pad_rows(values, count, padded_count)
            first_scaled_row = first_row + matrix.first_scaled_row
            return _Rows(
                values,
                prefetch_limit=values + (remaining_rows - start) * self._padded_row_bytes,
                scales=ScaleLoader(task, self.scale_layout, matrix.scales) if self.scale_layout else None,
                first_scaled_row=first_scaled_row + start,
                last_scaled_row=first_scaled_row + remaining_rows - 1,
            )

        def get_input_address(token: Value) -> Value:
            return inputs + get_input_row(token) * (self._sub_block_count * self._input_sub_block_bytes)

        zero = task.make_constant(0)
        with task.if_then(token_count <= MAX_FUSED_TOKENS):
            with (
                task.for_range(0, token_count) as token,
                task.for_range(row_count // PANEL_ROWS * PANEL_ROWS, result_rows, PANEL_ROWS) as row,
            ):
                (out + token * out_stride + 4 * row).store(task.make_constant(0, F32, PANEL_ROWS))
            start = Variable(zero)
            with task.while_loop(lambda: start.value < row_count):
                vector_count = self._count_row_vectors(row_count - start.value)
                padded_count = vector_count * self._isa.lane_count
                rows = locate_rows(start.value, padded_count.min(row_count - start.value), padded_count)
                for fused_count in range(1, MAX_FUSED_TOKENS + 1):
                    with task.if_then(token_count.equals(fused_count)):
                        input_rows = [get_input_address(zero + index) for index in range(fused_count)]
                        out_rows = [out + index * out_stride + 4 * start.value for index in range(fused_count)]
                        self._multiply_fused(rows, vector_count, matrix.global_scale, input_rows, out_rows)
                start.value += padded_count
        with task.if_then(token_count > MAX_FUSED_TOKENS):
            panel = locate_rows(zero, row_count, task.make_constant(PANEL_ROWS))
            self._multiply_panel(panel, matrix.global_scale, get_input_address, token_count, out, out_stride)

    def pad_rows(self, rows: Value, row_count: Value, padded_row_count: Value) -> Value:
        """Return the address `rows`, or that of a zero-padded copy if rows are missing or end in a partial block."""
        task = self._task
        address = Variable(rows)
        has_partial_block = self.row_bytes != self._padded_row_bytes
        with task.if_then((row_count < padded_row_count) | int(has_partial_block)):
            zeros_start = 0 if has_partial_block else row_count * self.row_bytes
            with task.for_range(zeros_start, padded_row_count * self._padded_row_bytes, CACHE_LINE_BYTES) as offset:
                (self._padded_buffer + offset).store(task.make_constant(0, I8, CACHE_LINE_BYTES))
            with task.for_range(0, row_count) as row:
                target = self._padded_buffer + row * self._padded_row_bytes
                source = rows + row * self.row_bytes
                _copy_bytes(task, target, source, self.row_bytes)
            address.value = self._padded_buffer
        return address.value

    def _skip_rows(self, rows: Value, row_count: Value, row_bytes: int) -> Value:
        return rows + row_count * (self._format.get_row_bytes(1) if self._column_pitch else row_bytes)

    def _count_row_vectors(self, row_count: Value) -> Value:
        """Return how many vectors of rows to multiply in the fused path next. Rows that need padding are one vector."""
        lane_count = self._isa.lane_count
        if self.row_bytes != self._padded_row_bytes:
            return self._task.make_constant(1)
        vector_count = row_count // lane_count
        if lane_count > 8 and self.row_bytes % _CACHE_WAY_BYTES:  # So many streams would not fit in one set.
            vector_count -= (vector_count * self.row_bytes % _CACHE_WAY_BYTES).equals(0).select(1, 0)
        return vector_count.max(1)

    def _expand_scales(self, rows: _Rows, first_row: Value) -> None:
        """Prepare the scales that `_unpack_block` needs for the vector of rows from `first_row`."""
        if rows.scales:
            rows.scales.expand_scales(rows.first_scaled_row + first_row, rows.last_scaled_row, self._scale_buffer)

    def _unpack_block(
        self, rows: _Rows, first_row: Value, lane_pitch: Value | int, block: Value, prefetch_distance: Value
    ) -> Iterator[FlatSubBlock]:
        """Unpack one block of a vector of rows, and prefetch the bytes that are `prefetch_distance` further on."""
        block_bytes = self._format.block_bytes
        lane_count = self._isa.lane_count
        values = self._skip_rows(rows.values, first_row, self._padded_row_bytes)
        loader: CpuBlockLoader
        if self._column_pitch:
            value_bytes = block_bytes // SUB_BLOCK_SIZE
            first_column = values + block * (SUB_BLOCK_SIZE * self._column_pitch)
            loader = TransposedBlockLoader(self._isa, first_column, self._column_pitch, value_bytes)
            prefetches = [
                first_column + (column * self._column_pitch + PANEL_ROWS * value_bytes)
                for column in range(SUB_BLOCK_SIZE)
            ]
        else:
            loader = CpuBlockLoader(self._isa, values + block * block_bytes, lane_pitch)
            prefetches = [
                row_block + prefetch_distance + offset
                for offset in range(0, block_bytes, CACHE_LINE_BYTES)
                for row_block in loader.row_blocks
            ]
        if rows.scales and self.scale_layout and self.scale_layout.block_rows == 1:
            next_scales = rows.scales.get_row_address(rows.first_scaled_row + first_row + 2 * lane_count)
            prefetches.append(next_scales + block * (lane_count * self.scale_layout.row_bytes // self._block_count))

        def load_scale(column: int) -> Value:
            assert rows.scales
            scale_index = rows.scales.get_scale_index(block, self._format.block_values, column)
            return rows.scales.load_expanded(self._scale_buffer, scale_index)

        with self._task.interleave_prefetches(prefetches):
            for sub_block in apply_block_scales(self._format.unpack(loader), self.scale_layout, load_scale):
                yield flatten_sub_block(self._isa, sub_block, self._format.max_quant_value)

    def _get_prefetch_distance(self, rows: _Rows, first_row: Value | int, row_count: int) -> Value:
        """Return the distance to what follows `row_count` rows from `first_row`, or 0 if the task ends first."""
        row_count *= ceil_div(_MIN_PREFETCH_DISTANCE_BYTES, row_count * self._padded_row_bytes)
        following = rows.values + (first_row + row_count) * self._padded_row_bytes
        return (following < rows.prefetch_limit).select(row_count * self._padded_row_bytes, 0)

    def _multiply_fused(
        self, rows: _Rows, vector_count: Value, global_scale: Value, input_rows: list[Value], out_rows: list[Value]
    ) -> None:
        """The lanes have adjacent rows, or else each lane has its own range of rows, which it reads as one stream."""
        task = self._task
        isa = self._isa
        can_stream = not (self._column_pitch or self.scale_layout)
        is_streamed = (vector_count * self.row_bytes >= _MIN_STREAM_BYTES) & int(can_stream)
        lane_rows = is_streamed.select(vector_count, 1)
        lane_pitch = lane_rows * self._padded_row_bytes
        with task.for_range(0, vector_count) as vector_index:
            first_row = vector_index * is_streamed.select(1, isa.lane_count)
            self._expand_scales(rows, first_row)
            adjacent_distance = self._get_prefetch_distance(rows, first_row, isa.lane_count)
            prefetch_distance = is_streamed.select(_STREAM_PREFETCH_BYTES, adjacent_distance)
            zero = task.make_constant(0, F32, isa.lane_count)
            accumulators = {(0, token): Variable(zero) for token in range(len(input_rows))}
            with task.for_range(0, self._block_count) as block:
                sub_blocks = self._unpack_block(rows, first_row, lane_pitch, block, prefetch_distance)
                for index, weights in enumerate(sub_blocks):
                    offset = (block * self._sub_blocks_per_block + index) * self._input_sub_block_bytes
                    addresses = [input_row + offset for input_row in input_rows]
                    accumulate_sub_block(isa, accumulators, [weights], addresses, self._format.max_quant_value)
            for out_row, accumulator in zip(out_rows, accumulators.values(), strict=True):
                results = accumulator.value * global_scale
                for lane in range(isa.lane_count):
                    (out_row + 4 * (first_row + lane * lane_rows)).store(results.extract_lane(lane))

    def _multiply_panel(
        self,
        panel: _Rows,
        global_scale: Value,
        get_input_address: Callable[[Value], Value],
        token_count: Value,
        out: Value,
        out_stride: Value | int,
    ) -> None:
        task = self._task
        isa = self._isa
        template = self._unpack_to_scratch(panel)
        max_tile_tokens, tile_vectors = isa.get_tile_shape()
        next_panel = panel.values + self._get_prefetch_distance(panel, 0, PANEL_ROWS)
        prefetch_address = Variable(next_panel)
        prefetch_stop = next_panel + PANEL_ROWS * self._padded_row_bytes
        tile_bytes = tile_vectors * isa.lane_count * self._padded_row_bytes / self._sub_block_count  # for a sub-block
        prefetch_line_count = math.ceil(_PREFETCH_FRACTION_PER_TILE * tile_bytes / CACHE_LINE_BYTES)
        with task.for_range(0, PANEL_ROWS // isa.lane_count, tile_vectors) as first_vector:
            for first_token, tile_tokens in task.for_tiles(token_count, (max_tile_tokens, 2)):
                input_rows = [get_input_address(first_token + token) for token in range(tile_tokens)]
                zero = task.make_constant(0, F32, isa.lane_count)
                accumulators = {
                    (vector, token): Variable(zero) for vector in range(tile_vectors) for token in range(tile_tokens)
                }
                prefetch_stride = (prefetch_address.value < prefetch_stop).select(
                    prefetch_line_count * CACHE_LINE_BYTES, 0
                )
                with task.for_range(0, self._sub_block_count) as sub_block:
                    for line in range(prefetch_line_count):
                        (prefetch_address.value + line * CACHE_LINE_BYTES).prefetch()
                    prefetch_address.value += prefetch_stride
                    weights = [
                        self._get_unpacked(template, first_vector + vector, sub_block) for vector in range(tile_vectors)
                    ]
                    addresses = [input_row + sub_block * self._input_sub_block_bytes for input_row in input_rows]
                    accumulate_sub_block(isa, accumulators, weights, addresses, self._format.max_quant_value)
                for (vector, token), accumulator in accumulators.items():
                    out_row = out + (first_token + token) * out_stride
                    (out_row + (first_vector + vector) * (4 * isa.lane_count)).store(accumulator.value * global_scale)

    def _unpack_to_scratch(self, panel: _Rows) -> FlatSubBlock:
        """Unpack the panel as [row vector, sub-block, group, item, lane].

        Return one sub-block as a template, which gives the number and types of the vectors that each one has.
        """
        task = self._task
        lane_count = self._isa.lane_count
        with task.for_range(0, PANEL_ROWS // lane_count) as row_vector:
            first_row = row_vector * lane_count
            self._expand_scales(panel, first_row)
            prefetch_distance = self._get_prefetch_distance(panel, first_row, lane_count)
            with task.for_range(0, self._block_count) as block:
                sub_blocks = self._unpack_block(panel, first_row, self._padded_row_bytes, block, prefetch_distance)
                for index, weights in enumerate(sub_blocks):
                    address = self._get_unpacked_address(
                        weights, row_vector, block * self._sub_blocks_per_block + index
                    )
                    for item_index, vector in enumerate(chain(*weights)):
                        (address + 4 * lane_count * item_index).store(vector)
        return weights

    def _get_unpacked_address(self, template: FlatSubBlock, row_vector: Value, sub_block: Value) -> Value:
        sub_block_bytes = 4 * self._isa.lane_count * sum(map(len, template))
        return self._unpacked_buffer + (row_vector * self._sub_block_count + sub_block) * sub_block_bytes

    def _get_unpacked(self, template: FlatSubBlock, row_vector: Value, sub_block: Value) -> FlatSubBlock:
        address = self._get_unpacked_address(template, row_vector, sub_block)
        group_bytes = 4 * self._isa.lane_count * len(template[0])
        return [_SpilledVectors(group, address + group_bytes * index) for index, group in enumerate(template)]


class _SpilledVectors(Sequence[Value]):
    """Consecutive vectors at `address`, with the types of those in `template`. Indexing emits a load."""

    def __init__(self, template: FlatGroup, address: Value) -> None:
        self._template = template
        self._address = address

    def __len__(self) -> int:
        return len(self._template)

    def __getitem__(self, index: Any) -> Any:
        vector = self._template[index]
        offset = 4 * vector.lane_count * (index % len(self))
        return (self._address + offset).load(vector.element_type, vector.lane_count)


def _copy_bytes(task: TaskBuilder, target: Value, source: Value, size_bytes: int) -> None:
    pointers = [Value(task, address.to_pointer(I8)) for address in (target, source)]
    is_volatile = task.make_constant(0, I1)
    task.call_intrinsic("llvm.memcpy.p0.p0.i64", VOID, *pointers, task.make_constant(size_bytes), is_volatile)
