"""Times Overspill and llama.cpp with the same file, prompt, threads and memory cap. Prints Markdown."""

import re
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import peer
import roofline
from cgroups import count_disk_reads
from prompts import QUESTIONS, format_chat, truncate_to_tokens
from runner import Case, CaseRunner, create_parser, print_header, print_row, run_overspill

from overspill.platform import count_usable_cores

CASES = [
    *(Case("decode", "wide-Q4_K_M", cap_fraction) for cap_fraction in (0.75, 0.5, 0.33)),
    Case("decode", "wide-Q4_K_M", 0.75, read_mb_s=500),
    Case("decode", "wide-Q4_K_M"),
    *(Case("decode", f"granite-{quantisation}") for quantisation in ("Q4_K_M", "Q8_0", "BF16")),
    Case("decode", "granite-Q4_K_M", prompt_tokens=4096),
    *(Case("prefill", "wide-Q4_K_M", cap_fraction, prompt_tokens=2000) for cap_fraction in (0.5, None)),
    Case("decode", peer.SYNTHETIC_MODEL, cap_mib=8192),
]
PREFETCH_CASES = [
    Case("decode", "wide-Q4_K_M", 0.75),
    Case("decode", "wide-Q4_K_M", 0.5),
    Case("decode", "wide-Q4_K_M", 0.5, read_mb_s=500),
]


