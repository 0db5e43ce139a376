"""The executor's part of vLLM's `additional_config`. It needs no vLLM."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..model.errors import SpecError
from ..model.spec import Timeouts, check_choice, check_count, check_seconds
from ..protocol.restarts import RestartPolicy

KEY = "coordinator"
_SETTING = re.compile(r"Timeouts\.phases\['(\w+)'\]|Timeouts\.(\w+)|GroupSpec\.(interface)")
#: What only a program that starts a group itself can do.
_OUT_OF_REACH = re.compile(r" or call ctx\.progress\(\)| If a later call completes it, .*")


def in_vllms_terms(hint: str) -> str:
    """A hint, with each setting spelt as `--additional-config` takes it."""

    def spelt(match: re.Match[str]) -> str:
        phase, timeout, interface = match.groups()
        limits = {"phases": {phase: "SECONDS"}} if phase else {timeout: "SECONDS"}
        setting = {interface: "NAME"} if interface else {"timeouts": limits}
        return f"--additional-config '{json.dumps({KEY: setting})}'".replace('"SECONDS"', "SECONDS")

    return _SETTING.sub(spelt, _OUT_OF_REACH.sub("", hint))


def _checked(where: str, given: object, kind: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise SpecError(f"{where} must be a mapping, not {given!r}")
    for name in given:
        check_choice(f"a key of {where}", name, tuple(f.name for f in dataclasses.fields(kind)))
    return given


@dataclass(frozen=True)
class ExecutorOptions:
    """The spec and the launcher check the values."""

    timeouts: Mapping[str, Any] = field(default_factory=dict)
    record: bool = True
    interface: str | None = None
    preload: Sequence[str] = ()
    start_method: Literal["auto", "fork", "spawn"] = "auto"
    ray_address: str | None = None
    #: None for the default, which holds only for a vLLM that recovery is tested with.
    max_restarts: float | None = None
    backoff: float = 1
    max_backoff: float = 30
    reset_after: float = 600
    standby: int = 0
    harmless_calls: Sequence[str] = ()
    unhealthy_after: float = 30

    @classmethod
    def read(cls, additional_config: object) -> "ExecutorOptions":
        given = additional_config.get(KEY, {}) if isinstance(additional_config, Mapping) else {}
        options = cls(**_checked(f"additional_config[{KEY!r}]", given, cls))
        _checked(f"additional_config[{KEY!r}]['timeouts']", options.timeouts, Timeouts)
        if not isinstance(options.preload, list | tuple):
            raise SpecError(f"preload must be a list of module names, not {options.preload!r}")
        names = options.harmless_calls
        if not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
            raise SpecError(f"harmless_calls must be a list of the worker's methods, not {names!r}")
        options.restart_policy()
        check_count("standby", options.standby, 0, 1)
        if options.standby and options.max_restarts == 0:
            raise SpecError("a standby takes over by a restart, so max_restarts must not be 0")
        check_seconds("unhealthy_after", options.unhealthy_after)
        return options

    def restart_policy(self) -> RestartPolicy:
        most = 3 if self.max_restarts is None else self.max_restarts
        return RestartPolicy(most, self.backoff, self.max_backoff, self.reset_after)

    def limits(self, *, phase: float, call: float, drain: float) -> Timeouts:
        """Those that are given, over vLLM's own."""
        limits = Timeouts(**{"phase": phase, "call": call, "drain": drain, **self.timeouts})
        phases = {"worker": limits.phase, **self.timeouts.get("phases", {})}
        return dataclasses.replace(limits, phases=phases)
