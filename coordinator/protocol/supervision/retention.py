"""For how long the tensors that an ended group kept are held for later groups.

Each group holds what it has asked for. Once a later group serves, that one has asked for all that a
start needs, so the rest goes. What was first kept in a call has longer to be asked for again: until
the next serving group has ended too, or the worker is replaced.
"""

from dataclasses import dataclass

from .commands import ReleaseKept, SupervisorOut

#: While no group serves: the failed starts whose work is saved.
_MOST = 3


@dataclass(eq=False)
class _EndedGroup:
    id: int
    worker: int
    served: bool
    trimmed: bool = False


class Retention:
    def __init__(self, out: SupervisorOut) -> None:
        self._out = out
        self._ended: list[_EndedGroup] = []

    def add(self, group: int, worker: int, served: bool) -> None:
        self._ended.append(_EndedGroup(group, worker, served))

    def review(self, worker: int, *, serving: bool) -> None:
        served = [each for each in self._ended if each.served and each.worker == worker]
        last = max(served, key=lambda each: each.id, default=None)
        if last and serving and not last.trimmed:
            last.trimmed = True
            self._out(ReleaseKept(last.id, everything=False))
        others = [each for each in self._ended if each is not last]
        self._release(others if serving else others[:-_MOST])

    def release_all(self) -> None:
        self._release(list(self._ended))

    def _release(self, groups: list[_EndedGroup]) -> None:
        for each in groups:
            self._ended.remove(each)
            self._out(ReleaseKept(each.id, everything=True))
