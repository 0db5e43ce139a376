"""What one rank sends another, and how the user's values get in and out."""

import contextlib
import functools
import pickle
import sys
from types import FunctionType
from typing import Any

from ...protocol.errors import CallError
from ...protocol.messages import Sealed
from ...protocol.text import printable, shorten
from ...wire.parcel import Parcel
from ...wire.payload import seal, unseal
from . import limits

SEND, CALL, RESULT, ERROR = range(4)

#: Kind, the ticket that pairs a reply with its call, depth, the target's name, and the body.
#: A plain tuple pickles several times faster than a named one.
Letter = tuple[int, int, int, str, Sealed]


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
    with contextlib.suppress(Exception):
        if (plain := pickle.dumps(function, 5)) == seal(function):
            return plain
    return None


def pack_request(target: object, args: tuple[Any, ...], name: str) -> Sealed:
    # With plain arguments, a cached reference keeps the whole message off cloudpickle's slow path.
    # Only a module's own functions are cached: they and their globals stay alive anyway.
    if type(target) is FunctionType:
        home = sys.modules.get(target.__module__)
        if getattr(home, target.__name__, None) is target:
            target = _reference(target) or target
    return pack((target, args), "arguments", name)


def unpack_request(body: Sealed, name: str) -> tuple[Any, tuple[Any, ...]]:
    target, args = unpack(body, "arguments", name)
    return unpack(target, "function", name) if type(target) is bytes else target, args


def cost(body: Sealed) -> int:
    """The credit that a letter takes. Both ends work it out."""
    return (len(body) if type(body) is bytes else sum(map(len, body.parts))) + limits.OVERHEAD


def pack(value: object, what: str, name: str) -> Sealed:
    """A snapshot: the sender may change its tensors at once, and a resend must not see that."""
    try:
        body = seal(value, "borrow")
    except Exception as error:
        raise CallError(f"the {what} of {name} can't be pickled: {error!r}") from error
    if type(body) is bytes:
        return body
    if (size := sum(map(len, body.parts))) > limits.MESSAGE:
        raise CallError(
            f"the {what} of {name} would take {size} bytes, and the limit for a message between "
            f"ranks is {limits.MESSAGE} ({limits.MESSAGE / 2**30:g} GiB). Send it in parts."
        )
    data, *borrowed = body.parts
    return Parcel(data, *map(bytearray, borrowed))


def unpack(body: Sealed, what: str, name: str) -> Any:
    try:
        return unseal(body)
    except Exception as error:
        raise CallError(f"the {what} of {name} can't be unpickled: {error!r}") from error
