"""Random matrices in every weight format, and a harness that runs a few ops on them in either back end."""

from contextlib import ExitStack, contextmanager

import gguf
import numpy as np

from overspill.backends.batch_metadata import BatchShape
from overspill.backends.cpu.backend import CpuBackend
from overspill.backends.cuda import backend as cuda_backend
from overspill.backends.cuda.allocators import GpuArena, PinnedArena
from overspill.backends.interface import SequenceChunk
from overspill.backends.quantization.registry import WEIGHT_FORMATS
from overspill.backends.specs.matmul import PACKED_FP4
from overspill.checkpoint import SourceFile, Tensor
from overspill.expert_cache.index import ExpertIndex
from overspill.memory.arena import Arena
from overspill.storage.weight_reader import WeightReader
from overspill.storage.weight_source import WeightSource
from tests.support.reference_formats import dequantize, round_to_format

GGUF_FORMATS = [name for name in WEIGHT_FORMATS if name != PACKED_FP4]
# For each quantized format, the byte offsets of the float16 scales in a block.
SCALE_OFFSETS = {name: [0] for name in GGUF_FORMATS if "Q" in name}
SCALE_OFFSETS |= {name: [0, 2] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")}
SCALE_OFFSETS |= {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "IQ1_M": [], "MXFP4": [], "NVFP4": []}
SCALE_OFFSETS |= {"TQ1_0": [52], "TQ2_0": [64]}

_ARENA_BYTES = 1 << 30
_MISALIGNMENT = b"odd"  # Written before each tensor.
_THREAD_COUNT = 2
_MAX_TOKENS = 2048


def make_scales_finite(format_name, blocks, scales):
    """Overwrite the scales of `blocks`, which are arbitrary bytes as [block, byte], with finite values."""
    for offset, column in zip(SCALE_OFFSETS[format_name], scales.astype(np.float16).T, strict=False):
        blocks[:, offset : offset + 2] = column[:, None].copy().view(np.uint8)
    if format_name == "MXFP4":  # Byte 0 is the exponent.
        blocks[:, 0] = 116 + blocks[:, 0] % 8
    if format_name == "IQ1_M":  # The high nibble of byte 55 holds the top bits of the scale.
        blocks[:, 55] = blocks[:, 55] & 0x8F | 0x10
    return blocks


def make_random_matrix(format_name, row_count, column_count, rng):
    """Return packed bytes and their values. Quantized blocks are random bits, so every field takes every value."""
    weight_format = WEIGHT_FORMATS[format_name]
    if format_name == PACKED_FP4:
        packed = rng.integers(0, 256, (row_count, column_count // 2), np.uint8)
    elif format_name == "F8_E4M3":  # Magnitudes from the subnormals up.
        magnitudes = 2 ** rng.uniform(-10, 8.8, (row_count, column_count))
        packed, _ = round_to_format(magnitudes * rng.choice([-1, 1], magnitudes.shape), format_name)
    elif weight_format.is_quantized:
        block_count = row_count * column_count // weight_format.block_values
        blocks = rng.integers(0, 256, (block_count, weight_format.block_bytes), np.uint8)
        scales = rng.normal(0, 1e-3, (block_count, 2))
        packed = make_scales_finite(format_name, blocks, scales).reshape(row_count, -1)
    else:
        values = rng.normal(0, 0.1, (row_count, column_count)).astype(np.float32)
        packed = gguf.quantize(values, gguf.GGMLQuantizationType[format_name])
    return packed.tobytes(), dequantize(packed, format_name).astype(np.float64)


@contextmanager
def load_ops(device_name, directory, cache_dir, forward, *weights, cache_count=1):
    """Yield a function from token ids to the result of `forward(ops, *tensors)`.

    Each of `weights` is (format name, packed bytes, values), and is read from an unaligned file offset.
    """
    file, tensors = _write_weights(directory, weights)
    expert_tables = ExpertIndex([], WeightSource([])).tables
    model_arguments = (lambda ops: forward(ops, *tensors), cache_count, expert_tables, _THREAD_COUNT)
    with ExitStack() as cleanup:
        if device_name == "cpu":
            backend = CpuBackend(*model_arguments)
            backend.compile_kernels(cache_dir, print)
            arenas = [Arena(_ARENA_BYTES)]
        else:
            device = cuda_backend.open_device()
            cleanup.callback(device.close)
            max_shape = BatchShape.make_worst_case(_MAX_TOKENS, 1)
            backend = cuda_backend.CudaBackend(device, *model_arguments, None, max_shape)
            backend._service.compile_kernels(cache_dir, print)  # GPU kernels compile when they are launched.
            arenas = [GpuArena(_ARENA_BYTES, device), PinnedArena(_ARENA_BYTES, device, print)]
        reader = WeightReader([file])
        cleanup.callback(reader.close)
        backend.load(*arenas, reader, cleanup)

        def run_ops(token_ids):
            chunk = SequenceChunk(token_ids, 0, np.zeros((1, cache_count), np.int64), 0)
            return backend.run([chunk], None).copy()

        run_ops.backend = backend  # For tests that build their own batches.
        run_ops.arena = arenas[0]  # The device's memory, for those batches' caches.
        yield run_ops


def _write_weights(directory, weights):
    path = directory / f"weights-{len(list(directory.iterdir()))}"
    path.write_bytes(b"".join(_MISALIGNMENT + packed for _, packed, _ in weights))
    with path.open("rb") as stream:
        file = SourceFile.from_descriptor(path, stream.fileno())
    tensors = []
    offset = 0
    for format_name, packed, values in weights:
        offset += len(_MISALIGNMENT)
        tensors.append(Tensor(format_name, format_name, values.shape, file, offset, len(packed)))
        offset += len(packed)
    return file, tensors
