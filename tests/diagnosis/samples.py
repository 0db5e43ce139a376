"""Evidence written by hand, in the shapes that real ranks give."""

from coordinator.diagnosis.evidence import Collective, Communicator, Evidence, Frame, RankView, Wait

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


def entry(op="all_reduce", group="world", sequence=5, size=4, done=False, dtype="Float"):
    return Collective(f"gloo:{group}", sequence, op, ((size,),), (dtype,), done)


class World:
    """Makes evidence for ranks that have issued four collectives on each of their groups."""

    def __init__(self, size, **groups):
        self.ranks = range(size)
        self.groups = {"world": tuple(self.ranks), **groups}

    def rank(self, rank, stack, *entries, step=1, p2p=False, state="S", cpu=1.0, **view):
        communicators = {
            f"gloo:{label}": Communicator(
                label,
                members,
                max((e.sequence for e in entries if e.group == f"gloo:{label}"), default=4),
                label,
                p2p,
            )
            for label, members in self.groups.items()
            if rank in members
        }
        seen = RankView(step, stack, {}, False, communicators, entries)._replace(**view)
        return Evidence(rank, state, cpu, 200 << 20, seen)

    def waiting(self, rank, op="all_reduce", group="world", size=4, **more):
        return self.rank(rank, in_torch(op), entry(op, group, size=size), **more)

    def working(self, rank, *entries, **more):
        return self.rank(rank, user("load"), *entries, **more)

    def finished(self, rank, *entries, **more):
        return self.rank(rank, RUNTIME, *entries, step=None, **more)

    def calling(self, rank, op, *peers, name="", **more):
        return self.rank(rank, in_torch(op), wait=Wait(op, peers, name), **more)

    def all_wait_but(self, *others):
        evidence = {rank: self.waiting(rank) for rank in self.ranks}
        return evidence | by_rank(*others)


def by_rank(*evidence):
    return {seen.rank: seen for seen in evidence}
