"""The prefix cache: what counts as a hit, which entries are evicted, and that a hit never changes the output."""

import pytest

from overspill import LLM, Policy
from overspill.errors import BudgetError, ContextError, InputError
from overspill.sizes import KIB
from overspill.storage.keys import compute_keyed_hash
from tests.support import model_variants, tiny
from tests.support.tiny import generate_uncached, get_tokens_and_logprobs, make_prompt

OUTPUT_TOKENS = 9
PAGE_BYTES = 3 * 64 * 128  # Of the tiny Granite: layers, tokens in a block, and bytes in a token.


class NewestFirstPolicy(Policy):
    def score(self, keys):
        return -self.ledger.age(keys)


def generate_reply(llm, prompt, **options):
    return llm.generate(prompt, max_tokens=OUTPUT_TOKENS, ignore_eos=True, **options)


def test_next_turn_reuses_the_prompt_and_the_output_bit_exactly(state_variant):
    directory, reference_llm = state_variant
    first_prompt = make_prompt(150)
    with LLM(directory) as llm:
        first_reply = generate_reply(llm, first_prompt)
        second_prompt = first_prompt + first_reply.token_ids + make_prompt(30, seed=1)
        second_reply = generate_reply(llm, second_prompt)
        repeated_reply = generate_reply(llm, first_prompt)
    assert first_reply.cached_tokens == 0
    assert second_reply.cached_tokens == 158
    assert repeated_reply.cached_tokens >= 128
    assert get_tokens_and_logprobs(second_reply) == generate_uncached(reference_llm, second_prompt, OUTPUT_TOKENS)
    expected = generate_uncached(reference_llm, first_prompt, OUTPUT_TOKENS)
    assert get_tokens_and_logprobs(first_reply) == expected
    assert get_tokens_and_logprobs(repeated_reply) == expected


@pytest.mark.parametrize("variant", ["gpt_oss", "qwen3_5_moe", "gemma4_moe"])
def test_edited_history_reuses_every_message_before_the_edit(tmp_path, steps, variant):
    roles = ["user", "assistant", "user", "assistant", "user"]
    history = [{"role": role, "content": f"message {index} " * 6} for index, role in enumerate(roles)]
    with LLM(tiny.save_safetensors(model_variants.build_variant(variant), tmp_path)) as llm:
        llm.chat(history, max_tokens=1)
        assert len(steps) == 1  # Snapshots do not split the prefill.
        for edited_index in (4, 1, 3):
            unchanged_messages = history[:edited_index]
            messages = [*unchanged_messages, history[edited_index] | {"content": "something else"}]
            reply = llm.chat(messages, max_tokens=OUTPUT_TOKENS)
            # The template gives each message one token for each character, and an end token.
            unchanged_token_count = sum(
                len(f"{message['role']}: {message['content']}") + 1 for message in unchanged_messages
            )
            assert reply.cached_tokens >= unchanged_token_count
            uncached_reply = llm.chat(messages, max_tokens=OUTPUT_TOKENS, cache=False)
            assert get_tokens_and_logprobs(reply) == get_tokens_and_logprobs(uncached_reply)


def test_retry_resumes_a_cancelled_prefill(state_variant, steps):
    directory, reference_llm = state_variant
    prompt = make_prompt(450)
    streams = []
    with LLM(directory, prefill_chunk=100) as llm:
        steps.callbacks[0] = lambda: streams.append(llm.stream(prompt, max_tokens=1))
        steps.callbacks[3] = lambda: streams[0].close()
        llm.generate([1], max_tokens=1)
        assert streams[0].reply().finish_reason == "cancelled"
        retry_reply = generate_reply(llm, prompt)
    assert retry_reply.cached_tokens == 300
    assert get_tokens_and_logprobs(retry_reply) == generate_uncached(reference_llm, prompt, OUTPUT_TOKENS)


@pytest.mark.usefixtures("small_slabs")
@pytest.mark.parametrize("kv_memory", [None, "128KiB"])
def test_tenants_share_no_prefix_in_memory_or_on_disk(moe_gguf, kv_memory):
    with LLM(moe_gguf, kv_memory=kv_memory, recovery="swap") as llm:
        replies = [generate_reply(llm, make_prompt(200), tenant=tenant) for tenant in ("a", "b", "", "a", "b")]
        assert [reply.cached_tokens for reply in replies] == [0, 0, 0, 192, 192]
        assert (llm.stats()["kv"]["bytes_read"] > 0) == (kv_memory is not None)


def test_keyed_hash_separates_its_fields():
    assert compute_keyed_hash(b"key", b"test", b"ab", b"c") != compute_keyed_hash(b"key", b"test", b"a", b"bc")


