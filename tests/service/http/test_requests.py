"""What a service with the default configuration makes of bad, slow and large requests."""

import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.service.harness import Service, events, until, write_config


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    text = '[restart]\nmax_restarts = "unlimited"\nbackoff = 0\n[http]\nmax_queued = 24'
    with Service(write_config(tmp_path_factory.mktemp("requests"), text)) as service:
        yield service


def restarts_after(service, name, *args):
    """The reply, and whether the group was restarted."""
    before = service.ready()["group"]
    reply = service.call(name, *args)
    return reply, service.ready()["group"] != before


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("None.x", "AttributeError"),
        ("2.0**9999", "Overflow"),
        ("self.fail(RuntimeError('no such prompt: CUDA error, out of memory'))", "Runtime"),
    ],
)
def test_an_error_that_every_rank_raises_before_communicating_spares_the_group(
    service, source, kind
):
    reply, restarted = restarts_after(service, "evaluate", source)
    assert (reply.status_code, restarted) == (422, False)
    assert kind in reply.json()["errors"]["1"]


@pytest.mark.parametrize(
    ("source", "ranks"),
    [
        ("self.total(0) / 0", None),
        ("1 / (1 - self.ctx.rank)", [1]),
        ("time.sleep(600) if self.ctx.rank else 1 / 0", [0]),
        ("{}[0] if self.ctx.rank else 1 / 0", None),
        ("torch.empty(1 << 50)", None),
        ("bytearray(1 << 50)", None),
        ("self.fail(RuntimeError('CUDA error: an illegal memory access'))", None),
        ("self.fail(torch.AcceleratorError('device-side assert triggered'))", None),
    ],
)
def test_any_other_still_restarts_it(service, source, ranks):
    reply, restarted = restarts_after(service, "evaluate", source)
    assert (reply.status_code, restarted) == (500, True)
    assert reply.json()["report"]["kind"] == "exception"
    assert ranks in (None, reply.json()["report"]["ranks"])


def test_an_explicit_list_keeps_its_meaning(tmp_path):
    with Service(
        write_config(tmp_path, '[http]\nrecover = ["ValueError", "TypeError"]')
    ) as service:
        service.ready()
        assert service.call("evaluate", "None.x").status_code == 500
        assert service.exit_status() == 1


def test_a_signature_is_shown_as_it_is_written(service):
    service.ready()
    assert service.call("total").json()["error"].startswith("total(number, times=...): missing")


def test_a_silent_stream_gets_its_headers_and_comments(service, tmp_path):
    service.ready()
    with service.stream("held", str(gate := tmp_path / "gate")) as reply:
        lines = reply.iter_lines()
        assert (reply.status_code, next(lines)) == (200, ": waiting")
        gate.touch()
        reply.iter_lines = lambda: lines
        assert list(events(reply)) == [("message", {"results": [1, 1]}), ("end", {})]


def test_queued_bodies_are_not_kept_parsed(service, tmp_path):
    service.ready()
    body, process = b'{"args":[[%b[]]]}' % (b"[]," * 340_000), psutil.Process(service.popen.pid)
    with ThreadPoolExecutor(21) as pool:
        held = pool.submit(service.results, "held", str(gate := tmp_path / "gate"))
        until(lambda: service.status()["in_flight"] == 1)
        before = process.memory_info().rss
        replies = [pool.submit(service.http.post, "/call/size", content=body) for _ in range(20)]
        until(lambda: service.status()["in_flight"] == 21)
        growth = process.memory_info().rss - before
        gate.touch()
    assert growth < 250 << 20, "parsed, they take twice that"
    assert held.result() and all(r.result().json() == {"results": [340_001] * 2} for r in replies)


def test_answers_that_nobody_reads_count_toward_the_queue(tmp_path):
    body = b"""{"args": ["'x' * 16_000_000"]}"""
    head = b"POST /call/evaluate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    with Service(write_config(tmp_path, "[http]\nmax_queued = 1")) as service:
        service.ready()
        with socket.create_connection(("127.0.0.1", service.http.base_url.port), 60) as deaf:
            deaf.sendall(head % len(body) + body)
            assert deaf.recv(12) == b"HTTP/1.1 200"
            assert service.call("total", 1).status_code == 503
        until(lambda: service.call("total", 1).status_code == 200)
