"""Decides whether threads may yet communicate, from the code and the data that they can reach.

The search begins with the threads' frames. Code leads to the globals and modules that it names, and
an object to those of its attributes that any code found so far reads. If that ends without meeting
torch.distributed, the threads can't get there either, for as long as the rank's other threads hand
them nothing. Whatever the search can't follow counts as communication.

It runs none of the code that it reads. It trusts that Python's own modules and native code call
only what they are handed, and that torch communicates only where `authors.py` says.
"""

import contextlib
import gc
import logging
import pickle
import sys
import threading
import time
import types
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from inspect import CO_OPTIMIZED
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .authors import Author, attributes_of, author_of, author_of_class, communicates
from .bytecode import hidden_values, references

#: A search gives up after so many seconds of CPU, and at a container of so many items.
_LONGEST, _MOST_ITEMS = 0.5, 1_000_000
_MOST_CALLBACKS = 100
#: Nothing that could run is reached through these.
_PLAIN = frozenset(
    {int, float, bool, str, bytes, type(None), range, CodeType, FrameType, types.GenericAlias}
    | {types.UnionType, types.GetSetDescriptorType, types.MemberDescriptorType}
)
_CODE = (FunctionType, BuiltinFunctionType, type, ModuleType)
_CONTAINERS = (dict, list, tuple, set, frozenset)
_UNPICKLERS = frozenset(map(id, (pickle.load, pickle.loads, pickle.Unpickler)))
_QUERIES = frozenset({"get_rank", "get_world_size", "is_available", "is_initialized"})
#: With these, code can run what it does not name, or wake or end the main thread.
_UNFOLLOWED = frozenset(
    {"eval", "exec", "globals", "vars", "__import__", "import_module", "modules", "__dict__"}
    | {"attrgetter", "methodcaller", "getmembers", "kill", "killpg", "_exit", "execv", "alarm"}
    | {"raise_signal", "pthread_kill", "interrupt_main", "setitimer", "__getattribute__"}
)
#: The methods that any code may call without naming them. A library's other operators count only
#: beside the application's code: it is the application that loops over a progress bar.
_IMPLICIT = frozenset(
    {"__call__", "__next__", "__enter__", "__exit__", "__await__", "__str__", "__repr__"}
    | {"__getattr__", "__getattribute__", "__setattr__", "__get__", "__set__"}
)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
#: A constructor runs only if its class is reached. The hooks run only as a thread dies of an error.
_PASSED_OVER = frozenset(
    {*_CONSTRUCTORS, "__init_subclass__", "__class_getitem__", "__del__", "__builtins__"}
    | {"excepthook", "_invoke_excepthook"}
)
#: These modules may be passed to a function that then uses names of its own.
_PASSED_ON = ("torch.distributed", "torch.ops")
#: A thread's own start and end, which hold nothing but its target and those hooks.
_THREAD_FRAMES = [vars(threading.Thread)[name].__code__ for name in ("run", "_bootstrap_inner")]


class _MayCommunicate(Exception):
    """The search has met communication, or something that might lead there."""


class _Handed(NamedTuple):
    """An object or class of the application's that a library holds."""

    value: object


def _class_of(value: Any) -> type:
    return value if issubclass(type(value), type) else type(value)


def _is_operator(name: str, value: object) -> bool:
    return name[:2] == name[-2:] == "__" and callable(value)


def _is_code(value: object) -> bool:
    """Python's own data is passed over. It is its tables of all threads, loggers and the like."""
    return issubclass(type(value), _CODE) or hasattr(type(value), "__get__")


def _members(scope: Mapping[str, Any]) -> list[object]:
    return [value for name, value in list(scope.items()) if name not in _PASSED_OVER]


