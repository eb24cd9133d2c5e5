"""Implements `EngineClient` for a cluster, by routing each request to a decode worker."""

import secrets
from array import array
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, cast

import ray
import xxhash
from ray.exceptions import RayError

from overspill.budget.free_memory import resolve_memory_budget
from overspill.budget.request_memory import MemoryAccount, RequestMemoryPool
from overspill.distributed.machine_budget import compute_server_request_bytes, describe_server_remedy
from overspill.distributed.remote_request import WORKER_DIED_MESSAGE, RemoteRequest, RemoteRequestGroup
from overspill.distributed.supervisor import HEARTBEAT_INTERVAL_S, WorkerHandle, WorkerSupervisor
from overspill.engine.request_sizes import measure_json
from overspill.errors import BudgetError, InputError, OverspillError

_ROUTING_PREFIX_LENGTH = 256  # In characters, or in tokens for a prompt of token ids.


class ClusterClient:
    """Presents the workers of a started `supervisor` as one engine. `EngineClient` documents the methods."""

    def __init__(self, supervisor: WorkerSupervisor, request_memory: RequestMemoryPool) -> None:
        self.request_memory = request_memory
        self.model_info = supervisor.model_info
        self._workers = supervisor.workers
        self._decode_workers = [worker for worker in supervisor.workers if not worker.config.is_prefill_worker]
        self._vocabulary = supervisor.vocabulary

    @property
    def context(self) -> int:
        return min(int(worker.report.stats["kv"]["context"]) for worker in self._decode_workers)

    @property
    def failure(self) -> str | None:
        """The cluster has failed only if all its decode workers have."""
        failures: list[str | None] = [
            worker.report.stats["failure"] if worker.is_up else WORKER_DIED_MESSAGE for worker in self._decode_workers
        ]
        return failures[0] if all(failures) else None

    def token_bytes(self, token_id: int) -> bytes:
        return self._vocabulary[token_id]

    def stats(self) -> dict[str, Any]:
        """Return the first decode worker's stats, with every worker's under `workers`, as of the last heartbeat."""
        stats_by_worker = {worker.name: worker.get_stats() for worker in self._workers}
        return stats_by_worker[self._decode_workers[0].name] | {"workers": stats_by_worker}

    def expert_layers(self) -> list[dict[str, Any]]:
        return list(self._decode_workers[0].report.expert_layers)

    def encode_prompt(
        self, prompt: Any, sampling: Mapping[str, Any], *, chat: bool, add_bos: bool, account: MemoryAccount
    ) -> "array[int]":
        _check_nesting(prompt, sampling)
        worker = self._select_decode_worker(None, None)
        result_ref = worker.actor.encode_prompt.remote(prompt, sampling, chat, add_bos)
        return cast("array[int]", _wait_for_result(worker, result_ref))

    def decode_prompt(self, token_ids: Sequence[Any], *, account: MemoryAccount) -> str:
        worker = self._select_decode_worker(None, None)
        return cast("str", _wait_for_result(worker, worker.actor.decode_prompt.remote(token_ids)))

    def prepare_requests(
        self, prompts: Sequence[Any], sampling: Mapping[str, Any], *, chat: bool, count: int, account: MemoryAccount
    ) -> list[RemoteRequest]:
        _check_nesting(prompts, sampling)
        worker = self._select_decode_worker(sampling.get("tenant"), _get_routing_prefix(prompts, is_chat=chat))
        group_id = secrets.token_hex(16)
        result_ref = worker.actor.prepare_requests.remote(group_id, prompts, sampling, chat, count)
        prepared_requests = _wait_for_result(worker, result_ref)
        try:
            return RemoteRequestGroup(worker.actor, group_id, prepared_requests, account).requests
        except BudgetError:
            worker.actor.release_requests.remote(group_id)
            raise

    def submit_requests(self, requests: Sequence[RemoteRequest]) -> None:
        requests[0].group.submit_requests([request.index for request in requests])

    def _select_decode_worker(self, tenant: str | None, routing_prefix: object) -> WorkerHandle:
        """Select by hash, so that each turn of a conversation reaches the worker that has its prefix cached.

        If that worker is down, select the next one that is up.
        """
        routing_key = ascii((tenant, routing_prefix)).encode()
        preferred_index = xxhash.xxh3_64_intdigest(routing_key) % len(self._decode_workers)
        for worker in self._decode_workers[preferred_index:] + self._decode_workers[:preferred_index]:
            if worker.is_up:
                return worker
        raise OverspillError(WORKER_DIED_MESSAGE)


def create_server_request_memory(memory: str | int | None) -> RequestMemoryPool:
    """Return the pool for bodies and outputs in the server's process. `memory` is the value of --memory."""
    request_bytes = compute_server_request_bytes(resolve_memory_budget(memory))
    return RequestMemoryPool(request_bytes, describe_server_remedy)


def _check_nesting(*arguments: Any) -> None:
    """The worker validates its arguments, but pickling them comes first and is recursive."""
    if measure_json(arguments).is_too_deep:
        raise InputError("the request has more than 64 levels of nested JSON")


def _get_routing_prefix(prompts: Sequence[Any], *, is_chat: bool) -> object:
    """Return the part of the first prompt that stays the same in every turn of a conversation."""
    if not prompts:
        return None
    if not is_chat:
        return prompts[0][:_ROUTING_PREFIX_LENGTH]
    return list(takewhile(lambda message: message.get("role") != "assistant", prompts[0]))


def _wait_for_result(worker: WorkerHandle, result_ref: Any) -> Any:
    """Return the result of a call to `worker`. Raises the error that it returns, or one if the worker goes down."""
    try:
        while True:
            ready_refs, _ = ray.wait([result_ref], timeout=HEARTBEAT_INTERVAL_S)
            if ready_refs:
                break
            if not worker.is_up:
                raise OverspillError(WORKER_DIED_MESSAGE)
        result = ray.get(result_ref)
    except RayError as error:
        raise OverspillError(WORKER_DIED_MESSAGE) from error
    if isinstance(result, OverspillError):
        raise result
    return result
