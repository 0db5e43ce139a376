"""The same command on several machines, each with a network of its own."""

import contextlib
import json
import re
import signal
import socket
from pathlib import Path

import psutil
import pytest

from tests.machines import Lan, why_not
from tests.service.harness import COMMAND, Process, is_running, until

PRELUDE = """
import os, signal, sys, time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
rank, attempt = dist.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.all_reduce(total := torch.ones(1))
print(f"attempt {attempt}: sum {total.item():g} on node {os.environ['GROUP_RANK']}")
"""
FOREVER = "time.sleep(600)"


class Site:
    def __init__(self, lan, folder):
        self._lan, self.folder = lan, folder
        self.machines = {name: lan.add(name) for name in ("ant", "bee", "cat")}
        self.head = self.machines["ant"].address

    def script(self, body=""):
        (self.folder / "job.py").write_text(PRELUDE + body)

    def run(self, name, line, **env):
        """The machines share a home, and so a token."""
        prefix = [*self.machines[name].prefix(self.folder), "env", "--default-signal"]
        command = [*prefix, *COMMAND, "run", *line.split(), "job.py"]
        return self._lan.enter_context(Process(command, env={"HOME": str(self.folder), **env}))

    def static(self, names, line=""):
        meet = f"--nnodes {len(names)} --master-addr {self.head} {line}"
        return [self.run(name, f"{meet} --node-rank {at}") for at, name in enumerate(names)]

    def leftovers(self):
        processes = psutil.process_iter(["cwd", "name"])
        ours = (each for each in processes if each.info["cwd"] == str(self.folder))
        return [each.info["name"] for each in ours if is_running(each)]


@pytest.fixture
def site(ray_network, tmp_path):
    if reason := why_not(ray_network):
        pytest.skip(reason)
    with Lan() as lan:
        yield (site := Site(lan, tmp_path))
        until(lambda: not site.leftovers())


def statuses(nodes):
    return [node.exit_status() for node in nodes]


def verdict(node):
    """The report's first line."""
    return re.search(r"(?m)^coordinator: (.*)\n  ", node.output.rpartition("waiting for n")[2])[1]


def test_nodes_come_in_any_order_with_their_own_ranks_and_a_name_that_resolves_late(site):
    site.script(
        "print(*map(os.environ.get, ['ROLE_NAME', 'ROLE_RANK', 'LOCAL_WORLD_SIZE', 'OWN']))"
    )
    pet = {"PET_NNODES": "3", "PET_MASTER_ADDR": "ant", "PET_MASTER_PORT": "23456", "RANK": "9"}
    bee = site.run("bee", "--role b", PET_NODE_RANK="2", PET_NPROC_PER_NODE="2", OWN="b", **pet)
    bee.line_with("its name does not resolve")
    for name in ("bee", "cat"):
        with site.machines[name].hosts_file.open("a") as hosts:
            print(site.head, "ant", file=hosts)
    ant = site.run("ant", "", PET_NODE_RANK="0", OWN="a", **pet)
    for node in (ant, bee):
        node.line_with("waiting for node 1 to join; joined: node 0 (ant), node 2 (bee)")
    with contextlib.ExitStack() as strays:
        for chatter in (b"", b"GET / HTTP/1.1\r\n\r\n"):
            strays.enter_context(socket.create_connection((site.head, 23456))).send(chatter)
        cat = site.run("cat", "", PET_NODE_RANK="1", **pet)
        assert statuses([ant, bee, cat]) == [0, 0, 0]

    def printed(node):
        return sorted(line.strip() for line in node.lines if line.startswith("[rank"))

    assert printed(ant) == ["[rank 0] attempt 0: sum 4 on node 0", "[rank 0] default 0 1 a"]
    assert printed(cat) == ["[rank 1] attempt 0: sum 4 on node 1", "[rank 1] default 1 1 None"]
    assert printed(bee)[1::2] == ["[rank 2] b 0 2 b", "[rank 3] b 1 2 b"]


