"""Measures Qwen4-35B-A3B's published header with random weights, and so with synthetic routing. Prints Markdown."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import header_model
import numpy as np
import peer
from cgroups import wrap_in_limits
from prompts import QUESTIONS
from runner import NO_SPECULATION_FLAGS, OVERSPILL_COMMAND, create_parser, load_llm, print_header, print_row

from overspill import Reply

CAP_MIB = 8192
START_COUNT = 5
DECODE_TOKENS = 96
PREFILL_CHARS = 2200  # About 500 tokens, which is the prompt that `plan` estimates.
REDUCED_LAYER_COUNT = 4  # Three recurrent layers and one of sparse attention, as in the whole model.
SHORT_CONTEXT_TOKENS = 2000
LONG_CONTEXT_TOKENS = 32_000
TURN_COUNT = 11
TURN_TOKENS = 192


def run_command(model_path: Path, *arguments: object) -> tuple[dict, float]:
    """Return the JSON that a command prints under the cap, from an empty page cache, and the seconds until it does."""
    command = [*OVERSPILL_COMMAND, arguments[0], model_path, *arguments[1:], "--json", "--memory", f"{CAP_MIB}MiB"]
    command += NO_SPECULATION_FLAGS
    with wrap_in_limits(command, model_path.parent, CAP_MIB) as argv:
        start_s = time.perf_counter()
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=environment) as process:
            output = process.stdout.read(1)
            elapsed_s = time.perf_counter() - start_s
            output += process.stdout.read()
    if process.returncode:
        sys.exit(f"Overspill failed with status {process.returncode}")
    return json.loads(output), elapsed_s


def measure_start(model_path: Path) -> None:
    run_command(model_path, "run", "Hello", "--max-tokens", 1)  # The first start compiles the kernels.
    print_header("Prompt tokens", "Experts read, GB", "Start to first token, s", "Prefill, s", text_column_count=0)
    for question in ("Hello", QUESTIONS[0]):
        runs, durations_s = zip(
            *(run_command(model_path, "run", question, "--max-tokens", 1) for _ in range(START_COUNT)), strict=True
        )
        print_row(
            runs[0]["prompt_tokens"],
            f"{runs[0]['experts']['bytes_read'] / 1e9:.1f}",
            f"{median(durations_s):.1f} ({min(durations_s):.1f} to {max(durations_s):.1f})",
            f"{median(run['ttft_s'] for run in runs):.1f}",
        )


def get_table_s(run: dict) -> float:
    return run["tables"]["stall_s"] + run["tables"]["host_s"]


def get_miss_rate(run: dict) -> float:
    counts = run["experts"]["decode"]
    return counts["misses"] / (counts["hits"] + counts["misses"])


def measure_capped(model_path: Path, text: str) -> None:
    """The time for table rows is that of the whole run, so the decode rows charge the prompt's rows to decode too."""
    plan, _ = run_command(model_path, "plan")
    (forecast,) = (row for row in plan["budgets"] if row["budget_bytes"] == plan["budget_bytes"])
    decode_runs = []
    prefill_runs = []
    for index, question in enumerate(QUESTIONS):
        # Greedy decoding of random weights soon repeats tokens, whose rows and experts would then be cached.
        sampling = "--ignore-eos", "--temperature", 1, "--seed", index
        decode_runs.append(run_command(model_path, "run", question, "--max-tokens", DECODE_TOKENS, *sampling)[0])
        prompt = text[(index + 1) * 30_000 :][:PREFILL_CHARS]
        prefill_runs.append(run_command(model_path, "run", prompt, "--raw", "--max-tokens", 1)[0])

    def get_median(runs: list[dict], get_value) -> float:
        return median(map(get_value, runs))

    print_header("", "Measured", "`plan`")
    peak_bytes = max(run["peak_rss_bytes"] for run in decode_runs + prefill_runs)
    print_row("Peak memory, MiB", peak_bytes >> 20, plan["budget_bytes"] >> 20)
    held_bytes = get_median(decode_runs, lambda run: run["experts"]["held_bytes"])
    print_row("Experts in RAM, MiB", int(held_bytes) >> 20, forecast["expert_bytes"] >> 20)
    miss_rate = get_median(decode_runs, get_miss_rate)
    print_row("Miss rate in decode", f"{miss_rate:.2f}", f"{forecast['miss_rate']:.2f}")
    decode_tok_s = get_median(decode_runs, lambda run: run["decode_tok_s"])
    print_row("Decode, tokens/s", f"{decode_tok_s:.2f}", f"{forecast['decode_tok_s']:.2f}")
    rows = sorted(plan["budgets"], key=lambda row: row["miss_rate"])
    token_s = np.interp(miss_rate, [row["miss_rate"] for row in rows], [1 / row["decode_tok_s"] for row in rows])
    print_row("Decode, with `plan` interpolated to the measured miss rate", f"{decode_tok_s:.2f}", f"{1 / token_s:.2f}")
    prefill_tok_s = get_median(prefill_runs, lambda run: run["prefill_tok_s"])
    print_row("Prefill, tokens/s", f"{prefill_tok_s:.1f}", f"{plan['prompt_tokens'] / forecast['ttft_s']:.1f}")
    decode_share = get_median(decode_runs, lambda run: get_table_s(run) * run["decode_tok_s"] / (DECODE_TOKENS - 1))
    print_row("Table reads, share of decode", f"{decode_share:.2%}", "")
    prefill_share = get_median(prefill_runs, lambda run: get_table_s(run) / run["ttft_s"])
    print_row("Table reads, share of prefill", f"{prefill_share:.2%}", "")


