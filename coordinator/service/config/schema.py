"""The keys of the configuration file, and the spellings that their values may have.

Files outlive releases, so a spelling that was once taken stays.
A key that defaults to None here takes its default, and its range, from the library.
"""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, ValidationError

from ...model.durations import seconds
from ...model.text import nearest, shorten


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _switch(value: Any) -> Any:
    return "off" if value is False else _word(value)


def _variable(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _listed(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _restarts(value: Any) -> float:
    text = str(value).strip().lower().removesuffix(".0")
    if text in ("inf", "unlimited"):
        return math.inf
    if not text.isdecimal():
        raise ValueError('must be a whole number from 0, or "unlimited"')
    return int(text)


Count = Annotated[int, BeforeValidator(_number)]
Seconds = Annotated[float, BeforeValidator(seconds)]
Word = Annotated[str, BeforeValidator(_word)]
Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Variables = dict[str, Annotated[str, BeforeValidator(_variable)]]


class ConfigTable(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None}


class TimeoutsTable(ConfigTable):
    phase: Seconds | None = None
    phases: dict[str, Seconds] | None = None
    call: Seconds | None = None
    collective: Seconds | None = None
    drain: Seconds | None = None
    heartbeat: Seconds | None = None
    grace: Seconds | None = None
    deadlock: Seconds | None = None
    stall: Seconds | None = None


class GroupTable(ConfigTable):
    world_size: Count | None = None
    tensor_parallel: Count | None = None
    pipeline_parallel: Count | None = None
    data_parallel: Count | None = None
    device: Word | None = None
    dtype: Word | None = None
    seed: Count | None = None
    process_group: Word | None = None
    custom_all_reduce: Annotated[str, BeforeValidator(_switch)] | None = None
    interface: str | None = None
    share_gpus: bool | None = None
    record: bool | None = None
    env: Variables | None = None
    timeouts: TimeoutsTable = TimeoutsTable()


class LauncherTable(ConfigTable):
    kind: Annotated[Literal["local", "hosts", "ray"], BeforeValidator(_word)] = "local"
    preload: Names = ()
    start_method: Word | None = None
    address: str | None = None
    nodes: Count | None = None
    job_id: str | None = None
    token_file: Path | None = None
    ranks_per_node: Count | None = None
    resources_per_rank: dict[str, Annotated[float, BeforeValidator(_number)]] | None = None
    runtime_env: dict[str, Any] | None = None


class HttpTable(ConfigTable):
    host: Annotated[Word, Field(min_length=1)] = "127.0.0.1"
    port: Annotated[Count, Field(ge=0, le=65535)] = 8470
    token_file: Path | None = None
    methods: Names | None = None
    recover: Names = ("ValueError", "TypeError")
    max_body: Annotated[ByteSize, BeforeValidator(_number), Field(gt=0)] = ByteSize(1 << 20)
    max_queued: Annotated[Count, Field(ge=1)] = 256
    client_timeout: Annotated[Seconds, Field(gt=0, allow_inf_nan=False)] = 30
    reply_from: Count | None = None
    require_equal_replies: bool = False
    serial_streams: bool = False
    retries: Annotated[Count, Field(ge=0, le=100)] = 0


class RestartTable(ConfigTable):
    max_restarts: Annotated[int | float, BeforeValidator(_restarts)] | None = None
    backoff: Seconds = 1
    max_backoff: Seconds = 30
    reset_after: Seconds = 600
    standby: Count = 0
    standby_before: Word | None = None

    def given(self) -> dict[str, Any]:
        return {"max_restarts": 3 if self.standby else 0} | super().given()


class LogTable(ConfigTable):
    format: Annotated[Literal["text", "json"], BeforeValidator(_word)] = "text"
    level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_word)] = "info"


class Config(ConfigTable):
    worker: str
    worker_args: dict[str, Any] = Field(default_factory=dict)
    group: GroupTable = GroupTable()
    launcher: LauncherTable = LauncherTable()
    http: HttpTable = HttpTable()
    restart: RestartTable = RestartTable()
    log: LogTable = LogTable()


def explain(error: ValidationError) -> list[str]:
    """One line for each mistake."""
    return [_explain(problem) for problem in error.errors()]


def _explain(problem: Mapping[str, Any]) -> str:
    path = tuple(map(str, problem["loc"]))
    key = shorten(".".join(path), 100)
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key!r}{_suggest(path)}"
    if problem["type"] == "missing":
        return 'worker is missing: put worker = "module:Class" above the first [table]'
    wanted = _WANTED.get(problem["type"].partition("_")[0]) or problem["msg"]
    wanted = wanted.removeprefix("Value error, ").replace("Input should", "must")
    return f"{key} {wanted}, not {shorten(repr(problem['input']), 60)}"


#: By the first word of pydantic's name for the problem.
_WANTED = {
    "int": "must be a whole number",
    "float": "must be a number",
    "bool": "must be true or false",
    "model": "must be a table",
    "dict": "must be a table",
    "tuple": "must be a list of names",
    "string": "must be text in quotes",
    "path": "must be a file's name in quotes",
    "byte": 'must be a size, such as 65536 or "4MiB"',
}


def _keys(table: type[ConfigTable], above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for name, field in table.model_fields.items():
        yield (*above, name)
        if isinstance(field.default, ConfigTable):
            yield from _keys(type(field.default), (*above, name))


def _suggest(path: tuple[str, ...]) -> str:
    name = path[-1].lower().replace("-", "_")
    siblings = [key[-1] for key in _keys(Config) if key[:-1] == path[:-1]]
    homes = {key[-1]: ".".join(key[:-1]) for key in _keys(Config)}
    if name in homes and name not in siblings:
        return (
            f" (it belongs {f'in [{homes[name]}]' if homes[name] else 'above the first [table]'})"
        )
    return nearest(name, siblings) or f" (known here: {', '.join(siblings)})"
