"""Ends a rank's process as Python would, less the teardown of its template's libraries.

In a fork, that teardown copies most of the pages that ranks share, and takes longer than a start.
So the interpreter shuts down with those libraries hidden from it. They may still refer to the
user's objects, such as a class in one of torch's caches, and `finalize` lets go of those.
"""

import atexit
import contextlib
import contextvars
import ctypes
import gc
import io
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NoReturn

from ..diagnosis import stacks
from ..diagnosis.operations import Frame
from ..probe.view import frames
from ..system import procfs
from ..system.overrides import no_collection

#: The concrete base of all files. Checks against the abstract one are slow.
_FILE = io.IOBase.__mro__[1]
_PACKAGE = __name__.partition(".")[0]
_COMPRESSORS = ("gzip", "bz2", "lzma")
_CODE = (ModuleType, type, FunctionType, BuiltinFunctionType)
_CPU_TIME = 6  # With a thread's id, makes the id of its CPU clock on Linux.
_libc = ctypes.CDLL(None)


def _open_files() -> "weakref.WeakSet[Any]":
    """The file objects made since the last `gc.freeze`."""
    return weakref.WeakSet(each for each in gc.get_objects() if issubclass(type(each), _FILE))


def _native_libraries() -> set[str]:
    """The loaded libraries, less Python's own and the C library's for looking up names.

    Those have nothing to save at exit.
    """
    paths = procfs.own_libraries()
    return {path for path in paths if "/lib-dynload/" not in path and "/libnss_" not in path}


def _is_installed(name: str, module: object) -> bool:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    ours = name.partition(".")[0] in (_PACKAGE, "__main__", "__mp_main__")
    return ours or not isinstance(file, str) or not stacks.is_users(Frame(file, 0, ""))


class TemplateState:
    """What the template had loaded. Make it before it imports `preload`, and `freeze` after."""

    def __init__(self, preload: Iterable[str]) -> None:
        self.libraries = _native_libraries()
        self.files: weakref.WeakSet[Any] = weakref.WeakSet()
        self._packages = {name.partition(".")[0] for name in preload} - {_PACKAGE, "torch"}
        self._base = sys.modules.keys() - {"sys", "builtins", "__main__", "__mp_main__"}
        self._preloaded: set[str] = set()
        self._needs_teardown = False
        gc.freeze()

    def freeze(self) -> None:
        """Hides all from the collector, which would write to, and so copy, every shared page."""
        self.files = _open_files()
        self._preloaded = sys.modules.keys() - self._base - {"sys", "builtins", "__main__"}
        installed = all(_is_installed(name, sys.modules[name]) for name in self._preloaded)
        self._needs_teardown = not installed or self._has_state_to_save(self.files)
        gc.freeze()

    def modules_to_keep(self, opened: Iterable[Any]) -> set[str]:
        """The modules not to tear down, given the files opened since. It unfreezes the others."""
        if self._preloaded and (self._needs_teardown or self._has_state_to_save(opened)):
            gc.unfreeze()
            return self._base
        return self._base | self._preloaded

    def _has_state_to_save(self, files: Iterable[Any]) -> bool:
        """Since the last freeze: a file open for writing, or a preloaded class's `__del__`."""
        kinds = (kind for kind in set(map(type, gc.get_objects())) if hasattr(kind, "__del__"))
        if any(str(kind.__module__).partition(".")[0] in self._packages for kind in kinds):
            return True
        return any(type(f) is io.FileIO and not f.closed and f.writable() for f in files)


class _Overdue(BaseException):
    pass


def lasting_threads() -> list[threading.Thread]:
    """The threads that Python waits for at exit."""
    main = threading.main_thread()
    return [each for each in threading.enumerate() if not each.daemon and each is not main]


def _joined_already() -> None:
    pass


def join_threads(limit: float | None) -> list[str]:
    """Waits for executors and for threads that are not daemons. Describes those that outlast it."""
    # Only once: a second call, such as the interpreter's own, would wait for the same threads.
    if (shutdown := vars(threading)["_shutdown"]) is _joined_already:
        return []
    vars(threading)["_shutdown"] = _joined_already

    def interrupt(number: int, frame: object) -> None:
        if time.monotonic() - began >= (limit or 0):  # Or it is from a timer of the user's.
            sys.unraisablehook = lambda _: None  # Where Python 3.13 sends it.
            raise _Overdue

    hook, began = sys.unraisablehook, time.monotonic()
    with contextlib.suppress(_Overdue):  # The limit has passed.
        if limit is not None:
            signal.signal(signal.SIGALRM, interrupt)
            signal.setitimer(signal.ITIMER_REAL, min(max(limit, 0.001), 1e8))
        try:
            shutdown()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    sys.unraisablehook = hook
    with no_collection():
        tops = sys._current_frames()
    return [
        f"{thread.name!r} in {stacks.place(frames.stack_of(top, sources=False))}"
        for thread in lasting_threads()
        if (top := tops.get(thread.ident or 0))
    ]


