"""What of the executor can be tried without vLLM."""

import contextlib
import ctypes
import json
import logging
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

import coordinator
from coordinator import Event, GroupError, GroupSpec, Local, Phase, SpecError, Timeouts
from coordinator.launchers.agents import BorrowedAgent
from coordinator.launchers.local import agents_of
from coordinator.vllm.calls.futures import RpcFuture
from coordinator.vllm.handover import SharedRecord, frontend_pid
from coordinator.vllm.options import ExecutorOptions, in_vllms_terms
from coordinator.vllm.reporting import Reporter
from coordinator.vllm.worker.activity import ActivityWatch
from tests.support import PATIENCE, ROOT, existing, family, hang, pids_of, run_caller, world_sum

VLLMS = {"phase": 600, "call": 300, "drain": 5}


def test_the_limits_are_vllms_unless_they_are_given():
    assert ExecutorOptions.read({"other": 1}).limits(**VLLMS) == Timeouts(
        **VLLMS, phases={"worker": 600}
    )
    given = {"timeouts": {"phase": 9, "stall": 60, "phases": {"load_model": 99}}}
    limits = ExecutorOptions.read({"coordinator": given}).limits(**VLLMS)
    assert (limits.call, limits.stall) == (300, 60)
    assert [limits.for_phase(name) for name in ("worker", "load_model")] == [9, 99]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("fast", "must be a mapping"),
        ({"timeout": {}}, "did you mean 'timeouts'"),
        ({"timeouts": 5}, r"\['timeouts'\] must be a mapping"),
        ({"timeouts": {"cal": 5}}, "did you mean 'call'"),
        ({"timeouts": {"call": "5"}}, "timeouts.call must be a number"),
        ({"timeouts": {"phases": 5}}, "timeouts.phases must map"),
        ({"preload": "torchvision"}, "preload must be a list"),
        ({"max_restarts": -1}, "max_restarts"),
        ({"max_restarts": "3"}, "max_restarts"),
        ({"standby": 2}, "standby"),
        ({"standby": 1, "max_restarts": 0}, "max_restarts must not be 0"),
        ({"harmless_calls": "facts"}, "harmless_calls must be a list"),
        ({"unhealthy_after": 0}, "unhealthy_after"),
    ],
)
def test_a_bad_setting_is_named(given, words):
    with pytest.raises(SpecError, match=words):
        ExecutorOptions.read({"coordinator": given}).limits(**VLLMS)


@pytest.mark.parametrize(
    ("hint", "setting"),
    [
        ("Raise Timeouts.stall.", '{"timeouts": {"stall": SECONDS}}'),
        (
            "Raise Timeouts.phases['load_model'].",
            '{"timeouts": {"phases": {"load_model": SECONDS}}}',
        ),
        ("Raise GroupSpec.interface or call ctx.progress().", '{"interface": "NAME"}'),
    ],
)
def test_a_hint_spells_its_setting_as_vllms_flag_takes_it(hint, setting):
    assert in_vllms_terms(hint) == f"""Raise --additional-config '{{"coordinator": {setting}}}'."""


def test_a_record_has_each_engines_latest_whole_value():
    with contextlib.ExitStack() as closing:
        record = SharedRecord.create("status", "one", closing)
        assert record.slots() == {}
        record.put(1, {"waited": [0.5] * 100})
        record.put(1, "short")
        record.put(0, "first")
        assert record.slots() == {0: "first", 1: "short"}
        with record._path.open("r+b") as file:
            file.write(b"half written")
        assert record.slots() == {0: "first", 1: "short"}


def test_a_future_lets_the_engine_take_requests_and_combines_its_result_once():
    call, seen = Future(), []
    future = RpcFuture(call, "step", list, combine=lambda all: seen.append(all) or all[0])
    future.wait_briefly(["a request"], time.monotonic() + 1e6)
    future.wait_briefly([], time.monotonic() + 0.01)
    assert not future.poll()
    assert not future.cancel()
    threading.Timer(0.01, call.set_result, [[1, 2]]).start()
    future.wait_briefly([], time.monotonic() + 1e6)
    assert future.poll()
    assert (future.result(), future.result(), seen) == (1, 1, [[1, 2]])


def test_a_future_times_out_by_its_calls_limit_and_passes_errors_on():
    call = Future()
    future = RpcFuture(call, "sleep", list, timeout=0.01)
    with pytest.raises(TimeoutError, match="RPC call to sleep timed out"):
        future.result()
    call.set_exception(GroupError("rank 1 died"))
    with pytest.raises(GroupError):
        future.result()


def test_a_long_phase_is_logged_as_its_time_doubles_or_the_awaited_ranks_change(caplog):
    reporter = Reporter("engine")
    with caplog.at_level(logging.INFO, "vllm.coordinator"):
        reporter(Event("phase_started", 0, "load_model"))
        for now in range(2, 200, 5):
            who = "ranks 0-1" if now < 50 else "rank 1"
            reporter(Event("waiting", now, "load_model", message=f"waiting for {who}: line {now}"))
    assert [record.args[0] for record in caplog.records] == [2, 7, 17, 37, 52, 107, 167]


