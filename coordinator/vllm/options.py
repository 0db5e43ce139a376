"""The executor's part of vLLM's `additional_config`. It needs no vLLM."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..model.errors import SpecError
from ..model.spec import Timeouts, check_choice

KEY = "coordinator"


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

    @classmethod
    def read(cls, additional_config: object) -> "ExecutorOptions":
        given = additional_config.get(KEY, {}) if isinstance(additional_config, Mapping) else {}
        options = cls(**_checked(f"additional_config[{KEY!r}]", given, cls))
        _checked(f"additional_config[{KEY!r}]['timeouts']", options.timeouts, Timeouts)
        if not isinstance(options.preload, list | tuple):
            raise SpecError(f"preload must be a list of module names, not {options.preload!r}")
        return options

    def limits(self, *, phase: float, call: float, drain: float) -> Timeouts:
        """Those that are given, over vLLM's own."""
        limits = Timeouts(**{"phase": phase, "call": call, "drain": drain, **self.timeouts})
        phases = {"worker": limits.phase, **self.timeouts.get("phases", {})}
        return dataclasses.replace(limits, phases=phases)
