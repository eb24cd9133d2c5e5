"""Moves experts between the disk, host memory and the GPU. Host memory is both a staging area and a victim cache."""

import contextlib
from collections import deque

import numpy as np

from overspill.array_types import BoolArray, Int64Array
from overspill.errors import OverspillError
from overspill.eviction.policies import Policy
from overspill.expert_cache.slot_cache import SlotCache
from overspill.memory.arena import Arena
from overspill.memory.events import Event
from overspill.memory.slot_loader import IoPriority, SlotLoader

_ADJUSTMENT_INTERVAL_EVICTIONS = 64  # GPU evictions between adjustments of `demotion_threshold`.
_MAX_DEMOTION_THRESHOLD = 16


class HostStagingCache:
    """The `SlotLoader` of the GPU's cache. An expert that is not in host memory is first read into a host slot.

    The host copy of an expert that is on the GPU is marked as duplicated, so it stays only while nothing else needs the
    slot. An expert that the GPU evicts is *demoted*, that is kept in host memory, if it was used at least
    `demotion_threshold` times while on the GPU.
    """

    def __init__(
        self, gpu_arena: Arena, host_arena: Arena, policy: Policy, disk_loader: SlotLoader, host_slot_table: Int64Array
    ) -> None:
        self._is_duplicated = np.zeros(len(host_slot_table), np.bool_)
        self.host_cache = SlotCache(
            host_arena,
            policy,
            disk_loader,
            host_slot_table,
            release_reference=self.release_oldest,
            is_duplicated=self._is_duplicated,
        )
        self.demotion_threshold = 1
        self.is_prefill = False  # Set by the GPU tier. Uploads for prefill do not mark cached experts as duplicated.
        self._gpu_arena = gpu_arena
        self._access_stats = policy.ledger
        self._uses_at_upload = np.zeros_like(self._access_stats.uses)
        self._active_uploads: dict[_StagedUpload, None] = {}  # Those that reference a host slot, oldest first.
        self._waiting_for_disk: deque[_StagedUpload] = deque()
        # Since the last adjustment of `demotion_threshold`:
        self._demoted_count = 0
        self._dropped_count = 0
        self._initial_host_hits = 0

    def start_load(self, expert_index: int, slot: int, priority: IoPriority) -> "_StagedUpload":
        """Start filling the GPU's `slot` with this expert."""
        host_cache = self.host_cache
        is_host_hit = bool(host_cache.slot_table[expert_index])
        if is_host_hit:
            host_cache.counters.hits += 1
        else:
            host_cache.counters.misses += 1
            host_cache.start_load(expert_index, host_cache.allocate_slot_or_reclaim(expert_index), priority)
        if not (is_host_hit and self.is_prefill):
            self._is_duplicated[expert_index] = True
        uses = self._access_stats.uses.item(expert_index)
        if priority is IoPriority.DEMAND and not self.is_prefill:
            uses -= 1  # The access that missed is already recorded, and counts as a use on the GPU.
        self._uses_at_upload[expert_index] = uses

        upload = _StagedUpload(host_cache, self._gpu_arena, expert_index, slot, self._active_uploads)
        if priority is IoPriority.DEMAND:
            upload.prioritize()
        if not upload.try_start_copy():
            self._waiting_for_disk.append(upload)
        return upload

    def poll(self) -> None:
        """Start waiting disk reads, and in FIFO order the copies whose reads have finished."""
        self.host_cache.loader.poll()
        waiting = self._waiting_for_disk
        while waiting and (waiting[0].is_suspended or waiting[0].try_start_copy()):
            waiting.popleft()

    def mark_duplicated(self, expert_indices: Int64Array, is_duplicated: BoolArray) -> None:
        """Record which of these experts are on the GPU."""
        self._is_duplicated[expert_indices] = is_duplicated

    def release_oldest(self) -> bool:
        """Wait for the oldest upload, which releases its host slot. Return False if no upload is active."""
        oldest = next(iter(self._active_uploads), None)
        if oldest is None:
            return False
        with contextlib.suppress(OverspillError):  # The upload raises it again when the GPU's cache waits for it.
            oldest.wait()
        return True

    def demote_victim(self, gpu_cache: SlotCache, expert_index: int) -> None:
        """Keep an expert that `gpu_cache` is evicting in host memory, if it has been used often enough.

        The download is asynchronous. The GPU arena orders any later write to the victim's slot after it.
        """
        host_cache = self.host_cache
        gpu_use_count = self._access_stats.uses[expert_index] - self._uses_at_upload[expert_index]
        if gpu_use_count < self.demotion_threshold:
            self._dropped_count += 1
        else:
            self._demoted_count += 1
            if not host_cache.slot_table[expert_index]:
                self._start_download(expert_index, gpu_cache.slot_table.item(expert_index))
            self._is_duplicated[expert_index] = False
        if self._demoted_count + self._dropped_count == _ADJUSTMENT_INTERVAL_EVICTIONS:
            self._adjust_demotion_threshold(gpu_cache)

    def _start_download(self, expert_index: int, gpu_slot: int) -> None:
        host_cache = self.host_cache
        slot_bytes = self._access_stats.size_bytes.item(expert_index)
        host_slot = host_cache.allocate_slot(expert_index, host_cache.iterate_victims(slot_bytes))
        if host_slot:
            host_cache.pending_loads[expert_index] = _Download(self._gpu_arena.copy(host_slot, gpu_slot, slot_bytes))
            host_cache.assign_slot(expert_index, host_slot)

    def _adjust_demotion_threshold(self, gpu_cache: SlotCache) -> None:
        """Demote more if demoted experts get hits. Demote less if they get few, and host memory churns faster."""
        host_cache = self.host_cache
        hit_count = host_cache.counters.hits - self._initial_host_hits
        if hit_count >= self._demoted_count / 2:
            self.demotion_threshold = max(self.demotion_threshold - 1, 1)
        elif (
            hit_count < self._demoted_count / 4
            and host_cache.counters.evictions
            and host_cache.mean_residence_steps < gpu_cache.mean_residence_steps
        ):
            self.demotion_threshold = min(self.demotion_threshold + 1, _MAX_DEMOTION_THRESHOLD)
        self._demoted_count = 0
        self._dropped_count = 0
        self._initial_host_hits = host_cache.counters.hits


