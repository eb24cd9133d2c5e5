"""The Prometheus metrics. tests/test_public_interface.py pins their names and types."""

from overspill.distributed.stats import get_worker_metric_types
from overspill.stats import MetricType


def test_metrics_cover_all_stats_and_contain_no_request_text(server):
    metrics_before = server.get_metrics()
    server.client.completions.create(model="private", prompt="private", extra_body={"ignore_eos": True})
    metrics = server.get_metrics()
    stats = server.llm.stats()

    increases = {key: value - metrics_before.get(key, 0) for key, value in metrics.items()}
    assert increases["overspill_engine_generated_tokens_total",] == 16
    assert increases["overspill_replies_total", "length"] == 1
    assert metrics["overspill_experts_hits_total",] == stats["experts"]["hits"]
    metric_names = " ".join(name for name, *_ in metrics).replace("_seconds", "_s")
    for section in ("experts", "kv", "engine"):
        for key in stats[section]:
            assert f"overspill_{section}_{key}" in metric_names
    assert "private" not in str(metrics)


def test_worker_metric_names_and_types():
    transfer_counter_keys = [
        "failed_streams",
        "local_fallbacks",
        "received_bytes",
        "received_pages",
        "received_prompts",
        "received_tokens",
        "refused_headers",
        "sent_bytes",
        "transfer_s",
        "unhidden_s",
    ]
    assert get_worker_metric_types() == {
        ("up",): MetricType.GAUGE,
        ("restarts",): MetricType.COUNTER,
        ("handover", "held_bytes"): MetricType.GAUGE,
        **{("handover", key): MetricType.COUNTER for key in transfer_counter_keys},
    }
