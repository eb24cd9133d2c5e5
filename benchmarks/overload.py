"""Sends loads at the documented request limits to servers whose memory cap equals `--memory`. Prints Markdown."""

import argparse
import json
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import peer
from cgroups import run_cold
from http_client import ServerClient, start_overspill
from runner import OVERSPILL_COMMAND, create_parser, print_header, print_row

from overspill import LLM

CHAT_PATH = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
WARM_UP = {"max_tokens": 200, "temperature": 5, "ignore_eos": True}  # Fills the expert cache before each load.
BATCH_SCHEMA = {"type": "object", "properties": {"even": {"type": "boolean"}}, "required": ["even"]}


class Load(NamedTuple):
    name: str
    bodies: list[dict]  # Sent concurrently.
    budget_mib: int | None = None  # None means the smallest that the server accepts.
    is_granite: bool = False  # Otherwise it runs on the one-layer model.
    read_delay_s: float = 0
    flags: tuple[str, ...] = ()


def make_tools(count: int, prefix: str = "tool") -> list[dict]:
    properties = {f"p{index}": {"type": "string"} for index in range(6)}
    parameters = {"type": "object", "properties": properties, "required": ["p0"]}
    return [
        {"type": "function", "function": {"name": f"{prefix}_{index}", "parameters": parameters}}
        for index in range(count)
    ]


def make_exponential_schema() -> dict:
    def make_branch(name: str) -> dict:
        return {"type": "object", "required": [name]}

    return {"allOf": [{"anyOf": [make_branch(f"a{index}"), make_branch(f"b{index}")]} for index in range(14)]}


def send_request(server: ServerClient, body: dict, read_delay_s: float = 0) -> str:
    """Return the HTTP status, or what went wrong."""
    try:
        with server.open_response(CHAT_PATH, {"messages": QUESTION, "max_tokens": 8, **body}) as response:
            time.sleep(read_delay_s)
            return "error event" if b'data: {"error"' in response.read() else "200"
    except OSError as error:
        return str(error.args[0]) if type(error) is ConnectionError else "dropped"


def send_concurrently(server: ServerClient, bodies: list[dict], read_delay_s: float = 0) -> Counter[str]:
    with ThreadPoolExecutor(len(bodies)) as executor:
        return Counter(executor.map(lambda body: send_request(server, body, read_delay_s), bodies))


def build_loads() -> list[Load]:
    logprobs = {"n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 256, "ignore_eos": True}
    exponential = {"response_format": {"type": "json_schema", "json_schema": {"schema": make_exponential_schema()}}}
    distinct_tools = [{"tools": make_tools(100, f"client_{index}")} for index in range(144)]
    large_bodies = [{"user": "\N{GRINNING FACE}" + "x" * 4_190_000}, {"metadata": [{}] * 74_000}] * 72
    long_prompts = [{"messages": [{"role": "user", "content": "word " * 800_000}]}] * 144
    workers = ("--prefill-workers", "1")
    return [
        Load("128 chats with 30 tools", [{"tools": make_tools(30)}] * 128, 700, is_granite=True),
        Load("Exponential schema, 8 clients", [exponential] * 8, 700, is_granite=True),
        Load("Exponential schema, 8 clients", [exponential] * 8),
        Load("128 chats with 30 tools", [{"tools": make_tools(30)}] * 128),
        Load("144 chats, each with its own 100 tools", distinct_tools, 500),
        Load("16 chats with 512 tools", [{"tools": make_tools(512), "max_tokens": 1}] * 16, 500),
        Load("`n=128`, `top_logprobs=20`, `max_tokens=256`", [logprobs]),
        Load("The same, streamed and unread for 50 s", [logprobs | {"stream": True}], read_delay_s=50),
        Load("144 bodies at the size limits", large_bodies),
        Load("144 chats of 4 MB", long_prompts),
        Load("128 chats with 30 tools, two workers", [{"tools": make_tools(30)}] * 128, flags=workers),
        Load("`n=128`, `top_logprobs=20`, `max_tokens=256`, two workers", [logprobs], flags=workers),
    ]


def make_fast_model(directory: Path) -> Path:
    """Granite's tokenizer on one narrow layer, whose 400 MiB of random experts fill a small budget cheaply."""
    path = directory / "granite-one-layer"
    if not path.exists():
        import transformers

        shape = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
        experts = {"num_local_experts": 256, "num_experts_per_tok": 2, "intermediate_size": 2048}
        config = transformers.AutoConfig.from_pretrained(peer.GRANITE, **shape, **experts)
        transformers.set_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype="float32")
        for weight in model.state_dict().values():
            if weight.ndim > 1:
                weight.normal_(0, 0.1)
        model.save_pretrained(path)
        transformers.AutoTokenizer.from_pretrained(peer.GRANITE).save_pretrained(path)
    return path