def test_a_deadlock_across_nodes_gets_one_verdict_and_one_status_on_all(site, tmp_path):
    site.script("dist.recv(total, 2) if rank == 3 else dist.barrier()")
    line = f"--nnodes 2 --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint {site.head}"
    nodes = [site.run(name, f"{line} --deadlock 0.3 --log-dir logs") for name in ("bee", "ant")]
    assert statuses(nodes) == [1, 1]
    first, second = (json.loads(file.read_text()) for file in tmp_path.rglob("report.json"))
    assert first == second
    assert (first["kind"], first["ranks"], first["host"]) == ("deadlock", [3], "bee")
    assert [verdict(node) for node in nodes] == [first["summary"]] * 2


def test_a_killed_node_is_named_and_rejoins_and_then_the_coordinating_one_is_lost(site):
    site.script(FOREVER)
    ant, bee, cat = site.static(["ant", "bee", "cat"], "--max-restarts 1")
    for node in (ant, bee, cat):
        node.line_with("attempt 0")
    family = bee.family()
    bee.popen.kill()
    for node in (ant, cat):
        node.line_with("host bee (node 1, rank 1) became unreachable")
        node.line_with("waiting for node 1 (bee) to join")
    until(lambda: not any(map(is_running, family)))
    bee = site.run("bee", f"--nnodes 3 --master-addr {site.head} --node-rank 1 --max-restarts 1")
    for at, node in enumerate((ant, bee, cat)):
        node.line_with(f"attempt 1: sum 3 on node {at}")
    ant.popen.kill()
    assert statuses([bee, cat]) == [1, 1]
    for node in (bee, cat):
        node.line_with("the coordinating node, node 0 (ant)")


def test_an_evicted_node_is_replaced_and_one_whose_ranks_have_ended_is_not_missed(site):
    site.script(
        "while rank == 0 and not os.path.exists('uploaded'): time.sleep(0.02)\n"
        "attempt or " + FOREVER
    )
    options = "--max-restarts 1 --deadlock 0.1"
    ant, bee = site.static(["ant", "bee"], options)
    bee.line_with("attempt 0")
    bee.popen.terminate()
    assert bee.exit_status() == 128 + signal.SIGTERM
    ant.line_with("node 1 (bee) was told to stop by SIGTERM")
    bee = site.run("bee", f"--nnodes 2 --master-addr {site.head} --node-rank 1 {options}")
    bee.line_with("attempt 1")
    until(lambda: "coord-rank1" not in site.leftovers())
    until(lambda: all(map(is_running, bee.family())))  # Its agent has reaped it, and told so.
    bee.popen.kill()
    ant.line_with("node 1 (bee) was lost after its ranks had ended")
    ant.line_with("no progress")  # It has been probed meanwhile.
    Path(site.folder, "uploaded").touch()
    assert ant.exit_status() == 0


def test_a_job_that_is_cancelled_on_every_node_is_aborted_and_blames_none(site):
    site.script(FOREVER)
    ant, bee = site.static(["ant", "bee"], "--max-restarts 1")
    bee.line_with("attempt 0")
    bee.popen.terminate()
    ant.popen.terminate()
    assert statuses([ant, bee]) == [128 + signal.SIGTERM] * 2
    assert "coordinator: aborted" in ant.output
    assert not any(word in ant.output for word in ("unreachable", "restart"))


def test_output_that_one_node_loses_fails_the_job_on_all(site):
    site.script()
    meet = f"--nnodes 2 --master-addr {site.head} --node-rank"
    ant = site.run("ant", f"{meet} 0")
    command = [*site.machines["bee"].prefix(site.folder), *COMMAND, "run", *meet.split(), 1]
    to_full_disk = ["sh", "-c", 'exec "$@" job.py >/dev/full', "sh", *command]
    with Process(to_full_disk, env={"HOME": str(site.folder)}) as bee:
        assert statuses([ant, bee]) == [1, 1]
    assert "output was lost on node 1 (bee)" in ant.output


def test_a_cut_link_is_named_on_both_sides_and_ranks_have_their_grace(site):
    site.script(
        "signal.signal(signal.SIGTERM, lambda *_: time.sleep(0.3) or sys.exit(print('saved')))\n"
        "print('armed')\n" + FOREVER
    )
    ant, bee = site.static(["ant", "bee"])
    bee.line_with("armed")
    with site.machines["bee"].firewall(site.head):
        assert statuses([ant, bee]) == [1, 1]
    assert "host bee (node 1, rank 1) became unreachable" in verdict(ant)
    assert re.match(r"the coordinating node, node 0 \(ant\).*silent", verdict(bee))
    assert "[rank 0] saved" in ant.output and "[rank 1] saved" in bee.output


