"""Asks the agent for a kept file, and builds it if nobody on this host has."""

import contextlib
import hmac
import os
import socket
import time
from collections.abc import Callable

from ...model.text import shorten
from ...protocol.messages import GroupSettings
from ...system.syscalls import is_same_user
from ...wire import kept
from ...wire.channel import hang_up
from ..context import RankContext
from . import tensor_file

#: The agent listens once the coordinator has told it to, which is on another connection.
_CONNECT_LIMIT = 10.0
_USUAL_WAIT = 2.0
#: A group that serves waits no longer for another group's build, which may hang.
_SERVING_WAIT = 10.0


class KeepClient:
    def __init__(
        self, ctx: RankContext, settings: GroupSettings, host: int, started: Callable[[], bool]
    ) -> None:
        assert settings.scope
        self._ctx, self._scope, self._started = ctx, settings.scope, started
        self._address = kept.agent_address(settings.group, host)

    def keep(self, key: str, build: Callable[[], object]) -> object:
        what = f"ctx.keep({shorten(key, 60)!r})"
        name = hmac.digest(self._scope, ascii((self._ctx.rank, key)).encode(), "sha256").hex()
        with contextlib.ExitStack() as closing:
            closing.callback(hang_up, sock := kept.packet_socket())
            self._connect(sock, what)
            kept.send_packet(sock, (kept.LATE if self._started() else kept.EARLY) + name.encode())
            try:
                answer, fds = self._answer(sock, what)
            except TimeoutError:
                return build()
            if answer == kept.BUILD:
                closing.callback(os.close, fd := tensor_file.write(build, what))
                kept.send_packet(sock, kept.FILE, fd)
                answer, fds = kept.receive_packet(sock)
            if not fds:
                raise RuntimeError(f"{what} got no answer: the agent may be out of open files")
            closing.callback(os.close, fds[0])
            return tensor_file.read(fds[0], what)

    def _connect(self, sock: socket.socket, what: str) -> None:
        sock.setblocking(True)
        deadline = time.monotonic() + _CONNECT_LIMIT
        while (error := sock.connect_ex(self._address)) and time.monotonic() < deadline:
            time.sleep(0.02)
        if error or not is_same_user(sock):
            raise RuntimeError(f"{what} can't reach this host's agent")

    def _answer(self, sock: socket.socket, what: str) -> tuple[bytes, list[int]]:
        sock.settimeout(_USUAL_WAIT)
        try:
            return kept.receive_packet(sock)
        except TimeoutError:
            self._ctx.progress(f"{what} waits for a build that is under way")
            sock.settimeout(_SERVING_WAIT - _USUAL_WAIT if self._started() else None)
            return kept.receive_packet(sock)
        finally:
            sock.setblocking(True)
