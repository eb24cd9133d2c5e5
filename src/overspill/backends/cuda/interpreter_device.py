"""A `Device` for `TRITON_INTERPRET=1`, which runs the GPU's kernels on the CPU for debugging."""

import ctypes
import mmap
from typing import override

import triton

from overspill import platform
from overspill.backends.cuda.device import Device, LaunchList, MemcpyKind, StreamKind
from overspill.backends.cuda.kernels.kernel_spec import CudaKernelLaunch, CudaKernelSpec
from overspill.memory.events import CompletedEvent, Event


def interpret_launch(launch: CudaKernelLaunch) -> None:
    kernel = launch.kernel
    kernel.function[launch.grid](*launch.arguments, **kernel.get_constants(dependent_launch=False))


class InterpreterDevice(Device):
    """Device memory is host memory, and every operation has finished when its call returns."""

    name = "Triton's interpreter"

    def __init__(self) -> None:
        self._mappings: dict[int, mmap.mmap] = {}

    @override
    def get_numerics_id(self) -> str:
        return repr((self.name, triton.__version__))

    @override
    def get_memory_info(self) -> tuple[int, int]:
        return platform.get_available_memory_bytes() // 2, platform.get_total_memory_bytes() // 2

    @override
    def allocate(self, size_bytes: int) -> int:
        mapping, address = platform.map_pages(size_bytes)
        self._mappings[address] = mapping
        return address

    @override
    def free(self, address: int) -> None:
        self._mappings.pop(address).close()

    @override
    def pin(self, address: int, size_bytes: int) -> int:
        return address

    @override
    def unpin(self, address: int) -> None:
        pass

    @override
    def copy(self, stream: StreamKind, kind: MemcpyKind, target: int, source: int, size_bytes: int) -> None:
        ctypes.memmove(target, source, size_bytes)

    @override
    def clear(self, address: int, size_bytes: int) -> None:
        ctypes.memset(address, 0, size_bytes)

    @override
    def record_event(self, stream: StreamKind) -> Event:
        return CompletedEvent()

    @override
    def wait_stream(self, stream: StreamKind, other_stream: StreamKind) -> None:
        pass

    @override
    def compile_kernel(self, kernel: CudaKernelSpec) -> None:
        pass

    @override
    def launch(self, launch_list: LaunchList) -> None:
        for launch in launch_list.launches:
            interpret_launch(launch)

    @override
    def synchronize(self) -> None:
        pass

    @override
    def close(self) -> None:
        pass
