"""The manual's recipes on a real Slurm. `.ci/lane slurm` runs this."""

import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import machines
from tests.deploy.conftest import DEPLOY
from tests.deploy.lane import cluster as slurm
from tests.support import PATIENCE, wait_until

pytestmark = [
    pytest.mark.skipif(bool(slurm.why_not()), reason=slurm.why_not() or ""),
    pytest.mark.timeout(900),
]
RECIPE = DEPLOY / "slurm.sh"
RUN = "coordinator", "run", "--nproc-per-node", 2
HEAD = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, node = dist.get_rank(), os.environ["SLURMD_NODENAME"]
"""
SUM = HEAD + "dist.all_reduce(x := torch.ones(1))\nprint('sum', x.item(), 'on', node)"
#: Saves for as many seconds as its argument says. With a checkpoint, it only resumes and ends.
TRAIN = f"""{HEAD}
import signal, sys, time
if os.path.exists("whole0"):
    sys.exit(print("resumed"))

def save(number, frame):
    print("saving")
    time.sleep(float(sys.argv[1]))
    open(f"whole{{rank}}", "w").close()
    sys.exit()

signal.signal(signal.SIGTERM, save)
dist.barrier()
print("training")
time.sleep(3600)
"""


@pytest.fixture
def cluster(ray_network, tmp_path):
    if reason := machines.why_not(ray_network):
        pytest.skip(reason)
    (tmp_path / "sum.py").write_text(SUM)
    (tmp_path / "train.py").write_text(TRAIN)
    with machines.Lan() as lan:
        yield (made := slurm.SlurmCluster(lan, tmp_path))
        for log in tmp_path.glob("slurm-*.out"):
            print(log.read_text())
        wait_until(lambda: not made.ranks_and_agents(), PATIENCE)


def saved(cluster):
    return sorted(int(file.name[5:]) for file in cluster.folder.glob("whole*"))


def training(cluster, *options, seconds=25, script=(RECIPE, "run")):
    job = cluster.submit(*options, *script, *RUN[2:], "train.py", seconds)
    job.logged("training", 4)
    return job


@pytest.mark.parametrize("home", ["shared_home", "own_home", "/proc/none"])
def test_one_task_on_each_node_makes_one_job_whatever_their_homes(cluster, home):
    done = cluster.run("srun", "-N3", *RUN, "sum.py", HOME=str(getattr(cluster, home, home)))
    assert done.returncode == 0, done.stdout
    found = sorted(re.findall(r"\[rank (\d)\] sum 6.0 on (\w+)", done.stdout))
    assert found == [(str(rank), slurm.NODES[rank // 2]) for rank in range(6)]


def test_standalone_keeps_a_job_on_each_node_and_several_tasks_on_one_are_refused(cluster):
    done = cluster.run("srun", "-N2", *RUN, "--standalone", "sum.py")
    assert (done.returncode, done.stdout.count("sum 2.0")) == (0, 4)
    done = cluster.run("srun", "-N2", "-n4", *RUN, "sum.py")
    assert (done.returncode, "has 4 tasks on 2 nodes" in done.stdout) == (2, True)


def test_only_a_terminals_own_commands_stay_on_its_node(cluster):
    """A job that is submitted from a terminal or from a rank inherits their variables."""
    inherited = {"SLURM_PTY_PORT": "40000", "TORCHELASTIC_RUN_ID": "earlier"}
    job = cluster.submit(RECIPE, "run", *RUN[2:], "sum.py", **inherited)
    assert (job.end(), job.log.count("sum 4.0")) == ("COMPLETED", 4)
    typed = f"srun -N2 --pty sh -c '[ -t 0 ] && {' '.join(map(str, RUN))} sum.py; true'"
    done = cluster.run("script", "--quiet", "--command", typed, "/dev/null")
    assert done.stdout.count("sum 2.0") == 2, done.stdout


def test_the_verdict_stands_once_in_each_log_and_carries_the_time(cluster):
    (cluster.folder / "bad.py").write_text(HEAD + "assert rank != 3, 'bad shard'\ndist.barrier()")
    verdict = r"(?m)^coordinator: rank 3 on bee .*bad shard \[[\d-]+ \d\d:\d\d:\d\d [+-]\d{4}\]$"
    done = cluster.run("srun", "-N3", *RUN, "bad.py")
    assert (done.returncode, len(re.findall(verdict, done.stdout))) == (1, 1), done.stdout
    assert done.stdout.count("Traceback") == 1
    cluster.run("srun", "-N3", "--output=task%t", *RUN, "bad.py")
    logs = [file.read_text() for file in cluster.folder.glob("task*")]
    assert [len(re.findall(verdict, log)) for log in logs] == [1, 1, 1]


@pytest.mark.parametrize(
    ("nodes", "words"), [(2, "both gave init_process_group rank="), (1, "so each works alone")]
)
def test_a_script_that_takes_slurms_numbers_for_its_own_is_told(cluster, nodes, words):
    numbers = "rank=int(os.environ['SLURM_PROCID']), world_size=int(os.environ['SLURM_NTASKS'])"
    (cluster.folder / "own.py").write_text(SUM.replace('"gloo"', f'"gloo", {numbers}'))
    done = cluster.run("srun", f"-N{nodes}", *RUN, "own.py")
    assert words in done.stdout and "SLURM_PROCID" in done.stdout


@pytest.mark.parametrize("bad", ["ant", "bee"])
def test_a_task_beyond_nnodes_is_a_spare_and_replaces_a_bad_node(cluster, bad):
    fault = f"assert node != {bad!r}, 'bad GPU'\n"
    (cluster.folder / "bad.py").write_text(SUM.replace("dist.all_r", fault + "dist.all_r"))
    done = cluster.run("srun", "-N3", *RUN, "--nnodes", 2, "--max-restarts", 2, "bad.py")
    assert (done.returncode, done.stdout.count("sum 4.0 on cat")) == (0, 2), done.stdout


def test_a_spare_stays_while_the_others_save_although_the_site_ends_a_step_with_its_first_task(
    cluster,
):
    (plain := cluster.folder / "plain.sh").write_text('#!/bin/sh\nsrun -K1 coordinator run "$@"\n')
    job = training(cluster, "-N3", seconds=10, script=(plain, "--nnodes", 2))
    cluster.run("scancel", "--signal=TERM", f"{job.id}.0")
    job.end()
    assert saved(cluster) == [0, 1, 2, 3]


def test_the_recipe_serves_from_two_nodes_and_drains_when_it_is_cancelled(cluster):
    job = cluster.submit(RECIPE, "serve", DEPLOY / "service.toml")
    fetch = "import urllib.request as r; r.urlopen('http://127.0.0.1:8470/readyz')"
    on_ant = [*cluster.nodes["ant"].prefix("/"), sys.executable, "-c", fetch]
    wait_until(lambda: not subprocess.run(on_ant, capture_output=True).returncode, PATIENCE, 0.5)
    assert "coord-rank1" in [each.name() for each in cluster.nodes["bee"].processes()]
    cluster.run("scancel", job.id)
    assert (job.end(), "Exited with exit code" in job.log) == ("CANCELLED", False)


def test_the_recipe_checks_the_nodes(cluster):
    job = cluster.submit(RECIPE, "check", "-n", 4)
    assert (job.end(), "bee" in job.log) == ("COMPLETED", True)


@pytest.mark.parametrize("how", ["recipe", "plain srun"])
def test_a_save_is_whole_after_scancel_and_the_job_is_not_requeued(cluster, how):
    (plain := cluster.folder / "plain.sh").write_text('#!/bin/sh\nsrun coordinator run "$@"\n')
    job = training(
        cluster, "-N2", "--time=3:30", script=(RECIPE, "run") if how == "recipe" else [plain]
    )
    cluster.run("scancel", job.id)
    assert (job.end(), saved(cluster), job.log.count("] saving")) == ("CANCELLED", [0, 1, 2, 3], 4)
    assert job.log.count("after SIGTERM, ranks 0-3 ended in time") == 1


def test_a_save_is_whole_at_a_time_limit_that_gave_no_warning(cluster):
    job = training(cluster, "--time=1", "--signal=CONT@0")
    assert (job.end(), saved(cluster)) == ("TIMEOUT", [0, 1, 2, 3])


def test_the_warning_leaves_time_for_a_long_save_and_the_job_is_requeued_and_resumes(cluster):
    job = training(cluster, "--time=3", seconds=105)
    assert (job.end(8 * PATIENCE), saved(cluster)) == ("COMPLETED", [0, 1, 2, 3])
    assert (job.log.count("] saving"), job.log.count("resumed")) == (4, 4)


def test_a_save_is_whole_when_slurm_requeues_the_job_and_it_resumes(cluster):
    job = training(cluster)
    cluster.run("scontrol", "requeue", job.id)
    assert (job.end(), saved(cluster), job.log.count("resumed")) == ("COMPLETED", [0, 1, 2, 3], 4)


@pytest.mark.parametrize("first_to_know", ["coordinator", "slurm"])
def test_the_others_save_when_a_node_goes_down_and_the_job_resumes(cluster, first_to_know):
    job = training(cluster)
    cluster.nodes["bee"].inside("ip", "link", "set", "eth0", "down")
    cluster.nodes["bee"].kill()
    if first_to_know == "coordinator":
        job.logged("host bee (node 1, ranks 2-3) became unreachable", limit=PATIENCE)
        wait_until(lambda: saved(cluster) == [0, 1], PATIENCE)
    cluster.run("scontrol", "update", "nodename=bee", "state=down", "reason=power")
    assert (job.end(), saved(cluster), job.log.count("resumed")) == ("COMPLETED", [0, 1], 4)


@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs Lightning")
def test_lightning_saves_and_requeues_by_itself_on_sigusr1(cluster):
    shutil.copy(Path(__file__).with_name("with_lightning.py"), cluster.folder)
    job = cluster.submit("--signal=USR1@120", RECIPE, "run", *RUN[2:], "with_lightning.py")
    job.logged("waiting for the warning", 4)
    cluster.run("scancel", "--signal=USR1", f"{job.id}.0")
    assert job.end() == "COMPLETED"
    assert [file.name for file in cluster.folder.glob("hpc_*")] == ["hpc_ckpt_1.ckpt"]
    assert job.log.count("resumed at step 3") == 4
