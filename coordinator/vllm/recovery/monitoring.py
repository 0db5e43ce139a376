"""In the API server's process: the engines' status as metrics, as health and as an exit status."""

import functools
import sys
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .status import PublishedStatus

#: By the engine's index.
Statuses = dict[int, PublishedStatus]
_SERVER = "vllm.entrypoints.launchers.api_server.entry"


class EngineMetrics(Collector):
    def __init__(self, read: Callable[[], Statuses]) -> None:
        self._read = read

    def describe(self) -> list[Metric]:
        """Nothing, or the registry would refuse names that a service in this process has too."""
        return []

    def collect(self) -> Iterator[Metric]:
        def counter(name: str, help: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"coordinator_{name}", help, labels=["engine", *labels])

        restarts = counter("restarts", "Restarts of the ranks, by the kind of failure.", "kind")
        paused = counter("paused_seconds", "Time in which the engine was replacing its ranks.")
        failed = counter("failed_requests", "Requests that were ended for killing their workers.")
        waits = counter(
            "rank_wait_seconds", "Time that a present rank has waited for others.", "rank"
        )
        help = "1 while a standby could take over."
        standby = GaugeMetricFamily("coordinator_standby_ready", help, labels=["engine"])
        for index, status in (statuses := self._read()).items():
            engine = str(index)
            for kind, count in status["restarts"].items():
                restarts.add_metric([engine, kind], count)
            paused.add_metric([engine], status["paused_seconds"])
            failed.add_metric([engine], status["failed_requests"])
            for rank, seconds in enumerate(status["waited"]):
                waits.add_metric([engine, str(rank)], seconds)
            standby.add_metric([engine], status["standby_ready"])
        yield from (restarts, paused, failed, waits, standby) if statuses else ()


@functools.cache
def install(read: Callable[[], Statuses], has_failed: Callable[[], bool]) -> None:
    """Once vLLM's server has begun to start an engine of ours, by when it has its modules."""
    REGISTRY.register(EngineMetrics(read))
    if client := sys.modules.get("vllm.v1.engine.async_llm"):
        check = client.AsyncLLM.check_health

        @functools.wraps(check)
        async def check_health(self: Any) -> None:
            await check(self)
            if not all(status["is_healthy"] for status in read().values()):
                raise self.dead_error

        client.AsyncLLM.check_health = check_health
    if serve := getattr(sys.modules.get(_SERVER), "serve_http", None):
        vars(sys.modules[_SERVER])["serve_http"] = _exiting_with_a_status(serve, has_failed)


def _exiting_with_a_status(serve: Callable[..., Any], has_failed: Callable[[], bool]) -> Any:
    """vLLM's server exits with 0 when its engine has died, so that nothing would restart it."""

    async def then_exit(closing: Awaitable[None]) -> None:
        await closing
        raise SystemExit(1)

    @functools.wraps(serve)
    async def serve_http(*args: Any, **kwargs: Any) -> Any:
        closing = await serve(*args, **kwargs)
        was_signalled = getattr(closing, "__name__", "") == "shutdown"
        return then_exit(closing) if has_failed() and not was_signalled else closing

    return serve_http
