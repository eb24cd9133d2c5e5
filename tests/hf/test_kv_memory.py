"""transformers' KV cache counts towards `memory`."""

import pytest
import torch

from overspill.errors import BudgetError
from overspill.hf import expert_runtime, from_pretrained
from overspill.sizes import KIB
from tests.hf.test_from_pretrained import get_min_memory_mib
from tests.support import tiny

pytestmark = pytest.mark.usefixtures("small_slabs")


def test_experts_are_evicted_for_the_kv_cache(moe_directory, monkeypatch):
    monkeypatch.setattr(expert_runtime, "_BASE_WORKSPACE_BYTES", 0)
    memory_mib = get_min_memory_mib(lambda: from_pretrained(moe_directory, memory="1MiB")) + 2
    model = from_pretrained(moe_directory, memory=f"{memory_mib}MiB")
    arena = model.overspill.cache.compute_cache.arena
    token_ids = torch.tensor([tiny.make_prompt(1)])
    with torch.no_grad():
        cache = model(token_ids).past_key_values
        initial_capacity_bytes = arena.capacity_bytes
        for layer in cache.layers:
            layer.keys = layer.keys.repeat(1, 1, 2000, 1)
            layer.values = layer.values.repeat(1, 1, 2000, 1)
        kv_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
        model(token_ids, cache=cache)
        assert arena.allocated_bytes <= arena.capacity_bytes <= initial_capacity_bytes - kv_bytes + 4 * KIB

        model(token_ids)
        assert arena.capacity_bytes == initial_capacity_bytes

        for layer in cache.layers:
            layer.keys = layer.keys.repeat(1, 1, 4, 1)
            layer.values = layer.values.repeat(1, 1, 4, 1)
        with pytest.raises(BudgetError, match="smallest that works"):
            model(token_ids, cache=cache)
