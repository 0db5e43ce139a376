"""The command line that runs one of our modules in a fresh interpreter."""

import os
import sys

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
# This very copy of the package, whatever the working directory or sys.path would find first.
_BOOT = """\
import sys, importlib.machinery as m, importlib.util as u
spec = m.PathFinder.find_spec("coordinator", [sys.argv[1]])
spec.loader.exec_module(sys.modules.setdefault("coordinator", u.module_from_spec(spec)))
__import__(sys.argv[2], fromlist=["main"]).main(*sys.argv[3:])
"""


def command(module: str, *args: object) -> list[str]:
    """Runs `module.main(*args)`, with the arguments as strings."""
    return [sys.executable, "-P", "-u", "-c", _BOOT, _ROOT, module, *map(str, args)]
