"""The secret of one Slurm step, which needs no setting, whether or not its nodes share a home.

Nothing in a job's variables is secret. Nodes that share a home derive it from the token there. Any
other node has Slurm start a helper on the first node, which only the job's owner can do, and that
helper asks the command there. The token itself never travels.
"""

import asyncio
import contextlib
import os
import socket
import subprocess
from collections.abc import Iterator

from ...model.errors import SpecError
from ...system import boot, local_socket, log
from ...system.syscalls import is_same_user
from .slurm import SlurmStep
from .token import JoinToken, find_token

_KEY_BYTES = 32
_LIMIT = 120.0


def _socket_name(step: str) -> str:
    return local_socket.name_for("slurm", step)


def own_token(step: SlurmStep) -> JoinToken:
    try:
        home = find_token(None)
    except SpecError:  # There is no home, or it can't be written.
        return JoinToken(os.urandom(_KEY_BYTES), "this command alone")
    return JoinToken(home.derive(f"slurm {step}".encode()), home.source)


@contextlib.contextmanager
def offering(step: SlurmStep, token: JoinToken) -> Iterator[None]:
    """Gives the secret to this user's processes on this host. It needs a running loop."""

    def give(listener: socket.socket) -> None:
        with log.ignoring("give the step's secret", OSError), listener.accept()[0] as sock:
            if is_same_user(sock):
                sock.send(token.key, socket.MSG_NOSIGNAL)

    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as closing:
        with log.ignoring("offer the step's secret", OSError):
            listener = closing.enter_context(local_socket.listen(_socket_name(str(step))))
            loop.add_reader(listener, give, listener)
            closing.callback(loop.remove_reader, listener)
        yield


def fetch_token(step: SlurmStep) -> JoinToken | None:
    """The first node's secret, or None where Slurm's commands don't work, as in a container."""
    where = f"--jobid={step.job}", f"--nodelist={step.nodes[0]}", "--nodes=1", "--ntasks=1"
    command = ["srun", *where, "--overlap", "--mpi=none", *boot.command(__name__, step)]
    # srun would take the variables of this step for its options.
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SLURM_", "SRUN_")) or name.startswith("SLURM_CONF")
    }
    with log.ignoring("fetch the step's secret", OSError, ValueError, subprocess.SubprocessError):
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_LIMIT
        )
        done.check_returncode()
        return JoinToken(bytes.fromhex(done.stdout.decode()[-2 * _KEY_BYTES :]), "Slurm")
    return None


def main(step: str) -> None:
    with local_socket.connect(_socket_name(step), _LIMIT) as sock:
        print(sock.recv(_KEY_BYTES).hex(), end="")
