"""Looks at the exception that another thread has in flight, and runs none of the user's code."""

import dis
import functools
import sys
import traceback
from types import CodeType, WrapperDescriptorType

from ...diagnosis.evidence import RankError
from ...model.text import shorten
from ...system.overrides import no_collection
from ...wire.error_origin import MAX_TEXT, links, lost_peer
from ...wire.exceptions import exit_status

_ATOMS = (str, bytes, int, float, bool, type(None))
_RAISES = ("RERAISE", "RAISE_VARARGS", "WITH_EXCEPT_START")
_LEAVES = ("POP_EXCEPT", "RETURN_VALUE", "RETURN_CONST")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")


def exception_of(thread: int) -> BaseException | None:
    with no_collection():
        current: object = sys._current_exceptions().get(thread)
    error = current[1] if isinstance(current, tuple) else current
    return error if isinstance(error, BaseException) else None


def is_handled(error: BaseException) -> bool:
    """Whether its thread is in an `except` block that may end without raising.

    A program may do all of its work there, as when it has found no checkpoint to resume from.
    """
    trace = error.__traceback__
    return trace is not None and not _raises_again(trace.tb_frame.f_code, trace.tb_frame.f_lasti)


@functools.lru_cache(64)
def _raises_again(code: CodeType, offset: int) -> bool:
    """Whether every way on from here raises, as in a `finally` block or the exit of a `with`."""
    listing = list(dis.get_instructions(code))
    index_of = {each.offset: index for index, each in enumerate(listing)}
    work, seen = [max(index for at, index in index_of.items() if at <= offset)], set()
    raises = False
    while work:
        if (index := work.pop()) in seen or index == len(listing):
            continue
        seen.add(index)
        instruction = listing[index]
        if instruction.opname in _LEAVES:
            return False
        if instruction.opname in _RAISES:
            raises = True
            continue
        if instruction.opcode in dis.hasjrel:
            work.append(index_of[instruction.argval])
        if instruction.opname not in _ALWAYS_JUMPS:
            work.append(index + 1)
    return raises


def _has_plain_text(error: BaseException) -> bool:
    is_native = isinstance(type(error).__str__, WrapperDescriptorType)
    return is_native and all(type(each) in _ATOMS for each in error.args)


def glimpse(error: BaseException) -> RankError:
    """As much of `capture` as can be had without `__str__` or pickling."""
    if _has_plain_text(error):
        message = str(error)
    else:
        message = ", ".join(str(each) for each in error.args if type(each) in _ATOMS)
    name, message = type(error).__name__, shorten(message, MAX_TEXT)
    places = "".join(traceback.format_tb(error.__traceback__, -50))
    return RankError(
        name,
        message,
        f"Traceback (most recent call last):\n{places}{name}: {message}\n",
        module=str(type(error).__module__),
        lost_peer=all(map(_has_plain_text, links(error))) and lost_peer(error),
        exit_code=exit_status(error) if isinstance(error, SystemExit) else None,
    )
