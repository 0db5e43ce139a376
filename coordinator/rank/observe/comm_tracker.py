"""With whom a rank communicated during one call. Cheap enough to be read for every call."""

import operator
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from ...diagnosis.evidence import ANY_SOURCE, CommSummary, Route
from . import torch_private
from .observer import Observer
from .recorder import Teams, communicator_key
from .transfers import TransferCounter

#: How long a finished collective may take to be recorded as such.
_RECORDING_LAG = 0.5


class _TrackedGroup(NamedTuple):
    #: A strong reference would keep its connections open after the user has destroyed it.
    ref: "weakref.ref[Any]"
    name: str
    members: tuple[int, ...]
    count: Callable[[Any], int]
    #: The names of its communicators.
    keys: tuple[str, ...] = ()


class CommCounts(NamedTuple):
    """The counters at one moment."""

    operations: dict[int, int]
    begun: dict[str, int]
    balances: dict[Route, int]


class CommTracker:
    def __init__(
        self, rank: int, teams: Teams, observer: Observer, owner_communicates: bool
    ) -> None:
        self._owner_communicates = owner_communicates
        self._rank, self._teams, self.observer = rank, teams, observer
        self.transfers = TransferCounter(rank, self._members)
        self._last = CommCounts({}, {}, {})
        self._known: tuple[object, dict[int, _TrackedGroup]] = None, {}

    def before_call(self, *, exact: bool) -> CommCounts:
        """Unless it is `exact`, what threads did since the last call counts as this call's."""
        stale = exact or self._owner_communicates or self._known[0] is None
        return self._counts() if stale else self._last

    def forget(self) -> None:
        """After a phase, which may have made or used the context's groups."""
        self._known = None, {}

    def _counts(self) -> CommCounts:
        """The same object for as long as nothing happens."""
        groups, last = self._groups(), self._last
        operations = {
            key: group.count(counted)
            for key, group in groups.items()
            if (counted := group.ref()) is not None
        }
        if operations != last.operations or self.transfers.begun.items() != last.begun.items():
            self._last = CommCounts(
                operations, dict(self.transfers.begun), dict(self.transfers.balances)
            )
        return self._last

    def since(self, before: CommCounts, *, counted: bool) -> CommSummary | None:
        """None if nothing happened. `counted` adds what proves that ranks are in step."""
        now = self._counts()
        if now is before and not counted:
            return None
        partners: set[int] = set()
        begun: dict[str, int] = {}
        for key, group in self._groups().items():
            # gloo counts transfers among a group's operations.
            transfers = now.begun.get(group.name, 0) - before.begun.get(group.name, 0)
            count = now.operations.get(key, 0) - before.operations.get(key, 0) - transfers
            begun |= dict.fromkeys(group.keys, count)
            if count > 0:
                partners.update(group.members)
        changes = Counter(now.balances)
        changes.subtract(before.balances)
        partners.update(end for route, n in changes.items() if n for end in route[1:])
        mask = sum(1 << rank for rank in partners - {ANY_SOURCE})
        if not counted:
            return CommSummary(mask)
        balances = {route: (total, changes[route]) for route, total in now.balances.items()}
        issued = self.observer.issued()
        collectives = {key: (issued.get(key), begun.get(key, 0)) for key in {*issued, *begun}}
        return CommSummary(mask, collectives, balances)

    def awaits_outsiders(self, comm: CommSummary, ranks: Collection[int]) -> bool:
        """Whether an operation with a partner outside `ranks` is unfinished."""

        def any_outside(others: Iterable[int]) -> bool:
            return any(r != ANY_SOURCE and comm.involves(r) for r in set(others) - set(ranks))

        if not any_outside(range(comm.partners.bit_length())):
            return False
        deadline = time.monotonic() + _RECORDING_LAG
        while any_outside(self.transfers.unfinished() | self.observer.unfinished_with()):
            if time.monotonic() > deadline:
                return True
            time.sleep(0.01)
        return False

    def _members(self, group: Any) -> tuple[int, ...]:
        known = self._groups().get(id(group))
        return known.members if known else ()

    def _groups(self) -> dict[int, _TrackedGroup]:
        if (stamp := torch_private.registry_stamp()) != self._known[0]:
            found = {
                id(group): _TrackedGroup(
                    weakref.ref(group),
                    group.group_name,
                    members,
                    torch_private.counter(group),
                    tuple(communicator_key(each.kind, each.name, members) for each in backends),
                )
                for _, members, group in self.observer.groups()
                if len(members) > 1 and (backends := torch_private.backends(group))
            }
            for team in self._teams():
                if reducer := team._reducer:
                    count = operator.attrgetter("issued")
                    found[id(reducer)] = _TrackedGroup(weakref.ref(reducer), "", team.ranks, count)
            self._known = stamp, found
        return self._known[1]
