"""The same tokens as under vLLM's own executor, however the engine is set up."""

import shutil

import psutil
import pytest

from tests.support import PATIENCE, wait_until
from tests.vllm.lane.programs import FAULTY, IN_PROCESS, Raised

WORKERS = "tests.vllm.lane.workers"


def test_tensor_parallel_ranks_are_forked_from_a_template_that_began_beside_the_engine(
    sandbox, expected
):
    with sandbox.llm() as llm:
        assert llm.ask("generate()") == expected
        assert llm.ask("choose(['rank zero', 'rank one'])") in ("rank zero", "rank one")
        names = {process.name(): process for process in llm.family()}
        assert names["coord-keeper"].ppid() == llm.process.pid
        engine, template = names["VLLM::EngineCore"], names["coord-template"]
        assert template.create_time() < engine.create_time() + 1
        assert {"VLLM::Worker_TP0", "VLLM::Worker_TP1"} <= names.keys()
        llm.ask("drop()")
        wait_until(lambda: not any("coord" in p.name() for p in sandbox.processes()), PATIENCE)
    assert "spawning ranks" not in llm.log
    assert "ERROR" not in llm.log
    assert "leaked" not in llm.log


def test_pipeline_parallel_gives_the_tokens_of_mp(sandbox):
    stages = {"tensor_parallel_size": 1, "pipeline_parallel_size": 2}
    with sandbox.llm(IN_PROCESS, distributed_executor_backend="mp", **stages) as llm:
        expected = llm.ask("generate()")
    with sandbox.llm(**stages) as llm:
        assert llm.ask("generate()") == expected


def test_both_kinds_of_parallelism_at_once_in_the_callers_process(sandbox, expected):
    with sandbox.llm(IN_PROCESS, by_class=True, pipeline_parallel_size=2) as llm:
        assert llm.ask("generate(4)") == [tokens[:4] for tokens in expected]
    assert llm.process.returncode == 0
    assert "ERROR" not in llm.log


def test_async_scheduling_overlaps_steps_and_an_error_in_an_output_is_named(sandbox, expected):
    with sandbox.llm(IN_PROCESS, async_scheduling=True, worker_cls=f"{WORKERS}.Overlapping") as llm:
        assert llm.ask("generate()") == expected
        replying, other = llm.ask("llm.collective_rpc('count_overlapped')")
        assert replying >= len(expected[0]) - 2
        assert other == 0
        llm.ask("llm.collective_rpc('arm', args=('get_output:raise',))")
        with pytest.raises(Raised, match="in call 'sample_tokens': ValueError") as caught:
            llm.ask("generate()")
    assert caught.value.ranks == [0]


@pytest.mark.parametrize("worker", ["Faulty", "ThroughCustomOps"])
def test_a_compiled_model_gives_the_same_tokens_and_its_collectives_are_judged(
    sandbox, expected, worker
):
    env = {**IN_PROCESS, "VLLM_DISABLE_COMPILE_CACHE": "1"}
    with sandbox.llm(env, enforce_eager=False, worker_cls=f"{WORKERS}.{worker}") as llm:
        assert llm.ask("generate()") == expected
        assert llm.ask("llm.llm_engine.vllm_config.compilation_config.backend") == "inductor"
        llm.ask("llm.collective_rpc('arm', args=('forward:skip',))")
        with pytest.raises(Raised, match=r"rank 0 waits in tp\.all_reduce") as caught:
            llm.ask("generate()")
    assert (caught.value.kind, caught.value.ranks) == ("deadlock", [1])


def test_a_kv_connector_gets_every_ranks_output_and_is_polled_between_calls(sandbox, expected):
    connector = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(sandbox.folder / "kv")},
    }
    with sandbox.llm(kv_transfer_config=connector, worker_cls=f"{WORKERS}.Polling") as llm:
        assert llm.ask("generate()") == expected
        llm.ask("llm.collective_rpc('want_polls', args=(20,))")
        wait_until(lambda: llm.ask("llm.collective_rpc('polls_left')") == [0, 0])
        llm.ask("llm.collective_rpc('arm', args=('poll_kv_transfers:raise',))")
        llm.ask("llm.collective_rpc('want_polls', args=(1,))")
        assert "rank 1 on " in llm.logged("a planted fault in poll_kv_transfers")


