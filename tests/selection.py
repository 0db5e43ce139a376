"""Which tests a run includes, which worker gets them, and a count of those that did not run."""

from collections import Counter
from pathlib import Path

import pytest

#: What `--fast` runs: all that is pure, and real groups on `Local` for the main paths.
FAST = (
    *("model", "diagnosis", "protocol", "wire", "system", "testing/simulator", "service/config"),
    *("contract/test_group.py", "contract/test_faults.py", "contract/test_messages.py"),
    *("control/api/test_calls.py", "test_layout.py"),
)
#: By `launcher_kind`, the fixture that is too dear to start in every worker.
_DEAR = {"ray": "ray_shared", "actors": "ray_shared", "hosts": "hosts", "compiling": "compiling"}
#: The modules whose fixtures every worker may have a copy of, unless they are in `_DEAR`.
_COMMON = ("tests.conftest", "tests.ray_fixtures", "tests.watching.conftest")
_LEFT_OUT = pytest.StashKey[Counter]()


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="a quick share, without Ray or models")
    parser.addoption("--long", action="store_true", help="also run the tests marked long")


def pytest_configure(config):
    config.stash[_LEFT_OUT] = Counter()


def _is_fast(path):
    return any(path.is_relative_to(Path(__file__).parent / each) for each in FAST)


def pytest_ignore_collect(collection_path, config):
    if config.getoption("fast") and collection_path.is_file() and not _is_fast(collection_path):
        return True
    return None


def _launcher_kind(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return params.get("launcher_kind", "local")


def _why_left_out(item):
    if item.get_closest_marker("long") and not item.config.getoption("long"):
        return "is slow, and tries a further size or setting; add --long"
    if item.config.getoption("fast") and _launcher_kind(item) != "local":
        return "needs a launcher other than Local; drop --fast"
    return None


def _shared_by(item):
    """Names what the test shares with others, which only one worker should start."""
    # pytest has no public way to learn a fixture's scope, or to tell it from a parameter.
    fixtures = [overrides[-1] for overrides in item._fixtureinfo.name2fixturedefs.values()]
    ours = [each for each in fixtures if each.func.__module__.startswith("tests.")]
    used = {*(each.argname for each in ours), _DEAR.get(_launcher_kind(item))}
    if "make_cluster" in used:  # It asks for the session's cluster only to disconnect from it.
        used.discard("ray_shared")
    for name in _DEAR.values():
        if name in used:
            return name.removesuffix("_shared")
    for fixture in ours:
        if fixture.scope in ("session", "package") and fixture.func.__module__ not in _COMMON:
            return fixture.func.__module__
    if any(fixture.scope in ("module", "class") for fixture in ours):
        return item.module.__name__
    return None


def _turn(item):
    """xdist hands out groups first, and then single tests in this order.

    The quick ones come last, so that the workers finish together. Tests that disconnect from Ray
    come before those whose warm launcher and actors they would end.
    """
    return _is_fast(item.path), "ray_unconnected" not in item.fixturenames


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(config, items):
    reasons = {item: reason for item in items if (reason := _why_left_out(item))}
    config.stash[_LEFT_OUT].update(reasons.values())
    config.hook.pytest_deselected(items=list(reasons))
    items[:] = [item for item in items if item not in reasons]
    if hasattr(config, "workeroutput"):
        config.workeroutput["left_out"] = dict(config.stash[_LEFT_OUT])
        items.sort(key=_turn)
        for item in items:
            group = _shared_by(item)
            if group and not item.get_closest_marker("xdist_group"):
                item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Only workers collect, and each leaves out the same tests. One that crashed says nothing."""
    node.config.stash[_LEFT_OUT] |= Counter(getattr(node, "workeroutput", {}).get("left_out"))


def pytest_terminal_summary(terminalreporter, config):
    skipped = Counter()
    for report in terminalreporter.stats.get("skipped", ()):
        what = "skipped (whole files)" if report.when == "collect" else "skipped"
        skipped[what, report.longrepr[2].removeprefix("Skipped: ")] += 1
    lines = [f"{count} {what}: {reason}" for (what, reason), count in skipped.most_common()]
    lines += [f"{count} left out: {reason}" for reason, count in config.stash[_LEFT_OUT].items()]
    if config.getoption("fast"):
        lines.append("Most files were not collected; drop --fast")
    if lines:
        terminalreporter.section("tests that did not run")
        terminalreporter.line("\n".join(lines))
