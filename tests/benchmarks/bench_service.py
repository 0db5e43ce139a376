"""The service: how soon it is back after a killed rank, and a minute under 64 clients."""

import asyncio
import itertools
import json
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from tests.benchmarks.measure import Row
from tests.service.harness import Service, until

CLIENTS = 64
WORKER = """
import torch

class Adder:
    def __init__(self, ctx):
        self.ctx = ctx

    def total(self, number):
        return self.ctx.tp.all_reduce(torch.tensor([number + self.ctx.rank])).item()
"""
CONFIG = """
worker = "adder:Adder"
group.world_size = 4
restart = {max_restarts = "unlimited", backoff = 0}
"""


def answers(service):
    return service.call("total", 0).status_code == 200


def time_restart(service):
    """From SIGKILL to the first answer of the next group."""
    status = service.ready()
    began = time.perf_counter()
    os.kill(status["ranks"][1]["pid"], signal.SIGKILL)
    until(lambda: service.status()["restarts"] > status["restarts"] and answers(service))
    return time.perf_counter() - began


async def client(port, numbers, deadline, latencies, wrong):
    """On bare streams, because a full HTTP client would take more CPU than the service does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = b"POST /call/total HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    while (began := time.perf_counter()) < deadline:
        number = next(numbers)
        body = b'{"args": [%d]}' % number
        writer.write(head % len(body) + body)
        headers = (await reader.readuntil(b"\r\n\r\n")).lower()
        reply = await reader.readexactly(int(headers.split(b"content-length:")[1].split()[0]))
        latencies.append(time.perf_counter() - began)
        if json.loads(reply) != {"results": [4 * number + 6] * 4}:
            wrong.append(reply)
    writer.close()
    await writer.wait_closed()


async def load(service, seconds):
    """The latencies, and the wrong answers."""
    latencies, wrong, numbers = [], [], itertools.count()
    deadline, port = time.perf_counter() + seconds, service.http.base_url.port
    await asyncio.gather(
        *(client(port, numbers, deadline, latencies, wrong) for _ in range(CLIENTS))
    )
    return latencies, wrong


def megabytes(service):
    """Private memory, which other programs on the host can't change as they do PSS."""
    tree = [psutil.Process(service.popen.pid), *service.family()]
    return sum(process.memory_full_info().uss for process in tree) / 2**20


def load_rows(service, seconds):
    _, wrong = asyncio.run(load(service, seconds / 12))
    before = megabytes(service)
    latencies, later = asyncio.run(load(service, seconds))
    growth = megabytes(service) - before
    assert not wrong + later, "some answers were wrong"
    slowest = statistics.quantiles(latencies, n=100)[-1]
    return [
        Row(f"{CLIENTS} HTTP clients for {seconds:g} s", "calls/s", [len(latencies) / seconds]),
        Row("Their 99th percentile", "ms", [slowest * 1000]),
        Row("Growth meanwhile", "MiB", [growth]),
    ]


def run(seconds=60, rounds=3):
    cold, again = [], []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "adder.py").write_text(WORKER)
        (config := Path(folder, "service.toml")).write_text(CONFIG)
        for left in reversed(range(rounds)):
            began = time.perf_counter()
            with Service(config) as service:
                until(lambda: answers(service))
                cold.append(time.perf_counter() - began)
                again += [time_restart(service) for _ in range(3)]
                rows = [] if left else load_rows(service, seconds)
    return [Row("Serving again after a kill", "s", again), Row("Cold start", "s", cold), *rows]
