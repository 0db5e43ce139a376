"""A clean close does what Python's own exit does."""

import gzip
import itertools
import os
import shutil
import subprocess
import textwrap
import threading
import time
import zipfile

import pytest
import torch

import coordinator
from coordinator import GroupSpec, Timeouts
from coordinator.rank import exiting
from tests.service.harness import coordinator as command
from tests.support import Events, hang, run_caller, world_sum

MODULE = """
    import gzip, os, sqlite3

    class Saver:
        def __init__(self, name):
            self.name, self.cycle = name, self
            self.file = open(name, "w")

        def __del__(self):
            self.file.write(os.path.basename(self.name))
            self.file.close()

    class Holder:
        packed = gzip.open("packed.gz", "wt")

    log = open("log", "w")
    saver = Saver("global")

    def write():
        global database
        database = sqlite3.connect("database")
        database.executescript("pragma journal_mode=wal; create table t (x)")
        log.write("entry")
        Holder.packed.write("entry")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "audit.py").write_text(textwrap.dedent(MODULE))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def assert_all_saved(folder):
    assert [(folder / name).read_text() for name in ("log", "global", "own")] == [
        *("entry", "global", "own")
    ]
    assert gzip.decompress((folder / "packed.gz").read_bytes()) == b"entry"
    assert not (folder / "database-wal").exists(), "the connection's native destructor removes it"


@pytest.mark.parametrize("how", ["imported", "preloaded", "beside a busy daemon"])
def test_files_are_closed_and_destructors_run(local, folder, monkeypatch, how):
    def compute():
        while True:
            torch.ones(200, 200) @ torch.ones(200, 200)

    def worker(ctx):
        import audit

        audit.write()
        if "daemon" in how:
            threading.Thread(target=compute, daemon=True).start()
        return audit.Saver("own")

    if how == "preloaded":  # And installed, so that only its state shows that it needs a teardown.
        (installed := folder / "site-packages").mkdir()
        (folder / "audit.py").rename(installed / "audit.py")
        monkeypatch.syspath_prepend(installed)
    launcher = coordinator.Local(preload=["audit"]) if how == "preloaded" else local
    events = Events()
    coordinator.start_blocking(
        GroupSpec(1), worker=worker, launcher=launcher, on_event=events
    ).close()
    assert not events.of("notice")
    assert_all_saved(folder)


def test_a_destructor_has_its_globals_though_a_kept_module_holds_its_object(start_group, folder):
    def step(ctx):
        import audit

        audit.write()
        torch.local = threading.local()
        torch.local.saver = audit.Saver("own")

    with start_group.blocking(GroupSpec(1)) as group:
        group.call(step)
    assert_all_saved(folder)


def test_a_file_in_a_cycle_is_closed_after_what_writes_to_it(start_group, tmp_path):
    def step(ctx):
        file = open(tmp_path / "packed.gz", "wb")  # noqa: SIM115  Made first, so collected first.
        cycle = ctx.state["cycle"] = [gzip.open(file, "wt")]  # noqa: SIM115
        cycle.append(cycle)
        cycle[0].write("entry")

    with start_group.blocking(GroupSpec(1)) as group:
        group.call(step)
    assert gzip.decompress((tmp_path / "packed.gz").read_bytes()) == b"entry"


def test_what_a_rank_has_put_into_an_installed_module_is_destroyed(start_group, tmp_path):
    def step(ctx):
        pytest.archive = zipfile.ZipFile(tmp_path / "archive.zip", "w")  # pytest is preloaded.
        pytest.archive.writestr("name", "text")

    with start_group.blocking(GroupSpec(1)) as group:
        group.call(step)
    assert zipfile.is_zipfile(tmp_path / "archive.zip")


SCRIPT = """
    import fcntl, os
    os.chdir(rank := os.environ["RANK"])
    import audit
    audit.write()
    x = audit.Saver("own")
    if rank == "0":
        fcntl.flock(lock := os.open("lock", os.O_CREAT), fcntl.LOCK_EX)  # Until it has exited.
        open("../locked", "w").close()
    else:
        open("../locked").read()
        fcntl.flock(os.open("../0/lock", os.O_RDONLY), fcntl.LOCK_EX)
        raise ValueError("after rank 0 has ended")