def test_a_failure_is_logged_whole_and_reaches_a_callback_that_comes_late(local, caplog):
    def fail(ctx):
        raise ValueError("no \x1b[2Jweights")

    reporter, called = Reporter("engine"), []
    with pytest.raises(GroupError) as caught:
        coordinator.start_blocking(GroupSpec(1), worker=fail, launcher=local, on_event=reporter)
    reporter.on_failure(lambda: called.append(True))
    (text,) = (r.getMessage() for r in caplog.records if r.name == "vllm.coordinator")
    assert called == [True]
    assert text.startswith(str(caught.value))
    assert "Traceback (most recent call last)" in text
    assert "\x1b" not in text


class SlowToClose:
    def __init__(self, ctx):
        self._rank = ctx.rank

    def close(self):
        if self._rank:
            hang()


def test_a_close_that_outlasts_its_limit_ends_with_a_warning(local, caplog):
    reporter, called = Reporter("engine"), []
    reporter.on_failure(lambda: called.append(True))
    spec = GroupSpec(2, process_group="none", timeouts=Timeouts(drain=0.3))
    group = coordinator.start_blocking(spec, worker=SlowToClose, launcher=local, on_event=reporter)
    with pytest.raises(GroupError):  # The executor drops this.
        group.close()
    (record,) = (each for each in caplog.records if each.name == "vllm.coordinator")
    assert (record.levelname, called) == ("WARNING", [])
    assert "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS" in record.getMessage()


@pytest.mark.parametrize(
    ("inherited", "before", "asked"),
    [
        pytest.param({}, "", False, id="set by vLLM's platform"),
        pytest.param({}, "command(); choose()", False, id="set by vLLM's command"),
        pytest.param({}, "choose()", True, id="set by the script"),
        pytest.param({"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}, "command()", True, id="inherited"),
    ],
)
def test_an_engine_knows_whether_it_was_the_user_who_asked_for_spawning(inherited, before, asked):
    read = "from coordinator.vllm.start_method import *; print(is_spawn_asked())"
    frontend = f"""if True:
        import os, sys
        choose = lambda: os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="spawn")
        command = lambda: sys.modules.update({{"vllm.entrypoints.cli.main": sys}})
        {before}
        {read}
        choose()
        hand_down()
        os.execv(sys.executable, [sys.executable, "-c", {read!r}])
    """
    command = [sys.executable, "-u", "-c", frontend]
    out = subprocess.check_output(command, env=os.environ | inherited, cwd=ROOT, text=True)
    assert out.split() == [str(asked)] * 2


def computing(done):
    while not done.is_set():
        pass


def compiling(done):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as compiler:
        done.wait()
        compiler.kill()


def reading(done):
    with open("/dev/zero", "rb", buffering=0) as weights:
        while not done.wait(0.05):
            weights.read(1 << 20)


def waiting_for_a_download(done):
    import tempfile

    from filelock import FileLock, Timeout

    with tempfile.NamedTemporaryFile() as file, FileLock(file.name):
        while not done.is_set():
            with pytest.raises(Timeout):
                FileLock(file.name).acquire(timeout=0.5)


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (computing, "computes"),
        (compiling, "waits for a process that computes"),
        (reading, "has moved"),
        (waiting_for_a_download, "waits for a lock file"),
    ],
)
def test_each_kind_of_work_in_a_load_is_reported_as_progress(local, work, words):
    def work_until_it_is_seen(ctx):
        def progress(message):
            if message.startswith(words):
                seen.set()

        seen = threading.Event()
        ActivityWatch(SimpleNamespace(progress=progress, _probe=ctx._probe), 0.8)
        work(seen)
        return seen.is_set()

    with coordinator.start_blocking(GroupSpec(1), launcher=local) as group:
        assert group.options(timeout=PATIENCE).call(work_until_it_is_seen) == [True]


def spinning_in_native_code(ctx):
    lock = ctypes.c_int()
    libc = ctypes.CDLL(None)
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    for _ in ("takes it", "spins for ever"):
        libc.pthread_spin_lock(ctypes.byref(lock))


def spinning_in_a_collective(ctx):
    with ctx.collective("spin"):
        while True:
            pass


def load(local, work, limit):
    phases = [Phase("watch", lambda ctx: ActivityWatch(ctx, limit)), Phase("load", work)]
    spec = GroupSpec(1, timeouts=Timeouts(phases={"load": limit}))
    return coordinator.start_blocking(spec, phases=phases, launcher=local)


def reading_beside_a_busy_thread(ctx):
    threading.Timer(3, (done := threading.Event()).set).start()
    threading.Thread(target=computing, args=[done]).start()
    with ctx.collective("read"):  # So that the rank's own computing does not count.
        reading(done)


