"""Memory shared by the members on one host.

It is a memfd, which peers open through the owner's /proc entry. It has no name in any file system,
so the size of /dev/shm is irrelevant and nothing can leak: the kernel frees it with its last user.
"""

import mmap
import os
import secrets
from dataclasses import dataclass

from ..system.syscalls import memfd_create

#: Room for any C library's `sem_t`, and a cache line or two of its own.
CELL = 128
#: The first cell is the flag by which a member tells the others that it has given up.
ABANDONED = 0
SIGNATURE_BYTES = WORD = 8


@dataclass(frozen=True)
class Layout:
    """A flag, two cells per member, their CPUs, two tables of signatures, two sets of slots."""

    members: int
    #: The size of the whole team: a table has room for the members on other hosts too.
    team_size: int

    @property
    def direct(self) -> bool:
        """Whether each member signals and sums for itself, rather than through the leader.

        That work grows with the square of the team, and measured slower from four members on.
        """
        return self.members <= 3

    @property
    def slot_bytes(self) -> int:
        """Larger slots mean fewer barriers, and more memory to self-test at every start."""
        return max((2 << 20) >> (max(self.members, 2) - 1).bit_length(), 32 << 10)

    @property
    def slots(self) -> int:
        """In each set: one per member, and one for a sum that is made only once."""
        return self.members if self.direct else self.members + 1

    def semaphore(self, member: int) -> int:
        return CELL * (1 + 2 * member)

    def presence(self, member: int) -> int:
        """Two words: how many barriers it has reached, and its pid until it leaves."""
        return self.semaphore(member) + CELL

    @property
    def cpus(self) -> slice:
        """A word for each member: where it ran when it last reached a barrier."""
        start = self.semaphore(self.members)
        return slice(start, start + self.members * WORD)

    def table(self, turn: int) -> int:
        return _round_up(self.cpus.stop, CELL) + turn * _round_up(self.table_bytes, CELL)

    @property
    def table_bytes(self) -> int:
        return self.team_size * SIGNATURE_BYTES

    def slot_set(self, turn: int) -> int:
        return _round_up(self.table(2), mmap.PAGESIZE) + turn * self.slots * self.slot_bytes

    @property
    def total_bytes(self) -> int:
        return self.slot_set(2)


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def create(size: int) -> tuple[int, str]:
    """A descriptor, and the address at which peers can `attach` for as long as it stays open."""
    name = f"coordinator-{secrets.token_hex(12)}"
    descriptor = memfd_create(name)
    try:
        # Reserved now, so that a lack of memory is an error here and not a SIGBUS later.
        os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        os.close(descriptor)
        raise OSError(error.errno, f"{error.strerror} for {size} bytes of shared memory") from None
    return descriptor, f"/proc/{os.getpid()}/fd/{descriptor} {name}"


def attach(address: str, size: int) -> mmap.mmap:
    """Never close the result: tensors point into it. It is unmapped with the last of them."""
    path, name = address.split()
    # In another pid namespace the path names a stranger's file, which must not even be opened.
    if name not in os.readlink(path):
        raise OSError(f"{path} is another file here: the ranks do not share a pid namespace")
    descriptor = os.open(path, os.O_RDWR)
    try:
        return mmap.mmap(descriptor, size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    finally:
        os.close(descriptor)
