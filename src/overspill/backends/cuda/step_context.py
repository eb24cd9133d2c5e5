"""The state of one running step on the GPU."""

from collections.abc import Sequence

from overspill.backends.cuda.runtime import CudaRuntime
from overspill.backends.interface import GpuExpertProvider, SequenceChunk


class CudaStepContext:
    """The GPU's `StepContext`. A segment's launches are a `LaunchList`."""

    def __init__(self, runtime: CudaRuntime, batch: Sequence[SequenceChunk], experts: GpuExpertProvider) -> None:
        self.runtime = runtime
        self.device = runtime.device
        self.batch = batch
        self.experts = experts
        self.launch = runtime.launch
