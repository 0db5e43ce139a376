"""A launcher that is none of ours: it imports torch once, and forks a Python script for each rank.

A rank ends as any script does, through the interpreter's own exit. It is watched because its
script calls `coordinator.watch()`.
"""

import contextlib
import json
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import textwrap
import uuid

import psutil

from tests.cli.support import run_here
from tests.support import PATIENCE, ROOT, wait_until

HEAD = """\
import os, signal, sys, threading, time
import torch, torch.distributed as dist
import coordinator
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
def mark(name): open(name, "w").close()
def until(name):
    while not os.path.exists(name): time.sleep(0.01)
def total():
    dist.all_reduce(x := torch.ones(1))
    return x.item()
"""
INIT = "dist.init_process_group('gloo')"


class Launcher(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self._name = f"\0test-launcher-{uuid.uuid4().hex}"
        env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._name)
            listener.listen(64)
            command = [sys.executable, "-u", "-m", __name__, str(listener.fileno())]
            server = subprocess.Popen(command, cwd=ROOT, env=env, pass_fds=[listener.fileno()])
        self.enter_context(server)
        self.callback(server.kill)

    def start(self, script, env, log):
        sock = socket.socket(socket.AF_UNIX)
        sock.connect(self._name)
        sock.settimeout(PATIENCE)
        sock.sendall(json.dumps([str(script), env, str(log)]).encode() + b"\n")
        return Rank(sock, log)


class Rank:
    def __init__(self, sock, log):
        with sock:
            self._replies = sock.makefile()
        self.pid, self._log, self._status = int(self._replies.readline()), log, None

    @property
    def output(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    @property
    def is_running(self):
        return self._status is None and psutil.pid_exists(self.pid)

    def wait(self):
        if self._status is None:
            self._status = int(self._replies.readline())
            self._replies.close()
        return self._status

    def signal(self, number):
        if self.is_running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


@contextlib.contextmanager
def reserved_port():
    """A store can listen at it, and the kernel gives it to nobody else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


def processes_in(folder):
    def is_inside(process):
        with contextlib.suppress(psutil.Error, OSError):
            return process.status() != "zombie" and process.cwd() == str(folder)

    return list(filter(is_inside, psutil.process_iter()))


def our_lines(output):
    """The first line of each thing that we have said, less its time."""
    return re.findall(r"(?m)^coordinator: (.*?)(?: \[[\d-]{10} [\d:]{8} [+-]\d{4}\])?$", output)


class Job(contextlib.ExitStack):
    """Its processes, and its observers, are those that run in its folder."""

    def __init__(self, launcher, folder):
        super().__init__()
        folder.mkdir()
        self._launcher, self.folder, self.ranks = launcher, folder, []
        self.port = self.enter_context(reserved_port())
        self.callback(self._sweep)

    def start(self, body, ranks=3, *, size=None, hosts=1, init=INIT, watch="", env=None):
        """`ranks` is a count, or a list of numbers. They are dealt out to the `hosts` in turn.

        Each of those reaches the store at another loopback address, and so has its own observer.
        """
        numbers = range(ranks) if isinstance(ranks, int) else ranks
        script = self.folder / f"train{len(self.ranks) or ''}.py"
        call = "" if watch is None else f"coordinator.watch({watch})"
        parts = HEAD, call, textwrap.dedent(init), "mark(f'made{rank}')", textwrap.dedent(body)
        script.write_text("\n".join(parts))
        for number in numbers:
            variables = {"RANK": number, "WORLD_SIZE": size or len(numbers)}
            variables |= {"MASTER_ADDR": f"127.0.0.{1 + number % hosts}", "MASTER_PORT": self.port}
            variables |= {"GLOO_SOCKET_IFNAME": "lo", **(env or {})}
            log = self.folder / f"{len(self.ranks)}.log"
            texts = {name: str(value) for name, value in variables.items()}
            self.ranks.append(self._launcher.start(script, texts, log))
        return self

    @property
    def output(self):
        return "\n".join(rank.output for rank in self.ranks)

    @property
    def said(self):
        return our_lines(self.output)

    def says(self, text):
        """Waits for a first line of ours that has this text."""
        return wait_until(lambda: [line for line in self.said if text in line], PATIENCE)[0]

    def reaches(self, name):
        wait_until((self.folder / name).exists, PATIENCE, 0.01)

    def has_met(self):
        """Waits until the ranks have made their group, and their observers have one judge."""
        for rank in range(len(self.ranks)):
            self.reaches(f"made{rank}")

        def sees_all():
            done = run_here("inspect", "--json", self.ranks[0].pid)
            return done.stdout and all(each["pid"] for each in json.loads(done.stdout)["ranks"])

        wait_until(sees_all, PATIENCE)
        return self

    def allow(self, name):
        (self.folder / name).touch()

    def observers(self):
        def is_observer(process):
            with contextlib.suppress(psutil.Error, OSError):
                return process.name() == "coord-observer"

        return list(filter(is_observer, processes_in(self.folder)))

    def observer_of(self, number):
        """That of the rank which was started as the `number`th, once it has admitted that rank."""

        def holds_its_log(process):
            with contextlib.suppress(psutil.Error, OSError):
                return any(f.path.endswith(f"/{number}.log") for f in process.open_files())

        return wait_until(lambda: list(filter(holds_its_log, self.observers())), PATIENCE)[0]

    def ends(self):
        """The ranks' statuses, once nothing of the job is left."""
        statuses = [rank.wait() for rank in self.ranks]
        wait_until(lambda: not processes_in(self.folder), PATIENCE)
        return statuses

    def _sweep(self):
        for rank in self.ranks:
            rank.signal(signal.SIGKILL)
        try:
            self.ends()
        finally:
            for process in processes_in(self.folder):
                process.kill()


def _serve(listener):
    """Returns only in a rank, with its script."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as sock:
            if os.fork():
                continue
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            with sock.makefile() as requests:
                script, env, log = json.loads(requests.readline())
            if rank := os.fork():
                sock.sendall(b"%d\n" % rank)
                sock.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1]))
                os._exit(0)
        with open(log, "w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.chdir(os.path.dirname(script))
        os.environ.update(env)
        return script


if __name__ == "__main__":
    import gc

    import coordinator.watching.rank.joining  # noqa: F401

    gc.freeze()  # Otherwise each rank's exit copies all of torch's pages.
    runpy.run_path(_serve(socket.socket(fileno=int(sys.argv[1]))), run_name="__main__")
