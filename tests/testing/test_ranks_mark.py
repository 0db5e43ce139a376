"""`@pytest.mark.ranks`, as a user's suite meets it."""

import re

import pytest

from tests.testing.suites import run_suite

#: The tests look at one run of the suite, which a second worker would repeat.
pytestmark = pytest.mark.xdist_group("ranks_mark")

CONFTEST = """
import pytest

class Checker:
    def check(self, value):
        assert value == 42

@pytest.fixture
def checker():
    return Checker()
"""

SUITE = """
import asyncio, os, signal, threading, time, unittest
import pytest
from coordinator import GroupSpec, Timeouts

LOCK = threading.Lock()

def total(team, value):
    import torch
    return team.all_reduce(torch.tensor([float(value)])).item()

@pytest.fixture
def pytest_pid():
    return os.getpid()

@pytest.mark.ranks(3)
def test_plain(ctx, tmp_path, pytest_pid):
    assert os.getpid() != pytest_pid
    (tmp_path / str(ctx.rank)).touch()
    assert total(ctx.world, ctx.rank) == 3
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "2"]

@pytest.mark.ranks(2)
def test_without_ctx():
    assert os.environ["WORLD_SIZE"] == "2"

@pytest.mark.ranks(2)
async def test_async(ctx):
    await asyncio.sleep(0)
    assert await ctx.peers.call(1 - ctx.rank, lambda ctx: ctx.rank) == 1 - ctx.rank

@pytest.mark.asyncio
@pytest.mark.ranks(2)
async def test_async_fails(ctx):
    await asyncio.sleep(0)
    assert ctx.rank == 0

@pytest.mark.parametrize(
    "size", [pytest.param(n, marks=pytest.mark.ranks(n)) for n in (1, 2)]
)
def test_sizes(ctx, size):
    assert ctx.world_size == size

@pytest.mark.ranks(tensor_parallel=2, pipeline_parallel=2)
def test_layout(ctx):
    assert total(ctx.tp, 1) == 2

@pytest.mark.ranks(2)
@pytest.mark.parametrize("data", [bytes(2**21)], ids=["bytes"])
def test_large_argument(data):
    assert len(data) == 2**21

@pytest.mark.ranks(2)
class TestMethods:
    @pytest.fixture(autouse=True)
    def prepare(self):
        self.scale = 5

    def test_method(self, ctx):
        assert total(ctx.world, self.scale) == 10

@pytest.mark.ranks(3)
def test_assertion(ctx):
    print("hello from", ctx.rank)
    numbers = [ctx.rank, 7]
    assert max(numbers) + ctx.rank != 9
    total(ctx.world, 1)

@pytest.mark.ranks(1)
def test_conftest_assertion(checker):
    checker.check(41)

@pytest.mark.ranks(2)
def test_fail(ctx):
    if ctx.rank:
        with pytest.raises(KeyError):
            pass

@pytest.mark.ranks(2)
def test_crash(ctx):
    if ctx.rank:
        os.kill(os.getpid(), signal.SIGKILL)
    total(ctx.world, 1)

@pytest.mark.ranks(2, timeout=1)
def test_hang(ctx):
    import torch.distributed as dist
    if ctx.rank:
        time.sleep(1000)
    dist.barrier()

@pytest.mark.ranks(2)
def test_next_is_unaffected(ctx):
    assert total(ctx.world, 1) == 2

@pytest.mark.ranks(2)
def test_skip(ctx):
    pytest.skip("no GPU here")

@pytest.mark.ranks(GroupSpec(2, timeouts=Timeouts(deadlock=0.1)))
def test_one_rank_skips(ctx):
    if ctx.rank:
        pytest.skip("only here")
    total(ctx.world, 1)

@pytest.mark.ranks(2)
def test_skip_and_failure(ctx):
    if ctx.rank:
        pytest.skip("only here")
    time.sleep(0.1)
    raise KeyError("real")

@pytest.mark.skip
@pytest.mark.ranks(2)
def test_skip_mark(ctx):
    raise KeyError

@pytest.mark.ranks(1)
def test_xfail_call(ctx):
    pytest.xfail("known")

@pytest.mark.xfail(raises=KeyError)
@pytest.mark.ranks(1)
@pytest.mark.parametrize("error", [KeyError, OSError])
def test_xfail_raises(ctx, error):
    raise error

@pytest.mark.ranks(1)
@pytest.mark.parametrize("thing", [1, LOCK], ids=["number", "lock"])
def test_argument(ctx, thing):
    assert thing == 1

@pytest.mark.ranks(1)
def test_global(ctx):
    assert LOCK

@pytest.mark.ranks(1)
class TestBaggage:
    def test_innocent(self): ...

    @pytest.mark.skip
    def test_sibling(self):
        assert LOCK

@pytest.mark.ranks(1)
def test_recorder(recwarn):
    assert not recwarn

@pytest.fixture
def model(ctx):
    return {"ctx": ctx}

@pytest.mark.ranks(2)
def test_ctx_inside_a_fixture(model, ctx):
    assert model["ctx"] is ctx

@pytest.mark.ranks(2)
def test_unittest_skip_and_failure(ctx):
    if ctx.rank:
        raise unittest.SkipTest("only here")
    time.sleep(0.1)
    raise KeyError("real")

@pytest.mark.ranks(0)
def test_zero(ctx): ...

@pytest.mark.ranks
def test_bare(ctx): ...

@pytest.mark.ranks(2, tensor_paralel=2)
def test_typo(ctx): ...

def test_unmarked(ctx): ...

@pytest.fixture
def early(ctx):
    return ctx.rank

@pytest.mark.ranks(1)
def test_ctx_in_fixture(early): ...

@pytest.mark.ranks(1)
def test_generator_result(ctx):
    return (x for x in ())

class TestOld(unittest.TestCase):
    @pytest.mark.ranks(2)
    def test_old(self): ...
"""
_reports = {}


