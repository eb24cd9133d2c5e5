"""Counts what a GPU's decode step launches, and times the host's part of it. It needs no GPU, and prints Markdown.

The model has Qwen3-30B-A3B's layers, experts and formats, but narrow matrices, which change neither figure. The device
runs no kernel. Outside the timed part, it replays a routing trace and updates the tables as admission would.
"""

import json
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any, override
from unittest import mock

import numpy as np
import synthetic
from runner import create_parser, print_header, print_row

from overspill import LLM
from overspill.backends.cuda import backend
from overspill.backends.cuda.device import LaunchList, MemcpyKind, StreamKind
from overspill.backends.cuda.interpreter_device import InterpreterDevice
from overspill.backends.cuda.kernels import admission, routing
from overspill.backends.cuda.kernels.kernel_spec import CudaKernelLaunch
from overspill.builder import engine_builder
from overspill.builder.model_loader import plan_model
from overspill.memory.arena import view_host_memory

SHAPE = synthetic.QWEN3_30B._replace(
    hidden_size=256, head_count=4, kv_head_count=2, top_k=6, intermediate_size=256, vocab_size=512
)
TOKEN_COUNT = 384
OPTIONS = {
    "device": "cuda",
    "context": 512,
    "max_running": 1,
    "prefill_chunk": 32,
    "memory": "3GiB",
    "speculative": "off",
}


def view_words(address: int, count: int) -> np.ndarray:
    return np.frombuffer(view_host_memory(address, 8 * count), np.int64)


class NullDevice(InterpreterDevice):
    """It is also each of its events. `timeline` has a (name, host seconds) for each launch and wait of a step."""

    def __init__(self, steps: Iterator[list[list[int]]]) -> None:
        super().__init__()
        self.timeline: list[tuple[str, float]] = []
        self.kernel_count = 0
        self._steps = steps
        self._device_s = 0.0

    @override
    def launch(self, launch_list: LaunchList) -> None:
        self._record("launch")
        start_s = time.perf_counter()
        self.kernel_count = len(launch_list.launches)
        routing_launches = [
            launch for launch in launch_list.launches if launch.kernel.function is routing.select_experts
        ]
        for launch, expert_ids in zip(routing_launches, next(self._steps), strict=True):
            self._route(launch, expert_ids)
        self._device_s += time.perf_counter() - start_s

    @override
    def copy(self, stream: StreamKind, kind: MemcpyKind, target: int, source: int, size_bytes: int) -> None:
        start_s = time.perf_counter()
        super().copy(stream, kind, target, source, size_bytes)
        self._device_s += time.perf_counter() - start_s

    @override
    def record_event(self, stream: StreamKind) -> Any:
        return self if stream is StreamKind.COMPUTE else super().record_event(stream)

    def wait(self) -> None:
        self._record("wait")

    def _record(self, name: str) -> None:
        self.timeline.append((name, time.perf_counter() - self._device_s))

    def _route(self, launch: CudaKernelLaunch, expert_ids: list[int]) -> None:
        arguments = dict(zip(launch.kernel.function.arg_names, launch.arguments, strict=False))
        expert_indices = [arguments["first_expert_index"] + expert_id for expert_id in expert_ids]
        view_words(arguments["topk_indices"], len(expert_indices))[:] = expert_indices
        if not arguments["victim_queue"]:
            return
        slots = view_words(arguments["slot_addresses"], SHAPE.layer_count * SHAPE.expert_count)
        header = view_words(arguments["victim_queue"], admission.QUEUE_HEADER)
        ring = view_words(arguments["victim_queue"] + header.nbytes, header[admission.QUEUE_LENGTH])
        for expert_index in expert_indices:
            if not slots[expert_index]:
                miss_count, request_count, *_ = header
                position = miss_count % len(ring)
                slots[expert_index] = slots[ring[position]]
                slots[ring[position]] = 0
                ring[position] = expert_index
                header[:3] = miss_count + 1, request_count, miss_count + 1  # As `MissCounts` has them.


def measure_decode(model_path: Path, steps: list[list[list[int]]], cached_fraction: float) -> list[str]:
    device = NullDevice(cycle(steps))
    with (
        mock.patch.object(backend, "open_device", return_value=device),
        mock.patch.object(engine_builder, "load_cpu_share", return_value=0),
    ):
        plan = plan_model(model_path, **OPTIONS)
        gpu_bytes = plan["gpu"]["reserve_bytes"] + plan["weight_bytes"] + plan["kv_bytes_per_token"] * TOKEN_COUNT
        gpu_bytes += int(plan["expert_bytes"] * (2 if cached_fraction == 1 else cached_fraction))
        with LLM(model_path, gpu_memory=gpu_bytes, **OPTIONS) as llm:
            llm._engine.call_between_steps(lambda *_: finish_preloads(llm))
            llm.generate([1], max_tokens=TOKEN_COUNT, temperature=0, ignore_eos=True)
            hit_rate = llm.stats()["experts"]["hit_rate"]
    launch_times_s, wait_times_s = (
        [time_s for name, time_s in device.timeline if name == kind] for kind in ("launch", "wait")
    )
    total_ms = 1e3 * median(np.diff(launch_times_s))
    serial_ms = 1e3 * median(np.subtract(launch_times_s[1:], wait_times_s[:-1]))
    return [
        f"{cached_fraction:.0%}",
        f"{1 - hit_rate:.0%}",
        f"{len(launch_times_s) / TOKEN_COUNT:g} and {len(wait_times_s) / TOKEN_COUNT:g}",
        f"{device.kernel_count} ({device.kernel_count // SHAPE.layer_count} a layer)",
        f"{total_ms:.2f}",
        f"{serial_ms:.2f}",
    ]


def finish_preloads(llm: LLM) -> None:
    host_cache = llm._experts.host_cache
    for expert_index in list(host_cache.pending_loads):
        host_cache.finish_load(expert_index)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("trace", type=Path, help="decode routing of Qwen3-30B-A3B with 6 experts, as `replay` takes it")
    arguments = parser.parse_args()
    steps = [json.loads(line)["layers"] for line in arguments.trace.read_text("utf-8").splitlines()]
    model_path = arguments.directory / "gpu-host.gguf"
    if not model_path.exists():
        synthetic.write_model(model_path, None, SHAPE)
    titles = "Experts on the GPU", "Misses", "Graph launches and waits", "Kernels", "Host, ms", "Not overlapped, ms"
    print_header(*titles, text_column_count=0)
    for cached_fraction in (1, 0.25):
        print_row(*measure_decode(model_path, steps, cached_fraction))


if __name__ == "__main__":
    main()
