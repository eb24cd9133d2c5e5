"""`WeightSource`: the files that hold a model's weights, and the layout of an expert in a cache slot."""

from collections.abc import Iterable, Sequence

from overspill.checkpoint.types import SourceFile, Tensor
from overspill.platform import DIRECT_IO_ALIGNMENT
from overspill.storage.weight_reader import WeightReader, get_aligned_read_bytes


class WeightSource:
    """The weights of an ordinary checkpoint, read in place. `PackedStore` overrides every method for packed stores."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.files = {tensor.file for tensor in tensors}

    def get_slot_layout(self, tensors: Sequence[Tensor]) -> tuple[int, list[int]]:
        """Return the size of a slot for one expert's `tensors`, and the offset of each tensor in that slot."""
        slot_bytes = 0
        offsets = []
        for tensor in tensors:
            offsets.append(slot_bytes + tensor.offset % DIRECT_IO_ALIGNMENT)
            slot_bytes += get_aligned_read_bytes(tensor.size_bytes)
        return slot_bytes, offsets

    def open_reader(self) -> WeightReader:
        """Open the files. The caller must close the reader."""
        return WeightReader(self.files)

    def get_largest_file(self) -> SourceFile:
        """Return the largest file on disk that holds weights."""
        return max(self.files, key=lambda file: file.size_bytes)
