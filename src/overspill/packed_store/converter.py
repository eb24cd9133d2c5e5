"""Converts a checkpoint to a packed store, and a store back to checkpoint files, one record at a time."""

import ctypes
import json
import os
import shutil
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO

import numpy as np

from overspill import platform
from overspill.checkpoint import Checkpoint, SourceFile, Tensor
from overspill.checkpoint.file_selection import INDEX_FILE, UNSHARDED_SAFETENSORS_FILE
from overspill.checkpoint.validation import open_source_file
from overspill.errors import BudgetError
from overspill.memory.arena import allocate_temporary_buffer, view_host_memory
from overspill.packed_store.manifest import (
    MANIFEST_FILE,
    RECORDS_FILE,
    VERSION_ENTRY_DTYPE,
    VERSIONS_FILE,
    FileRange,
    Manifest,
    list_auxiliary_files,
)
from overspill.packed_store.output_directory import (
    check_free_space,
    lock_export_directory,
    lock_pack_directory,
    remove_on_failure,
)
from overspill.packed_store.reader import PackedStore
from overspill.packed_store.record_layout import group_into_records
from overspill.packed_store.writer import RecordWriter, WriterLock, translate_write_errors
from overspill.platform.atomic_file import PRIVATE_MODE, AtomicFile, write_atomically
from overspill.sizes import MIB, ceil_div, format_size
from overspill.storage.weight_reader import ReadRequest, WeightReader, get_aligned_read_bytes
from overspill.storage.weight_source import WeightSource

type ProgressCallback = Callable[[int, int], None]  # Takes the bytes done and the total bytes.

_BASE_MEMORY_BYTES = 200 * MIB  # The interpreter, its libraries and the I/O buffers.
_MEMORY_BYTES_PER_RANGE = 2048  # The Python objects for one file range of the manifest.
_READ_CHUNK_BYTES = 8 * MIB
_MAX_DIRTY_BYTES = 32 * MIB  # The limit on exported data in the page cache.
_MIN_TABLE_BYTES = MIB  # A smaller table is read in a few whole records, and then stays in its row cache.


def pack_checkpoint(
    checkpoint: Checkpoint,
    weight_source: WeightSource,
    output_directory: Path,
    key: bytes | None,
    budget_bytes: int,
    progress: ProgressCallback,
) -> None:
    """Write a store, encrypted if there is a `key`. The manifest comes last, so a store without one is unfinished."""
    files = _list_checkpoint_files(checkpoint, weight_source)
    file_sizes = {file.path.name: file.size_bytes for file in files}
    tensors = list(checkpoint.tensors.values())
    records = group_into_records(files, tensors)
    table_records = _find_table_records(files, tensors, records)
    auxiliary_paths = list_auxiliary_files(checkpoint.path) if checkpoint.format == "safetensors" else []
    manifest = Manifest.create(
        output_directory, checkpoint.format, file_sizes, records, table_records, auxiliary_paths, key
    )
    _check_memory_budget(manifest, budget_bytes)
    with translate_write_errors(output_directory), lock_pack_directory(output_directory):
        stale_paths = list_auxiliary_files(output_directory)  # From a killed run, perhaps of another model.
        auxiliary_names = [path.name for path in stale_paths + auxiliary_paths]
        with remove_on_failure(output_directory, [*auxiliary_names, MANIFEST_FILE, RECORDS_FILE, VERSIONS_FILE]):
            _pack_records(manifest, files, progress)
            _copy_files(auxiliary_paths, output_directory)
            write_atomically(output_directory / MANIFEST_FILE, manifest.json_bytes)


def export_store(
    checkpoint: Checkpoint, store: PackedStore, output_directory: Path, budget_bytes: int, progress: ProgressCallback
) -> None:
    """Write the original files with the current expert versions. They get their names only when all are complete."""
    manifest = store.manifest
    _check_memory_budget(manifest, budget_bytes)
    is_safetensors = checkpoint.format == "safetensors"
    auxiliary_paths = list_auxiliary_files(manifest.directory) if is_safetensors else []
    output_names = [*manifest.file_sizes, *(path.name for path in auxiliary_paths), INDEX_FILE]
    with translate_write_errors(output_directory), ExitStack() as cleanup:
        cleanup.enter_context(lock_export_directory(output_directory, output_names))
        cleanup.enter_context(remove_on_failure(output_directory, output_names))
        check_free_space(output_directory, sum(manifest.file_sizes.values()))
        if os.access(manifest.directory, os.W_OK):  # A read-only store cannot be locked or updated.
            cleanup.enter_context(WriterLock(manifest.directory).acquire())
        outputs = [cleanup.enter_context(closing(AtomicFile(output_directory / name))) for name in manifest.file_sizes]
        _export_records(store, [output.file for output in outputs], progress)
        _copy_files(auxiliary_paths, output_directory)
        if is_safetensors and list(manifest.file_sizes) != [UNSHARDED_SAFETENSORS_FILE]:
            weight_map = {name: tensor.file.path.name for name, tensor in checkpoint.tensors.items()}
            index = {"metadata": {}, "weight_map": weight_map}
            write_atomically(output_directory / INDEX_FILE, json.dumps(index).encode())
        for output in outputs:
            output.commit()