def test_nodes_with_a_wrong_token_or_job_are_told_so_and_one_that_never_joins_is_named(site):
    site.script()
    line = f"--nnodes 3 --master-addr {site.head} --rdzv-conf join_timeout="
    ant = site.run("ant", f"{line}10m")
    mistakes = {
        "wrong token. This node's is from COORDINATOR_TOKEN": ("", {"COORDINATOR_TOKEN": "guess"}),
        "its job id is '7', and the coordinating node's is 'none'": ("--rdzv-id 7", {}),
        "its --nnodes is 2, and the coordinating node's is 3": ("--nnodes 2", {}),
    }
    for complaint, (options, env) in mistakes.items():
        bee = site.run("bee", f"{line}10m --node-rank 1 {options}", **env)
        assert (bee.exit_status(), complaint in bee.output) == (2, True)
    ant.line_with(f"turned away {site.machines['bee'].address}: it did not prove the token")
    ant.popen.terminate()
    assert ant.exit_status() == 128 + signal.SIGTERM
    alone = site.run("bee", f"{line}0.2 --node-rank 1")
    assert alone.exit_status() == 1
    assert "node 0, did not come up" in verdict(alone)
    alone = site.run("ant", f"{line}0.2")
    assert (alone.exit_status(), verdict(alone)) == (1, "nodes 1-2 did not join in 0.2 s")


def test_a_range_starts_with_the_nodes_that_came_and_a_late_one_waits_for_a_restart(site):
    site.script("while not attempt and not os.path.exists('fail'): time.sleep(0.02)\n1 / attempt")
    line = f"--nnodes 2:3 --rdzv-backend c10d --rdzv-endpoint {site.head} --max-restarts 1"
    line += " --rdzv-conf last_call_timeout=0.1"
    nodes = [site.run(name, line) for name in ("ant", "cat")]
    nodes[1].line_with("starting with 2 of up to 3 nodes; the job's size is fixed until a restart")
    nodes[1].line_with("attempt 0: sum 2 on node 1")
    spare = site.run("bee", line)
    spare.line_with("so this node waits for one")
    spare.popen.send_signal(signal.SIGINT)  # It leaves alone.
    assert spare.exit_status() == 128 + signal.SIGINT
    nodes.append(site.run("bee", line))
    nodes[2].line_with("so this node waits for one")
    Path(site.folder, "fail").touch()
    assert statuses(nodes) == [0, 0, 0]
    for at, node in enumerate(nodes):
        node.line_with(f"attempt 1: sum 3 on node {at}")


def test_a_signal_at_any_node_reaches_every_rank_once(site):
    site.script(
        "for each in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGQUIT):\n"
        "    signal.signal(each, lambda number, _: os.write(1, b'got %d\\n' % number))\n"
        "print('armed')\n"
        "while not os.path.exists('saved'): time.sleep(0.02)"
    )
    ant, bee = nodes = site.static(["ant", "bee"], "--grace 1h")

    def all_say(text):
        for node in nodes:
            node.line_with(text)

    all_say("armed")
    for node in (bee, ant):
        node.popen.send_signal(signal.SIGUSR1)
    all_say(f"got {signal.SIGUSR1}")
    ant.popen.send_signal(signal.SIGUSR2)
    all_say(f"got {signal.SIGUSR2}")
    bee.popen.send_signal(signal.SIGQUIT)
    all_say(f"got {signal.SIGQUIT}")
    for number in (signal.SIGTERM, signal.SIGHUP):  # Further ones change nothing.
        bee.popen.send_signal(number)
    Path(site.folder, "saved").touch()
    assert statuses(nodes) == [128 + signal.SIGQUIT] * 2
    all_say("SIGQUIT on node 1 (bee): stopping the ranks")
    for node in nodes:
        assert re.findall(r"(?m)^\[rank \d\] got (\d+)", node.output) == ["10", "12", "3"]
