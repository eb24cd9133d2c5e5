"""One sequence's token eviction state: the accumulated attention scores, and the choice of tokens to evict."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from overspill.backends.interface import Float32Array
from overspill.backends.specs.kv_cache import KvCacheSpec
from overspill.errors import InputError
from overspill.kv_cache.block_pool import AllocationRequest, BlockPool, IndexArray
from overspill.kv_cache.sequence_params import SequenceParams
from overspill.kv_cache.token_eviction.policies import TokenScores
from overspill.kv_cache.token_eviction.schedule import (
    EVICTION_INTERVAL_TOKENS,
    STATE_ELEMENT_BYTES,
    EvictionSchedule,
    EvictionSegment,
    compute_eviction_state_bytes,
    compute_state_widths,
)
from overspill.memory.arena import MemoryRange, view_host_memory

_DEFAULT_ANNEALING_TOKENS = 1024  # The temperature rises over this many output tokens if there is no `max_tokens`.
_STATE_DTYPES = (np.float32, np.int32, np.float32)  # One for each field of `LayerEvictionState`.


class LayerEvictionState(NamedTuple):
    """Each array is [KV head, KV index]. Heads evict independently, so a slot can hold a different token in each."""

    attention: Float32Array  # The attention that the token has received from the scored queries.
    positions: NDArray[np.int32]  # For the first `budget` slots, as of the last eviction.
    noise: Float32Array  # It has no columns unless the policy uses noise.


class SlotCopies(NamedTuple):
    """Moves kept tokens from beyond the budget into evicted tokens' slots. Each array has one element for each copy."""

    heads: IndexArray
    source_slots: IndexArray
    target_slots: IndexArray


