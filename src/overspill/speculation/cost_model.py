"""Estimates a decode step's duration from calibrated constants and from counts, so that it never reads a clock."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from overspill.backends.batch_metadata import MAX_SMALL_STEP_TOKENS
from overspill.expert_cache.stats import TierMisses
from overspill.kv_cache.read_sizes import KvReadSizes
from overspill.speculation.drafter import DraftWork

# In a step with drafts, for all its sequences. A longer step would not be one graph on a GPU.
MAX_STEP_TOKENS = MAX_SMALL_STEP_TOKENS
_UNHIDDEN_FRACTION = 0.4  # Of compute time or I/O time, whichever is shorter: the part that does not overlap.
# Neighbouring tokens share experts, so n of them miss like n to this power independent ones.
_MISS_GROWTH_EXPONENT = 0.9
_MOVING_AVERAGE_WEIGHT = 1 / 16
_DRAFT_HOST_S = 0.3e-3  # The host's time for one call of a drafter that runs a model.


class StepCalibration(NamedTuple):
    """The measured speed of one model on one machine."""

    token_counts: Sequence[int]  # Ascending, from 1.
    durations_s: Sequence[float]  # Of steps of those sizes, at a short context and with every expert resident.
    attention_s_per_byte: float  # For one query.
    disk_s_per_byte: float
    link_s_per_byte: float  # From RAM to a GPU. It is 0 on the CPU.


class ModelWork(NamedTuple):
    """What one token makes the model read and write."""

    weight_bytes: int  # Including its routed experts.
    layer_count: int
    expert_bytes: int  # Of one average expert.
    state_bytes: int  # The recurrent states, of which each draft token needs a copy.


class _MissEstimator:
    """The misses that one tier serves. Each expert that it holds is assumed to be equally likely to be routed to."""

    def __init__(self) -> None:
        self._expert_count = 0
        self._hazard_rate = 0.0  # A moving average. One token avoids a given expert with probability exp(-rate).
        self._observation_weight = 0.0

    def record_step(self, token_count: int, misses: TierMisses) -> None:
        self._expert_count = misses.expert_count
        missed_fraction = misses.miss_count / (max(misses.expert_count, misses.miss_count) + 1)
        hazard_rate = -math.log1p(-missed_fraction) / token_count**_MISS_GROWTH_EXPONENT
        self._observation_weight += _MOVING_AVERAGE_WEIGHT * (1 - self._observation_weight)
        self._hazard_rate += _MOVING_AVERAGE_WEIGHT / self._observation_weight * (hazard_rate - self._hazard_rate)

    def estimate_misses(self, token_count: int) -> float:
        return -self._expert_count * math.expm1(-self._hazard_rate * token_count**_MISS_GROWTH_EXPONENT)


class StepCostModel:
    def __init__(self, calibration: StepCalibration, work: ModelWork) -> None:
        self._calibration = calibration
        self._work = work
        self._compute_s = _interpolate_durations(calibration)  # By token count.
        self._state_copy_s = 2 * work.state_bytes / work.weight_bytes * self._compute_s[1]
        self._link_misses = _MissEstimator()
        self._disk_misses = _MissEstimator()

    def record_misses(self, token_count: int, ram_misses: TierMisses, disk_misses: TierMisses) -> None:
        """Report the experts that a decode step copied from RAM to a GPU, and those that it read from disk."""
        self._link_misses.record_step(token_count, ram_misses)
        self._disk_misses.record_step(token_count, disk_misses)

    def estimate_durations(self, kv_reads: Sequence[KvReadSizes], max_draft_count: int) -> list[float]:
        """Return the seconds of a step for each number of drafts from 0. `kv_reads` has an item for each sequence."""
        calibration = self._calibration
        sequence_count = len(kv_reads)
        attended_bytes, selected_bytes, streamed_bytes = map(sum, zip(*kv_reads, strict=True))
        query_s = attended_bytes * calibration.attention_s_per_byte + selected_bytes * calibration.disk_s_per_byte
        query_s /= sequence_count
        streaming_s = streamed_bytes * (calibration.link_s_per_byte or calibration.disk_s_per_byte)
        expert_bytes = self._work.expert_bytes
        durations_s = []
        for draft_count in range(max_draft_count + 1):
            token_count = sequence_count + draft_count
            link_s = self._link_misses.estimate_misses(token_count) * expert_bytes * calibration.link_s_per_byte
            disk_s = self._disk_misses.estimate_misses(token_count) * expert_bytes * calibration.disk_s_per_byte
            compute_s = self._compute_s[token_count] + token_count * query_s + draft_count * self._state_copy_s
            durations_s.append(estimate_overlapped_s(compute_s + link_s, disk_s + streaming_s))
        return durations_s

    def estimate_draft_s(self, work: DraftWork) -> float:
        """Return the seconds of one `Drafter.draft_tokens`. Either weights or launches may dominate a step."""
        if not work.layer_count:
            return 0.0
        fraction = max(work.weight_bytes / self._work.weight_bytes, work.layer_count / self._work.layer_count)
        return fraction * self._compute_s[1] + _DRAFT_HOST_S


def estimate_overlapped_s(compute_s: float, io_s: float) -> float:
    return max(compute_s, io_s) + _UNHIDDEN_FRACTION * min(compute_s, io_s)


def _interpolate_durations(calibration: StepCalibration) -> list[float]:
    """Return a duration for each token count. Beyond the measured counts, each token costs their average."""
    token_counts = calibration.token_counts
    durations_s = np.maximum.accumulate(calibration.durations_s)
    slope = (durations_s[-1] - durations_s[0]) / (token_counts[-1] - 1) if len(durations_s) > 1 else durations_s[0]
    all_counts = np.arange(MAX_STEP_TOKENS + 1)
    extra_s = slope * (all_counts - token_counts[-1]).clip(0)
    return list(map(float, np.interp(all_counts, token_counts, durations_s) + extra_s))
