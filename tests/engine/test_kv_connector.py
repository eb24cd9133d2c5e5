"""Disaggregated prefill between two engines in this process, over a transport that the tests control."""

from contextlib import contextmanager

import pytest

from overspill import LLM
from overspill.distributed.worker_engine import WorkerEngine
from overspill.engine.kv_connector import PrefillOnlyRequest
from tests.support import tiny
from tests.support.gpu import assert_same_output, generate_tokens, load_on_gpu
from tests.support.polling import wait_until

PROMPT = tiny.make_prompt(400)


class InProcessTransport:
    """Connects two engines. It is also the `KvReceiveStream` of the latest transfer, and delivers one page per poll."""

    def __init__(self, prefiller, decoder):
        self.prefiller = prefiller
        self.remote_requests = []
        self.prefill_request = None
        self.has_failed = False
        self.is_paused = False
        self.intercept_page = lambda page_number, page: page  # Pages are numbered from 1.
        self._page_count = 0
        for llm in {prefiller, decoder}:
            llm.enable_kv_transfer()
        prefiller.kv_connector.send_buffer_bytes = 1 << 20
        decoder.kv_connector.open_stream = self.open_stream

    def open_stream(self, remote_request, stream_id):
        self.remote_requests.append(remote_request)
        self.prefill_request = PrefillOnlyRequest(remote_request)
        self.has_failed = False
        self._page_count = 0
        self.prefiller.submit_requests([self.prefill_request])
        return self

    def take_pages(self):
        pages = [] if self.is_paused else self.prefiller.kv_connector.fetch_pages(self.prefill_request, max_bytes=0)
        self.prefiller.wake()
        self._page_count += len(pages)
        return [self.intercept_page(self._page_count, page) for page in pages]

    def close(self, *, is_complete):
        self.prefiller.kv_connector.cancel_send(self.prefill_request)


@contextmanager
def connect_engines(path, prefiller_path=None, **options):
    """Yield a decode engine and its transport. Afterwards, check that neither engine holds any KV for a request."""
    with (
        WorkerEngine(prefiller_path or path, prefill_chunk=100, **options) as prefiller,
        WorkerEngine(path, **options) as decoder,
    ):
        yield decoder, InProcessTransport(prefiller, decoder)
        for llm in (prefiller, decoder):
            wait_until(lambda llm=llm: not llm.stats()["kv"]["running"])
            assert llm.kv_connector.stats.held_bytes == 0
            wait_until(lambda llm=llm: not llm.stats()["kv"]["blocks"])


def assert_transfer_counts(llm, *, received, fallbacks):
    assert llm.kv_connector.stats.received_prompts == received
    assert llm.kv_connector.stats.local_fallbacks == fallbacks


def assert_matches_reference(reply, reference_llm, prompt):
    assert tiny.get_tokens_and_logprobs(reply) == tiny.generate_uncached(reference_llm, prompt)


@pytest.mark.parametrize("length", [257, 321, 400])
def test_every_kv_type_is_transferred_exactly_and_then_cached(state_variant, length):
    directory, reference_llm = state_variant
    prompt = PROMPT[:length]
    with connect_engines(directory) as (decoder, transport):
        assert_matches_reference(generate_tokens(decoder, prompt, 12), reference_llm, prompt)
        assert_transfer_counts(decoder, received=1, fallbacks=0)
        assert decoder.stats()["engine"]["computed_tokens"] == 12

        second_reply = generate_tokens(decoder, prompt, 12)
        assert_matches_reference(second_reply, reference_llm, prompt)
        assert second_reply.cached_tokens == length - 1
        assert len(transport.remote_requests) == 1


def test_short_prompts_are_prefilled_locally_and_only_missing_blocks_are_sent(state_variant):
    directory, reference_llm = state_variant
    with connect_engines(directory) as (decoder, transport):
        first_reply = generate_tokens(decoder, PROMPT[:130], 1, tenant="a", priority=3)
        assert transport.remote_requests == []

        prompt = PROMPT[:130] + first_reply.token_ids + PROMPT[:300]
        assert_matches_reference(generate_tokens(decoder, prompt, 12, tenant="a", priority=3), reference_llm, prompt)
        (remote_request,) = transport.remote_requests
        assert (remote_request.first_block, remote_request.tenant, remote_request.priority) == (2, "a", 3)


def test_next_turn_of_a_conversation_reuses_the_transferred_kv(state_variant):
    directory, _ = state_variant
    messages = [{"role": "user", "content": "x" * 300}]
    with connect_engines(directory) as (decoder, transport):
        decoder.chat(messages, max_tokens=1)
        second_reply = decoder.chat([*messages, {"role": "user", "content": "More"}], max_tokens=1)
        assert len(transport.remote_requests) == 1
        assert second_reply.cached_tokens >= 256


@pytest.mark.parametrize("fault", ["corrupt_page", "stream_failure"])
def test_failed_transfer_caches_nothing_and_falls_back_to_local_prefill(state_variant, fault):
    def inject_fault(page_number, page):
        assert not decoder.stats()["kv"]["pages"]
        if fault == "stream_failure":
            transport.has_failed = True
        return page[:-1] + bytes([page[-1] ^ 1]) if page_number == 2 else page

    directory, reference_llm = state_variant
    with connect_engines(directory) as (decoder, transport):
        transport.intercept_page = inject_fault
        assert_matches_reference(generate_tokens(decoder, PROMPT, 12), reference_llm, PROMPT)
        assert_transfer_counts(decoder, received=0, fallbacks=1)
        assert decoder.kv_connector.stats.received_pages == 1