def test_the_cpu_encoder_cache_awaits_every_ranks_report_of_a_load(sandbox):
    connector = {
        "ec_connector": "ECCPUConnector",
        "ec_role": "ec_consumer",
        "ec_connector_extra_config": {"ec_cpu_bytes": 1 << 20},
    }
    with sandbox.llm(IN_PROCESS, ec_transfer_config=connector) as llm:
        scheduler = "llm.llm_engine.engine_core.engine_core.scheduler"
        assert llm.ask(f"{scheduler}.ec_connector.connector_scheduler._expected_load_reports") == 2


def test_ranks_import_the_script_where_vllms_own_workers_would(sandbox):
    with sandbox.llm(worker_extension_cls="__main__.Extension") as llm:
        assert llm.ask("llm.collective_rpc('script_arguments')") == [3, 3]


def test_a_model_that_the_caller_has_registered_reaches_the_ranks(sandbox, expected):
    with sandbox.llm(IN_PROCESS, own_model=True) as llm:
        assert llm.ask("generate()") == expected
        assert llm.ask("llm.apply_model(lambda model: type(model).__name__)") == ["OwnModel"] * 2


def test_the_lock_for_the_multimodal_cache_keeps_ranks_apart(sandbox):
    (counter := sandbox.folder / "counter").write_text("0")
    with sandbox.llm(IN_PROCESS, worker_cls=FAULTY) as llm:
        llm.ask(f"llm.collective_rpc('count_under_the_lock', args=({str(counter)!r},))")
    assert counter.read_text() == "1000"


def test_ranks_are_bound_to_the_cpus_that_vllm_chooses(sandbox, expected):
    first, second = psutil.Process().cpu_affinity()[:2]
    env = {**IN_PROCESS, "VLLM_CPU_OMP_THREADS_BIND": f"{first}|{second}"}
    with sandbox.llm(env, worker_cls=FAULTY) as llm:
        assert llm.ask("generate()") == expected
        bound = [each["cpus"] for each in llm.ask("llm.collective_rpc('facts')")]
    assert bound == [[first], [second]]


@pytest.mark.skipif(not shutil.which("numactl"), reason="needs numactl")
def test_numa_binding_is_applied(sandbox):
    cpus = psutil.Process().cpu_affinity()[:2]
    asked = {"numa_bind": True, "numa_bind_nodes": [0, 0], "numa_bind_cpus": list(map(str, cpus))}
    with sandbox.llm(IN_PROCESS, worker_cls=FAULTY, **asked) as llm:
        facts = llm.ask("llm.collective_rpc('facts')")
        assert [each["cpus"] for each in facts] == [[cpu] for cpu in cpus]
        with open(f"/proc/{facts[1]['pid']}/numa_maps") as maps:
            assert " bind:0" in maps.read()


def test_an_engine_in_a_placement_group_runs_its_ranks_on_ray(sandbox, expected):
    with sandbox.llm(bundles=[{"CPU": 1}, {"CPU": 1}], worker_cls=FAULTY) as llm:
        assert llm.ask("generate()") == expected
        rank = psutil.Process(llm.ask("llm.collective_rpc('facts')")[1]["pid"])
        ancestors = [process.name() for process in rank.parents()]
        assert "raylet" in ancestors
        assert "VLLM::EngineCore" not in ancestors
        assert not any("InActor" in name for name in ancestors)
        llm.ask("llm.collective_rpc('arm', args=('execute_model:raise',))")
        with pytest.raises(Raised) as caught:
            llm.ask("generate()")
    assert caught.value.ranks == [1]


def test_the_address_of_a_ray_cluster_places_the_ranks_there(sandbox, expected):
    settings = {"coordinator": {"ray_address": "local"}}
    with sandbox.llm(IN_PROCESS, additional_config=settings) as llm:
        assert llm.ask("generate()") == expected
        assert "raylet" in {process.name() for process in llm.family()}
