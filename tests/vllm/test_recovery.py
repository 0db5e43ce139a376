"""What of the executor's recovery can be tried without vLLM. The lane has the whole."""

import contextlib
import math
import os
import signal
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

import cloudpickle
import pytest
import torch

from coordinator import CallError, GroupError, GroupSpec
from coordinator.protocol.restarts import RestartPolicy
from coordinator.vllm.groups import GroupRecipe, WorkerGroup
from coordinator.vllm.recovery.engine_table import OF_THE_ENGINE, misfit
from coordinator.vllm.recovery.failures import FailureCount
from coordinator.vllm.recovery.journal import Journal
from coordinator.vllm.recovery.replacements import Replacements, Standby, UnlikeWorkers
from coordinator.vllm.recovery.status import EngineStatus
from coordinator.vllm.recovery.suspects import Culprit, Suspects
from coordinator.vllm.reporting import Reporter
from coordinator.vllm.worker.weights import checksum
from tests.support import PATIENCE, existing, hang, wait_until

POLICY = RestartPolicy(3, 1, 30, 600)


def note(journal, method, *args, error=None, **kwargs):
    ending = Future()
    ending.set_exception(error) if error else ending.set_result([None])
    journal.note(method if isinstance(method, str) else "function", (method, args, kwargs), ending)


def adapter(id, folder="on/a/hub"):
    return SimpleNamespace(lora_int_id=id, lora_path=str(folder))


def serving(*harmless):
    journal = Journal(harmless)
    journal.is_starting = False
    return journal


def test_the_starts_calls_are_kept_as_they_were_made():
    journal, config = Journal(), {"blocks": 1}
    note(journal, "initialize_from_config", config)
    config["blocks"] = 2
    assert [call.arguments for call in journal.start] == [
        ("initialize_from_config", ({"blocks": 1},), {})
    ]
    assert journal.obstacle() == ""


@pytest.mark.parametrize(
    ("method", "kwargs", "is_obstacle"),
    [
        ("check_health", {}, False),
        ("own_and_declared", {}, False),
        ("sleep", {"level": 1}, False),
        ("sleep", {"level": 2}, True),
        ("update_weights", {}, True),
        ("reload_weights", {}, True),
        (len, {}, True),
        ("half_done", {"error": CallError("", {0: ValueError()})}, True),
        ("misspelt", {"error": CallError("", {0: NotImplementedError()})}, False),
        ("cut_short", {"error": GroupError("rank 1 died")}, False),
    ],
)
def test_a_call_that_may_have_changed_the_workers_rules_out_a_restart(method, kwargs, is_obstacle):
    journal = serving("own_and_declared")
    note(journal, method, **kwargs)
    note(journal, "check_health")
    assert ("may have changed the workers" in journal.obstacle()) == is_obstacle


def test_only_the_adapters_that_are_left_are_added_again_and_pinned():
    journal = serving()
    for id in (1, 2, 3):
        note(journal, "add_lora", adapter(id))
    note(journal, "add_lora", adapter(4), error=CallError("", {0: OSError()}))
    for method, id in [("pin_lora", 2), ("pin_lora", 3), ("pin_lora", 3), ("remove_lora", 2)]:
        note(journal, method, id)
    assert journal.obstacle() == ""
    calls = [(call.name, *call.arguments[1]) for call in journal.since_the_start]
    assert [(name, getattr(id, "lora_int_id", id)) for name, id in calls] == [
        ("add_lora", 1),
        ("add_lora", 3),
        ("pin_lora", 3),
    ]


def test_an_adapter_whose_files_have_changed_is_an_obstacle_unless_it_was_loaded_again(tmp_path):
    journal, file = serving(), tmp_path / "adapter_model.safetensors"
    file.write_text("first")
    note(journal, "add_lora", adapter(1, tmp_path))
    assert journal.obstacle() == ""
    file.write_text("trained on")
    assert "have changed since its load" in journal.obstacle()
    note(journal, "add_lora", adapter(2, tmp_path))
    assert journal.obstacle() == ""
    assert [call.arguments[1][0].lora_int_id for call in journal.since_the_start] == [2]
    file.unlink()
    assert (journal.obstacle(), journal.since_the_start) == ("", [])


def test_a_request_is_blamed_only_once_it_has_failed_with_no_other_suspect():
    suspects = Suspects()
    assert suspects.note_failure({"a": 5, "bad": 2}) is None
    assert suspects.most_admitted([]) is None
    assert suspects.note_failure({"a": 6, "bad": 2}) is None
    assert suspects.most_admitted([]) == 1
    suspects.note_progress({"a": 7, "bad": 2})
    assert suspects.most_admitted(["a"]) == 1
    suspects.note_progress({"a": 8, "bad": 2})
    assert suspects.most_admitted(["a"]) == 2
    assert suspects.note_failure({"a": 9, "bad": 2}) == Culprit("bad", 3)
    suspects.note_progress({"a": 9})
    assert suspects.most_admitted(["a"]) is None


def test_a_request_that_gets_further_between_failures_is_never_blamed():
    suspects = Suspects()
    for tokens in range(0, 20, 2):
        suspects.note_progress({"a": tokens})
        assert suspects.note_failure({"a": tokens}) is None
        assert not suspects.are_taken_singly


