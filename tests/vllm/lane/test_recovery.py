"""An `LLM` outlives its ranks with the very same tokens, or else fails and says why."""

import shutil

import psutil
import pytest

from tests.examples.models import DISTILGPT2
from tests.vllm.lane.programs import IN_PROCESS, PLANNED, Raised, configured

STAGES = {"tensor_parallel_size": 1, "pipeline_parallel_size": 2}
OFTEN = {"max_restarts": 50, "harmless_calls": ["facts"], "timeouts": {"stall": 8}}
#: Each strikes that rank in the middle of the answers.
FAULTS = [
    ("execute_model:kill", 1),
    ("execute_model:raise", 0),
    ("sample_tokens:kill", 1),
    ("execute_model:skip", 1),
    ("execute_model:repeat", 1),
    ("forward:skip", 1),
    ("execute_model:hang", 1),
    ("execute_model:stop", 0),
]


def pids(llm):
    return [each["pid"] for each in llm.ask("llm.collective_rpc('facts')")]


@pytest.mark.parametrize(
    ("env", "options", "faults"),
    [
        pytest.param({}, {}, FAULTS, id="tensor-parallel"),
        pytest.param({}, {"async_scheduling": True}, FAULTS[:6], id="async"),
        pytest.param(IN_PROCESS, STAGES, FAULTS[:5], id="stages-in-the-caller"),
        pytest.param({}, STAGES | {"async_scheduling": True}, FAULTS[:5], id="async-stages"),
        pytest.param({}, {"bundles": [{"CPU": 1}] * 2}, FAULTS[:2], id="ray"),
    ],
)
def test_the_tokens_are_the_same_after_each_kind_of_fault(sandbox, env, options, faults):
    with sandbox.llm(env, worker_cls=PLANNED, **options, **configured(**OFTEN)) as llm:
        undisturbed = llm.ask("varied()")
        for fault, rank in faults:
            before = pids(llm)
            sandbox.plan(fault, rank, after=6)
            assert llm.ask("varied()") == undisturbed, fault
            assert not sandbox.faults_to_come
            assert set(before).isdisjoint(pids(llm)), fault

        # A second death: in the step that computes the requests anew, and in the new ranks' start.
        for second in ("execute_model:kill", "load_model:kill"):
            sandbox.plan("execute_model:kill", after=6)
            sandbox.plan(second, rank=0)
            assert llm.ask("varied()") == undisturbed, second
            assert not sandbox.faults_to_come

        (idle := psutil.Process(pids(llm)[0])).kill()
        idle.wait()
        assert llm.ask("varied()") == undisturbed
    assert llm.process.returncode == 0


@pytest.mark.parametrize("env", [{}, IN_PROCESS], ids=["own-process", "in-the-caller"])
def test_a_request_that_kills_its_workers_fails_alone_each_time(sandbox, expected, env):
    with sandbox.llm(env, worker_cls=PLANNED, async_scheduling=not env) as llm:
        for _ in range(2):  # More restarts than max_restarts allows in a row.
            first, (_, reason), *others = llm.ask("with_poison()")
            assert reason == "error"
            assert [first, *others] == [[tokens, "length"] for tokens in expected]
        assert "ERROR" in llm.logged("has ended group after group")
        assert llm.ask("generate()") == expected


def test_a_model_that_is_broken_gives_up_with_the_first_cause(sandbox):
    with sandbox.llm(worker_cls=PLANNED) as llm:
        llm.ask("generate(2)")
        sandbox.plan("execute_model:raise")
        for _ in range(4):
            sandbox.plan("load_model:kill", rank=0)
        with pytest.raises(Raised) as caught:
            llm.ask("generate()")
    error = caught.value
    assert (error.type, error.kind, error.ranks) == ("EngineDeadError", "exception", [1])
    assert "a planted fault in execute_model" in error.text
    assert "The ranks were not started again" in error.text
    assert sandbox.faults_to_come == 1


def test_adapters_are_restored_and_any_other_change_ends_the_engine(sandbox, expected):
    with sandbox.llm(worker_cls=PLANNED, **configured(harmless_calls=["facts"])) as llm:
        llm.ask("[add_adapter(id) for id in (1, 2, 3)]")
        llm.ask("llm.llm_engine.pin_lora(3), llm.llm_engine.remove_lora(2)")
        sandbox.plan("execute_model:kill", after=3)
        assert llm.ask("generate()") == expected
        for facts in llm.ask("llm.collective_rpc('facts')"):
            assert (facts["adapters"], facts["pinned"]) == ([1, 3], [3])

        llm.ask("llm.collective_rpc('halve_weights')")
        sandbox.plan("execute_model:kill", after=3)
        with pytest.raises(Raised, match="the call 'halve_weights' may have changed") as caught:
            llm.ask("generate()")
    assert (caught.value.kind, caught.value.ranks) == ("exit", [1])


def test_files_that_have_changed_since_the_start_end_the_engine(sandbox):
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file, save_file

    source = snapshot_download(DISTILGPT2, local_files_only=True)
    folder = shutil.copytree(source, sandbox.folder / "model")
    with sandbox.llm(IN_PROCESS, model=str(folder), worker_cls=PLANNED) as llm:
        llm.ask("generate(2)")
        weights = load_file(file := folder / "model.safetensors")
        save_file({name: each * 1.001 for name, each in weights.items()}, folder / "trained")
        (folder / "trained").replace(file)
        sandbox.plan("execute_model:kill", after=3)
        with pytest.raises(Raised, match="ranks 0-1 loaded other weights than at the start"):
            llm.ask("generate()")


def test_a_standby_that_cannot_fit_is_refused_before_the_engine_starts(sandbox):
    options = configured(standby=1) | {"kv_cache_memory_bytes": None}
    with sandbox.llm(**options) as llm, pytest.raises(Raised, match="--gpu-memory-utilization"):
        llm.started()
    assert "Initializing a V1 LLM engine" not in llm.log
