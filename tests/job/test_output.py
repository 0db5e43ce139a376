"""Log files, and a terminal."""

import contextlib
import json
import os
import select
import socket
import subprocess
import termios
from pathlib import Path

import pytest

from tests.service.harness import COMMAND, PATIENCE


def test_streams_are_saved_as_written_by_attempt_and_rank_and_printed_as_asked(warm, write):
    write(
        "job.py",
        r"""
        import os, torch.distributed as dist
        from torch.distributed.elastic.multiprocessing.errors import record

        @record
        def main():
            dist.init_process_group("gloo")
            os.write(1, b"\x1b[32mout\xff\r" + b"x" * 20000 + b"\n")
            os.write(2, b"err, unended")
            dist.barrier()
            1 / (dist.get_rank() != 1 or int(os.environ["TORCHELASTIC_RESTART_COUNT"]))

        main()
        """,
    )
    options = "-n 3 --max-restarts 1 --log-dir logs --rdzv-id a/b --tee 0:1,2:3 --redirects 2"
    options += " --local-ranks-filter 0,1 --log-line-prefix-template ${role_name}${local_rank}:"
    done = warm("run", *options.split(), "--role", "w", "job.py")
    assert done.returncode == 0, done.stderr
    (folder,) = Path("logs").glob("a_b_*")
    files = {str(file.relative_to(folder)): file for file in folder.rglob("*.*")}
    logs = ["0/stdout.log", "2/stdout.log", *(f"{rank}/stderr.log" for rank in range(3))]
    expected = {f"attempt_{attempt}/{log}" for attempt in (0, 1) for log in logs}
    assert set(files) == expected | {"attempt_0/report.json", "attempt_0/1/error.json"}
    assert (
        files["attempt_1/2/stdout.log"].read_bytes() == b"\x1b[32mout\xff\r" + b"x" * 20000 + b"\n"
    )
    assert files["attempt_1/1/stderr.log"].read_bytes() == b"err, unended"
    assert json.loads(files["attempt_0/report.json"].read_text())["ranks"] == [1]
    lines = {f"w{rank}:{text}" for rank in (0, 1) for text in ("out\\xff", "x" * 20000)}
    assert set(done.stdout.splitlines()) == lines
    assert "w0:err" not in done.stderr


class Screen:
    def __init__(self, fd):
        self.fd, self.seen, self._read_to = fd, b"", 0

    def until(self, text):
        while (at := self.seen.find(text, self._read_to)) < 0:
            assert select.select([self.fd], [], [], PATIENCE)[0], self.seen
            self.seen += os.read(self.fd, 1 << 16)
        self._read_to = at + len(text)

    def type(self, keys):
        os.write(self.fd, keys)


@contextlib.contextmanager
def on_terminal(*arguments):
    ours, theirs = os.openpty()
    command = ["env", "--default-signal", "setsid", "--ctty", *COMMAND, "run", *arguments]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            yield Screen(ours), process
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_a_terminal_gets_colours_and_prompts_and_is_usable_after_ctrl_c(write):
    """Deadlines wait for a prompt, and Ctrl-C reaches the script as a KeyboardInterrupt."""
    write(
        "job.py",
        r"""
        import signal, time, torch.distributed as dist

        dist.init_process_group("gloo")
        answer = 42 + dist.get_rank()
        if dist.get_rank():
            print("\x1b[32mgreen\x1b[0m \x1b]0;title\x07\n1%\r2%")
            breakpoint()
        dist.barrier()
        dist.breakpoint(0)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # pdb's `c` has set its own.
        try:
            dist.barrier()
            breakpoint() if dist.get_rank() else time.sleep(600)
            pass
        except KeyboardInterrupt:
            print("saved")
        """,
    )
    options = "-n 2 --stall 1s --deadlock 0.1 --grace 1h job.py"
    with on_terminal(*options.split()) as (screen, run):
        screen.until(b"[rank 1] (Pdb)")
        screen.type(b"import time; time.sleep(2.5); answer * 1000\n")
        screen.until(b"43000")
        screen.type(b"c\n")
        screen.until(b"[rank 0] (Pdb)")
        screen.type(b"c\n")
        screen.until(b"[rank 1] (Pdb)")
        screen.type(b"\x03")
        screen.until(b"[rank 0] saved")
        assert run.wait(PATIENCE) == 130, screen.seen
        assert termios.tcgetattr(screen.fd)[3] & termios.ECHO
    assert b"[rank 1] \x1b[32mgreen\x1b[0m \\x1b]0;title\\x07" in screen.seen
    assert b"1%\r[rank 1] 2%" in screen.seen


@pytest.mark.long
def test_on_every_node_a_prompt_comes_after_what_its_rank_has_printed(write, monkeypatch):
    write("job.py", 'print("line\\n" * 5000 + "last", end="")\nbreakpoint()\npass')
    monkeypatch.setenv("COORDINATOR_TOKEN", "shared by the two nodes")
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = "--nnodes", "2", "--rdzv-endpoint", f"127.0.0.1:{free.getsockname()[1]}"
    with (
        on_terminal(*job, "--node-rank", "0", "job.py") as first,
        on_terminal(*job, "--node-rank", "1", "job.py") as second,
    ):
        for node, (screen, _) in enumerate((first, second)):
            screen.until(b"(Pdb)")
            assert f"[rank {node}] last".encode() in screen.seen.partition(b"(Pdb)")[0]
            screen.type(b"c\n")
        assert [run.wait(PATIENCE) for _, run in (first, second)] == [0, 0]
