"""torchrun's options and variables."""

# ruff: noqa: E501

import os

import pytest

from coordinator import SpecError
from coordinator.cli.job.rendezvous import read_rendezvous
from coordinator.cli.job.sizes import count_ranks
from coordinator.cli.job.torchrun import translate

OURS = {"--nproc-per-node": True, "--grace": True, "-m": False, "--module": False, "-n": True}


@pytest.mark.parametrize(
    ("line", "ours", "theirs"),
    [
        ("--standalone --master_port 1 x.py", "x.py", {"--standalone": "", "--master-port": "1"}),
        ("--nproc=2 -m -- x --tee", "--nproc-per-node 2 -m -- x --tee", {}),
        ("--shutdown_timeout 5 x.py --standalone", "--grace 5 x.py --standalone", {}),
        (
            "-t3 -r 0:1 --log-d a x.py",
            "x.py",
            {"--tee": "3", "--redirects": "0:1", "--log-dir": "a"},
        ),
        ("--rdzv 1 --unknown x.py", "--rdzv 1 --unknown x.py", {}),
    ],
)
def test_torchruns_spellings_are_read(line, ours, theirs):
    words, options = translate(line.split(), OURS)
    assert (words, options.values) == (ours.split(), theirs)


def test_an_option_beats_its_variable_and_what_nobody_took_is_named(monkeypatch):
    variables = "PET_ROLE=a PET_TEE=3 PET_MODULE=1 PET_STANDALONE=0 PET_LOG_DIR= PET_TYPO=1"
    variables += " PET_NPROC_PER_NODE=8 PET_SHUTDOWN_TIMEOUT=5 TORCH_ELASTIC_SHUTDOWN_TIMEOUT=9"
    for entry in variables.split():
        monkeypatch.setenv(*entry.split("="))
    words, options = translate(["--role", "b", "-n", "2", "--numa-binding=node", "x"], OURS)
    assert words == ["--module", "--grace", "5", "-n", "2", "x"]
    assert options.take("--role") == "b"
    assert options.unused() == ["PET_TYPO", "PET_TEE", "--numa-binding"]
    assert "PET_TEE is 3" in str(options.explain(SpecError("--tee is wrong")))


def test_every_option_of_torchrun_is_known_with_its_variable(monkeypatch):
    from torch.distributed.run import get_args_parser

    for action in get_args_parser()._actions:
        if action.dest == "print_completion":
            with pytest.raises(SpecError, match="is not supported"):
                translate([action.option_strings[0], "x"], OURS)
        elif action.option_strings and action.dest != "help":
            for name in action.option_strings:
                words, options = translate([name, *["1"] * (action.nargs != 0), "x"], OURS)
                assert options.values or words[0] in OURS, name
            monkeypatch.setitem(os.environ, variable := f"PET_{action.dest.upper()}", "1")
            assert variable in translate(["x"], OURS)[1].variables.values()
            monkeypatch.delenv(variable)


@pytest.mark.parametrize(
    ("line", "address", "candidacy", "unused"),
    [
        ("", "127.0.0.1:29500", "always", []),
        ("--node-rank 1 --master-addr a --master-port 7", "a:7", "never", []),
        ("--rdzv-endpoint b --master-addr a", "b:29500", "always", ["--master-addr"]),
        ("--rdzv-backend c10d --rdzv-endpoint [::1] --node-rank 1", "[::1]:29400", "if_named", ["--node-rank"]),
        ("--rdzv-backend c10d --rdzv-conf is_host=0,a=b", "localhost:29400", "never", ["--rdzv-conf a"]),
    ],
)  # fmt: skip
def test_nodes_meet_where_torchruns_would(line, address, candidacy, unused):
    options = translate(line.split(), OURS)[1]
    found = read_rendezvous(options, (2, 2), None, None)
    assert (str(found.address), found.candidacy, options.unused()) == (address, candidacy, unused)
    assert (found.job_id, found.limit) == ("none", 600)


@pytest.mark.parametrize(
    ("ranks", "per_node", "nodes", "on_ray", "counts"),
    [
        (None, None, None, False, (1, None)),
        (4, "4", "1", False, (4, None)),
        (8, None, "2", False, (4, None)),
        (None, "3", "2:4", False, (3, None)),
        (8, None, None, True, (8, None)),
        (8, "4", None, True, (8, 4)),
        (8, None, "2", True, (8, 4)),
        (None, "4", "2:2", True, (8, 4)),
    ],
)
def test_torchruns_counts_become_a_size_and_a_placement(ranks, per_node, nodes, on_ray, counts):
    assert count_ranks(ranks, per_node, nodes, on_ray=on_ray) == counts
