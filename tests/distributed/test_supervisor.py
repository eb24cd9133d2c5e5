"""When `WorkerSupervisor` kills a worker. Ray and the clock are simulated."""

import importlib.util
import math
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from overspill.distributed.messages import WorkerReport

PROGRESS_TIMEOUT_S = 3
SIMULATION_DURATION_S = 3600
NODE_ID = "node"
HEALTHY_REPORT = WorkerReport({"failure": None, "handover": {}}, [])


class RayError(Exception):
    pass


class RayActorError(RayError):
    pass


class SimulatedActor:
    """A worker that has just died or hung. It also replaces the supervisor's `ray`, `time` and stop event.

    As in Ray, each kill begins a new restart, even during a restart. The restarts take `restart_durations_s` in turn,
    and the last duration repeats.
    """

    def __init__(self, restart_durations_s, *, is_hung=False, load_s=1, load_crash_count=0):
        self.current_time = 0.0
        self.kill_times = []
        self._restart_durations_s = list(restart_durations_s)
        self._load_s = load_s
        self._load_crash_count = load_crash_count
        self._is_hung = is_hung
        self._has_model = True
        self._restart_end_time = 0.0
        self.get_report = _make_remote_method(lambda: HEALTHY_REPORT if self._has_model else None)
        self.get_node_resources = _make_remote_method(lambda: SimpleNamespace(node_id=NODE_ID))
        self.load_model = _make_remote_method(self._load_model)
        if not is_hung:
            self._begin_restart()

    def get(self, method, timeout=None):
        if self._is_hung:
            self.current_time += timeout
            raise RayError("timeout")
        if self.current_time < self._restart_end_time:
            raise RayActorError("the actor is restarting")
        return method()

    def kill(self, actor, no_restart):
        self.kill_times.append(self.current_time)
        self._begin_restart()

    def monotonic(self):
        return self.current_time

    def wait(self, timeout_s):
        self.current_time += timeout_s
        return self.is_set()

    def is_set(self):
        return self.current_time > SIMULATION_DURATION_S

    def _begin_restart(self):
        self._is_hung = False
        self._has_model = False
        self._restart_end_time = self.current_time + self._restart_durations_s[0]
        self._restart_durations_s = self._restart_durations_s[1:] or self._restart_durations_s

    def _load_model(self):
        self.current_time += self._load_s
        if self._load_crash_count:
            self._load_crash_count -= 1
            self._begin_restart()
            raise RayActorError("the process has died")
        self._has_model = True


def _make_remote_method(method):
    return SimpleNamespace(remote=lambda *args, **kwargs: method)


@pytest.fixture
def supervisor(monkeypatch):
    """A private copy of the module. Importing the real Ray would change `sys.path` and the RSS for all other tests."""
    monkeypatch.setitem(sys.modules, "ray", MagicMock())
    monkeypatch.setitem(sys.modules, "ray.exceptions", SimpleNamespace(RayError=RayError, RayActorError=RayActorError))
    monkeypatch.setitem(sys.modules, "overspill.distributed.placement", MagicMock())
    spec = importlib.util.find_spec("overspill.distributed.supervisor")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def assert_worker_recovers(supervisor, monkeypatch):
    def run_monitor(actor):
        monkeypatch.setattr(supervisor, "ray", actor)
        monkeypatch.setattr(supervisor, "time", actor)
        worker = supervisor.WorkerHandle("prefill-0", actor, config=None, node_id=NODE_ID)
        worker.record_report(HEALTHY_REPORT)
        config = SimpleNamespace(progress_timeout_s=PROGRESS_TIMEOUT_S)
        worker_supervisor = supervisor.WorkerSupervisor(config, notify=lambda message: None)
        worker_supervisor.workers = [worker]
        worker_supervisor._stop_event = actor
        worker_supervisor._monitor_worker(worker)
        assert worker.is_up
        assert worker.restart_count == 1

    return run_monitor


def test_restart_longer_than_the_progress_timeout_is_not_interrupted(assert_worker_recovers):
    actor = SimulatedActor([50])
    assert_worker_recovers(actor)
    assert actor.kill_times == []


def test_hung_worker_is_killed_once_after_the_progress_timeout(assert_worker_recovers):
    actor = SimulatedActor([50], is_hung=True)
    assert_worker_recovers(actor)
    (kill_time,) = actor.kill_times
    assert PROGRESS_TIMEOUT_S < kill_time < 15


def test_restart_timeout_doubles_until_the_restart_completes(assert_worker_recovers):
    actor = SimulatedActor([200])
    assert_worker_recovers(actor)
    assert actor.kill_times == pytest.approx([60, 180], abs=2)


def test_hung_restart_is_killed(assert_worker_recovers):
    actor = SimulatedActor([math.inf, 1])
    assert_worker_recovers(actor)
    assert len(actor.kill_times) == 1


@pytest.mark.parametrize("load_crash_count", [0, 1])
def test_model_load_does_not_count_against_any_timeout(assert_worker_recovers, load_crash_count):
    actor = SimulatedActor([1], load_s=1000, load_crash_count=load_crash_count)
    assert_worker_recovers(actor)
    assert actor.kill_times == []
