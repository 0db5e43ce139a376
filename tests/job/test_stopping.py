"""Pre-emption: a signal reaches each rank at once and once, and a save has its whole grace."""

import contextlib
import json
import re
import signal
import textwrap
from pathlib import Path

import psutil
import pytest

from coordinator.diagnosis.endings import Ending, describe_endings
from tests.service.harness import COMMAND, Process, is_running, until

PRELUDE = """
import ctypes, os, pathlib, signal, subprocess, sys, threading, time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
rank, warned = dist.get_rank(), threading.Event()

def handle(*numbers):
    for number in numbers:
        signal.signal(number, lambda *_: warned.set())

def train():
    dist.barrier()
    print("training")
    open("training", "a").close()
    while not warned.is_set():
        time.sleep(0.01)

def save():
    pathlib.Path(f"saved{rank}").touch()
"""


@pytest.fixture
def start(write):
    with contextlib.ExitStack() as stack:

        def start(
            body,
            *options,
        ):
            write("job.py", PRELUDE + textwrap.dedent(body))
            command = ["env", "--default-signal", *COMMAND, "run", *options, "job.py"]
            run = stack.enter_context(Process(command))
            run.line_with("training")
            return run

        yield start


def saved():
    return sorted(path.name for path in Path().glob("saved*"))


def test_the_default_grace_lasts_30_s_and_the_last_line_says_what_became_of_each_rank(start):
    """Silence for longer than the heartbeat's limit once ended the grace after 10 s."""
    run = start(
        """
        if rank != 4:
            handle(signal.SIGTERM)
        train()
        if rank == 2:
            open("/dev/full", "wb", buffering=0).write(b"weights")
        if rank == 3:
            sys.exit(3)
        time.sleep(33 if rank else 27)
        save()
        """,
        *("-n", 5),
    )
    until(lambda: run.output.count("training") == 5)
    run.popen.terminate()
    assert run.exit_status() == 128 + signal.SIGTERM
    assert saved() == ["saved0"]
    assert re.search(r'\[rank 2\]   File ".*job.py", line \d+, in <module>', run.output)
    assert run.lines[-1].startswith(
        "coordinator: after SIGTERM, rank 0 ended in time; "
        "rank 1 was killed when the grace of 30 s ran out; "
        "rank 2 raised OSError: [Errno 28] No space left on device; "
        "rank 3 exited with status 3; rank 4 was ended by it ["
    )


def test_signals_spare_a_ranks_children_until_it_has_saved(start):
    number = signal.SIGALRM
    run = start(
        f"""
        loader = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        signal.signal(signal.SIGUSR1, lambda *_: print("heard"))
        handle({int(number)})
        train()
        pathlib.Path("checkpoint").write_bytes(loader.communicate(b"last batch")[0])
        subprocess.Popen(["sleep", "600"])
        """,
        "--signals-to-handle=SIGALRM",
    )
    family = run.family()
    run.popen.send_signal(signal.SIGUSR1)
    run.line_with("heard")
    run.popen.send_signal(number)
    assert run.exit_status() == 128 + number
    assert f"coordinator: {number.name}: stopping the ranks [" in run.output
    assert "rank 0 is in train (job.py:" in run.line_with("aborted")
    assert not any(map(is_running, family))
    assert Path("checkpoint").read_text() == "last batch"


def test_a_handler_runs_before_a_silent_rank_has_been_examined(write, warm):
    """The rank that holds the GIL has no handler, so it lives until its stack has been taken."""
    body = """
        def note(*_):
            print("verdict given:", "aborted" in open(os.environ["COMMAND_STDERR"]).read())
            os._exit(0)

        if rank == 1:
            dist.barrier()
            wait = "until [ -e training ]; do sleep 0.02; done"
            ctypes.PyDLL(None).system(f"{wait}; kill -HUP $COMMAND_PID; sleep 600".encode())
        signal.signal(signal.SIGHUP, note)
        train()
    """
    write("job.py", PRELUDE + textwrap.dedent(body))
    done = warm("run", "-n", 2, "job.py")
    assert done.returncode == 128 + signal.SIGHUP
    assert "verdict given: False" in done.stdout
    assert "rank 1 is stuck in <module>" in done.stderr
    assert "rank 0 is in train" in done.stderr


def test_a_scheduler_that_signals_every_process_is_heard_once_and_no_rank_is_blamed(start):
    run = start(
        """
        heard = []
        def note(number, _):
            heard.append(signal.Signals(number).name)
            print("heard", len(heard))
        if rank == 0:
            signal.signal(signal.SIGTERM, note)
        signal.signal(signal.SIGUSR1, note)
        dist.barrier()
        print("training")
        while not os.path.exists("verdict.json"):
            time.sleep(0.01)
        time.sleep(0.5)
        print(*heard)
        """,
        *("-n", 2, "--report", "verdict.json"),
    )
    until(lambda: run.output.count("training") == 2)

    def signal_all(number, ranks_have):
        for process in (family := run.family()):
            process.send_signal(number)
        until(lambda: ranks_have(family))  # The command is the last to hear.
        run.popen.send_signal(number)

    signal_all(signal.SIGUSR1, lambda _: run.output.count("heard 1") == 2)
    run.line_with("passed on")
    second = next(each for each in run.family() if each.name() == "coord-rank1")
    signal_all(signal.SIGTERM, lambda _: not psutil.pid_exists(second.pid))
    assert run.exit_status() == 128 + signal.SIGTERM
    assert "[rank 0] SIGUSR1 SIGTERM\n" in run.lines
    report = json.loads(Path("verdict.json").read_text())
    assert (report["kind"], report["ranks"]) == ("aborted", [])


def test_a_deadlock_ends_once_every_rank_that_can_save_has_done_so(warm, write):
    """Rank 2 can run its handler, and its exit frees rank 3. Nothing frees ranks 0 and 1."""
    body = """
        handle(signal.SIGTERM)
        cross, pair = dist.new_group([0, 1]), dist.new_group([2, 3])
        if rank < 2:
            dist.recv(torch.ones(1), 1 - rank, group=cross)
        if rank == 2:
            warned.wait()
        if rank == 3:
            try:
                dist.barrier(pair)
            except RuntimeError:
                pass
        time.sleep(1.5)
        save()
    """
    write("job.py", PRELUDE + textwrap.dedent(body))
    done = warm("run", "-n", 4, "--grace", "1h", "job.py")
    assert done.returncode == 1
    assert done.stderr.startswith("coordinator: deadlock")
    assert saved() == ["saved2", "saved3"]


def test_many_outcomes_fit_one_line_that_keeps_the_commonest():
    endings = [Ending(rank, False, status=rank + 1) for rank in range(20)]
    endings += [Ending(rank, True) for rank in range(20, 30)]
    assert describe_endings(endings, signal.SIGINT, None).endswith(
        "rank 6 exited with status 7; 13 other outcomes; "
        "ranks 20-29 were killed when the grace was cut short"
    )
