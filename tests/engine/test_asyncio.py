"""The asyncio interface: `agenerate`, `achat` and asynchronous streams."""

import asyncio

import pytest

from overspill import LLM
from overspill.errors import InputError
from tests.support import tiny


def test_concurrent_tasks_match_synchronous_calls(reference_llm):
    batch_prompts = [tiny.make_prompt(70, seed) for seed in range(3)]
    stream_prompt = tiny.make_prompt(9)

    async def read_stream():
        with reference_llm.stream(stream_prompt, max_tokens=30, ignore_eos=True) as stream:
            return "".join([text async for text in stream])

    async def run_concurrently():
        return await asyncio.gather(
            reference_llm.agenerate(batch_prompts, max_tokens=12, ignore_eos=True),
            reference_llm.achat("hello", max_tokens=9),
            read_stream(),
        )

    batch_replies, chat_reply, streamed_text = asyncio.run(run_concurrently())
    expected_batch = [tiny.generate_uncached(reference_llm, prompt) for prompt in batch_prompts]
    assert list(map(tiny.get_tokens_and_logprobs, batch_replies)) == expected_batch
    expected_chat_reply = reference_llm.chat("hello", max_tokens=9)
    assert tiny.get_tokens_and_logprobs(chat_reply) == tiny.get_tokens_and_logprobs(expected_chat_reply)
    assert streamed_text == reference_llm.generate(stream_prompt, max_tokens=30, ignore_eos=True).text


def test_invalid_prompt_raises_in_the_task(reference_llm):
    with pytest.raises(InputError, match="empty"):
        asyncio.run(reference_llm.agenerate(""))


def test_event_loop_runs_during_a_step_and_can_cancel_the_request(moe_gguf, steps):
    async def cancel_during_a_step(llm):
        loop = asyncio.get_running_loop()
        task = asyncio.create_task(llm.agenerate([1], ignore_eos=True, cache=False))

        async def cancel_task():
            task.cancel()
            await asyncio.wait([task])

        steps.callbacks[5] = lambda: asyncio.run_coroutine_threadsafe(cancel_task(), loop).result()
        await asyncio.wait([task])
        await llm.agenerate([2], max_tokens=1, cache=False)
        return task.cancelled()

    with LLM(moe_gguf) as llm:
        assert asyncio.run(cancel_during_a_step(llm))
        assert len(steps) == 7
        assert llm.stats()["kv"]["held_bytes"] == 0
