"""A `Viewer` of its own on a real rank."""

import contextlib
import pickle
import socket
import threading
from types import SimpleNamespace

import pytest
import torch

import coordinator
from coordinator.diagnosis.questions import Depth
from coordinator.probe import torch_private
from coordinator.probe.view.viewer import Viewer
from coordinator.system.network import tcp_bytes
from tests.support import PATIENCE, wait_until


@pytest.fixture(scope="module")
def group(local):
    with coordinator.start_blocking(coordinator.GroupSpec(1), launcher=local) as group:
        yield group


def viewer_here(hosted=False, busy=bool):
    log = SimpleNamespace(main_thread=threading.get_ident(), is_waiting=False)
    log.sites, log.issued = SimpleNamespace(threads=set()), 0
    log.waiting_threads, log.main_wait_began = set, float
    return Viewer(log, busy, threading.enumerate() if hosted else (), lambda: None)


@contextlib.contextmanager
def thread_in(file, name, then="pass", wait="done.wait()", daemon=True):
    """A thread that waits in code from `file`."""
    inside, done = threading.Event(), threading.Event()
    scope = {"inside": inside, "done": done, "barrier": torch.distributed.barrier}
    source = f"def run():\n inside.set()\n {wait}\n if not done.is_set(): {then}"
    exec(compile(source, file, "exec"), scope)
    thread = threading.Thread(target=scope["run"], name=name, daemon=daemon)
    thread.start()
    inside.wait()
    yield
    done.set()
    thread.join()


LIBRARY = "/venv/lib/python3.11/site-packages/any/listener.py"


@pytest.mark.parametrize(
    ("file", "name", "how", "counts", "is_shown"),
    [
        ("/app/model.py", "prefetch", {"then": "barrier()"}, True, True),
        ("/app/model.py", "metrics", {}, False, True),
        ("/app/model.py", "saver", {"daemon": False}, True, True),
        ("/app/model.py", "coordinator-peer-handler", {}, True, True),
        (LIBRARY, "listener", {}, False, False),
        (LIBRARY, "scheduler", {"then": "barrier()"}, True, True),
    ],
)
def test_a_thread_counts_as_background_if_it_may_communicate_or_lose_work(
    group, file, name, how, counts, is_shown
):
    def program(ctx):
        with thread_in(file, name, **how):
            view = viewer_here().view(None, Depth.LIGHT)
        return view.background, name in view.threads

    assert group.call(program) == [(counts, is_shown)]


def test_a_daemon_that_is_hard_at_work_counts_as_background(group):
    def program(ctx):
        viewer = viewer_here()
        with thread_in("/app/model.py", "saver", wait="while not done.is_set(): pass"):
            return wait_until(lambda: viewer.view(None, Depth.LIGHT).background, PATIENCE, 0.1)

    assert group.call(program) == [True]


def test_the_threads_that_a_host_process_already_had_are_not_the_ranks(group):
    def program(ctx):
        with thread_in("/app/server.py", "theirs"):
            viewer = viewer_here(hosted=True)
            with thread_in("/app/model.py", "ours"):
                return list(viewer.view(None, Depth.LIGHT).threads)

    assert group.options(ranks=[0]).call(program) == [["ours"]]


def test_the_exception_behind_a_slow_clean_up_is_found(group):
    def program(ctx):
        viewer, seen = viewer_here(), []
        with contextlib.suppress(KeyError):
            try:
                raise KeyError("shard")
            finally:
                side = threading.Thread(target=lambda: seen.append(viewer.view(1, Depth.FULL)))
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


def test_a_look_that_goes_wrong_proves_nothing_and_does_not_raise():
    view = viewer_here(busy=lambda: 1 / 0).view(1, Depth.LIGHT)
    assert (view.work, view.background, view.weak_doubt) == (1, True, False)


def test_what_is_unfinished_on_a_gpu_is_read_from_the_recorder_of_each_nccl_backend(monkeypatch):
    def dump(*_, backend="nccl"):
        entry = {"process_group": (backend, ""), "is_p2p": False, "time_created_ns": len(backend)}
        states = enumerate([(True, "completed"), (False, "started")])
        entries = [
            entry | {"collective_seq_id": n, "retired": r, "state": s} for n, (r, s) in states
        ]
        return pickle.dumps({"entries": entries})

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch_private, "_native", lambda name: dump)
    monkeypatch.setattr(torch_private, "registered_groups", lambda: ["group"])
    monkeypatch.setattr(torch_private, "backend_names", lambda group: {"cuda": "nccl2"})
    assert torch_private.unfinished_on_gpu() == [("nccl", 1, True), ("nccl2", 1, True)]
