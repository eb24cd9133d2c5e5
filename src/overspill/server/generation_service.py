"""Admits generation requests and submits them to the engine, for every API protocol."""

import asyncio
import json
import sys
import weakref
from array import array
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from typing import Any

from overspill.budget.request_memory import MemoryAccount
from overspill.engine.client import EngineClient, RequestHandle
from overspill.server.config import ApiKeyConfig
from overspill.server.errors import ApiError
from overspill.server.generation import Generation
from overspill.server.generation_request import MAX_CHOICE_COUNT, GenerationRequest
from overspill.server.metrics import PrometheusMetrics
from overspill.server.middleware.request_context import RequestContext
from overspill.server.token_formatter import TokenFormatter

_TEXT_COPY_COUNT = 8  # A string, and its escaped and encoded copies in a response.


class GenerationService:
    """The interface between the API routes and the engine. Only the event loop's thread may call it.

    `max_unfinished_count` limits the running and queued engine requests together. `default_params` has validated
    fields of `ChatParams`.
    """

    def __init__(
        self,
        engine: EngineClient,
        model_name: str,
        max_unfinished_count: int,
        default_params: Mapping[str, Any] | None = None,
    ) -> None:
        self.engine = engine
        self.model_name = model_name
        self.start_time = datetime.now(UTC)
        self.token_formatter = TokenFormatter(engine)
        self.metrics = PrometheusMetrics(engine)
        self._max_unfinished_count = max_unfinished_count
        self._default_params = default_params or {}
        self._preparing_count = 0
        self._submitted_handles: weakref.WeakSet[RequestHandle] = weakref.WeakSet()  # Must not keep outputs alive.
        # One thread, because tokenizing a long prompt temporarily takes many times the prompt's size.
        self._prepare_executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="overspill-prepare")

    async def submit_request(self, request: GenerationRequest, context: RequestContext) -> Generation:
        """Start generating. The end of the HTTP request of `context` cancels and releases every choice."""
        priority = _resolve_priority(request, context.api_key_config)
        self._check_queue_capacity(request.choice_count)
        tenant = json.dumps([context.api_key_config.tenant, request.cache_salt])
        sampling_params = request.merge_params(self._default_params) | {"priority": priority, "tenant": tenant}
        handles = await self._prepare_handles(request, sampling_params, context.memory_account)
        for handle in handles:
            handle.is_streaming = request.is_streaming
            context.cleanup.callback(handle.release)
        # The first choice of each prompt starts the other choices after its prefill.
        self.engine.submit_requests(handles[:: request.choices_per_prompt])
        self._submitted_handles.update(handles)
        return Generation(
            handles,
            request.choices_per_prompt,
            self.metrics,
            context.log_record,
            discards_output=request.discards_output,
        )

    async def encode_prompt(
        self, request: GenerationRequest, context: RequestContext, *, add_bos: bool = True
    ) -> "array[int]":
        """Return the token ids of the first prompt of `request`, which may exceed the context."""
        encode = partial(
            self.engine.encode_prompt,
            request.prompts[0],
            request.merge_params(self._default_params),
            chat=request.is_chat,
            add_bos=add_bos,
            account=context.memory_account,
        )
        return await asyncio.wrap_future(self._prepare_executor.submit(encode))

    async def decode_prompt(self, token_ids: Sequence[Any], context: RequestContext) -> str:
        """Return the text of `token_ids`. Its memory stays reserved until the HTTP request ends."""
        decode = partial(self.engine.decode_prompt, token_ids, account=context.memory_account)
        text = await asyncio.wrap_future(self._prepare_executor.submit(decode))
        await self.reserve_memory(_TEXT_COPY_COUNT * sys.getsizeof(text), "its text", context)
        return text

    async def reserve_memory(self, size_bytes: int, purpose: str, context: RequestContext) -> None:
        """Reserve request memory until the HTTP request ends. It may wait for the engine's current step."""
        allocation = await asyncio.to_thread(context.memory_account.allocate, size_bytes, purpose)
        context.cleanup.callback(allocation.release)

    def _check_queue_capacity(self, choice_count: int) -> None:
        max_choice_count = min(MAX_CHOICE_COUNT, self._max_unfinished_count)
        if choice_count > max_choice_count:
            message = f"n times the number of prompts is {choice_count}, but the limit is {max_choice_count}"
            raise ApiError(400, message, parameter="n")
        unfinished_count = self._preparing_count + sum(not handle.has_ended() for handle in self._submitted_handles)
        if unfinished_count + choice_count > self._max_unfinished_count:
            message = (
                f"the queue is full, with {unfinished_count} of at most {self._max_unfinished_count} requests: "
                "retry later"
            )
            raise ApiError(429, message, code="rate_limit_exceeded")

    async def _prepare_handles(
        self, request: GenerationRequest, sampling_params: Mapping[str, Any], account: MemoryAccount
    ) -> Sequence[RequestHandle]:
        """Validate and tokenize the prompts on another thread. They count against the queue limit meanwhile."""
        future = self._prepare_executor.submit(
            self.engine.prepare_requests,
            request.prompts,
            sampling_params,
            chat=request.is_chat,
            count=request.choices_per_prompt,
            account=account,
        )
        self._preparing_count += request.choice_count
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            future.add_done_callback(_release_prepared_handles)
            raise
        finally:
            self._preparing_count -= request.choice_count


def _resolve_priority(request: GenerationRequest, api_key_config: ApiKeyConfig) -> int:
    priority: int | None = request.sampling_params.get("priority")
    if priority is None:
        priority = api_key_config.default_priority
    min_priority = api_key_config.min_priority
    if min_priority is not None and priority < min_priority:
        message = f"priority is {priority}, but this API key's most urgent priority is {min_priority}"
        raise ApiError(403, message, parameter="priority")
    return priority


def _release_prepared_handles(future: Future[Sequence[RequestHandle]]) -> None:
    """Release the requests of a client that disconnected during their preparation. A Ray worker would keep them."""
    if future.cancelled() or future.exception():
        return
    for handle in future.result():
        handle.release()
