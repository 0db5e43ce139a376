"""No image is built here. Its instructions are checked, and its commands are run."""

import json
import shutil
import subprocess

import pytest

from tests.deploy.conftest import DEPLOY, PATH, answers_over_ipv6, client, total, wait_for_probe
from tests.service.harness import Process

LINES = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").splitlines()
STEPS = [line.split(None, 1) for line in LINES if line and not line.startswith("#")]
LAST = dict(STEPS)


def test_the_image_does_not_run_as_root():
    assert int(LAST["USER"]) > 0
    assert f"useradd --uid {LAST['USER']} " in LAST["RUN"]


def test_the_image_has_the_compilers_that_triton_and_torch_compile_call():
    (install,) = (rest.split() for name, rest in STEPS if "apt-get install" in rest)
    assert {"gcc", "g++", "libc6-dev"} <= set(install)


def test_the_image_has_the_libraries_through_which_nccl_uses_infiniband():
    (install,) = (rest.split() for name, rest in STEPS if "apt-get install" in rest)
    assert {"libibverbs1", "ibverbs-providers"} <= set(install)


def test_the_loader_looks_where_gke_mounts_the_driver():
    variables = dict(each.split("=") for each in LAST["ENV"].split())
    assert variables["LD_LIBRARY_PATH"].split(":") == ["/usr/local/nvidia/lib64"]


def test_everything_that_is_copied_exists_and_is_not_ignored():
    kept = (DEPLOY / "Dockerfile.dockerignore").read_text().split()
    sources = [path for name, rest in STEPS if name == "COPY" for path in rest.split()[:-1]]
    assert "pyproject.toml" in sources
    for source in sources:
        assert (DEPLOY.parent / source).exists()
        assert f"!{source.partition('/')[0]}" in kept


@pytest.mark.long
def test_its_command_serves_as_process_1_and_stops_on_sigterm(box, tmp_path):
    for source in LAST["COPY"].split()[:-1]:
        shutil.copy(DEPLOY.parent / source, tmp_path)
    (token := tmp_path / "token").write_text("t0ken\n")
    command = json.loads(LAST["ENTRYPOINT"]) + json.loads(LAST["CMD"])
    command[command.index("/run/secrets/token")] = token
    health = json.loads(LAST["HEALTHCHECK"].partition("CMD")[2])

    def is_healthy():
        return subprocess.run(health, env={"PATH": PATH}, capture_output=True).returncode == 0

    assert not is_healthy()
    with Process([*box, *command], cwd=tmp_path) as image, client(LAST["EXPOSE"], "t0ken") as http:
        wait_for_probe(image, http, "/readyz")
        assert is_healthy()
        assert answers_over_ipv6(LAST["EXPOSE"])
        assert total(http) == {"results": [6, 6]}
        image.family()[0].terminate()
        assert image.exit_status() == 0
