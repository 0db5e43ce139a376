import subprocess
import sys

import pytest

from tests.support import PATIENCE, ROOT

PROGRAM = """
import socket, threading
import coordinator

server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 53))
asked = []

def refuse():
    while True:
        query, client = server.recvfrom(512)
        asked.append(query)
        server.sendto(query[:2] + bytes([0x81, 0x83]) + query[4:], client)

def look_up(ctx):
    try:
        socket.gethostbyname("weights.example")
    except socket.gaierror:
        pass

threading.Thread(target=refuse, daemon=True).start()
with coordinator.start_blocking(coordinator.GroupSpec(2)) as group:
    print(len(asked))
    group.call(look_up)
    print(any(b"weights" in query for query in asked))
"""


def test_a_start_asks_dns_nothing_and_the_users_lookups_still_do(tmp_path):
    (config := tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    setup = f'ip link set lo up && mount --bind {config} /etc/resolv.conf && exec "$@"'
    isolated = ["unshare", "--net", "--mount", "sh", "-c", setup, "sh"]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("needs network and mount namespaces (root and iproute2)")
    command = [*isolated, sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.stdout, done.stderr) == ("0\nTrue\n", "")
