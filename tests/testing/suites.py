"""Runs a user's suite once, in a pytest of its own, for several tests to look at."""

import json
import textwrap
from typing import NamedTuple

import pytest

_RECORDER = """
import json

def pytest_runtest_logreport(report):
    if hasattr(report, "node") or "PYTEST_XDIST_WORKER" not in __import__("os").environ:
        outcome = "xfailed" if hasattr(report, "wasxfail") else report.outcome
        entry = (report.nodeid, report.when, outcome, report.longreprtext, report.capstdout)
        with open("reports.jsonl", "a") as file:
            print(json.dumps(entry), file=file)
"""


class Report(NamedTuple):
    when: str
    outcome: str
    text: str
    stdout: str


def run_suite(pytester, source, *args, conftest=""):
    """By test name: the report of the stage that did not pass, or else that of the call."""
    pytester.makeini(
        "[pytest]\nfilterwarnings = error\nasyncio_default_fixture_loop_scope=function"
    )
    pytester.makeconftest(_RECORDER + textwrap.dedent(conftest))
    pytester.makepyfile(test_suite=source)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTEST_XDIST_WORKER", raising=False)  # This suite may itself be a worker.
        patch.setenv("OMP_NUM_THREADS", "1")  # So that one template serves groups of every size.
        result = pytester.runpytest_subprocess("--strict-markers", *args, timeout=150)
    assert result.ret in (0, 1), result.stdout.str() + result.stderr.str()
    reports = {}
    for line in (pytester.path / "reports.jsonl").read_text().splitlines():
        nodeid, *rest = json.loads(line)
        name, report = nodeid.partition("::")[2], Report(*rest)
        if report.outcome != "passed" or report.when == "call":
            reports[name] = report
    return reports


def not_passed(reports):
    return {name: report.text for name, report in reports.items() if report.outcome != "passed"}
