"""A healthy job goes as it would unwatched, and hears nothing from us, even with `kill`."""

import signal
import textwrap

import psutil
import pytest

from tests.support import PATIENCE, wait_until
from tests.watching.launcher import INIT, reserved_port

KILL = "kill=True"
LOOP = """
    total(); mark(f"in{rank}")
    while True: total(); time.sleep(0.01)
"""


def test_it_keeps_its_variables_seeds_handlers_children_and_status(job):
    init = f"""
        import random, re
        def state():
            masks = re.findall("Sig(?:Blk|Ign|Cgt).*", open("/proc/thread-self/status").read())
            seeds = random.getstate(), torch.get_rng_state().tolist()
            return dict(os.environ), masks, seeds, os.getcwd()
        threading.Thread(target=int).start()  # glibc takes a signal for itself at the first thread.
        before = state()
        {INIT}
    """
    body = """
        assert (total(), state()) == (3, before)
        try: os.wait()
        except ChildProcessError: sys.exit(7)
    """
    assert job.start(body, init=init, watch=KILL).ends() == [7, 7, 7]
    assert job.said == []


def test_a_signal_that_it_has_blocked_waits_for_it(job):
    init = f"signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1]); {INIT}"
    body = "os.kill(os.getpid(), signal.SIGUSR1); total(); signal.sigwait([signal.SIGUSR1])"
    assert job.start(body, 2, init=init).ends() == [0, 0]


def test_a_rank_may_end_long_before_the_others(job):
    body = """
        pair = dist.new_group([1, 2]); total()
        if rank == 0: sys.exit()
        until("on"); time.sleep(2); dist.barrier(pair)
    """
    job.start(body, watch=KILL).ranks[0].wait()
    job.allow("on")
    assert (job.ends(), job.said) == ([0, 0, 0], [])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_cancelling_it_blames_nobody(job, number):
    job.start(LOOP, watch=KILL).reaches("in0")
    job.observer_of(2)
    for each in (signal.SIGSTOP, number, signal.SIGCONT):
        for rank in job.ranks:
            rank.signal(each)
    assert (job.ends(), job.said) == ([-number] * 3, [])


@pytest.mark.long
def test_time_for_which_it_is_suspended_is_no_stall(job, new_job):
    job.start("mark(f'in{rank}'); rank or until('on'); total()", 2, watch="kill=True, stall=4")
    job.reaches("in0")
    job.reaches("in1")
    for rank in job.ranks:
        rank.signal(signal.SIGSTOP)
    # Another job shows when more than that limit has passed.
    new_job().start("rank or until('never'); total()", 2, watch="stall=5").says("timeout")
    job.allow("on")
    for rank in job.ranks:
        rank.signal(signal.SIGCONT)
    assert (job.ends(), job.said) == ([0, 0], [])


def test_an_idle_server_draws_no_reminder_whether_it_polls_blocks_or_is_silent(new_job):
    polls = "while True: rank or time.sleep(1); dist.broadcast(torch.zeros(1), 0)"
    blocks = "import queue; rank or queue.Queue().get(); dist.broadcast(torch.zeros(1), 0)"
    servers = [new_job().start(body, 2) for body in (polls, blocks, "total(); until('never')")]
    hung = new_job().start("rank or until('never'); dist.broadcast(torch.zeros(1), 0)", 2)
    wait_until(lambda: len(hung.said) == 2, PATIENCE)
    assert [server.said for server in servers] == [[], [], []]


def test_a_thread_that_may_yet_do_its_part_spares_it(job):
    body = """
        if rank == 0: dist.recv(torch.zeros(1), 1); dist.send(torch.zeros(1), 1)
        else:
            threading.Thread(target=lambda: (until("on"), dist.send(torch.zeros(1), 0))).start()
            dist.recv(torch.zeros(1), 0)
    """
    assert job.start(body, 2, watch=KILL).says("no progress")
    job.allow("on")
    assert (job.ends(), len(job.said)) == ([0, 0], 1)


def test_groups_may_be_destroyed_and_made_again_in_any_shape(job):
    with reserved_port() as second, reserved_port() as third:
        body = f"""
            def again(port, rank, size):
                dist.barrier(); dist.destroy_process_group()
                address = f"tcp://127.0.0.1:{{port}}"
                dist.init_process_group("gloo", address, rank=rank, world_size=size)
                return total()
            assert total() == 3 and again({second}, 2 - rank, 3) == 3
            if rank == 2: sys.exit(dist.barrier())
            assert again({third}, rank, 2) == 2
            until("on")
            dist.barrier() if rank else total()
        """
        job.start(body).ranks[2].wait()
        assert job.said == []
        job.allow("on")
        assert "as collective #2 of group 'world'" in job.says("deadlock")


def test_a_group_made_again_at_the_same_store_is_still_judged(job):
    init = """
        store = dist.FileStore("store")
        for turn in range(3):
            if turn: dist.destroy_process_group()
            part = dist.PrefixStore(str(turn), store)
            dist.init_process_group("gloo", store=part, rank=rank, world_size=size); total()
    """
    job.start("dist.barrier() if rank == 1 else total()", init=init, watch=KILL).ends()
    assert [line.split(": ")[1][:20] for line in job.said] == ["rank 1 calls barrier"]


def test_two_jobs_on_one_host_stay_apart(job, new_job):
    job.start("total(); until('on'); total()", watch=KILL)
    other = new_job().start("dist.barrier() if rank == 1 else total()", watch=KILL)
    assert 0 not in other.ends()
    job.allow("on")
    assert (job.ends(), job.said, len(other.said)) == ([0, 0, 0], [], 1)


def test_on_one_host_no_port_stays_open(job):
    observer = job.start(LOOP).observer_of(2)
    job.reaches("in0")
    wait_until(lambda: not observer.net_connections("inet"), PATIENCE)


