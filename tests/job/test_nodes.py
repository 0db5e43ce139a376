"""The same command on several machines, each with a network of its own."""

import contextlib
import json
import re
import signal
import socket
import time
from pathlib import Path

import psutil
import pytest

from coordinator import Hosts
from coordinator.launchers.hosts.launcher import coordinating_node
from coordinator.launchers.hosts.rendezvous import listen_for_nodes
from tests.cli.support import run_here
from tests.machines import Lan, why_not
from tests.service.harness import COMMAND, Process, is_running, until
from tests.support import free_address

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

    def run(self, name, line, under=(), **env):
        return self._start(name, [*under, *COMMAND, "run", *line.split(), "job.py"], env)

    def join(self, name, address):
        return self._start(name, [*COMMAND, "join", address], {})

    def _start(self, name, command, env):
        """The machines share a home, and so a token."""
        command = [*self.machines[name].prefix(self.folder), "env", "--default-signal", *command]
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


def test_nodes_come_in_any_order_and_a_killed_one_is_named_and_rejoins(site):
    """Each has its own ranks, and node 0's name resolves late. In the end node 0 is killed too."""
    site.script(
        "print(*map(os.environ.get, ['ROLE_NAME', 'ROLE_RANK', 'LOCAL_WORLD_SIZE', 'OWN']))\n"
        + FOREVER
    )
    pet = {"PET_NNODES": "3", "PET_MASTER_ADDR": "ant", "PET_MASTER_PORT": "23456", "RANK": "9"}
    pet |= {"PET_MAX_RESTARTS": "1"}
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
        ant.line_with("[rank 0] default 0 1 a")
    cat.line_with("[rank 1] default 1 1 None")
    bee.line_with("[rank 2] b 0 2 b")
    bee.line_with("[rank 3] b 1 2 b")
    nodes = ant, cat, bee
    for at, node in enumerate(nodes):
        node.line_with(f"attempt 0: sum 4 on node {at}")
    assert [set(re.findall(r"\[rank (\d)", node.output)) for node in nodes] == [
        {"0"},
        {"1"},
        {"2", "3"},
    ]

    family = cat.family()
    cat.popen.kill()
    for node in (ant, bee):
        node.line_with("host cat (node 1, rank 1) became unreachable")
        node.line_with("waiting for node 1 (cat) to join")
    until(lambda: not any(map(is_running, family)))
    cat = site.run("cat", "", PET_NODE_RANK="1", **pet)
    for at, node in enumerate((ant, cat, bee)):
        node.line_with(f"attempt 1: sum 4 on node {at}")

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
    ant.line_with("node 1 (bee) has gone, after its ranks had ended")
    ant.line_with("no progress")  # It has been probed meanwhile.
    Path(site.folder, "uploaded").touch()
    assert ant.exit_status() == 0


def test_a_node_whose_ranks_have_ended_leaves_at_the_limit_and_the_others_go_on(site):
    site.script("while rank == 0 and not os.path.exists('uploaded'): time.sleep(0.02)")
    ant, bee = site.static(["ant", "bee"], "--exit-barrier-timeout 0.5")
    assert bee.exit_status() == 0
    bee.line_with("this node leaves, 0.5 s after its ranks ended well")
    ant.line_with("node 1 (bee) has gone, after its ranks had ended")
    Path(site.folder, "uploaded").touch()
    assert ant.exit_status() == 0


@pytest.mark.long
@pytest.mark.timeout(400)
def test_by_default_it_waits_five_minutes_for_them(site):
    site.script("rank or " + FOREVER)
    _, bee = site.static(["ant", "bee"])
    bee.line_with("attempt 0")
    began = time.monotonic()
    bee.line_with("this node leaves, 300 s after", limit=330)
    assert time.monotonic() - began > 299


def test_a_spare_takes_the_place_of_each_node_that_fails_and_a_shared_log_has_each_line_once(site):
    """Node 1 fails first. Then node 0 does twice, and goes on coordinating without ranks."""
    site.script(
        "while not os.path.exists('fail'): time.sleep(0.02)\n"
        "assert os.uname().nodename != ['bee', 'ant', 'ant', ''][attempt], 'bad GPU'\n"
        "dist.barrier()"
    )
    line = f"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint {site.head} --max-restarts 3"
    (log := site.folder / "log").touch()
    to_log = ["sh", "-c", 'exec "$@" 2>>log', "sh"]
    ant, bee = (site.run(name, line, to_log) for name in ("ant", "bee"))
    bee.line_with("attempt 0")
    site.machines["dog"] = site._lan.add("dog")
    cat, dog = (site.run(name, line, to_log) for name in ("cat", "dog"))
    until(lambda: log.read_text().count("so this node waits for one") == 2)
    Path(site.folder, "fail").touch()
    assert statuses([ant, bee, cat, dog]) == [0] * 4
    ran = [re.findall(r"attempt (\d): sum 2 on node (\d)", n.output) for n in (ant, bee, cat, dog)]
    assert ran[:2] == [[("0", "0"), ("1", "0"), ("2", "0")], [("0", "1")]]
    assert sorted(ran[2:]) == [[("1", "1"), ("2", "1"), ("3", "1")], [("3", "0")]]
    once = ["rank 1 on bee failed", "restart 1 of 3", "3 attempts in a row"]
    once += [f"{node} has caused a failure" for node in ("node 1 (bee)", "node 0 (ant)")]
    assert [log.read_text().count(each) for each in once] == [1] * 5


