"""Random programs, and a plain model of how they block. It shares no logic with the verdicts."""

from typing import NamedTuple

from coordinator.diagnosis.operations import Completion
from tests.diagnosis.samples import World, entry, key_wait, transfer

COLLECTIVES = ("all_reduce", "all_reduce", "barrier", "all_gather", "broadcast", "gather")


class Instruction(NamedTuple):
    #: A collective, send, recv, wait (for the instruction `label`), set or get (the key `label`).
    op: str
    label: int
    group: str = "world"
    #: The root, or the other end.
    rank: int = -1


def random_programs(rng, backend, deferred=0.2):
    """Each rank's share of one list of steps, which therefore can't deadlock."""
    size = rng.randint(3, 6)
    groups = {f"g{i}": tuple(sorted(rng.sample(range(size), rng.randint(2, size)))) for i in (0, 1)}
    world, programs = World(size, backend, **groups), {rank: [] for rank in range(size)}
    for label in range(rng.randint(2, 8)):
        kind, (one, other) = rng.random(), rng.sample(range(size), 2)
        if kind < 0.65:
            group, op = rng.choice(list(world.communicators)), rng.choice(COLLECTIVES)
            members = world.communicators[group].members
            root = rng.choice(members) if op in ("broadcast", "gather") else -1
            parts = {rank: Instruction(op, label, group, root) for rank in members}
        elif kind < 0.9 or backend != "gloo":
            parts = {one: Instruction("send", label, rank=other)}
            parts[other] = Instruction("recv", label, rank=one)
        else:
            parts = {rank: Instruction("set" if rank == one else "get", label) for rank in programs}
        for rank, part in parts.items():
            programs[rank].append([part])
    for steps in programs.values():
        for index, (part, *_) in enumerate(steps):
            if part.op not in ("set", "get"):  # That share of the waits comes some steps later.
                later = rng.randrange(index, len(steps)) if rng.random() < deferred else index
                steps[later].append(Instruction("wait", part.label))
    return world, programs


def plant_a_bug(rng, programs):
    """One rank skips a step, repeats one, swaps two, or returns early.

    Returns that rank, and the instructions concerned.
    """
    rank = rng.choice([rank for rank, steps in programs.items() if steps])
    steps, bug = programs[rank], rng.choice(["skip", "repeat", "swap", "return"])
    at = rng.randrange(len(steps))
    changed = [step[0] for step in steps[at : {"swap": at + 2, "return": None}.get(bug, at + 1)]]
    if bug == "skip":
        del steps[at][0]
    elif bug == "repeat":
        again = steps[at][0]._replace(label=100)
        steps.insert(at + 1, [again, Instruction("wait", 100)])
    elif bug == "swap":
        steps[at : at + 2] = reversed(steps[at : at + 2])
    else:
        del steps[at:]
    return rank, changed


class Run:
    """Runs the programs as far as they go. A rank in `slow` halts before that instruction.

    On NCCL the host runs on at once, and it is the device that goes through the instructions.
    """

    def __init__(self, world, programs, slow):
        self.world, self.slow = world, slow
        self.on_device = not world.communicators["world"].blocking
        self.code = {
            rank: [each for step in steps for each in step] for rank, steps in programs.items()
        }
        self.code = {rank: code[: slow.get(rank)] for rank, code in self.code.items()}
        self.at = dict.fromkeys(self.code, 0)
        while ready := [r for r in self.code if self.is_unfinished(r) and self._can_step(r)]:
            self.at[ready[0]] += 1

    def is_unfinished(self, rank):
        return self.at[rank] < len(self.code[rank])

    @property
    def blocked(self):
        return set(filter(self.is_unfinished, self.code))

    @property
    def all_wait_for_keys(self):
        return all(self.is_unfinished(r) and self.code[r][self.at[r]].op == "get" for r in self.at)

    def _series(self, rank, instruction, end):
        """The first `end` instructions of `rank` that pair up in one order with this one."""
        return [
            each
            for each in self.code[rank][:end]
            if (
                each.op in COLLECTIVES
                and each.group == instruction.group
                and instruction.op in COLLECTIVES
            )
            or (
                each.op in ("send", "recv")
                and (each.op, each.rank) == (instruction.op, instruction.rank)
            )
        ]

    def _issue_of(self, rank, index):
        label, code = self.code[rank][index].label, self.code[rank][:index]
        issues = (i for i, each in enumerate(code) if each.op not in ("wait", "set", "get"))
        return next((i for i in issues if code[i].label == label), None)

    def _can_step(self, rank):
        now = self.code[rank][self.at[rank]]
        if now.op == "get":
            done = (each for r, code in self.code.items() for each in code[: self.at[r]])
            return Instruction("set", now.label) in done
        if now.op != "wait" or (index := self._issue_of(rank, self.at[rank])) is None:
            return True
        issue = self.code[rank][index]
        turn = len(self._series(rank, issue, index))
        if issue.op in ("send", "recv"):
            twin = Instruction("send" if issue.op == "recv" else "recv", 0, rank=rank)
            buffered = self.on_device and issue.op == "send"
            return buffered or len(self._series(issue.rank, twin, self.at[issue.rank])) > turn
        needed = self.world.communicators[issue.group].members
        if issue.op == "broadcast":
            needed = [issue.rank]
        elif issue.op == "gather" and rank != issue.rank:
            needed = []
        theirs = (self._series(other, issue, self.at[other])[turn : turn + 1] for other in needed)
        return all([each[::3] for each in found] == [issue[::3]] for found in theirs)

    def evidence(self):
        return {rank: self._look(rank) for rank in self.code}

    def _look(self, rank):
        entries, waits = {}, ()
        ran = len(self.code[rank]) if self.on_device else self.at[rank] + 1
        for index, now in enumerate(self.code[rank][:ran]):
            stuck = index == self.at[rank] and not self.on_device
            if now.op == "get" and stuck:
                waits = (key_wait(str(now.label)),)
            elif now.op == "wait" and (issue := self._issue_of(rank, index)) is not None:
                if stuck:
                    waits = (entries[issue],)
                elif not entries[issue].outcome:
                    outcome = Completion.QUEUED if self.on_device else Completion.DONE
                    entries[issue] = entries[issue]._replace(
                        outcome=outcome, binds_after=len(entries)
                    )
            elif now.op not in ("wait", "set", "get"):
                entries[index] = self._entry(rank, index)._replace(number=len(entries) + 1)
        working = self.is_unfinished(rank) or rank in self.slow
        make = self.world.working if working else self.world.finished
        return make(rank, *entries.values(), log={"waits": waits})

    def _entry(self, rank, index):
        now = self.code[rank][index]
        turn = len(self._series(rank, now, index)) + 1
        if now.op in ("send", "recv"):
            return transfer(now.op, now.rank, turn)
        members = self.world.communicators[now.group].members
        root = members.index(now.rank) if now.rank >= 0 else -1
        return entry(now.op, now.group, 4 + turn, root=root, line=now.label)
