"""Jobs with several observers, which meet at the job's store."""

import contextlib
import json
import os
import random
import signal
import socket
import struct

import psutil
import pytest
import torch.distributed as dist

from coordinator.watching import link
from coordinator.watching.host.meeting import MeetingPoint
from coordinator.watching.messages import Contact, EndJob, ObserverHello, StoreAddress
from tests.cli.support import run_here
from tests.support import PATIENCE, wait_until

SKIP = "until('on')\ndist.barrier() if rank == 2 else total()"


def listening_port(observer):
    return next(c.laddr.port for c in observer.net_connections() if c.status == "LISTEN")


def judge_of(job):
    def has_followers(observer):
        port = listening_port(observer)
        return any(c.raddr and c.laddr.port == port for c in observer.net_connections())

    (judge,) = filter(has_followers, job.has_met().observers())
    return judge


def test_a_deadlock_across_hosts_is_reported_once_and_ends_them_all(job):
    job.start(SKIP, hosts=3, watch="kill=True, report=f'report{rank}'").allow("on")
    assert 0 not in job.ends()
    assert len(job.said) == 1
    assert "rank 2 calls barrier, ranks 0-1 call all_reduce" in job.said[0]
    for rank in range(3):
        assert json.loads((job.folder / f"report{rank}").read_text())["ranks"] == [2]


def test_only_a_host_whose_own_user_has_asked_for_it_kills(job):
    body = "until('on')\ntry: dist.barrier() if rank == 2 else total()\nfinally: until('never')"
    job.start(body, hosts=3, watch="kill=rank == 1").allow("on")
    assert job.ranks[1].wait() == -signal.SIGTERM
    assert job.ranks[0].is_running and job.ranks[2].is_running


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_rank_that_dies_is_named_once_even_if_it_held_the_store(job, culprit):
    job.start("while True: total(); time.sleep(0.01)", hosts=3)
    job.has_met().ranks[culprit].signal(signal.SIGKILL)
    job.ends()
    assert [line.split()[:2] for line in job.said] == [["rank", str(culprit)]]


def test_when_the_judges_ranks_have_left_another_observer_knows_of_them(job):
    body = "total()\nwhile not os.path.exists(f'leave{rank}'): time.sleep(0.01)\n"
    job.start(body + "os.path.exists('on') and total()", hosts=3)
    judge = judge_of(job)
    first = next(rank for rank in range(3) if job.observer_of(rank) == judge)
    job.allow(f"leave{first}")
    wait_until(lambda: judge not in job.observers(), PATIENCE)
    for name in ("on", "leave0", "leave1", "leave2"):
        job.allow(name)
    job.ends()
    assert len(job.said) == 1
    assert f"rank {first} exited with status 0 while others still needed it" in job.said[0]


def test_when_the_judge_is_killed_its_host_says_so_and_the_rest_is_still_judged(job):
    body = """
        pairs = [dist.new_group([r for r in range(3) if r != out]) for out in range(3)]
        until("on"); out = int(open("on").read())
        if rank != out: dist.recv(torch.zeros(1), 3 - out - rank, pairs[out])
        until("never")
    """
    judge = judge_of(job.start(body, hosts=3))
    unseen = next(rank for rank in range(3) if job.observer_of(rank) == judge)
    judge.kill()
    job.says("goes on unwatched")
    (job.folder / "out").write_text(str(unseen))
    (job.folder / "out").rename(job.folder / "on")
    assert "ranks wait for each other" in job.says("deadlock")
    assert len(job.said) == 2


def test_a_host_that_goes_with_its_observer_is_named(job):
    job.start("while True: total(); time.sleep(0.01)", hosts=3, watch="report='report'").has_met()
    observer = job.observer_of(1)
    job.ranks[1].signal(signal.SIGSTOP)
    threads = [psutil.Process(each.id) for each in psutil.Process(job.ranks[1].pid).threads()]
    wait_until(lambda: {each.status() for each in threads} == {psutil.STATUS_STOPPED}, PATIENCE)
    observer.kill()
    job.ranks[1].signal(signal.SIGKILL)
    job.ends()
    report = json.loads((job.folder / "report").read_text())
    assert (report["kind"], report["ranks"], len(job.said)) == ("unreachable", [1], 1)


def test_a_launchers_next_attempt_at_the_same_store_is_a_job_of_its_own(job):
    store = dist.TCPStore("127.0.0.1", job.port, is_master=True, wait_for_workers=False)
    init = """
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        store = dist.PrefixStore(os.environ["ATTEMPT"], store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    """
    for attempt in range(2):
        body = f"dist.barrier() if rank == {attempt} else total()"
        job.start(body, hosts=2, init=init, watch="kill=True", env={"ATTEMPT": attempt})
        assert 0 not in [rank.wait() for rank in job.ranks]
    job.ends()
    del store
    assert [line.split(": ")[1][:6] for line in job.said] == ["rank 0", "rank 1"]


