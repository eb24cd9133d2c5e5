"""The GPU state that persists between steps and is needed to launch kernels."""

from overspill.backends.cuda.allocators import GpuArena
from overspill.backends.cuda.device import LaunchList
from overspill.backends.cuda.staging_buffer import DeviceStagingBuffer
from overspill.errors import OverspillError


class CudaRuntime:
    def __init__(self, arena: GpuArena) -> None:
        self.arena = arena
        self.device = arena.device
        self.is_cancelled = False
        self.block_table_staging = DeviceStagingBuffer(arena.device)  # Its contents last for a whole step.
        # The contents of these two last for one call of host-driven attention.
        self.argument_staging = DeviceStagingBuffer(arena.device)
        self.kv_staging = DeviceStagingBuffer(arena.device)

    def launch(self, launch_list: LaunchList) -> None:
        if not launch_list.launches:
            return
        if self.is_cancelled:
            raise OverspillError("the model was closed")
        self.arena.wait_for_memset()
        self.device.launch(launch_list)

    def cancel(self) -> None:
        """Make every later launch raise. Any thread may call it."""
        self.is_cancelled = True

    def close(self) -> None:
        for staging_buffer in (self.block_table_staging, self.argument_staging, self.kv_staging):
            staging_buffer.close()
