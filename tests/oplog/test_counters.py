"""Tags and groups without end: what the counters keep, and what can still be judged from them."""

import contextlib
import random

import pytest

from coordinator.diagnosis.hangs.needs import Matcher
from coordinator.diagnosis.operations import ANY, CREATION, RECV, SEND, Communicator, Series
from coordinator.oplog import counters, layout
from coordinator.oplog.layout import encode_detail
from coordinator.oplog.reader import LONGEST_TAIL, LogReader
from coordinator.oplog.writer import LogWriter
from tests.oplog.test_log import WRITER, attach
from tests.support import caller

PAIR = Communicator("gloo:1", "world", range(2), "gloo")
SUM = encode_detail("all_reduce")


@contextlib.contextmanager
def two_logs(on_loss=pytest.fail):
    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(contextlib.closing(LogWriter(on_loss))) for _ in range(2)]
        for log in logs:
            log.start()
            log.collectives(PAIR)
        yield logs


def read(log):
    return LogReader(log.fd).read(LONGEST_TAIL)


def transfer(log, role, peer, tag):
    counter = log.counters.counter(Series(PAIR.key, role, peer, tag), PAIR)
    log.leave(entry := log.begin(counter, encode_detail(role)))
    return entry


def absent(logs, rank):
    """For each of the rank's entries, whether the other rank is proven to lack its part."""
    found = dict(enumerate(map(read, logs)))
    needs = (Matcher(found, found).need(rank, entry) for entry in found[rank].recent)
    return [bool(need.absent) and not need.doubtful for need in needs]


def unmatched(ours, theirs):
    return [ours[: at + 1].count(tag) > theirs.count(tag) for at, tag in enumerate(ours)]


def test_tags_past_the_limit_take_a_fixed_number_of_counters_and_keep_their_tag():
    with two_logs() as (log, _):
        for tag in range(1, counters.OWN_TAGS + 1):
            transfer(log, SEND, 1, tag)
        assert read(log).pools == {}
        tags = [-(2**31), *range(5000, 5100), 2**31 - 1]
        for tag in tags:
            transfer(log, SEND, 1, tag)
        found = read(log)
        assert [entry.series.tag for entry in found.recent[-len(tags) :]] == tags
        assert (len(found.pools), len(found.counts)) == (13, counters.OWN_TAGS + 2)
        assert LogReader(log.fd).totals().transfers == {1: counters.OWN_TAGS + len(tags)}


def test_pooled_tags_never_prove_a_false_absence_and_do_prove_one_open_tag(monkeypatch):
    monkeypatch.setattr(counters, "OWN_TAGS", 3)
    for seed in range(60):
        rng, tags = random.Random(seed), [0, 1, 2, 13, 14, 26, 27, 39, 40]
        sent = rng.choices(tags, k=rng.randint(4, 12))
        received = rng.sample(sent, len(sent))
        one_open_tag = seed % 2
        if one_open_tag:
            rng.choice([sent, received]).extend([rng.choice(tags)] * rng.randint(1, 2))
        else:
            sent += rng.choices(tags, k=3)
            received += rng.choices(tags, k=3)
        with two_logs() as logs:
            for tag in sent:
                transfer(logs[0], SEND, 1, tag)
            for tag in received:
                transfer(logs[1], RECV, 0, tag)
            proven = absent(logs, 0) + absent(logs, 1)
        true = unmatched(sent, received) + unmatched(received, sent)
        assert all(fact for fact, claim in zip(true, proven, strict=True) if claim), seed
        assert proven == true or not one_open_tag, seed


def test_a_pooled_send_may_be_taken_by_a_receive_from_anyone(monkeypatch):
    monkeypatch.setattr(counters, "OWN_TAGS", 0)
    with two_logs() as logs:
        transfer(logs[0], SEND, 1, 7)
        assert absent(logs, 0) == [True]
        transfer(logs[1], RECV, ANY, 7)
        assert absent(logs, 0) + absent(logs, 1) == [False, False]


