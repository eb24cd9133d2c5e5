"""Makes a matrix's separate scales resident, and reads their values on the host.

Global scales are resident even for experts: in a cache slot, each of those scalars would cost a disk read per miss.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from overspill.backends.interface import Float32Array
from overspill.backends.quantization.host_dequantizer import decode_scales
from overspill.checkpoint.types import RawTensor, Scales, Tensor
from overspill.errors import UnsupportedError
from overspill.memory.arena import allocate_temporary_buffer, view_host_memory
from overspill.platform import DIRECT_IO_ALIGNMENT
from overspill.sizes import FLOAT32_BYTES, KIB
from overspill.storage.weight_reader import WeightReader, get_aligned_read_bytes

_MAX_SPAN_BYTES = 64 * KIB  # Scalars within this distance in a file are read together.

type WeightResolver = Callable[[Tensor | None], int]  # `GraphBuilder.get_weight_address`


@dataclass(frozen=True)
class GlobalScaleVector(Tensor):
    """A vector that is computed when it loads: for each of several matrices, the product of its `global_scales`."""

    scales_by_matrix: tuple[tuple[Scales, ...], ...] = field(default=(), hash=False)

    def read_values(self, reader: WeightReader) -> Float32Array:
        scalars = {scales.tensor for matrix_scales in self.scales_by_matrix for scales in matrix_scales}
        scalar_values = dict(_read_scalars(scalars, reader))
        values = np.ones(self.shape, np.float32)
        with np.errstate(all="ignore"):  # A value that is not finite reaches the logits, where it is reported.
            for index, matrix_scales in enumerate(self.scales_by_matrix):
                for scales in matrix_scales:
                    operation = np.divide if scales.is_divisor else np.multiply
                    values[index] = operation(values[index], scalar_values[scales.tensor])
        return values


class MatrixAddresses(NamedTuple):
    """A resident matrix, as kernels take it. An absent part has the address 0."""

    values: int
    scales: int
    global_scale: int  # float32


def get_matrix_addresses(get_weight_address: WeightResolver, matrix: Tensor) -> MatrixAddresses:
    return MatrixAddresses(
        get_weight_address(matrix.without_scales()),
        get_weight_address(matrix.scales.tensor if matrix.scales else None),
        get_weight_address(gather_global_scales([matrix])),
    )


def gather_global_scales(matrices: Sequence[Tensor]) -> GlobalScaleVector | None:
    """Return the vector of the matrices' global scales, or None if they have none."""
    scales_by_matrix = tuple(matrix.global_scales for matrix in matrices)
    first_scales = next(filter(None, scales_by_matrix), None)
    if first_scales is None:
        return None
    for matrix_scales in scales_by_matrix:
        for scales in matrix_scales:
            if scales.tensor.shape[0] > 1:
                raise UnsupportedError(f"{scales.tensor.name} has several values for one matrix, but must have one")
    first = first_scales[0].tensor
    size_bytes = FLOAT32_BYTES * len(matrices)
    return GlobalScaleVector(
        first.name, "F32", (len(matrices),), first.file, first.offset, size_bytes, scales_by_matrix=scales_by_matrix
    )


def read_scale_values(scales: Scales, reader: WeightReader) -> Float32Array:
    """Return the scales as [row block, column block]."""
    return decode_scales(_read_bytes(scales.tensor, reader), scales.tensor.format).reshape(scales.tensor.shape)


def _read_scalars(scalars: Iterable[RawTensor], reader: WeightReader) -> Iterator[tuple[RawTensor, np.float32]]:
    spans: list[list[RawTensor]] = []
    for scalar in sorted(scalars, key=lambda scalar: (scalar.file.path.name, scalar.offset)):
        if not spans or scalar.file != spans[-1][0].file or scalar.offset - spans[-1][0].offset > _MAX_SPAN_BYTES:
            spans.append([])
        spans[-1].append(scalar)
    for span in spans:
        first = span[0]
        size_bytes = span[-1].offset + span[-1].size_bytes - first.offset
        data = _read_bytes(RawTensor(first.name, "U8", (size_bytes,), first.file, first.offset, size_bytes), reader)
        for scalar in span:
            start = scalar.offset - first.offset
            yield scalar, decode_scales(data[start : start + scalar.size_bytes], scalar.format)[0]


def _read_bytes(tensor: Tensor, reader: WeightReader) -> bytes:
    with allocate_temporary_buffer(get_aligned_read_bytes(tensor.size_bytes)) as address:
        reader.load_tensors({tensor: address})
        return bytes(view_host_memory(address + tensor.offset % DIRECT_IO_ALIGNMENT, tensor.size_bytes))
