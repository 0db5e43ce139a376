"""What travels between observers."""

import ast
import struct

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.diagnosis.evidence import Evidence, RankError, RankView
from coordinator.diagnosis.operations import (
    STREAM,
    Communicator,
    Frame,
    Operation,
    OperationLog,
    Series,
)
from coordinator.diagnosis.questions import Inspected
from coordinator.watching import link
from coordinator.watching.messages import BETWEEN_HOSTS, EndJob, Goodbye, JobMember, Remark
from tests.support import ROOT


def sent(message):
    frame = link.encode(message)
    return link.decode(frame[4], frame[5:])


def evidence(members):
    site, series = (Frame("train.py", 3, "step", "dist.barrier()"),), Series("key")
    entry = Operation(1, series, 1, "barrier", sizes=((4, 8),), site=site, queue=STREAM | 5)
    used = Communicator("key", "world", members, "nccl")
    log = OperationLog({"key": used}, {series: -(1 << 62)}, (entry,), destroyed=frozenset("a"))
    return Evidence(0, "S", 1.5, view=RankView(0, site, {"loader": site}, False), log=log)


@pytest.mark.parametrize("members", [range(0, 65536, 2), (3, 1, 2)])
def test_evidence_arrives_as_it_was_and_a_large_group_stays_small(members):
    member = JobMember("observer", 0, "host", 5, 0, 4, final=evidence(members))
    for message in (Inspected(1, (evidence(members),)), member):
        assert sent(message) == message
        assert len(link.encode(message)) < 1000


def test_a_file_name_that_is_no_utf8_arrives_escaped():
    error = RankError("OSError", "caf\udce9", "")
    member = JobMember(
        "observer", 0, "host", 5, 0, 4, goodbye=Goodbye(error), final=evidence(range(4))
    )
    assert sent(member).error.message == r"caf\udce9"
    assert sent(member).final == member.final


@pytest.mark.parametrize(
    "message", [EndJob(("0",)), Remark(1, "topic"), Inspected(1, (evidence(range(1 << 40)),))]
)
def test_a_message_of_the_wrong_types_or_of_an_absurd_size_is_refused(message):
    with pytest.raises((msgspec.ValidationError, ValueError)):
        sent(message)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(0, 400), st.binary(min_size=1, max_size=4))
def test_a_damaged_message_is_refused_or_is_still_one_of_ours(at, damage):
    frame = link.encode(Inspected(1, (evidence(range(4)),)))
    _, tag = struct.unpack_from("<IB", frame)
    try:
        message = link.decode(tag, frame[5 : 5 + at] + damage + frame[5 + at + len(damage) :])
    except (msgspec.DecodeError, ValueError, TypeError):
        return
    assert type(message) in BETWEEN_HOSTS


def test_nothing_in_the_watch_unpickles():
    for path in (ROOT / "coordinator" / "watching").rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        names = {getattr(node, "id", None) or getattr(node, "name", None) for node in nodes}
        assert names.isdisjoint({"pickle", "rebuild", "marshal"}), path
