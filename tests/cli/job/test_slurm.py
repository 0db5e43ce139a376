"""What a Slurm step's variables make of the options. `tests/deploy/lane/` runs a real Slurm."""

import pytest

from coordinator import SpecError
from coordinator.cli.job.rendezvous import read_rendezvous
from coordinator.cli.job.sizes import count_nodes
from coordinator.cli.job.slurm import read_step
from coordinator.cli.job.torchrun import translate

STEP = {
    "SLURM_JOB_ID": "1234567",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_STEP_NODELIST": "gpu[08-09],big",
    "SLURMD_NODENAME": "big",
}


@pytest.fixture
def meet(monkeypatch):
    def meet(line="", nnodes=None, **variables):
        for name, value in (STEP | variables).items():
            monkeypatch.setenv(name, value)
        options = translate(line.split(), {})[1]
        nnodes, step = read_step(nnodes, options)
        sizes = count_nodes(nnodes or "1")
        return sizes[1] > 1 and read_rendezvous(options, sizes, None, None, step)

    return meet


def test_the_step_gives_the_nodes_their_numbers_the_address_and_the_jobs_id(meet):
    found = meet()
    assert (str(found.address), found.job_id) == ("gpu08:24567", "1234567")
    assert (found.nodes.most, found.node_rank, found.candidacy) == (3, 2, "never")
    assert meet(SLURMD_NODENAME="gpu08").candidacy == "always"
    assert meet(SLURM_STEP_ID="1").address != found.address
    assert (found.exit_limit, meet("--exit-barrier-timeout 5").exit_limit) == (None, 5)


def test_options_overrule_it(meet):
    assert str(meet("--master-port 7").address) == "gpu08:7"
    named = meet("--master-addr head")
    assert (str(named.address), named.node_rank, named.step) == ("head:29500", 2, None)
    assert meet("--rdzv-backend c10d --rdzv-endpoint head", "3").candidacy == "if_named"
    assert meet(nnodes="2").node_rank is None  # A spare.


@pytest.mark.parametrize(
    "how",
    [
        {"line": "--standalone"},
        {"nnodes": "1"},
        {"line": "--rdzv-backend c10d --rdzv-endpoint localhost:0"},
        {"SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_NODELIST": "big"},
        {"SLURM_STEP_ID": ""},  # In the batch script itself.
        {"SLURM_STEP_ID": "", "line": "--rdzv-endpoint a:1,b:2"},  # One node does not read it.
        {"TORCHELASTIC_RUN_ID": "outer"},
    ],
)
def test_a_job_stays_on_its_node(meet, how):
    assert meet(**how) is False


def test_several_tasks_on_a_node_are_refused_unless_each_is_meant_to_be_a_job(meet):
    with pytest.raises(SpecError, match=r"24 tasks on 3 nodes.*--ntasks-per-node=1"):
        meet(SLURM_STEP_NUM_TASKS="24")
    with pytest.raises(SpecError, match="24 tasks"):
        meet(nnodes="3", SLURM_STEP_NUM_TASKS="24")
    assert meet("--standalone", SLURM_STEP_NUM_TASKS="24") is False
