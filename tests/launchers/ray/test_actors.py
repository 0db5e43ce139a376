"""Ranks in the user's own actors."""

import os
import sys
import threading

import pytest
import ray

import coordinator
from coordinator import GroupError, GroupSpec, Phase, RayActors, SpecError, Timeouts
from coordinator.launchers.ray.actors import ActorLease
from coordinator.launchers.ray.remote import describe_actor
from tests.launchers.ray.support import failure, is_gone, total
from tests.ray_fixtures import Tenant
from tests.support import wait_until, wait_until_dead

pytestmark = pytest.mark.usefixtures("ray_cluster")


def inside(handles, function, *args):
    return ray.get([handle.__ray_call__.remote(function, *args) for handle in handles], timeout=60)


def footprint(_actor):
    import torch
    import torch.distributed as dist

    rng = torch.get_rng_state().numpy().tobytes()
    return (
        dict(os.environ),
        torch.get_default_dtype(),
        rng,
        dist.is_initialized(),
        id(sys.excepthook),
    )


def our_threads(_actor):
    return [thread.name for thread in threading.enumerate() if "coordinator" in thread.name]


def test_the_actor_is_the_worker_serves_its_own_calls_and_is_left_as_it_was(ray_actors):
    launcher = ray_actors(2, kill=True)
    before = inside(launcher.handles, footprint)
    spec = GroupSpec(2, dtype="float64", seed=7, env={"FLAVOUR": "mint"})
    with coordinator.start_blocking(spec, launcher=launcher) as group:
        pids = ray.get([handle.ping.remote() for handle in launcher.handles])
        assert group.call("ping") == pids == [rank.pid for rank in group.status().ranks]
        assert group.call(total) == [3, 3]
    assert inside(launcher.handles, footprint) == before


def test_with_kill_off_actors_blocked_in_gloo_are_freed_for_the_next_group(ray_actors):
    def leave_the_other_waiting(ctx):
        import torch.distributed as dist

        if ctx.rank == 1:
            raise ValueError("not today")
        dist.barrier()

    launcher = ray_actors(2)
    before = inside(launcher.handles, footprint)
    earlier = inside(launcher.handles, our_threads)
    error = failure(GroupSpec(2), launcher=launcher, phases=[Phase("odd", leave_the_other_waiting)])
    assert (error.kind, error.ranks) == ("exception", (1,))
    assert inside(launcher.handles, footprint) == before
    wait_until(lambda: inside(launcher.handles, our_threads) == earlier)
    with coordinator.start_blocking(GroupSpec(2), launcher=launcher) as group:
        assert group.call(total) == [3, 3]


def test_an_async_actor_can_be_a_rank_and_an_abort_kills_it_though_ray_would_restart_it(
    ray_cluster,
):
    @ray.remote(max_restarts=-1, max_task_retries=-1)
    class Engine:
        async def answer(self):
            return 42

    launcher = ray_cluster.on_actors([handle := Engine.remote()], kill=True)
    group = coordinator.start_blocking(GroupSpec(1), launcher=launcher)
    assert group.call("answer") == [42]
    pid = group.status().ranks[0].pid
    (child,) = group.call(lambda ctx: os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "600"))
    with pytest.raises(GroupError):
        group.call(lambda ctx: 1 / 0)
    assert is_gone(pid)
    wait_until_dead([child])
    with pytest.raises(ray.exceptions.ActorDiedError):
        ray.get(handle.answer.remote(), timeout=30)


def test_a_private_group_opens_beside_a_trainers_default_group(ray_actors, tmp_path):
    def join(actor, rank):
        import torch.distributed as dist

        dist.init_process_group(
            "gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=2
        )

    def train(_actor):
        import torch
        import torch.distributed as dist

        dist.all_reduce(gradient := torch.ones(1))
        return int(gradient)

    def leave(_actor):
        import torch.distributed as dist

        dist.destroy_process_group()

    trainer = ray_actors(2).handles
    ray.get(
        [actor.__ray_call__.remote(join, rank) for rank, actor in enumerate(trainer)], timeout=60
    )
    try:
        error = failure(GroupSpec(3, driver_rank=0), launcher=ray_actors(2, kill=True))
        assert (error.kind, error.ranks) == ("mismatch", (1, 2))
        assert "world size 2, and this group's is 3" in error.summary
        assert 'process_group="private"' in str(error)

        spec = GroupSpec(3, driver_rank=0, process_group="private")
        with coordinator.start_blocking(spec, launcher=ray_actors(2)) as group:
            assert group.call(total) == [6, 6, 6]
            assert inside(trainer, train) == [2, 2]
        with (
            pytest.raises(GroupError),
            coordinator.start_blocking(spec, launcher=ray_actors(2)) as group,
        ):
            group.call(lambda ctx: total(ctx) if ctx.rank else 1 / 0)
        assert inside(trainer, train) == [2, 2]
    finally:
        inside(trainer, leave)


