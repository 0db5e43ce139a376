"""The agent's side of its templates, and the choice of one that fits an environment."""

import asyncio
import pickle
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...diagnosis.evidence import HostFailed, RankError
from ...model.text import describe_exit
from ..children import Children
from ..output import OutputPipe
from .template import DATAGRAM, SpawnOrder, TemplateReady, TemplateSpec
from .template_process import TemplateProcess

#: Native code reads these as it loads, where the template can't see it happen.
_READ_NATIVELY = (
    *("PYTHON", "LD_", "GLIBC_", "MALLOC_", "LANG", "LC_", "TZ"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "NPY_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "DNNL_", "ONEDNN_"),
)
_KEPT = 3


class HostError(Exception):
    def __init__(self, report: HostFailed) -> None:
        super().__init__(report.message)
        self.report = report


class Template:
    """A template process, from its start until it has died or become a rank."""

    def __init__(self, children: Children, process: TemplateProcess) -> None:
        self.spec, self.env, self.pid, self._control, _ = process
        self.ready = TemplateReady(None, frozenset())
        self.death: HostFailed | None = None
        self.on_death: Callable[[HostFailed], None] = lambda _: None
        self._children = children
        self._replies: asyncio.Queue[Any] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self.output = OutputPipe(process.output, lambda _: None)
        children.watch(self.pid, self._died)
        self._loop.add_reader(self._control, self._read)

    def conflicting_variable(self, env: Mapping[str, str]) -> str | None:
        """A variable that would have made the imports go differently under `env`."""
        for name in sorted(env.keys() | self.env.keys()):
            matters = name in self.ready.read or name.startswith(_READ_NATIVELY)
            if matters and env.get(name) != self.env.get(name):
                return name
        return None

    async def loaded(self) -> None:
        self.ready = await self._reply()

    async def make(self, order: SpawnOrder, fds: Sequence[int]) -> list[int]:
        """Returns pids only when they are our children: their parent must not change later."""
        try:
            socket.send_fds(self._control, [pickle.dumps(order)], fds)
        except ConnectionError:
            await self._reply()  # It has died; this raises with its status.
        if not order.fork:
            return [self.pid]
        pids = list(await self._reply())
        await self._reply()  # HandedOver
        return pids

    def discard(self) -> None:
        self.on_death = lambda _: None
        self._children.signal(self.pid, signal.SIGKILL)
        self.close()

    def close(self) -> None:
        if self._control.fileno() >= 0:
            self._loop.remove_reader(self._control)
            self._control.close()
        self.output.close()

    async def _reply(self) -> Any:
        reply = await self._replies.get()
        if isinstance(reply, RankError):
            reply = HostFailed("exception", "could not start ranks", reply)
        if isinstance(reply, HostFailed):
            raise HostError(reply)
        return reply

    def _read(self) -> None:
        try:
            data = self._control.recv(DATAGRAM)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self._replies.put_nowait(pickle.loads(data))
        else:
            self._loop.remove_reader(self._control)

    def _died(self, status: int) -> None:
        if self._control.fileno() >= 0:  # One that was discarded has nothing more to say.
            self._read()
        self.close()
        message = f"the template process {describe_exit(status)}"
        self.death = HostFailed("exit", message, None, status, tuple(self.output.tail))
        self._replies.put_nowait(self.death)
        self.on_death(self.death)


class TemplatePool:
    """The templates kept warm, most recently used last."""

    def __init__(self, children: Children, early: TemplateProcess | None) -> None:
        self._children = children
        self._warm: list[Template] = []
        #: Started ahead of the first group, and perhaps still importing.
        self._early = early and Template(children, early)
        children.reap()  # It may have died before there was a handler for that.

    @property
    def pids(self) -> set[int]:
        return {each.pid for each in (*self._warm, self._early) if each and not each.death}

    def take_early(self) -> Template | None:
        early, self._early = self._early, None
        return early

    def take(self, spec: TemplateSpec, env: Mapping[str, str]) -> Template | None:
        """Only one that has served a whole launch comes back, through `keep`."""
        self._children.reap()
        self._warm = [template for template in self._warm if not template.death]
        for template in self._warm:
            if template.spec.preload == spec.preload and not template.conflicting_variable(env):
                self._warm.remove(template)
                return template
        return None

    def keep(self, template: Template) -> None:
        self._warm.append(template)
        if len(self._warm) > _KEPT:
            self._warm.pop(0).discard()
