"""Times decode with speculation and without, and beside llama.cpp's n-gram drafts. Prints Markdown.

A case runs in one process under its cap. It generates each reply without drafts, twice with them, and again without, so
that a drift of the machine's speed cancels. All four must have the same tokens and log-probabilities.
"""

import argparse
import inspect
import json
import operator
import random
import re
import statistics
import sys
import textwrap
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import peer
from cgroups import run_cold
from http_client import start_server
from prompts import EIGHT_QUESTIONS, format_chat
from runner import Case, CaseRunner, create_parser, print_header, print_row

from overspill import LLM
from overspill.builder import engine_builder
from overspill.engine.core import EngineCore
from overspill.platform import count_usable_cores
from overspill.speculation.drafter import Drafter, DraftSequence, DraftToken

MODEL = "wide-Q4_K_M"
SIMULATED_ACCEPTANCE = 0.75
PEER_DRAFT_FLAGS = (
    "--spec-type ngram-mod",
    "--spec-type ngram-simple",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 16",
    "--spec-type ngram-map-k4v --spec-ngram-map-k4v-size-n 4 --spec-ngram-map-k4v-size-m 16",
)
Result = dict[str, Any]


class SpeculationCase(NamedTuple):
    workload: str  # "rewrite", "prose" or "simulated"
    cap_fraction: float | None = None
    read_mb_s: int | None = None


CASES = [
    SpeculationCase("rewrite"),
    SpeculationCase("rewrite", 0.5),
    SpeculationCase("simulated"),
    SpeculationCase("simulated", 0.5),
    *(SpeculationCase("prose", cap_fraction) for cap_fraction in (None, 0.75, 0.5, 0.33)),
    SpeculationCase("prose", 0.75, read_mb_s=500),
]


class SimulatedDrafter(Drafter):
    """It knows the reply, costs nothing, and gives each token correctly with a set probability."""

    def __init__(self) -> None:
        self.expected_ids: list[int] = []  # Of the reply.
        self.prompt_token_count = 0
        self._rng = random.Random(0)

    def draft_tokens(self, sequences: Sequence[DraftSequence]) -> list[DraftToken | None]:
        ((_, token_ids, draft_token_ids),) = sequences
        index = len(token_ids) + len(draft_token_ids) - self.prompt_token_count
        is_wrong = self._rng.random() >= SIMULATED_ACCEPTANCE
        # A wrong token is a word of the same reply, so that it routes like text.
        wrong_ids = [token_id for token_id in self.expected_ids if token_id != self.expected_ids[index]]
        return [DraftToken(self._rng.choice(wrong_ids) if is_wrong else self.expected_ids[index], confidence_level=5)]

    def remove_sequence(self, sequence_id: int) -> None:
        pass


class StepTimer:
    """Estimates the gain within the replies that speculate, where a change of the machine's speed mostly cancels.

    Without drafts, each token would have taken as long as the steps that had none, less the time to decide so.
    """

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._total_s = 0.0
        self._token_count = 0
        self._plain_durations_s: list[float] = []
        self._speculator_s = 0.0  # Of the current step.
        self._run_step = core.step
        core.step = self._time_step
        for name in ("add_drafts", "end_step"):
            method = getattr(core._draft_scheduler, name)
            setattr(core._draft_scheduler, name, partial(self._time_speculator, method))

    def estimate_speedup(self) -> float:
        return statistics.mean(self._plain_durations_s) * self._token_count / self._total_s

    def _time_speculator(self, method: Callable, *arguments: object) -> object:
        start_s = time.perf_counter()
        result = method(*arguments)
        self._speculator_s += time.perf_counter() - start_s
        return result

    def _time_step(self) -> object:
        core = self._core
        before = self._get_counts()
        self._speculator_s = 0.0
        start_s = time.perf_counter()
        activity = self._run_step()
        duration_s = time.perf_counter() - start_s
        computed_count, generated_count, drafted_count = map(operator.sub, self._get_counts(), before)
        if core._draft_scheduler and computed_count == 1 + drafted_count:  # A decode step.
            self._total_s += duration_s
            self._token_count += generated_count
            if not drafted_count:
                self._plain_durations_s.append(duration_s - self._speculator_s)
        return activity

    def _get_counts(self) -> tuple[int, int, int]:
        stats = self._core.stats
        return stats.computed_token_count, stats.generated_token_count, self._core.speculation_stats.drafted_token_count


def build_prompts(workload: str) -> list[str]:
    if workload != "rewrite":
        return [format_chat(EIGHT_QUESTIONS[index]) for index in (0, 3, 4)]
    passage = " ".join(peer.PYTHON_MANUAL[peer.PYTHON_MANUAL.index("Objects are never explicitly") :][:1100].split())
    misspelt = passage.replace(" objects ", " objcts ").replace(" that ", " taht ").replace(" is ", " iz ")
    questions = [
        f"Correct the spelling in this text, change nothing else, and print all of it:\n\n{misspelt}",
        "Rename `counts` to `frequencies` in this function, and print all of it:\n"
        f"```python\n{inspect.getsource(statistics.multimode)}```",
        "Rename `prefix` to `margin` in this function, and print all of it:\n"
        f"```python\n{inspect.getsource(textwrap.indent)}```",
    ]
    return list(map(format_chat, questions))


