"""Verdicts that only the operation log can give, on real ranks."""

import asyncio
import concurrent.futures
import contextlib
import copy
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
import types
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from coordinator import GroupError, GroupSpec, Timeouts
from tests.contract.launchers import PROCESSES, on
from tests.support import Events, hang

QUICK = Timeouts(deadlock=0.3, call=60)


def reduce(group=None, **options):
    return dist.all_reduce(torch.ones(4), group=group, **options)


@pytest.fixture
def failure(start_group):
    def failure(program, size=3, timeouts=QUICK, launcher=None, **spec):
        spec = GroupSpec(size, timeouts=timeouts, **spec)
        with pytest.raises(GroupError) as caught:
            start_group.blocking(spec, launcher=launcher).call(program)
        return caught.value

    return failure


# Who is to blame


def test_calls_on_other_ranks_do_not_hide_a_deadlock(start_group):
    group = start_group.blocking(GroupSpec(3, timeouts=QUICK))
    crossed = group.options(ranks=[0, 1]).submit(lambda ctx: dist.recv(torch.ones(1), 1 - ctx.rank))
    with pytest.raises(GroupError) as caught:
        while True:
            group.options(ranks=[2]).call(lambda ctx: time.sleep(0.02))
    assert (caught.value.kind, caught.value.ranks) == ("deadlock", (0, 1))
    assert "it is a tie" in str(crossed.exception())


@pytest.mark.parametrize("kind", ["deadlock", "timeout"])
def test_a_call_beside_a_long_one_is_watched_and_named(start_group, kind):
    def long(ctx):
        while True:
            time.sleep(0.1)
            ctx.progress("working")

    def stuck(ctx):
        if ctx.rank == 1:
            dist.recv(torch.ones(1), 2)
        elif kind == "timeout":
            hang()

    group = start_group.blocking(GroupSpec(3, timeouts=Timeouts(deadlock=0.3, stall=2)))
    group.options(ranks=[0]).submit(long)
    with pytest.raises(GroupError, match=f"{kind} in call 'stuck'") as caught:
        group.options(ranks=[1, 2]).call(stuck)
    assert caught.value.ranks == (2,)


def listen(ctx):
    if ctx.rank == 0:
        dist.recv(torch.ones(1), 1)
    return ctx.rank


async def test_a_later_call_may_complete_one_that_nobody_waits_for(start_group):
    group = await start_group(GroupSpec(2, timeouts=QUICK))
    heard = group.submit(listen)
    await asyncio.sleep(2.5)  # Several times what a verdict takes.
    await group.options(ranks=[1]).call(lambda ctx: dist.send(torch.ones(1), 0))
    assert await heard == [0, 1]


@pytest.mark.parametrize(
    "wait",
    [
        pytest.param(lambda _, future: future.exception(), id="reading"),
        pytest.param(lambda _, future: concurrent.futures.wait([future]), id="wait"),
        pytest.param(lambda group, f: f.add_done_callback(id) or group.wait(), id="callback"),
        pytest.param(lambda group, _: group.options(ranks=[0]).call(id), id="a call behind it"),
        pytest.param(lambda group, _: group.close(), id="close"),
    ],
)
def test_it_is_a_deadlock_once_the_caller_waits_for_it(start_group, wait):
    group = start_group.blocking(GroupSpec(2, timeouts=QUICK))
    heard = group.submit(listen)
    with contextlib.suppress(GroupError):
        wait(group, heard)
    assert (heard.exception().kind, heard.exception().ranks) == ("deadlock", (1,))


