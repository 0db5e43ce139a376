"""Machines on one host: each has a network namespace, a host name and a firewall.

The first shares the namespace that the calling thread is in, which gets two bridges and has no way
out. Each machine's name resolves to loopback, as on a stock Debian, and nothing asks DNS.
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from coordinator.host.keeper import keep
from tests.support import ROOT

TOOLS = ("ip", "nft", "unshare", "nsenter", "mount")
_BRIDGES = ("eth0", "fast0")


def why_not(network):
    """Why machines can't be made here, if it can't."""
    missing = [tool for tool in TOOLS if not shutil.which(tool)]
    return network.why_not or (missing and f"needs {', '.join(missing)} (iproute2, nftables)")


def _run(*command, **options):
    subprocess.run(command, check=True, text=True, timeout=30, **options)


class Machine:
    """`program` runs on it from `boot()` on. Whatever that starts ends with `stop()`."""

    def __init__(self, lan, name, number, program, env):
        self.name, self.address = name, lan.address_of(number)
        self.second_address = lan.address_of(number, network=1)
        self.hosts_file, self.log = lan.folder / f"{name}.hosts", lan.folder / f"{name}.log"
        self.hosts_file.write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        unshare = ["unshare", "--uts", "--mount", *(["--net"] if number > 1 else [])]
        with open(self.log, "wb") as log:
            self._keeper = subprocess.Popen(
                [*unshare, sys.executable, "-m", __name__, str(os.getpid()), name, *program],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=ROOT,
                env={**os.environ, "HOME": str(lan.folder), "PYTHONPATH": str(ROOT), **env},
                start_new_session=True,
            )

    def wait_for_namespaces(self):
        assert self._keeper.stdout.readline(), f"{self.name} could not set itself up"

    def plug_in(self, suffix):
        # The second network comes first, to mislead anything that takes the first interface.
        wiring = (("fast0", _BRIDGES[1], self.second_address), ("eth0", _BRIDGES[0], self.address))
        for inner, bridge, address in wiring:
            outer = f"{inner[0]}{self._keeper.pid}"
            peer = ("peer", "name", inner, "netns", str(self._keeper.pid))
            _run("ip", "link", "add", "name", outer, "type", "veth", *peer)
            _run("ip", "link", "set", outer, "master", bridge, "up")
            self.inside("ip", "address", "add", *f"{address}{suffix}".split(), "dev", inner)
            self.inside("ip", "link", "set", inner, "up")
        self.inside("ip", "link", "set", "lo", "up")

    def boot(self):
        self._keeper.stdin.close()

    @property
    def is_up(self):
        return self._keeper.poll() is None

    def prefix(self, folder):
        """For a command that is to run on it, in `folder`."""
        spaces = ("--net", "--uts", "--mount")
        return ["nsenter", f"--target={self._keeper.pid}", *spaces, "env", f"--chdir={folder}"]

    def inside(self, *command, **options):
        _run("nsenter", f"--target={self._keeper.pid}", "--net", *command, **options)

    @contextlib.contextmanager
    def firewall(self, *addresses):
        """Silently drops all traffic to and from these addresses."""
        family, listed = "ip6" if ":" in self.address else "ip", ", ".join(addresses)
        rules = f"""table inet test {{
            chain arriving {{ type filter hook prerouting priority 0; {family} saddr {{ {listed} }} drop; }}
        }}"""  # noqa: E501
        self.inside("nft", "--file", "-", input=rules)
        try:
            yield
        finally:
            self.inside("nft", "delete", "table", "inet", "test")

    def processes(self):
        return psutil.Process(self._keeper.pid).children(recursive=True)

    @contextlib.contextmanager
    def frozen(self):
        processes = self.processes()
        _signal(processes, signal.SIGSTOP)
        try:
            yield
        finally:
            _signal(processes, signal.SIGCONT)

    def kill(self):
        """All at once, as when the power goes."""
        processes = self.processes()
        _signal(processes, signal.SIGSTOP)
        _signal(processes, signal.SIGKILL)

    def stop(self):
        self._keeper.terminate()
        with self._keeper:
            self._keeper.wait(10)


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Lan(contextlib.ExitStack):
    def __init__(self, *, ipv6=False):
        super().__init__()
        self._ipv6, self._suffix, self._count = ipv6, "/64 nodad" if ipv6 else "/24", 0
        with contextlib.ExitStack() as on_error:
            on_error.push(self)
            self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
            (self.folder / "nsswitch.conf").write_text("passwd: files\nhosts: files\n")
            for network, bridge in enumerate(_BRIDGES):
                # A fixed hardware address: a bridge would otherwise change its own with its ports.
                _run(*f"ip link add name {bridge} address 2:0:0:0:0:{network} type bridge".split())
                self.callback(_run, "ip", "link", "delete", bridge)
                own = f"{self.address_of(1, network)}{self._suffix}"
                _run(*f"ip address add {own} dev {bridge}".split())
                _run("ip", "link", "set", bridge, "up")
            on_error.pop_all()

    def address_of(self, number, network=0):
        return f"fd77:{network + 1}::{number}" if self._ipv6 else f"10.77.{network}.{number}"

    def add(self, name, program=(), env=None):
        """It gets the next number, from 1."""
        self._count += 1
        machine = Machine(self, name, self._count, program, env or {})
        self.callback(machine.stop)
        machine.wait_for_namespaces()
        if self._count > 1:
            machine.plug_in(self._suffix)
        return machine


def _be_a_machine(owner, name, *program):
    def boot():
        folder = Path(os.environ["HOME"])
        socket.sethostname(name)
        _run("mount", "--bind", folder / f"{name}.hosts", "/etc/hosts")
        _run("mount", "--bind", folder / "nsswitch.conf", "/etc/nsswitch.conf")
        print(flush=True)
        sys.stdin.read()
        os.dup2(2, 1)
        os.execve(program[0], program, {**os.environ, "PYTHONUNBUFFERED": "1"})

    keep(int(owner), boot)


if __name__ == "__main__":
    _be_a_machine(*sys.argv[1:])
