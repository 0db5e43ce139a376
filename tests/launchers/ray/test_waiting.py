"""What a slow start says."""

import asyncio

import pytest

import coordinator
from coordinator import GroupSpec, Ray
from coordinator.control.engine.plan import prepare
from coordinator.launchers.base import Host
from coordinator.launchers.ray import lease
from coordinator.protocol.commands import Emit
from coordinator.protocol.machine import Machine
from coordinator.protocol.messages import Heartbeat


def test_no_rank_is_said_to_start_before_it_has_a_host_and_nothing_is_said_twice():
    plan = prepare(GroupSpec(1))
    machine = Machine(1, plan.spec.timeouts, plan.settings, plan.phases)
    host = Host("ant", b"", b"", (0,), {}, None, ())
    machine.start(0)
    for now in range(60):
        if now == 12:
            machine.current.placing(now, "connecting to Ray")
        if now == 30:
            machine.placed(now, [(host.name, plan.launch(0, host))])
        machine.receive(now, 0, Heartbeat(()))
        machine.tick(now)
    said = [c.message for c in machine.commands if isinstance(c, Emit) and c.kind == "waiting"]
    assert said == ["connecting to Ray", "starting rank 0"]


async def test_a_slow_embedded_cluster_is_what_a_start_says_it_waits_for(
    ray_unconnected, monkeypatch
):
    def hear(event):
        if event.kind == "waiting":
            loop.call_soon_threadsafe(said.put_nowait, event.message)

    monkeypatch.setattr(lease, "_USUAL_WAIT", 0)
    loop, said = asyncio.get_running_loop(), asyncio.Queue()
    start = coordinator.start(GroupSpec(1), launcher=Ray("local"), on_event=hear)
    starting = asyncio.ensure_future(start)
    first = await asyncio.wait_for(said.get(), 60)
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    assert first == "starting an embedded Ray cluster"
