"""A fault on rank 1 is named, in vLLM's log and in the error that `LLM` raises."""

import pytest

from tests.vllm.lane.programs import FAULTY, IN_PROCESS, Raised, configured

FINAL = configured(max_restarts=0)


def limits(**timeouts):
    return configured(timeouts=timeouts)


@pytest.mark.parametrize(
    ("fault", "env", "raised"),
    [
        ("init_device:raise", {}, "RuntimeError"),
        ("join_shm:kill", IN_PROCESS, "GroupError"),
    ],
)
def test_a_fault_in_init_device(sandbox, fault, env, raised):
    with sandbox.llm({"FAULT": fault, **env}, worker_cls=FAULTY) as llm:
        with pytest.raises(Raised) as caught:
            llm.started()
        error = caught.value
        assert (error.type, error.ranks, error.phase) == (raised, [1], "init_device")
        assert "ERROR" in llm.logged("rank 1 on ")


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("raise", "exception", "ValueError: a planted fault in execute_model"),
        ("kill", "exit", "was killed by SIGKILL in call 'execute_model'"),
        ("skip", "deadlock", "rank 1 skipped the step"),
    ],
)
def test_a_fault_in_a_step(sandbox, fault, kind, words):
    with sandbox.llm(worker_cls=FAULTY, **FINAL) as llm:
        llm.ask("generate(2)")
        llm.ask(f"llm.collective_rpc('arm', args=('execute_model:{fault}',))")
        for _ in ("the request that meets it", "a later one"):
            with pytest.raises(Raised) as caught:
                llm.ask("generate()")
            error = caught.value
            assert (error.type, error.kind, error.ranks) == ("EngineDeadError", kind, [1])
            assert words in error.text
        assert "ERROR" in llm.logged(words)


def test_a_stage_that_skips_its_step_is_named(sandbox):
    stages = {"tensor_parallel_size": 1, "pipeline_parallel_size": 2}
    with sandbox.llm(IN_PROCESS, worker_cls=FAULTY, **stages) as llm:
        llm.ask("llm.collective_rpc('arm', args=('execute_model:skip',))")
        with pytest.raises(Raised) as caught:
            llm.ask("generate()")
    assert (caught.value.kind, caught.value.ranks) == ("mismatch", [1])


def test_a_hang_in_a_step_ends_at_vllms_own_timeout_and_names_the_rank_that_hangs(sandbox):
    env = {**IN_PROCESS, "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "8"}
    with sandbox.llm({**env, "FAULT": "execute_model:hang"}, worker_cls=FAULTY, **FINAL) as llm:
        with pytest.raises(Raised) as caught:
            llm.ask("generate()")
        assert "waiting for rank 1" in llm.logged("no progress in call 'execute_model'")
    assert (caught.value.kind, caught.value.ranks) == ("timeout", [1])


def test_a_hang_in_load_model_is_named_while_it_waits_and_at_its_limit(sandbox):
    env = {**IN_PROCESS, "FAULT": "load_model:hang"}
    with sandbox.llm(env, worker_cls=FAULTY, **limits(phases={"load_model": 20})) as llm:
        line = llm.logged("in phase 'load_model': waiting for rank 1:")
        assert "rank 1 is in _strike (workers.py" in line
        with pytest.raises(Raised) as caught:
            llm.started()
    assert (caught.value.kind, caught.value.phase) == ("timeout", "load_model")
    assert caught.value.ranks == [1]


@pytest.mark.parametrize("method", ["load_model", "compile_or_warm_up_model"])
def test_a_load_or_compile_that_computes_for_longer_than_the_limit_lives(sandbox, method):
    env = {**IN_PROCESS, "FAULT": f"{method}:compute", "FAULT_SECONDS": "15"}
    settings = limits(phase=6, phases={"launch": 600})
    with sandbox.llm(env, worker_cls=FAULTY, **settings) as llm:
        assert llm.ask("generate(2)")
    assert sandbox.fault_time()


def test_a_slow_shutdown_ends_with_a_warning(sandbox):
    env = {**IN_PROCESS, "FAULT": "shutdown:hang", "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS": "2"}
    with sandbox.llm(env, worker_cls=FAULTY) as llm:
        llm.started()
    assert "WARNING" in llm.logged("at the limit on a shutdown")
    assert "ERROR" not in llm.log
    assert llm.process.returncode == 0


def test_a_bad_setting_is_refused_before_the_engine_starts(sandbox):
    with sandbox.llm(**limits(cal=5)) as llm, pytest.raises(Raised, match="'call'") as caught:
        llm.started()
    assert caught.value.type == "SpecError"
    assert "Initializing a V1 LLM engine" not in llm.log


def test_an_untested_version_gets_a_warning_and_runs(sandbox):
    with sandbox.llm(IN_PROCESS, version="0.99.0") as llm:
        assert llm.ask("generate(2)")
        assert "WARNING" in llm.logged("is tested with vLLM 0.35 or 0.36, and this is 0.99.0")
        assert "untested with vLLM 0.99.0" in llm.logged("Recovery is off")
