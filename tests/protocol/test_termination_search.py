"""Every interleaving of three ranks, their network and the detector.

Counting (`MessageCounter`), de-duplication (`Outbox`, `Inbox`) and the decision (`behind`) are the
product's code. The model supplies what the runtime leaves to chance:

- Any message ever sent may arrive at any time, any number of times. That covers reordering,
  duplicates, resends and stale connections.
- Handlers overlap, and each of their sends is a step of its own.
- The detector visits the ranks one at a time, in any order, at any times.
"""

import functools
import itertools
import pickle
from collections import deque
from typing import NamedTuple

import pytest

from coordinator.diagnosis.evidence import Counters
from coordinator.protocol.delivery import Inbox, Outbox
from coordinator.protocol.termination import MessageCounter, behind

RANKS = (0, 1, 2)


class Message(NamedTuple):
    """A message to `receiver`, whose handler sends `children` in order."""

    receiver: int
    children: tuple["Message", ...] = ()
    #: A hold, or a message to oneself: it uses no connection.
    local: bool = False


def to(receiver, *children):
    return Message(receiver, children)


def hold(rank, *children):
    return Message(rank, children, local=True)


#: What calls sent before the drain began, by rank.
PROGRAMS = {
    "chain": {0: [to(1, to(2, to(0, to(1, to(2)))))]},
    "tree": {0: [to(1, to(2, to(0)), to(0, to(2)))]},
    "one pair, overlapping": {0: [to(1, to(0, to(1), to(1, to(2)))), to(1)]},
    "crossing": {0: [to(1, to(2, to(1)))], 2: [to(1, to(0))]},
    "reply with a callback": {0: [to(1, to(2, to(1, to(0, to(2)))))], 1: [to(2)]},
    "timer": {0: [to(1, hold(1, to(2, to(1)), to(0)))]},
}


class Rank:
    """The product's state on one rank."""

    def __init__(self):
        self.tally = MessageCounter()
        self.outboxes = [Outbox() for _ in RANKS]
        self.inboxes = [Inbox() for _ in RANKS]

    def key(self):
        sent, handled, *_ = self.tally.snapshot()
        return (
            tuple(sorted(sent.items())),
            tuple(sorted(handled.items())),
            tuple((box.next_number, tuple(box.kept)) for box in self.outboxes),
            tuple(box.received for box in self.inboxes),
        )


class World:
    def __init__(self, program, dedupe=True):
        self.dedupe = dedupe
        self.ranks = [Rank() for _ in RANKS]
        #: (sender, number, message), for good.
        self.network = set()
        #: (sender, message): taken from the socket, and not yet in the queue.
        self.received = []
        #: (sender, message, how many of its children it has sent): queued or running.
        self.handlers = []
        #: The truth, kept without the code under test.
        self.unfinished = sum(size(m) for messages in program.values() for m in messages)
        for rank, messages in program.items():
            for message in messages:
                self.send(rank, message)

    def key(self):
        work = tuple(sorted(self.received)), tuple(sorted(self.handlers))
        return (*(rank.key() for rank in self.ranks), frozenset(self.network), *work)

    def send(self, sender, message):
        self.ranks[sender].tally.sending(message.receiver)
        if message.local:
            self.handlers.append((sender, message, 0))
            return
        outbox = self.ranks[sender].outboxes[message.receiver]
        self.network.add((sender, outbox.next_number, message))
        outbox.keep(message)

    def arrive(self, sender, number, message):
        inbox = self.ranks[message.receiver].inboxes[sender]
        if inbox.accept(number) or not self.dedupe:
            self.received.append((sender, message))
        self.ranks[sender].outboxes[message.receiver].acknowledge(inbox.received)

    def enqueue(self, sender, message):
        self.received.remove((sender, message))
        self.handlers.append((sender, message, 0))

    def step(self, sender, message, done):
        self.handlers.remove((sender, message, done))
        if done < len(message.children):
            self.send(message.receiver, message.children[done])
            self.handlers.append((sender, message, done + 1))
        else:
            self.ranks[message.receiver].tally.finished(sender)
            self.unfinished -= 1

    def moves(self):
        yield from (("arrive", *packet) for packet in sorted(self.network))
        yield from (("enqueue", *item) for item in self.received)
        yield from (("step", *item) for item in self.handlers)

    def pending(self, rank):
        return sum(message.receiver == rank for _, message, _ in self.handlers)


def size(message):
    return 1 + sum(map(size, message.children))


def explore(program, dedupe=True, limit=None):
    """Every reachable world, and for each the moves to its successors by index."""
    worlds, edges = [World(program, dedupe)], []
    index = {worlds[0].key(): 0}
    while len(edges) < len(worlds) and len(edges) != limit:
        frozen, found = pickle.dumps(worlds[len(edges)]), {}
        for name, *args in worlds[len(edges)].moves():
            world = pickle.loads(frozen)
            getattr(world, name)(*args)
            number = index.setdefault(world.key(), len(worlds))
            if number == len(worlds):
                worlds.append(world)
            if number != len(edges):
                found[number] = f"{name} {args[0]}->{args[-2 if name == 'step' else -1].receiver}"
        edges.append(found)
    return worlds, edges


@functools.cache
def graph(name):
    return explore(PROGRAMS[name])


