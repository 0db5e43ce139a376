"""Which threads may yet communicate. Each is a real one, which waits before it would."""

import contextlib
import functools
import gc
import http.server
import io
import json
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
import types
import weakref
import xmlrpc.server
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import rich.console
import rich.progress
import torch
import torch.distributed as dist
import tqdm

from coordinator.probe.view.reach import may_communicate
from tests.support import PATIENCE, run_caller, wait_until


@pytest.fixture(autouse=True)
def no_collection():
    """One of the test runner's heap can outlast a search. A rank would simply search again."""
    gc.disable()
    yield
    gc.enable()


@contextlib.contextmanager
def beside(function, *args):
    """The innermost frame of a thread that has yet to call `function`."""

    def run(stop):
        if not stop.wait():
            function(*args)

    thread = threading.Thread(target=run, args=(stop := threading.Event(),))
    thread.start()
    try:
        yield waiting_frame(thread)
    finally:
        stop.set()
        thread.join()


def waiting_frame(thread, function="wait"):
    def frame():
        top = sys._current_frames()[thread.ident]
        return top if top.f_code.co_name == function else None

    return wait_until(frame, PATIENCE, 0.001)


class Trainer:
    def __init__(self):
        self.loss, self.hooks = torch.ones(1), {"step": [functools.partial(dist.barrier)]}

    def train(self):
        dist.all_reduce(self.loss)

    def report(self):
        print(self.loss.item(), dist.get_rank())

    def run_hooks(self):
        for hook in self.hooks["step"]:
            hook()


class Rows:
    def __iter__(self):
        dist.barrier()
        yield


class Layer(torch.nn.Module):
    def forward(self, x):
        return dist.all_reduce(x)


def queued(item):
    (items := queue.SimpleQueue()).put(item)
    return items


def imported_late():
    from torch import distributed

    distributed.barrier()


TRAINER = Trainer()
HARMLESS = {
    "times": (lambda: os.times(),),
    "memory": (lambda: print(json.dumps(psutil.Process().memory_info().rss)),),
    "a GPU's memory": (lambda: torch.cuda.memory_allocated(),),
    "a command": (lambda: subprocess.run(["nvidia-smi"]),),
    "another method of the trainer": (TRAINER.report,),
    "a constant name": (lambda: getattr(TRAINER, "loss", None),),
}
COMMUNICATING = {
    "by name": (lambda: dist.barrier(),),
    "as its target": (dist.barrier,),
    "through a method": (lambda: TRAINER.train(),),
    "through containers": (TRAINER.run_hooks,),
    "through a queue": (lambda items: items.get().train(), queued(TRAINER)),
    "through a weak proxy": (lambda proxy: proxy.train(), weakref.proxy(TRAINER)),
    "through a namespace": (lambda ns: ns.sync(), types.SimpleNamespace(sync=dist.barrier)),
    "through a module that is passed on": (lambda: (lambda module: module.barrier())(dist),),
    "through a decorator": (torch.no_grad()(lambda: dist.barrier()),),
    "through an import": (imported_late,),
    "through a loop": (lambda rows: list(rows), Rows()),
    "through a generator": (next, iter(Rows())),
    "through a progress bar": (lambda bar: list(bar), tqdm.tqdm(Rows(), disable=True)),
    "through a layer": (torch.nn.Sequential(Layer()), None),
    "through a backward pass": (lambda: TRAINER.loss.backward(),),
    "through an operator": (lambda: torch.ops._c10d_functional.all_reduce(),),
    "by a computed name": (lambda name: getattr(TRAINER, name)(), "train"),
    "by a formatted name": (lambda name: getattr(TRAINER, "t{}".format(name))(), "rain"),  # noqa: UP032
    "by eval": (lambda text: eval(text), "1"),
    "by what it is sent": (lambda jobs: jobs.get()(), multiprocessing.SimpleQueue()),
    "by a signal's handler": (lambda: os.kill(os.getpid(), signal.SIGUSR1),),
    "or saves a checkpoint": (lambda: torch.save(TRAINER.loss, "file"),),
}


@pytest.mark.parametrize("name", [*HARMLESS, *COMMUNICATING])
def test_a_thread_may_communicate_if_any_code_that_it_can_reach_does(name):
    with beside(*(HARMLESS | COMMUNICATING)[name]) as frame:
        assert may_communicate([frame]) == (name in COMMUNICATING)


def loops_over_what_it_took(stop, items):
    for job in items.get():
        job(stop)


def is_inside_what_it_took(stop, items):
    with items.get():
        stop.wait()


def loops_over_numbers_with_a_file(stop, items):
    with open(os.devnull), contextlib.suppress(OSError):
        for _ in range(items.qsize()):
            stop.wait()


@pytest.mark.parametrize(
    ("target", "item", "expected"),
    [
        (loops_over_what_it_took, lambda: [threading.Event.wait], True),
        (is_inside_what_it_took, contextlib.nullcontext, True),
        (loops_over_numbers_with_a_file, int, False),
    ],
)
def test_a_thread_may_communicate_by_an_object_that_only_its_loop_or_block_holds(
    target, item, expected
):
    thread = threading.Thread(target=target, args=(stop := threading.Event(), queued(item())))
    thread.start()
    found = may_communicate([waiting_frame(thread)])
    stop.set()
    thread.join()
    assert found == expected


def test_threads_that_are_searched_together_may_hand_each_other_objects():
    items = queue.SimpleQueue()
    with beside(lambda: items.put(TRAINER)) as one, beside(lambda: items.get().train()) as other:
        assert [may_communicate(each) for each in ([one], [other], [one, other])] == [0, 0, 1]


def test_a_thread_that_could_wake_the_main_one_counts():
    event, other = threading.Event(), threading.Event()
    with beside(event.set) as frame:
        assert may_communicate([frame], guarded=event._cond._waiters)
        assert not may_communicate([frame], guarded=other._cond._waiters)


def search_progress_bars_and_an_idle_pool():
    console = rich.console.Console(file=io.StringIO(), force_terminal=True)
    with (
        tqdm.tqdm(torch.utils.data.DataLoader(range(4)), file=io.StringIO()) as bar,
        rich.progress.Progress(
            console=console, redirect_stdout=False, redirect_stderr=False
        ) as other,
        ThreadPoolExecutor(1) as pool,
    ):
        worker = pool.submit(threading.current_thread).result()
        frames = waiting_frame(bar.monitor), waiting_frame(other.live._refresh_thread)
        assert not any(may_communicate([f]) for f in (*frames, waiting_frame(worker, "_worker")))
    bar.monitor.exit()
    print("harmless")


def test_the_threads_of_progress_bars_and_an_idle_pool_are_harmless_whatever_they_show():
    """In a process of its own, since tqdm's thread also reaches what other tests have left."""
    out, _ = run_caller(f"from {__name__} import *; search_progress_bars_and_an_idle_pool()")
    assert out == "harmless\n"


class Syncing(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        dist.barrier()


class Healthy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)


def serving_the_trainer(address):
    server = xmlrpc.server.SimpleXMLRPCServer(address)
    server.register_instance(TRAINER)
    return server


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda address: http.server.HTTPServer(address, Healthy), False),
        (lambda address: http.server.HTTPServer(address, Syncing), True),
        (serving_the_trainer, True),
    ],
)
def test_a_servers_thread_may_call_whatever_the_server_was_handed(make, expected):
    with make(("127.0.0.1", 0)) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        found = may_communicate([waiting_frame(thread, "select")])
        server.shutdown()
        thread.join()
    assert found == expected
