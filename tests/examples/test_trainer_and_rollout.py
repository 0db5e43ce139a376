import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.examples.models import EXAMPLES

STEPS = 500


def train(kill_at=()):
    """The rewards, and the last line. A small pipe keeps the program from running far ahead."""
    command = [sys.executable, EXAMPLES / "trainer_and_rollout.py", f"--steps={STEPS}"]
    rewards = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, pipesize=4096) as process:
        for line in process.stdout:
            if match := re.fullmatch(r"step (\d+): reward (.*); rollout pids (.*)\n", line):
                rewards.append(float(match[2]))
                if int(match[1]) in kill_at:
                    os.kill(json.loads(match[3])[1], signal.SIGKILL)
    assert process.returncode == 0
    return rewards, line


@pytest.mark.long
def test_the_trainer_learns_just_the_same_when_the_rollout_dies():
    rewards, last = train(kill_at=(1, 250))
    assert last == "the rollout was restarted 2 times\n"
    assert (len(rewards), rewards[0] < 0.3, rewards[-1] > 0.9) == (STEPS, True, True)
    assert rewards == train()[0]
