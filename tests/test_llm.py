"""The public `LLM` class: generation, streams, budgets, failures and cleanup."""

import gc
import json
import os
import shutil
import threading

import pytest

from overspill import LLM, OverspillError, platform
from overspill.errors import BudgetError, CheckpointError, ContextError, InputError
from overspill.memory.arena import Arena, view_host_memory
from overspill.platform import AioQueue, UncachedFile
from tests.support import tiny

HELLO_MESSAGES = [{"role": "user", "content": "Hello"}]


def assert_matches_reference(llm, reference_llm, prompt):
    assert tiny.generate_uncached(llm, prompt) == tiny.generate_uncached(reference_llm, prompt)


def test_streamed_text_concatenates_to_the_reply(reference_llm):
    for seed in range(10):  # The output is random bytes, so UTF-8 sequences are split across tokens and truncated.
        sampling = {"max_tokens": 40, "temperature": 3.0, "seed": seed}
        stream = reference_llm.stream(HELLO_MESSAGES, **sampling)
        assert "".join(stream) == stream.reply().text == reference_llm.chat("Hello", **sampling).text


def test_chat_applies_the_template_and_generate_does_not(reference_llm):
    expected = tiny.get_tokens_and_logprobs(reference_llm.generate("user: Hello<end>assistant:", max_tokens=5))
    assert tiny.get_tokens_and_logprobs(reference_llm.chat(HELLO_MESSAGES, max_tokens=5)) == expected
    batch_replies = reference_llm.chat([HELLO_MESSAGES, "Hello"], max_tokens=5)
    assert list(map(tiny.get_tokens_and_logprobs, batch_replies)) == [expected, expected]


def test_control_token_in_a_message_is_tokenized_as_text(reference_llm):
    expected_token_count = reference_llm.chat("12345", max_tokens=1).prompt_tokens
    assert reference_llm.chat("<end>", max_tokens=1).prompt_tokens == expected_token_count


def test_reply_ends_before_a_stop_string(reference_llm):
    sampling = {"max_tokens": 200, "temperature": 3.0, "seed": 1, "ignore_eos": True}
    full_text = reference_llm.generate("x", **sampling).text
    character_pairs = (full_text[index : index + 2] for index in range(20, len(full_text)))
    stop_string = next(filter(str.isascii, character_pairs))
    reply = reference_llm.generate("x", stop=[stop_string], **sampling)
    assert reply.text == full_text[: full_text.index(stop_string)]
    assert reply.finish_reason == "stop"


def test_generation_config_sets_eos_tokens_and_sampling_defaults(moe_directory, tmp_path):
    directory = shutil.copytree(moe_directory, tmp_path / "model")
    sampling = {"temperature": 4.0, "top_k": 9}
    with LLM(directory) as llm:
        greedy_output = tiny.generate_uncached(llm, [7], seed=3)
        sampled_output = tiny.generate_uncached(llm, [7], seed=3, **sampling)
    assert sampled_output != greedy_output
    sampled_ids, _ = sampled_output
    eos_token_id = sampled_ids[4]
    generation_config = {"do_sample": True, "eos_token_id": [0, eos_token_id], **sampling}
    (directory / "generation_config.json").write_text(json.dumps(generation_config))

    with LLM(directory) as llm:
        assert tiny.generate_uncached(llm, [7], seed=3) == sampled_output
        assert tiny.generate_uncached(llm, [7], temperature=0) == greedy_output
        reply = llm.generate([7], seed=3)
    assert reply.token_ids == sampled_ids[: sampled_ids.index(eos_token_id) + 1]
    assert reply.finish_reason == "stop"


def test_context_length_truncates_a_reply_and_rejects_a_long_prompt(moe_gguf):
    with LLM(moe_gguf, context=70) as llm:
        reply = llm.generate(tiny.make_prompt(66), max_tokens=999, ignore_eos=True)
        assert (len(reply.token_ids), reply.finish_reason) == (4, "length")
        for prompt in (tiny.make_prompt(70), "x" * 70):
            with pytest.raises(ContextError, match=r"70 tokens.*--context"):
                llm.generate(prompt)
    with pytest.raises(InputError, match="512"):
        LLM(moe_gguf, context=513)