def measure_speeds(workload: str, prompts: Sequence[str], max_tokens: int, model_path: str, **options: Any) -> Result:
    """Return each prompt's speeds with drafts and without, and whether all its replies had the same bits."""
    drafter = SimulatedDrafter() if workload == "simulated" else engine_builder.NgramDrafter()
    with mock.patch.object(engine_builder, "NgramDrafter", return_value=drafter):
        llm = LLM(model_path, **options)
    core = llm._engine.core
    draft_scheduler = core._draft_scheduler
    timer = StepTimer(core)
    result = {"off": [], "auto": [], "is_identical": True}
    with llm:
        core._draft_scheduler = None  # This is all that `--speculative off` does to a model without an MTP head.
        llm.generate(format_chat(EIGHT_QUESTIONS[-1]), max_tokens=16)  # Fills the cache.
        for prompt in prompts:
            replies = {"off": [], "auto": []}
            for mode in ("off", "auto", "auto", "off"):
                core._draft_scheduler = draft_scheduler if mode == "auto" else None
                reply = llm.generate(prompt, max_tokens=max_tokens, temperature=0, cache=False)
                replies[mode].append(reply)
                first = replies["off"][0]
                result["is_identical"] &= (reply.token_ids, reply.logprobs) == (first.token_ids, first.logprobs)
                if isinstance(drafter, SimulatedDrafter):
                    drafter.expected_ids = first.token_ids + [0] * 16
                    drafter.prompt_token_count = first.prompt_tokens
            for mode, mode_replies in replies.items():
                result[mode].append(statistics.harmonic_mean([reply.decode_tok_s for reply in mode_replies]))
        return result | llm.stats()["speculation"] | {"step_speedup": timer.estimate_speedup()}


def measure_peer(runner: CaseRunner, prompts: Sequence[str]) -> tuple[float, str]:
    """Return llama-server's speed with its best drafts on these prompts, and their flags."""
    program = peer.build_program(runner.model_path.parent, "llama-server")
    speeds = {}
    for flags in PEER_DRAFT_FLAGS:
        command = [program, "-m", runner.model_path, "-t", runner.thread_count, "-c", 2048, "-np", 1, *flags.split()]
        with start_server(command, runner.model_path, None) as server:
            body = {"n_predict": runner.max_tokens, "temperature": 0, "cache_prompt": False}
            replies = [server.request_json("/completion", body | {"prompt": prompt}) for prompt in prompts]
        speeds[flags] = statistics.harmonic_mean([reply["timings"]["predicted_per_second"] for reply in replies])
    print("llama.cpp", speeds, file=sys.stderr)
    best_flags = max(speeds, key=speeds.__getitem__)
    return speeds[best_flags], best_flags


def measure_case(case: SpeculationCase, arguments: argparse.Namespace) -> None:
    limits = Case("decode", arguments.model, case.cap_fraction, case.read_mb_s)
    runner = CaseRunner(limits, arguments.directory, arguments.threads, arguments.tokens)
    command = [sys.executable, __file__, arguments.directory, "--threads", arguments.threads, "--tokens"]
    command += [
        arguments.tokens,
        "--child",
        case.workload,
        runner.model_path,
        f"{runner.cap_mib}MiB" if runner.cap_mib else "",
    ]
    process = run_cold(command, runner.model_path, runner.cap_mib, read_mb_s=case.read_mb_s)
    if process.returncode:
        sys.exit(f"Overspill failed with status {process.returncode}: {process.stderr}")
    result = json.loads(process.stdout)
    print(case, result, file=sys.stderr)
    if not result["is_identical"]:
        sys.exit(f"speculation changed a reply in {case}")
    peer_cell = ""
    if case == SpeculationCase("rewrite") and not arguments.no_peer:
        peer_speed, flags = measure_peer(runner, build_prompts(case.workload))
        peer_cell = f"{peer_speed:.1f} (`{flags}`)"
    off_speed = statistics.harmonic_mean(result["off"])
    auto_speed = statistics.harmonic_mean(result["auto"])
    print_row(
        describe_case(case),
        f"{off_speed:.1f}",
        f"{auto_speed:.1f}",
        f"{auto_speed / off_speed:.2f}x",
        f"{result['step_speedup']:.3f}x" if case.workload == "prose" else "",
        f"{result['accepted_tokens']} of {result['drafted_tokens']}",
        peer_cell,
    )


def describe_case(case: SpeculationCase) -> str:
    """Return the first two cells of the case's table row."""
    cap_cell = str(Case("decode", MODEL, case.cap_fraction, case.read_mb_s)).rpartition(" | ")[2]
    return f"{case.workload} | {cap_cell}"


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    parser.add_argument("--tokens", type=int, default=200, help="the most tokens in each reply")
    parser.add_argument("--no-peer", action="store_true", help="do not run llama.cpp")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        workload, model_path, memory = arguments.child
        options = {"device": "cpu", "threads": arguments.threads, "memory": memory or None}
        print(json.dumps(measure_speeds(workload, build_prompts(workload), arguments.tokens, model_path, **options)))
        return
    print_header(
        "Workload", "Cap", "`off`", "`auto`", "Ratio", "By steps", "Drafts accepted", "llama.cpp", text_column_count=2
    )
    for case in CASES:
        if re.search(arguments.only, describe_case(case)):
            measure_case(case, arguments)


if __name__ == "__main__":
    main()
