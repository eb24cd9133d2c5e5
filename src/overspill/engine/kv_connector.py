"""Disaggregated prefill: one engine computes a prompt's KV and streams it to the engine that decodes.

1. The decode engine starts the request as usual, which reserves its KV memory, and opens a `KvReceiveStream` with a
   `RemotePrefillRequest`. The stream is the transport, of which this module knows nothing.
2. The prefill engine runs a `PrefillOnlyRequest`. After each step it encrypts the finished pages into a bounded send
   buffer, so that earlier pages are transferred while later ones are computed.
3. The decode engine decrypts each page into the request's block table. The pages enter its prefix cache only when all
   have arrived. After any failure it prefills the prompt locally.
"""

import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, override

from overspill.backends.specs.kv_cache import BLOCK_TOKENS
from overspill.engine.outputs import FinishReason
from overspill.engine.request import BaseRequest, RequestStatus
from overspill.engine.sampler import Logits
from overspill.kv_cache.manager import KvCacheManager
from overspill.kv_cache.prefix.entry_key import PrefixEntryKey
from overspill.stats import counter, gauge
from overspill.storage.keys import compute_keyed_hash, generate_key

MIN_REMOTE_PREFILL_TOKENS = 256  # A prompt with fewer uncached tokens is prefilled locally.
# The last 1/32 of a prompt is a step of its own, since no computation overlaps the transfer of the last step's pages.
_LAST_STEP_DIVISOR = 32


@dataclass(kw_only=True)
class KvConnectorStats:
    received_prompts: int = counter()
    received_tokens: int = counter()
    received_pages: int = counter()
    received_bytes: int = counter()
    local_fallbacks: int = counter()
    sent_bytes: int = counter()
    held_bytes: int = gauge()  # In the send buffer.


class RemotePrefillRequest(NamedTuple):
    """The message in which a decode engine asks a prefill engine for KV."""

    token_ids: "array[int]"
    first_block: int  # The index of the first block that the decode engine lacks.
    tenant: str | None
    priority: int
    snapshot_positions: Sequence[int]
    cipher_key: bytes  # Used for this stream only.


class KvReceiveStream(Protocol):
    """The encrypted pages of one `RemotePrefillRequest`. Another thread fetches them, and then wakes the engine."""

    has_failed: bool  # Set once no more pages can arrive.

    def take_pages(self) -> Sequence[bytes]:
        """Remove and return the pages that have arrived, in order, without blocking."""

    def close(self, *, is_complete: bool) -> None:
        """End the transfer. `is_complete` says whether every page was received and verified."""


class PrefillOnlyRequest(BaseRequest):
    """Runs a `RemotePrefillRequest` on the prefill engine. It needs no logits, and ends when all pages are queued."""

    def __init__(self, remote_request: RemotePrefillRequest) -> None:
        super().__init__(remote_request.token_ids, logit_count=0)
        self.tenant = remote_request.tenant
        self.priority = remote_request.priority
        self.snapshot_positions = remote_request.snapshot_positions
        self.max_output_tokens = 1
        self.remote_request = remote_request
        self.stream_id = ""  # Set with `entry_keys`, once the request is running.
        self.entry_keys: list[PrefixEntryKey] = []  # One for each page to send.
        self.unsent_pages: deque[bytes] = deque()  # Encrypted, and not yet fetched by the transport.
        self.encrypted_page_count = 0
        self.encryption_s = 0.0
        self.prefill_end_time = 0.0  # From `time.perf_counter`; 0 until the whole prompt has been computed.

    @override
    def process_logits(self, logits: Logits, end_position: int, context_length: int) -> FinishReason | None:
        raise AssertionError("a prefill-only request has no logits: only the decode engine samples")


@dataclass
class _PendingReceive:
    stream: KvReceiveStream
    remote_request: RemotePrefillRequest
    stream_id: str
    entry_keys: list[PrefixEntryKey]  # One for each expected page.
    received_page_count: int = 0


