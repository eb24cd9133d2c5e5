"""`overspill replay`: compares expert eviction policies on a recorded routing trace."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from overspill.cli.output import print_json
from overspill.errors import InputError
from overspill.eviction.policies import DEFAULT_POLICY, POLICIES
from overspill.expert_cache.simulator import BELADY, compare_policies
from overspill.expert_cache.trace import RoutingTrace, read_trace
from overspill.platform.atomic_file import write_atomically
from overspill.sizes import parse_size

_DEFAULT_CAPACITY = "25%"
_PLOT_CAPACITY_PERCENTAGES = (2, 5, 10, 15, 25, 35, 50, 65, 80, 100)
_PLOT_LINE_STYLES = {BELADY: "k--", DEFAULT_POLICY: "o-"}  # Matplotlib format strings.


def replay_trace(
    trace_path: Annotated[
        Path, typer.Argument(metavar="TRACE", help='JSON Lines, one line per step: {"layers": [[expert ids], ...]}.')
    ],
    capacities: Annotated[
        list[str] | None,
        typer.Option(
            "--capacity",
            help="A percentage of all experts, or a size if the trace has sizes. May be repeated. Default: 25%.",
        ),
    ] = None,
    extra_policies: Annotated[
        list[str] | None, typer.Option("--expert-policy", help="Also simulate this policy. May be repeated.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per capacity.")] = False,
    plot_path: Annotated[
        Path | None, typer.Option("--plot", help="Also plot the miss rate against the capacity, as PNG, SVG or PDF.")
    ] = None,
) -> None:
    """Simulate the eviction policies on a trace, and compare their miss rates with Belady's optimum."""
    trace = read_trace(trace_path)
    has_decode_steps = any(not access.is_prefill for access in trace.accesses)
    if not has_decode_steps:
        raise InputError(f"{trace_path} has no decode steps, and only their misses are counted")
    policy_names = list(dict.fromkeys([*POLICIES, *(extra_policies or ()), BELADY]))  # Without duplicates.
    capacities = capacities or [_DEFAULT_CAPACITY]
    capacities_bytes = [_parse_capacity(capacity, trace, trace_path) for capacity in capacities]
    if plot_path:
        _save_plot(trace, policy_names, plot_path)
    miss_rates_by_policy = compare_policies(trace, policy_names, capacities_bytes)
    for capacity_index, capacity in enumerate(capacities):
        miss_rates = {name: rates[capacity_index] for name, rates in miss_rates_by_policy.items()}
        if as_json:
            print_json({"default": DEFAULT_POLICY, "capacity": capacity, "miss_rate": miss_rates})
        else:
            _print_miss_rate_table(capacity, miss_rates)


def _parse_capacity(capacity: str, trace: RoutingTrace, trace_path: Path) -> int:
    max_expert_bytes = max(trace.size_bytes)
    has_sizes = max_expert_bytes > 1  # In a trace without sizes, each expert counts as one byte.
    if not has_sizes and not capacity.strip().endswith("%"):
        raise InputError(f"{trace_path} has no sizes, so the capacity must be a percentage, not {capacity!r}")
    capacity_bytes = parse_size(capacity, sum(trace.size_bytes))
    if capacity_bytes < max_expert_bytes:
        raise InputError(f"a capacity of {capacity} holds no expert: increase --capacity, for example to 25%")
    return capacity_bytes


def _print_miss_rate_table(capacity: str, miss_rates: Mapping[str, float]) -> None:
    table = Table("Policy", f"Miss rate at {capacity}", "Gap from LRU to Belady closed")
    lru_miss_rate = miss_rates["lru"]
    lru_gap = lru_miss_rate - miss_rates[BELADY]
    for policy_name, miss_rate in sorted(miss_rates.items(), key=lambda item: item[1]):
        label = f"{policy_name} (default)" if policy_name == DEFAULT_POLICY else policy_name
        closed_gap = f"{(lru_miss_rate - miss_rate) / lru_gap:.0%}" if lru_gap else ""
        table.add_row(label, f"{miss_rate:.3f}", closed_gap)
    Console(markup=False, emoji=False).print(table)  # A policy's name may contain brackets and colons.


def _save_plot(trace: RoutingTrace, policy_names: list[str], plot_path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise InputError("--plot needs matplotlib: install Overspill with its `plot` extra") from error
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    total_bytes = sum(trace.size_bytes)
    capacities_bytes = [total_bytes * percentage // 100 for percentage in _PLOT_CAPACITY_PERCENTAGES]
    for policy_name, miss_rates in compare_policies(trace, policy_names, capacities_bytes).items():
        axes.plot(_PLOT_CAPACITY_PERCENTAGES, miss_rates, _PLOT_LINE_STYLES.get(policy_name, "-"), label=policy_name)
    axes.set(xlabel="Capacity, % of all experts", ylabel="Miss rate", xlim=(0, 100), ylim=(0, 1.02))
    axes.legend()
    output_path = plot_path if plot_path.suffix else Path(f"{plot_path}.png")
    image = io.BytesIO()
    try:
        figure.savefig(image, format=output_path.suffix.removeprefix("."))
        write_atomically(output_path.resolve(), image.getvalue())
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot write the plot {plot_path}: {error}") from error
