"""The hook that ends the groups which a program leaves open."""

import math

import pytest

from coordinator import GroupSpec, SpecError, Timeouts, start_blocking
from coordinator.control.engine import loop
from tests.support import existing, pids_of


def test_it_reaps_an_open_group_whose_grace_is_longer_than_a_lock_can_wait(local, monkeypatch):
    monkeypatch.setattr(loop, "_open", set())
    group = start_blocking(GroupSpec(2, timeouts=Timeouts(grace=1e300)), launcher=local)
    loop._abort_open_groups()
    assert existing(pids_of(group)) == []
    assert "the caller is exiting" in group.status().error.summary


def test_no_grace_is_infinite():
    with pytest.raises(SpecError, match="must be finite"):
        Timeouts(grace=math.inf)
