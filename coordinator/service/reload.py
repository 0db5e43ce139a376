"""Reads the configuration file again, and replaces the group with one that has its worker."""

import asyncio
from collections.abc import Callable, Iterator

from ..control.supervision.supervisor import Supervisor
from ..model.errors import GroupError
from ..system.executors import in_thread
from .config.schema import Config, ConfigTable
from .config.settings import ServiceSettings
from .logs import log
from .modules import refuse_imports

#: Beside `worker` and `worker_args`.
_RELOADED = ("http.methods", "http.recover")


class Reloader:
    def __init__(
        self, supervisor: Supervisor, settings: ServiceSettings, count: Callable[[str], None]
    ) -> None:
        """`count` gets each reload's outcome."""
        self._supervisor, self._settings, self._count = supervisor, settings, count
        self.wanted = asyncio.Event()

    async def run(self) -> None:
        """A reload gives way to the next, which may be the cure for its hang."""
        await self.wanted.wait()
        while True:
            self.wanted.clear()
            reloading = asyncio.create_task(self._reload_and_report())
            try:
                await self.wanted.wait()
            finally:
                reloading.cancel()

    async def _reload_and_report(self) -> None:
        log.info("reloading")
        try:
            await self._reload()
        except Exception as error:
            cause = error.summary if isinstance(error, GroupError) else str(error)
            log.error("not reloaded", cause=cause)
            self._count("failed")
        else:
            log.info("reloaded")
            self._count("done")

    async def _reload(self) -> None:
        new = await in_thread("reload", self._settings.read_again)
        if ignored := list(_unreloadable_changes(self._settings.config, new.config)):
            log.warning("these changes need a new start of the service", keys=ignored)
        refuse_imports(new.worker.package)
        await self._supervisor.replace(worker=new.worker)


def _unreloadable_changes(old: Config, new: Config) -> Iterator[str]:
    for name, table in old:
        if isinstance(table, ConfigTable):
            keys = (key for key, value in table if value != getattr(getattr(new, name), key))
            yield from (f"{name}.{key}" for key in keys if f"{name}.{key}" not in _RELOADED)
