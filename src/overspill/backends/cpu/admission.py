"""Owns the tables of the admission kernel: fills them from a lease before a step, and reads the step's result."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from overspill.array_types import Int64Array
from overspill.backends.cpu.jit.kernel_spec import CpuKernelSpec
from overspill.backends.cpu.kernels import admission as kernels
from overspill.backends.expert_lease import AdmissionInputs, ExpertAdmissionResult, SlotPool

ADMISSION_KERNEL = CpuKernelSpec.from_function(kernels.admit_experts)
_MIN_PREFETCH_ACCURACY = 0.6


class CpuAdmissionTables:
    """Launches refer to `state_address` and to `get_layer_address`, which never change."""

    def __init__(self, slot_table: Int64Array, slot_bytes: Sequence[int], first_expert_indices: Sequence[int]) -> None:
        """The kernel updates `slot_table` in place. `first_expert_indices` has an item for each MoE layer, in order."""
        expert_count = len(slot_table)
        self.loads = np.zeros(0, kernels.SlotLoad.dtype)
        self._state = np.zeros((), kernels.AdmissionState.dtype)
        self.state_address: int = self._state.ctypes.data
        self._arrays: dict[str, NDArray[Any]] = {}  # By the field of `_state` that has their address.
        self._layers = np.zeros(len(first_expert_indices), kernels.Layer.dtype)
        self._layers["first_expert_index"] = first_expert_indices
        self._layers["stop_expert_index"] = [*first_expert_indices, expert_count][1:]
        self._layers["slot_bytes"] = [slot_bytes[index] for index in first_expert_indices]
        self._pools = np.zeros(0, kernels.PoolState.dtype)
        self._free_slots: list[Int64Array] = []  # By pool.
        self._state["expert_count"] = expert_count
        self._state["layer_count"] = len(self._layers)
        self._state["min_accuracy"] = _MIN_PREFETCH_ACCURACY * kernels.ACCURACY_ONE
        self._set_arrays(
            layers=self._layers,
            slots=slot_table,
            statuses=np.zeros(expert_count, np.int8),
            load_indices=np.full(expert_count, kernels.NO_EXPERT, np.int64),
            prediction_ranks=np.zeros(expert_count, np.int8),
            accuracies=np.full(kernels.MAX_PREDICTION_RANKS, self._state["min_accuracy"], np.int64),
        )

    def get_layer_address(self, first_expert_index: int) -> int:
        position = int(self._layers["first_expert_index"].searchsorted(first_expert_index))
        return self._layers.ctypes.data + position * self._layers.itemsize

    def begin_step(self, inputs: AdmissionInputs | None, access_count: int, max_use_count: int) -> None:
        """`inputs` is None if every expert is resident. `max_use_count` bounds the sum of the accesses' sizes."""
        state = self._state
        for name in ("access_count", "load_count", "victim_count", "miss_count", "previous_layer", "scores"):
            state[name] = 0
        state["prefetch_count"] = 0
        state["prefetch_hit_count"] = 0
        max_load_count = 2 * max_use_count  # Each access may also prefetch as many experts as the next one uses.
        if len(self.loads) < max_load_count or len(self._arrays.get("access_bounds", ())) <= access_count:
            self.loads = np.zeros(max_load_count, kernels.SlotLoad.dtype)
            self._set_arrays(
                loads=self.loads,
                used_experts=np.zeros(max_load_count, np.int64),
                access_bounds=np.zeros(access_count + 1, np.int64),
                # A victim was resident before the step, or was loaded during it.
                victims=np.zeros(int(state["expert_count"]) + max_load_count, np.int64),
            )
        if inputs is None:
            self._set_pools(())
            return
        self._arrays["statuses"].fill(kernels.Status.PENDING)
        self._arrays["prediction_ranks"].fill(0)
        self._layers["victim"] = kernels.STALE
        self._set_arrays(scores=inputs.scores, tie_breaks=inputs.tie_breaks, is_pinned=inputs.is_pinned)
        self._set_pools(inputs.pools)
        pool_indices = inputs.pool_indices[self._layers["first_expert_index"]]
        self._layers["pool"] = self._pools.ctypes.data + pool_indices * self._pools.itemsize

    def end_step(self) -> ExpertAdmissionResult:
        """No kernel may be running. The result's arrays are copies."""
        counts = dict(zip(self._state.dtype.names or (), self._state.item(), strict=True))
        loads = self.loads[: counts["load_count"]]
        self._arrays["load_indices"][loads["expert_index"]] = kernels.NO_EXPERT
        access_bounds = self._arrays["access_bounds"][: counts["access_count"] + 1].tolist()
        return ExpertAdmissionResult(
            used_experts=self._arrays["used_experts"][: access_bounds[-1]].copy(),
            access_bounds=access_bounds,
            loaded_experts=loads["expert_index"].copy(),
            loaded_slots=loads["slot"].copy(),
            victims=self._arrays["victims"][: counts["victim_count"]].copy(),
            free_slots=[
                slots[:count].tolist() for slots, count in zip(self._free_slots, self._pools["free_count"], strict=True)
            ],
            miss_count=counts["miss_count"],
            prefetch_count=counts["prefetch_count"],
            prefetch_hit_count=counts["prefetch_hit_count"],
        )

    def _set_pools(self, pools: Sequence[SlotPool]) -> None:
        self._pools = np.zeros(len(pools), kernels.PoolState.dtype)
        self._free_slots = []
        for index, pool in enumerate(pools):
            free_count = len(pool.free_slots)
            stack = np.empty(free_count + len(self._arrays["victims"]), np.int64)
            stack[:free_count] = pool.free_slots
            self._free_slots.append(stack)
            self._pools[index] = pool.free_bytes, stack.ctypes.data, free_count, pool.max_prefetch_count

    def _set_arrays(self, **arrays: NDArray[Any]) -> None:
        for name, array in arrays.items():
            assert array.flags.c_contiguous, name
            self._arrays[name] = array
            self._state[name] = array.ctypes.data