def test_a_load_that_is_at_work_outlasts_its_limit_even_among_many_processes(local):
    """Reading /proc for each of them would take longer than the limit, beside a busy thread."""
    with contextlib.ExitStack() as closing:
        for _ in range(200):
            closing.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        with load(local, reading_beside_a_busy_thread, 2) as group:
            assert group.status().timings["load"] > 2


@pytest.mark.parametrize(
    "work", [lambda ctx: hang(), spinning_in_a_collective, spinning_in_native_code]
)
def test_a_load_that_only_polls_or_waits_does_not(local, work):
    with pytest.raises(GroupError, match="timeout in phase 'load'"):
        load(local, work, 0.5)


def engine_core():
    endpoint, secret = map(bytes.fromhex, SharedRecord.find("agent", "one").read())
    assert SharedRecord.find("agent", "another") is None
    launcher = Local()
    agents_of(launcher).idle.append(BorrowedAgent(endpoint, secret, {"FROM_LENDER": "yes"}))
    with coordinator.start_blocking(GroupSpec(2), launcher=launcher, owner=frontend_pid()) as group:
        assert group.call(lambda ctx: os.environ["FROM_LENDER"]) == ["yes", "yes"]
        found = group.call(world_sum), family(pids_of(group)[0])
    SharedRecord.find("report", "one").write(found)


def frontend():
    assert frontend_pid() is None
    with contextlib.ExitStack() as closing:
        agent = agents_of(Local()).start_for(GroupSpec(2))
        closing.callback(agent.stop)
        SharedRecord.create("agent", "one", closing).write(
            [agent.endpoint.hex(), agent.secret.hex()]
        )
        report = SharedRecord.create("report", "one", closing)
        assert report.read() is None
        engine = multiprocessing.get_context("spawn").Process(target=engine_core, name="EngineCore")
        engine.start()
        engine.join(PATIENCE)
        sums, processes = report.read()
        assert (sums, processes["coord-keeper"]) == ([2, 2], agent.pid)
    assert existing(processes.values()) == []


def test_an_engine_process_uses_the_agent_that_its_parent_started_and_reports_back():
    out, _ = run_caller("from tests.vllm.test_parts import frontend; frontend(); print('checked')")
    assert out == "checked\n"


def load_executor(tmp_path, vllm):
    (tmp_path / "vllm.py").write_text(vllm)
    out, _ = run_caller(f"""
        import sys
        sys.path.insert(0, {json.dumps(str(tmp_path))})
        import coordinator.vllm, coordinator.vllm.plugin
        assert "vllm" not in sys.modules
        try:
            from coordinator.vllm import Executor
        except coordinator.CoordinatorError as error:
            assert isinstance(error, ImportError)
            print(error)
    """)
    return out


def test_a_missing_vllm_gets_a_clear_error(tmp_path):
    out = load_executor(tmp_path, "raise ModuleNotFoundError(name='vllm')")
    assert "needs vLLM 0.35 or 0.36, and none is installed" in out


def test_an_incompatible_vllm_gets_an_error_with_both_versions(tmp_path):
    out = load_executor(tmp_path, "__version__ = '0.6.3'")
    assert "does not work with vLLM 0.6.3: No module named 'vllm." in out
    assert "Install vLLM 0.35" in out


PLUGIN_PROGRAM = """
import os, sys, types

class EngineArgs:
    def __init__(self, backend):
        self.distributed_executor_backend = backend

    def _check_feature_supported(self):
        return self.distributed_executor_backend

class Untouchable(type(os.environ)):
    def __getitem__(self, name, *value):
        raise AssertionError(f"the plugin has used the variable {name}")

    __setitem__ = __delitem__ = __getitem__

import functools, importlib, typing  # vLLM has these already.
before, os.environ.__class__ = set(sys.modules), Untouchable
from coordinator.vllm import plugin
plugin.register()  # As in a worker, which has not imported the engine's arguments.
sys.modules["vllm.engine.arg_utils"] = types.SimpleNamespace(EngineArgs=EngineArgs)
plugin.register()
for backend in (None, "mp", "ray", "other.Executor", dict):
    assert EngineArgs(backend)._check_feature_supported() is backend
print(*sorted(set(sys.modules) - before - {"vllm.engine.arg_utils"}))

sys.modules["coordinator.vllm"].Executor = ours = type("Executor", (), {})
arguments = EngineArgs(plugin.PATH)
assert arguments._check_feature_supported() is ours
assert arguments.distributed_executor_backend == plugin.PATH
"""


def test_for_other_executors_the_plugin_changes_no_answer_uses_no_variable_and_imports_nothing():
    out = subprocess.check_output([sys.executable, "-c", PLUGIN_PROGRAM], cwd=ROOT, text=True)
    assert out.split() == [
        *("coordinator", "coordinator.model", "coordinator.model.version"),
        *("coordinator.vllm", "coordinator.vllm.plugin"),
    ]
