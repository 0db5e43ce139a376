import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest

from tests.service.harness import PATIENCE, until

DEPLOY = Path(__file__).parents[2] / "deploy"
#: With the programs of this Python's environment first, as an installed image has them.
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
#: Ray allows several nodes only on an address that is not loopback's. It exists only in `box`.
NODE = "10.77.9.1"
#: Added to each `ray start`, so that several fit on one small host.
RAY_OPTIONS = (
    f"--node-ip-address={NODE} --object-store-memory=100000000 "
    "--include-log-monitor=false --no-monitor"
)


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


@pytest.fixture
def box(ray_network):
    """A prefix that runs a command as a container would: as process 1, with no way out.

    The files' own ports and addresses are safe to use in it, and all in it ends with the command.
    It has no GPU, and no token for Ray in its variables or its home.
    """
    if ray_network.why_not:
        pytest.skip(ray_network.why_not)
    prefix = [tool("unshare"), "--pid", "--kill-child", "--mount-proc"]
    if (trial := subprocess.run([*prefix, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"needs process namespaces: {trial.stderr}")
    subprocess.run(["ip", "address", "add", NODE, "dev", "lo"], check=True)
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Short, for Ray's socket paths.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        variables = {"HOME": home, "RAY_TMPDIR": home, "PATH": PATH, "CUDA_VISIBLE_DEVICES": ""}
        variables |= {"RAY_enable_worker_prestart": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        unset = [f"--unset={name}" for name in os.environ if name.startswith("RAY_AUTH_")]
        yield [*prefix, "env", *unset, *(f"{name}={value}" for name, value in variables.items())]
    subprocess.run(["ip", "address", "delete", f"{NODE}/32", "dev", "lo"], check=True)


def client(port, token=None, host="127.0.0.1"):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    url = f"http://{host}:{port}"
    return httpx.Client(base_url=url, headers=headers, timeout=PATIENCE, trust_env=False)


def wait_for_probe(process, http, path):
    process.line_with("listening")
    until(lambda: http.get(path).status_code == 200)


def total(http):
    return http.post("/call/total", json={"args": [[1, 2, 3]]}).json()


def answers_over_ipv6(port):
    with client(port, host="[::1]") as http:
        return http.get("/livez").status_code == 200


def ray_refuses_strangers(box, address):
    """Whether a client without a token is turned away, as every client is without the mode."""
    command = [*box, "RAY_AUTH_MODE=disabled", "ray", "health-check", f"--address={address}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    return done.returncode != 0 and "InvalidAuthToken" in done.stderr
