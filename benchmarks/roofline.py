"""Computes an upper bound on tokens/s from the measured memory bandwidth and int8 multiplication rate."""

import ctypes
import os
import struct
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import gguf

from overspill import platform
from overspill.backends.cpu.jit.compiler import CpuTarget
from overspill.backends.cpu.jit.ir_builder import I32, Variable
from overspill.backends.cpu.jit.kernel_cache import KernelLibrary
from overspill.backends.cpu.jit.kernel_spec import CpuKernelSpec
from overspill.sizes import GIB

ITERATION_COUNT = 20_000_000
CACHE_LINE_BYTES = 64
# A compiled kernel takes a pointer to its packed arguments, a task index and a thread's scratch address.
_KERNEL_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


def read_memory(task, address, task_bytes, *, stream_count, prefetch_bytes):
    """Kernel: read this task's range as interleaved streams. The best count and prefetch distance depend on the CPU."""
    checksum = Variable(task.make_constant(0, I32, 16))
    start = address + task.task_index * task_bytes
    stream_bytes = task_bytes // stream_count
    with task.for_range(start, start + stream_bytes, CACHE_LINE_BYTES) as line_address:
        for stream_index in range(stream_count):
            stream_address = line_address + stream_index * stream_bytes
            if prefetch_bytes:
                (stream_address + prefetch_bytes).prefetch()
            checksum.value ^= stream_address.load(I32, 16)
    return checksum.value.sum().to(task_bytes.element_type)


def multiply_int8(task, address, task_bytes):
    """Kernel: multiply and accumulate bytes in registers. Return the number of products."""
    isa = task.isa
    accumulator_count = isa.register_count * 3 // 8
    weights = [(address + CACHE_LINE_BYTES * index).load(I32, isa.lane_count) for index in range(accumulator_count)]
    accumulators = [Variable(isa.multiply_bytes(None, weight, weight)) for weight in weights]
    with task.for_range(0, ITERATION_COUNT) as iteration:
        inputs = (address + iteration % 64 * CACHE_LINE_BYTES).load(I32, isa.lane_count)
        for accumulator, weight in zip(accumulators, weights, strict=True):
            accumulator.value = isa.multiply_bytes(accumulator.value, weight, inputs)
    for index, accumulator in enumerate(accumulators):
        (address + 4096 + CACHE_LINE_BYTES * index).store(accumulator.value)
    return task.make_constant(ITERATION_COUNT * accumulator_count * 4 * isa.lane_count)


@cache
def measure_peak_rates(thread_count: int) -> tuple[float, float]:
    """Return bytes read and int8 products per second, each the best of five runs of every kernel variant."""
    read_kernels = [
        CpuKernelSpec.from_function(read_memory, stream_count=stream_count, prefetch_bytes=prefetch_bytes)
        for stream_count in (1, 2, 4, 8)
        for prefetch_bytes in (0, 1024, 4096)
    ]
    multiply_kernel = CpuKernelSpec.from_function(multiply_int8)
    # The compiler runs in a child process, which must be able to import this module.
    search_path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as cache_directory, mock.patch.dict(os.environ, PYTHONPATH=search_path):
        library = KernelLibrary(
            [*read_kernels, multiply_kernel], CpuTarget.detect_host(), Path(cache_directory), lambda _: None
        )
    mapping, address = platform.map_pages(GIB)
    ctypes.memset(address, 1, GIB)
    arguments = struct.pack("qq", address, GIB // thread_count)

    def measure_rate(kernel: CpuKernelSpec) -> float:
        function = _KERNEL_SIGNATURE(library[kernel])
        start_s = time.perf_counter()
        result = sum(executor.map(lambda task_index: function(arguments, task_index, 0), range(thread_count)))
        return (result if kernel == multiply_kernel else GIB) / (time.perf_counter() - start_s)

    with mapping, ThreadPoolExecutor(thread_count) as executor:
        return max(map(measure_rate, read_kernels * 5)), max(map(measure_rate, [multiply_kernel] * 5))


class TokenCost(NamedTuple):
    """The work for one decoded token."""

    weight_bytes: float
    layer_products: float
    head_products: float  # Prefill skips the output head.
    kv_bytes: float  # For each token of context.


@cache
def compute_token_cost(model_path: Path) -> TokenCost:
    reader = gguf.GGUFReader(model_path)
    fields = {key.partition(".")[2]: field for key, field in reader.fields.items()}
    active_fraction = fields["expert_used_count"].contents() / fields["expert_count"].contents()
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    head = tensors.get("output.weight", tensors["token_embd.weight"])
    weight_bytes = head.n_bytes
    layer_products = 0
    kv_bytes = 0
    for name, tensor in tensors.items():
        if name.startswith("blk."):
            used_fraction = active_fraction if "_exps" in name else 1
            weight_bytes += tensor.n_bytes * used_fraction
            layer_products += tensor.n_elements * used_fraction
        if name.endswith(("_k.weight", "_v.weight")):
            kv_bytes += 2 * int(tensor.shape[1])  # float16
    return TokenCost(weight_bytes, layer_products, head.n_elements, kv_bytes)


def compute_bound(
    model_path: Path, thread_count: int, *, batch_size: int = 1, context_length: int = 0, is_prefill: bool = False
) -> float:
    """Return the bound on tokens/s in RAM, assuming that a batch shares its experts and attention is free."""
    bytes_s, products_s = measure_peak_rates(thread_count)
    cost = compute_token_cost(model_path)
    if is_prefill:
        return products_s / cost.layer_products
    memory_s = (cost.weight_bytes / batch_size + context_length * cost.kv_bytes) / bytes_s
    compute_s = (cost.layer_products + cost.head_products) / products_s
    return 1 / max(memory_s, compute_s)
