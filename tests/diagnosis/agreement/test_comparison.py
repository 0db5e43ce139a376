"""A comparison of real logs, which one process writes for all ranks."""

import contextlib
import random

import pytest

from coordinator.diagnosis.agreement.comparison import MOST_QUESTIONS, Comparison
from coordinator.diagnosis.agreement.slips import find_slip
from coordinator.diagnosis.evidence import Evidence
from coordinator.diagnosis.operations import ANY, RECV, SEND, Communicator, Series
from coordinator.oplog import counters, layout
from coordinator.oplog.layout import encode_detail
from coordinator.oplog.reader import LogReader
from coordinator.oplog.writer import LogWriter

BYTES = {"Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Byte": 1}


def call(op="all_reduce", shape=(4,), dtype="Float", reduction=None, root=ANY, even=True):
    count = 1
    for each in shape:
        count *= each
    reduction = reduction or ("SUM" if "reduce" in op else "")
    nbytes = count * BYTES[dtype] if even else -1
    return encode_detail(op, root, (shape,), (dtype,), nbytes, (), reduction)


SUM = call()


class Ranks(contextlib.ExitStack):
    def __init__(self, size=3, backend="gloo"):
        super().__init__()
        self.world = Communicator("w", "world", range(size), backend, blocking=backend == "gloo")
        self.logs = [self.enter_context(contextlib.closing(LogWriter())) for _ in range(size)]
        self.readers = [LogReader(log.fd) for log in self.logs]
        self.comparison, self.oddities = Comparison(), []
        for log in self.logs:
            log.start()
            log.collectives(self.world)

    def issue(self, rank, detail, times=1, series=None, group=None):
        log, used = self.logs[rank], group or self.world
        counter = log.counters.counter(series or Series(used.key), used)
        for _ in range(times):
            log.accept(entry := log.begin(counter, detail))
            log.end(entry)

    def all_issue(self, detail, times=1, but=None, group=None):
        for rank in range(len(self.logs)):
            self.issue(rank, (but or {}).get(rank, detail), times, group=group)

    def transfer(self, sent, received, source=0):
        self.issue(0, sent, series=Series("w", SEND, 1))
        self.issue(1, received, series=Series("w", RECV, source))

    def ask(self, has_ended=True):
        wanted = self.comparison.wanted(is_last=has_ended)
        evidence = {
            rank: Evidence(rank, "", 0.0, digests=reader.digests(rank, wanted))
            for rank, reader in enumerate(self.readers)
        }
        found, oddities = self.comparison.observe(evidence, has_ended=has_ended)
        self.oddities += oddities
        return found and found.verdict({}, len(self.logs))

    def verdict(self):
        for asked in range(MOST_QUESTIONS):
            if found := self.ask():
                return found
            if asked and not self.comparison.has_more_to_read:
                return None
        raise AssertionError("it never came to an end")


@pytest.fixture
def ranks():
    with Ranks() as made:
        yield made


@pytest.mark.parametrize(
    ("usual", "odd", "words"),
    [
        (
            call(dtype="Half"),
            call(dtype="BFloat16"),
            "rank 1 gives BFloat16[4], ranks 0,2 give Half",
        ),
        (SUM, call(reduction="MAX"), "reductions differ in all_reduce #6 of group 'world': rank 1"),
        (SUM, call(shape=(2,)), "sizes differ in all_reduce #6"),
        (SUM, call(shape=(16,), dtype="Byte"), "dtypes differ"),
        (
            call("broadcast", root=0),
            call("broadcast", root=1),
            "rank 1 calls broadcast with root 1",
        ),
        (call("broadcast", root=0), call("broadcast", dtype="Int", root=0), "dtypes differ"),
        (call("all_gather"), call("all_gather", (8,)), "sizes differ"),
        (call("all_to_all", even=False), call("all_to_all", dtype="Int", even=False), "dtypes"),
    ],
)
def test_what_must_agree_is_named_at_the_first_operation_that_differed(ranks, usual, odd, words):
    ranks.all_issue(SUM, 5)
    ranks.all_issue(usual, 3, but={1: odd})
    ranks.all_issue(SUM, 2000)
    found = ranks.verdict()
    assert (found.kind, found.ranks) == ("mismatch", (1,))
    assert words in found.summary
    assert "collective #6" in found.parting[0]
    assert "test_comparison.py" in found.parting[2]


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (call(shape=(2, 4)), call(shape=(8,))),
        (call("broadcast", root=0), call("broadcast", (16,), "Byte", root=0)),
        (call("all_gather"), call("all_gather_into_tensor")),
        (call("all_to_all_single"), call("all_to_all_single", (9,), even=False)),
        (call("all_to_all", dtype="Half", even=False), call("all_to_all", (0,), even=False)),
    ],
    ids=["shapes", "raw bytes", "spellings", "splits", "an empty placeholder"],
)
def test_what_may_differ_is_left_alone_and_hides_no_later_mismatch(ranks, usual, odd):
    ranks.all_issue(usual, 3, but={1: odd})
    assert (ranks.verdict(), ranks.oddities) == (None, [])
    ranks.all_issue(usual, but={1: odd})
    ranks.all_issue(call("broadcast", root=0), but={2: call("broadcast", dtype="Int", root=0)})
    assert ranks.verdict().ranks == (2,)


