"""Which calls the log vouches for, from two ranks' logs in one process."""

from types import SimpleNamespace

import pytest

from coordinator.diagnosis.operations import ANY, RECV, SEND, Communicator, Series
from coordinator.oplog import counters
from coordinator.oplog.reader import LONGEST_TAIL
from coordinator.protocol import recovery
from coordinator.rank import summaries
from tests.oplog.test_counters import PAIR, SUM, come_and_go, transfer, two_logs


class Call:
    """A failed call on ranks 0 and 1."""

    def __init__(self, logs, world_size=2):
        self.logs, self._for_all = logs, world_size == 2
        self._ranks = [summaries.LoggedSummaries(r, world_size, logs[r], set) for r in (0, 1)]
        self._before = [each.counts() for each in self._ranks]

    def is_recovered(self):
        pairs = list(zip(self._ranks, self._before, strict=True))
        comms = {r: each.since(before, counted=True) for r, (each, before) in enumerate(pairs)}
        step = SimpleNamespace(
            errors=comms, comms=comms, skipped=(), exhausted=(), is_for_all=self._for_all
        )
        outsiders = not self._for_all and any(s.awaits_outsiders(b, (0, 1)) for s, b in pairs)
        return not (outsiders or recovery.half_done(step))


@pytest.fixture
def logs(monkeypatch):
    monkeypatch.setattr(summaries, "_LAG", 0)
    with two_logs() as logs:
        yield logs


@pytest.mark.parametrize("own_tags", [0, 1, 100])
def test_transfers_balance_only_with_the_same_tags(monkeypatch, own_tags):
    monkeypatch.setattr(counters, "OWN_TAGS", own_tags)
    for sent, received in [
        ([1, 14], [14, 1]),
        ([1], [14]),
        *(([n, n + 39], [n + 13, n + 26]) for n in range(1, 9)),
        *(([n, n + 3], [n + 1, n + 2]) for n in range(1, 9)),
    ]:
        with two_logs() as logs:
            call = Call(logs)
            for ours, theirs in zip(sent, received, strict=True):
                transfer(logs[0], SEND, 1, ours)
                transfer(logs[1], RECV, 0, theirs)
            assert call.is_recovered() == (set(sent) == set(received))


def test_only_the_call_that_has_an_uncounted_operation_is_not_recovered(logs):
    call = Call(logs)
    logs[0].end(logs[0].begin(logs[0].alone, SUM))
    assert call.is_recovered()
    logs[0].end(logs[0].begin(logs[0].uncounted, SUM))
    assert (call.is_recovered(), Call(logs).is_recovered()) == (False, True)


def test_no_call_is_recovered_once_a_count_is_lost(logs):
    logs[0].lose_count(logs[0].collectives(PAIR))
    assert not Call(logs).is_recovered()


def test_a_collective_that_one_member_does_not_know_of_is_not_recovered(logs):
    call, found = Call(logs), PAIR._replace(key="found", certain=False)
    logs[0].leave(logs[0].begin(logs[0].collectives(found), SUM))
    assert not call.is_recovered()
    logs[1].leave(logs[1].begin(logs[1].collectives(found), SUM))
    assert call.is_recovered()


def test_a_call_is_recovered_unless_a_group_of_its_own_is_forgotten(logs):
    come_and_go(logs[0], map(str, range(counters.KEPT_GROUPS)))
    come_and_go(logs[1], map(str, range(2 * counters.KEPT_GROUPS)))
    call = Call(logs)
    for log in logs:
        come_and_go(log, (f"a{n}" for n in range(counters.KEPT_GROUPS)))
    assert call.is_recovered()
    for log in logs:
        come_and_go(log, "bc")
    assert not call.is_recovered()


@pytest.mark.parametrize(("later", "ends"), [(LONGEST_TAIL - 1, True), (LONGEST_TAIL, False)])
def test_an_operation_with_an_outsider_must_be_in_sight(logs, later, ends):
    call, world = Call(logs, world_size=3), Communicator("all", "world", range(3), "gloo")
    for log in logs:
        entry = log.begin(log.collectives(world), SUM)
        log.end(entry) if ends else log.leave(entry)
        for _ in range(later):
            log.end(log.begin(log.collectives(PAIR), SUM))
    assert call.is_recovered() == ends


@pytest.mark.parametrize("role", [SEND, RECV])
def test_a_call_on_some_ranks_leaves_nothing_open_beside_a_receive_from_anyone(logs, role):
    world = PAIR._replace(key="all", members=range(3))

    def begin(rank, role, peer):
        logs[rank].collectives(world)
        counter = logs[rank].counters.counter(Series(world.key, role, peer), world)
        return logs[rank].begin(counter, SUM)

    call = Call(logs, world_size=3)
    logs[1].end(begin(1, RECV, ANY))
    assert call.is_recovered(), "it had a message from rank 2"
    call = Call(logs, world_size=3)
    begin(0, SEND, 1) if role == SEND else begin(1, RECV, ANY)
    assert not call.is_recovered()
