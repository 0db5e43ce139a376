"""Under `uv run`, Ray copies the caller's folder unasked, and deletes the copy later."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.launchers.ray.support import WITHOUT_RANKS

UV = shutil.which("uv", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
pytestmark = pytest.mark.skipif(UV is None, reason="uv is not installed")

TRAIN = """
import os, pathlib, helper
data = open("data.bin").read() + helper.BESIDE.read_text()
pathlib.Path("checkpoint").write_text(data)
pathlib.Path(os.environ["PWD"], "shipped").write_text(os.environ.get("UV_RUN_RECURSION_DEPTH", ""))
"""


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / ".gitignore").write_text("data.bin\n")
    (folder / "data.bin").write_text("w")
    (folder / "train.py").write_text(TRAIN)
    (folder / "helper.py").write_text(
        "import pathlib\nBESIDE = pathlib.Path(__file__).with_name('data.bin')\n"
    )
    return folder


def uv_run(folder, *arguments):
    command = [UV, "run", "--offline", "--no-project", "--python", sys.executable, "python"]
    env = {**os.environ, "UV_CACHE_DIR": str(folder.parent / "cache"), "PWD": str(folder)}
    env.pop("UV_RUN_RECURSION_DEPTH", None)
    done = subprocess.run(
        [*command, *arguments],
        cwd=folder,
        env=env,
        input="",
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.long
def test_for_the_embedded_cluster_no_copy_is_made(ray_network, project):
    assert uv_run(project, "-c", textwrap.dedent(WITHOUT_RANKS)) == "{}\n"


@pytest.mark.long
def test_a_script_on_a_cluster_keeps_its_checkpoint_and_uv_starts_its_python(ray_cluster, project):
    uv_run(project, *f"-m coordinator run -n 1 --ray {ray_cluster.address} train.py".split())
    assert (project / "checkpoint").read_text() == "ww"
    assert int((project / "shipped").read_text()) > 0


@pytest.mark.long
def test_after_the_callers_own_init_ranks_use_its_folder_or_it_is_told(ray_cluster, project):
    source = """
        import json, os, sys, ray, coordinator

        def look(ctx):
            import helper
            return os.getcwd(), helper.BESIDE.exists()

        def start():
            events = []
            spec = coordinator.GroupSpec(1)
            with coordinator.start_blocking(spec, launcher=launcher, on_event=events.append) as g:
                return *g.call(look)[0], [e.message for e in events if e.kind == "notice"]

        ray.init(sys.argv[1], log_to_driver=False)
        with coordinator.Ray() as launcher:
            seen = [start()]
            os.mkdir("../other")
            os.chdir("../other")  # As when the working_dir is another folder, named by the user.
            seen.append(start())
            os.rmdir("../other")  # As on a node that does not have the caller's folder.
            seen.append(start())
        print(json.dumps(seen))
    """
    output = uv_run(project, "-c", textwrap.dedent(source), ray_cluster.address)
    own, *others = json.loads(output.splitlines()[-1])
    assert own == [str(project), True, []]
    for folder, has_data, (notice,) in others:
        assert "working_dir_files" in folder and not has_data
        assert "Ray deletes it" in notice
