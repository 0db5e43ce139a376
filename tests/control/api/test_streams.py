"""Streams that are shared, dropped or left early."""

import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from coordinator import GroupSpec
from coordinator.control.api.requests import CallRequest
from coordinator.protocol.messages import Action
from tests.support import PATIENCE


def count(ctx):
    try:
        yield from itertools.count()
    finally:
        ctx.state["closed"] = True


@pytest.fixture
def group(start_group):
    return start_group.blocking(GroupSpec(2, process_group="none"))


def race(monkeypatch, action, first, second):
    """Their results, with `second` starting just as `first` is about to send `action`."""
    send, paused, done = CallRequest.send, threading.Event(), threading.Event()

    def send_late(request, sink):
        if request.action == action and not paused.is_set():
            paused.set()
            done.wait(0.2)  # Long enough for `second`, unless it is made to wait for us.
        return send(request, sink)

    monkeypatch.setattr(CallRequest, "send", send_late)
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(first)
        assert paused.wait(PATIENCE)
        late = second()
        done.set()
        return early.result(PATIENCE), late


def test_a_stream_closed_from_another_thread_just_ends(group, monkeypatch):
    stream = group.stream(count)
    items, _ = race(monkeypatch, Action.NEXT, lambda: list(stream), stream.close)
    assert items == [[number] * 2 for number in range(len(items))]
    assert group.call(lambda ctx: ctx.state) == [{"closed": True}] * 2


def test_two_threads_share_one_generator(group, monkeypatch):
    stream = group.stream(count)
    items = race(monkeypatch, Action.OPEN, stream.__next__, stream.__next__)
    assert sorted(items) == [[0, 0], [1, 1]]


def test_a_stream_that_only_the_collector_frees_is_closed(group):
    cycle = [group.stream(count)]
    cycle.append(cycle)
    assert next(cycle[0]) == [0, 0]
    del cycle
    gc.collect()
    assert group.call(lambda ctx: ctx.state) == [{"closed": True}] * 2