def test_a_job_that_is_cancelled_on_every_node_is_aborted_and_blames_none(site):
    site.script(FOREVER)
    ant, bee = site.static(["ant", "bee"], "--max-restarts 1")
    bee.line_with("attempt 0")
    bee.popen.terminate()
    ant.popen.terminate()
    assert statuses([ant, bee]) == [128 + signal.SIGTERM] * 2
    assert "coordinator: aborted" in ant.output
    assert not any(word in ant.output for word in ("unreachable", "restart"))


@pytest.mark.long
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


@pytest.mark.long
def test_a_range_takes_a_late_node_at_its_restart_and_all_share_the_verdict_and_status(site):
    """The first attempt ends in a deadlock. In the second, the late node loses its output."""
    site.script(
        "while not os.path.exists('fail'): time.sleep(0.02)\n"
        "dist.recv(total, 2) if (rank, attempt) == (3, 0) else dist.barrier()"
    )
    line = f"--nnodes 2:3 --rdzv-backend c10d --rdzv-endpoint {site.head} --max-restarts 1"
    line += " --rdzv-conf last_call_timeout=0.1 --deadlock 0.3"
    ant, cat = (
        site.run(name, f"{line} --nproc-per-node 2 --log-dir logs") for name in ("ant", "cat")
    )
    cat.line_with("starting with 2 of up to 3 nodes; the job's size is fixed until a restart")
    cat.line_with("attempt 0: sum 4 on node 1")
    spare = site.join("bee", f"{site.head}:29400")
    spare.line_with("so this node waits for one")
    spare.popen.send_signal(signal.SIGINT)  # It leaves alone.
    assert spare.exit_status() == 128 + signal.SIGINT
    bee = site.run("bee", line, under=["sh", "-c", 'exec "$@" >/dev/full', "sh"])
    bee.line_with("so this node waits for one")
    Path(site.folder, "fail").touch()
    assert statuses([ant, cat, bee]) == [1, 1, 1]

    first, second = (json.loads(file.read_text()) for file in site.folder.rglob("report.json"))
    assert first == second
    assert (first["kind"], first["ranks"], first["host"]) == ("deadlock", [3], "cat")
    for at, node in enumerate((ant, cat)):
        assert node.output.count(f"coordinator: {first['summary']} [") == 1
        assert f"attempt 1: sum 5 on node {at}" in node.output
        assert "output was lost on node 2 (bee)" in node.output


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


def test_a_node_with_a_wrong_token_or_job_is_told_so(tmp_path, write):
    write("job.py", "")
    address = free_address()
    (token := tmp_path / "token").write_text("secret")
    line = f"run --nnodes 3 --node-rank 1 --rdzv-endpoint {address}"
    mistakes = {
        "wrong token. This node's is from COORDINATOR_TOKEN": ("", "guess"),
        "its job id is '7', and the coordinating node's is 'none'": ("--rdzv-id 7", "secret"),
        "its --nnodes is 2, and the coordinating node's is 3": ("--nnodes 2", "secret"),
    }
    node = coordinating_node(hosts := Hosts(address, 3, token_file=token))
    roster = node.serve(listen_for_nodes(node.address), runs_script=True).roster
    with hosts:
        for complaint, (options, secret) in mistakes.items():
            done = run_here(*f"{line} {options} job.py".split(), COORDINATOR_TOKEN=secret)
            assert (done.returncode, complaint in done.stderr) == (2, True)
    assert any("it did not prove the token" in line for line in roster.describe_others("ant"))


@pytest.mark.parametrize(
    ("node", "summary"), [(0, "nodes 1-2 did not join in 0.2 s"), (1, "node 0, did not come up")]
)
def test_a_node_that_stays_alone_names_those_that_are_missing(write, node, summary):
    write("job.py", "")
    line = f"run --nnodes 3 --node-rank {node} --rdzv-endpoint {free_address()}"
    line += " --rdzv-conf join_timeout=0.2 --max-restarts 3 job.py"
    done = run_here(*line.split(), COORDINATOR_TOKEN="secret")
    assert (done.returncode, done.stderr.count(summary)) == (1, 1)
