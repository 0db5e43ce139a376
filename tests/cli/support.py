"""Runs a command in the test's own process, where its ranks can fork from the warm launcher."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from coordinator.cli import app
from coordinator.control.engine.printer import finish
from coordinator.launchers.local import agents_of


def run_here(*arguments, **variables):
    """Gives what `subprocess.run` would.

    A script can read what the command has said so far in the file that COMMAND_STDERR names, and
    can signal the command at COMMAND_PID.
    """
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        variables |= {"COMMAND_STDERR": folder / "stderr", "COMMAND_PID": os.getpid()}
        for name, value in variables.items():
            patch.setenv(name, str(value))
        for name in ("stdout", "stderr"):
            patch.setattr(sys, name, stack.enter_context(open(folder / name, "w", buffering=1)))
        patch.setattr(sys, "argv", ["coordinator", *map(str, arguments)])
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
            number = signal.Signals[name]
            stack.callback(signal.signal, number, signal.getsignal(number))
        status = app._run_command()
        finish()
        out, err = ((folder / name).read_text() for name in ("stdout", "stderr"))
        return subprocess.CompletedProcess(arguments, status, out, err)


@pytest.fixture
def warm(local, monkeypatch):
    """`run_here`, with the suite's launcher in place of the one that the command would make."""
    for module in ("coordinator.cli.check", "coordinator.cli.job.run"):
        monkeypatch.setattr(f"{module}.Local", lambda preload=(): local)
    monkeypatch.setattr(agents_of(local), "stdin", False)  # `run` turns it on.
    return run_here


@pytest.fixture(autouse=True)
def usual_variables(monkeypatch):
    """Groups of any size then fork from one template, and `breakpoint()` is Python's own.

    An earlier test's `ray.init` sets PYTHONBREAKPOINT for good, and commands would inherit it.
    """
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, source):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source))

    return write
