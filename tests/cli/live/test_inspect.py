"""`coordinator ps` and `coordinator inspect`, on groups that other processes run."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest

from coordinator import GroupSpec, Timeouts, start_blocking
from coordinator.cli.live.discovery import list_groups
from tests.cli.support import run_here
from tests.service.harness import COMMAND, Process, until
from tests.support import caller, pids_of, world_sum

JOB = """
import os, sys, time
import torch, torch.distributed as dist

def load_batch():
    print("loading \\x1b[2J\\x07 batch 7")
    while not os.path.exists("gate"):
        time.sleep(0.01)

dist.init_process_group("gloo")
for _ in range(3):
    dist.all_reduce(torch.ones(4))
if dist.get_rank() == 2:
    load_batch()
dist.all_reduce(total := torch.ones(1))
print("sum", total.item())
"""


@pytest.fixture
def gate(tmp_path):
    """Ranks go on once this file exists."""
    return tmp_path / "gate"


def late_sum(ctx, gate, rank=1):
    while ctx.rank == rank and not gate.exists():
        time.sleep(0.01)
    return world_sum(ctx)


def inspect(*arguments):
    done = run_here("inspect", *arguments)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def inspection(pid, matches=lambda found: True):
    def look():
        done = run_here("inspect", pid, "--json")
        return done.returncode == 0 and matches(found := json.loads(done.stdout)) and found

    return until(look, pause=0.1)


def all_wait(found):
    return [len(wait["ranks"]) for wait in found["waits"]] == [found["size"] - 1]


def listed(pid):
    return [row for row in json.loads(run_here("ps", "--json").stdout) if row["pid"] == pid]


def group_id(group):
    return group.status().group


def test_a_stuck_job_is_read_and_watched_from_another_process_until_it_finishes(
    write, gate, tmp_path
):
    write("job.py", JOB)
    with Process([*COMMAND, "run", "-n", 4, "job.py"]) as job:
        job.line_with("batch 7")
        found = inspection(pid := job.popen.pid, all_wait)
        assert found["awaited"] == [2]
        assert (found["waits"][0]["ranks"], found["waits"][0]["op"]) == ([0, 1, 3], "all_reduce")
        assert all(rank["memory"] > 1 << 20 for rank in found["ranks"])

        for any_pid in (pid, found["ranks"][3]["pid"]):
            text = inspect(any_pid)
            assert "4 ranks: running its script for" in text
            assert "for rank 2 in all_reduce #4" in text
            assert "in load_batch" in text
            assert "ranks 0-1,3" in text
            assert "loading \\x07 batch 7" in text

        (row,) = listed(pid)
        assert (row["size"], row["state"], row["group"]) == (4, "ready", found["group"])
        assert "run -n 4 job.py" in row["command"]
        line = next(line for line in run_here("ps").stdout.splitlines() if row["group"] in line)
        assert line.split()[:4] == [str(pid), row["group"], "4", "ready"]

        assert run_here("inspect", pid, "--trace", tmp_path / "trace.json").returncode == 0
        with Process([*COMMAND, "inspect", pid, "--watch", "--json"]) as watch:
            until(lambda: len(watch.lines) >= 2)
            gate.touch()
            assert job.exit_status() == watch.exit_status() == 0
    first, second = (json.loads(line)["call"]["seconds"] for line in watch.lines[:2])
    assert second > first
    assert watch.lines[-1].endswith(f"process {pid} has ended\n")
    assert job.output.count("sum 4.0") == 4
    assert listed(pid) == []

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    for rank in range(4):
        own = [e for e in events if e["ph"] == "X" and names[e["tid"]] == f"rank {rank}"]
        reduces = [each["name"] for each in own if each["name"].startswith("all_reduce")]
        assert reduces == ["all_reduce"] * 3 + ["all_reduce (unfinished)"] * (rank != 2)
        assert all(each["ts"] >= 0 and each["dur"] >= 0 for each in own)


@pytest.mark.long
def test_a_rank_on_a_node_that_joined_leads_to_its_whole_group(hosts, gate):
    assert any(" join " in row["command"] for row in inspect_by_each_rank(hosts, gate))


@pytest.mark.long
def test_a_users_actor_leads_to_the_group_whose_rank_it_hosts(ray_actors, gate):
    rows = inspect_by_each_rank(ray_actors(2), gate)
    assert not any(" join " in row["command"] for row in rows)


def inspect_by_each_rank(launcher, gate):
    """Checks what `inspect` shows of a waiting group, and returns the group's rows of `ps`."""
    with start_blocking(GroupSpec(2), launcher=launcher) as group:
        first, second = (group.submit(late_sum, gate) for _ in range(2))
        for pid in pids_of(group):
            found = inspection(pid, all_wait)
            assert (found["group"], found["awaited"]) == (group_id(group), [1])
            assert (found["call"]["name"], found["call"]["queued"]) == ("late_sum", 1)
            assert all(rank["doing"] for rank in found["ranks"])
        rows = json.loads(run_here("ps", "--json").stdout)
        rows = [row for row in rows if row["group"] == group_id(group)]
        assert os.getpid() in [row["pid"] for row in rows]
        assert all("in call 'late_sum'" in row["doing"] for row in rows)
        gate.touch()
        assert first.result() == second.result() == [2, 2]
    return rows


