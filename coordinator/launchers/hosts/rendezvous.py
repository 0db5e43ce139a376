"""How a node that has just started finds the coordinating node, or finds that it is that node."""

import asyncio
import errno
import os
import socket
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from ...model.errors import FailureKind, GroupError, SpecError
from ...system.executors import in_thread
from ...wire.auth import WrongSecret, dial
from .addresses import JoinAddress, cannot_listen, is_this_host, listen_at, resolve
from .token import VARIABLE, JoinToken

#: Whether a node listens: as node 0, never, or if the address names it and the port is free.
Candidacy = Literal["always", "never", "if_named", "if_free"]
_ATTEMPT_LIMIT = 5.0
_FIRST_WORD, _REPEAT = 2.0, 60.0


class Found(NamedTuple):
    """A socket that listens, or one on which both ends have proved the token."""

    sock: socket.socket
    listens: bool


async def find_coordinator(
    address: JoinAddress,
    candidacy: Candidacy,
    token: JoinToken,
    limit: float,
    waiting: Callable[[str], None],
) -> Found:
    """Tries for `limit` seconds. Raises `GroupError` after that, and `SpecError` for a mistake."""
    clock = asyncio.get_running_loop().time
    began, reason = clock(), "no answer"
    speak_at = began + _FIRST_WORD
    try:
        async with asyncio.timeout(limit):
            while isinstance(outcome := await _try(address, candidacy, token), str):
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


async def _try(address: JoinAddress, candidacy: Candidacy, token: JoinToken) -> Found | str:
    """Or why not yet."""
    by_name = candidacy == "if_named" and address.host == socket.gethostname()
    sure = by_name or candidacy in ("always", "if_free")
    if sure and (found := _listen(address, must=candidacy == "always")):
        return found
    try:
        numbers = await in_thread("resolve", partial(resolve, address.host))
    except OSError as error:
        return f"its name does not resolve ({error.strerror})"
    if candidacy == "if_named" and is_this_host(numbers) and (found := _listen(address)):
        return found
    reasons = []
    for number in numbers:
        try:
            async with asyncio.timeout(_ATTEMPT_LIMIT):
                return Found(await dial((number, address.port), token.key), listens=False)
        except WrongSecret:
            raise SpecError(
                f"the coordinating node at {address} turned this node away: wrong token. This "
                f"node's is from {token.source}. Nodes that share no home directory need the same "
                f"secret in {VARIABLE} or --token-file"
            ) from None
        except OSError as error:
            reasons.append(os.strerror(error.errno) if error.errno else str(error) or "no answer")
    return reasons[0].lower()


def _listen(address: JoinAddress, *, must: bool = False) -> Found | None:
    try:
        return Found(listen_at(address), listens=True)
    except OSError as error:
        if must or error.errno != errno.EADDRINUSE:
            raise cannot_listen(address, error) from None
        return None
