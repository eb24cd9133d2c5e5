"""Measures decode and prefill on a GPU through the public API, beside a CUDA build of llama.cpp. It needs no network.

python benchmarks/gpu.py MODEL.gguf [--llama-cpp BIN_DIRECTORY] [--only PATTERN]

Each case runs in its own process and prints one line of JSON.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import peer

from overspill import LLM
from overspill.builder.model_loader import plan_model
from overspill.platform import count_usable_cores
from overspill.sizes import MIB

PREFILL_TOKENS = 2048
DECODE_TOKENS = 512
CONTEXT_TOKENS = PREFILL_TOKENS + 128
RUN_COUNT = 3
DECODE_PROMPT = "Why"
CPU_THREAD_COUNTS = (4, 16)
MEMORY_POLL_INTERVAL_S = 1
GPU_OPTIONS = {"device": "cuda", "context": CONTEXT_TOKENS, "max_running": 8, "speculative": "off"}
Result = dict[str, Any]


def get_gpu_used_bytes() -> int:
    """Return the GPU's memory in use, the driver's own included. No other process may be using the GPU."""
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(command, text=True).split()[0]) * MIB


def measure_link() -> Result:
    """Measure one large copy from pinned RAM, which bounds the rate at which experts can reach the GPU."""
    from overspill.backends.cuda.allocators import GpuArena, PinnedArena
    from overspill.backends.cuda.backend import open_device

    size_bytes = 1024 * MIB
    device = open_device()
    gpu_arena = GpuArena(size_bytes, device)
    host_arena = PinnedArena(size_bytes, device, print)
    target = gpu_arena.allocate(size_bytes)
    source = host_arena.allocate(size_bytes)
    durations_s = []
    for _ in range(5):
        start_s = time.perf_counter()
        gpu_arena.copy(target.address, *source).wait()
        durations_s.append(time.perf_counter() - start_s)
    return {"gpu": device.name, "link_gb_s": size_bytes / min(durations_s) / 1e9}


def measure_decode(llm: LLM, token_count: int) -> Result:
    """Return the median speed, and the mean traffic, of `RUN_COUNT` replies after one that fills the caches."""
    generate = partial(llm.generate, DECODE_PROMPT, max_tokens=token_count, temperature=0, ignore_eos=True, cache=False)
    generate()
    before = llm.stats()
    speed = statistics.median(generate().decode_tok_s for _ in range(RUN_COUNT))
    after = llm.stats()
    hit_count = after["experts"]["decode"]["hits"] - before["experts"]["decode"]["hits"]
    miss_count = after["experts"]["decode"]["misses"] - before["experts"]["decode"]["misses"]
    disk_bytes = after["experts"]["bytes_read"] - before["experts"]["bytes_read"]
    result = {
        "decode_tok_s": speed,
        "hit_rate": hit_count / (hit_count + miss_count),
        "disk_mib_per_token": disk_bytes / (RUN_COUNT * token_count * MIB),
    }
    if "gpu" in after:
        uploaded_bytes = after["gpu"]["bytes_up"] - before["gpu"]["bytes_up"]
        result["upload_mib_per_token"] = uploaded_bytes / (RUN_COUNT * token_count * MIB)
        result["decode_upload_gb_s"] = uploaded_bytes / (RUN_COUNT * token_count) * speed / 1e9
    return result


def measure_prefill(llm: LLM, vocab_size: int) -> Result:
    """The prompt is random token ids, as in llama-bench."""
    prompt = random.Random(0).choices(range(vocab_size), k=PREFILL_TOKENS)
    generate = partial(llm.generate, prompt, max_tokens=1, cache=False)
    generate()
    bytes_up_before = llm.stats()["gpu"]["bytes_up"]
    speed = statistics.median(generate().prefill_tok_s for _ in range(RUN_COUNT))
    uploaded_bytes = llm.stats()["gpu"]["bytes_up"] - bytes_up_before
    return {"prefill_tok_s": speed, "prefill_upload_gb_s": uploaded_bytes / (RUN_COUNT * PREFILL_TOKENS) * speed / 1e9}


def measure_gpu(model_path: Path, vocab_size: int, decode_tokens: int, **options: Any) -> Result:
    with LLM(model_path, **GPU_OPTIONS, **options) as llm:
        result = measure_prefill(llm, vocab_size) | measure_decode(llm, decode_tokens)
        stats = llm.stats()
        return result | {
            "gpu_used_mib": get_gpu_used_bytes() / MIB,
            "gpu_held_mib": stats["gpu"]["held_bytes"] / MIB,
            "gpu_budget_mib": stats["gpu"]["budget_bytes"] / MIB,
            "gpu_expert_mib": stats["experts"]["held_bytes"] / MIB,
            "peak_rss_mib": stats["peak_rss_bytes"] / MIB,
            "budget_mib": stats["budget_bytes"] / MIB,
        }


def measure_cpu(model_path: Path, thread_count: int) -> Result:
    with LLM(model_path, device="cpu", threads=thread_count, context=CONTEXT_TOKENS, speculative="off") as llm:
        return measure_decode(llm, DECODE_TOKENS // 8)


def run_peer(command: list[str | Path], environment: dict[str, str]) -> tuple[str, Result]:
    """Return the program's output, and its peak use of the GPU's memory."""
    peak_bytes = 0
    with tempfile.TemporaryFile("w+", errors="replace") as log_file:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file, env=os.environ | environment
        )
        while process.poll() is None:
            peak_bytes = max(peak_bytes, get_gpu_used_bytes())
            time.sleep(MEMORY_POLL_INTERVAL_S)
        log_file.seek(0)
        log = log_file.read()
    if process.returncode:
        raise RuntimeError(f"{command[0]} exited with status {process.returncode}: {log[-1000:]}")
    return log, {"gpu_used_mib": peak_bytes / MIB}


def measure_peer_completion(bin_directory: Path, model_path: Path, flags: str, token_count: int) -> Result:
    """Decode one greedy reply. Unlike ours, llama-completion's speed excludes the time for sampling."""
    flags += f" -c {CONTEXT_TOKENS} -n {token_count} -p {DECODE_PROMPT} --temp 0 --ignore-eos -no-cnv -fit off --perf"
    log, memory = run_peer([bin_directory / "llama-completion", "-m", model_path, *flags.split()], {})
    return {"decode_tok_s": peer.parse_speed(log, "decode")} | memory