def get_min_memory_mib(command: list[object]) -> int:
    argv = list(map(str, [*OVERSPILL_COMMAND, *command, "--memory", "1MiB"]))
    process = subprocess.run(argv, capture_output=True, text=True, check=False)
    return int(re.search(r"--memory (\d+)MiB", process.stderr)[1])


def print_result(name: str, model_path: Path, budget_mib: int, outcomes: Counter[str], stats: dict) -> None:
    responses = ", ".join(f"{count} × {outcome}" for outcome, count in sorted(outcomes.items()))  # noqa: RUF001
    peak_request_mib = stats["request_memory"]["peak_bytes"] >> 20
    print_row(name, model_path.stem, budget_mib, responses, stats["peak_rss_bytes"] >> 20, peak_request_mib)


def run_batch(model_path: Path, budget_mib: int) -> None:
    with LLM(model_path, memory=f"{budget_mib}MiB") as llm:
        llm.generate("a", **WARM_UP)
        replies = llm.generate([f"{number}:" for number in range(4000)], json_schema=BATCH_SCHEMA, max_tokens=16)
        print(json.dumps([len(replies), llm.stats()]))


def measure_overload(granite_path: Path, fast_path: Path, only: str) -> None:
    titles = "Load", "Model", "Budget and cap, MiB", "Responses", "Peak, MiB", "Peak request memory, MiB"
    print_header(*titles, text_column_count=2)
    for load in build_loads():
        model_path = granite_path if load.is_granite else fast_path
        if re.search(only, f"{load.name} {model_path.stem}"):
            budget_mib = load.budget_mib or get_min_memory_mib(["serve", model_path, "--port", 0, *load.flags])
            with start_overspill(model_path, budget_mib, *load.flags) as server:
                server.request_json("/v1/completions", {"prompt": "a", **WARM_UP})
                outcomes = send_concurrently(server, load.bodies, load.read_delay_s)
                print_result(load.name, model_path, budget_mib, outcomes, server.request_json("/stats"))
                server.process.terminate()  # Lets it stop Ray, so that the control group can be removed.
                server.process.wait()
    name = "`LLM.generate` with 4,000 prompts and a schema"
    if re.search(only, f"{name} {fast_path.stem}"):
        budget_mib = get_min_memory_mib(["run", fast_path, "hello"])
        command = [sys.executable, __file__, fast_path.parent, "--batch-mib", budget_mib]
        process = run_cold(command, fast_path, budget_mib)
        if process.returncode:
            raise RuntimeError(f"the batch ended with status {process.returncode}: {process.stderr}")
        reply_count, stats = json.loads(process.stdout)
        print_result(name, fast_path, budget_mib, Counter(reply=reply_count), stats)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--granite", default="granite-Q4_K_M", help="the name of the Granite model in the directory")
    parser.add_argument("--batch-mib", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    fast_path = make_fast_model(arguments.directory)
    if arguments.batch_mib:
        run_batch(fast_path, arguments.batch_mib)
    else:
        measure_overload(peer.build_model(arguments.directory, arguments.granite), fast_path, arguments.only)


if __name__ == "__main__":
    main()
