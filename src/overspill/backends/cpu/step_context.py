"""The state of one running step on the CPU."""

from collections.abc import Sequence

from overspill.backends.cpu.thread_pool import ThreadPool
from overspill.backends.interface import ExpertProvider, SequenceChunk


class CpuStepContext:
    """The CPU's `StepContext`. A segment's launches are concatenated thread pool commands."""

    def __init__(self, thread_pool: ThreadPool, batch: Sequence[SequenceChunk], experts: ExpertProvider) -> None:
        self.thread_pool = thread_pool
        self.batch = batch
        self.experts = experts
        self.launch = thread_pool.submit