def test_kv_from_different_weights_is_rejected(moe_directory, tmp_path):
    other_directory = tiny.save_safetensors(tiny.build_random_model("granitemoe", seed=1), tmp_path)
    with connect_engines(moe_directory, other_directory) as (decoder, transport), LLM(moe_directory) as reference_llm:
        assert tiny.generate_uncached(decoder, PROMPT) == tiny.generate_uncached(reference_llm, PROMPT)
        assert_transfer_counts(decoder, received=0, fallbacks=1)
        remote_request = transport.remote_requests[0]
        prefiller_stream_id = transport.prefiller.kv_connector.compute_stream_id(remote_request)
        assert prefiller_stream_id != decoder.kv_connector.compute_stream_id(remote_request)


def test_kv_from_a_copy_of_the_model_is_accepted(moe_gguf, reference_llm, tmp_path):
    copy_path = tmp_path / "copy.gguf"
    copy_path.write_bytes(moe_gguf.read_bytes())
    with connect_engines(moe_gguf, copy_path) as (decoder, _):
        assert tiny.generate_uncached(decoder, PROMPT) == tiny.generate_uncached(reference_llm, PROMPT)
        assert_transfer_counts(decoder, received=1, fallbacks=0)


def test_full_send_buffer_pauses_prefill_and_cancellation_frees_both_engines(moe_gguf):
    with connect_engines(moe_gguf) as (decoder, transport):
        prefiller = transport.prefiller
        transport.is_paused = True
        prefiller.kv_connector.send_buffer_bytes = 40_000  # A page has 24 KiB.
        with decoder.stream(PROMPT):
            wait_until(lambda: transport.prefill_request and len(transport.prefill_request.unsent_pages) == 2)
            assert prefiller.stats()["kv"]["blocks"] == 2 * 3
            assert generate_tokens(prefiller, [1], 30).token_ids  # 30 steps in which the prefill could have continued.
            assert len(transport.prefill_request.unsent_pages) == 2
            assert prefiller.stats()["engine"]["computed_tokens"] == 128 + 30
        wait_until(transport.prefill_request.has_ended)


def test_high_priority_request_preempts_one_that_is_receiving_kv(moe_gguf, reference_llm):
    def submit_during_first_transfer(page_number, page):
        if page_number == 2 and len(transport.remote_requests) == 1:
            decoder.submit_requests(urgent_requests)
        return page

    with connect_engines(moe_gguf, max_running=1) as (decoder, transport):
        transport.intercept_page = submit_during_first_transfer
        urgent_requests = decoder.prepare_requests([[1, 2, 3]], {"max_tokens": 2, "priority": -1}, chat=False)
        assert_matches_reference(generate_tokens(decoder, PROMPT, 12), reference_llm, PROMPT)
        assert len(transport.remote_requests) == 2
        assert decoder.stats()["kv"]["preemptions"] == 1


@pytest.mark.parametrize("options", [{"kv_offload": "layer"}, {"kv_offload": 0.5}], ids=str)
def test_offloaded_kv_is_sent_and_received(moe_gguf, reference_llm, options):
    with connect_engines(moe_gguf, **options) as (decoder, transport):
        generate_tokens(transport.prefiller, PROMPT)  # Its blocks then come from the cache, and are offloaded at once.
        assert_matches_reference(generate_tokens(decoder, PROMPT, 12), reference_llm, PROMPT)
        assert_transfer_counts(decoder, received=1, fallbacks=0)


def test_token_eviction_transfers_only_the_kv_before_the_first_scored_token(moe_gguf):
    with (
        WorkerEngine(moe_gguf) as prefiller,
        WorkerEngine(moe_gguf, kv_budget=64) as decoder,
        LLM(moe_gguf, kv_budget=64) as reference_llm,
    ):
        transport = InProcessTransport(prefiller, decoder)
        assert tiny.generate_uncached(decoder, PROMPT) == tiny.generate_uncached(reference_llm, PROMPT)
        assert len(transport.remote_requests[0].token_ids) == 400 - 32
        assert_transfer_counts(decoder, received=1, fallbacks=0)


def test_gpu_engine_sends_and_receives(tmp_path, fast_gpu, monkeypatch):
    """One engine is both the prefiller and the decoder, since the simulation has one GPU."""
    monkeypatch.setattr("overspill.engine.kv_connector.MIN_REMOTE_PREFILL_TOKENS", 64)
    monkeypatch.setattr("tests.support.gpu.LLM", WorkerEngine)
    monkeypatch.setattr(WorkerEngine, "_transfer_page_count", 0)
    directory = tiny.save_safetensors(tiny.build_random_model("llama", num_hidden_layers=1), tmp_path)
    with load_on_gpu(directory) as gpu_llm, LLM(directory, device="cpu") as cpu_llm:
        InProcessTransport(gpu_llm, gpu_llm)
        assert_same_output(generate_tokens(gpu_llm, PROMPT[:80], cache=False), generate_tokens(cpu_llm, PROMPT[:80]))
        assert_transfer_counts(gpu_llm, received=1, fallbacks=0)
