"""Two services that tests share. Both restart their group, and both need the token."""

import pytest

from tests.service.harness import TOKEN, Service, write_config

RESTARTS = """
    [restart]
    max_restarts = "unlimited"
    backoff = 0
    [http]
    token_file = "token"
"""


def _serve(folder, text):
    (folder / "token").write_bytes(b"\xef\xbb\xbf%b\r\n" % TOKEN.encode())
    return Service(write_config(folder, RESTARTS + text), token=TOKEN)


@pytest.fixture(scope="package")
def running_plain(tmp_path_factory):
    with _serve(tmp_path_factory.mktemp("plain"), "max_queued = 12") as service:
        yield service


@pytest.fixture(scope="package")
def running_strict(tmp_path_factory):
    text = """
        methods = ["total", "crash", "evaluate", "answer", "open_streams"]
        reply_from = 1
        require_equal_replies = true
        serial_streams = true
        [group]
        world_size = 2
        timeouts.heartbeat = "2s"
    """
    with _serve(tmp_path_factory.mktemp("strict"), text) as service:
        yield service


@pytest.fixture
def plain(running_plain):
    """A ready service with the default answers, and room for 12 requests."""
    running_plain.ready()
    return running_plain


@pytest.fixture
def strict(running_strict):
    """A ready service that serves a few methods, one stream at a time, with one checked answer."""
    running_strict.ready()
    return running_strict
