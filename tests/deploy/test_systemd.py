import configparser
import shlex
import subprocess
import sys

from coordinator.service.settings import load

from .conftest import DEPLOY, tool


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
    section = service_section()
    assert section["ExecStartPre"] == f"{section['ExecStart']} --check"
    checked = subprocess.check_output(shlex.split(section["ExecStartPre"]), cwd=tmp_path, text=True)
    assert "example_worker:Shard" in checked


def test_systemd_waits_longer_than_the_slowest_clean_stop():
    drain = load(DEPLOY / "service.toml").spec.timeouts.drain
    assert int(service_section()["TimeoutStopSec"]) >= 3 * drain + 5
