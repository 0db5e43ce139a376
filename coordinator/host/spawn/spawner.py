"""Makes one group's processes on this host: by forking where that is safe, else by spawning."""

import contextlib
import socket
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ...diagnosis.evidence import HostFailed
from ...model.text import describe_exit
from ...protocol.messages import Launch, Notice
from ...system import log
from .. import environment
from ..children import Children
from ..rank_handles import ChildRank
from ..uplink import Uplink
from .template import BATCH, SpawnOrder, TemplateSpec
from .template_pool import HostError, Template, TemplatePool
from .template_process import start_template


class ProcessRequest(NamedTuple):
    """A process to make: a rank's, or the store's on its listening socket."""

    owner: ChildRank | socket.socket
    env: Mapping[str, str]


class Spawner:
    def __init__(
        self, launch: Launch, children: Children, templates: TemplatePool, uplink: Uplink
    ) -> None:
        self._launch, self._children, self._templates = launch, children, templates
        self._uplink = uplink
        self._spec = TemplateSpec(launch.cwd, launch.path, launch.preload)
        #: Discarded at the end of the group, unlike the one that is kept warm.
        self._transient: list[Template] = []
        self._warm: Template | None = None
        #: Whether each process that has been made is the store.
        self._made: dict[int, bool] = {}

    async def make(self, wanted: Sequence[ProcessRequest]) -> None:
        if not wanted:
            return
        if self._launch.start_method != "spawn":
            template = await self._template(wanted)
            obstacle = self._obstacle(template, wanted)
            if obstacle is None:
                for start in range(0, len(wanted), BATCH):
                    await self._order(template, wanted[start : start + BATCH], fork=True)
            self._keep(template)
            if obstacle is None:
                return
            if self._launch.start_method == "fork":
                message = f'start_method is "fork", but {obstacle}'
                raise HostError(HostFailed("exception", message))
            self._uplink.send(Notice(None, f"spawning ranks instead of forking them: {obstacle}"))
        for each, template in [(each, self._start(each.env)) for each in wanted]:
            await template.loaded()
            await self._order(template, [each], fork=False)

    def helpers(self) -> dict[int, str]:
        """The processes other than ranks that the group depends on now, by pid."""
        templates = (each.pid for each in self._transient if each.pid not in self._made)
        store = (pid for pid, is_store in self._made.items() if is_store)
        return dict.fromkeys(templates, "the template process") | dict.fromkeys(store, "the store")

    def close(self) -> None:
        for template in self._transient:
            template.discard()
        if self._warm:
            self._warm.output.catch_up()
            self._warm.on_death = lambda _: None
            self._warm.output.emit, self._warm.output.is_congested = lambda _: None, bool

    def _start(self, env: Mapping[str, str]) -> Template:
        return self._use(Template(self._children, start_template(self._spec, env)))

    def _use(self, template: Template) -> Template:
        template.output.emit = partial(self._uplink.output, None, "stderr")
        template.output.is_congested = self._uplink.is_congested
        self._transient.append(template)
        return template

    async def _template(self, wanted: Sequence[ProcessRequest]) -> Template:
        shared = environment.in_common(each.env for each in wanted)
        if early := self._templates.take_early():
            if await self._fits(self._use(early), shared):
                return early
            self._transient.remove(early)
            early.discard()
        if template := self._templates.take(self._spec, shared):
            return self._use(template)
        template = self._start(shared)
        await template.loaded()
        return template

    @staticmethod
    async def _fits(early: Template, env: Mapping[str, str]) -> bool:
        if not (name := early.conflicting_variable(env)):
            try:
                await early.loaded()
            except HostError as error:  # The caller may have changed its path. Or it comes again.
                log.debug("the early template failed", error=error)
                return False
        if name := name or early.conflicting_variable(env):
            log.debug("the early template does not fit", variable=name)
        return not (name or early.death)

    def _keep(self, template: Template) -> None:
        if template.death:
            raise HostError(template.death)
        self._transient.remove(template)
        self._templates.keep(template)
        self._warm, template.on_death = template, self._uplink.send

    @staticmethod
    def _obstacle(template: Template, wanted: Sequence[ProcessRequest]) -> str | None:
        names = (template.conflicting_variable(each.env) for each in wanted)
        name = next(filter(None, names), None)
        differs = name and f"{name} differs between ranks, and an import depends on it"
        return template.ready.hazard or differs

    async def _order(
        self, template: Template, batch: Sequence[ProcessRequest], *, fork: bool
    ) -> None:
        with self._children.expecting(), contextlib.ExitStack() as closing:
            fds: list[int] = []
            roles: list[int | None] = []
            for owner, _ in batch:
                if isinstance(owner, ChildRank):
                    fds += owner.open_descriptors(closing)
                    roles.append(owner.rank)
                else:
                    fds.append(owner.fileno())
                    roles.append(None)
            pids = await template.make(SpawnOrder(tuple(roles), fork), fds)
            log.debug("started", ranks=roles, pids=pids, forked=fork, template=template.pid)
            for (owner, _), pid in zip(batch, pids, strict=True):
                on_exit: Callable[[int], None] = self._store_died
                if isinstance(owner, ChildRank):
                    owner.pid, owner.alive, on_exit = pid, True, owner.exited
                    owner.initial_env = template.env
                self._made[pid] = not isinstance(owner, ChildRank)
                self._children.watch(pid, on_exit)

    def _store_died(self, status: int) -> None:
        message = f"the store's process {describe_exit(status)}"
        self._uplink.send(HostFailed("exit", message, None, status))