def test_a_stopped_rank_is_shown_as_stopped(local, gate):
    spec = GroupSpec(2, timeouts=Timeouts(heartbeat=600))
    with start_blocking(spec, launcher=local) as group:
        pids, result = pids_of(group), group.submit(late_sum, gate)
        inspection(pids[0], all_wait)
        os.kill(pids[1], signal.SIGSTOP)
        found = inspection(pids[0], lambda found: "stopped" in found["ranks"][1]["doing"])
        assert found["awaited"] == [1]
        os.kill(pids[1], signal.SIGCONT)
        gate.touch()
        assert result.result() == [2, 2]


def test_it_answers_while_the_caller_is_blocked_and_forgets_one_that_was_killed(gate):
    source = f"""
        import asyncio, ctypes, pathlib, sys

        def late_sum(ctx):
            while ctx.rank == 1 and not pathlib.Path({str(gate)!r}).exists():
                time.sleep(0.01)
            return world_sum(ctx)

        async def main():
            async with coordinator.start(coordinator.GroupSpec(2)) as group:
                result = group.submit(late_sum)
                while not (await group.inspect()).to_dict()["waits"]:
                    pass
                for library in (ctypes.CDLL(None), ctypes.PyDLL(None)):  # The second holds the GIL.
                    print("blocking")
                    library.read(0, ctypes.create_string_buffer(1), 1)
                print(await asyncio.wrap_future(result))
                if not os.fork():
                    os.read(0, 1)
                    os._exit(0)
                print(group.status().group)
                os.read(0, 1)

        asyncio.run(main())
    """
    with caller(source) as process:

        def check(state):
            found = inspection(process.pid, lambda found: found["state"] == state)
            assert (found["awaited"], found["call"]["name"]) == ([1], "late_sum")
            assert ("what one host sees" in found["text"]) == (state == "unknown")
            assert "late_sum" in listed(process.pid)[0]["doing"]

        assert process.stdout.readline() == "blocking\n"
        check("ready")
        process.send_signal(signal.SIGSTOP)
        check("unknown")
        process.send_signal(signal.SIGCONT)
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "blocking\n"
        check("unknown")
        gate.touch()
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "[2, 2]\n"

        group = process.stdout.readline().strip()
        assert [each.pid for each in list_groups() if each.id == group] == [process.pid]
        process.kill()  # Its fork lives on, with copies of its sockets.
        until(lambda: group not in run_here("ps").stdout, pause=0.1)


