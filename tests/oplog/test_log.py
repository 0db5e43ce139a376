"""A writer and a reader of one log, without torch."""

import contextlib
import os
import signal
import threading

import pytest

from coordinator.diagnosis.operations import Communicator, Completion, Series
from coordinator.oplog import layout
from coordinator.oplog.layout import encode_detail
from coordinator.oplog.reader import LONGEST_TAIL, LogReader
from coordinator.oplog.writer import LogWriter
from tests.support import caller

WORLD = Communicator("gloo:1", "world", range(4), "gloo")
SUM = encode_detail("all_reduce", -1, ((4, 8),), ("Float",), 128)
WRITER = """
    from tests.oplog.test_log import *
    log = LogWriter(); log.start(); counter = log.collectives(WORLD)
    print(log.fd)
"""


@pytest.fixture
def log():
    with contextlib.closing(LogWriter()) as writer:
        writer.start()
        yield writer


def read(log, tail=LONGEST_TAIL):
    return LogReader(log.fd).read(tail)


def attach(process):
    return contextlib.closing(LogReader.attach(process.pid, int(process.stdout.readline())))


def test_an_entry_is_read_as_it_was_written_and_a_wait_lasts_until_it_ends(log):
    entry = log.begin(log.collectives(WORLD), SUM, limit=6.0)
    (wait,) = read(log).waits
    assert (wait.op, wait.sequence, wait.sizes, wait.limit) == ("all_reduce", 1, ((4, 8),), 6.0)
    assert (wait.thread, read(log).communicator(wait)) == (threading.get_ident(), WORLD)
    log.end(entry)
    (done,) = read(log).recent
    assert (done.outcome, read(log).waits) == (Completion.DONE, ())
    assert done.completed >= done.issued > 0


def test_a_log_that_was_never_started_is_absent():
    with contextlib.closing(LogWriter()) as writer:
        assert read(writer) is None


def test_counts_and_a_wait_outlive_the_wrap_of_the_ring(log):
    rare = log.collectives(WORLD._replace(key="gloo:2", members=(3, 1)))
    log.leave(first := log.begin(rare, SUM))
    for _ in range(3 * layout.RING + 7):
        log.end(log.begin(log.collectives(WORLD), SUM))
    log.wait(first)
    found = read(log)
    assert (found.counts[Series("gloo:2")], found.counts[Series("gloo:1")]) == (1, 3079)
    assert [entry.sequence for entry in found.recent] == list(range(3080 - LONGEST_TAIL, 3080))
    assert found.communicator(found.waits[0]).members == (3, 1)


def test_the_site_has_several_frames_of_the_users_code_and_is_stored_once(log):
    def issue():  # In the place of a hook.
        log.end(log.begin(log.collectives(WORLD), SUM))

    def mean():
        issue()

    for _ in range(2):
        mean()
    mean()
    one, two, three = (entry.site for entry in read(log).recent)
    assert one is two
    assert [frame.function for frame in one[-2:]] == ["mean", "issue"]
    assert one != three


def test_a_refused_operation_gives_its_turn_back_and_a_failed_one_keeps_it(log):
    counter = log.collectives(WORLD)
    log.fail(log.begin(counter, SUM), refused=True)
    log.fail(log.begin(counter, encode_detail("broadcast")))
    found = read(log)
    assert [(e.op, e.sequence, e.outcome) for e in found.recent] == [
        ("broadcast", 1, Completion.FAILED)
    ]
    assert found.failed.op == "broadcast"
    log.end(log.begin(counter, SUM))
    assert read(log).failed is None


@pytest.mark.parametrize("text", ["x" * 5000, "é\ud800" * 300], ids=["long", "odd"])
def test_names_and_keys_of_any_length_fit_an_entry(log, text):
    log.begin(log.uncounted, encode_detail(text, 0, ((1,) * 60,) * 4, ("Float",) * 4, 1, (text,)))
    (entry,) = read(log).recent
    assert entry.op[0] == entry.keys[0][0] == text[0]


def test_every_wait_is_seen_up_to_the_limit_and_then_the_log_ends_and_says_so():
    told = []
    with contextlib.closing(LogWriter(told.append)) as log:
        log.start()
        entries = [log.begin(log.collectives(WORLD), SUM) for _ in range(layout.WAITS)]
        assert (len(read(log).waits), told) == (layout.WAITS, [])
        entries += [log.wait_in(SUM), log.begin(log.collectives(WORLD), SUM)]
        assert (read(log), told) == (None, ["it has more than 4,096 waits at once"])
        for entry in entries:
            log.end(entry)
        assert not log.is_waiting


def test_no_torn_entry_is_read_while_threads_write_at_full_speed():
    source = """
    import itertools, sys
    sys.setswitchinterval(1e-5)
    def write(counter):
        for n in itertools.count(1):
            log.end(log.begin(counter, encode_detail(f"op{n}", n, ((n,) * 12,), (), n), limit=n))
    for key in "ab":
        threading.Thread(target=write, args=[log.collectives(WORLD._replace(key=key))]).start()
    """
    with caller(WRITER + source) as process, attach(process) as reader:
        checked = 0
        while checked < 50_000:
            found = reader.read(LONGEST_TAIL)
            for e in (*found.recent, *found.other_waits):
                n = e.sequence
                assert (e.op, e.root, e.sizes, e.limit) == (f"op{n}", n, ((n,) * 12,), n)
                checked += 1


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_the_log_of_a_stopped_or_dead_process_is_read(number):
    source = f"""
    input(); log.begin(counter, SUM); os.kill(os.getpid(), {int(number)})
    """
    with caller(WRITER + source) as process, attach(process) as reader:
        print(file=process.stdin, flush=True)
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        assert [wait.op for wait in reader.read(1).waits] == ["all_reduce"]


def test_a_forked_child_does_not_write_to_its_parents_log():
    source = """
    entry = log.begin(counter, SUM)
    if not os.fork():
        log.end(entry); log.end(log.begin(counter, SUM)); os._exit(0)
    print(os.wait()[1]); input()
    """
    with caller(WRITER + source) as process, attach(process) as reader:
        assert process.stdout.readline() == "0\n"
        found = reader.read(LONGEST_TAIL)
        assert (found.issued, found.completions, len(found.waits)) == (1, 0, 1)


def test_a_descriptor_that_is_no_log_is_refused(tmp_path):
    with (tmp_path / "file").open("w") as file, pytest.raises(OSError, match="not an operation"):
        LogReader.attach(os.getpid(), file.fileno())


def test_a_site_under_a_library_has_the_users_own_line_each_time(log):
    scope = {"begin": lambda: log.begin(log.collectives(WORLD), SUM)}
    scope["begin"].__code__ = scope["begin"].__code__.replace(co_filename="/x-packages/lib.py")
    exec(
        compile("def run(n): return run(n - 1) if n else begin()", "/x-packages/lib.py", "exec"),
        scope,
    )
    for _ in range(2):
        log.end(scope["run"](9))
        log.end(scope["run"](9))
    sites = [entry.site for entry in read(log).recent]
    assert {(len(site), site[0].file) for site in sites} == {(5, __file__)}
    assert [site[0].line - sites[0][0].line for site in sites] == [0, 1, 0, 1]
