"""`Hosts`, with nodes that run `coordinator join`."""

import asyncio
import json
import os
import signal
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import coordinator
from coordinator import GroupError, GroupSpec, Hosts, SpecError, Timeouts
from coordinator.launchers.hosts import server
from coordinator.launchers.hosts.launcher import coordinating_node
from coordinator.launchers.hosts.node import NodeClient, NodeSettings
from coordinator.launchers.hosts.rendezvous import Rendezvous, find_coordinator
from coordinator.launchers.hosts.token import find_token
from tests.control.supervision.support import Model, noted
from tests.service.harness import COMMAND, Process
from tests.support import ROOT, free_address, world_sum


@pytest.fixture
def address(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("COORDINATOR_TOKEN", raising=False)
    return free_address()


def join(address, *options, **env):
    return Process(
        ["env", "--default-signal", *COMMAND, "join", address, *options], env=env, cwd=ROOT
    )


def test_a_node_runs_ranks_in_its_own_environment_until_it_is_told_to_stop(address):
    with Hosts(address, 2, job_id="7") as launcher:
        with join(address, "--job-id=7", "--nproc-per-node=2", FLAVOUR="mint") as node:
            with coordinator.start_blocking(GroupSpec(3), launcher=launcher) as group:
                assert group.call(lambda ctx: os.getenv("FLAVOUR")) == [None, "mint", "mint"]
                group.call(lambda ctx: print("hello"))
            group = coordinator.start_blocking(GroupSpec(3), launcher=launcher)
            assert group.call(world_sum) == [3, 3, 3]
            node.popen.terminate()
            with pytest.raises(GroupError, match=r"node 1 .* told to stop by SIGTERM") as caught:
                group.wait()
            assert node.exit_status() == 128 + signal.SIGTERM
        assert (caught.value.kind, caught.value.ranks) == ("unreachable", (1, 2))
        assert sorted(line[:7] for line in node.lines if line.endswith("] hello\n")) == [
            "[rank 1",
            "[rank 2",
        ]


def test_a_node_that_never_joins_is_a_placement_error_that_says_what_to_run(address):
    spec = GroupSpec(2, timeouts=Timeouts(phases={"launch": 0.3}))
    with pytest.raises(GroupError, match="node 1 did not join") as caught:
        coordinator.start_blocking(spec, launcher=Hosts(address, 2))
    assert (caught.value.kind, caught.value.phase) == ("placement", "launch")
    assert "coordinator join" in str(caught.value)


def test_a_node_with_another_version_is_told_so(address, tmp_path):
    patch = "import coordinator.model.version as v; v.VERSION = '0.0.0'"
    (tmp_path / "sitecustomize.py").write_text(patch)
    with Hosts(address, 2), join(address, PYTHONPATH=str(tmp_path)) as node:
        assert node.exit_status() == 2
    assert "its version is '0.0.0'" in node.output


def test_a_node_unpickles_nothing_from_a_listener_that_cannot_prove_the_token(address):
    host, port = address.split(":")
    with socket.create_server((host, int(port))) as listener, join(address) as node:
        with listener.accept()[0] as connection:
            connection.sendall(bytes(64))
            assert len(connection.makefile("rb").read()) == 64  # Its proof, and then it hangs up.
        node.popen.terminate()
        assert node.exit_status() == 128 + signal.SIGTERM


def test_check_proves_a_group_across_nodes(address):
    line = ["check", "--hosts", address, "--nnodes", "2", "--inject", "raise:1:close", "--json"]
    with join(address) as node, Process([*COMMAND, *line]) as check:
        assert (check.exit_status(), node.exit_status()) == (1, 1)
    outcome = json.loads(check.output[check.output.index("{") :])
    assert (outcome["error"]["ranks"], "world" in outcome["proved"]) == ([1], True)
    assert outcome["error"]["summary"] in node.output


def test_nodes_that_share_a_home_agree_on_a_private_token(address, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(find_token, [None] * 8))) == 1
    (file,) = (tmp_path / ".coordinator").iterdir()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    file.chmod(0o644)
    with pytest.raises(SpecError, match="other users have access"):
        find_token(None)


@pytest.mark.parametrize(
    ("arguments", "options", "complaint"),
    [
        (("a b", 2), {}, "address must be HOST"),
        (("a:70000", 2), {}, "address must be HOST"),
        (("a", 0), {}, "nodes must be"),
        (("a", 2), {"job_id": 7}, "job_id must be a string"),
        (("a", 2), {"token_file": "/absent"}, "No such file"),
        (("a", 2), {"token_file": os.devnull}, "must hold a token"),
    ],
)
def test_bad_arguments_are_a_spec_error(arguments, options, complaint):
    with pytest.raises(SpecError, match=complaint):
        Hosts(*arguments, **options)


def test_a_port_that_is_taken_is_named(address):
    with Hosts(address, 2), pytest.raises(SpecError, match="Address already in use"):
        Hosts(address, 2).__enter__()


@pytest.mark.long
async def test_what_a_lost_node_had_kept_is_built_again_there_alone(address, tmp_path):
    worker = partial(Model, log=(log := tmp_path / "log"))
    options = {"launcher": Hosts(address, 2), "max_restarts": 1}
    async with coordinator.Supervisor(GroupSpec(2), worker=worker, **options) as supervisor:
        with join(address):
            group = await supervisor.ready()
        with pytest.raises(GroupError) as caught:
            await group.wait()
        with join(address):
            assert await supervisor.options(retries=1).call("total") == [3, 3]
            await supervisor.close()
    assert caught.value.kind == "unreachable"
    assert sorted(noted(log)) == ["0 v1", "1 v1", "1 v1"]


def test_a_node_that_writes_its_last_output_for_too_long_is_named_and_gets_the_status(
    address, monkeypatch
):
    monkeypatch.setattr(server, "_WRITING_LIMIT", 0.5)
    monkeypatch.setattr(server, "_WRITER_LIMIT", 1.0)
    told = []

    class Endless:
        async def write_output(self):
            try:
                await asyncio.Event().wait()
            finally:
                told.append("the node stopped waiting")

    async def job(node):
        meeting, token = Rendezvous(node.address, "none", None, 30, 1, None), find_token(None)
        sock, _ = await find_coordinator(meeting, token, print)
        client = asyncio.create_task(
            NodeClient(sock, NodeSettings(meeting, token, 1), Endless()).run()
        )
        await node.seat(print)
        assert await node.server.run(node.server.write_output(told.append)) == []
        await asyncio.to_thread(node.end, 5)
        return await client, list(told)

    with Hosts(address, 2) as hosts:
        status, (overdue, cancelled) = asyncio.run(job(coordinating_node(hosts)))
    assert (status, cancelled) == (5, "the node stopped waiting")
    assert "node 1" in overdue and "still writes output" in overdue
