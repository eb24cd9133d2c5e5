"""Reads batches of small ranges at scattered offsets of files."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple

import numpy as np

from overspill.array_types import Int64Array
from overspill.platform import UncachedFile
from overspill.platform.aio_batch import AioBatchQueue
from overspill.storage.io_executor import IoExecutor

MAX_BATCH_READS = 256


class BatchFile(NamedTuple):
    """An open file, and its owner's functions. They raise the owner's errors, and any thread may call them."""

    file: UncachedFile
    read_remaining: Callable[[int, int, int, int], None]  # Takes an address, a size, an offset and the bytes done.
    check_unchanged: Callable[[], None]


class BatchReader:
    """Has one batch in flight at a time, through AIO if possible and otherwise through threads."""

    def __init__(self, files: Sequence[BatchFile], thread_name: str, thread_count: int) -> None:
        """The threads are used only without AIO."""
        self._thread_count = thread_count
        self.bytes_read = 0
        self._files = files
        self._descriptors = np.array([file.file.descriptor for file in files])
        self._aio_queue = AioBatchQueue.try_open() if all(file.file.is_direct for file in files) else None
        self._executor = IoExecutor(thread_count, thread_name)
        self._futures: list[Future[None]] = []
        self._reads = np.empty((0, 4), np.int64)

    def submit_reads(
        self, file_indices: Int64Array, addresses: Int64Array, sizes: Int64Array, offsets: Int64Array
    ) -> None:
        """Start up to `MAX_BATCH_READS` reads, whose addresses, sizes and offsets are aligned for direct I/O."""
        reads = np.array((file_indices, addresses, sizes, offsets)).T  # [read, field]
        self._reads = reads
        self.bytes_read += int(sizes.sum())
        if self._aio_queue:
            aio_reads = reads.copy()
            aio_reads[:, 0] = self._descriptors[file_indices]
            self._aio_queue.submit_batch(aio_reads)
        else:
            parts = (reads[index :: self._thread_count] for index in range(min(self._thread_count, len(reads))))
            tasks = (partial(self._complete_reads, part, [0] * len(part)) for part in parts)
            self._futures = list(map(self._executor.submit, tasks))

    def wait_for_reads(self) -> None:
        """Block until no read of the batch accesses memory, and then raise the first error, if any."""
        reads = self._reads
        try:
            if self._aio_queue:
                byte_counts = self._aio_queue.wait_for_batch()
                is_short = byte_counts < reads[:, 2]
                if is_short.any():
                    self._complete_reads(reads[is_short], byte_counts[is_short].tolist())
            else:
                wait(self._futures)
                for future in self._futures:
                    future.result()
            for file_index in set(reads[:, 0].tolist()):
                self._files[file_index].check_unchanged()
        finally:
            reads.fill(0)

    def close(self) -> None:
        """Wait for the reads in flight."""
        self._executor.close()
        if self._aio_queue:
            self._aio_queue.close()

    def _complete_reads(self, reads: Int64Array, byte_counts: Sequence[int]) -> None:
        for (file_index, address, size_bytes, offset), done_bytes in zip(reads.tolist(), byte_counts, strict=True):
            self._files[file_index].read_remaining(address, size_bytes, offset, done_bytes)