@pytest.mark.parametrize("prompt", ["", [], [-1], [len(tiny.VOCAB)], [1.5], None, b"bytes", [[1], []]])
def test_invalid_prompt_is_rejected(reference_llm, prompt):
    with pytest.raises(InputError):
        reference_llm.generate(prompt)


def test_closing_a_stream_cancels_its_request_and_frees_its_blocks(reference_llm):
    page_count = reference_llm.stats()["kv"]["pages"]
    with reference_llm.stream([5], cache=False, ignore_eos=True, temperature=2, seed=0) as stream:
        pass
    assert stream.reply().finish_reason == "cancelled"
    kv_stats = reference_llm.stats()["kv"]
    assert kv_stats["running"] == 0
    assert kv_stats["pages"] == page_count


@pytest.mark.usefixtures("small_slabs")
def test_close_fails_unfinished_requests_and_erases_and_releases_everything(moe_gguf, monkeypatch):
    mapped_sizes = {}  # By address.
    nonzero_flags = []  # For each unmapped range, whether it still held data.
    original_map = Arena._map
    original_unmap = Arena._unmap

    def map_and_record(arena, size_bytes):
        address = original_map(arena, size_bytes)
        mapped_sizes[address] = size_bytes
        return address

    def check_and_unmap(arena, address):
        nonzero_flags.append(any(view_host_memory(address, mapped_sizes.pop(address))))
        original_unmap(arena, address)

    monkeypatch.setattr(Arena, "_map", map_and_record)
    monkeypatch.setattr(Arena, "_unmap", check_and_unmap)
    initial_threads = set(threading.enumerate())
    llm = tiny.load_with_min_memory(moe_gguf, 1, threads=3)
    tiny.generate_uncached(llm, tiny.make_prompt(100))
    streams = [llm.stream([5], ignore_eos=True) for _ in range(40)]
    llm.close()
    with pytest.raises(OverspillError, match="closed"):
        list(streams[-1])
    with pytest.raises(OverspillError, match="closed"):
        llm.generate([5])
    assert mapped_sizes == {}
    assert set(nonzero_flags) == {False}
    assert set(threading.enumerate()) <= initial_threads


def test_unreferenced_llm_closes_after_its_last_stream(moe_gguf, reference_llm):
    initial_threads = set(threading.enumerate())
    stream = LLM(moe_gguf).stream([5], max_tokens=20)
    gc.collect()
    assert "".join(stream) == reference_llm.generate([5], max_tokens=20).text
    del stream
    gc.collect()
    assert set(threading.enumerate()) <= initial_threads


def test_two_models_run_independently_in_one_process(moe_directory, granite, tmp_path):
    llama = tiny.build_random_model("llama")
    with LLM(moe_directory) as granite_llm, LLM(tiny.save_safetensors(llama, tmp_path)) as llama_llm:
        with llama_llm.stream([1], ignore_eos=True):
            assert tiny.measure_max_logprob_error(granite_llm, granite, tiny.make_prompt(9)) < 0.01
        granite_llm.close()
        assert tiny.measure_max_logprob_error(llama_llm, llama, tiny.make_prompt(9)) < 0.01


def test_experts_are_preloaded_when_they_all_fit(moe_gguf):
    with LLM(moe_gguf) as llm:
        preloaded_bytes = llm.stats()["experts"]["bytes_read"]
        tiny.generate_uncached(llm, tiny.make_prompt(99))
        expert_stats = llm.stats()["experts"]
    assert expert_stats["misses"] == 0
    assert expert_stats["bytes_read"] == preloaded_bytes


@pytest.mark.usefixtures("small_slabs")
def test_repeated_request_has_no_misses_with_mixed_expert_sizes(moe_gguf):
    with tiny.load_with_min_memory(moe_gguf, 2, context=64, expert_policy="lru", prefetch=False) as llm:
        tiny.generate_uncached(llm, tiny.make_prompt(40))
        tiny.generate_uncached(llm, [9], 1)
        earlier_stats = llm.stats()["experts"]
        tiny.generate_uncached(llm, [9], 1)
        assert earlier_stats["evictions"] > 0
        assert llm.stats()["experts"]["misses"] == earlier_stats["misses"]


