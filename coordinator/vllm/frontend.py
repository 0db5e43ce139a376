"""The executor's part in the process of `LLM` or the API server, when the engine has its own.

vLLM gives an executor no hook there, so this wraps its client. The wrappers begin the ranks'
imports beside the engine's, add the report to the error that says that the engine has died, and
give the server the engine's status.
"""

import contextlib
import functools
import inspect
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from vllm.utils.system_utils import get_mp_context
from vllm.v1.engine import core_client

from ..launchers.agents import AgentProcess, BorrowedAgent
from ..launchers.local import Local, agents_of
from ..system.processes import wait_for_exit
from ..system.threads import daemon_thread
from .handover import SharedRecord
from .recovery import monitoring
from .settings import EngineSettings

Function = Callable[..., Any]
_reports: "weakref.WeakKeyDictionary[Any, SharedRecord]" = weakref.WeakKeyDictionary()
_statuses: "weakref.WeakKeyDictionary[Any, SharedRecord]" = weakref.WeakKeyDictionary()


def borrow_agent(launcher: Local, engine: str) -> None:
    """In the engine's process."""
    if (record := SharedRecord.find("agent", engine)) and (found := record.read()):
        *keys, environ = found
        endpoint, secret = map(bytes.fromhex, keys)
        agents_of(launcher).idle.append(BorrowedAgent(endpoint, secret, environ))


def _annotate(client: Any, error: Any) -> Any:
    """It keeps vLLM's own type, which programs catch."""
    if (
        (record := _reports.get(client))
        and not hasattr(error, "ranks")
        and (found := record.read())
    ):
        error.ranks, error.kind, error.phase = tuple(found["ranks"]), found["kind"], found["phase"]
        error.report = found
        error.add_note(found["text"])
    return error


def _read_statuses() -> monitoring.Statuses:
    """Where a process has several clients, their engines are numbered on."""
    found = (
        status
        for record in list(_statuses.values())
        for _, status in sorted(record.slots().items())
    )
    return dict(enumerate(found))


def _has_failed() -> bool:
    return any(record.read() for record in list(_reports.values()))


def _stop_after(agent: AgentProcess, engine: int) -> None:
    wait_for_exit(engine, None)  # The agent is lent for the engine's whole life.
    agent.stop()


@contextlib.contextmanager
def _lending_an_agent(client: Any, config: Any) -> Iterator[None]:
    """Around the engine's start. A forked engine imports nothing, so there is nothing to gain."""
    spawned, settings = get_mp_context().get_start_method() == "spawn", EngineSettings(config)
    parallel = config.parallel_config
    sizes = parallel.data_parallel_size, parallel.data_parallel_size_local
    single = sizes == (1, 1) and parallel.data_parallel_backend == "mp" and not settings.on_ray
    if not (single and spawned and (agent := agents_of(settings.local()).start_for(settings.spec))):
        yield
        return
    with contextlib.ExitStack() as closing, contextlib.ExitStack() as on_error:
        on_error.callback(agent.stop)
        assert isinstance(agent.endpoint, bytes)
        record = SharedRecord.create("agent", config.instance_id, closing)
        record.write([agent.endpoint.hex(), agent.secret.hex(), dict(os.environ)])
        yield
        (engine,) = client.resources.engine_manager.processes
        daemon_thread("lender", _stop_after, agent, engine.pid).start()
        on_error.pop_all()


def _starting(ours: type, construct: Function) -> Function:
    signature = inspect.signature(construct)

    def start(client: Any, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(client, *args, **kwargs).arguments
        if given.get("client_addresses") or not issubclass(given["executor_class"], ours):
            construct(client, *args, **kwargs)
            return
        config, closing = given["vllm_config"], contextlib.ExitStack()
        weakref.finalize(client, closing.close).atexit = False
        _reports[client] = SharedRecord.create("report", config.instance_id, closing)
        _statuses[client] = SharedRecord.create("status", config.instance_id, closing)
        monitoring.install(_read_statuses, _has_failed)
        with _lending_an_agent(client, config):
            construct(client, *args, **kwargs)

    return _raising(start)


def _raising(method: Function) -> Function:
    def call(client: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(client, *args, **kwargs)
        except Exception as error:
            _annotate(client, error)
            raise

    return call


def _returning(method: Function) -> Function:
    return lambda client, *args, **kwargs: _annotate(client, method(client, *args, **kwargs))


def install(ours: type) -> None:
    """Clients of other executors behave as before."""
    for owner, name, wrapper in (
        (core_client.MPClient, "__init__", functools.partial(_starting, ours)),
        (core_client.MPClient, "ensure_alive", _raising),
        (core_client.MPClient, "_format_exception", _returning),
        (core_client.SyncMPClient, "call_utility", _raising),
    ):
        method = getattr(owner, name)
        setattr(owner, name, functools.wraps(method)(wrapper(method)))
