"""The socket on which a live group answers `coordinator ps` and `coordinator inspect`.

It is bound to a file that is unlinked at once, and reached through the /proc link of a descriptor
for that file. So it goes with its process, and it can be found from another network or mount
namespace, which neither an abstract socket nor a file could. Only the same user is answered.

A query is a line of JSON. Its answer is two: one at once, and then what was asked for.
"""

import asyncio
import contextlib
import json
import os
import re
import socket
from collections.abc import AsyncGenerator, Callable
from functools import partial

from ..system import log
from ..system.syscalls import is_same_user
from .acceptor import Acceptor
from .channel import hang_up

#: Gets the form that is wanted, and whether to leave the caller alone.
Answerer = Callable[[str, bool], AsyncGenerator[bytes, None]]
FORMS = ("summary", "inspection", "trace")
#: The second is for a read-only root. Not TMPDIR, which on a cluster may be a network's.
FOLDERS = ("/tmp", "/dev/shm")
#: The role of who answers: the caller, or an agent. A "node" is the agent of a command that has
#: joined. The observer of a watched job adds the pid of the job's command to its role.
NAME = re.compile(r"coordinator-inspect\.(caller|agent|node|watch\d+)\.(\w+)\.\w+")
#: How long a caller has to show that it can answer. It may be stopped, or hold its GIL.
CALLER_LIMIT = 0.5
#: For a whole exchange, and the most that go on at once.
_LIMIT, _MOST = 30.0, 16


def _listen(role: str, group: str, closing: contextlib.ExitStack) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    closing.callback(hang_up, listener)
    os.fchmod(listener.fileno(), 0o600)
    folder = next((each for each in FOLDERS if os.access(each, os.W_OK)), FOLDERS[0])
    listener.bind(path := f"{folder}/coordinator-inspect.{role}.{group}.{os.urandom(8).hex()}")
    try:
        listener.listen(4096)
        closing.callback(os.close, os.open(path, os.O_PATH))
    finally:
        os.unlink(path)
    return listener


async def _answer(answerer: Answerer, sock: socket.socket) -> None:
    if not is_same_user(sock):
        return
    loop, line = asyncio.get_running_loop(), b""
    with log.ignoring("answer a query", Exception):  # Nothing that a reader does may harm a group.
        async with asyncio.timeout(_LIMIT):
            while not line.endswith(b"\n"):
                if len(line) > 1024 or not (more := await loop.sock_recv(sock, 1024)):
                    return
                line += more
            query = json.loads(line)
            if query["form"] in FORMS:
                async with contextlib.aclosing(answerer(query["form"], query["local"])) as parts:
                    async for part in parts:
                        await _send(sock, part + b"\n")


async def _send(sock: socket.socket, data: bytes) -> None:
    """Not `sock_sendall`, whose SIGPIPE would kill a caller that has not ignored it."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[sock.send(rest, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            await asyncio.sleep(0.002)


async def serve_queries(role: str, group: str, answerer: Answerer) -> None:
    """Answers until it is cancelled. Where there can be no socket, the group stays unlisted."""
    with log.ignoring("listen for queries", OSError), contextlib.ExitStack() as closing:
        listener = _listen(role, group, closing)
        closing.callback(Acceptor(listener, _MOST, partial(_answer, answerer), hang_up).close)
        await asyncio.Future()
