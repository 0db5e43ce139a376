"""Carries an exception to another process, or as much of it as can travel."""

import contextlib
import copyreg
import io
import pickle
import re
import sys
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from tblib import pickling_support

from ..protocol.errors import Diagnosis, PeerLost
from ..protocol.evidence import Frame, RankError
from ..protocol.text import shorten
from .limits import notes_for
from .pickler import Pickler

_MAX_TEXT = 20_000
_MAX_PICKLE = 1 << 20
_LOST_PEER = re.compile(
    r"gloo/transport|Gloo connectFullMesh failed|Connection closed by peer"
    r"|remote process exited|ncclRemoteError|NCCL communicator was aborted"
    r"|failed to pass monitoredBarrier|^Operation timed out!"
)
#: These come from the same code as a lost peer, but concern only this rank's own sockets.
_LOCAL_TROUBLE = re.compile(r"server socket has failed|gloo/transport/\w+/device\.cc")


class RemoteError(Exception):
    """Stands in for a rank's exception that can't be rebuilt here."""


def _chain(error: BaseException) -> Iterator[BaseException]:
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or link.__context__


def _reasons(error: BaseException) -> Iterator[BaseException]:
    """Its chain, short of a wait on a store that it merely followed: programs poll with those."""
    for link in _chain(error):
        yield link
        if link.__cause__ is None and type(link.__context__).__name__ == "DistStoreError":
            return


def _text(error: BaseException) -> str:
    try:
        return shorten(str(error), _MAX_TEXT)
    except Exception:
        return "<str() failed>"


def _leaves(error: BaseException) -> list[BaseException]:
    if not isinstance(error, BaseExceptionGroup):
        return [error]
    return [leaf for member in error.exceptions for leaf in _leaves(member)]


def _links(error: BaseException) -> list[BaseException]:
    """Its chain, and those of a task group's members."""
    return [link for outer in _chain(error) for leaf in _leaves(outer) for link in _chain(leaf)]


def lost_peer(error: BaseException) -> bool:
    """Whether it, or what it wraps, only says that a peer went away or never came."""
    return any(
        all(any(map(_says_lost_peer, _reasons(leaf))) for leaf in _leaves(link))
        for link in _reasons(error)
    )


def _says_lost_peer(error: BaseException) -> bool:
    if not isinstance(error, RuntimeError) or _LOCAL_TROUBLE.search(text := _text(error)):
        return False
    of_a_store = type(error).__name__ in ("DistNetworkError", "DistStoreError")
    return isinstance(error, PeerLost) or of_a_store or bool(_LOST_PEER.search(text))


def _pickle(error: BaseException) -> bytes | None:
    file = io.BytesIO()
    # A table of our own, because tblib's install() would change pickling for the whole process.
    table: dict[type, Any] = {**copyreg.dispatch_table, **Pickler.dispatch_table}
    table[TracebackType] = pickling_support.pickle_traceback
    links = (*_chain(error), *_links(error))
    table.update({type(link): pickling_support.pickle_exception for link in links})
    pickler = type("Pickler", (Pickler,), {"dispatch_table": table})(file, 5)
    try:
        pickler.dump(error)
    except Exception:
        return None
    return file.getvalue() if file.tell() <= _MAX_PICKLE else None


def exit_status(error: SystemExit) -> int:
    return error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)


def capture(error: BaseException) -> RankError:
    # A task group's own text and stack say nothing, so those of its most telling member are used.
    gist = min(_leaves(error), key=lost_peer)
    member = "" if gist is error else f": {type(gist).__name__}: {_text(gist)}"
    frames = traceback.extract_tb(gist.__traceback__ or error.__traceback__)[-50:]
    text = "".join(traceback.format_exception(error))
    notes = notes_for(" ".join(map(_text, _links(error))))
    return RankError(
        type=type(error).__name__,
        message=_text(error) + member,
        traceback=text if len(text) <= _MAX_TEXT else f"{text[:9000]}\n...\n{text[-9000:]}",
        stack=tuple(Frame(f.filename, f.lineno or 0, f.name, f.line or "") for f in frames),
        pickled=_pickle(error),
        module=str(type(error).__module__),
        lost_peer=lost_peer(error) and not notes,
        exit_code=exit_status(error) if isinstance(error, SystemExit) else None,
        diagnosis=(error.kind, error.ranks) if isinstance(error, Diagnosis) else None,
        notes=notes,
    )


def stand_in(error: RankError) -> BaseException:
    substitute = RemoteError(f"{error.type}: {error.message}")
    substitute.add_note(error.traceback.rstrip())
    return substitute


def rebuild(error: RankError) -> BaseException:
    """The exception itself if possible. It imports the class's module, unless that is torch."""
    needs_torch = error.module.partition(".")[0] == "torch" and "torch" not in sys.modules
    if error.pickled is not None and not needs_torch:
        with contextlib.suppress(Exception, SystemExit):  # An import may call sys.exit().
            rebuilt = pickle.loads(error.pickled)
            if isinstance(rebuilt, BaseException):
                return rebuilt
    return stand_in(error)