def test_the_wrong_number_of_handles_or_a_repeated_one_is_a_spec_error(ray_actors):
    launcher = ray_actors(2)
    with pytest.raises(SpecError, match="handles has 2 actors, but world_size is 3"):
        coordinator.start_blocking(GroupSpec(3), launcher=launcher)
    with pytest.raises(SpecError, match="which with driver_rank takes 1"):
        coordinator.start_blocking(GroupSpec(2, driver_rank=0), launcher=launcher)
    with pytest.raises(SpecError, match=r"handles\[0\] and handles\[2\] are one actor"):
        RayActors([*launcher.handles, launcher.handles[0]])


def test_an_actor_that_lists_itself_is_told_to_be_the_driver_rank(ray_cluster):
    def start_on_myself(_actor):
        launcher = RayActors([ray.get_runtime_context().current_actor])
        coordinator.start_blocking(GroupSpec(1), launcher=launcher)

    with pytest.raises(SpecError, match="make it the driver_rank"):
        inside(ray_cluster.actors(1), start_on_myself)


def test_a_dead_actor_is_named_and_the_others_are_spared(ray_cluster):
    (alive,), dead = ray_cluster.actors(1), ray.remote(Tenant).remote()
    ray.kill(dead)
    error = failure(GroupSpec(2), launcher=RayActors([alive, dead]))
    assert (error.kind, error.phase, error.ranks) == ("exit", "launch", (1,))
    assert "the actor for rank 1 is dead" in error.summary
    assert ray.get(alive.ping.remote(), timeout=30)


def test_a_busy_actor_is_named_at_the_deadline_and_nobody_is_killed(ray_cluster, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    handles = ray_cluster.actors(2)
    busy = handles[1].__ray_call__.remote(lambda _: gate.read_text())
    with gate.open("w"):
        spec = GroupSpec(2, timeouts=Timeouts(phases={"launch": 1}))
        error = failure(spec, launcher=RayActors(handles))
    assert (error.kind, error.phase, error.ranks) == ("timeout", "launch", (1,))
    assert "busy in a method" in str(error)
    assert ray.get(busy, timeout=30) == ""
    with coordinator.start_blocking(GroupSpec(2), launcher=ray_cluster.on_actors(handles)) as group:
        assert group.call(total) == [3, 3]


def test_an_actor_in_one_group_is_refused_by_another_and_the_first_lives(ray_actors):
    with coordinator.start_blocking(GroupSpec(2), launcher=ray_actors(2)) as group:
        error = failure(GroupSpec(1), launcher=ray_actors(1, kill=True))
        assert error.kind == "placement"
        assert "one rank at a time" in error.summary
        assert group.call(total) == [3, 3]


def test_actors_that_all_wait_for_each_other_are_freed_though_none_dies(ray_actors):
    def wait_for_the_other(ctx):
        import torch
        import torch.distributed as dist

        dist.recv(torch.empty(1), 1 - ctx.rank)

    launcher = ray_actors(2)
    earlier = list(map(len, inside(launcher.handles, our_threads)))
    spec = GroupSpec(2, timeouts=Timeouts(phases={"odd": 0.5}))
    assert (
        failure(spec, launcher=launcher, phases=[Phase("odd", wait_for_the_other)]).phase == "odd"
    )

    def none_is_left():
        now = map(len, inside(launcher.handles, our_threads))
        return all(count <= before for count, before in zip(now, earlier, strict=True))

    wait_until(none_is_left, 10)


def test_an_actor_that_turns_busy_before_it_attaches_is_spared(ray_cluster, tmp_path, monkeypatch):
    def occupy_then_attach(lease):
        busy.append(handle.__ray_call__.remote(lambda _: gate.read_text()))
        attach(lease)

    os.mkfifo(gate := tmp_path / "gate")
    (handle,), busy, attach = ray_cluster.actors(1), [], ActorLease._attach
    coordinator.start_blocking(GroupSpec(1), launcher=ray_cluster.on_actors([handle])).close()
    monkeypatch.setattr(ActorLease, "_attach", occupy_then_attach)
    spec = GroupSpec(1, timeouts=Timeouts(phases={"launch": 1.5}))
    launcher = ray_cluster.on_actors([handle], kill=True)
    others = launcher._pool._idle[1:]
    error = failure(spec, launcher=launcher)
    assert (error.kind, error.ranks, len(busy)) == ("timeout", (0,), 1)
    assert launcher._pool._idle == others  # Its attach may yet run, so that agent serves no more.
    gate.write_text("")
    assert not ray.get(handle.__ray_call__.remote(describe_actor), timeout=30).hosts_a_rank
