"""Asks a listed group, through whichever of its processes can answer."""

import asyncio
import contextlib
import json
from typing import Any, NamedTuple

from ...protocol.messages import QUERY_LIMIT
from ...system import procfs
from ...wire.queries import CALLER_LIMIT
from .discovery import ListedGroup, QuerySocket

_LONGEST_LINE = 1 << 30
#: An agent may first wait for the caller, and then look for itself.
_LIMIT = 2 * QUERY_LIMIT


class QueryReply(NamedTuple):
    data: dict[str, Any]
    #: Pids: the `owner` that a caller has named, and an agent's ranks.
    owner: int | None = None
    ranks: tuple[int, ...] = ()


async def _ask(to: QuerySocket, form: str, *, local: bool, patience: float) -> QueryReply | None:
    """None if it has ended, or has given no sign of life within `patience`."""
    if procfs.stats(to.pid).is_stopped:
        return None
    with contextlib.suppress(OSError, asyncio.IncompleteReadError):  # Timeouts among them.
        reader, writer = await asyncio.open_unix_connection(to.path, limit=_LONGEST_LINE)
        with contextlib.closing(writer):
            writer.write(json.dumps({"form": form, "local": local}).encode() + b"\n")
            who = json.loads(await asyncio.wait_for(reader.readuntil(), patience))
            data = json.loads(await asyncio.wait_for(reader.readuntil(), _LIMIT))
        if who["pid"] != to.pid:  # In another pid namespace, its numbers mean nothing here.
            return QueryReply(data)
        return QueryReply(data, who.get("owner"), tuple(who.get("ranks", ())))
    return None


async def ask(group: ListedGroup, form: str, patience: float = QUERY_LIMIT) -> QueryReply | None:
    """`patience` is for the last process that is left to ask."""
    if group.caller:
        limit = CALLER_LIMIT if group.agents else patience
        if reply := await _ask(group.caller, form, local=False, patience=limit):
            return reply
    if group.agents:
        return await _ask(group.agents[0], form, local=bool(group.caller), patience=patience)
    return None


async def related_pids(group: ListedGroup) -> set[int]:
    sockets = filter(None, (group.caller, *group.agents))
    asking = (_ask(each, "summary", local=True, patience=CALLER_LIMIT) for each in sockets)
    replies = filter(None, await asyncio.gather(*asking))
    return {pid for reply in replies for pid in (reply.owner, *reply.ranks) if pid}
