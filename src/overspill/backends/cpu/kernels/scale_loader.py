"""Loads the separate `scales` of a matrix, with one matrix row in each vector lane."""

from overspill.backends.cpu.jit.ir_builder import F32, I8, I16, I32, Value, Variable
from overspill.backends.cpu.jit.kernel_spec import TaskBuilder
from overspill.backends.cpu.kernels.block_loader import CpuBlockLoader
from overspill.backends.quantization.block_scales import ScaleLayout
from overspill.backends.quantization.unpack_primitives import FP8_FACTOR, decode_float

_INTEGER_TYPES = {1: I8, 2: I16, 4: I32}  # by size in bytes
_TRANSPOSED_SCALES = 16  # of each row, in one load


class ScaleLoader:
    """Rows are numbered from the matrix's first, and scales by their index within a row."""

    def __init__(self, task: TaskBuilder, layout: ScaleLayout, address: Value) -> None:
        self._task = task
        self._layout = layout
        self._address = address
        self._lane_count = task.isa.lane_count

    def get_row_address(self, row: Value) -> Value:
        return self._address + (row + self._layout.first_row) // self._layout.block_rows * self._layout.row_bytes

    def load_scale(self, row_addresses: list[Value], scale_index: Value) -> Value:
        """Return a float32 vector of one scale from each lane's row, or from one row for all lanes."""
        scale_bytes = self._layout.scale_bytes
        scalars = [(address + scale_index * scale_bytes).load(_INTEGER_TYPES[scale_bytes]) for address in row_addresses]
        bits = self._task.make_vector(scalars) if len(scalars) > 1 else scalars[0].splat(self._lane_count)
        loader = CpuBlockLoader(self._task.isa, self._address, 0)
        return decode_float(loader, bits.to(I32), self._layout.format)

    def expand_scales(self, first_row: Value, last_row: Value, buffer: Value) -> None:
        """Write the scales of a vector of rows to `buffer`, as float32 [scale, lane]. Later rows repeat `last_row`."""
        task = self._task
        layout = self._layout
        row_addresses = [self.get_row_address((first_row + lane).min(last_row)) for lane in range(self._lane_count)]
        needs_gather = Variable(row_addresses[0] < row_addresses[-1])
        with task.if_then(row_addresses[0].equals(row_addresses[-1])):
            self._gather_scales(row_addresses[:1], buffer)
        if layout.block_rows == 1 and layout.scale_bytes == 1 and layout.scales_per_row >= _TRANSPOSED_SCALES:
            with task.if_then(first_row + self._lane_count - 1 <= last_row):
                self._transpose_scales(row_addresses[0], buffer)
                needs_gather.value = needs_gather.value & 0
        with task.if_then(needs_gather.value):
            self._gather_scales(row_addresses, buffer)

    def get_scale_index(self, block: Value, block_values: int, column: int) -> Value:
        """Return the index of the scale for `column` of a row's quantization block number `block`."""
        block_columns = self._layout.block_columns
        if block_values % block_columns == 0:  # Without a division, the offset folds into the address.
            return block * (block_values // block_columns) + column // block_columns
        return (block * block_values + column) // block_columns

    def load_expanded(self, buffer: Value, scale_index: Value) -> Value:
        """Return one scale for each lane, from the `buffer` of `expand_scales`."""
        return (buffer + scale_index * (4 * self._lane_count)).load(F32, self._lane_count)

    def _gather_scales(self, row_addresses: list[Value], buffer: Value) -> None:
        with self._task.for_range(0, self._layout.scales_per_row) as index:
            (buffer + index * (4 * self._lane_count)).store(self.load_scale(row_addresses, index))

    def _transpose_scales(self, first_row_address: Value, buffer: Value) -> None:
        """The fast path, for MX formats and NVFP4, whose rows have many scales of one byte."""
        layout = self._layout
        with self._task.for_range(0, layout.scales_per_row, _TRANSPOSED_SCALES) as start:
            first_index = start.min(layout.scales_per_row - _TRANSPOSED_SCALES)  # The last load stays within the row.
            loader = CpuBlockLoader(self._task.isa, first_row_address + first_index, layout.row_bytes)
            scales = []
            for word in loader.load_words(0, _TRANSPOSED_SCALES // 4):
                if layout.format == "F8_E4M3":
                    scales += [scale * FP8_FACTOR for scale in loader.fp8_to_floats(word)]
                else:
                    scales += [decode_float(loader, word >> shift, layout.format) for shift in range(0, 32, 8)]
            for index, scale in enumerate(scales):
                (buffer + (first_index + index) * (4 * self._lane_count)).store(scale)
