"""The `Ray` launcher on one node."""

import asyncio
import os
import threading

import psutil
import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import coordinator
from coordinator import GroupError, GroupSpec, Ray, SpecError, Timeouts
from coordinator.launchers.ray.bundles.reservation import remove_placement_group
from tests.launchers.ray.support import (
    failure,
    live_actors,
    live_placement_groups,
    program,
    total,
    variable,
    wait_until_gone,
)
from tests.ray_fixtures import CLUSTER_CPUS
from tests.support import wait_until

pytestmark = pytest.mark.usefixtures("ray_cluster")


def lineage(group):
    """The pids of a rank's agent, keeper and Ray actor."""
    return [process.pid for process in psutil.Process(group.status().ranks[0].pid).parents()[:3]]


def sharing(warm, **arguments):
    """A launcher with these arguments and `warm`'s agents, which saves a cold start."""
    launcher = Ray(preload=warm.preload, **arguments)
    launcher._pool = warm._agents()
    return launcher


def test_a_group_runs_in_its_runtime_env_and_the_callers_directory_and_gives_everything_back(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    actors = live_actors()
    launcher = Ray(runtime_env={"env_vars": {"FLAVOUR": "mint", "OMP_NUM_THREADS": "3"}})
    with coordinator.start_blocking(GroupSpec(2), launcher=launcher) as group:
        assert group.call(total) == [3, 3]
        assert group.call(variable, "FLAVOUR") == ["mint", "mint"]
        assert group.call(variable, "OMP_NUM_THREADS") == ["3", "3"]
        assert group.call(lambda ctx: os.getcwd()) == [str(tmp_path)] * 2
        assert len(live_placement_groups()) == 1
        ours = [*lineage(group), *(rank.pid for rank in group.status().ranks)]
    assert not live_placement_groups()
    wait_until(lambda: live_actors() <= actors)
    wait_until_gone(ours)


def test_a_held_launcher_keeps_its_agent_across_a_failure_but_not_the_reservation(ray_launcher):
    with (
        pytest.raises(GroupError),
        coordinator.start_blocking(GroupSpec(2), launcher=ray_launcher) as group,
    ):
        first = lineage(group)
        group.call(lambda ctx: 1 / 0)
    assert not live_placement_groups()
    with coordinator.start_blocking(GroupSpec(2), launcher=ray_launcher) as group:
        assert lineage(group) == first


@pytest.mark.long
def test_groups_that_share_a_launcher_each_have_an_actor_whose_death_is_theirs_alone(ray_launcher):
    """One that died while idle is replaced. The error for a later death waits for the sweep."""
    with coordinator.start_blocking(GroupSpec(2), launcher=ray_launcher) as survivor:
        pool = ray_launcher._agents()
        dead = pool.make(ray.get_runtime_context().get_node_id())
        ray.kill(dead.actor)
        pool._idle.insert(0, dead._replace(warm=True))
        doomed = coordinator.start_blocking(GroupSpec(1), launcher=ray_launcher)
        assert not pool._idle or pool._idle[0].actor is not dead.actor

        rank, ours = doomed.status().ranks[0].pid, lineage(doomed)
        agent, keeper, actor = map(psutil.Process, ours)
        slow = threading.Timer(1, keeper.resume)  # As when ranks have much memory to give back.
        keeper.suspend()
        wait_until(lambda: keeper.status() == psutil.STATUS_STOPPED)
        psutil.Process(rank).suspend()  # Or it would end itself.
        agent.kill()
        actor.kill()  # As Ray's memory monitor may.
        slow.start()
        with pytest.raises(GroupError) as caught:
            doomed.wait()
        assert not psutil.pid_exists(rank)
        assert caught.value.ranks == () or caught.value.kind == "unreachable"
        slow.join()
        wait_until_gone(ours)
        assert survivor.call(total) == [3, 3]


def test_the_callers_placement_group_is_used_and_never_removed(ray_launcher):
    reserved = ray.util.placement_group([{"CPU": 1}] * 2)
    launcher = sharing(ray_launcher, placement_group=reserved)
    with pytest.raises(SpecError, match="has 2 bundles, but world_size is 3"):
        coordinator.start_blocking(GroupSpec(3), launcher=launcher)
    with pytest.raises(SpecError, match="no GPU for ranks 0-1"):
        coordinator.start_blocking(GroupSpec(2, device="cuda"), launcher=launcher)
    with pytest.raises(SpecError, match="ranks_per_node or placement_group, not both"):
        Ray(placement_group=reserved, ranks_per_node=1)
    with coordinator.start_blocking(GroupSpec(2), launcher=launcher) as group:
        assert group.call(total) == [3, 3]
        assert live_placement_groups() == {reserved.id.hex()}
    assert live_placement_groups() == {reserved.id.hex()}
    ray.util.remove_placement_group(reserved)
    error = failure(GroupSpec(2), launcher=launcher)
    assert error.kind == "placement"
    assert "has been removed" in error.summary


def test_bundles_that_do_not_fit_the_group_are_a_spec_error():
    reserved = ray.util.placement_group([{"CPU": 1}] * 3)
    mistakes = {
        None: r"has 3 bundles, but world_size is 2.* bundles=range\(1, 3\)",
        (1,): "bundles has length 1, but world_size is 2",
        (1, 3): "bundles has 3, but placement_group's last is 2",
        (1, 1): "bundle 1 more than once, for ranks 0-1, but it has 1 CPU",
    }
    try:
        for bundles, named in mistakes.items():
            launcher = Ray(placement_group=reserved, bundles=bundles)
            with pytest.raises(SpecError, match=named):
                coordinator.start_blocking(GroupSpec(2), launcher=launcher)
    finally:
        remove_placement_group(reserved)


def test_placement_groups_that_are_withdrawn_at_once_leave_nothing_reserved():
    for _ in range(100):
        remove_placement_group(ray.util.placement_group([{"CPU": 1}] * 3))
    everything = ray.util.placement_group([{"CPU": CLUSTER_CPUS}])
    try:
        assert everything.wait(60)
    finally:
        remove_placement_group(everything)


@pytest.mark.long
def test_a_caller_in_bundle_0_runs_ranks_in_the_others_and_leaves_nothing_when_it_is_killed():
    """It is an actor, placed as a replica of Ray Serve or a trial of Tune is. Its job goes on."""

    @ray.remote(num_cpus=1)
    class Replica:
        def __init__(self):
            self.own = Ray().__enter__()

        async def ask_for_more(self):
            """What a start is told that needs a second placement group. It goes on waiting."""

            def hear(event):
                if event.kind == "waiting" and "placement group" in event.message:
                    loop.call_soon_threadsafe(told.put_nowait, event.message)

            loop, told = asyncio.get_running_loop(), asyncio.Queue()
            start = coordinator.start(GroupSpec(2), launcher=self.own, on_event=hear)
            self.starting = asyncio.ensure_future(start)
            return await told.get()

        async def give_up(self):
            self.starting.cancel()
            await asyncio.wait([self.starting])

        async def start_in(self, reserved):
            launcher = Ray(placement_group=reserved, bundles=[2, 1])
            self.group = await coordinator.start(GroupSpec(2), launcher=launcher)
            return os.getpid(), await self.group.call(lambda ctx: os.getpid())

    actors = live_actors()
    reserved = ray.util.placement_group([{"CPU": 1}, {"CPU": 1}, {"CPU": CLUSTER_CPUS - 2}])
    try:
        inside = PlacementGroupSchedulingStrategy(reserved, 0, True)
        replica = Replica.options(scheduling_strategy=inside).remote()
        told = ray.get(replica.ask_for_more.remote(), timeout=60)
        assert "get_current_placement_group(), bundles=" in told
        ray.get(replica.give_up.remote(), timeout=60)
        assert live_placement_groups() == {reserved.id.hex()}

        waiting = replica.ask_for_more.remote()
        caller, ranks = ray.get(replica.start_in.remote(reserved), timeout=120)
        ray.get(waiting, timeout=60)
        assert (len(ranks), len(live_placement_groups())) == (2, 2)
        psutil.Process(caller).kill()
        wait_until_gone(ranks)
        wait_until(lambda: len(live_placement_groups()) == 1 and live_actors() <= actors)
    finally:
        ray.util.remove_placement_group(reserved)


async def test_a_start_waits_for_resources_says_so_and_goes_on_when_they_come(ray_launcher):
    hog = ray.util.placement_group([{"CPU": CLUSTER_CPUS - 1}])
    await hog.ready()
    told = []

    def make_room(event):
        if event.kind == "waiting" and "placement group" in event.message:
            told.append(event.message)
            ray.util.remove_placement_group(hog)

    async with coordinator.start(GroupSpec(2), launcher=ray_launcher, on_event=make_room) as group:
        assert await group.call(total) == [3, 3]
    assert "asked for 1 x (2 CPU)" in told[0]
    assert f"has 1 of {CLUSTER_CPUS} CPU" in told[0]


async def test_cancelling_a_start_withdraws_its_placement_group(ray_launcher):
    spec = GroupSpec(CLUSTER_CPUS + 1)
    starting = asyncio.ensure_future(coordinator.start(spec, launcher=ray_launcher))
    await asyncio.to_thread(wait_until, live_placement_groups)
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    assert not live_placement_groups()


def test_a_cuda_group_on_a_cluster_without_gpus_is_a_placement_error(ray_launcher):
    spec = GroupSpec(2, device="cuda", timeouts=Timeouts(phases={"launch": 1.5}))
    error = failure(spec, launcher=ray_launcher)
    assert (error.kind, error.phase) == ("placement", "launch")
    assert "0 of 0 GPU" in str(error)
    assert not live_placement_groups()


@pytest.mark.parametrize(
    "bad", [{"env_vars": {"A": 1}}, {"working_dir": "."}, {"py_modules": ["."]}]
)
def test_a_runtime_env_that_ray_refuses_is_a_spec_error(bad):
    with pytest.raises(SpecError, match="runtime_env"):
        coordinator.start_blocking(GroupSpec(1), launcher=Ray(runtime_env=bad))


def test_a_node_that_cannot_run_our_actor_says_why(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['coordinator'] = None")
    error = failure(
        GroupSpec(1), launcher=Ray(runtime_env={"env_vars": {"PYTHONPATH": str(tmp_path)}})
    )
    assert (error.kind, error.ranks) == ("placement", (0,))
    assert "Every node needs rank-coordinator" in str(error)


@pytest.mark.long
def test_a_node_with_another_version_of_this_package_is_a_mismatch(tmp_path):
    patch = "import coordinator.model.version as v; v.VERSION = '0.0.0'"
    (tmp_path / "sitecustomize.py").write_text(patch)
    error = failure(
        GroupSpec(1), launcher=Ray(runtime_env={"env_vars": {"PYTHONPATH": str(tmp_path)}})
    )
    assert error.kind == "mismatch"
    assert "version is 0.0.0 on" in error.summary


@pytest.mark.long
def test_ranks_get_a_thread_for_each_reserved_cpu_and_go_with_a_killed_caller_that_had_forked(
    ray_cluster,
):
    source = """
        import os, sys, psutil, coordinator
        launcher = coordinator.Ray(sys.argv[1], resources_per_rank={"CPU": 3})
        group = coordinator.start_blocking(coordinator.GroupSpec(2), launcher=launcher)
        print(*group.call(lambda ctx: os.environ["OMP_NUM_THREADS"]))
        ranks = [rank.pid for rank in group.status().ranks]
        print(*ranks, *(p.pid for p in psutil.Process(ranks[0]).parents()[:3]), flush=True)
        os.fork()
        sys.stdin.read()
        os._exit(0)
    """
    with program(ray_cluster.address, source=source) as caller:
        assert caller.stdout.readline().split() == [os.environ.get("OMP_NUM_THREADS", "3")] * 2
        wait_until(lambda: ray.available_resources()["CPU"] == CLUSTER_CPUS - 6)
        ours = list(map(int, caller.stdout.readline().split()))
        wait_until(psutil.Process(caller.pid).children)
        caller.kill()
        wait_until_gone(ours)
    wait_until(lambda: not live_placement_groups())
