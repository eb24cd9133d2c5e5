"""The `Device` for a real GPU. It uses the CUDA driver API, since a caching allocator cannot keep a hard budget."""

import threading
import weakref
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple, override

from cuda.bindings import driver

from overspill.backends.cuda.compiler import WARP_SIZE, compile_kernel, get_compiler_id
from overspill.backends.cuda.device import Device, LaunchList, MemcpyKind, StreamKind
from overspill.backends.cuda.kernels.kernel_spec import CudaKernelLaunch, CudaKernelSpec
from overspill.errors import DeviceError

_MIN_CAPABILITY = 80
_MAX_NAME_BYTES = 256
_RUNS_BEFORE_CAPTURE = 2  # By then a launch list's kernels are loaded, and it is likely to run again.
_SUCCESS = driver.CUresult.CUDA_SUCCESS

type _DriverFunction = Callable[..., tuple[Any, ...]]  # It returns a status, followed by its results.


class _LoadedKernel(NamedTuple):
    module: Any
    function: Any
    launch_config: Any  # Complete except for the grid.
    parameter_count: int


class CudaDevice(Device):
    """The first visible GPU."""

    def __init__(self) -> None:
        status = driver.cuInit(0)[0]
        if status != _SUCCESS:
            raise DeviceError(f"the CUDA driver finds no usable NVIDIA GPU ({status.name}): check nvidia-smi")
        self._has_failed = False
        self._handle = self._check_status(driver.cuDeviceGet(0))
        padded_name = self._check_status(driver.cuDeviceGetName(_MAX_NAME_BYTES, self._handle))
        self.name = padded_name.partition(b"\0")[0].decode()
        attributes = driver.CUdevice_attribute
        major = self._get_attribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        minor = self._get_attribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        self._capability = 10 * major + minor
        if self._capability < _MIN_CAPABILITY:
            raise DeviceError(
                f"the {self.name} is too old: it has compute capability {major}.{minor}, "
                "and Triton needs 8.0 (an RTX 30 series, an A100 or later)"
            )
        self._context = self._check_status(driver.cuDevicePrimaryCtxRetain(self._handle))
        self._kernels: dict[CudaKernelSpec, _LoadedKernel] = {}
        self._thread_state = threading.local()
        flags = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._streams = {kind: self.call_checked(driver.cuStreamCreate, flags) for kind in StreamKind}
        self._memcpy_functions = {
            MemcpyKind.H2D: driver.cuMemcpyHtoDAsync,
            MemcpyKind.D2H: driver.cuMemcpyDtoHAsync,
            MemcpyKind.D2D: driver.cuMemcpyDtoDAsync,
        }
        self.event_pool: list[Any] = []  # Handles that are free for reuse.
        # Graphs are destroyed later, because the garbage collector may run during a capture, when that is not allowed.
        self._unreferenced_graphs: list[Any] = []

    def call_checked(self, function: _DriverFunction, *arguments: Any) -> Any:
        """Return the function's last result, or raise `DeviceError`."""
        return self._check_status(self.call_unchecked(function, *arguments))

    def call_unchecked(self, function: _DriverFunction, *arguments: Any) -> tuple[Any, ...]:
        """Call a driver function with this device's context current on the calling thread."""
        if not hasattr(self._thread_state, "has_context"):
            self._check_status(driver.cuCtxSetCurrent(self._context))
            self._thread_state.has_context = True
        return function(*arguments)

    @override
    def get_numerics_id(self) -> str:
        return repr((self.name, self._capability, get_compiler_id(self._capability)))

    @override
    def get_memory_info(self) -> tuple[int, int]:
        result = self.call_unchecked(driver.cuMemGetInfo)
        self._check_status(result)
        return result[1], result[2]

    @override
    def allocate(self, size_bytes: int) -> int:
        result = self.call_unchecked(driver.cuMemAlloc, size_bytes)
        if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            return 0
        return int(self._check_status(result))

    @override
    def free(self, address: int) -> None:
        self._call_for_cleanup(driver.cuMemFree, address)

    @override
    def pin(self, address: int, size_bytes: int) -> int:
        result = self.call_unchecked(driver.cuMemHostRegister, address, size_bytes, driver.CU_MEMHOSTREGISTER_DEVICEMAP)
        if result[0] != _SUCCESS:
            return 0
        return int(self.call_checked(driver.cuMemHostGetDevicePointer, address, 0))

    @override
    def unpin(self, address: int) -> None:
        self._call_for_cleanup(driver.cuMemHostUnregister, address)

    @override
    def copy(self, stream: StreamKind, kind: MemcpyKind, target: int, source: int, size_bytes: int) -> None:
        self.call_checked(self._memcpy_functions[kind], target, source, size_bytes, self._streams[stream])

    @override
    def clear(self, address: int, size_bytes: int) -> None:
        self._call_for_cleanup(driver.cuMemsetD8Async, address, 0, size_bytes, self._streams[StreamKind.UPLOAD])

    @override
    def record_event(self, stream: StreamKind) -> "CudaEvent":
        flags = int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        handle = self.event_pool.pop() if self.event_pool else self.call_checked(driver.cuEventCreate, flags)
        event = CudaEvent(self, handle)
        self.call_checked(driver.cuEventRecord, handle, self._streams[stream])
        return event

    @override
    def wait_stream(self, stream: StreamKind, other_stream: StreamKind) -> None:
        event = self.record_event(other_stream)
        self.call_checked(driver.cuStreamWaitEvent, self._streams[stream], event.handle, 0)

    @override
    def compile_kernel(self, kernel: CudaKernelSpec) -> None:
        if kernel in self._kernels:
            return
        compiled = compile_kernel(kernel, self._capability)
        module = self.call_checked(driver.cuModuleLoadData, compiled.cubin)
        function = self.call_checked(driver.cuModuleGetFunction, module, compiled.name.encode())
        shared_limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call_checked(driver.cuFuncSetAttribute, function, shared_limit, compiled.shared_bytes)
        config = driver.CUlaunchConfig()
        config.blockDimX = WARP_SIZE * kernel.warp_count
        config.blockDimY = 1
        config.blockDimZ = 1
        config.sharedMemBytes = compiled.shared_bytes
        config.hStream = self._streams[StreamKind.COMPUTE]
        if compiled.dependent_launch:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs = [attribute]
            config.numAttrs = 1
        self._kernels[kernel] = _LoadedKernel(module, function, config, compiled.parameter_count)

    @override
    def launch(self, launch_list: LaunchList) -> None:
        if (
            launch_list.run_count == _RUNS_BEFORE_CAPTURE
            and launch_list.graph is None
            and len(launch_list.launches) > 1
        ):
            launch_list.graph = self._capture_graph(launch_list)
        launch_list.run_count += 1
        if launch_list.graph is None:
            for launch in launch_list.launches:
                self._launch_kernel(launch)
        else:
            self.call_checked(driver.cuGraphLaunch, launch_list.graph, self._streams[StreamKind.COMPUTE])

    @override
    def synchronize(self) -> None:
        for stream in self._streams.values():
            self._call_for_cleanup(driver.cuStreamSynchronize, stream)

    @override
    def close(self) -> None:
        self._destroy_unreferenced_graphs()
        while self._kernels:
            self.call_unchecked(driver.cuModuleUnload, self._kernels.popitem()[1].module)
        while self.event_pool:
            self.call_unchecked(driver.cuEventDestroy, self.event_pool.pop())
        while self._streams:
            self.call_unchecked(driver.cuStreamDestroy, self._streams.popitem()[1])

    def _check_status(self, result: tuple[Any, ...]) -> Any:
        if result[0] != _SUCCESS:
            self._has_failed = True
            raise DeviceError(
                f"the GPU failed with {result[0].name}: restart the process, and use --device cpu if that recurs"
            )
        return result[-1]

    def _call_for_cleanup(self, function: _DriverFunction, *arguments: Any) -> None:
        """Raise only the first failure. Every later call fails too, which must not stop RAM from being cleared."""
        result = self.call_unchecked(function, *arguments)
        if not self._has_failed:
            self._check_status(result)

    def _get_attribute(self, attribute: Any) -> int:
        return int(self._check_status(driver.cuDeviceGetAttribute(attribute, self._handle)))

    def _launch_kernel(self, launch: CudaKernelLaunch) -> None:
        loaded = self._kernels.get(launch.kernel)
        if loaded is None:
            self.compile_kernel(launch.kernel)
            loaded = self._kernels[launch.kernel]
        config = loaded.launch_config
        config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
        # The driver takes an array of pointers to the parameters. Triton's trailing scratch pointers are null.
        values = array("q", launch.arguments + (0,) * (loaded.parameter_count - len(launch.arguments)))
        first_address = values.buffer_info()[0]
        pointers = array("q", range(first_address, first_address + values.itemsize * len(values), values.itemsize))
        self.call_checked(driver.cuLaunchKernelEx, config, loaded.function, pointers.buffer_info()[0], 0)

    def _capture_graph(self, launch_list: LaunchList) -> object:
        """Return an executable graph, or None if there is no memory for one. The kernels are then launched singly."""
        self._destroy_unreferenced_graphs()
        stream = self._streams[StreamKind.COMPUTE]
        capture_mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self.call_checked(driver.cuStreamBeginCapture, stream, capture_mode)
        try:
            for launch in launch_list.launches:
                self._launch_kernel(launch)
        finally:
            graph = self.call_checked(driver.cuStreamEndCapture, stream)
        result = self.call_unchecked(driver.cuGraphInstantiate, graph, 0)
        self.call_checked(driver.cuGraphDestroy, graph)
        if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            return None
        executable_graph = self._check_status(result)
        weakref.finalize(launch_list, self._unreferenced_graphs.append, executable_graph)
        return executable_graph

    def _destroy_unreferenced_graphs(self) -> None:
        while self._unreferenced_graphs:
            self.call_unchecked(driver.cuGraphExecDestroy, self._unreferenced_graphs.pop())


class CudaEvent:
    """An `Event` whose handle returns to the device's pool when it is garbage collected."""

    def __init__(self, device: CudaDevice, handle: Any) -> None:
        self._device = device
        self.handle = handle

    def __del__(self) -> None:
        self._device.event_pool.append(self.handle)

    def is_done(self) -> bool:
        """A failure counts as done, so that `wait` is called and raises it."""
        status = self._device.call_unchecked(driver.cuEventQuery, self.handle)[0]
        return bool(status != driver.CUresult.CUDA_ERROR_NOT_READY)

    def wait(self) -> None:
        self._device.call_checked(driver.cuEventSynchronize, self.handle)