def test_uncached_request_neither_reads_nor_leaves_entries(state_variant):
    directory, _ = state_variant
    prompt = make_prompt(200)
    with LLM(directory) as llm:
        generate_reply(llm, prompt, cache=False)
        assert llm.stats()["kv"]["held_bytes"] == 0
        assert llm.stats()["kv"]["pages"] == 0
        assert generate_reply(llm, prompt, cache=True).cached_tokens == 0
        assert generate_reply(llm, prompt, cache=False).cached_tokens == 0


@pytest.mark.usefixtures("small_slabs")
def test_entry_is_written_once_and_only_when_evicted(moe_gguf):
    written_bytes = []
    with LLM(moe_gguf, kv_memory="128KiB", recovery="swap") as llm:
        for seed in (0, 1, 0, 1, 0, 1):
            generate_reply(llm, make_prompt(200, seed))
            written_bytes.append(llm.stats()["kv"]["bytes_written"])
    assert 0 == written_bytes[0] < written_bytes[1] < written_bytes[3] == written_bytes[5] < 8.1 * PAGE_BYTES


@pytest.mark.usefixtures("small_slabs")
@pytest.mark.parametrize(
    ("policy", "expected_cached_tokens"),
    [(None, 0), ("lfu", 64), ("hybrid", 64), ("weighted", 64), (NewestFirstPolicy, 64)],
)
def test_prefix_policy_decides_whether_an_old_frequent_prefix_is_kept(moe_gguf, policy, expected_cached_tokens):
    with LLM(moe_gguf, kv_memory=6 * PAGE_BYTES, disk=0, prefix_policy=policy) as llm:
        for seed in (0, 0, 0, 0, 1, 2):
            generate_reply(llm, make_prompt(100, seed))
        llm.generate(make_prompt(100, seed=3), max_tokens=1, cache=False)
        assert generate_reply(llm, make_prompt(100, seed=0)).cached_tokens == expected_cached_tokens


@pytest.mark.usefixtures("small_slabs")
def test_lowering_the_budget_evicts_idle_entries_to_disk(moe_gguf):
    with LLM(moe_gguf, context=512, recovery="swap") as llm:
        for seed in range(8):
            generate_reply(llm, make_prompt(500, seed))
        initial_stats = llm.stats()["kv"]
        assert initial_stats["bytes_written"] == 0
        llm.set_memory(f"{tiny.get_min_memory_mib(moe_gguf, context=512)}MiB")
        assert llm.stats()["kv"]["held_bytes"] < initial_stats["held_bytes"] / 4
        assert generate_reply(llm, make_prompt(500, seed=0)).cached_tokens == 448


@pytest.mark.usefixtures("small_slabs")
def test_sliding_window_runs_a_long_context_in_little_memory(tmp_path):
    model = model_variants.build_variant("mistral", sliding_window=70, max_position_embeddings=4096)
    directory = tiny.save_safetensors(model, tmp_path)
    prompt = make_prompt(4000)
    with LLM(directory, kv_memory="400KiB") as llm, LLM(directory) as reference_llm:
        assert llm.context == 4096
        reply = generate_reply(llm, prompt)
        assert get_tokens_and_logprobs(reply) == generate_uncached(reference_llm, prompt, OUTPUT_TOKENS)
        assert llm.stats()["kv"]["peak_bytes"] <= 400 * KIB


@pytest.mark.usefixtures("small_slabs")
def test_kv_memory_limits_the_context_without_a_disk(moe_gguf):
    with LLM(moe_gguf, kv_memory="64KiB", disk=0) as llm, pytest.raises(ContextError, match=r"128 tokens.*--kv-memory"):
        llm.generate(make_prompt(128))
    with pytest.raises(BudgetError, match=r"--kv-memory is 64 KiB.*context of 500.*1MiB"):
        LLM(moe_gguf, kv_memory="64KiB", context=500, disk=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recovery": "never"}, "auto, swap or recompute"),
        ({"prefix_policy": "next-use"}, "prefix policy"),
        ({"disk": "lots"}, "not a size"),
        ({"key_file": "key"}, "--persist"),
        ({"persist": True, "disk": 0}, "--disk"),
    ],
)
def test_invalid_prefix_options_are_rejected(moe_gguf, options, message):
    with pytest.raises(InputError, match=message):
        LLM(moe_gguf, **options)


def test_policy_exception_fails_its_requests_but_not_the_engine(moe_gguf):
    class RaisingPolicy(NewestFirstPolicy):
        def touch(self, keys):
            raise ZeroDivisionError

    with LLM(moe_gguf, prefix_policy=RaisingPolicy) as llm:
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                generate_reply(llm, [make_prompt(70), make_prompt(70, seed=1)])