def test_restarts_end_at_the_limit_and_only_groups_that_served_nothing_draw_a_back_off():
    first, fruitless, serving = GroupError("first"), FailureCount(POLICY), FailureCount(POLICY)
    errors = [first, *(GroupError("later") for _ in range(3))]
    decisions = [fruitless.decide(error, 0, None) for error in errors]
    assert [(each.restarts, each.delay) for each in decisions[:3]] == [(1, 0), (1, 1), (1, 2)]
    assert not decisions[3].restarts
    assert fruitless.first_cause is first
    for restarts, ready_for in [(1, 0), (1, 0), (1, 0), (1, 600), (1, 0), (1, 0), (0, 599)]:
        serving.note_progress()
        decision = serving.decide(first, ready_for, None)
        assert (decision.restarts, decision.delay) == (restarts, 0)


def test_a_culprit_gives_its_restarts_back_unless_every_prompt_is_one():
    count, error = FailureCount(POLICY), GroupError("rank 1 died")

    def find_one(prompt):
        culprits = None, None, Culprit("bad", 3)
        return all(count.decide(error, 0, each, prompt).restarts for each in culprits)

    for prompt in range(10):
        assert find_one(prompt)
        count.note_progress()
    assert all(find_one(0) for _ in range(10))
    assert [find_one(prompt) for prompt in (1, 2, 3)] == [True, True, False]


def test_an_engine_that_lacks_a_row_of_the_table_is_named():
    assert misfit(SimpleNamespace()) == f"it lacks {next(iter(OF_THE_ENGINE))}"
    engine = SimpleNamespace(step_fn=0, batch_queue=0, deferred_step=0)
    engine.model_executor = SimpleNamespace(is_sleeping=False)
    engine.scheduler = SimpleNamespace(reset_prefix_cache=lambda: None)
    assert misfit(engine).endswith("reset_prefix_cache does not take reset_running_requests")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_the_checksum_tells_trained_weights_from_the_same_ones(dtype):
    def model(seed):
        torch.manual_seed(seed)
        return torch.nn.Linear(40, 30).to(dtype)

    assert checksum(model(0)) == checksum(model(0)) != checksum(model(1))


class Runner:
    """Has the methods of the executor's own, and reads its weights from a file."""

    def __init__(self, path, ctx, always_warms_up=False):
        self._weights, self._calls = int(path.read_text()), []

    def call(self, method, args, kwargs):
        self._calls.append(method)
        return None, None

    def step(self, name):
        hang()

    def sum_up_weights(self):
        return self._weights

    def reseed(self, number):
        self._calls.append(f"reseed {number}")

    def facts(self):
        return os.getpid(), self._calls


@pytest.fixture
def engine(local, tmp_path):
    (weights := tmp_path / "weights").write_text("1")
    recipe = GroupRecipe(GroupSpec(2, process_group="none"), (), local, Reporter("engine"), None)
    worker, journal = partial(Runner, weights), Journal()
    note(journal, "initialize_from_config")
    journal.is_starting = False
    replacements = Replacements(recipe, cloudpickle.dumps(worker), journal, [1, 1])
    with contextlib.closing(group := WorkerGroup(recipe, worker)):
        group.start()
        yield SimpleNamespace(**locals())


def test_a_standby_is_kept_ready_and_catches_up_when_it_takes_over(engine):
    with contextlib.closing(Standby(engine.replacements, POLICY)) as standby:
        wait_until(lambda: standby.is_ready, PATIENCE)
        note(engine.journal, "add_lora", adapter(1))
        os.kill(engine.group.ask("facts")[1][0], signal.SIGKILL)
        wait_until(lambda: engine.group.error)
        with contextlib.closing(standby.take(engine.group)) as group:
            engine.replacements.catch_up(group)
            assert group.ask("facts")[0][1] == ["initialize_from_config", "reseed 1", "add_lora"]
            wait_until(lambda: standby.is_ready, PATIENCE)
            pids = [pid for pid, _ in standby._group.ask("facts")]
    assert existing(pids) == []


def test_ranks_that_load_other_weights_are_refused(engine):
    engine.weights.write_text("2")
    with pytest.raises(UnlikeWorkers, match="ranks 0-1 loaded other weights"):
        engine.replacements.start(engine.replacements.prepare(standby=False, is_tried=False))


def test_health_fails_only_for_a_long_pause_or_a_long_step_that_has_drawn_a_reminder(engine):
    reporter = engine.recipe.on_event
    strict, lenient = (EngineStatus(engine.group, reporter, limit) for limit in (1e-9, PATIENCE))
    with strict.paused(), lenient.paused():
        assert [each.snapshot()["is_healthy"] for each in (strict, lenient)] == [False, True]
    assert strict.snapshot()["paused_seconds"] > 0
    step = engine.group.step("execute_model", None, (), list)
    assert strict.snapshot()["is_healthy"]
    reporter.reminded_at = math.inf
    assert [each.snapshot()["is_healthy"] for each in (strict, lenient)] == [False, True]
    os.kill(engine.group.status().ranks[0].pid, signal.SIGKILL)
    with pytest.raises(GroupError):
        step.result()
