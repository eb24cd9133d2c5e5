"""Per-entry access statistics on a logical clock, so that eviction decisions never depend on timing."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from overspill.array_types import Float64Array, Int64Array
from overspill.errors import InputError
from overspill.sizes import parse_range


class AccessStats:
    """Arrays indexed by *key*: an expert index, or the index of a prefix cache entry.

    Keys are grouped by layer, in order. An *access* uses some keys of one layer. The clock ticks once for each layer
    that runs, so `ticks_per_step` ticks are one step of the model. The prefix cache has a single layer.

    Policies see this object as `self.ledger`. Its `turn`, `size_bytes`, `uses`, `last_use`, `age` and `turns_until`
    are public API, in which a "turn" is a layer.
    """

    def __init__(
        self,
        size_bytes: Sequence[int],
        layer_indices: Sequence[int],
        seed: int = 0,
        layer_order: Sequence[int] | None = None,
        first_draft_layer: int | None = None,
    ) -> None:
        """
        Args:
            layer_indices: Must be sorted.
            seed: Determines the order of entries with equal scores.
            layer_order: The layers as a step runs them, where a looped layer appears once for each pass. It must
                include every layer that has keys. By default each layer runs once.
            first_draft_layer: This layer and all later ones are a drafter's.
        """
        key_count = len(layer_indices)
        self.size_bytes = np.array(size_bytes, np.int64)
        self.layer_indices = np.array(layer_indices, np.int64)
        self.layer_count = max(layer_indices, default=0) + 1
        # The keys of layer i are range(layer_offsets[i], layer_offsets[i + 1]).
        self.layer_offsets: list[int] = self.layer_indices.searchsorted(np.arange(self.layer_count + 1)).tolist()
        if layer_order is None or not key_count:
            layer_order = range(self.layer_count)
        self.layer_order = [layer_index for layer_index in layer_order if layer_index < self.layer_count]
        self.ticks_per_step = len(self.layer_order)
        self._ticks_until_run = _compute_ticks_until_run(self.layer_order, self.layer_count)
        is_permutation = sorted(self.layer_order) == list(range(self.layer_count))
        # The tick of each key's layer within a step, unless some layer is looped.
        self._key_ticks = np.argsort(self.layer_order)[self.layer_indices] if is_permutation else None
        self.model_layer_count = self.layer_count
        if first_draft_layer is not None:
            self.model_layer_count = min(first_draft_layer, self.layer_count)
        self.clock = -1
        self.last_use = np.full(key_count, -self.ticks_per_step - 1, np.int64)  # A value of `clock`.
        self.uses = np.zeros(key_count, np.int64)
        self.tie_break = _hash_keys(np.arange(key_count, dtype=np.uint64), seed)  # The lowest is evicted first.

    @property
    def turn(self) -> Int64Array:
        """The public name of `layer_indices`."""
        return self.layer_indices

    def get_layer_index(self, keys: Int64Array) -> int:
        """Return the layer of an access."""
        return self.layer_indices.item(keys.item(0))

    def find_next_tick(self, keys: Int64Array, clock: int) -> int:
        """Return the first tick after `clock` that belongs to the layer of `keys`."""
        layer_index = self.layer_indices.item(keys.item(0))
        return clock + self._ticks_until_run.item(clock % self.ticks_per_step, layer_index)

    def advance_clock(self, keys: Int64Array) -> None:
        """Advance the clock to the next tick that belongs to the layer of `keys`."""
        self.clock = self.find_next_tick(keys, self.clock)

    def record_use(self, keys: Int64Array) -> None:
        self.last_use[keys] = self.clock
        self.uses[keys] += 1

    def try_record_step(self, keys: Int64Array, access_bounds: Sequence[int]) -> bool:
        """If these accesses are in the order of one step, and no layer is looped, record them all and return True.

        The effect is that of `advance_clock` and `record_use` for each. See `Policy.record_decode_step`.
        """
        if self._key_ticks is None or not len(keys):
            return False
        key_ticks = self._key_ticks[keys]
        access_ticks = key_ticks[access_bounds[:-1]]
        if (access_ticks[1:] <= access_ticks[:-1]).any():
            return False
        step_start = self.find_next_tick(keys, self.clock) - access_ticks.item(0)
        self.last_use[keys] = step_start + key_ticks
        self.uses[keys] += 1
        self.clock = step_start + access_ticks.item(-1)
        return True

    def get_step_keys(self, *, is_draft: bool) -> slice:
        """Return the keys that a step of the drafter can use, or those that a step of the model can."""
        model_key_count = self.layer_offsets[self.model_layer_count]
        return slice(model_key_count, len(self.layer_indices)) if is_draft else slice(0, model_key_count)

    def age(self, keys: Int64Array) -> Float64Array:
        """Return the steps since each key's last use."""
        return (self.clock - self.last_use[keys]) / self.ticks_per_step

    def turns_until(self, keys: Int64Array | slice) -> Int64Array:
        """Return the ticks until each key's layer runs: 1 for the next layer, and at most `ticks_per_step`."""
        ticks_by_layer: Int64Array = self._ticks_until_run[self.clock % self.ticks_per_step]
        return ticks_by_layer[self.layer_indices[keys]]

    def select_highest(self, keys: Int64Array, scores: Float64Array, count: int) -> Int64Array:
        """Return up to `count` of `keys` in descending order of `scores`. Ties are ordered by `tie_break`."""
        if len(keys) > count:  # Sort only the keys that can be selected.
            cutoff_score = np.partition(scores, -count)[-count]
            contenders = (scores >= cutoff_score).nonzero()
            keys = keys[contenders]
            scores = scores[contenders]
        return keys[np.lexsort((self.tie_break[keys], -scores))[:count]]

    def parse_selector(self, selector: str) -> Int64Array:
        """Return the keys for `LAYER` or `LAYER:EXPERT`. Each may be an inclusive range such as `4-7`."""
        layer_text, colon, expert_text = selector.partition(":")
        layer_range = parse_range(layer_text)
        expert_range = parse_range(expert_text)
        if not layer_range or (colon and not expert_range):
            raise InputError(f"{selector!r} names no experts: write LAYER:EXPERT, as in 3:17, 0-2:5, 3:0-7 or 3")
        keys: list[int] = []
        for layer_index in range(layer_range[0], layer_range[1] + 1):
            layer_keys = self.get_layer_keys(layer_index) if layer_index < self.model_layer_count else range(0)
            if not layer_keys or (expert_range and expert_range[1] >= len(layer_keys)):
                contents = f"experts 0 to {len(layer_keys) - 1}" if layer_keys else "no experts"
                raise InputError(f"{selector.strip()!r} is not in this model, whose layer {layer_index} has {contents}")
            keys += layer_keys[expert_range[0] : expert_range[1] + 1] if expert_range else layer_keys
        if not keys:
            raise InputError(f"{selector.strip()!r} has a range that runs backwards")
        return np.array(keys, np.int64)

    def get_layer_keys(self, layer_index: int) -> range:
        if layer_index >= self.layer_count:
            return range(0)
        return range(self.layer_offsets[layer_index], self.layer_offsets[layer_index + 1])


def _compute_ticks_until_run(layer_order: Sequence[int], layer_count: int) -> Int64Array:
    """Return [tick within a step, layer]: the number of ticks until that layer's next run."""
    ticks_per_step = len(layer_order)
    table = np.zeros((ticks_per_step, layer_count), np.int64)
    next_ticks = np.full(layer_count, 2 * ticks_per_step)
    for tick in reversed(range(2 * ticks_per_step)):  # Two steps, so that every layer has a run after the first.
        table[tick % ticks_per_step] = next_ticks - tick
        next_ticks[layer_order[tick % ticks_per_step]] = tick
    return table


def _hash_keys(keys: NDArray[np.uint64], seed: int) -> Int64Array:
    """Return the upper 63 bits of SplitMix64's mixing function."""
    mixed = (keys + np.uint64((seed + 1) % 2**64)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return ((mixed ^ (mixed >> np.uint64(31))) >> np.uint64(1)).astype(np.int64)
