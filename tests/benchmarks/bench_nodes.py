"""One command on each of two machines, with 4 ranks each, beside torchrun."""

import contextlib
import os
import signal
import sys
import time

from tests.benchmarks.bench_start import PROGRAM
from tests.benchmarks.measure import Row
from tests.machines import Lan, why_not
from tests.ray_fixtures import Network
from tests.service.harness import COMMAND, Process

ROUNDS = 3
TOOLS = {"ours": [*COMMAND, "run"], "torchrun": [sys.executable, "-m", "torch.distributed.run"]}


def job(tool, lan, machines):
    """Seconds to the first all-reduce, and from a rank's exception until both have exited."""
    meet = ["--nnodes=2", "--nproc-per-node=4", f"--master-addr={machines[0].address}"]
    env = {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1", "HOME": str(lan.folder)}
    with contextlib.ExitStack() as stack:
        began, nodes = time.perf_counter(), []
        for at, machine in enumerate(machines):
            command = [*TOOLS[tool], *meet, f"--node-rank={at}", PROGRAM, "torchrun", 8]
            nodes.append(
                stack.enter_context(Process(machine.prefix(lan.folder) + command, env=env))
            )
        pid = int(nodes[0].line_with("reduced").split()[-1])
        took, began = time.perf_counter() - began, time.perf_counter()
        os.kill(pid, signal.SIGUSR1)
        assert [node.popen.wait() for node in nodes] == [1, 1]
        return took, time.perf_counter() - began


def run():
    with contextlib.closing(Network()) as network, network.entered():
        if why_not(network):
            return []
        with Lan() as lan:
            machines = [lan.add(name) for name in ("ant", "bee")]
            for machine in machines:  # torch looks up both, and would wait for DNS.
                names = "".join(f"{each.address} {each.name}\n" for each in machines)
                machine.hosts_file.write_text(f"127.0.0.1 localhost\n{names}")
            turns = [[job(tool, lan, machines) for tool in TOOLS] for _ in range(ROUNDS)]
    ours, theirs = (list(map(list, zip(*each, strict=True))) for each in zip(*turns, strict=True))
    return [
        Row("Cold start, 2 nodes of 4 ranks", "s", ours[0], "torchrun", theirs[0]),
        Row("From exception to both nodes gone", "s", ours[1], "torchrun", theirs[1]),
    ]
