"""Stats classes convert to public dictionaries and declare their metric types."""

from dataclasses import dataclass

from overspill.stats import MetricType, counter, gauge, get_metric_types, to_dict


@dataclass(kw_only=True)
class TierStats:
    hit_count: int = counter("hits")
    held_bytes: int = gauge()


@dataclass(kw_only=True)
class TwoTierStats(TierStats):
    advice: str | None = None
    lower: TierStats | None = None


def test_to_dict_uses_public_keys_and_nests_stats_classes():
    stats = TwoTierStats(hit_count=1, advice="text", lower=TierStats(held_bytes=2))
    assert to_dict(stats) == {"hits": 1, "held_bytes": 0, "advice": "text", "lower": {"hits": 0, "held_bytes": 2}}


def test_to_dict_omits_a_missing_nested_class_but_keeps_other_none_values():
    assert to_dict(TwoTierStats()) == {"hits": 0, "held_bytes": 0, "advice": None}


def test_metric_types_cover_inherited_and_nested_fields():
    assert get_metric_types(TwoTierStats) == {
        ("hits",): MetricType.COUNTER,
        ("held_bytes",): MetricType.GAUGE,
        ("lower", "hits"): MetricType.COUNTER,
        ("lower", "held_bytes"): MetricType.GAUGE,
    }
