"""Measures the server over HTTP: against the Python API, against llama-server, and in a soak test. Prints Markdown."""

import contextlib
import random
import re
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import peer
import psutil
import roofline
from cgroups import count_disk_reads
from http_client import GREEDY_PARAMETERS, ServerClient, start_overspill, start_server
from prompts import EIGHT_QUESTIONS, format_chat
from runner import Case, CaseRunner, create_parser, load_llm, print_header, print_row

from overspill.platform import count_usable_cores

CHAT_PATH = "/v1/chat/completions"
CONCURRENT_CASES = [
    Case("decode", "granite-Q4_K_M"),
    Case("decode", "wide-Q4_K_M"),
    Case("decode", "wide-Q4_K_M", 0.5),
]
SOAK_CAP_MIB = 900
SOAK_REQUEST_COUNT = 1000


def stream_completion(server: ServerClient, question: str, max_tokens: int) -> int:
    """Return the number of tokens generated."""
    body = {"prompt": format_chat(question), "max_tokens": max_tokens, **GREEDY_PARAMETERS}
    *_, last_chunk = server.stream_chunks("/v1/completions", body)
    return last_chunk["usage"]["completion_tokens"]


def measure_http_overhead(directory: Path) -> None:
    """Alternate one stream between Python and HTTP, with both models loaded."""
    model_path = peer.build_model(directory, "granite-Q4_K_M")
    max_tokens = 200
    python_speeds = []
    http_speeds = []
    with start_overspill(model_path, None) as server, load_llm(model_path) as llm:
        for question in EIGHT_QUESTIONS:
            start_s = time.perf_counter()
            list(llm.stream(format_chat(question), max_tokens=max_tokens, temperature=0, ignore_eos=True, cache=False))
            python_speeds.append(max_tokens / (time.perf_counter() - start_s))
            start_s = time.perf_counter()
            http_speeds.append(stream_completion(server, question, max_tokens) / (time.perf_counter() - start_s))
    change = np.median(np.divide(http_speeds, python_speeds)) - 1
    print(
        f"One stream: {median(python_speeds):.1f} tokens/s from Python, "
        f"{median(http_speeds):.1f} over HTTP ({change:+.1%})."
    )


def measure_throughput(
    server_context: contextlib.AbstractContextManager[ServerClient], max_tokens: int, *, warm_up: bool
) -> float:
    """Return all clients' tokens over the time from the first request to the last reply, prefill included."""
    with server_context as server, ThreadPoolExecutor(len(EIGHT_QUESTIONS)) as executor:
        if warm_up:
            stream_completion(server, peer.PYTHON_MANUAL[:400], 16)
        start_s = time.perf_counter()
        token_count = sum(executor.map(partial(stream_completion, server, max_tokens=max_tokens), EIGHT_QUESTIONS))
        return token_count / (time.perf_counter() - start_s)


def compare_concurrent_clients(directory: Path, case: Case) -> None:
    """Choose llama-server's best flags, then alternate three starts of each server."""
    runner = CaseRunner(case, directory, count_usable_cores(), 64 if case.cap_fraction else 128)
    model_path = runner.model_path
    peer_command = [peer.build_program(directory, "llama-server"), "-m", model_path, "-t", runner.thread_count]
    peer_command += ["-np", 8, "-c", 2048, "--cache-ram", 0, "--no-ui"]
    measure = partial(count_disk_reads, measure_throughput, max_tokens=runner.max_tokens, warm_up=not runner.cap_mib)

    def measure_peer(flags: str) -> tuple[float, int]:
        return measure(start_server(peer_command + flags.split(), model_path, runner.cap_mib))

    trials = {flags: measure_peer(flags) for flags in runner.list_peer_flags()}
    peer_flags = max(trials, key=trials.__getitem__)
    peer_runs = [trials[peer_flags]]
    our_runs = [measure(start_overspill(model_path, runner.cap_mib))]
    for _ in range(2):
        peer_runs.append(measure_peer(peer_flags))
        our_runs.append(measure(start_overspill(model_path, runner.cap_mib)))
    print(case, trials, peer_runs, our_runs, file=sys.stderr)

    peer_speed, peer_bytes = np.median(peer_runs, 0)
    our_speed, our_bytes = np.median(our_runs, 0)
    bound = roofline.compute_bound(model_path, runner.thread_count, batch_size=len(EIGHT_QUESTIONS))
    disk_cell = ""
    if runner.cap_mib:
        token_count = runner.max_tokens * len(EIGHT_QUESTIONS)
        bound = min(bound, runner.measure_disk_bytes_s() * token_count / our_bytes)
        disk_cell = f"{peer_bytes / token_count / 1e6:.0f} / {our_bytes / token_count / 1e6:.0f}"
    print_row(
        case.model,
        f"{case.cap_fraction:.0%}" if case.cap_fraction else "none",
        f"{peer_speed:.1f}",
        f"{our_speed:.1f}",
        f"**{our_speed / peer_speed:.2f}x**",
        f"{bound:.0f} ({our_speed / bound:.0%})",
        disk_cell,
        f"`{peer_flags}`",
    )


