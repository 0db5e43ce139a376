"""The public surface, as a user's type checker sees it. mypy checks this file; nothing runs it.

Each `type: ignore` marks a mistake that must be caught: mypy reports an ignore that is not needed.
"""

import functools
import math
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, assert_type

import torch

import coordinator
from coordinator import (
    BlockingGroup,
    CallError,
    Event,
    FailureKind,
    Group,
    GroupError,
    GroupSpec,
    Hold,
    Hosts,
    Inspection,
    Local,
    Phase,
    RankContext,
    RankStatus,
    Ray,
    RayActors,
    Reply,
    Status,
    Supervisor,
    Timeouts,
    testing,
)
from coordinator.testing import Fault, StartGroup

SPEC = GroupSpec(
    tensor_parallel=2,
    dtype=torch.bfloat16,
    timeouts=Timeouts(call=math.inf, phases={"worker": 60}),
    env=lambda rank: {"SHARD": str(rank)},
)


class Shard:
    def __init__(self, ctx: RankContext, model: str = "gpt2") -> None:
        assert_type(ctx.device, torch.device)
        assert_type(ctx.tp.all_reduce(torch.ones(1)), torch.Tensor)
        assert_type(ctx.pp, coordinator.Communicators)
        assert_type(ctx.pp.ranks, tuple[int, ...])
        torch.distributed.barrier(ctx.world.cpu_group)
        ctx.progress(f"loading {model}")


def count(ctx: RankContext, limit: int) -> Iterator[int]:
    yield from range(limit)


async def ask_a_peer(ctx: RankContext) -> None:
    with ctx.peers.hold() as hold:
        assert_type(hold, Hold)
        await assert_type(ctx.peers.call(0, "generate", "Hello"), Reply)


def show(event: Event) -> None:
    assert_type(event.error, GroupError | None)


def group_of_one(launcher: coordinator.Launcher) -> coordinator.Starting:
    return coordinator.start(GroupSpec(1), launcher=launcher)


async def embed(actors: list[Any]) -> None:
    worker = functools.partial(Shard, model="gpt2")
    phases = [Phase("greet", ask_a_peer, after="worker")]
    async with Local(preload=["json"]) as launcher:
        assert_type(launcher, Local)
        starting = coordinator.start(SPEC, worker=worker, phases=phases, launcher=launcher)
        assert_type(group_of_one(launcher), coordinator.Starting)
        assert_type(starting.status().ranks[0], RankStatus)
        async with starting as group:
            submitted: Future[Any] = group.submit("generate", "Hello")
            assert_type(submitted.result(), Any)
            assert_type(await group.inspect(), Inspection)
            await group.options(reply_from=0, recover=(ValueError,)).call_each(count, [(1,), (2,)])
            async with group.stream(count, 3) as items:
                async for _ in assert_type(items, coordinator.Stream):
                    pass
    assert_type(await coordinator.start(SPEC, launcher=Hosts("head", 2, job_id="7")), Group)
    assert_type(await coordinator.start(SPEC, launcher=RayActors(actors), on_event=show), Group)


def embed_without_a_loop() -> None:
    try:
        with coordinator.start_blocking(SPEC, worker=Shard, launcher=Ray("auto")) as group:
            assert_type(group, BlockingGroup)
            list(group.options(ranks=[0], timeout=5).stream(count, 3))
    except CallError as error:
        assert_type(error.errors[0], BaseException)
    except GroupError as error:
        assert_type(error.kind, FailureKind)
        assert_type(error.ranks, tuple[int, ...])


async def supervise() -> None:
    async with Supervisor(SPEC, worker=Shard, max_restarts=math.inf, standby=1) as supervisor:
        assert_type(await supervisor.ready(standby=True), Group)
        assert_type(supervisor.standbys, tuple[Status, ...])
        calls = assert_type(supervisor.options(retries=1, wait=5), coordinator.SupervisorCalls)
        assert_type(calls.stream(count, 3), coordinator.Stream)
        await supervisor.call(lambda ctx: ctx.keep("key", dict))
        await supervisor.replace(worker=Shard)
        assert_type(supervisor.status(), Status)
        assert_type(supervisor.last_error, GroupError | None)
        assert_type(supervisor.restarts, int)


async def inject(start_group: StartGroup) -> None:
    faults = [Fault("kill", rank=1, call="generate"), Fault.parse("hang:0:warmup")]
    assert_type(await start_group(SPEC, worker=Shard, faults=faults), Group)
    assert_type(start_group.blocking(SPEC, on_event=show), BlockingGroup)
    assert_type(await testing.start(SPEC, faults=faults), Group)
    assert_type(testing.start_blocking(SPEC, faults=faults), BlockingGroup)


def mistakes(start_group: StartGroup, ctx: RankContext, event: Event) -> object:
    return [
        coordinator.strat,  # type: ignore[attr-defined]
        testing.Falt,  # type: ignore[attr-defined]
        ctx.tp.allreduce,  # type: ignore[attr-defined]
        GroupSpec(device="gpu"),  # type: ignore[arg-type]
        Fault("segv", phase="warmup"),  # type: ignore[arg-type]
        start_group(SPEC, workers=Shard),  # type: ignore[call-arg]
        start_group.blocking(SPEC, launcher="ray"),  # type: ignore[arg-type]
        event.kind == "done",  # type: ignore[comparison-overlap]
    ]
