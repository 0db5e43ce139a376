"""What the caller asks for, checked as it is built."""

import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from .errors import SpecError
from .text import nearest

if TYPE_CHECKING:
    import torch

    from ..rank.context import RankContext

BUILT_IN_PHASES = (
    *("launch", "preflight", "device"),
    *("process_group", "warmup", "model_parallel", "custom_all_reduce"),
    "worker",
)
_LATER_STAGES = ("call", "idle", "drain", "close")
MAX_RANKS = 65536
_LONGEST_VARIABLE = 128 << 10
_UNSET: Any = None  # Typed loosely because a built spec always has a number here.
_DTYPES = ("float64", "float32", "float16", "bfloat16")
_ALL_REDUCE_MODES = ("auto", "always", "require", "off")
_DTYPE_ALIASES = {"double": "float64", "float": "float32", "half": "float16"}
_OUR_VARIABLES = re.compile("(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)")


def check_count(name: str, value: object, low: int = 1, high: int = MAX_RANKS) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise SpecError(f"{name} must be a whole number from {low} to {high}, not {value!r}")


def check_seconds(name: str, value: object, *, zero: bool = False) -> None:
    valid = isinstance(value, int | float) and (value >= 0 if zero else value > 0)
    if not valid or isinstance(value, bool):
        least = "0 or more" if zero else "above 0, or math.inf"
        raise SpecError(f"{name} must be a number of seconds, {least}, not {value!r}")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        known = ", ".join(map(repr, choices))
        hint = nearest(str(value), choices)
        raise SpecError(f"{name} must be one of {known}, not {value!r}{hint}")


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    """A group's time limits, in seconds. `math.inf` means none, and a bad one raises `SpecError`.

    Attributes:
        phase: How long a phase of the start may go without progress. A rank makes progress by
            ending the phase or by calling `ctx.progress`.
        phases: The same for single phases, by name. The `worker` phase has 1800 unless you name it.
        call: How long a running call may go without progress.
        collective: torch's own timeout on the process groups that we make; at most 20 days.
        drain: The limit on waiting for unfinished calls and messages, and then again on the close.
        heartbeat: How long a host may be silent, or a rank be stopped by a signal.
        grace: The time from SIGTERM to SIGKILL when the group is aborted.
        deadlock: How long ranks may wait for one that has finished. Infinity turns off every
            verdict of a deadlock.
        stall: How long ranks may wait for others while no operation completes.
    """

    phase: float = 300
    phases: Mapping[str, float] = field(default_factory=dict)
    call: float = 600
    collective: float = 1800
    drain: float = 30
    heartbeat: float = 10
    grace: float = 0
    deadlock: float = 3
    stall: float = math.inf

    def __post_init__(self) -> None:
        for name in ("phase", "call", "collective", "drain", "heartbeat", "deadlock", "stall"):
            check_seconds(f"timeouts.{name}", getattr(self, name))
        check_seconds("timeouts.grace", self.grace, zero=True)
        if math.isinf(self.grace):
            raise SpecError("timeouts.grace must be finite, or an abort might never end")
        if not isinstance(self.phases, Mapping):
            raise SpecError(f"timeouts.phases must map names to seconds, not {self.phases!r}")
        for name, seconds in self.phases.items():
            check_seconds(f"timeouts.phases[{name!r}]", seconds)
        object.__setattr__(self, "phases", {"worker": 1800, **self.phases})

    def for_phase(self, name: str) -> float:
        """The limit for the phase of this name."""
        return self.phases.get(name, self.phase)


