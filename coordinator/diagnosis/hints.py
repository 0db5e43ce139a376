"""Advice for common causes. Each hint is given only on evidence of its cause."""

import re
from collections.abc import Collection

from .evidence import AllEvidence, Evidence, RankError
from .operations import CUSTOM

_INTERFACE = (
    "Ranks may be using the wrong network interface. Set GroupSpec.interface to one that every "
    "host can reach, and check GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
)
_PEER_ACCESS = (
    "GPU peer access may be broken (PCIe ACS or the IOMMU). Try NCCL_P2P_DISABLE=1 and "
    'custom_all_reduce="off".'
)
_SHM = "/dev/shm may be too small. Enlarge it, for example with docker run --shm-size."
_BY_MESSAGE = {
    r"Unable to find (address|interface) for|no socket interface found|ifa != nullptr"
    r"|connectFullMesh failed|socket(Start|Poll)Connect|No route to host": _INTERFACE,
    r"(?i)peer (access|mapping)|cudaIpcOpenMemHandle|transport/p2p": _PEER_ACCESS,
    r"/dev/shm/nccl|insufficient shared memory|out of shared memory": _SHM,
    r"Duplicate GPU detected": "Two ranks use one GPU. Use ctx.device, not a fixed device index.",
    r"NCCL operation failed": "NCCL's reason is in that rank's stderr. NCCL_DEBUG=WARN adds to it.",
    r"CUDA out of memory": "Check with nvidia-smi whether another process holds this GPU's memory.",
}
_LOCKING = re.compile(r"/filelock/|/file_baton\.py|/fasteners/|/portalocker/")
_LOCK_CALL = re.compile(r"\b(flock|lockf)\(")
_LOCK = (
    "It waits for a lock file. If the process that took the lock is gone, delete the file; "
    "torch's extension builds and Hugging Face downloads keep theirs under ~/.cache."
)
_GIL = "It did not answer, so native code is probably holding the GIL."
_STOPPED = "Something stopped it: job control, a debugger or kill -STOP. SIGCONT resumes a process."
_STORAGE = "It is in uninterruptible sleep, which points to a hung file system or device driver."


def hints_for(error: RankError) -> tuple[str, ...]:
    """What the text of one of torch's exceptions suggests."""
    if not error.from_torch:
        return ()
    return tuple(hint for pattern, hint in _BY_MESSAGE.items() if re.search(pattern, error.message))


def _for_rank(seen: Evidence) -> str | None:
    if seen.is_halted:
        return _STOPPED
    if seen.state == "D":
        return _STORAGE
    in_library = any(_LOCKING.search(frame.file) for frame in seen.stack[-4:])
    if in_library or (seen.stack and _LOCK_CALL.search(seen.stack[-1].source)):
        # The host can name the holder of a kernel lock, and then it is not stale.
        return None if any(" a lock on " in note for note in seen.notes) else _LOCK
    return _GIL if seen.view is None and seen.stack else None


def culprit_hints(evidence: AllEvidence, culprits: Collection[int]) -> tuple[str, ...]:
    """What the culprits' states suggest, and what any host has noticed."""
    own = (_for_rank(evidence[rank]) for rank in culprits if rank in evidence)
    first = sorted(evidence, key=lambda rank: rank not in culprits)
    notes = dict.fromkeys(note for rank in first for note in evidence[rank].notes)
    return (*list(notes)[:3], *dict.fromkeys(hint for hint in own if hint))


def transport_hints(evidence: AllEvidence, backends: Collection[str]) -> tuple[str, ...]:
    """For ranks that all entered an operation which never ended."""
    on_gpu = any(seen.view and seen.view.on_gpu for seen in evidence.values())
    if on_gpu or any(backend.startswith("nccl") for backend in backends):
        nccl = "NCCL_DEBUG=INFO shows the transport. Try NCCL_IB_DISABLE=1, or NCCL_SHM_DISABLE=1."
        return _PEER_ACCESS, nccl, _INTERFACE
    if set(backends) == {CUSTOM}:
        return ('Try custom_all_reduce="off".',)
    return _INTERFACE, "A firewall, or an MTU that differs between hosts, can drop data silently."
