"""A step's output is released only if the ranks were in step. A stand-in takes vLLM's place."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import coordinator
from coordinator import GroupError, GroupSpec
from coordinator.vllm.calls.futures import RpcFuture
from coordinator.vllm.calls.release import OutputGate
from coordinator.vllm.calls.tallies import Tally, TallyComparison
from coordinator.vllm.worker.operations import OperationCounter
from coordinator.vllm.worker.passes import PassCounter
from tests.support import PATIENCE, hang


class ModelRunner:
    def execute_model(self, work):
        work()


class Worker:
    """Its collectives return without waiting for anyone, as those of a GPU do."""

    def __init__(self, ctx):
        self.ctx, self.model_runner, self._handles = ctx, ModelRunner(), []
        self._stages, self._aside = dist.new_group(), dist.new_group()
        self._collectives(ctx.rank + 1)  # Ranks may warm up differently.
        self._operations = OperationCounter(ctx, [self._stages], stage_size=1)
        self._passes = PassCounter(ctx, self, SimpleNamespace())

    def _collectives(self, count):
        for _ in range(count):
            with self.ctx.collective("tp.all_reduce"):
                pass

    def step(self, plans, has_tokens):
        plan = partial(self._follow, **plans[self.ctx.rank])
        output, passes = self._passes.count("execute_model", plan, has_tokens=has_tokens)
        return output, Tally(passes, self._operations.take(across_stages=True))

    def _follow(self, passes=1, collectives=2, transfers=0, aside=False, hangs=False):
        for _ in range(passes):
            self.model_runner.execute_model(lambda: None)
        self._collectives(collectives)
        post, peer = (dist.irecv, 0) if self.ctx.rank else (dist.isend, 1)
        for group in [self._stages] * transfers + [self._aside] * aside:
            self._handles.append(post(torch.zeros(1), peer, group))
        if hangs:
            hang()
        return "tokens"


class Engine:
    def __init__(self, group):
        self._group, self._gate = group, OutputGate(group)

    def step(self, first=None, second=None, has_tokens=True):
        call = self._group.submit("step", [first or {}, second or {}], has_tokens)
        return RpcFuture(call, "step", partial(self._gate.release, "execute_model", has_tokens))


@pytest.fixture
def engine(local):
    group = coordinator.start_blocking(GroupSpec(2, device="cpu"), worker=Worker, launcher=local)
    try:
        yield Engine(group)
    finally:
        group.abort()


@pytest.mark.parametrize(
    ("plans", "kind", "rank"),
    [
        pytest.param({"second": {"passes": 0}}, "deadlock", 1, id="skipped"),
        pytest.param({"first": {"passes": 0}, "has_tokens": False}, "mismatch", 0, id="empty"),
        pytest.param({"second": {"passes": 2, "hangs": True}}, "mismatch", 1, id="repeated"),
        pytest.param({"first": {"collectives": 3}}, "mismatch", 0, id="collective"),
        pytest.param({"second": {"transfers": 0}}, "mismatch", 1, id="transfer"),
    ],
)
def test_no_output_follows_a_rank_that_is_out_of_step(engine, plans, kind, rank):
    usual = {"transfers": 1}
    assert engine.step(usual, usual).result(PATIENCE) == ["tokens"] * 2
    plans = plans | {who: usual | plans.get(who, {}) for who in ("first", "second")}
    # The next step would even the counts out.
    evening = plans | {"first": plans["second"], "second": plans["first"]}
    if kind == "deadlock":  # If rank 0 skipped that one, it would be a culprit in its own right.
        evening = {"first": usual, "second": usual | {"passes": 2}}
    for future in [engine.step(**plans), engine.step(**evening), engine.step(usual, usual)]:
        with pytest.raises(GroupError) as caught:
            future.result(PATIENCE)
        assert (caught.value.kind, caught.value.ranks) == (kind, (rank,))


def test_ranks_that_vary_alike_or_in_other_groups_are_in_step(engine):
    idle, twice = {"passes": 0, "collectives": 0}, {"passes": 2, "transfers": 2}
    futures = [
        engine.step(idle, idle),  # A worker that has yet to use its runner.
        engine.step(),
        engine.step(idle, idle, has_tokens=False),
        engine.step(twice, twice),
        engine.step({"aside": True}),
        engine.step(twice, twice),
        engine.step(),
    ]
    assert [future.result(PATIENCE) for future in futures] == [["tokens"] * 2] * len(futures)


def tallies(*counts):
    track = "key", "operations", tuple(range(len(counts)))
    return [Tally(1, None if count is None else {track: (count, count)}) for count in counts]


@pytest.mark.parametrize(("counts", "culprits"), [((4, 3, 4), (1,)), ((4, 3), ())])
def test_without_earlier_steps_the_smaller_side_is_named_and_a_tie_names_nobody(counts, culprits):
    assert TallyComparison().verdict("step", "kind", tallies(*counts)).ranks == culprits


def test_a_rank_that_keeps_no_log_is_not_taken_for_idle():
    assert TallyComparison().verdict("step", "kind", tallies(4, None, 4)) is None
