import asyncio
import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import textwrap

import pytest

from coordinator.diagnosis.evidence import RankView
from coordinator.diagnosis.questions import Depth, Inspect
from coordinator.observer.examine import InspectionTarget, examine, exit_notes, is_stopped
from coordinator.system import cgroup, procfs
from coordinator.system.cgroup import oom_kills

INSIDE = RankView(1, (), {}, False, {}, ())
PROLOGUE = """
import contextlib, ctypes, fcntl, re, socket, sys
from coordinator.probe.view.frames import enable_stack_dump
undo = contextlib.ExitStack()
fd = enable_stack_dump(undo)
def ready():
    print(fd, flush=True)
"""


async def never(depth):
    await asyncio.Event().wait()


async def at_once(depth):
    return INSIDE


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture
def subject(tmp_path):
    """Runs code in a process that can dump its stack as a rank does."""
    with contextlib.ExitStack() as stack:

        def start(code, ask=never):
            script = tmp_path / "modèle.py"
            script.write_text(PROLOGUE + textwrap.dedent(code))
            process = subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.kill)
            fd = int(process.stdout.readline())
            return InspectionTarget(3, process.pid, process.pid, fd, ("last words",), ask)

        yield start


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("coordinator.observer.examine._ANSWER_LIMIT", 0.1)


async def test_a_rank_that_holds_the_gil_gives_its_stack_each_time_and_lives(subject, monkeypatch):
    monkeypatch.setattr("coordinator.observer.examine._ANSWER_LIMIT", 1)
    spinning = subject("""
        def parse():
            ready()
            re.match("(a+)+$", "a" * 99 + "b")
        parse()
    """)
    for _ in range(2):
        (seen,) = await examine([spinning], Inspect(0, Depth.LIVE))
        assert [frame.function for frame in seen.stack] == ["<module>", "parse", "match"]
        assert seen.stack[1].source.startswith("re.match(")
        assert (seen.rank, seen.state, seen.output) == (3, "R", ("last words",))
        assert seen.cpu_seconds > 0 and seen.memory > 1 << 20


async def test_only_the_last_inspection_may_cut_a_native_sleep_short(subject):
    asleep = subject("ready(); ctypes.PyDLL(None).sleep(600)")
    await until(lambda: procfs.stats(asleep.pid).state == "S")
    for depth in (Depth.LIGHT, Depth.LIVE, Depth.PROCFS):
        (seen,) = await examine([asleep], Inspect(0, depth))
        assert (seen.state, seen.stack) == ("S", ())


async def test_a_child_that_runs_python_is_signalled_only_once_the_group_has_failed(subject):
    parent = subject(
        """
        import os
        parent = os.getpid()
        if not os.fork():
            ready()
            while os.getppid() == parent: pass
            os._exit(0)
        os.wait()
    """,
        at_once,
    )
    stacks = []
    for depth in (Depth.LIVE, Depth.FULL):
        (seen,) = await examine([parent], Inspect(0, depth))
        stacks.append([frame.function for frame in seen.children[0].stack][:1])
    assert stacks == [[], ["<module>"]]


async def test_a_rank_without_the_handler_is_not_signalled(subject):
    code = "import faulthandler; faulthandler.unregister(61); ready(); ctypes.PyDLL(None).pause()"
    bare = subject(code)
    assert (await examine([bare], Inspect(0, Depth.FULL)))[0].stack == ()
    await until(lambda: procfs.stats(bare.pid).state == "S")


async def test_stopped_and_dead_ranks_are_not_asked(subject):
    rank = subject("ready(); ctypes.CDLL(None).pause()", at_once)
    assert (await examine([rank], Inspect(0, Depth.FULL)))[0].view == INSIDE
    assert not is_stopped(rank.pid)
    for sent, state in ((signal.SIGSTOP, "T"), (signal.SIGKILL, "Z")):
        os.kill(rank.pid, sent)
        await until(lambda state=state: procfs.stats(rank.pid).state == state)
        (seen,) = await examine([rank], Inspect(0, Depth.FULL))
        assert (seen.state, seen.view, is_stopped(rank.pid)) == (state, None, state == "T")


async def test_a_rank_whose_channel_breaks_is_still_described():
    async def broken(depth):
        raise ConnectionResetError

    (seen,) = await examine(
        [InspectionTarget(0, os.getpid(), None, None, (), broken)], Inspect(0, Depth.FULL)
    )
    assert seen.view is None
    assert seen.memory > 0


async def test_a_wait_for_a_file_lock_names_the_file_and_its_holder(subject, tmp_path):
    path = tmp_path / "weights.lock"
    with path.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        code = f"file = open({str(path)!r}); ready(); fcntl.flock(file, fcntl.LOCK_EX)"
        rank = subject(code, at_once)
        await until(lambda: procfs.lock_notes({rank.pid: 3}))
        (seen,) = await examine([rank], Inspect(0, Depth.LIVE))
    assert f"Rank 3 waits for a lock on {path}, which process {os.getpid()} holds." in seen.notes


async def test_a_connection_that_gets_no_answer_is_named(subject):
    # With its backlog full, a listener drops the next attempt as a firewall would.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as server:
        address = server.getsockname()
        with socket.create_connection(address):
            rank = subject(f"ready(); socket.create_connection({address})", at_once)
            await until(lambda: procfs.connection_notes({rank.pid: 3}))
            (seen,) = await examine([rank], Inspect(0, Depth.LIVE))
    assert f"gets no answer from 127.0.0.1 port {address[1]}" in seen.notes[0]


async def test_a_full_dev_shm_is_noted_at_a_hang_and_at_a_sigbus(monkeypatch):
    full = os.statvfs_result((4096, 4096, 16384, 0, 0, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda path: full)
    (seen,) = await examine(
        [InspectionTarget(0, os.getpid(), None, None, (), at_once)], Inspect(0, Depth.LIVE)
    )
    assert seen.notes == exit_notes(-signal.SIGBUS, None)
    assert seen.notes[0].startswith("/dev/shm is full: 0 of 64 MiB")


def test_a_sigkill_is_not_put_down_to_memory_without_evidence():
    assert exit_notes(-signal.SIGKILL, oom_kills()) == ()
    assert exit_notes(-signal.SIGKILL, None) == ()
    assert exit_notes(1, -1) == ()


@pytest.mark.parametrize(
    ("membership", "mount", "files", "kills", "limit"),
    [
        (
            "0::/pod/job",
            "/ {} rw - cgroup2 cgroup2 rw",
            {"pod/job/memory.events": "oom 9\noom_kill 2\n", "pod/job/memory.max": "max\n"},
            2,
            None,
        ),
        (
            "5:cpu:/other\n4:memory:/docker/a\n0::/",
            "/docker/a {} rw - cgroup cgroup rw,memory",
            {
                "memory.oom_control": "oom_kill_disable 0\noom_kill 1\n",
                "memory.limit_in_bytes": "1048576\n",
                "child/memory.oom_control": "oom_kill_disable 0\noom_kill 2\n",
            },
            3,
            1 << 20,
        ),
        ("0::/", "/ {} rw - tmpfs tmpfs rw", {}, None, None),
    ],
)
def test_both_versions_of_cgroups_are_read(tmp_path, membership, mount, files, kills, limit):
    root = tmp_path / "fs"
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(f"30 20 0:25 {mount.format(root)}\n")
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    assert (cgroup.oom_kills(tmp_path), cgroup.memory_limit(tmp_path)) == (kills, limit)
