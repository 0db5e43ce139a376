"""The pytest plugin. It loads into every test run, so it imports the rest only when asked."""

import warnings
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from ..launchers.base import Launcher
    from .ranks_mark import RanksTest
    from .start_group import StartGroup

_GROUPS: "pytest.StashKey[StartGroup]" = pytest.StashKey()
_RANKS: "pytest.StashKey[RanksTest]" = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("coordinator", "groups of torch.distributed ranks").addoption(
        "--coordinator-ray",
        metavar="ADDRESS",
        help="run groups on the Ray cluster at ADDRESS; 'local' starts one for the session",
    )
    parser.addini(
        "coordinator_preload", "modules to import once, before ranks are forked", type="args"
    )
    # Older versions know no such type, and must still be able to load us.
    number: Any = "float" if pytest.version_tuple >= (8, 4) else None
    parser.addini(
        "coordinator_timeout",
        "seconds without progress after which a test marked 'ranks' fails (default: 60)",
        type=number,
        default=60,
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    # Our extra installs pytest-asyncio, which would warn a project that has never set it up.
    if config.pluginmanager.hasplugin("asyncio") and config.getini("asyncio_mode") == "strict":
        warnings.filterwarnings("ignore", '.*"asyncio_default_fixture_loop_scope" is unset')
    config.addinivalue_line(
        "markers",
        "ranks(n, timeout=None, **spec): run the test on each rank of a fresh group; "
        "spec holds fields of GroupSpec",
    )


@pytest.fixture(scope="session")
def coordinator_launcher(pytestconfig: pytest.Config) -> "Iterator[Launcher]":
    """The warm launcher behind `start_group` and the `ranks` mark. Override it to use another."""
    import coordinator

    preload = [f"{__package__}.rank_body", f"{__package__}.faults"]
    preload += pytestconfig.getini("coordinator_preload")
    if address := pytestconfig.getoption("coordinator_ray"):
        launcher: Launcher = coordinator.Ray(address, preload=preload)
    else:
        launcher = coordinator.Local(preload=preload)
    with launcher:
        yield launcher


@pytest.fixture
def start_group(
    request: pytest.FixtureRequest, coordinator_launcher: "Launcher"
) -> "Iterator[StartGroup]":
    """`coordinator.start` on a warm launcher, with `faults=`. Closes what the test leaves open."""
    from .by_value import needs_by_value, pickling_by_value
    from .start_group import StartGroup

    groups = request.node.stash[_GROUPS] = StartGroup(coordinator_launcher)
    with pickling_by_value(request.node, needs_by_value(request.config, coordinator_launcher)):
        yield groups
        del request.node.stash[_GROUPS]
        groups._finish()


@pytest.fixture
def ctx(request: pytest.FixtureRequest, coordinator_launcher: "Launcher") -> Any:
    """The rank's `RankContext`, in a test marked `ranks`."""
    if request.node.get_closest_marker("ranks") is None:
        pytest.fail("the ctx fixture needs @pytest.mark.ranks(n) on the test", pytrace=False)
    from .rank_body import ContextPlaceholder

    return ContextPlaceholder()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    # For a marked test that does not ask for `ctx`.
    if not isinstance(item, pytest.Function) or "coordinator_launcher" in item.fixturenames:
        return
    if item.get_closest_marker("ranks"):
        item.fixturenames.append("coordinator_launcher")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    if mark := item.get_closest_marker("ranks"):
        from .ranks_mark import RanksTest

        # Now, before an async plugin replaces the function with one that runs it here.
        item.stash[_RANKS] = RanksTest(item, mark)
    groups = item.stash.get(_GROUPS, None)
    if groups is None:
        return (yield)
    with groups._test_body():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    __tracebackhide__ = True
    test = pyfuncitem.stash.get(_RANKS, None)
    if test is None:
        return (yield)
    # pytest picks the arguments and makes the call, and async plugins leave a plain function alone.
    original, pyfuncitem.obj = pyfuncitem.obj, test.run
    try:
        return (yield)
    finally:
        pyfuncitem.obj = original


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if test := item.stash.get(_RANKS, None):
        del item.stash[_RANKS]
        if report.failed and test.report:
            report.longrepr = test.report
        elif isinstance(report.longrepr, tuple):  # A skip, which pytest would place in itself.
            path, line, _ = item.reportinfo()
            report.longrepr = (str(path), (line or 0) + 1, report.longrepr[2])
    return report
