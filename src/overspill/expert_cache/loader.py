"""Reads experts from the checkpoint or packed store into slots in host memory."""

from collections.abc import Iterable

import numpy as np

from overspill.array_types import Int64Array
from overspill.backends.expert_lease import MAX_SLOT_PARTS, SlotReads
from overspill.expert_cache.index import ExpertIndex, get_expert_tensors
from overspill.expert_cache.read_scheduler import ReadScheduler
from overspill.memory.slot_loader import IoPriority, PendingLoad
from overspill.storage.weight_reader import ReadRequest, WeightReader


class ExpertLoader:
    """A `SlotLoader`. It loads the version of each expert that was current at the last `refresh_versions`."""

    def __init__(self, index: ExpertIndex, reader: WeightReader) -> None:
        self.index = index
        self.reader = reader
        self._scheduler = ReadScheduler(reader)
        self.poll = self._scheduler.poll  # Bound directly, since it runs several times per layer.
        self._get_current_versions = reader.make_version_getter(map(get_expert_tensors, index.experts))
        self._versions = self._get_current_versions()
        self._slot_reads: SlotReads | None = None
        self._kernel_bytes_read = 0

    @property
    def bytes_read(self) -> int:
        return self._scheduler.bytes_read + self._kernel_bytes_read

    def start_load(self, expert_index: int, slot: int, priority: IoPriority) -> PendingLoad:
        return self._scheduler.schedule_load(self._make_parts(expert_index, slot), priority)

    def get_slot_reads(self) -> SlotReads:
        """Return the tables with which kernels load experts. A model that fits in memory never builds them."""
        if self._slot_reads is None:
            expert_count = len(self.index.experts)
            self._slot_reads = SlotReads(
                parts=np.zeros((expert_count, MAX_SLOT_PARTS, 4), np.int64),
                part_counts=np.zeros((expert_count, 2), np.int64),
                aio_calls=self.reader.get_aio_calls(),
                needs_verification=self.reader.needs_verification,
                is_verification_serial=self.reader.is_encrypted,
                finish_part=self._finish_part,
            )
            self._describe_reads(self._slot_reads, range(expert_count))
        return self._slot_reads

    def record_kernel_reads(self, expert_indices: Int64Array, size_bytes: int) -> None:
        """Count what kernels have read for these experts. Raise `CheckpointError` if their files have changed."""
        self._kernel_bytes_read += size_bytes
        self.reader.check_files(set(self.get_slot_reads().parts[expert_indices, :, 0].ravel().tolist()))

    def get_version_numbers(self, expert_indices: Int64Array) -> Int64Array:
        return np.asarray(self._versions["number"][expert_indices], np.int64)

    def refresh_versions(self) -> Int64Array | None:
        """Adopt the store's current versions. Return the indices of the updated experts, or None if it is unchanged."""
        if not self.reader.refresh_versions():
            return None
        previous_versions = self._versions
        self._versions = self._get_current_versions()
        changed = np.flatnonzero(previous_versions != self._versions)
        if self._slot_reads:
            self._describe_reads(self._slot_reads, changed.tolist())
        return changed

    def _describe_reads(self, slot_reads: SlotReads, expert_indices: Iterable[int]) -> None:
        get_descriptor = self.reader.get_descriptor
        for expert_index in expert_indices:
            parts = self._make_parts(expert_index, slot=0)
            rows = [(get_descriptor(part.file), part.address, part.size_bytes, part.offset) for part in parts]
            slot_reads.parts[expert_index, : len(parts)] = rows
            down_part_count = 0  # A store's record has the matrices in any order, and is verified as a whole.
            if not self.reader.needs_verification:
                down_part_count = 2 if self.index.experts[expert_index].down.scales else 1
            slot_reads.part_counts[expert_index] = len(parts) - down_part_count, len(parts)

    def _make_parts(self, expert_index: int, slot: int) -> list[ReadRequest]:
        return self.reader.make_slot_reads(get_expert_tensors(self.index.experts[expert_index]), slot)

    def _finish_part(self, expert_index: int, slot: int, part_index: int, byte_count: int) -> None:
        self.reader.finish_read(self._make_parts(expert_index, slot)[part_index], byte_count)
