"""A forked rank is like a spawned one, and ranks are spawned where forking is unsafe."""

import ctypes
import os
import re
import signal
import subprocess

import psutil
import pytest

import coordinator
from coordinator import GroupError, GroupSpec, Local
from coordinator.system.cgroup import usable_cpus
from tests.support import Events, existing, family, pids_of, world_sum


def test_a_forked_rank_cannot_be_told_from_a_spawned_one(local):
    def look(ctx):
        import gc
        import random

        import numpy
        import torch

        per_group = ("MASTER_PORT", "TORCHELASTIC_RUN_ID")
        kinds = []
        for fd in os.scandir("/proc/self/fd"):
            kinds.append(re.sub(r"[0-9a-f]{24}|\d+", "", os.readlink(fd)))
        same = {
            "env": {name: value for name, value in os.environ.items() if name not in per_group},
            "threads": torch.get_num_threads(),
            "signals": [str(signal.getsignal(number)) for number in signal.valid_signals()],
            "descriptors": sorted(kinds),
            "gc": gc.isenabled(),
        }
        return same, (random.random(), numpy.random.rand(), torch.rand(1).double().item())

    looks, events = {}, Events()
    for method, launcher in ("fork", local), ("spawn", Local(start_method="spawn")):
        with coordinator.start_blocking(GroupSpec(2), launcher=launcher, on_event=events) as group:
            looks[method], draws = zip(*group.call(look), strict=True)
        assert all(a != b for a, b in zip(*draws, strict=True))
    assert not events.of("notice")  # One would say that the first ranks were spawned too.
    for forked, spawned in zip(looks["fork"], looks["spawn"], strict=True):
        for aspect in forked:
            assert forked[aspect] == spawned[aspect]
    assert looks["fork"][0]["threads"] == int(
        os.getenv("OMP_NUM_THREADS", max(1, usable_cpus() // 2))
    )


def test_seed_and_dtype_are_set_before_the_worker_is_built(local):
    def build(ctx):
        import random

        import numpy
        import torch

        return random.random(), numpy.random.rand(), torch.rand(1).item(), str(torch.ones(1).dtype)

    spec = GroupSpec(2, seed=7, dtype="bfloat16")
    with coordinator.start_blocking(spec, worker=build, launcher=local) as group:
        first, second = group.call(lambda ctx: ctx.worker)
        assert all(rank.device and rank.free_memory > 0 for rank in group.status().ranks)
    assert first == second and first[-1] == "torch.bfloat16"


@pytest.mark.ranks(2, process_group="none")
def test_with_no_process_group_the_users_code_makes_its_own(ctx):
    import torch
    import torch.distributed as dist

    assert not dist.is_initialized() and not hasattr(ctx.world, "group")
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    assert total.item() == 2


@pytest.fixture
def preloading(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def make(source, **options):
        (tmp_path / "preloaded.py").write_text(source)
        return Local(preload=["preloaded"], **options)

    return make


THREAD = "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
POOL = "import torch; torch.set_num_threads(2); torch.ones(10**6).exp()"


@pytest.mark.long  # The two tests below cover this hazard, and the same fallback.
def test_a_rank_is_spawned_where_an_import_has_started_a_thread(preloading):
    launcher, events = preloading(THREAD), Events()
    with coordinator.start_blocking(GroupSpec(1), launcher=launcher, on_event=events) as group:
        assert group.call(world_sum) == [1]
    assert "Python threads" in events.of("notice")[0].message and not existing(pids_of(group))


@pytest.mark.long
def test_ranks_are_spawned_where_an_import_reads_a_variable_that_differs_between_them(preloading):
    launcher, events = preloading("import os; RANK = os.environ.get('RANK')"), Events()
    with coordinator.start_blocking(GroupSpec(2), launcher=launcher, on_event=events) as group:
        assert group.call(world_sum) == [2, 2]
        assert group.call(lambda ctx: __import__("preloaded").RANK) == ["0", "1"]
    assert "RANK differs between ranks" in events.of("notice")[0].message
    assert not existing(pids_of(group))


@pytest.mark.parametrize(("source", "why"), [(THREAD, "Python threads"), (POOL, "native threads")])
@pytest.mark.long
def test_a_fork_that_is_insisted_on_fails_where_it_is_unsafe(preloading, source, why):
    with pytest.raises(GroupError, match=f'start_method is "fork", but.*{why}'):
        coordinator.start_blocking(GroupSpec(1), launcher=preloading(source, start_method="fork"))


@pytest.mark.long
def test_a_warm_template_is_reused_only_where_its_imports_would_go_the_same_way(preloading):
    def run(**env):
        with coordinator.start_blocking(GroupSpec(1, env=env), launcher=launcher) as group:
            return group.call(lambda ctx: vars(__import__("preloaded"))["SEEN"])[0]

    source = "import os; dict(os.environ); SEEN = os.getenv('FLAVOUR'), os.getpid()"
    with preloading(source) as launcher:
        first = run(FLAVOUR="a", OTHER="1")
        assert run(FLAVOUR="a", OTHER="2") == first
        assert (second := run(FLAVOUR="b"))[0] == "b"
        assert run(FLAVOUR="a") == first
        # Three are kept, so the one that was used longest ago goes while a group starts.
        assert [run(FLAVOUR=flavour)[0] for flavour in "cd"] == ["c", "d"]
        assert existing([first[1], second[1]]) == [first[1]]


@pytest.mark.parametrize(
    ("source", "kind", "text"),
    [
        ("import no_such_module", "exception", "ModuleNotFoundError.*no_such_module"),
        ("import os; print('last words'); os._exit(4)", "exit", "(?s)status 4.*last words"),
    ],
)
def test_a_preload_that_fails_is_the_cause(preloading, source, kind, text):
    with pytest.raises(GroupError, match=text) as caught:
        coordinator.start_blocking(GroupSpec(2), launcher=preloading(source))
    assert (caught.value.kind, caught.value.phase) == (kind, "launch")


def test_a_rank_that_dies_before_its_first_message_is_named(preloading):
    source = """
import os
from coordinator.rank.hosting import own_process as process
serve = process.serve_rank
name = lambda: open("/proc/self/comm").read()
process.serve_rank = lambda *fds: os._exit(0) if "rank1" in name() else serve(*fds)
"""
    with pytest.raises(GroupError) as caught:
        coordinator.start_blocking(GroupSpec(2), launcher=preloading(source))
    error = caught.value
    assert (error.kind, error.phase, error.ranks, error.exit_code) == ("exit", "launch", (1,), 0)


@pytest.mark.long
def test_a_rank_has_one_parent_for_as_long_as_the_users_code_runs(preloading):
    def die_with_parent(ctx):
        set_parent_death_signal = 1
        assert ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL, 0, 0, 0) == 0
        return psutil.Process().parent().name()

    slow_go_between = """
import os, time
leave = os._exit
def dawdle(status):
    if "template" in open("/proc/self/comm").read():
        time.sleep(1)
    leave(status)
os._exit = dawdle
"""
    launcher = preloading(slow_go_between)
    with coordinator.start_blocking(
        GroupSpec(1), worker=die_with_parent, launcher=launcher
    ) as group:
        assert group.call(lambda ctx: ctx.worker) == ["coord-agent"]


def test_a_sigterm_from_a_stranger_does_not_end_our_own_processes(local):
    with coordinator.start_blocking(GroupSpec(2), launcher=local) as group:
        for name, pid in family(pids_of(group)[0]).items():
            if "rank" not in name:
                subprocess.run(["sh", "-c", f"kill -TERM {pid}"], check=True)
        assert group.call(world_sum) == [2, 2]


def test_an_unknown_interface_is_named_beside_the_known_ones(local):
    with pytest.raises(GroupError, match=r"'eht9'.*lo: 127\.0\.0\.1"):
        coordinator.start_blocking(GroupSpec(1, interface="eht9"), launcher=local)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "50000 100000"}),
        (
            "1:cpu,cpuacct:/box",
            {"cpu,cpuacct/cpu.cfs_quota_us": "100000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
        ),
    ],
)
def test_a_cgroups_quota_limits_the_cpus_that_ranks_share(tmp_path, membership, files):
    for name, text in {**files, "self": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cpus(str(tmp_path), str(tmp_path / "self")) == 1
