"""The processes that a rank has started, such as a loader's workers."""

import asyncio
import re

from ..diagnosis.evidence import Child
from ..diagnosis.stacks import own_part
from ..system import procfs
from ..system.processes import cleans_up
from .stackdump import force_stack

_MOST = 16
_ATTEMPTS, _PAUSE = 8, 0.013
#: torch's workers that load data or compile.
_LOADER, _COMPILER = "pt_data_worker", re.compile(r"/torch/_inductor/compile_worker/")
#: The processes of the watch. A rank inherits them if it is its container's first process.
_OURS = ("coord-observer", "coord-watch")


def list_children(pid: int) -> tuple[Child, ...]:
    found = []
    for child in procfs.children_of(pid)[:_MOST]:
        stats, name = procfs.stats(child), procfs.read(f"/proc/{child}/comm").strip()
        if not stats.is_gone and not cleans_up(child) and name not in _OURS:
            compiles = bool(_COMPILER.search(procfs.read(f"/proc/{child}/cmdline")))
            found.append(Child(child, name, stats.state, passive=compiles or name == _LOADER))
    return tuple(found)


async def add_stacks(children: list[Child], dump_fd: int, *, harmless: bool) -> None:
    """A forked child has its rank's handler and file, so they are asked one at a time."""
    unasked = [index for index, child in enumerate(children) if child.state in ("R", "S")]
    for attempt in range(_ATTEMPTS):
        if not unasked:
            return
        await asyncio.sleep(_PAUSE if attempt else 0)
        for index in unasked.copy():
            child = children[index]
            # A dump can crash a thread that is running Python. One that polls is soon asleep again.
            if not harmless or procfs.goes_back_to_sleep(child.pid, child.pid):
                unasked.remove(index)
                stack = await force_stack(child.pid, child.pid, dump_fd)
                children[index] = child._replace(stack=own_part(stack))
