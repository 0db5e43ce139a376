import numpy as np
import pytest
import torch

from coordinator.wire.frames import Reader, encode
from coordinator.wire.large_payloads import MemfdCache
from coordinator.wire.serialization import deserialize, serialize

SPARE = MemfdCache()
SPARE.close()  # So that it keeps no descriptor.


def forward(payload):
    rest, reader, found = memoryview(b"".join(encode(payload))), Reader(), []

    def recv_into(target):
        nonlocal rest
        count = min(len(target), len(rest))
        target[:count], rest = rest[:count], rest[count:]
        return count

    while not found:
        found = reader.read(recv_into)
    return found[0]


def carry(payload):
    return deserialize(forward(payload))


def grid(side):
    return torch.arange(side * side, dtype=torch.float32).view(side, side)


TENSORS = {
    "plain": lambda t: t,
    "transposed": lambda t: t.T,
    "column": lambda t: t[:, 1],
    "offset": lambda t: t[1:],
    "one element": lambda t: t[:1, 1],
    "expanded": lambda t: t[0].expand(3, -1),
    "scalar": lambda t: t[1, 1],
    "empty": lambda t: t[:0],
    "bfloat16": lambda t: t.bfloat16(),
    "float8": lambda t: (t % 7).to(torch.float8_e4m3fn),
    "bool": lambda t: t > 3,
    "int64": lambda t: t.long(),
    "conjugate": lambda t: torch.complex(t, t).conj(),
    "negated view": lambda t: torch.complex(t, t).conj().imag,
    "leaf": lambda t: t.requires_grad_(),
    "with a graph": lambda t: t.requires_grad_() * 2,
    "parameter": torch.nn.Parameter,
}


@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_arrives_equal_and_writable(name):
    for side, buffers in [(4, "copy"), (600, "copy"), (600, "borrow"), (600, SPARE)]:
        sent = TENSORS[name](grid(side))
        payload = serialize(sent, buffers)
        got = carry(payload)
        assert (type(got), got.requires_grad) == (type(sent), sent.requires_grad)
        torch.testing.assert_close(got, sent, rtol=0, atol=0)
        got.detach().zero_()
        torch.testing.assert_close(sent, TENSORS[name](grid(side)), rtol=0, atol=0)


def test_very_large_values_keep_their_types_when_an_agent_forwards_them():
    size = 32 << 20
    sent = torch.ones(size, dtype=torch.uint8), np.ones(size, np.uint8), bytes(size)
    tensor, array, data = deserialize(forward(forward(serialize(sent, "borrow"))))
    assert tensor.add_(1)[-1] == 2
    assert array.flags.writeable
    assert (array[-1], type(data), len(data)) == (1, bytes, size)


def test_a_slice_does_not_bring_its_whole_storage():
    assert len(serialize(grid(600)[0])) < 4000


@pytest.mark.parametrize("buffers", ["copy", SPARE])
def test_a_snapshot_ignores_later_changes(buffers):
    tensor, array = torch.ones(1 << 18), np.ones(1 << 18)
    payload = serialize((tensor, array), buffers)
    tensor.zero_()
    array.fill(0)
    assert all(part.all() for part in carry(payload))


def test_borrowing_copies_nothing():
    tensor = torch.ones(1 << 18)
    assert deserialize(serialize(tensor, "borrow")).data_ptr() == tensor.data_ptr()


def test_a_tensor_that_appears_twice_arrives_as_one_with_its_attributes():
    tensor, tagged = grid(200), grid(2)
    tagged.tag = "kept"
    first, second, third = carry(serialize([tensor, tensor, tagged]))
    assert first is second
    assert third.tag == "kept"


@pytest.mark.parametrize("order", ["C", "F"])
def test_an_array_arrives_equal_and_writable(order):
    sent = np.arange(90_000.0).reshape(300, 300).copy(order)
    for part in (sent, sent[::2, ::3], sent[:0]):
        got = carry(serialize(part))
        assert np.array_equal(got, part)
        assert got.flags.writeable


@pytest.mark.parametrize(
    "value",
    [None, (), {}, ("name", (1, 2.0, b"x")), b"x" * 100_000, bytearray(100_000), "\ud800" * 50_000],
    ids=lambda value: type(value).__name__,
)
def test_plain_values_keep_their_type(value):
    got = carry(serialize(value))
    assert (type(got), got) == (type(value), value)


def test_a_closure_travels_by_value():
    offset = 3
    assert carry(serialize(lambda x: x + offset))(1) == 4


def test_a_function_sent_by_value_keeps_the_name_of_its_file():
    outer = deserialize(serialize(lambda: lambda: None))
    assert outer.__code__.co_filename == outer().__code__.co_filename == __file__


def test_a_function_that_uses_torchs_special_modules_travels_by_value():
    def program():
        return torch.ops.aten.neg(torch.ones(1)).item(), torch.backends.cudnn.benchmark

    assert deserialize(serialize(program))() == (-1, False)