def measure_long_context(model_path: Path) -> None:
    """The engines take turns, because this machine's speed drifts. After the first turn, each prompt is cached.

    The prompt is random tokens, so that no table row repeats and the indexer's selections are scattered.
    """
    token_ids = np.random.default_rng(0).integers(20_000, size=LONG_CONTEXT_TOKENS).tolist()
    cases = [(SHORT_CONTEXT_TOKENS, "auto"), (LONG_CONTEXT_TOKENS, "auto"), (LONG_CONTEXT_TOKENS, 0.75)]
    replies: list[list[Reply]] = [[] for _ in cases]  # [case, turn]
    with ExitStack() as cleanup:
        engines = [cleanup.enter_context(load_llm(model_path, memory="4GiB", kv_offload=mode)) for _, mode in cases]
        for seed in range(TURN_COUNT):
            for llm, (token_count, _), case_replies in zip(engines, cases, replies, strict=True):
                sampling = {"ignore_eos": True, "temperature": 1, "seed": seed}
                case_replies.append(llm.generate(token_ids[:token_count], max_tokens=TURN_TOKENS, **sampling))
        read_counts = [llm.stats()["kv"]["groups_read"] // (TURN_COUNT * TURN_TOKENS) for llm in engines]

    short_replies, resident_replies, offloaded_replies = replies
    print_header(
        "Context", "`--kv-offload`", "Groups read a step", "Prefill", "Decode", "Of 2,000", text_column_count=2
    )
    for (token_count, mode), case_replies, read_count in zip(cases, replies, read_counts, strict=True):
        pairs = zip(case_replies, short_replies, strict=True)
        ratios = [reply.decode_tok_s / short_reply.decode_tok_s for reply, short_reply in pairs]
        print_row(
            f"{token_count:,}",
            mode,
            read_count,
            f"{case_replies[0].prefill_tok_s:.0f}",
            f"{median(reply.decode_tok_s for reply in case_replies):.1f}",
            f"{median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%})",
        )
    is_identical = [reply.logprobs for reply in resident_replies] == [reply.logprobs for reply in offloaded_replies]
    print(f"\nOffload gives the same log-probabilities: {is_identical}")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("header", type=Path, help="the header dump of Qwen4's UD-Q4_K_XL: see header_model.py")
    parser.add_argument("text", type=Path, help="a long English text")
    arguments = parser.parse_args()
    directory = arguments.directory
    vocab_path = peer.download_source(directory) / "models" / "ggml-vocab-qwen2.gguf"

    def write_model(name: str, layer_count: int | None = None) -> Path:
        return header_model.write_model(arguments.header, vocab_path, directory / name, layer_count)

    sections = {
        "start": lambda: measure_start(write_model("qwen4")),
        "capped": lambda: measure_capped(write_model("qwen4"), arguments.text.read_text("utf-8")),
        "context": lambda: measure_long_context(write_model("qwen4-4-layers", REDUCED_LAYER_COUNT)),
    }
    for name, measure in sections.items():
        if re.search(arguments.only, name):
            print(f"\n## {name}\n")
            measure()


if __name__ == "__main__":
    main()
