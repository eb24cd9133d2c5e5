"""Exports the engine's statistics and the server's own as Prometheus metrics.

No metric name or label value is taken from a request.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, override

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from overspill.distributed.stats import get_worker_metric_types
from overspill.engine.client import EngineClient
from overspill.engine.outputs import Reply
from overspill.engine.stats import LlmStats
from overspill.stats import KeyPath, MetricType, gauge, get_metric_types, to_dict

type _MetricFamily = CounterMetricFamily | GaugeMetricFamily

_NAMESPACE = "overspill"
_WORKER_LABEL = "worker"
_LATENCY_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


@dataclass(kw_only=True)
class _HealthStats:
    is_thrashing: bool = gauge("thrashing")
    is_healthy: bool = gauge("healthy")


class PrometheusMetrics:
    """The metrics of one server, in a registry of their own."""

    def __init__(self, engine: EngineClient) -> None:
        self._registry = CollectorRegistry()
        self._registry.register(_EngineStatsCollector(engine))
        common_kwargs: dict[str, Any] = {"namespace": _NAMESPACE, "registry": self._registry}
        self._responses = Counter("http_responses", "HTTP responses, by status code", ["status"], **common_kwargs)
        self._replies = Counter("replies", "Finished replies, by finish reason", ["finish_reason"], **common_kwargs)
        self._prompt_tokens = Counter("prompt_tokens", "Prompt tokens of finished replies", **common_kwargs)
        self._time_to_first_token = Histogram(
            "first_token_seconds",
            "Time to the first token, including the time in the queue",
            buckets=_LATENCY_BUCKETS_S,
            **common_kwargs,
        )
        self._time_per_output_token = Histogram(
            "token_seconds",
            "Each reply's mean time per token after the first",
            buckets=_LATENCY_BUCKETS_S,
            **common_kwargs,
        )

    def record_response(self, status_code: int) -> None:
        self._responses.labels(status_code).inc()

    def record_reply(self, reply: Reply) -> None:
        self._replies.labels(reply.finish_reason).inc()
        self._prompt_tokens.inc(reply.prompt_tokens)
        self._time_to_first_token.observe(reply.ttft_s)
        if reply.decode_tok_s:
            self._time_per_output_token.observe(1 / reply.decode_tok_s)

    def render_text(self) -> bytes:
        return generate_latest(self._registry)


class _EngineStatsCollector(Collector):
    """Converts `EngineClient.stats()` to metrics at each scrape.

    A metric is named after its key path: `kv.held_bytes` becomes `overspill_kv_held_bytes`, and for a Ray worker
    `overspill_worker_kv_held_bytes{worker="decode-0"}`. The stats dataclasses declare each metric's type.
    """

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._metric_types = get_metric_types(LlmStats) | get_metric_types(_HealthStats) | get_worker_metric_types()

    @override
    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        stats_by_worker = stats.pop("workers", {})
        health = _HealthStats(is_thrashing=bool(stats["advice"]), is_healthy=not self._engine.failure)
        families: dict[KeyPath, _MetricFamily] = {}
        self._add_samples(families, stats | to_dict(health), labels={})
        for worker_name, worker_stats in stats_by_worker.items():
            self._add_samples(families, worker_stats, labels={_WORKER_LABEL: worker_name})
        return iter(families.values())

    def _add_samples(
        self, families: dict[KeyPath, _MetricFamily], stats: Mapping[str, Any], labels: Mapping[str, str]
    ) -> None:
        """Add one sample for each number in `stats` that is declared as a metric."""
        for key_path, value in _iterate_numbers(stats):
            metric_type = self._metric_types.get(key_path)
            if metric_type is None:
                continue
            name_path = (*labels, *key_path)  # A label's name is also a prefix of the metric's name.
            if name_path not in families:
                families[name_path] = _create_family(name_path, metric_type, list(labels))
            families[name_path].add_metric(list(labels.values()), value)


def _create_family(name_path: KeyPath, metric_type: MetricType, label_names: list[str]) -> _MetricFamily:
    name = "_".join((_NAMESPACE, *name_path))
    if name.endswith("_s"):  # Prometheus spells units out.
        name = name.removesuffix("_s") + "_seconds"
    family_class = GaugeMetricFamily if metric_type is MetricType.GAUGE else CounterMetricFamily
    return family_class(name, f"{'.'.join(name_path)} of LLM.stats()", labels=label_names)


def _iterate_numbers(stats: Mapping[str, Any], parent_path: KeyPath = ()) -> Iterator[tuple[KeyPath, float]]:
    for key, value in stats.items():
        key_path = (*parent_path, key)
        if isinstance(value, Mapping):
            yield from _iterate_numbers(value, key_path)
        elif isinstance(value, int | float):
            yield key_path, float(value)
