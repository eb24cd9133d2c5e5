"""Composition of events."""

from concurrent.futures import Future
from unittest.mock import Mock

import pytest

from overspill.errors import StorageError
from overspill.memory.events import CompletedEvent, EventGroup, FutureEvent


def test_event_group_is_done_when_all_its_events_are():
    future = Future()
    group = EventGroup([CompletedEvent(), FutureEvent(future)])
    assert not group.is_done()
    future.set_result(None)
    assert group.is_done()


def test_event_group_waits_for_every_event_and_raises_the_first_error():
    events = [Mock(), Mock(), Mock()]
    events[0].wait.side_effect = StorageError("first")
    events[1].wait.side_effect = StorageError("second")
    with pytest.raises(StorageError, match="first"):
        EventGroup(events).wait()
    for event in events:
        event.wait.assert_called_once()
