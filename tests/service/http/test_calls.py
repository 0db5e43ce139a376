"""Requests to one service. Its group must outlive all but one, for which it has a restart."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.service.harness import Service, events, until, write_config

pytestmark = pytest.mark.xdist_group("service-calls")

CONFIG = """
[restart]
max_restarts = 1
[http]
max_body = "64KiB"
max_queued = 8
client_timeout = "1s"
recover = ["ValueError", "TypeError", "shard:BadPrompt"]
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Service(write_config(tmp_path_factory.mktemp("calls"), CONFIG)) as service:
        service.ready()
        yield service


@pytest.fixture
def service(shared):
    group = shared.status()["group"]
    yield shared
    assert shared.status()["group"] == group
    assert shared.results("total", 1) == [3, 3]
    until(lambda: shared.status()["in_flight"] == 0)


def connect(service, request):
    connection = socket.create_connection(("127.0.0.1", service.http.base_url.port), 30)
    connection.sendall(request)
    return connection


def test_a_call_runs_on_every_rank(service):
    assert service.call("total", 10, times=2).json() == {"results": [42, 42]}
    assert service.results("later", {"a": [None, True, "ü"]}) == [{"a": [None, True, "ü"]}] * 2


@pytest.mark.parametrize("body", [b"", b"{}", b"\xef\xbb\xbf{}\r\n"])
def test_a_call_without_arguments_needs_no_body_or_content_type(service, body):
    assert service.http.post("/call/answer", content=body).status_code == 200


def test_tensors_dataclasses_and_infinities_arrive_as_strict_json(service):
    assert service.results("answer") == [{"text": "é", "scores": [0.5, "-Infinity"]}] * 2


def test_a_result_that_json_cannot_hold_is_named(service):
    reply = service.call("opaque")
    assert reply.status_code == 500
    assert "JSON has no form for object" in reply.json()["error"]


def test_concurrent_clients_get_their_own_answers(service):
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda n: service.results("total", n), range(200)))
    assert answers == [[2 * n + 1] * 2 for n in range(200)]


@pytest.mark.parametrize(
    "name", ["close", "_hidden", "__init__", "secret", "model", "ctx", "model.forward", "%0A"]
)
def test_only_public_methods_have_routes(service, name):
    assert service.call(name).status_code == 404
    assert service.http.post(f"/stream/{name}").status_code == 404


def test_a_misspelt_method_gets_the_nearest_one_and_no_metric_of_its_own(service):
    assert "did you mean 'total'" in service.call("totl").json()["error"]
    assert "totl" not in service.http.get("/metrics").text


@pytest.mark.parametrize(
    ("args", "kwargs", "text"),
    [
        ([], {}, "missing a required argument: 'number'"),
        ([1, 2, 3], {}, "too many positional"),
        ([1], {"time": 2}, "unexpected keyword argument 'time'"),
        (["one"], {}, "TypeError: can only concatenate"),
    ],
)
def test_wrong_arguments_are_the_clients_fault(service, args, kwargs, text):
    reply = service.call("total", *args, **kwargs)
    assert reply.status_code == 422
    assert text in reply.json()["error"]


@pytest.mark.parametrize(
    ("kind", "name"), [("value", "ValueError"), ("prompt", "BadPrompt"), ("length", "BadLength")]
)
def test_a_rejection_arrives_without_loading_torch_into_the_service(service, kind, name):
    reply = service.call("reject", kind)
    assert reply.status_code == 422
    assert reply.json()["errors"] == {"0": f"{name}: too long", "1": f"{name}: too long"}
    mapped = psutil.Process(service.popen.pid).memory_maps()
    assert not [area.path for area in mapped if "libtorch" in area.path]


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        b"[1]",
        b"null",
        b'{"args": 1}',
        b'{"kwargs": []}',
        b'{"value": 1}',
        b'{"args": [NaN]}',
        b'{"args": ["\\ud800"]}',
        b'{"args": ["\xff"]}',
        pytest.param(b'{"args": [' + b"9" * 5000 + b"]}", id="huge number"),
        pytest.param(b'{"args": ' + b"[" * 30000 + b"]" * 30000 + b"}", id="deep"),
        b"\x80\x05K\x01.",
    ],
)
def test_a_malformed_body_gets_400(service, body):
    reply = service.http.post("/call/echo", content=body)
    assert reply.status_code == 400
    assert "args" in reply.json()["error"] or "not JSON" in reply.json()["error"]


@pytest.mark.parametrize("chunked", [False, True])
def test_the_body_limit_is_exact_with_or_without_a_length(service, chunked):
    def post(size):
        body = b'{"args": [1]}'.ljust(size)
        return service.http.post("/call/echo", content=iter([body]) if chunked else body)

    assert post(65536).status_code == 200
    assert (reply := post(65537)).status_code == 413
    assert "65536 bytes (http.max_body)" in reply.json()["error"]