def test_a_start_that_is_held_up_shows_its_phase(local, gate):
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as release:
        release.callback(gate.touch)
        worker = partial(late_sum, gate=gate)
        start = pool.submit(start_blocking, GroupSpec(2), worker=worker, launcher=local)
        # The first picture with that phase may have evidence from the end of the one before.
        inspection(os.getpid(), lambda found: found["phase"] == "worker")
        found = inspection(os.getpid(), lambda found: found["waits"])
    start.result().close()
    assert (found["state"], found["phase"], found["awaited"]) == ("starting", "worker", [1])


def test_a_process_with_two_groups_shows_both_or_the_one_named(local):
    with (
        start_blocking(GroupSpec(1), launcher=local) as one,
        start_blocking(GroupSpec(2), launcher=local) as two,
    ):
        text = inspect(os.getpid())
        assert f"group {group_id(one)}, 1 rank: idle" in text
        assert f"group {group_id(two)}, 2 ranks: idle" in text
        for arguments in (["--group", group_id(two)], [pids_of(two)[1]]):
            assert group_id(one) not in (text := inspect(*arguments))
            assert group_id(two) in text


def test_a_socket_left_by_a_kill_is_removed_and_never_shown():
    path = Path(f"/tmp/coordinator-inspect.caller.0bad0bad.{os.urandom(8).hex()}")
    with socket.socket(socket.AF_UNIX) as sock:
        sock.bind(str(path))
    os.utime(path, (0, 0))
    assert "0bad0bad" not in run_here("ps").stdout
    assert not path.exists()


def test_readers_that_misbehave_harm_nothing(local):
    with start_blocking(GroupSpec(2), launcher=local) as group, contextlib.ExitStack() as stack:
        (found,) = (each for each in list_groups() if each.id == group_id(group))
        asked = b'{"form": "trace", "local": false}\n'
        for to in (found.caller, *found.agents):
            for data in [b"", b"\xff\n", b"[]\n", b"x" * 5000, asked] * 8:
                sock = stack.enter_context(socket.socket(socket.AF_UNIX))
                sock.connect(to.path)
                sock.sendall(data)
                if data == asked:
                    sock.close()
        assert inspection(pids_of(group)[0])["state"] == "ready"
        assert group.call(world_sum) == [2, 2]


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to be another user")
def test_another_user_gets_no_answer(local):
    # The descriptor is handed over, since /proc already keeps that user from finding the socket.
    ask = """
import os, socket, sys
sock, path = socket.socket(socket.AF_UNIX), f"/proc/self/fd/{os.open(sys.argv[1], os.O_PATH)}"
os.chmod(path, int(sys.argv[2], 8))
os.seteuid(65534)
try:
    sock.connect(path)
    sock.sendall(b'{"form": "summary", "local": true}\\n')
    print(sock.recv(100))
except (PermissionError, ConnectionError):
    print(b"")
"""
    with start_blocking(GroupSpec(1), launcher=local) as group:
        (found,) = (each for each in list_groups() if each.id == group_id(group))
        for to in (found.caller, *found.agents):
            assert os.stat(to.path).st_mode & 0o777 == 0o600
            answer = subprocess.check_output([sys.executable, "-c", ask, to.path, "666"])
            assert answer == b"b''\n"


def test_mistakes_are_named(local, tmp_path):
    unused = max(psutil.pids()) + 100_000
    with (
        start_blocking(GroupSpec(1), launcher=local) as group,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger,
    ):
        rank = pids_of(group)[0]
        for arguments, status, text in [
            ([unused], 1, f"there is no process {unused} on this host"),
            ([stranger.pid], 1, f"process {stranger.pid} has no running group"),
            (["--group", "\x1b[2J"], 1, "no group has the id '\\x1b[2J'"),
            ([rank, "--trace", tmp_path / "no" / "file"], 2, "can't write a file there"),
            ([rank, "--watch", "--trace", "file"], 2, "not both"),
            (["0"], 2, "Invalid value"),
        ]:
            done = run_here("inspect", *arguments)
            assert (done.returncode, done.stdout) == (status, "")
            assert text in done.stderr