@pytest.mark.parametrize("way", ["returns", "raises again"])
def test_an_exception_in_flight_is_the_cause_only_if_it_is_not_being_handled(failure, way):
    def work(ctx):
        dist.init_process_group("gloo")
        reduce()
        if ctx.rank == 2:
            dist.destroy_process_group()
        reduce() if ctx.rank == 1 else hang()

    def program(ctx):
        if ctx.rank:
            work(ctx)
        elif way == "returns":
            try:
                raise FileNotFoundError("no checkpoint yet")
            except FileNotFoundError:
                work(ctx)
        else:
            try:
                raise FileNotFoundError("no checkpoint yet")
            finally:
                work(ctx)

    error = failure(program, process_group="none")
    if way == "returns":
        assert (error.kind, error.ranks) == ("unreachable", (2,))
        assert "rank 2 has destroyed that group" in str(error)
    else:
        assert (error.kind, error.ranks) == ("exception", (0,))


def test_a_store_wait_is_known_whatever_the_variable_is_called(failure):
    def program(ctx):
        anything = ctx.store.wait
        hang() if ctx.rank == 1 else anything(["ready"])

    error = failure(program, timeouts=Timeouts(call=1))
    assert error.ranks == (1,)
    assert "ranks 0,2 wait in store.wait for 'ready'" in error.summary


def test_one_rank_with_a_collective_more_than_the_others_is_the_culprit(failure):
    def write_snapshot():
        dist.barrier()

    def program(ctx):
        if ctx.rank == 0:
            write_snapshot()
        dist.barrier()

    error = failure(program)
    assert (error.kind, error.ranks) == ("deadlock", (0,))
    assert "in program: write_snapshot()" in str(error)


@on("hosts", among=PROCESSES)
def test_the_report_shows_where_the_ranks_first_parted(failure, launcher):
    def mean(value):
        dist.all_reduce(torch.tensor([value]))

    def program(ctx):
        for step in range(5):
            mean(1.0)
            if step == 1 and ctx.rank == 0:
                mean(100.0)
        dist.barrier()

    error = failure(program, launcher=launcher(3))
    assert error.ranks == (0,)
    sides = r"first parted.*rank 0 called.*mean\(100.0\).*ranks 1-2 called.*mean\(1.0\)"
    assert re.search(sides, str(error), re.DOTALL), error


def test_a_late_rank_still_counts_toward_the_majority(failure):
    def program(ctx):
        other = dist.new_group()
        time.sleep(2 * (ctx.rank == 0))
        reduce(other if ctx.rank == 2 else None)

    assert failure(program, timeouts=Timeouts(deadlock=10)).ranks == (2,)


@pytest.mark.parametrize(("odd", "usual"), [([0, 1], [0, 1, 2]), ([0, 1, 2], [1, 2])])
def test_ranks_that_make_different_groups_are_told_who_asked_for_what(failure, odd, usual):
    def program(ctx):
        # Whether the ranks get through `new_group` itself is up to gloo's order of connecting.
        reduce(dist.new_group(odd if ctx.rank == 0 else usual))
        dist.barrier()

    error = failure(program)
    assert (error.kind, error.ranks) == ("mismatch", (0,)), error
    assert f"rank 0 calls new_group for ranks 0-{odd[-1]}, ranks 1-2 call" in error.summary


def test_stages_that_both_wait_for_their_send_are_a_tie(failure):
    def exchange(ctx):
        for op in (dist.isend, dist.irecv):
            for work in dist.batch_isend_irecv([dist.P2POp(op, torch.ones(64), 1 - ctx.rank)]):
                work.wait()

    error = failure(exchange, 2)
    assert (error.kind, error.ranks) == ("deadlock", ())
    assert "rank 0 waits to send message 1 to rank 1, which has asked for 0" in error.summary


def test_a_pipeline_stage_says_which_message_it_waits_for(failure):
    def program(ctx):
        for _ in range(2 + ctx.rank):
            dist.recv(torch.ones(4), 0) if ctx.rank else dist.send(torch.ones(4), 1)

    assert "rank 1 waits for message 3 from rank 0, which has sent 2" in failure(program, 2).summary


def test_a_message_with_another_tag_is_pointed_out(failure):
    def program(ctx):
        dist.recv(torch.ones(4), 0) if ctx.rank else dist.send(torch.ones(4), 1, tag=7)

    error = failure(program, 2)
    assert "tag 0 from rank 0, which has sent 0 with that tag and 1 with others" in error.summary
    assert "with the same tag" in error.hints[0]


