"""A target that returns a future: its rank goes on, and replies when the future is done."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

import coordinator
from coordinator import CallError, GroupError, GroupSpec, Timeouts
from tests.contract.launchers import on
from tests.support import PATIENCE, Events, hang, rank_of, world_sum


def promise(ctx, key="only"):
    ctx.state[key] = Future()
    return ctx.state[key]


def keep(ctx, key="only"):
    ctx.state[key].set_result((key, ctx.rank))


def break_on_rank_1(ctx):
    if ctx.rank == 1:
        ctx.state["only"].set_exception(ValueError("no output"))
    else:
        keep(ctx)


def on_a_thread(ctx, work):
    return ctx.state.setdefault("pool", ThreadPoolExecutor(1)).submit(work, ctx)


def start(local, size=2, on_event=None, **limits):
    spec = GroupSpec(size, custom_all_reduce="off", timeouts=Timeouts(**limits))
    return coordinator.start_blocking(spec, launcher=local, on_event=on_event)


@on("local", "hosts")
def test_later_calls_run_and_are_answered_before_the_futures_are_done(launcher):
    with coordinator.start_blocking(GroupSpec(2), launcher=launcher(2)) as group:
        first, second = group.submit(promise, "a"), group.submit(promise, "b")
        assert group.call(world_sum) == [2, 2]
        group.call(keep, "b")
        assert second.result(PATIENCE) == [("b", 0), ("b", 1)]
        assert not first.done()
        group.call(keep, "a")
        assert first.result(PATIENCE) == [("a", 0), ("a", 1)]


def test_ranks_may_answer_one_call_at_once_with_a_done_future_and_later(local):
    async def mixed(ctx):
        if ctx.rank == 0:
            return "plain"
        future = promise(ctx)
        if ctx.rank == 1:
            keep(ctx)
        return future

    with start(local, 3) as group:
        answer = group.submit(mixed)
        group.options(ranks=[2]).call(keep)
        assert answer.result(PATIENCE) == ["plain", ("only", 1), ("only", 2)]


def test_many_futures_completed_by_threads_each_answer_their_own_call(local):
    def echo(ctx, number):
        return ctx.state.setdefault("pool", ThreadPoolExecutor(4)).submit(bytes, number * 200)

    with start(local) as group:
        answers = [group.options(reply_from=n % 2).submit(echo, n) for n in range(400)]
        assert [len(each.result(PATIENCE)) for each in answers] == [n * 200 for n in range(400)]


def test_an_error_in_a_future_names_its_rank_and_its_own_call(local):
    with pytest.raises(GroupError) as caught, start(local) as group:
        answer = group.submit(promise)
        group.submit(break_on_rank_1)
        answer.result(PATIENCE)
    assert (caught.value.kind, caught.value.ranks) == ("exception", (1,))
    assert "in call 'promise': ValueError: no output" in caught.value.summary


def test_a_cancelled_future_is_an_error(local):
    with pytest.raises(GroupError, match="CancelledError"), start(local) as group:
        answer = group.submit(promise)
        group.submit(lambda ctx: ctx.state["only"].cancel())
        answer.result(PATIENCE)


def test_a_listed_error_or_a_result_that_cannot_be_pickled_leaves_the_group_alive(local):
    with start(local) as group:
        answer = group.options(recover=ValueError).submit(promise)
        group.call(break_on_rank_1)
        assert list(answer.exception(PATIENCE).errors) == [1]
        with pytest.raises(CallError, match="pickle"):
            group.call(on_a_thread, lambda ctx: threading.Lock())
        assert group.call(world_sum) == [2, 2]


def test_an_error_is_not_recovered_where_threads_have_communicated(local):
    def work(ctx):
        world_sum(ctx)
        if ctx.rank == 1:
            raise ValueError("halfway")

    with pytest.raises(GroupError, match="half done") as caught, start(local) as group:
        group.options(recover=ValueError).call(on_a_thread, work)
    assert caught.value.ranks == (1,)


def test_a_future_that_is_never_done_times_out_and_its_rank_is_named(local):
    with pytest.raises(GroupError) as caught, start(local) as group:
        answer = group.options(timeout=1).submit(lambda ctx: promise(ctx) if ctx.rank else None)
        while not answer.done():  # Other calls don't keep it alive.
            group.submit(rank_of).exception()
            time.sleep(0.02)
        answer.result()
    assert (caught.value.kind, caught.value.ranks) == ("timeout", (1,))
    assert "rank 1" in caught.value.summary


def test_the_report_says_that_a_future_is_not_done_and_where_the_thread_is(local):
    with pytest.raises(GroupError) as caught, start(local) as group:
        group.options(timeout=1).call(on_a_thread, lambda ctx: ctx.rank and hang())
    assert "rank 1 has not completed the future that it returned (its" in caught.value.summary
    assert "hang (support.py" in caught.value.summary


def test_a_rank_whose_future_waits_for_another_rank_is_no_culprit(local):
    with pytest.raises(GroupError) as caught, start(local) as group:
        group.options(timeout=1).call(on_a_thread, lambda ctx: ctx.rank or world_sum(ctx))
    assert caught.value.ranks == (1,)


def test_progress_from_its_thread_keeps_a_future_alive_and_a_rank_may_wait_for_it(local):
    def slowly(ctx):
        for _ in range(40):
            time.sleep(0.1)
            ctx.progress("copying")
        return world_sum(ctx)

    def call(ctx):
        return on_a_thread(ctx, slowly) if ctx.rank else world_sum(ctx)

    with start(local, call=2.5, deadlock=0.5) as group:
        assert group.call(call) == [2, 2]


def test_a_deadlock_behind_an_open_future_is_found_in_its_own_call(local):
    def skip(ctx):
        return ctx.rank == 1 or world_sum(ctx)

    with pytest.raises(GroupError) as caught, start(local, 3, deadlock=0.5) as group:
        group.options(ranks=[0]).submit(promise)
        group.call(skip)
    assert (caught.value.kind, caught.value.ranks) == ("deadlock", (1,))
    assert "in call 'skip'" in caught.value.summary


def test_a_close_waits_for_futures(local, tmp_path):
    def until_told(ctx):
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return ctx.rank

    events = Events()
    group = start(local, on_event=events)
    answer = group.submit(on_a_thread, until_told)
    with ThreadPoolExecutor(1) as pool:
        closed = pool.submit(group.close)
        events.wait_for("draining")
        (tmp_path / "go").touch()
        closed.result(PATIENCE)
    assert answer.result(PATIENCE) == [0, 1]