def make_soak_bodies() -> list[dict]:
    """Return 40 chat requests: eight conversations, each with five sets of parameters."""
    tool = {"type": "function", "function": {"name": "look_up", "parameters": {"additionalProperties": False}}}
    parameter_sets = [
        {},
        {"temperature": 0.9, "seed": 1, "n": 2},
        {"response_format": {"type": "json_object"}},
        {"tools": [tool], "tool_choice": "required"},
        {"logprobs": True, "top_logprobs": 5, "stop": "the"},
    ]
    rng = random.Random(0)
    bodies = []
    for index, question in enumerate(EIGHT_QUESTIONS):
        system_prompt = peer.PYTHON_MANUAL[index * 999 :][: index * 100 + 20]
        messages = [{"role": "system", "content": system_prompt}, {"role": "user", "content": question}]
        bodies += [{"messages": messages, "max_tokens": rng.randint(2, 16), **extra} for extra in parameter_sets]
    return bodies


def collect_choices(server: ServerClient, body: dict, *, is_streaming: bool) -> dict[int, str]:
    """Return each choice's content, tool calls and finish reason as one string."""
    chunks = server.stream_chunks(CHAT_PATH, body) if is_streaming else [server.request_json(CHAT_PATH, body)]
    texts: dict[int, str] = defaultdict(str)
    for chunk in chunks:
        for choice in chunk["choices"]:
            message = choice.get("delta", choice.get("message"))
            text = message.get("content") or ""
            for call in message.get("tool_calls", ()):
                text += call["function"].get("name", "") + call["function"]["arguments"]
            texts[choice["index"]] += text + (choice["finish_reason"] or "")
    return texts


def run_soak(directory: Path) -> None:
    """Twelve clients send random requests and compare the replies with sequential ones. A fifth disconnect early."""
    bodies = make_soak_bodies()
    resident_mib = []

    def send_request(seed: int) -> str:
        rng = random.Random(seed)
        body_index = rng.randrange(len(bodies))
        body = bodies[body_index] | {"priority": rng.randrange(3)}
        resident_mib.append(psutil.Process(server.process.pid).memory_info().rss >> 20)
        if rng.random() < 0.2:
            with contextlib.closing(server.stream_chunks(CHAT_PATH, body | {"max_tokens": 999})) as chunks:
                list(islice(chunks, rng.randint(1, 4)))
            return "disconnected"
        actual = collect_choices(server, body, is_streaming=rng.random() < 0.5)
        return "correct" if actual == expected[body_index] else "wrong"

    with start_overspill(peer.build_model(directory, "granite-Q4_K_M"), SOAK_CAP_MIB, "--max-running", 8) as server:
        expected = [collect_choices(server, body | {"cache_prompt": False}, is_streaming=False) for body in bodies]
        with ThreadPoolExecutor(12) as executor:
            outcomes = list(executor.map(send_request, range(SOAK_REQUEST_COUNT)))
        time.sleep(2)
        stats = server.request_json("/stats")
    counts = ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in ("correct", "wrong", "disconnected"))
    print(f"Soak: {counts}; {stats['kv']['preemptions']} preemptions; {stats['kv']['running']} still running.")
    quarter_peaks = ", ".join(str(quarter.max()) for quarter in np.array_split(resident_mib, 4))
    print(f"Resident MiB in each quarter: {quarter_peaks}. Peak: {stats['peak_rss_bytes'] >> 20} of {SOAK_CAP_MIB}.")


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    if re.search(arguments.only, "one"):
        measure_http_overhead(arguments.directory)
    cases = [
        case for case in CONCURRENT_CASES if re.search(arguments.only, f"eight {case.model} {case.cap_fraction or 0}")
    ]
    if cases:
        titles = "llama-server", "Ours", "Ratio", "Bound", "From disk, MB: llama-server / ours", "llama-server's flags"
        print_header("Eight clients, tokens/s", "Cap", *titles, text_column_count=2)
    for case in cases:
        compare_concurrent_clients(arguments.directory, case)
    if re.search(arguments.only, "soak"):
        run_soak(arguments.directory)


if __name__ == "__main__":
    main()
