"""A `Observer` of its own on each of three real ranks."""

import contextlib
import pickle
import socket
import threading
import uuid
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import coordinator
from coordinator.protocol.messages import Depth
from coordinator.rank.observe import torch_private
from coordinator.rank.observe.observer import Observer
from coordinator.system.network import tcp_bytes
from tests.support import wait_until


@pytest.fixture(scope="module")
def group(local):
    with coordinator.start_blocking(coordinator.GroupSpec(3), launcher=local) as group:
        yield group


def observer_on(ctx, thread=None, hosted=False):
    ident = (thread or threading.current_thread()).ident
    others = threading.enumerate() if hosted else ()
    return Observer(ident, lambda: [ctx.world], lambda: False, others, ctx.rank, ctx.world_size)


def pass_along(ctx):
    """The middle rank does twice as many transfers as the others."""
    if ctx.rank > 0:
        dist.recv(torch.ones(1), ctx.rank - 1)
    if ctx.rank < 2:
        dist.send(torch.ones(1), ctx.rank + 1)


@pytest.mark.skipif(
    torch.__version__ >= "2.16", reason="its transfers move the mark that shows a count is current"
)
def test_counts_agree_after_uneven_transfers_even_when_the_recorder_has_wrapped(group):
    def program(ctx):
        observer, alone = (
            observer_on(ctx),
            dist.new_group([ctx.rank], use_local_synchronization=True),
        )
        pass_along(ctx)
        dist.barrier()
        before = observer.issued()
        pass_along(ctx)
        for _ in range(300):
            dist.all_reduce(torch.ones(1), group=alone)
        ctx.world.all_reduce(torch.ones(1))
        return before, observer.issued()

    results = group.call(program)
    shared = set.intersection(*(set(after) for _, after in results))
    assert all(len({after[key] for _, after in results}) == 1 for key in shared)
    before, after = results[1]
    assert shared == {key for key in before if after[key] != 300 and key in results[0][0]}
    assert sorted(after[key] - before[key] for key in before if after[key] != before[key]) == [
        1,
        300,
    ]


def test_a_rank_outside_a_subgroup_keeps_its_record(group):
    def program(ctx):
        observer = observer_on(ctx)
        dist.new_group([0])
        dist.barrier()
        return [entry.op for entry in observer.view(1, Depth.FULL).collectives]

    assert group.call(program) == [["barrier"]] * 3


def test_a_default_group_that_is_made_again_is_not_counted_by_the_old_one(local):
    def program(ctx):
        observer = observer_on(ctx)
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        for _ in range(20):
            dist.all_reduce(torch.ones(1))
        view = observer.view(1, Depth.FULL)
        return view.communicators[view.collectives[-1].group].issued

    with coordinator.start_blocking(coordinator.GroupSpec(1), launcher=local) as alone:
        assert alone.call(program) == [20]


def all_retired():
    entries = torch_private.flight_records(["gloo"], entries=True)["gloo"]["entries"]
    return all(entry["retired"] or entry["is_p2p"] for entry in entries)


def test_a_rank_that_keeps_communicating_is_never_made_to_dump_its_record(group):
    def program(ctx):
        observer, recorded = observer_on(ctx), []
        for moves in (True, True, False):
            if moves:
                dist.barrier()
            # The recorder notes the end of a collective just after its caller wakes.
            wait_until(all_retired)
            recorded.append(observer.view(None, Depth.PROBE).recorded)
        return recorded

    assert group.call(program) == [[False, False, True]] * 3


