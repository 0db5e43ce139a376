"""It starts wherever the caller could, and otherwise says what is wrong with the place."""

import os
import shutil
import subprocess
import sys

import pytest

import coordinator
from coordinator import GroupSpec
from tests.support import PATIENCE, ROOT, run_caller, world_sum


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def refusal(*unshare):
    """What a start says in new namespaces."""
    if not shutil.which("unshare") or run("unshare", *unshare, "true").returncode:
        pytest.skip("needs unshare, and the right to make namespaces")
    source = "import coordinator; coordinator.start_blocking(coordinator.GroupSpec(1))"
    return run("unshare", *unshare, sys.executable, "-c", source, cwd=ROOT).stderr


def test_files_that_the_caller_never_loads_do_not_stop_its_ranks(tmp_path):
    """Backports lie beside the package and on an ignored PYTHONPATH, and the locale is ASCII."""
    site = tmp_path / "sité packages"
    shutil.copytree(ROOT / "coordinator", site / "coordinator")
    (site / "typing.py").write_text("raise SyntaxError('a backport for Python 2')")
    source = """if True:
        import os, sys, typing
        sys.path.insert(0, os.environ["PYTHONPATH"])
        import coordinator
        with coordinator.start_blocking(coordinator.GroupSpec(1)) as group:
            print(group.call(lambda ctx: coordinator.__path__[0]))
    """
    env = {**os.environ, "PYTHONPATH": str(site), "LC_ALL": "C", "PYTHONUTF8": "0"}
    done = run(sys.executable, "-I", "-Xutf8", "-c", source, env=env)
    assert (done.stdout, done.stderr) == (f"{[str(site / 'coordinator')]}\n", "")


def test_ranks_share_a_working_directory_that_was_deleted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with coordinator.start_blocking(GroupSpec(2)) as group:
        assert group.call(lambda ctx: os.stat(".").st_ino) == [os.stat(".").st_ino] * 2
        assert group.call(world_sum) == [2, 2]


def test_ranks_are_not_sent_to_a_directory_that_the_user_cannot_enter(tmp_path):
    out, _ = run_caller(f"""
        from coordinator.launchers.agents import current_directory
        os.chdir({str(tmp_path)!r})
        print(current_directory())
        os.chmod(".", 0)
        if os.getuid() == 0:  # Permissions do not bind root.
            os.setuid(65534)
        print(current_directory())
    """)
    tmp_path.chmod(0o700)
    assert out.splitlines() == [str(tmp_path), "None"]


@pytest.mark.parametrize("executable", ["/bin/false", ""])
def test_an_interpreter_that_cannot_run_the_agent_is_named(executable, monkeypatch):
    monkeypatch.setattr(sys, "executable", executable)
    with pytest.raises(coordinator.GroupError, match=rf"sys\.executable.*{executable}"):
        coordinator.start_blocking(GroupSpec(1))


def test_the_proc_of_another_pid_namespace_is_refused():
    said = refusal("-Urpf", "--mount-proc", "unshare", "-pf")
    assert "CoordinatorError: rank-coordinator needs the /proc of its own" in said


def test_a_proc_that_shows_only_processes_is_enough():
    mount = 'mount -t proc -o subset=pid proc /proc && exec "$@"'
    assert "Traceback" not in refusal("-Urpfm", "sh", "-c", mount, "sh")


def test_a_loopback_interface_that_is_down_is_named():
    assert "GroupError: ranks can't meet while the loopback interface is down" in refusal("-Urn")
