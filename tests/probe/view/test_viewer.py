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


@pytest.fixture(scope="module")
def group(local):
    with coordinator.start_blocking(coordinator.GroupSpec(1), launcher=local) as group:
        yield group


def viewer_here(hosted=False, busy=bool):
    log = SimpleNamespace(main_thread=threading.get_ident(), is_waiting=False)
    log.sites = SimpleNamespace(threads=set())
    return Viewer(log, busy, threading.enumerate() if hosted else (), lambda: None)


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
            view = viewer_here().view(None, Depth.LIGHT)
        return view.background, name in view.threads

    assert group.options(ranks=[0]).call(program) == [(counts, counts)]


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
