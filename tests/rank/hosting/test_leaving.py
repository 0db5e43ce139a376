"""What a rank does, and stops doing, as its group ends."""

import socket
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from coordinator import GroupSpec
from coordinator.rank.hosting.hosted import CallerThread
from coordinator.rank.startup import phases


def test_a_hosted_rank_stops_dialling_the_store_once_its_group_has_ended(monkeypatch):
    attempts, connect = [], dist.TCPStore

    def counted(*args, timeout, **options):
        attempts.append(timeout.total_seconds())
        if len(attempts) == 2:
            rank.forget_store()
        return connect(*args, timeout=timeout, **options)

    monkeypatch.setattr(dist, "TCPStore", counted)
    monkeypatch.setattr(CallerThread, "first_store_attempt", 0.05)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        settings = SimpleNamespace(spec=GroupSpec(2))
        setup = SimpleNamespace(settings=settings, store=deaf.getsockname())
        rank = phases.Phases(SimpleNamespace(), None, setup, CallerThread(), None, None, None)
        with pytest.raises(dist.DistError):
            rank.lookup(1)
    assert attempts == [0.05, 0.1]


def test_a_clean_close_runs_the_users_finalizers_with_torch_still_whole(start_group, tmp_path):
    def plant(ctx):
        import weakref

        import torch

        def last_words():
            (tmp_path / "sum").write_text(str(torch.ops.leaving.double(torch.tensor(2)).item()))

        # Finalizers run newest first, so the library's own would come before ours.
        weakref.finalize(ctx, last_words)
        library = ctx.state["library"] = torch.library.Library("leaving", "DEF")
        library.define("double(Tensor x) -> Tensor")
        library.impl("double", lambda x: 2 * x, "CPU")

    with start_group.blocking(GroupSpec(1)) as group:
        group.call(plant)
    assert (tmp_path / "sum").read_text() == "4"
