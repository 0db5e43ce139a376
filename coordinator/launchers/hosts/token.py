"""The secret that the nodes of a job prove to each other."""

import contextlib
import hashlib
import hmac
import os
import secrets
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from ...model.errors import SpecError

VARIABLE = "COORDINATOR_TOKEN"
DEFAULT_FILE = "~/.coordinator/token"
_LONGEST = 4096


@dataclass(frozen=True)
class JoinToken:
    key: bytes = field(repr=False)
    #: Where it came from, for an error to say.
    source: str

    def derive(self, salt: bytes) -> bytes:
        """A further secret that both ends have, though only `salt` is sent."""
        return hmac.digest(self.key, b"agent" + salt, "sha256")


def find_token(file: str | os.PathLike[str] | None) -> JoinToken:
    """From `file`, else from the variable, else from the user's home. Raises `SpecError`."""
    if file is None and VARIABLE in os.environ:
        return _token(os.fsencode(os.environ[VARIABLE]), VARIABLE)
    try:
        path = _own_file() if file is None else Path(file).expanduser()
        with path.open("rb") as reading:
            return _token(reading.read(_LONGEST + 1), str(path))
    except (OSError, RuntimeError) as error:  # The second, for a user without a home.
        reason = getattr(error, "strerror", None) or error
        advice = "" if file else f". Set {VARIABLE} to the same secret on every node"
        raise SpecError(
            f"can't use the token file {file or DEFAULT_FILE}: {reason}{advice}"
        ) from None


def _token(text: bytes, source: str) -> JoinToken:
    if not text.strip() or len(text) > _LONGEST:
        raise SpecError(f"{source} must hold a token of 1 to {_LONGEST} bytes")
    return JoinToken(hashlib.sha256(text.strip()).digest(), source)


def _own_file() -> Path:
    path = Path(DEFAULT_FILE).expanduser()
    if not path.exists():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(secrets.token_hex(32), file=draft, flush=True)
            os.fsync(draft.fileno())
            # Nodes that share a home race to make it. One link wins, and is whole from the start.
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    if path.stat().st_mode & 0o077:
        raise SpecError(f"other users have access to {path}; delete it, and a new one is made")
    return path
