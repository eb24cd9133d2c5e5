"""The graph cache's eviction order, and its workspace."""

import pytest

from overspill.backends.batch_metadata import BatchMetadata, BatchShape
from overspill.backends.graph_cache import MAX_SMALL_GRAPHS, GraphCache, GraphLimits
from overspill.backends.step_graph import StepGraph
from overspill.backends.workspace import PEAK_RETENTION_STEPS, Buffer
from overspill.memory.arena import Arena
from overspill.sizes import MIB

WORKSPACE_BYTES_PER_TOKEN = MIB // 8
LIMITS = GraphLimits(small_layer_count=100, large_graph_count=4)


def build_graph(shape, workspace_address):
    logits = Buffer(workspace_address, shape.logit_count, 1)
    workspace_bytes = shape.token_count * WORKSPACE_BYTES_PER_TOKEN
    return StepGraph(BatchMetadata(shape), [], logits, workspace_bytes, layer_count=shape.token_count)


def make_shape(token_count):
    return BatchShape.make_worst_case(token_count, 1)._replace(logit_count=token_count)


@pytest.fixture
def arena():
    return Arena(64 * MIB)


@pytest.fixture
def graph_cache(arena):
    graph_cache = GraphCache(arena, build_graph, LIMITS)
    yield graph_cache
    graph_cache.reset()
    assert arena.allocated_bytes == 0


@pytest.mark.parametrize(("token_count", "max_graph_count"), [(1, MAX_SMALL_GRAPHS), (10, 10), (32, 4), (64, 4)])
def test_least_recently_used_graph_is_evicted(graph_cache, token_count, max_graph_count):
    shapes = [make_shape(token_count)._replace(logit_count=index) for index in range(max_graph_count + 1)]
    graphs = [graph_cache.get_graph(shape) for shape in shapes[:-1]]
    assert graph_cache.get_graph(shapes[0]) is graphs[0]
    graph_cache.get_graph(shapes[-1])
    assert graph_cache.get_graph(shapes[0]) is graphs[0]
    assert graph_cache.get_graph(shapes[1]) is not graphs[1]


def test_alternating_small_steps_keep_their_graphs_until_the_larger_one_stops(arena, monkeypatch):
    monkeypatch.setattr(f"{__name__}.WORKSPACE_BYTES_PER_TOKEN", MIB)
    graph_cache = GraphCache(arena, build_graph, LIMITS)
    graphs = [graph_cache.get_graph(make_shape(token_count)) for token_count in (16, 1)]
    for _ in range(2 * PEAK_RETENTION_STEPS):
        assert graph_cache.get_graph(make_shape(16)) is graphs[0]
        assert graph_cache.get_graph(make_shape(1)) is graphs[1]
    for _ in range(2 * PEAK_RETENTION_STEPS):
        graph_cache.get_graph(make_shape(1))
    assert arena.allocated_bytes == arena.granularity_bytes
    graph_cache.reset()


def test_workspace_of_a_short_prompt_is_not_retained(graph_cache, arena, monkeypatch):
    monkeypatch.setattr(f"{__name__}.WORKSPACE_BYTES_PER_TOKEN", MIB)
    graph_cache.get_graph(make_shape(30)._replace(logit_count=1))
    graph_cache.get_graph(make_shape(1))
    assert arena.allocated_bytes == arena.granularity_bytes


def test_small_graphs_survive_a_large_step_while_there_is_spare_memory(graph_cache, arena):
    small_graph = graph_cache.get_graph(make_shape(1))
    small_bytes = arena.allocated_bytes
    large_bytes = 256 * WORKSPACE_BYTES_PER_TOKEN
    graph_cache.set_spare_bytes(small_bytes)
    graph_cache.get_graph(make_shape(256))
    assert arena.allocated_bytes == large_bytes + small_bytes
    assert graph_cache.get_graph(make_shape(1)) is small_graph
    assert arena.allocated_bytes == small_bytes

    graph_cache.get_graph(make_shape(256))
    graph_cache.set_spare_bytes(small_bytes - 1)
    assert arena.allocated_bytes == large_bytes


def test_large_step_that_needs_the_whole_arena_drops_the_small_graphs(graph_cache, arena):
    graph_cache.get_graph(make_shape(1))
    graph_cache.set_spare_bytes(arena.capacity_bytes)
    graph_cache.get_graph(make_shape(arena.capacity_bytes // WORKSPACE_BYTES_PER_TOKEN))
    assert arena.free_bytes == 0


def test_workspace_shrinks_after_a_large_step_and_graphs_are_rebuilt(graph_cache, arena):
    small_graph = graph_cache.get_graph(make_shape(1))
    small_bytes = arena.allocated_bytes
    graph_cache.get_graph(make_shape(256))
    assert arena.allocated_bytes == 256 * WORKSPACE_BYTES_PER_TOKEN
    assert graph_cache.get_graph(make_shape(1)) is not small_graph
    assert arena.allocated_bytes == small_bytes
