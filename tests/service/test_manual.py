"""The examples on the pages about the command and the service."""

import os
import re
import shlex
import subprocess

import pytest
import typer

from coordinator.cli.app import app
from coordinator.service.config.settings import load
from tests.deploy.conftest import tool
from tests.service.harness import PATIENCE, Service, coordinator
from tests.support import ROOT

TRAIN = """
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
print("trained on", dist.get_world_size())
"""


def blocks(language, *pages):
    text = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in pages)
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)


def commands(*pages):
    text = "".join(blocks("sh", *pages))
    found = re.findall(
        r"(?m)(?:^coordinator|^srun .* coordinator|slurm\.sh) ([a-z]+\b.*?)(?: &)?$", text
    )
    return list(dict.fromkeys(found))


LINES = [line for line in commands("torchrun", "testing") if "--no-python" not in line]


@pytest.mark.long
@pytest.mark.parametrize("line", LINES)
def test_a_command_for_one_host_runs(line, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    done = coordinator(*shlex.split(line), cwd=tmp_path)
    status, words = (1, "rank 2 .* SIGSEGV") if "--inject" in line else (0, "on 4")
    assert done.returncode == status, done.stderr
    assert re.search(words, done.stdout + done.stderr)


@pytest.mark.parametrize("line", commands(*(page.stem for page in sorted(ROOT.glob("docs/*.md")))))
def test_a_command_has_real_options(line):
    name, *words = shlex.split(line)
    with typer.main.get_command(app).commands[name].make_context(name, words) as parsed:
        assert not parsed.args


def test_the_services_first_steps_work():
    serve, *requests = blocks("sh", "service")[0].splitlines()
    config = re.fullmatch(r"coordinator serve (\S+) &", serve)[1]
    env = {"PATH": os.path.dirname(tool("curl"))}
    with Service(ROOT / config) as service:
        service.ready()
        for line in requests:
            line = line.replace("localhost:8470", service.url)
            command = [*shlex.split(line, comments=True), "--fail"]
            answer = subprocess.check_output(command, text=True, env=env, timeout=PATIENCE)
            assert answer and line.partition(" # ")[2] in ("", answer)


def test_the_services_configuration_is_valid(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "module.py").write_text("class Class: ...")
    (config := tmp_path / "service.toml").write_text(*blocks("toml", "service"))
    assert load(config).spec.timeouts.call == 120
