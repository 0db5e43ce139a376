import asyncio
import os
import threading
import time

import psutil
import pytest

import coordinator
from coordinator import CallError, GroupError, GroupSpec, SpecError, Timeouts
from tests.support import PATIENCE, existing, hang, pids_of, rank_of, world_sum


class Worker:
    def __init__(self, ctx):
        self.ctx, self.log = ctx, []

    def note(self, item):
        self.log.append(item)
        return item, world_sum(self.ctx, item)

    def take_log(self):
        log, self.log = self.log, []
        return log

    async def later(self, value):
        await asyncio.sleep(0)
        return value

    def count(self):
        try:
            for number in range(1000):
                self.log.append(number)
                yield world_sum(self.ctx, number)
        finally:
            self.log.append("closed")

    async def count_async(self):
        yield 1
        yield 2


@pytest.fixture(scope="module")
def shared(local):
    group = asyncio.run(
        asyncio.wait_for(coordinator.start(GroupSpec(3), worker=Worker, launcher=local), 120)
    )
    yield group
    asyncio.run(group.close())


@pytest.fixture
async def group(shared):
    await shared.call("take_log")
    return shared


async def test_overlapping_and_cancelled_calls_keep_one_order_and_their_own_answers(group):
    tasks = [asyncio.create_task(group.call("note", number)) for number in range(60)]
    await asyncio.sleep(0)
    for task in tasks[::3]:
        task.cancel()
    for number, task in enumerate(tasks):
        if number % 3:
            assert await task == [(number, 3 * number)] * 3
    assert await group.call("take_log") == [list(range(60))] * 3


async def test_calls_from_many_threads_run_in_one_order(group):
    def client(first):
        futures = {n: group.submit("note", n) for n in range(first, first + 20)}
        return all(f.result(PATIENCE) == [(n, 3 * n)] * 3 for n, f in futures.items())

    assert all(await asyncio.gather(*(asyncio.to_thread(client, 100 * i) for i in range(4))))
    first, *others = await group.call("take_log")
    assert len(first) == 80 and others == [first, first]


async def test_options_choose_ranks_and_replies(group):
    assert await group.options(ranks=[2, 0]).call(rank_of) == [2, 0]
    assert await group.options(reply_from=1).call(rank_of) == 1
    assert await group.options(ranks=[2, 1]).call_each("later", [("a",), ("b",)]) == ["a", "b"]
    assert await group.call_each("later", {2: [2], 1: [1], 0: [0]}) == [0, 1, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"ranks": []},
        {"ranks": [0, 0]},
        {"ranks": [3]},
        {"ranks": [0], "reply_from": 1},
        {"timeout": 0},
        {"recover": ["ValueError"]},
    ],
)
async def test_bad_options_are_refused(group, options):
    with pytest.raises(SpecError, match=list(options)[-1]):
        group.options(**options)


async def test_a_mistaken_call_leaves_the_group_alive(group):
    with pytest.raises(CallError, match=r"no method .ntoe. .did you mean .note."):
        await group.call("ntoe")
    with pytest.raises(CallError, match="can't be pickled"):
        await group.call("note", threading.Lock())
    with pytest.raises(CallError, match="rank 1") as caught:
        await group.call(lambda ctx: threading.Lock() if ctx.rank == 1 else 0)
    assert list(caught.value.errors) == [1]
    with pytest.raises(CallError, match=r"with stream\(\)"):
        await group.call("count")
    with pytest.raises(SpecError, match="args_by_rank"):
        await group.call_each("note", [(1,)])
    assert await group.call(world_sum) == [3] * 3


async def test_a_large_argument_is_each_ranks_own_snapshot(group):
    import torch

    def spoil(ctx, tensor):
        tensor += ctx.rank
        world_sum(ctx)
        return tensor

    tensor = torch.ones(1 << 20)
    future = group.submit(spoil, tensor)
    tensor.zero_()
    assert [t.unique().tolist() for t in await asyncio.wrap_future(future)] == [[1], [2], [3]]


async def test_a_stream_is_pulled_and_closes_at_one_yield_everywhere(group):
    async for item in group.options(reply_from=0).stream("count"):
        assert await group.call(rank_of) == [0, 1, 2]
        if item == 6:
            break
    assert await group.call("take_log") == [[0, 1, 2, "closed"]] * 3
    assert [item async for item in group.stream("count_async")] == [[1] * 3, [2] * 3]


@pytest.mark.parametrize(
    ("mode", "inside"), [("inference_mode", (True, False)), ("no_grad", (False, False))]
)
async def test_a_streams_autograd_mode_is_its_own(group, mode, inside):
    def modes(ctx):
        import torch

        tracked = (torch.ones(1, requires_grad=True) * 2).requires_grad
        return torch.ones(1).is_inference(), tracked

    def generate(ctx):
        import torch

        with getattr(torch, mode)():
            while True:
                yield modes(ctx)

    calls = group.options(reply_from=0)
    first, second = calls.stream(generate), calls.stream(generate)
    assert [await anext(first), await anext(second)] == [inside] * 2
    assert await calls.call(modes) == (False, True)
    await first.aclose()
    assert await anext(second) == inside
    await second.aclose()
    assert await calls.call(modes) == (False, True)


async def test_a_stream_that_is_no_generator_or_ends_unevenly_is_a_call_error(group):
    with pytest.raises(CallError, match="not a generator"):
        await anext(group.stream(rank_of))
    with pytest.raises(CallError, match="ended on rank 0"):
        await anext(group.stream(lambda ctx: iter(range(ctx.rank))))


