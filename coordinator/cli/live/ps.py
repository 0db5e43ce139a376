"""`coordinator ps`: a line for each of this user's groups on this host."""

import asyncio
import json
import shutil
import sys
from collections.abc import Sequence
from typing import Any

from ...model.text import printable, shorten
from ...system.procfs import command_of
from .client import ask
from .discovery import ListedGroup, list_groups

_COLUMNS = ("pid", "group", "size", "state", "doing", "command")
_PATIENCE = 1.0
_LONGEST_DOING = 70


async def _row(group: ListedGroup) -> dict[str, Any]:
    silent = {"group": group.id, "size": None, "state": "unknown", "doing": "does not answer"}
    reply, command = await ask(group, "summary", _PATIENCE), command_of(group.pid)
    if reply and reply.owner and reply.owner != group.pid:
        command += f" (owner {reply.owner}: {command_of(reply.owner)})"
    return {"pid": group.pid, **(reply.data if reply else silent), "command": command}


async def describe_groups(groups: Sequence[ListedGroup]) -> list[dict[str, Any]]:
    """Less those that have ended meanwhile."""
    rows = await asyncio.gather(*map(_row, groups))
    if all(row["size"] for row in rows):
        return rows
    alive = {(group.id, group.pid) for group in list_groups()}
    return [row for row in rows if (row["group"], row["pid"]) in alive]


def table(rows: Sequence[dict[str, Any]]) -> list[str]:
    cells = [[name.upper() for name in _COLUMNS]]
    for row in rows:
        *facts, command = (printable(str(row[name] or "?")) for name in _COLUMNS)
        cells.append([*(shorten(fact, _LONGEST_DOING) for fact in facts), command])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def show_groups(as_json: bool) -> None:
    rows = asyncio.run(describe_groups(list_groups()))
    if as_json:
        print(json.dumps(rows))
        return
    width = max(shutil.get_terminal_size().columns, 120) if sys.stdout.isatty() else 1000
    print("\n".join(shorten(line, width) for line in table(rows)))