@pytest.fixture
def reports(pytester):
    if not _reports:
        _reports.update(run_suite(pytester, SUITE, conftest=CONFTEST))
    return _reports


@pytest.mark.parametrize(
    "name",
    [
        "test_plain",
        "test_without_ctx",
        "test_async",
        "test_sizes[1]",
        "test_sizes[2]",
        "test_layout",
        "test_large_argument[bytes]",
        "TestMethods::test_method",
        "test_argument[number]",
        "test_next_is_unaffected",
        "test_ctx_inside_a_fixture",
    ],
)
def test_a_sound_body_passes_on_every_rank(reports, name):
    assert reports[name].outcome == "passed", reports[name].text


def test_a_failure_shows_the_rank_its_values_and_its_output(reports):
    report = reports["test_assertion"]
    first = report.text.splitlines()[0]
    assert report.outcome == "failed"
    assert first.startswith("rank 2 ")
    assert "in call 'test_assertion': AssertionError: assert (7 + 2) != 9" in first
    assert "where 7 = max([2, 7])" in report.text
    assert re.search(r'test_suite.py", line \d+, in test_assertion\n +assert max', report.text)
    assert "body.py" not in report.text
    assert "[rank 2] hello from 2" in report.stdout
    assert re.search(r'Traceback.*\n  File ".*test_suite.py"', reports["test_async_fails"].text)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("test_async_fails", ["rank 1 ", "assert 1 == 0"]),
        ("test_conftest_assertion", ["assert 41 == 42"]),
        ("test_fail", ["rank 1 ", "DID NOT RAISE"]),
        ("test_crash", ["rank 1 ", "SIGKILL"]),
        ("test_hang", ["timeout", "rank 1 is in test_hang (test_suite.py:", "barrier"]),
        ("test_skip_and_failure", ["rank 0 ", "KeyError"]),
        ("test_unittest_skip_and_failure", ["rank 0 ", "KeyError"]),
        ("test_xfail_raises[OSError]", ["OSError"]),
    ],
)
def test_a_failure_of_any_kind_names_its_cause(reports, name, words):
    assert reports[name].outcome == "failed"
    for word in words:
        assert word in reports[name].text


@pytest.mark.parametrize(
    ("name", "outcome", "reason"),
    [
        ("test_skip", "skipped", "no GPU here"),
        ("test_one_rank_skips", "skipped", "only here"),
        ("test_skip_mark", "skipped", ""),
        ("test_xfail_call", "xfailed", "known"),
        ("test_xfail_raises[KeyError]", "xfailed", "KeyError"),
    ],
)
def test_skips_and_expected_failures_keep_their_meaning(reports, name, outcome, reason):
    assert reports[name].outcome == outcome, reports[name].text
    assert reason in reports[name].text
    assert "test_suite.py" in reports[name].text or outcome == "xfailed"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("test_argument[lock]", "the argument 'thing' can't be pickled"),
        ("test_global", "the global 'LOCK' can't be pickled"),
        ("TestBaggage::test_innocent", "TestBaggage.test_sibling, which travels with its class"),
        ("test_recorder", "recwarn watches pytest's process"),
        ("test_zero", "world_size must be a whole number"),
        ("test_bare", "does not say how many ranks"),
        ("test_typo", "tensor_paralel"),
        ("test_unmarked", "needs @pytest.mark.ranks(n)"),
        ("test_ctx_in_fixture", "fixtures run in pytest's process"),
        ("test_generator_result", "should return None"),
        ("TestOld::test_old", "needs a pytest function or method"),
    ],
)
def test_a_mistake_fails_with_its_name(reports, name, words):
    assert reports[name].outcome == "failed"
    assert words in reports[name].text


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="needs pytest's native TOML settings")
def test_the_default_timeout_may_be_a_toml_number(pytester):
    pytester.makepyprojecttoml("[tool.pytest]\ncoordinator_timeout = 7")
    assert pytester.parseconfig().getini("coordinator_timeout") == 7
