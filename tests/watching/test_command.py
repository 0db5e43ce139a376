"""`coordinator watch` and the variable, with real launchers and new interpreters."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests import machines
from tests.support import PATIENCE, wait_until
from tests.watching.launcher import our_lines, processes_in, reserved_port

WATCH = [sys.executable, "-m", "coordinator", "watch"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
SCRIPT = """\
import os, torch, torch.distributed as dist
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
{init}
if rank == 1 and os.environ.get("BUG") == attempt:
    dist.recv(torch.zeros(1), 0)
dist.all_reduce(x := torch.ones(1))
dist.destroy_process_group()
open(f"sum{{rank}}", "w").write(str(x.item()))
"""
#: torchrun keeps its store between attempts, so each needs keys of its own.
PER_ATTEMPT = "store=dist.PrefixStore(attempt, store), rank=rank, world_size=size"


def run(command, folder, **variables):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables
    done = subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, timeout=2 * PATIENCE
    )
    wait_until(lambda: not processes_in(folder), PATIENCE)
    return done


@pytest.mark.long
def test_torchruns_own_restart_takes_over_and_the_report_is_on_the_commands_stderr(tmp_path):
    init = f"dist.init_process_group('gloo', {PER_ATTEMPT})"
    (tmp_path / "train.py").write_text(SCRIPT.format(init=init))
    with reserved_port() as port:
        options = ["--nproc-per-node=2", "--max-restarts=1", f"--master-port={port}"]
        options += ["--redirects=3", "--log-dir=logs"]
        command = [*WATCH, "--kill", "--report", "r.json", "--", *TORCHRUN, *options, "train.py"]
        done = run(command, tmp_path, BUG="0")
    assert (done.returncode, (tmp_path / "sum1").read_text()) == (0, "2.0"), done.stderr
    assert [line.split()[0] for line in our_lines(done.stderr)] == ["deadlock"]
    assert "train.py:7 in <module>: dist.recv(torch.zeros(1), 0)" in done.stderr
    assert json.loads((tmp_path / "r.json").read_text())["kind"] == "deadlock"


@pytest.mark.parametrize("bug", ["0", pytest.param("none", marks=pytest.mark.long)])
@pytest.mark.long
def test_torchrun_on_two_machines(tmp_path, ray_network, bug):
    if reason := machines.why_not(ray_network):
        pytest.skip(reason)
    (tmp_path / "train.py").write_text(SCRIPT.format(init="dist.init_process_group('gloo')"))
    env = os.environ | {"COORDINATOR_WATCH": "kill", "BUG": bug, "GLOO_SOCKET_IFNAME": "eth0"}
    with machines.Lan() as lan:
        nodes, first = [lan.add(name) for name in ("first", "second")], lan.address_of(1)
        started = []
        for number, node in enumerate(nodes):
            options = ["--nnodes=2", f"--node-rank={number}", f"--nproc-per-node={1 + number}"]
            # The first reaches its own store by loopback, as where its name resolves to that.
            options += [f"--master-addr={first if number else 'localhost'}"]
            command = [*node.prefix(tmp_path), *TORCHRUN, *options, "train.py"]
            started.append(subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True))
        try:
            said = our_lines("".join(each.communicate(timeout=2 * PATIENCE)[1] for each in started))
        finally:
            for each in started:
                each.kill()
    wait_until(lambda: not processes_in(tmp_path), PATIENCE)
    if bug == "none":
        assert (said, (tmp_path / "sum2").read_text()) == ([], "3.0")
    else:
        assert len(said) == 1
        assert "on second: ranks wait for each other: rank 1 waits for message 1" in said[0]


def test_the_command_has_the_wrappers_pid_streams_signals_and_status(tmp_path):
    script = "trap 'echo caught; exit 9' USR1; echo $$ --kill; read line; echo $line; "
    script += "grep SigIgn /proc/self/status; while :; do sleep 0.05; done"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    ignored = subprocess.check_output(["sh", "-c", "grep SigIgn /proc/self/status"], text=True)
    with subprocess.Popen([*WATCH, "sh", "-c", script], cwd=tmp_path, text=True, **pipes) as shell:
        assert shell.stdout.readline() == f"{shell.pid} --kill\n"
        print("typed", file=shell.stdin, flush=True)
        assert (shell.stdout.readline(), shell.stdout.readline()) == ("typed\n", ignored)
        shell.send_signal(signal.SIGUSR1)
        out, err = shell.communicate(timeout=PATIENCE)
    assert (out, shell.returncode) == ("caught\n", 9)
    assert ["no process of the command began" in line for line in our_lines(err)] == [True]


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--", "no-such-program"], 127, "no-such-program: command not found"),
        (["--", "/etc/passwd"], 126, "/etc/passwd: can not be executed"),
        (["--stall", "soon", "true"], 2, "--stall must be a length of time"),
        (["--stall", "0", "true"], 2, "--stall must be more than 0"),
        (["--report", "no/folder", "true"], 2, "can't write a file there"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(tmp_path, arguments, status, text):
    done = run([*WATCH, *arguments], tmp_path)
    assert (done.returncode, [text in line for line in our_lines(done.stderr)]) == (status, [True])


@pytest.mark.long
def test_a_bad_value_gets_one_line_from_the_first_process_that_imports_torch(tmp_path):
    code = "import subprocess, sys, torch; subprocess.run([sys.executable, '-c', 'import torch'])"
    done = run([sys.executable, "-c", code], tmp_path, COORDINATOR_WATCH="kil")
    assert (done.returncode, our_lines(done.stderr)) == (
        0,
        ["COORDINATOR_WATCH must be 1, kill or 0, not 'kil'; the job runs unwatched"],
    )


def test_a_users_file_named_like_our_package_is_not_run_and_torch_still_imports(tmp_path):
    (tmp_path / "coordinator.py").write_text("print('ran')")
    done = run([sys.executable, "-c", "import torch"], tmp_path, COORDINATOR_WATCH="1")
    assert (done.returncode, done.stdout) == (0, "")
    assert "coordinator.py hides the package" in done.stderr


def test_without_the_variable_nothing_of_the_package_is_loaded(tmp_path):
    code = "import sys, torch; print([name for name in sys.modules if 'coordinator' in name])"
    assert run([sys.executable, "-c", code], tmp_path).stdout == "['_coordinator_autoload']\n"


@pytest.mark.long
def test_under_our_own_launcher_the_variable_adds_no_second_report(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.format(init="dist.init_process_group('gloo')"))
    command = [sys.executable, "-m", "coordinator", "run", "-n", "2", "train.py"]
    done = run(command, tmp_path, COORDINATOR_WATCH="1", BUG="0")
    assert sum(line.startswith("deadlock") for line in our_lines(done.stderr)) == 1
    assert "in the job" not in done.stderr


def test_the_command_gets_no_variable_but_ours(tmp_path):
    given = {"PATH": os.environ["PATH"], "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    done = subprocess.run([*WATCH, "env"], env=given, capture_output=True, text=True, cwd=tmp_path)
    names = {line.partition("=")[0] for line in done.stdout.splitlines()}
    assert names == {*given, "COORDINATOR_WATCH", "COORDINATOR_WATCH_COMMAND"}


@pytest.mark.long
def test_ranks_that_outlive_the_command_do_not_keep_its_stderr_open(tmp_path):
    (tmp_path / "serve.py").write_text(
        "import os, time, torch.distributed as dist\n"
        "store, rank = f'file://{os.getcwd()}/store', int(os.sys.argv[1])\n"
        "dist.init_process_group('gloo', store, rank=rank, world_size=2)\n"
        "while not os.path.exists('end'): time.sleep(0.05)\n"
    )
    script = 'for rank in 0 1; do "$0" serve.py $rank >log 2>&1 & done; '
    script += 'until "$0" -m coordinator inspect $! >log 2>&1; do sleep 0.5; done'
    try:
        command = [*WATCH, "sh", "-c", script, sys.executable]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=PATIENCE)
        assert (done.returncode, done.stderr) == (0, b"")
    finally:
        (tmp_path / "end").touch()
        wait_until(lambda: not processes_in(tmp_path), PATIENCE)
