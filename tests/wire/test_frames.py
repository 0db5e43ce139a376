import io
import pickle
import struct

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from coordinator.wire.frames import Reader, encode
from coordinator.wire.large_payloads import LargePayload

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.too_slow],
)

#: Sizes on both sides of the reader's 64 KiB, where it starts to read straight into the buffer.
sizes = st.integers(0, 40) | st.integers(65_520, 65_550) | st.integers(131_060, 200_000)
blobs = st.builds(
    lambda random, size: random.randbytes(size), st.randoms(use_true_random=True), sizes
)
plain = st.none() | st.integers() | st.text(max_size=8) | blobs
payloads = st.lists(blobs, max_size=4).map(lambda parts: LargePayload(*parts))
messages = st.lists(plain | payloads | st.tuples(plain, payloads, payloads), max_size=5)
cuts = st.lists(st.integers(1, 30) | st.integers(1, 300_000), min_size=1, max_size=8)


def comparable(message):
    if isinstance(message, LargePayload):
        return [bytes(part) for part in message.parts]
    return tuple(map(comparable, message)) if isinstance(message, tuple) else message


def stream_of(sent):
    return b"".join(piece for message in sent for piece in encode(message))


def parse(stream, cuts):
    """The messages in a stream that arrives in pieces of these sizes, over and over."""
    rest, reads, reader, found = memoryview(stream), 0, Reader(), []

    def recv_into(target):
        nonlocal rest, reads
        # Tiny pieces are slow, so they grow after a while.
        count = min(len(target), len(rest), cuts[reads % len(cuts)] << reads // 200)
        target[:count], rest, reads = rest[:count], rest[count:], reads + 1
        return count

    with pytest.raises(EOFError):
        while True:
            found += reader.read(recv_into)
    return list(map(comparable, found))


@seeded
@given(messages, cuts)
def test_messages_arrive_whole_and_in_order_however_the_stream_is_cut(sent, cuts):
    assert parse(stream_of(sent), cuts) == list(map(comparable, sent))


@seeded
@given(messages.filter(bool), cuts, st.data())
def test_a_stream_that_ends_early_gives_exactly_its_whole_frames(sent, cuts, data):
    whole = data.draw(st.integers(0, len(sent) - 1))
    torn = stream_of([sent[whole]])
    keep = data.draw(st.integers(0, len(torn) - 1) | st.just(len(torn) - 1))
    assert parse(stream_of(sent[:whole]) + torn[:keep], cuts) == list(map(comparable, sent[:whole]))


@seeded
@given(st.integers(100, 2**64 - 1), st.integers(0, 2**32 - 1), st.binary(max_size=99))
def test_a_header_alone_makes_the_reader_neither_allocate_nor_unpickle(length, count, rest):
    assert parse(struct.pack("<QI", length, count) + rest, [1000]) == []


def test_every_split_of_a_frame_with_buffers_parses():
    sent = [LargePayload(b"ab", b"", b"cde"), "next", LargePayload(b"")]
    stream = stream_of(sent)
    for first in range(1, len(stream)):
        assert parse(stream, [first, len(stream)]) == list(map(comparable, sent))


def test_a_large_buffer_is_copied_neither_by_the_encoder_nor_by_the_reader():
    data = bytearray(b"x" * 500_000)
    pieces = encode(pickle.PickleBuffer(data))
    assert pieces[-1].obj is data
    rest, targets, reader, found = memoryview(b"".join(pieces)), [], Reader(), []

    def recv_into(target):
        nonlocal rest
        targets.append(target.obj)
        count = min(len(target), len(rest))
        target[:count], rest = rest[:count], rest[count:]
        return count

    while not found:
        found = reader.read(recv_into)
    assert found == [data]
    assert found[0] is targets[-1]


def test_a_buffer_too_large_for_memory_does_not_pass_for_a_lost_connection():
    """A sender would dial again and resend it, for ever."""
    stream = io.BytesIO(struct.pack("<QIQ", 1, 1, 1 << 60) + b".")
    with pytest.raises(MemoryError):
        Reader().read(stream.readinto)
