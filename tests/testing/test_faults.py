"""Each kind of fault, through the fixture and without it."""

import re
import signal

import pytest

from coordinator import GroupError, GroupSpec, Phase, SpecError, Timeouts
from coordinator.testing import Fault, InjectedError, start, start_blocking


def step(ctx):
    return ctx.rank


def numbers(ctx):
    yield from range(2)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (Fault("raise", rank=1, call="step"), ("exception", None, None)),
        (Fault("exit", rank=1, call="step"), ("exit", 0, None)),
        (Fault("exit", rank=1, call="step", exit_code=3), ("exit", 3, None)),
        (Fault("kill", rank=1, call="step"), ("exit", None, signal.SIGKILL)),
        (Fault("segfault", rank=1, call="step"), ("exit", None, signal.SIGSEGV)),
        (Fault("hang", rank=1, call="step"), ("timeout", None, None)),
        (Fault("stop", rank=1, call="step"), ("timeout", None, None)),
    ],
    ids=str,
)
def test_each_kind_does_what_it_says(start_group, fault, expected):
    timeouts = Timeouts(call=0.5 if expected[0] == "timeout" else 60)
    group = start_group.blocking(GroupSpec(2, timeouts=timeouts), faults=[fault])
    assert not fault.fired
    with pytest.raises(GroupError) as caught:
        group.call(step)
    error = caught.value
    assert (error.kind, error.exit_code, error.signal) == expected
    assert (error.ranks, error.phase, fault.fired) == ((1,), "call", True)


async def test_a_slow_rank_is_announced_and_harms_nobody(local):
    events, fault = [], Fault("slow", rank=1, phase="load", seconds=0.1)
    options = {"phases": [Phase("load", step)], "launcher": local, "on_event": events.append}
    async with start(GroupSpec(2), faults=[fault], **options) as group:
        assert group.status().ranks[1].timings["load"] >= 0.1
    notices = [(event.rank, event.message) for event in events if event.kind == "notice"]
    assert (1, "injected fault 1: slow on rank 1 in phase load") in notices


def test_a_fault_waits_for_the_nth_call_and_counts_a_stream_once(start_group):
    fault = Fault("raise", call="numbers", nth=2, error=KeyError("mine"))
    group = start_group.blocking(GroupSpec(1), faults=[fault])
    assert list(group.stream(numbers)) == [[0], [1]]
    with pytest.raises(GroupError) as caught:
        list(group.stream(numbers))
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_fault_can_strike_the_close(local):
    group = start_blocking(GroupSpec(2), faults=[Fault("raise", phase="close")], launcher=local)
    with pytest.raises(GroupError) as caught:
        group.close()
    assert (caught.value.phase, caught.value.ranks) == ("close", (0,))
    assert isinstance(caught.value.__cause__, InjectedError)


@pytest.mark.parametrize(
    ("kind", "fields", "words"),
    [
        ("segv", {"phase": "warmup"}, "kind must be one of"),
        ("kill", {}, "either phase= or call="),
        ("kill", {"phase": "warmup", "call": "step"}, "not both"),
        ("kill", {"call": step}, "must be a name"),
        ("kill", {"phase": "warmup", "rank": -1}, "rank must be"),
        ("kill", {"phase": "warmup", "nth": 2}, "a phase runs once"),
        ("slow", {"phase": "warmup", "seconds": float("nan")}, "seconds must be"),
        ("exit", {"phase": "warmup", "exit_code": 256}, "exit_code must be"),
        ("raise", {"phase": "warmup", "error": KeyError}, "an exception object"),
        ("kill", {"phase": "warmup", "error": KeyError()}, "for the kind 'raise'"),
    ],
)
def test_a_malformed_fault_is_refused(kind, fields, words):
    with pytest.raises(SpecError, match=re.escape(words)):
        Fault(kind, **fields)


@pytest.mark.parametrize(
    ("faults", "words"),
    [
        ([Fault("kill", rank=2, phase="warmup")], "from 0 to 1"),
        ([Fault("kill", rank=1, phase="warmpu")], "did you mean 'warmup'"),
        ([Fault("kill", rank=0, phase="warmup")], "this very process"),
        (Fault("kill", phase="warmup"), "must be a list"),
        (["kill:0:warmup"], "must hold Fault objects"),
    ],
)
def test_a_fault_that_cannot_strike_is_refused_before_the_start(faults, words):
    with pytest.raises(SpecError, match=words):
        start(GroupSpec(2, driver_rank=0), faults=faults)


def test_a_fault_can_be_written_as_text():
    assert Fault.parse("segfault:2:warmup") == Fault("segfault", rank=2, phase="warmup")
    assert Fault.parse("hang:0:call:a:b") == Fault("hang", call="a:b")
    for text in ("", "kill", "kill:x:warmup", "kill:-1:warmup", "kill:1:", "kill:1:a:b"):
        with pytest.raises(SpecError):
            Fault.parse(text)
