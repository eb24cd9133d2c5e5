"""Runs Claude Code, Codex and lm-eval against the server and Granite, and prints Markdown. Needs root.

Everything runs in a network namespace with no route out, and each client has an empty HOME and a made-up key. Granite
is too small to code, so a proxy forces one harmless tool call in each turn, and then a short answer.
"""

import contextlib
import http.client
import http.server
import json
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import peer
from http_client import ServerClient, start_overspill
from huggingface_hub import snapshot_download
from namespaces import isolate_network
from runner import create_parser, print_header, print_row

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONTEXT_LENGTH = 32768
SHORT_ANSWER = {"type": "json_schema", "name": "answer", "schema": {"type": "string", "maxLength": 60}}
MAX_TOKENS = 200
# `<|tool_call|>` and `<`. Granite would otherwise call tools for ever. A forced call still starts with one of them.
CALL_MARKER_IDS = [49154, 46]
CLIENT_TIMEOUT_S = 1200
QUESTIONS = [
    ("Water freezes at zero degrees", ["Celsius", "Fahrenheit", "on the Kelvin scale"]),
    ("The capital of France is", ["Paris", "the city of Rome", "Zürich"]),
    ("A spider has", ["eight legs", "two wings and a beak", "no legs"]),
    ("In Python, a function is defined with", ["def", "the keyword function", "fn"]),
    ("The largest planet of the solar system is", ["Jupiter", "Mars", "the Moon"]),
    ("Seven times six is", ["42", "thirteen", "76"]),
]


class Agent(NamedTuple):
    name: str
    build_command: Callable[[int, bool], list[str]]  # From the port, and whether to continue the last conversation.
    build_environment: Callable[[int], dict[str, str]]
    forced_call: dict
    forced_answer: dict


CLAUDE_CODE = Agent(
    "Claude Code",
    lambda port, is_continued: ["claude", "--max-turns", "4", *["--continue"] * is_continued, "-p"],
    lambda port: {
        "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{port}",
        "ANTHROPIC_API_KEY": "none",
        "ANTHROPIC_MODEL": "granite",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(4 * CONTEXT_LENGTH),  # So that it does not compact by itself.
    },
    {"tool_choice": {"type": "tool", "name": "Read"}, "max_tokens": MAX_TOKENS},
    {"output_config": {"format": SHORT_ANSWER}, "max_tokens": MAX_TOKENS},
)
CODEX = Agent(
    "Codex",
    lambda port, is_continued: [
        *("codex", "-c", "model_provider=overspill", "-m", "granite", "-c", f"model_context_window={CONTEXT_LENGTH}"),
        *("-c", f'model_providers.overspill={{name="Overspill", base_url="http://127.0.0.1:{port}/v1"}}'),
        *("exec", *["resume", "--last"] * is_continued, "--skip-git-repo-check"),
    ],
    lambda port: {},
    {"tool_choice": {"type": "function", "namespace": "goals", "name": "get_goal"}},
    {"text": {"format": SHORT_ANSWER}},
)


class Exchange(NamedTuple):
    status: int
    prompt_tokens: int
    cached_tokens: int
    duration_s: float


class ForcingProxy(http.server.ThreadingHTTPServer):
    def __init__(self, agent: Agent) -> None:
        super().__init__(("127.0.0.1", 0), ProxyHandler)
        self.agent = agent
        self.target_port = 0
        self.exchanges: list[Exchange] = []  # Those of the current turn.
        self.overflows_context = False  # Lengthen the next prompt beyond the context.


class ProxyHandler(http.server.BaseHTTPRequestHandler):
    server: ForcingProxy

    def do_POST(self) -> None:
        proxy = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        body |= proxy.agent.forced_answer if proxy.exchanges else proxy.agent.forced_call
        if proxy.overflows_context:
            proxy.overflows_context = False
            body.get("messages", body.get("input")).append({"role": "user", "content": "word " * CONTEXT_LENGTH})
        headers = {name: value for name, value in self.headers.items() if name.lower() != "content-length"}
        start_time = time.perf_counter()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.target_port)) as connection:
            connection.request("POST", self.path, json.dumps(body), headers)
            response = connection.getresponse()
            self.send_response(response.status)
            self.send_header("Content-Type", response.headers["content-type"])
            self.end_headers()
            for line in response:
                event = json.loads(line.removeprefix(b"data: ")) if b"{" in line else {}
                if response.status != 200 or event.get("type") in ("message_delta", "response.completed"):
                    token_counts = read_token_counts(event) if response.status == 200 else (0, 0)
                    proxy.exchanges.append(Exchange(response.status, *token_counts, time.perf_counter() - start_time))
                self.wfile.write(line)

    def log_message(self, *arguments: object) -> None:
        pass


def read_token_counts(event: dict) -> tuple[int, int]:
    """Return the prompt's tokens and the cached ones."""
    if "response" in event:
        usage = event["response"]["usage"]
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
    cached_tokens = event["usage"]["cache_read_input_tokens"]
    return event["usage"]["input_tokens"] + cached_tokens, cached_tokens


