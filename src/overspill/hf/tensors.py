"""Reads checkpoint tensors into PyTorch tensors."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import torch

from overspill.checkpoint import Tensor
from overspill.errors import UnsupportedError
from overspill.memory.arena import allocate_temporary_buffer, view_host_memory
from overspill.platform import DIRECT_IO_ALIGNMENT
from overspill.sizes import MIB
from overspill.storage.weight_reader import get_aligned_read_bytes
from overspill.storage.weight_source import WeightSource

_TORCH_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_READ_CHUNK_BYTES = 16 * MIB


def get_stored_dtype(tensor: Tensor) -> torch.dtype:
    if tensor.format not in _TORCH_DTYPES:
        raise UnsupportedError(f"{tensor.name} is {tensor.format}, which overspill.hf cannot load")
    return _TORCH_DTYPES[tensor.format]


def get_read_dtype(tensor: Tensor, model_dtype: torch.dtype) -> torch.dtype:
    """Upcast while reading, which saves a copy. Leave downcasting to transformers, which exempts some weights."""
    stored_dtype = get_stored_dtype(tensor)
    if stored_dtype.is_floating_point and stored_dtype.itemsize < model_dtype.itemsize:
        return model_dtype
    return stored_dtype


def view_tensor(address: int, tensor: Tensor) -> torch.Tensor:
    """Return a flat view of `tensor`'s bytes at `address`, or a copy if the address is unaligned."""
    memory = view_host_memory(address, tensor.size_bytes)
    dtype = get_stored_dtype(tensor)
    return torch.frombuffer(bytearray(memory) if address % dtype.itemsize else memory, dtype=dtype)


def read_state_dict(
    tensors: Sequence[Tensor], weight_source: WeightSource, model_dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """Read `tensors` in chunks through one buffer, bypassing the page cache."""
    state_dict = {}
    with (
        closing(weight_source.open_reader()) as reader,
        allocate_temporary_buffer(get_aligned_read_bytes(_READ_CHUNK_BYTES)) as buffer_address,
    ):
        for tensor in tensors:
            output = torch.empty(tensor.shape, dtype=get_read_dtype(tensor, model_dtype))
            for offset in range(0, tensor.size_bytes, _READ_CHUNK_BYTES):
                chunk_bytes = min(_READ_CHUNK_BYTES, tensor.size_bytes - offset)
                chunk = replace(tensor, offset=tensor.offset + offset, size_bytes=chunk_bytes)
                reader.load_tensors({chunk: buffer_address})
                values = view_tensor(buffer_address + chunk.offset % DIRECT_IO_ALIGNMENT, chunk)
                start = offset // values.itemsize
                output.view(-1)[start : start + len(values)] = values
            state_dict[tensor.name] = output
    return state_dict
