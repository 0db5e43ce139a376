"""The debug log of agents and ranks."""

import json
import os

import pytest

from coordinator import GroupError, GroupSpec
from coordinator.system import log
from tests.support import rank_of


def test_agents_and_ranks_log_through_the_caller_when_asked(start_group, capfd):
    with start_group.blocking(GroupSpec(2, env={"COORDINATOR_LOG": "json"})) as group:
        group.call(rank_of)
    lines = (line.partition("] ") for line in capfd.readouterr().err.splitlines())
    records = [(who, json.loads(text)) for who, _, text in lines if text.startswith("{")]
    agent = [record["event"] for who, record in records if who == "[host"]
    assert agent[:2] == ["launching", "started"] and agent[-2:] == ["killing", "swept"]
    calls = {who for who, record in records if record.get("name") == "rank_of"}
    assert calls == {"[rank 0", "[rank 1"}
    # The same agent serves the next group, which has not asked.
    start_group.blocking(GroupSpec(2)).close()
    assert "logger" not in capfd.readouterr().err


@pytest.mark.parametrize("style", ["1", "json"])
def test_the_log_does_not_crowd_a_ranks_last_words_out_of_the_report(start_group, style):
    group = start_group.blocking(GroupSpec(1, env={"COORDINATOR_LOG": style}))
    group.call(lambda ctx: os.write(2, b"the disk is full\n"))
    for _ in range(10):
        group.call(rank_of)
    with pytest.raises(GroupError, match="the disk is full") as caught:
        group.call(lambda ctx: os._exit(3))
    assert "step began" not in str(caught.value)


def test_an_ignored_error_is_logged_as_one_harmless_line_and_others_are_raised(monkeypatch):
    monkeypatch.setattr(log, "write", (lines := []).append)
    for setting in ("", "0", "1"):
        monkeypatch.setenv("COORDINATOR_LOG", setting)
        with log.ignoring("read the file", OSError):
            raise OSError("first\nsecond\x1b[2J")
    (line,) = lines
    assert "could not read the file" in line and "second" in line and line.isprintable()
    with pytest.raises(KeyError), log.ignoring("read the file", OSError):
        raise KeyError


def test_a_log_that_cannot_be_written_fails_nothing(monkeypatch):
    def full(line):
        attempts.append(line)
        raise OSError("no space left")

    attempts = []
    monkeypatch.setenv("COORDINATOR_LOG", "1")
    monkeypatch.setattr(log, "write", full)
    log.debug("anything")
    assert len(attempts) == 1


def test_an_error_that_cannot_be_shown_is_still_ignored(monkeypatch):
    class Unprintable(Exception):
        def __repr__(self):
            raise RuntimeError

    monkeypatch.setattr(log, "write", (lines := []).append)
    monkeypatch.setenv("COORDINATOR_LOG", "1")
    with log.ignoring("run a callback", Unprintable):
        raise Unprintable
    assert lines == []
