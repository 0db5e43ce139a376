"""These tests need one GPU, which their ranks share. With more, they use more."""

import os
from unittest import mock

import pytest

from tests.support import gpu_count, show_gpus


@pytest.fixture(autouse=True)
def gpus():
    if not gpu_count():
        pytest.skip("needs a GPU")
    with mock.patch.dict(os.environ):
        show_gpus(os.environ)
        yield gpu_count()
