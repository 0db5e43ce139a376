"""A one-node Ray cluster on loopback, in processes that can't outlive this one."""

import contextlib
import json
import os
import select
import shutil
import signal
import site
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from ...host.keeper import SWEEP_LIMIT, keep
from ...model.errors import unplaceable
from ...model.text import printable, shorten
from ...system import log
from ...system.boot import command

#: Ray's sockets lie some 70 bytes below its folder, and a socket's path may have 107.
_LONGEST_TEMP = 16
#: Our traffic does not use the object store, and Ray would claim a third of the host's memory.
_OBJECT_STORE = 256 << 20


class EmbeddedCluster:
    """Starts at once. `options` are for `ray.init` in the head."""

    def __init__(self, **options: object) -> None:
        _ensure_token()
        temp = tempfile.gettempdir()
        short = len(os.fsencode(temp)) <= _LONGEST_TEMP or not os.access("/tmp", os.W_OK)
        self._home = Path(tempfile.mkdtemp(prefix="coord-", dir=temp if short else "/tmp"))
        changes = _kept_inside(self._home)
        self._before = dict(os.environ)
        self._changed = tuple(changes)
        with contextlib.ExitStack() as on_error:
            on_error.callback(shutil.rmtree, self._home, ignore_errors=True)
            # Unless this file exists, a head asks cloud metadata addresses which cloud it is on.
            (self._home / "ray_bootstrap_config.yaml").write_text("{}\n")
            with open(self._home / "head.log", "wb") as log:
                self._process = subprocess.Popen(
                    command(__name__, os.getpid(), self._home, json.dumps(options)),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env={**self._before, **changes},
                    start_new_session=True,
                )
            on_error.pop_all()

    def wait_until_up(self, check_cancelled: Callable[[], None]) -> str:
        """The head's address. `check_cancelled` is called meanwhile, and raises to give up."""
        assert self._process.stdout
        poller = select.poll()
        poller.register(self._process.stdout, select.POLLIN)
        while not poller.poll(50):
            check_cancelled()
        if address := self._process.stdout.readline().decode().strip():
            return address
        reason = "its head was killed"
        with contextlib.suppress(OSError, IndexError):  # It wrote nothing.
            reason = (self._home / "head.log").read_text(errors="replace").strip().splitlines()[-1]
        raise unplaceable(f"the embedded Ray cluster did not start: {shorten(printable(reason))}")

    def inherited(self, name: str) -> bool:
        return name in self._before

    def restore(self, environ: dict[str, str]) -> None:
        """Give ranks back what only Ray was meant to see changed, such as the home directory."""
        for name in self._changed:
            if name in self._before:
                environ[name] = self._before[name]
            else:
                environ.pop(name, None)

    def stop(self) -> None:
        with log.ignoring("stop the embedded Ray cluster", subprocess.TimeoutExpired):
            self._process.terminate()
            self._process.wait(SWEEP_LIMIT + 3)
        if self._process.stdout:
            self._process.stdout.close()
        shutil.rmtree(self._home, ignore_errors=True)


def _ensure_token() -> None:
    """Make the user's token if there is none, as a bare `ray.init()` does. Both ends need it."""
    from . import private  # Here, since the keeper of the head must not import Ray.

    try:
        private.ensure_token(create_token_if_missing=True)
    except Exception as error:  # Its class depends on Ray's version.
        raise unplaceable(
            "the embedded Ray cluster has no token: set RAY_AUTH_TOKEN to any secret. "
            f"Ray says: {shorten(printable(str(error)))}"
        ) from None


def _kept_inside(home: Path) -> dict[str, str]:
    changes = {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ADDRESS": "",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this means loopback.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    }
    token = os.path.expanduser("~/.ray/auth_token")
    given = os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")
    if not given and os.path.exists(token):
        changes["RAY_AUTH_TOKEN_PATH"] = token
    return changes


def main(owner: str, home: str, options: str) -> None:
    """The keeper of the head. Its stdout carries the address and nothing else."""
    answer = os.dup(1)
    os.dup2(2, 1)

    def run_head() -> None:
        import ray

        from .private import start_head

        try:
            start_head(home, **{"object_store_memory": _OBJECT_STORE} | json.loads(options))
        except Exception as error:
            os.write(2, f"\n{type(error).__name__}: {' '.join(str(error).split())}\n".encode())
            os.write(answer, b"\n")
        else:
            os.write(answer, f"{ray.get_runtime_context().gcs_address}\n".encode())
        # Ray's processes die with the thread that started them, so this one stays.
        while True:
            signal.pause()

    try:
        keep(int(owner), run_head)
    finally:
        shutil.rmtree(home, ignore_errors=True)
