"""The statistics that a Ray worker has in addition to those of `LLM.stats()`."""

from dataclasses import dataclass

from overspill.engine.kv_connector import KvConnectorStats
from overspill.stats import KeyPath, MetricType, counter, gauge, get_metric_types

KV_TRANSFER_STATS_KEY = "handover"  # The public key under which `KvConnectorStats` and `KvReceiverStats` are merged.


@dataclass(kw_only=True)
class KvReceiverStats:
    """Only a decode worker that has prefill workers reports these."""

    transfer_s: float = counter(default=0.0)  # The time spent encrypting and fetching the pages of complete transfers.
    unhidden_s: float = counter(default=0.0)  # The transfer time that did not overlap with prefill computation.
    failed_stream_count: int = counter("failed_streams")
    # The failed streams whose prefill worker has a different model, hardware type or version.
    incompatible_stream_count: int = counter("refused_headers")


@dataclass(kw_only=True)
class WorkerLivenessStats:
    """The supervisor's view of a worker."""

    is_up: bool = gauge("up")
    restart_count: int = counter("restarts")


def get_worker_metric_types() -> dict[KeyPath, MetricType]:
    """Return the metric types of the keys that a worker adds to `LlmStats`."""
    transfer_types = get_metric_types(KvConnectorStats) | get_metric_types(KvReceiverStats)
    nested_types = {(KV_TRANSFER_STATS_KEY, *path): metric_type for path, metric_type in transfer_types.items()}
    return nested_types | get_metric_types(WorkerLivenessStats)