class _Search:
    def __init__(self, guarded: object) -> None:
        self._guarded, self._queue = guarded, list[Any]()
        #: Held, so that no other object takes one's id.
        self._seen: dict[int, object] = {id(sys.modules): None}
        self._author_of = cache(author_of_class)
        #: By the id of a class: who wrote it and its bases.
        self._classes: dict[int, set[Author]] = {}
        #: The attributes that code reads, and the values of those that none has read so far.
        self._read = set(_IMPLICIT)
        self._unread: dict[str, list[object]] = defaultdict(list)
        #: These are reached once there is application code, and code that computes a name.
        self._operators: list[object] = []
        self._exposed: list[object] = []
        self._has_application = self._has_library = self._computes_names = False
        #: The classes with a method that may call any other, as a request handler's does.
        #: For the rest, by a class's name: its methods and those of its subclasses.
        self._computing: set[str] = set()
        self._methods: dict[str, list[object]] = defaultdict(list)

    def run(self, frames: Iterable[FrameType]) -> None:
        deadline = time.thread_time() + _LONGEST
        for frame in frames:
            self._code(frame.f_code, frame.f_globals)
            is_application = (
                author_of(frame.f_globals, frame.f_code.co_filename) is Author.APPLICATION
            )
            if is_application and any(
                frame.f_lasti in each for each in hidden_values(frame.f_code)
            ):
                raise _MayCommunicate
            if frame.f_code.co_flags & CO_OPTIMIZED:  # Otherwise its locals are its globals.
                self._add(list(frame.f_locals.values()))
        while self._queue:
            if time.thread_time() > deadline:
                raise _MayCommunicate
            self._object(self._queue.pop())
            if self._has_application:
                self._add(self._operators)
            if self._computes_names:
                self._add(self._exposed)
        is_sent_data = self._has_library and any(name.startswith("recv") for name in self._read)
        if (self._has_application or is_sent_data) and not _UNPICKLERS.isdisjoint(self._seen):
            raise _MayCommunicate  # It may be given a function to call.

    def _add(self, values: list[Any]) -> None:
        """Empties `values`."""
        if len(values) > _MOST_ITEMS:
            raise _MayCommunicate
        for value in values:
            if type(value) not in _PLAIN and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._queue.append(value)
        values.clear()

    def _attributes(self, scope: Mapping[str, Any], is_applications: bool) -> None:
        for name, value in list(scope.items()):
            if type(value) in _PLAIN or type(name) is not str or name in _PASSED_OVER:
                continue
            is_operator = _is_operator(name, value)
            if not is_applications and (handed := self._handed_in(value)):
                value = value, handed
            if name in self._read or (is_applications and is_operator):
                self._add([value])
            else:
                self._unread[name].append(value)
                self._operators += [value] * is_operator

    def _handed_in(self, value: Any) -> list[_Handed]:
        """For a library's attribute, which may be a list or a table of callbacks."""
        items = gc.get_referents(value)[:_MOST_CALLBACKS] if type(value) in _CONTAINERS else [value]
        own = (each for each in items if self._author_of(_class_of(each)) is Author.APPLICATION)
        return list(map(_Handed, own))

    def _code(self, code: CodeType, scope: dict[str, Any]) -> None:
        if communicates(scope.get("__name__")):
            raise _MayCommunicate
        if (author := author_of(scope, code.co_filename)) is Author.TORCH:
            return
        found, is_application = references(code), author is Author.APPLICATION
        names = found.globals | found.attributes
        if is_application and (found.has_computed_names or not names.isdisjoint(_UNFOLLOWED)):
            raise _MayCommunicate
        if scope is vars(logging) and code.co_name == "getLogger":
            loggers = logging.root, *logging.root.manager.loggerDict.values()
            self._add([self._handed_in(getattr(each, "handlers", None)) for each in loggers])
        self._has_application |= is_application
        self._has_library |= author is Author.LIBRARY
        self._computes_names |= found.has_computed_names
        if found.picks_own_method:
            self._computing.add(owner := code.co_qualname.rpartition(".")[0])
            self._add(self._methods.pop(owner, []))
        for name in found.attributes - self._read:
            self._read.add(name)
            self._add(self._unread.pop(name, []))
        named = [scope.get(name) for name in found.globals]
        for name in found.imports:
            paths = name, f"{scope.get('__package__')}.{name}".rstrip(".")
            if is_application and not any(path in sys.modules for path in paths):
                raise _MayCommunicate
            named += map(sys.modules.get, (*paths, name.partition(".")[0]))
        named = _through_modules(named, found.attributes)
        self._add(list(filter(_is_code, named)) if author is Author.PYTHON else named)

    def _object(self, value: Any) -> None:
        kind = type(value)
        if value is self._guarded:
            raise _MayCommunicate
        if kind is FunctionType:
            if not (value.__name__ in _QUERIES and str(value.__module__).startswith("torch.")):
                self._code(value.__code__, value.__globals__)
                self._add([value.__closure__, value.__defaults__, value.__kwdefaults__])
                self._attributes(vars(value), False)
        elif kind is BuiltinFunctionType:
            if communicates(value.__module__):
                raise _MayCommunicate
            self._add([] if type(value.__self__) is ModuleType else [value.__self__])
        elif kind is _Handed:
            self._add([value.value])
            self._exposed += _members(attributes_of(value.value) or {})
            for each in _class_of(value.value).__mro__[:-1]:
                self._exposed += _members(vars(each))
        elif kind in weakref.ProxyTypes:
            with contextlib.suppress(ReferenceError):  # Its object is gone.
                self._add([value.__dir__.__self__])
        elif issubclass(kind, type):
            self._class(value)
            self._add([vars(each).get(name) for each in value.__mro__ for name in _CONSTRUCTORS])
        elif issubclass(kind, ModuleType):
            scope = attributes_of(value) or {}
            self._namespace(scope, author_of(scope))
        elif kind.__module__ != "typing":
            self._instance(value, kind)

    def _namespace(self, scope: Mapping[str, Any], author: Author) -> None:
        if scope.get("__name__") == "torch.ops":
            raise _MayCommunicate
        if author is Author.PYTHON:
            scope = {name: value for name, value in list(scope.items()) if _is_code(value)}
        self._attributes(scope, author is Author.APPLICATION)

    def _class(self, kind: type) -> set[Author]:
        if id(kind) not in self._classes:
            is_script = kind.__module__ in ("torch", "torch._C") and "Script" in kind.__name__
            if (communicates(kind.__module__) or is_script) and not issubclass(kind, BaseException):
                raise _MayCommunicate
            author = self._author_of(kind)
            self._classes[id(kind)] = authors = {author}.union(*map(self._class, kind.__bases__))
            if author is not Author.TORCH:
                self._namespace(vars(kind), author)
                methods = [each for each in _members(vars(kind)) if type(each) is FunctionType]
                for base in kind.__mro__[:-1]:
                    self._methods[base.__qualname__] += methods
                    if base.__qualname__ in self._computing:
                        self._add(self._methods.pop(base.__qualname__))
            # A base class calls its subclass's methods, and torch's code is not read for names.
            if author is not Author.TORCH and Author.TORCH in authors:
                self._add(_members(vars(kind)))
            elif author is Author.APPLICATION and kind.__bases__ != (object,):
                self._exposed += _members(vars(kind))
        return self._classes[id(kind)]

    def _instance(self, value: Any, kind: type) -> None:
        authors, held, scope = self._class(kind), gc.get_referents(value), attributes_of(value)
        if Author.TORCH in authors:  # Then all that it holds is reached.
            self._attributes({"backward": sys.modules["torch"].autograd.backward}, False)
        elif scope is not None:
            named = {id(scope), *(() if issubclass(kind, _CONTAINERS) else map(id, scope.values()))}
            held = [each for each in held if id(each) not in named]
            scope = scope | {"manager": None} if issubclass(kind, logging.Logger) else scope
            self._attributes(scope, Author.APPLICATION in authors)
        if issubclass(kind, weakref.ref):
            held.append(weakref.ref.__call__(value))
        # A compiled function holds the globals of its module.
        self._add([v for v in held if v is not kind and not (type(v) is dict and "__spec__" in v)])


def _through_modules(values: list[Any], attributes: frozenset[str]) -> list[Any]:
    """Of a library's module, code is taken to use only the names that it reads itself."""
    found, followed = [], set()
    while values:
        value = values.pop()
        scope = attributes_of(value) if issubclass(type(value), ModuleType) else None
        author = None if scope is None else author_of(scope)
        if not scope or author is Author.APPLICATION or scope.get("__name__") in _PASSED_ON:
            found.append(value)
        elif id(value) not in followed:
            followed.add(id(value))
            inner = (scope.get(name) for name in attributes - _PASSED_OVER)
            values += filter(_is_code, inner) if author is Author.PYTHON else inner
    return found


def may_communicate(tops: Iterable[FrameType], guarded: object = None) -> bool:
    """Whether the threads with these innermost frames may, or may reach the `guarded` object."""
    frames = []
    for top in tops:
        frame: FrameType | None = top
        while frame and frame.f_code not in _THREAD_FRAMES:
            frames.append(frame)
            frame = frame.f_back
        if frame is None or frame is top:  # Native code is what runs this thread.
            return True
    try:
        _Search(guarded).run(frames)
    except (_MayCommunicate, RuntimeError):  # The second, if a thread changes what is being read.
        return True
    return False
