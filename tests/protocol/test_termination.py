from coordinator.diagnosis.evidence import Counters
from coordinator.protocol.delivery import Inbox, Outbox
from coordinator.protocol.termination import MessageCounter, behind, describe_unfinished, summarize

IDLE = Counters({}, {})


def test_a_snapshot_has_only_the_counters_in_use_and_does_not_change():
    tally = MessageCounter()
    assert tally.snapshot() == IDLE
    tally.sending(60000)
    tally.finished(7)
    snapshot = tally.snapshot()
    tally.sending(60000)
    assert snapshot == Counters({60000: 1}, {7: 1})


def test_a_pair_is_behind_whichever_end_counts_more():
    snapshots = {0: Counters({1: 3}, {1: 2, 2: 1}), 1: Counters({0: 2}, {0: 1}), 2: IDLE}
    assert behind(snapshots) == [(0, 1, 3, 1), (2, 0, 0, 1)]


def test_the_running_handler_is_blamed_and_not_those_that_wait_for_it():
    culprits, lines = describe_unfinished(
        {
            0: Counters({1: 1}, {}),
            1: Counters({2: 1}, {}, waiting=("outer from rank 0",)),
            2: Counters({}, {}, running=("inner from rank 1",)),
        }
    )
    assert culprits == (2,)
    assert lines == [
        "rank 2 is still running: inner from rank 1",
        "rank 1 awaits a reply in: outer from rank 0",
        "rank 0 -> rank 1: 1 sent, 0 handled",
        "rank 1 -> rank 2: 1 sent, 0 handled",
    ]


def test_a_silent_rank_is_blamed_and_not_those_it_sent_to():
    culprits, lines = describe_unfinished({0: Counters({1: 4}, {1: 9}), 2: Counters({}, {1: 1})})
    assert culprits == (1,)
    assert lines == ["rank 0 -> rank 1: 4 sent, and rank 1 did not report its count"]


def test_with_nothing_running_the_receiver_of_a_late_message_is_named():
    assert describe_unfinished({0: Counters({1: 1}, {}), 1: IDLE})[0] == (1,)


def test_the_report_stays_short_and_printable():
    names = summarize(f"\x1b[2J{n % 50}" for n in range(1000))
    busy = Counters(dict.fromkeys(range(64), 1), {}, names)
    _, lines = describe_unfinished(dict.fromkeys(range(64), busy))
    assert names[0].endswith("(20 times)")
    assert names[-1] == "840 more"
    assert len(lines) < 20
    assert all(line.isprintable() for line in lines)


def test_a_stale_acknowledgement_drops_nothing():
    outbox = Outbox()
    for message in "abc":
        outbox.keep(message)
    outbox.acknowledge(2)
    outbox.acknowledge(1)
    assert (list(outbox.kept), outbox.next_number) == (["c"], 4)


def test_only_the_next_number_is_accepted():
    inbox = Inbox()
    assert [n for n in (2, 1, 1, 3, 2, 1, 3) if inbox.accept(n)] == [1, 2, 3]
