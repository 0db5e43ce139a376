"""`--no-python`, and torchrun's other options that change how a rank starts."""

import json
import os
import re
import signal
import sys
import textwrap
from pathlib import Path

import pytest

from coordinator.rank.script import numa
from tests.service.harness import COMMAND, Process

HEAD = """\
import os, signal, sys, time
import torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
"""
SAVES = """
    def save(number, frame):
        print("got", number, flush=True); time.sleep(0.5); print("saved", flush=True); sys.exit()
    signal.signal(signal.SIGTERM, save)
    dist.barrier()
"""


@pytest.fixture
def wrapper(write):
    def wrapper(shell, *parts):
        write("job.py", "\n".join([HEAD, *map(textwrap.dedent, parts)]))
        write("job.sh", f"#!/bin/sh\npython={sys.executable}\n{shell}\n")
        os.chmod("job.sh", 0o755)
        return "run", "-n", 2, "--report", "report.json", "--no-python", "./job.sh"

    return wrapper


def report():
    return json.loads(Path("report.json").read_text())


def test_any_program_gets_the_ranks_variables_and_its_arguments(warm):
    done = warm("run", "-n", 2, "--no-python", "sh", "-c", "echo $RANK $0", "${local_rank}")
    assert sorted(done.stdout.splitlines()) == ["[rank 0] 0 0", "[rank 1] 1 1"]
    assert (done.returncode, done.stderr) == (0, "")


def test_a_command_that_fails_is_named_and_the_others_children_are_signalled(wrapper, warm):
    shell = """
        if [ $RANK = 1 ]; then until [ -e armed ]; do sleep 0.01; done; echo why >&2; exit 3; fi
        sh -c 'trap "sleep 0.3; touch saved; exit" TERM; touch armed; while :; do sleep 0.01; done'
    """
    assert warm(*wrapper(shell)).returncode == 1
    assert (report()["ranks"], report()["exit_code"]) == ([1], 3)
    assert "why" in report()["text"]
    assert Path("saved").exists()


@pytest.mark.long
def test_a_command_without_a_python_is_said_to_be_unjudged_after_a_minute(wrapper, warm):
    done = warm(*wrapper('until grep -q "after 60 s" "$COMMAND_STDERR"; do sleep 0.2; done'))
    assert (done.returncode, done.stderr.count("only the command's exit is watched")) == (0, 1)
    assert "ranks 0-1 are in the command (job.sh)" in done.stderr


def test_a_deadlock_inside_a_wrapper_is_named_with_its_line(wrapper, warm):
    source = "dist.barrier() if rank else dist.all_reduce(torch.ones(1))"
    assert warm(*wrapper("$python job.py; exit", source)).returncode == 1
    assert report()["kind"] == "deadlock"
    assert "job.py:6 in <module>" in report()["text"]


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("raise ValueError('bad shard')", "exception", "ValueError: bad shard"),
        pytest.param("os.kill(os.getpid(), 11)", "exit", "SIGSEGV", marks=pytest.mark.long),
    ],
)
def test_the_culprit_is_named_and_not_its_victim(wrapper, warm, fault, kind, words):
    """One that has raised is named even while its wrapper still cleans up."""
    linger = "[ $RANK = 1 ] && sleep 600" * (kind == "exception")
    shell = f"$python job.py; status=$?\n{linger}\nexit $status"
    source = f"dist.barrier()\nif rank: {fault}\ndist.barrier()"
    assert warm(*wrapper(shell, source)).returncode == 1
    assert (report()["kind"], report()["ranks"]) == (kind, [1])
    assert words in report()["summary"]


@pytest.mark.long
def test_ranks_that_disagree_fail_the_job_although_their_wrappers_succeed(wrapper, warm):
    source = "dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank else torch.float32))"
    assert warm(*wrapper("$python job.py; true", source)).returncode == 1
    assert report()["kind"] == "mismatch"


@pytest.mark.long
def test_a_wrapper_may_get_over_an_error_and_run_helpers_and_a_second_stage(wrapper, warm):
    shell = "$python -c 'import torch'; $python job.py fail || $python job.py"
    source = """
        dist.all_reduce(total := torch.ones(1)); print("sum", total.item())
        dist.destroy_process_group()
        assert not sys.argv[1:]
    """
    done = warm(*wrapper(shell, source))
    assert (done.returncode, done.stdout.count("sum 2.0")) == (0, 4)
    assert done.stderr.count("because a second Python has begun init_process_group") == 1


def test_the_python_gets_a_signal_once_and_its_shell_only_after_the_save(wrapper, warm):
    """Rank 0's shell must not reach its next line, and rank 1's trap would signal once more."""
    shell = """
        if [ $RANK = 0 ]; then $python job.py; echo done; exit; fi
        trap 'kill $child; echo trapped; exit' TERM; $python job.py & child=$!; wait; echo done
    """
    stop = "rank or os.kill(int(os.environ['COMMAND_PID']), signal.SIGTERM); time.sleep(600)"
    done = warm(*wrapper(shell, SAVES, stop))
    assert done.returncode == 128 + signal.SIGTERM
    seen = [re.findall(rf"\[rank {rank}\] (.*)", done.stdout) for rank in (0, 1)]
    assert seen == [["got 15", "saved"], ["got 15", "saved", "trapped"]]
    assert "rank 0 was ended by it" not in done.stderr


