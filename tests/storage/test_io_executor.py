"""Tasks run exactly once, also when no thread can be started."""

import threading
from unittest.mock import Mock

import pytest

from overspill.storage.io_executor import IoExecutor


def test_task_runs_once_on_the_caller_if_no_thread_can_be_started(monkeypatch):
    executor = IoExecutor(1, "test")
    task = Mock(side_effect=OSError("bad sector"))
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError("can't start new thread")))
        future = executor.submit(task)
    with pytest.raises(OSError, match="bad sector"):
        future.result(timeout=0)
    executor.submit(Mock()).result()  # Its thread first takes the item that the failed submission left in the queue.
    executor.close()
    task.assert_called_once()


def test_closing_cancels_queued_tasks():
    executor = IoExecutor(1, "test")
    is_cancelled = threading.Event()
    executor.submit(lambda: is_cancelled.wait(30))
    task = Mock()
    future = executor.submit(task)
    future.add_done_callback(lambda _: is_cancelled.set())
    executor.close(cancels_queued=True)
    assert future.cancelled()
    task.assert_not_called()
