"""Call sites: the innermost frames of the user's code, each stored once."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType

from ..diagnosis import stacks
from ..diagnosis.digests import site_weight
from ..diagnosis.operations import Frame

#: Where it is stored, and its weight in a digest.
Site = tuple[int, int]
#: Stands in the cache for frames that are all a library's, and were called by the user's code.
_FURTHER_OUT: Site = -1, -1
_FRAMES = 4
#: The thread, the function of torch's, and the address of the instruction in each of those frames.
#: A code object holds its instructions, so its id plus an offset is that of no other.
_Key = tuple[int, ...]
_FULL_KEY = 2 + _FRAMES
#: A function that came by value has new code in every call, so the caches must forget.
_MOST_CACHED = 2048
_RUNS_CALLS = "/coordinator/rank/executor.py"
#: What a file's frames are. The search ends at the rank's runtime.
_SKIPPED, _TORCH, _RUNTIME, _LIBRARY, _USER = range(5)


class _Kinds(dict[str, int]):
    def __missing__(self, file: str) -> int:
        frame = Frame(file, 0, "")
        if stacks.runs_steps(frame) or file.endswith(_RUNS_CALLS):
            kind = _RUNTIME
        elif stacks.is_ours(frame) or stacks.is_standard(frame) or stacks.is_decorator(frame):
            kind = _SKIPPED
        else:
            kind = (
                _TORCH if stacks.is_torch(frame) else _USER if stacks.is_users(frame) else _LIBRARY
            )
        if len(self) >= _MOST_CACHED:
            self.clear()
        self[file] = kind
        return kind


class CallSites:
    """A site has the innermost frames outside torch. If all of those are a library's, as under a
    trainer, it also has the user's line that has called the library.
    """

    def __init__(self, store: Callable[[object], int]) -> None:
        """`store` puts a value into the log's text, and says where, or 0 if there is no room."""
        self._store = store
        self._kinds = _Kinds()
        self._cache: dict[_Key, Site] = {}
        #: The code in the cache's keys is held, so that no other takes its id.
        self._held: list[CodeType] = []
        self._stored: dict[object, int] = {}
        #: The threads that have ever issued an operation.
        self.threads: set[int] = set()

    def find(self, depth: int, thread: int) -> Site:
        """The site of the frame at `depth`, counted from this one. `thread` is the current one."""
        try:
            frame: FrameType | None = sys._getframe(depth)
        except ValueError:  # Native code called on a thread of its own.
            frame = None
        kinds, start, called = self._kinds, frame, None
        key: _Key = ()
        while frame:
            code = frame.f_code
            if (kind := kinds[code.co_filename]) > _RUNTIME:
                if not key:
                    key = thread, id(called), id(code) + frame.f_lasti
                elif len(key := (*key, id(code) + frame.f_lasti)) == _FULL_KEY:
                    break
            elif kind == _RUNTIME:
                break
            elif kind and not key:
                called = code
            frame = frame.f_back
        site = self._cache.get(key := key or (thread, id(called)))
        if site is _FURTHER_OUT:
            own = self._users_frame(frame)
            site = own and self._cache.get((*key, id(own.f_code) + own.f_lasti))
        return site or self._add(key, start, called)

    def _users_frame(self, frame: FrameType | None) -> FrameType | None:
        kinds = self._kinds
        while frame and (kind := kinds[frame.f_code.co_filename]) != _USER:
            frame = None if kind == _RUNTIME else frame.f_back
        return frame

    def _add(self, key: _Key, frame: FrameType | None, called: CodeType | None) -> Site:
        self.threads.add(key[0])
        if len(self._cache) >= _MOST_CACHED:
            self._cache, self._held = {}, []
        own, frames = self._users_frame(frame), list[FrameType]()
        while frame and len(frames) < len(key) - 2:
            frames += [frame] if self._kinds[frame.f_code.co_filename] > _RUNTIME else []
            frame = frame.f_back
        if own and own not in frames:
            self._cache[key] = _FURTHER_OUT
            key += (id(own.f_code) + own.f_lasti,)
            frames.append(own)
        lines = [(frame.f_code, frame.f_lineno or 0) for frame in reversed(frames)]
        if called:
            lines.append((called, called.co_firstlineno))
        stack = tuple((code.co_filename, line, code.co_name) for code, line in lines)
        if (at := self._stored.get(stack, 0)) == 0 and (at := self._store(stack)):
            self._stored[stack] = at
        self._held += [code for code, _ in lines]
        self._cache[key] = site = at, site_weight(tuple(each[1:] for each in stack))
        return site