@pytest.mark.parametrize("seed", range(6))
def test_ranks_that_never_stand_at_one_count_are_compared_all_the_same(ranks, seed):
    rng, counts = random.Random(seed), [0, 0, 0]
    culprit, at = rng.randrange(3), rng.randrange(1, 400) if seed % 2 else None
    for _ in range(40):
        for rank in range(3):
            for _ in range(rng.randrange(40)):
                counts[rank] += 1
                odd = (rank, counts[rank]) == (culprit, at)
                ranks.issue(rank, call(shape=(counts[rank],), dtype="Int" if odd else "Float"))
        if found := ranks.ask(has_ended=False):
            break
    assert (found and (found.ranks, f"#{at} of" in found.summary)) == (at and ((culprit,), True))


@pytest.mark.parametrize("later", [layout.HISTORY - 1, layout.HISTORY], ids=["within", "beyond"])
def test_a_mismatch_older_than_the_history_is_still_proven(ranks, later):
    ranks.all_issue(SUM, but={1: call(dtype="Int")})
    for log in ranks.logs:
        counter = log.collectives(ranks.world)
        log.accept(entry := log.begin(counter, SUM))
        for number in range(3, later + 1):  # Without the ring, for speed.
            log.issued = counter.issued = number
            log.accept((number, counter, entry[2], number, *entry[4:]))
        log.record(counter, SUM, 0.0)
    found = ranks.verdict()
    assert (found.kind, found.ranks) == ("mismatch", (1,))
    assert ("all_reduce #1 of" in found.summary) == (later < layout.HISTORY)
    assert "group 'world'" in found.summary


def test_ever_new_shapes_do_not_use_up_the_table_of_details(ranks):
    for size in range(1, layout.DETAILS + 10):
        ranks.all_issue(call(shape=(size,)))
    ranks.all_issue(call(shape=(1,)), but={0: call(shape=(1,), dtype="Int")})
    assert "rank 0 gives Int[1], ranks 1-2 give Float[1]" in ranks.verdict().summary


def test_an_operation_that_the_backend_refused_is_not_compared(ranks):
    log = ranks.logs[1]
    entry = log.begin(log.collectives(ranks.world), call(dtype="Int"))
    ranks.issue(0, SUM)
    ranks.issue(2, SUM)
    assert ranks.verdict() is None
    log.fail(entry, refused=True)
    ranks.issue(1, SUM)
    assert ranks.verdict() is None


def test_a_rank_whose_count_is_in_doubt_is_left_out_and_the_rest_are_compared(ranks):
    ranks.all_issue(SUM)
    assert ranks.verdict() is None
    log = ranks.logs[1]
    log.fail(log.begin(log.collectives(ranks.world), SUM))
    ranks.all_issue(SUM, but={1: call(dtype="Int")})
    assert ranks.verdict() is None
    ranks.all_issue(SUM, but={2: call(dtype="Int")})
    assert ranks.verdict().ranks == (0, 2)


def test_operations_that_two_threads_issued_at_once_are_in_no_known_order(ranks):
    log, other = ranks.logs[1], call(dtype="Int")
    for entry in [log.begin(log.collectives(ranks.world), each) for each in (other, SUM)]:
        log.accept(entry)
    for rank in (0, 2):
        ranks.issue(rank, SUM)
        ranks.issue(rank, other)
    assert ranks.verdict() is None


