"""The interface to a GPU: memory, streams, events and kernel launches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from overspill.backends.cuda.kernels.kernel_spec import CudaKernelLaunch, CudaKernelSpec
from overspill.memory.events import Event


class StreamKind(Enum):
    """A device has one stream of each kind. Work runs in order within a stream, and concurrently across streams."""

    COMPUTE = auto()  # Kernels, and the small copies that must be ordered with them.
    UPLOAD = auto()  # Whatever else overwrites GPU memory: host-to-device and device-to-device copies, and memsets.
    DOWNLOAD = auto()


class MemcpyKind(Enum):
    H2D = auto()
    D2H = auto()
    D2D = auto()


@dataclass
class LaunchList:
    """Kernel launches that always run together, so that a device may capture them as a CUDA graph."""

    launches: Sequence[CudaKernelLaunch]
    run_count: int = 0
    graph: object = None  # The device's handle to the captured graph.


class Device(ABC):
    """Any thread may call a device, but only one at a time, except for `compile_kernel`."""

    name: str

    @abstractmethod
    def get_numerics_id(self) -> str:
        """Identify the hardware and the compiler, which affect the bits of kernels' results."""

    @abstractmethod
    def get_memory_info(self) -> tuple[int, int]:
        """Return the free bytes and the total bytes."""

    @abstractmethod
    def allocate(self, size_bytes: int) -> int:
        """Return the address of uninitialized device memory, or 0 if the device is out of memory."""

    @abstractmethod
    def free(self, address: int) -> None:
        """Free an allocation. Call `synchronize` first."""

    @abstractmethod
    def pin(self, address: int, size_bytes: int) -> int:
        """Pin and map host memory. Return the address at which kernels access it, or 0 if it cannot be pinned."""

    @abstractmethod
    def unpin(self, address: int) -> None:
        """Undo `pin`, given the same host address."""

    @abstractmethod
    def copy(self, stream: StreamKind, kind: MemcpyKind, target: int, source: int, size_bytes: int) -> None:
        """Enqueue a copy. Host memory that is not pinned has been fully read or written when this returns."""

    @abstractmethod
    def clear(self, address: int, size_bytes: int) -> None:
        """Enqueue a fill with zeros on the upload stream."""

    @abstractmethod
    def record_event(self, stream: StreamKind) -> Event:
        """Return an event that completes when all work enqueued on `stream` so far has finished."""

    @abstractmethod
    def wait_stream(self, stream: StreamKind, other_stream: StreamKind) -> None:
        """Make later work on `stream` wait for the work now on `other_stream`. The host does not wait."""

    @abstractmethod
    def compile_kernel(self, kernel: CudaKernelSpec) -> None:
        """Compile and load a kernel ahead of its first launch."""

    @abstractmethod
    def launch(self, launch_list: LaunchList) -> None:
        """Enqueue kernels on the compute stream."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all streams, before memory is freed. A failure that has been raised before is not raised again."""

    @abstractmethod
    def close(self) -> None:
        """Release kernels, graphs, events and streams."""
