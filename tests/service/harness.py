"""Runs the real command in a process of its own."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import psutil

from tests.support import wait_until

COMMAND = [sys.executable, "-m", "coordinator"]
PATIENCE = 90
TOKEN = "s3cret-token"


def coordinator(*args, **options):
    command = [*COMMAND, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


until = functools.partial(wait_until, limit=PATIENCE, pause=0.01)


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def write_config(folder, text=""):
    shutil.copy(Path(__file__).with_name("shard.py"), folder)
    group = "" if "[group]" in text else "[group]\nworld_size = 2"
    (path := folder / "service.toml").write_text(f'worker = "shard:Shard"\n{text}\n{group}\n')
    return path


class Process:
    """A command whose output is collected as it comes. Leaving the block kills it."""

    def __init__(self, command, *, env=None, cwd=None):
        self.lines = []
        self._grew = threading.Condition()
        self._ended = False
        self.popen = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={**os.environ, **(env or {})},
            cwd=cwd,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.popen.stdout as output:
            for line in output:
                with self._grew:
                    self.lines.append(line)
                    self._grew.notify_all()
        with self._grew:
            self._ended = True
            self._grew.notify_all()

    @property
    def output(self):
        return "".join(self.lines)

    def line_with(self, text, limit=PATIENCE):
        with self._grew:
            self._grew.wait_for(lambda: self._ended or text in self.output, limit)
        assert text in self.output, self.output
        return next(line for line in self.lines if text in line)

    def family(self):
        return psutil.Process(self.popen.pid).children(recursive=True)

    def exit_status(self):
        status = self.popen.wait(PATIENCE)
        self._reader.join(PATIENCE)
        return status

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.popen.kill()
        self.exit_status()
        if kind is not None:
            print(self.output)


class Service(Process):
    """`coordinator serve` on a free port, from the moment it listens."""

    def __init__(self, config, *, token=None, env=None, json_logs=True):
        logs = ["--json-logs"] * json_logs
        super().__init__([*COMMAND, "serve", config, "--port", "0", *logs], env=env)
        try:
            line = self.line_with("listening")
        except BaseException:
            self.popen.kill()
            raise
        self.url = "http://" + line.partition("http://")[2].split('"')[0].split()[0]
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=PATIENCE,
            trust_env=False,
            verify=False,  # There is no TLS, and loading certificates takes a while.
        )

    def __exit__(self, *exc_info):
        self.http.close()
        super().__exit__(*exc_info)

    def status(self):
        return self.http.get("/status").json()

    def is_ready(self):
        return self.http.get("/readyz").status_code == 200

    def ready(self, restarts=0):
        """Its status, once it is ready after at least that many restarts."""
        until(lambda: self.status()["restarts"] >= restarts and self.is_ready())
        return self.status()

    def call(self, name, *args, **kwargs):
        return self.http.post(f"/call/{name}", json={"args": args, "kwargs": kwargs})

    def results(self, name, *args, **kwargs):
        reply = self.call(name, *args, **kwargs)
        assert reply.status_code == 200, reply.text
        return reply.json()["results"]

    def stream(self, name, *args, **kwargs):
        return self.http.stream("POST", f"/stream/{name}", json={"args": args, "kwargs": kwargs})

    def metric(self, name, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return next(s.value for s in samples if (s.name, s.labels) == (name, labels))


def events(reply):
    """The name and data of each server-sent event."""
    name = "message"
    for line in reply.iter_lines():
        field, _, value = line.partition(": ")
        if field == "event":
            name = value
        elif field == "data":
            yield name, json.loads(value)
            name = "message"
