"""Measures priorities, recovery from preemption, the prefix cache and batching. Prints Markdown."""

import argparse
import json
import random
import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import harmonic_mean, mean, median
from unittest import mock

import peer
from cgroups import run_cold
from prompts import QUESTIONS, format_chat
from runner import create_parser, load_llm, print_header, print_row, run_overspill

from overspill.backends.cpu.backend import CpuBackend

MODEL = "granite-Q4_K_M"
RECOVERY_MODES = ("swap", "recompute", "auto")


def get_excerpt(character_count: int, index: int = 0) -> str:
    """Return a different passage for each `index`, with about one token for every four characters."""
    return peer.PYTHON_MANUAL[index * 9000 :][:character_count]


def measure_priority(directory: Path) -> None:
    """Time a high-priority request while low-priority ones fill `max_running`, and more are queued."""
    print_header("Load", "Idle, s", "Loaded: median", "Worst", "Longest step", "Allowed")
    original_run = CpuBackend.run
    step_durations_s = []

    def run_timed(*arguments: object) -> object:
        start_s = time.perf_counter()
        logits = original_run(*arguments)
        step_durations_s.append(time.perf_counter() - start_s)
        return logits

    with (
        load_llm(peer.build_model(directory, MODEL), max_running=4) as llm,
        mock.patch.object(CpuBackend, "run", run_timed),
    ):

        def measure_ttft_s() -> float:
            return llm.chat(QUESTIONS[0], max_tokens=1, cache=False).ttft_s

        idle_s = median(measure_ttft_s() for _ in range(5))
        for load_name, character_count in (("Replies", 80), ("Prompts of 2,000 tokens", 8400)):
            prompts = [get_excerpt(character_count, index) for index in range(6)]
            streams = [llm.stream(prompt, priority=1, ignore_eos=True, cache=False) for prompt in prompts]
            ttfts_s = []
            background_steps_s = []
            time.sleep(1)
            for trial in range(7):
                step_durations_s.clear()
                time.sleep(0.3 + 0.23 * trial)
                ttfts_s.append(measure_ttft_s())
                background_steps_s += step_durations_s[:-1]
            for stream in streams:
                stream.close()
                stream.reply()
            longest_step_s = max(background_steps_s)
            values = idle_s, median(ttfts_s), max(ttfts_s), longest_step_s, 2 * idle_s + longest_step_s
            print_row(load_name, *(f"{value:.2f}" for value in values))


def time_preempted_request(directory: Path, recovery_mode: str) -> float:
    """Return the seconds for a reply to 1,000 tokens that is preempted by three prompts of 500 tokens in turn."""
    with load_llm(peer.build_model(directory, MODEL), kv_memory="56MiB", recovery=recovery_mode) as llm:
        llm.generate(get_excerpt(800, 9), max_tokens=1, cache=False)
        start_s = time.perf_counter()
        stream = llm.stream(get_excerpt(4200), max_tokens=40, ignore_eos=True, priority=1, cache=False)
        for index in range(1, 4):
            for _ in range(8):
                next(stream)
            llm.generate(get_excerpt(2100, index), max_tokens=1, cache=False)
        stream.reply()
        return time.perf_counter() - start_s


def measure_recovery(directory: Path) -> None:
    """Print the medians of three alternating rounds."""
    print_header("Disk write limit", "`swap`, s", "`recompute`", "`auto`", "`auto` against the faster")
    model_path = peer.build_model(directory, MODEL)
    command = [sys.executable, __file__, directory, "--time-preempted"]
    for write_mb_s in (None, 5):
        durations_s = {mode: [] for mode in RECOVERY_MODES}
        for mode in RECOVERY_MODES * 3:
            durations_s[mode].append(float(run_cold([*command, mode], model_path, None, write_mb_s=write_mb_s).stdout))
        print(durations_s, file=sys.stderr)
        swap_s, recompute_s, auto_s = map(median, durations_s.values())
        print_row(
            f"{write_mb_s} MB/s" if write_mb_s else "None",
            f"{swap_s:.1f}",
            f"{recompute_s:.1f}",
            f"{auto_s:.1f}",
            f"{auto_s / min(swap_s, recompute_s) - 1:+.0%}",
        )


