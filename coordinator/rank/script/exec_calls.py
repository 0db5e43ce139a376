"""Keeps a rank watched when its script replaces the process with a new Python.

The new interpreter is started on `fresh.py`, which takes over the rank's connections and then runs
what the script asked for.
"""

import dataclasses
import functools
import os
import pickle
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from ...model.text import printable
from ...protocol.messages import Identity, Setup
from ...system import boot
from ...system.syscalls import memfd_create
from ..context import RankContext
from ..link import AgentLink
from .program import Program

#: The interpreter's options that leave it running a script in the usual way.
_FLAGS = re.compile(r"-[bBEOqRsuv]+|-[WX].+")
_WITH_VALUE = ("-W", "-X")


class RankState(NamedTuple):
    """What a new interpreter must know to go on as the same rank."""

    identity: Identity
    setup: Setup
    #: The id of the script's step.
    step: int

    def unrecorded(self) -> "RankState":
        settings = self.setup.settings
        settings = settings._replace(spec=dataclasses.replace(settings.spec, record=False))
        return self._replace(setup=self.setup._replace(settings=settings))


class Handover(NamedTuple):
    state: RankState
    program: Program
    #: Of the rank's two connections to its agent.
    descriptors: tuple[int, int]
    #: The process that the rank dies with.
    agent: int


def read_command(words: Sequence[str]) -> Program | None:
    """What `python` would run, given these arguments. None unless that is a script or a module."""
    at = 0
    while at < len(words) and (words[at] in _WITH_VALUE or _FLAGS.fullmatch(words[at])):
        at += 2 if words[at] in _WITH_VALUE else 1
    options, rest = tuple(words[:at]), words[at:]
    module = rest[:1] == ["-m"]
    if not (rest := rest[module:]) or rest[0].startswith("-"):
        return None
    return Program.at(rest[0], tuple(rest[1:]), module=module)._replace(options=options)


def _is_this_python(path: str) -> bool:
    """Virtual environments share one binary, and differ in the folder that links to it."""
    folders = (os.path.realpath(os.path.dirname(each) or ".") for each in (path, sys.executable))
    return len(set(folders)) == 1 and os.path.samefile(path, sys.executable)


class ExecCalls:
    def __init__(self, ctx: RankContext, link: AgentLink, state: RankState) -> None:
        self._ctx, self._link, self._state = ctx, link, state
        self._pid, self._execv, self._execve = os.getpid(), os.execv, os.execve

    def install(self) -> None:
        """For the rest of the process's life. The other `os.exec*` functions call these two."""

        @functools.wraps(os.execv)
        def execv(path: Any, argv: Any, /) -> NoReturn:
            self._exec(path, argv, None)

        @functools.wraps(os.execve)
        def execve(path: Any, argv: Any, env: Any) -> NoReturn:
            self._exec(path, argv, env)

        os.execv, os.execve = execv, execve

    def _exec(self, path: Any, argv: Any, env: Mapping[str, str] | None) -> NoReturn:
        # `execvp` tries each folder of PATH in turn, and a fork of the rank is no rank.
        if os.getpid() == self._pid and not isinstance(path, int) and os.access(path, os.X_OK):
            path, words = os.fsdecode(path), [os.fsdecode(word) for word in argv[1:]]
            if _is_this_python(path) and (program := read_command(words)):
                self._hand_over(program, env)
            self._tell_unwatched(f"it runs {printable(os.path.basename(path))} in its place")
        self._replace_process(path, argv, env)

    def _replace_process(self, path: Any, argv: Any, env: Mapping[str, str] | None) -> NoReturn:
        if env is None:
            self._execv(path, argv)
        self._execve(path, argv, env)

    def _hand_over(self, program: Program, env: Mapping[str, str] | None) -> NoReturn:
        state, log = self._state, self._ctx._probe.log
        # A new log would count from 0, and show the rank as absent.
        if log.is_recording and log.issued:
            self._tell_unwatched("it has started anew after using torch.distributed")
            state = state.unrecorded()
        handover = Handover(state, program, self._link.descriptors, os.getppid())
        with open(memfd_create("coordinator-handover"), "w+b", buffering=0) as file:
            pickle.dump(handover, file)
            file.seek(0)
            os.set_inheritable(file.fileno(), True)
            # The last words are only for `ps`.
            python, *rest = boot.command(f"{__package__}.fresh", file.fileno(), *program.words)
            with self._link.inheritable():
                self._replace_process(python, [python, *program.options, *rest], env)

    def _tell_unwatched(self, reason: str) -> None:
        probe = self._ctx._probe
        if probe.log.is_recording:
            probe.log.stop()
            probe.tell_of_loss(reason)
