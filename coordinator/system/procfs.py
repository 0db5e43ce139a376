"""What /proc says of a process. None of it needs privileges, or the process's help."""

import contextlib
import glob
import os
import re
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_SYN_SENT = "02"
_TIMER_ABSTIME = "0x1"
_RESTARTED = re.compile("futex|pipe_read|pipe_write|do_wait|lock_inode_wait|wait_for_partner")


class ProcessStats(NamedTuple):
    state: str
    cpu_seconds: float = 0.0
    memory: int = 0

    @property
    def is_stopped(self) -> bool:
        """By a signal or a debugger."""
        return self.state in ("T", "t")

    @property
    def is_gone(self) -> bool:
        return self.state in ("X", "Z")


def read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def stat_fields(entry: int | str) -> list[str]:
    """The fields of `stat` from the state on, since the name may hold anything. Empty if gone.

    It makes few system calls: beside a busy thread, each of them must win the GIL back.
    """
    try:
        with open(f"/proc/{entry}/stat", "rb", buffering=0) as file:
            return file.read(4096).rpartition(b")")[2].decode().split()
    except OSError:
        return []


def owners() -> dict[int, int]:
    """The user of each process, by pid."""
    found = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # It has ended since the listing.
            found[int(name)] = os.stat(f"/proc/{name}").st_uid
    return found


def command_of(pid: int) -> str:
    return " ".join(filter(None, read(f"/proc/{pid}/cmdline").split("\0"))).strip()


def ancestors(pid: int) -> list[int]:
    """The process itself, its parent, and so on."""
    found = []
    while pid and (fields := stat_fields(pid)):
        found.append(pid)
        pid = int(fields[1])
    return found


def descriptors(pid: int) -> Iterator[tuple[str, str]]:
    """The path of each open descriptor, and what it links to. None if the process hides them."""
    for link in glob.glob(f"/proc/{pid}/fd/*"):
        with contextlib.suppress(OSError):  # Closed since the listing.
            yield link, os.readlink(link)


def own_threads() -> list[int]:
    """The ids of this process's threads, native ones included."""
    return list(map(int, os.listdir("/proc/self/task")))


def is_runnable(thread: int) -> bool:
    """Whether this thread of our own process has a core, or wants one."""
    return stat_fields(f"self/task/{thread}")[:1] == ["R"]


def own_libraries() -> set[str]:
    """The paths of the shared libraries that this process has loaded."""
    lines = read("/proc/self/maps").splitlines()
    return {line.split(None, 5)[-1] for line in lines if ".so" in line}


def scan_for_children(pid: int) -> list[int]:
    """Its children, on a kernel without CONFIG_PROC_CHILDREN. It reads a file of every process."""
    return [each for each in owners() if stat_fields(each)[1:2] == [str(pid)]]


def children_of(pid: int) -> list[int]:
    """Those of all its threads."""
    if not os.path.exists("/proc/thread-self/children"):
        return scan_for_children(pid)
    tables = glob.glob(f"/proc/{pid}/task/*/children")
    return [int(word) for table in tables for word in read(table).split()]


def stats(pid: int, thread: int | None = None) -> ProcessStats:
    """The state of one thread, and the CPU time and resident memory of the whole process."""
    if not (fields := stat_fields(pid)):
        return ProcessStats("X")
    own = stat_fields(f"{pid}/task/{thread}") if thread and thread != pid else None
    cpu_seconds = (int(fields[11]) + int(fields[12])) / _TICKS
    return ProcessStats((own or fields)[0], cpu_seconds, int(fields[21]) * _PAGE)


def waited_for_cpu(pid: int, thread: int) -> float:
    """The seconds that the thread has spent ready to run. 0 where the kernel does not count."""
    fields = read(f"/proc/{pid}/task/{thread}/schedstat").split()
    return int(fields[1]) / 1e9 if fields else 0.0


def thread_cpu_seconds(pid: int, thread: int) -> float:
    return sum(map(int, stat_fields(f"{pid}/task/{thread}")[11:13])) / _TICKS


def catches(pid: int, number: int) -> bool:
    """Whether the process has a handler for this signal."""
    match = re.search(r"^SigCgt:\s*([0-9a-f]+)$", read(f"/proc/{pid}/status"), re.MULTILINE)
    return bool(match and int(match[1], 16) >> (number - 1) & 1)


def goes_back_to_sleep(pid: int, thread: int) -> bool:
    """Whether the thread sleeps in a call that it goes back to after a signal.

    Such is a sleep until a given time, as Python's is. C's `sleep` and `poll` are cut short.
    """
    task = f"/proc/{pid}/task/{thread}"
    if "nanosleep" in (channel := read(f"{task}/wchan")):
        return read(f"{task}/syscall").split()[2:3] == [_TIMER_ABSTIME]
    return bool(_RESTARTED.search(channel))


def _path_of(pid: int, inode: int) -> str:
    for link, target in descriptors(pid):
        with contextlib.suppress(OSError):  # Closed since the listing.
            if target.startswith("/") and os.stat(link).st_ino == inode:
                return target
    return f"inode {inode}"


def lock_notes(ranks: dict[int, int]) -> dict[int, str]:
    """For each pid in `ranks` that is blocked on a file lock: the file, and who holds it."""
    holders, notes = {}, {}
    line = re.compile(r"^(\d+): +(-> +)?\w+ +\w+ +\w+ +(-?\d+) +\w+:\w+:(\d+) ", re.MULTILINE)
    for lock, blocked, owner, inode in line.findall(read("/proc/locks")):
        pid = int(owner)
        if not blocked:
            holders[lock] = f"rank {ranks[pid]}" if pid in ranks else f"process {pid}"
        elif pid in ranks:
            holder, path = holders.get(lock, "another process"), _path_of(pid, int(inode))
            notes[pid] = f"Rank {ranks[pid]} waits for a lock on {path}, which {holder} holds."
    return notes


def _address(text: str) -> str:
    words, _, port = text.partition(":")
    packed = b"".join(struct.pack("=I", int(words[i : i + 8], 16)) for i in range(0, len(words), 8))
    host = socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed)
    return f"{host} port {int(port, 16)}"


def connection_notes(ranks: dict[int, int]) -> dict[int, str]:
    """For each pid in `ranks` whose attempt to connect has gone unanswered: where to."""
    tables = (read(f"/proc/self/net/{name}").splitlines()[1:] for name in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table)
    retried = {f"socket:[{r[9]}]": r[2] for r in rows if r[3] == _SYN_SENT and int(r[6], 16)}
    notes = {}
    for pid in ranks if retried else ():
        for _, target in descriptors(pid):
            if target in retried:
                notes[pid] = (
                    f"Rank {ranks[pid]} gets no answer from {_address(retried[target])}."
                    " Check the firewall, and that GroupSpec.interface leads there."
                )
    return notes
