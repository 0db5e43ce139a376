"""A rank's collectives, from torch's flight recorder and from our own all-reduce."""

import hashlib
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ...diagnosis.evidence import OTHER, Collective, Communicator
from ...model.text import ranges
from ..context import Communicators
from . import torch_private

Teams = Callable[[], Iterable[Communicators]]
_FINISHED_SHOWN = 4
_UNFINISHED_SHOWN = 32


class _GroupBackend(NamedTuple):
    """One backend of one live group."""

    label: str
    members: tuple[int, ...]
    backend: torch_private.Backend


class RecorderState(NamedTuple):
    """Counters that are cheap to read. While they stay the same, so does the record."""

    sources: dict[str, _GroupBackend]
    #: By backend and the recorder's id for a group: the last operation begun, and the last ended.
    marks: dict[tuple[str, str], tuple[int, int]]

    @property
    def unfinished(self) -> bool:
        """Only a reason to look closer: gloo's threads may note two ends in the wrong order."""
        return any(begun != ended for begun, ended in self.marks.values())


class Record(NamedTuple):
    communicators: dict[str, Communicator]
    collectives: tuple[Collective, ...]
    #: The communicators whose `issued` is only an upper bound.
    vague: frozenset[str] = frozenset()


def communicator_key(kind: str, name: str, members: tuple[int, ...]) -> str:
    """Equal on all members, and different for groups that share a name but not their members."""
    return f"{kind}:{hashlib.blake2s(repr((name, members)).encode(), digest_size=6).hexdigest()}"


def _kinds(sources: dict[str, _GroupBackend]) -> set[str]:
    return {"gloo", *(source.backend.kind for source in sources.values())}


def _end_batches(entries: list[dict[str, Any]]) -> None:
    """NCCL lists a batch's transfers and then the batch, and ever retires only the last."""
    ended: dict[int, bool] = {}
    for entry in reversed(entries):
        if entry["profiling_name"] == "nccl:coalesced":
            ended[entry["pg_id"]] = entry["retired"] or entry.get("state") == "completed"
        elif entry["is_p2p"] and ended.get(entry["pg_id"]):
            entry["retired"] = True


def _merged(old: _GroupBackend, new: _GroupBackend) -> _GroupBackend:
    """A group made again after `destroy_process_group` has the name of the one that we still hold.

    Either may be in use, so only the sum of their operations is an upper bound.
    """
    operations = old.backend.operations + new.backend.operations
    return old._replace(backend=old.backend._replace(operations=operations))


def _collective(key: str, entry: dict[str, Any]) -> Collective:
    op, state = entry["profiling_name"].partition(":")[2], entry.get("state")
    tensors = tuple(map(tuple, entry["input_sizes"][:64])), tuple(entry["input_dtypes"][:64])
    done = entry["retired"] or state == "completed"
    return Collective(key, entry["collective_seq_id"], op, *tensors, done, state == "started")


def _trim(collectives: list[Collective]) -> tuple[Collective, ...]:
    finished = [i for i, entry in enumerate(collectives) if entry.done][-_FINISHED_SHOWN:]
    unfinished = [i for i, entry in enumerate(collectives) if not entry.done]
    shown = {*finished, *unfinished[:_UNFINISHED_SHOWN], *unfinished[-1:]}
    return tuple(collectives[index] for index in sorted(shown))


def _lags(entries: Iterable[dict[str, Any]], state: RecorderState) -> bool:
    """Whether gloo's entries may yet change while this state stays the same.

    gloo moves a mark first, and then writes or retires the entry. A thread can be held up in
    between for any time, since writing takes the GIL.
    """
    marks = {group: mark for (kind, group), mark in state.marks.items() if kind == "gloo"}
    unwritten = {(group, begun) for group, (begun, ended) in marks.items() if begun != ended}
    for entry in entries:
        group = str(entry["pg_id"])
        unwritten.discard((group, entry["op_id"]))
        ended = group in marks and entry["op_id"] <= marks[group][1]
        if ended and not (entry["retired"] or entry["is_p2p"]):
            return True
    return bool(unwritten)


