"""The cause is never lost, whoever reports first and however it travels."""

import json
import os
import signal
import socket
import struct
import sys
import threading
import time
import tomllib
import traceback
from datetime import timedelta

import pytest

import coordinator
from coordinator import GroupError, GroupSpec, Phase, Timeouts
from tests.support import hang, world_sum


@pytest.fixture
def failure(local):
    def run(body, size=3, **spec):
        with pytest.raises(GroupError) as caught:
            phases = [Phase("load", body)]
            coordinator.start_blocking(GroupSpec(size, **spec), phases=phases, launcher=local)
        json.dumps(caught.value.to_dict())
        return caught.value

    return run


def on_rank_1(action):
    return lambda ctx: action(ctx) if ctx.rank == 1 else world_sum(ctx)


def test_an_exception_arrives_with_its_own_type_and_traceback(failure):
    def open_weights(ctx):
        raise FileNotFoundError(2, "no such file", "weights.bin") from KeyError("inner")

    error = failure(on_rank_1(open_weights))
    cause = error.__cause__
    assert type(cause) is FileNotFoundError and cause.filename == "weights.bin"
    assert type(cause.__cause__) is KeyError
    frame = traceback.extract_tb(cause.__traceback__)[-1]
    assert (frame.filename, frame.name) == (__file__, "open_weights")
    assert "FileNotFoundError" in str(error).splitlines()[0] and "open_weights" in str(error)


def test_an_error_deep_in_a_library_still_shows_the_users_line(failure):
    def read_settings(ctx):
        tomllib.loads("a = [[[[[[")

    error = failure(on_rank_1(read_settings))
    assert "in read_settings: tomllib.loads" in str(error)


def test_a_segfault_shows_the_stack_and_last_stderr(failure):
    def crash_here(ctx):
        import ctypes

        print("about to crash", file=sys.stderr)
        ctypes.string_at(0)

    error = failure(on_rank_1(crash_here))
    assert "SIGSEGV" in str(error).splitlines()[0]
    assert "crash_here" in str(error) and "about to crash" in str(error)


@pytest.mark.parametrize(("code", "status"), [(0, 0), (None, 0), (3, 3), ("bad config", 1)])
def test_sys_exit_is_an_exit(failure, code, status):
    error = failure(on_rank_1(lambda ctx: sys.exit(code)))
    assert (error.kind, error.ranks, error.exit_code) == ("exit", (1,), status)
    assert ("bad config" in str(error)) == (code == "bad config")


def serve_on_a_taken_port(ctx):
    import torch.distributed as dist

    with socket.create_server(("127.0.0.1", 0)) as taken:
        dist.TCPStore(*taken.getsockname(), is_master=True, wait_for_workers=False)


def use_a_missing_interface(ctx):
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
    dist.new_group([ctx.rank], use_local_synchronization=True)


def fail_after_polling_the_store(ctx):
    import torch.distributed as dist

    try:
        ctx.store.wait(["cached"], timedelta(milliseconds=1))
    except dist.DistStoreError:
        os.stat("/no/weights")


@pytest.mark.parametrize(
    ("action", "says"),
    [
        (serve_on_a_taken_port, "address already in use"),
        (use_a_missing_interface, "GroupSpec.interface"),
        (fail_after_polling_the_store, "/no/weights"),
    ],
)
def test_a_ranks_own_trouble_with_the_network_is_no_lost_peer(failure, action, says):
    error = failure(on_rank_1(action))
    assert (error.kind, error.ranks) == ("exception", (1,)), error
    assert says in str(error)


@pytest.mark.parametrize(
    "wait",
    [
        lambda dist, limit: dist.monitored_barrier(timeout=limit),
        lambda dist, limit: dist.barrier(async_op=True).wait(limit),
    ],
)
def test_a_wait_that_runs_out_its_own_limit_is_a_timeout_of_the_absent_rank(failure, wait):
    def body(ctx):
        import torch.distributed as dist

        hang() if ctx.rank == 1 else wait(dist, timedelta(seconds=0.3))

    error = failure(body)
    assert (error.kind, error.ranks) == ("timeout", (1,)), error


def leave_the_group(ctx):
    import torch.distributed as dist

    for team in (ctx.world, ctx.tp):
        del team.group, team.cpu_group
    dist.destroy_process_group()
    import psutil

    for connection in psutil.Process().net_connections("tcp"):
        if connection.status == "ESTABLISHED":
            with socket.fromfd(connection.fd, socket.AF_INET, socket.SOCK_STREAM) as sock:
                sock.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("victims", ["raise", "abort", "wrap", "exit"])
def test_a_culprit_that_reports_after_its_victims_is_still_named(failure, victims):
    def body(ctx):
        if ctx.rank == 1:
            try:
                raise ValueError("the real cause")
            finally:
                leave_the_group(ctx)
                time.sleep(0.05)
        try:
            world_sum(ctx)
        except RuntimeError:
            if victims == "abort":
                os.abort()
            if victims == "wrap":
                raise OSError("engine died") from None
            if victims == "exit":
                sys.exit(1)
            raise

    error = failure(body, custom_all_reduce="off")
    assert (error.kind, error.ranks, type(error.__cause__)) == ("exception", (1,), ValueError), (
        error
    )
    assert str(error).count("after losing a peer") <= 1


