"""Which rule decides, where more than one could."""

import signal

import pytest

from coordinator.diagnosis import rules
from coordinator.diagnosis.blame import Stage
from coordinator.diagnosis.evidence import Exited, Failed, RankError, Verdict
from coordinator.diagnosis.rules import FailureFacts, PausedRanks
from tests.diagnosis.samples import World, by_rank

THREE = World(3)
STAGE = Stage("call", "in call 'step'")
SILENT = Verdict("unreachable", (2,), "host b became unreachable", phase="call")
PAUSED = Verdict("exception", (2,), "rank 2 failed, and could not be recovered", phase="call")
STUCK = Verdict("deadlock", (2,), "ranks wait for each other")
ONE_WORKS = THREE.all_wait_but(THREE.working(2))
SIZES_DIFFER = THREE.all_wait_but(THREE.waiting(2, size=8))


def raised(rank, step=1, **more):
    return Failed(rank, step, RankError("ValueError", f"bad {'abc'[rank]}", "", **more))


def victim(rank):
    return raised(rank, lost_peer=True)


def failure(*reports, evidence=ONE_WORKS, **more):
    reports = {each.rank: each for each in reports}
    hosts = dict.fromkeys(range(3), "a")
    return FailureFacts(STAGE, hosts, reports, dict.fromkeys(reports, STAGE), evidence, **more)


CASES = [
    (failure(raised(0), evidence=SIZES_DIFFER), "collective_entered_differently", "mismatch", (2,)),
    (failure(raised(2), evidence=SIZES_DIFFER), "rank_failed_by_itself", "exception", (2,)),
    (
        failure(Exited(0, -signal.SIGABRT, ("op.preamble.length <= op.nbytes",))),
        "too_much_data_received",
        "mismatch",
        (),
    ),
    (
        failure(Exited(0, 1), silent_host=SILENT),
        "host_fell_silent_before_exits",
        "unreachable",
        (2,),
    ),
    (failure(victim(1), raised(0), silent_host=SILENT), "rank_failed_by_itself", "exception", (0,)),
    (
        failure(victim(0), silent_host=SILENT, paused=[PausedRanks({2}, {2}, {0, 1}, PAUSED)]),
        "others_wait_for_a_paused_rank",
        "exception",
        (2,),
    ),
    (
        failure(silent_host=SILENT, explain_stuck=lambda _: STUCK),
        "host_fell_silent",
        "unreachable",
        (2,),
    ),
    (
        failure(raised(0, lost_peer=True, lost_store=True)),
        "users_own_store_was_lost",
        "exception",
        (0,),
    ),
    (failure(victim(0), explain_stuck=lambda _: STUCK), "group_is_stuck", "deadlock", (2,)),
    (
        failure(
            victim(0), evidence=ONE_WORKS | by_rank(THREE.working(2, unwinding=raised(2).error))
        ),
        "rank_raised_and_is_still_cleaning_up",
        "exception",
        (2,),
    ),
    (failure(victim(0), victim(1), left=[2]), "peer_left_or_never_came", "exit", (2,)),
]


@pytest.mark.parametrize(("case", "rule", "kind", "ranks"), CASES, ids=[case[1] for case in CASES])
def test_the_first_rule_that_applies_decides(case, rule, kind, ranks):
    assert next(each for each in rules.RULES if each(case)).__name__ == rule
    verdict = rules.decide(case)
    assert (verdict.kind, verdict.ranks, verdict.phase) == (kind, ranks, "call")
    assert verdict.evidence is case.evidence


@pytest.mark.parametrize(("standing", "kind"), [({2}, "exception"), (set(), "deadlock")])
def test_a_deadlocks_culprit_shows_its_exception_only_if_that_is_what_holds_it(standing, kind):
    paused = [PausedRanks({2}, standing, (), PAUSED)]
    assert rules.decide(failure(paused=paused, explain_stuck=lambda _: STUCK)).kind == kind


@pytest.mark.parametrize(
    ("reports", "culprit"),
    [
        pytest.param((raised(0, step=2), raised(1, step=1)), 1, id="an earlier call"),
        pytest.param((raised(0, step=1), raised(1, step=1)), 0, id="the same call"),
        pytest.param((raised(0, step=2), victim(1)), 0, id="a victim in an earlier call"),
        pytest.param((Exited(0, -9), raised(1, step=1)), 0, id="after a death"),
    ],
)
def test_the_first_to_arrive_is_blamed_unless_another_raised_in_an_earlier_call(reports, culprit):
    assert rules.decide(failure(*reports)).ranks == (culprit,)