def test_different_collectives_are_left_to_the_deadlocks_verdict_while_ranks_may_be_stuck():
    with Ranks(backend="nccl") as ranks:
        ranks.all_issue(SUM, but={1: encode_detail("barrier")})
        assert not any(ranks.ask(has_ended=False) for _ in range(8))
        assert ranks.ask()[:2] == ("mismatch", (1,))


@pytest.mark.parametrize(
    ("backend", "sent", "received", "outcome"),
    [
        ("gloo", call(SEND), call(RECV, (2, 2)), None),
        ("gloo", call(SEND), call(RECV, (64,), "Byte"), None),
        ("gloo", call(SEND), call(RECV, (8,)), "notice"),
        ("nccl", call(SEND), call(RECV, (8,)), "sizes differ in message 1"),
        ("gloo", call(SEND), call(RECV, dtype="Int"), "dtypes differ in message 1"),
        (
            "gloo",
            call(SEND, dtype="Half"),
            call(RECV),
            "rank 0 sends Half[4], rank 1 receives Float",
        ),
    ],
)
def test_the_two_ends_of_a_transfer_are_compared(backend, sent, received, outcome):
    with Ranks(backend=backend) as ranks:
        ranks.transfer(sent, received)
        ranks.transfer(sent, received)
        found = ranks.verdict()
    assert len(ranks.oddities) == (outcome == "notice")
    if outcome in (None, "notice"):
        assert found is None
    else:
        assert (found.ranks, outcome in found.summary) == ((0, 1), True)


def test_a_receive_from_anyone_ends_the_comparison_of_that_ranks_messages(ranks):
    ranks.transfer(call(SEND), call(RECV))
    ranks.transfer(call(SEND, dtype="Int"), call(RECV, dtype="Int"), source=ANY)
    ranks.transfer(call(SEND), call(RECV))
    assert ranks.verdict() is None


def test_groups_that_come_and_go_are_each_compared_and_then_forgotten(ranks, monkeypatch):
    def come_and_go(name, but=None):
        ranks.all_issue(SUM, but=but, group=ranks.world._replace(key=name))
        for log in ranks.logs:
            log.counters.release([name])

    with monkeypatch.context() as patch:
        patch.setattr(counters, "KEPT_SECONDS", 0.0)
        for n in range(1000):
            come_and_go(str(n))
            assert n % 25 or ranks.ask() is None
    assert len(ranks.comparison._tracks) < 2 * counters.KEPT_GROUPS
    monkeypatch.setattr(counters, "KEPT_SECONDS", 1e6)
    for n in range(2 * counters.KEPT_GROUPS):
        come_and_go(f"quick {n}", but=None if n else {2: call(dtype="Int")})
    assert ranks.verdict().ranks == (2,)


# Slips


def slip(one, other):
    return find_slip((n, x, y) for n, (x, y) in enumerate(zip(one, other, strict=False), 1))


@pytest.mark.parametrize(
    ("one", "other", "count"),
    [
        ("AB" * 4 + "BABA", "AB" * 6, 9),
        ("ABC" * 4 + "BCABC", "ABC" * 6, 13),
        ("AB" * 4 + "XABA", "AB" * 6, 9),
        ("ABC" * 4 + "BAC", "ABC" * 5, 13),
        ("AAAB" * 4 + "AABAAAB", "AAAB" * 6, 19),
        ("RL" * 4 + "LRLR", "NL" * 6, 9),
    ],
    ids=["skipped", "of three", "added", "swapped", "one of many", "beside a root's own line"],
)
def test_a_slip_is_found_where_it_began(one, other, count):
    assert slip(one, other) == slip(other, one) == count


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("AB" * 3 + "BABA", "AB" * 5),
        ("RNN" * 9, "NRN" * 9),
        ("NL" * 9 + "RL" * 9 + "NL" * 9 + "RL" * 9, "NL" * 18 + "RL" * 9 + "NL" * 9),
        ("ABJ" * 9 + "JJJJJ" + "ABABJ", "ABJ" * 9 + "ABABJ" + "JJJJJ"),
        ("D" * 9 + "A" * 9 + "ADAD", "D" * 9 + "A" * 9 + "DADA"),
    ],
    ids=["never long in step", "a rotating root", "a root that changes", "join", "a dummy batch"],
)
def test_sites_that_differ_on_purpose_are_no_slip(one, other):
    assert slip(one, other) is slip(other, one) is None