@dataclass(frozen=True)
class GroupSpec:
    """The shape and settings of a group. Raises `SpecError` for a bad field.

    Attributes:
        world_size: The number of ranks, up to 65,536; by default the product of the next three.
            If it is given alone, all ranks form one tensor-parallel group.
        tensor_parallel: The size of each `ctx.tp`, whose ranks are consecutive.
        pipeline_parallel: The size of each `ctx.pp`.
        data_parallel: The size of each `ctx.dp`. A rank's number is `(dp * PP + pp) * TP + tp`.
        device: With "auto", each rank takes a GPU if torch sees any, and otherwise the CPU.
        dtype: Becomes torch's default dtype before the worker is built.
        seed: Seeds torch, NumPy and `random` on every rank before the worker is built.
        process_group: With "default", the ranks form torch's default group. "private" makes the
            groups in `ctx` and leaves the default one alone, and "none" makes no group.
        custom_all_reduce: Chooses whether sums go through shared memory. "auto" does so for
            `ctx.tp.all_reduce` where it can, "always" also for torch's own all-reduce, "require"
            fails the start where it can't, and "off" never does.
        timeouts: The time limits.
        env: Further variables for the ranks, each under 128 KiB: a mapping, or a function that
            takes a rank and returns one.
        interface: The network interface to use on every host.
        driver_rank: This rank runs on a thread of the caller, and not in a process of its own.
        share_gpus: Allows more ranks than GPUs, for development.
        record: Keeps the operation log. Without it, no deadlock or mismatch is found, and neither
            `recover=` nor `Timeouts.stall` works.
    """

    world_size: int = _UNSET
    _: KW_ONLY
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    data_parallel: int = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: "str | torch.dtype | None" = None
    seed: int | None = None
    process_group: Literal["default", "private", "none"] = "default"
    custom_all_reduce: Literal["auto", "always", "require", "off"] = "auto"
    timeouts: Timeouts = field(default_factory=Timeouts)
    env: Mapping[str, str] | Callable[[int], Mapping[str, str]] | None = None
    interface: str | None = None
    driver_rank: int | None = None
    share_gpus: bool = False
    record: bool = True

    def __post_init__(self) -> None:
        self._settle_sizes()
        check_choice("device", self.device, ("auto", "cpu", "cuda"))
        check_choice("process_group", self.process_group, ("default", "private", "none"))
        check_choice("custom_all_reduce", self.custom_all_reduce, _ALL_REDUCE_MODES)
        if self.custom_all_reduce == "require" and self.process_group == "none":
            raise SpecError('custom_all_reduce="require" needs groups, but process_group is "none"')
        if self.dtype is not None:
            check_choice("dtype", dtype_name(self.dtype), _DTYPES)
        if self.seed is not None:
            check_count("seed", self.seed, 0, 2**64 - 1)
        if self.driver_rank is not None:
            check_count("driver_rank", self.driver_rank, 0, self.world_size - 1)
        for name in ("share_gpus", "record"):
            if not isinstance(value := getattr(self, name), bool):
                raise SpecError(f"{name} must be True or False, not {value!r}")
        if not isinstance(self.timeouts, Timeouts):
            raise SpecError(f"timeouts must be a Timeouts, not {self.timeouts!r}")
        if not self.record and math.isfinite(self.timeouts.stall):
            raise SpecError("timeouts.stall needs the operation log, but record is False")
        if self.interface is not None and not (isinstance(self.interface, str) and self.interface):
            raise SpecError(f"interface must be a name such as 'eth0', not {self.interface!r}")
        if not callable(self.env):
            env_for(self, 0)

    def _settle_sizes(self) -> None:
        names = ("tensor_parallel", "pipeline_parallel", "data_parallel")
        for name in names:
            check_count(name, getattr(self, name))
        product = self.tensor_parallel * self.pipeline_parallel * self.data_parallel
        if self.world_size is _UNSET:
            check_count(f"world_size ({' * '.join(names)})", product)
            object.__setattr__(self, "world_size", product)
        check_count("world_size", self.world_size)
        if product == 1:
            object.__setattr__(self, "tensor_parallel", self.world_size)
        elif product != self.world_size:
            sizes = " * ".join(names)
            raise SpecError(f"world_size is {self.world_size}, but {sizes} is {product}")


def dtype_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def env_for(spec: GroupSpec, rank: int) -> dict[str, str]:
    """The variables that the spec adds for one rank."""
    try:
        env = spec.env(rank) if callable(spec.env) else spec.env
    except Exception as error:
        raise SpecError(f"env({rank}) raised {error!r}") from error
    if env is None:
        return {}
    if not isinstance(env, Mapping):
        raise SpecError(f"env must be a mapping, or a function that returns one, not {env!r}")
    for name, value in env.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise SpecError(f"env has {name!r}, which is not a variable's name")
        if not isinstance(value, str) or "\0" in value:
            raise SpecError(f"env[{name!r}] must be a string without NUL, not {value!r}")
        if _OUR_VARIABLES.fullmatch(name):
            raise SpecError(f"env can't set {name}: the coordinator sets it for each rank")
        try:
            size = len(f"{name}={value}".encode(sys.getfilesystemencoding(), "surrogateescape"))
        except UnicodeEncodeError as error:
            raise SpecError(f"env[{name!r}] can't be encoded: {error}") from None
        if size >= _LONGEST_VARIABLE:
            raise SpecError(f"env[{name!r}] has {size} bytes; Linux allows less than 128 KiB")
    return dict(env)


@dataclass(frozen=True)
class Phase:
    """A step that you add to the start. Every rank calls `run(ctx)`, which may be async.

    Reports call it `name`. It comes `before` or `after` the phase that you name there, and by
    default last. A bad argument raises `SpecError`.
    """

    name: str
    run: "Callable[[RankContext], Any]"
    _: KW_ONLY
    before: str | None = None
    after: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name and self.name.isprintable()):
            raise SpecError(f"a phase's name must be printable text, not {self.name!r}")
        if not callable(self.run):
            raise SpecError(f"phase {self.name!r}: run must be callable, not {self.run!r}")
        if self.before is not None and self.after is not None:
            raise SpecError(f"phase {self.name!r}: give before or after, not both")
        if self.before == "launch":
            raise SpecError(f"phase {self.name!r}: no rank exists before 'launch'")


def order_phases(phases: Iterable[Phase], timeouts: Timeouts) -> list[str]:
    """The names of all phases in the order they run. Equal anchors keep the order given."""
    names: list[str] = list(BUILT_IN_PHASES)
    last_after: dict[str, str] = {}
    for phase in phases:
        if not isinstance(phase, Phase):
            raise SpecError(f"phases must hold Phase objects, not {phase!r}")
        if phase.name in names or phase.name in _LATER_STAGES:
            raise SpecError(f"phases: the name {phase.name!r} is taken")
        if phase.before is not None:
            check_choice(f"phase {phase.name!r}: before", phase.before, tuple(names))
            names.insert(names.index(phase.before), phase.name)
        elif phase.after is not None:
            check_choice(f"phase {phase.name!r}: after", phase.after, tuple(names))
            names.insert(names.index(last_after.get(phase.after, phase.after)) + 1, phase.name)
            last_after[phase.after] = phase.name
        else:
            names.append(phase.name)
    for name in timeouts.phases:
        check_choice("a name in timeouts.phases", name, tuple(names))
    return names
