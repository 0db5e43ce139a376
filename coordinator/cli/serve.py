"""`coordinator serve`: the service's life, from binding its port to its exit status."""

import asyncio
import contextlib
import errno
import math
import signal
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from functools import partial

import uvicorn

from ..control.supervision.supervisor import ServedSupervisor
from ..job.exits import FAILED, INTERRUPTED, MISUSED, exit_now
from ..launchers.hosts.launcher import Hosts, coordinating_node
from ..model.errors import CoordinatorError, GroupError, SpecError
from ..model.status import Event
from ..model.text import signal_name
from ..service.config.settings import ServiceSettings, url
from ..service.http.admission import Admission
from ..service.http.live import LiveView
from ..service.http.routes import build_app
from ..service.logs import configure_logs, log
from ..service.modules import refuse_imports
from ..service.reload import Reloader
from ..service.systemd import Notifier
from ..service.worker import PHASES, Misconfigured
from ..system.addresses import listen_on
from ..system.executors import call_soon
from ..system.overrides import search_first
from ..system.processes import FORWARDED_SIGNALS

#: For answers that are on their way when the group has gone.
_LAST_ANSWERS_SECONDS = 5


def serve_group(settings: ServiceSettings) -> int:
    """Returns the exit status."""
    with _listen(settings.address, settings.config.http.port) as listener:
        # Connections inherit it. The kernel ends one whose client takes nothing for that long.
        milliseconds = min(math.ceil(settings.config.http.client_timeout * 1000), 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        configure_logs(settings.config.log)
        try:
            return asyncio.run(Service(settings).run(listener))
        finally:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)


def _listen(address: str, port: int) -> socket.socket:
    try:
        listener = listen_on(address, port)
    except OSError as error:
        key = "http.host" if error.errno == errno.EADDRNOTAVAIL else "http.port"
        reason = str(error.strerror).partition(" (")[0]
        raise SpecError(f"can't listen on {url(address, port)}: {reason}; change {key}") from None
    # Connections inherit it. Without it, a body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals are ours: the probes must go on answering during the drain.