@contextlib.contextmanager
def start_proxy(agent: Agent) -> Iterator[ForcingProxy]:
    with ForcingProxy(agent) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def run_turn(proxy: ForcingProxy, home: Path, title: str, prompt: str, *, is_continued: bool = False) -> None:
    agent = proxy.agent
    proxy.exchanges.clear()
    program, *arguments = agent.build_command(proxy.server_port, is_continued)
    search_path = f"{Path(shutil.which('node')).parent}:/usr/bin:/bin"
    process = subprocess.run(
        [shutil.which(program), *arguments, prompt],
        env={"HOME": str(home), "PATH": search_path, **agent.build_environment(proxy.server_port)},
        cwd=home / "project",
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=CLIENT_TIMEOUT_S,
    )
    if process.returncode:
        print(process.stdout[-1000:], process.stderr[-1000:], file=sys.stderr)
    statuses = ", ".join(str(exchange.status) for exchange in proxy.exchanges)
    first = next((exchange for exchange in proxy.exchanges if exchange.status == 200), None)
    cells = ["", "", ""]
    if first:
        cells = [
            f"{first.prompt_tokens:,}",
            f"{first.cached_tokens / first.prompt_tokens:.1%}",
            f"{first.duration_s:.1f}",
        ]
    print_row(agent.name, title, statuses, process.returncode, *cells)


def measure_agent(agent: Agent, model_path: Path, home: Path) -> None:
    notes_path = home / "project" / "notes.txt"
    notes_path.parent.mkdir()
    notes_path.write_text("Buy milk.\n")
    flags = "--context", CONTEXT_LENGTH, "--persist", "--cache-dir", home / "cache", "--key-file", home / "key"
    flags += "--max-tokens", MAX_TOKENS, "--suppress-tokens", CALL_MARKER_IDS
    with start_proxy(agent) as proxy:
        with start_overspill(model_path, None, *flags) as server:
            proxy.target_port = server.port
            run_turn(proxy, home, "First turn", f"Read {notes_path}.")
            run_turn(proxy, home, "Second turn", f"Read {notes_path} again.", is_continued=True)
            run_turn(proxy, home, "Second conversation", f"What does {notes_path} tell me to buy?")
            server.process.terminate()
            server.process.wait()
        with start_overspill(model_path, None, *flags) as server:
            proxy.target_port = server.port
            run_turn(proxy, home, "Third conversation, after a restart", f"Summarise {notes_path}.")
            proxy.overflows_context = True
            run_turn(proxy, home, "A turn that exceeds the context", "Go on.", is_continued=True)
            run_turn(proxy, home, "The turn after it", f"Read {notes_path} once more.", is_continued=True)


def run_lm_eval(server: ServerClient, home: Path) -> list[tuple[str, str, float]]:
    """Run a multiple-choice task with two examples in each prompt. Return (context, choice, log-likelihood) rows."""
    documents = [{"question": question, "choices": choices, "answer": 0} for question, choices in QUESTIONS]
    (home / "questions.json").write_text(json.dumps(documents))
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(home / "questions.json")}},
        "test_split": "test",
        "fewshot_split": "test",
        "num_fewshot": 2,
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    }
    (home / "questions.yaml").write_text(json.dumps(task))
    command = [shutil.which("lm_eval"), "--model", "local-completions", "--tasks", "questions", "--include_path", home]
    command += ["--model_args", f"model=granite,base_url=http://127.0.0.1:{server.port}/v1/completions"]
    command += ["--log_samples", "--output_path", home / "results"]
    environment = {"HOME": str(home), "HF_HUB_OFFLINE": "1"}
    subprocess.run(command, env=environment, cwd=home, check=True, stdout=sys.stderr, timeout=CLIENT_TIMEOUT_S)
    (samples_path,) = home.glob("results/*/samples_*.jsonl")
    return [
        (arguments["arg_0"], arguments["arg_1"], float(response[0]))
        for sample in map(json.loads, samples_path.read_text().splitlines())
        for arguments, response in zip(sample["arguments"].values(), sample["filtered_resps"], strict=True)
    ]


def compare_lm_eval(model_path: Path, home: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    with start_overspill(model_path, None) as server:
        rows = run_lm_eval(server, home)
    tokenizer = AutoTokenizer.from_pretrained(model_path)
    model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
    errors = []
    for context, choice, log_likelihood in rows:
        context_length = len(tokenizer.encode(context))
        token_ids = tokenizer.encode(context + choice)
        with torch.no_grad():
            logprobs = model(torch.tensor([token_ids])).logits[0].log_softmax(-1)
        expected = sum(logprobs[index - 1, token_ids[index]].item() for index in range(context_length, len(token_ids)))
        errors.append(abs(log_likelihood - expected))
    print_header("Log-likelihoods", "Mean difference from transformers", "Largest", text_column_count=0)
    print_row(len(errors), f"{sum(errors) / len(errors):.4f}", f"{max(errors):.4f}")


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    gguf_path = peer.build_model(arguments.directory, "granite-Q4_K_M")
    safetensors_path = Path(snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"]))
    with isolate_network():
        titles = "Client", "Turn", "Statuses", "Exit code", "First prompt's tokens", "Cached", "Its request, s"
        print_header(*titles, text_column_count=3)
        for agent in (CLAUDE_CODE, CODEX):
            if re.search(arguments.only, agent.name):
                with tempfile.TemporaryDirectory(dir=arguments.directory) as home:
                    measure_agent(agent, gguf_path, Path(home))
        if re.search(arguments.only, "lm-eval"):
            print()
            with tempfile.TemporaryDirectory(dir=arguments.directory) as home:
                compare_lm_eval(safetensors_path, Path(home))


if __name__ == "__main__":
    main()