def run_exit_hooks() -> None:
    # torch would unregister its operators, which costs a fork as much as its whole start.
    library = getattr(sys.modules.get("torch.library"), "Library", ())
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):
        if (target := finalizer.peek()) and isinstance(target[0], library):
            finalizer.atexit = False
    atexit._run_exitfuncs()


def _flush(files: Iterable[Any]) -> None:
    for file in list(files):
        with contextlib.suppress(Exception):  # Closed, or not for writing.
            file.flush()


def _finish_files(files: Iterable[Any]) -> None:
    """Writes out the files that are still open when all else has been destroyed."""
    _flush(files)
    # A compressed file writes its end only when closed, and then into one of the other files.
    for file in list(files):  # From Python 3.12 a gzip has a raw stream too, which must stay open.
        if type(file).__module__ in _COMPRESSORS and not isinstance(file, io.RawIOBase):
            with contextlib.suppress(Exception):  # Closed, or its own file is.
                file.close()
    _flush(files)
    _libc.fflush(None)


def _others_sleep() -> bool:
    """Waits a little for other threads to be asleep. In a teardown, one inside torch would abort.

    That is gloo's, which frees a collective's tensors last, or a daemon that computes. Such a
    daemon also sleeps while its OpenMP threads work, so a running thread makes us look longer.
    """

    def is_busy(thread: int) -> bool:
        if thread not in used:
            name = procfs.read(f"/proc/self/task/{thread}/comm") if thread in running else ""
            return "gloo_runloop" in name
        # One that wants the GIL sleeps while we look, but has run since our last look.
        before = used[thread]
        with contextlib.suppress(OSError):  # The thread has ended.
            used[thread] = time.clock_gettime_ns(~thread << 3 | _CPU_TIME)
        return thread in running or used[thread] != before

    used = {each.native_id: 0 for each in threading.enumerate()}
    asleep = all_asleep = 0
    for _ in range(100):
        time.sleep(0.001)
        others = set(procfs.own_threads()) - {threading.get_native_id()}
        running = set(filter(procfs.is_runnable, others))
        asleep = 0 if sum(map(is_busy, others)) else asleep + 1
        all_asleep = all_asleep + 1 if asleep and not running else 0
        if all_asleep == 2 or asleep == 50:
            return True
    return False


class _Globals:
    """Lives exactly as long as a module's globals, to which there can be no weak reference."""

    def __init__(self, names: dict[str, Any]) -> None:
        self._names, names["__coordinator_globals__"] = names, self

    def drop_data(self) -> None:
        """Newest first. Modules, classes and functions stay, since destructors use them."""
        for name in reversed(list(self._names)):
            value = self._names.get(name)
            if not (name.startswith("__") or issubclass(type(value), _CODE)):
                self._names[name] = value = None


def _detach_modules(kept: set[str]) -> "list[weakref.ref[_Globals]]":
    """Leaves all others to the collector. Returns their globals, the newest module's first."""
    names = [name for name in reversed(list(sys.modules)) if name not in kept]
    modules = [sys.modules.pop(name) for name in names if name not in ("sys", "builtins")]
    return [weakref.ref(_Globals(vars(each))) for each in modules if type(each) is ModuleType]


class _LastStep:
    """Runs `step` as it is destroyed. In `sys`, that is after all other modules are gone."""

    def __init__(self, step: Callable[[], None]) -> None:
        self._step = step

    def __del__(self) -> None:
        self._step()


def exit_at_once(status: int, inherited: TemplateState) -> NoReturn:
    _finish_files(_open_files() | inherited.files)
    os._exit(status)


def finalize(status: int, inherited: TemplateState, release: Callable[[], None]) -> NoReturn:
    """Runs destructors, also native ones, and exits. `release` drops what the rank holds."""
    files = (opened := _open_files()) | inherited.files
    # The collector closes a cycle's files in any order, such as a gzip's own file before the gzip.
    _held = [file for file in files if type(file).__module__ in ("_io", *_COMPRESSORS)]
    _flush(files)  # In case a destructor never returns.
    release()
    kept, asleep = inherited.modules_to_keep(opened), _others_sleep()
    has_native = _native_libraries() - inherited.libraries or os.environ.get("LD_PRELOAD")
    detached = _detach_modules(kept)
    if not asleep:  # Only what the running threads can't reach is destroyed.
        gc.collect()
        _finish_files(files)
        os._exit(status)

    def last_step() -> None:
        for reference in detached:
            if outliving := reference():  # A kept module refers to one of its classes, say.
                outliving.drop_data()
        for variable in contextvars.copy_context():
            variable.set(None)
        for each in gc.get_objects():
            if issubclass(type(each), threading.local):
                vars(each).clear()
        gc.collect()
        _finish_files(files)
        # What follows would free only Python's own strings, and run torch's native destructors.
        if not has_native:
            os._exit(status)

    vars(sys)["_coordinator_last_step"] = _LastStep(last_step)
    # The interpreter tears down only what it finds in sys.modules, and this frame outlives it.
    _alive = [sys.modules.pop(name, None) for name in kept]
    sys.meta_path.clear()  # Or a destructor's import would load a kept module again.
    ctypes.pythonapi.Py_Exit(status)
    raise AssertionError("Py_Exit returned")
