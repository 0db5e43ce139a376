"""The table of what we patch, held against the installed torch and against our own source."""

import contextlib
import re

import pytest
import torch
import torch.distributed as dist

from coordinator import GroupSpec
from coordinator.probe import patches
from coordinator.probe.patch_table import FUNCTIONS, OPERATORS, Patch
from coordinator.probe.patches import Misfit
from coordinator.probe.probe import Probe
from tests.support import ROOT

HELPER = "torch.distributed.distributed_c10d._new_process_group_helper"
WAIT = "torch.distributed.Work.wait"


def unchanged(function):
    return lambda *args, **kwargs: function(*args, **kwargs)


def is_expected(patch):
    return patch.since is None or torch.__version__ >= patch.since


def test_the_installed_torch_has_every_row_of_its_version_with_the_signature_expected():
    missing = [
        path
        for path, patch in FUNCTIONS.items()
        if is_expected(patch) and "*" not in path and not patches.owners_of(path)
    ]
    assert missing == []
    with contextlib.ExitStack() as undo:
        for path in FUNCTIONS:
            patches.wrap(path, unchanged, undo)


def test_the_installed_torch_has_the_tables_operators_and_no_others():
    assert patches.operators().keys() == {n for n, row in OPERATORS.items() if is_expected(row)}
    for operator in patches.operators().values():
        patches.redispatcher(operator)


def test_a_group_with_every_option_patches_nothing_that_the_table_lacks(start_group):
    def patched(ctx):
        modules = (torch, torch._C, torch.cuda, torch.library, dist, dist.distributed_c10d)
        members = [each for module in modules for each in list(vars(module).values())]
        owners = {*modules, *(each for each in members if issubclass(type(each), type))}
        listed = {
            (o, path.rpartition(".")[2]) for path in FUNCTIONS for o in patches.owners_of(path)
        }
        found = {
            (owner, name)
            for owner in owners
            for name, value in list(vars(owner).items())
            if type(value) is type(patched) and "/coordinator/" in value.__code__.co_filename
        }
        return len(found), list(map(str, found - listed))

    ((count, unlisted),) = start_group.blocking(GroupSpec(1, custom_all_reduce="always")).call(
        patched
    )
    assert (count > 40, unlisted) == (True, [])


def test_no_row_is_left_over():
    sources = (path for path in (ROOT / "coordinator").rglob("*.py") if path.stem != "patch_table")
    words = set(re.findall(r"\w+", "".join(path.read_text() for path in sources)))
    assert [
        name for name in (*FUNCTIONS, *OPERATORS) if re.split(r"\W", name)[-1] not in words
    ] == []


@pytest.mark.parametrize(
    ("signature", "fits"),
    [
        ("self, timeout", True),
        ("self, ...", True),
        ("..., timeout, ...", True),
        ("self", False),
        ("timeout, ...", False),
        ("self, time, ...", False),
        ("self, timeout, more, ...", False),
    ],
)
def test_a_native_function_is_patched_only_if_it_has_the_signature(monkeypatch, signature, fits):
    monkeypatch.setitem(FUNCTIONS, WAIT, Patch(signature, ""))
    refusal = pytest.raises(Misfit, match=r"Work.wait takes \(self, timeout\), not")
    with contextlib.ExitStack() as undo:
        with contextlib.nullcontext() if fits else refusal:
            patches.wrap(WAIT, unchanged, undo)
        assert hasattr(dist.Work.wait, "__wrapped__") == fits
    assert not hasattr(dist.Work.wait, "__wrapped__")


def test_another_tools_wrapper_is_accepted_unless_it_hides_names_that_we_read(monkeypatch):
    monkeypatch.setattr(WAIT, unchanged(dist.Work.wait))
    monkeypatch.setattr(HELPER, unchanged(dist.distributed_c10d._new_process_group_helper))
    with contextlib.ExitStack() as undo:
        patches.wrap(WAIT, unchanged, undo)
        with pytest.raises(Misfit, match=r"takes \(args, kwargs\)"):
            patches.wrap(HELPER, unchanged, undo)


@pytest.mark.parametrize(
    ("table", "name", "patch", "reason"),
    [
        (OPERATORS, "c10d::send", Patch("tensors, dst, ...", ""), "c10d::send takes (tensors, "),
        (OPERATORS, "c10d::gone", Patch("...", "", required=True), "c10d::gone does not exist"),
        (FUNCTIONS, "torch.distributed.Store.get", Patch("self", ""), "Store.get takes (self, "),
    ],
)
def test_a_probe_that_does_not_fit_says_why_and_leaves_torch_as_it_was(
    monkeypatch, table, name, patch, reason
):
    monkeypatch.setitem(table, name, patch)
    told = []
    with contextlib.ExitStack() as undo:
        probe = Probe(3, 4, lambda message, topic: told.append(message), undo)
        probe.record()
        assert (probe.recorder, probe.log.is_recording) == (None, False)
        assert not hasattr(dist.Work.wait, "__wrapped__")
        assert not torch._C._dispatch_has_kernel_for_dispatch_key("c10d::barrier", "BackendSelect")
    (message,) = told
    assert reason in message
    assert "first seen on rank 3" in message
