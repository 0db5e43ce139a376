"""A rank falls out of step under steady traffic. It is named, and no wrong token is served.

The call of `arm` rules out a restart, so each fault ends the engine.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import PATIENCE, wait_until
from tests.vllm.lane.drive import PROMPTS
from tests.vllm.lane.programs import IN_PROCESS, Raised

SILENT = "tests.vllm.lane.workers.Silent"
STAGES = {"tensor_parallel_size": 1, "pipeline_parallel_size": 2}
UNRECORDED = {"additional_config": {"coordinator": {"record": False}}}


class Client:
    """Streams one answer after another, until the server fails or a token is wrong."""

    def __init__(self, server, prompt, expected):
        self._server, self._prompt, self._expected = server, prompt, expected
        self.answers, self.wrong = 0, None

    def run(self):
        import httpx

        with contextlib.suppress(httpx.HTTPError, Raised):
            while self._ask():
                self.answers += 1

    def _ask(self):
        tokens = []
        for token in self._server.stream(self._prompt, len(self._expected)):
            tokens.append(token)
            if tokens != self._expected[: len(tokens)]:
                self.wrong = tokens
                break
        return tokens == self._expected


def test_after_a_skip_no_wrong_token_reaches_a_client_and_health_fails(sandbox, expected):
    env = {"VLLM_SERVER_DEV_MODE": "1"}
    with (
        ThreadPoolExecutor(4) as pool,
        sandbox.serve(env, worker_cls=SILENT, async_scheduling=True) as server,
    ):
        server.ready()
        # Answers of different lengths, so that the engine always has a further step to queue.
        shares = [(0, 24), (1, 19), (2, 13), (0, 7)]
        clients = [Client(server, PROMPTS[at], expected[at][:length]) for at, length in shares]
        running = [pool.submit(client.run) for client in clients]
        wait_until(lambda: all(client.answers for client in clients), 4 * PATIENCE)
        server.http.post("/collective_rpc", json={"method": "arm", "args": ["execute_model:skip"]})
        for client in running:
            client.result(4 * PATIENCE)
        assert [client.wrong for client in clients] == [None] * 4
        assert not server.healthy()
        assert "ERROR" in server.logged("rank 1 skipped")


def wrong_answers(llm, expected):
    answers = llm.ask("list(served.values())")
    assert any(tokens for _, tokens in answers)
    return [tokens for at, tokens in answers if tokens != expected[at][: len(tokens)]]


@pytest.mark.parametrize(
    ("fault", "rank", "options"),
    [
        pytest.param("execute_model:skip", 0, UNRECORDED, id="unrecorded-output-rank"),
        pytest.param("sample_tokens:skip", 1, {}, id="sampling"),
        pytest.param("execute_model:repeat", 1, {}, id="repeat"),
        pytest.param("execute_model:dummy", 1, {}, id="extra-pass"),
        pytest.param("forward:skip", 1, {}, id="inside-the-runner"),
        pytest.param("execute_model:skip", 0, STAGES, id="first-stage"),
        pytest.param("execute_model:repeat", 1, STAGES, id="last-stage"),
        pytest.param("execute_model:skip", 1, {"pipeline_parallel_size": 2}, id="four-ranks"),
    ],
)
def test_a_rank_that_falls_out_of_step_is_named(sandbox, expected, fault, rank, options):
    with sandbox.llm(IN_PROCESS, worker_cls=SILENT, async_scheduling=True, **options) as llm:
        llm.ask("keep_busy(30)")
        llm.ask(f"llm.collective_rpc('arm', args=({fault!r}, {rank}))")
        with pytest.raises(Raised) as caught:
            llm.ask("keep_busy(60)")
        assert wrong_answers(llm, expected) == []
    print(caught.value.text)
    assert caught.value.ranks == [rank], caught.value.text
