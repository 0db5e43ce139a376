"""A real Ray cluster, with each node on a machine of its own."""

import contextlib
import sys

from tests.machines import Lan
from tests.support import wait_until

_HEAD = ("--head", "--port=6379", "--num-cpus=0", "--num-gpus=0", "--include-dashboard=false")
_ENV = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_enable_worker_prestart": "0"}


class Cluster(Lan):
    """A head without CPUs, and a node for each name: `(ray start's arguments, environment)`."""

    def __init__(self, nodes, *, ipv6=False):
        super().__init__(ipv6=ipv6)
        with contextlib.ExitStack() as on_error:
            on_error.push(self)
            (self.folder / "ray_bootstrap_config.yaml").write_text("{}\n")
            self.address = f"[{self.address_of(1)}]:6379" if ipv6 else f"{self.address_of(1)}:6379"
            self._start(nodes)
            on_error.pop_all()

    def _start(self, nodes):
        self.head = self._add_node("head", 1, _HEAD, {})
        self.head.boot()
        self.nodes = [
            self._add_node(name, number, [f"--address={self.address}", *arguments], env)
            for number, (name, (arguments, env)) in enumerate(nodes.items(), 2)
        ]
        _wait_for(self.head)
        for node in self.nodes:
            node.boot()
        for node in self.nodes:
            _wait_for(node)

    def _add_node(self, name, number, arguments, env):
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *arguments]
        start += [f"--node-ip-address={self.address_of(number)}", "--disable-usage-stats"]
        start += [f"--temp-dir={self.folder / name}", f"--object-store-memory={100 << 20}"]
        start += ["--include-log-monitor=false", "--no-monitor"]  # Processes that no test needs.
        return self.add(name, start, _ENV | env)


def _wait_for(node):
    wait_until(lambda: "--block" in node.log.read_text() or not node.is_up, 90)
    assert node.is_up, node.log.read_text()
