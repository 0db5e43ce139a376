"""What one rank sends another, and how the user's values get in and out."""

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


def name_of(target: object) -> str:
    if not isinstance(target, str):
        target = getattr(target, "func", target)  # functools.partial
        target = getattr(target, "__name__", type(target).__name__)
    return shorten(printable(str(target)), 100)


def _size(body: Sealed) -> int:
    return len(body) if type(body) is bytes else sum(map(len, body.parts))


def cost(body: Sealed) -> int:
    """The credit that a letter takes. Both ends work it out."""
    return _size(body) + limits.OVERHEAD


def pack(value: object, what: str, name: str) -> Sealed:
    """A snapshot: the sender may change its tensors at once, and a resend must not see that."""
    try:
        body = seal(value, "borrow")
    except Exception as error:
        raise CallError(f"the {what} of {name} can't be pickled: {error!r}") from error
    if (size := _size(body)) > limits.MESSAGE:
        raise CallError(
            f"the {what} of {name} would take {size} bytes, and the limit for a message between "
            f"ranks is {limits.MESSAGE} ({limits.MESSAGE / 2**30:g} GiB). Send it in parts."
        )
    if type(body) is bytes:
        return body
    data, *borrowed = body.parts
    return Parcel(data, *map(bytearray, borrowed))


def unpack(body: Sealed, what: str, name: str) -> Any:
    try:
        return unseal(body)
    except Exception as error:
        raise CallError(f"the {what} of {name} can't be unpickled: {error!r}") from error
