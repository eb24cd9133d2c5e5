"""LRU caches of step graphs by batch shape, and the workspaces that they use."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from overspill.backends.batch_metadata import BatchShape
from overspill.backends.step_graph import StepGraph
from overspill.backends.workspace import Workspace
from overspill.errors import BudgetError
from overspill.memory.arena import Arena

MAX_SMALL_GRAPHS = 32  # Speculation alternates between many shapes.
_MIN_GRAPHS = 4  # Kept whatever their layer count.


class GraphLimits(NamedTuple):
    """Graphs are outside the arena, so these bound their part of the reserve."""

    small_layer_count: int  # The sum of `StepGraph.layer_count` over the graphs of small steps.
    large_graph_count: int  # Their metadata grows with the batch.


class _GraphSet[GraphT: StepGraph[Any, Any]]:
    """Graphs that share a workspace. They hold its address, so resizing it drops them."""

    def __init__(
        self,
        arena: Arena,
        build_graph: Callable[[BatchShape, int], GraphT],
        max_graph_count: int,
        max_layer_count: float = math.inf,
    ) -> None:
        self.workspace = Workspace(arena)
        self._build_graph = build_graph
        self._max_graph_count = max_graph_count
        self._max_layer_count = max_layer_count
        self._graphs: OrderedDict[BatchShape, GraphT] = OrderedDict()  # Least recently used first.

    def get_graph(self, shape: BatchShape) -> GraphT:
        graph = self.find_or_build_graph(shape)
        new_bytes = self.workspace.choose_new_size(graph.workspace_bytes, is_recurring=shape.is_recurring)
        if new_bytes is None:
            return graph
        self._graphs.clear()
        self.workspace.resize(new_bytes)
        return self.find_or_build_graph(shape)

    def find_or_build_graph(self, shape: BatchShape) -> GraphT:
        graph = self._graphs.get(shape)
        if graph is not None:
            self._graphs.move_to_end(shape)
            return graph
        graph = self._build_graph(shape, self.workspace.address)
        self._graphs[shape] = graph
        while self._has_too_many_graphs():
            self._graphs.popitem(last=False)
        return graph

    def reset(self) -> None:
        self._graphs.clear()
        self.workspace.release()

    def _has_too_many_graphs(self) -> bool:
        has_too_many_layers = sum(graph.layer_count for graph in self._graphs.values()) > self._max_layer_count
        return len(self._graphs) > (_MIN_GRAPHS if has_too_many_layers else self._max_graph_count)


class GraphCache[GraphT: StepGraph[Any, Any]]:
    """Small steps have their own workspace, so that a prefill need not drop the graphs of decode.

    Recording one of those takes as long as tens of steps on a GPU.
    """

    def __init__(self, arena: Arena, build_graph: Callable[[BatchShape, int], GraphT], limits: GraphLimits) -> None:
        """`build_graph` takes a shape and the workspace's address."""
        self._small = _GraphSet(arena, build_graph, MAX_SMALL_GRAPHS, limits.small_layer_count)
        self._large = _GraphSet(arena, build_graph, limits.large_graph_count)
        self._spare_bytes = 0

    def set_spare_bytes(self, size_bytes: int) -> None:
        """See `Backend.set_spare_bytes`."""
        self._spare_bytes = size_bytes
        if self._large.workspace.size_bytes and self._small.workspace.size_bytes > size_bytes:
            self._small.reset()

    def get_graph(self, shape: BatchShape) -> GraphT:
        """Return a graph for `shape`. This may resize a workspace, and so make the arena evict experts."""
        if shape.is_small:
            self._large.reset()
            return self._small.get_graph(shape)
        if self._small.workspace.size_bytes > self._spare_bytes:
            self._small.reset()
        try:
            return self._large.get_graph(shape)
        except BudgetError:  # The device has less memory than the plan.
            self._small.reset()
            return self._large.get_graph(shape)

    def get_variant(self, shape: BatchShape) -> GraphT:
        """Return a graph that needs no more workspace than that of the latest `get_graph`. It allocates nothing."""
        graph_set = self._small if shape.is_small else self._large
        graph = graph_set.find_or_build_graph(shape)
        assert graph.workspace_bytes <= graph_set.workspace.size_bytes, f"the workspace is too small for {shape}"
        return graph

    def reset(self) -> None:
        self._small.reset()
        self._large.reset()
