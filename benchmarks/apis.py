"""Times each API, the tokenizer and prompt scoring through HTTP, at two sizes, and prints Markdown."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import peer
from http_client import ServerClient, start_overspill
from runner import create_parser, print_header, print_row

TRIAL_COUNT = 5
STREAMED_TOKENS = 128
CHOICES = (" yes", " no", " perhaps", " never")


def measure_median_ms(action: Callable[[], object]) -> str:
    durations_s = []
    for _ in range(TRIAL_COUNT):
        start_time = time.perf_counter()
        action()
        durations_s.append(time.perf_counter() - start_time)
    return f"{1000 * statistics.median(durations_s):,.0f}"


def build_bodies(messages: list[dict], max_tokens: int) -> dict[str, dict]:
    return {
        "/v1/chat/completions": {"messages": messages, "max_tokens": max_tokens},
        "/v1/responses": {"input": messages, "max_output_tokens": max_tokens},
        "/v1/messages": {"messages": messages, "max_tokens": max_tokens},
        "/api/chat": {"messages": messages, "options": {"num_predict": max_tokens}},
    }


def read_stream(server: ServerClient, path: str, body: dict) -> None:
    with server.open_response(path, body | {"stream": True}) as response:
        response.read()


def measure_apis(server: ServerClient, text: str) -> None:
    print_header(
        "API", "One token after 11 cached messages, ms", "After 101, ms", f"{STREAMED_TOKENS} tokens streamed, ms"
    )
    columns = []
    for char_count in (2000, 20_000):
        texts = [text[start : start + 200] for start in range(0, char_count, 200)]
        messages = [{"role": role, "content": content} for role, content in zip(cycle(("user", "assistant")), texts)]
        columns.append(build_bodies([*messages, {"role": "user", "content": "Go on."}], 1))
    columns.append(build_bodies([{"role": "user", "content": "Write a long story."}], STREAMED_TOKENS))
    for path in columns[0]:
        print_row(path, *(measure_median_ms(partial(read_stream, server, path, bodies[path])) for bodies in columns))


def measure_tokenizer(server: ServerClient, text: str) -> None:
    print_header("Tokens", "/tokenize, ms", "/detokenize, ms", "/v1/messages/count_tokens, ms", text_column_count=0)
    for char_count in (40_000, 400_000):
        prompt = (text * (char_count // len(text) + 1))[:char_count]
        token_ids = server.request_json("/tokenize", {"prompt": prompt})["tokens"]
        bodies = {
            "/tokenize": {"prompt": prompt},
            "/detokenize": {"tokens": token_ids},
            "/v1/messages/count_tokens": {"messages": [{"role": "user", "content": prompt}]},
        }
        cells = [measure_median_ms(partial(server.request_json, path, body)) for path, body in bodies.items()]
        print_row(f"{len(token_ids):,}", *cells)


def measure_scoring(server: ServerClient, text: str) -> None:
    print_header("Prompt tokens", "Prefill, ms", "Scoring, ms", "Scoring each further answer, ms", text_column_count=0)
    for prompt in (text[-1000:], text[-10_000:]):
        durations_ms = []
        scoring_fields = [{"prompt": prompt + choice, "echo": True, "logprobs": 1} for choice in CHOICES]
        for fields in ({"prompt": prompt, "cache_prompt": False}, *scoring_fields):
            start_time = time.perf_counter()
            usage = server.request_json("/v1/completions", fields | {"max_tokens": 1})["usage"]
            durations_ms.append(1000 * (time.perf_counter() - start_time))
        cells = *durations_ms[:2], statistics.median(durations_ms[2:])
        print_row(f"{usage['prompt_tokens']:,}", *(f"{cell:,.0f}" for cell in cells))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("text", type=Path, help="a text of at least 40,000 characters")
    arguments = parser.parse_args()
    text = arguments.text.read_text()
    with start_overspill(peer.build_model(arguments.directory, "granite-Q4_K_M"), None) as server:
        for measure in (measure_apis, measure_tokenizer, measure_scoring):
            measure(server, text)
            print()


if __name__ == "__main__":
    main()
