import contextlib
import functools

import pytest

from tests.allreduce.teams import Teams


@pytest.fixture(scope="package")
def teams():
    """`teams(n)`: a shared team of n real gloo ranks."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda size: stack.enter_context(Teams(size)))
