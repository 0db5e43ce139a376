"""`coordinator check`: start a group, prove its collectives, close it."""

import contextlib
import json
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..diagnosis.report.timeline import timeline
from ..job.exits import FAILED
from ..job.signals import SignalRouter
from ..launchers.base import Launcher
from ..launchers.hosts.launcher import DEFAULT_JOB_ID, Hosts
from ..launchers.local import Local
from ..launchers.ray.launchers import Ray
from ..model.durations import option_seconds
from ..model.errors import GroupError, SpecError
from ..model.spec import BUILT_IN_PHASES, GroupSpec, Phase, Timeouts, check_count, check_seconds
from ..model.status import Status
from ..rank.startup.collective_checks import check_collectives, check_messages
from ..system.addresses import parse_address
from ..testing.faults import Fault
from ..testing.injection import start
from .check_display import Display, choose_display, summary
from .exiting import complain, report, stop_signals

_CHECK_PHASE = "collectives"
_PHASE_SECONDS = 120
#: Somebody is watching an injected fault, and knows that it won't pass.
_INJECTED_SECONDS = 5
#: `launch` is left out: it imports torch, which may well take longer than that.
_QUICK_PHASES = (*BUILT_IN_PHASES[1:], _CHECK_PHASE)


def read_faults(texts: Iterable[str]) -> list[Fault]:
    try:
        faults = [Fault.parse(text) for text in texts]
    except SpecError as error:
        raise SpecError(f"--inject: {error}") from None
    if any(fault.phase is None for fault in faults):
        raise SpecError("--inject takes a phase: there is no worker here to call")
    return faults


def limits(timeout: str | None, faults: Sequence[Fault]) -> Timeouts:
    seconds = _PHASE_SECONDS if timeout is None else option_seconds("--timeout", timeout)
    check_seconds("--timeout", seconds)
    chosen: dict[str, Any] = {"phases": {"worker": seconds}, "call": seconds}
    for fault in faults if timeout is None else ():
        if fault.kind == "stop":
            chosen["heartbeat"] = _INJECTED_SECONDS
        elif fault.kind == "hang" and fault.phase == "close":
            chosen["drain"] = _INJECTED_SECONDS
        elif fault.kind == "hang" and fault.phase in _QUICK_PHASES:
            chosen["phases"][fault.phase] = _INJECTED_SECONDS
    return Timeouts(phase=seconds, **chosen)


def choose_launcher(
    ray: str | None,
    ranks_per_node: int | None,
    hosts: str | None,
    nodes: int | None,
    job_id: str,
    token_file: Path | None,
) -> Launcher:
    if ray is None and ranks_per_node is not None:
        raise SpecError("--ranks-per-node needs --ray")
    if hosts is None:
        if nodes is not None or token_file or job_id != DEFAULT_JOB_ID:
            raise SpecError("--nnodes, --job-id and --token-file need --hosts")
        return Local() if ray is None else Ray(ray, ranks_per_node=ranks_per_node)
    if ray is not None:
        raise SpecError("give --ray or --hosts, not both")
    if nodes is None:
        raise SpecError("--hosts needs --nnodes")
    check_count("--nnodes", nodes)
    parse_address("--hosts", hosts)
    return Hosts(hosts, nodes, job_id=job_id, token_file=token_file)


def check_group(
    spec: GroupSpec, launcher: Launcher, faults: Sequence[Fault], trace: Path | None, as_json: bool
) -> int:
    """Returns the exit status."""
    progress = Display() if as_json else choose_display()
    phases = [Phase(_CHECK_PHASE, check_collectives)]
    starting = start(spec, faults=faults, phases=phases, launcher=launcher, on_event=progress.tell)
    if trace is not None:
        _write(trace, "")
    outcome: dict[str, Any] = {"ok": False, "proved": {}}
    signals = SignalRouter(stop_signals(), complain)

    async def prove() -> int:
        began = time.monotonic()
        signals.speak_for(launcher)
        try:
            async with starting as group:
                outcome["proved"] = (await group.call(check_messages))[0]
        except GroupError:
            return FAILED
        finally:
            outcome["seconds"] = time.monotonic() - began
        outcome["ok"] = True
        return 0

    # What the ranks print, such as NCCL's debug lines, must not end up inside the JSON.
    aside = contextlib.redirect_stdout(sys.stderr) if as_json else contextlib.nullcontext()
    with aside, progress.showing(starting.status):
        exit_status = signals.run(prove())
    with contextlib.suppress(BrokenPipeError):  # The status is the group's, whoever is reading.
        _conclude(starting.status(), outcome, trace, as_json)
    return exit_status


def _conclude(status: Status, outcome: dict[str, Any], trace: Path | None, as_json: bool) -> None:
    if trace is not None:
        _write(trace, json.dumps(timeline(status)))
    if as_json:
        print(json.dumps({**outcome, **status.to_dict()}, indent=2))
    elif outcome["ok"]:
        print("\n".join(summary(status, outcome["proved"], outcome["seconds"])))
    elif status.error is not None:
        report(status.error.to_dict())


def _write(trace: Path, text: str) -> None:
    try:
        trace.write_text(text)
    except OSError as error:
        raise SpecError(f"--trace: can't write {trace}: {error.strerror}") from None
