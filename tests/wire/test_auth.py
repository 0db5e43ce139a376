import asyncio
import contextlib
import os
import socket

import pytest

from coordinator.wire import auth, frames
from coordinator.wire.channel import Channel
from coordinator.wire.large_payloads import LargePayload

SECRET = b"s" * 32


@contextlib.asynccontextmanager
async def gate_on(host):
    listener, endpoint = auth.listen(host)
    admitted = asyncio.Queue()
    gate = auth.AuthListener(listener, SECRET, admitted.put_nowait)
    try:
        async with asyncio.timeout(30):
            yield endpoint, admitted
    finally:
        gate.close()
        await asyncio.gather(*gate._served, return_exceptions=True)


async def until_closed(sock):
    sock.setblocking(False)
    heard = b""
    with contextlib.suppress(ConnectionError):
        while part := await asyncio.get_running_loop().sock_recv(sock, 1024):
            heard += part
    return heard


@pytest.mark.parametrize("host", [None, "127.0.0.1"])
async def test_two_ends_that_share_the_secret_exchange_messages(host):
    async with gate_on(host) as (endpoint, admitted):
        heard = asyncio.Queue()
        ours = Channel(await auth.dial(endpoint, SECRET), heard.put_nowait, lambda: None)
        theirs = Channel(await admitted.get(), heard.put_nowait, lambda: heard.put_nowait("closed"))
        large = os.urandom(8 << 20)
        ours.send(LargePayload(large))
        ours.send("after")
        assert (await heard.get()).parts == (large,)
        assert await heard.get() == "after"
        ours.close()
        assert await heard.get() == "closed"
        assert theirs.closed


async def test_a_wrong_secret_is_not_admitted():
    async with gate_on("127.0.0.1") as (endpoint, admitted):
        with pytest.raises(ConnectionError):
            await auth.dial(endpoint, b"x" * 32)
        assert admitted.empty()


async def test_a_frame_without_a_handshake_gets_only_the_challenge():
    async with gate_on("127.0.0.1") as (endpoint, admitted):
        with socket.create_connection(endpoint) as sock:
            frames.send(sock, "x" * 100)
            assert len(await until_closed(sock)) <= 32
        assert admitted.empty()


async def test_an_answer_is_good_for_one_connection_only():
    loop = asyncio.get_running_loop()
    async with gate_on("127.0.0.1") as (endpoint, admitted):
        with (
            socket.create_connection(endpoint) as first,
            socket.create_connection(endpoint) as second,
        ):
            first.setblocking(False)
            challenge, nonce = await loop.sock_recv(first, 32), bytes(32)
            answer = nonce + auth._mac(SECRET, b"dial", challenge + nonce)
            first.send(answer)
            (await admitted.get()).close()
            second.send(answer)
            assert len(await until_closed(second)) == 32
        assert admitted.empty()


async def test_a_listener_that_echoes_the_diallers_proof_is_refused():
    async def echo(reader, writer):
        writer.write(bytes(32))
        writer.write((await reader.readexactly(64))[32:])
        writer.close()

    async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
        with pytest.raises(ConnectionError, match="does not know the group's secret"):
            await auth.dial(server.sockets[0].getsockname(), SECRET)


async def test_silent_connections_are_bounded_and_keep_no_member_out():
    async with gate_on("127.0.0.1") as (endpoint, admitted):
        with contextlib.ExitStack() as stack:
            silent = [stack.enter_context(socket.create_connection(endpoint)) for _ in range(300)]
            stack.enter_context(await auth.dial(endpoint, SECRET))
            stack.enter_context(await admitted.get())
            for sock in silent[: -auth._MAX_UNPROVEN]:
                await until_closed(sock)
        assert admitted.empty()
