"""Ways to break the custom all-reduce on one rank. Each is a context manager."""

import contextlib
import itertools
import resource
from unittest import mock

from coordinator.allreduce import segment
from coordinator.allreduce.arena import Arena


@contextlib.contextmanager
def no_room():
    """A real limit of the kernel's on the size of the segment."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def other_pid_namespace():
    """The owner's address leads to one of this process's own files."""
    attach = segment.attach
    return mock.patch.object(
        segment, "attach", lambda at, size: attach(f"/proc/self/fd/2 {at.split()[1]}", size)
    )


def wrong_sum(when):
    """Spoils the last element of each turn for which `when(arena, chunk, count)` holds."""
    real, counter = Arena.sum_chunk, itertools.count()

    def sum_chunk(arena, plan, chunk, signature):
        table = real(arena, plan, chunk, signature)
        if when(arena, chunk, next(counter)):
            chunk.view(-1)[-1] += 1
        return table

    return mock.patch.object(Arena, "sum_chunk", sum_chunk)


def deep_in_the_buffer():
    return wrong_sum(lambda arena, chunk, _: chunk.nbytes == arena.slot_bytes and arena._turn == 0)


def only_sometimes():
    return wrong_sum(lambda _, __, count: count == 2)


def stale_slot():
    """The rank's data reaches each set of slots once, and never again."""
    real, counter = Arena.sum_chunk, itertools.count()

    def sum_chunk(arena, plan, chunk, signature):
        if next(counter) >= 2:
            chunk.copy_(plan[arena._turn ^ 1].own)
        return real(arena, plan, chunk, signature)

    return mock.patch.object(Arena, "sum_chunk", sum_chunk)


def crash_in_the_self_test():
    return mock.patch.object(Arena, "sum_chunk", side_effect=MemoryError("none \x1b[2Jleft" * 99))
