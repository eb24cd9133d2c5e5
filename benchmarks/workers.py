"""Compares a prefill and a decode worker on one core each with one process on both. Needs root. Prints Markdown."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import namespaces
import numpy as np
import peer
import psutil
from http_client import GREEDY_PARAMETERS, ServerClient, start_overspill
from prompts import EIGHT_QUESTIONS, format_chat
from runner import create_parser, print_header, print_row

PROMPT_TOKENS = 2000
RUN_COUNT = 3


def send_long_prompt(server: ServerClient, seed: int, max_tokens: int) -> None:
    """The prompt is random token ids, so that no two share a prefix."""
    token_ids = np.random.default_rng(seed).integers(300, 20_000, PROMPT_TOKENS).tolist()
    server.request_json("/v1/completions", {"prompt": token_ids, "max_tokens": max_tokens, **GREEDY_PARAMETERS})


def measure_interference(server: ServerClient, seed: int) -> tuple[float, float, float]:
    """Return a stream's longest gap in seconds and its tokens/s during a long prefill, and that prefill's seconds."""
    chunk_times_s = []
    stream_started = threading.Event()
    prefill_finished = threading.Event()

    def read_stream() -> None:
        body = {"prompt": format_chat(EIGHT_QUESTIONS[3]), "max_tokens": 4000, **GREEDY_PARAMETERS}
        for _ in server.stream_chunks("/v1/completions", body):
            chunk_times_s.append(time.perf_counter())
            if len(chunk_times_s) == 20:
                stream_started.set()
            if prefill_finished.is_set():
                return

    thread = threading.Thread(target=read_stream)
    thread.start()
    stream_started.wait()
    first_chunk_index = len(chunk_times_s) - 1
    start_s = time.perf_counter()
    send_long_prompt(server, seed, 1)
    prefill_s = time.perf_counter() - start_s
    prefill_finished.set()
    thread.join()
    overlapping_times_s = chunk_times_s[first_chunk_index:]
    return max(np.diff(overlapping_times_s)), len(overlapping_times_s) / prefill_s, prefill_s


def measure_server(server: ServerClient) -> list[str]:
    """Return the table's first four measurements."""
    send_long_prompt(server, 99, 1)
    gap_s, stream_speed, prefill_s = np.median([measure_interference(server, seed) for seed in range(RUN_COUNT)], 0)
    start_s = time.perf_counter()
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(partial(send_long_prompt, server, max_tokens=128), range(10, 14)))
    throughput = 4 * (PROMPT_TOKENS + 128) / (time.perf_counter() - start_s)
    return [f"{1000 * gap_s:.0f}", f"{stream_speed:.1f}", f"{prefill_s:.1f}", f"{throughput:.0f}"]


def measure_transfer_overlap(server: ServerClient) -> str:
    """Return the fraction of a KV transfer that overlaps prefill, while the decode worker also serves a stream."""

    def read_counters() -> np.ndarray:
        time.sleep(1)  # Workers' stats arrive periodically.
        stats = server.request_json("/stats")["workers"]["decode-0"]["handover"]
        return np.array([stats[key] for key in ("unhidden_s", "transfer_s", "received_bytes")])

    counters_before = read_counters()
    measure_interference(server, 50)
    unhidden_s, transfer_s, received_bytes = read_counters() - counters_before
    return f"{1 - unhidden_s / transfer_s:.0%} of {transfer_s:.2f} s for {received_bytes / 1e6:.0f} MB"


def measure_ray_memory(model_path: Path) -> None:
    with namespaces.isolate_network(), start_overspill(model_path, None, "--prefill-workers", 1) as server:
        our_pids = {server.process.pid}
        our_pids |= {int(worker["pid"]) for worker in server.request_json("/stats")["workers"].values()}
        ray_processes = [process for process in namespaces.list_local_processes() if process.pid not in our_pids]
        ray_mib = sum(process.memory_full_info().pss for process in ray_processes) >> 20
        server_mib = psutil.Process(server.process.pid).memory_info().rss >> 20
        print(f"\nA local Ray's {len(ray_processes)} processes take {ray_mib} MiB, and the server {server_mib} MiB.")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--mbit-s", type=int, nargs="+", default=[1000, 0], help="link speeds; 0 is unlimited")
    arguments = parser.parse_args()
    model_path = peer.build_model(arguments.directory, "granite-Q4_K_M")
    is_overlap_only = arguments.only == "hidden"
    print_header(
        "Setup", "Longest gap, ms", "Stream, tokens/s", "Prefill, s", "Four at once, tokens/s", "Transfer hidden"
    )
    if not is_overlap_only:
        with start_overspill(model_path, None) as server:
            print_row("One process", *measure_server(server), "")
    node_prefixes = [["taskset", "-c", str(core)] for core in psutil.Process().cpu_affinity()[:2]]
    for mbit_s in arguments.mbit_s:
        with (
            namespaces.isolate_network(mbit_s) as remote_prefix,
            namespaces.start_two_node_cluster(remote_prefix, node_prefixes) as address,
        ):
            flags = "--prefill-workers", 1, "--ray-address", address, "--threads", 1, "--memory", "4GiB"
            with start_overspill(model_path, None, *flags) as server:
                cells = [""] * 4 if is_overlap_only else measure_server(server)
                link = f"{mbit_s} Mbit/s" if mbit_s else "no limit"
                print_row(f"Two nodes, {link}", *cells, measure_transfer_overlap(server))
    measure_ray_memory(model_path)


if __name__ == "__main__":
    main()
