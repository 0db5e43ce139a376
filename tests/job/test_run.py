import gzip
import json
import py_compile
import re
import signal
import subprocess
import sys
import zipapp
from pathlib import Path

import pytest

from coordinator import GroupSpec
from coordinator.job.script import Script
from tests.cli.support import run_here
from tests.service.harness import COMMAND, PATIENCE, coordinator

DDP = """
    import json, os, sys
    import torch, torch.distributed as dist
    from layers import WIDTH

    def main():
        dist.init_process_group("gloo")
        torch.manual_seed(dist.get_rank())
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(WIDTH, 1))
        inputs = torch.randn(16, WIDTH)
        losses = []
        for _ in range(5):
            model.zero_grad()
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
            loss.backward()
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
            losses.append(loss.item())
        names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_RANK"
        names += " TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS TORCHELASTIC_RUN_ID"
        names += " CHOSEN"
        seen = {
            "losses": losses,
            "env": {name: os.environ[name] for name in names.split()},
            "python": [sys.argv, sys.path[0], __file__, __spec__, os.getcwd()],
            "elastic": dist.is_torchelastic_launched(),
        }
        with open(f"rank{dist.get_rank()}.json", "w") as file:
            json.dump(seen, file)
        dist.destroy_process_group()

    if __name__ == "__main__":
        main()
"""


@pytest.mark.long
def test_a_ddp_script_sees_and_computes_the_same_as_under_torchrun(write, tmp_path, monkeypatch):
    write("python", f'#!/bin/sh\nCHOSEN=yes exec {sys.executable} "$@"')
    Path("python").chmod(0o755)
    monkeypatch.setenv("PYTHON_EXEC", "./python")
    write("src/train.py", DDP)
    write("src/layers.py", "WIDTH = 8")
    line = "--nnodes=1:1 --nproc-per 2 --rdzv_backend c10d --rdzv-endpoint=127.0.0.1:0"
    line += " --rdzv_id job7 --local-addr=127.0.0.1 --role a --tee 3 src/train.py --lr 0.1 -h --tee"

    def outcome(*command):
        subprocess.run([*command, *line.split()], check=True, timeout=PATIENCE)
        files = sorted(tmp_path.glob("rank*.json"))
        return [(json.loads(file.read_text()), file.unlink())[0] for file in files]

    ours = outcome(*COMMAND, "run")
    assert ours == outcome(sys.executable, "-m", "torch.distributed.run")
    assert [each["env"]["CHOSEN"] for each in ours] == ["yes", "yes"]
    assert ours[0]["losses"][-1] < ours[0]["losses"][0]


def test_a_module_runs_to_its_very_end_though_other_ranks_finished_long_before(warm, write):
    write("job/__init__.py", "")
    write(
        "job/__main__.py",
        """
        import atexit, os, sys, threading, time
        from . import __name__ as package

        if os.environ["RANK"] == "0":
            sys.exit()
        atexit.register(print, "at exit")
        threading.Timer(1, print, [f"thread of {package} with {sys.argv[1:]}"]).start()
        """,
    )
    done = warm("run", "-n", 2, "--deadlock", "100ms", "-m", "job", "-n", 5)
    assert (done.returncode, done.stderr) == (0, "")
    first, second = done.stdout.splitlines()
    assert first.endswith("thread of job with ['-n', '5']")
    assert second.endswith("at exit")


@pytest.mark.parametrize(
    "name", ["job", "job.__main__", "job/", "job.pyz", "plain.pyc", "plain.py"]
)
def test_a_script_of_any_form_gets_and_keeps_the_main_module_of_python(write, start_group, name):
    source = """
        import atexit, json, os, sys

        paths = [os.path.normpath(path) for path in (__file__, sys.path[0])]

        @atexit.register
        def note():
            assert sys.modules["__main__"].note is note  # What pickle needs to save a checkpoint.
            seen = [sys.argv, __package__, __spec__ and __spec__.name, type(__loader__).__name__]
            with open("seen.json", "w") as file:
                json.dump([*seen, *paths], file)
    """
    write("job/__main__.py", source)
    write("plain.py", source)
    zipapp.create_archive("job", "job.pyz")
    py_compile.compile("plain.py", "plain.pyc")
    module, seen = name in ("job", "job.__main__"), Path("seen.json")
    subprocess.run([sys.executable, *["-m"] * module, name, "-x"], check=True, timeout=PATIENCE)
    expected = seen.read_text()
    seen.unlink()
    with start_group.blocking(GroupSpec(1, process_group="none")) as group:
        group.call(Script.find(name, ["-x"], module=module, run_id=None))
    assert seen.read_text() == expected