def test_a_timeout_that_is_only_a_last_resort_hides_no_deadlock(failure):
    def program(ctx):
        side = dist.new_group(timeout=timedelta(minutes=10))
        reduce(side if ctx.rank == 2 else None)

    error = failure(program, timeouts=Timeouts(deadlock=0.3, collective=25))
    assert (error.kind, error.ranks) == ("deadlock", (2,))


def test_a_rank_deep_in_a_library_is_shown_at_its_own_line(failure):
    def program(ctx):
        nested = types.SimpleNamespace(__deepcopy__=queue.Queue().get)
        for _ in range(100):
            nested = [nested]
        copy.deepcopy(nested) if ctx.rank else reduce()

    assert "rank 1 is in program" in failure(program, 2, Timeouts(call=1)).summary


def test_stages_of_torchs_pipeline_that_disagree_on_microbatches_are_caught(failure, compiling):
    def program(ctx):
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        stage = PipelineStage(torch.nn.Linear(8, 8), ctx.rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2 + 2 * ctx.rank, loss_fn=torch.nn.functional.mse_loss)
        schedule.step(target=torch.ones(16, 8)) if ctx.rank else schedule.step(torch.ones(8, 8))

    error = failure(program, 2, launcher=compiling)
    assert error.kind == "deadlock"
    assert "rank 1 waits for message" in error.summary
    assert "schedule.step(" in str(error)


def test_a_collective_that_torch_does_not_see_is_judged_like_any_other(failure):
    def program(ctx):
        if ctx.rank != 1:
            with ctx.collective("all_reduce"):
                while True:
                    pass

    error = failure(program, process_group="none")
    assert (error.kind, error.ranks) == ("deadlock", (1,))


def test_the_collective_timeout_of_a_subgroup_blames_the_absent_rank(failure):
    def program(ctx):
        hang() if ctx.rank == 3 else reduce(ctx.tp.group)

    error = failure(program, 4, Timeouts(collective=1), tensor_parallel=2, data_parallel=2)
    assert error.ranks == (3,)
    assert "'tp'" in str(error)


# Dead ranks


def test_a_rank_that_gloo_aborts_still_shows_its_line(failure):
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # From torch 2.13.

    def save():
        gather(torch.ones(3), torch.ones(1))

    def program(ctx):
        save() if ctx.rank == 0 else gather(torch.ones(3000), torch.ones(1000))

    error = failure(program)
    assert (error.kind, error.ranks) == ("mismatch", (0,))
    assert "in save: gather(torch.ones(3)," in str(error)


def test_a_killed_rank_shows_its_last_operation_and_its_memory(start_group):
    def program(ctx):
        ctx.state["held"] = bytearray(b"x") * (300 << 20) * ctx.rank
        dist.broadcast(torch.ones(4), 0)

    group = start_group.blocking(GroupSpec(2))
    group.call(program)
    group.inspect()
    with pytest.raises(GroupError) as caught:
        group.call(lambda ctx: os.kill(os.getpid(), signal.SIGKILL) if ctx.rank else reduce())
    assert caught.value.ranks == (1,)
    assert "in program: dist.broadcast(torch.ones(4), 0)" in str(caught.value)
    assert int(re.search(r"(\d+) MiB", str(caught.value))[1]) > 300


def test_a_lost_peer_outside_the_group_blames_no_rank(start_group, compiling):
    def listen(ctx):
        ctx.state["server"] = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        return ctx.state["server"].port

    def sync(ctx, port, me):
        store = dist.TCPStore("127.0.0.1", port)
        link = dist.ProcessGroupGloo(store, me, 2, timedelta(seconds=60))
        link.broadcast(torch.ones(8), 1).wait()
        if me:
            os.kill(os.getpid(), signal.SIGKILL)
        link.broadcast(torch.ones(8), 1).wait()

    head = start_group.blocking(GroupSpec(2)).options(ranks=[0])
    (port,) = head.call(listen)
    other = start_group.blocking(GroupSpec(2), launcher=compiling)  # It has an agent that is warm.
    outsider = other.options(ranks=[0]).submit(sync, port, 1)
    with pytest.raises(GroupError, match="lost a peer outside the group") as caught:
        head.call(sync, port, 0)
    assert (caught.value.ranks, outsider.exception().kind) == ((), "exit")


