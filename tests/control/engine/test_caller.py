"""It works whatever the calling process is like."""

import ctypes
import logging
import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import structlog

import coordinator
from coordinator import GroupSpec, Timeouts
from tests.support import PATIENCE, Events, caller, family, pids_of, rank_of, run_caller, world_sum


def test_an_awkward_caller_without_a_main_guard_works_and_is_left_as_it_was():
    out, err = run_caller("""
        import logging, os, signal, sys
        os.close(0)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1, signal.SIGCHLD})
        handlers = lambda: [signal.getsignal(number) for number in signal.valid_signals()]
        before = handlers()

        class Worker:
            def __init__(self, ctx):
                pass

            def look(self):
                blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
                return Worker, signal.getsignal(signal.SIGTERM), blocked

        with coordinator.start_blocking(coordinator.GroupSpec(2), worker=Worker) as group:
            assert group.call("look") == [(Worker, signal.SIG_DFL, set())] * 2
            assert handlers() == before
        assert not {"torch", "ray"} & set(sys.modules) and not logging.root.handlers
        print("fine")
    """)
    assert (out, err) == ("fine\n", "")


async def test_the_blocking_front_works_inside_a_running_loop(local):
    with coordinator.start_blocking(GroupSpec(2), launcher=local) as group:
        assert group.call(rank_of) == [0, 1]


def test_ranks_inherit_todays_path_directory_and_environment(local, tmp_path, monkeypatch):
    monkeypatch.setenv("GONE_SOON", "1")
    coordinator.start_blocking(GroupSpec(2), launcher=local).close()
    (tmp_path / "only_here.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NEW_SINCE", "yes")
    monkeypatch.delenv("GONE_SOON")

    def look(ctx):
        env = [os.environ.get(name) for name in ("NEW_SINCE", "GONE_SOON")]
        return __import__("only_here").VALUE, os.getcwd(), env

    with coordinator.start_blocking(GroupSpec(2), launcher=local) as group:
        assert group.call(look) == [(7, str(tmp_path), ["yes", None])] * 2


def test_holding_the_gil_past_every_deadline_harms_nothing(local):
    spec = GroupSpec(2, timeouts=Timeouts(call=1.5, heartbeat=1.5))
    with coordinator.start_blocking(spec, launcher=local) as group:
        futures = [group.submit(world_sum), group.submit(lambda ctx: time.sleep(0.2))]
        ctypes.PyDLL(None).sleep(3)
        assert [future.result(PATIENCE) for future in futures] == [[2, 2], [None, None]]


def test_a_caller_stopped_past_every_deadline_keeps_its_group():
    source = """
        import os, signal, time
        timeouts = coordinator.Timeouts(call=1.5, heartbeat=1.5)
        with coordinator.start_blocking(coordinator.GroupSpec(2, timeouts=timeouts)) as group:
            future = group.submit(world_sum)
            os.kill(os.getpid(), signal.SIGSTOP)
            print(future.result(), group.call(world_sum))
    """
    with caller(source) as process:
        os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        time.sleep(3)  # The length of the stop is what is being tested.
        process.send_signal(signal.SIGCONT)
        assert process.communicate(timeout=PATIENCE) == ("[2, 2] [2, 2]\n", "")


def test_groups_started_at_once_outlive_their_threads_and_listen_apart_on_loopback():
    with ThreadPoolExecutor(2) as pool:
        groups = list(pool.map(coordinator.start_blocking, [GroupSpec(2)] * 2))
    with groups[0], groups[1]:
        sums = [group.submit(world_sum, value) for value, group in enumerate(groups, 1)]
        assert [each.result(PATIENCE) for each in sums] == [[2, 2], [4, 4]]
        listening = {
            connection.laddr.ip
            for pid in family(pids_of(groups[0])[0]).values()
            for connection in psutil.Process(pid).net_connections("inet")
            if connection.status == "LISTEN"
        }
        assert listening == {"127.0.0.1"}