async def test_a_workers_background_task_runs_between_calls(group, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")

    async def begin(ctx):
        asyncio.get_running_loop().call_later(0.05, fifo.write_text, "ran")

    await group.options(ranks=[0]).call(begin)
    assert fifo.read_text() == "ran"


@pytest.mark.parametrize("wait", ["collective", "recv"])
async def test_an_error_that_strands_the_others_is_not_recovered(local, wait):
    def body(ctx):
        import torch

        if ctx.rank == 1:
            raise ValueError("before the collective")
        world_sum(ctx) if wait == "collective" else torch.distributed.recv(torch.ones(1), 1)

    spec = GroupSpec(2, timeouts=Timeouts(deadlock=0.3))
    async with coordinator.start(spec, launcher=local) as group:
        first = group.options(recover=ValueError).submit(body)
        with pytest.raises(GroupError) as caught:
            await group.call(world_sum, 5)  # It must not pair with the stranded all-reduce.
    assert first.exception(PATIENCE) is caught.value
    assert (caught.value.kind, caught.value.ranks) == ("exception", (1,))


async def test_a_half_done_collective_is_not_recovered(local):
    def body(ctx):
        import torch

        if ctx.rank == 1:
            raise ValueError("skipped it")
        ctx.state["work"] = torch.distributed.all_reduce(torch.ones(1), async_op=True)

    async with coordinator.start(GroupSpec(2), launcher=local) as group:
        with pytest.raises(GroupError, match="could not be recovered"):
            await group.options(recover=ValueError).call(body)


async def test_a_calls_deadline_does_not_run_while_it_queues(local):
    async with coordinator.start(GroupSpec(2), launcher=local) as group:
        group.options(ranks=[1]).submit(lambda ctx: time.sleep(2))
        assert await group.options(timeout=1).call(world_sum) == [2, 2]
        with pytest.raises(GroupError) as caught:
            await group.options(timeout=0.3).call(lambda ctx: ctx.rank and hang())
    assert (caught.value.kind, caught.value.phase, caught.value.ranks) == ("timeout", "call", (1,))


async def test_close_finishes_queued_calls_and_refuses_new_ones(local, tmp_path):
    class Closing:
        def __init__(self, ctx):
            self.file = open(tmp_path / str(ctx.rank), "w")  # noqa: SIM115

        async def close(self):
            self.file.write("closed")  # Never flushed.

    group = await coordinator.start(GroupSpec(2), worker=Closing, launcher=local)
    futures = [group.submit(world_sum, number) for number in range(20)]
    await asyncio.gather(group.close(), group.close(), group.wait())
    assert [future.result(PATIENCE) for future in futures] == [[2 * n] * 2 for n in range(20)]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["closed"] * 2
    with pytest.raises(CallError, match="closed"):
        await group.call(rank_of)


async def test_a_failure_that_nobody_read_is_raised_on_leaving_the_block(local):
    with pytest.raises(GroupError, match="ZeroDivisionError") as caught:
        async with coordinator.start(GroupSpec(2), launcher=local) as group:
            done = threading.Event()
            group.submit(lambda ctx: 1 / ctx.rank).add_done_callback(lambda _: done.set())
            assert done.wait(PATIENCE)
            raise KeyError("the block's own")
    assert type(caught.value.__context__) is KeyError


async def test_leaving_the_block_by_an_exception_aborts_and_keeps_that_exception(local):
    with pytest.raises(KeyError):
        async with coordinator.start(GroupSpec(2), launcher=local) as group:
            group.submit(lambda ctx: hang())
            raise KeyError
    assert group.status().error.kind == "aborted" and not existing(pids_of(group))


async def test_a_child_that_a_call_forks_does_not_answer_for_its_rank(group):
    def fork(ctx):
        if not (child := os.fork()):
            raise SystemExit(7)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert await group.call(fork) == [7] * 3


async def test_a_queue_of_large_arguments_does_not_use_up_descriptors(group, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    before = psutil.Process().num_fds()
    group.options(ranks=[0]).submit(lambda ctx: gate.read_text())
    futures = [group.submit(lambda ctx, data: len(data), bytes(1 << 20)) for _ in range(100)]
    held = psutil.Process().num_fds() - before
    gate.write_text("go")
    assert held <= 64 and all(f.result(PATIENCE) == [1 << 20] * 3 for f in futures)


async def test_a_large_argument_that_a_rank_keeps_is_not_overwritten_by_later_ones(group):
    import torch

    def keep(ctx, tensor):
        if ctx.rank == 1 and tensor[0] % 3 == 1:
            ctx.state.setdefault("kept", []).append(tensor)
        return tensor.unique().tolist()

    for number in range(7):
        tensor = torch.full([(1 << 19) + 5000 * (number % 2)], number)
        assert await group.call(keep, tensor) == [[number]] * 3
    look = group.options(ranks=[1]).call(lambda c: [t.unique().tolist() for t in c.state["kept"]])
    assert await look == [[[1], [4]]]


def test_a_call_is_reported_under_the_name_that_it_is_given(local):
    def divide(ctx):
        return 1 / ctx.rank

    with coordinator.start_blocking(GroupSpec(2), launcher=local) as group:
        named = group.options(name="decode step")
        with pytest.raises(CallError, match="'decode step' failed on rank 0"):
            named.options(recover=ZeroDivisionError).call_each(divide, [(), ()])
        for bad in ("", "two\nlines", 3):
            with pytest.raises(SpecError, match="name must be printable text"):
                group.options(name=bad)
        with pytest.raises(GroupError, match="in call 'decode step': ZeroDivisionError"):
            named.call(divide)
