"""Finds this user's groups on this host, by the descriptors that their processes hold."""

import contextlib
import errno
import os
import socket
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...system import procfs
from ...system.syscalls import peer_of
from ...wire.queries import FOLDERS, NAME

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
    #: For a watched job it is the launcher, and its observer stands for the caller.
    pid: int
    caller: QuerySocket | None
    agents: tuple[QuerySocket, ...]


def _is_served_by(path: str, pid: int) -> bool:
    """Whether that very process listens there. A fork of it has only a copy of the socket."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.setblocking(False)
        if error := sock.connect_ex(path):
            return error == errno.EAGAIN  # It has long been stopped, and its queue is full.
        return peer_of(sock) == (pid, os.geteuid())


def _sockets() -> Iterator[QuerySocket]:
    for pid in (pid for pid, user in procfs.owners().items() if user == os.geteuid()):
        for path, target in procfs.descriptors(pid):
            if (named := NAME.search(target)) and _is_served_by(path, pid):
                yield QuerySocket(named[2], named[1], pid, path)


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
    listed = []
    for found in _sockets():
        if found.role.startswith("watch"):
            listed.append(ListedGroup(found.group, int(found.role[5:]), found, ()))
        else:
            by_group[found.group].append(found)
    for id, sockets in by_group.items():
        caller = next((each for each in sockets if each.role == "caller"), None)
        own = tuple(each for each in sockets if caller and each.role == "agent")
        listed += [ListedGroup(id, caller.pid, caller, own)] if caller else []
        for agent in set(sockets) - {caller, *own}:
            # Above an agent is its keeper, and above that whoever started them.
            if started_by := procfs.ancestors(agent.pid)[:3]:
                listed.append(ListedGroup(id, started_by[-1], None, (agent,)))
    return sorted(listed, key=lambda group: group.pid)