"""


def test_so_they_are_after_a_script_that_ends_and_after_one_that_fails(folder):
    (folder / "main.py").write_text(textwrap.dedent(SCRIPT))
    os.mkfifo(folder / "locked")
    for rank in "01":
        (folder / rank).mkdir()
    done = command("run", "-n", 2, "main.py")
    assert (done.returncode, "after rank 0 has ended" in done.stderr) == (1, True), done.stderr
    for rank in "01":
        assert_all_saved(folder / rank)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")
def test_a_native_librarys_destructors_run(start_group, folder):
    source = """
        #include <stdio.h>
        #include <stdlib.h>
        static void handler(void) { fputs("a", fopen("atexit", "w")); }
        __attribute__((constructor)) static void begin(void) { atexit(handler); }
        __attribute__((destructor)) static void end(void) { fputs("d", fopen("destructor", "w")); }
    """
    compiler = ["cc", "-shared", "-fPIC", "-o", "libsave.so", "-xc", "-"]
    subprocess.run(compiler, input=source, text=True, check=True)
    with start_group.blocking(GroupSpec(1)) as group:
        group.call(lambda ctx: __import__("ctypes").CDLL("./libsave.so") and None)
    assert (folder / "atexit").read_text() + (folder / "destructor").read_text() == "ad"


def test_a_thread_is_waited_for_and_still_has_its_group_and_peers(start_group, tmp_path):
    def write(ctx, total):
        (tmp_path / str(ctx.rank)).write_text(str(total))

    def save(ctx):
        threading.main_thread().join()
        ctx.peers.send(1 - ctx.rank, write, world_sum(ctx))

    with start_group.blocking(GroupSpec(2)) as group:
        group.call(lambda ctx: threading.Thread(target=save, args=(ctx,)).start())
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["2", "2"]


def test_a_thread_that_never_ends_is_named_and_the_close_goes_on(start_group, tmp_path, capsys):
    def step(ctx):
        threading.Thread(target=hang, name="metrics").start()
        ctx.state["file"] = open(tmp_path / "kept", "w")  # noqa: SIM115
        ctx.state["file"].write("all")

    with start_group.blocking(GroupSpec(1, timeouts=Timeouts(drain=3))) as group:
        group.call(step)
    assert "'metrics' in hang (support.py" in capsys.readouterr().err
    assert (tmp_path / "kept").read_text() == "all"


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (os.abort, "killed by SIGABRT in its destructors"),
        (lambda: time.sleep(600), "killing rank 0"),
    ],
    ids=["crashes", "hangs"],
)
def test_a_destructor_that_fails_is_named_and_fails_no_finished_group(start_group, ending, words):
    class Worker:
        def __init__(self, ctx):
            pass

        def __del__(self):
            ending()

    spec = GroupSpec(1, timeouts=Timeouts(drain=3))
    group = start_group.blocking(spec, worker=Worker, on_event=(events := Events()))
    group.close()
    assert group.status().state == "closed"
    assert words in events.wait_for("notice")[0].message


def test_a_daemon_that_runs_between_two_looks_is_not_taken_for_asleep():
    out, _ = run_caller("""
        import queue, threading
        from coordinator.rank import exiting

        def work():
            while True:
                turns.get().set()

        def asleep_after_a_turn(thread):
            turns.put(taken := threading.Event())
            taken.wait()
            return False

        print(exiting._others_sleep())
        turns = queue.SimpleQueue()
        threading.Thread(target=work, daemon=True).start()
        exiting.procfs.is_runnable = asleep_after_a_turn
        print(exiting._others_sleep())
    """)
    assert out.split() == ["True", "False"]


def test_a_daemon_is_watched_for_longer_while_a_native_thread_may_be_working_for_it(monkeypatch):
    def asleep_if_it_wakes_at(look):
        looks = itertools.count(1)

        def is_runnable(thread):
            return thread == pool or next(looks) % look == 0

        monkeypatch.setattr(exiting.procfs, "is_runnable", is_runnable)
        return exiting._others_sleep()

    done, pool = threading.Event(), -1
    (daemon := threading.Thread(target=done.wait, daemon=True)).start()
    monkeypatch.setattr(exiting.procfs, "own_threads", lambda: [daemon.native_id, pool])
    try:
        assert not asleep_if_it_wakes_at(20)
        assert asleep_if_it_wakes_at(1000), "a pool that only spins must not cost the teardown"
    finally:
        done.set()
