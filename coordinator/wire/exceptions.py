"""Carries an exception to another process, or as much of it as can travel."""

import copyreg
import io
import pickle
import sys
import traceback
from types import TracebackType
from typing import Any

from tblib import pickling_support

from ..diagnosis.evidence import RankError
from ..diagnosis.operations import Frame
from ..model.errors import Diagnosis
from ..system import log
from ..system.limits import notes_for
from . import error_origin as origin
from .error_origin import chain, leaves, links, lost_peer, text_of
from .pickler import Pickler

_MAX_PICKLE = 1 << 20


class RemoteError(Exception):
    """Stands in for a rank's exception that can't be rebuilt here."""


def _pickle(error: BaseException) -> bytes | None:
    file = io.BytesIO()
    # A table of our own, because tblib's install() would change pickling for the whole process.
    table: dict[type, Any] = {**copyreg.dispatch_table, **Pickler.dispatch_table}
    table[TracebackType] = pickling_support.pickle_traceback
    linked = (*chain(error), *links(error))
    table.update({type(link): pickling_support.pickle_exception for link in linked})
    pickler = type("Pickler", (Pickler,), {"dispatch_table": table})(file, 5)
    try:
        pickler.dump(error)
    except Exception:
        return None
    return file.getvalue() if file.tell() <= _MAX_PICKLE else None


def exit_status(error: SystemExit) -> int:
    return error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)


def capture(error: BaseException) -> RankError:
    return describe(error)._replace(pickled=_pickle(error))


def describe(error: BaseException) -> RankError:
    """The facts about an exception, without the exception itself."""
    # A task group's own text and stack say nothing, so those of its most telling member are used.
    gist = min(leaves(error), key=lost_peer)
    member = "" if gist is error else f": {type(gist).__name__}: {text_of(gist)}"
    frames = traceback.extract_tb(gist.__traceback__ or error.__traceback__)[-50:]
    text = "".join(traceback.format_exception(error))
    notes = notes_for(" ".join(map(text_of, links(error))))
    return RankError(
        type=type(error).__name__,
        message=text_of(error) + member,
        traceback=text if len(text) <= origin.MAX_TEXT else f"{text[:9000]}\n...\n{text[-9000:]}",
        stack=tuple(Frame(f.filename, f.lineno or 0, f.name, f.line or "") for f in frames),
        module=str(type(error).__module__),
        lost_peer=lost_peer(error) and not notes,
        exit_code=exit_status(error) if isinstance(error, SystemExit) else None,
        diagnosis=(error.kind, error.ranks) if isinstance(error, Diagnosis) else None,
        notes=notes,
        lost_store=lost_peer(error) and not lost_peer(error, [origin.STORE_TIMEOUT]),
        from_torch=any(map(origin.is_from_torch, links(error))),
    )


def stand_in(error: RankError) -> BaseException:
    substitute = RemoteError(f"{error.type}: {error.message}")
    substitute.add_note(error.traceback.rstrip())
    return substitute


def rebuild(error: RankError) -> BaseException:
    """The exception itself if possible. It imports the class's module, unless that is torch."""
    needs_torch = error.module.partition(".")[0] == "torch" and "torch" not in sys.modules
    if error.pickled is not None and not needs_torch:
        with log.ignoring("unpickle an exception", Exception, SystemExit):  # An import may exit.
            rebuilt = pickle.loads(error.pickled)
            if isinstance(rebuilt, BaseException):
                if error.lost_peer:
                    origin.mark_as_victim(rebuilt)
                return rebuilt
    return stand_in(error)
