"""Runs one of our modules in a fresh interpreter."""

import importlib
import os
import sys


def command(module: str, *args: object) -> list[str]:
    """The command line that runs `module.main(*args)`, with the arguments as strings."""
    return [sys.executable, "-P", "-u", os.path.abspath(__file__), module, *map(str, args)]


def _boot(module: str, *args: str) -> None:
    # This very copy of the package, whatever sys.path would find first.
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    importlib.import_module("coordinator")
    del sys.path[0]
    importlib.import_module(module).main(*args)


if __name__ == "__main__":
    _boot(*sys.argv[1:])
