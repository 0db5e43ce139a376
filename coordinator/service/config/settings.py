"""Turns a configuration file into what the service runs, or says what is wrong with it."""

import builtins
import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...launchers.base import Launcher
from ...launchers.hosts.launcher import Hosts
from ...launchers.local import Local
from ...launchers.ray.launchers import Ray
from ...model.errors import SpecError
from ...model.spec import GroupSpec, Timeouts, check_count, order_phases
from ...model.text import nearest, printable
from ...protocol.restarts import RestartPolicy, check_standby
from ...system.network import host_and_port
from ..modules import find_module
from ..worker import PHASES, WorkerFactory
from .files import read_token, read_toml
from .schema import Config, GroupTable, HttpTable, LauncherTable, explain

_REFERENCE = re.compile(r"([\w.-]+):\w+(\.\w+)*")
_LAUNCHER_KEYS = {
    "ray": ("address", "ranks_per_node", "resources_per_rank", "runtime_env"),
    "hosts": ("address", "nodes", "job_id", "token_file"),
}


@dataclass(frozen=True)
class ServiceSettings:
    config: Config
    spec: GroupSpec
    launcher: Launcher
    worker: WorkerFactory
    #: The address to listen on, resolved, so that what was judged is what gets bound.
    address: str
    token: str | None = field(repr=False)
    #: Loads the same file, under the same overrides.
    read_again: Callable[[], "ServiceSettings"] = field(repr=False, compare=False)

    def describe(self) -> str:
        spec, http, restart = self.spec, self.config.http, self.config.restart.given()
        standby = f", with {restart['standby']} on standby"
        lines = [
            "The configuration is valid.",
            f"worker    {self.worker.reference}({', '.join(self.worker.arguments)})",
            f"group     world_size {spec.world_size} (tp {spec.tensor_parallel}, "
            f"pp {spec.pipeline_parallel}, dp {spec.data_parallel}), device {spec.device}",
            f"launcher  {self.config.launcher.kind}",
            f"http      {url(self.address, http.port)}, {'with' if self.token else 'no'} token",
            f"restarts  {restart['max_restarts']}" + standby * bool(restart["standby"]),
        ]
        return "\n".join(map(printable, lines))


def url(address: str, port: int) -> str:
    return f"http://{host_and_port(address, port)}"


def load(path: Path, overrides: Mapping[str, Mapping[str, Any]] | None = None) -> ServiceSettings:
    """`overrides` has values by table and key; None changes nothing. Raises `SpecError`."""
    data = read_toml(path)
    for name, values in (overrides or {}).items():
        if isinstance(table := data.setdefault(name, {}), dict):
            table.update({key: value for key, value in values.items() if value is not None})
    with _within(f"{path}:"):
        try:
            config = Config.model_validate(data)
        except ValidationError as error:
            lines = list(map(printable, explain(error)))
            several = [f"{len(lines)} mistakes"] if len(lines) > 1 else []
            raise SpecError("\n  ".join([*several, *lines[:20]])) from None
        return _build(config, path.absolute().parent, partial(load, path.absolute(), overrides))


def _build(config: Config, folder: Path, again: Callable[[], ServiceSettings]) -> ServiceSettings:
    folders = tuple(dict.fromkeys([os.getcwd(), str(folder)]))
    with _within("[group]"):
        spec = _spec(config.group)
    if config.http.reply_from is not None:
        check_count("http.reply_from", config.http.reply_from, 0, spec.world_size - 1)
    with _within("[restart]"):
        restart, phases = config.restart.given(), order_phases(PHASES, spec.timeouts)
        check_standby(restart.pop("standby"), restart.pop("standby_before", None), phases[1:])
        RestartPolicy(**restart)
    with _within("worker:"):
        reference = _located(config.worker.strip(), folders)
    with _within("http.recover:"):
        recover = tuple(_exception(name, folders) for name in config.http.recover)
    with _within("[launcher]"):
        launcher = _launcher(config.launcher, folders, folder)
    unanimous = "recover" not in config.http.model_fields_set
    methods = config.http.methods
    factory = WorkerFactory(reference, config.worker_args, folders, recover, methods, unanimous)
    return ServiceSettings(config, spec, launcher, factory, *_listener(config.http, folder), again)


@contextlib.contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise SpecError(f"{place} {error}") from None


def _spec(table: GroupTable) -> GroupSpec:
    timeouts = Timeouts(**table.timeouts.given())
    order_phases(PHASES, timeouts)
    fields: dict[str, Any] = {**table.given(), "timeouts": timeouts}
    return GroupSpec(**fields)


def _located(reference: str, folders: tuple[str, ...]) -> str:
    match = _REFERENCE.fullmatch(reference)
    if match is None or match[1].endswith(".py"):
        raise SpecError(f'write "package.module:Name", as for an import, not {reference!r}')
    find_module(match[1], folders)
    return reference


def _exception(name: str, folders: tuple[str, ...]) -> str:
    if ":" in name:
        return _located(name, folders)
    types = {key: value for key, value in vars(builtins).items() if isinstance(value, type)}
    known = [key for key, value in types.items() if issubclass(value, Exception)]
    if name not in known:
        hint = nearest(name, known) or '; write others as "module:Name"'
        raise SpecError(f"{name!r} is not a built-in exception{hint}")
    return name


def _launcher(table: LauncherTable, folders: tuple[str, ...], folder: Path) -> Launcher:
    options = table.given()
    # Preloading our own module spares each restart that import.
    options["preload"] = (*table.preload, WorkerFactory.__module__)
    kind = options.pop("kind")
    for key in sorted(options.keys() - {"preload", "start_method", *_LAUNCHER_KEYS.get(kind, ())}):
        kinds = " or ".join(f'"{each}"' for each, keys in _LAUNCHER_KEYS.items() if key in keys)
        raise SpecError(f"{key} is for kind = {kinds}")
    if kind == "ray":
        return Ray(**{"address": "auto", **options})
    for name in table.preload:  # Not for Ray, whose runtime_env may install them.
        with _within("preload:"):
            find_module(name.partition(".")[0], folders)
    if kind == "local":
        return Local(**options)
    if table.address is None or table.nodes is None:
        raise SpecError('kind = "hosts" needs address and nodes, or --hosts and --nnodes')
    if table.token_file:
        options["token_file"] = folder / os.path.expanduser(table.token_file)
    return Hosts(**options)


def _listener(http: HttpTable, folder: Path) -> tuple[str, str | None]:
    """The address and the token."""
    try:
        found = socket.getaddrinfo(http.host.strip("[]"), http.port, type=socket.SOCK_STREAM)
    except (OSError, ValueError) as error:
        raise SpecError(f"http.host {http.host!r} is not an address or a name: {error}") from None
    address = str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
    if http.token_file is not None:
        with _within("http.token_file:"):
            return address, read_token(folder / os.path.expanduser(http.token_file))
    if not ipaddress.ip_address(address).is_loopback:
        raise SpecError(
            f"http.host {http.host!r} can be reached from other hosts, so it needs a token: "
            "set http.token_file, or pass --token-file"
        )
    return address, None
