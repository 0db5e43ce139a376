"""What one rank sends another, and how the user's values get in and out."""

import asyncio
import contextlib
import functools
import pickle
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from ...model.errors import CallError
from ...model.text import printable, shorten
from ...protocol.messages import Address, GroupSettings, Identity, Payload
from ...wire.large_payloads import LargePayload
from ...wire.serialization import deserialize, serialize
from . import limits

#: The name of a worker method, or a function that takes `ctx` first; plain or async.
Target = str | Callable[..., Any]
SEND, CALL, RESULT, ERROR = range(4)

#: Kind, the id that pairs a reply with its call, depth, the target's name, and the body.
#: A plain tuple pickles several times faster than a named one.
PeerMessage = tuple[int, int, int, str, Payload]


class LocalEnd(NamedTuple):
    """What the parts of a rank's `Messenger` need of that rank."""

    loop: asyncio.AbstractEventLoop
    identity: Identity
    settings: GroupSettings
    lookup: Callable[[int], Address]
    resolve: Callable[[Target], Callable[..., Any]]
    enter_thread: Callable[[], None]
    fail: Callable[[BaseException], None]


@functools.lru_cache(maxsize=1024)
def _label(name: str) -> str:
    return shorten(printable(name), 100)


def name_of(target: object) -> str:
    if not isinstance(target, str):
        target = getattr(target, "func", target)  # functools.partial
        target = getattr(target, "__name__", type(target).__name__)
    return _label(str(target))


@functools.lru_cache(maxsize=1024)
def _reference(function: FunctionType) -> bytes | None:
    """Its pickle, if that only says where to import it from."""
    with contextlib.suppress(Exception):  # A function that only cloudpickle can send.
        if (plain := pickle.dumps(function, 5)) == serialize(function):
            return plain
    return None


def pack_request(target: object, args: tuple[Any, ...], name: str) -> Payload:
    # With plain arguments, a cached reference keeps the whole message off cloudpickle's slow path.
    # Only a module's own functions are cached: they and their globals stay alive anyway.
    if type(target) is FunctionType:
        home = sys.modules.get(target.__module__)
        if getattr(home, target.__name__, None) is target:
            target = _reference(target) or target
    return pack((target, args), "arguments", name)


def unpack_request(body: Payload, name: str) -> tuple[Any, tuple[Any, ...]]:
    target, args = unpack(body, "arguments", name)
    return unpack(target, "function", name) if type(target) is bytes else target, args


def cost(body: Payload) -> int:
    """The credit that a message takes. Both ends work it out."""
    return (len(body) if type(body) is bytes else sum(map(len, body.parts))) + limits.OVERHEAD


def pack(value: object, what: str, name: str) -> Payload:
    """Large buffers are still the user's own, until `snapshot`."""
    try:
        body = serialize(value, "borrow")
    except Exception as error:
        raise CallError(f"the {what} of {name} can't be pickled: {error!r}") from error
    if type(body) is bytes:
        return body
    if (size := sum(map(len, body.parts))) > limits.MESSAGE:
        raise CallError(
            f"the {what} of {name} would take {size} bytes, and the limit for a message between "
            f"ranks is {limits.MESSAGE} ({limits.MESSAGE / 2**30:g} GiB). Send it in parts."
        )
    return body


def borrowed_bytes(body: LargePayload) -> int:
    return sum(map(len, body.parts[1:]))


def snapshot(body: LargePayload) -> LargePayload:
    """Once `send` or `call` has returned the user may change a tensor, and no peer may see that."""
    data, *borrowed = body.parts
    return LargePayload(data, *map(bytearray, borrowed))


def unpack(body: Payload, what: str, name: str) -> Any:
    try:
        return deserialize(body)
    except Exception as error:
        raise CallError(f"the {what} of {name} can't be unpickled: {error!r}") from error
