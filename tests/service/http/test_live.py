"""The live picture over HTTP, and the ways to get one answer from many ranks."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.service.harness import coordinator, events, until

pytestmark = pytest.mark.xdist_group("service")

RANK = "self.ctx.rank"


def test_inspect_shows_who_is_awaited_and_needs_the_token(plain, tmp_path):
    assert plain.http.get("/inspect", headers={"Authorization": ""}).status_code == 401
    with ThreadPoolExecutor() as pool:
        result = pool.submit(plain.results, "late", str(gate := tmp_path / "gate"))
        try:
            until(lambda: plain.http.get("/inspect").json()["awaited"] == [1])
            found = plain.http.get("/inspect").json()
            assert "in call 'late'" in coordinator("inspect", plain.popen.pid).stdout
            assert "evidence" not in plain.http.get("/inspect?evidence=0").json()
        finally:
            gate.touch()
        assert result.result() == [1, 1]
    assert found["call"]["name"] == "late"
    assert found["waits"][0]["ranks"] == [0]
    assert len(found["evidence"]) == 2


def test_a_straggler_shows_in_metrics_status_and_log(plain):
    until(lambda: plain.results("uneven", 10) and plain.status()["stragglers"])
    waited, cost = "coordinator_rank_wait_seconds_total", "coordinator_straggler_cost_ratio"
    assert plain.metric(waited, rank="0") > plain.metric(waited, rank="1") + 0.5
    assert plain.metric(cost, rank="1") > plain.metric(cost, rank="0") == 0
    plain.line_with("rank 1 is a straggler")


def test_a_request_may_ask_for_one_ranks_answer(plain):
    body = {"args": [RANK]}
    assert plain.http.post("/call/evaluate?reply_from=1", json=body).json() == {"result": 1}
    assert plain.http.post("/call/evaluate", json=body).json() == {"results": [0, 1]}
    with plain.http.stream("POST", "/stream/count?reply_from=0", json={"args": [2]}) as reply:
        assert [data for _, data in events(reply)] == [{"result": 1}, {"result": 3}, {}]
    nothing = plain.http.post("/stream/nothing?reply_from=0")
    assert [data for _, data in events(nothing)] == [{"result": None}, {}]
    for bad in ("2", "-1", "", "first", "9" * 5000, "²"):
        reply = plain.http.post("/call/evaluate", params={"reply_from": bad}, json=body)
        assert reply.status_code == 400
        assert "from 0 to 1, or all" in reply.json()["error"]


def test_answers_that_differ_fail_the_request_and_not_the_group(strict):
    reply = strict.call("evaluate", RANK)
    assert (reply.status_code, reply.json()["differing"]) == (500, [[0], [1]])
    assert "rank 0 gave 0; rank 1 gave 1" in reply.json()["error"]
    assert strict.call("total", 1).json() == {"result": 3}
    same = f"dict.fromkeys('ab' if {RANK} else 'ba')"
    assert strict.call("evaluate", same).json() == {"result": {"a": None, "b": None}}
    assert strict.http.post("/call/answer?reply_from=all").json().keys() == {"results"}


def test_streams_can_run_one_at_a_time(strict):
    def read(_):
        with strict.stream("open_streams", 20) as reply:
            return [data["result"] for name, data in events(reply) if name == "message"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(4))) == [[1] * 20] * 4


def test_a_client_that_leaves_the_queue_gives_up_its_place(strict):
    with strict.stream("open_streams", 10**9) as reply:
        next(kept := events(reply))
        with pytest.raises(httpx.ReadTimeout):
            strict.http.post("/stream/open_streams", json={"args": [1]}, timeout=0.3)
        until(lambda: strict.status()["in_flight"] == 1)
        assert next(kept)[0] == "message"


def test_a_client_that_leaves_gives_up_its_turn(strict):
    with strict.stream("open_streams", 10**9) as reply:
        next(events(reply))
    with strict.stream("open_streams", 1) as reply:
        assert next(events(reply)) == ("message", {"result": 1})