def test_a_body_that_never_comes_gets_408(service):
    head = b"POST /call/echo HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
    with connect(service, head) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 408")


def test_a_full_queue_gets_503_while_probes_still_answer(service, tmp_path):
    gate = tmp_path / "gate"
    with ThreadPoolExecutor(8) as pool:
        queued = [pool.submit(service.results, "held", str(gate), n) for n in range(8)]
        until(lambda: service.status()["in_flight"] == 8)
        reply, ready = service.call("total", 1), service.is_ready()
        gate.touch()
    assert (reply.status_code, reply.headers["Retry-After"], ready) == (503, "1", True)
    assert "http.max_queued" in reply.json()["error"]
    assert [future.result() for future in queued] == [[2 * n + 1] * 2 for n in range(8)]


def test_a_stream_sends_each_item_as_it_comes(service, tmp_path):
    with service.stream("count", 2, gate=str(tmp_path / "gate")) as reply:
        assert reply.headers["Content-Type"] == "text/event-stream"
        received = events(reply)
        assert next(received) == ("message", {"results": [1, 1]})
        (tmp_path / "gate").touch()
        assert list(received) == [("message", {"results": [3, 3]}), ("end", {})]


@pytest.mark.parametrize(
    ("name", "argument", "items"),
    [("count_later", 2, [0, 1]), ("count", 0, []), ("echo", "ab", ["ab"]), ("later", 7, [7])],
)
def test_any_kind_of_method_can_be_streamed(service, name, argument, items):
    with service.stream(name, argument) as reply:
        *received, last = events(reply)
    assert ([data["results"][1] for _, data in received], last) == (items, ("end", {}))


def test_calling_a_generator_points_to_its_stream(service):
    reply = service.call("count", 1)
    assert (reply.status_code, "/stream/count" in reply.text) == (400, True)


def test_a_stream_rejected_at_once_gets_422_and_later_an_error_event(service):
    with service.stream("count", 3, fail_at=0) as reply:
        assert reply.status_code == 422
    with service.stream("count", 3, fail_at=1) as reply:
        first, (name, data) = events(reply)
    assert first == ("message", {"results": [1, 1]})
    assert (name, data["status"], data["error"]) == ("error", 422, "ValueError: no 1")


def test_a_client_that_leaves_closes_the_generator_at_one_yield_on_all_ranks(service):
    before = service.results("streams")[0][0]
    with service.stream("count", 10**9) as reply:
        next(events(reply))
    until(lambda: service.status()["in_flight"] == 0)
    first, second = service.results("streams")
    assert first == second
    assert first[0] == before + 1


def test_a_client_that_stops_reading_loses_its_stream(service):
    before = service.results("streams")[0][0]
    body = json.dumps({"args": [10**9], "kwargs": {"padding": 1 << 20}}).encode()
    head = b"POST /stream/count HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    with connect(service, head % len(body) + body):
        until(lambda: service.results("streams")[0][0] == before + 1)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.com"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "rebound.example.com:8470"},
        {"Host": "127.0.0.1.example.com"},
    ],
)
def test_what_a_web_page_would_send_is_refused(service, headers):
    assert service.http.post("/call/answer", headers=headers).status_code == 403


@pytest.mark.parametrize(("host", "code"), [("localhost:1", 200), ("[::1]", 200), ("a.test", 403)])
def test_without_a_token_status_is_only_for_loopback_names(service, host, code):
    assert service.http.get("/status", headers={"Host": host}).status_code == code


def test_wrong_routes_and_verbs_list_the_right_ones(service):
    assert "/call/NAME" in service.http.get("/health").json()["error"]
    reply = service.http.get("/call/answer")
    assert (reply.status_code, reply.headers["Allow"]) == (405, "POST")


def test_metrics_follow_the_calls(service):
    service.results("echo", 1)
    before = service.metric("coordinator_call_duration_seconds_count", method="echo")
    answered = service.metric("coordinator_requests_total", method="echo", code="200")
    service.results("echo", 1)
    assert service.metric("coordinator_call_duration_seconds_count", method="echo") == before + 1
    assert service.metric("coordinator_requests_total", method="echo", code="200") == answered + 1
    assert service.metric("coordinator_state", state="ready") == 1
    seconds = service.status()["timings"]["warmup"]
    assert service.metric("coordinator_phase_duration_seconds", phase="warmup") == seconds


def test_a_workers_own_children_can_still_be_terminated(service):
    assert service.results("end_a_child") == [-15, -15]


def test_an_error_that_an_explicit_list_leaves_out_ends_the_group_though_all_ranks_raise_it(shared):
    assert shared.call("evaluate", "None.x").status_code == 500
    assert shared.ready(restarts=1)["last_error"]["kind"] == "exception"