def compare_with_peer(runner: CaseRunner, prompts: Sequence[str]) -> None:
    """Choose llama.cpp's best flags on the first prompt, then alternate the engines on each prompt."""
    case = runner.case
    peer.build_program(runner.model_path.parent, "llama-completion")  # The build's reads must not be counted below.
    trials = {flags: count_disk_reads(runner.run_peer, prompts[0], flags) for flags in runner.list_peer_flags()}
    peer_flags = max(trials, key=trials.__getitem__)
    peer_runs = [trials[peer_flags]]
    our_runs = [count_disk_reads(runner.run_overspill, prompts[0])]
    for prompt in prompts[1:]:
        peer_runs.append(count_disk_reads(runner.run_peer, prompt, peer_flags))
        our_runs.append(count_disk_reads(runner.run_overspill, prompt))
    peer_speeds = [speed for speed, _ in peer_runs]
    our_speeds = [output[f"{case.phase}_tok_s"] for output, _ in our_runs]
    print(case, trials, "llama.cpp", peer_speeds, "Overspill", our_speeds, file=sys.stderr)

    is_prefill = case.phase == "prefill"
    bound = roofline.compute_bound(
        runner.model_path, runner.thread_count, context_length=case.prompt_tokens, is_prefill=is_prefill
    )
    disk_cell = ""
    if runner.cap_mib:
        median_index = our_speeds.index(sorted(our_speeds)[len(our_speeds) // 2])
        our_output, our_bytes = our_runs[median_index]
        _, peer_bytes = peer_runs[median_index]
        if not is_prefill:  # Exclude what is read before the first token.
            peer_bytes -= count_disk_reads(runner.run_peer, prompts[median_index], peer_flags, max_tokens=1)[1]
            our_bytes -= count_disk_reads(runner.run_overspill, prompts[median_index], max_tokens=1)[1]
        token_count = our_output["prompt_tokens"] if is_prefill else runner.max_tokens - 1
        bound = min(bound, runner.measure_disk_bytes_s() * token_count / our_bytes)
        disk_cell = f"{peer_bytes / token_count / 1e6:,.1f} / {our_bytes / token_count / 1e6:,.1f}"

    peer_speed = median(peer_speeds)
    our_speed = median(our_speeds)
    print_row(
        case,
        f"{peer_speed:.2f}",
        f"{our_speed:.1f}",
        f"**{our_speed / peer_speed:.2f}x**" if peer_speed else "llama.cpp failed",
        f"{bound:.1f} ({our_speed / bound:.0%})",
        f"{roofline.compute_token_cost(runner.model_path).weight_bytes / 1e6:.0f}",
        disk_cell,
        f"`{peer_flags}`",
    )


def measure_prefetch(runner: CaseRunner, prompts: Sequence[str]) -> None:
    """Time decode without and with prefetch, and print `plan`'s estimate."""
    baseline_runs = []
    prefetch_runs = []
    for prompt in prompts:
        baseline_runs.append(runner.run_overspill(prompt, "--no-prefetch"))
        prefetch_runs.append(runner.run_overspill(prompt))
    baseline_speed = median(run["decode_tok_s"] for run in baseline_runs)
    prefetch_speed = median(run["decode_tok_s"] for run in prefetch_runs)

    expert_stats = [run["experts"] for run in baseline_runs]
    misses_per_token = median(stats["decode"]["misses"] / stats["decode"]["steps"] for stats in expert_stats)
    bytes_per_miss = expert_stats[0]["bytes_loaded"] / expert_stats[0]["misses"]
    disk_bytes_s, estimated_speed = runner.run_plan()
    print_row(
        f"{runner.case.cap_fraction:.0%}",
        f"{disk_bytes_s / 1e9:.2f}",
        f"{misses_per_token * bytes_per_miss / 1e6:.0f}",
        f"{baseline_speed:.2f}",
        f"{prefetch_speed:.2f} ({prefetch_speed / baseline_speed - 1:+.0%})",
        f"{estimated_speed:.2f}",
    )


def measure_startup(directory: Path) -> None:
    """Time the whole command for one token, under a cap that also covers the first start's compiler."""
    model_path = peer.build_model(directory, "granite-Q4_K_M")
    durations_s = []
    with tempfile.TemporaryDirectory() as cache_directory:
        for _ in range(4):
            start_s = time.perf_counter()
            run_overspill(
                model_path, 1024, format_chat(QUESTIONS[0]), "--max-tokens", 1, "--cache-dir", cache_directory
            )
            durations_s.append(time.perf_counter() - start_s)
    first_s, *later_s = durations_s
    print(f"\nFirst token of granite-Q4_K_M: {first_s:.1f} s on the first start, {median(later_s):.1f} s later.")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    parser.add_argument("--tokens", type=int, default=64, help="tokens to decode in each run")
    parser.add_argument("--text", type=Path, help="the source of long prompts. Default: Python's manual")
    arguments = parser.parse_args()
    text = arguments.text.read_text("utf-8") if arguments.text else peer.PYTHON_MANUAL
    questions = list(map(format_chat, QUESTIONS))

    def create_runner(case: Case) -> CaseRunner:
        return CaseRunner(case, arguments.directory, arguments.threads, arguments.tokens)

    if cases := [case for case in CASES if re.search(arguments.only, str(case))]:
        bytes_s, products_s = roofline.measure_peak_rates(arguments.threads)
        print(f"Memory: {bytes_s / 1e9:.0f} GB/s. Cores: {products_s / 1e9:.0f} G byte products/s.\n")
        titles = (
            "llama.cpp",
            "Ours",
            "Ratio",
            "Bound",
            "Weights, MB",
            "From disk, MB: llama.cpp / ours",
            "llama.cpp's flags",
        )
        print_header("Tokens/s", "Model", "Cap", *titles, text_column_count=3)
        for case in cases:
            prompts = questions
            if case.prompt_tokens:
                prompts = [truncate_to_tokens(text[index * 30_000 :], case.prompt_tokens) for index in range(3)]
            compare_with_peer(create_runner(case), prompts)
    if re.search(arguments.only, "prefetch"):
        print()
        print_header("Cap", "Disk, GB/s", "Missed MB per token", "No prefetch", "Prefetch", "`plan`")
        for case in PREFETCH_CASES:
            measure_prefetch(create_runner(case), questions)
    if re.search(arguments.only, "start"):
        measure_startup(arguments.directory)


if __name__ == "__main__":
    main()