class TokenEvictor:
    """The state is in one buffer that counts as KV memory. It is allocated by the first step that scores a query.

    A `position` argument is the sequence's number of computed tokens, on which the state's size depends.
    """

    def __init__(
        self, pool: BlockPool, specs: Sequence[KvCacheSpec], schedule: EvictionSchedule, params: SequenceParams
    ) -> None:
        self.schedule = schedule
        self.layer_states: dict[int, LayerEvictionState] = {}  # Views of `_buffer`, by full-attention layer.
        self._pool = pool
        self._specs = specs
        self._policy = schedule.policy
        self._prompt_token_count = params.prompt_token_count
        self._annealing_token_count = params.max_output_tokens or _DEFAULT_ANNEALING_TOKENS
        self._buffer: MemoryRange | None = None

    # Memory

    def make_state_request(self, position: int) -> AllocationRequest:
        """Describe what `allocate_state(position)` would allocate."""
        if self._buffer is not None:
            return Counter()
        return self._pool.make_buffer_request(self._compute_state_bytes(position))

    def allocate_state(self, position: int) -> None:
        """Allocate a zeroed state, unless there is one."""
        if self._buffer is not None:
            return
        self._buffer = self._pool.allocate_buffer(self._compute_state_bytes(position))
        widths = compute_state_widths(self._policy, self.schedule.get_max_slot_count(position))
        address = self._buffer.address
        for layer, spec in enumerate(self._specs):
            if not spec.is_full_attention:
                continue
            arrays = []
            for width, dtype in zip(widths, _STATE_DTYPES, strict=True):
                size_bytes = STATE_ELEMENT_BYTES * spec.kv_head_count * width
                array: NDArray[np.generic] = np.frombuffer(view_host_memory(address, size_bytes), dtype)
                arrays.append(array.reshape(spec.kv_head_count, width))
                address += size_bytes
            self.layer_states[layer] = LayerEvictionState._make(arrays)

    def free_state(self) -> None:
        if self._buffer is not None:
            self._pool.free_buffer(self._buffer)
            self._buffer = None
            self.layer_states = {}

    def shrink_state(self, positions: range) -> None:
        """Move the state to a smaller buffer if the step at `positions` evicted a whole prompt down to the budget."""
        if self._buffer is None:
            return
        if self._compute_state_bytes(positions.stop) >= self._compute_state_bytes(positions.start):
            return
        # The old buffer is freed first, since the memory plan does not allow for both.
        widths = compute_state_widths(self._policy, self.schedule.get_max_slot_count(positions.stop))
        saved_states = {
            layer: [array[:, :width].copy() for array, width in zip(state, widths, strict=True)]
            for layer, state in self.layer_states.items()
        }
        self.free_state()
        self.allocate_state(positions.stop)
        for layer, saved_arrays in saved_states.items():
            for array, saved_array in zip(self.layer_states[layer], saved_arrays, strict=True):
                array[:] = saved_array

    def get_state_ranges(self, position: int) -> list[MemoryRange]:
        """Return the memory that a swap-out must save, which is none before the state is allocated."""
        if self._buffer is None:
            return []
        return [MemoryRange(self._buffer.address, self._compute_state_bytes(position))]

    # Steps

    def prepare_step(self, positions: range) -> None:
        """Allocate and initialise the state, if the step at `positions` is the first that needs it."""
        if self.schedule.has_scored_queries(positions.stop):
            self.allocate_state(positions.start)
        if positions.start == 0:
            for layer in self.layer_states:
                self._sample_noise(layer, range(self.schedule.first_eviction_position))

    def compute_inverse_temperatures(self, positions: range) -> Float32Array | None:
        """Return 1 / temperature for each query, if the policy uses noise. The temperature rises from 1 to 2."""
        if not self._policy.uses_noise:
            return None
        output_token_counts = np.arange(positions.start, positions.stop) + 1 - self._prompt_token_count
        progress = (output_token_counts / self._annealing_token_count).clip(0, 1)
        return np.asarray(1 / (1 + progress), np.float32)

    def evict_tokens(self, layer: int, segment: EvictionSegment) -> SlotCopies:
        """Reduce a layer's state to the budget at the end of `segment`. The caller applies the copies to the KV."""
        state = self.layer_states[layer]
        budget = self._policy.budget
        end_position = segment.positions.stop
        positions = self._get_slot_positions(state, segment)  # [KV head, KV index]
        is_evicted = self._select_evicted_slots(state, positions, end_position)

        # Each head has as many evicted slots within the budget as kept slots beyond it, so the two lists pair up.
        heads, target_slots = is_evicted[:, :budget].nonzero()
        source_slots = budget + (~is_evicted[:, budget:]).nonzero()[1]
        state.attention[heads, target_slots] = state.attention[heads, source_slots]
        positions[heads, target_slots] = positions[heads, source_slots]
        if self._policy.uses_noise:
            state.noise[heads, target_slots] = state.noise[heads, source_slots]

        state.positions[:] = positions[:, :budget]
        # Kept tokens retain their scores only under a policy that accumulates all queries.
        first_cleared_slot = budget if self._policy.queries is None else 0
        state.attention[:, first_cleared_slot:] = 0
        self._sample_noise(layer, range(end_position, end_position + EVICTION_INTERVAL_TOKENS))
        return SlotCopies(heads, source_slots, target_slots)

    def _get_slot_positions(self, state: LayerEvictionState, segment: EvictionSegment) -> NDArray[np.int32]:
        """Return the position of the token in each slot that is in use at the end of `segment`."""
        end_position = segment.positions.stop
        is_first_eviction = end_position <= self.schedule.first_eviction_position
        old_token_count = 0 if is_first_eviction else self._policy.budget
        new_token_count = segment.slot_count - old_token_count
        positions = np.empty((len(state.positions), segment.slot_count), np.int32)
        positions[:, :old_token_count] = state.positions[:, :old_token_count]
        positions[:, old_token_count:] = np.arange(end_position - new_token_count, end_position)
        return positions

    def _select_evicted_slots(
        self, state: LayerEvictionState, positions: NDArray[np.int32], end_position: int
    ) -> NDArray[np.bool_]:
        """Return a [KV head, KV index] mask of the lowest-scoring tokens beyond the budget, sparing the newest."""
        slot_count = positions.shape[1]
        slots_by_age = positions.argsort(axis=1)  # Oldest first, which is the order that the policy sees.
        token_scores = TokenScores(
            attention=np.take_along_axis(state.attention, slots_by_age, axis=1),
            positions=np.take_along_axis(positions, slots_by_age, axis=1),
            now=end_position,
        )
        candidate_scores = self._compute_scores(token_scores)[:, : slot_count - self._policy.recent]
        ranking = candidate_scores.argsort(axis=1, kind="stable")
        evicted_slots = np.take_along_axis(slots_by_age, ranking[:, : slot_count - self._policy.budget], axis=1)
        is_evicted = np.zeros(positions.shape, np.bool_)
        np.put_along_axis(is_evicted, evicted_slots, True, axis=1)
        return is_evicted

    def _compute_scores(self, token_scores: TokenScores) -> Float32Array:
        shape = token_scores.positions.shape
        scores = np.asarray(self._policy.score(token_scores), np.float32)
        if scores.shape not in (shape, shape[1:]):
            raise InputError(
                f"the policy {type(self._policy).__name__} must score each token with a number: "
                f"score() returned the shape {scores.shape}, not {shape} or {shape[1:]}"
            )
        return np.broadcast_to(scores, shape)

    def _sample_noise(self, layer: int, positions: range) -> None:
        """Fill in the noise of the keys at `positions`, which are all those up to the next eviction."""
        if self._policy.uses_noise:
            noise = self.layer_states[layer].noise
            first_kv_index = self.schedule.get_kv_index(positions.start)
            noise[:, first_kv_index : first_kv_index + len(positions)] = self._policy.sample_noise(
                layer, positions, len(noise)
            )

    def _compute_state_bytes(self, position: int) -> int:
        return compute_eviction_state_bytes(self._policy, self._specs, self.schedule.get_max_slot_count(position))
