"""Requests are isolated from another request's failure, from a step in progress, and from a forked child."""

import os
import signal
import threading

import numpy as np
import pytest

from overspill import LLM, OverspillError
from overspill.backends.cpu.backend import CpuBackend
from overspill.errors import CheckpointError
from tests.support import tiny


def test_non_finite_logits_fail_only_their_request(moe_gguf, reference_llm, monkeypatch):
    expected = tiny.generate_uncached(reference_llm, [1, 2])
    original_run = CpuBackend.run

    def run_with_nan(backend, batch, experts):
        logits = original_run(backend, batch, experts)
        if len(batch) == 3:
            logits[1] = np.nan
        return logits

    monkeypatch.setattr(CpuBackend, "run", run_with_nan)
    with LLM(moe_gguf) as llm:
        prompts = [[1, 2], tiny.make_prompt(70), [1, 2]]
        requests = llm.prepare_requests(prompts, {"max_tokens": 12, "ignore_eos": True}, chat=False)
        llm.submit_requests(requests)
        with pytest.raises(CheckpointError, match="not finite"):
            requests[1].get_reply()
        assert tiny.get_tokens_and_logprobs(requests[0].get_reply()) == expected
        assert tiny.get_tokens_and_logprobs(requests[2].get_reply()) == expected
        assert llm.generate(tiny.make_prompt(70), max_tokens=1).cached_tokens == 0


def test_requests_submitted_during_a_step_count_as_waiting(moe_gguf, steps):
    step_started = threading.Event()
    step_may_end = threading.Event()

    def block_step():
        step_started.set()
        step_may_end.wait()

    steps.callbacks[0] = block_step
    with LLM(moe_gguf) as llm:
        requests = llm.prepare_requests([[1]], {"max_tokens": 1}, chat=False, count=3)
        llm.submit_requests(requests[:1])
        step_started.wait()
        try:
            stream = llm.stream([2], max_tokens=1)
            stats_during_step = llm.stats()["kv"]
        finally:  # Otherwise closing the LLM after an error would wait forever for the step.
            step_may_end.set()
        for request in requests:
            request.get_reply()
        stream.reply()
        assert stats_during_step["running"] == 1
        assert stats_during_step["waiting"] == 3
        assert llm.stats()["kv"]["waiting"] == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
def test_calls_in_a_forked_child_raise_and_leave_the_parent_intact(moe_gguf, reference_llm, steps):
    step_may_end = threading.Event()
    expected = tiny.generate_uncached(reference_llm, [1])
    steps.clear()
    steps.callbacks[0] = step_may_end.wait
    with LLM(moe_gguf) as llm:
        stream = llm.stream([1], max_tokens=12, ignore_eos=True)
        calls = [
            lambda: llm.generate([1]),
            lambda: llm.stream([1]),
            lambda: llm.perplexity("x" * 20, window=8),
            lambda: llm.set_memory("1GiB"),
            lambda: next(stream),
            stream.reply,
        ]
        child_id = os.fork()
        if child_id == 0:
            error_count = 0
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(30)
                for call in calls:
                    with pytest.raises(OverspillError, match="fork"):
                        call()
                    error_count += 1
                llm.close()
            finally:
                os._exit(error_count)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child_id, 0)[1])
        step_may_end.set()
        assert (exit_code, tiny.get_tokens_and_logprobs(stream.reply())) == (len(calls), expected)