def test_a_culprit_stuck_in_its_clean_up_is_named_with_its_exception(failure):
    def body(ctx):
        try:
            raise ValueError("the real cause")
        finally:
            leave_the_group(ctx)
            hang()

    error = failure(on_rank_1(body), custom_all_reduce="off")
    assert (error.kind, error.ranks) == ("exception", (1,)), error
    assert "the real cause" in str(error) and "ranks 0,2 failed only after" in str(error)


def test_an_exception_that_cannot_be_pickled_keeps_its_type_text_and_traceback(failure):
    def raise_it(ctx):
        raise ValueError("holds a lock", threading.Lock())

    cause = failure(on_rank_1(raise_it)).__cause__
    assert "ValueError" in str(cause) and "holds a lock" in str(cause)
    assert "raise_it" in "".join(traceback.format_exception(cause))


def test_an_exception_that_cannot_be_rebuilt_or_printed_still_arrives(failure):
    def raise_it(ctx):
        class Awkward(Exception):
            def __reduce__(self):
                return int, ("not a number",)

            def __str__(self):
                raise RuntimeError

        raise Awkward

    error = failure(on_rank_1(raise_it))
    assert error.ranks == (1,) and "Awkward" in str(error) and "Awkward" in str(error.__cause__)


def test_a_death_halfway_through_a_message_is_an_exit(failure):
    def die(ctx):
        ctx._send.__self__._sock.sendall(struct.pack("<QI", 1000, 0) + b"half")
        os.kill(os.getpid(), signal.SIGKILL)

    error = failure(on_rank_1(die))
    assert (error.kind, error.ranks, error.signal) == ("exit", (1,), signal.SIGKILL)


def test_ranks_that_fail_alike_are_all_named_and_the_reason_is_given_once(failure):
    def body(ctx):
        world_sum(ctx)
        if ctx.rank != 2:
            raise MemoryError("out of " + f"room on rank {ctx.rank}")

    error = failure(body, size=4)
    assert error.ranks == (0, 1, 3)
    assert "ranks 0-1,3" in str(error) and str(error).count("out of room") == 1


def test_markup_for_terminals_in_an_exception_stays_text(failure):
    def body(ctx):
        raise ValueError("\x1b[2Jcleared\x07" + "x" * 100_000)

    error = failure(body, size=1)
    assert "\x1b" not in str(error) and "\\x1b[2Jcleared" in str(error) and len(str(error)) < 2000


def test_ranks_that_disagree_fail_before_any_collective(local):
    def pretend(ctx):
        import torch

        torch.__version__ = "1.0.0+cu121" if ctx.rank == 2 else "2.13.0+cpu"

    phases = [Phase("pretend", pretend, before="preflight")]
    with pytest.raises(GroupError) as caught:
        coordinator.start_blocking(GroupSpec(3), phases=phases, launcher=local)
    error = caught.value
    assert (error.kind, error.phase, error.ranks) == ("mismatch", "preflight", (2,))
    assert "torch version is 1.0.0 on rank 2; 2.13.0 on ranks 0-1" in str(error)


@pytest.mark.parametrize(
    ("name", "value", "harmless"),
    [
        ("TORCH_DISTRIBUTED_DEBUG", "DETAIL", False),
        ("TORCH_DIST_INIT_BARRIER", "1", False),
        ("TORCH_DIST_INIT_BARRIER", "0", True),
        ("NCCL_DEBUG", "INFO", True),
    ],
)
def test_only_settings_that_change_collectives_must_agree(local, name, value, harmless):
    setting = Phase("set", lambda c: c.rank or os.environ.update({name: value}), before="preflight")
    if harmless:
        with coordinator.start_blocking(GroupSpec(3), phases=[setting], launcher=local) as group:
            assert group.call(world_sum) == [3] * 3
    else:
        with pytest.raises(GroupError, match=f"{name} is {value} on rank 0"):
            coordinator.start_blocking(GroupSpec(3), phases=[setting], launcher=local)


def test_progress_restarts_the_deadline(local):
    def load(ctx):
        for part in range(25 * ctx.rank):
            ctx.progress(f"part {part}")
            time.sleep(0.1)

    spec = GroupSpec(2, timeouts=Timeouts(phases={"load": 1.5}))
    with coordinator.start_blocking(spec, phases=[Phase("load", load)], launcher=local) as group:
        assert [rank.progress for rank in group.status().ranks] == [None, "part 24"]


def test_sys_exit_from_a_signal_handler_between_calls_keeps_its_status(local):
    with coordinator.start_blocking(GroupSpec(1), launcher=local) as group:
        group.call(lambda ctx: signal.signal(signal.SIGUSR1, lambda *_: sys.exit(5)))
        os.kill(group.status().ranks[0].pid, signal.SIGUSR1)
        with pytest.raises(GroupError) as caught:
            group.wait()
    assert (caught.value.kind, caught.value.exit_code) == ("exit", 5)
