"""Reads the weights of a model and of its drafter through one reader, since they share one expert cache."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import override

import numpy as np
from numpy.typing import NDArray

from overspill.checkpoint.types import SourceFile, Tensor
from overspill.memory.arena import MemoryRange
from overspill.storage.row_reader import RowReader
from overspill.storage.weight_reader import ReadRequest, WeightReader
from overspill.storage.weight_source import WeightSource


def combine_sources(model_source: WeightSource, draft_source: WeightSource) -> WeightSource:
    """Either may be a packed store, and both may be the same files."""
    if draft_source.files <= model_source.files:
        return model_source
    return _CombinedSource(model_source, draft_source)


class _CombinedSource(WeightSource):
    def __init__(self, model_source: WeightSource, draft_source: WeightSource) -> None:
        self.files = model_source.files | draft_source.files
        self._model_source = model_source
        self._draft_source = draft_source

    @override
    def get_slot_layout(self, tensors: Sequence[Tensor]) -> tuple[int, list[int]]:
        source = self._model_source if tensors[0].file in self._model_source.files else self._draft_source
        return source.get_slot_layout(tensors)

    @override
    def open_reader(self) -> WeightReader:
        with ExitStack() as cleanup:
            model_reader = cleanup.enter_context(closing(self._model_source.open_reader()))
            draft_reader = cleanup.enter_context(closing(self._draft_source.open_reader()))
            reader = _CombinedReader(model_reader, draft_reader, self._model_source.files)
            cleanup.pop_all()
            return reader

    @override
    def get_largest_file(self) -> SourceFile:
        return self._model_source.get_largest_file()


class _CombinedReader(WeightReader):
    """Submits all reads to its own queues, and has each file's reader describe and validate them.

    Only the model's experts have versions. A drafter's store is read at the version that it had when it was opened.
    """

    def __init__(
        self, model_reader: WeightReader, draft_reader: WeightReader, model_files: Collection[SourceFile]
    ) -> None:
        self._model_reader = model_reader
        self._draft_reader = draft_reader
        # A store's tensors name its original files, and its reads name its records file.
        self._model_files = {*model_files, *model_reader._files}
        self.needs_verification = model_reader.needs_verification or draft_reader.needs_verification
        self.is_encrypted = model_reader.is_encrypted or draft_reader.is_encrypted
        super().__init__([])

    @override
    def load_tensors(self, addresses: Mapping[Tensor, int]) -> None:
        for reader in (self._model_reader, self._draft_reader):
            reader.load_tensors(
                {tensor: address for tensor, address in addresses.items() if self._get_reader(tensor.file) is reader}
            )

    @override
    def make_slot_reads(self, tensors: Sequence[Tensor], slot_address: int) -> list[ReadRequest]:
        return self._get_reader(tensors[0].file).make_slot_reads(tensors, slot_address)

    @override
    def open_row_reader(self, parts: Sequence[Tensor], staging: MemoryRange) -> RowReader:
        return self._get_reader(parts[0].file).open_row_reader(parts, staging)

    @override
    def refresh_versions(self) -> bool:
        return self._model_reader.refresh_versions()

    @override
    def make_version_getter(self, experts: Iterable[Sequence[Tensor]]) -> Callable[[], NDArray[np.void]]:
        all_experts = list(experts)
        model_indices = [index for index, tensors in enumerate(all_experts) if tensors[0].file in self._model_files]
        get_model_versions = self._model_reader.make_version_getter(all_experts[index] for index in model_indices)
        expert_count = len(all_experts)

        def get_versions() -> NDArray[np.void]:
            model_versions = get_model_versions()
            versions = np.zeros(expert_count, model_versions.dtype)
            versions[model_indices] = model_versions
            return versions

        return get_versions

    @override
    def get_version_fingerprint(self) -> bytes:
        return self._model_reader.get_version_fingerprint()

    @override
    def _open_files(self, files: Collection[SourceFile]) -> None:
        self._files = self._draft_reader._files | self._model_reader._files

    @override
    def _close_files(self) -> None:
        self._draft_reader.close()
        self._model_reader.close()
        self._write_monitor.close()

    @override
    def _finish_reads(self, reads: Sequence[ReadRequest], byte_counts: Sequence[int]) -> None:
        """The reads of one submission load one expert, so they have one reader."""
        self._get_reader(reads[0].file)._finish_reads(reads, byte_counts)

    @override
    def _check_unchanged(self, file: SourceFile) -> None:
        self._get_reader(file)._check_unchanged(file)

    def _get_reader(self, file: SourceFile) -> WeightReader:
        return self._model_reader if file in self._model_files else self._draft_reader
