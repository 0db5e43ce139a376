"""Whom a blocked connection is blamed on. tests/launchers/ray/ has the real firewalls."""

import pytest

from coordinator.rank.startup.reachability import _diagnose, _End

HOSTS = [_End(8 * index, f"h{index}", f"fd00::{index}", 1000 + index) for index in range(5)]


@pytest.mark.parametrize(
    ("pairs", "ranks"),
    [
        ([(1, 2), (2, 1)], (8, 16)),
        ([(0, 3), (1, 3), (2, 3), (4, 3)], (24,)),
        ([(0, 1), (2, 3)], (0, 8, 16, 24)),
    ],
)
def test_a_host_in_every_blocked_pair_is_the_culprit(pairs, ranks):
    diagnosis = _diagnose([(HOSTS[a], HOSTS[b], "no answer") for a, b in pairs])
    source, target = pairs[0]
    assert (diagnosis.kind, diagnosis.ranks) == ("unreachable", ranks)
    assert str(diagnosis).startswith(
        f"h{source} (fd00::{source}) can't reach h{target} at [fd00::{target}]:{1000 + target}"
    )
    assert str(diagnosis).count("can't reach") <= 3
