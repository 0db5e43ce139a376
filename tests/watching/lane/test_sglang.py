"""SGLang, unchanged, with one variable. `.ci/lane sglang` installs it."""

import importlib.util
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.examples.models import DISTILGPT2
from tests.support import PATIENCE, wait_until
from tests.watching.launcher import our_lines

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("sglang"), reason="needs SGLang; run .ci/lane sglang"
)
PROGRAMS = Path(__file__).with_name("programs")
ON_CPU = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
    "SGLANG_NCCL_SO_PATH": "none",
    "TORCH_COMPILE_DISABLE": "1",
}
OPTIONS = (
    "--device cpu --tp-size 2 --dtype float32 --attention-backend torch_native --port 30000 "
    "--disable-custom-all-reduce --max-total-tokens 2048"
)
PROMPT = "The capital of France is"


def model_folder():
    from huggingface_hub import try_to_load_from_cache

    return str(Path(try_to_load_from_cache(DISTILGPT2, "config.json")).parent)


def serve(sandbox, *options):
    plugin = sandbox.folder / "faults-1.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: faults\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[sglang.srt.plugins]\nf = sglang_faults:register\n")
    env = ON_CPU | {"COORDINATOR_WATCH": "1", "FOLDER": str(sandbox.folder)}
    env["PYTHONPATH"] = f"{PROGRAMS}:{sandbox.folder}"
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", model_folder()]
    return sandbox.run([*command, *OPTIONS.split(), *options], env)


def generate(timeout=PATIENCE):
    import httpx

    request = {"text": PROMPT, "sampling_params": {"temperature": 0, "max_new_tokens": 12}}
    url = "http://127.0.0.1:30000/generate"
    return httpx.post(url, json=request, timeout=timeout, trust_env=False).json()["text"]


def expected():
    from transformers import pipeline

    made = pipeline("text-generation", model_folder(), device="cpu", dtype="float32")
    return made(PROMPT, max_new_tokens=12, do_sample=False)[0]["generated_text"][len(PROMPT) :]


def inspect(server):
    command = [sys.executable, "-m", "coordinator", "inspect", "--json", str(server.process.pid)]
    return json.loads(subprocess.check_output(command, timeout=PATIENCE))


def stays_idle(server):
    """For longer than the first reminder and the shortest windows of stragglers take."""
    began = inspect(server)["call"]["seconds"]
    wait_until(lambda: inspect(server)["call"]["seconds"] > began + 15, PATIENCE, pause=1)


@pytest.mark.parametrize("options", [(), ("--sleep-on-idle",)], ids=["polling", "sleeping"])
def test_it_is_silent_while_all_is_well_and_names_a_rank_that_hangs(sandbox, options):
    import httpx

    with serve(sandbox, *options) as server:
        server.logged("The server is fired up")
        assert generate() == expected()
        stays_idle(server)
        assert our_lines(server.log) == []

        for count, fault in enumerate(("in a forward", "between requests")):
            (sandbox.folder / "fault").write_text(fault)
            with pytest.raises(httpx.TimeoutException):
                generate(timeout=1)
            wait_until(lambda count=count: our_lines(server.log)[count:], PATIENCE)
            struck = float((sandbox.folder / "struck").read_text())
            print(f"named after {time.time() - struck:.1f} s")
            assert "waiting for rank 1: rank 1 is in hang_until_mended" in our_lines(server.log)[-1]
            if fault == "in a forward":
                waits = inspect(server)["evidence"][0]["waits"]
                assert [wait["op"] for wait in waits] == ["tp.all_reduce", "all_reduce"]
            (sandbox.folder / "fault").unlink()
            assert generate() == expected()
        said = our_lines(server.log)
    assert our_lines(server.log) == said
    wait_until(lambda: not sandbox.processes(), PATIENCE)
