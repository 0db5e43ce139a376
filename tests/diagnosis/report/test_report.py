import json

from coordinator.diagnosis.evidence import Evidence
from coordinator.diagnosis.hangs.explain import explain
from coordinator.diagnosis.operations import Frame
from coordinator.diagnosis.report.activity import Activity
from coordinator.diagnosis.report.data import evidence_to_dict
from coordinator.diagnosis.report.inspection import Inspection
from coordinator.diagnosis.report.text import describe_stacks
from coordinator.diagnosis.report.timeline import timeline
from coordinator.model.errors import FailureKind, GroupError
from coordinator.model.status import RankStatus, Status
from tests.diagnosis.samples import SITE, World, by_rank, user

BIG = World(64)
IN_A_CALL = Activity("0a1b2c3d", "ready", "call", 4, call="step")


def test_equal_stacks_are_shown_once_and_our_frames_are_left_out():
    text = "\n".join(describe_stacks(BIG.all_wait_but(BIG.working(2)), [2]))
    assert text.startswith("rank 2 (sleeping, 1.0 s of CPU, 200 MiB)\n  /app/model.py:10 in load")
    assert "ranks 0-1,3-63 (waiting in all_reduce)" in text
    assert text.count("dist.all_reduce(x)") == 1
    assert not any(name in text for name in ("runtime.py", "threading.py", "c10d_logger"))


def test_sixty_four_different_deep_stacks_still_fit_a_screen():
    library = tuple(Frame(f"{SITE}/lib/{'x' * 300}.py", n, "f", "y" * 200) for n in range(70))
    evidence = by_rank(*(BIG.rank(r, (*user(line=r + 1), *library)) for r in range(64)))
    verdict = explain(evidence, range(64), "worker", overdue=True)
    lines = describe_stacks(evidence, verdict.ranks)
    assert len(lines) <= 16
    assert max(map(len, [verdict.summary, *lines])) <= 160
    assert "/app/model.py:1 in step" in lines[1]
    assert lines[-1].startswith("not shown: the stacks of ranks")


def test_a_culprits_last_words_are_shown_but_not_obeyed():
    seen = BIG.working(2)._replace(output=("\x1b[2Jshard 3",), progress="half\nway")
    text = str(Inspection(BIG.all_wait_but(seen), IN_A_CALL))
    assert r"last output: \x1b[2Jshard 3" in text
    assert r"last progress: half\nway" in text


def test_the_data_survives_json_and_has_every_rank():
    evidence = BIG.all_wait_but(Evidence(2, "T", 1.0))
    data = Inspection(evidence, IN_A_CALL).to_dict()
    assert json.loads(json.dumps(data)) == data
    assert (data["format"], data["evidence"]) == (1, evidence_to_dict(evidence))
    assert [item["rank"] for item in data["evidence"]] == list(range(64))
    assert (data["evidence"][2]["state"], data["evidence"][2]["answered"]) == ("stopped", False)
    assert data["evidence"][0]["collectives"][0]["sequence"] == 5


def test_the_data_keeps_every_field_of_format_1():
    item = evidence_to_dict(BIG.all_wait_but())[0]
    assert item.keys() >= {
        *("rank", "state", "answered", "cpu_seconds", "memory", "waiting_in", "stack", "threads"),
        *("collectives", "handling", "progress", "output", "notes"),
    }
    fields = {"group", "communicator", "sequence", "op", "sizes", "dtypes", "done"}
    assert item["collectives"][0].keys() >= fields


def slices(ranks, timings, error=None):
    phases = ("launch", "warmup", "worker")
    trace = timeline(Status("g", "ready", "idle", error, ranks, phases, timings))
    events = json.loads(json.dumps(trace))["traceEvents"]
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    return [
        (names[e["pid"], e["tid"]], e["name"], e["ts"], e.get("dur"))
        for e in events
        if e["ph"] != "M"
    ]


def test_the_timeline_starts_each_phase_for_all_ranks_at_once():
    ranks = (
        RankStatus(0, "a", timings={"launch": 1.0, "warmup": 0.25, "worker": 1.0}),
        RankStatus(1, "b", timings={"launch": 2.0, "warmup": 0.5, "worker": 1.0}),
    )
    found = slices(ranks, {"launch": 2.0, "warmup": 0.5, "worker": 1.0})
    assert ("rank 0", "warmup", 2_000_000, 250_000) in found
    assert ("rank 1", "warmup", 2_000_000, 500_000) in found
    assert ("phases", "worker", 2_500_000, 1_000_000) in found


def test_the_timeline_of_a_failed_start_shows_who_did_not_finish():
    ranks = (
        RankStatus(0, "a", timings={"launch": 1.0, "warmup": 0.5}),
        RankStatus(1, "a", timings={"launch": 1.0}),
    )
    found = slices(ranks, {"launch": 1.0}, GroupError("stuck", FailureKind.TIMEOUT, "warmup"))
    assert ("rank 1", "warmup (unfinished)", 1_000_000, 500_000) in found
    assert ("phases", "failed: timeout", 1_500_000, None) in found
    assert not any("worker" in name for _, name, _, _ in found)