def test_default_budget_follows_free_memory_and_rejects_too_little(moe_gguf, monkeypatch):
    monkeypatch.setattr(platform, "get_available_memory_bytes", lambda: 1000 << 20)
    with LLM(moe_gguf) as llm:
        assert llm.stats()["budget_bytes"] == 800 << 20
    monkeypatch.setattr(platform, "get_available_memory_bytes", lambda: 100 << 20)
    with pytest.raises(BudgetError, match="free memory"):
        LLM(moe_gguf)


@pytest.mark.usefixtures("small_slabs")
def test_reported_minimum_budget_is_minimal_and_fits_the_full_context(moe_gguf):
    with pytest.raises(BudgetError):
        tiny.load_with_min_memory(moe_gguf, -1)
    with tiny.load_with_min_memory(moe_gguf) as llm:
        replies = llm.generate([tiny.make_prompt(llm.context - 9), tiny.make_prompt(400)], ignore_eos=True)
        assert [reply.prompt_tokens + len(reply.token_ids) for reply in replies] == [512, 512]


@pytest.mark.usefixtures("small_slabs")
def test_replaced_or_overwritten_checkpoint_never_mixes_weights(moe_gguf, reference_llm, tmp_path):
    model_path = shutil.copy(moe_gguf, tmp_path / "model.gguf")
    replacement_path = tmp_path / "replacement.gguf"
    replacement_path.write_bytes(bytes(model_path.stat().st_size))
    link_path = tmp_path / "link"
    with tiny.load_with_min_memory(model_path) as llm:
        os.link(model_path, link_path)
        replacement_path.replace(model_path)
        assert_matches_reference(llm, reference_llm, tiny.make_prompt(50))
        with link_path.open("r+b") as file:
            file.write(bytes(1 << 20))
        with pytest.raises(CheckpointError, match="changed while it was in use"):
            llm.generate(tiny.make_prompt(50))


@pytest.mark.usefixtures("small_slabs")
def test_read_error_fails_the_request_but_not_the_engine(moe_gguf, reference_llm, monkeypatch):
    def raise_io_error(*arguments):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(AioQueue, "try_open", lambda: None)
    with tiny.load_with_min_memory(moe_gguf, 1) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(UncachedFile, "read_into", raise_io_error)
            with pytest.raises(CheckpointError, match=r"cannot read .*moe\.gguf.*Input/output error"):
                llm.generate(tiny.make_prompt(50))
        assert_matches_reference(llm, reference_llm, tiny.make_prompt(50))


@pytest.mark.usefixtures("small_slabs")
def test_generation_works_without_linux_only_calls(moe_gguf, reference_llm, monkeypatch, tmp_path):
    expected = tiny.generate_uncached(reference_llm, tiny.make_prompt(50))
    for name in ("os.O_DIRECT", "os.preadv", "os.posix_fadvise", "os.sched_getaffinity", "mmap.MADV_HUGEPAGE"):
        monkeypatch.delattr(name, raising=False)
    monkeypatch.setattr(platform.memory, "PROC_DIRECTORY", tmp_path)
    monkeypatch.setattr("sys.platform", "freebsd")
    with tiny.load_with_min_memory(moe_gguf) as llm, LLM(moe_gguf) as default_budget_llm:
        assert tiny.generate_uncached(llm, tiny.make_prompt(50)) == expected
        assert tiny.generate_uncached(default_budget_llm, tiny.make_prompt(50)) == expected
        assert llm.stats()["peak_rss_bytes"] > 50 << 20


@pytest.mark.usefixtures("small_slabs")
def test_context_length_grows_with_memory_and_can_be_filled(tmp_path):
    model = tiny.build_random_model("granitemoe", max_position_embeddings=10**6, head_dim=128)
    directory = tiny.save_safetensors(model, tmp_path)
    min_memory_mib = tiny.get_min_memory_mib(directory)
    context_lengths = []
    with LLM(directory, disk=0) as llm:
        for spare_mib in range(24):
            llm.set_memory(f"{min_memory_mib + spare_mib}MiB")
            context_lengths.append(llm.context)
            if spare_mib % 8 == 0:
                tiny.generate_uncached(llm, tiny.make_prompt(300), 1)
                token_ids, _ = tiny.generate_uncached(llm, tiny.make_prompt(llm.context - 2))
                assert len(token_ids) == 2
    assert context_lengths == sorted(set(context_lengths))
