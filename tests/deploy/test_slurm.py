"""`lane/test_slurm.py` runs the script on a real Slurm."""

import subprocess

from tests.deploy.conftest import DEPLOY, tool


def test_shellcheck_finds_nothing():
    done = subprocess.run([tool("shellcheck"), DEPLOY / "slurm.sh"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