def test_too_few_descriptors_is_an_error_that_names_the_limit():
    out, _ = run_caller("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        try:
            coordinator.start_blocking(coordinator.GroupSpec(16))
        except coordinator.GroupError as error:
            print(error, error.to_dict()["exception"]["traceback"])
    """)
    assert "RLIMIT_NOFILE, ulimit -n) is 48" in out
    assert "the agent failed" in out and re.search(r'spawner\.py", line \d+, in make', out)


def test_a_caller_with_no_descriptor_to_spare_gets_the_error_and_its_event():
    out, _ = run_caller("""
        import resource
        start, spec, events = coordinator.start_blocking, coordinator.GroupSpec(1), Events()
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        try:
            start(spec, on_event=events)
        except coordinator.GroupError as error:
            print(events.wait_for("failed")[0].error is error, error)
    """)
    assert out.startswith("True") and "RLIMIT_NOFILE, ulimit -n) is 3" in out


def test_a_thread_that_cannot_start_is_an_error_that_names_the_limit(local):
    def exhaust(ctx):
        import resource

        resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
        if os.getuid() == 0:  # The limit does not bind root.
            os.setuid(65534)
        threading.Thread(target=print).start()

    with (
        coordinator.start_blocking(GroupSpec(1), launcher=local) as group,
        pytest.raises(coordinator.GroupError, match=r"RLIMIT_NPROC, ulimit -u\) is 1\b"),
    ):
        group.call(exhaust)


def test_output_carries_its_rank_and_stays_text(local, capsys):
    def speak(ctx):
        print(f"hello \x1b[2J{ctx.rank}")
        os.write(2, b"no newline \xff")

    with coordinator.start_blocking(GroupSpec(2), launcher=local) as group:
        group.call(speak)
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == [f"[rank {r}] hello \\x1b[2J{r}" for r in (0, 1)]
    assert sorted(err.splitlines()) == [f"[rank {r}] no newline \\xff" for r in (0, 1)]


def test_a_listener_that_is_far_behind_misses_progress_and_nothing_else(local, monkeypatch):
    monkeypatch.setattr("coordinator.control.engine.events._MOST_QUEUED", 50)
    go, events = threading.Event(), Events()

    def listen(event):
        if event.kind == "progress":
            go.wait(PATIENCE)
        events(event)

    with coordinator.start_blocking(GroupSpec(1), launcher=local, on_event=listen) as group:
        group.call(lambda ctx: [ctx.progress("tick") for _ in range(500)])
        go.set()
    assert events.wait_for("closed") and 50 <= len(events.of("progress")) < 60


def test_a_stuck_or_raising_on_event_does_not_stop_the_group(local, caplog):
    go, events = threading.Event(), Events()

    def listen(event):
        go.wait(PATIENCE)
        events(event)
        raise RuntimeError("a bug in the listener")

    with coordinator.start_blocking(GroupSpec(1), launcher=local, on_event=listen) as group:
        assert group.call(rank_of) == [0] and not events
        go.set()
    events.wait_for("closed")
    assert "a bug in the listener" in caplog.text


def test_log_records_carry_group_phase_and_rank(local, caplog):
    def run():
        with coordinator.start_blocking(GroupSpec(1), launcher=local) as group:
            group.call(lambda ctx: ctx.progress("two\nlines"))
        return group.status().group

    with caplog.at_level(logging.INFO, "coordinator"):
        name = run()
    (record,) = [record for record in caplog.records if record.kind == "progress"]
    assert (record.group, record.phase, record.rank) == (name, "call", 0)
    assert record.getMessage() == "progress: two\\nlines"
    try:
        with structlog.testing.capture_logs() as logs:
            name = run()
    finally:
        structlog.reset_defaults()
    (entry,) = [entry for entry in logs if entry["kind"] == "progress"]
    assert (entry["group"], entry["phase"], entry["rank"]) == (name, "call", 0)


def test_a_healthy_group_prints_nothing_on_a_host_without_dns(ray_network):
    if ray_network.why_not:
        pytest.skip(ray_network.why_not)
    assert run_caller("coordinator.start_blocking(coordinator.GroupSpec(2)).close()") == ("", "")
