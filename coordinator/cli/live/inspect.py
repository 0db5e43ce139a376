"""`coordinator inspect`: what a running group is doing, once or continuously."""

import asyncio
import json
import os
import pwd
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...model.errors import CoordinatorError, SpecError
from ...model.text import plain, shorten
from ...system import procfs
from ...system.procfs import ancestors
from ..exiting import complain
from .client import ask, related_pids
from .discovery import ListedGroup, list_groups
from .ps import describe_groups, table

_INTERVAL = 1.0
_HOME_AND_CLEAR = "\x1b[H\x1b[2J"


class InspectOptions(NamedTuple):
    pid: int | None
    group: str | None
    as_json: bool
    whole: bool
    watch: bool
    trace: Path | None


async def _with_listing(problem: str, groups: Sequence[ListedGroup]) -> str:
    listing = [shorten(line, 200) for line in table(await describe_groups(groups))]
    return "\n  ".join([problem, *listing]) if groups else problem


def _check_process(pid: int) -> None:
    if procfs.stats(pid).is_gone:
        raise CoordinatorError(f"there is no process {pid} on this host")
    if (uid := procfs.owners().get(pid)) not in (None, os.geteuid()):
        name = next((user.pw_name for user in pwd.getpwall() if user.pw_uid == uid), uid)
        raise CoordinatorError(f"process {pid} belongs to user {name}, who alone can inspect it")


async def _groups_of(pid: int, groups: Sequence[ListedGroup]) -> list[ListedGroup]:
    """The one that it is a rank of; or else those that it has started, lent an agent or owns."""
    above = ancestors(pid)
    if inside := [g for g in groups if any(agent.pid in above for agent in g.agents)]:
        return [group for group in groups if group.pid == pid] or inside
    related = await asyncio.gather(*map(related_pids, groups))
    return [
        group
        for group, pids in zip(groups, related, strict=True)
        if pid in (group.pid, *pids) or any(pid in ancestors(a.pid)[:3] for a in group.agents)
    ]


async def _choose(options: InspectOptions) -> list[ListedGroup]:
    pid, everything = options.pid, list_groups()
    groups = [group for group in everything if options.group in (None, group.id)]
    if everything and not groups:
        problem = f"no group has the id {shorten(ascii(options.group), 40)}"
        raise CoordinatorError(await _with_listing(problem, everything))
    if pid is not None:
        if not (chosen := await _groups_of(pid, groups)):
            _check_process(pid)
            problem = f"process {pid} has no running group"
            raise CoordinatorError(await _with_listing(problem, groups))
        return chosen
    if not groups:
        raise CoordinatorError("this user has no running group on this host")
    groups.sort(key=lambda group: group.caller is None)
    if len({group.id for group in groups}) == 1:
        return groups[:1]
    if len({group.pid for group in groups}) > 1:
        raise SpecError(await _with_listing("several groups are running; give a pid", groups))
    return groups


def _why_silent(group: ListedGroup) -> CoordinatorError:
    if all(each.id != group.id for each in list_groups()):
        return CoordinatorError(f"group {group.id} has ended")
    pids = [group.pid, *(agent.pid for agent in group.agents)]
    stopped = next((pid for pid in pids if procfs.stats(pid).is_stopped), None)
    if stopped not in (None, group.pid):
        return CoordinatorError(f"this host's agent of group {group.id}, pid {stopped}, is stopped")
    why = "is stopped" if stopped else "does not answer"
    return CoordinatorError(f"process {group.pid}, which has group {group.id}, {why}")


async def _fetch(group: ListedGroup, form: str) -> dict[str, Any]:
    if reply := await ask(group, form):
        return reply.data
    raise _why_silent(group)


async def _render(groups: Sequence[ListedGroup], options: InspectOptions) -> str:
    found = await asyncio.gather(*(_fetch(group, "inspection") for group in groups))
    first, *others = found = sorted(found, key=lambda each: each["state"] != "ready")
    if options.as_json:
        return json.dumps(first | {"other_groups": others})
    return "\n\n".join(plain(each["text" if options.whole else "screen"]) for each in found)


async def _watch(groups: Sequence[ListedGroup], options: InspectOptions) -> None:
    """Follows the command, through restarts of its group, until that ends."""
    pid, redraws = groups[0].pid, sys.stdout.isatty() and not options.as_json
    while not procfs.stats(pid).is_gone and (groups or options.group is None):
        try:
            text = await _render(groups, options) if groups else None
        except CoordinatorError as error:
            text = None
            complain(str(error))
        if text and redraws:
            columns, lines = shutil.get_terminal_size()
            shown = (shorten(line, max(columns, 4)) for line in text.split("\n")[: lines - 1])
            print(_HOME_AND_CLEAR + "\n".join(shown), flush=True)
        elif text:
            print(text, end="\n" if options.as_json else "\n\n", flush=True)
        await asyncio.sleep(_INTERVAL)
        groups = [each for each in list_groups() if each.pid == pid]
        groups = [each for each in groups if options.group in (None, each.id)]
    complain(f"process {pid} has ended" if options.group is None else "the group has ended")


async def _trace(groups: Sequence[ListedGroup], file: Path) -> None:
    if len(groups) > 1:
        raise SpecError(await _with_listing("a trace is of one group; give --group", groups))
    trace = await _fetch(groups[0], "trace")
    if not (count := sum(event["ph"] == "X" for event in trace["traceEvents"])):
        raise CoordinatorError(f"group {groups[0].id} has recorded no operation")
    try:
        file.write_text(json.dumps(trace))
    except OSError as error:
        raise SpecError(f"--trace {file}: can't write a file there: {error.strerror}") from None
    complain(f"wrote {count} operations to {file}; open it in Perfetto")


async def _inspect(options: InspectOptions) -> None:
    groups = await _choose(options)
    if options.trace:
        await _trace(groups, options.trace)
    if options.watch:
        await _watch(groups, options)
    elif options.as_json or not options.trace:
        print(await _render(groups, options))


def inspect_groups(options: InspectOptions) -> None:
    if options.watch and options.trace:
        raise SpecError("give --watch or --trace, not both")
    asyncio.run(_inspect(options))
