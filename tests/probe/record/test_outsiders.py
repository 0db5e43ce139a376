"""Groups and stores whose other side need not be our ranks."""

import os
import socket
from datetime import timedelta

import pytest
import torch.distributed as dist

from coordinator import CallError, GroupError, GroupSpec
from coordinator.diagnosis.operations import OUR_STORE
from tests.probe.record.support import ones, own_log, recorded
from tests.support import Events


def side_group(ctx, store):
    """As a trainer makes one to meet an inference engine. Its size happens to be the world's."""
    c10d, limit = dist.distributed_c10d, timedelta(minutes=30)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_GLOO_LAZY_INIT", "1")  # So it does not wait for the engine.
        made, _ = c10d._new_process_group_helper(2, ctx.rank, [], "gloo", store, "s", timeout=limit)
    c10d._world.pg_group_ranks[made] = {0: 0, 1: 1}
    return made


def test_a_side_group_and_a_store_with_our_port_are_not_taken_for_ours(start_group):
    def next_group(ctx):
        if ctx.rank == 0:
            ctx.state["side"] = side_group(ctx, dist.PrefixStore("side", ctx.store))
        with recorded() as entries:
            dist.barrier(dist.new_group())
        return [entry.series for entry in entries]

    def series_of_a_wait(store):
        with pytest.raises(dist.DistStoreError):
            store.wait(["never"], timedelta(seconds=0.01))
        return own_log().failed.series

    def stores(ctx):
        port = int(os.environ["MASTER_PORT"])
        listener = socket.create_server(("127.0.0.2", port)).detach()
        options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener}
        other = dist.TCPStore("127.0.0.2", port, **options)
        return list(map(series_of_a_wait, (other, dist.TCPStore("localhost", port), ctx.store)))

    def rejects(ctx, sends):
        if sends:
            with recorded() as entries:
                if ctx.rank:
                    ctx.state["side"] = side_group(ctx, dist.PrefixStore("side", ctx.store))
                dist.broadcast(ones(), group=ctx.state["side"], group_src=0)
            assert [entry.series for entry in entries] == [None]
        raise ValueError("bad request")

    group = start_group.blocking(GroupSpec(2))
    ours, theirs = group.call(next_group)
    assert ours == theirs
    assert all(ours)
    assert group.options(ranks=[0]).call(stores) == [[None, OUR_STORE, OUR_STORE]]
    with pytest.raises(CallError):
        group.options(recover=ValueError).call(rejects, sends=False)
    with pytest.raises(GroupError, match="could not be recovered"):
        group.options(recover=ValueError).call(rejects, sends=True)


def test_a_rank_that_takes_another_number_is_never_absent_and_says_so(start_group):
    def program(ctx):
        dist.init_process_group("gloo", store=ctx.store, rank=(0, 2, 1)[ctx.rank], world_size=3)
        dist.barrier()
        return own_log().complete

    events = Events()
    group = start_group.blocking(GroupSpec(3, process_group="none"), on_event=events)
    assert group.call(program) == [True, False, False]
    (notice,) = events.wait_for("notice")
    assert "its number in torch's default group is not its RANK" in notice.message
