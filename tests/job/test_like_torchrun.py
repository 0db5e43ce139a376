"""Runs each script under torchrun and under `run`, and compares what its ranks saw and the status.

docs/torchrun.md lists the differences that these tests expect.
"""

import json
import os
import re
import signal
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

from coordinator.cli.job.torchrun import translate
from tests.service.harness import COMMAND, Process, coordinator, until
from tests.support import ROOT

LAUNCHERS = {"torchrun": [sys.executable, "-m", "torch.distributed.run"], "run": [*COMMAND, "run"]}
NOTES = """\
import json, os, signal, sys, time
rank = int(os.environ["RANK"])
def note(*facts):
    with open(f"seen{rank}", "a") as file: print(json.dumps(facts, default=str), file=file)
def listen(*names, then=sys.exit):
    for name in names:
        signal.signal(signal.Signals[name], lambda n, _: (note(signal.Signals(n).name), then()))
def armed():
    open(f"armed{rank}", "w").close()
"""
GROUP = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
"""
STOPS = 'listen("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")\n'
WAITS = "armed(); time.sleep(600)"


class Case(NamedTuple):
    parts: tuple
    options: str = ""
    #: Sent to the launcher once the ranks are armed.
    signal: int = 0
    command: str = "job.py"
    status: int = 0


CASES = {
    "collectives": Case((GROUP, """
        torch.manual_seed(rank)
        dist.all_reduce(x := torch.randn(3)); note(x.tolist())
        dist.all_gather_object(names := [None] * 2, f"rank {rank}"); note(names)
        dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
        dist.broadcast(x.mul_(rank + 2), 1, dist.new_group([0, 1])); note(x.tolist())
    """)),
    "loader workers": Case((GROUP, """
        from torch.utils.data import DataLoader, DistributedSampler
        data = list(range(12))
        for batch in DataLoader(data, 3, sampler=DistributedSampler(data), num_workers=1):
            dist.all_reduce(batch); note(batch.tolist())
    """)),
    "a variable ahead of torch": Case(
        ('os.environ["TORCH_DISTRIBUTED_DEBUG"] = "INFO"', GROUP, "note(dist.get_debug_level())")
    ),
    "a module with arguments": Case(
        ("note(sys.argv[1:], __name__, __spec__.name)",), command="-m job --gpu=${local_rank} -n 3"
    ),
    "threads and exit hooks": Case(("""
        import atexit, threading
        atexit.register(note, "hook"); threading.Timer(0.2, note, ["thread"]).start()
    """,)),
    "a shell wrapper": Case(
        (GROUP, "dist.barrier(); note(os.environ['WRAPPED'], sys.argv[1:])"),
        command="--no-python ./job.sh a",
    ),
    "a rank that raises": Case((GROUP, STOPS, """
        dist.barrier()
        if rank: raise ValueError
        time.sleep(600)
    """), status=1),
    "a rank that crashes": Case((GROUP, STOPS, """
        dist.barrier()
        if rank: os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)
    """), status=1),
    "a restart": Case((STOPS, """
        note(attempt := os.environ["TORCHELASTIC_RESTART_COUNT"]); armed()
        while attempt == "0" and not (rank and os.path.exists("armed0")): time.sleep(0.01)
        sys.exit(3 * (attempt == "0"))
    """), "--max-restarts 1"),
    "a rank that ends early": Case((GROUP, "dist.barrier(); time.sleep(2 * rank); note('ended')")),
    "SIGTERM": Case((STOPS, WAITS), signal=signal.SIGTERM),
    "SIGHUP": Case((STOPS, WAITS), signal=signal.SIGHUP),
    "Ctrl-C": Case(
        (f"try: {WAITS}\nexcept KeyboardInterrupt: note('interrupted')",), signal=signal.SIGINT
    ),
    "a save that overruns": Case(
        ('listen("SIGTERM", then=lambda: (time.sleep(30), note("too late")))', WAITS),
        "--shutdown-timeout 1",
        signal.SIGTERM,
    ),
}  # fmt: skip


def outcome(launcher, case):
    """The exit status, and what each rank has noted."""
    folder = Path(launcher).absolute()
    folder.mkdir()
    (folder / "job.py").write_text("\n".join([NOTES, *map(textwrap.dedent, case.parts)]))
    (folder / "job.sh").write_text(f'#!/bin/sh\nWRAPPED=yes {sys.executable} job.py "$@"\nexit\n')
    (folder / "job.sh").chmod(0o755)
    words = f"--nproc-per-node 2 {case.options} {case.command}".split()
    with Process(["env", "--default-signal", *LAUNCHERS[launcher], *words], cwd=folder) as job:
        if case.signal:
            until(lambda: len(list(folder.glob("armed?"))) == 2)
            job.popen.send_signal(case.signal)
        status = job.exit_status()
    files = [folder / f"seen{rank}" for rank in (0, 1)]
    return status, [
        list(map(json.loads, file.read_text().splitlines())) if file.exists() else []
        for file in files
    ]


@pytest.fixture
def isolated(ray_network, tmp_path, monkeypatch):
    if ray_network.why_not:  # torchrun's store listens on every interface.
        pytest.skip(ray_network.why_not)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "name", [n if n == "SIGTERM" else pytest.param(n, marks=pytest.mark.long) for n in CASES]
)
def test_the_ranks_see_the_same_and_the_status_differs_only_after_a_signal(isolated, name):
    case = CASES[name]
    theirs, ours = (outcome(launcher, case) for launcher in LAUNCHERS)
    assert ours[1] == theirs[1] and ours[1][0]
    assert (theirs[0], ours[0]) == ((1, 128 + case.signal) if case.signal else (case.status,) * 2)


@pytest.mark.long
def test_only_torchrun_signals_a_ranks_children(isolated):
    source = """
        import subprocess
        child = subprocess.Popen(["sleep", "600"])
        listen("SIGTERM", then=lambda: (time.sleep(0.5), note(child.poll()), sys.exit()))
    """
    case = Case((source, WAITS), signal=signal.SIGTERM)
    assert [outcome(each, case)[1][0][1] for each in LAUNCHERS] == [[-signal.SIGTERM], [None]]


@pytest.mark.long
def test_a_warning_signal_ends_only_torchruns_job(isolated):
    source = 'listen("SIGUSR1", then=int); armed()\nwhile not os.path.exists(f"seen{rank}"): pass'
    case = Case((source,), "--signals-to-handle SIGTERM,SIGUSR1", signal.SIGUSR1)
    assert [outcome(each, case) for each in LAUNCHERS] == [
        (status, [[["SIGUSR1"]]] * 2) for status in (1, 0)
    ]


def table(heading):
    """From the manual: for each name in the first column, the rest of its row."""
    section = (ROOT / "docs/torchrun.md").read_text().partition(f"## {heading}\n")[2]
    rows = re.findall(r"(?m)^\| (`.*?) \|(.*)", section.partition("\n## ")[0])
    return {name: rest for names, rest in rows for name in re.findall("`(.*?)`", names)}


def test_the_manual_has_each_option_of_torchruns_parser_and_says_which_have_no_effect(
    write, monkeypatch
):
    from torch.distributed.run import get_args_parser

    rows, actions = table("torchrun's options"), get_args_parser()._actions
    theirs = {name for each in actions for name in each.option_strings if "_" not in name}
    assert theirs - {"-h", "--help"} <= rows.keys()
    assert rows.keys() - theirs <= {name for name in rows if "torch 2." in rows[name]}
    for name in rows:
        if "Refused" not in rows[name]:
            words, options = translate([name, "1", "x.py"], {"-m": False, "--grace": True})
            assert options.values or words[0] in ("-m", "--grace", "--module"), name
    ignored = [name for name in rows if "no effect" in rows[name]]
    write("job.py", "")
    done = coordinator("run", *(f"{name}=1" for name in ignored), "job.py")
    assert done.stderr == f"coordinator: {', '.join(ignored)} have no effect here\n"


@pytest.mark.long
def test_the_manual_has_each_variable_that_torchrun_sets_and_so_do_we(isolated):
    case = Case(("note(*os.environ)",))
    theirs, ours = (set(outcome(each, case)[1][0][0]) - {*os.environ} for each in LAUNCHERS)
    listed = table("Variables")
    assert theirs <= listed.keys()
    assert {name for name in theirs - ours if "not set" not in listed[name]} == set()