def _list_checkpoint_files(checkpoint: Checkpoint, weight_source: WeightSource) -> list[SourceFile]:
    files = sorted(weight_source.files, key=lambda file: file.path)
    # The first shard of a GGUF may hold only metadata, and then no tensor refers to it.
    if checkpoint.format == "gguf" and all(file.path != checkpoint.path for file in files):
        with open_source_file(checkpoint.path) as (_, first_shard):
            files.insert(0, first_shard)
    return files


def _find_table_records(
    files: Sequence[SourceFile], tensors: Sequence[Tensor], records: Sequence[Sequence[FileRange]]
) -> list[int]:
    """Return the indices of the records that start in an embedding, which the engine may read by row."""
    table_ranges = sorted(
        (files.index(tensor.file), tensor.offset, tensor.offset + tensor.size_bytes)
        for tensor in tensors
        if "emb" in tensor.name and len(tensor.shape) == 2 and tensor.size_bytes >= _MIN_TABLE_BYTES
    )
    record_indices = []
    for record_index, ((file_index, offset, _), *_) in enumerate(records):
        if next_index := bisect_right(table_ranges, (file_index, offset + 1)):
            table_file_index, _, table_stop = table_ranges[next_index - 1]
            if table_file_index == file_index and offset < table_stop:
                record_indices.append(record_index)
    return record_indices


def _pack_records(manifest: Manifest, files: Sequence[SourceFile], progress: ProgressCallback) -> None:
    """Write the first version of every record, contiguously, and commit the version table."""
    total_bytes = sum(manifest.get_stored_bytes(index) for index in range(manifest.record_count))
    (manifest.directory / RECORDS_FILE).touch(PRIVATE_MODE)
    check_free_space(manifest.directory, total_bytes)
    with ExitStack() as cleanup:
        record_address = cleanup.enter_context(allocate_temporary_buffer(max(manifest.record_sizes)))
        staging_address = cleanup.enter_context(allocate_temporary_buffer(get_aligned_read_bytes(_READ_CHUNK_BYTES)))
        reader = cleanup.enter_context(closing(WeightReader(files)))
        writer = RecordWriter(manifest, cleanup)

        def copy_from_file(file: SourceFile, offset: int, size_bytes: int, target_address: int) -> None:
            skipped_bytes = offset % platform.DIRECT_IO_ALIGNMENT
            read = ReadRequest(file, offset - skipped_bytes, get_aligned_read_bytes(size_bytes), staging_address)
            reader.submit_reads([read]).wait()
            ctypes.memmove(target_address, staging_address + skipped_bytes, size_bytes)

        table = np.zeros(manifest.record_count, VERSION_ENTRY_DTYPE)
        written_bytes = 0
        for record_index, ranges in enumerate(manifest.record_ranges):
            ctypes.memset(record_address, 0, manifest.record_sizes[record_index])  # For the padding.
            for (file_index, offset, size_bytes), _, record_offset in ranges:
                for start in range(0, size_bytes, _READ_CHUNK_BYTES):
                    chunk_bytes = min(_READ_CHUNK_BYTES, size_bytes - start)
                    target_address = record_address + record_offset + start
                    copy_from_file(files[file_index], offset + start, chunk_bytes, target_address)
            writer.write_record(table, record_index, written_bytes, record_address)
            written_bytes += manifest.get_stored_bytes(record_index)
            progress(written_bytes, total_bytes)
        writer.commit(table)


def _export_records(store: PackedStore, output_files: Sequence[IO[bytes]], progress: ProgressCallback) -> None:
    """Copy the ranges of every record to their offsets in `output_files`, which are in file index order."""
    manifest = store.manifest
    total_bytes = sum(manifest.file_sizes.values())
    buffer_bytes = max(manifest.get_slot_bytes(index) for index in range(manifest.record_count))
    flushed_bytes = 0
    dirty_bytes = 0
    with allocate_temporary_buffer(buffer_bytes) as address, closing(store.open_reader()) as reader:
        for record_index, ranges in enumerate(manifest.record_ranges):
            reader.read_record(record_index, address)
            for (file_index, offset, size_bytes), _, record_offset in ranges:
                output_files[file_index].seek(offset)
                dirty_bytes += output_files[file_index].write(view_host_memory(address + record_offset, size_bytes))
            if dirty_bytes > _MAX_DIRTY_BYTES or record_index == manifest.record_count - 1:
                for file in output_files:
                    file.flush()
                    platform.drop_page_cache(file, is_dirty=True)
                flushed_bytes += dirty_bytes
                dirty_bytes = 0
                progress(flushed_bytes, total_bytes)


def _check_memory_budget(manifest: Manifest, budget_bytes: int) -> None:
    range_count = sum(len(ranges) for ranges in manifest.record_ranges)
    required_bytes = _BASE_MEMORY_BYTES + max(manifest.record_sizes) + range_count * _MEMORY_BYTES_PER_RANGE
    if budget_bytes < required_bytes:
        required_mib = ceil_div(required_bytes, MIB)
        raise BudgetError(f"--memory is {format_size(budget_bytes)}: the smallest that works is {required_mib}MiB")


def _copy_files(paths: Sequence[Path], output_directory: Path) -> None:
    for path in paths:
        with path.open("rb") as source, closing(AtomicFile(output_directory / path.name)) as output:
            shutil.copyfileobj(source, output.file)
            output.commit()