class Service:
    def __init__(self, settings: ServiceSettings) -> None:
        self._settings = settings
        self._systemd = Notifier()
        self._supervisor = ServedSupervisor(
            settings.spec,
            worker=settings.worker,
            phases=PHASES,
            launcher=settings.launcher,
            on_event=self._post,
            **settings.config.restart.given(),
        )
        self._admission = Admission(self._supervisor, settings)
        self._live = LiveView(self._supervisor)
        reloads = self._admission.metrics.reloads
        self._reloader = Reloader(self._supervisor, settings, lambda how: reloads.labels(how).inc())
        launcher = settings.launcher
        self._node = coordinating_node(launcher) if isinstance(launcher, Hosts) else None
        self._stop = asyncio.Event()
        self._signal: int | None = None
        self._was_ready = False

    async def run(self, listener: socket.socket) -> int:
        self._loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            self._loop.add_signal_handler(number, self._signalled, number)
        # Not the loop's handler, which would leave SIGHUP fatal once the loop has closed.
        signal.signal(signal.SIGHUP, lambda *_: call_soon(self._loop, self._reloader.wanted.set))
        if self._node:
            self._node.on_signal = partial(call_soon, self._loop, self._signalled_elsewhere)
        async with self._http(listener):
            log.info("listening", url=url(*listener.getsockname()[:2]))
            try:
                async with self._supervisor:
                    await self._until_stopped()
                    await self._drain()
            except GroupError as error:
                return self._give_up(error)
        log.info("stopped")
        return INTERRUPTED if self._signal == signal.SIGINT else 0

    @contextlib.asynccontextmanager
    async def _http(self, listener: socket.socket) -> AsyncIterator[None]:
        config = uvicorn.Config(
            build_app(self._admission, self._live),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=_LAST_ANSWERS_SECONDS,
        )
        config.load()  # The last of our own imports, before the user's folders can shadow one.
        search_first(self._settings.worker.folders)
        refuse_imports("torch", self._settings.worker.package)
        server = _Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        serving.add_done_callback(lambda _: self._stop.set())
        watchdog = asyncio.create_task(self._systemd.feed_watchdog())
        try:
            yield
        finally:
            self._live.close()
            server.should_exit = True
            await serving
            watchdog.cancel()

    async def _until_stopped(self) -> None:
        ended = asyncio.create_task(self._supervisor.wait())
        ended.add_done_callback(lambda _: self._stop.set())
        announcing = asyncio.create_task(self._announce_readiness())
        reloading = asyncio.create_task(self._reloader.run())
        await self._stop.wait()
        announcing.cancel()
        reloading.cancel()
        if ended.done():
            ended.result()
        ended.cancel()
        if self._signal is None and (error := self._supervisor.last_error):
            raise error

    async def _announce_readiness(self) -> None:
        """Not on the `ready` event, which comes a moment before calls are taken."""
        with contextlib.suppress(CoordinatorError):  # Restarts have run out.
            while True:
                group = await self._supervisor.ready()
                self._was_ready = True
                self._systemd.tell("ready", "READY=1")
                with contextlib.suppress(GroupError):  # The supervisor restarts it.
                    await group.wait()

    async def _drain(self) -> None:
        """Wait for the calls and streams in flight. Raises `GroupError` if any is lost."""
        self._admission.stop_admitting()
        self._systemd.tell("draining", "STOPPING=1")
        log.info("stopping", in_flight=len(self._admission.in_flight()))
        earlier, limit = self._supervisor.last_error, self._settings.spec.timeouts.drain
        try:
            await asyncio.wait_for(self._admission.emptied(), limit)
        except TimeoutError:
            counts = Counter(self._admission.in_flight())
            left = ", ".join(f"{name} ({count})" for name, count in counts.items())
            reason = f"still in flight after {limit:g} s (timeouts.drain): {left}"
            await self._supervisor.abort(reason)
            earlier = None
        if (error := self._supervisor.last_error) and error is not earlier:
            raise error

    def _give_up(self, error: GroupError) -> int:
        self._admission.stop_admitting()
        self._live.record(error, time.time(), standby=False)  # Its event may still be on its way.
        self._systemd.tell(f"failed: {error.summary}", "STOPPING=1")
        log.error("giving up", cause=error.summary, restarts=self._supervisor.restarts)
        return MISUSED if self._is_mistake(error) else FAILED

    def _is_mistake(self, error: GroupError) -> bool:
        return isinstance(error.__cause__, Misconfigured) and not self._was_ready

    def _signalled(self, number: int) -> None:
        # A repeated SIGTERM is no impatience: `timeout`, for one, always sends two.
        if self._signal is not None and number == signal.SIGINT:
            if self._node:
                self._node.end(INTERRUPTED)
            exit_now(INTERRUPTED)
        self._stop_for(number)

    def _signalled_elsewhere(self, number: int, node: str) -> None:
        if number not in FORWARDED_SIGNALS:
            log.info("signalled", signal=signal_name(number), node=node)
            self._stop_for(number)

    def _stop_for(self, number: int) -> None:
        self._signal = self._signal or number
        self._stop.set()

    def _post(self, event: Event) -> None:
        if event.error is not None:
            report = event.error.to_dict()
            log.error("report", group=report.get("group"), phase=event.phase, report=report)
        call_soon(self._loop, self._observe, event)

    def _observe(self, event: Event) -> None:
        metrics, error = self._admission.metrics, event.error
        if error:
            self._live.record(error, event.time, standby=event.standby)
        if event.standby:
            metrics.standby_failures.inc(error is not None)
        elif event.kind == "takeover":
            metrics.takeovers.inc()
            self._live.note_takeover(event)
        elif event.kind == "phase_started":
            self._systemd.tell(f"starting: {event.phase}")
        elif error:
            metrics.failures.labels(error.kind.value).inc()
            if self._supervisor.status().state != "ready":
                self._systemd.tell(f"failed: {error.summary}")
            if self._is_mistake(error):
                self._stop.set()