# Doubt


def test_threads_that_can_never_communicate_do_not_keep_a_deadlock_from_its_verdict(start_group):
    def metrics():
        while True:
            time.sleep(0.1)
            os.times()

    def program(ctx):
        threading.Thread(target=metrics, name="metrics", daemon=True).start()
        if ctx.rank != 2:
            reduce()

    with pytest.raises(GroupError) as caught:
        start_group.blocking(GroupSpec(3, timeouts=QUICK), on_event=(told := Events())).call(
            program
        )
    assert (caught.value.kind, caught.value.ranks) == ("deadlock", (2,))
    assert "thread 'metrics' can't end the wait" in str(caught.value)
    assert "waiting for rank 2" in told.wait_for("waiting")[0].message


def save_on_a_thread(ctx, wait):
    side = dist.new_group()
    if ctx.rank == 0:
        wait(concurrent.futures.ThreadPoolExecutor(1).submit(dist.barrier, side), side)
    else:
        reduce()
        dist.barrier(side)


def test_a_rank_that_only_awaits_its_threads_hopeless_collective_is_in_the_deadlock(failure):
    error = failure(lambda ctx: save_on_a_thread(ctx, lambda future, side: future.result()))
    assert (error.kind, error.ranks) == ("deadlock", (0,))
    assert "rank 0 waits in barrier #1 of group 'ranks 0-2' on another thread" in str(error)


def with_a_limit(future, side):
    concurrent.futures.wait([future], timeout=2)
    reduce()
    future.result()


def until_another_thread_wakes_it(future, side):
    def wake():
        time.sleep(2)
        woken.set()

    woken = threading.Event()
    threading.Thread(target=wake, daemon=True).start()
    woken.wait()
    reduce()
    future.result()


def until_a_signal_wakes_it(future, side):
    woken = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: woken.set())
    with subprocess.Popen(f"sleep 2; kill -USR1 {os.getpid()}", shell=True):
        woken.wait()
    reduce()
    future.result()


@pytest.mark.parametrize(
    "wait", [with_a_limit, until_another_thread_wakes_it, until_a_signal_wakes_it]
)
def test_a_rank_that_something_else_may_wake_is_not_in_a_deadlock(start_group, wait):
    group = start_group.blocking(GroupSpec(3, timeouts=QUICK))
    assert group.call(save_on_a_thread, wait) == [None] * 3


def test_a_thread_that_may_communicate_leaves_the_kill_to_the_stall_limit(failure):
    def metrics():
        hang()
        reduce()

    def program(ctx):
        threading.Thread(target=metrics, name="metrics", daemon=True).start()
        if ctx.rank != 2:
            reduce()

    error = failure(program, timeouts=Timeouts(deadlock=0.3, stall=1.5))
    assert (error.kind, error.ranks) == ("timeout", (2,))
    assert "only a thread that has never communicated, such as rank 2's 'metrics'" in str(error)
    assert "Timeouts.stall" in str(error)


def test_a_slow_call_says_who_is_awaited_and_where_its_loader_worker_is(start_group, tmp_path):
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            while os.environ["RANK"] == "1" and not (tmp_path / "told").exists():
                time.sleep(0.05)
            return index

    def program(ctx):
        for batch in torch.utils.data.DataLoader(
            Rows(), num_workers=1, multiprocessing_context="fork"
        ):
            dist.all_reduce(batch)
        return ctx.rank

    events = Events()
    call = start_group.blocking(GroupSpec(3), on_event=events).submit(program)
    event = events.wait_until(lambda event: (event.kind, event.phase) == ("waiting", "call"))
    (tmp_path / "told").touch()
    assert re.search(r"waiting for rank 1: .*child \d+ is in __getitem__", event.message), event
    assert "in __getitem__" in "\n".join(event.details)
    assert call.result() == [0, 1, 2]