class KvConnector:
    """Sends and receives KV for one engine. Set `open_stream` to receive, and `send_buffer_bytes` to send.

    Only the engine thread may call its methods, unless their docstring says otherwise.
    """

    def __init__(self, kv_cache: KvCacheManager, kv_compatibility_id: bytes) -> None:
        """`kv_compatibility_id` is equal for two engines only if they compute bit-identical KV in the same layout."""
        # Called with the request and the stream id that the prefill engine must confirm.
        self.open_stream: Callable[[RemotePrefillRequest, str], KvReceiveStream] | None = None
        self.send_buffer_bytes = 0  # The limit on all unsent pages, which may be exceeded by one page.
        self.stats = KvConnectorStats()
        self._kv_cache = kv_cache
        self._serializer = kv_cache.serializer
        self._kv_compatibility_id = kv_compatibility_id
        self._pending_receives: dict[int, _PendingReceive] = {}  # By request id.
        self._local_fallback_ids: set[int] = set()  # Requests whose transfer failed.
        self._send_lock = threading.Lock()  # Guards `unsent_pages`, `stats.held_bytes` and `stats.sent_bytes`.

    def compute_stream_id(self, remote_request: RemotePrefillRequest) -> str:
        """Return a hash of the weights, KV layout, numerics and tokens, from any thread. It authenticates each page."""
        return compute_keyed_hash(
            self._kv_compatibility_id,
            b"handover",
            self._kv_cache.weights_fingerprint,
            remote_request.token_ids.tobytes(),
            str(remote_request.first_block).encode(),
        ).hex()

    # The decode engine's side

    def request_remote_prefill(self, request: BaseRequest, cached_token_count: int) -> bool:
        """Ask another engine for a started request's KV if enough of it is uncached. Return whether it was asked."""
        request_id = request.request_id
        if not self.open_stream or request.logit_count != 1 or request_id in self._local_fallback_ids:
            return False
        end_position = self._serializer.get_remote_prefill_end(request_id)
        if end_position - cached_token_count < max(MIN_REMOTE_PREFILL_TOKENS, cached_token_count):
            return False

        first_block = cached_token_count // BLOCK_TOKENS
        remote_request = RemotePrefillRequest(
            token_ids=request.token_ids[:end_position],
            first_block=first_block,
            tenant=request.tenant,
            priority=request.priority,
            snapshot_positions=request.snapshot_positions,
            cipher_key=generate_key(),
        )
        self._serializer.begin_receive(request_id, first_block)
        stream_id = self.compute_stream_id(remote_request)
        entry_keys = self._serializer.get_page_keys(request_id, first_block, end_position)
        stream = self.open_stream(remote_request, stream_id)
        self._pending_receives[request_id] = _PendingReceive(stream, remote_request, stream_id, entry_keys)
        request.status = RequestStatus.RECEIVING_KV
        return True

    def receive_pages(self, request: BaseRequest) -> int | None:
        """Store the pages that have arrived. After the last one, return the number of tokens that have KV.

        If the transfer has failed, the request goes back to loading its cached prefix, and is prefilled locally.
        """
        request_id = request.request_id
        receive = self._pending_receives[request_id]
        if receive.stream.has_failed or not self._store_arrived_pages(request_id, receive):
            self._fall_back_to_local_prefill(request)
            return None
        if receive.received_page_count < len(receive.entry_keys):
            return None

        end_position = len(receive.remote_request.token_ids)
        self._serializer.commit_receive(request_id, receive.entry_keys, end_position)
        del self._pending_receives[request_id]
        receive.stream.close(is_complete=True)
        self.stats.received_prompts += 1
        self.stats.received_tokens += end_position - receive.remote_request.first_block * BLOCK_TOKENS
        return end_position

    def cancel_receive(self, request: BaseRequest) -> bool:
        """Forget a request that is preempted or finished. Return whether a transfer to it was in progress."""
        self._local_fallback_ids.discard(request.request_id)
        receive = self._pending_receives.pop(request.request_id, None)
        if receive is None:
            return False
        receive.stream.close(is_complete=False)
        return True

    def _store_arrived_pages(self, request_id: int, receive: _PendingReceive) -> bool:
        """Return False if a page fails authentication or cannot be stored."""
        missing_keys = receive.entry_keys[receive.received_page_count :]
        cipher_key = receive.remote_request.cipher_key
        for entry_key, page in zip(missing_keys, receive.stream.take_pages(), strict=False):
            page_name = _format_page_name(receive.stream_id, receive.received_page_count)
            if not self._serializer.deserialize_page(request_id, entry_key, page_name, cipher_key, page):
                return False
            receive.received_page_count += 1
            self.stats.received_pages += 1
            self.stats.received_bytes += len(page)
        return True

    def _fall_back_to_local_prefill(self, request: BaseRequest) -> None:
        self.cancel_receive(request)
        self._local_fallback_ids.add(request.request_id)
        self.stats.local_fallbacks += 1
        request.status = RequestStatus.LOADING_KV
        self._kv_cache.restart_sequence(request.request_id)

    # The prefill engine's side

    def truncate_range(self, request: PrefillOnlyRequest, positions: range) -> range:
        """Return the leading part of `positions` whose pages fit in the send buffer, which may be empty."""
        free_bytes = self.send_buffer_bytes - self.stats.held_bytes
        if free_bytes <= 0 or self._has_page_to_encrypt(request, positions.start):
            return range(0)
        free_block_count = max(free_bytes // max(self._kv_cache.full_attention_block_bytes, 1), 1)
        buffer_end_block = positions.start // BLOCK_TOKENS + free_block_count
        end_position = min(positions.stop, buffer_end_block * BLOCK_TOKENS)

        prompt_length = len(request.token_ids)
        last_step_block = (prompt_length - prompt_length // _LAST_STEP_DIVISOR) // BLOCK_TOKENS
        if last_step_block * BLOCK_TOKENS > positions.start:
            end_position = min(end_position, last_step_block * BLOCK_TOKENS)
        return range(positions.start, end_position)

    def send_pages(self, request: PrefillOnlyRequest) -> bool:
        """Encrypt finished pages into the send buffer while it has space. Return whether all have been encrypted."""
        start_time = time.perf_counter()
        prompt_length = len(request.token_ids)
        if not request.stream_id:
            first_block = request.remote_request.first_block
            request.entry_keys = self._serializer.get_page_keys(request.request_id, first_block, prompt_length)
            request.stream_id = self.compute_stream_id(request.remote_request)
        computed_token_count = self._serializer.get_computed_token_count(request.request_id)
        if computed_token_count == prompt_length and not request.prefill_end_time:
            request.prefill_end_time = start_time

        while self._has_page_to_encrypt(request, computed_token_count):
            is_buffer_full = self.stats.held_bytes >= self.send_buffer_bytes
            if is_buffer_full or request.is_cancelled or not self._encrypt_next_page(request):
                break
        request.encryption_s += time.perf_counter() - start_time
        if request.unsent_pages:
            request.on_update()
        return request.encrypted_page_count == len(request.entry_keys)

    def fetch_pages(self, request: PrefillOnlyRequest, max_bytes: int) -> list[bytes]:
        """Remove up to `max_bytes` of pages from the send buffer, but at least one page if there is any.

        Any thread may call it, and should then wake the engine.
        """
        pages: list[bytes] = []
        total_bytes = 0
        with self._send_lock:
            while request.unsent_pages:
                page_bytes = len(request.unsent_pages[0])
                if pages and total_bytes + page_bytes > max_bytes:
                    break
                pages.append(request.unsent_pages.popleft())
                total_bytes += page_bytes
            self.stats.held_bytes -= total_bytes
            self.stats.sent_bytes += total_bytes
        return pages

    def cancel_send(self, request: PrefillOnlyRequest) -> None:
        """Cancel `request` and discard its unsent pages. Any thread may call it."""
        with self._send_lock:
            request.is_cancelled = True
            self.stats.held_bytes -= sum(map(len, request.unsent_pages))
            request.unsent_pages.clear()

    def _has_page_to_encrypt(self, request: PrefillOnlyRequest, computed_token_count: int) -> bool:
        """Full-attention blocks are sent as they fill up. All other state is sent when the whole prompt is computed."""
        if request.encrypted_page_count == len(request.entry_keys):
            return False
        if computed_token_count == len(request.token_ids):
            return True
        if not self._kv_cache.full_attention_block_bytes:
            return False
        full_block_count = computed_token_count // BLOCK_TOKENS - request.remote_request.first_block
        return request.encrypted_page_count < full_block_count

    def _encrypt_next_page(self, request: PrefillOnlyRequest) -> bool:
        """Return False if the request's offloaded KV could not be read."""
        page_index = request.encrypted_page_count
        page = self._serializer.serialize_page(
            request.request_id,
            request.entry_keys[page_index],
            _format_page_name(request.stream_id, page_index),
            request.remote_request.cipher_key,
        )
        if page is None:
            return False
        with self._send_lock:
            if not request.is_cancelled:
                request.unsent_pages.append(page)
                self.stats.held_bytes += len(page)
        request.encrypted_page_count += 1
        return True


def _format_page_name(stream_id: str, page_index: int) -> str:
    """The name is authenticated with the page, so a page is rejected in any other stream or position."""
    return f"{stream_id} {page_index}"
