import pytest

from coordinator import GroupSpec
from coordinator.launchers.hosts import slurm
from coordinator.launchers.hosts.lease import share_ranks
from coordinator.launchers.hosts.messages import Join
from coordinator.launchers.hosts.roster import NodeCount, Roster, RosterEntry
from coordinator.model.errors import Diagnosis


def roster(count, *joins, names=()):
    made = Roster(NodeCount(*count), True, names)
    made.members += map(RosterEntry, joins)
    return made


def seated(made):
    return [entry.host for entry in made.seat()]


def test_nodes_are_numbered_by_name_and_keep_their_numbers_when_one_is_replaced():
    made = roster((4, 4), Join("gpu10"), Join("gpu9"), Join("gpu11"))
    assert seated(made) == ["gpu9", "gpu10", "gpu11"]
    del made.members[0]
    assert (made.ready_at(0), made.describe_missing()) == (None, "node 2 (gpu10)")
    made.members.append(RosterEntry(Join("aaa")))
    assert seated(made) == ["gpu9", "aaa", "gpu11"]


def test_a_node_that_was_told_to_stop_is_not_in_the_next_group_although_it_still_answers():
    made = roster((2, 2), Join("evicted"))
    assert seated(made) == ["evicted"]
    made.members[0].leaving = 15
    assert (made.ready_at(0), made.describe_missing()) == (None, "node 1 (evicted)")
    made.members.append(RosterEntry(Join("new")))
    assert seated(made) == ["new"]


def test_a_range_waits_for_more_after_the_latest_arrival_and_closes_gaps():
    made = roster((2, 4, 15), Join("d", node_rank=3))
    made.arrived_at = 7
    assert made.ready_at(0) == 22
    assert [entry.seat for entry in made.seat()] == [1]
    assert made.ready_at(100) == 100  # A restart with the same nodes waits for nobody.


def test_a_node_that_does_not_answer_is_not_counted():
    made = roster((2, 2), Join("b", node_rank=1))
    made.members[0].unanswered = 1
    assert made.ready_at(0) is None
    assert made.describe_others("a")[1] == "joined, and now silent: node 1 (b)"


def test_slurms_node_list_names_the_node_that_is_missing(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NODELIST", "gpu[08-09,12],big")
    monkeypatch.setenv("SLURMD_NODENAME", "gpu08")
    assert slurm.other_nodes(3) == []
    here = [Join(name, slurm_name=name) for name in ("gpu12", "big")]
    assert roster((4, 4), *here, names=slurm.other_nodes(4)).describe_missing() == "gpu09"


@pytest.mark.parametrize(
    ("spec", "wishes", "shares"),
    [
        (GroupSpec(5), [None], [(0, 1, 2), (3, 4)]),
        (GroupSpec(5), [3, None], [(0,), (1, 2, 3), (4,)]),
        (GroupSpec(1), [None], [(0,), ()]),
        (GroupSpec(4, driver_rank=3), [None], [(2, 3), (0, 1)]),
    ],
)
def test_ranks_are_shared_evenly_but_for_wishes_and_the_driver_rank(spec, wishes, shares):
    assert share_ranks(spec, wishes) == shares


def test_wishes_that_leave_the_caller_no_rank_are_a_placement_error():
    with pytest.raises(Diagnosis, match="leaves the caller's node none of the 2 ranks"):
        share_ranks(GroupSpec(2), [2])