def measure_restart(directory: Path) -> None:
    model_path = peer.build_model(directory, MODEL)
    with tempfile.TemporaryDirectory(dir=directory) as cache_directory:
        flags = (
            "--max-tokens",
            1,
            "--persist",
            "--cache-dir",
            cache_directory,
            "--key-file",
            Path(cache_directory, "key"),
        )
        first_run, *later_runs = (run_overspill(model_path, 1400, get_excerpt(18_400), *flags) for _ in range(4))
    print(
        f"First token after {first_run['prompt_tokens']} tokens: {first_run['ttft_s']:.1f} s cold, "
        f"{median(run['ttft_s'] for run in later_runs):.2f} s after a restart."
    )


def measure_batching(directory: Path) -> None:
    model_path = peer.build_model(directory, "wide-Q4_K_M")
    questions = [*QUESTIONS, *(f"Explain: {get_excerpt(70, index)}" for index in range(1, 6))]
    prompts = list(map(format_chat, questions))
    options = {"max_tokens": 48, "ignore_eos": True, "temperature": 0, "cache": False}
    with load_llm(model_path, memory=model_path.stat().st_size // 2) as llm:
        sequential_speed = harmonic_mean([llm.generate(prompt, **options).decode_tok_s for prompt in prompts])
        batched_speed = sum(reply.decode_tok_s for reply in llm.generate(prompts, **options))
    print(
        f"Decode at the 50% cap: {sequential_speed:.1f} tokens/s one at a time, {batched_speed:.1f} for eight at once."
    )


def replay_requests(directory: Path, trace_path: Path) -> None:
    """Replay every 40th conversation sequentially, with 16 tokens for each of its first 96 blocks of 512."""
    requests = [json.loads(line)["hash_ids"][:96] for line in trace_path.read_text("utf-8").splitlines()]
    conversations = list(dict.fromkeys(tuple(block_ids[:2]) for block_ids in requests))
    selected = set(conversations[::40])
    prompts = [
        [token for block_id in block_ids for token in random.Random(block_id).choices(range(100, 40_000), k=16)]
        for block_ids in requests
        if tuple(block_ids[:2]) in selected
    ]
    print_header(f"Disk tier, {len(prompts)} requests", "Tokens cached", "Mean first token, s", "MB written")
    for disk in (0, "4GiB"):
        with load_llm(peer.build_model(directory, MODEL), kv_memory="96MiB", disk=disk) as llm:
            replies = [llm.generate(prompt, max_tokens=1) for prompt in prompts]
            written_bytes = llm.stats()["kv"]["bytes_written"]
        cached_fraction = sum(reply.cached_tokens for reply in replies) / sum(map(len, prompts))
        mean_ttft_s = mean(reply.ttft_s for reply in replies)
        print_row(disk or "None", f"{cached_fraction:.0%}", f"{mean_ttft_s:.2f}", f"{written_bytes / 1e6:.0f}")


SECTIONS = {
    "urgent": measure_priority,
    "recovery": measure_recovery,
    "restart": measure_restart,
    "batch": measure_batching,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--requests", type=Path, help="a Mooncake trace to replay")
    parser.add_argument("--time-preempted", choices=RECOVERY_MODES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.time_preempted:
        print(time_preempted_request(arguments.directory, arguments.time_preempted))
        return
    for name, measure in SECTIONS.items():
        if re.search(arguments.only, name):
            measure(arguments.directory)
            print(flush=True)
    if arguments.requests and re.search(arguments.only, "replay"):
        replay_requests(arguments.directory, arguments.requests)


if __name__ == "__main__":
    main()
