"""A line is cut only where its writer has paused."""

import asyncio
import os

import pytest

from coordinator.host import output


@pytest.fixture
async def piped(monkeypatch):
    monkeypatch.setattr(output, "_PARTIAL_LINE_WAIT", 0)
    lines = asyncio.Queue()
    read_end, write_end = os.pipe()
    pipe = output.OutputPipe(read_end, lines.put_nowait)
    yield pipe, write_end, lines
    os.close(write_end)
    pipe.close()


async def test_the_start_of_a_line_is_shown_when_no_more_comes(piped):
    _, write_end, lines = piped
    os.write(write_end, b"loading...")
    assert await lines.get() == b"loading..."


async def test_neither_a_look_nor_a_slow_reader_cuts_a_line(piped):
    pipe, write_end, lines = piped
    os.write(write_end, b"first\nsec")
    assert pipe.last_lines(10) == ("first", "sec")
    os.write(write_end, b"ond\n")
    pipe.is_congested = iter([True, False]).__next__
    assert [await lines.get(), await lines.get()] == [b"first\n", b"second\n"]
