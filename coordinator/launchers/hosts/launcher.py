"""Ranks on the caller's node, and on nodes that join it."""

import os
import threading
from dataclasses import KW_ONLY, dataclass
from typing import Self

from ...model.errors import SpecError
from ...model.spec import GroupSpec, check_count
from ...system.addresses import parse_address
from ..agents import AgentPool
from ..base import Launcher, Lease
from .coordinating import CoordinatingNode
from .lease import HostsLease
from .rendezvous import listen_for_nodes
from .roster import NodeCount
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

    def __post_init__(self) -> None:
        super().__post_init__()
        address = parse_address("address", self.address)
        check_count("nodes", self.nodes)
        if not isinstance(self.job_id, str):
            raise SpecError(f"job_id must be a string, not {self.job_id!r}")
        if not isinstance(self.token_file, str | os.PathLike | None):
            raise SpecError(f"token_file must be a file's name, not {self.token_file!r}")
        if self.token_file is not None:
            find_token(self.token_file)
        count = NodeCount(self.nodes, self.nodes)
        agents = AgentPool(self, lambda: bool(self._holders))
        self._node = CoordinatingNode(address, count, self.job_id, self.token_file, agents)
        self._opening = threading.Lock()

    def __enter__(self) -> Self:
        with self._opening:
            if self._node.server is None:
                listener = listen_for_nodes(self._node.address, must=True)
                assert listener
                self._node.serve(listener)
            return super().__enter__()

    def __exit__(self, _kind: object = None, error: object = None, *_: object) -> None:
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self._node.failed = True
        with self._opening:
            super().__exit__()

    def _lease(self, spec: GroupSpec) -> Lease:
        return HostsLease(self, self._node, spec)

    def _close_idle(self) -> None:
        if self._node.ends_with_group:
            self._node.end(int(self._node.failed))
        self._node.agents.close()


def coordinating_node(launcher: Hosts) -> CoordinatingNode:
    """The node behind this launcher, through which a command speaks to those that join."""
    return launcher._node