def test_observers_meet_beside_a_file_store_and_leave_no_file(job):
    init = """
        os.path.islink(f"host{rank}") or os.symlink(".", f"host{rank}")
        path = os.path.abspath(f"host{rank}/store")
        dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=size)
    """
    job.start(SKIP, init=init, watch="kill=True").has_met()
    assert len(job.observers()) == 3
    job.allow("on")
    job.ends()
    assert ["rank 2 calls barrier" in line for line in job.said] == [True]
    assert list(job.folder.glob("store.*")) == []


@pytest.mark.long
def test_ranks_that_run_without_the_watch_are_not_taken_for_absent(job):
    job.start("total(); until('on'); total()", [0, 1], size=3, watch="kill=True")
    job.start("total(); until('on'); total()", [2], size=3, watch=None)
    assert job.says("").startswith("rank 2 is not watched")
    job.allow("on")
    assert (job.ends(), len(job.said)) == ([0, 0, 0], 1)


def send_junk(port, token, rng, group=""):
    """With the token, as from somebody who has read the store, and without."""
    greeting = link._proof(token, "observer")
    introduction = ObserverHello(f"{rng.random()}", Contact("", 1, ""), True, group)
    joined = greeting + link.encode(introduction)
    framed = struct.pack("<IB", 64, rng.randrange(12)) + rng.randbytes(64)
    for data in (b"", rng.randbytes(999), greeting + framed, joined + framed, joined + b"\xff" * 9):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as sock:
            sock.sendall(data + link.encode(EndJob((0, 1, 2))))
            sock.shutdown(socket.SHUT_WR)
            sock.settimeout(PATIENCE)
            while sock.recv(4096):
                pass


def test_junk_at_the_judges_port_harms_neither_the_job_nor_its_verdict(job):
    judge = judge_of(job.start(SKIP, hosts=2, watch="kill=True"))
    contact = json.loads(dist.TCPStore("127.0.0.1", job.port).get("coordinator/judge"))
    group = json.loads(run_here("inspect", "--json", job.ranks[0].pid).stdout)["group"]
    for seed in range(20):
        send_junk(listening_port(judge), contact[2], random.Random(seed), group)
    assert all(rank.is_running for rank in job.ranks)
    assert (judge.status() != psutil.STATUS_ZOMBIE, job.said) == (True, [])
    job.allow("on")
    assert "rank 2 calls barrier" in job.says("deadlock")


@pytest.mark.filterwarnings("ignore:TCPStore use_libuv")  # torch 2.16 has only that one.
@pytest.mark.parametrize("use_libuv", [True, False])
async def test_the_installed_torchs_store_understands_our_request(use_libuv, capfd):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, use_libuv=use_libuv)
    capfd.readouterr()
    first, second = (MeetingPoint(StoreAddress("127.0.0.1", store.port), 1, t) for t in "ab")
    assert await first.propose() is None
    assert await second.propose() == Contact("127.0.0.1", 1, "a")
    assert await second.propose(replacing=True) is None
    assert await first.propose(replacing=True) == Contact("127.0.0.1", 1, "b")
    store.set("coordinator/judge", os.urandom(40))
    assert (await first.propose()).port == 0
    assert await first.propose(replacing=True) is None
    assert [line for line in capfd.readouterr().err.splitlines() if "hostname" not in line] == []


def test_a_failure_of_rank_0_before_the_hosts_have_met_is_reported_once(job):
    job.start("if rank == 0: raise KeyError(5)\ntotal()", hosts=3).ends()
    assert [line.split()[:2] for line in job.said] == [["rank", "0"]]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 24))]
)
def test_the_last_of_several_groups_in_quick_succession_is_judged_as_one_job(job, seed):
    rng = random.Random(seed)
    init = f"""
        import random; random.seed({seed} * 3 + rank)
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(*address, is_master=rank == 0, wait_for_workers=False)
        for turn in range({rng.randint(2, 6)}):
            if turn: dist.barrier(); time.sleep(random.random() / 2); dist.destroy_process_group()
            part = dist.PrefixStore(str(turn), store)
            dist.init_process_group("gloo", store=part, rank=rank, world_size=size); total()
    """
    job.start("dist.barrier() if rank == 1 else total()", init=init, hosts=rng.randint(2, 3))
    assert "rank 1 calls barrier, ranks 0,2 call all_reduce" in job.says("deadlock")