def test_each_kind_of_failure_is_blamed_on_its_rank_until_restarts_run_out(warm, write):
    write(
        "faulty.py",
        """
        import os, sys, time
        import torch, torch.distributed as dist

        dist.init_process_group("gloo")
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if dist.get_rank() == 1:
            if attempt == 0:
                raise KeyError("no such layer")
            if attempt == 1:
                dist.broadcast(torch.ones(1), 0)
            sys.exit(7 if attempt == 2 else 0)
        dist.all_reduce(torch.ones(1))
        """,
    )
    done = warm("run", "-n", 3, "--max-restarts", 3, "--deadlock", "200ms", "faulty.py")
    assert done.returncode == 1
    lines = [line for line in done.stderr.splitlines() if line.startswith("coordinator: ")]
    assert all(re.search(r" \[[\d-]{10} [\d:]{8} [+-]\d{4}\]$", line) for line in lines)
    assert [line[:27] for line in lines[1::2]] == [f"coordinator: restart {n} of 3" for n in "123"]
    causes = ["KeyError: 'no such layer'", "broadcast", "status 7", "status 0"]
    for line, cause in zip(lines[::2], causes, strict=True):
        assert "rank 1" in line
        assert cause in line
    assert re.search(r'Traceback.*\n  File ".*faulty\.py", line \d+, in <module>', done.stderr)


def test_a_job_that_fails_in_the_same_way_at_the_same_place_says_so(warm, write):
    write(
        "faulty.py",
        """
        import os
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if attempt == 0: raise KeyError(attempt)
        if attempt < 4: raise KeyError(attempt)
        os._exit(3)
        """,
    )
    done = warm("run", "--max-restarts", 5, "faulty.py")
    place = " at the same place: KeyError, in <module> (faulty.py:5)"
    pattern = r"(\d) attempts in a row have failed in the same way(.*?)(?:\. If| \[)"
    assert re.findall(pattern, done.stderr) == [
        ("2", place),
        ("3", place),
        ("2", ": a rank exited with status 3"),
    ]


def test_a_failed_script_keeps_its_files_and_exit_hooks_and_does_not_sit_out_the_grace(warm, write):
    write(
        "crash.py",
        """
        import atexit, gzip, os, signal, sys, time
        import torch.distributed as dist

        log = gzip.open(f"log{os.environ['RANK']}.gz", "wt")
        atexit.register(log.write, "at exit")
        signal.signal(signal.SIGTERM, lambda *_: log.write("saved, ") and sys.exit(143))
        store, rank, _ = next(dist.rendezvous("env://"))
        if rank == 1:
            store.wait(["armed"])
            raise KeyError("no such layer")
        store.set("armed", "")
        time.sleep(600)
        """,
    )
    done = warm("run", "-n", 2, "--grace", "1h", "crash.py")
    assert done.returncode == 1
    assert re.search(r"coordinator: rank 1 .* KeyError", done.stderr)
    logs = [gzip.decompress(Path(f"log{rank}.gz").read_bytes()) for rank in range(2)]
    assert logs == [b"saved, at exit", b"at exit"]


def test_a_script_makes_group_after_group_at_the_port_that_was_asked_for(write, ray_network):
    if ray_network.why_not:  # torch's own store listens on every interface.
        pytest.skip(ray_network.why_not)
    write(
        "again.py",
        """
        import os, time, torch, torch.distributed as dist

        for turn in range(3):
            if turn == 2:  # Many scripts name the address themselves.
                os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29512")
            if int(os.environ["RANK"]) == turn % 2:
                time.sleep(0.2)  # The other rank would find this one's old address.
            dist.init_process_group("gloo")
            dist.all_reduce(total := torch.ones(1), group=dist.new_group())
            dist.destroy_process_group()
            print(total.item(), *map(os.getenv, ["MASTER_PORT", "TORCH_NCCL_ASYNC_ERROR_HANDLING"]))
        """,
    )
    done = coordinator("run", "-n", 2, "--master-port", 29512, "--monitor-interval=1", "again.py")
    assert (done.returncode, done.stdout.count("2.0 29512 1")) == (0, 6), done.stderr
    assert done.stderr == "coordinator: --monitor-interval has no effect here\n"


