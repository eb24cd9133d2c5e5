"""Everything that differs between Linux, macOS and Windows. Each function has a fallback for a missing fast path."""

from overspill.platform.files import (
    DIRECT_IO_ALIGNMENT,
    UncachedFile,
    drop_page_cache,
    is_ram_backed,
    sync_directory,
    sync_file,
)
from overspill.platform.linux_aio import AioQueue
from overspill.platform.memory import (
    count_usable_cores,
    get_available_memory_bytes,
    get_peak_resident_bytes,
    get_total_memory_bytes,
    map_pages,
    release_library_pages,
    trim_heap,
)
from overspill.platform.native_calls import get_function_address, get_sleep_function, get_yield_function

__all__ = [
    "DIRECT_IO_ALIGNMENT",
    "AioQueue",
    "UncachedFile",
    "count_usable_cores",
    "drop_page_cache",
    "get_available_memory_bytes",
    "get_function_address",
    "get_peak_resident_bytes",
    "get_sleep_function",
    "get_total_memory_bytes",
    "get_yield_function",
    "is_ram_backed",
    "map_pages",
    "release_library_pages",
    "sync_directory",
    "sync_file",
    "trim_heap",
]
