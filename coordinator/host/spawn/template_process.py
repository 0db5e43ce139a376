"""Starts a template's process. It needs no loop, so an agent can do that before its own imports."""

import contextlib
import os
import pickle
import socket
from collections.abc import Mapping
from typing import NamedTuple

from ...system.boot import command
from .template import CONTROL_FD, TemplateSpec


class TemplateProcess(NamedTuple):
    spec: TemplateSpec
    env: Mapping[str, str]
    pid: int
    control: socket.socket
    #: The read end of its stdout and stderr.
    output: int


def start_template(spec: TemplateSpec, env: Mapping[str, str]) -> TemplateProcess:
    with contextlib.ExitStack() as closing, contextlib.ExitStack() as on_error:
        control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        on_error.enter_context(control)
        closing.enter_context(theirs)
        output, pipe = os.pipe()
        on_error.callback(os.close, output)
        closing.callback(os.close, pipe)
        control.send(pickle.dumps(spec))
        control.setblocking(False)
        argv = command("coordinator.host.spawn.template", os.getpid())
        moves = ((pipe, 1), (pipe, 2), (theirs.fileno(), CONTROL_FD))
        actions = [(os.POSIX_SPAWN_DUP2, *move) for move in moves]
        pid = os.posix_spawn(argv[0], argv, env, file_actions=actions)
        on_error.pop_all()
    return TemplateProcess(spec, env, pid, control, output)
