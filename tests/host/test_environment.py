"""Which interface NCCL is told to use, on a host of several."""

import pwd
from types import SimpleNamespace

import pytest

from coordinator.host import environment
from coordinator.protocol.messages import Launch, RankSlot

CHOICE = "NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=ib0\n"


@pytest.fixture
def interface(tmp_path, monkeypatch):
    """Gives a rank's NCCL_SOCKET_IFNAME. `tmp_path` is /etc, the home and the ranks' directory."""
    monkeypatch.setattr(environment, "_NCCL_SITE_FILE", tmp_path / "nccl.conf")
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_dir=str(tmp_path)))

    def interface(asked=None, inherited=(), env=()):
        host = (RankSlot(0, dict(env)),), 2, 0, "10.0.0.1", asked, dict(inherited), str(tmp_path)
        variables = environment.for_rank(Launch(*host, (), (), "fork", 10), "eth0", 0)
        assert variables["GLOO_SOCKET_IFNAME"] == "eth0"
        return variables.get("NCCL_SOCKET_IFNAME")

    return interface


@pytest.mark.parametrize("name", ["nccl.conf", ".nccl.conf"])
def test_nccls_own_files_win_over_our_default_but_not_over_the_user(interface, tmp_path, name):
    assert interface() == "=eth0"
    (tmp_path / name).write_text(CHOICE)
    assert interface() is None
    assert interface(asked="eth0") == "=eth0"
    assert interface(inherited={"NCCL_SOCKET_IFNAME": "eth1"}) == "eth1"


def test_a_file_that_a_variable_names_is_read_in_place_of_the_users(interface, tmp_path):
    (tmp_path / "job.conf").write_text(CHOICE)
    assert interface(inherited={"NCCL_CONF_FILE": str(tmp_path / "job.conf")}) is None
    assert interface(env={"NCCL_CONF_FILE": "job.conf"}) is None
    (tmp_path / ".nccl.conf").write_text(CHOICE)
    assert interface(env={"NCCL_CONF_FILE": "missing.conf"}) == "=eth0"


def test_lines_that_nccl_ignores_choose_nothing(interface, tmp_path):
    lines = b"#NCCL_SOCKET_IFNAME=ib0\nexport NCCL_SOCKET_IFNAME=ib0\nNCCL_SOCKET_IFNAMES=\xff\n"
    (tmp_path / "nccl.conf").write_bytes(lines)
    assert interface() == "=eth0"