@pytest.mark.long
def test_a_warning_that_kills_only_the_shell_fails_nothing(wrapper, warm):
    source = "dist.barrier(); os.kill(os.getppid(), signal.SIGUSR1); time.sleep(1); print('ended')"
    done = warm(*wrapper("$python job.py; exit", source))
    assert (done.returncode, done.stdout.count("ended")) == (0, 2)
    assert done.stderr.count("job.sh has died of SIGUSR1") == 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("shell", "source"),
    [
        (
            "$python job.py; status=$?; [ $RANK = 1 ] && sleep 600; exit $status",
            """
            dist.barrier()
            if rank: raise ValueError("bad shard")
            try: dist.barrier()
            except RuntimeError: sys.exit(1)
            """,
        ),
        (
            "$python job.py; exit",
            """
            import threading; dist.barrier()
            if rank: threading.Timer(600, print).start(); raise ValueError("bad shard")
            dist.barrier()
            """,
        ),
    ],
    ids=["its victim exits with a status", "a thread keeps it from exiting"],
)
def test_a_python_that_has_raised_is_named_although(wrapper, warm, shell, source):
    command, *rest = wrapper(shell, source)
    assert warm(command, "--grace", 1, *rest).returncode == 1
    assert (report()["ranks"], "bad shard" in report()["summary"]) == ([1], True)


@pytest.mark.long
def test_a_save_outlasts_a_wrapper_that_a_schedulers_signal_has_killed(wrapper):
    arguments = wrapper(
        "$python job.py; exit", SAVES, "print('armed', flush=True); time.sleep(600)"
    )
    with Process([*COMMAND, *arguments]) as run:
        for rank in (0, 1):
            run.line_with(f"[rank {rank}] armed")
        for process in [run.popen, *run.family()]:
            process.terminate()
        assert run.exit_status() == 128 + signal.SIGTERM
    assert (run.output.count("] got 15"), run.output.count("] saved")) == (2, 2)


@pytest.mark.long
def test_a_profiler_can_wrap_each_rank(wrapper, warm):
    wrapper("", "def work():\n    sum(range(30_000_000))\nwork(); dist.barrier()")
    py_spy = Path(sys.executable).with_name("py-spy")
    record = py_spy, "record", "--format", "raw", "-o", "profile${local_rank}", "--"
    done = warm("run", "-n", 2, "--no-python", *record, sys.executable, "job.py")
    assert done.returncode == 0, done.stderr
    assert all("work (job.py" in Path(f"profile{rank}").read_text() for rank in (0, 1))


@pytest.mark.parametrize(
    ("content", "mode", "name", "complaint"),
    [
        (b"#!/bin/sh\n", 0o755, "job.sh", "it is not on PATH; write ./job.sh"),
        (b"#!/bin/sh\n", 0o644, "./job.sh", "it is not executable"),
        (b"#!/bin/sh\n", 0o755, "./other.sh", "there is no such program"),
        (b"#!/bin/sh\r\ntrue\r\n", 0o755, "./job.sh", "Windows line endings"),
        (b"\xef\xbb\xbf#!/bin/sh\n", 0o755, "./job.sh", "byte-order mark"),
    ],
)
def test_a_command_that_cannot_run_is_refused_at_once(write, warm, content, mode, name, complaint):
    Path("job.sh").write_bytes(content)
    os.chmod("job.sh", mode)
    done = warm("run", "--no-python", name)
    assert (done.returncode, complaint in done.stderr) == (2, True)


def test_with_virtual_local_rank_each_sees_only_its_gpu(warm):
    show = "--no-python", "sh", "-c", "echo $LOCAL_RANK $CUDA_VISIBLE_DEVICES"
    env = "--env", "CUDA_VISIBLE_DEVICES=5,7"
    done = warm("run", "-n", 2, *env, "--virtual-local-rank", *show)
    assert sorted(done.stdout.splitlines()) == ["[rank 0] 0 5", "[rank 1] 0 7"]


#: There is no GPU here. These two lines of torch's are all that would ask for one.
TWO_GPUS = """
    import torch.numa.binding
    torch.cuda.device_count = lambda: 2
    torch.numa.binding._get_numa_node_index_for_gpu_index = lambda gpu_index: 0
"""


@pytest.mark.long
@pytest.mark.parametrize("mode", numa.MODES)
def test_numa_binding_gives_each_rank_the_cpus_that_torch_chooses(write, warm, mode):
    write("site/sitecustomize.py", TWO_GPUS)
    write("job.py", "import os; print(sorted(os.sched_getaffinity(0)))")
    everyone = os.sched_getaffinity(0)
    done = warm(
        "run", "-n", 2, "--numa-binding", mode, "job.py", PYTHONPATH=os.path.abspath("site")
    )
    first, second = (set(json.loads(line[9:])) for line in done.stdout.splitlines())
    if "physical cores" in done.stderr:
        pytest.skip("needs two physical cores")
    assert (done.returncode, "no effect" in done.stderr) == (0, False)
    assert first and second and first | second <= everyone
    assert mode != "exclusive" or first.isdisjoint(second)


def test_numa_binding_without_a_gpu_says_so_and_the_job_runs(write, warm):
    write("job.py", "")
    done = warm("run", "--numa-binding", "node", "job.py")
    assert done.returncode == 0
    assert "--numa-binding has no effect (torch sees no GPU)" in done.stderr