def test_it_outlives_its_observer_and_is_told_once(job):
    job.start("total(); until('on'); assert total() == 3")
    for number in range(3):
        observer = job.observer_of(number)
    wait_until(lambda: observer.status() == psutil.STATUS_SLEEPING, PATIENCE)
    observer.kill()
    assert "goes on unwatched" in job.says("observer has ended")
    job.allow("on")
    assert (job.ends(), len(job.said)) == ([0, 0, 0], 1)


def test_a_stopped_observer_still_goes_with_its_ranks(job):
    job.start("total(); until('on')").observer_of(0).suspend()
    job.allow("on")
    assert (job.ends(), job.said) == ([0, 0, 0], [])


def test_hooks_that_do_not_fit_are_named_once_and_the_job_runs(job):
    init = f"dist.Work.get_future = dist.get_rank; {INIT}"  # As in a torch that has changed it.
    assert job.start("assert total() == 3; until('on')", init=init).says("can't be recorded")
    job.allow("on")
    assert (job.ends(), len(job.said)) == ([0, 0, 0], 1)


def test_a_call_that_comes_too_late_says_so(job):
    job.start("coordinator.watch(); assert total() == 1", 1, watch=None)
    assert job.ends() == [0]
    assert job.said == [
        "this process is not watched: call coordinator.watch() before init_process_group"
    ]


#: After these, rank 0 keeps the others waiting until it is reminded of. None may seem to have left.
AGAIN = {
    "after one rank was alone": """
        if rank == 0:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            time.sleep(1); dist.destroy_process_group()
        again("last", rank, 3)
    """,
    "after two ranks were a pair": """
        if rank < 2: again("pair", rank, 2); time.sleep(4); dist.destroy_process_group()
        again("last", rank, 3)
    """,
    "with two numbers swapped": "again('last', -rank % 3, 3)",
}


@pytest.mark.parametrize("middle", AGAIN.values(), ids=AGAIN)
@pytest.mark.long
def test_a_rank_that_has_been_in_another_group_meanwhile_has_not_left(job, middle):
    init = """
        store = dist.FileStore("store")
        def again(name, rank, size):
            part = dist.PrefixStore(name, store)
            dist.init_process_group("gloo", store=part, rank=rank, world_size=size); total()
        again("first", rank, 3); dist.destroy_process_group()
    """
    body = f"{textwrap.dedent(middle)}\nrank or until('on'); total()"
    job.start(body, init=init, watch=KILL).says("rank 0 is in until")
    job.allow("on")
    assert job.ends() == [0, 0, 0]
    assert [line for line in job.said if not line.startswith("no progress")] == []


@pytest.mark.long
def test_a_new_process_may_take_the_number_of_one_that_retires(job):
    init = """
        store, first = dist.FileStore("store"), not os.path.exists("retired")
        def again(name):
            part = dist.PrefixStore(name, store)
            dist.init_process_group("gloo", store=part, rank=rank, world_size=size); total()
        if first: again("first"); dist.destroy_process_group()
        if first and rank == 2: mark("retired"); until("on"); sys.exit()
        again("last")
    """
    job.start("rank or until('on'); total()", init=init, watch=KILL).reaches("retired")
    job.observer_of(2)
    job.start("total()", [2], size=3, init=init, watch=KILL).says("rank 0 is in until")
    job.allow("on")
    assert (job.ends(), len(job.said)) == ([0] * 4, 1)


def test_a_wait_that_ran_out_and_was_caught_has_lost_no_peer(job):
    body = """
        import datetime
        if rank == 0:
            try: dist.irecv(torch.zeros(1), 1).wait(datetime.timedelta(seconds=0.2))
            except RuntimeError: mark("caught")
        until("caught"); time.sleep(rank == 0)
    """
    assert (job.start(body, 2).ends(), job.said) == ([0, 0], [])


def test_a_rank_that_is_done_may_be_killed(job):
    job.start("total(); dist.destroy_process_group(); mark(f'in{rank}'); until('on')", 2)
    job.reaches("in1")
    job.ranks[1].signal(signal.SIGKILL)
    job.ranks[1].wait()
    job.ranks[0].signal(signal.SIGTERM)
    job.ends()
    assert job.said == []


def test_none_of_our_descriptors_takes_the_place_of_a_closed_stream(job):
    init = f"os.close(0); os.close(2); {INIT}"
    body = "links = os.popen(f'ls -l /proc/{os.getpid()}/fd/[02] 2>&1').read(); print(links)"
    assert job.start(body, 2, init=init).ends() == [0, 0]
    assert "memfd" not in job.output and "pidfd" not in job.output


def test_a_look_at_a_rank_keeps_none_of_its_objects_alive(job):
    body = """
        import gc, weakref; gc.disable()
        def step():
            x = torch.ones(1); rank or until("on"); total()
            return weakref.ref(x)
        total(); gone = step()
        deadline = time.monotonic() + 10  # A look that is under way holds it for a moment.
        while gone() is not None: assert time.monotonic() < deadline
    """
    job.start(body, 2).says("no progress")
    job.allow("on")
    assert job.ends() == [0, 0]


@pytest.mark.long
def test_a_rank_that_compiles_is_named_only_after_a_minute(job):
    init = f"import torch._dynamo; torch.compile(torch.cos, backend='eager')(torch.ones(1)); {INIT}"
    body = """
        rank or torch.compile(lambda x: x + 1, backend=lambda *_: until("never"))(torch.ones(1))
        total()
    """
    job.start(body, 2, init=init)
    (line,) = wait_until(lambda: job.said, 2 * PATIENCE)
    assert 50 <= int(line.split()[3]) < 100
