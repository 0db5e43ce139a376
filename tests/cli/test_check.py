import json
import os
import pty
import re
import signal
import subprocess

import pytest

from coordinator import GroupError, GroupSpec, Phase, Ray
from coordinator.cli.check import choose_launcher
from coordinator.model.spec import BUILT_IN_PHASES
from coordinator.rank.startup.collective_checks import check_collectives
from tests.cli.support import run_here
from tests.service.harness import COMMAND, PATIENCE, Process, coordinator, is_running, until

PHASES = [*BUILT_IN_PHASES, "collectives"]


def test_a_pipe_gets_a_plain_line_for_each_phase_and_why_the_fast_path_is_off(warm):
    done = warm("check", "-n", 2, "--custom-all-reduce", "off", "--device", "cpu")
    assert (done.returncode, done.stderr) == (0, "")
    assert re.findall(r"^ok +(\w+) +[\d.]+ m?s$", done.stdout, re.MULTILINE) == PHASES
    assert (
        'all-reduce  gloo\n            not the fast path: custom_all_reduce is "off"' in done.stdout
    )
    assert "2 ranks started, passed and closed" in done.stdout
    assert "\x1b" not in done.stdout


def test_json_and_the_trace_cover_every_rank_and_group(warm, tmp_path):
    trace = tmp_path / "trace.json"
    done = warm("check", "--tp", 2, "--pp", 2, "--device", "cpu", "--json", "--trace", trace)
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["state"]) == (0, True, "closed")
    assert [list(rank["timings"]) for rank in report["ranks"]] == [PHASES] * 4
    assert list(report["proved"]) == ["world", "tp", "pp"]
    assert {"all_reduce", "all_gather", "send/recv"} < set(report["proved"]["pp"])
    assert report["all_reduce"] != "gloo"
    assert report["all_reduce_reason"] is None
    spans = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    assert {span["name"] for span in spans} >= set(PHASES)


