"""Launches one layer's routed experts on the CPU, in batches, as the expert cache makes them resident."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from overspill.array_types import Float64Array, Int64Array
from overspill.backends.cpu.step_context import CpuStepContext
from overspill.backends.cpu.thread_pool import ThreadPool
from overspill.backends.expert_lease import LaunchExperts
from overspill.backends.interface import LayerRouting
from overspill.memory.events import Event

_CACHED_BATCH_COUNT = 16


class RoutingOutput:
    """The arrays in which the `sort_by_expert` kernel reports one layer's routing."""

    def __init__(self, expert_count: int, token_count: int, first_expert_index: int) -> None:
        self.used_experts = np.zeros(1 + expert_count, np.int64)  # A count, followed by that many expert indices.
        self.starts = np.zeros(1 + expert_count, np.int32)  # [expert id] offsets into the sorted assignments.
        self._token_count = token_count
        self._first_expert_index = first_expert_index

    def get_expert_indices(self) -> Int64Array:
        return self.used_experts[1 : 1 + self.used_experts.item(0)].copy()

    def get_token_fractions(self) -> Float64Array:
        expert_ids = self.get_expert_indices() - self._first_expert_index
        return np.diff(self.starts)[expert_ids] / self._token_count


class ExpertLauncher:
    """The graph break after a layer's routing."""

    def __init__(self, routing_output: RoutingOutput, build_commands: Callable[[int, int], bytes]) -> None:
        """`build_commands` takes the address of a batch's expert indices, and their count."""
        self._routing_output = routing_output
        self._build_commands = lru_cache(_CACHED_BATCH_COUNT)(build_commands)
        # Batches are appended, because an earlier batch's kernels may still be reading their part.
        self._launched_indices = np.zeros_like(routing_output.used_experts)
        self._launched_indices_address = self._launched_indices.ctypes.data
        self._launched_count = 0

    def run(self, context: CpuStepContext) -> None:
        context.thread_pool.synchronize()
        output = self._routing_output
        routing = LayerRouting(output.get_expert_indices(), output.get_token_fractions)
        context.experts.run_experts(routing, self._begin_layer(context.thread_pool))

    def _begin_layer(self, thread_pool: ThreadPool) -> LaunchExperts:
        """Return the launch function for one step. The previous step's batches must have finished."""

        def launch_experts(expert_indices: Int64Array) -> Event:
            start = self._launched_count
            self._launched_count += len(expert_indices)
            self._launched_indices[start : self._launched_count] = expert_indices
            commands = self._build_commands(self._launched_indices_address + 8 * start, len(expert_indices))
            return thread_pool.submit(commands)

        self._launched_count = 0
        return launch_experts