class Recorder:
    """Safe from two threads: each attribute is replaced whole, by a value that is true alone."""

    def __init__(self, teams: Teams, ours: Callable[[], bool]) -> None:
        """`ours` tells whether torch's default group numbers its ranks as we do."""
        self._teams, self._ours = teams, ours
        # A hosted rank's process may have had earlier groups of the same names.
        self._since = time.time_ns()
        self._cached: tuple[RecorderState, Record] | None = None
        #: Each communicator's last entry, which the recorder may since have overwritten.
        self._lasts: dict[str, dict[str, Any]] = {}

    def groups(self) -> Iterable[tuple[str, tuple[int, ...], Any]]:
        for team in self._teams():
            for attribute, suffix in (("group", ""), ("cpu_group", "_cpu")):
                yield team.name + suffix, team.ranks, getattr(team, attribute, None)
        if self._ours():
            for group, members in torch_private.registered_groups().items():
                label = {"default_pg": "world", "undefined": f"ranks {ranges(members)}"}
                yield label.get(group.group_desc, group.group_desc), members, group

    def sources(self) -> dict[str, _GroupBackend]:
        sources: dict[str, _GroupBackend] = {}
        read = set()
        for label, members, group in self.groups():
            if group is not None and id(group) not in read:
                read.add(id(group))
                for backend in torch_private.backends(group):
                    key = communicator_key(backend.kind, backend.name, members)
                    source = _GroupBackend(label, members, backend)
                    sources[key] = _merged(sources[key], source) if key in sources else source
        return sources

    def state(self) -> RecorderState:
        sources = self.sources()
        marks = {
            (kind, str(number)): (at["last_enqueued_collective"], at["last_completed_collective"])
            for kind, record in torch_private.flight_records(_kinds(sources), entries=False).items()
            for number, at in record.get("pg_status", {}).items()
        }
        return RecorderState(sources, marks)

    def cached(self, state: RecorderState) -> Record | None:
        cached = self._cached
        return cached[1] if cached and cached[0] == state else None

    def read(self, state: RecorderState, *, keep: bool) -> Record:
        """Takes milliseconds. `keep` is for a record at rest."""
        records = torch_private.flight_records(_kinds(state.sources), entries=True)
        _end_batches(records.get("nccl", {}).get("entries", []))
        entries = [
            (kind, entry) for kind, record in records.items() for entry in record.get("entries", ())
        ]
        entries.sort(key=lambda item: item[1]["time_created_ns"])
        names = [source.backend[:2] for source in state.sources.values()]
        keys = dict(zip(names, state.sources, strict=True))
        for name in names:
            if names.count(name) > 1:
                keys.pop(name, None)  # Their entries can't be told apart.
        collectives, lasts = [], {}
        for kind, entry in entries:
            if entry["time_created_ns"] >= self._since:
                key = keys.get((kind, entry["process_group"][0]))
                if entry["is_p2p"] or not key:
                    key = kind + OTHER
                lasts[key] = entry
                collectives.append(_collective(key, entry))
        self._lasts = {**self._lasts, **lasts}
        whole = {
            kind
            for kind, record in records.items()
            for first in record.get("entries", ())[:1]
            if first["record_id"] == 0 and first["time_created_ns"] >= self._since
        }
        counts = {
            key: self._count(key, state, kind in whole and (kind, name) in keys, key in lasts)
            for key, (_, _, (kind, name, _)) in state.sources.items()
        }
        record = Record(
            {key: _communicator(source, counts[key]) for key, source in state.sources.items()},
            _trim(collectives),
            frozenset(key for key, count in counts.items() if count is None),
        )
        if keep and not _lags(records.get("gloo", {}).get("entries", ()), state):
            self._cached = state, record
        return record

    def _count(self, key: str, state: RecorderState, whole: bool, fresh: bool) -> int | None:
        """The collectives issued. `whole`: the recorder has lost nothing."""
        kind, _, operations = state.sources[key].backend
        if kind == "nccl" or operations == 0:
            return operations
        last = self._lasts.get(key)
        if last is None:
            return 0 if whole else None
        begun, _ = state.marks.get((kind, str(last["pg_id"])), (None, None))
        if kind in torch_private.HOOKED:  # The hook numbers collectives apart from the backend.
            return begun
        current = last["op_id"] <= operations and (fresh or begun == last["op_id"])
        return last["collective_seq_id"] if current else None

    def reducers(self) -> Record:
        """Our own all-reduces, as communicators beside torch's."""
        communicators: dict[str, Communicator] = {}
        collectives = []
        for team in self._teams():
            if (reducer := team._reducer) is not None:
                members, issued, pending = team.ranks, reducer.issued, reducer.pending
                # Teams with the same members may share one.
                key = communicator_key("custom", reducer.team.name, members)
                if key not in communicators and pending:
                    sizes, dtypes = ((pending[0],),), (pending[1],)
                    collectives.append(Collective(key, issued, "all_reduce", sizes, dtypes, False))
                label = f"{team.name}_custom"
                communicators.setdefault(key, Communicator(label, members, issued, key))
        return Record(communicators, tuple(collectives))


def _communicator(source: _GroupBackend, count: int | None) -> Communicator:
    kind, name, operations = source.backend
    issued = operations if count is None and kind == "gloo" else count
    p2p = kind == "gloo" and (count is None or operations > count)
    return Communicator(source.label, source.members, issued, name, p2p)
