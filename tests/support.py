"""What many tests need: ranks' work, and ways to watch processes."""

import contextlib
import functools
import os
import select
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil

from coordinator.system.syscalls import pidfd_open

ROOT = Path(__file__).parent.parent
#: How long a test waits for something that should happen at once, on a loaded machine.
PATIENCE = 60


def rank_of(ctx):
    return ctx.rank


def world_sum(ctx, value=1):
    import torch
    import torch.distributed as dist

    tensor = torch.tensor([value])
    dist.all_reduce(tensor, group=ctx.world.group)
    return tensor.item()


def hang():
    while True:
        time.sleep(0.02)


def start_daemon(ctx):
    """A grandchild in a session of its own whose parent has gone. Returns its pid."""
    command = ["sh", "-c", "setsid sleep 600 >/dev/null 2>&1 </dev/null & echo $!"]
    return int(subprocess.run(command, capture_output=True, check=True).stdout)


def free_address():
    """On a loopback address that nothing else uses, so that the port stays free."""
    return f"127.{'.'.join(str(1 + byte % 254) for byte in os.urandom(3))}:29517"


def pids_of(group):
    return [rank.pid for rank in group.status().ranks if rank.pid]


def existing(pids):
    """Zombies count: they have not been reaped."""
    return [pid for pid in pids if psutil.pid_exists(pid)]


def wait_until(condition, limit=30, pause=0.05):
    """The first true value of `condition()`. For what can be seen only by asking."""
    deadline = time.monotonic() + limit
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {limit} s"
        time.sleep(pause)
    return value


def wait_until_dead(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError), open(pidfd_open(pid)) as pidfd:
            assert select.select([pidfd], [], [], PATIENCE)[0], f"process {pid} is still running"


def family(rank_pid):
    """The keeper, and every process under it, by name."""
    keeper = psutil.Process(rank_pid).parent().parent()
    return {process.name(): process.pid for process in [keeper, *keeper.children(recursive=True)]}


class Events(list):
    """An `on_event` that a test can wait on."""

    def __init__(self):
        super().__init__()
        self._changed = threading.Condition()

    def __call__(self, event):
        with self._changed:
            self.append(event)
            self._changed.notify_all()

    def of(self, kind):
        return [event for event in self if event.kind == kind]

    def wait_for(self, kind, count=1):
        with self._changed:
            assert self._changed.wait_for(lambda: len(self.of(kind)) >= count, PATIENCE), self
        return self.of(kind)

    def wait_until(self, matches):
        with self._changed:
            assert self._changed.wait_for(lambda: any(map(matches, self)), PATIENCE), self
        return next(filter(matches, self))


@contextlib.contextmanager
def caller(source, under=(), **options):
    """A program of its own, as `python -c`, with `coordinator`, `os` and this module in scope."""
    source = "import coordinator, os\nfrom tests.support import *\n" + textwrap.dedent(source)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*under, sys.executable, "-u", "-c", source]
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def run_caller(source, **options):
    with caller(source, **options) as process:
        out, err = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, err
    return out, err


def show_gpus(environ):
    """Undoes conftest.py's hiding of them."""
    environ.pop("CUDA_VISIBLE_DEVICES", None)
    if environ["TESTS_VISIBLE_GPUS"] != "all":
        environ["CUDA_VISIBLE_DEVICES"] = environ["TESTS_VISIBLE_GPUS"]
    return environ


@functools.cache
def gpu_count():
    if not Path("/dev/nvidiactl").exists():
        return 0
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.check_output(command, env=show_gpus(dict(os.environ))))
