"""A reader that pauses costs no line, and delays no rank, verdict or kill."""

import os
import re
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from coordinator import GroupError, GroupSpec
from coordinator.control.engine import backlog, printer
from tests.service.harness import COMMAND
from tests.support import PATIENCE, caller, wait_until, wait_until_dead


class Paused(list):
    def __init__(self):
        self.resume = threading.Event()

    def write(self, text):
        assert self.resume.wait(PATIENCE)
        self.extend(text.splitlines())

    def flush(self):
        pass


def numbers(ctx, count):
    os.write(1, b"".join(b"%d %s\n" % (number, b"x" * 990) for number in range(count)))


@pytest.fixture
def paused(monkeypatch, capsys):
    """Little fits in memory, so that files are used."""
    monkeypatch.setattr(backlog, "IN_MEMORY", 1 << 18)
    monkeypatch.setattr(backlog, "FILE_BYTES", 1 << 20)
    reader = Paused()
    yield lambda: monkeypatch.setattr(sys, "stdout", reader) or reader
    reader.resume.set()


def test_a_paused_reader_gets_every_line_in_order_even_after_a_failure(start_group, paused):
    lines, group = paused(), start_group.blocking(GroupSpec(1))
    group.call(numbers, 8000)
    with pytest.raises(GroupError):
        group.call(lambda ctx: 1 / 0)
    lines.resume.set()
    wait_until(lambda: len(lines) == 8000)
    assert [int(line.split()[2]) for line in lines] == list(range(8000))
    assert group.status().dropped_lines == 0


def test_past_the_limit_every_dropped_line_is_counted(start_group, paused, capsys):
    lines = paused()
    with start_group.blocking(GroupSpec(2)) as group:
        group.call(numbers, 12000)
        lines.resume.set()
    told = re.findall(
        r"dropped (\d+) lines? of output: its reader is 16 MiB", capsys.readouterr().err
    )
    assert 0 < sum(map(int, told)) == group.status().dropped_lines == 24000 - len(lines)
    assert all(re.fullmatch(r"\[rank [01]\] \d+ x{990}", line) for line in lines)


def test_a_caller_that_is_stopped_loses_no_output():
    with caller("""
        from tests.control.engine.test_output import numbers

        def step(ctx, caller):
            os.kill(caller, 19)
            numbers(ctx, 4000)  # About what the agent holds.
            threading.Timer(0.5, os.kill, (caller, 18)).start()
            numbers(ctx, 6000)

        with coordinator.start_blocking(coordinator.GroupSpec(1)) as group:
            group.call(step, os.getpid())
    """) as process:
        assert process.communicate(timeout=PATIENCE)[0].count("\n") == 10000


SCRIPT = """
import os, sys
open("pid", "w").write(f"{os.getpid()}\\n")
print(*["x" * 100] * 5000, sep="\\n")
"""


def run(folder, ending, **pipes):
    (folder / "main.py").write_text(SCRIPT + ending)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **pipes}
    return subprocess.Popen([*COMMAND, "run", "main.py"], cwd=folder, text=True, **pipes)


def rank_pid(folder):
    return int(wait_until(lambda: (folder / "pid").exists() and (folder / "pid").read_text()))


def test_run_gives_its_verdict_and_kills_while_stdout_is_paused_then_prints_it_all(tmp_path):
    with run(tmp_path, "raise ValueError('bad shard')") as process:
        assert "bad shard" in next(line for line in process.stderr if "coordinator:" in line)
        wait_until(lambda: not psutil.Process(process.pid).children())
        assert process.stdout.read().count("\n") == 5000
    assert process.returncode == 1


def test_a_signal_stops_the_ranks_though_nobody_reads_either_stream(tmp_path):
    ending = "open('full', 'w'); os.read(os.pipe()[0], 1)"
    with run(tmp_path, ending, stderr=subprocess.STDOUT) as process:
        wait_until((tmp_path / "full").exists, PATIENCE)
        process.terminate()
        wait_until_dead([rank_pid(tmp_path)])
        assert process.wait(PATIENCE) == 128 + signal.SIGTERM


def test_an_exiting_caller_gives_up_on_a_reader_that_takes_nothing_and_says_so():
    with caller("""
        from coordinator.control.engine import printer
        from tests.control.engine.test_output import numbers

        with coordinator.start_blocking(coordinator.GroupSpec(1)) as group:
            group.call(numbers, 1000)
            group.abort()
        printer.finish(patience=0.1)
    """) as process:
        assert process.wait(PATIENCE) == 0
        written, (told,) = (
            process.stdout.read().count("\n"),
            re.findall(r"\d+", process.stderr.read()),
        )
    assert written < 1000 <= written + int(told)


def test_a_caller_that_multiprocessing_forked_prints_everything_before_it_exits():
    with caller("""
        import multiprocessing, sys
        from tests.control.engine.test_output import numbers

        def job():
            group = coordinator.start_blocking(coordinator.GroupSpec(1))
            group.call(numbers, 1000)
            group.abort()
            print("ended", file=sys.stderr)

        multiprocessing.get_context("fork").Process(target=job).start()
    """) as process:
        assert "ended\n" in process.stderr
        assert process.stdout.read().count("\n") == 1000


@pytest.mark.parametrize(
    "arguments", ["--version", pytest.param("check", marks=pytest.mark.long), "run main.py"]
)
def test_a_full_disk_is_one_line_and_a_failure(tmp_path, arguments):
    (tmp_path / "main.py").write_text("print('result')")
    with open("/dev/full", "w") as full:
        command = [*COMMAND, *arguments.split()]
        done = subprocess.run(command, cwd=tmp_path, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert re.fullmatch(r"(.*No space left on device\n){1,2}", done.stderr)


def test_lines_are_cut_only_between_lines():
    data = b"".join(b"x" * size + b"\n" for size in (10, 4000, 200, 9000, 5))
    assert [len(piece) for piece in printer._pieces(data)] == [4012, 201, 9001, 6]
