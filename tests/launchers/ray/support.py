"""What the Ray tests share."""

import contextlib
import os
import subprocess
import sys
import textwrap

import psutil
import pytest

import coordinator
from coordinator import GroupError
from tests.support import wait_until

#: Holds an embedded cluster, for a start that fails before it costs a rank. Prints its runtime_env.
WITHOUT_RANKS = """
    import sys, ray, coordinator
    with coordinator.Ray("local", resources_per_rank={"absent": 1}) as launcher:
        try:
            coordinator.start_blocking(coordinator.GroupSpec(1), launcher=launcher)
        except coordinator.GroupError as error:
            assert error.kind == "placement", error
        print(dict(ray.get_runtime_context().runtime_env), flush=True)
        sys.stdin.read()
"""


def total(ctx):
    import torch

    return int(ctx.world.all_reduce(torch.tensor([ctx.rank + 1.0], device=ctx.device)))


def variable(ctx, name):
    return os.environ.get(name)


def failure(spec, **options):
    """The error that this start ends with."""
    with pytest.raises(GroupError) as caught:
        coordinator.start_blocking(spec, **options).close()
    return caught.value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until_gone(pids, limit=15):
    pids = list(pids)
    assert pids
    wait_until(lambda: all(map(is_gone, pids)), limit)


def live_placement_groups():
    import ray

    return {id for id, g in ray.util.placement_group_table().items() if g["state"] != "REMOVED"}


def live_actors():
    import ray

    return {id for id, actor in ray._private.state.actors().items() if actor["State"] != "DEAD"}


@contextlib.contextmanager
def program(*arguments, source=None, env=None):
    """A Python child that is killed on the way out. A variable set to None is removed."""
    code = [] if source is None else ["-c", textwrap.dedent(source)]
    environ = {k: v for k, v in {**os.environ, **(env or {})}.items() if v is not None}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, *code, *arguments]
    with subprocess.Popen(command, text=True, env=environ, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()
