"""Pinned host memory that kernels access directly, so that small tables never queue behind an expert's upload."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from overspill.memory.arena import view_host_memory


class MappedBuffer(NamedTuple):
    host_address: int
    device_address: int  # The same memory, as kernels address it. Each access crosses the PCIe link.
    mirror_address: int  # GPU memory of the same size, to which data that kernels read many times is copied first.

    def view_array(self, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
        size_bytes = np.dtype(dtype).itemsize * math.prod(shape)
        return np.frombuffer(view_host_memory(self.host_address, size_bytes), dtype).reshape(shape)

    def offset_by(self, offset_bytes: int) -> "MappedBuffer":
        return MappedBuffer._make(address + offset_bytes for address in self)
