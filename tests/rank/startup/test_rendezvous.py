"""What we arrange for the group's own rendezvous does not reach a rank's others."""

import os
import socket
import struct
import subprocess
import sys
from datetime import timedelta
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

from coordinator import GroupError, GroupSpec, Timeouts, start_blocking
from coordinator.rank.startup.our_store import OurStore
from tests.support import run_caller

SPEC = GroupSpec(2, process_group="none", timeouts=Timeouts(call=60))
JOIN = """
import os, sys, torch, torch.distributed as dist
for method in sys.argv[1:]:
    dist.init_process_group("gloo", method, rank=int(os.environ["RANK"]), world_size=2)
    dist.all_reduce(total := torch.ones(1))
    print(total.item())
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.fixture
def own_store():
    """An address that nothing listens on, and that no other test can take meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{holder.getsockname()[1]}"


def listening():
    return {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}


def test_a_worker_meets_at_a_store_of_its_own_and_then_at_ours(start_group, own_store):
    def join(ctx, method):
        dist.init_process_group("gloo", method, timedelta(seconds=30), 2, ctx.rank)
        dist.barrier()
        dist.destroy_process_group()
        return ctx.rank

    with start_group.blocking(SPEC) as group:
        assert group.call(join, own_store) == group.call(join, "env://") == [0, 1]


@pytest.mark.long
def test_so_do_a_workers_child_processes(start_group, own_store):
    def join(ctx, *methods):
        return subprocess.check_output([sys.executable, "-c", JOIN, *methods], text=True).split()

    with start_group.blocking(SPEC) as group:
        assert group.call(join, own_store, "env://") == [["2.0", "2.0"]] * 2


def test_a_store_at_another_address_is_not_ours_although_it_has_our_port(start_group):
    def find(ctx):
        port, found = int(os.environ["MASTER_PORT"]), {}
        ctx.store.set("who", "ours")
        fd = socket.create_server(("127.0.0.2", port)).detach()
        other = dist.TCPStore("127.0.0.2", port, is_master=True, master_listen_fd=fd)
        other.set("who", "the other")
        for host in ("127.0.0.2", "127.0.0.1", "localhost", socket.gethostname()):
            store, *_ = next(dist.rendezvous(f"tcp://{host}:{port}", rank=1, world_size=2))
            found[host] = store.get("who").decode()
        return found

    with start_group.blocking(SPEC) as group:
        found = group.options(ranks=[0], reply_from=0).call(find)
    assert found.pop("127.0.0.2") == "the other"
    assert set(found.values()) == {"ours"}


@pytest.mark.parametrize(
    ("host", "port", "is_ours"),
    [
        ("192.0.2.1", 40000, True),
        ("192.0.2.1", 29500, True),
        ("198.51.100.1", 29500, True),
        ("198.51.100.1", 40000, False),
        ("192.0.2.1", 29501, False),
        ("192.0.2.2", 29500, False),
        ("127.0.0.1", 29500, False),
    ],
)
def test_on_another_node_the_users_port_means_ours_only_at_the_first_node(host, port, is_ours):
    identity = SimpleNamespace(master_port=29500, master_hosts=("198.51.100.1",))
    assert OurStore(("192.0.2.1", 40000), identity).is_meant_by(host, port) == is_ours


def join_as(ctx, numbers, size, methods):
    dist.init_process_group("gloo", methods[ctx.rank], rank=numbers[ctx.rank], world_size=size)
    dist.all_reduce(total := torch.tensor([10**ctx.rank]))
    dist.barrier()
    dist.destroy_process_group()
    return total.item()


@pytest.mark.parametrize("store", ["ours", "a file"])
def test_ranks_may_number_themselves_in_any_way_but_alike(start_group, tmp_path, store):
    def at(*names):
        return [f"file://{tmp_path}/{name}" for name in names]

    def together(name):
        return ["env://"] * 4 if store == "ours" else at(name) * 4

    group = start_group.blocking(GroupSpec(4, process_group="none", timeouts=SPEC.timeouts))
    assert group.call(join_as, [3, 2, 1, 0], 4, together("a")) == [1111] * 4
    assert group.call(join_as, [0, 1, 2, 3], 4, together("b")) == [1111] * 4
    assert group.call(join_as, [0, 1, 0, 1], 2, at("c", "c", "d", "d")) == [11, 11, 1100, 1100]
    assert group.call(join_as, [0] * 4, 1, ["env://"] * 4) == [1, 10, 100, 1000]
    with pytest.raises(GroupError, match="ranks 1-2 both gave init_process_group rank=1") as caught:
        group.call(join_as, [0, 1, 1, 3], 4, together("e"))
    assert (caught.value.kind, caught.value.ranks) == ("mismatch", (2,))


def test_only_groups_that_meet_at_our_store_are_kept_on_loopback(ray_network):
    if ray_network.why_not:
        pytest.skip(ray_network.why_not)
    # torch takes the address that the host's name resolves to.
    out, _ = run_caller(
        """
        import ctypes, socket

        assert ctypes.CDLL(None).unshare(0x04000000) == 0  # CLONE_NEWUTS
        socket.sethostname("127.0.0.77")

        def step(ctx):
            from tests.rank.startup.test_rendezvous import dist, listening

            dist.new_group()
            ours = listening()
            theirs = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
            return ours, listening() - ours, [name for name in os.environ if "IFNAME" in name]

        with coordinator.start_blocking(coordinator.GroupSpec(1)) as group:
            print(*group.call(step))
        """
    )
    assert out == "({'127.0.0.1'}, {'127.0.0.77'}, [])\n"


@pytest.mark.parametrize("ending", ["close", "abort"])
def test_the_end_of_a_hosted_rank_leaves_the_callers_own_things_alone(local, monkeypatch, ending):
    """It makes a connection as a native client would, at the moment when gloo makes its own."""
    pair, real = [], dist.init_process_group

    def connecting(*args, **kwargs):
        with socket.create_server(("127.0.0.1", 0)) as server:
            pair.extend([socket.create_connection(server.getsockname()), server.accept()[0]])
        pair[0].setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 5, 0))
        pair[0].set_inheritable(True)
        real(*args, **kwargs)

    monkeypatch.setenv("ROLE_NAME", "before")  # So that these two are put back after the test.
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with monkeypatch.context() as patch:
        patch.setattr(dist, "init_process_group", connecting)
        group = start_blocking(GroupSpec(2, driver_rank=0), launcher=local)
    os.environ["ROLE_NAME"], sys.excepthook = "mine", print
    getattr(group, ending)()
    with pair[0], pair[1]:
        with pytest.raises(BlockingIOError):
            pair[0].recv(1, socket.MSG_DONTWAIT)
        pair[1].send(b"x")
        assert pair[0].recv(1) == b"x"
    assert (os.environ["ROLE_NAME"], sys.excepthook) == ("mine", print)