def test_a_refused_transfer_leaves_its_pool_as_it_was(monkeypatch):
    monkeypatch.setattr(counters, "OWN_TAGS", 0)
    with two_logs() as (log, _):
        transfer(log, SEND, 1, 1)
        before = read(log).pools
        counter = log.counters.counter(Series(PAIR.key, SEND, 1, 14), PAIR)
        log.fail(log.begin(counter, encode_detail(SEND)), refused=True)
        assert read(log).pools == before


def come_and_go(log, names):
    for name in names:
        log.end(log.begin(log.collectives(PAIR._replace(key=name)), SUM))
        log.counters.release([name])


def test_groups_that_come_and_go_never_use_up_the_counters():
    with two_logs() as (log, _):
        reader = LogReader(log.fd)
        come_and_go(log, ["first"])
        waited = reader.totals().seconds
        come_and_go(log, map(str, range(layout.COUNTERS + 1)))
        log.begin(log.collectives(PAIR._replace(key="last")), SUM)
        found = reader.read(LONGEST_TAIL)
        assert (found.complete, found.waits[0][1:3]) == (True, (Series("last"), 1))
        assert len(found.communicators) == counters.KEPT_GROUPS + 2
        kept = [entry.series.group for entry in found.recent if entry.series]
        assert kept[:-1] == [str(layout.COUNTERS - n) for n in range(counters.KEPT_GROUPS)][::-1]
        assert reader.totals().seconds > waited


def test_a_rank_that_has_forgotten_a_group_is_not_absent_from_it():
    with two_logs() as logs:
        shared = PAIR._replace(key="shared")
        logs[0].begin(logs[0].collectives(shared), SUM)
        logs[0].begin(logs[0].collectives(shared), SUM)
        logs[0].begin(logs[0].collectives(PAIR._replace(key="new", backend=CREATION)), SUM)
        come_and_go(logs[1], ["shared", *map(str, range(counters.KEPT_GROUPS))])
        assert absent(logs, 0) == [False, True, True]
        come_and_go(logs[1], ["one more"])
        assert absent(logs, 0) == [False, False, True]


def test_the_counter_of_a_forgotten_group_does_not_write_into_its_successors_slot():
    with two_logs() as (log, _):
        stale = log.collectives(PAIR._replace(key="stale"))
        come_and_go(log, ["stale", *map(str, range(counters.KEPT_GROUPS + 1))])
        before = read(log).counts
        log.end(log.begin(stale, SUM))
        assert (read(log).counts, read(log).recent[-1].series) == (before, None)


def test_a_log_says_once_that_live_groups_have_used_up_its_counters():
    told = []
    with two_logs(told.append) as (log, _):
        for n in range(layout.COUNTERS - 1 - len(log.counters.by_series)):
            log.collectives(PAIR._replace(key=str(n)))
        assert (log.complete, told) == (True, [])
        log.counters.release(["0"])
        assert log.collectives(PAIR._replace(key="fits")) is not log.uncounted
        for name in "ab":
            assert log.collectives(PAIR._replace(key=name)) is log.uncounted
        assert (read(log).complete, told) == (False, ["it has used up the log's counters"])


def test_no_count_is_read_as_anothers_while_slots_are_reused_at_full_speed():
    source = """
    import itertools
    for n in itertools.count(1):
        counter = log.collectives(WORLD._replace(key=str(n), label="x" * (n % 200)))
        counter.issued = n - 1
        log.end(log.begin(counter, SUM))
        log.counters.release([str(n)])
    """
    with caller(WRITER + source) as process, attach(process) as reader:
        seen = set()
        while len(seen) < 3000:
            found = reader.read(8)
            for key in found.communicators.keys() - {"gloo:1"}:
                assert found.counts[Series(key)] in (0, int(key))
                seen.add(key)
