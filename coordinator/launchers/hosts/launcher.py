"""Ranks on the caller's node, and on nodes that join it."""

import os
import socket
import threading
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Self

from ...model.errors import SpecError
from ...model.spec import GroupSpec, check_count
from ..base import Launcher, Lease
from ..local import Local
from . import slurm
from .addresses import cannot_listen, listen_at, parse_address
from .lease import HostsLease, Seating
from .messages import News
from .roster import NodeCount, Roster
from .server import JoinedNode, JoinServer
from .token import find_token

#: torchrun's, for a job that was given none.
DEFAULT_JOB_ID = "none"


@dataclass(eq=False)
class Hosts(Launcher):
    """Ranks on `nodes` hosts that a scheduler has started, of which the caller's is the first.

    The caller listens at `address`, "HOST:PORT", and the others run `coordinator join ADDRESS`.
    They prove the token, which is in `token_file`, in COORDINATOR_TOKEN or in the user's home, and
    must have the same `job_id`. They exit when the group ends or, if this launcher is held open
    with `with`, when that block does. Bad arguments, and a port that is taken, raise `SpecError`.
    """

    address: str
    nodes: int
    _: KW_ONLY
    job_id: str = DEFAULT_JOB_ID
    token_file: str | os.PathLike[str] | None = None
    _server: JoinServer | None = field(default=None, init=False, repr=False)
    _opening: threading.Lock = field(default_factory=threading.Lock, init=False, repr=False)
    #: Set by a caller that must know the nodes before it knows the group's size.
    _seating: Seating | None = field(default=None, init=False, repr=False)
    #: What the nodes exit with: the status that a command has set, or else the last group's.
    _exit_status: int | None = field(default=None, init=False, repr=False)
    _status: int = field(default=0, init=False, repr=False)
    #: Set by a command, before nodes join, to act on their signals for the whole job.
    _on_signal: Callable[[int, str], object] | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._address = parse_address("address", self.address)
        check_count("nodes", self.nodes)
        if not isinstance(self.job_id, str):
            raise SpecError(f"job_id must be a string, not {self.job_id!r}")
        if not isinstance(self.token_file, str | os.PathLike | None):
            raise SpecError(f"token_file must be a file's name, not {self.token_file!r}")
        if self.token_file is not None:
            find_token(self.token_file)
        self._local = Local(preload=self.preload, start_method=self.start_method)

    def __enter__(self) -> Self:
        with self._opening:
            if self._server is None:
                try:
                    listener = listen_at(self._address)
                except OSError as error:
                    raise cannot_listen(self._address, error) from None
                self._serve(listener, NodeCount(self.nodes, self.nodes), takes_tasks=False)
            self._local.__enter__()
            return super().__enter__()

    def __exit__(self, *exc_info: object) -> None:
        self._note_exception(*exc_info)
        with self._opening:
            super().__exit__()
        self._local.__exit__()

    async def __aexit__(self, *exc_info: object) -> None:
        self._note_exception(*exc_info)
        await super().__aexit__()

    def _note_exception(self, _kind: object = None, error: object = None, *_: object) -> None:
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self._status = 1

    def _serve(self, listener: socket.socket, count: NodeCount, *, takes_tasks: bool) -> None:
        try:
            token, names = find_token(self.token_file), slurm.other_nodes(count.most)
            roster = Roster[JoinedNode](count, takes_tasks, names)
            server = JoinServer(listener, token, self.job_id, roster, self._on_signal)
        except BaseException:
            listener.close()
            raise
        self._server, self._status = server, 0

    def _tell_nodes(self, text: str) -> None:
        if server := self._server:
            server.broadcast(News(text))

    def _end(self, status: int) -> None:
        """The nodes exit now, with this status."""
        server, self._server = self._server, None
        if server:
            server.close(status)

    def _lease(self, spec: GroupSpec) -> Lease:
        return HostsLease(self, spec)

    def _close_idle(self) -> None:
        self._end(self._status if self._exit_status is None else self._exit_status)
