"""The service's process, from its start to its exit status."""

import contextlib
import json
import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.service.harness import Service, coordinator, events, is_running, until, write_config

pytestmark = pytest.mark.xdist_group("service")


@pytest.fixture
def manager(tmp_path):
    """The socket that systemd would listen on."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("")
        listener.setblocking(False)
        yield listener


def heard(manager):
    lines = []
    with contextlib.suppress(BlockingIOError):
        while True:
            lines += manager.recv(4096).decode().split("\n")
    return lines


@pytest.mark.parametrize(("number", "kind"), [("SIGKILL", "exit"), ("SIGSTOP", "timeout")])
def test_a_rank_that_dies_or_freezes_while_idle_is_replaced(strict, number, kind):
    before = strict.ready()
    failures = strict.metric("coordinator_failures_total", kind=kind)
    rank = psutil.Process(before["ranks"][1]["pid"])
    rank.send_signal(signal.Signals[number])
    after = strict.ready(before["restarts"] + 1)
    assert (after["last_error"]["kind"], after["last_error"]["ranks"]) == (kind, [1])
    assert after["error"] is None
    assert not is_running(rank)
    assert strict.call("total", 1).json() == {"result": 3}
    assert strict.metric("coordinator_failures_total", kind=kind) == failures + 1
    assert strict.metric("coordinator_restarts_total") == after["restarts"]


def test_a_call_that_breaks_the_group_gets_the_report(strict):
    restarts = strict.ready()["restarts"]
    reply = strict.call("crash", "out of cheese")
    assert reply.status_code == 500
    assert reply.json()["report"]["ranks"] == [1]
    assert re.findall(r"at \S+/(\w+\.py)", reply.json()["report"]["text"]) == ["shard.py"]
    assert all(word in reply.json()["error"] for word in ("'crash'", "out of cheese"))
    strict.ready(restarts + 1)
    assert strict.call("total", 1).json() == {"result": 3}


@pytest.mark.parametrize(
    "offered",
    [
        b"",
        b"Bearer",
        b"Bearer s3cret",
        b"Bearer s3cret-token2",
        b"Basic s3cret-token",
        b"Bearer \xe9",
    ],
)
def test_a_wrong_token_opens_only_the_probes_and_the_metrics(strict, offered):
    def status(verb, path):
        return strict.http.request(verb, path, headers={"Authorization": offered}).status_code

    assert [status("GET", path) for path in ("/livez", "/readyz", "/metrics")] == [200] * 3
    assert [status("GET", path) for path in ("/", "/status", "/livez/x")] == [401] * 3
    assert [status("POST", path) for path in ("/call/total", "/stream/total")] == [401] * 2


def test_with_a_token_any_host_name_will_do(strict):
    assert strict.http.get("/status", headers={"Host": "models.test"}).status_code == 200


def test_methods_that_are_not_listed_have_no_route(strict):
    reply = strict.call("echo", 1)
    assert reply.status_code == 404
    assert reply.json()["methods"] == ["total", "crash", "evaluate", "answer", "open_streams"]


def test_it_is_not_ready_during_a_back_off_and_exits_1_when_restarts_run_out(tmp_path):
    text = '[worker_args]\nfail = "no\\u001b[2Jweights"\n[restart]\nmax_restarts = 2\nbackoff = 1'
    with Service(write_config(tmp_path, text), json_logs=False) as service:
        until(lambda: service.metric("coordinator_failures_total", kind="exception") >= 2)
        assert not service.is_ready()
        family = service.family()
        assert service.exit_status() == 1
    assert "restarts=2" in service.line_with("giving up")
    assert "no\\x1b[2Jweights" in service.output
    assert "\x1b" not in service.output
    assert not any(map(is_running, family))


def test_a_slow_start_shows_its_progress_and_sigterm_to_every_process_loses_no_call_or_stream(
    tmp_path, manager
):
    loaded, gate = tmp_path / "loaded", tmp_path / "gate"
    config = write_config(tmp_path, f'worker_args.gate = "{loaded}"')
    env = {"NOTIFY_SOCKET": "@" + manager.getsockname()[1:].decode()}
    told = []
    with Service(config, env=env) as service, ThreadPoolExecutor(6) as pool:
        assert service.http.get("/livez").status_code == 200
        progress = until(lambda: service.status()["ranks"][1]["progress"])
        assert progress == "loading <b>shard</b> 1 of 2"
        assert (service.status()["phase"], service.is_ready()) == ("worker", False)
        assert service.metric("coordinator_state", state="starting") == 1
        reply = service.call("total", 1)
        assert (reply.status_code, "phase worker" in reply.text) == (503, True)
        assert "READY=1" not in heard(manager)
        loaded.touch()

        until(lambda: told.extend(heard(manager)) or "READY=1" in told)
        assert service.is_ready()
        with service.stream("count", 3, gate=str(gate)) as stream:
            calls = [pool.submit(service.results, "held", str(gate), n) for n in range(6)]
            until(lambda: service.status()["in_flight"] == 7)
            family = service.family()
            for pid in [service.popen.pid, *(process.pid for process in family)] * 2:
                os.kill(pid, signal.SIGTERM)
            until(lambda: not service.is_ready())
            state, refused = service.status()["state"], service.call("total", 1)
            gate.touch()
            assert [name for name, _ in events(stream)] == ["message"] * 3 + ["end"]
        assert (state, refused.status_code) == ("draining", 503)
        assert [call.result() for call in calls] == [[2 * n + 1] * 2 for n in range(6)]
        assert service.exit_status() == 0
    assert "STOPPING=1" in heard(manager)
    assert not any(map(is_running, family))
    records = [json.loads(line) for line in service.lines]
    assert {r["rank"] for r in records if r["event"] == "worker closed"} == {0, 1}


def test_sigterm_during_the_start_exits_0_and_the_watchdog_is_fed_until_then(tmp_path, manager):
    env = {"NOTIFY_SOCKET": "@" + manager.getsockname()[1:].decode(), "WATCHDOG_USEC": "90000"}
    config = write_config(tmp_path, f'worker_args.gate = "{tmp_path}/never"')
    told = []
    with Service(config, env=env) as service:
        until(lambda: told.extend(heard(manager)) or told.count("WATCHDOG=1") > 1)
        family = until(service.family)
        service.popen.terminate()
        assert service.exit_status() == 0
    assert "READY=1" not in told + heard(manager)
    assert not any(map(is_running, family))


def test_a_mistake_that_only_a_rank_can_find_exits_2_without_restarting(tmp_path):
    text = 'worker_args.modle = "gpt2"\nrestart.max_restarts = "unlimited"'
    done = coordinator("serve", write_config(tmp_path, text), "--port", 0)
    assert done.returncode == 2
    assert "unexpected keyword argument 'modle'" in done.stderr


def test_a_port_in_use_exits_2_and_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = coordinator("serve", write_config(tmp_path), "--port", port)
    assert done.returncode == 2
    assert done.stderr == (
        f"coordinator: can't listen on http://127.0.0.1:{port}: Address already in use; "
        "change http.port\n"
    )


def test_a_missing_worker_module_exits_2_with_the_nearest_one(tmp_path):
    config = write_config(tmp_path)
    config.write_text('worker = "shards:Shard"')
    done = coordinator("serve", config)
    assert done.returncode == 2
    assert "there is no module 'shards' (did you mean 'shard'?)" in done.stderr


def test_check_validates_without_importing_torch_ray_or_the_worker(tmp_path):
    config = write_config(tmp_path, 'launcher.kind = "ray"')
    done = coordinator(
        "serve", config, "--check", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert (done.returncode, "world_size 2" in done.stdout) == (0, True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "ray", "shard", "uvicorn"}
