"""Starts programs that use vLLM, where they can reach nothing but loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.examples.models import DISTILGPT2, fetch
from tests.ray_fixtures import Network
from tests.service.harness import coordinator
from tests.support import PATIENCE, ROOT, wait_until

OURS = "coordinator.vllm.Executor"
ENGINE = {
    "model": DISTILGPT2,
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 256,
    "kv_cache_memory_bytes": 64 << 20,
    "tensor_parallel_size": 2,
    "distributed_executor_backend": OURS,
}
FAULTY = "tests.vllm.lane.workers.Faulty"
PLANNED = "tests.vllm.lane.workers.Planned"
#: Keeps the engine in the caller.
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
START_LIMIT = 600
_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(ROOT),
    "PYTHONUNBUFFERED": "1",
}


def configured(**options):
    return {"additional_config": {"coordinator": options}}


class Raised(Exception):
    """What a program's `LLM` raised: `type`, `text`, and `ranks`, `kind` and `phase` if it has."""

    def __init__(self, facts):
        super().__init__(facts["text"])
        vars(self).update(facts)


class Program:
    def __init__(self, command, env, log, cwd=ROOT, **pipes):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command, env=env, cwd=cwd, stdout=file, stderr=file, text=True, **pipes
            )

    @property
    def log(self):
        return self._log.read_text()

    def logged(self, text, limit=START_LIMIT):
        """Waits for it, and gives the first line that has it."""

        def lines():
            ended = self.process.poll() is not None
            found = [line for line in self.log.splitlines() if text in line]
            assert found or not ended, f"the program has ended without logging {text!r}"
            return found

        return wait_until(lines, limit, pause=0.02)[0]

    def family(self):
        own = psutil.Process(self.process.pid)
        return [own, *own.children(recursive=True)]

    def stop(self):
        self.process.terminate()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        try:
            self.stop()
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            self.process.wait()
            if kind:
                print(self.log[-20_000:])


class Llm(Program):
    """`drive.py`, which builds an `LLM` and then evaluates what it is asked."""

    def __init__(self, options, env, log):
        ours, theirs = socket.socketpair()
        ours.settimeout(START_LIMIT)
        with ours, theirs:
            self._file, fd = ours.makefile("rw"), theirs.fileno()
            command = [sys.executable, "-m", "tests.vllm.lane.drive", str(fd), json.dumps(options)]
            super().__init__(command, env, log, pass_fds=[fd])
        self._started = None

    def _answer(self):
        answer = json.loads(self._file.readline())
        if "error" in answer:
            raise Raised(answer["error"])
        return answer["value"]

    def started(self):
        """The seconds that `LLM(...)` took."""
        self._started = self._started or self._answer()
        return self._started

    def ask(self, expression):
        self.started()
        print(expression, file=self._file, flush=True)
        return self._answer()

    def stop(self):
        self._file.close()