def measure_peer_bench(
    bin_directory: Path, model_path: Path, flags: str, decode_tokens: int, **environment: str
) -> Result:
    """llama-bench decodes random tokens and samples nothing, so it suits only setups without an expert cache."""
    flags += f" -p {PREFILL_TOKENS} -n {decode_tokens} -r {RUN_COUNT} -o jsonl"
    log, memory = run_peer([bin_directory / "llama-bench", "-m", model_path, *flags.split()], environment)
    prefill, decode = (statistics.median(json.loads(row)) for row in re.findall(r'"samples_ts": (\[.*?\])', log))
    return {"prefill_tok_s": prefill, "decode_tok_s": decode} | memory


def read_dimensions(model_path: Path) -> tuple[int, int]:
    """Return the layer count and the vocabulary size."""
    from overspill.models.registry import build_model, check_config
    from overspill.packed_store import open_model

    model = build_model(open_model(model_path, None, check_config, print)[0])
    return len(model.kv_cache_specs), model.vocab_size


def compute_quarter_budget(plan: Result) -> int:
    """Return the `gpu_memory` that holds a quarter of the experts."""
    kv_bytes = plan["kv_bytes_per_token"] * CONTEXT_TOKENS
    return plan["gpu"]["reserve_bytes"] + plan["weight_bytes"] + kv_bytes + plan["expert_bytes"] // 4


