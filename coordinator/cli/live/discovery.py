"""Finds this user's groups on this host, by the descriptors that their processes hold."""

import contextlib
import os
import socket
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...system import procfs
from ...wire.queries import FOLDERS, NAME, peer_of

#: A socket's file has a name for a moment only. One that is older was left by a kill just then.
_STALE = 10.0


class QuerySocket(NamedTuple):
    group: str
    role: str
    pid: int
    path: str


class ListedGroup(NamedTuple):
    """A group, under one command that has a part in it."""

    id: str
    #: The caller; or where that is elsewhere, the command that joined, or Ray's actor.
    pid: int
    caller: QuerySocket | None
    agents: tuple[QuerySocket, ...]


def ancestors(pid: int) -> list[int]:
    """From the process itself on."""
    found = []
    while pid and (fields := procfs.stat_fields(pid)):
        found.append(pid)
        pid = int(fields[1])
    return found


def _sockets_of(pid: int) -> Iterator[QuerySocket]:
    folder = f"/proc/{pid}/fd"
    for fd in os.listdir(folder):
        with contextlib.suppress(OSError):  # Closed since the listing, or no longer listening.
            if named := NAME.search(os.readlink(path := f"{folder}/{fd}")):
                with socket.socket(socket.AF_UNIX) as sock:
                    sock.setblocking(False)
                    with contextlib.suppress(BlockingIOError):  # Long stopped, its queue is full.
                        sock.connect(path)
                        if peer_of(sock) != (pid, os.geteuid()):  # A fork has only a copy.
                            continue
                yield QuerySocket(named[2], named[1], pid, path)


def _sockets() -> Iterator[QuerySocket]:
    for entry in os.scandir("/proc"):
        with contextlib.suppress(OSError):  # It has ended, or may not be looked into.
            if entry.name.isdecimal() and entry.stat().st_uid == os.geteuid():
                yield from _sockets_of(int(entry.name))


def _remove_stale() -> None:
    for folder in FOLDERS:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:  # There may be none.
            for entry in (each for each in entries if NAME.fullmatch(each.name)):
                with contextlib.suppress(OSError):  # Its maker has unlinked it since.
                    found = entry.stat(follow_symlinks=False)
                    if found.st_uid == os.geteuid() and time.time() - found.st_mtime > _STALE:
                        os.unlink(entry.path)


def list_groups() -> list[ListedGroup]:
    """By pid, and in one process by descriptor."""
    _remove_stale()
    by_group: dict[str, list[QuerySocket]] = defaultdict(list)
    for found in _sockets():
        by_group[found.group].append(found)
    listed = []
    for id, sockets in by_group.items():
        caller = next((each for each in sockets if each.role == "caller"), None)
        own = tuple(each for each in sockets if caller and each.role == "agent")
        listed += [ListedGroup(id, caller.pid, caller, own)] if caller else []
        for agent in set(sockets) - {caller, *own}:
            # Above an agent is its keeper, and above that whoever started them.
            if started_by := ancestors(agent.pid)[:3]:
                listed.append(ListedGroup(id, started_by[-1], None, (agent,)))
    return sorted(listed, key=lambda group: group.pid)


def command_of(pid: int) -> str:
    return " ".join(filter(None, procfs.read(f"/proc/{pid}/cmdline").split("\0"))).strip()