def forests(sender, count):
    """Every way for one handler to cause `count` messages."""
    if not count:
        yield ()
    for below, receiver in itertools.product(range(count), RANKS):
        for children in forests(receiver, below):
            for rest in forests(sender, count - 1 - below):
                yield (Message(receiver, children, local=receiver == sender), *rest)


# A detector: `look` is what a rank reports, or None while it would keep the detector waiting.


class PerPair:
    def look(self, world, rank):
        sent, handled, *_ = world.ranks[rank].tally.snapshot()
        return tuple(sorted(sent.items())), tuple(sorted(handled.items()))

    def quiet(self, reports):
        return not behind({rank: Counters(*map(dict, reports[rank])) for rank in RANKS})


class GrandTotals(PerPair):
    def quiet(self, reports):
        sent, handled = (sum(n for report in reports for _, n in report[i]) for i in (0, 1))
        return sent == handled


class TwoBarriers:
    """The drain begins at the first barrier. A rank enters the second when its pool is empty."""

    def look(self, world, rank):
        return None if world.pending(rank) else "entered"

    def quiet(self, reports):
        return True


class TwoBarriersAfterTheNetwork(TwoBarriers):
    """The same at its best: no rank moves on while any message is on the wire."""

    def look(self, world, rank):
        on_the_wire = any(box.kept for each in world.ranks for box in each.outboxes)
        return None if on_the_wire else super().look(world, rank)


class OwnFutures(TwoBarriers):
    """A rank enters a barrier when everything that it has sent so far has been handled."""

    def look(self, world, rank):
        sent = world.ranks[rank].tally.snapshot().sent
        handled = {peer: world.ranks[peer].tally.snapshot().handled.get(rank) for peer in sent}
        return "entered" if sent == handled else None


class PendingCounts(OwnFutures):
    """All-reduce of handlers pending here plus own messages unanswered, until the sum is zero."""

    def look(self, world, rank):
        return world.pending(rank) + (super().look(world, rank) is None)

    def quiet(self, reports):
        return sum(reports) == 0


class Findings(NamedTuple):
    #: Some round said "quiet".
    ended: bool
    #: The shortest run in which a round says "quiet" with work left, if there is one.
    early: list[str] | None
    #: The same for a round that began after the last handler and does not say so.
    missed: list[str] | None


def search(worlds, edges, detector):
    """A round that says "look again" changes nothing, so one round from any world covers all."""
    looks = [[detector.look(world, rank) for rank in RANKS] for world in worlds]
    quiet = functools.cache(detector.quiet)
    start = (0, (None,) * len(RANKS), False)
    parents, frontier = {start: None}, deque([start])
    ended, early, missed = False, None, None

    def trace(state):
        return [] if parents[state] is None else [*trace(parents[state][0]), parents[state][1]]

    while frontier:
        number, reports, began_quiet = state = frontier.popleft()
        over = worlds[number].unfinished == 0
        if None not in reports:
            ended |= quiet(reports)
            if quiet(reports) and not over:
                early = early or trace(state)
            if began_quiet and not quiet(reports):
                missed = missed or trace(state)
            continue
        following = {(n, reports, began_quiet): move for n, move in edges[number].items()}
        first = all(report is None for report in reports)
        for rank, report in enumerate(looks[number]):
            if reports[rank] is None and report is not None:
                seen = (*reports[:rank], report, *reports[rank + 1 :])
                following[number, seen, over if first else began_quiet] = f"look at {rank}"
        for successor, move in following.items():
            if successor not in parents:
                parents[successor] = state, move
                frontier.append(successor)
    return Findings(ended, early, missed)


@pytest.mark.parametrize("name", PROGRAMS)
def test_quiet_is_never_early_and_never_missed(name):
    findings = search(*graph(name), PerPair())
    assert (findings.early, findings.missed) == (None, None)
    assert findings.ended


def test_so_it_is_for_every_program_of_three_messages():
    programs = list(forests(0, 3))
    assert len(programs) == 5 * 3**3  # Five shapes, and a receiver for each message.
    for messages in programs:
        assert search(*explore({0: messages}), PerPair()) == Findings(True, None, None), messages


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_run_handles_each_message_exactly_once(name):
    worlds, edges = graph(name)
    for world, successors in zip(worlds, edges, strict=True):
        assert (world.unfinished == 0) == (not successors)
        assert world.unfinished >= 0
    assert all(not box.kept for rank in worlds[-1].ranks for box in rank.outboxes)


@pytest.mark.parametrize(
    "detector",
    [TwoBarriers(), TwoBarriersAfterTheNetwork(), OwnFutures(), PendingCounts(), GrandTotals()],
    ids=lambda detector: type(detector).__name__,
)
def test_the_search_catches_each_wrong_answer(detector):
    runs = [search(*graph(name), detector).early for name in ("chain", "tree")]
    shortest = min(filter(None, runs), key=len, default=None)
    assert shortest is not None
    assert sum(move.startswith("look") for move in shortest) == len(RANKS)


def test_without_deduplication_the_counters_agree_too_early():
    worlds, _ = explore({0: [to(1), to(1, to(2))]}, dedupe=False, limit=300)

    def looks_quiet(world):
        return not behind({rank: world.ranks[rank].tally.snapshot() for rank in RANKS})

    def second_has_not_run(world):
        return not world.ranks[1].tally.snapshot().sent

    assert any(looks_quiet(world) and second_has_not_run(world) for world in worlds)
