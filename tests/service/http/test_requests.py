"""What a service with the default configuration makes of bad, slow and large requests."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.service.harness import TOKEN, events, until

pytestmark = pytest.mark.xdist_group("service")


def restarts_after(plain, name, *args):
    """The reply, and whether the group was restarted."""
    before = plain.ready()["group"]
    reply = plain.call(name, *args)
    return reply, plain.ready()["group"] != before


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("None.x", "AttributeError"),
        ("2.0**9999", "Overflow"),
        ("self.fail(RuntimeError('no such prompt: CUDA error, out of memory'))", "Runtime"),
    ],
)
def test_an_error_that_every_rank_raises_before_communicating_spares_the_group(plain, source, kind):
    reply, restarted = restarts_after(plain, "evaluate", source)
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
def test_any_other_still_restarts_it(plain, source, ranks):
    reply, restarted = restarts_after(plain, "evaluate", source)
    assert (reply.status_code, restarted) == (500, True)
    assert reply.json()["report"]["kind"] == "exception"
    assert ranks in (None, reply.json()["report"]["ranks"])


def test_a_signature_is_shown_as_it_is_written(plain):
    assert plain.call("total").json()["error"].startswith("total(number, times=...): missing")


def test_a_silent_stream_gets_its_headers_and_comments(plain, tmp_path):
    with plain.stream("held", str(gate := tmp_path / "gate")) as reply:
        lines = reply.iter_lines()
        assert (reply.status_code, next(lines)) == (200, ": waiting")
        gate.touch()
        reply.iter_lines = lambda: lines
        assert list(events(reply)) == [("message", {"results": [1, 1]}), ("end", {})]


def test_queued_bodies_are_not_kept_parsed(plain, tmp_path):
    body, process = b'{"args":[[%b[]]]}' % (b"[]," * 340_000), psutil.Process(plain.popen.pid)
    with ThreadPoolExecutor(9) as pool:
        held = pool.submit(plain.results, "held", str(gate := tmp_path / "gate"))
        until(lambda: plain.status()["in_flight"] == 1)
        before = process.memory_info().rss
        replies = [pool.submit(plain.http.post, "/call/size", content=body) for _ in range(8)]
        until(lambda: plain.status()["in_flight"] == 9)
        growth = process.memory_info().rss - before
        gate.touch()
    assert growth < 100 << 20, "parsed, they take twice that"
    assert held.result() and all(r.result().json() == {"results": [340_001] * 2} for r in replies)


def test_uploads_and_answers_that_nobody_reads_count_toward_the_queue(plain):
    def send(body):
        connection = socket.create_connection(("127.0.0.1", plain.http.base_url.port), 60)
        closing.enter_context(connection).sendall(head.encode() + body)
        return connection

    body = b"""{"args": ["'x' * 16_000_000"]}"""
    head = "POST /call/evaluate HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Authorization: Bearer {TOKEN}\r\nContent-Length: {len(body)}\r\n\r\n"
    with contextlib.ExitStack() as closing:
        for _ in range(11):
            send(b"{")
        with send(body) as deaf:
            assert deaf.recv(12) == b"HTTP/1.1 200"
            assert plain.call("total", 1).status_code == 503
        until(lambda: plain.call("total", 1).status_code == 200)
