import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.examples.models import EXAMPLES, SMOLLM2, fetch, offline, plain_texts
from tests.support import show_gpus

QUESTION = "What is the capital of France?"


@pytest.mark.long
def test_three_ranks_say_what_one_plain_process_says():
    fetch(SMOLLM2)
    with ThreadPoolExecutor(1) as pool:
        plain = pool.submit(plain_texts, SMOLLM2, [QUESTION], 24)
        command = [sys.executable, EXAMPLES / "sharded_model.py", QUESTION]
        sharded = subprocess.check_output(command, env=show_gpus(offline()), text=True, timeout=170)
    assert "Paris" in sharded
    assert sharded == plain.result()[0] + "\n"
