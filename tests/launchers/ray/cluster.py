"""A real Ray cluster whose nodes each have a network namespace, a host name and a firewall.

The head shares the namespace that the calling thread is in, which has two bridges and no way out.
Each node's name resolves to loopback, as on a stock Debian, and nothing asks DNS.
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
from tests.support import wait_until

TOOLS = ("ip", "nft", "unshare", "nsenter", "mount")
_ROOT = Path(__file__).parents[3]


def why_not(network):
    """Why such a cluster can't be made here, if it can't."""
    missing = [tool for tool in TOOLS if not shutil.which(tool)]
    return network.why_not or (missing and f"needs {', '.join(missing)} (iproute2, nftables)")


def _run(*command, **options):
    subprocess.run(command, check=True, text=True, timeout=30, **options)


class Node:
    def __init__(self, cluster, name, number, arguments, env):
        self.name, self.address = name, cluster.address_of(number)
        self.second_address = cluster.address_of(number, network=1)
        self.hosts_file = cluster.folder / f"{name}.hosts"
        self.hosts_file.write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        spaces = ["--uts", "--mount", *(["--net"] if number > 1 else [])]
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *arguments]
        start += [f"--node-ip-address={self.address}", f"--object-store-memory={100 << 20}"]
        start += [f"--temp-dir={cluster.folder / name}", "--disable-usage-stats"]
        start += ["--include-log-monitor=false", "--no-monitor"]  # Processes that no test needs.
        with open(cluster.folder / f"{name}.log", "wb") as log:
            self._keeper = subprocess.Popen(
                [
                    "unshare",
                    *spaces,
                    sys.executable,
                    "-m",
                    __name__,
                    str(os.getpid()),
                    name,
                    *start,
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=_ROOT,
                env={**os.environ, **env},
                start_new_session=True,
            )

    def wait_for_namespaces(self):
        assert self._keeper.stdout.readline(), f"{self.name} could not set itself up"

    def plug_in(self, bridges, suffix):
        # The second network comes first, to mislead anything that takes the first interface.
        wiring = (("fast0", bridges[1], self.second_address), ("eth0", bridges[0], self.address))
        for inner, bridge, address in wiring:
            outer = f"{inner[0]}{self._keeper.pid}"
            peer = ("peer", "name", inner, "netns", str(self._keeper.pid))
            _run("ip", "link", "add", "name", outer, "type", "veth", *peer)
            _run("ip", "link", "set", outer, "master", bridge, "up")
            self.inside("ip", "address", "add", *f"{address}{suffix}".split(), "dev", inner)
            self.inside("ip", "link", "set", inner, "up")
        self.inside("ip", "link", "set", "lo", "up")

    def start_ray(self):
        self._keeper.stdin.close()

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


class Cluster:
    """A head without CPUs, and a node for each name: `(ray start's arguments, environment)`."""

    def __init__(self, nodes, *, ipv6=False):
        self._ipv6 = ipv6
        with contextlib.ExitStack() as self._stack:
            self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
            (self.folder / "ray_bootstrap_config.yaml").write_text("{}\n")
            (self.folder / "nsswitch.conf").write_text("passwd: files\nhosts: files\n")
            self._start(nodes)
            self._stack = self._stack.pop_all()

    def address_of(self, number, network=0):
        return f"fd77:{network + 1}::{number}" if self._ipv6 else f"10.77.{network}.{number}"

    def _start(self, nodes):
        suffix, bridges = "/64 nodad" if self._ipv6 else "/24", ("eth0", "fast0")
        for network, bridge in enumerate(bridges):
            # A fixed hardware address: a bridge would otherwise change its own as ports are added.
            _run(
                "ip",
                "link",
                "add",
                "name",
                bridge,
                "address",
                f"2:0:0:0:0:{network}",
                "type",
                "bridge",
            )
            self._stack.callback(_run, "ip", "link", "delete", bridge)
            _run(
                "ip",
                "address",
                "add",
                *f"{self.address_of(1, network)}{suffix}".split(),
                "dev",
                bridge,
            )
            _run("ip", "link", "set", bridge, "up")
        host = self.address_of(1)
        self.address = f"[{host}]:6379" if self._ipv6 else f"{host}:6379"
        head = [
            "--head",
            "--port=6379",
            "--num-cpus=0",
            "--num-gpus=0",
            "--include-dashboard=false",
        ]
        self.head = self._add("head", 1, head, {})
        self.head.start_ray()
        self.nodes = [
            self._add(name, number, [f"--address={self.address}", *arguments], env)
            for number, (name, (arguments, env)) in enumerate(nodes.items(), 2)
        ]
        for node in self.nodes:
            node.plug_in(bridges, suffix)
        self._wait_for(self.head)
        for node in self.nodes:
            node.start_ray()
        for node in self.nodes:
            self._wait_for(node)

    def _add(self, name, number, arguments, env):
        common = {
            "HOME": str(self.folder),
            "PYTHONPATH": str(_ROOT),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_enable_worker_prestart": "0",
        }
        node = Node(self, name, number, arguments, common | env)
        self._stack.callback(node.stop)
        node.wait_for_namespaces()
        return node

    def _wait_for(self, node):
        log = self.folder / f"{node.name}.log"
        wait_until(lambda: "--block" in log.read_text() or node._keeper.poll() is not None, 90)
        assert node._keeper.poll() is None, log.read_text()

    def close(self):
        self._stack.close()


def _be_a_node(owner, name, *start):
    def run_ray():
        folder = Path(os.environ["HOME"])
        socket.sethostname(name)
        _run("mount", "--bind", folder / f"{name}.hosts", "/etc/hosts")
        _run("mount", "--bind", folder / "nsswitch.conf", "/etc/nsswitch.conf")
        print(flush=True)
        sys.stdin.read()
        os.dup2(2, 1)
        os.execve(start[0], start, {**os.environ, "PYTHONUNBUFFERED": "1"})

    keep(int(owner), run_ray)


if __name__ == "__main__":
    _be_a_node(*sys.argv[1:])
