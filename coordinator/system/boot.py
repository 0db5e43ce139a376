"""Runs one of our modules in a fresh interpreter."""

import importlib.machinery
import importlib.util
import os
import sys


def command(module: str, *args: object) -> list[str]:
    """The command line that runs `module.main(*args)`, with the arguments as strings."""
    if not sys.executable:
        raise FileNotFoundError("sys.executable is empty; set it to this environment's python")
    return [sys.executable, *_options(), os.path.abspath(__file__), module, *map(str, args)]


def _options() -> list[str]:
    """With those of this interpreter that decide which files it loads, and how it names them."""
    options = ["-P", "-u"]
    if sys.flags.ignore_environment:
        options.append("-E")
    if sys.flags.no_user_site:
        options.append("-s")
    if "utf8" in sys._xoptions:
        options.append(f"-Xutf8={sys.flags.utf8_mode}")
    return options


def _boot(module: str, *args: str) -> None:
    # This very copy of the package, whatever sys.path would find first. Its folder stays off that
    # path, where an old backport in site-packages would hide a module of the standard library.
    folder = __file__.rsplit("/", 3)[0]
    spec = importlib.machinery.PathFinder.find_spec("coordinator", [folder])
    assert spec and spec.loader
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    importlib.import_module(module).main(*args)


if __name__ == "__main__":
    _boot(*sys.argv[1:])