class _Download:
    """A device-to-host copy as a `PendingLoad`. It is already queued, so it cannot be reordered or stopped."""

    def __init__(self, copy_event: Event) -> None:
        self._copy_event = copy_event

    def is_done(self) -> bool:
        return self._copy_event.is_done()

    def wait(self) -> None:
        self._copy_event.wait()

    def cancel(self) -> None:
        self._copy_event.wait()

    def prioritize(self) -> None:
        pass

    def suspend(self) -> None:
        pass


class _StagedUpload:
    """A `PendingLoad` of a GPU slot: the host slot's load, if that is still pending, then a host-to-device copy.

    It is in `active_uploads`, and holds a reference to the host slot, until `wait` or `cancel`.
    """

    def __init__(
        self,
        host_cache: SlotCache,
        gpu_arena: Arena,
        expert_index: int,
        gpu_slot: int,
        active_uploads: "dict[_StagedUpload, None]",
    ) -> None:
        self.is_suspended = False  # If so, its disk read may never finish, and only `wait` starts its copy.
        self._host_cache = host_cache
        self._gpu_arena = gpu_arena
        self._expert_index = expert_index
        self._gpu_slot = gpu_slot
        self._active_uploads = active_uploads
        self._copy_event: Event | None = None
        self._error: OverspillError | None = None
        host_cache.ref_counts[expert_index] += 1
        active_uploads[self] = None

    def try_start_copy(self) -> bool:
        """Start the copy if the host slot is filled. Return False if the caller should try again later.

        The outcome depends on timing, so this never marks the host slot as ready.
        """
        if self._copy_event or self not in self._active_uploads:
            return True
        host_cache = self._host_cache
        expert_index = self._expert_index
        host_slot = host_cache.slot_table.item(expert_index)
        if host_load := host_cache.pending_loads.get(expert_index):
            if not host_load.is_done():
                return False
            try:
                host_load.wait()
            except OverspillError:  # Queue a retry at low priority. `wait` completes it, or reports its error.
                retry = host_cache.loader.start_load(expert_index, host_slot, IoPriority.PREFETCH)
                host_cache.pending_loads[expert_index] = retry
                return True
        if host_slot:
            self._copy_event = self._start_copy()
        return True

    def is_done(self) -> bool:
        if self not in self._active_uploads:
            return True
        return self._copy_event is not None and self._copy_event.is_done()

    def prioritize(self) -> None:
        if host_load := self._host_cache.pending_loads.get(self._expert_index):
            host_load.prioritize()

    def suspend(self) -> None:
        if host_load := self._host_cache.pending_loads.get(self._expert_index):
            host_load.suspend()
            self.is_suspended = True

    def wait(self) -> None:
        if self in self._active_uploads:
            try:
                if not self._host_cache.slot_table[self._expert_index]:  # Its load failed for another waiter.
                    raise OverspillError(f"expert {self._expert_index} could not be read into host memory")
                self._host_cache.finish_load(self._expert_index)
                self._copy_event = self._copy_event or self._start_copy()
            except OverspillError as error:
                self._error = error
            finally:
                self._release_host_slot()
        if self._error:
            raise self._error

    def cancel(self) -> None:
        if self in self._active_uploads:
            self._release_host_slot()

    def _release_host_slot(self) -> None:
        """Drop the reference, and wait for the copy if it has started."""
        del self._active_uploads[self]
        self._host_cache.ref_counts[self._expert_index] -= 1
        if self._copy_event:
            self._copy_event.wait()

    def _start_copy(self) -> Event:
        host_slot = self._host_cache.slot_table.item(self._expert_index)
        slot_bytes = self._host_cache.access_stats.size_bytes.item(self._expert_index)
        return self._gpu_arena.copy(self._gpu_slot, host_slot, slot_bytes)
