"""How a node that has just started finds the coordinating node, or finds that it is that node."""

import asyncio
import errno
import os
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from ...model.errors import FailureKind, GroupError, SpecError
from ...system.addresses import Address, is_loopback, is_this_host, listen_on, resolve
from ...system.executors import in_thread
from ...wire.auth import WrongSecret, dial
from .roster import NodeCount
from .slurm import SlurmStep
from .token import VARIABLE, JoinToken

#: Whether a node listens: as node 0, never, or if the address names it and the port is free.
Candidacy = Literal["always", "never", "if_named", "if_free"]
_ATTEMPT_LIMIT = 5.0
_FIRST_WORD, _REPEAT = 2.0, 60.0


class Rendezvous(NamedTuple):
    """Where and how the nodes of a job meet."""

    address: Address
    job_id: str
    token_file: Path | None
    #: How long to wait for the coordinating node, and how long that waits for the others.
    limit: float
    node_rank: int | None
    #: Where the others reach this node, if not where the coordinating node sees it.
    own_address: str | None
    candidacy: Candidacy = "never"
    nodes: NodeCount | None = None
    #: The Slurm step whose tasks the nodes are, if that has supplied the address.
    step: SlurmStep | None = None
    #: How long a node whose ranks have all ended waits for the others, if the user has said.
    exit_limit: float | None = None


class WrongToken(SpecError):
    """The coordinating node has another secret."""


class Found(NamedTuple):
    """A socket that listens, or one on which both ends have proved the token."""

    sock: socket.socket
    listens: bool


async def find_coordinator(
    meeting: Rendezvous, token: JoinToken, waiting: Callable[[str], None]
) -> Found:
    """Connects or listens. Raises `GroupError` after the limit, and `SpecError` for a mistake."""
    address, limit, clock = meeting.address, meeting.limit, asyncio.get_running_loop().time
    began, reason = clock(), "no answer"
    speak_at = began + _FIRST_WORD
    try:
        async with asyncio.timeout(limit):
            while isinstance(outcome := await _try(address, meeting.candidacy, token), str):
                reason = outcome
                if clock() >= speak_at:
                    speak_at = clock() + _REPEAT
                    waiting(f"waiting for the coordinating node, node 0, at {address}: {reason}")
                await asyncio.sleep(min(0.02 + (clock() - began) / 10, 0.5))
    except TimeoutError:
        summary = f"the coordinating node, node 0, did not come up at {address} in {limit:g} s"
        hint = "Check that it has started, and that its port is open to this node."
        raise GroupError(
            f"{summary}: {reason}",
            FailureKind.UNREACHABLE,
            "launch",
            host=address.host,
            hints=[hint],
        ) from None
    return outcome


async def _try(address: Address, candidacy: Candidacy, token: JoinToken) -> Found | str:
    """One try to listen or to connect. If neither works yet, it returns the reason."""
    by_name = candidacy == "if_named" and address.host == socket.gethostname()
    sure = by_name or candidacy in ("always", "if_free")
    if sure and (sock := listen_for_nodes(address, must=candidacy == "always")):
        return Found(sock, listens=True)
    try:
        numbers = await in_thread("resolve", partial(resolve, address.host))
    except OSError as error:
        return f"its name does not resolve ({error.strerror})"
    if candidacy == "if_named" and is_this_host(numbers) and (sock := listen_for_nodes(address)):
        return Found(sock, listens=True)
    reasons = []
    for number in numbers:
        try:
            async with asyncio.timeout(_ATTEMPT_LIMIT):
                return Found(await dial((number, address.port), token.key), listens=False)
        except WrongSecret:
            raise WrongToken(
                f"the coordinating node at {address} turned this node away: wrong token. This "
                f"node's is from {token.source}. Nodes that share no home directory need the same "
                f"secret in {VARIABLE} or --token-file"
            ) from None
        except OSError as error:
            reasons.append(os.strerror(error.errno) if error.errno else str(error) or "no answer")
    return reasons[0].lower()


def listen_for_nodes(address: Address, *, must: bool = False) -> socket.socket | None:
    """Listens on every interface, unless `address` is loopback. None means that the port is taken.

    The node's own name may resolve to loopback, resolve only later, or be a forwarded address.
    Other trouble raises `SpecError`, and with `must` a taken port does too.
    """
    host = address.host.replace("localhost", "127.0.0.1") if is_loopback(address.host) else "::"
    try:
        return listen_on(host, address.port)
    except OSError as error:
        if error.errno == errno.EADDRINUSE and not must:
            return None
        raise SpecError(
            f"can't listen for nodes at {address}: {os.strerror(error.errno or 0)}. Another job "
            "may have that port, or another node here is node 0 too"
        ) from None