def test_a_reader_that_leaves_early_does_not_turn_a_pass_into_a_failure():
    command = [*COMMAND, "check", "-n", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as check:
        check.stdout.close()
        assert (check.wait(PATIENCE), check.stderr.read()) == (0, b"")


def test_an_injected_fault_exits_1_with_its_report_as_json(warm):
    done = warm("check", "-n", 3, "--device", "cpu", "--inject", "kill:2:warmup", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"]) == (1, False)
    error = report["error"]
    assert (error["kind"], error["phase"], error["ranks"]) == ("exit", "warmup", [2])


def test_a_terminal_gets_a_live_table_and_then_the_report():
    ours, theirs = pty.openpty()
    command = [*COMMAND, "check", "--device", "cpu", "--inject", "raise:1:worker"]
    env = {**os.environ, "TERM": "xterm", "PYTHONUTF8": "1", "COLUMNS": "100"}
    shown = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
            while True:
                shown += terminal.read(4096)
        assert process.wait(PATIENCE) == 1
    text = re.sub(r"\x1b\[[?\d;]*\w", "", shown.decode())
    assert re.search(r"launch +0/2 ranks", text)
    assert re.search(r"✓ +warmup +2/2 ranks", text)
    assert re.search(r"✗ +worker .* exception on rank 1", text)
    assert "InjectedError" in text
    assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l"), "the cursor stayed hidden"


def test_ctrl_c_exits_130_and_leaves_nothing():
    with Process([*COMMAND, "check", "--inject", "hang:0:launch"]) as check:
        until(lambda: len(check.family()) >= 3)
        family = check.family()
        check.popen.send_signal(signal.SIGINT)
        assert check.exit_status() == 130
    assert not any(map(is_running, family))
    assert "Traceback" not in check.output


def test_one_wrong_element_in_one_collective_is_found(start_group):
    def corrupt(ctx):
        import torch

        honest = torch.distributed.broadcast

        def broadcast(tensor, **options):
            honest(tensor, **options)
            tensor[4000] += ctx.rank

        torch.distributed.broadcast = broadcast

    phases = [Phase("corrupt", corrupt), Phase("collectives", check_collectives)]
    with pytest.raises(GroupError, match=r"broadcast on world .* element 4000") as caught:
        start_group.blocking(GroupSpec(2, device="cpu"), phases=phases)
    assert caught.value.ranks == (1,)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("check -n 0", "world_size must be"),
        ("check -n four", "--ranks"),
        ("check -n 3 --tp 2", "world_size is 3"),
        ("check --inject kill", "KIND:RANK:PHASE"),
        ("check --inject kil:0:warmup", "did you mean 'kill'"),
        ("check --inject kill:2:warmup", "from 0 to 1"),
        ("check --inject kill:0:warmp", "did you mean 'warmup'"),
        ("check --inject kill:0:call:generate", "--inject"),
        ("check --timeout soon", "--timeout must be a length of time"),
        ("check --trace absent/trace.json", "No such file"),
        ("check --ranks-per-node 2", "needs --ray"),
        ("check --ray head", "'host:port'"),
        ("chek", "check"),
        ("run trian.py", "did you mean 'train.py'"),
        ("run -m trian", "did you mean 'train'"),
        ("run -m email", "'email' has no module '__main__'"),
        ("run -n 0 train.py", "-n must be"),
        ("run -n 2 --nproc-per-node 3 train.py", "-n is 2"),
        ("run --nproc-per-node many train.py", "--nproc-per-node must be"),
        ("run --nnodes 1:4 train.py", "needs --rdzv-backend c10d"),
        ("run --nnodes 1:4 --ray auto train.py", "not the range 1:4"),
        ("run --nnodes 4:2 train.py", "the smaller number first"),
        ("run --nnodes 2 --standalone train.py", "--standalone is for one node"),
        ("run --nnodes 2 --node-rank 2 train.py", "from 0 to 1"),
        ("run --nnodes 2 --rdzv-backend etcd train.py", "must be static or c10d"),
        ("run --nnodes 2 --rdzv-endpoint a:0 train.py", "give a number"),
        ("run --nnodes 2 --rdzv-conf timeout train.py", "KEY=VALUE"),
        ("run --nnodes 2 --token-file absent train.py", "No such file"),
        ("run --tee 4 train.py", "--tee must be"),
        ("run --log-dir train.py/logs train.py", "can't make a folder"),
        ("run --signals-to-handle SIGKILL train.py", "no signal that can be handled"),
        ("run --report missing/report.json train.py", "--report missing/report.json: can't write"),
        ("run --report . train.py", "--report .: can't write"),
        ("run --stall soon train.py", "--stall must be"),
        ("run --stall 0 train.py", "--stall must be"),
        ("run --stall 5 --no-record train.py", "--stall needs the operation log"),
        ("check --hosts a", "needs --nnodes"),
        ("check --hosts a --nnodes 3 -n 2", "2 ranks can't check 3 nodes"),
        ("check --nnodes 2", "need --hosts"),
        ("join a:b", "ADDRESS must be"),
        ("join a --node-rank 0", "0 is the coordinating node"),
        ("run --nnodes many train.py", "--nnodes must be"),
        ("run --no_python train.py", "it is not executable"),
        ("run --master-port", "--master-port needs a value"),
        ("run --nproc-pre-node 2 train.py", "--nproc-per-node"),
        ("run .", "has no __main__.py"),
        ("run --node-rank 1 train.py", "--node-rank must be 0"),
        ("run --max-restarts -1 train.py", "--max-restarts must be"),
        ("run --device tpu train.py", "device must be"),
        ("serve absent.toml", "can't read absent.toml"),
    ],
)
def test_wrong_usage_exits_2_and_names_the_mistake(line, complaint, write):
    write("train.py", "print('started')")
    done = run_here(*line.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr


def test_check_takes_its_launcher_from_the_options():
    launcher = choose_launcher("auto", 4, None, None, "none", None)
    assert (type(launcher), launcher.address, launcher.ranks_per_node) == (Ray, "auto", 4)


def test_too_few_descriptors_are_named_without_a_traceback():
    limited = ["sh", "-c", 'ulimit -n 8; exec "$@"', "sh", *COMMAND, "run", "x.py"]
    done = subprocess.run(limited, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 2)
    assert "ulimit -n) is 8" in done.stderr


def test_help_imports_nothing_heavy():
    done = coordinator("--help", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    assert all(name in done.stdout for name in ("check", "run", "serve"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "uvicorn", "starlette", "prometheus_client"}
