"""A standby, and a reload on SIGHUP."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.harness import Service, events, until, write_config
from tests.support import ROOT

pytestmark = pytest.mark.xdist_group("service-failover")

CONFIG = "[restart]\nstandby = 1\nmax_restarts = 'unlimited'\n[http]\nretries = 2\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("failover")


@pytest.fixture(scope="module")
def running(folder):
    with Service(write_config(folder, CONFIG)) as service:
        yield service
        closed = service.output.count("worker closed")
        service.popen.send_signal(signal.SIGINT)
        assert service.exit_status() == 130
        assert service.output.count("worker closed") >= closed + 2


@pytest.fixture
def service(running, folder):
    write_config(folder, CONFIG)
    until(lambda: running.metric("coordinator_standbys", state="ready") == 1)
    return running


@contextlib.contextmanager
def no_request_or_probe_fails(service):
    def repeat(check):
        count = 0
        while going or not count:
            assert check()
            count += 1

    checks = [service.is_ready, *[lambda: service.results("total", 1) == [3, 3]] * 3]
    with ThreadPoolExecutor(len(checks)) as pool:
        going = True
        clients = [pool.submit(repeat, check) for check in checks]
        try:
            yield
        finally:
            going = False
    for client in clients:
        client.result()


def reload(service, outcome):
    before = service.metric("coordinator_reloads_total", outcome=outcome)
    service.popen.send_signal(signal.SIGHUP)
    until(lambda: service.metric("coordinator_reloads_total", outcome=outcome) > before)


def test_it_stays_ready_through_a_takeover(service):
    before = service.status()
    (standby,) = before["standbys"]
    assert service.http.get("/inspect").json()["standbys"][0]["group"] == standby["group"]
    with no_request_or_probe_fails(service):
        os.kill(before["ranks"][1]["pid"], signal.SIGKILL)
        until(
            lambda: service.metric("coordinator_takeovers_total") and service.status()["failures"]
        )
    after = service.status()
    assert (after["group"], after["restarts"]) == (standby["group"], before["restarts"] + 1)
    assert after["failures"][0]["standby"] is False


def test_a_standbys_death_is_counted_apart(service):
    before, failures = service.status(), service.metric("coordinator_failures_total", kind="exit")
    counted = service.metric("coordinator_standby_failures_total")
    with no_request_or_probe_fails(service):
        os.kill(before["standbys"][0]["ranks"][0]["pid"], signal.SIGKILL)
        until(lambda: service.metric("coordinator_standby_failures_total") > counted)
    assert service.status()["group"] == before["group"]
    assert service.metric("coordinator_failures_total", kind="exit") == failures


def test_a_reload_brings_new_code_and_lets_a_stream_end(service, folder):
    source = "from shard import Shard\nclass Newer(Shard):\n    def novel(self): return 'new'"
    (folder / "newer.py").write_text(source)
    config = write_config(folder, CONFIG + "max_queued = 9\n")
    config.write_text(config.read_text().replace("shard:Shard", "newer:Newer"))
    with service.stream("count", 200, padding=100_000) as reply:
        with no_request_or_probe_fails(service):
            reload(service, "done")
        assert service.results("novel") == ["new", "new"]
        assert [name for name, _ in events(reply)] == ["message"] * 200 + ["end"]
    assert service.status()["worker"] == "newer:Newer"
    assert "http.max_queued" in service.line_with("need a new start")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("wroker = 1\n", "unknown key 'wroker'"),
        ("worker_args.fail = 'no weights'\n", "no weights"),
        ("worker_args.typo = 1\n", "can't be called with"),
    ],
)
@pytest.mark.long
def test_a_reload_that_fails_changes_nothing(service, folder, text, words):
    before = service.status()["group"]
    write_config(folder, text + CONFIG)
    with no_request_or_probe_fails(service):
        reload(service, "failed")
    until(lambda: any("not reloaded" in line and words in line for line in service.lines))
    assert service.status()["group"] == before


def test_a_reload_that_hangs_gives_way_to_the_next(service, folder):
    write_config(folder, f"worker_args.gate = '{folder}/never'\n{CONFIG}")
    service.popen.send_signal(signal.SIGHUP)
    service.line_with("shard</b> 1 of 2")
    write_config(folder, CONFIG)
    with no_request_or_probe_fails(service):
        reload(service, "done")


@pytest.mark.long
def test_an_installed_worker_is_reloaded_without_a_standby_and_a_call_may_outlast_the_drain(
    tmp_path,
):
    config = tmp_path / "service.toml"
    group = '[group]\nworld_size = 2\ntimeouts.drain = "1s"'
    config.write_text(f'worker = "tests.service.shard:Shard"\n{group}')
    with contextlib.chdir(tmp_path), Service(config, env={"PYTHONPATH": str(ROOT)}) as service:
        before = service.ready()["group"]
        with no_request_or_probe_fails(service):
            reload(service, "done")
        assert service.status()["group"] != before

        with ThreadPoolExecutor(1) as pool:
            call = pool.submit(service.call, "held", str(tmp_path / "never"))
            until(lambda: service.status()["in_flight"])
            service.popen.terminate()
            assert service.exit_status() == 1
        assert call.result().status_code == 500
        assert "(timeouts.drain): held (1)" in call.result().json()["error"]
