"""Connecting to a cluster, and the embedded one."""

import contextlib
import json
import os
import socket
import subprocess
import threading
from pathlib import Path

import psutil
import pytest
import ray

import coordinator
from coordinator import GroupSpec, Ray, SpecError
from tests.launchers.ray.support import (
    WITHOUT_RANKS,
    failure,
    live_placement_groups,
    program,
    total,
    wait_until_gone,
)
from tests.machines import why_not
from tests.support import wait_until


@pytest.mark.parametrize("address", ["local", "127.0.0.1:1"])
def test_an_address_other_than_the_connected_cluster_is_a_spec_error(ray_cluster, address):
    with pytest.raises(SpecError, match="Ray allows one connection"):
        coordinator.start_blocking(GroupSpec(1), launcher=Ray(address))
    assert ray.is_initialized()


def test_a_frozen_head_does_not_hold_up_a_groups_end(ray_cluster):
    group = coordinator.start_blocking(GroupSpec(1), launcher=ray_cluster.launcher)
    family = psutil.Process().children(recursive=True)
    (server,) = (process for process in family if _name(process) == "gcs_server")
    server.suspend()
    try:
        assert group.call(total) == [1]
        group.close()
    finally:
        server.resume()
    wait_until(lambda: not live_placement_groups())


def _name(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name()


def test_no_connection_and_no_address_is_a_spec_error_and_starts_no_cluster(ray_unconnected):
    with pytest.raises(SpecError, match="not connected to Ray"):
        coordinator.start_blocking(GroupSpec(1), launcher=Ray())
    assert not ray.is_initialized()


def test_nothing_at_the_address_is_unreachable(ray_unconnected):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        error = failure(GroupSpec(1), launcher=Ray(address))
    assert (error.kind, error.phase) == ("unreachable", "launch")
    assert f"no Ray cluster at {address}: connection refused" in error.summary


def test_another_kind_of_server_at_the_address_is_told_apart(ray_unconnected):
    def answer():
        with server.accept()[0] as client:
            client.recv(100)
            client.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=answer, daemon=True)).start()
        error = failure(GroupSpec(1), launcher=Ray(f"127.0.0.1:{server.getsockname()[1]}"))
        thread.join(10)
    assert "is not Ray's head" in error.summary


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("http://127.0.0.1:8265", "Ray's dashboard"),
        ("ray://127.0.0.1:10001", "Ray Client"),
        ("local", "usual port"),
    ],
)
def test_a_ray_address_variable_that_is_no_heads_is_called_what_it_is(
    ray_unconnected, monkeypatch, value, named
):
    monkeypatch.setenv("RAY_ADDRESS", value)
    summary = failure(GroupSpec(1), launcher=Ray("auto")).summary
    assert "RAY_ADDRESS must be" in summary and named in summary
    assert ("Ray Client" in summary) == value.startswith("ray:")


def failure_in_a_child(address, env):
    source = """
        import sys, coordinator
        spec = coordinator.GroupSpec(1, timeouts=coordinator.Timeouts(phases={"launch": 15}))
        try:
            coordinator.start_blocking(spec, launcher=coordinator.Ray(sys.argv[1]))
        except coordinator.GroupError as error:
            print(error.summary)
    """
    with program(address, source=source, env=env) as caller:
        return caller.communicate(timeout=60)[0]


@pytest.mark.parametrize(
    "variables", [{}, {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "another"}], ids=str
)
@pytest.mark.long
def test_a_missing_or_wrong_token_is_named_before_the_deadline(ray_cluster, tmp_path, variables):
    env = {"RAY_AUTH_MODE": None, "RAY_AUTH_TOKEN": None, "HOME": str(tmp_path), **variables}
    assert "token is missing or wrong" in failure_in_a_child(ray_cluster.address, env)


def test_an_embedded_cluster_that_cannot_make_a_token_says_how_to_give_one(ray_network, tmp_path):
    (tmp_path / ".ray").touch()  # No folder can be made there, even by root.
    env = {"RAY_AUTH_TOKEN": None, "HOME": str(tmp_path)}
    assert "has no token: set RAY_AUTH_TOKEN" in failure_in_a_child("local", env)


