import configparser
import shlex
import subprocess
import sys

from coordinator.service.config.settings import load
from tests.deploy.conftest import DEPLOY, tool
from tests.service.harness import PATIENCE


def installed_here():
    text = (DEPLOY / "coordinator.service").read_text()
    return text.replace("/opt/coordinator", sys.prefix).replace("/etc/coordinator", str(DEPLOY))


def service_section():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string(installed_here())
    return unit["Service"]


def test_systemd_finds_nothing_wrong_with_the_unit(tmp_path):
    (unit := tmp_path / "coordinator.service").write_text(installed_here())
    done = subprocess.run([tool("systemd-analyze"), "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "coordinator.service" not in done.stderr


def test_its_command_is_accepted_by_the_program(tmp_path):
    command = [*shlex.split(service_section()["ExecStart"]), "--check"]
    assert "example_worker:Shard" in subprocess.check_output(command, cwd=tmp_path, text=True)


def test_a_bad_configuration_ends_the_main_process_with_the_status_that_stops_restarts(tmp_path):
    """systemd applies that status to no other process of the unit."""
    section = service_section()
    assert "ExecStartPre" not in section
    (tmp_path / "service.toml").write_text("wroker = 1\n")
    command = shlex.split(section["ExecStart"].replace(str(DEPLOY), str(tmp_path)))
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert str(done.returncode) == section["RestartPreventExitStatus"], done.stderr


def test_libraries_that_are_compiled_into_the_home_folder_can_be_loaded():
    section = service_section()
    assert section["Environment"] == f"HOME=%S/{section['StateDirectory']}"
    # A dynamic user's state folder is a link to this one.
    assert section["ExecPaths"].lstrip("-") == f"%S/private/{section['StateDirectory']}"


def test_systemd_waits_longer_than_the_slowest_clean_stop():
    drain = load(DEPLOY / "service.toml").spec.timeouts.drain
    assert int(service_section()["TimeoutStopSec"]) >= 3 * drain + 5