@pytest.mark.parametrize(
    "source",
    [
        "dist.all_reduce(torch.ones(7), async_op=True).wait()",
        "(dist.all_reduce(torch.ones(7), async_op=True)\n.wait(timeout=hour.__abs__()))",
        # As a compiled graph does it.
        "ops = torch.ops._c10d_functional\n"
        "ops.wait_tensor.default(ops.all_reduce(torch.ones(7), 'sum', '0'))",
    ],
    ids=["plain", "with a limit", "as an operator"],
)
def test_a_wait_on_a_handle_is_recognised_without_source_code(group, source):
    looked = uuid.uuid4().hex

    def program(ctx):
        if ctx.rank:
            ctx.store.wait([looked])
            return dist.all_reduce(torch.ones(7))
        names = {"dist": dist, "torch": torch, "hour": timedelta(hours=1)}
        thread = threading.Thread(target=exec, args=(compile(source, "<cell>", "exec"), names))
        observer = observer_on(ctx)
        thread.start()
        observer._main = thread.ident

        def arrived():  # A look at a thread that is still on its way may hold only half of this.
            seen = observer.view(1, Depth.LIVE)
            return seen.wait and seen.wait.op == "wait()" and seen.collectives and seen

        view = wait_until(arrived)
        ctx.store.set(looked, "")
        thread.join()
        return view.wait.op, view.collectives[-1][2:6]

    assert group.call(program)[0] == ("wait()", ("all_reduce", ((7,),), ("Float",), False))


@pytest.mark.parametrize("late", ["written", "retired"])
def test_an_entry_that_gloo_is_late_with_is_seen_though_no_counter_moves(group, late):
    looked = uuid.uuid4().hex

    def program(ctx):
        if ctx.rank:
            if late == "written":
                ctx.store.wait([looked])
            return dist.all_reduce(torch.ones(7))
        observer, real = observer_on(ctx), torch_private.flight_records
        work = dist.all_reduce(torch.ones(7), async_op=True)
        if late == "retired":
            wait_until(all_retired)

        def lagging(kinds, entries):
            records = real(kinds, entries=entries)
            if entries:
                last = records["gloo"]["entries"].pop()
                if late == "retired":
                    records["gloo"]["entries"].append({**last, "retired": False, "state": ""})
            return records

        with mock.patch.object(torch_private, "flight_records", lagging):
            for _ in range(3):
                observer.view(1, Depth.LIVE)
        seen = [(entry.op, entry.done) for entry in observer.view(1, Depth.LIVE).collectives]
        ctx.store.set(looked, "")
        work.wait()
        return seen

    assert group.call(program)[0] == [("all_reduce", late == "retired")]


@contextlib.contextmanager
def thread_in(file, name):
    """A thread that waits in code from `file`."""
    view, done = threading.Event(), threading.Event()
    code = compile("inside.set(); done.wait()", file, "exec")
    scope = {"inside": view, "done": done}
    thread = threading.Thread(target=exec, args=(code, scope), name=name)
    thread.start()
    view.wait()
    yield
    done.set()
    thread.join()


@pytest.mark.parametrize(
    ("file", "name", "counts"),
    [
        ("/app/model.py", "prefetch", True),
        ("/home/ray/model.py", "prefetch", True),
        ("/app/model.py", "coordinator-peer-handler", True),
        ("/venv/lib/python3.11/site-packages/ray/worker.py", "listener", False),
    ],
)
def test_only_threads_that_may_run_the_users_code_count_as_background(group, file, name, counts):
    def program(ctx):
        with thread_in(file, name):
            view = observer_on(ctx).view(None, Depth.PROBE)
        return view.background, name in view.threads

    assert group.options(ranks=[0]).call(program) == [(counts, counts)]


def test_the_threads_that_a_host_process_already_had_are_not_the_ranks(group):
    def program(ctx):
        with thread_in("/app/server.py", "theirs"):
            observer = observer_on(ctx, hosted=True)
            with thread_in("/app/model.py", "ours"):
                return list(observer.view(None, Depth.PROBE).threads)

    assert group.options(ranks=[0]).call(program) == [["ours"]]


def test_collectives_from_before_the_watch_are_not_evidence(group):
    def program(ctx):
        dist.barrier()
        return observer_on(ctx, hosted=True).view(None, Depth.FULL).collectives

    assert group.call(program) == [()] * 3


def test_the_exception_behind_a_slow_clean_up_is_found(group):
    def program(ctx):
        observer, seen = observer_on(ctx), []
        with contextlib.suppress(KeyError):
            try:
                raise KeyError("shard")
            finally:
                side = threading.Thread(target=lambda: seen.append(observer.view(1, Depth.FULL)))
                side.start()
                side.join()
        return seen[0].unwinding[:2]

    assert group.options(ranks=[0]).call(program) == [("KeyError", "'shard'")]


