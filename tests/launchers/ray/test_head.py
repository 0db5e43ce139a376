"""The watch on Ray's head."""

import asyncio
import socket

import pytest

from coordinator.launchers.ray.head import watch_head
from coordinator.model.errors import Diagnosis


async def test_a_head_with_a_name_is_not_gone_when_only_the_name_server_is(monkeypatch):
    def resolve(host, *args, **kwargs):
        if host == "head":
            if not answers:
                raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
            host = answers.pop()
        return real(host, *args, **kwargs)

    real, answers, knocks = socket.getaddrinfo, ["127.0.0.1"], asyncio.Queue()
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    async with await asyncio.start_server(
        lambda _, writer: knocks.put_nowait(writer.close()), "127.0.0.1"
    ) as server:
        address = f"head:{server.sockets[0].getsockname()[1]}"
        watching = asyncio.create_task(watch_head(address, heartbeat=0.5))
        for _ in range(7):
            await asyncio.wait_for(knocks.get(), 30)
        assert not watching.done()
    with pytest.raises(Diagnosis, match=f"{address} is gone: connection refused"):
        await watching
