"""Reads a Python stack: whose code each frame is, and whether the thread waits for other ranks."""

import itertools
import re

from ..model.text import printable, shorten
from .evidence import Evidence, Frame, Stack

#: Functions of torch.distributed that block until a recorded collective ends.
COLLECTIVES = frozenset(
    {"barrier", "broadcast", "gather", "scatter", "reduce", "all_reduce", "all_reduce_coalesced"}
    | {"all_gather", "all_gather_coalesced", "all_gather_into_tensor", "all_gather_single"}
    | {"reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor"}
    | {"all_to_all", "all_to_all_single"}
)
TRANSFERS = frozenset({"send", "recv"})
MAKING_A_GROUP = frozenset({"init_process_group", "new_group", "split_group"})
#: Waits that are not in a function of torch.distributed.
RENDEZVOUS, REPLY, WORK, BACKWARD = "a rendezvous", "peers.call", "wait()", "backward"
DDP = "DistributedDataParallel"
#: Native calls that compute, and also wait for whatever collectives they have issued.
MAY_COMPUTE = frozenset({BACKWARD, DDP})
#: Waits that may be for any of the rank's unfinished collectives.
ON_HANDLES = MAY_COMPUTE | {WORK}

#: Not all of `testing`, whose faults stand for the user's code.
_OURS = re.compile(
    "/coordinator/(?:(?:allreduce|cli|control|diagnosis|host|launchers|model|protocol|rank|service"
    "|system|wire)/|testing/rank_body)"
)
_RUNTIME = "/coordinator/rank/runtime.py"
#: Their functions stand in for torch's, and call them.
WRAPPERS = tuple(
    f"/coordinator/rank/{name}.py"
    for name in ("observe/cuda_graphs", "observe/transfers", "startup/rendezvous")
)
_STANDARD = re.compile(r"^<frozen |/lib(64)?/python3\.\d+t?/(?!site-packages/|dist-packages/)")
_TORCH = re.compile(r"-packages/torch/|/torch/(distributed|autograd)/")
_STORE_WAIT = re.compile(r"(?i)^(?!.* if .* else ).*store(\(\))?\.(wait|get|multi_get)\(")
_OUR_RENDEZVOUS = re.compile(r"\b(ProcessGroup(Gloo|NCCL)|TCPStore)\(")


def is_ours(frame: Frame) -> bool:
    return bool(_OURS.search(frame.file))


def is_standard(frame: Frame) -> bool:
    return bool(_STANDARD.search(frame.file))


def is_torch(frame: Frame) -> bool:
    return bool(_TORCH.search(frame.file))


def is_users(frame: Frame) -> bool:
    """Most likely the user's own, and not a library's."""
    return not (is_standard(frame) or is_torch(frame) or "-packages/" in frame.file)


def is_c10d(frame: Frame) -> bool:
    return frame.file.endswith("/torch/distributed/distributed_c10d.py")


def _plumbing(frame: Frame) -> bool:
    return is_ours(frame) or is_standard(frame)


def visible(stack: Stack) -> Stack:
    """Without our frames, the standard library's next to them, and torch's logging wrappers."""
    starts = [i for i, frame in enumerate(stack) if frame.file.endswith(_RUNTIME)]
    stack = stack[starts[0] :] if starts else stack
    runs = (list(run) for _, run in itertools.groupby(stack, _plumbing))
    kept = (frame for run in runs if not any(map(is_ours, run)) for frame in run)
    return tuple(frame for frame in kept if not frame.file.endswith("/c10d_logger.py"))


def place(stack: Stack) -> str:
    """`load (model.py:10)`: the innermost frame that is most likely the user's own."""
    theirs = [frame for frame in visible(stack) if not is_standard(frame) and not is_torch(frame)]
    own = list(filter(is_users, theirs))
    frames = own or theirs or visible(stack) or [f for f in stack if is_ours(f)] or stack
    if not frames:
        return "native code"
    frame = frames[-1]
    file = frame.file.rpartition("/")[2]
    return printable(shorten(f"{frame.function} ({file}:{frame.line})", 100))


def blocked_in(stack: Stack) -> str | None:
    """The operation in which this stack waits for other ranks, if it shows one."""
    stack = tuple(frame for frame in stack if not frame.file.endswith(WRAPPERS))
    if not stack:
        return None
    top = stack[-1]
    if is_c10d(top) and top.function in COLLECTIVES | TRANSFERS | {"monitored_barrier"}:
        return top.function
    if is_c10d(top) and top.function in ("isend", "irecv"):  # NCCL's first one waits to connect.
        return top.function[1:]
    if is_torch(top):
        functions = {frame.function for frame in itertools.takewhile(is_torch, reversed(stack))}
        if "wait_tensor" in functions:  # Where DTensor and functional collectives block.
            return WORK
        return min(functions & MAKING_A_GROUP, default=None)
    inner = itertools.takewhile(_plumbing, reversed(stack))
    functions = {frame.function for frame in inner if is_ours(frame)}
    if "wait_for_peers" in functions:
        return "all_reduce"
    if functions & {"wait_for_reply", "__await__"}:
        return REPLY
    if _STORE_WAIT.search(top.source) or (is_ours(top) and _OUR_RENDEZVOUS.search(top.source)):
        return RENDEZVOUS
    return WORK if is_ours(top) and ".wait()" in top.source else None


def is_halted(seen: Evidence) -> bool:
    """Stopped by a signal or a debugger."""
    return seen.state in ("T", "t")


def is_gone(seen: Evidence) -> bool:
    return seen.state in ("X", "Z")


def waits_through(seen: Evidence) -> str | None:
    """The collective that another thread is in, while the step only sleeps until it is woken.

    That is how `thread.join()`, `future.result()` and `await asyncio.to_thread(...)` look. Nothing
    shows that it is this thread that the step waits for, so it explains a hang and proves none.
    """
    view = seen.view
    if not view or view.step is None or not view.stack or is_halted(seen):
        return None
    in_loop = any(is_standard(f) and f.file.endswith("/selectors.py") for f in view.stack)
    if not in_loop and not view.stack[-1].file.endswith("/threading.py"):
        return None
    return next((op for op in map(blocked_in, view.threads.values()) if op in COLLECTIVES), None)


def waits_in(seen: Evidence) -> str | None:
    """The operation in which this rank waits for others. A stopped rank waits for nobody."""
    if is_halted(seen) or is_gone(seen):
        return None
    return seen.view.wait.op if seen.view and seen.view.wait else blocked_in(seen.stack)