def waits_on_the_store_beside_a_collective(ctx):
    pair = dist.new_group([0, 1])
    if ctx.rank == 0:
        work = reduce(pair, async_op=True)
        ctx.store.wait(["ready"])
    if ctx.rank == 2:
        time.sleep(2.5)
        ctx.store.set("ready", "")
    dist.barrier()
    if ctx.rank < 2:
        reduce(pair) if ctx.rank else work.wait()


def waits_with_a_limit_of_its_own(ctx):
    side = dist.new_group()
    if ctx.rank == 0:
        work = reduce(side, async_op=True)
        with pytest.raises(RuntimeError):
            work.wait(timedelta(seconds=2.5))
    dist.barrier()
    reduce(side) if ctx.rank else work.wait()


def gives_its_group_a_short_timeout(ctx):
    side = dist.new_group()
    side.set_timeout(timedelta(seconds=2.5))
    if ctx.rank == 0:
        with pytest.raises(RuntimeError):
            dist.barrier(side)
    dist.barrier()


def makes_a_group_with_a_short_timeout(ctx):
    side = dist.new_group(timeout=timedelta(seconds=4))
    if ctx.rank == 0:
        with pytest.raises(RuntimeError):
            dist.recv(torch.ones(1), 1, side)
    dist.barrier()


def gives_its_barrier_a_timeout(ctx):
    side, options = dist.new_group(), dist.BarrierOptions()
    if ctx.rank == 0:
        options.timeout = timedelta(seconds=2.5)
        with pytest.raises(RuntimeError):
            side.barrier(options).wait()
    dist.barrier()


def waits_for_a_key_from_outside(ctx):
    """The process that sets it is no rank's child, once `setsid` has ended."""
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if ctx.rank == 0:
        dist.TCPStore(*address).wait(["data ready"])
    if ctx.rank == 1:
        late = "import sys, time, torch.distributed as d; time.sleep(2)"
        setting = f"{late}; d.TCPStore(*{address}).set('data ready', '')"
        subprocess.run(["setsid", "--fork", sys.executable, "-c", setting], check=True)
    dist.barrier()


def gets_its_part_from_a_handler(ctx):
    ctx.peers.call((ctx.rank + 1) % 3, lambda ctx: None)
    if ctx.rank == 0:
        dist.recv(torch.ones(1), 1)
    if ctx.rank == 2:
        time.sleep(3)
        ctx.peers.send(1, lambda ctx: dist.send(torch.ones(1), 0))


def enters_from_other_lines(ctx):
    if ctx.rank == 0:
        reduce()
    else:
        time.sleep(1.2 * ctx.rank)
        dist.all_reduce(torch.ones(4))


@pytest.mark.parametrize(
    "program",
    [
        waits_on_the_store_beside_a_collective,
        waits_with_a_limit_of_its_own,
        gives_its_group_a_short_timeout,
        makes_a_group_with_a_short_timeout,
        gives_its_barrier_a_timeout,
        waits_for_a_key_from_outside,
        gets_its_part_from_a_handler,
        enters_from_other_lines,
    ],
)
def test_a_wait_that_may_yet_end_is_no_deadlock(start_group, program):
    assert start_group.blocking(GroupSpec(3, timeouts=QUICK)).call(program) == [None] * 3


def test_collectives_count_as_progress_for_the_stall_limit(start_group):
    def program(ctx):
        for _ in range(200):
            time.sleep(0.02 * ctx.rank)
            reduce()

    assert (
        start_group.blocking(GroupSpec(2, timeouts=Timeouts(stall=2))).call(program) == [None] * 2
    )
