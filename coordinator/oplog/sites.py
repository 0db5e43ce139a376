"""Call sites: the innermost frames of the user's code, each stored once."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType

from ..diagnosis import stacks
from ..diagnosis.operations import Frame

_USER_FRAMES = 4
#: The code and instruction of each of those; the function of torch's; and the thread.
_Key = tuple[tuple[int, ...], int, int]
_FULL_KEY = 2 * _USER_FRAMES
#: A function that came by value has new code in every call, so the caches must forget.
_MOST_CACHED = 2048
_RUNS_CALLS = "/coordinator/rank/executor.py"
#: What a file's frames are. The search ends at the rank's runtime.
_SKIPPED, _TORCH, _USER, _RUNTIME = range(4)


class _Kinds(dict[str, int]):
    def __missing__(self, file: str) -> int:
        frame = Frame(file, 0, "")
        if stacks.runs_steps(frame) or file.endswith(_RUNS_CALLS):
            kind = _RUNTIME
        elif stacks.is_ours(frame) or stacks.is_standard(frame) or stacks.is_decorator(frame):
            kind = _SKIPPED
        else:
            kind = _TORCH if stacks.is_torch(frame) else _USER
        if len(self) >= _MOST_CACHED:
            self.clear()
        self[file] = kind
        return kind


class CallSites:
    def __init__(self, store: Callable[[object], int]) -> None:
        """`store` puts a value into the log's text, and says where, or 0 if there is no room."""
        self._store = store
        self._kinds = _Kinds()
        #: The code is held, so that no other takes its id.
        self._cache: dict[_Key, tuple[int, list[CodeType]]] = {}
        self._stored: dict[object, int] = {}
        #: The threads that have ever issued an operation.
        self.threads: set[int] = set()

    def find(self, depth: int, thread: int) -> int:
        """The site of the frame at `depth`, counted from this one. `thread` is the current one."""
        try:
            frame: FrameType | None = sys._getframe(depth)
        except ValueError:  # Native code called on a thread of its own.
            frame = None
        kinds, start, called = self._kinds, frame, None
        key: tuple[int, ...] = ()
        while frame:
            code = frame.f_code
            if (kind := kinds[code.co_filename]) == _USER:
                key += id(code), frame.f_lasti
                if len(key) == _FULL_KEY:
                    break
            elif kind == _RUNTIME:
                break
            elif kind and not key:
                called = code
            frame = frame.f_back
        known = self._cache.get(found := (key, id(called), thread))
        return known[0] if known else self._add(found, start, called)

    def _add(self, key: _Key, frame: FrameType | None, called: CodeType | None) -> int:
        frames: list[FrameType] = []
        while frame and 2 * len(frames) < len(key[0]):
            frames += [frame] if self._kinds[frame.f_code.co_filename] == _USER else []
            frame = frame.f_back
        lines = [(frame.f_code, frame.f_lineno or 0) for frame in reversed(frames)]
        if called:
            lines.append((called, called.co_firstlineno))
        site = tuple((code.co_filename, line, code.co_name) for code, line in lines)
        if (at := self._stored.get(site, 0)) == 0 and (at := self._store(site)):
            self._stored[site] = at
        if len(self._cache) >= _MOST_CACHED:
            self._cache.clear()
        self._cache[key] = at, [code for code, _ in lines]
        self.threads.add(key[2])
        return at
