"""Decides whether an evicted prefix entry is cheaper to write to disk and read back, or to recompute."""

import math
import time

from overspill.kv_cache.transfer import TransferStats

_RATE_DECAY = 0.8  # The weight that earlier prefill steps keep in the measured rate after each new one.
_PROBE_TIME_FRACTION = 0.02  # The fraction of wall time for trial writes, which detect that a slow disk has recovered.


class SwapCostModel:
    """Compares moving averages of the prefill rate and of the disk's transfer rates."""

    def __init__(self) -> None:
        self._decayed_token_count = 0.0
        self._decayed_duration_s = 0.0

    def record_prefill(self, token_count: int, duration_s: float) -> None:
        """`duration_s` includes waiting for experts, so a recompute is charged for the reads that it would cause."""
        self._decayed_token_count = _RATE_DECAY * self._decayed_token_count + token_count
        self._decayed_duration_s = _RATE_DECAY * self._decayed_duration_s + duration_s

    def compute_write_timeout_s(
        self, size_bytes: int, token_count: int, write_stats: TransferStats, read_stats: TransferStats
    ) -> float:
        """Return the timeout for writing an entry of `size_bytes` that saves recomputing `token_count` tokens.

        It is infinite if swapping is measured to be cheaper. Otherwise it is half of the recompute time if a trial
        write is due, and 0, which means that the entry is not written, if not.
        """
        recompute_s = math.inf
        if self._decayed_token_count:
            recompute_s = token_count * self._decayed_duration_s / self._decayed_token_count
        write_s_per_byte = write_stats.seconds_per_byte
        read_s_per_byte = read_stats.seconds_per_byte or write_s_per_byte
        if write_s_per_byte and size_bytes * (write_s_per_byte + read_s_per_byte) < recompute_s:
            return math.inf
        idle_s = time.perf_counter() - write_stats.last_end_time
        is_trial_due = idle_s * _PROBE_TIME_FRACTION > write_stats.last_duration_s
        return recompute_s / 2 if is_trial_due else 0.0
