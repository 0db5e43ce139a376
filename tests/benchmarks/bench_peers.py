"""Messages between two ranks, beside `torch.distributed.rpc` in processes of the same kind."""

import tempfile
import threading
import time
from functools import partial

import coordinator
from coordinator import GroupSpec
from tests.benchmarks.measure import Row, sample

ROUNDS = 15
HOPS = 2000
TENSOR_MIB = 16
PEER = "torch rpc"
SPEC = GroupSpec(
    2, process_group="none", env={"TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
)

# Each rank has its own copy of these.
_chain_ended = threading.Event()
_last_handler_ended = []


def _rpc():
    import torch.distributed.rpc

    return torch.distributed.rpc


def _echo(_ctx, value):
    return value


def _hop(ctx, left):
    if left:
        ctx.peers.send(1 - ctx.rank, _hop, left - 1)
    else:
        _chain_ended.set()


def _rpc_hop(rank, left):
    if left:
        _rpc().rpc_async(1 - rank, _rpc_hop, (1 - rank, left - 1))
    else:
        _chain_ended.set()


def _last_handler(_ctx, seconds):
    time.sleep(seconds)
    _last_handler_ended.append(time.monotonic())


def _one_round(ctx, use_rpc):
    """On rank 0: microseconds for a round trip and for a hop, and milliseconds for a tensor."""
    import torch

    def echo(value):
        if use_rpc:
            return _rpc().rpc_sync(1, _echo, (None, value))
        return ctx.peers.call(1, _echo, value).result()

    def chain():
        _chain_ended.clear()
        _rpc_hop(0, HOPS) if use_rpc else _hop(ctx, HOPS)
        assert _chain_ended.wait(60)

    small, large = partial(echo, 1), partial(echo, torch.ones(TENSOR_MIB << 18))
    sample(small, rounds=1, repeat=100)
    sample(large, rounds=1, repeat=4)  # malloc takes this long to settle on reusing the pages.
    return (
        *sample(small, rounds=1, repeat=1000, scale=1e6),
        *sample(chain, rounds=1, scale=1e6 / HOPS),
        *sample(large, rounds=1, repeat=10, scale=1e3),
    )


def _start_rpc(ctx, folder):
    rpc = _rpc()
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/store")
    rpc.init_rpc(f"rank{ctx.rank}", rank=ctx.rank, world_size=2, rpc_backend_options=options)


def _shut_down_rpc(ctx, seconds):
    if ctx.rank == 0:
        _rpc().rpc_async(1, _last_handler, (None, seconds))
    _rpc().shutdown()
    return time.monotonic()


def _measure(launcher, use_rpc, last_handler_seconds):
    """A fresh group for each sample, because `rpc.shutdown` works once."""
    with (
        tempfile.TemporaryDirectory() as folder,
        coordinator.start_blocking(SPEC, launcher=launcher) as group,
    ):
        first, second = (group.options(ranks=[rank], reply_from=rank) for rank in (0, 1))
        if use_rpc:
            group.call(_start_rpc, folder)
        figures = first.call(_one_round, use_rpc)
        if use_rpc:
            noticed = min(group.call(_shut_down_rpc, last_handler_seconds))
        else:
            first.call(lambda ctx: ctx.peers.send(1, _last_handler, last_handler_seconds))
            group.drain()
            noticed = time.monotonic()
        return *figures, (noticed - second.call(_when_it_ended)) * 1e3


def _when_it_ended(_ctx):
    return _last_handler_ended[0]


def run() -> list[Row]:
    ours, theirs = [], []
    with coordinator.Local() as launcher:
        for round in range(ROUNDS):
            # Lengths that differ, so that the end falls at different points between two counts.
            seconds = 0.1 + 0.0013 * round
            ours.append(_measure(launcher, False, seconds))
            theirs.append(_measure(launcher, True, seconds))
    rows = [
        ("Peer call, round trip", "µs"),
        ("Peer message, per hop", "µs"),
        (f"Peer call, {TENSOR_MIB} MiB echoed", "ms"),
        ("Last handler to shutdown", "ms"),
    ]
    return [
        Row(name, unit, [s[i] for s in ours], PEER, [s[i] for s in theirs])
        for i, (name, unit) in enumerate(rows)
    ]
