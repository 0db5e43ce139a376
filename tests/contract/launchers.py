"""Chooses the launchers on which a test runs."""

import pytest

PROCESSES = ("local", "hosts", "ray")
ALL = (*PROCESSES, "actors")


def on(*usual, among=ALL):
    """Runs a test on the `usual` launchers, and with `--long` on the others `among` these too."""
    kinds = [pytest.param(kind, marks=() if kind in usual else pytest.mark.long) for kind in among]
    return pytest.mark.parametrize("launcher_kind", kinds)
