import contextlib
import itertools

import pytest

from tests.watching.launcher import Job, Launcher


@pytest.fixture(scope="session")
def foreign_launcher():
    with Launcher() as launcher:
        yield launcher


@pytest.fixture
def new_job(foreign_launcher, tmp_path):
    """Each job is ended after the test, and must then leave no process."""
    numbers = itertools.count()

    def make():
        job = stack.enter_context(Job(foreign_launcher, tmp_path / f"job{next(numbers)}"))
        stack.callback(lambda: print(job.output))
        return job

    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture
def job(new_job):
    return new_job()
