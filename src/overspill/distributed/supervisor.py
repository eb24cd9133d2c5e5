"""Starts the Ray workers, monitors them with heartbeats, and reloads those that Ray has restarted."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from overspill.distributed.messages import NodeResources, WorkerActor, WorkerConfig, WorkerReport
from overspill.distributed.placement import ClusterConfig, build_worker_configs, create_actors, should_use_gpus
from overspill.distributed.stats import KV_TRANSFER_STATS_KEY, WorkerLivenessStats
from overspill.engine.failures import ENGINE_DIED_PREFIX
from overspill.engine.model_info import ModelInfo
from overspill.errors import BudgetError, OverspillError
from overspill.sizes import MIB, format_size
from overspill.stats import to_dict

HEARTBEAT_INTERVAL_S = 0.5
_HEARTBEAT_TIMEOUT_S = 5.0
_MIN_RESTART_TIMEOUT_S = 60.0  # For Ray to start a worker's process. Loading the model has no timeout.
_CLOSE_TIMEOUT_S = 60


@dataclass
class WorkerHandle:
    """The server's view of one worker. After startup only the worker's monitor thread modifies it."""

    name: str
    actor: WorkerActor
    config: WorkerConfig
    node_id: str
    report: WorkerReport = field(init=False)  # The latest. It is first set when the worker has loaded the model.
    last_report_time: float | None = None  # None before the first report, and after a failed heartbeat.
    restart_count: int = 0

    @property
    def is_up(self) -> bool:
        last_report_time = self.last_report_time  # Read once, because the monitor thread may reset it.
        return last_report_time is not None and time.monotonic() - last_report_time < _HEARTBEAT_TIMEOUT_S

    def record_report(self, report: WorkerReport) -> None:
        self.report = report
        self.last_report_time = time.monotonic()

    def get_stats(self) -> dict[str, Any]:
        liveness = WorkerLivenessStats(is_up=self.is_up, restart_count=self.restart_count)
        return self.report.stats | to_dict(liveness)


class _KillTimer:
    """Decides when to kill a worker that fails its heartbeats. Each response starts a new timer.

    Killing an actor that Ray is still restarting makes Ray begin that restart again. A restart therefore has a longer
    timeout, which doubles after each kill, so that even the slowest restart eventually completes.
    """

    def __init__(self, response_timeout_s: float) -> None:
        self._deadline = time.monotonic() + response_timeout_s
        self._restart_timeout_s = max(response_timeout_s, _MIN_RESTART_TIMEOUT_S)
        self._is_restarting = False

    @property
    def has_expired(self) -> bool:
        return time.monotonic() > self._deadline

    def record_actor_error(self) -> None:
        """Start the restart timeout, unless it is running. Calls to a restarting actor may fail repeatedly."""
        if not self._is_restarting:
            self.record_restart()

    def record_restart(self) -> None:
        self._is_restarting = True
        self._deadline = time.monotonic() + self._restart_timeout_s
        self._restart_timeout_s *= 2


class WorkerSupervisor:
    """Owns the lifetime of the workers. Call `close` even if `start_workers` raises.

    Ray restarts a dead actor, but without its model. One monitor thread per worker detects that and loads the model
    again. It also kills a worker that is unresponsive or whose engine has died, so that Ray restarts it.

    Attributes:
        workers: The decode workers, followed by the prefill workers.
        vocabulary: The bytes of each token, by token id.
        model_info: Set by `start_workers`.
    """

    model_info: ModelInfo

    def __init__(self, config: ClusterConfig, notify: Callable[[str], None]) -> None:
        self.workers: list[WorkerHandle] = []
        self.vocabulary: list[bytes] = []
        self._config = config
        self._notify = notify
        self._actors: list[WorkerActor] = []
        self._stop_event = threading.Event()

    def start_workers(self) -> None:
        """Create the actors, and return when all of them have loaded the model."""
        use_gpus = should_use_gpus(self._config, self._notify)
        self._actors = create_actors(self._config, use_gpus=use_gpus)
        try:
            self.workers = self._create_handles(use_gpus=use_gpus)
            for worker in self.workers:  # One at a time, so that only the first one downloads and compiles.
                self._start_worker(worker)
            self.vocabulary = ray.get(self.workers[0].actor.get_vocabulary.remote())
            self.model_info = ray.get(self.workers[0].actor.get_model_info.remote())
        except RayError as error:
            last_line = str(error).strip().splitlines()[-1]
            raise OverspillError(f"a worker failed to start: {last_line:.300}") from error

    def close(self) -> None:
        """Close each worker's engine, which saves persistent KV and clears memory, and then kill the actors."""
        self._stop_event.set()
        close_refs = [worker.actor.close.remote() for worker in self.workers if worker.is_up]
        if close_refs:
            ray.wait(close_refs, num_returns=len(close_refs), timeout=_CLOSE_TIMEOUT_S)
        for actor in self._actors:
            ray.kill(actor)

    def _create_handles(self, *, use_gpus: bool) -> list[WorkerHandle]:
        memory = self._config.load_options.memory
        nodes: list[NodeResources] = ray.get([actor.get_node_resources.remote(memory) for actor in self._actors])
        worker_configs = build_worker_configs(self._config, self._actors, nodes, use_gpus=use_gpus)
        return [
            WorkerHandle(self._config.get_worker_name(index), actor, worker_configs[index], nodes[index].node_id)
            for index, actor in enumerate(self._actors)
        ]

    def _start_worker(self, worker: WorkerHandle) -> None:
        self._notify(f"Loading {worker.name} with {format_size(worker.config.load_kwargs['memory'])}")
        if error := _load_model(worker):
            raise _restate_budget_error(error, worker)
        worker.record_report(ray.get(self._request_report(worker)))
        threading.Thread(target=self._monitor_worker, args=(worker,), name="overspill-monitor", daemon=True).start()

    def _request_report(self, worker: WorkerHandle) -> Any:
        """Return a Ray object reference. Only the first worker reports its expert layers, which /stats shows."""
        return worker.actor.get_report.remote(include_expert_layers=worker is self.workers[0])

    def _monitor_worker(self, worker: WorkerHandle) -> None:
        response_timeout_s = self._config.progress_timeout_s + _HEARTBEAT_TIMEOUT_S
        kill_timer = _KillTimer(response_timeout_s)
        while not self._stop_event.wait(HEARTBEAT_INTERVAL_S):
            try:
                report = ray.get(self._request_report(worker), timeout=_HEARTBEAT_TIMEOUT_S)
                if report is None:  # The actor has no model, so Ray has restarted it.
                    kill_timer = _KillTimer(response_timeout_s)  # The restart is complete, even if the load raises.
                    self._reload_worker(worker)
                else:
                    self._handle_report(worker, report)
                kill_timer = _KillTimer(response_timeout_s)
            except RayError as error:
                worker.last_report_time = None
                if isinstance(error, RayActorError):  # The process has died or is unreachable, as opposed to slow.
                    kill_timer.record_actor_error()
                if kill_timer.has_expired and not self._stop_event.is_set():
                    _restart_actor(worker)
                    kill_timer.record_restart()

    def _handle_report(self, worker: WorkerHandle, report: WorkerReport) -> None:
        if _has_incompatible_streams(report) and not _has_incompatible_streams(worker.report):
            self._notify(f"{worker.name} prefills locally: a prefill worker has a different model, CPU, GPU or version")
        worker.record_report(report)
        failure = report.stats["failure"]
        if failure and failure.startswith(ENGINE_DIED_PREFIX):
            _restart_actor(worker)

    def _reload_worker(self, worker: WorkerHandle) -> None:
        """Load the model on a restarted actor. After a failure, wait before the next heartbeat tries again."""
        worker.last_report_time = None
        node_id = ray.get(worker.actor.get_node_resources.remote(None)).node_id
        self._notify(f"{worker.name} has died, and is loading the model again")
        error: OverspillError | None
        if node_id != worker.node_id and any(other.node_id == node_id for other in self.workers):
            error = BudgetError("its machine is gone, and other workers use the whole budget of its new machine")
        else:
            error = _load_model(worker)
        if error:
            self._notify(f"{worker.name} cannot load: {error}")
            self._stop_event.wait(self._config.progress_timeout_s)
            return
        worker.node_id = node_id
        worker.restart_count += 1


def _load_model(worker: WorkerHandle) -> OverspillError | None:
    error: OverspillError | None = ray.get(worker.actor.load_model.remote(worker.config))
    return error


def _restart_actor(worker: WorkerHandle) -> None:
    ray.kill(worker.actor, no_restart=False)


def _has_incompatible_streams(report: WorkerReport) -> bool:
    return bool(report.stats[KV_TRANSFER_STATS_KEY].get("refused_headers"))


def _restate_budget_error(error: OverspillError, worker: WorkerHandle) -> OverspillError:
    """If the worker's share of the budget is too small, return an error that names the machine's --memory."""
    if not isinstance(error, BudgetError) or not error.min_budget_bytes:
        return error
    layout = worker.config.machine_layout
    share_size = format_size(worker.config.load_kwargs["memory"])
    machine_mib = layout.compute_machine_bytes(error.min_budget_bytes) // MIB
    machine_name = "this machine" if layout.has_server else "its machine"
    return BudgetError(
        f"{worker.name} gets {share_size}, but needs {error.min_budget_bytes // MIB} MiB, "
        f"so {layout.worker_count} on {machine_name} need --memory {machine_mib}MiB"
    )
