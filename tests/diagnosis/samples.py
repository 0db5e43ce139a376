"""Evidence written by hand, in the shapes that real ranks give."""

from coordinator.diagnosis.evidence import Evidence, RankView
from coordinator.diagnosis.hangs.deadlock import DeadlockDetector
from coordinator.diagnosis.hangs.waits import Waits
from coordinator.diagnosis.operations import (
    ANY,
    OUR_STORE,
    Communicator,
    Completion,
    Frame,
    Operation,
    OperationLog,
    Series,
    compact,
)

SITE = "/opt/venv/lib/python3.11/site-packages"
RUNTIME = (
    Frame("/usr/lib/python3.11/threading.py", 982, "run"),
    Frame(f"{SITE}/coordinator/rank/runtime.py", 80, "_run"),
)


def user(function="step", line=10, source="work()"):
    return (*RUNTIME, Frame("/app/model.py", line, function, source))


def in_torch(op):
    return (
        *user(source=f"dist.{op}(x)"),
        Frame(f"{SITE}/torch/distributed/c10d_logger.py", 83, "wrapper"),
        Frame(f"{SITE}/torch/distributed/distributed_c10d.py", 3000, op, "work.wait()"),
    )


def entry(op="all_reduce", group="world", sequence=5, size=4, done=False, line=10, **more):
    uneven = op in ("barrier", "all_to_all")
    root = 0 if op in ("broadcast", "gather", "reduce", "scatter") else ANY
    made = Operation(0, Series(group), sequence, op, root, ((size,),), ("Float",), 4 * size)
    outcome, site = Completion.DONE if done else Completion.PENDING, user(line=line)[-1:]
    return made._replace(
        **{"outcome": outcome, "site": site, "nbytes": -1 if uneven else 4 * size, **more}
    )


def transfer(op, peer, sequence=1, group="world", tag=0, **more):
    return entry(op, sequence=sequence, series=Series(group, op, peer, tag), **more)


def key_wait(key="ready", **more):
    return Operation(-1, OUR_STORE, 0, "store.wait", keys=(key,))._replace(**more)


class World:
    """Makes evidence for ranks that have issued four collectives on each of their groups."""

    def __init__(self, size, backend="gloo", **groups):
        self.ranks = range(size)
        self.communicators = {
            label: Communicator(label, label, compact(members), backend, label, backend == "gloo")
            for label, members in {"world": self.ranks, **groups}.items()
        }

    def changed(self, label, **changes):
        self.communicators[label] = self.communicators[label]._replace(**changes)
        return self

    def rank(self, rank, stack, *entries, waits=False, step=1, state="S", log=(), **view):
        """With `waits`, it is blocked in the last of `entries`."""
        own = {key: used for key, used in self.communicators.items() if rank in used.members}
        entries = tuple(
            each._replace(number=n, binds_after=each.binds_after or n)
            for n, each in enumerate(entries, 1)
        )
        counts = {Series(key): 4 for key in own} | {e.series: e.sequence for e in entries}
        found = OperationLog(own, counts, entries, entries[-1:] * waits, issued=len(entries))
        seen = RankView(step, stack, {}, False)._replace(**view)
        return Evidence(rank, state, 1.0, 200 << 20, seen, log=found._replace(**dict(log)))

    def blocked(self, rank, *entries, **more):
        return self.rank(rank, in_torch(entries[-1].op), *entries, waits=True, **more)

    def waiting(self, rank, op="all_reduce", group="world", size=4, **more):
        return self.blocked(rank, entry(op, group, size=size), **more)

    def working(self, rank, *entries, **more):
        return self.rank(rank, user("load"), *entries, **more)

    def finished(self, rank, *entries, **more):
        return self.rank(rank, RUNTIME, *entries, step=None, **more)

    def calling(self, rank, op, peer, **more):
        return self.blocked(rank, transfer(op, peer), **more)

    def all_wait_but(self, *others):
        evidence = {rank: self.waiting(rank) for rank in self.ranks}
        return evidence | by_rank(*others)


def by_rank(*evidence):
    return {seen.rank: seen for seen in evidence}


def watch(evidence, *, grace=3.0, members=None, left=(), ticks=40):
    """The first verdict of a run of probes, and its time. `evidence` may depend on the time."""
    detector = DeadlockDetector(grace)
    for now in (tick / 2 for tick in range(ticks)):
        seen = evidence(now) if callable(evidence) else evidence
        running = {rank: e.view.work if e.view else 1 for rank, e in seen.items()}
        running |= dict.fromkeys(left)
        steps = members or {step: list(running) for step in set(running.values()) if step}
        if verdict := detector.observe(now, Waits(seen), running, steps, left):
            return verdict, now
    return None, None
