"""Scripts that would end with status 0, and whose ranks have not done their work together."""

import textwrap

import pytest

HEAD = """\
import os, threading, time
import torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
"""
ODD = "dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 1 else torch.float32))"
SWALLOWED = """
    try:
        if rank == 1: raise FileNotFoundError("part 4")
        dist.all_reduce(torch.ones(1))
    except Exception: pass
"""


@pytest.fixture
def job(write, warm):
    def job(*parts):
        write("job.py", "\n".join([HEAD, *map(textwrap.dedent, parts)]))
        return warm("run", "-n", 3, "job.py")

    return job


@pytest.mark.parametrize("then", ["", "os._exit(0)", "time.sleep(999)"])
def test_a_mismatch_fails_the_job_however_it_goes_on(job, then):
    done = job(ODD, then)
    assert done.returncode == 1
    assert "dtypes differ in all_reduce #1 of group 'world': rank 1 gives Int[4]" in done.stderr


def test_ranks_that_are_writing_out_their_files_when_the_job_fails_get_no_signal(job, tmp_path):
    """The rank that fails waits until both others are in their destructors."""
    slow = """
        class Saver:
            def __del__(self, open=open, rank=rank, sleep=time.sleep):
                open(f"saving{rank}", "w").close()
                while "ValueError" not in open(os.environ["COMMAND_STDERR"]).read(): sleep(0.02)
                sleep(0.3); open(f"saved{rank}", "w").close()
        dist.barrier()
        while rank == 1 and not all(map(os.path.exists, ["saving0", "saving2"])): time.sleep(0.001)
        if rank == 1: raise ValueError
        saver = Saver()
    """
    assert job(slow).returncode == 1
    assert len(list(tmp_path.glob("saved*"))) == 2


GOES_ON_ALONE = """
    while rank != 1:
        try: dist.all_reduce(torch.ones(1))
        except RuntimeError: time.sleep(0.05)
"""
SAVES = """
    while rank != 1 and "will fail once" not in open(os.environ["COMMAND_STDERR"]).read():
        time.sleep(0.05)
    time.sleep(rank != 1 and 1.5); open(f"saved{rank}", "w").close()
"""


@pytest.mark.parametrize("then", ["", GOES_ON_ALONE, SAVES], ids=["ends", "goes on", "saves"])
def test_a_rank_that_leaves_fails_the_job_even_if_all_swallow_their_errors(job, then, tmp_path):
    done = job(SWALLOWED, then)
    assert len(list(tmp_path.glob("saved*"))) == 3 * (then is SAVES)
    assert done.returncode == 1
    assert "rank 1 exited with status 0 while others still needed it" in done.stderr
    last_failed = "try: " * (then is GOES_ON_ALONE) + "dist.all_reduce(torch.ones(1))"
    assert f"in <module>: {last_failed}" in done.stderr


def test_one_rank_that_swallows_the_error_of_a_collective_of_its_own_is_the_culprit(job):
    done = job("try: rank == 1 and dist.barrier()\nexcept RuntimeError: pass")
    assert done.returncode == 1
    assert ": rank 1 waits in barrier #1 of group 'world' while ranks 0,2" in done.stderr


def test_a_poll_that_ran_out_and_a_listener_that_loses_its_peer_fail_nothing(job):
    done = job("""
        import datetime
        side = dist.new_group()
        def listen():
            try: dist.recv(torch.ones(1), 1)
            except RuntimeError: pass
        if rank == 0:
            try: dist.irecv(torch.ones(1), 2, side).wait(datetime.timedelta(seconds=0.05))
            except RuntimeError: pass
        dist.barrier()
        if rank == 0:
            (listener := threading.Thread(target=listen)).start(); listener.join()
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_error_that_the_ranks_have_got_over_together_fails_nothing(job):
    done = job("""
        side = dist.new_group()
        if rank == 1: dist.destroy_process_group(side); del side
        else:
            try: dist.barrier(side)
            except RuntimeError: print("lost")
        dist.barrier()
    """)
    assert (done.returncode, done.stdout.count("lost")) == (0, 2)
