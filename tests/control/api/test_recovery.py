"""A group outlives a call's error only if the call left nothing half done."""

import pytest
import torch
import torch.distributed as dist

from coordinator import CallError, GroupError, GroupSpec
from coordinator.oplog.counters import OWN_TAGS
from tests.support import world_sum


def keep(ctx, begin, *args, **kwargs):
    tensor = torch.ones(1)
    ctx.state.setdefault("kept", []).append((tensor, begin(tensor, *args, **kwargs)))


def rejecting(begin):
    def step(ctx):
        begin(ctx)
        raise ValueError("bad request")

    return step


HALF_DONE = {
    "a send": lambda ctx: ctx.rank or keep(ctx, dist.isend, 1),
    "a receive": lambda ctx: ctx.rank or keep(ctx, dist.irecv, 1),
    "a receive from anyone": lambda ctx: ctx.rank or keep(ctx, dist.irecv),
    "a send each way": lambda ctx: keep(ctx, dist.isend, 1 - ctx.rank),
    "two tags": lambda ctx: keep(
        ctx, [dist.isend, dist.irecv][ctx.rank], 1 - ctx.rank, tag=ctx.rank
    ),
}


@pytest.mark.parametrize("begin", HALF_DONE.values(), ids=HALF_DONE)
def test_a_transfer_that_is_left_open_fails_the_group(start_group, begin):
    group = start_group.blocking(GroupSpec(2))
    with pytest.raises(GroupError, match="could not be recovered"):
        group.options(recover=ValueError).call(rejecting(begin))


@pytest.mark.parametrize(
    "begin",
    [lambda ctx: keep(ctx, dist.isend, 1), lambda ctx: keep(ctx, dist.all_reduce, async_op=True)],
    ids=["send", "all_reduce"],
)
def test_so_does_an_operation_left_open_with_a_rank_outside_the_call(start_group, begin):
    group = start_group.blocking(GroupSpec(2))
    with pytest.raises(GroupError, match="bad request"):
        group.options(recover=ValueError, ranks=[0]).call(rejecting(begin))


def test_so_does_one_whose_tag_came_too_late_for_a_counter_of_its_own(start_group):
    def pass_on(ctx, *tags):
        for tag in tags:
            keep(ctx, [dist.isend, dist.irecv][ctx.rank], 1 - ctx.rank, tag=tag)

    group = start_group.blocking(GroupSpec(2))
    calls = group.options(recover=ValueError)
    with pytest.raises(CallError):
        calls.call(rejecting(lambda ctx: pass_on(ctx, *range(OWN_TAGS + 50))))
    with pytest.raises(GroupError, match="could not be recovered"):
        calls.call(rejecting(lambda ctx: pass_on(ctx, 5000 + 13 * ctx.rank)))


def test_so_does_a_send_into_a_receive_that_was_open_already(start_group):
    group = start_group.blocking(GroupSpec(2))
    group.call(lambda ctx: ctx.rank and keep(ctx, dist.irecv, 0))
    with pytest.raises(GroupError, match="could not be recovered"):
        group.options(recover=ValueError).call(rejecting(HALF_DONE["a send"]))


def test_collectives_are_compared_without_torchs_recorder_too(start_group):
    group = start_group.blocking(GroupSpec(2, env={"TORCH_FR_BUFFER_SIZE": "0"}))
    calls = group.options(recover=ValueError)
    with pytest.raises(CallError):
        calls.call(rejecting(world_sum))
    with pytest.raises(GroupError, match="could not be recovered"):
        calls.call(rejecting(lambda ctx: ctx.rank or keep(ctx, dist.all_reduce, async_op=True)))


def test_a_store_of_the_users_own_that_goes_away_is_its_ranks_error(start_group):
    def step(ctx, then):
        if ctx.rank:
            server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            client = dist.TCPStore("127.0.0.1", server.port)
            del server
            client.get("feature")
        then(ctx)

    group = start_group.blocking(GroupSpec(2))
    with pytest.raises(CallError, match="DistNetworkError"):
        group.options(recover=RuntimeError).call(step, id)
    with pytest.raises(GroupError) as caught:
        group.call(step, world_sum)
    assert (caught.value.kind, caught.value.ranks) == ("exception", (1,))


def test_transfers_that_are_whole_or_were_open_before_spare_the_group(start_group):
    def pass_on(ctx, source=0):
        dist.recv(torch.ones(1), source) if ctx.rank else dist.send(torch.ones(1), 1)

    with start_group.blocking(GroupSpec(2)) as group:
        calls = group.options(recover=ValueError)

        def is_recovered(begin, calls=calls):
            return isinstance(calls.submit(rejecting(begin)).exception(), CallError)

        assert is_recovered(pass_on)
        assert is_recovered(lambda ctx: pass_on(ctx, None))
        receiving = group.options(ranks=[1]).submit(pass_on)
        assert is_recovered(pass_on, calls.options(ranks=[0]))
        receiving.result()
        group.call(lambda ctx: ctx.rank or keep(ctx, dist.isend, 1))
        assert is_recovered(lambda ctx: None)
        assert is_recovered(lambda ctx: ctx.rank and pass_on(ctx))
        assert group.call(world_sum) == [2, 2]


class Plain:
    def __init__(self, ctx):
        self.ctx = ctx


class Extended(Plain):
    def begin(self):
        keep(self.ctx, dist.all_reduce, async_op=True)

    def among_ourselves(self):
        dist.recv(torch.ones(1), 0) if self.ctx.rank else dist.send(torch.ones(1), 1)


def test_a_rank_that_lacks_the_method_fails_the_group_only_if_others_counted_on_it(start_group):
    group = start_group.blocking(
        GroupSpec(3), worker=lambda ctx: [Extended, Plain][ctx.rank // 2](ctx)
    )
    with pytest.raises(CallError, match="has no method"):
        group.call("among_ourselves")
    with pytest.raises(GroupError, match="has no method 'begin'") as caught:
        group.call("begin")
    assert caught.value.ranks == (2,)


def test_a_stream_that_ends_on_one_rank_leaves_no_collective_half_done(start_group):
    def items(ctx):
        if ctx.rank == 0:
            yield keep(ctx, dist.all_reduce, async_op=True)

    group = start_group.blocking(GroupSpec(2))
    with pytest.raises(GroupError, match="the stream ended on rank 1") as caught:
        list(group.stream(items))
    assert caught.value.ranks == (1,)


@pytest.mark.parametrize(
    "text", ["Connection closed by peer", "upstream: [gloo/transport/tcp/pair.cc:5] Read error"]
)
def test_an_error_of_the_users_is_not_a_lost_peer_whatever_it_says(start_group, text):
    def step(ctx):
        if ctx.rank:
            raise RuntimeError(text)

    group = start_group.blocking(GroupSpec(2))
    with pytest.raises(CallError):
        group.options(recover=RuntimeError).call(step)
    with pytest.raises(GroupError) as caught:
        group.call(step)
    assert (caught.value.kind, caught.value.ranks) == ("exception", (1,))


def test_a_rank_that_logs_a_lost_connection_and_aborts_is_the_culprit(start_group):
    def step(ctx):
        import os

        if ctx.rank:
            os.write(2, b"feature store: Connection reset by peer\n")
            os.abort()
        world_sum(ctx)

    with pytest.raises(GroupError) as caught:
        start_group.blocking(GroupSpec(2)).call(step)
    assert (caught.value.kind, caught.value.ranks) == ("exit", (1,))
