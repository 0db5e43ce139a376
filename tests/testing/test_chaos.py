"""A quick seeded share of the chaos run, and proof that its judge would object."""

import subprocess
import sys

import pytest

from coordinator import GroupSpec
from coordinator.testing import Fault
from tests.chaos.judge import complaints
from tests.chaos.plan import Plan, Strike
from tests.support import ROOT


def output_of(module, *options):
    command = [sys.executable, "-m", module, *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(("runs", "lanes"), [(9, 1), pytest.param(24, 2, marks=pytest.mark.long)])
def test_random_faults_against_real_processes_break_no_promise(runs, lanes):
    output = output_of("tests.chaos", f"--runs={runs}", f"--lanes={lanes}", "--load=0")
    assert f"{runs} of {runs} runs" in output
    assert "kill rank" in output


def failure(kind, ranks, phase="warmup"):
    error = {"kind": kind, "ranks": ranks, "phase": phase, "survivors": [], "text": ""}
    return {"ending": "failed", "error": error}


@pytest.mark.parametrize(
    ("changes", "landed", "complaint"),
    [
        ({}, [], None),
        ({**failure("exit", [1]), "fired": [True]}, [], None),
        (failure("timeout", [0]), [], "false abort"),
        ({**failure("exit", [0]), "fired": [True]}, [], "wrong culprit"),
        ({**failure("exit", [0, 1]), "fired": [True]}, [], "wrong culprit"),
        ({**failure("timeout", [1]), "fired": [True]}, [], "wrong culprit"),
        ({**failure("exit", [1], "call"), "fired": [True]}, [], "wrong phase"),
        ({}, [(Strike(0, "kill", "calls", 0), 1.0)], "missed a fault"),
        ({"work": 9}, [], "lost work"),
        ({"family": ["coord-agent", "sleep"]}, [], "left behind"),
        ({"threads": ["coordinator"]}, [], "left behind"),
        ({"in_ray": ["a placement group"]}, [], "left behind"),
    ],
)
def test_the_judge_objects_to_each_broken_promise(changes, landed, complaint):
    plan = Plan(GroupSpec(2), (Fault("kill", rank=1, phase="warmup"),), (), True, False, None)
    clean = {"ending": "closed", "work": 10, "aborted": False, "fired": [False]}
    clean |= {"family": [], "threads": [], "descriptors": 1, "in_ray": []}
    found = list(complaints(plan, landed, {"close": 2.0}, clean | changes))
    assert [text[: len(complaint)] for text in found] == ([complaint] if complaint else [])


@pytest.mark.long
def test_random_faults_against_a_supervisor_cost_no_request():
    assert "after 10 faults" in output_of("tests.chaos.failover", "--faults=10")


@pytest.mark.long
def test_faults_of_the_watch_itself_do_not_harm_the_job():
    assert "3 of 3 runs ended well" in output_of("tests.chaos.watch", "--runs=3")