class Server(Program):
    """`vllm serve`."""

    def __init__(self, options, env, log, port):
        import httpx

        options, flags = dict(options), []
        model = options.pop("model")
        for name, value in options.items():
            text = json.dumps(value) if isinstance(value, dict) else str(value)
            flags += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
        is_async = options.get("async_scheduling")
        module = "tests.vllm.lane.async_cli" if is_async else "vllm.entrypoints.cli.main"
        command = [sys.executable, "-m", module, "serve", model, *flags]
        self.began = time.monotonic()
        super().__init__([*command, "--host", "127.0.0.1", "--port", str(port)], env, log)
        url = f"http://127.0.0.1:{port}"
        once = {"Connection": "close"}  # The server drops a connection after a 500 anyway.
        self.http = httpx.Client(base_url=url, headers=once, timeout=PATIENCE, trust_env=False)

    def metrics(self):
        """Our samples, by their names with their labels."""
        lines = self.http.get("/metrics").text.splitlines()
        ours = (line.rsplit(" ", 1) for line in lines if line.startswith("coordinator_"))
        return {name.removeprefix("coordinator_"): float(value) for name, value in ours}

    def wait_for_its_standby(self):
        """The figure can be half a second old, so the log must agree with it."""

        def is_ready():
            ends = sum(map(self.log.count, ("A standby takes over", "A standby has failed")))
            is_logged = self.log.count("A standby is ready") > ends
            return is_logged and self.metrics()['standby_ready{engine="0"}']

        wait_until(is_ready, START_LIMIT, pause=0.2)

    def stream(self, prompt, tokens, **more):
        """Each greedy token as it comes, unless `more` says otherwise. Raises on any error."""
        request = {"model": ENGINE["model"], "prompt": prompt, "temperature": 0}
        request |= {"max_tokens": tokens, "ignore_eos": True, "stream": True}
        request |= {"return_token_ids": True, **more}
        with self.http.stream("POST", "/v1/completions", json=request) as reply:
            for line in reply.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    if "error" in chunk:
                        raise Raised({"text": line})
                    yield from chunk["choices"][0]["token_ids"]

    def ranks(self):
        """The processes of the group that serves."""
        found = json.loads(coordinator("inspect", self.process.pid, "--json").stdout)
        return [psutil.Process(rank["pid"]) for rank in found["ranks"]]

    def healthy(self):
        import httpx

        try:
            return self.http.get("/health").status_code == 200
        except httpx.TransportError:
            return False

    def ready(self):
        self.logged("Application startup complete")
        wait_until(self.healthy, PATIENCE)
        self.ready_at = time.time()
        return self

    def stop(self):
        self.http.close()
        super().stop()


class Sandbox:
    """A network namespace and a scratch home. Its processes are those in that namespace."""

    def __init__(self, cache):
        self._cache, self._closing, self._count = cache, contextlib.ExitStack(), 0

    def __enter__(self):
        fetch(DISTILGPT2)
        network = self._closing.enter_context(contextlib.closing(Network()))
        if network.why_not:
            pytest.skip(network.why_not)
        self._namespace = os.fstat(network.fd).st_ino
        self._closing.enter_context(network.entered())
        self.folder = Path(self._closing.enter_context(tempfile.TemporaryDirectory()))
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        self._segments = set(os.listdir("/dev/shm"))
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._closing.close()

    def _place(self, env):
        from huggingface_hub.constants import HF_HOME

        self._count += 1
        folders = {"HOME": self.folder, "HF_HOME": HF_HOME, "VLLM_CACHE_ROOT": self._cache}
        folders |= {"FAULT_TIME": self.folder / "fault", "VLLM_RPC_BASE_PATH": self.folder}
        folders |= {"FAULT_PLAN": self.folder}
        if "LOOPBACK_ONLY" in os.environ:  # Whoever runs the tests has made a home already.
            del folders["HOME"]
        env = {**os.environ, **_VARIABLES, **{n: str(v) for n, v in folders.items()}, **(env or {})}
        return env, self.folder / f"{self._count}.log"

    def run(self, command, env=None, **options):
        return Program(command, *self._place(env), **options)

    def llm(self, env=None, **options):
        return Llm(ENGINE | options, *self._place(env))

    def serve(self, env=None, **options):
        return Server(ENGINE | options, *self._place(env), port=8000 + self._count)

    def plan(self, fault, rank=1, after=0):
        """For the worker `PLANNED`: once the earlier faults have come, and `after` more chances."""
        self._count += 1
        (draft := self.folder / "draft").write_text(json.dumps([fault, rank, after]))
        draft.rename(self.folder / f"{self._count:06}.json")

    @property
    def faults_to_come(self):
        return len(list(self.folder.glob("*.json")))

    def fault_time(self):
        """When the worker's fault fired, by `time.time()`."""
        return float((self.folder / "fault").read_text())

    def processes(self):
        def is_inside(process):
            with contextlib.suppress(OSError):  # It has ended.
                return os.stat(f"/proc/{process.pid}/ns/net").st_ino == self._namespace

        return [p for p in psutil.process_iter() if p.pid != os.getpid() and is_inside(p)]

    def check_nothing_is_left(self):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not self.processes(), PATIENCE)
        assert [process.cmdline() for process in self.processes()] == []
        assert self.new_segments() == []

    def new_segments(self):
        return [each for each in Path("/dev/shm").iterdir() if each.name not in self._segments]
