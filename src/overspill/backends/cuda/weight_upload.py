"""Loads resident weights onto the GPU through a small staging buffer in host memory."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

from overspill.backends.interface import Float32Array
from overspill.backends.weight_loader import (
    get_loaded_bytes,
    get_resident_bytes,
    is_converted,
    load_weights,
    view_loaded_vector,
)
from overspill.checkpoint.types import Tensor
from overspill.memory.arena import Arena
from overspill.sizes import MIB, round_up
from overspill.storage.weight_reader import WeightReader

_UPLOAD_CHUNK_BYTES = 32 * MIB
_DEVICE_ALIGNMENT_BYTES = 256
_OVERREAD_BYTES = 4  # A kernel's unaligned load may touch the word after a tensor's end.


def align_device_bytes(size_bytes: int) -> int:
    return round_up(size_bytes, _DEVICE_ALIGNMENT_BYTES)


def get_device_bytes(tensor: Tensor) -> int:
    return align_device_bytes(get_loaded_bytes(tensor) + _OVERREAD_BYTES)


def get_staging_bytes(tensors: Collection[Tensor]) -> int:
    """Return the host memory that loading `tensors` needs."""
    return max(get_resident_bytes(chunk) for tensor in tensors for chunk in _split_into_chunks(tensor))


def upload_weights(
    tensors: Collection[Tensor], reader: WeightReader, gpu_arena: Arena, host_arena: Arena, address: int
) -> dict[Tensor, int]:
    """Load `tensors` into consecutive regions of `get_device_bytes` from `address`, and return their addresses."""
    addresses = {}
    with _allocate_staging(host_arena, tensors) as staging_address:
        for tensor in tensors:
            addresses[tensor] = address
            for chunk in _split_into_chunks(tensor):
                source_address = load_weights([chunk], reader, staging_address)[chunk]
                target_address = address + chunk.offset - tensor.offset
                gpu_arena.copy(target_address, source_address, get_loaded_bytes(chunk)).wait()
            address += get_device_bytes(tensor)
    return addresses


def read_host_vector(vector: Tensor, reader: WeightReader, host_arena: Arena) -> Float32Array:
    """Return the values of a small one-dimensional weight that the host uses and kernels do not."""
    with _allocate_staging(host_arena, [vector]) as staging_address:
        address = load_weights([vector], reader, staging_address)[vector]
        return view_loaded_vector(vector, address).copy()


@contextmanager
def _allocate_staging(host_arena: Arena, tensors: Collection[Tensor]) -> Iterator[int]:
    slab = host_arena.allocate(get_staging_bytes(tensors))
    try:
        yield slab.address
    finally:
        host_arena.free(slab)


def _split_into_chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Yield byte ranges of `tensor`. One that is converted when it loads is not split."""
    chunk_bytes = tensor.size_bytes if is_converted(tensor) else _UPLOAD_CHUNK_BYTES
    for offset in range(0, tensor.size_bytes, chunk_bytes):
        yield replace(tensor, offset=tensor.offset + offset, size_bytes=min(chunk_bytes, tensor.size_bytes - offset))
