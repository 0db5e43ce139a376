"""What a script does before it imports torch has the same effect as under torchrun."""

import gzip
import json
import os
import re
import sys
from pathlib import Path

import pytest

from coordinator.job.before_torch import prepares_for_torch
from coordinator.rank.script.exec_calls import read_command
from coordinator.rank.script.program import Program
from tests.service.harness import coordinator

SET = "import os; os.environ['OMP_NUM_THREADS'] = '2'"
MODULES = {
    "settings.py": SET,
    "model.py": f"import torch\n{SET}",
    "tools/__init__.py": "from . import threads",
    "tools/threads.py": "from os import environ\ndef pin(): environ.update(OMP_NUM_THREADS='1')",
    "site-packages/eager/__init__.py": "import eager.overrides",
    "site-packages/eager/overrides.py": f"def patch():\n    {SET}\npatch()",
    "site-packages/calm.py": f"def load_env():\n    {SET}",
    "site-packages/first.py": "import sys\nassert 'torch' not in sys.modules",
}


@pytest.fixture
def prepares(write, tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    for name, source in MODULES.items():
        write(name, source)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")

    def prepares(source, *preload):
        write("job.py", source)
        as_file, as_module = (
            prepares_for_torch(Program.at(name, (), module=name == "job"), preload)
            for name in ("job.py", "job")
        )
        assert as_file == as_module
        return as_file

    return prepares


@pytest.mark.parametrize(
    "top",
    [
        SET,
        "import os; os.environ.setdefault('TORCH_LOGS', 'all')",
        "import os; os.environ |= {'A': 'b'}",
        "import os; del os.environ[name]",
        "import os; env = os.environ; env['A'] = 'b'",
        "from os import environ as env",
        "import os; os.sched_setaffinity(0, {0})",
        f"if debugging:\n    import torch\n{SET}",
        f"from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import torch\n{SET}",
        f"def main():\n    {SET}\n    import torch\nmain()",
        "import settings",
        "import tools",
        "import eager",
        "import first",
        "from calm import load_env; load_env()",
        "import sys; sys.path.append('..'); import elsewhere",
        "exec(open('settings.py').read())",
    ],
)
def test_a_script_that_may_prepare_the_process_is_not_forked(prepares, top):
    assert prepares(f"{top}\nimport torch")


@pytest.mark.parametrize(
    "source",
    [
        f"import argparse, numpy, calm\nfrom torch import nn\n{SET}",
        f"import model\n{SET}",
        f"try:\n    import torch\nexcept ImportError:\n    pass\n{SET}",
        f"if __name__ == '__main__':\n    import torch\n    {SET}",
        "import os\nrank = os.environ['RANK']\nos.environ['HF_HOME'] = '.'\nimport torch",
        "import coordinator, not_installed",
    ],
)
def test_an_ordinary_script_keeps_its_fast_start(prepares, source):
    assert prepares(source) is None


def test_a_preloaded_module_must_come_before_the_variables_too(prepares):
    source = "import os, torch\nos.environ['HF_HOME'] = '.'\nimport calm"
    assert (prepares(source), prepares(source, "calm")) == (None, f"{Path.cwd()}/job.py, line 2")


def test_variables_reach_torch_with_no_side_effect_twice_and_the_job_is_watched(warm, write):
    write(
        "job.py",
        """
        import os, sys
        print("loaded:", [name for name in ("torch", "numpy") if name in sys.modules])
        os.environ.update(OMP_NUM_THREADS="1", TORCH_DISTRIBUTED_DEBUG="INFO")
        import torch, torch.distributed as dist, marked

        dist.init_process_group("gloo")
        print(dist.get_debug_level().name, sys.argv, __name__)
        if dist.get_rank() == 1:
            dist.barrier()
        dist.barrier(dist.new_group())
        """,
    )
    write("marked.py", "open('marks', 'a').write('x')")
    done = warm("run", "-n", 2, "--deadlock", "200ms", "--preload", "marked", "job.py", "-x")
    assert (
        done.stdout.count("loaded: []") == done.stdout.count("INFO ['job.py', '-x'] __main__") == 2
    )
    assert "--preload has no effect, since the script may set variables" in done.stderr
    assert "coordinator: deadlock in call 'job.py'" in done.stderr
    assert "in <module>: dist.barrier()" in done.stderr
    assert "boot.py" not in done.stderr
    assert (done.returncode, Path("marks").read_text()) == (1, "xx")


def test_a_spawned_script_fails_and_ends_as_under_python(warm, write):
    write(
        "job.py",
        """
        import atexit, gzip, os, sys, threading
        log = gzip.open(f"log{os.environ['TORCHELASTIC_RESTART_COUNT']}.gz", "wt")
        atexit.register(print, "at exit")
        threading.Timer(0.2, log.write, [str("torch" in sys.modules)]).start()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise KeyError("no such layer")
        """,
    )
    done = warm("run", "--start-method", "spawn", "--max-restarts", 1, "job.py")
    assert (done.returncode, done.stdout.count("at exit")) == (0, 2), done.stderr
    assert done.stderr.startswith('Traceback (most recent call last):\n  File "' + os.getcwd())
    assert re.search("coordinator: rank 0 .* KeyError", done.stderr)
    assert [gzip.decompress(Path(f"log{n}.gz").read_bytes()) for n in (0, 1)] == [b"False"] * 2


def test_a_script_that_replaces_its_process_is_watched_or_says_that_it_is_not(warm, write):
    write(
        "job.py",
        """
        import json, os, sys

        if len(sys.argv) == 1:
            try:
                os.execv("/no/such/python", ["python"])
            except FileNotFoundError:
                os.execve(sys.executable, [*sys.orig_argv, "again"], {**os.environ, "AGAIN": "1"})
        if len(sys.argv) == 2:
            os.execlp(os.path.basename(sys.executable), "python", "-b", "-m", "job", "a", "b")
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.barrier()
        print(json.dumps([os.environ["AGAIN"], sys.flags.bytes_warning, sys.argv[1:]]))
        os.execlp("true", "true")
        """,
    )
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = warm("run", "job.py", PATH=path)
    assert done.stdout.count(json.dumps(["1", 1, ["a", "b"]])) == 1, done.stderr
    # A slow import of torch may also bring a reminder.
    (notice,) = (line for line in done.stderr.splitlines() if "recorded" in line)
    assert re.search("no longer (all )?recorded, because it runs true in its place", notice)
    assert done.returncode == 0


@pytest.mark.parametrize("words", [[], ["-c", "pass"], ["-i", "a.py"], ["-"], ["-X"], ["-m"]])
def test_only_a_script_or_a_module_is_taken_over(words):
    assert read_command(words) is None
    assert read_command(["-X", "dev", "-uO", "a.py", *words]).options == ("-X", "dev", "-uO")


def test_a_preloaded_modules_seeds_hold_and_ranks_differ_without_one(write, warm):
    def numbers(done):
        return {word for line in done.stdout.splitlines() for word in line.split()[2:]}

    write("job.py", "import random, numpy\nprint(random.random(), numpy.random.rand())")
    assert len(numbers(warm("run", "-n", 2, "job.py"))) == 4
    write("data.py", "import random, numpy\nrandom.seed(7)\nnumpy.random.seed(7)")
    write("job.py", "import data, random, numpy\nprint(random.random(), numpy.random.rand())")
    seeded = coordinator("run", "-n", 2, "--preload", "data", "job.py")
    assert numbers(seeded) == {"0.32383276483316237", "0.07630828937395717"}