def build_cases(model_path: Path, bin_directory: Path | None) -> dict[str, Callable[[], Result]]:
    plan = run_in_process(partial(plan_model, model_path, **GPU_OPTIONS))
    layer_count, vocab_size = read_dimensions(model_path)
    quarter_bytes = plan["expert_bytes"] // 4
    gpu_memory = compute_quarter_budget(plan)
    on_gpu = partial(measure_gpu, model_path, vocab_size)
    cases: dict[str, Callable[[], Result]] = {
        "link": measure_link,
        "overspill resident": partial(on_gpu, DECODE_TOKENS),
        "overspill quarter": partial(on_gpu, DECODE_TOKENS, gpu_memory=gpu_memory),
        # A model that replays a trace makes router look-ahead exact, so prefetch would overstate this case.
        "overspill disk": partial(
            on_gpu,
            DECODE_TOKENS // 4,
            gpu_memory=gpu_memory,
            memory=plan["reserve_bytes"] + quarter_bytes,
            prefetch=False,
        ),
    }
    for thread_count in CPU_THREAD_COUNTS:
        cases[f"overspill cpu {thread_count}"] = partial(measure_cpu, model_path, thread_count)
    if bin_directory:
        cases |= build_peer_cases(model_path, bin_directory, layer_count, quarter_bytes)
    return cases


def build_peer_cases(
    model_path: Path, bin_directory: Path, layer_count: int, quarter_bytes: int
) -> dict[str, Callable[[], Result]]:
    completion = partial(measure_peer_completion, bin_directory, model_path)
    bench = partial(measure_peer_bench, bin_directory, model_path)
    gpu_flags = f"-ngl 99 -fa on -ub {PREFILL_TOKENS} -b {PREFILL_TOKENS}"
    # Its cache is in the graph only with pinned experts (`-lm none`), and its CPU share needs two idle cores.
    cache_flags = f"{gpu_flags} -lm none -cmoe --moe-cache-mib {quarter_bytes // MIB}"
    share_flags = f"{cache_flags} -t {max(count_usable_cores() - 2, 1)} --moe-cache-cpu-share 0.4"
    static_flags = f"{gpu_flags} -lm none -ncmoe {layer_count - layer_count // 4}"
    cases: dict[str, Callable[[], Result]] = {
        "llama.cpp resident": partial(bench, gpu_flags, DECODE_TOKENS),
        "llama.cpp resident with concurrent streams": partial(bench, gpu_flags, DECODE_TOKENS, GGML_CUDA_GRAPH_OPT="1"),
        "llama.cpp quarter cache": partial(completion, cache_flags, 2 * DECODE_TOKENS),
        "llama.cpp quarter cache with CPU share": partial(completion, share_flags, 2 * DECODE_TOKENS),
        "llama.cpp quarter static": partial(bench, static_flags, DECODE_TOKENS // 8),
    }
    for thread_count in CPU_THREAD_COUNTS:
        flags = f"-dev none -ngl 0 -t {thread_count}"
        cases[f"llama.cpp cpu {thread_count}"] = partial(completion, flags, DECODE_TOKENS // 8)
    return cases


def run_in_process(function: Callable[[], Result]) -> Result:
    """A new process has its own peak memory, and leaves no context on the GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-cpp", type=Path, help="the directory with llama-completion and llama-bench")
    parser.add_argument("--only", default="", help="a regular expression for the names of the cases to run")
    arguments = parser.parse_args()
    for name, measure in build_cases(arguments.model, arguments.llama_cpp).items():
        if re.search(arguments.only, name):
            start_s = time.perf_counter()
            result = run_in_process(measure) | {"elapsed_s": time.perf_counter() - start_s}
            rounded = {key: round(value, 3) if isinstance(value, float) else value for key, value in result.items()}
            print(f"{name}: {json.dumps(rounded)}", flush=True)


if __name__ == "__main__":
    main()
