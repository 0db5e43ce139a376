"""The example server, run as a program and driven over HTTP."""

import functools
import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.examples.models import EXAMPLES, GPT2, fetch, offline, plain_texts
from tests.support import wait_until

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("gpt2")]

#: The second is continued with characters that span several tokens.
PROMPTS = ["The moon is", "日本語の日本語の日本語の"]
TOKENS = 12
LONG = {"prompt": "1, 2, 3, 4, 5,", "max_tokens": 1000}


until = functools.partial(wait_until, limit=120, pause=0.02)


class Server:
    def __init__(self, client):
        self.client = client
        #: Every reply of /health so far.
        self.seen = []

    def health(self, wanted=lambda status: status["state"] == "ready"):
        def poll():
            self.seen.append(self.client.get("/health"))
            return wanted(self.seen[-1].json())

        until(poll)
        return self.seen[-1].json()

    def tokens_made(self, *, requests):
        """Waits until both ranks have that many requests open, and agree on the tokens made."""

        def settled(status):
            first, second = (rank["progress"] for rank in status["ranks"])
            return first == second and first.startswith(f"{requests} requests open")

        return int(self.health(settled)["ranks"][0]["progress"].split()[3])

    def text(self, prompt):
        reply = self.client.post("/generate", json={"prompt": prompt, "max_tokens": TOKENS})
        return "".join(json.loads(line)["text"] for line in reply.raise_for_status().iter_lines())


@pytest.fixture(scope="module")
def plain():
    fetch(GPT2)
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(plain_texts, GPT2, PROMPTS, TOKENS)


@pytest.fixture(scope="module")
def server(plain, tmp_path_factory):
    log = tmp_path_factory.mktemp("gpt2") / "log"
    command = [sys.executable, EXAMPLES / "gpt2_server.py", "--port", "0"]
    with (
        log.open("w") as out,
        subprocess.Popen(command, env=offline(), stdout=out, stderr=out) as process,
    ):

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"running on (http://127\.0\.0\.1:\d+)", log.read_text())

        try:
            with httpx.Client(base_url=until(address)[1], timeout=120, trust_env=False) as client:
                server = Server(client)
                server.early = client.post("/generate", json=LONG | {"max_tokens": 1})
                server.health()
                yield server
            family = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            process.wait(60)
            assert psutil.wait_procs(family, timeout=30)[1] == []
            assert "Traceback" not in log.read_text(), log.read_text()
        finally:
            process.kill()


def test_it_answers_while_it_loads_and_shows_the_progress(server):
    assert server.early.status_code == 503
    assert "starting" in server.early.json()["detail"]
    assert (server.seen[0].status_code, server.seen[0].json()["state"]) == (503, "starting")
    progress = [rank["progress"] for reply in server.seen for rank in reply.json()["ranks"]]
    assert any(re.fullmatch(r"loaded \d+ of 160 tensors|fetching.*", str(p)) for p in progress)
    assert server.health()["all_reduce"] == "shared_memory"


def test_overlapping_requests_each_get_plain_transformers_greedy_text(server, plain):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert list(pool.map(server.text, PROMPTS)) == plain.result()
    assert not plain.result()[1].isascii()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ('{"prompt": ""}', "0 tokens"),
        (json.dumps({"prompt": " a" * 1020}), "1020 tokens, not 1 to 992"),
        (json.dumps({"prompt": "a" * 30_000}), "at most 20000"),
        ('{"prompt": "\\ud800"}', "prompt"),
        ('{"prompt": 5}', "prompt"),
        ('{"prompt": "a", "max_tokens": 0}', "max_tokens"),
        ('{"prompt": "a", "max_tokens": NaN}', "max_tokens"),
        ("{", "JSON"),
    ],
    ids=range(8),
)
def test_a_bad_prompt_is_refused_and_the_ranks_live(server, body, words):
    before = server.health()["group"]
    headers = {"content-type": "application/json"}
    reply = server.client.post("/generate", content=body, headers=headers)
    assert reply.status_code == 422
    assert words in reply.text
    assert server.health()["group"] == before


def test_a_client_that_leaves_stops_its_generator_on_both_ranks(server):
    before = server.health()["group"]
    with server.client.stream("POST", "/generate", json=LONG):
        made = server.tokens_made(requests=1)
    assert server.tokens_made(requests=0) - made < LONG["max_tokens"]
    assert server.health()["group"] == before


def test_a_killed_rank_fails_the_stream_and_the_standby_takes_the_next(server, plain):
    before = server.health(lambda status: status["standbys"] == ["ready"])
    with server.client.stream("POST", "/generate", json=LONG) as reply:
        lines = reply.iter_lines()
        assert "text" in json.loads(next(lines))
        os.kill(before["ranks"][1]["pid"], signal.SIGKILL)
        *_, last = lines
    assert re.search("[Rr]ank 1 .*SIGKILL", json.loads(last)["error"])
    assert server.text(PROMPTS[0]) == plain.result()[0]
    assert server.health()["restarts"] == before["restarts"] + 1