def test_traffic_counts_the_bytes_of_a_transfer():
    server = socket.create_server(("127.0.0.1", 0))
    with server, socket.create_connection(server.getsockname()) as near, server.accept()[0] as far:
        before = tcp_bytes()
        near.sendall(bytes(50_000))
        far.recv(50_000, socket.MSG_WAITALL)
        assert tcp_bytes() - before >= 50_000
        assert near.getblocking()


def test_without_torchs_private_interfaces_there_are_still_stacks(monkeypatch):
    monkeypatch.setattr(torch_private, "_native", lambda name: None)
    monkeypatch.setattr(torch_private, "_c10d", lambda: None)
    observer, seen = Observer(threading.get_ident(), list, lambda: False, ()), []
    side = threading.Thread(target=lambda: seen.append(observer.view(1, Depth.FULL)))
    side.start()
    side.join()
    assert any(frame.file == __file__ for frame in seen[0].stack)
    assert (seen[0].collectives, observer.issued()) == ((), {})


def test_a_look_that_goes_wrong_proves_nothing_and_does_not_raise():
    view = Observer(0, list, lambda: 1 / 0, threading.enumerate()).view(1, Depth.PROBE)
    assert (view.step, view.background, view.recorded) == (1, True, False)


@pytest.mark.skipif(not hasattr(dist.distributed_c10d, "FlightRecorderHook"), reason="torch 2.15")
@pytest.mark.parametrize("kind", torch_private.HOOKED)
def test_the_collectives_of_torchs_newer_nccl_backends_are_read(start_group, kind):
    """The recorder and its hook are torch's own. The backend is a stand-in of the same name."""

    def program(ctx):
        native = torch._C._distributed_c10d

        class Work(native.Work):
            def wait(self, timeout=None):
                return True

        class Backend(native.Backend):
            options, operations = native.Backend.Options(kind), 0

            def name(self):
                return kind

            def _get_sequence_number_for_group(self):
                return self.operations

            def allreduce(self, *args):
                self.operations += 1
                return Work()

            getBackendName, send = name, allreduce

        def create(given, _):
            Backend.options.group_name = given.group_id
            return ctx.state.setdefault("backend", Backend(given.group_rank, given.group_size))

        dist.Backend.register_backend("stand_in", create, extended_api=True, devices=["cpu"])
        dist.init_process_group("stand_in", store=dist.HashStore(), rank=0, world_size=2)
        observer = Observer(threading.get_ident(), list, bool, (), 0, 2)
        dist.all_reduce(torch.ones(3))
        dist.isend(torch.ones(1), 1)
        dist.all_reduce(torch.ones(4))
        view = observer.view(1, Depth.LIVE)
        [(key, communicator)] = view.communicators.items()
        return communicator.issued, [e[1:4] for e in view.collectives if e.group == key]

    with start_group.blocking(coordinator.GroupSpec(1, process_group="none")) as group:
        expected = [(1, "all_reduce", ((3,),)), (2, "all_reduce", ((4,),))]
        assert group.call(program) == [(2, expected)]


def test_a_newer_nccl_backend_is_read_from_the_recorder_of_its_name(monkeypatch):
    asked = []
    dump = lambda *_, backend="gloo": asked.append(backend) or pickle.dumps({})  # noqa: E731
    monkeypatch.setattr(torch._C._distributed_c10d, "_dump_fr_trace", dump)
    backend = mock.Mock(**{"name.return_value": "nccl2"})
    group = mock.Mock(_device_types=["cuda"], **{"_get_backend.return_value": backend})
    kinds = [found.kind for found in torch_private.backends(group)]
    assert list(torch_private.flight_records(kinds, entries=False)) == asked == ["nccl2"]


def test_counting_transfers_is_invisible_to_torch_compile(start_group):
    def program(ctx):
        @torch.compile(backend="eager")
        def stage(x):
            dist.recv(x := x * 2, 0) if ctx.rank else dist.send(x := x * 2, 1)
            return x + 1

        with warnings.catch_warnings(record=True) as caught:
            result = stage(torch.tensor([1.0 - ctx.rank])).item()
        return result, [str(each.message) for each in caught if "Dynamo" in str(each.message)]

    with start_group.blocking(coordinator.GroupSpec(2)) as group:
        assert group.call(program) == [(3, [])] * 2