def test_a_group_outlives_ray_shutdown_only_as_an_error_and_starts_no_new_cluster(ray_unconnected):
    group = coordinator.start_blocking(GroupSpec(1), launcher=Ray(ray_unconnected.address))
    pid = group.status().ranks[0].pid
    ray.shutdown()
    with pytest.raises(coordinator.GroupError):
        group.wait()
    wait_until_gone([pid])
    assert not ray.is_initialized()


# It sends a real signal, because `signal.getsignal` can't see a handler that native code has set.
EMBEDDED = """
    import json, os, signal, sys, ray, coordinator
    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append(ray.is_initialized()))
    spec = coordinator.GroupSpec(os.cpu_count() % 4 + 2, device="cpu")
    with coordinator.Ray("local") as launcher:
        coordinator.start_blocking(spec, launcher=launcher).close()
        signal.raise_signal(signal.SIGTERM)
        assert signal.alarm(0) == 0, "Ray's crash handler has scheduled an abort"
        with coordinator.start_blocking(spec, launcher=launcher) as group:
            print(json.dumps(group.call(lambda ctx: os.environ["HOME"])), flush=True)
            sys.stdin.read()
    signal.raise_signal(signal.SIGTERM)
    assert heard == [True, False], "the connection lasts for as long as the launcher is held"
"""
# DNS is dropped but not counted: torch's store looks up the name of each address that it connects.
COUNT_OUTGOING = """table inet outgoing {
    chain leaving {
        type filter hook output priority 0
        oifname != "lo" udp dport 53 drop
        oifname != "lo" meta l4proto { tcp, udp } counter drop
    }
}"""


@contextlib.contextmanager
def false_way_out(network):
    """Gives the namespace an address and a route that lead nowhere, and counts their use."""
    if reason := why_not(network):
        pytest.skip(reason)

    def run(command, **options):
        options |= {"check": True, "text": True, "capture_output": True}
        return subprocess.run(command.split(), **options).stdout

    run("ip link add name out0 up type bridge")
    try:
        run("ip address add 10.78.0.1/24 dev out0")
        run("ip route add default via 10.78.0.2")
        run("nft --file -", input=COUNT_OUTGOING)
        yield lambda: run("nft list table inet outgoing")
    finally:
        run("ip link delete out0")
        run("nft delete table inet outgoing")


def as_a_new_user(home):
    """None of the variables that keep the other tests' Ray inside."""
    return {name: None for name in os.environ if name.startswith("RAY_")} | {"HOME": str(home)}


def test_the_embedded_cluster_is_quiet_stays_on_loopback_spares_sigterm_and_leaves_nothing(
    ray_network, tmp_path
):
    with (
        false_way_out(ray_network) as outgoing,
        program(source=EMBEDDED, env=as_a_new_user(tmp_path)) as caller,
    ):
        homes = caller.stdout.readline()
        assert homes, caller.stderr.read()
        assert set(json.loads(homes)) == {str(tmp_path)}
        family = psutil.Process(caller.pid).children(recursive=True)
        scratch = Path(family[0].environ()["HOME"])
        listening = {
            (process.name(), link.laddr.ip)
            for process in (psutil.Process(caller.pid), *family)
            for link in _connections(process)
            if link.status == psutil.CONN_LISTEN
        }
        _, errors = caller.communicate(timeout=60)
        assert caller.returncode == 0, errors
        assert "counter packets 0 " in outgoing()
    assert "SIGTERM" not in errors and "FutureWarning" not in errors
    assert listening
    assert {(name, ip) for name, ip in listening if not ip.endswith("127.0.0.1")} == set()
    wait_until_gone((process.pid for process in family), limit=1)
    assert not scratch.exists()


def _connections(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.net_connections("tcp")
    return []


@pytest.mark.long
def test_the_embedded_cluster_dies_with_a_killed_caller(ray_network, tmp_path):
    env = {"RAY_AUTH_TOKEN": "", "HOME": str(tmp_path)}  # An empty token is none.
    with program(source=WITHOUT_RANKS, env=env) as caller:
        assert caller.stdout.readline(), caller.stderr.read()
        family = psutil.Process(caller.pid).children(recursive=True)
        scratch = Path(family[0].environ()["HOME"])
        caller.kill()
        wait_until_gone(process.pid for process in family)
    assert not scratch.exists()