def test_a_ranks_own_forks_can_meet_at_its_store(warm, write):
    write(
        "forks.py",
        """
        import multiprocessing, torch.distributed as dist

        def work(number):
            dist.init_process_group("gloo", rank=number, world_size=2)
            dist.barrier()
            print("met")

        for number in range(2):
            multiprocessing.get_context("fork").Process(target=work, args=[number]).start()
        """,
    )
    done = warm("run", "--timeout", 60, "forks.py")
    assert (done.returncode, done.stdout.count("met")) == (0, 2)


def test_a_python_exec_that_cannot_run_us_is_named():
    done = run_here("run", "job.py", PYTHON_EXEC="false")
    assert (done.returncode, "PYTHON_EXEC is false" in done.stderr) == (2, True)


@pytest.mark.long
def test_a_script_runs_on_ray(write, ray_cluster):
    write(
        "hello.py",
        """
        import torch, torch.distributed as dist

        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        print("sum", total.item())
        """,
    )
    done = coordinator("run", "-n", 2, "--ray", ray_cluster.address, "hello.py")
    assert (done.returncode, done.stdout.count("sum 2.0")) == (0, 2), done.stderr


def test_a_script_that_passes_its_deadline_is_shown_and_a_restart_can_succeed(warm, write):
    write(
        "slow.py",
        """
        import os, time

        def wait_for_lock():
            time.sleep(600)

        if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
            wait_for_lock()
        """,
    )
    done = warm("run", "-n", 2, "--timeout", "1.5s", "--max-restarts", 1, "slow.py")
    assert done.returncode == 0
    assert all(text in done.stderr for text in ("rank 1", "wait_for_lock", "--timeout"))


def test_a_stop_while_the_ranks_exit_starts_no_other_group(warm, write):
    write(
        "lingers.py",
        """
        import os, time

        class Slow:
            def __del__(self, pid=int(os.environ["COMMAND_PID"]), kill=os.kill, sleep=time.sleep):
                kill(pid, 15)
                sleep(600)

        slow = Slow()
        """,
    )
    done = warm("run", "--max-restarts", 2, "--grace", 0, "lingers.py")
    assert done.returncode == 128 + signal.SIGTERM
    first, second, *_ = done.stderr.splitlines()
    assert first.startswith("coordinator: SIGTERM: stopping the ranks [")
    assert "aborted while closing: rank 0 is stuck in __del__" in second
    assert done.stderr.count("coordinator:") == 2


@pytest.mark.parametrize("variable", ["PET_NNODES=1:4", "PET_NODE_RANK=1"])
def test_a_pod_of_a_job_on_several_nodes_does_not_run_alone(tmp_path, variable):
    (script := tmp_path / "train.py").write_text("print('trained')")
    name, value = variable.split("=")
    done = run_here("run", script, **{name: value})
    assert (done.returncode, done.stdout) == (2, "")
    assert f"{name} is {value}" in done.stderr


def test_ranks_come_from_a_one_node_jobs_variables_and_env_adds_to_theirs(warm, tmp_path):
    (script := tmp_path / "show.py").write_text(
        "import os; print(*map(os.environ.get, ['WORLD_SIZE', 'A', 'B']))"
    )
    env = {"PET_NNODES": "1", "PET_NPROC_PER_NODE": "2", "B": "here"}
    done = warm("run", "--env", "A=x=y", "--env", "B", script, **env)
    assert sorted(done.stdout.splitlines()) == [f"[rank {rank}] 2 x=y here" for rank in (0, 1)]
    done = warm("run", "--env", "UNSET_HERE", script)
    assert (done.returncode, "it is not set here" in done.stderr) == (2, True)


def test_with_all_reduce_always_a_scripts_own_groups_take_the_fast_path(warm, write):
    write(
        "script.py",
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        # gloo refuses this dtype. Rank 0 exits without waiting, and its peer still gets the sum.
        total = torch.ones(500_000, dtype=torch.int16)
        if dist.get_rank() == 0:
            dist.all_reduce(total, async_op=True)
        else:
            dist.all_reduce(total)
            print("sum", total.unique().tolist())
        """,
    )
    done = warm("run", "-n", "2", "--all-reduce", "always", "script.py")
    assert (done.returncode, "sum [2]" in done.stdout) == (0, True), done.stderr
    refused = warm("run", "-n", "2", "--all-reduce", "alway", "script.py")
    assert (refused.returncode, "--all-reduce" in refused.stderr) == (2, True)
