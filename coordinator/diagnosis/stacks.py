"""Reads a Python stack: whose code each frame is. Stacks explain a verdict, and never make one."""

import itertools
import re
from collections.abc import Iterable

from ..model.text import printable, shorten
from .evidence import Child
from .operations import Frame, Stack

#: A wait for the answer to a peer message.
REPLY = "peers.call"

#: Matches the path of a file of ours. Not all of `testing`, whose faults stand for the user's code.
OUR_FILE = (
    "/coordinator/(?:(?:allreduce|cli|control|diagnosis|host|job|launchers|model|observer|oplog"
    "|probe|protocol|rank|service|system|vllm|watching|wire)/|testing/rank_body)"
)
_OURS = re.compile(OUR_FILE)
_RUNTIME = ("/coordinator/rank/runtime.py", "/coordinator/rank/script/step.py")
_STANDARD = re.compile(r"^<frozen |/lib(64)?/python3\.\d+t?/(?!site-packages/|dist-packages/)")
_TORCH = re.compile(r"-packages/torch/|/torch/(distributed|autograd)/")
_DECORATORS = ("/c10d_logger.py", "/typing_extensions.py")


def runs_steps(frame: Frame) -> bool:
    """Whatever is further out is not the rank's work."""
    return frame.file.endswith(_RUNTIME)


def is_decorator(frame: Frame) -> bool:
    """One that torch puts around its functions."""
    return frame.file.endswith(_DECORATORS)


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


def is_leaving(stack: Stack) -> bool:
    return any(frame.function == "destroy_process_group" for frame in stack)


def _plumbing(frame: Frame) -> bool:
    return is_ours(frame) or is_standard(frame)


def visible(stack: Stack) -> Stack:
    """Without our frames, the standard library's next to them, and torch's logging wrappers."""
    starts = [i for i, frame in enumerate(stack) if runs_steps(frame)]
    stack = stack[starts[0] :] if starts else stack
    runs = (list(run) for _, run in itertools.groupby(stack, _plumbing))
    kept = (frame for run in runs if not any(map(is_ours, run)) for frame in run)
    return tuple(frame for frame in kept if not is_decorator(frame))


def _at_line(file: str, frame: Frame) -> str:
    return f"{file}:{frame.line}" if frame.line else file


def place(stack: Stack) -> str:
    """`load (model.py:10)`: the innermost frame that is most likely the user's own."""
    theirs = [frame for frame in visible(stack) if not is_standard(frame) and not is_torch(frame)]
    own = list(filter(is_users, theirs))
    frames = own or theirs or visible(stack) or [f for f in stack if is_ours(f)] or stack
    if not frames:
        return "native code"
    frame = frames[-1]
    file = frame.file.rpartition("/")[2]
    return printable(shorten(f"{frame.function} ({_at_line(file, frame)})", 100))


def describe_frame(frame: Frame) -> str:
    """`model.py:10 in load: read()`, with a short path."""
    file = frame.file.rpartition("-packages/")[2]
    if is_standard(frame):
        file = file.rpartition("/python3")[2].partition("/")[2] or file
    file = file if len(file) <= 70 else f"...{file[-67:]}"
    source = f": {frame.source}" if frame.source and not is_c10d(frame) else ""
    return f"{_at_line(file, frame)} in {frame.function}{source}"


def own_part(stack: Stack) -> Stack:
    """Of a forked child's stack, what it did not inherit from its parent."""
    forks = [i for i, f in enumerate(stack) if f.file.endswith("/multiprocessing/process.py")]
    return stack[forks[-1] + 1 :] if forks else stack


def busiest_first(children: Iterable[Child]) -> list[Child]:
    """Those that are in the user's code come before those that wait for work."""
    return sorted(
        children, key=lambda child: (not any(map(is_users, child.stack)), not child.stack)
    )


def own_wait(stack: Stack) -> str | None:
    """A wait of ours that is no operation: for a reply, or in the all-reduce's self-test."""
    inner = itertools.takewhile(_plumbing, reversed(stack))
    functions = {frame.function for frame in inner if is_ours(frame)}
    if "wait_for_peers" in functions:
        return "all_reduce"
    return REPLY if functions & {"wait_for_reply", "__await__"} else None


def sleeps_until_woken(stack: Stack) -> bool:
    """As in `thread.join()`, `future.result()` and `await asyncio.to_thread(...)`."""
    in_loop = any(is_standard(f) and f.file.endswith("/selectors.py") for f in stack)
    return in_loop or (bool(stack) and stack[-1].file.endswith("/threading.py"))
